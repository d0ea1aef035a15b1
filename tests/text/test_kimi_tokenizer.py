"""Kimi's ranks give the ids that tiktoken does."""

import json
import re
from base64 import b64encode
from collections import Counter

import pytest
import tiktoken

from fp8spec import LLM, Fp8SpecError
from fp8spec.quantize.pipeline import quantize
from fp8spec.quantize.recipe import Recipe
from fp8spec.text.kimi_tokenizer import PATTERN
from fp8spec.text.tokenizer import Tokenizer
from tests.helpers import tiny

TEXT = "The tide's in, THEY'RE out: camelCase 1234567 times.\r\n\n  北京abc北京 the   théâtre (then)\tthe end  "
NAMED = {0: ("[BOS]", True), 1: ("[EOS]", True), 9: ("<think>", False)}


def write_ranks(folder, code="tokenization_kimi.TikTokenTokenizer"):
    """Runs of bytes also cross the pattern's cuts, so that a wrong cut shows."""
    data = TEXT.encode()
    runs = Counter(data[at : at + size] for size in (2, 3, 4) for at in range(len(data) - size))
    ranks = {token: rank for rank, token in enumerate([bytes([byte]) for byte in range(256)] + list(runs))}
    (folder / "tiktoken.model").write_text("".join(f"{b64encode(t).decode()} {rank}\n" for t, rank in ranks.items()))
    added = {len(ranks) + at: dict(content=content, special=special) for at, (content, special) in NAMED.items()}
    config = dict(added_tokens_decoder=added, bos_token="[BOS]", eos_token="[EOS]", tokenizer_class="TikTokenTokenizer")
    (folder / "tokenizer_config.json").write_text(json.dumps(config | dict(auto_map={"AutoTokenizer": [code, None]})))
    return ranks


def test_the_ids_are_tiktokens(tmp_path):
    ranks = write_ranks(tmp_path)
    special = {content: len(ranks) + at for at, (content, _) in NAMED.items()}
    theirs = tiktoken.Encoding("kimi", pat_str=PATTERN, mergeable_ranks=ranks, special_tokens=special)
    ours = Tokenizer(tmp_path)
    for text in (TEXT, TEXT[::-1], TEXT.upper(), f"[BOS]{TEXT}<think>the[EOS]"):
        assert ours.encode(text) == theirs.encode(text, allowed_special="all")
        assert ours.decode(ours.encode(text)) == text
    assert len(ours.encode(TEXT)) < len(TEXT) // 2 and ours.size == len(ranks) + 256
    assert ours.decode(ours.encode("[BOS]<think>"), skip_special_tokens=True) == "<think>"


def test_other_ranks_and_damaged_ones_are_refused(tmp_path):
    write_ranks(tmp_path, "tokenization_other.TikTokenTokenizer")
    with pytest.raises(Fp8SpecError, match="has no tokenizer files"):
        Tokenizer(tmp_path)
    write_ranks(tmp_path)
    (tmp_path / "tiktoken.model").write_text("version https://git-lfs.github.com/spec/v1")
    with pytest.raises(Fp8SpecError, match=f"cannot load the tokenizer in {re.escape(str(tmp_path))}"):
        Tokenizer(tmp_path)


@pytest.mark.slow
def test_it_is_quantized_and_served_with_the_flag_of_its_model_card(tmp_path):
    source = tmp_path / "source"
    tiny.write_model(source, vocab_size=1024)
    (source / "tokenizer.json").unlink()
    write_ranks(source)
    quantize(str(source), tmp_path / "out", recipe=Recipe(rounding="nearest"))
    (result,) = LLM(tmp_path / "out", trust_remote_code=True).generate(TEXT)
    assert list(result.prompt_token_ids) == Tokenizer(source).encode(TEXT)
