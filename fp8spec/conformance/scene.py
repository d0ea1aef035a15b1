"""Seeded inputs for the checks: a few sequences, and the design of the model that runs them."""

import math
from dataclasses import dataclass, field, replace

import torch

from fp8spec.conformance.twin import GARBAGE
from fp8spec.kernels.formats import BF16, FP8, WeightFormat
from fp8spec.kernels.protocol import Kernels
from fp8spec.kernels.tensors import Glu, State
from fp8spec.layout import MAX_DRAFTS, Ban, Policy, Row, Sampling, Shape, Slot
from fp8spec.utils.arithmetic import ceil_div

GROWTH = 48  # tokens that a sequence may gain in a scene
POISON = 1  # the token whose embedding holds a NaN, in scenes whose texts end with it
BLANK = 2  # the token whose embedding is all zeros
ORDINARY = 3  # random texts start from this id
OUTLIER = 77  # the feature that `Design.outlier` enlarges


@dataclass(frozen=True)
class Design:
    hidden: int = 128
    intermediate: int = 192  # 0 for no layer at all: each token's logits then depend on that token alone
    heads: int = 4
    kv_heads: int = 2
    head_size: int = 64
    page_size: int = 16
    first_page: int = 0  # the pool's pages below this are allocated, and never touched
    vocab: int = 268
    distinct: int | None = None  # the head's rows repeat after this many, which makes exact ties
    weights: WeightFormat = FP8
    fp8_cache: bool = True
    lm_head: WeightFormat = BF16
    fp8_products: bool = False
    bias: bool = False
    qk_norm: bool = False
    balanced_keys: bool = False
    window: int = 0
    causal: bool = True
    softmax_scale: float | None = None
    embedding_scale: float = 1.0
    update_scale: float = 1.0
    input_range: float | None = None  # where a static input scale saturates
    centred: bool = False  # dense projections have an input mean
    outlier: float = 1.0  # multiplies one feature of each norm's weight
    overdrive: float = 1.0  # multiplies INT8 weights, which then clip at -128 and 127
    kv_range: float = 9.1  # where the FP8 cache saturates; K and V have a spread of about 1.4
    experts: int = 0
    top_k: int = 2
    renormalize: bool = True
    distinct_experts: int | None = None  # the router's rows repeat after this many, which makes exact ties
    recent: bool = False
    sigmoid: bool = False  # routing, with a bias for the choice and a scale for each share
    groups: tuple[int, int] = (1, 1)  # of experts, and how many of them count
    held: tuple[int, int] | None = None  # the first of the experts that this rank holds, and their number
    shared_gate: bool = False  # the router's last output gates the experts' sum, which is then scaled
    glu: Glu = Glu.SILU
    gate_up_spread: float = 1.0
    logit_cap: float = 0.0
    sinks: bool = False
    gated: bool = False
    v_norm: bool = False
    norm_ranks: int = 0  # the QK norm is across heads, of so many ranks
    rotary_key: int = 0  # latent attention, whose latent is `head_size`
    delta: bool = False  # a delta net in place of attention: `heads` of values, and `kv_heads` of keys


@dataclass(frozen=True)
class Sequence:
    """One request in mid-flight. Its text, its cached context and its noise follow from `seed` alone."""

    length: int
    fresh: int = 1  # tokens at its end that are not in the cache
    generated: int = 0  # tokens at its end that are not prompt
    left: int = GROWTH  # tokens that it may still emit
    draft_lag: int = 0  # how far the draft's cache is behind the target's
    seed: int = 0
    alphabet: int | None = None  # how many different tokens its text uses
    ending: tuple[int, ...] = ()
    scored: bool = False  # every fed token goes through the head
    temperature: float = 0.0
    top_k: int = 0
    logprobs: int = -1
    sampling_options: dict[Sampling, float] = field(default_factory=dict)
    biases: dict[int, float] = field(default_factory=dict)
    bans: tuple[tuple[int, ...], ...] = ()  # lines of `State.bans`
    allowed: float | None = None  # the share of tokens that its masks allow

    @property
    def has_options(self) -> bool:
        lists = self.sampling_options or self.biases or self.bans
        return bool(lists or self.scored or self.top_k or self.logprobs >= 0 or self.allowed is not None)


class Scene:
    """The device's state for some sequences. Whatever a kernel has no right to read is NaN or garbage."""

    def __init__(self, kernels: Kernels, design: Design, sequences: list[Sequence], standard: bool = False) -> None:
        self.kernels, self.design, self.sequences = kernels, design, sequences
        self.max_len = max(sequence.length for sequence in sequences) + GROWTH
        self.slots = list(reversed(range(len(sequences))))  # padding rows name slot 0, so it should have an owner
        self._stored = [s.has_options or (standard and s.temperature > 0) for s in sequences]
        state = State.allocate(
            "cpu",
            slots=len(sequences) + 8,
            max_len=self.max_len,
            page_size=design.page_size,
            vocab=design.vocab,
            samples=sum((s.fresh if s.scored else 1) + MAX_DRAFTS for s in sequences) + 128,
            drafts=MAX_DRAFTS,
            top_logprobs=20,
            standard=standard,
        )
        for table in (state.tokens, state.pages, state.bias_ids, state.bans, state.masks, state.logprob_ids):
            table.fill_(GARBAGE)
        for scratch in (state.bias_values, state.logits, state.logprobs, state.proposals):
            if scratch is not None:
                scratch.fill_(math.nan)
        state.policy[Policy.ACCEPTANCE] = 1  # with thresholds of 0, every draft is kept
        state.policy[Policy.COPY_ALONE :] = MAX_DRAFTS
        state.excerpts.fill_(GARBAGE)
        needs = [ceil_div(sequence.length + GROWTH, design.page_size) for sequence in sequences]
        self.pages = sum(needs) + 2
        shuffled = torch.randperm(self.pages, generator=generator(0))[2:].split(needs)
        for slot, sequence, needs_logits, pages in zip(self.slots, sequences, self._stored, shuffled, strict=True):
            state.pages[slot, : len(pages)] = design.first_page + pages
            _admit(state, slot, sequence, needs_logits, design.vocab)
        self.state = replace(state, **{name: t.to(kernels.device) for name, t in vars(state).items() if t is not None})

    def plan(self, chunks: list[int] | None = None, room: int = 0, spare: int = 0) -> Shape:
        """Upload one row for each sequence, as a scheduler would, and return the target's bounds.

        A row feeds at most its entry in `chunks`; 0 makes it padding. The bounds exceed the need by `spare`.
        """
        slots, rows = self.state.slots.tolist(), torch.zeros_like(self.state.rows, device="cpu")
        for index, (sequence, number) in enumerate(zip(self.sequences, self.slots, strict=True)):
            slot = slots[number]
            fresh = slot[Slot.LENGTH] - slot[Slot.CACHED]
            if feed := min(fresh, chunks[index]) if chunks else fresh:
                samples = feed if sequence.scored else int(feed == fresh)
                behind = slot[Slot.CACHED] + feed - slot[Slot.DRAFT_CACHED]
                drafts = room if feed == fresh else 0
                line = number, feed, samples, behind, drafts, index * MAX_DRAFTS, drafts, 0
                rows[index, : Row.PROPOSED] = torch.tensor(line)
        self.state.rows.copy_(rows)
        tokens, samples = (
            rows[:, Row.FEED] + rows[:, Row.DRAFTS_LEFT],
            int((rows[:, Row.SAMPLES] + rows[:, Row.DRAFTS_LEFT]).sum()),
        )
        count, longest = len(self.sequences) + min(spare, 8), int(tokens.max()) + spare
        return Shape(count, int(tokens.sum()) + spare, max(samples + spare, 1), longest, any(self._stored))

    def draft_shape(self, target: Shape, block: int = 0) -> Shape:
        """Bounds for the draft's next pass, with room for a block of masks in each row."""
        feeds, rows = self.state.rows[:, Row.DRAFT_FEED], target.rows
        tokens, longest = int(feeds.sum()) + 1 + rows * block, max(int(feeds.max()), 1) + block
        return Shape(rows, tokens, rows * max(block, 1), longest, target.needs_logits)

    def column(self, column: Row) -> list[int]:
        return self.state.rows[: len(self.sequences), column].tolist()


def _admit(state: State, index: int, sequence: Sequence, needs_logits: bool, vocab: int) -> None:
    random, length, cached = generator(sequence.seed), sequence.length, sequence.length - sequence.fresh
    text = ORDINARY + torch.randint(sequence.alphabet or vocab - ORDINARY, (length,), generator=random)
    text[length - len(sequence.ending) :] = torch.tensor(sequence.ending)
    state.tokens[index, :length] = text
    low, high = torch.randint(-(2**31), 2**31, (2,), generator=random).tolist()
    slot = {Slot.LENGTH: length, Slot.CACHED: cached, Slot.DRAFT_CACHED: cached - sequence.draft_lag}
    slot |= {Slot.PROMPT: length - sequence.generated, Slot.LIMIT: length + sequence.left}
    slot |= {Slot.SEED_LOW: low, Slot.SEED_HIGH: high, Slot.NEEDS_LOGITS: needs_logits, Slot.TOP_K: sequence.top_k}
    slot |= {Slot.LOGPROBS: sequence.logprobs, Slot.BIASES: len(sequence.biases), Slot.BANS: len(sequence.bans)}
    slot |= {Slot.MASKED: sequence.allowed is not None}
    state.slots[index, list(slot)] = torch.tensor(list(slot.values()), dtype=torch.int32)
    sampling_options = {
        Sampling.TEMPERATURE: sequence.temperature,
        Sampling.TOP_P: 1.0,
        Sampling.REPETITION: 1.0,
    } | sequence.sampling_options
    state.sampling_options[index, list(sampling_options)] = torch.tensor(list(sampling_options.values()))
    state.bias_ids[index, : len(sequence.biases)] = torch.tensor(list(sequence.biases))
    state.bias_values[index, : len(sequence.biases)] = torch.tensor(list(sequence.biases.values()))
    for line, ban in enumerate(sequence.bans):
        state.bans[index, line] = torch.tensor([*ban, *[-1] * (Ban.WIDTH - len(ban))])
    if sequence.allowed is not None:
        bits = torch.rand(*state.masks.shape[1:], 32, generator=random) < sequence.allowed
        state.masks[index] = (bits << torch.arange(32)).sum(-1).int()


def generator(seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(seed)
