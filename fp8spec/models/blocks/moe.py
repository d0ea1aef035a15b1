"""The MoE feed-forward block: a router sends each token through a few of many small MLPs."""

import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any, Self

import torch
from torch import Tensor

from fp8spec.errors import Fp8SpecError
from fp8spec.kernels.tensors import Glu, Router, Weight
from fp8spec.models.blocks.base import BlockLoader, MatrixSpec, Pass, size_of
from fp8spec.models.blocks.mlp import Mlp, MlpSpec, require_silu

# transformers holds a layer's experts in two tensors, [experts, outputs, inputs], with gate above up in the first.
TRANSFORMERS_STACKS = ("experts.gate_up_proj", "experts.down_proj")
_TRANSFORMERS_ROUTER = re.compile(r"(model\.layers\.\d+)\.\w+\.(?:(?:gate|router)\.(\w+)|(e_score_correction_bias))")
_SHARED = "shared "  # before the names of a shared expert's matrices


@dataclass(frozen=True)
class Moe:
    norm_weight: Tensor
    eps: float
    update_scale: float
    router: Router
    gate_up: Weight  # this rank's experts, stacked
    down: Weight
    glu: Glu = Glu.SILU
    first_expert: int = 0
    shared: Mlp | None = None  # which every token goes through

    @property
    def matrices(self) -> dict[str, Weight]:
        shared = self.shared.matrices if self.shared else {}
        return {"gate_up": self.gate_up, "down": self.down} | {_SHARED + name: each for name, each in shared.items()}

    def run(self, run: Pass, residual: Tensor, update: Tensor | None) -> Tensor:
        logits = self.logits(run, residual, update, self.norm_weight)
        routed = self.routed(run, residual, logits)
        if self.shared is None:
            return run.sum(routed)
        both = run.scratch("experts", residual.shape[1])
        run.kernels.place(both[0], 0, None, routed, run.tokens)
        shared, gate = self.shared.own_share(run, residual, None), logits if self.router.gates_shared else None
        run.kernels.place(both[0], 0, both[0], shared, run.tokens, gate=gate)
        return run.sum(both)

    def logits(self, run: Pass, residual: Tensor, update: Tensor | None, norm_weight: Tensor) -> Tensor:
        gate = self.router.weight
        x = run.kernels.add_rms_norm(
            residual, update, norm_weight, self.eps, into=gate, items=run.tokens, update_scale=self.update_scale
        )
        return run.kernels.linear(x, gate, run.tokens)

    def routed(self, run: Pass, residual: Tensor, logits: Tensor) -> Tensor:
        """This rank's share of the chosen experts' output."""
        kernels = run.kernels
        routes = kernels.route(logits, self.router, run.tokens).within(self.first_expert, self.gate_up.experts)
        # The router read BF16 activations, but the experts may need 8-bit ones.
        x = kernels.add_rms_norm(residual, None, self.norm_weight, self.eps, into=self.gate_up, items=run.tokens)
        gate_up = kernels.experts_up(x, self.gate_up, routes)
        x = kernels.glu(gate_up, self.down, routes.pairs, self.glu)
        return kernels.experts_down(x, self.down, routes)


@dataclass(frozen=True)
class MoeNames:
    """What a family's checkpoints call the parts of its MoE block."""

    block: str = "mlp"  # in a layer; empty if the parts are the layer's own
    router: str = "gate"  # in the block
    roles: tuple[str, str, str] = ("gate_proj", "up_proj", "down_proj")  # in each of the block's `experts`
    stacks: tuple[str, str] = TRANSFORMERS_STACKS  # in the block, where a checkpoint holds all experts together
    interleaved: bool = False  # its stacks are [experts, inputs, outputs], and gate and up alternate
    choice_bias: str = "gate.e_score_correction_bias"  # in the block

    def within(self, layer: str, part: str) -> str:
        return ".".join(filter(None, (layer, self.block, part)))

    def rename_router(self, tensor: str) -> str:
        """From transformers' name for a router's tensor to the checkpoints'. Other names stay as they are."""
        match = _TRANSFORMERS_ROUTER.fullmatch(tensor)
        return self.within(match[1], match[3] or f"{self.router}.{match[2]}") if match else tensor


@dataclass(frozen=True)
class SigmoidRouting:
    groups: int = 1
    top_groups: int = 1
    scale: float = 1.0  # of every share


@dataclass(frozen=True)
class MoeSpec:
    prefix: str  # of the layer's tensors
    names: MoeNames
    hidden: int
    eps: float
    intermediate: int  # of one expert
    experts: int
    top_k: int
    renormalize: bool = True  # the chosen experts' shares sum to 1; else they are their scores
    sigmoid: SigmoidRouting | None = None  # else the scores are a softmax
    biased: bool = False  # the router and the experts are
    glu: Glu = Glu.SILU
    norm: str = "post_attention_layernorm"
    shared: MlpSpec | None = None
    shared_gate: str | None = None  # the module, in the block, whose sigmoid is the shared expert's share
    expert_parallel: bool = field(default=False, compare=False)  # a rank holds some experts, and not a slice of each
    holders: int = field(default=1, compare=False)  # of a rank's spec: those among whom the experts are dealt

    @staticmethod
    def from_config(config: Any, index: int, names: MoeNames, width: str = "intermediate_size") -> "MoeSpec":
        """Mixtral's block in layer `index`. `width` is the key of an expert's."""
        require_silu(config)
        experts = size_of(config, "num_local_experts" if hasattr(config, "num_local_experts") else "num_experts")
        top_k = checked_top_k(config, "num_experts_per_tok", experts)
        prefix = f"model.layers.{index}"
        return MoeSpec(prefix, names, config.hidden_size, config.rms_norm_eps, size_of(config, width), experts, top_k)

    def sharing(self, module: str, width: int, gate: str | None = None) -> Self:
        """With a shared expert, which is `module` in the block."""
        shared = MlpSpec(self.prefix, self.hidden, self.eps, width, module=f"{self.names.block}.{module}")
        return replace(self, shared=shared, shared_gate=gate)

    @property
    def router_module(self) -> str:
        return self.names.within(self.prefix, self.names.router)

    def expert_module(self, expert: int) -> str:
        return self.names.within(self.prefix, f"experts.{expert}")

    @property
    def matrices(self) -> dict[str, MatrixSpec]:
        gate, up, down = self.names.roles
        experts = [self.expert_module(expert) for expert in range(self.experts // self.holders)]
        widening = self.intermediate, self.hidden
        narrowing = self.hidden, self.intermediate
        gate_ups = tuple({f"{expert}.{gate}": widening, f"{expert}.{up}": widening} for expert in experts)
        downs = tuple({f"{expert}.{down}": narrowing} for expert in experts)
        shared = self.shared.matrices if self.shared else {}
        return {
            "gate_up": MatrixSpec(gate_ups, "experts" if self.expert_parallel else "outputs", self.biased, self.top_k),
            "down": MatrixSpec(downs, "experts" if self.expert_parallel else "inputs", self.biased, self.top_k),
        } | {_SHARED + name: matrix for name, matrix in shared.items()}

    def fitted(self, ranks: int, unit: Callable[[str], int], expert_parallel: bool | None) -> Self:
        """Slices share the work evenly, whatever is routed. So by default experts are dealt out only if those fail."""
        if expert_parallel is None:
            multiple = ranks * unit(f"{self.expert_module(0)}.{self.names.roles[2]}")
            expert_parallel = self.intermediate % multiple > 0 and self.experts % ranks == 0
        return replace(self, expert_parallel=expert_parallel, shared=self.shared and self.shared.fitted(ranks, unit))

    def shard(self, ranks: int) -> Self:
        shard = replace(self, shared=self.shared and self.shared.shard(ranks))
        if self.expert_parallel:
            return replace(shard, holders=ranks)
        return replace(shard, intermediate=self.intermediate // ranks)

    def indivisible(self, ranks: int) -> str | None:
        return f"the model's {self.experts} experts" if self.expert_parallel and self.experts % ranks else None

    def other_bytes(self, dtype: torch.dtype) -> int:
        router = (self.experts + bool(self.shared_gate)) * self.hidden * dtype.itemsize
        floats = self.hidden + self.experts * (self.biased + 2 * bool(self.sigmoid))
        return router + floats * torch.float32.itemsize + (self.shared.other_bytes(dtype) if self.shared else 0)

    def load(self, loader: BlockLoader) -> Moe:
        matrices = loader.matrices(replace(self, shared=None))
        return Moe(
            norm_weight=loader.norm_weight(f"{self.prefix}.{self.norm}", self.hidden),
            eps=self.eps,
            update_scale=loader.update_scale,
            router=self._router(loader),
            glu=self.glu,
            first_expert=loader.rank * matrices["down"].experts if self.expert_parallel else 0,
            shared=self.shared.load(loader) if self.shared else None,
            **matrices,
        )

    def _router(self, loader: BlockLoader) -> Router:
        rows = [loader.values(self.router_module, (self.experts, self.hidden))]
        if self.shared_gate:
            rows.append(loader.values(self.names.within(self.prefix, self.shared_gate), (1, self.hidden)))
        bias = loader.vector(f"{self.router_module}.bias", self.experts) if self.biased else None
        weight = loader.pack(torch.cat(rows), bias=bias, gating=True)
        router = Router(weight, self.top_k, self.renormalize, gates_shared=bool(self.shared_gate))
        if self.sigmoid is None:
            return router
        choice_bias = loader.vector(self.names.within(self.prefix, self.names.choice_bias), self.experts)
        return replace(
            router,
            choice_bias=choice_bias,
            groups=self.sigmoid.groups,
            top_groups=self.sigmoid.top_groups,
            share_scales=torch.full_like(choice_bias, self.sigmoid.scale),
        )


def checked_top_k(config: Any, key: str, experts: int) -> int:
    top_k = getattr(config, key)
    if type(top_k) is not int or not 0 < top_k <= experts:
        raise Fp8SpecError(f"{key} is {top_k}; it must be from 1 to the {experts} experts")
    return top_k
