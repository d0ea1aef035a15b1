"""What every kind of block states about itself.

A layer is two blocks: a mixer, through which tokens see each other, and a feed-forward block. A block's spec comes
from the config alone, and is all that the loader, the memory plan and the quantizer know of the block.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, Protocol, Self

import torch
from torch import Tensor

from fp8spec.errors import Fp8SpecError
from fp8spec.kernels.protocol import Kernels
from fp8spec.kernels.tensors import Batch, Items, State, Weight
from fp8spec.models.rope import Rope

if TYPE_CHECKING:
    from fp8spec.models.blocks.attention import AttentionSpec

Modules = Mapping[str, tuple[int, int]]  # the checkpoint's name and [outputs, inputs] of each


@dataclass(frozen=True)
class MatrixSpec:
    """Linear modules that read the same activations, and so run as one matrix."""

    experts: tuple[Modules, ...]  # a dense matrix counts as one expert
    divided: Literal["outputs", "inputs", "experts", "nothing"]  # among ranks
    biased: bool = False
    top_k: int = 0  # the experts that each token goes through; 0 for a dense matrix
    padded: bool = False  # the last ranks' parts end in zeros
    # If a rank's part is not a slice of each module: from the rank and their number to its rows of all the modules.
    rows: Callable[[int, int], Tensor] | None = None
    repeated: int = 0  # rows that it takes a second time

    @property
    def modules(self) -> dict[str, tuple[int, int]]:
        """Those of all experts."""
        return {name: shape for expert in self.experts for name, shape in expert.items()}

    @property
    def outputs(self) -> int:
        """Of one expert."""
        return sum(outputs for outputs, _ in self.experts[0].values()) + self.repeated

    @property
    def inputs(self) -> int:
        _, inputs = next(iter(self.experts[0].values()))
        return inputs


class Exchange(Protocol):
    """What blocks ask of the other ranks. Every rank gets the same bits."""

    def sum(self, product: Tensor) -> Tensor:
        """The product of a matrix whose inputs are divided, from each rank's own."""

    def gather(self, own: Tensor) -> Tensor:
        """Each rank's tensor, unrounded, along a new first axis."""


@dataclass(frozen=True)
class Pass:
    """One forward pass, as a block sees it."""

    kernels: Kernels
    state: State
    batch: Batch
    ranks: Exchange | None = None

    @property
    def tokens(self) -> Items:
        return self.batch.tokens

    def sum(self, product: Tensor) -> Tensor:
        return self.ranks.sum(product) if self.ranks else product

    def scratch(self, name: str, width: int, parts: int = 1) -> Tensor:
        """Room for a product that a block puts together."""
        return self.kernels.scratch(name, parts, len(self.tokens.table), width)


class Block(Protocol):
    @property
    def matrices(self) -> dict[str, Weight]:
        """Under the same names as in the block's spec."""

    def run(self, run: Pass, residual: Tensor, update: Tensor | None) -> Tensor:
        """Return the block's output, summed over the ranks.

        `update` is the output of the block before, if it is not yet in `residual`: one kernel adds it, takes this
        block's norm and rounds for its first matrix.
        """


class BlockSpec(Protocol):
    @property
    def matrices(self) -> dict[str, MatrixSpec]:
        """Those that may be quantized. Its other linear modules, such as a router, never are."""

    def shard(self, ranks: int) -> Self:
        """The block as one of so many ranks holds it."""

    def indivisible(self, ranks: int) -> str | None:
        """What so many ranks cannot divide, apart from its matrices' inputs, in words for an error."""

    def other_bytes(self, dtype: torch.dtype) -> int:
        """Of the weights beside its matrices, such as norms. `dtype` is the type of unquantized weights."""


class MixerSpec(BlockSpec, Protocol):
    @property
    def cached_values(self) -> int:
        """The numbers that the KV cache holds for one token."""

    @property
    def widest(self) -> int:
        """The most features that it computes for a token, which decides its scratch."""

    def slot_bytes(self, dtype: torch.dtype) -> int:
        """Of what it remembers of a sequence, outside the KV cache."""

    def load(self, loader: "BlockLoader", cache: Tensor, kv_scales: tuple[float, float]) -> Block:
        """`cache` is this layer's part of the KV pool, with no shape yet."""


class FeedForwardSpec(BlockSpec, Protocol):
    def fitted(self, ranks: int, unit: Callable[[str], int], expert_parallel: bool | None) -> Self:
        """With its way of dividing among ranks settled. `unit` gives what a module's inputs must be a multiple of."""

    def load(self, loader: "BlockLoader") -> Block: ...


class BlockLoader(Protocol):
    """What a block loads itself with. Everything that it returns is on the device."""

    @property
    def device(self) -> torch.device: ...

    @property
    def dtype(self) -> torch.dtype:
        """Of the weights that are not quantized."""

    @property
    def rank(self) -> int: ...

    @property
    def ranks(self) -> int: ...

    @property
    def page_size(self) -> int: ...

    @property
    def slots(self) -> int: ...

    @property
    def fp8_products(self) -> bool:
        """Whether attention multiplies in FP8."""

    @property
    def update_scale(self) -> float:
        """Multiplies each block's output as it joins the residual."""

    def matrices(self, block: BlockSpec) -> dict[str, Weight]:
        """This rank's part of each, in the precision that the model is served in."""

    def values(self, module: str, shape: tuple[int, int]) -> Tensor:
        """The real weights of a module that is never run quantized, however it is stored."""

    def pack(self, values: Tensor, experts: int = 1, bias: Tensor | None = None, gating: bool = False) -> Weight:
        """An unquantized matrix, or a stack of them."""

    def vector(self, name: str, *shape: int) -> Tensor:
        """In float32."""

    def norm_weight(self, module: str, size: int) -> Tensor:
        """The float32 gains of an RMS norm, whether the family stores them or their excess over 1."""

    def scalar(self, name: str) -> float: ...

    def keeps_window(self, attention: "AttentionSpec") -> bool:
        """Whether the layer's cache is in the pool that keeps only a window."""

    def key_balance(self, attention: "AttentionSpec") -> Tensor | None:
        """This rank's KV heads' part of it, if the layer's keys are balanced."""

    def rotary(self, rope: Rope) -> Tensor:
        """Its table, which all layers with the same RoPE share."""


def own(count: int, rank: int, ranks: int) -> Tensor:
    """Which of `count` heads a rank holds. With fewer heads than ranks, neighbouring ranks hold the same one."""
    return rank * count // ranks + torch.arange(max(count // ranks, 1))


def rows_of(heads: Tensor, stride: int, features: Tensor) -> Tensor:
    return (heads[:, None] * stride + features).flatten()


def only(config: Any, **allowed: tuple[Any, ...]) -> None:
    """Refuse by name any other value of these keys. An absent key is allowed, and so is null."""
    for key, values in allowed.items():
        if (found := getattr(config, key, None)) is not None and found not in values:
            choices = " or ".join(map(repr, values))
            raise Fp8SpecError(f"{key} {found!r} is not supported" + (f", only {choices}" if choices else ""))


def size_of(config: Any, key: str) -> int:
    size = getattr(config, key, None)
    if type(size) is not int or size < 1:
        raise Fp8SpecError(f"{key} is {size!r}; it must be a whole number of at least 1")
    return size
