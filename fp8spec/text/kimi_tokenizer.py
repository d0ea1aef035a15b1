"""Kimi's tokenizer is published as tiktoken's ranks, with code of its own. This builds the same from the ranks."""

from base64 import b64decode
from pathlib import Path
from typing import Any

from fp8spec.models.checkpoint import TIKTOKEN, read_json
from fp8spec.utils.documents import read_text

_SPECIAL_IDS = 256  # they follow the ranks
_LEAD, _ENDING = r"[^\r\n\p{L}\p{N}]?", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_UPPER, _LOWER = (rf"[{cased}\p{{Lm}}\p{{Lo}}\p{{M}}&&[^\p{{Han}}]]" for cased in (r"\p{Lu}\p{Lt}", r"\p{Ll}"))
_WORDS = r"\p{Han}+", f"{_LEAD}{_UPPER}*{_LOWER}+{_ENDING}", f"{_LEAD}{_UPPER}+{_LOWER}*{_ENDING}"
PATTERN = "|".join((*_WORDS, r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+[\r\n]*", r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"))


def is_kimi(folder: Path) -> bool:
    """Other models' ranks have other patterns, so the config must name Kimi's code."""
    config = folder / "tokenizer_config.json"
    ranks_only = (folder / TIKTOKEN).exists() and config.exists() and not (folder / "tokenizer.json").exists()
    return ranks_only and "tokenization_kimi." in str(read_json(config).get("auto_map"))


def build(folder: Path, alphabet: dict[str, int]) -> Any:
    """`alphabet` gives the byte that each letter of a byte-level vocabulary stands for."""
    from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers

    letters = {byte: letter for letter, byte in alphabet.items()}
    lines = (line.split() for line in read_text(folder / TIKTOKEN).splitlines() if line.strip())
    ranks = {"".join(letters[byte] for byte in b64decode(token)): int(rank) for token, rank in lines}
    # tiktoken joins any two neighbours that make a token, the one of lowest rank first.
    cuts = ((token[:at], token[at:]) for token in sorted(ranks, key=ranks.__getitem__) for at in range(1, len(token)))
    merges = [(left, right) for left, right in cuts if left in ranks and right in ranks]
    tokenizer = Tokenizer(models.BPE(ranks, merges, ignore_merges=True))
    split = pre_tokenizers.Split(Regex(PATTERN), "isolated")
    to_letters = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.Sequence([split, to_letters]), decoders.ByteLevel()
    named = read_json(folder / "tokenizer_config.json").get("added_tokens_decoder", {})
    for index in range(len(ranks), len(ranks) + _SPECIAL_IDS):
        token = named.get(str(index), {"content": f"<|reserved_token_{index}|>"})
        tokenizer.add_tokens([AddedToken(token["content"], special=token.get("special", True), normalized=False)])
    return tokenizer
