"""A random model of one layer for a scene, and the pass that runs it."""

import math
from collections.abc import Callable
from dataclasses import replace

import torch
from torch import Tensor

from fp8spec.conformance.scene import BLANK, OUTLIER, POISON, Scene, generator
from fp8spec.kernels.formats import BF16, INT8_LIMIT, WeightFormat, quantize_int8
from fp8spec.kernels.tensors import (
    DELTA_HEAD,
    TAPS,
    Activations,
    Attention,
    Batch,
    DeltaRule,
    HeadExtras,
    Items,
    Router,
    Weight,
)
from fp8spec.layout import DraftPass, Shape

See = Callable[[str, object], None]
_QUERY_LATENT, _PLAIN_KEY, _VALUE = 192, 128, 128  # of latent attention


class Model:
    """A random model for a scene. With `blur`, its head is a noisy copy of that without, as a draft's would be."""

    def __init__(self, scene: Scene, blur: float = 0.0) -> None:
        self.scene, self.kernels, self._random = scene, scene.kernels, generator(1)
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
        self.extras = HeadExtras(cap=design.logit_cap)
        if design.intermediate:
            heads, size, hidden = design.heads, design.head_size, design.hidden
            if design.delta:
                outputs, width = 2 * (design.kv_heads + heads) * DELTA_HEAD, heads * DELTA_HEAD
            elif design.rotary_key:
                outputs, width = _QUERY_LATENT + size + design.rotary_key, heads * _VALUE
            else:
                outputs, width = (heads * (1 + design.gated) + 2 * design.kv_heads) * size, heads * size
            self.qkv, self.out = self.projection(outputs, hidden), self.projection(hidden, width)
            experts = design.held[1] if design.held else design.experts or 1
            self.up = self.projection(2 * design.intermediate, hidden, experts, design.gate_up_spread)
            self.down = self.projection(hidden, design.intermediate, experts)
            if design.delta:
                self.rule = self._rule()
                self.gates = self._weight(2 * self._normal(2 * heads, hidden), BF16, gating=True)
            else:
                self.attention = self._attention()
            if design.rotary_key:
                query = _PLAIN_KEY + design.rotary_key
                self.queries = self.projection(heads * query, _QUERY_LATENT)
                self.to_latent = self._weight(self._normal(heads * self.attention.key_size, query), BF16, experts=heads)
                self.from_latent = self._weight(self._normal(heads * _VALUE, size), BF16, experts=heads)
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
            mix = self._recur if design.delta else self._attend_latents if design.rotary_key else self._attend
            x = mix(residual, batch, see)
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

    def _first_product(self, residual: Tensor, tokens: Items, see: See) -> Tensor:
        see("first norm", x := self.kernels.add_rms_norm(residual, None, self.norm_weights[0], 1e-5, self.qkv, tokens))
        see("QKV linear", product := self.kernels.linear(x, self.qkv, tokens))
        return product

    def _attend(self, residual: Tensor, batch: Batch, see: See) -> Activations:
        kernels, state, squares = self.kernels, self.scene.state, None
        product = self._first_product(residual, batch.tokens, see)
        if ranks := self.scene.design.norm_ranks:
            own = kernels.mean_squares(product, self.attention, batch.tokens)
            squares = torch.cat([own * (1 + rank) for rank in range(ranks)])
        see("rope", q := kernels.rope(product, self.attention, state, batch, squares))
        see("attend", x := kernels.attend(q, self.attention, state, batch, self.out, product))
        return x

    def _attend_latents(self, residual: Tensor, batch: Batch, see: See) -> Activations:
        kernels, state, layer, tokens = self.kernels, self.scene.state, self.attention, batch.tokens
        product = self._first_product(residual, tokens, see)
        see("split_latents", x := kernels.split_latents(product, layer, state, batch, self.queries))
        see("rotate_queries", q := kernels.rotate_queries(kernels.linear(x, self.queries, tokens), layer, tokens))
        see("to the latent", q := kernels.by_head(q, self.to_latent, tokens, rounded=True))
        see("attend", x := kernels.attend(q, layer, state, batch, Weight.taking(layer.heads * layer.head_size)))
        see("from the latent", values := kernels.by_head(x.values, self.from_latent, tokens, rounded=False))
        return kernels.add_rms_norm(values, None, None, 0.0, self.out, tokens)

    def _recur(self, residual: Tensor, batch: Batch, see: See) -> Activations:
        kernels, tokens = self.kernels, batch.tokens
        x = kernels.add_rms_norm(residual, None, self.norm_weights[0], 1e-5, self.gates, tokens)
        see("gates", gates := kernels.linear(x, self.gates, tokens))
        product = self._first_product(residual, tokens, see)
        lines = kernels.convolve(product, gates, self.rule, batch)
        see("convolve", lines[:, : self.rule.channels + 2 * self.rule.value_heads])
        see("recur", read := kernels.recur(lines, product, self.rule, self.scene.state, batch))
        see("gated_norm", x := kernels.gated_norm(read, product, self.rule, self.out, tokens))
        return x

    def _mlp(self, residual: Tensor, product: Tensor, tokens: Items, see: See) -> Tensor:
        kernels, router, design = self.kernels, self.router, self.scene.design

        def norm(added: Tensor | None, into: Weight) -> Activations:
            return kernels.add_rms_norm(
                residual, added, self.norm_weights[1], 0.03, into, tokens, update_scale=self.scene.design.update_scale
            )

        see("second norm", x := norm(product, router.weight if router else self.up))
        if router is None:
            see("up linear", product := kernels.linear(x, self.up, tokens))
            see("glu", x := kernels.glu(product, self.down, tokens, design.glu))
            see("down linear", product := kernels.linear(x, self.down, tokens))
            return product
        see("router linear", logits := kernels.linear(x, router.weight, tokens))
        see("route", routes := kernels.route(logits, router, tokens))
        routes = routes.within(*design.held) if design.held else routes
        see("experts_up", product := kernels.experts_up(norm(None, self.up), self.up, routes))
        see("glu", x := kernels.glu(product, self.down, routes.pairs, design.glu))
        see("experts_down", product := kernels.experts_down(x, self.down, routes))
        if not design.shared_gate:
            return product
        gated = kernels.scratch("gated", 1, *residual.shape)
        kernels.place(gated[0], 0, residual, product, tokens, gate=logits, scale=0.7)
        see("place", gated)
        return gated

    def _normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self._random)

    def _norm_weight(self, size: int) -> Tensor:
        return (1 + 0.2 * self._normal(size)).to(self.kernels.device)

    def projection(self, outputs: int, inputs: int, experts: int = 1, spread: float = 1.0) -> Weight:
        design = self.scene.design
        values = self._normal(experts * outputs, inputs) * (0.3 * self._normal(experts * outputs, 1) + 0.25).exp()
        bias = 0.5 * self._normal(experts * outputs) if design.bias else None
        limit = INT8_LIMIT if design.weights.int8 else self.kernels.fp8.limit
        scale = design.input_range and design.input_range / limit
        mean = 0.3 * self._normal(inputs) if design.centred and experts == 1 else None
        return self._weight(spread * values, design.weights, bias, scale, experts, mean)

    def _router(self) -> Router:
        design = self.scene.design
        experts, device = design.experts, self.kernels.device
        outputs = experts + design.shared_gate
        rows = torch.arange(outputs) % (design.distinct_experts or outputs)
        values = 2 * self._normal(outputs, design.hidden)[rows]
        weight = self._weight(values, BF16, self._normal(outputs) if design.bias else None, gating=True)
        recent = torch.full((design.vocab, design.top_k), -1, dtype=torch.int16, device=device)
        router = Router(weight, design.top_k, design.renormalize, recent if design.recent else None)
        if design.sigmoid:
            bias, scales = 0.2 * self._normal(outputs)[rows][:experts].to(device), 2 * self._norm_weight(experts)
            router = replace(router, choice_bias=bias, share_scales=scales)
        return replace(router, groups=design.groups[0], top_groups=design.groups[1], gates_shared=design.shared_gate)

    def _rule(self) -> DeltaRule:
        """A sequence that has begun has a state, and up to three accepted drafts that it has yet to take in."""
        scene, design, device = self.scene, self.scene.design, self.kernels.device
        memory = DeltaRule.memory("cpu", len(scene.state.slots), design.kv_heads, design.heads)
        for name in ("states", "pending", "recent"):
            memory[name].fill_(math.nan)
        memory["held"].fill_(scene.max_len)
        for slot, sequence in zip(scene.slots, scene.sequences, strict=True):
            if cached := sequence.length - sequence.fresh:
                random = generator(sequence.seed)
                memory["held"][slot] = max(cached - sequence.seed % 4, 1)
                memory["states"][slot].normal_(0, 0.1, generator=random)
                memory["pending"][slot].uniform_(-0.1, 0.1, generator=random)[:, memory["recent"].shape[2] :] += 0.8
                memory["recent"][slot].normal_(generator=random)
        return DeltaRule(
            design.kv_heads,
            design.heads,
            taps=0.5 * self._normal(TAPS, memory["recent"].shape[2]).to(device),
            rates=(self._normal(design.heads) - 2).exp().to(device),
            time_bias=self._normal(design.heads).to(device),
            norm_weight=self._norm_weight(DELTA_HEAD),
            eps=1e-3,
            **{name: part.to(device) for name, part in memory.items()},
        )

    def _weight(
        self,
        values: Tensor,
        format: WeightFormat,
        bias: Tensor | None = None,
        scale: float | None = None,
        experts: int = 1,
        mean: Tensor | None = None,
        gating: bool = False,
    ) -> Weight:
        outputs, inputs = len(values) // experts, values.shape[1]
        values = values * inputs**-0.5
        if not format.quantized:
            return self.kernels.pack(
                Weight(values.bfloat16(), outputs, inputs, bias=bias, experts=experts, gating=gating)
            )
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
        size, page = design.head_size + design.rotary_key, design.page_size
        parts, turned = (1, design.rotary_key) if design.rotary_key else (2, size)
        scales = (design.kv_range / fp8.limit, 0.8 * design.kv_range / fp8.limit) if design.fp8_cache else (1.0, 1.0)
        angles = torch.arange(scene.max_len)[:, None] * 1e4 ** (-torch.arange(0, turned, 2) / turned)
        context = torch.full((parts, scene.pages, design.kv_heads, page, size), math.nan)
        for slot, sequence in zip(scene.slots, scene.sequences, strict=True):
            cached = torch.arange(sequence.length - sequence.fresh)
            values = 1.4 * torch.randn(len(cached), parts, design.kv_heads, size, generator=generator(sequence.seed))
            if design.window and design.causal:  # another sequence may have the pages before the window
                values[: max(len(cached) + 1 - design.window - sequence.draft_lag, 0) // page * page] = math.nan
            pages = scene.state.pages[slot].cpu()[cached // page] - design.first_page
            context[:, pages, :, cached % page] = values / torch.tensor(scales[:parts])[:, None, None]
        context = fp8.round(context) if design.fp8_cache else context.bfloat16()
        balance = (0.4 * self._normal(design.kv_heads, size)).exp().to(device) if design.balanced_keys else None
        pool = parts, design.first_page + scene.pages, design.kv_heads, page * size
        gains = (design.heads * size, design.kv_heads * size) if design.norm_ranks else (size, size)
        gains = (_QUERY_LATENT, design.head_size) if design.rotary_key else gains
        layer = Attention(
            design.heads,
            design.kv_heads,
            design.head_size,
            page,
            rotary=torch.cat([angles.cos(), angles.sin()], 1).to(device),
            cache=torch.empty(pool, dtype=context.dtype, device=device),
            k_scale=scales[0],
            v_scale=scales[1],
            window=design.window,
            q_norm_weight=self._norm_weight(gains[0]) if design.qk_norm else None,
            k_norm_weight=self._norm_weight(gains[1]) if design.qk_norm else None,
            eps=0.02 if design.qk_norm else 0.0,
            fp8_products=design.fp8_products,
            softmax_scale=design.softmax_scale,
            key_balance=balance,
            causal=design.causal,
            v_norm=design.v_norm,
            sinks=(2 + 2 * self._normal(design.heads)).to(device) if design.sinks else None,
            gated=design.gated,
            rotary_key=design.rotary_key,
        )
        for view, values in zip(self.kernels.view_cache(layer), context, strict=True):
            view[design.first_page :].copy_(values.reshape(-1, *view.shape[1:]))
        return layer
