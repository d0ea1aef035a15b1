"""Seeded inputs for the checks: a few sequences, a random model of one layer, and the steps that run it."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from fp8spec.conformance.twin import GARBAGE
from fp8spec.kernels.formats import BF16, FP8, INT8_LIMIT, WeightFormat, quantize_int8
from fp8spec.kernels.protocol import Kernels
from fp8spec.kernels.tensors import PLAIN_HEAD, Activations, Attention, Items, Router, State, Weight
from fp8spec.layout import MAX_DRAFTS, Ban, DraftPass, Policy, Row, Sampling, Shape, Slot
from fp8spec.utils.arithmetic import ceil_div

GROWTH = 48  # tokens that a sequence may gain in a scene
POISON = 1  # the token whose embedding holds a NaN, in scenes whose texts end with it
BLANK = 2  # the token whose embedding is all zeros
ORDINARY = 3  # random texts start from this id
OUTLIER = 77  # the feature that `Design.outlier` enlarges
See = Callable[[str, object], None]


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
        shuffled = torch.randperm(self.pages, generator=_generator(0))[2:].split(needs)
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
    random, length, cached = _generator(sequence.seed), sequence.length, sequence.length - sequence.fresh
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


class Model:
    """A random model for a scene. With `blur`, its head is a noisy copy of that without, as a draft's would be."""

    def __init__(self, scene: Scene, blur: float = 0.0) -> None:
        self.scene, self.kernels, self._random = scene, scene.kernels, _generator(1)
        design = scene.design
        table = self._normal(design.vocab, design.hidden)
        table[BLANK] = 0
        if any(POISON in sequence.ending for sequence in scene.sequences):
            table[POISON, 5] = math.nan
        self.table = self.kernels.pack(Weight(table.bfloat16(), design.vocab, design.hidden))
        self.norm_weights = [self._norm_weight(design.hidden) for _ in range(3)]
        for norm_weight in self.norm_weights:
            norm_weight[OUTLIER % design.hidden] *= design.outlier
        head = 2 * self._normal(design.vocab, design.hidden) + blur * self._normal(design.vocab, design.hidden)
        self._head = head[torch.arange(design.vocab) % (design.distinct or design.vocab)]
        self.head = self.head_part(0, design.vocab)
        self.extras = PLAIN_HEAD
        if design.intermediate:
            width = design.heads * design.head_size
            self.qkv = self.projection(width + 2 * design.kv_heads * design.head_size, design.hidden)
            self.out = self.projection(design.hidden, width)
            self.up = self.projection(2 * design.intermediate, design.hidden, design.experts or 1)
            self.down = self.projection(design.hidden, design.intermediate, design.experts or 1)
            self.attention = self._attention()
            self.router = self._router() if design.experts else None

    def head_part(self, first: int, end: int) -> Weight:
        return self._weight(self._head[first:end], self.scene.design.lm_head)

    def reduce_vocabulary(self) -> None:
        """Keep two tokens in three."""
        ids = torch.arange(self.scene.design.vocab, dtype=torch.int32)
        ids = ids[ids % 3 != 1]
        self.head = self._weight(self._head[ids], self.scene.design.lm_head)
        self.extras = replace(self.extras, token_ids=ids.to(self.kernels.device))

    def run(self, shape: Shape, draft: DraftPass | None = None, see: See = lambda *_: None) -> None:
        """One pass. `see` is shown each result before the next call can overwrite it."""
        kernels, state, design = self.kernels, self.scene.state, self.scene.design
        see("arrange", batch := kernels.arrange(state, shape, draft))
        tokens, product = batch.tokens, None
        residual = kernels.embed(self.table, tokens, design.embedding_scale)
        if design.intermediate:
            see("first norm", x := kernels.add_rms_norm(residual, None, self.norm_weights[0], 1e-5, self.qkv, tokens))
            see("QKV linear", product := kernels.linear(x, self.qkv, tokens))
            see("rope", q := kernels.rope(product, self.attention, state, batch))
            see("attend", x := kernels.attend(q, self.attention, state, batch, self.out))
            see("output linear", product := kernels.linear(x, self.out, tokens))
            product = self._mlp(residual, product, tokens, see)
        x = kernels.add_rms_norm(
            residual,
            product,
            self.norm_weights[2],
            1e-6,
            self.head,
            batch.samples,
            final=True,
            update_scale=design.update_scale,
        )
        kernels.sample(x, self.head, state, batch, head=self.extras)

    def _mlp(self, residual: Tensor, product: Tensor, tokens: Items, see: See) -> Tensor:
        kernels, router = self.kernels, self.router

        def norm(added: Tensor | None, into: Weight) -> Activations:
            return kernels.add_rms_norm(
                residual, added, self.norm_weights[1], 0.03, into, tokens, update_scale=self.scene.design.update_scale
            )

        see("second norm", x := norm(product, router.weight if router else self.up))
        if router is None:
            see("up linear", product := kernels.linear(x, self.up, tokens))
            see("silu_mul", x := kernels.silu_mul(product, self.down, tokens))
            see("down linear", product := kernels.linear(x, self.down, tokens))
            return product
        see("router linear", product := kernels.linear(x, router.weight, tokens))
        see("route", routes := kernels.route(product, router, tokens))
        see("experts_up", product := kernels.experts_up(norm(None, self.up), self.up, routes))
        see("silu_mul", x := kernels.silu_mul(product, self.down, routes.pairs))
        see("experts_down", product := kernels.experts_down(x, self.down, routes))
        return product

    def _normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._random)

    def _norm_weight(self, size: int) -> Tensor:
        return (1 + 0.2 * self._normal(size)).to(self.kernels.device)

    def projection(self, outputs: int, inputs: int, experts: int = 1) -> Weight:
        design = self.scene.design
        values = self._normal(experts * outputs, inputs) * (0.3 * self._normal(experts * outputs, 1) + 0.25).exp()
        bias = 0.5 * self._normal(outputs) if design.bias and experts == 1 else None
        limit = INT8_LIMIT if design.weights.int8 else self.kernels.fp8.limit
        scale = design.input_range and design.input_range / limit
        mean = 0.3 * self._normal(inputs) if design.centred and experts == 1 else None
        return self._weight(values, design.weights, bias, scale, experts, mean)

    def _router(self) -> Router:
        design = self.scene.design
        rows = torch.arange(design.experts) % (design.distinct_experts or design.experts)
        weight = self._weight(2 * self._normal(design.experts, design.hidden)[rows], BF16)
        recent = torch.full((design.vocab, design.top_k), 255, dtype=torch.uint8, device=self.kernels.device)
        return Router(weight, design.top_k, design.renormalize, recent if design.recent else None)

    def _weight(
        self,
        values: Tensor,
        format: WeightFormat,
        bias: Tensor | None = None,
        scale: float | None = None,
        experts: int = 1,
        mean: Tensor | None = None,
    ) -> Weight:
        outputs, inputs = len(values) // experts, values.shape[1]
        values = values * inputs**-0.5
        if not format.quantized:
            return self.kernels.pack(Weight(values.bfloat16(), outputs, inputs, bias=bias, experts=experts))
        if format.int8:
            values, scales = quantize_int8(values)
            overdrive = self.scene.design.overdrive
            values, scales = (values * overdrive).clamp(-128, 127).to(torch.int8), scales / overdrive
        elif format.blocked:
            values, scales = self.kernels.fp8.quantize_blocks(values)
            scales = scales.T
        else:
            values, scales = self.kernels.fp8.quantize(values)
        return self.kernels.pack(Weight(values, outputs, inputs, scales, bias, scale, experts, format, mean))

    def _attention(self) -> Attention:
        scene, design, fp8, device = self.scene, self.scene.design, self.kernels.fp8, self.kernels.device
        size, page = design.head_size, design.page_size
        scales = (design.kv_range / fp8.limit, 0.8 * design.kv_range / fp8.limit) if design.fp8_cache else (1.0, 1.0)
        angles = torch.arange(scene.max_len)[:, None] * 1e4 ** (-torch.arange(0, size, 2) / size)
        context = torch.full((2, scene.pages, design.kv_heads, page, size), math.nan)
        for slot, sequence in zip(scene.slots, scene.sequences, strict=True):
            cached = torch.arange(sequence.length - sequence.fresh)
            values = 1.4 * torch.randn(len(cached), 2, design.kv_heads, size, generator=_generator(sequence.seed))
            pages = scene.state.pages[slot].cpu()[cached // page] - design.first_page
            context[:, pages, :, cached % page] = values / torch.tensor(scales)[:, None, None]
        context = fp8.round(context) if design.fp8_cache else context.bfloat16()
        balance = (0.4 * self._normal(design.kv_heads, size)).exp().to(device) if design.balanced_keys else None
        pool = 2, design.first_page + scene.pages, design.kv_heads, page * size
        layer = Attention(
            design.heads,
            design.kv_heads,
            size,
            page,
            rotary=torch.cat([angles.cos(), angles.sin()], 1).to(device),
            cache=torch.empty(pool, dtype=context.dtype, device=device),
            k_scale=scales[0],
            v_scale=scales[1],
            window=design.window,
            q_norm_weight=self._norm_weight(size) if design.qk_norm else None,
            k_norm_weight=self._norm_weight(size) if design.qk_norm else None,
            eps=0.02 if design.qk_norm else 0.0,
            fp8_products=design.fp8_products,
            softmax_scale=design.softmax_scale,
            key_balance=balance,
            causal=design.causal,
        )
        for view, values in zip(self.kernels.view_cache(layer), context, strict=True):
            view[design.first_page :].copy_(values.reshape(-1, *view.shape[1:]))
        return layer


def _generator(seed: int) -> torch.Generator:
    return torch.Generator().manual_seed(seed)
