"""Tiny checkpoints in the layouts that their families are published in."""

import copy
import json
import re
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.modeling_layers import MtpLayer

from fp8spec.kernels.formats import BLOCK
from tests.helpers import tiny

WITH_MTP = ["glm4_moe", "qwen3_5_text", "qwen3_5_moe_text", "deepseek_v3"]
NEWER = [*WITH_MTP, "minimax_m2", "gpt_oss", "gemma3_text", "gemma4_text"]
_QWEN_MTP = dict(enorm="pre_fc_norm_embedding", hnorm="pre_fc_norm_hidden", eh_proj="fc", post_norm="norm")
_QWEN_MTP["mtp_block"] = "layers.0"
_NEVER_FP8 = ("gate", "in_proj_a", "in_proj_b", "shared_expert_gate", "eh_proj", "fc", "head", "embed_tokens")


def edit_config(folder, edit):
    path = Path(folder, "config.json")
    config = json.loads(path.read_text())
    path.write_text(json.dumps(edit(config) or config))


def write_family(folder, model_type, **changes):
    """With an MTP layer, if the family has one."""
    tiny.write_model(folder, **tiny.family(model_type) | changes)
    if model_type in WITH_MTP:
        add_mtp(folder)
    return str(folder)


def mtp_layer(folder):
    """transformers' own module, with seeded weights that BF16 holds exactly."""
    config = AutoConfig.from_pretrained(folder)
    config._attn_implementation = "eager"
    with torch.device("meta"):
        body = AutoModelForCausalLM.from_config(copy.deepcopy(config)).model
    torch.manual_seed(1)
    layer = MtpLayer(config, type(body.layers[-1]), type(body.norm), config.num_hidden_layers - 1).requires_grad_(False)
    for matrix in (parameter for parameter in layer.parameters() if parameter.dim() > 1):
        matrix.normal_(0, 0.06)
    return tiny.enliven(layer).bfloat16().float()


def add_mtp(folder):
    config, own = AutoConfig.from_pretrained(folder), mtp_layer(folder).state_dict()

    def add(tensors):
        for name, tensor in own.items():
            module, _, rest = name.partition(".")
            if config.model_type.startswith("qwen"):
                tensors[f"mtp.{_QWEN_MTP[module]}.{rest}"] = tensor.bfloat16()
            else:
                module = {"mtp_block": "", "post_norm": "shared_head.norm."}.get(module, f"{module}.")
                tensors |= single_experts(
                    {f"model.layers.{config.num_hidden_layers}.{module}{rest}": tensor.bfloat16()}
                )
        if not config.model_type.startswith("qwen"):
            for copied, source in (("embed_tokens", "model.embed_tokens"), ("shared_head.head", "lm_head")):
                tensors[f"model.layers.{config.num_hidden_layers}.{copied}.weight"] = tensors[
                    f"{source}.weight"
                ].clone()

    return tiny.edit_weights(folder, add)


def single_experts(tensors):
    single = {}
    for name, tensor in tensors.items():
        block, _, stack = name.rpartition(".")
        if block.endswith("experts") and stack in ("gate_up_proj", "down_proj"):
            roles = ["down_proj"] if stack == "down_proj" else ["gate_proj", "up_proj"]
            for expert, matrix in enumerate(tensor):
                parts = zip(roles, matrix.chunk(len(roles)), strict=True)
                single |= {f"{block}.{expert}.{role}.weight": part.clone() for role, part in parts}
        else:
            single[name] = tensor
    return single


def stack_experts(tensors, transposed=False, suffix=""):
    """`suffix` chooses their scales in place of their weights."""
    first = [re.fullmatch(rf"(.*\.experts)\.0\.up_proj\.weight{suffix}", name) for name in tensors]
    for block in [match[1] for match in first if match]:
        count = sum(name.startswith(block) and name.endswith(f".up_proj.weight{suffix}") for name in tensors)
        gate, up, down = (
            torch.stack([tensors.pop(f"{block}.{expert}.{role}_proj.weight{suffix}") for expert in range(count)])
            for role in ("gate", "up", "down")
        )
        for name, stack in (("gate_up_proj", torch.cat([gate, up], 1)), ("down_proj", down)):
            tensors[f"{block}.{name}{suffix}"] = stack.mT.contiguous() if transposed else stack


def wrap(folder, model_type, text_type, prefix="model.language_model.", head="lm_head.", tower="model.visual"):
    """Make it the text model of a multimodal checkpoint."""

    def renamed(name):
        return re.sub(r"^lm_head\.", head, re.sub(r"^model\.", prefix, name))

    def rename(tensors):
        own = {renamed(name): tensors.pop(name) for name in list(tensors)}
        tensors |= own | {f"{tower}.blocks.0.attn.qkv.weight": torch.ones(3, 3)}

    def nest(config):
        outer = {key: config.pop(key) for key in ("quantization_config", "tie_word_embeddings") if key in config}
        if quantization := outer.get("quantization_config"):
            quantization["modules_to_not_convert"] = list(map(renamed, quantization["modules_to_not_convert"]))
        del config["architectures"]
        return outer | dict(model_type=model_type, text_config=config | dict(model_type=text_type), vision_config={})

    edit_config(folder, nest)
    return tiny.edit_weights(folder, rename)


def round_in_blocks(source, out, keep=(), **declared):
    """As DeepSeek, MiniMax and Qwen publish theirs. The weights of `source` become those that the result stands for."""
    tensors, real = single_experts(load_file(Path(source, "model.safetensors"))), {}
    for name, tensor in list(tensors.items()):
        module = name.removesuffix(".weight")
        if (
            ".layers." in name
            and tensor.dim() == 2
            and module.rpartition(".")[2] not in _NEVER_FP8
            and module not in keep
        ):
            outputs, inputs = tensor.shape
            padded = torch.nn.functional.pad(tensor.float(), (0, -inputs % BLOCK, 0, -outputs % BLOCK))
            scales = padded.unflatten(1, (-1, BLOCK)).unflatten(0, (-1, BLOCK)).abs().amax((1, 3)) / 448
            scales *= 1 + 3 * torch.rand(scales.shape)  # so that a neighbour's would show
            spread = scales.repeat_interleave(BLOCK, 0).repeat_interleave(BLOCK, 1)[:outputs, :inputs]
            tensors |= {name: (tensor / spread).to(torch.float8_e4m3fn), f"{name}_scale_inv": scales}
            tensor = tensors[name].float() * spread
        real[name] = tensor.float()
    config = dict(quant_method="fp8", activation_scheme="dynamic", weight_block_size=[BLOCK, BLOCK])
    return _write_pair(source, real, out, tensors, config | dict(modules_to_not_convert=list(keep)) | declared)


def round_to_mxfp4(source, out):
    """gpt-oss's layout, with random codes. The weights of `source` become those that the result stands for."""
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    real = load_file(Path(source, "model.safetensors"))
    tensors, generator = dict(real), torch.Generator().manual_seed(0)
    for name in [name for name in real if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = tensors.pop(name).shape
        blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8, generator=generator)
        scales = torch.randint(111, 124, blocks.shape[:3], dtype=torch.uint8, generator=generator)
        tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
        real[name] = convert_moe_packed_tensors(blocks, scales, dtype=torch.bfloat16)
    kept = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "model.embed_tokens", "lm_head"]
    return _write_pair(source, real, out, tensors, dict(quant_method="mxfp4", modules_to_not_convert=kept))


def _write_pair(source, real, out, tensors, quantization):
    Path(out).mkdir()
    Path(out, "config.json").write_text(Path(source, "config.json").read_text())
    tiny.write_tokenizer(out)
    tiny.set_quantization(out, quantization)
    for folder, content in ((out, tensors), (source, real)):
        copies = {name: tensor.clone(memory_format=torch.contiguous_format) for name, tensor in content.items()}
        save_file(copies, Path(folder, "model.safetensors"), {"format": "pt"})
    return str(out)
