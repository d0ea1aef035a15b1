"""Tiny random checkpoints, with a byte-level tokenizer and a chat template."""

import copy
import json
import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from fp8spec.kernels import formats
from fp8spec.models.checkpoint import STATISTICS, Checkpoint
from fp8spec.models.quantization.quark import declare_rotated
from fp8spec.models.spec import ModelSpec
from fp8spec.models.statistics import pack_statistics, read_statistics

SPECIAL = ["<|pad|>", "<|im_start|>", "<|im_end|>"]
EOS = 2
MERGES = [("Ġ", "t"), ("h", "e"), ("Ġt", "he"), ("i", "n"), ("Ġ", "a"), ("e", "r"), ("o", "n"), ("r", "e"), ("a", "t")]
VOCAB = len(SPECIAL) + 256 + len(MERGES)
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)

# Far enough from 1, and from the usual softmax scale of 0.125, that leaving any one out changes the logits.
_GRANITE = dict(embedding_multiplier=3.0, attention_multiplier=0.07, residual_multiplier=0.6, logits_scaling=1.7)
# What a family's config needs beyond the sizes of `write_model`, for all that sets the family apart to matter.
FAMILY_OPTIONS = {
    "llama": dict(tie_word_embeddings=True),
    "mistral": dict(sliding_window=8),
    "qwen2": dict(use_sliding_window=True, sliding_window=8, max_window_layers=1),
    "mixtral": dict(num_local_experts=4, num_experts_per_tok=2),
    "qwen3_moe": dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=64, mlp_only_layers=[1]),
    "granite": _GRANITE,
    "granitemoe": _GRANITE | dict(num_local_experts=4, num_experts_per_tok=2),
    "smollm3": dict(no_rope_layer_interval=2, pad_token_id=0),
}
_SIGMOID = dict(n_routed_experts=8, num_experts_per_tok=3, moe_intermediate_size=64, first_k_dense_replace=1)
_SIGMOID |= dict(n_group=4, topk_group=2, routed_scaling_factor=1.7)
_YARN = dict(rope_type="yarn", rope_theta=1e4, factor=4.0, original_max_position_embeddings=64)
_QWEN3_5 = dict(head_dim=256, layer_types=["linear_attention", "full_attention"], mtp_num_hidden_layers=1)
_QWEN3_5 |= dict(linear_num_key_heads=2, linear_num_value_heads=4, initializer_range=0.05)
_GEMMA = dict(head_dim=256, sliding_window=24, layer_types=["sliding_attention", "full_attention"])
_GEMMA |= dict(final_logit_softcapping=8.0)
# These have their published head sizes.
FAMILY_OPTIONS |= {
    "glm4_moe": _SIGMOID | dict(head_dim=128, attention_bias=True, use_qk_norm=True),
    "minimax_m2": dict(head_dim=128, num_local_experts=8, num_experts_per_tok=3, intermediate_size=64)
    | dict(partial_rotary_factor=0.5),
    "qwen3_5_text": _QWEN3_5,
    "qwen3_5_moe_text": _QWEN3_5
    | dict(num_experts=8, num_experts_per_tok=3, moe_intermediate_size=64, shared_expert_intermediate_size=128),
    "gpt_oss": dict(num_local_experts=4, num_experts_per_tok=2, intermediate_size=64, sliding_window=24)
    | dict(rope_parameters=_YARN | dict(truncate=False)),
    "gemma3_text": _GEMMA | dict(query_pre_attn_scalar=168, rope_scaling=dict(rope_type="linear", factor=4.0)),
    "gemma4_text": _GEMMA
    | dict(hidden_size_per_layer_input=0, attention_k_eq_v=True, num_global_key_value_heads=1)
    | dict(enable_moe_block=True, num_experts=4, top_k_experts=2, moe_intermediate_size=64),
    "deepseek_v3": _SIGMOID
    | dict(num_key_value_heads=4, q_lora_rank=192, initializer_range=0.05)
    | dict(rope_parameters=_YARN | dict(mscale=1.0, mscale_all_dim=1.0)),
}
# transformers starts these at values under which they would not matter. Each has its mean and its spread.
_LIVELY = {
    "e_score_correction_bias": (0.0, 0.15),
    "sinks": (2.0, 1.0),
    "gate_up_proj_bias": (0.0, 4.0),  # so that the clamp is reached
    "down_proj_bias": (0.0, 0.5),
    "A_log": (-2.0, 1.0),  # so that a state lasts
    "conv1d.weight": (0.0, 0.5),
    "layer_scalar": (0.7, 0.1),
    "per_expert_scale": (1.0, 0.4),
    "router.scale": (10.0, 2.0),
}


def family(model_type):
    """The keywords of `write_model` and `write_draft` for a model of any family."""
    return dict(model_type=model_type, **FAMILY_OPTIONS.get(model_type, {}))


def write_tokenizer(folder):
    pieces = SPECIAL + sorted(pre_tokenizers.ByteLevel.alphabet()) + [a + b for a, b in MERGES]
    core = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, MERGES))
    core.pre_tokenizer, core.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    core.add_special_tokens(SPECIAL)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token=SPECIAL[EOS], chat_template=TEMPLATE)
    tokenizer.save_pretrained(folder)


def write_model(folder, seed=0, model_type="llama", **overrides):
    """A BF16 model whose output depends on its context and is neither flat nor certain."""
    sizes = dict(hidden_size=128, intermediate_size=192, num_hidden_layers=2, num_attention_heads=4)
    sizes |= dict(num_key_value_heads=2, head_dim=64, vocab_size=VOCAB, max_position_embeddings=256)
    sizes |= dict(initializer_range=0.08, bos_token_id=1, eos_token_id=EOS, tie_word_embeddings=False)
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **copy.deepcopy(sizes | overrides)))
    enliven(model)
    gains = model.model.norm.weight
    gains.mul_(3).add_(2 * (gains.mean() < 1))  # some families store a gain less 1
    model.bfloat16().save_pretrained(folder)
    write_tokenizer(folder)
    return str(folder)


def enliven(module):
    """Perturb every gain, bias and sink, so that leaving one out shows."""
    module.requires_grad_(False)
    for vector in (p for p in module.parameters() if p.dim() == 1):
        vector += 0.1 * torch.randn_like(vector)
    is_gemma4 = "Gemma4" in type(module).__name__
    for name, tensor in module.state_dict().items():
        for mean, spread in (values for end, values in _LIVELY.items() if name.endswith(end)):
            tensor.normal_(mean, spread)
        if is_gemma4 and name.endswith("k_norm.weight"):  # its scores are unscaled, and trained gains are small
            tensor *= 0.1
    return module


def edit_weights(folder, edit):
    """Call `edit` on the dict of tensors in each of a checkpoint's files, and save what it leaves."""
    for path in sorted(Path(folder).glob("model*.safetensors")):
        tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
        edit(tensors)
        save_file(tensors, path, {"format": "pt"})
    return str(folder)


def add_kv_scales(folder, scale=0.03):
    """Store KV scales, which an FP8 cache then uses in place of calibrated ones. Values beyond 896 times it clip."""

    def add(tensors):
        for name in [name for name in tensors if name.endswith("k_proj.weight")]:
            tensors |= {name.replace("k_proj.weight", f"{x}_scale"): torch.tensor(scale) for x in "kv"}

    return edit_weights(folder, add)


def write_draft(folder, noise=0.12, **overrides):
    """The model of `write_model` with noise on its weights, so that some drafts are accepted and some are not."""

    def blur(tensors):
        for tensor in tensors.values():
            tensor += noise * (tensor.std() if tensor.numel() > 1 else 0) * torch.randn_like(tensor)

    return edit_weights(write_model(folder, **overrides), blur)


def set_quantization(folder, config):
    path = Path(folder, "config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | {"quantization_config": config}))


def quark_config(format, kv_scales=True):
    """What `fp8spec quantize` declares for FP8, INT8 or INT8_ROTATED, less the keys that no engine reads."""
    dtype = "int8" if format.int8 else "fp8_e4m3"
    rows = dict(dtype=dtype, qscheme="per_channel", symmetric=True, ch_axis=0, is_dynamic=False)
    layer = dict(weight=rows, input_tensors=rows | dict(ch_axis=1, is_dynamic=True), output_tensors=None, bias=None)
    cached = layer | dict(output_tensors=dict(dtype="fp8_e4m3", qscheme="per_tensor", is_dynamic=False))
    group = ["*k_proj", "*v_proj"] if kv_scales else []
    config = dict(quant_method="quark", global_quant_config=layer, layer_quant_config=dict.fromkeys(group, cached))
    config |= dict(exclude=["lm_head"], kv_cache_post_rope=True)
    config |= dict(export=dict(kv_cache_group=group, weight_format="real_quantized"))
    return declare_rotated(config) if format.rotated else config


def write_quantized(source, out, format=formats.INT8_ROTATED, centred=False, kv_scale=0.03, balanced=False):
    """A model of any family, rounded to nearest in FP8, INT8 or INT8_ROTATED. It needs no Quark and no calibration.

    With no `kv_scale`, its cache is not FP8.
    """
    source, out = Path(source), Path(out)
    checkpoint = Checkpoint(source)
    tensors = {name: checkpoint.read(name).clone(memory_format=torch.contiguous_format) for name in checkpoint.files}
    round_rows = formats.quantize_int8 if format.int8 else formats.E4M3FN.quantize
    for layer in ModelSpec.read(source).layers:
        for module in (module for matrix in layer.matrices.values() for module in matrix.modules):
            values = tensors[f"{module}.weight"].float()
            values = formats.hadamard(values) if format.rotated else values
            tensors[f"{module}.weight"], tensors[f"{module}.weight_scale"] = round_rows(values)
        if kv_scale and layer.attention:
            tensors |= {f"{module}.output_scale": torch.tensor(kv_scale) for module in layer.mixer.kv_modules}
    shutil.copytree(source, out, ignore=shutil.ignore_patterns("model*.safetensors*"), dirs_exist_ok=True)
    save_file(tensors, out / "model.safetensors", {"format": "pt"})
    set_quantization(out, quark_config(format, kv_scales=bool(kv_scale)))
    if centred:
        add_means(out)
    return add_balances(out) if balanced else str(out)


def with_huge_inputs(folder):
    """As in trained models, one input of each MLP matrix dwarfs the rest. Its weights shrink to match."""

    def enlarge(tensors):
        for name, tensor in tensors.items():
            if name.endswith("post_attention_layernorm.weight"):
                tensor[5] *= 256
            if name.endswith(("gate_proj.weight", "up_proj.weight")):
                tensor[:, 5] /= 256
            if name.endswith("up_proj.bias"):
                tensor += 0.25
            if ".up_proj." in name:
                tensor[7] *= 1024
            if name.endswith("down_proj.weight"):
                tensor[:, 7] /= 1024

    return edit_weights(folder, enlarge)


def write_statistics(folder, tensors):
    """Add these to the checkpoint's statistics, or replace those of the same names."""
    Path(folder, STATISTICS).write_bytes(pack_statistics(read_statistics(Path(folder)) | tensors))
    return str(folder)


def add_balances(folder):
    """Give every layer's keys a random balance. Any balance leaves the model the same, but for rounding."""
    generator = torch.Generator().manual_seed(0)
    mixers = [mixer for mixer in ModelSpec.read(Path(folder)).attentions if hasattr(mixer, "head_size")]
    shapes = {f"{mixer.kv_modules[0]}.key_balance": (mixer.kv_heads, mixer.head_size) for mixer in mixers}
    return write_statistics(
        folder, {name: 0.5 + torch.rand(shape, generator=generator) for name, shape in shapes.items()}
    )


def add_means(folder, size=0.25):
    """Centre every dense matrix on a random mean. Any mean leaves the model the same, but for rounding."""
    folder, generator = Path(folder), torch.Generator().manual_seed(0)
    spec = ModelSpec.read(folder)
    matrices = [matrix for layer in spec.layers for matrix in layer.matrices.values()]
    inputs = {module: width for matrix in matrices for module, (_, width) in matrix.modules.items()}
    firsts = [modules[0] for modules in spec.centred(inputs).quantization.centred]
    means = {f"{module}.input_mean": size * torch.randn(inputs[module], generator=generator) for module in firsts}
    return write_statistics(folder, means)
