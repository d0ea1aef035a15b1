"""The host's counters for one request, and the plan of a step."""

from collections import deque
from dataclasses import dataclass, field

import numpy as np

from fp8spec.layout import BINS, Policy
from fp8spec.request import NoDraft, Request


@dataclass
class Rate:
    """A success rate. Its owner lowers `weight` over time, so that a little news moves it after a pause."""

    mean: float = 0.0
    weight: float = 0.0  # how many trials it stands for

    def add(self, hit: bool) -> None:
        self.weight += 1
        self.mean += (float(hit) - self.mean) / self.weight


@dataclass
class Copying:
    """How lookups have gone for one request."""

    match: int = 0  # the length that its last match has grown to, or 0 if the text has left it
    unbroken: bool = False  # the last step emitted a copy, and the text still follows it
    tokens: float = 0.0  # that it emitted lately, while lookups ran
    copied: float = 0.0  # those of them in steps where two or more copied drafts were accepted


@dataclass(eq=False)
class Sequence:
    request: Request
    tokens: list[int]  # the prompt, and all that the host has seen emitted
    limit: int  # the most that `tokens` may grow to
    seed: int = 0
    bans: list[tuple[int, int, list[int]]] = field(default_factory=list)  # token, until position, after these tokens
    needs_logits: bool = False  # see `Slot.NEEDS_LOGITS`
    unscored: int = 0  # how many of the prompt's last tokens still need their logprobs
    prefix_hit_tokens: int | None = None  # what the prefix cache gave; None until it is first admitted
    page_keys: list[bytes] = field(default_factory=list)  # of its full pages, in the prefix cache
    acceptance: Rate = field(default_factory=Rate)
    copying: Copying = field(default_factory=Copying)
    epoch: int = 0  # rises when it leaves the device, which voids its steps in flight

    # While it runs:
    slot: int = -1
    pages: list[int] = field(default_factory=list)
    window_pages: deque[int] = field(default_factory=deque)  # in the pool that keeps a window
    window_start: int = 0  # the index of the first of those
    page_breaks: int = 0  # pages that do not follow the one before
    published_pages: int = 0  # pages offered to the prefix cache
    draft_pages: int = 0  # pages marked as holding the drafter's KV
    kv_length: int = 0  # positions with the target's KV, as of the last step read back
    prefill_left: int = 0  # known tokens not yet planned; at 0 the sequence is decoding
    max_in_flight: int = 0  # the most that steps in flight can add to `kv_length`
    min_in_flight: int = 0  # the least that steps in flight will add to `tokens`
    draft_kv_length: int = 0  # as `kv_length`, for a draft model
    in_flight: "PlannedRow | None" = None  # its row in the latest step, until that is read back

    @property
    def generated(self) -> int:
        return len(self.tokens) - len(self.request.prompt)

    @property
    def remaining(self) -> int:
        """The most tokens that steps not yet planned can emit."""
        return self.limit - len(self.tokens) - self.min_in_flight


@dataclass
class PlannedRow:
    """One sequence's part in a step. `feed`, `samples` and `draft_feed` are as in `fp8spec.layout.Row`."""

    sequence: Sequence
    epoch: int
    feed: int
    samples: int
    emits: bool  # false for each chunk of a prefill but the last
    decodes: bool
    draft_feed: int = 0
    draft_lag: int = 0  # the most that a draft model's KV trails the target's, before this step
    drafts: int = 0  # the most that a model may make
    copies: int = 0  # the most drafts that a lookup may make in its place
    excerpt: list[int] | None = None  # of an earlier output, for that lookup
    no_draft: NoDraft | None = None  # why it may make none, if the reason is its own and not the whole step's

    @property
    def most_drafts(self) -> int:
        return max(self.drafts, self.copies)

    @property
    def void(self) -> bool:
        """Its sequence was preempted or removed after the step was planned."""
        return self.epoch != self.sequence.epoch


@dataclass
class StepPlan:
    rows: list[PlannedRow] = field(default_factory=list)  # decoding rows first
    admitted: list[Sequence] = field(default_factory=list)
    new_pages: list[tuple[int, int, int]] = field(default_factory=list)  # slot, index in its table, page
    new_window_pages: list[tuple[int, int, int]] = field(default_factory=list)
    # See `fp8spec.layout.Policy`. Zeros keep all of a model's drafts, and copy nothing.
    policy: np.ndarray = field(default_factory=lambda: np.zeros((Policy.HEIGHT, BINS), np.float32))
    probe: bool = False  # a model's drafts are thought to lose, and this step checks
    lookup_probe: bool = False  # the same for lookups
    no_draft: NoDraft = NoDraft.LOW_ACCEPTANCE  # why the controller withholds drafts, from the rows where it does
