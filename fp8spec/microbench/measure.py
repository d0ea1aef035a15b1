"""The measurements. Each is a plain record, ready for JSON."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import TypeVar

import torch
from torch import Tensor

from fp8spec.errors import Fp8SpecError, one_line
from fp8spec.kernels.tensors import Activations, Weight
from fp8spec.layout import Row, Shape, StepShape
from fp8spec.microbench import baselines
from fp8spec.microbench.rig import Rig
from fp8spec.models.blocks.attention import SelfAttention
from fp8spec.models.blocks.base import Block, Pass
from fp8spec.models.blocks.mlp import Mlp
from fp8spec.models.blocks.moe import Moe
from fp8spec.models.layer import Layer

_LAYERS = 8  # a kernel is timed over this many layers' weights in a row, as one launch is too short to time
_SLOW_BASELINE = 2**31  # multiply-adds; above this, a CPU's emulated FP8 and BF16 take minutes
_Part = TypeVar("_Part")


@dataclass
class KernelTime:
    kernel: str
    rows: int
    tokens: int
    seconds: float
    bytes: int | None  # of the weights or the KV that it must read
    baselines: dict[str, float | str] = field(default_factory=dict)  # seconds, or why there are none


@dataclass
class StepTime:
    rows: int
    drafts: int
    verify_seconds: float  # the target's pass over one token and the drafts of each row
    draft_seconds: float | None  # of making those drafts; None without a draft model


def time_kernels(rig: Rig, shape: Shape) -> Iterator[KernelTime]:
    """Every kernel of one pass over the posed rows. A model with MoE blocks is timed on the layers that have them."""
    layers = rig.step.target.layers
    layers = [layer for layer in layers if isinstance(layer.feed_forward, Moe)] or layers
    layers = [layer for layer in layers if _shapes(layer) == _shapes(layers[0])][:_LAYERS]
    feed_forwards = [layer.feed_forward for layer in layers]
    timer = _PassTimer(rig, shape)
    mixers = [layer.mixer for layer in layers]
    plain = [mixer for mixer in mixers if isinstance(mixer, SelfAttention) and not mixer.norm_across_heads]
    yield from timer.attention(plain) if len(plain) == len(mixers) else timer.whole_mixers(mixers)
    yield timer.norm(feed_forwards)
    if moes := [block for block in feed_forwards if isinstance(block, Moe)]:
        yield from timer.moe(moes)
    else:
        yield from timer.mlp([block for block in feed_forwards if isinstance(block, Mlp)])
    yield timer.lm_head()


def _shapes(layer: Layer) -> list[tuple[int, int]]:
    return [(weight.outputs, weight.inputs) for weight in layer.matrices.values()]


class _PassTimer:
    """Times the kernels of each kind of block. Each is timed before a later call can overwrite its inputs."""

    def __init__(self, rig: Rig, shape: Shape) -> None:
        self._rig = rig
        self._shape = shape
        self._batch = rig.kernels.arrange(rig.step.state, shape)
        self._residual = rig.kernels.embed(rig.step.target.embedding, self._batch.tokens)
        self._update: Tensor | None = None  # the mixer's output

    def attention(self, blocks: list[SelfAttention]) -> Iterator[KernelTime]:
        rig, shape, batch = self._rig, self._shape, self._batch
        kernels, state = rig.kernels, rig.step.state
        first = blocks[0]
        attention = first.attention
        x = self._normalize(first, into=first.qkv)
        yield self._linear("qkv", x, [block.qkv for block in blocks])
        qkv = kernels.linear(x, first.qkv, batch.tokens)
        yield self._timed("rope", blocks, lambda block: kernels.rope(qkv, block.attention, state, batch))

        q = kernels.rope(qkv, attention, state, batch)
        keys = rig.context + 1 if shape.longest == 1 else rig.context
        cached = 2 * shape.rows * keys * attention.kv_heads * attention.head_size * attention.cache.itemsize
        result = self._timed(
            "attend", blocks, lambda block: kernels.attend(q, block.attention, state, batch, block.out, qkv), cached
        )
        sdpa = partial(baselines.bf16_sdpa, kernels, attention, shape.rows, shape.longest, keys)
        work = shape.tokens * keys * attention.heads * attention.head_size
        result.baselines["bf16_sdpa"] = _baseline(rig, sdpa, len(blocks), work)
        yield result

        x = kernels.attend(q, attention, state, batch, first.out, qkv)
        yield self._linear("out", x, [block.out for block in blocks])
        self._update = kernels.linear(x, first.out, batch.tokens)

    def whole_mixers(self, blocks: Sequence[Block]) -> Iterator[KernelTime]:
        """Those that have more steps than plain attention are timed as one."""
        run = Pass(self._rig.kernels, self._rig.step.state, self._batch)
        yield self._timed("mixer", blocks, lambda block: block.run(run, self._residual, None))
        self._update = blocks[0].run(run, self._residual, None)

    def norm(self, blocks: Sequence[Mlp | Moe]) -> KernelTime:
        return self._timed("norm", blocks, lambda block: self._normalize(block, block.gate_up, self._update))

    def mlp(self, blocks: list[Mlp]) -> Iterator[KernelTime]:
        kernels, tokens = self._rig.kernels, self._batch.tokens
        first = blocks[0]
        x = self._normalize(first, into=first.gate_up)
        yield self._linear("gate_up", x, [block.gate_up for block in blocks])
        gate_up = kernels.linear(x, first.gate_up, tokens)
        yield self._timed("gate", blocks, lambda block: kernels.glu(gate_up, block.down, tokens, block.glu))
        x = kernels.glu(gate_up, first.down, tokens)
        yield self._linear("down", x, [block.down for block in blocks])

    def moe(self, blocks: list[Moe]) -> Iterator[KernelTime]:
        kernels, tokens = self._rig.kernels, self._batch.tokens
        first = blocks[0]
        router = first.router
        x = self._normalize(first, into=router.weight)
        yield self._timed(
            "route", blocks, lambda _: kernels.route(kernels.linear(x, router.weight, tokens), router, tokens)
        )
        logits = torch.randn(1, self._shape.tokens, router.weight.outputs, device=kernels.device)  # spread evenly
        routes = kernels.route(logits, router, tokens)
        used = int(routes.starts.diff().count_nonzero())

        x = self._normalize(first, into=first.gate_up)
        read = used * _bytes(first.gate_up)
        yield self._timed("expand", blocks, lambda block: kernels.experts_up(x, block.gate_up, routes), read)
        gate_up = kernels.experts_up(x, first.gate_up, routes)
        yield self._timed("gate", blocks, lambda block: kernels.glu(gate_up, block.down, routes.pairs, block.glu))
        x = kernels.glu(gate_up, first.down, routes.pairs)
        read = used * _bytes(first.down)
        yield self._timed("contract", blocks, lambda block: kernels.experts_down(x, block.down, routes), read)

    def lm_head(self) -> KernelTime:
        rig, batch = self._rig, self._batch
        model = rig.step.target
        lm_head = model.lm_head
        x = rig.kernels.add_rms_norm(
            self._residual, None, model.final_norm_weight, model.eps, into=lm_head, items=batch.samples, final=True
        )
        result = self._timed(
            "head and draw", [lm_head], lambda head: rig.kernels.sample(x, head, rig.step.state, batch), _bytes(lm_head)
        )
        result.baselines = _matmul_baselines(rig, lm_head, self._shape.samples, copies=1)
        return result

    def _normalize(self, block: SelfAttention | Mlp | Moe, into: Weight, update: Tensor | None = None) -> Activations:
        kernels = self._rig.kernels
        return kernels.add_rms_norm(self._residual, update, block.norm_weight, block.eps, into, self._batch.tokens)

    def _linear(self, name: str, x: Activations, weights: list[Weight]) -> KernelTime:
        kernels, tokens = self._rig.kernels, self._batch.tokens
        first = weights[0]
        result = self._timed(f"linear {name}", weights, lambda weight: kernels.linear(x, weight, tokens), _bytes(first))
        result.baselines = _matmul_baselines(self._rig, first, self._shape.tokens, copies=len(weights))
        return result

    def _timed(
        self, name: str, parts: Sequence[_Part], call: Callable[[_Part], object], read: int | None = None
    ) -> KernelTime:
        seconds = self._rig.time(lambda: [call(part) for part in parts]) / len(parts)
        return KernelTime(name, self._shape.rows, self._shape.tokens, seconds, read)


def time_step(rig: Rig, rows: int, drafts: int) -> StepTime:
    state, drafting = rig.step.state, None
    if rig.setup.drafter and drafts:
        step, traits = rig.drafting(drafts)
        feed = traits.steady_feed
        shape = StepShape(rig.decode(rows, room=drafts), Shape(rows, feed * rows, rows, feed), drafts)
        drafting = rig.time(partial(step.draft, shape))
        if state.rows[:rows, Row.SUBMITTED].min() < drafts:
            raise Fp8SpecError("the timed draft passes made too few drafts; run `fp8spec doctor`")
    verifying = rig.time(partial(rig.step.verify, rig.decode(rows, drafted=drafts)))
    if not state.rows[:rows, Row.EMITTED].all():
        raise Fp8SpecError("the timed step emitted no token; run `fp8spec doctor`")
    return StepTime(rows, drafts, verifying, drafting)


def _bytes(weight: Weight) -> int:
    return weight.outputs * weight.inputs * weight.values.itemsize


def _matmul_baselines(rig: Rig, weight: Weight, tokens: int, copies: int) -> dict[str, float | str]:
    makers = [baselines.bf16_matmul]
    if weight.format.quantized:
        makers.insert(0, baselines.int_mm if weight.format.int8 else baselines.scaled_mm)
    work = tokens * weight.outputs * weight.inputs
    return {make.__name__: _baseline(rig, partial(make, rig.kernels, weight, tokens), copies, work) for make in makers}


def _baseline(rig: Rig, make: Callable[[], baselines.Call], copies: int, work: int) -> float | str:
    if rig.kernels.device.type == "cpu":
        if work > _SLOW_BASELINE:
            return "skipped: too slow on a CPU"
        copies = 1  # its clock needs no more
    try:
        calls = [make() for _ in range(copies)]
        return rig.time_torch(lambda: [call() for call in calls]) / copies
    except (RuntimeError, ValueError) as error:  # this build of torch lacks it, or refuses the shape
        return one_line(error)
