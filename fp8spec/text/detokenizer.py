"""One request's text, and the decision to stop. It sees one token at a time, however many a step emitted."""

import codecs

from fp8spec.request import Request, Update
from fp8spec.structured.harmony import HarmonyParser
from fp8spec.structured.reasoning import ReasoningParser, markers_of
from fp8spec.structured.reply import reasoning_parser
from fp8spec.text.tokenizer import Tokenizer


class Detokenizer:
    def __init__(self, request: Request, tokenizer: Tokenizer | None, eos_ids: set[int], max_tokens: int) -> None:
        self.params = params = request.params
        self._max_tokens = max_tokens
        self._tokenizer = tokenizer if params.detokenize else None
        self._eos_ids = set() if params.ignore_eos else eos_ids
        self._stop_ids = set(params.stop_token_ids or ())
        self._stops = params.stop_strings
        self._reasoning = reasoning_parser(request.reasoning, calls=True) if request.reasoning else None
        self._markers = (*markers_of(request.reasoning), *request.markers)
        self._budget = request.reasoning_budget or 0
        self._budgeted = reasoning_parser(request.reasoning if self._budget else None)
        self._reasoning_end = request.reasoning.end if request.reasoning else ""
        self._calls_begin = request.calls_begin
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._count = 0
        self._held = ""  # the end of the text, while it may still begin a stop string or the reasoning
        self._content: list[str] = []  # what was released, while a tool call in it would turn the stop strings off
        self.length = 0  # characters so far, held ones included
        self.cut = 0  # characters that a stop string took off the end

    def push(self, token: int, update: Update, may_stop: bool = True) -> None:
        """Add a token and its text to `update`, and set the finish reason if it is the last.

        Without `may_stop`, a stop token is only text.
        """
        self._count += 1
        update.tokens.append(token)
        if token in self._eos_ids:
            update.finish_reason = "stop"
        elif may_stop and token in self._stop_ids:
            update.finish_reason, update.stop_reason = "stop", token
        elif self._count >= self._max_tokens:
            update.finish_reason = "length"
        if self._tokenizer is None:
            return
        data = self._tokenizer.token_bytes(token)
        hidden = update.finish_reason == "stop" and not self.params.include_stop_str_in_output
        if self.params.skip_special_tokens and token in self._tokenizer.special_ids:
            hidden |= data.decode(errors="replace") not in self._markers  # without them, reasoning would be content
        last = update.finish_reason is not None
        new = self._utf8.decode(b"" if hidden else data, final=last)
        self.length += len(new)
        if self._budgeted.undecided or self._budgeted.inside:
            self._budgeted.feed(new, last)
        if self._stops and isinstance(self._reasoning, HarmonyParser):
            update.text += self._release_channels(self._reasoning, new, update)
            return
        if self._stops and isinstance(self._reasoning, ReasoningParser):
            reasoning, new = self._pass_reasoning(self._reasoning, new, last)
            update.text += reasoning
        update.text += self._release(new, update) if self._stops and not self._reasoning else new

    def forced_tokens(self) -> list[int]:
        """Those that end the reasoning, once its budget is used up and its last character is whole."""
        if self._budgeted.inside and self._count >= self._budget and not self._utf8.getstate()[0] and self._tokenizer:
            return self._tokenizer.encode(self._reasoning_end, add_special_tokens=False)
        return []

    def _pass_reasoning(self, parser: ReasoningParser, new: str, last: bool) -> tuple[str, str]:
        """Split off the text to which stop strings do not apply: the reasoning, and the blank after it."""
        text, self._held = self._held + new, ""
        _, content = parser.feed(new, last)
        if parser.undecided:
            self._held = text
            return "", ""
        if parser.inside:  # what the parser holds may begin a call, which is content
            cut = len(text) - len(parser.held)
            self._held = text[cut:]
            return text[:cut], ""
        if parser.has_reasoned:
            content = content.lstrip()
        if content:
            self._reasoning = None
        return text[: len(text) - len(content)], content

    def _release_channels(self, parser: HarmonyParser, new: str, update: Update) -> str:
        """Stop strings apply only within a message to the user."""
        was_in_text = parser.in_text
        parser.feed(new, last=False)
        if was_in_text and parser.in_text:
            return self._release(new, update)
        text, self._held = self._held + new, ""
        return text

    def _release(self, new: str, update: Update) -> str:
        text = self._held + new
        match = self._first_stop(text) if self._count > self.params.min_tokens else None
        if match:
            at, stop = match
            if self._calls_begin and self._calls_begin.search("".join(self._content) + text[:at]):
                self._stops = []
                return text
            update.finish_reason, update.stop_reason = "stop", stop
            end = at + len(stop) if self.params.include_stop_str_in_output else at
            self.cut = len(text) - end
            return text[:end]
        safe = len(text)
        if not update.finish_reason:
            safe = next(i for i in range(len(text) + 1) if any(stop.startswith(text[i:]) for stop in self._stops))
        self._held = text[safe:]
        if self._calls_begin:
            self._content.append(text[:safe])
        return text[:safe]

    def _first_stop(self, text: str) -> tuple[int, str] | None:
        """The stop string that ends first in the new part of the text, and where it starts."""
        starts = [(text.find(stop, max(len(self._held) - len(stop) + 1, 0)), stop) for stop in self._stops]
        found = [(at, stop) for at, stop in starts if at >= 0]
        return min(found, key=lambda match: (match[0] + len(match[1]), match[0]), default=None)
