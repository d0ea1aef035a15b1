"""What a back end provides. A step is made of these calls and nothing else.

Rules for every back end:

- No call returns a value to the host, so a step can be captured and replayed.
- Tensors are sized by the host's upper bounds, and the device holds the real count. Entries past that count are
  padding: they may hold NaN, must never affect a real token, and need not be computed.
- A token's result depends on its own inputs alone, bit for bit: never on the batch, its padding or its place in it.
- A result is valid until the next call that returns the same kind of thing, so buffers may be reused.

A *row* is one sequence of the batch. A *sample* is a token whose logits are needed.

A *product* is a GEMM's output before its split-K reduction: [parts, tokens, outputs]. Its value is the float32 sum of
the parts, in order, rounded to BF16 unless the weight is `gating`. The next kernel does that sum, which saves a launch.

Quantization of activations is fused into the kernel that computes them. `into` is the weight that they will meet,
whose format says how to round them. In float32, the kernel subtracts any `input_mean`, then applies any rotation, and
then takes the scale.

A sum of INT8 products is exact. It is then multiplied by the token's scale and by the output's, in float32.

The `reference` back end is the definition of each result.
"""

from collections.abc import Callable
from typing import Protocol

import torch
from torch import Tensor

from fp8spec.kernels.formats import Fp8Type
from fp8spec.kernels.support import Support
from fp8spec.kernels.tensors import (
    PLAIN_HEAD,
    Activations,
    Attention,
    Batch,
    DeltaRule,
    Glu,
    HeadExtras,
    Items,
    Router,
    Routes,
    State,
    Weight,
)
from fp8spec.layout import DraftPass, Item, Shape


class HeadSplit(Protocol):
    """Joins the shards of a vocabulary-parallel LM head. Its work goes through `Kernels.enqueue`."""

    @property
    def first(self) -> int:
        """The token id of this rank's first output."""

    def winners(self, scores: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """From the best float32 score and int32 token of each tile, [samples, tiles], to each rank's, [samples, ranks].

        Ties go to the earlier tile. Padding holds garbage. The results are contiguous.
        """

    def complete(self, logits: Tensor) -> None:
        """Fill in the other ranks' columns of [samples, vocab]."""


class Kernels(Protocol):
    name: str  # for the start-up log
    device: torch.device
    fp8: Fp8Type
    support: Support  # the weight formats and sizes that it runs

    @property
    def variants(self) -> int:
        """How many compiled kernels it has launched. If this rises during a step, the step waited for a compiler."""

    def pack(self, weight: Weight) -> Weight:
        """Move a weight to the device, in the layout that `embed`, `linear` and `sample` read. Runs once, at load."""

    def view_cache(self, layer: Attention) -> tuple[Tensor, ...]:
        """Views of the cached K and any V, for checks: [pages, kv_heads, page_size, size], or those split further."""

    def scratch(self, name: str, *shape: int) -> Tensor:
        """Float32 garbage, for a block to `place` states in. It is valid until that name is asked for again."""

    def compile(self, works: list[Callable[[], None]]) -> None:
        """Compile, in parallel, the kernels that these would launch. Nothing runs."""

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        """Record the calls of `work` without running them, and return what replays them. A GPU must have run it."""

    def enqueue(self, work: Callable[[], None]) -> None:
        """Run torch operations in turn with the kernels, and in every replay. They write into tensors that exist."""

    def arrange(self, state: State, shape: Shape, draft: DraftPass | None = None) -> Batch:
        """Build the batch of the target's pass over `state.rows`, or of a drafter's."""

    def embed(self, table: Weight, tokens: Items, scale: float = 1.0) -> Tensor:
        """Start the float32 residual stream [tokens, hidden] from a BF16 embedding table, times `scale`."""

    def add_rms_norm(
        self,
        residual: Tensor,
        product: Tensor | None,
        norm_weight: Tensor | None,
        eps: float,
        into: Weight,
        items: Items,
        final: bool = False,
        update_scale: float = 1.0,
    ) -> Activations:
        """Add the product to the residual, and return its RMS norm as the input of `into`. `norm_weight` is float32.

        The product's value is multiplied by `update_scale`, in float32, as it is added. The residual is updated in
        place, unless this is the `final` norm: then `items` are the samples, and only their tokens are read. Without a
        `norm_weight` the sum is only rounded.
        """

    def place(
        self,
        out: Tensor,
        column: int,
        source: Tensor | None,
        product: Tensor | None,
        items: Items,
        *,
        norm_weight: Tensor | None = None,
        eps: float = 0.0,
        update_scale: float = 1.0,
        gate: Tensor | None = None,
        scale: float = 1.0,
        read: Item | None = None,
        write: Item | None = None,
    ) -> None:
        """Copy hidden states into float32 `out`, from `column` on. Heads tap, join and keep states with this.

        A state is a line of float32 `source`, plus the product's times `update_scale`, under any RMS norm, times
        `scale`. The sigmoid of the last column of `gate`, a gating product, also multiplies the product. `read` and
        `write` name the column of `items` that gives each state's line; by default it is the item's own index.
        """

    def linear(self, x: Activations, weight: Weight, tokens: Items) -> Tensor:
        """The product x @ weight.T, with scales and bias."""

    def add_parts(self, product: Tensor) -> Tensor:
        """A product's value, [tokens, outputs], for other ranks to read. It may be held in float32."""

    def mean_squares(self, qkv: Tensor, layer: Attention, tokens: Items) -> Tensor:
        """Of all of Q and of all of K in a product: float32 [1, tokens, 2]."""

    def rope(self, qkv: Tensor, layer: Attention, state: State, batch: Batch, squares: Tensor | None = None) -> Tensor:
        """Rotate Q and K of a product, write K and V to the cache, and return Q as BF16 [tokens, heads * head_size].

        Any `key_balance` is applied to both after RoPE, before they are rounded. With `squares`, each rank's
        `mean_squares`, the QK norm spans all heads of all ranks, and has a gain for each feature of each head.
        """

    def attend(
        self, q: Tensor, layer: Attention, state: State, batch: Batch, into: Weight, qkv: Tensor | None = None
    ) -> Activations:
        """Paged attention, for prefill, decoding and verification alike, as the input of `into`.

        A `gated` layer reads its gates from `qkv`. No page is read that lies wholly before a row's window.
        """

    def split_latents(self, product: Tensor, layer: Attention, state: State, batch: Batch, into: Weight) -> Activations:
        """A product has the query's latent, then a key. Cache the key, and norm the other as the input of `into`."""

    def rotate_queries(self, product: Tensor, layer: Attention, tokens: Items) -> Tensor:
        """A product's value in BF16, with the end of each head rotated and brought to the latent's cache scale."""

    def by_head(self, x: Tensor, weight: Weight, tokens: Items, rounded: bool) -> Tensor:
        """Multiply each head of BF16 `x` by its own matrix of a stack: [tokens, heads * outputs], BF16 or float32."""

    def convolve(self, qkvz: Tensor, gates: Tensor, layer: DeltaRule, batch: Batch) -> Tensor:
        """A delta net's float32 lines, from the product of its channels and z, and the gating one of b and a."""

    def recur(self, lines: Tensor, qkvz: Tensor, layer: DeltaRule, state: State, batch: Batch) -> Tensor:
        """The delta rule, token by token: float32 [tokens, value_heads * DELTA_HEAD]. It updates the layer's memory."""

    def gated_norm(self, x: Tensor, qkvz: Tensor, layer: DeltaRule, into: Weight, tokens: Items) -> Activations:
        """The RMS norm of each head of `recur`'s result, times silu(z), as the input of `into`."""

    def glu(self, product: Tensor, into: Weight, tokens: Items, kind: Glu = Glu.SILU) -> Activations:
        """Join the gate, which is the first half, with the second, as the input of `into`."""

    def route(self, logits: Tensor, router: Router, tokens: Items) -> Routes:
        """MoE top-k routing. Ties go to the lower expert. A NaN logit gives NaN shares, and valid experts."""

    def experts_up(self, x: Activations, weight: Weight, routes: Routes) -> Tensor:
        """The MoE's first grouped GEMM: from each token's activations to a product [1, pairs, outputs]."""

    def experts_down(self, x: Activations, weight: Weight, routes: Routes) -> Tensor:
        """The second: from each pair's activations to a float32 product [top_k, tokens, outputs], times the shares.

        The part of an expert that another rank holds is zero.
        """

    def sample(
        self,
        x: Activations,
        lm_head: Weight,
        state: State,
        batch: Batch,
        split: HeadSplit | None = None,
        head: HeadExtras = PLAIN_HEAD,
    ) -> None:
        """The LM head, fused with sampling. A drafter's pass offers its samples; the target's verifies and commits.

        With `split`, which only the target may have, `lm_head` is this rank's shard. All ranks get the same tokens.
        """

    def look_up(self, state: State, rows: int, shortest: int, longest: int) -> None:
        """Find each row's last tokens in its text or its excerpt, and copy as drafts what followed them there.

        The longest match wins, then the row's own text, then the latest. A row that copies gets no model's drafts.
        """
