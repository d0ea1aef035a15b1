"""The tokenizer."""

import copy
import re
import tempfile
from collections.abc import Sequence
from functools import cache, cached_property, lru_cache, partial
from pathlib import Path
from typing import Any

import transformers  # its classes load on first use, which other ranks never come to

from fp8spec.errors import Fp8SpecError, RequestError, one_line
from fp8spec.models.checkpoint import missing_file, read_json
from fp8spec.text import kimi_tokenizer
from fp8spec.utils.documents import read_text

_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_TEXT_FILES = ["tokenizer*.json", "vocab.json", "merges.txt", "special_tokens_map.json", "added_tokens.json"]
_TEXT_FILES += ["config.json", "chat_template.jinja", "additional_chat_templates/*.jinja"]
_BYTE_PIECE = re.compile(r"<0x([0-9A-F]{2})>")  # SentencePiece's, for a character that it has no piece for


class Tokenizer:
    """Safe to use from several threads."""

    def __init__(self, folder: Path | str) -> None:
        self.hf: Any = _load(Path(folder))
        # A tokenizer.json that was saved after training keeps the trainer's settings, which would cut or pad prompts.
        self.hf.backend_tokenizer.no_truncation()
        self.hf.backend_tokenizer.no_padding()
        # Any call of `hf` sets them anew, and `LLM` hands it to its user. So prompts go through a copy.
        self._backend = copy.deepcopy(self.hf.backend_tokenizer)
        self._backend.encode_special_tokens = self.hf.split_special_tokens
        added = self.hf.added_tokens_decoder
        self.special_ids = {i for i, token in added.items() if token.special} | set(self.hf.all_special_ids)
        self._bytes = {i: token.content.encode() for i, token in added.items()}
        self.encode_word = lru_cache(1024)(partial(self.encode, add_special_tokens=False))

    @cached_property
    def pieces(self) -> dict[int, str]:
        return {i: piece for piece, i in self._backend.get_vocab().items()}

    @cached_property
    def size(self) -> int:
        return max(self._backend.get_vocab().values()) + 1

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise RequestError(f"the text is not valid Unicode: {error.reason}") from None
        # Unlike `encode`, this lets other threads run meanwhile.
        (encoding,) = self._backend.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return encoding.ids

    def decode(self, ids: Sequence[int], skip_special_tokens: bool = False) -> str:
        return self._backend.decode(list(ids), skip_special_tokens=skip_special_tokens)

    def token_bytes(self, token: int) -> bytes:
        """What a token adds to the text before it. This may be part of a character."""
        if token not in self._bytes:
            self._bytes[token] = self._piece_bytes(self._backend.id_to_token(token) or "")
        return self._bytes[token]

    def _piece_bytes(self, piece: str) -> bytes:
        text = _text_of(self._backend, piece)
        if "\N{REPLACEMENT CHARACTER}" not in text:
            return text.encode()
        # Decoders return only text, so the bytes of part of a character have to be read from the piece's spelling.
        if match := _BYTE_PIECE.fullmatch(piece):
            return bytes.fromhex(match[1])
        alphabet = _byte_level_alphabet()
        return bytes(alphabet[letter] for letter in piece) if set(piece) <= alphabet.keys() else text.encode()


def has_tokenizer(folder: Path) -> bool:
    return any((folder / name).exists() for name in _VOCABULARIES) or kimi_tokenizer.is_kimi(folder)


def check_same_tokens(target: Tokenizer, draft: Tokenizer) -> None:
    """Drafts are passed as ids, so an id that both models have must mean the same to both."""
    ours, theirs = target.pieces, draft.pieces
    if differing := [i for i in ours.keys() & theirs.keys() if ours[i] != theirs[i]]:
        first = min(differing)
        raise Fp8SpecError(
            f"the two models have different tokenizers: id {first} is {ours[first]!r} in one "
            f"and {theirs[first]!r} in the other"
        )


def check_draft_has_tokenizer(folder: Path) -> None:
    """The first EAGLE heads call themselves Llamas, so this is the only sign of one before its weights are fetched."""
    if not has_tokenizer(folder):
        message = (
            f"the draft {folder} has no tokenizer files to compare with the target's. If it is a head: EAGLE-1 and 2 "
            "are not supported, and the config.json of an EAGLE-3 needs draft_vocab_size"
        )
        raise missing_file(folder, "tokenizer.json", message)


def _load(folder: Path) -> Any:
    """transformers opens the files itself, and takes a BOM for content. So it is given clean copies."""
    if not has_tokenizer(folder):
        raise missing_file(folder, "tokenizer.json", f"{folder} has no tokenizer files; name some with --tokenizer")
    paths = [path for pattern in _TEXT_FILES for path in folder.glob(pattern)]
    with tempfile.TemporaryDirectory(prefix="fp8spec-tokenizer-") as temporary:
        clean = Path(temporary)
        for path in paths:
            copied = clean / path.relative_to(folder)
            copied.parent.mkdir(exist_ok=True)
            copied.write_text(read_text(path), encoding="utf-8")
        if (folder / "tokenizer.model").exists():
            (clean / "tokenizer.model").symlink_to((folder / "tokenizer.model").resolve())
        try:
            if kimi_tokenizer.is_kimi(folder):
                kimi_tokenizer.build(folder, _byte_level_alphabet()).save(str(clean / "tokenizer.json"))
            tokenizer = _from_pretrained(clean)
        except Exception as error:  # tokenizers raises plain Exception
            for path in paths:
                if path.suffix == ".json":
                    read_json(path)  # unlike transformers, this names the file that is malformed
            reason = one_line(error).replace(temporary, str(folder))
            if "trust_remote_code" in reason:
                reason = "it needs code of its own (auto_map), which fp8spec never runs"
            raise Fp8SpecError(f"cannot load the tokenizer in {folder}: {reason}") from error
    tokenizer.name_or_path = str(folder)
    return tokenizer


def _from_pretrained(folder: Path) -> Any:
    """tokenizer.json describes the whole tokenizer, so it prevails over the class that the configs name.

    Such a class keeps only the file's vocabulary, and many models name the wrong one. transformers knows some of
    them by their hub names, which a folder does not have. But for SentencePiece the class is needed: it mends
    the space that older files put after each special token.
    """
    by_class = partial(transformers.AutoTokenizer.from_pretrained, folder, trust_remote_code=False)
    if not (folder / "tokenizer.json").exists():
        return by_class()
    as_saved = transformers.TokenizersBackend.from_pretrained(folder)
    if not _is_sentencepiece(as_saved):
        return as_saved
    rebuilt = by_class()
    return rebuilt if _is_sentencepiece(rebuilt) else as_saved


def _is_sentencepiece(tokenizer: Any) -> bool:
    return _text_of(tokenizer.backend_tokenizer, "\N{LOWER ONE EIGHTH BLOCK}b") == " b"


def _text_of(backend: Any, piece: str) -> str:
    """Decoders strip the space that starts a text, so another piece is put first."""
    if backend.decoder is None:  # such a tokenizer joins its pieces with spaces
        return f" {piece}"
    return backend.decoder.decode(["a", piece])[1:]


@cache
def _byte_level_alphabet() -> dict[str, int]:
    from transformers.convert_slow_tokenizer import bytes_to_unicode

    return {letter: byte for byte, letter in bytes_to_unicode().items()}
