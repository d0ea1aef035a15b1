"""Telling a reply's reasoning from its content, as the text arrives."""

from dataclasses import dataclass, replace

from fp8spec.request import Reasoning

THINK, END_THINK = "<think>", "</think>"
START, CHANNEL, MESSAGE, END = "<|start|>", "<|channel|>", "<|message|>", "<|end|>"  # Harmony's
FINAL = f"{CHANNEL}final{MESSAGE}"
MAY_REASON = Reasoning(start=THINK, end=END_THINK)
IS_REASONING = Reasoning(start=None, end=END_THINK)
GEMMA = Reasoning(start="<|channel>thought\n", end="<channel|>", tokens=("<|channel>",))
HARMONY = Reasoning(
    start=None, end=END, tokens=(START, CHANNEL, "<|constrain|>", MESSAGE, END, "<|call|>", "<|return|>"), header=""
)
REASONING_PARSERS = {  # by vLLM's names
    **dict.fromkeys(("deepseek_r1", "deepseek_v3", "kimi_k2", "minimax_m2", "qwen3"), MAY_REASON),
    "glm45": replace(MAY_REASON, lead="\n"),
    "gemma4": GEMMA,
    "openai_gptoss": HARMONY,
}
LONGEST_GAP = 2  # newlines between the reasoning and constrained content


@dataclass(frozen=True)
class Thought:
    text: str


def reasoning_after(prompt: str, continued: str = "", form: Reasoning = MAY_REASON) -> Reasoning | None:
    """Some templates open the reasoning themselves, and some close it to turn it off.

    `continued` is the text of a last message that the reply goes on with.
    """
    if form.header is not None:
        header, begun, text = prompt.rpartition(START)[2].partition(MESSAGE)
        is_open = begun and not any(token in text for token in form.tokens)
        return replace(form, header=header + begun) if is_open else form
    start, opened = (form.start or "").rstrip(), replace(form, start=None)
    if continued.strip():
        return opened if continued.rfind(start) > continued.rfind(form.end) else None
    tail = prompt.rstrip()
    if tail.endswith(start):
        return opened
    return None if tail.endswith(form.end) else form


def markers_of(reasoning: Reasoning | None) -> tuple[str, ...]:
    return (reasoning.start or reasoning.end, reasoning.end, *reasoning.tokens) if reasoning else ()


def marker_start(marker: str, text: str, start: int = 0) -> int:
    """Where `marker` begins, or may yet begin; else the end of the text."""
    found = text.find(marker, start)
    if found >= 0:
        return found
    tails = range(max(start, len(text) - len(marker) + 1), len(text))
    return next((i for i in tails if marker.startswith(text[i:])), len(text))


class ReasoningParser:
    """Text is held back until its meaning is certain, so the result does not depend on how tokens were grouped."""

    def __init__(self, reasoning: Reasoning | None, drop_gap: bool = False) -> None:
        """With `drop_gap`, the newlines that follow the reasoning are not content."""
        self._start = reasoning.start if reasoning else None
        self._end = reasoning.end if reasoning else ""
        self._ends = [self._end, reasoning.call] if reasoning and reasoning.call else [self._end]
        self.held = ""
        self._gap_left = LONGEST_GAP if drop_gap else 0
        self.undecided = self._start is not None
        self.inside = reasoning is not None and not self.undecided
        self.has_reasoned = self.inside

    def feed(self, text: str, last: bool) -> tuple[str, str]:
        """Return more reasoning and more content."""
        text, self.held = self.held + text, ""
        if self.undecided and self._start:
            head = text.lstrip()
            if head.startswith(self._start):
                self.inside = self.has_reasoned = True
                text = head.removeprefix(self._start)
            elif self._start.startswith(head) and not last:
                self.held = text
                return "", ""
            self.undecided = False
        if not self.inside:
            return "", self._after_gap(text)
        found = [text.index(end) for end in self._ends if end in text]
        if found:
            self.inside = False
            return text[: min(found)], self._after_gap(text[min(found) :].removeprefix(self._end))
        cut = len(text) if last else min(marker_start(end, text) for end in self._ends)
        self.held = text[cut:]
        return text[:cut], ""

    def _after_gap(self, content: str) -> str:
        while self.has_reasoned and self._gap_left and content.startswith("\n"):
            content = content[1:]
            self._gap_left -= 1
        if content:
            self._gap_left = 0
        return content
