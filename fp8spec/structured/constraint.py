"""A compiled grammar, following one sequence."""

import copy
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

import numpy as np
from llguidance import LLMatcher, LLTokenizer

from fp8spec.errors import RequestError
from fp8spec.request import Reasoning, SamplingParams
from fp8spec.structured.reasoning import ReasoningParser
from fp8spec.structured.reply import ReplyParser
from fp8spec.structured.tool_parser import CallEnd
from fp8spec.structured.tools import ToolUse
from fp8spec.structured.validation import Validator

if TYPE_CHECKING:
    from fp8spec.text.tokenizer import Tokenizer


@dataclass(frozen=True)
class Compiled:
    """What the sequences of one request share. Its matchers stay at their start."""

    tokenizer: "Tokenizer"
    vocabulary: LLTokenizer
    param: str  # the request's field, for errors
    answer: LLMatcher  # as in `Grammars`
    whole: LLMatcher | None
    reasoning: Reasoning | None
    tools: ToolUse | None
    # Only where the masks are not exact:
    output_validator: Validator | None = None
    tool_validators: dict[str, Validator] = field(default_factory=dict)
    tag_validators: dict[str, Validator] = field(default_factory=dict)


def explain(matcher: LLMatcher) -> str:
    error = matcher.get_error().replace("<non-verbose/>", "").strip()
    if error.startswith(("lexer error: too many", "Parser Error: too many", "Too many")) or "max is" in error:
        return f"it is too ambiguous or too large for llguidance's limits on one step ({error})"
    return error


@dataclass
class _Cursor:
    """A place in the reply."""

    matcher: LLMatcher
    opening: ReasoningParser | None  # follows the text until the content has begun, if the reply has a choice of ways
    count: int = 0

    @property
    def at_fork(self) -> bool:
        return self.opening is not None and not self.opening.inside

    def copy(self) -> "_Cursor":
        return _Cursor(self.matcher.deep_copy(), copy.copy(self.opening), self.count)


class GrammarConstraint:
    """Where the reply may reason, or make a call instead of answering, the model draws with no mask.

    A mask there would push it into `<think>` or a call whenever its own first word is not in the grammar. If it draws
    such a word, it has chosen to answer: the token is refused, and drawn again under the answer's mask.
    """

    def __init__(self, compiled: Compiled, params: SamplingParams) -> None:
        self._compiled, self._min_tokens = compiled, params.min_tokens
        self._end_tokens = set(compiled.vocabulary.eos_tokens)
        self._stop_tokens = set(params.stop_token_ids or ()) - self._end_tokens
        self._tokens: list[int] = []  # those that the grammar took

    @cached_property
    def _cursor(self) -> _Cursor:
        """Made on first use, so that queued sequences take no memory."""
        compiled = self._compiled
        if compiled.whole is None:
            return _Cursor(compiled.answer.deep_copy(), None)
        return _Cursor(compiled.whole.deep_copy(), ReasoningParser(compiled.reasoning))

    @property
    def may_end(self) -> bool:
        return self._may_end(self._cursor)

    def fill_masks(self, drafts: Sequence[int], masks: np.ndarray) -> None:
        # Drafts are walked on a copy: llguidance cannot roll back every lexeme, nor recover from hitting a limit.
        cursor = self._cursor
        for line in range(len(drafts) + 1):
            mask = self._mask(cursor)
            masks[line] = -1 if self._is_free(cursor) else mask[: masks.shape[1]].view(np.int32)
            if line == len(drafts) or not _allows(mask, drafts[line]):
                return
            cursor = cursor if line else cursor.copy()
            self._take(cursor, drafts[line])

    def advance(self, token: int) -> bool:
        cursor = self._cursor
        if self._is_free(cursor) and not _allows(self._mask(cursor), token):
            cursor.matcher, cursor.opening = self._compiled.answer.deep_copy(), None
            return False
        if self._take(cursor, token):
            self._tokens.append(token)
        return True

    def failure(self) -> RequestError | None:
        matcher, param = self._cursor.matcher, self._compiled.param
        matcher.compute_bitmask()  # the mask that failed may have been computed on a copy
        if not matcher.is_error():
            return None
        return RequestError(f"{param} failed while generating: {explain(matcher)}", param)

    def release(self) -> None:
        vars(self).pop("_cursor", None)

    def check(self, cut: int) -> RequestError | None:
        compiled = self._compiled
        validates = compiled.output_validator or compiled.tool_validators or compiled.tag_validators
        if not (cut or validates or (compiled.tools and compiled.tools.form.notation)):
            return None
        text = b"".join(map(compiled.tokenizer.token_bytes, self._tokens)).decode(errors="replace")
        text = text[: len(text) - cut]
        if cut and not self._accepts(text):
            return RequestError(f"a stop string cut the reply before it met {compiled.param}; leave one out", "stop")
        problem = next(filter(None, self._problems(text)), None)
        return RequestError(problem, compiled.param) if problem else None

    def _problems(self, text: str) -> Iterator[str | None]:
        compiled = self._compiled
        tools = compiled.tools if compiled.tools and compiled.tools.choice != "named" else None
        parser = ReplyParser(compiled.reasoning, tools)
        pieces = parser.feed(text, last=True)
        calls = [piece for piece in pieces if isinstance(piece, CallEnd) and not piece.broken]
        content = "".join(p.broken if isinstance(p, CallEnd) else p for p in pieces if isinstance(p, str | CallEnd))
        if tools and tools.form.notation and parser.unparsed:  # the masks leave such arguments free
            yield "the model wrote a tool call that does not parse; try again"
        for call in calls:
            if tools and call.name not in tools.names:
                yield f"the model called {call.name!r}, which it may not; try again"
            if call.name in compiled.tool_validators:
                yield compiled.tool_validators[call.name].problem(call.arguments)
        if compiled.output_validator and not calls:
            yield compiled.output_validator.problem(content)
        for begin, validator in compiled.tag_validators.items():
            for rest in content.split(begin)[1:]:
                yield validator.problem(_leading_json(rest))

    def _accepts(self, text: str) -> bool:
        matcher = (self._compiled.whole or self._compiled.answer).deep_copy()
        tokens = self._compiled.vocabulary.tokenize_str(text, parse_special=True)
        return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()

    def _is_free(self, cursor: _Cursor) -> bool:
        """After the reasoning, only a reply that may make a call still has a choice."""
        if cursor.opening is None or not cursor.at_fork:
            return False
        tools = self._compiled.tools
        return not cursor.count or (tools is not None and tools.choice == "auto" and not cursor.opening.undecided)

    def _may_end(self, cursor: _Cursor) -> bool:
        return cursor.count >= self._min_tokens and cursor.matcher.is_accepting()

    def _mask(self, cursor: _Cursor) -> np.ndarray:
        mask = np.frombuffer(cursor.matcher.compute_bitmask(), np.uint32).copy()
        if cursor.matcher.is_error():  # with nothing allowed, the engine fails the request
            return np.zeros_like(mask)
        if self._stop_tokens and self._may_end(cursor):
            return mask | _bits(self._stop_tokens, len(mask))
        if cursor.count < self._min_tokens:
            unending = mask & ~_bits(self._end_tokens, len(mask))
            return unending if unending.any() else mask  # a grammar that is complete ends, however short it is
        return mask

    def _take(self, cursor: _Cursor, token: int) -> bool:
        """Until the grammar may end, a stop token is text like any other. Returns whether the token is text."""
        is_text = token not in self._end_tokens and not (token in self._stop_tokens and self._may_end(cursor))
        cursor.count += 1
        if is_text:  # with ignore_eos, the sequence goes on after an end token from the same state
            cursor.matcher.consume_token(token)
        if is_text and cursor.opening:
            text = self._compiled.tokenizer.token_bytes(token).decode(errors="replace")
            _, content = cursor.opening.feed(text, last=False)
            if content.strip():
                cursor.opening = None
        return is_text


def _allows(mask: np.ndarray, token: int) -> bool:
    return bool(int(mask[token // 32]) >> token % 32 & 1)


def _bits(tokens: set[int], words: int) -> np.ndarray:
    flags = np.zeros(32 * words, bool)
    flags[list(tokens)] = True
    return np.packbits(flags, bitorder="little").view(np.uint32)


def _leading_json(text: str) -> str:
    try:
        return text[: json.JSONDecoder().raw_decode(text)[1]]
    except (ValueError, RecursionError):
        return text
