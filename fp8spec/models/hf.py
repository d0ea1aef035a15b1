"""transformers' own models, with their modules named and divided as checkpoints store them."""

from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad
from transformers.integrations.sdpa_attention import sdpa_attention_forward

from fp8spec.models.blocks.moe import MoeNames
from fp8spec.models.families import FAMILIES


class Experts(nn.ModuleList):
    """Experts as separate linears. transformers stacks them, which hides them from hooks and quantizers."""

    def __init__(self, stacked: Any, names: MoeNames) -> None:
        """Their weights are views of the stacked ones."""
        super().__init__()
        for expert, (gate_up, down) in enumerate(zip(stacked.gate_up_proj, stacked.down_proj, strict=True)):
            if names.interleaved:
                bias = stacked.gate_up_proj_bias[expert]
                linears = [as_linear(gate_up.T[first::2], bias[first::2]) for first in (0, 1)]
                linears.append(as_linear(down.T, stacked.down_proj_bias[expert]))
            else:
                linears = [as_linear(weight) for weight in (*gate_up.chunk(2), down)]
            self.append(nn.ModuleDict(dict(zip(names.roles, linears, strict=True))))
        self.unreached = set(range(len(self)))  # no token has been routed to these
        self._join = _glu(stacked, names.interleaved)

    def forward(self, states: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        total = torch.zeros_like(states)
        for expert in chosen.unique().tolist():
            self.unreached.discard(expert)
            tokens, choices = torch.where(chosen == expert)
            gate, up, down = self[expert].children()
            inputs = states[tokens]
            outputs = down(self._join(gate(inputs), up(inputs)))
            total[tokens] += (outputs * shares[tokens, choices, None]).to(total.dtype)
        return total


def _glu(stacked: Any, interleaved: bool) -> Callable[[Tensor, Tensor], Tensor]:
    """The family's own function. It holds on to none of the stacked weights."""
    if not interleaved:
        activation = stacked.act_fn
        return lambda gate, up: activation(gate) * up
    constants, join = SimpleNamespace(alpha=stacked.alpha, limit=stacked.limit), type(stacked)._apply_gate
    return lambda gate, up: join(constants, torch.stack([gate, up], -1).flatten(-2))


def unstack_experts(model: Any) -> None:
    """Give each of the model's MoE blocks `Experts`, unless it has them."""
    names = FAMILIES[model.config.model_type].moe_names
    if names is None:
        return
    for layer in model.model.layers:
        for block in (layer, *layer.children()):
            if hasattr(block, "experts") and not isinstance(block.experts, Experts):
                block.experts = Experts(block.experts, names)


def on_disk(config: Any, name: str) -> str:
    """A checkpoint's name for a module or tensor. transformers renames MoE blocks and routers as it loads them."""
    names = FAMILIES[config.model_type].moe_names
    if names is None:
        return name
    return names.rename_router(name).replace(".mlp.experts.", f".{names.block}.experts.")


def as_linear(weight: Tensor, bias: Tensor | None = None) -> nn.Linear:
    outputs, inputs = weight.shape
    linear = nn.Linear(inputs, outputs, bias=False, device="meta")
    linear.weight = nn.Parameter(weight.detach(), requires_grad=False)
    if bias is not None:
        linear.bias = nn.Parameter(bias.detach(), requires_grad=False)
    return linear


def attend(module: nn.Module, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, **options: Any) -> Any:
    """transformers' SDPA, which knows no sinks. So a sink becomes one more key, that only one more feature meets."""
    sinks = options.pop("s_aux", None)
    if sinks is None:
        return sdpa_attention_forward(module, q, k, v, mask, **options)
    (batch, heads, length, _), keys = q.shape, k.shape[2]
    if mask is None:
        mask = torch.ones(1, 1, length, keys, dtype=torch.bool, device=q.device).tril(keys - length)
    sinks = (sinks / options["scaling"]).to(q.dtype).view(1, heads, 1, 1).expand(batch, -1, length, -1)
    q, k, v = torch.cat([q, sinks], -1), pad(k, (0, 1, 0, 1)), pad(v, (0, 1, 0, 1))
    k[:, :, -1, -1] = 1
    mask = pad(mask, (0, 1), value=mask.dtype == torch.bool)
    return sdpa_attention_forward(module, q, k, v, mask, **options)[0][..., :-1], None
