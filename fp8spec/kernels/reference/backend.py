"""The definition of every kernel, in plain torch. It stands in for a device, so it reads values freely.

Sums run in float64, where their order does not show once they are rounded: that makes it batch-invariant.
Sums of INT8 products are exact in it.
"""

import math
from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise

import torch
from torch import Tensor
from torch.nn.functional import gelu, silu

from fp8spec.kernels.formats import E4M3FN, Fp8Type, InputFormat, hadamard, quantize_int8, spread_blocks
from fp8spec.kernels.protocol import HeadSplit
from fp8spec.kernels.reference import delta, ledger, sampling
from fp8spec.kernels.support import REFERENCE
from fp8spec.kernels.tensors import (
    CLAMP,
    CLAMPED_SLOPE,
    DELTA_HEAD,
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
from fp8spec.layout import ABSENT, DraftPass, Item, Row, Shape, Slot, Span

PROBABILITY_SCALE = 128.0  # small probabilities would vanish in FP8 without it
LEAST_TOTAL = 1e-20  # added to a sum of shares, since sigmoids can all be 0
_OUTPUTS_AT_ONCE = 2048  # so that no whole float64 copy of a weight is made


class ReferenceKernels:
    name = "reference"
    support = REFERENCE
    device = torch.device("cpu")
    variants = 0

    def __init__(self, fp8: Fp8Type = E4M3FN, dtype: torch.dtype = torch.bfloat16) -> None:
        """With `dtype` float32, nothing is rounded to BF16, which allows exact comparisons with transformers."""
        self.fp8 = fp8
        self.dtype = dtype

    def pack(self, weight: Weight) -> Weight:
        return weight

    def view_cache(self, layer: Attention) -> tuple[Tensor, ...]:
        return tuple(layer.cache.unflatten(-1, (layer.page_size, layer.key_size)))

    def scratch(self, name: str, *shape: int) -> Tensor:
        return torch.full(shape, math.nan)

    def compile(self, works: list[Callable[[], None]]) -> None:
        pass

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        return work

    def enqueue(self, work: Callable[[], None]) -> None:
        work()

    def arrange(self, state: State, shape: Shape, draft: DraftPass | None = None) -> Batch:
        return ledger.arrange(state, shape, draft)

    def embed(self, table: Weight, tokens: Items, scale: float = 1.0) -> Tensor:
        return _padded(table.values[_live(tokens)[:, Item.SOURCE]].float() * scale, tokens)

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
        tokens = _live(items)[:, Item.SOURCE] if final else slice(int(items.count))
        x = residual[tokens]
        if product is not None:
            x = x + self._total(product[:, tokens]) * update_scale
        if not final:
            residual[tokens] = x
        return self._activations(x if norm_weight is None else _rms_norm(x, norm_weight, eps), into, items)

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
        live = _live(items)
        taken, given = (torch.arange(len(live)) if index is None else live[:, index] for index in (read, write))
        states = torch.zeros(()) if source is None else source[taken]
        if product is not None:
            update = update_scale * self._total(product[:, taken])
            if gate is not None:
                update *= _sum(gate[:, taken, -1:]).double().sigmoid().float()
            states = states + update
        if norm_weight is not None:
            states = _rms_norm(states, norm_weight, eps)
        out[given, column : column + states.shape[1]] = states * scale

    def linear(self, x: Activations, weight: Weight, tokens: Items) -> Tensor:
        return _padded(_matmul(x, weight, slice(int(tokens.count))), tokens)[None]

    def add_parts(self, product: Tensor) -> Tensor:
        return self._total(product).to(self.dtype)

    def mean_squares(self, qkv: Tensor, layer: Attention, tokens: Items) -> Tensor:
        q, k, _, _ = self._heads(qkv, layer, tokens)
        return _padded(torch.stack([x.double().square().mean((1, 2)) for x in (q, k)], 1).float(), tokens)[None]

    def rope(self, qkv: Tensor, layer: Attention, state: State, batch: Batch, squares: Tensor | None = None) -> Tensor:
        positions = _live(batch.tokens)[:, Item.POSITION]
        q, k, v, _ = self._heads(qkv, layer, batch.tokens)
        if layer.q_norm_weight is not None and layer.k_norm_weight is not None:
            if squares is None:
                q = _rms_norm(q, layer.q_norm_weight, layer.eps)
                k = _rms_norm(k, layer.k_norm_weight, layer.eps)
            else:
                factors = (squares[:, : len(q)].double().mean(0) + layer.eps).rsqrt()[..., None, None]
                q = (q * factors[:, 0] * layer.q_norm_weight.view(q.shape[1:])).float()
                k = (k * factors[:, 1] * layer.k_norm_weight.view(k.shape[1:])).float()
        if layer.v_norm:
            v = _rms_norm(v, torch.ones(()), layer.eps)
        q = _rotate(q, layer.rotary[positions])
        k = _rotate(k, layer.rotary[positions])
        if layer.key_balance is not None:
            q = _hadamard(q / layer.key_balance.repeat_interleave(layer.heads // layer.kv_heads, 0))
            k = _hadamard(k * layer.key_balance)
        self._write_cache((k / layer.k_scale, v / layer.v_scale), layer, state, batch)
        return _padded(q.flatten(1).to(self.dtype), batch.tokens)

    def attend(
        self, q: Tensor, layer: Attention, state: State, batch: Batch, into: Weight, qkv: Tensor | None = None
    ) -> Activations:
        out = torch.empty(int(batch.tokens.count), layer.heads * layer.head_size)
        for span in batch.spans.tolist():
            if span[Span.COUNT]:
                tokens = slice(span[Span.START], span[Span.START] + span[Span.COUNT])
                pages = state.pages[span[Span.SLOT]]
                out[tokens] = self._attend_one(q[tokens], layer, pages, first_position=span[Span.FIRST])
        if layer.gated and qkv is not None:
            out *= self._heads(qkv, layer, batch.tokens)[3].flatten(1).double().sigmoid().float()
        return self._activations(out, into, batch.tokens)

    def split_latents(self, product: Tensor, layer: Attention, state: State, batch: Batch, into: Weight) -> Activations:
        assert layer.q_norm_weight is not None and layer.k_norm_weight is not None
        positions, widths = _live(batch.tokens)[:, Item.POSITION], [into.inputs, layer.head_size, layer.rotary_key]
        query, latent, key = self._total(product[:, : len(positions), None]).split(widths, -1)
        latent = _rms_norm(latent, layer.k_norm_weight, layer.eps) / layer.v_scale
        key = _rotate(key, layer.rotary[positions]) / layer.k_scale
        self._write_cache((torch.cat([latent, key], -1),), layer, state, batch)
        return self._activations(_rms_norm(query[:, 0], layer.q_norm_weight, layer.eps), into, batch.tokens)

    def rotate_queries(self, product: Tensor, layer: Attention, tokens: Items) -> Tensor:
        positions, turned = _live(tokens)[:, Item.POSITION], slice(-layer.rotary_key, None)
        q = self._total(product[:, : len(positions)]).unflatten(-1, (layer.heads, -1)).clone()
        q[..., turned] = _rotate(q[..., turned], layer.rotary[positions]) * (layer.k_scale / layer.v_scale)
        return _padded(q.flatten(1).to(self.dtype), tokens)

    def by_head(self, x: Tensor, weight: Weight, tokens: Items, rounded: bool) -> Tensor:
        heads = x[: int(tokens.count)].unflatten(-1, (weight.experts, -1)).double()
        matrices = weight.values.unflatten(0, (weight.experts, -1)).double()
        out = torch.einsum("thi,hoi->tho", heads, matrices).flatten(1).float()
        return _padded(out.to(self.dtype) if rounded else out, tokens)

    def convolve(self, qkvz: Tensor, gates: Tensor, layer: DeltaRule, batch: Batch) -> Tensor:
        return _padded(delta.convolve(self._total(qkvz), _sum(gates), layer, batch), batch.tokens)

    def recur(self, lines: Tensor, qkvz: Tensor, layer: DeltaRule, state: State, batch: Batch) -> Tensor:
        return _padded(delta.recur(lines, self._total(qkvz), layer, state, batch), batch.tokens)

    def gated_norm(self, x: Tensor, qkvz: Tensor, layer: DeltaRule, into: Weight, tokens: Items) -> Activations:
        count = int(tokens.count)
        normed = _rms_norm(x[:count].unflatten(-1, (-1, DELTA_HEAD)), layer.norm_weight, layer.eps).flatten(1)
        z = self._total(qkvz[:, :count, layer.channels :]).double()
        return self._activations((normed * silu(z)).float(), into, tokens)

    def glu(self, product: Tensor, into: Weight, tokens: Items, kind: Glu = Glu.SILU) -> Activations:
        gate, up = self._total(product[:, : int(tokens.count)]).double().chunk(2, -1)
        if kind == Glu.CLAMPED:
            gate, up = gate.clamp(max=CLAMP), up.clamp(-CLAMP, CLAMP) + 1
            gate = gate * (CLAMPED_SLOPE * gate).sigmoid()
        else:
            gate = silu(gate) if kind == Glu.SILU else gelu(gate, approximate="tanh")
        return self._activations((gate * up).float(), into, tokens)

    def route(self, logits: Tensor, router: Router, tokens: Items) -> Routes:
        live = _live(tokens)
        top_k = router.top_k
        ranked = logits = _sum(logits[:, : len(live), : router.experts])
        if router.choice_bias is None:
            scores = logits.double().softmax(1)
        else:
            scores = logits.double().sigmoid() + 0 * logits.sum(1, keepdim=True)
            ranked = scores.float() + router.choice_bias
        chosen = _best(_within_best_groups(ranked, router), top_k)
        shares = scores.gather(1, chosen)
        if router.renormalize:
            shares /= shares.sum(1, keepdim=True) + LEAST_TOTAL
        if router.share_scales is not None:
            shares *= router.share_scales[chosen]
        if router.recent is not None:
            router.recent[live[:, Item.SOURCE]] = chosen.short()
        experts, order = chosen.flatten().sort(stable=True)
        table = torch.full((len(tokens.table) * top_k, 1), ledger.GARBAGE, dtype=torch.int32)
        table[: len(order), 0] = order
        starts = torch.searchsorted(experts, torch.arange(router.experts + 1)).int()
        pairs = Items(table, count=tokens.count * top_k)
        return Routes(shares=_padded(shares.float(), tokens), pairs=pairs, starts=starts)

    def experts_up(self, x: Activations, weight: Weight, routes: Routes) -> Tensor:
        return _through_experts(x, weight, routes, routes.shares.shape[1], unrouted=math.nan)[None]

    def experts_down(self, x: Activations, weight: Weight, routes: Routes) -> Tensor:
        outputs = _through_experts(x, weight, routes, pairs_per_input=1, unrouted=0.0).unflatten(0, routes.shares.shape)
        return (outputs * routes.shares[..., None]).transpose(0, 1).contiguous()

    def sample(
        self,
        x: Activations,
        lm_head: Weight,
        state: State,
        batch: Batch,
        split: HeadSplit | None = None,
        head: HeadExtras = PLAIN_HEAD,
    ) -> None:
        samples = _live(batch.samples)
        logits = _matmul(x, lm_head, slice(len(samples)))
        if head.cap:
            logits = (head.cap * (logits.double() / head.cap).tanh()).float() + 0 * logits
        chances = None
        if head.block_logits is not None:
            rows = state.rows[samples[:, Item.ROW]]
            lines = self._total(head.block_logits[:, rows[:, Row.SAMPLE_START] + rows[:, Row.PROPOSED]])
            logits += lines[:, :-1]
            if head.confidence_bias is not None:
                previous = state.tokens[samples[:, Item.SLOT], samples[:, Item.POSITION]]
                chances = (lines[:, -1] + head.confidence_bias[previous]).sigmoid().nan_to_num().tolist()
        if head.token_ids is not None:
            own, logits = logits, torch.full((len(samples), state.logits.shape[1]), ABSENT)
            logits[:, head.token_ids] = own
        if split:  # unlike the fast back ends, this exchanges all logits
            whole = torch.zeros(batch.shape.samples, state.logits.shape[1])
            whole[: len(logits), split.first : split.first + lm_head.outputs] = logits
            split.complete(whole)
            logits = whole[: len(logits)]
        picks = [sampling.pick(logits[index], index, state, batch) for index in range(len(logits))]
        if chances is not None:
            picks = [pick._replace(confidence=chance) for pick, chance in zip(picks, chances, strict=True)]
        if batch.draft:
            ledger.extend_drafts(state, batch, picks)
        else:
            ledger.verify(state, batch, picks)

    def look_up(self, state: State, rows: int, shortest: int, longest: int) -> None:
        ledger.look_up(state, rows, shortest, longest)

    def _heads(self, qkv: Tensor, layer: Attention, tokens: Items) -> tuple[Tensor, ...]:
        """Q, K, V and the gates, each [tokens, heads, head_size]."""
        heads = self._total(qkv[:, : int(tokens.count)]).unflatten(-1, (-1, layer.head_size))
        return heads.split([layer.heads, layer.kv_heads, layer.kv_heads, layer.heads * layer.gated], 1)

    def _write_cache(self, scaled: tuple[Tensor, ...], layer: Attention, state: State, batch: Batch) -> None:
        live = _live(batch.tokens)
        slots, positions = live[:, Item.SLOT], live[:, Item.POSITION]
        pages = state.pages[slots, positions // layer.page_size]
        fp8_cache = layer.cache.dtype == self.fp8.dtype
        for cache, values in zip(self.view_cache(layer), scaled, strict=True):
            rounded = self.fp8.round(values) if fp8_cache else values.to(cache.dtype)
            cache[pages, :, positions % layer.page_size] = rounded
            if not batch.draft:
                _count(state, Slot.FAULTS, slots, ~values.isfinite())
                if fp8_cache:
                    _count(state, Slot.CLIPPED, slots, values.abs() > self.fp8.limit)

    def _attend_one(self, q: Tensor, layer: Attention, pages: Tensor, first_position: int) -> Tensor:
        """Attention for the new tokens of one sequence."""
        end = first_position + len(q)
        window = layer.window or end
        keys = torch.arange(max(first_position + 1 - window, 0), end)
        key_pages = pages[keys // layer.page_size]
        cached = [cache[key_pages, :, keys % layer.page_size].double() for cache in self.view_cache(layer)]
        k, v = cached[0], cached[-1][..., : layer.head_size]
        q = q.unflatten(-1, (layer.kv_heads, -1, layer.key_size))
        if layer.fp8_products:
            values, scales = self.fp8.quantize(q)
            q = values.double() * scales[..., None]
        scores = torch.einsum("qhgd,khd->hgqk", q.double(), k) * (layer.score_scale / math.log(2))
        distance = keys[-len(q) :, None] - keys
        scores.masked_fill_((distance < 0) & layer.causal | (distance >= window), -math.inf)
        # A whole-number maximum makes every rescaling a power of two, so tiling does not change how weights round.
        top = scores.amax(-1, keepdim=True).ceil()
        weights = torch.exp2(scores - top).float()
        if layer.fp8_products:
            unit = PROBABILITY_SCALE / self.fp8.scale_factor
            weights = self.fp8.round(weights * unit).double() / unit
        else:
            weights = weights.to(self.dtype).double()
        mass = weights.sum(-1, keepdim=True)
        if layer.sinks is not None:
            mass += torch.exp2(layer.sinks.view(layer.kv_heads, -1, 1, 1) / math.log(2) - top)
        out = torch.einsum("hgqk,khd->qhgd", weights / mass, v) * layer.v_scale
        return out.flatten(1).float()

    def _total(self, product: Tensor) -> Tensor:
        """The value of a product."""
        return _sum(product).to(self.dtype).float()

    def _activations(self, x: Tensor, into: Weight, items: Items) -> Activations:
        if into.format.inputs is InputFormat.BF16:
            return Activations(_padded(x.to(self.dtype), items))
        if into.input_mean is not None:
            x = x - into.input_mean
        if into.format.rotated:
            x = _hadamard(x)
        if into.format.inputs is InputFormat.FP8_BLOCKS:
            values, scales = self.fp8.quantize_blocks(x)
        else:
            quantize = quantize_int8 if into.format.int8 else self.fp8.quantize
            values, scales = quantize(x, into.input_scale)
        return Activations(_padded(values, items), _padded(scales, items))


def _sum(product: Tensor) -> Tensor:
    """Of a product's parts, in order."""
    return sum(product[1:].float(), product[0].float())


def _best(values: Tensor, count: int) -> Tensor:
    return values.argsort(dim=1, descending=True, stable=True)[:, :count]


def _within_best_groups(ranked: Tensor, router: Router) -> Tensor:
    if router.groups == 1:
        return ranked
    groups = ranked.unflatten(1, (router.groups, -1))
    worth = groups.topk(2).values.sum(2)
    barred = torch.ones(worth.shape, dtype=torch.bool).scatter(1, _best(worth, router.top_groups), False)
    return groups.masked_fill(barred[..., None], -math.inf).flatten(1)


def _count(state: State, counter: Slot, slots: Tensor, flags: Tensor) -> None:
    """Add the set flags of each token, [tokens, heads, head_size], to a counter of its sequence."""
    state.slots[:, counter].index_add_(0, slots, flags.sum((1, 2)).int())


def _live(items: Items) -> Tensor:
    """The table without its padding."""
    return items.table[: int(items.count)].long()


def _padded(live: Tensor, items: Items) -> Tensor:
    """Padding is NaN, so that any use of it shows. That of INT8 values shows through their scales."""
    out = torch.full((len(items.table), *live.shape[1:]), math.nan).to(live.dtype)
    out[: len(live)] = live
    return out


def _scales(operand: Activations | Weight) -> Tensor:
    assert operand.scales is not None
    return operand.scales


def _matmul(x: Activations, weight: Weight, tokens: slice | Tensor) -> Tensor:
    """Block scales apply inside the sum. The scales of whole tokens and outputs apply after it, in float32."""
    format = weight.format
    inputs = x.values[tokens].double()
    if format.inputs is InputFormat.FP8_BLOCKS:
        inputs *= spread_blocks(_scales(x)[tokens], weight.inputs)
    parts = []
    for first in range(0, weight.outputs, _OUTPUTS_AT_ONCE):
        outputs = slice(first, first + _OUTPUTS_AT_ONCE)
        values = weight.values[outputs].double()
        if format.blocked:
            values *= spread_blocks(_scales(weight)[:, outputs].T, weight.inputs)
        parts.append((inputs @ values.T).float())
    out = torch.cat(parts, 1)
    if format.inputs.scaled_by_token:
        out *= _scales(x)[tokens, None]
    if format.quantized and not format.blocked:
        out *= _scales(weight)
    return out if weight.bias is None else out + weight.bias


def _through_experts(x: Activations, weight: Weight, routes: Routes, pairs_per_input: int, unrouted: float) -> Tensor:
    out = torch.full((len(routes.pairs.table), weight.outputs), unrouted)
    for expert, (start, end) in enumerate(pairwise(routes.starts.tolist())):
        if start < end:
            pairs = routes.pairs.table[start:end, 0]
            own = slice(expert * weight.outputs, (expert + 1) * weight.outputs)
            scales = _scales(weight)[..., own] if weight.format.quantized else None
            bias = None if weight.bias is None else weight.bias[own]
            matrix = replace(weight, values=weight.values[own], scales=scales, bias=bias, experts=1)
            out[pairs] = _matmul(x, matrix, pairs // pairs_per_input)
    return out


def _rms_norm(x: Tensor, norm_weight: Tensor, eps: float) -> Tensor:
    x = x.double()
    return (x * (x.square().mean(-1, keepdim=True) + eps).rsqrt() * norm_weight).float()


def _hadamard(x: Tensor) -> Tensor:
    return hadamard(x.double()).float()


def _rotate(x: Tensor, rotary: Tensor) -> Tensor:
    a, b = x.double().chunk(2, -1)
    cos, sin = rotary[:, None].chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).float()
