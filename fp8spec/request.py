"""What goes into the engine, and what comes out of it."""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum
from numbers import Integral, Real
from typing import Any, Protocol

import numpy as np

from fp8spec.errors import RequestError


@dataclass(frozen=True, kw_only=True)
class StructuredOutputsParams:
    """The format of a reply, under vLLM's names. Exactly one of the first six is given."""

    json: Mapping[str, Any] | str | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None
    structural_tag: str | None = None
    disable_any_whitespace: bool = False
    disable_additional_properties: bool = False
    whitespace_pattern: str | None = None

    def __post_init__(self) -> None:
        kinds = (self.json, self.json_object or None, self.regex, self.choice, self.grammar, self.structural_tag)
        if sum(kind is not None for kind in kinds) != 1:
            self._refuse("needs exactly one of json, json_object, regex, choice, grammar and structural_tag")
        if not isinstance(self.json, Mapping | str | None):
            self._refuse("takes a JSON schema as a dict or as text")
        for name in ("regex", "grammar", "structural_tag", "whitespace_pattern"):
            if not isinstance(getattr(self, name), str | None):
                self._refuse(f"takes {name} as text")
        for name in ("json_object", "disable_any_whitespace", "disable_additional_properties"):
            if not isinstance(getattr(self, name), bool | None):
                self._refuse(f"takes {name} as true or false")
        listed = isinstance(self.choice, list | tuple) and all(isinstance(option, str) for option in self.choice)
        if self.choice is not None and not (listed and self.choice):
            self._refuse("takes choice as a list of at least one string")

    def _refuse(self, reason: str) -> None:
        raise RequestError(f"structured_outputs {reason}", "structured_outputs")

    @property
    def is_json(self) -> bool:
        return self.json is not None or bool(self.json_object)


@dataclass(kw_only=True)
class SamplingParams:
    """vLLM's sampling options, with its defaults."""

    n: int = 1
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] | None = None
    allowed_token_ids: list[int] | None = None
    bad_words: list[str] | None = None
    max_tokens: int | None = 16  # None: up to the context limit
    min_tokens: int = 0
    stop: str | list[str] | None = None
    stop_token_ids: list[int] | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    detokenize: bool = True
    skip_special_tokens: bool = True
    structured_outputs: StructuredOutputsParams | None = None

    def __post_init__(self) -> None:
        self._check("n", Integral, 1)
        self._check("temperature", Real, 0)
        self._check("top_p", Real, 0, 1, above=True)
        self._check("top_k", Integral, -1)
        self._check("min_p", Real, 0, 1)
        self._check("presence_penalty", Real, -2, 2)
        self._check("frequency_penalty", Real, -2, 2)
        self._check("repetition_penalty", Real, 1e-6, 1e6)
        if self.seed is not None:
            self._check("seed", Integral, -(2**63), 2**64 - 1)
        for name in ("max_tokens", "logprobs", "prompt_logprobs"):
            if getattr(self, name) is not None:
                self._check(name, Integral, 0)
        self._check("min_tokens", Integral, 0, math.inf if self.max_tokens is None else self.max_tokens)
        for name in ("ignore_eos", "include_stop_str_in_output", "detokenize", "skip_special_tokens"):
            if getattr(self, name) not in (True, False):
                raise RequestError(f"{name} must be true or false, got {getattr(self, name)!r}", name)
        if not isinstance(self.structured_outputs, StructuredOutputsParams | None):
            raise RequestError("structured_outputs must be a StructuredOutputsParams", "structured_outputs")
        if 0 < self.temperature < 0.01:  # as vLLM does
            self.temperature = 0.01
        if not all(isinstance(stop, str) and stop for stop in self.stop_strings):
            raise RequestError("stop must be text, and cannot contain an empty string", "stop")
        if self.stop_strings and not self.detokenize:
            raise RequestError("stop strings need detokenize=True", "stop")
        if isinstance(self.bad_words, str) or not all(isinstance(w, str) and w.strip() for w in self.bad_words or ()):
            raise RequestError("bad_words must be a list of words, none of them empty", "bad_words")
        if self.allowed_token_ids is not None and not self.allowed_token_ids:
            raise RequestError("allowed_token_ids cannot be empty", "allowed_token_ids")
        if any(not isinstance(value, Real) or math.isnan(value) for value in (self.logit_bias or {}).values()):
            raise RequestError("logit_bias values must be numbers", "logit_bias")

    def _check(self, name: str, kind: type, low: float, high: float = math.inf, above: bool = False) -> None:
        value: Any = getattr(self, name)
        right_kind = isinstance(value, kind)
        if not right_kind or not low <= value <= high or value == math.inf or (above and value == low):
            bounds = f"{'above' if above else 'at least'} {low}" + (f" and at most {high}" if high < math.inf else "")
            noun = "a whole number" if kind is Integral else "a number"
            raise RequestError(f"{name} must be {noun} {bounds}, got {value!r}", name)

    @property
    def stop_strings(self) -> list[str]:
        return [self.stop] if isinstance(self.stop, str) else list(self.stop or ())


# The keys of generation_config.json that give a request's defaults, and the options that they set.
_SAME_NAME = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty", "presence_penalty", "frequency_penalty")
DEFAULT_KEYS = {key: key for key in (*_SAME_NAME, "skip_special_tokens")} | {"max_new_tokens": "max_tokens"}


def sampling_defaults(generation_config: Mapping[str, Any]) -> tuple[dict[str, Any], list[RequestError]]:
    """The valid defaults, and what is wrong with each of the others."""
    defaults, problems = {}, []
    for key, option in DEFAULT_KEYS.items():
        if generation_config.get(key) is not None:
            try:
                SamplingParams(**{option: generation_config[key]})
                defaults[option] = generation_config[key]
            except RequestError as error:
                problems.append(error)
    return defaults, problems


class Constraint(Protocol):
    """A grammar, as the engine sees it. It follows one sequence."""

    def fill_masks(self, drafts: Sequence[int], masks: np.ndarray) -> None:
        """Set `masks[i]` (int32, a bit a token) to what may follow `drafts[:i]`, for i up to len(drafts).

        Lines after an illegal draft may be left as they are. The constraint does not advance.
        """

    @property
    def may_end(self) -> bool:
        """Whether the reply is complete, so that a stop token would end it."""

    def advance(self, token: int) -> bool:
        """Take a token that was drawn. False refuses it: its position must be drawn again, under a new mask."""

    def failure(self) -> RequestError | None:
        """Why the masks allow nothing, if the grammar is to blame."""

    def release(self) -> None:
        """The sequence has ended, so its state can be freed."""

    def check(self, cut: int) -> RequestError | None:
        """What is wrong with the finished reply, less its last `cut` characters."""


@dataclass(frozen=True)
class Reasoning:
    """How to tell a reply's reasoning from its content."""

    start: str | None  # a reply that begins with this reasons; None if the prompt has already opened the reasoning
    end: str
    call: str = ""  # the marker of a tool call, if that also ends the reasoning
    lead: str = ""  # a blank that the model writes before `start`
    tokens: tuple[str, ...] = ()  # special ones that the parser has to see, besides `start` and `end`
    header: str | None = None  # only in Harmony: that of a message whose text the prompt has begun, or else empty


@dataclass
class Request:
    """One sequence to generate. For `n` above 1, add one request for each of `choices(params)`."""

    id: str
    prompt: list[int]
    params: SamplingParams
    cache_salt: str | None = None
    constraint: Constraint | None = None
    reasoning: Reasoning | None = None  # stop strings apply only to what follows it
    reasoning_budget: int | None = None  # after so many tokens, the engine ends the reasoning. Not with logprobs.
    calls_begin: re.Pattern[str] | None = None  # nor do they apply once the content matches this
    markers: tuple[str, ...] = ()  # special tokens that stay in the text, for a tool parser
    score_from: int = 1  # with `prompt_logprobs`: the first token to score; those before may come from the cache
    keep_logits: bool = False  # with `prompt_logprobs`: also return the prompt's whole logits
    mark_drafted: bool = False  # say of each token whether a drafter had proposed it


def choices(params: SamplingParams) -> list[SamplingParams]:
    """Split `n` samples into single ones. As in vLLM, choice i is seeded with seed + i."""
    seeds = [None if params.seed is None else (params.seed + i) % 2**64 for i in range(params.n)]
    return [replace(params, n=1, seed=seed) for seed in seeds]


@dataclass(frozen=True, slots=True)
class TokenLogprobs:
    """The model's own logprobs at one position, before any sampling option."""

    token: int
    logprob: float
    rank: int  # from 1
    top: list[tuple[int, float]]  # best first
    offset: int = 0  # of a generated token: the characters of the reply that come before its text


@dataclass
class Update:
    """What one step added to one request. Its last update has a finish reason."""

    id: str
    tokens: list[int] = field(default_factory=list)
    text: str = ""  # never half a character, and never the start of a stop string
    logprobs: list[TokenLogprobs] = field(default_factory=list)  # one for each token, if asked for
    drafted: list[bool] = field(default_factory=list)  # one for each token, if asked for
    prompt_logprobs: list[TokenLogprobs] = field(default_factory=list)  # the next few, from `score_from` on
    prompt_logits: np.ndarray | None = None  # float32, a line for each of `prompt_logprobs`
    cached_tokens: int = 0  # of the prompt, found in the prefix cache
    finish_reason: str | None = None  # stop, length or error
    stop_reason: int | str | None = None  # the stop token or string, unless it was the model's end token
    error: Exception | None = None  # a RequestError if the request itself is to blame

    def extend(self, later: "Update") -> None:
        self.tokens += later.tokens
        self.text += later.text
        self.logprobs += later.logprobs
        self.drafted += later.drafted
        self.prompt_logprobs += later.prompt_logprobs
        self.finish_reason, self.stop_reason, self.error = later.finish_reason, later.stop_reason, later.error


class NoDraft(StrEnum):
    """Why a request went through a decode step with no draft verified."""

    DISABLED = "disabled"  # there is no drafter
    LOAD = "load"  # even good drafts would cost more than they save, or the step has no tokens or pages to spare
    LOW_ACCEPTANCE = "low_acceptance"  # drafts like this one have been rejected too often
    NO_MATCH = "no_match"  # the drafter had nothing to offer
    CONTEXT = "context"  # the request has outgrown the drafter's context
    CATCHING_UP = "catching_up"  # the drafter has not read the text so far
    LAST_TOKEN = "last_token"  # the request may have only one more token


@dataclass
class Acceptance:
    """One drafter's verified and accepted drafts, by position in the run."""

    drafted: list[int]
    accepted: list[int]


@dataclass
class Stats:
    """The engine's counters since it started, and its gauges."""

    steps: int = 0
    prompt_tokens: int = 0
    generation_tokens: int = 0
    prefix_cache_queries: int = 0  # in tokens
    prefix_cache_hits: int = 0
    preemptions: int = 0
    verified_runs: int = 0  # a run is one request's drafts in one step
    draft_tokens: int = 0
    accepted_tokens: int = 0
    by_drafter: dict[str, Acceptance] = field(default_factory=dict)
    undrafted: dict[NoDraft, int] = field(default_factory=lambda: dict.fromkeys(NoDraft, 0))  # decoding rows
    clipped_values: int = 0  # K and V values that saturated FP8
    running: int = 0
    waiting: int = 0
    kv_cache_usage: float = 0.0  # share of pages held by running requests
    fragmentation: float = 0.0  # share of steps from a running request's page to its next that are not contiguous
    draft_length: float = 0.0  # mean over the decoding rows of the last step

    @staticmethod
    def for_drafters(methods: list[str], positions: int) -> "Stats":
        return Stats(by_drafter={method: Acceptance([0] * positions, [0] * positions) for method in methods})

    @property
    def accepted_per_position(self) -> list[int]:
        return [sum(counts) for counts in zip(*(own.accepted for own in self.by_drafter.values()), strict=True)]

    def count_run(self, method: str, drafts: int, accepted: int) -> None:
        self.verified_runs += 1
        self.draft_tokens += drafts
        self.accepted_tokens += accepted
        own = self.by_drafter[method]
        for position in range(drafts):
            own.drafted[position] += 1
            own.accepted[position] += position < accepted
