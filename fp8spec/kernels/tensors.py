"""The arguments of the kernels: plain bundles of device tensors."""

from dataclasses import dataclass, replace
from enum import IntEnum

import torch
from torch import Tensor

from fp8spec.kernels.formats import BF16, FP8, INT8, INT8_ROTATED, ROTATION, WeightFormat
from fp8spec.layout import (
    ABSENT,
    BINS,
    EXCERPT,
    MAX_BANS,
    MAX_BIASES,
    MAX_DRAFTS,
    Ban,
    Policy,
    Row,
    Sampling,
    Shape,
    Slot,
)
from fp8spec.utils.arithmetic import ceil_div

MASK_BITS = 32  # tokens in one word of a mask
MOST_SHARES = 8  # the most ranks whose shares of a sum a norm is given apart
DELTA_HEAD = 128  # features of each head of a delta net
TAPS = 4  # tokens that its convolution spans
PENDING = MAX_DRAFTS + 1  # lines for the tokens that it has read, and that may yet be rejected
RECENT = PENDING + TAPS - 1  # lines for the convolution's inputs


class Glu(IntEnum):
    """How an MLP joins its gate and up halves."""

    SILU = 0  # silu(gate) * up
    GELU = 1  # the same with GELU's tanh form
    CLAMPED = 2  # gpt-oss's: g * sigmoid(CLAMPED_SLOPE * g) * (up + 1), with g at most, and up within, CLAMP


CLAMP, CLAMPED_SLOPE = 7.0, 1.702


@dataclass(frozen=True)
class Weight:
    """A matrix that maps `inputs` features to `outputs`. FP8 scales are in terms of the back end's FP8 type."""

    values: Tensor  # [experts * outputs, inputs]; after `Kernels.pack`, in the back end's own layout
    outputs: int
    inputs: int
    scales: Tensor | None = None  # float32, of `format.scales_shape(experts * outputs, inputs)`
    bias: Tensor | None = None  # float32 [experts * outputs]
    input_scale: float | None = None  # a static scale for FP8 or INT8 inputs; without it each token gets its own
    experts: int = 1  # stacked matrices. Packed, each is one equally long run of the values' bytes.
    format: WeightFormat = BF16
    # float32 [inputs], subtracted from the inputs before they are rotated and rounded. `bias` makes up for it.
    input_mean: Tensor | None = None
    # A small matrix that steers others, as a router does. Its product is not rounded to BF16, and outlives theirs.
    gating: bool = False

    @staticmethod
    def taking(inputs: int) -> "Weight":
        """To be named as `into`, for activations that are only rounded to BF16."""
        return Weight(torch.empty(0, dtype=torch.bfloat16), 0, inputs)

    def __post_init__(self) -> None:
        """Native kernels trust the format, and would read past the end of anything that does not fit it."""
        expected = self.format.scales_shape(self.experts * self.outputs, self.inputs)
        found = None if self.scales is None else tuple(self.scales.shape)
        if found != expected:
            raise ValueError(f"a weight in format {self.format.name!r} needs scales of shape {expected}, not {found}")
        if self.format.rotated and self.inputs % ROTATION:
            raise ValueError(f"a rotated weight needs a multiple of {ROTATION} inputs, not {self.inputs}")
        if self.input_mean is None:
            return
        if self.format not in (FP8, INT8, INT8_ROTATED) or self.input_scale is not None or self.experts > 1:
            raise ValueError("an input mean needs a dense FP8 or INT8 weight, with a dynamic scale for each token")
        if self.input_mean.shape != (self.inputs,) or self.input_mean.dtype != torch.float32:
            raise ValueError(f"a weight with {self.inputs} inputs needs an input mean of as many float32 values")


@dataclass(frozen=True)
class Activations:
    """The input of one `Weight`: less its `input_mean`, and rounded to its `format.inputs`."""

    values: Tensor  # [tokens, inputs]. INT8 values lie within 127 of 0. The CPU back end holds FP8 values in BF16.
    scales: Tensor | None = None  # float32, of `InputFormat.scales_shape`


@dataclass(frozen=True)
class Attention:
    """One layer's attention, with its part of the model's KV pool."""

    heads: int
    kv_heads: int
    head_size: int
    page_size: int  # a power of two, at least 16
    rotary: Tensor  # float32 [positions, head_size]: cosines, then sines; feature i pairs with i + head_size / 2
    cache: Tensor  # FP8 or BF16 [2, pages, kv_heads, page_size * head_size]; see `Kernels.view_cache`
    k_scale: float = 1.0  # cached value times scale is the real value; 1 for a BF16 cache
    v_scale: float = 1.0
    window: int = 0  # a token sees this many positions, itself included; 0 for all
    q_norm_weight: Tensor | None = None  # float32 [head_size]: RMS norm of each head, before RoPE
    k_norm_weight: Tensor | None = None
    eps: float = 0.0
    fp8_products: bool = False  # round Q and the probabilities to FP8, not BF16; needs an FP8 cache
    softmax_scale: float | None = None  # multiplies the products of Q and K; None for head_size ** -0.5
    # float32 [kv_heads, head_size]. After RoPE, K becomes hadamard(k * key_balance), and Q hadamard(q / key_balance).
    # Their product is as it was, but no few features carry it, so their rounding errors average out.
    key_balance: Tensor | None = None
    causal: bool = True  # else a token also sees the later ones of its row's span
    v_norm: bool = False  # an RMS norm of each head of V, with no gain
    sinks: Tensor | None = None  # float32 [heads]: one more score, unscaled, whose value is zero
    gated: bool = False  # Q, K and V are followed by a gate for each feature of Q, whose sigmoid multiplies the result
    # Latent attention has one KV head, and its cache holds no V: [1, pages, 1, page_size * key_size]. A key is the
    # latent, which is also the value, and then this many features, which alone are rotated. `k_scale` is theirs, and
    # `v_scale` the latent's. The two norms are those of the query's latent and of this one.
    rotary_key: int = 0

    def __post_init__(self) -> None:
        """Native kernels would read past the end of a balance, or of a head, that does not fit."""
        if self.key_balance is None:
            return
        if self.head_size % ROTATION:
            raise ValueError(f"balanced keys need a head size that is a multiple of {ROTATION}, not {self.head_size}")
        if self.key_balance.shape != (self.kv_heads, self.head_size) or self.key_balance.dtype != torch.float32:
            raise ValueError(f"a key balance must be float32, of shape {(self.kv_heads, self.head_size)}")

    @property
    def score_scale(self) -> float:
        """What turns the product of Q and a cached K into the softmax's input."""
        softmax_scale = self.head_size**-0.5 if self.softmax_scale is None else self.softmax_scale
        return (self.v_scale if self.rotary_key else self.k_scale) * softmax_scale

    @property
    def key_size(self) -> int:
        return self.head_size + self.rotary_key


@dataclass(frozen=True)
class DeltaRule:
    """One layer's gated delta net, with what it remembers of each slot's sequence.

    Its *channels* are the heads of q, then those of k, then those of v. A *line* is all that the recurrence needs of a
    token: its channels, then beta and the decay of each value head. A state takes in only tokens before `Slot.LENGTH`.
    The lines of drafts wait in `pending`, and the next pass replays those that were accepted. So nothing is undone.
    """

    key_heads: int
    value_heads: int
    taps: Tensor  # float32 [TAPS, channels]; the last is for the newest token
    rates: Tensor  # float32 [value_heads]: the decay is exp(-rate * softplus(a + time_bias))
    time_bias: Tensor
    norm_weight: Tensor  # float32 [DELTA_HEAD]
    eps: float
    states: Tensor  # float32 [slots, value_heads, key features, value features]; garbage before a sequence's first pass
    held: Tensor  # int32 [slots]: the positions that each state has taken in
    pending: Tensor  # float32 [slots, PENDING, line], by position modulo that
    recent: Tensor  # BF16 [slots, RECENT, channels]: the convolution's inputs, by position modulo that

    @property
    def channels(self) -> int:
        return self.recent.shape[2]

    @property
    def line(self) -> int:
        return self.pending.shape[2]

    @staticmethod
    def memory(
        device: torch.device | str, slots: int, key_heads: int, value_heads: int, dtype: torch.dtype = torch.bfloat16
    ) -> dict[str, Tensor]:
        """The fields that it remembers in. A line is padded to a multiple of 16, so that its loads are wide."""
        channels = (2 * key_heads + value_heads) * DELTA_HEAD
        return {
            "states": torch.empty(slots, value_heads, DELTA_HEAD, DELTA_HEAD, device=device),
            "held": torch.zeros(slots, dtype=torch.int32, device=device),
            "pending": torch.empty(slots, PENDING, channels + 16 * ceil_div(2 * value_heads, 16), device=device),
            "recent": torch.empty(slots, RECENT, channels, dtype=dtype, device=device),
        }


@dataclass(frozen=True)
class Items:
    """The tokens or the samples of a forward pass, packed at the front of a table. After `count` comes padding."""

    table: Tensor  # int32 [bound, Item.WIDTH]
    count: Tensor  # int32 [1]


@dataclass(frozen=True)
class Router:
    """How one MoE layer chooses experts."""

    weight: Weight  # BF16 and `gating`, with an output for each expert
    top_k: int
    renormalize: bool  # a token's shares sum to 1; else they are the chosen experts' scores
    recent: Tensor | None = None  # int16 [vocab, top_k]: if present, each token's choices are noted under its id
    # float32 [experts]. With it, scores are sigmoids and not a softmax, and experts are chosen by score plus bias.
    choice_bias: Tensor | None = None
    groups: int = 1  # equal runs of experts. Each is worth the sum of its best two, and only the `top_groups` count.
    top_groups: int = 1
    share_scales: Tensor | None = None  # float32 [experts]: multiplies each one's share, last of all
    gates_shared: bool = False  # the weight has one more output, for the gate of a shared expert

    @property
    def experts(self) -> int:
        return self.weight.outputs - self.gates_shared


@dataclass(frozen=True)
class Routes:
    """Where the tokens of a pass go. Pair `token * top_k + i` is a token with its i-th best expert."""

    shares: Tensor  # float32 [tokens, top_k]: the routing weights
    pairs: Items  # the table is [tokens * top_k, 1], and lists the pairs by expert; within one, in any order
    starts: Tensor  # int32 [experts + 1]: where each expert's pairs begin in that table
    others: int = 0  # experts that are not in `starts`, since other ranks hold them

    def within(self, first: int, count: int) -> "Routes":
        """For a rank that holds `count` experts, from `first` on."""
        return replace(self, starts=self.starts[first : first + count + 1], others=len(self.starts) - 1 - count)


@dataclass(frozen=True)
class HeadExtras:
    """What an LM head may have beyond its matrix. All but the cap are a drafter's."""

    token_ids: Tensor | None = None  # int32 [outputs], rising: the target's id of each output, if it has fewer
    # A product with a line for each draft of a block, from `Row.SAMPLE_START` on. That of the row's next draft is added
    # to its logits. It has one column more than they do: the logit of the chance that the draft is accepted.
    block_logits: Tensor | None = None
    # float32 [vocab]: added to that column, by the token before the draft. With it, that chance is the confidence.
    confidence_bias: Tensor | None = None
    cap: float = 0.0  # if set, a logit becomes cap * tanh(logit / cap) before anything is added


PLAIN_HEAD = HeadExtras()


@dataclass(frozen=True)
class Batch:
    """One forward pass of one model, as `Kernels.arrange` built it."""

    shape: Shape
    draft: bool
    spans: Tensor  # int32 [shape.rows, Span.WIDTH]
    tokens: Items
    samples: Items


@dataclass(frozen=True)
class State:
    """All that lives on the device between steps, apart from weights and KV. `fp8spec.layout` names the columns."""

    slots: Tensor  # int32 [slots, Slot.WIDTH]
    sampling_options: Tensor  # float32 [slots, Sampling.WIDTH]
    tokens: Tensor  # int32 [slots, max_len + 1]; drafts are written past LENGTH
    pages: Tensor  # int32 [slots, pages]: the block tables of both models. Unused entries hold garbage.
    bias_ids: Tensor  # int32 [slots, MAX_BIASES], distinct within a slot
    bias_values: Tensor  # float32 [slots, MAX_BIASES]
    bans: Tensor  # int32 [slots, MAX_BANS, Ban.WIDTH]
    masks: Tensor  # int32 [slots, drafts + 1, ceil(vocab / 32)]: by index in the run, a set bit for each allowed token
    rows: Tensor  # int32 [slots, Row.WIDTH]
    excerpts: Tensor  # int32 [slots, EXCERPT], by row: tokens of an earlier output, for its lookup
    policy: Tensor  # float32 [Policy.HEIGHT, BINS]
    logits: Tensor  # float32 [samples, vocab]: scratch for rows that need logits; stays raw inside a prompt
    logprobs: Tensor  # float32 [samples, 1 + top]: the chosen token's, then the top ones
    logprob_ids: Tensor  # int32 [samples, 1 + top]: the chosen token's rank from 1, then the top tokens
    proposals: Tensor | None  # float32 [samples, vocab]: the draft's probabilities. Present under the standard rule.
    window_pages: Tensor | None = None  # as `pages`, for layers that keep only their window. Earlier entries are stale.

    def blank_logits(self, samples: int) -> None:
        """For a head that writes only some tokens' logits."""
        self.logits[:samples].fill_(ABSENT)

    @staticmethod
    def allocate(
        device: torch.device | str,
        *,
        slots: int,
        max_len: int,
        page_size: int,
        vocab: int,
        samples: int,
        drafts: int,
        top_logprobs: int,
        standard: bool,
        windowed: bool = False,
    ) -> "State":
        def ints(*shape: int) -> Tensor:
            return torch.empty(shape, dtype=torch.int32, device=device)

        def floats(*shape: int) -> Tensor:
            return torch.empty(shape, dtype=torch.float32, device=device)

        return State(
            slots=ints(slots, Slot.WIDTH).zero_(),
            sampling_options=floats(slots, Sampling.WIDTH).zero_(),
            tokens=ints(slots, max_len + 1),
            pages=ints(slots, ceil_div(max_len, page_size)),
            bias_ids=ints(slots, MAX_BIASES),
            bias_values=floats(slots, MAX_BIASES),
            bans=ints(slots, MAX_BANS, Ban.WIDTH),
            masks=ints(slots, drafts + 1, ceil_div(vocab, MASK_BITS)),
            rows=ints(slots, Row.WIDTH).zero_(),
            excerpts=ints(slots, EXCERPT),
            policy=floats(Policy.HEIGHT, BINS).zero_(),
            logits=floats(samples, vocab),
            logprobs=floats(samples, 1 + top_logprobs),
            logprob_ids=ints(samples, 1 + top_logprobs),
            proposals=floats(samples, vocab) if standard else None,
            window_pages=ints(slots, ceil_div(max_len, page_size)) if windowed else None,
        )
