"""transformers' own model, with the weights of one decoder layer in memory at a time."""

import copy
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, AutoModelForCausalLM
from transformers.masking_utils import sdpa_mask

from fp8spec.errors import Fp8SpecError
from fp8spec.models import mxfp4
from fp8spec.models.checkpoint import Checkpoint
from fp8spec.models.config import read_config, transformers_config
from fp8spec.models.hf import attend, on_disk, unstack_experts
from fp8spec.models.spec import ModelSpec
from fp8spec.utils.products import FastLinears

EMBEDDING = "model.embed_tokens.weight"
AttentionObserver = Callable[[Tensor, Tensor, Tensor], None]  # is shown Q, K and V, after any QK norm and RoPE


def _observed_attention(
    module: nn.Module, q: Tensor, k: Tensor, v: Tensor, *rest: Any, observe: AttentionObserver, **options: Any
) -> Any:
    observe(q, k, v)
    return attend(module, q, k, v, *rest, **options)


_OBSERVED = "fp8spec_observed"
AttentionInterface.register(_OBSERVED, _observed_attention)
AttentionMaskInterface.register(_OBSERVED, sdpa_mask)


class _Recorder(nn.Module):
    """Stands in for a decoder layer, to learn the mask and rotary tables that the model would give it."""

    def __init__(self) -> None:
        super().__init__()
        self.others: tuple[Any, ...] = ()
        self.arguments: dict[str, Any] = {}

    def forward(self, states: Tensor, *others: Any, **arguments: Any) -> Tensor:
        self.others, self.arguments = others, arguments
        return states


class Network:
    """Building one checks the checkpoint's tensors against the architecture, and reads no weight."""

    def __init__(self, folder: Path) -> None:
        self.checkpoint = Checkpoint(folder)
        self.spec = ModelSpec.read(folder)
        self.config = transformers_config(read_config(folder))
        with torch.device("meta"):
            model = AutoModelForCausalLM.from_config(
                self.config, dtype=torch.float32, attn_implementation=_OBSERVED, trust_remote_code=False
            ).eval()
        unstack_experts(model)
        self.shapes = {on_disk(self.config, name): tensor.shape for name, tensor in model.state_dict().items()}
        if self.config.tie_word_embeddings and "lm_head.weight" not in self.checkpoint.files:
            del self.shapes["lm_head.weight"]
        self.mtp_tensors = [name for name in self.checkpoint.files if self.spec.is_mtp(name)]  # transformers has none
        blocks = f".{mxfp4.BLOCKS}"
        self.in_mxfp4 = {name.removesuffix(blocks) for name in self.checkpoint.files if name.endswith(blocks)}
        self._check_tensors()
        self.linears = [name for layer in self.spec.layers for each in layer.matrices.values() for name in each.modules]
        others = [moe.router_module for moe in self.spec.moe_blocks] + list(self.linears_of(model.model, "model"))
        others += [name.removesuffix(".weight") for name in self.mtp_tensors if self.checkpoint.read(name).dim() == 2]
        rounded = set(self.linears)
        self.never_quantized = [name for name in dict.fromkeys(others) if name not in rounded]

        self._body, self._layers = model.model, model.model.layers
        self._body.layers = nn.ModuleList(_Recorder() for _ in self._layers)
        self._body.norm = nn.Identity()
        self._body.rotary_emb = type(self._body.rotary_emb)(self.config)

    @property
    def depth(self) -> int:
        return len(self._layers)

    def _check_tensors(self) -> None:
        folder = self.checkpoint.folder
        for name, shape in self.shapes.items():
            tensor = self.read(name, meta=True)
            if tensor.shape != shape:
                raise Fp8SpecError(
                    f"{name} in {folder} is {list(tensor.shape)}, but config.json makes it {list(shape)}"
                )
            if tensor.dtype not in (torch.bfloat16, torch.float16, torch.float32):
                raise Fp8SpecError(f"{name} in {folder} is {tensor.dtype}; quantize needs 16- or 32-bit weights")
        placed = {*self.shapes, *self.mtp_tensors}
        placed |= {f"{module}.{part}" for module in self.in_mxfp4 for part in (mxfp4.BLOCKS, mxfp4.SCALES)}
        for name in self.checkpoint.files:
            if name not in placed and not name.endswith("rotary_emb.inv_freq"):  # old Llama files hold that table
                raise Fp8SpecError(f"{folder} has the tensor {name}, which its config.json has no place for")

    def read(self, name: str, meta: bool = False) -> Tensor:
        """MXFP4 is given in BF16, which is exact. With `meta`, only the shape and the type are wanted."""
        module = name.removesuffix(".weight")
        if module not in self.in_mxfp4:
            return self.checkpoint.read(name)
        blocks, scales = (self.checkpoint.read(f"{module}.{part}") for part in (mxfp4.BLOCKS, mxfp4.SCALES))
        if meta:
            return torch.empty(len(scales), scales.shape[-1] * mxfp4.GROUP, dtype=torch.bfloat16, device="meta")
        return mxfp4.dequantize(blocks, scales).bfloat16()

    def linears_of(self, module: nn.Module, prefix: str) -> dict[str, nn.Linear]:
        named = module.named_modules(prefix=prefix)
        return {on_disk(self.config, name): child for name, child in named if isinstance(child, nn.Linear)}

    def embed(self, samples: list[list[int]]) -> list[Tensor]:
        table = self.checkpoint.read(EMBEDDING)
        if (largest := max(map(max, samples))) >= len(table):
            folder = self.checkpoint.folder
            raise Fp8SpecError(
                f"the tokenizer of {folder} gives the id {largest}, but the model has {len(table)} tokens"
            )
        # The body has only recorders for layers, so it gives what the first layer would get: some families scale that.
        scale = getattr(self._body.embed_tokens, "scalar_embed_scale", 1)  # others do it within the embedding
        embedded = (table[ids].float()[None] * scale for ids in samples)
        return [self._body(inputs_embeds=each, use_cache=False).last_hidden_state for each in embedded]

    def load_layer(self, index: int, device: torch.device) -> nn.Module:
        """In float32, so that each weight is rounded once, straight to 8 bits. Most CPUs also multiply it faster."""
        layer, weights = copy.deepcopy(self._layers[index]), {}
        for name in layer.state_dict():
            stored = on_disk(self.config, f"model.layers.{index}.{name}")
            weights[name] = self.read(stored).to(device, torch.float32, copy=True).contiguous()
            if not is_finite(weights[name]):
                raise Fp8SpecError(f"{stored} in {self.checkpoint.folder} holds NaN or infinity")
        layer.load_state_dict(weights, assign=True)
        return layer

    def run_layer(self, index: int, layer: nn.Module, states: Tensor, observe: AttentionObserver) -> Tensor:
        """Take one sample through a loaded layer."""
        self._body.rotary_emb.to(states.device)
        self._body(inputs_embeds=states, use_cache=False)
        recorded = self._body.layers[index]
        with FastLinears():
            return layer(states, *recorded.others, **recorded.arguments, observe=observe)


def is_finite(tensor: Tensor) -> bool:
    return all(end.isfinite() for end in tensor.aminmax())  # no temporary of the tensor's size
