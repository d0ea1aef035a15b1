"""The GPU back end. Here are the launches of norms, products and experts; `launch` has the rest."""

from dataclasses import replace
from functools import partial

import torch
from torch import Tensor
from triton import next_power_of_2

from fp8spec.kernels.formats import InputFormat
from fp8spec.kernels.support import TRITON
from fp8spec.kernels.tensors import (
    Activations,
    Glu,
    Items,
    Router,
    Routes,
    Weight,
)
from fp8spec.kernels.triton import experts, gemm, rowwise
from fp8spec.kernels.triton.launch.base import read_gates, read_product, weight_key
from fp8spec.kernels.triton.launch.mixers import MixerLaunches
from fp8spec.kernels.triton.launch.sampling import SamplingLaunches
from fp8spec.kernels.triton.tiles import Tile
from fp8spec.layout import Item
from fp8spec.utils.arithmetic import ceil_div

_WAVES = 1024  # of a product for a few rows: about so many keep the 1,216 SIMDs of an MI300X streaming
# sm_90 copies far ahead, so fewer do unless they must also scale or widen. And parts slow its prompts by a third.
_STREAMING_WAVES_SM_90 = 256
_FOLDED = 2048  # values that a program of `fold` takes


class TritonKernels(MixerLaunches, SamplingLaunches):
    name = "triton"
    support = TRITON

    def pack(self, weight: Weight) -> Weight:
        vectors = weight.scales, weight.bias, weight.input_mean
        scales, bias, mean = (v if v is None else v.to(self.device).contiguous() for v in vectors)
        values = gemm.lay_out(weight.values.to(self.device), weight.experts, shuffled=self.gpu.amd)
        return replace(weight, values=values, scales=scales, bias=bias, input_mean=mean)

    def scratch(self, name: str, *shape: int) -> Tensor:
        return self._floats(*shape)

    def embed(self, table: Weight, tokens: Items, scale: float = 1.0) -> Tensor:
        out = self._floats(len(tokens.table), table.inputs)
        arguments = table.values, out, tokens.table, tokens.count, float(scale)
        self._launch(rowwise.embed, (len(out),), *arguments, SHUFFLED=self.gpu.amd, **self._line(table.inputs))
        return out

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
        out, written = self._input(into, items)
        arguments = residual, norm_weight, eps, float(update_scale), items.table, items.count
        options = read_product(product, summed=True) | written | self._line(into.inputs) | self._registers
        self._launch(rowwise.norm, (len(items.table),), *arguments, FINAL=final, **options)
        return out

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
        width = next(given.shape[-1] for given in (source, product) if given is not None)
        arguments = out[:, column:], out.shape[1], source, norm_weight, float(eps), float(update_scale)
        lines = {name: None if index is None else int(index) for name, index in (("READ", read), ("WRITE", write))}
        options = read_product(product, summed=True) | lines | self._line(width)
        options |= read_gates(gate) | {"GATES": 0 if gate is None else gate.shape[2], "scale": float(scale)}
        self._launch(rowwise.place, (len(items.table),), *arguments, items.table, items.count, **options)

    def linear(self, x: Activations, weight: Weight, tokens: Items) -> Tensor:
        bound, parts = len(tokens.table), self._parts(weight)
        tile = self.linear_tile(weight, bound)
        # The type follows the weight and not the tile, so that one compiled reader serves every batch.
        dtype = torch.float32 if parts > 1 or weight.gating else torch.bfloat16
        out = torch.empty(parts if tile.split else 1, bound, weight.outputs, dtype=dtype, device=self.device)
        self._launch(
            gemm.linear,
            (self._programs(weight, bound, tile),),
            out=out,
            count=tokens.count,
            bound=bound,
            PARTS=parts,
            SPLIT=len(out) > 1,
            COLUMNS=tile.columns,
            **self._product(x, weight, tile),
        )
        return out

    def linear_tile(self, weight: Weight, bound: int) -> Tile:
        return self.table.fill(weight_key(weight), bound, partial(self._programs, weight, bound), self.gpu.units)

    def add_parts(self, product: Tensor) -> Tensor:
        parts, bound, width = product.shape
        if parts == 1 and product.dtype == torch.bfloat16:
            return product[0]
        out = torch.empty(bound, width, dtype=torch.bfloat16, device=self.device)
        sizes = {"WIDTH": width, "BLOCK": _FOLDED, "num_warps": self._warps(_FOLDED)}
        self._launch(rowwise.fold, (bound, ceil_div(width, _FOLDED)), out, **read_product(product), **sizes)
        return out

    def glu(self, product: Tensor, into: Weight, tokens: Items, kind: Glu = Glu.SILU) -> Activations:
        out, written = self._input(into, tokens)
        options = read_product(product) | written | self._line(into.inputs)
        self._launch(rowwise.gate, (len(tokens.table),), tokens.count, KIND=int(kind), **options)
        return out

    def route(self, logits: Tensor, router: Router, tokens: Items) -> Routes:
        bound, top_k, width = len(tokens.table), router.top_k, router.experts
        pairs = Items(self._ints(bound * top_k, 1), self._ints(1))
        routes = Routes(self._floats(bound, top_k), pairs, self._ints(width + 1))
        chosen = torch.empty(16 * ceil_div(bound * top_k, 16), dtype=torch.int16, device=self.device)
        self._launch(
            experts.choose,
            (bound,),
            items=tokens.table,
            count=tokens.count,
            shares=routes.shares,
            chosen=chosen,
            recent=router.recent,
            choice_bias=router.choice_bias,
            share_scales=router.share_scales,
            GROUPS=router.groups,
            TOP_GROUPS=router.top_groups,
            WIDTH=router.weight.outputs,
            EXPERTS=width,
            BLOCK=next_power_of_2(width),
            TOP_K=top_k,
            RENORMALIZE=router.renormalize,
            num_warps=1,
            **read_product(logits),
        )
        arguments = chosen, tokens.count, pairs.table, pairs.count, routes.starts
        self._launch(experts.sort_pairs, (width,), *arguments, TOP_K=top_k, num_warps=8)
        return routes

    def experts_up(self, x: Activations, weight: Weight, routes: Routes) -> Tensor:
        out = torch.empty(1, routes.shares.numel(), weight.outputs, dtype=torch.bfloat16, device=self.device)
        return self._grouped(x, weight, routes, None, out)

    def experts_down(self, x: Activations, weight: Weight, routes: Routes) -> Tensor:
        out = self._floats(*reversed(routes.shares.shape), weight.outputs)
        if routes.others:
            out.zero_()
        return self._grouped(x, weight, routes, routes.shares, out)

    def _grouped(self, x: Activations, weight: Weight, routes: Routes, shares: Tensor | None, out: Tensor) -> Tensor:
        (bound, top_k), pairs = routes.shares.shape, routes.shares.numel()
        # Room for twice the mean load, so that few experts need a second row tile, which reads them again.
        load = ceil_div(2 * pairs, weight.experts + routes.others)
        tile = self.table.pick("linear", weight_key(weight), min(bound, load))
        used = min(pairs, weight.experts)  # one pair can open an expert's first tile; each further one takes a tileful
        self._launch(
            experts.grouped,
            ((used + (pairs - used) // tile.rows) * ceil_div(weight.outputs, tile.columns),),
            out=out,
            table=routes.pairs.table,
            starts=routes.starts,
            shares=shares,
            bound=bound,
            EXPERTS=weight.experts,
            BLOCK=next_power_of_2(weight.experts),
            TOP_K=top_k,
            COLUMNS=tile.columns,
            **self._product(x, weight, tile),
        )
        return out

    def _parts(self, weight: Weight) -> int:
        format = weight.format
        only_streams = not (format.blocked or (format.fp8 and format.inputs is InputFormat.BF16))
        waves = _STREAMING_WAVES_SM_90 if only_streams and not self.gpu.amd else _WAVES
        return gemm.count_parts(weight.values, weight.outputs, waves)

    def _programs(self, weight: Weight, bound: int, tile: Tile) -> int:
        parts = self._parts(weight) if tile.split else 1
        return parts * ceil_div(bound, tile.rows) * ceil_div(weight.outputs, tile.columns)
