"""A back end that makes every call twice: on the kernels under test, and on the reference with the same inputs.

Errors therefore never add up, and each kernel is fed by its own back end, in whatever form that back end prefers.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fp8spec.conformance.compare import near, near_in_line, require, rounded_alike, same
from fp8spec.kernels.formats import INT8_LIMIT, InputFormat, spread_blocks
from fp8spec.kernels.protocol import HeadSplit, Kernels
from fp8spec.kernels.reference.backend import ReferenceKernels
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
from fp8spec.layout import DraftPass, Item, Row, Shape, Slot, Span

GARBAGE = -(2**30)


class Twin:
    """Raises `Mismatch` from the first call whose results differ. It also fills every dead line with NaN or garbage."""

    def __init__(self, kernels: Kernels) -> None:
        self.name, self.device, self.fp8 = kernels.name, kernels.device, kernels.fp8
        self.support = kernels.support
        self._kernels, self._reference = kernels, ReferenceKernels(kernels.fp8)
        self._weights: list[tuple[Weight, Weight]] = []

    @property
    def variants(self) -> int:
        return self._kernels.variants

    def pack(self, weight: Weight) -> Weight:
        self._weights.append((self._kernels.pack(on_host(weight)), weight))
        return self._weights[-1][0]

    def view_cache(self, layer: Attention) -> tuple[Tensor, ...]:
        return self._kernels.view_cache(layer)

    def scratch(self, name: str, *shape: int) -> Tensor:
        return self._kernels.scratch(name, *shape).fill_(math.nan)

    def compile(self, works: list[Callable[[], None]]) -> None:
        pass

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        return work  # comparing reads results, which a recording cannot

    def enqueue(self, work: Callable[[], None]) -> None:
        self._kernels.enqueue(work)

    def arrange(self, state: State, shape: Shape, draft: DraftPass | None = None) -> Batch:
        expected = on_host(state)
        want = self._reference.arrange(expected, shape, draft)
        got = self._kernels.arrange(state, shape, draft)
        same("arrange: rows", state.rows.cpu(), expected.rows)
        same("arrange: texts", state.tokens.cpu(), expected.tokens)
        require((got.shape, got.draft) == (want.shape, want.draft), "arrange: wrong shape or kind of pass")
        same("arrange: spans", got.spans[:, : Span.SAMPLES + 1].cpu(), want.spans[:, : Span.SAMPLES + 1])
        for what, items, wanted in (("tokens", got.tokens, want.tokens), ("samples", got.samples, want.samples)):
            same(f"arrange: count of {what}", items.count.cpu(), wanted.count)
            items.table[int(items.count) :] = GARBAGE
            same(f"arrange: {what}", items.table.cpu(), wanted.table)
        return got

    def embed(self, table: Weight, tokens: Items, scale: float = 1.0) -> Tensor:
        want = self._reference.embed(self._plain(table), on_host(tokens), scale)
        got = self._kernels.embed(table, tokens, scale)
        same("embed", _live(got, tokens), _live(want, tokens))
        return got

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
        stream = on_host(residual)
        want = self._reference.add_rms_norm(
            stream, on_host(product), on_host(norm_weight), eps, self._plain(into), on_host(items), final, update_scale
        )
        got = self._kernels.add_rms_norm(residual, product, norm_weight, eps, into, items, final, update_scale)
        if final:
            same("norm: residual", residual.cpu(), stream)
        else:
            same("norm: residual", _live(residual, items), _live(stream, items))
        return self._check_input("norm", got, want, items)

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
        options: dict[str, Any] = dict(eps=eps, update_scale=update_scale, scale=scale, read=read, write=write)
        want, inputs = on_host(out), map(on_host, (source, product, items))
        self._reference.place(want, column, *inputs, norm_weight=on_host(norm_weight), gate=on_host(gate), **options)
        self._kernels.place(out, column, source, product, items, norm_weight=norm_weight, gate=gate, **options)
        near("place", out.cpu(), want, 0 if norm_weight is None else 1e-5, 0 if gate is None else 1e-5)

    def linear(self, x: Activations, weight: Weight, tokens: Items) -> Tensor:
        want = self._reference.linear(on_host(x), self._plain(weight), on_host(tokens))
        return self._check_product("linear", self._kernels.linear(x, weight, tokens), want, weight, tokens)

    def add_parts(self, product: Tensor) -> Tensor:
        got = self._kernels.add_parts(product)
        same("add_parts", on_host(got).float(), self._reference.add_parts(on_host(product)).float())
        return got

    def mean_squares(self, qkv: Tensor, layer: Attention, tokens: Items) -> Tensor:
        want = self._reference.mean_squares(on_host(qkv), layer, on_host(tokens))
        got = self._kernels.mean_squares(qkv, layer, tokens)
        near("mean_squares", _live(got[0], tokens), _live(want[0], tokens), 1e-5)
        return got

    def rope(self, qkv: Tensor, layer: Attention, state: State, batch: Batch, squares: Tensor | None = None) -> Tensor:
        plain, expected = self._plain_layer(layer), on_host(state)
        want = self._reference.rope(on_host(qkv), plain, expected, on_host(batch), on_host(squares))
        got = self._kernels.rope(qkv, layer, state, batch, squares)
        if layer.heads:
            rounded_alike("rope: Q", _live(got, batch.tokens), _live(want, batch.tokens))
        self._check_cache("rope", (layer, state), (plain, expected), batch, want)
        return got

    def attend(
        self, q: Tensor, layer: Attention, state: State, batch: Batch, into: Weight, qkv: Tensor | None = None
    ) -> Activations:
        plain = self._plain_layer(layer), on_host(state), on_host(batch), self._plain(into)
        want = self._reference.attend(on_host(q), *plain, on_host(qkv))
        got = self._kernels.attend(q, layer, state, batch, into, qkv)
        # One probability that rounds the other way moves a whole head by a share of that step.
        slack, share = (0.06, 0.15) if layer.fp8_products else (0.004, 0.04)
        return self._check_input("attend", got, want, batch.tokens, slack, share)

    def split_latents(self, product: Tensor, layer: Attention, state: State, batch: Batch, into: Weight) -> Activations:
        plain, expected = self._plain_layer(layer), on_host(state)
        want = self._reference.split_latents(on_host(product), plain, expected, on_host(batch), self._plain(into))
        got = self._kernels.split_latents(product, layer, state, batch, into)
        self._check_cache("split_latents", (layer, state), (plain, expected), batch, total(on_host(product)))
        return self._check_input("split_latents", got, want, batch.tokens)

    def rotate_queries(self, product: Tensor, layer: Attention, tokens: Items) -> Tensor:
        want = self._reference.rotate_queries(on_host(product), on_host(layer), on_host(tokens))
        got = self._kernels.rotate_queries(product, layer, tokens)
        rounded_alike("rotate_queries", _live(got, tokens), _live(want, tokens))
        return got

    def by_head(self, x: Tensor, weight: Weight, tokens: Items, rounded: bool) -> Tensor:
        want = self._reference.by_head(on_host(x), self._plain(weight), on_host(tokens), rounded)
        got = self._kernels.by_head(x, weight, tokens, rounded)
        require(got.dtype == want.dtype, "by_head: wrong type")
        (rounded_alike if rounded else near_in_line)("by_head", _live(got, tokens), _live(want, tokens))
        return got

    def convolve(self, qkvz: Tensor, gates: Tensor, layer: DeltaRule, batch: Batch) -> Tensor:
        want = self._reference.convolve(on_host(qkvz), on_host(gates), on_host(layer), on_host(batch))
        got = self._kernels.convolve(qkvz, gates, layer, batch)
        got[:, layer.channels + 2 * layer.value_heads :] = 0  # a line's padding holds garbage
        near("convolve", _live(got, batch.tokens), _live(want, batch.tokens), 1e-5, 2e-6)
        return got

    def recur(self, lines: Tensor, qkvz: Tensor, layer: DeltaRule, state: State, batch: Batch) -> Tensor:
        expected = on_host(layer)
        want = self._reference.recur(on_host(lines), on_host(qkvz), expected, on_host(state), on_host(batch))
        got = self._kernels.recur(lines, qkvz, layer, state, batch)
        near_in_line("recur", _live(got, batch.tokens), _live(want, batch.tokens))
        near_in_line("recur: states", on_host(layer.states).flatten(2), expected.states.flatten(2))
        for name in ("held", "pending", "recent"):
            same(f"recur: {name}", on_host(getattr(layer, name)), getattr(expected, name))
        return got

    def gated_norm(self, x: Tensor, qkvz: Tensor, layer: DeltaRule, into: Weight, tokens: Items) -> Activations:
        want = self._reference.gated_norm(on_host(x), on_host(qkvz), on_host(layer), self._plain(into), on_host(tokens))
        return self._check_input("gated_norm", self._kernels.gated_norm(x, qkvz, layer, into, tokens), want, tokens)

    def glu(self, product: Tensor, into: Weight, tokens: Items, kind: Glu = Glu.SILU) -> Activations:
        want = self._reference.glu(on_host(product), self._plain(into), on_host(tokens), kind)
        return self._check_input("glu", self._kernels.glu(product, into, tokens, kind), want, tokens)

    def route(self, logits: Tensor, router: Router, tokens: Items) -> Routes:
        recent = on_host(router.recent)
        want = self._reference.route(on_host(logits), on_host(replace(router, recent=None)), on_host(tokens))
        got = self._kernels.route(logits, router, tokens)
        same("route: count of pairs", got.pairs.count.cpu(), want.pairs.count)
        got.pairs.table[int(got.pairs.count) :] = GARBAGE
        chosen, shares, wanted = _chosen(on_host(got)), _live(got.shares, tokens), _live(want.shares, tokens)
        healthy = wanted.isfinite().all(1)
        same("route: experts", chosen[healthy], _chosen(want)[healthy])
        near("route: shares", shares, wanted, 2e-5, 1e-30)
        require(shares[~healthy].isnan().all(), "route: a logit that is not finite must show in the shares")
        if router.recent is not None:  # a token that comes twice may be noted with the choices of either place
            ids, noted = tokens.table[: len(chosen), Item.SOURCE].cpu().long(), on_host(router.recent)
            matches = torch.zeros(noted.shape, dtype=torch.long).index_add_(0, ids, (noted[ids] == chosen).long())
            require(matches[ids].all(), "route: a token's choices were not noted under its id")
            recent[ids] = noted[ids]
            same("route: the notes of other tokens", noted, recent)
        return got

    def experts_up(self, x: Activations, weight: Weight, routes: Routes) -> Tensor:
        want = self._reference.experts_up(on_host(x), self._plain(weight), on_host(routes))
        got = self._kernels.experts_up(x, weight, routes)
        table, (first, end) = routes.pairs.table[: int(routes.pairs.count), 0].long(), routes.starts[[0, -1]].tolist()
        got[:, torch.cat([table[:first], table[end:]])] = math.nan  # those of other ranks' experts hold garbage
        return self._check_product("experts_up", got, want, weight, routes.pairs)

    def experts_down(self, x: Activations, weight: Weight, routes: Routes) -> Tensor:
        want = self._reference.experts_down(on_host(x), self._plain(weight), on_host(routes))
        got = self._kernels.experts_down(x, weight, routes)
        require((got.shape, got.dtype) == (want.shape, want.dtype), "experts_down: wrong shape or type")
        tokens = Items(routes.shares, routes.pairs.count // len(want))
        for place, (part, wanted) in enumerate(zip(got, want, strict=True)):
            self._check_product(f"experts_down: part {place}", part[None], wanted[None], weight, tokens)
        return got

    def sample(
        self,
        x: Activations,
        lm_head: Weight,
        state: State,
        batch: Batch,
        split: HeadSplit | None = None,
        head: HeadExtras = PLAIN_HEAD,
    ) -> None:
        state.logits.fill_(math.nan)
        state.logprobs.fill_(math.nan)
        want, before = on_host(state), on_host(state.slots)
        self._reference.sample(on_host(x), self._plain(lm_head), want, on_host(batch), split, on_host(head))
        self._kernels.sample(x, lm_head, state, batch, split, head)
        got = on_host(state)
        _check_ledger("sample", got, want)
        tolerance = 2e-4 if not _multiplies_fp8(lm_head) or self.device.type == "cpu" else 1e-2
        if got.proposals is not None and want.proposals is not None:
            near("sample: proposals", got.proposals, want.proposals, 2 * tolerance, 1e-7)
        if not batch.draft:
            read = _samples_read(on_host(batch), before, want.rows)
            near("sample: logits of the prompt", got.logits[read], want.logits[read], 0, tolerance)
            near("sample: logprobs", got.logprobs[read], want.logprobs[read], 0, tolerance)
            reported = want.logprobs[read].isfinite()
            same("sample: ranks and top tokens", got.logprob_ids[read] * reported, want.logprob_ids[read] * reported)

    def look_up(self, state: State, rows: int, shortest: int, longest: int) -> None:
        want = on_host(state)
        self._reference.look_up(want, rows, shortest, longest)
        self._kernels.look_up(state, rows, shortest, longest)
        _check_ledger("look_up", on_host(state), want)

    def _plain(self, packed: Weight) -> Weight:
        return next(plain for weight, plain in self._weights if weight is packed) if packed.outputs else packed

    def _plain_layer(self, layer: Attention) -> Attention:
        return on_host(replace(layer, cache=torch.stack([on_host(c).flatten(2) for c in self.view_cache(layer)])))

    def _check_cache(
        self, what: str, got: tuple[Attention, State], want: tuple[Attention, State], batch: Batch, lines: Tensor
    ) -> None:
        """The writes of tokens whose `lines` are not finite are not compared."""
        (layer, state), (plain, expected) = got, want
        tokens = batch.tokens.table[: int(batch.tokens.count)].cpu().long()
        slots, positions = tokens[:, Item.SLOT], tokens[:, Item.POSITION]
        written = expected.pages[slots, positions // layer.page_size], slice(None), positions % layer.page_size
        healthy = lines[: len(tokens)].isfinite().all(-1) & (expected.slots[slots, Slot.FAULTS] == 0)
        for name, view, wanted in zip("KV", self.view_cache(layer), self._reference.view_cache(plain), strict=False):
            cached, rest = on_host(view).float().reshape(wanted.shape), wanted.float()
            rounded_alike(f"{what}: cached {name}", cached[written][healthy], rest[written][healthy].to(wanted.dtype))
            rest[written] = cached[written]
            same(f"{what}: the rest of the {name} cache", cached, rest)
        same(f"{what}: slots", _counters(state.slots), _counters(expected.slots))

    def _check_product(self, what: str, got: Tensor, want: Tensor, weight: Weight, items: Items) -> Tensor:
        if weight.gating:
            near_in_line(what, total(_live(got.transpose(0, 1), items).transpose(0, 1)), _live(want[0], items))
            return got
        value = total(_live(got.transpose(0, 1), items).transpose(0, 1)).bfloat16()
        # FP8 matrix instructions may keep fewer bits than float32 inside one instruction.
        slack, share = (5e-4, 0.2) if _multiplies_fp8(weight) and self.device.type != "cpu" else (1e-5, 0.02)
        rounded_alike(what, value, _live(want[0], items).bfloat16(), slack, share)
        return got

    def _check_input(
        self, what: str, got: Activations, want: Activations, items: Items, slack: float = 1e-5, share: float = 0.02
    ) -> Activations:
        values = _live(got.values, items).float()
        require((got.scales is None) == (want.scales is None), f"{what}: scales must come with 8-bit values only")
        wanted = _live(want.values, items)
        if got.scales is not None and want.scales is not None:
            scales, wanted_scales = _live(got.scales, items), _live(want.scales, items)
            require(scales.shape == wanted_scales.shape, f"{what}: the scales have the wrong shape")
            near(f"{what}: scales", scales, wanted_scales, slack)
            finite = wanted_scales.isfinite()
            require(not scales[~finite].isfinite().any(), f"{what}: a value that is not finite must show in the scale")
            ratios = scales / wanted_scales
            if scales.dim() == 1:
                healthy, ratios = finite, ratios[:, None]
            else:
                healthy, ratios = finite.all(1), spread_blocks(ratios, values.shape[1])
            values, wanted = values[healthy], wanted.float()[healthy].to(wanted.dtype)
            if wanted.dtype == torch.int8:
                require(got.values.dtype == torch.int8, f"{what}: values must be INT8")
                same(f"{what}: values must not be -128", values, values.clamp(min=-INT8_LIMIT))
            else:
                same(f"{what}: values must be {self.fp8.name}", values, self.fp8.round(values))
            values *= ratios[healthy]
        rounded_alike(what, values, wanted, slack, share)
        return got


def on_host(value: Any) -> Any:
    """A copy of a tensor, or of a bundle of tensors, in host memory."""
    if isinstance(value, Tensor):
        return value.to("cpu", copy=True, memory_format=torch.contiguous_format)
    if isinstance(
        value, Activations | Attention | Batch | DeltaRule | HeadExtras | Items | Router | Routes | State | Weight
    ):
        return replace(value, **{name: on_host(field) for name, field in vars(value).items()})
    return value


def total(product: Tensor) -> Tensor:
    """The sum of a product's parts, in order, in the product's own type."""
    return sum(product[1:].float(), product[0].float()).to(product.dtype)


def _multiplies_fp8(weight: Weight) -> bool:
    return weight.format.fp8 and weight.format.inputs is not InputFormat.BF16


def _live(result: Tensor, items: Items) -> Tensor:
    """Copy the live lines of a result, and spoil its dead ones."""
    count = int(items.count)
    result[count:].copy_(torch.tensor(math.nan).to(result.dtype))
    return on_host(result[:count])


def _chosen(routes: Routes) -> Tensor:
    """The experts of each live token, from a table that must list every pair once."""
    count, sizes = int(routes.pairs.count), routes.starts.diff()
    ends = routes.starts[[0, -1]].tolist()
    require(ends == [0, count] and (sizes >= 0).all(), "route: the starts must rise from 0 to the count of pairs")
    pairs, places = routes.pairs.table[:count, 0].sort()
    same("route: pairs", pairs, torch.arange(count))
    chosen = torch.arange(len(sizes)).repeat_interleave(sizes)[places].view(-1, routes.shares.shape[1])
    require(chosen.sort().values.diff().all(), "route: a token goes to one expert twice")
    return chosen


def _counters(slots: Tensor) -> Tensor:
    """Only the presence of a fault is promised, and nothing about the clip count that goes with it."""
    slots = on_host(slots)
    slots[:, Slot.FAULTS] = slots[:, Slot.FAULTS] > 0
    slots[:, Slot.CLIPPED] *= 1 - slots[:, Slot.FAULTS]
    return slots


def _check_ledger(what: str, got: State, want: State) -> None:
    same(f"{what}: rows", got.rows, want.rows)
    same(f"{what}: slots", got.slots, want.slots)
    for row in want.rows.tolist():
        if row[Row.FEED] or row[Row.PROPOSED]:  # what lies past its text and its pending drafts is never read
            end = want.slots[row[Row.SLOT], Slot.LENGTH] + (0 if row[Row.EMITTED] else row[Row.SUBMITTED])
            got.tokens[row[Row.SLOT], end:] = want.tokens[row[Row.SLOT], end:]
    same(f"{what}: tokens", got.tokens, want.tokens)


def _samples_read(batch: Batch, slots: Tensor, rows: Tensor) -> list[int]:
    """The samples whose reports the host reads: those inside a prompt, and those that emitted a token."""
    read: list[int] = []
    for span, row in zip(batch.spans.tolist(), rows.tolist(), strict=False):
        if span[Span.SAMPLES] and not row[Row.FAULT]:
            first = span[Span.FIRST] + span[Span.COUNT] - span[Span.SAMPLES] + 1
            scored = min(int(slots[span[Span.SLOT], Slot.LENGTH]) - first, span[Span.SAMPLES])
            read += range(span[Span.SAMPLE_START], span[Span.SAMPLE_START] + scored + row[Row.EMITTED])
    return read
