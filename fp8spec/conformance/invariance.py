"""A token's results must be the same, bit for bit, however its step was put together."""

from collections import defaultdict
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from fp8spec.conformance.compare import near, require, same
from fp8spec.conformance.model import Model
from fp8spec.conformance.scene import Design, Scene, Sequence
from fp8spec.conformance.twin import on_host, total
from fp8spec.kernels.formats import FP8
from fp8spec.kernels.protocol import Kernels
from fp8spec.kernels.reference.backend import ReferenceKernels
from fp8spec.kernels.tensors import Activations, Batch, Items, Routes, Weight
from fp8spec.layout import Row, Span

NEIGHBOURS = [Sequence(40, seed=1, temperature=1.0), Sequence(9, fresh=9, seed=2), Sequence(21, seed=3)]
Trace = dict[str, Tensor]


def check_invariance(kernels: Kernels, design: Design, length: int, fresh: int) -> None:
    """Feed the last `fresh` tokens of a prompt of `length` at once, then in chunks, then among other rows."""
    subject = _subject(length, fresh)
    want = _trace(Scene(kernels, design, [subject]), 0, [(fresh, 0)])
    _compare("in chunks", _trace(Scene(kernels, design, [subject]), 0, [(1, 0), (5, 0), (fresh - 6, 0)]), want)
    batch = Scene(kernels, design, [*NEIGHBOURS[:2], subject, NEIGHBOURS[2]])
    _compare("in a batch", _trace(batch, 2, [(3, 20), (fresh - 3, 2)]), want)


def check_wide_bounds(kernels: Kernels, design: Design, length: int, spare: int) -> None:
    """Bounds choose the tiles, so a few tokens within a long prompt's bounds run a long prompt's code."""
    tight, wide = (_trace(Scene(kernels, design, [_subject(length, 4)]), 0, [(4, extra)]) for extra in (0, spare))
    _compare("within wide bounds", wide, tight)


def check_range_of_queries(kernels: Kernels) -> None:
    """A power of two may move between Q and the softmax's scale, even one that takes Q beyond float16's range."""
    scene = Scene(kernels, Design(), [_subject(70, 4)])
    model, state, results = Model(scene), scene.state, []
    batch = kernels.arrange(state, scene.plan())
    residual = kernels.embed(model.table, batch.tokens)
    for factor in (1.0, 2.0**20, 2.0**-20):
        x = kernels.add_rms_norm(residual, None, model.norm_weights[0], 1e-5, model.qkv, batch.tokens)
        q = kernels.rope(kernels.linear(x, model.qkv, batch.tokens), model.attention, state, batch)
        layer = replace(model.attention, softmax_scale=0.125 / factor)
        results.append(on_host(kernels.attend(q.mul_(factor), layer, state, batch, model.out).values[:4]))
        same(f"attention with Q times {factor:g}", results[-1], results[0])


def check_far_pages(kernels: Kernels) -> None:
    """Pages more than 2**31 values into the pool, where a 32-bit offset wraps. It touches little of its 4 GiB."""
    close = Design()
    far = replace(close, first_page=2**31 // (close.kv_heads * close.page_size * close.head_size))
    want, got = (_trace(Scene(kernels, design, [_subject(20, 2)]), 0, [(2, 0)]) for design in (close, far))
    _compare("in far pages", got, want)


def check_far_experts(kernels: Kernels) -> None:
    """The last of 256 experts, more than 2**31 values into its stack. It touches little of its 2 GiB."""
    device, drawn = kernels.device, torch.randn(1040, 8192, generator=torch.Generator().manual_seed(0))
    values, scales = kernels.fp8.quantize(drawn)
    packed = kernels.pack(plain := Weight(values, len(values), values.shape[1], scales, format=FP8))
    stack = torch.empty(256, *packed.values.shape, dtype=values.dtype, device=device)
    stack[-1] = packed.values
    far = replace(packed, values=stack.flatten(0, 1), scales=scales.repeat(256).to(device), experts=256)
    starts = torch.tensor([0] * 256 + [1], dtype=torch.int32, device=device)
    one = Items(starts.new_zeros(1, 1), starts.new_ones(1))
    x = kernels.add_rms_norm(drawn[:1].to(device), None, drawn[1].to(device), 0.0, far, one)
    got = on_host(kernels.experts_up(x, far, Routes(torch.ones(1, 1, device=device), one, starts)))
    want = ReferenceKernels(kernels.fp8).linear(on_host(x), plain, on_host(one))
    near("experts_up through a far expert", got.float(), want, 0.01, 0.5)  # the values have a spread of 90


def check_replay(kernels: Kernels, design: Design) -> None:
    """A recorded step follows the tables, not the values that they held when it was recorded."""
    sequences = [replace(sequence, fresh=1) for sequence in NEIGHBOURS]
    results = []
    for recorded in (False, True):
        scene = Scene(kernels, design, sequences)
        model = Model(scene)
        step = partial(model.run, scene.plan(spare=1))
        step()
        scene.plan([1, 0, 0])
        before = on_host(scene.state.slots)
        replay = kernels.capture(step) if recorded else step
        same("slots after recording", scene.state.slots.cpu(), before)
        for chunks in ([1, 1, 1], [0, 1, 1]):
            scene.plan(chunks)
            replay()
            require(scene.column(Row.EMITTED) == chunks, "a replayed step did not emit one token for each live row")
        results.append([on_host(table) for table in (scene.state.slots, scene.state.tokens, model.attention.cache)])
    for what, got, want in zip(("slots", "tokens", "cache"), results[1], results[0], strict=True):
        same(f"{what} after replay", got, want)


def _subject(length: int, fresh: int) -> Sequence:
    return Sequence(length, fresh=fresh, scored=True, logprobs=2, temperature=1.0)


def _alike(tensors: list[Tensor]) -> list[Tensor]:
    """Sums stay unrounded where every side shows them so, because rounding hides most changes of order."""
    coarsest = min((tensor.dtype for tensor in tensors), key=lambda dtype: dtype.itemsize)
    return [tensor.to(coarsest) for tensor in tensors]


def _compare(way: str, got: Trace, want: Trace) -> None:
    for stage in want:
        same(f"{stage} {way}", *_alike([got[stage], want[stage]]))


def _trace(scene: Scene, row: int, steps: list[tuple[int, int]]) -> Trace:
    """All that the kernels compute for one row, over steps given as (its chunk, spare room in the bounds)."""
    model, state = Model(scene), scene.state
    pieces: dict[str, list[Tensor]] = defaultdict(list)
    span: list[int] = []

    def own(result: Tensor) -> Tensor:
        each = len(result) // shape.tokens  # a token has one line, or one for each of its pairs
        return on_host(result[span[Span.START] * each :][: span[Span.COUNT] * each])

    def see(stage: str, result: object) -> None:
        if isinstance(result, Batch):
            span[:] = result.spans[row].tolist()
        elif isinstance(result, Routes):
            pieces[stage].append(own(result.shares))
        elif isinstance(result, Activations):
            pieces[stage].append(own(result.values).float())
            if result.scales is not None:
                pieces[f"scales of {stage}"].append(own(result.scales))
        elif isinstance(result, Tensor):
            pieces[stage].append(
                total(torch.stack([own(part) for part in result])) if result.dim() == 3 else own(result)
            )

    for chunk, spare in steps:
        shape = scene.plan([chunk if i == row else 6 for i in range(len(scene.sequences))], spare=spare)
        model.run(shape, see=see)
        lines = slice(span[Span.SAMPLE_START], span[Span.SAMPLE_START] + span[Span.SAMPLES])
        pieces["logits"].append(on_host(state.logits[lines][: chunk - scene.column(Row.EMITTED)[row]]))
        pieces["logprobs"].append(on_host(state.logprobs[lines, :3]))
    require(scene.column(Row.EMITTED)[row] == 1, "the prompt's last chunk emitted no token")
    pieces["drawn token"].append(on_host(state.rows[row, Row.TOKENS, None]))
    return {stage: torch.cat(_alike(parts)) for stage, parts in pieces.items()}
