"""From lm-eval's requests to token ids, by the rules of its `hf` back end. Both sides of a comparison run these."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from lm_eval.api.instance import Instance
from lm_eval.models.utils import normalize_gen_kwargs
from lm_eval.utils import get_rolling_token_windows

from fp8spec.errors import Fp8SpecError, RequestError
from fp8spec.request import SamplingParams
from fp8spec.structured.reasoning import FINAL, GEMMA, HARMONY, MAY_REASON, reasoning_after
from fp8spec.structured.tools import TOOL_FORMATS
from fp8spec.text.chat import FIXED_CLOCK, ChatTemplate
from fp8spec.text.tokenizer import Tokenizer

_QUESTION = "Which is the longest river"
_SAMPLING = ("temperature", "top_p", "top_k", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")
_MAX_GEN_TOKS = 256  # lm-eval's default


@dataclass(frozen=True)
class Score:
    """Its result is the summed logprob of `ids[start:]`, and whether greedy decoding gives those tokens."""

    ids: tuple[int, ...]
    start: int


@dataclass(frozen=True)
class Generate:
    """Its result is the text that follows `ids`. The answer is that text, less any reasoning, up to a stop string."""

    ids: tuple[int, ...]
    until: tuple[str, ...]
    stop_ids: tuple[int, ...]  # those of `until` that are special tokens, which never reach the text
    max_tokens: int
    sampling: tuple[tuple[str, Any], ...]
    seed: int
    think_end: str | None = None  # what ends the reasoning

    def text(self, tokens: Sequence[int], tokenizer: Tokenizer) -> str:
        """Without special tokens, unless one ends the reasoning."""
        kept = tokenizer.encode(self.think_end, add_special_tokens=False) if self.think_end else []
        return tokenizer.decode([token for token in tokens if token in kept or token not in tokenizer.special_ids])

    def is_reasoning(self, text: str) -> bool:
        return self.think_end is not None and self.think_end not in text

    def has_stopped(self, text: str) -> bool:
        return not self.is_reasoning(text) and any(stop in self._after_reasoning(text) for stop in self.until)

    def answer(self, text: str) -> str:
        text = self._after_reasoning(text)
        for stop in self.until:
            text = text.partition(stop)[0]
        return text

    def _after_reasoning(self, text: str) -> str:
        return text.rpartition(self.think_end)[2].lstrip() if self.think_end else text


Job = Score | Generate


@dataclass(frozen=True)
class Encoded:
    """One request of lm-eval's."""

    kind: str
    jobs: tuple[Job, ...]
    truncated: bool
    excess: int = 0  # tokens that its prompt lost to `max_length`

    def answer(self, results: Mapping[Job, Any]) -> Any:
        if self.jobs and isinstance(self.jobs[0], Generate):
            return self.jobs[0].answer(results[self.jobs[0]])
        scores = [results[job] for job in self.jobs]
        total = float(sum(logprob for logprob, _ in scores))
        return (total, all(greedy for _, greedy in scores)) if self.kind == "loglikelihood" else total


@dataclass(frozen=True)
class Encoder:
    """The options from `add_bos_token` on are lm-eval's model arguments."""

    tokenizer: Tokenizer
    max_length: int  # tokens fed to a model; one more can be scored
    max_tokens: int | None = None  # the most to generate, whatever a task says, or to score of one document
    add_bos_token: bool | None = None  # by default the tokenizer decides
    max_gen_toks: int | None = None  # the most to generate, where a task does not say
    enable_thinking: bool | None = None
    think_end_token: str | int | None = None
    chat_template_args: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        for name in ("add_bos_token", "enable_thinking"):
            if not isinstance(getattr(self, name), bool | None):
                raise Fp8SpecError(f"{name} is {getattr(self, name)!r}; it must be true or false")
        for name in ("max_length", "max_gen_toks"):
            value = getattr(self, name)
            if value is not None and (type(value) is not int or value < 1):
                raise Fp8SpecError(f"{name} is {value!r}; it must be a whole number of at least 1")
        if not isinstance(self.chat_template_args, Mapping):
            raise Fp8SpecError(f"chat_template_args is {self.chat_template_args!r}; it must be a mapping")
        if isinstance(self.think_end_token, int) and self.think_end_token not in self.tokenizer.pieces:
            raise Fp8SpecError(f"think_end_token is {self.think_end_token}, which is the id of no token")
        if self.enable_thinking and not (self.think_end or self._own_reasoning):
            raise Fp8SpecError(
                "enable_thinking needs think_end_token, such as </think>, to tell where an answer starts"
            )

    @property
    def prefix(self) -> int:
        """What stands in for an empty context."""
        hf = self.tokenizer.hf
        return hf.eos_token_id if hf.bos_token_id is None else hf.bos_token_id

    @cached_property
    def start(self) -> list[int]:
        """What goes before every text: BOS, or nothing."""
        bos = self.tokenizer.hf.bos_token_id
        added = self.tokenizer.encode("a")[0] == bos if self.add_bos_token is None else self.add_bos_token
        return [bos] if added and bos is not None else []

    @cached_property
    def think_end(self) -> str | None:
        token = self.think_end_token
        return self.tokenizer.decode([token]) if isinstance(token, int) else token or None

    @cached_property
    def _own_reasoning(self) -> tuple[str, str] | None:
        """How a chat's prompt ends, and what ends the reply's reasoning, for families whose templates show both."""
        try:
            syntax = self._template.syntax
        except RequestError:  # it has no usable template
            return None
        form, calls = syntax.reasoning, TOOL_FORMATS.get(syntax.tool_format or "")
        if form is None or (form == MAY_REASON and not (calls and calls.head and "tools" in syntax.variables)):
            return None
        if form == GEMMA and not (self.enable_thinking or self.chat_template_args.get("enable_thinking")):
            return None
        opening = self.chat([{"role": "user", "content": _QUESTION}]).rpartition(_QUESTION)[2]
        if not reasoning_after(opening, form=form):
            return None
        return opening, FINAL if form == HARMONY else form.end

    def _think_end_after(self, context: str) -> str | None:
        if self.think_end or not self._own_reasoning:
            return self.think_end
        opening, end = self._own_reasoning
        return end if self.enable_thinking or context.endswith(opening) else None

    def ids(self, text: str) -> list[int]:
        started = text.startswith(self.tokenizer.decode([self.prefix]))  # as a chat template leaves it
        if started or self.add_bos_token is False:
            return self.tokenizer.encode(text, add_special_tokens=False)
        ids = self.tokenizer.encode(text)
        return ids if ids[:1] == self.start else self.start + ids

    def chat(self, messages: list[dict[str, str]], add_generation_prompt: bool = True) -> str:
        variables = dict(self.chat_template_args)
        if self.enable_thinking is not None:
            variables["enable_thinking"] = self.enable_thinking
        return self._template.render(messages, continue_final_message=not add_generation_prompt, variables=variables)

    @cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate(self.tokenizer, clock=FIXED_CLOCK)

    def encode(self, request: Instance, seed: tuple[int, ...]) -> Encoded:
        """Requests that must draw different samples need different values of `seed`."""
        if request.request_type == "generate_until":
            return self._generation(request.args[0], request.args[1], seed)
        if request.request_type == "loglikelihood":
            return self._pair(request.args[0], request.args[1])
        ids = self.ids(request.args[0])
        kept = ids[: self.max_tokens]
        windows = get_rolling_token_windows(kept, self.prefix, self.max_length, context_len=1)
        jobs = tuple(Score((*fed, scored[-1]), len(fed) + 1 - len(scored)) for fed, scored in windows)
        return Encoded("loglikelihood_rolling", jobs, len(kept) < len(ids))

    def _pair(self, context: str, continuation: str) -> Encoded:
        if self.enable_thinking:
            raise Fp8SpecError("with enable_thinking a reply starts with reasoning, so a given answer cannot be scored")
        head = self.ids(context.rstrip()) if context else []  # trailing space belongs to the next word's token
        ids = self.ids(context + continuation) if head else self.tokenizer.encode(context + continuation, False)
        # An answer can merge into the context's last token, so it is scored from where the ids differ.
        start = shared_start(head, ids)
        if start == 0:
            ids, start = ids if ids[:1] == [self.prefix] else [self.prefix, *ids], 1
        if start == len(ids):
            raise Fp8SpecError(f"the answer {continuation!r} has no tokens, so it would score as certain")
        if len(ids) - start > self.max_length:
            raise Fp8SpecError(f"an answer has {len(ids) - start} tokens, more than max_length ({self.max_length})")
        excess = max(len(ids) - self.max_length - 1, 0)
        return Encoded("loglikelihood", (Score(tuple(ids[excess:]), start - excess),), excess > 0, excess)

    def _generation(self, context: str, raw: dict[str, Any], seed: tuple[int, ...]) -> Encoded:
        given = {key: value for key, value in raw.items() if value is not None}
        options: dict[str, Any] = dict(normalize_gen_kwargs(given, self.max_gen_toks or _MAX_GEN_TOKS))
        until = tuple(stop for stop in options.pop("until") if stop)
        asked = options.pop("max_gen_toks")
        count = self.max_tokens or asked
        sampled = options.pop("do_sample")
        sample_seed = random.Random(repr((seed, options.pop("seed", None)))).getrandbits(63)
        options.setdefault("temperature", 1.0 if sampled else 0.0)
        if sampled and not options["temperature"]:
            raise Fp8SpecError("do_sample is true but temperature is 0; give a temperature, or set do_sample to false")
        if options.pop("num_beams", 1) != 1 or options.keys() - set(_SAMPLING):
            raise Fp8SpecError(f"generation_kwargs {raw} are not supported; there are seed, {', '.join(_SAMPLING)}")
        SamplingParams(**options)  # refuses a bad value before any model runs
        if count >= self.max_length:
            raise Fp8SpecError(f"{count} new tokens leave no room for a prompt in max_length ({self.max_length})")
        ids = self.ids(context) or [self.prefix]
        excess = max(len(ids) + count - self.max_length, 0)
        job = Generate(
            tuple(ids[excess:]),
            until,
            tuple(sorted(token for text, token in self._special_tokens.items() if text in until)),
            count,
            tuple(sorted(options.items())),
            sample_seed if sampled else 0,  # so that equal greedy requests are one job
            self._think_end_after(context),
        )
        return Encoded("generate_until", (job,), excess > 0, excess)

    @cached_property
    def _special_tokens(self) -> dict[str, int]:
        return {self.tokenizer.decode([token]): token for token in self.tokenizer.special_ids}


def shared_start(one: Sequence[Any], other: Sequence[Any]) -> int:
    """How many tokens, or characters, the two start with alike."""
    differing = (i for i, (ours, theirs) in enumerate(zip(one, other, strict=False)) if ours != theirs)
    return next(differing, min(len(one), len(other)))


def different_ids(what: str) -> Fp8SpecError:
    return Fp8SpecError(
        f"{what} gets different token ids from the two tokenizers, so the runs cannot be compared; "
        "look at their start tokens and chat templates"
    )
