"""Shapes that can be planned and timed with no download. Each gives what differs from its config class's defaults."""

from functools import partial
from typing import Any


def _sizes(layers: int, hidden: int, heads: int, kv_heads: int, **others: Any) -> dict[str, Any]:
    return {
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
    } | others


def _llama(
    *, layers: int, hidden: int, mlp: int, heads: int, kv_heads: int, vocab: int, context: int, tied: bool
) -> dict[str, Any]:
    sizes = _sizes(layers, hidden, heads, kv_heads, intermediate_size=mlp, vocab_size=vocab)
    return {"model_type": "llama"} | sizes | {"max_position_embeddings": context, "tie_word_embeddings": tied}


_llama3 = partial(_llama, kv_heads=8, vocab=128256, context=131072)
_smollm2 = partial(_llama, vocab=49152, context=8192, tied=True)
_BLOCKS = {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128, 128]}}
_YARN = {"rope_type": "yarn", "original_max_position_embeddings": 4096, "mscale": 1.0, "mscale_all_dim": 1.0}
_DEEPSEEK = _BLOCKS | {"model_type": "deepseek_v3"}
_QWEN3_5 = {"max_position_embeddings": 262144, "mtp_num_hidden_layers": 1}
_GEMMA_4 = {"model_type": "gemma4_text", "hidden_size_per_layer_input": 0, "attention_k_eq_v": True}
_GEMMA_4 |= {"sliding_window": 1024, "final_logit_softcapping": 30.0, "max_position_embeddings": 262144}
NAMED: dict[str, dict[str, Any]] = {
    "llama-3.1-8b": _llama3(layers=32, hidden=4096, mlp=14336, heads=32, tied=False),
    "llama-3.1-70b": _llama3(layers=80, hidden=8192, mlp=28672, heads=64, tied=False),
    "llama-3.2-1b": _llama3(layers=16, hidden=2048, mlp=8192, heads=32, tied=True),
    "smollm2-1.7b": _smollm2(layers=24, hidden=2048, mlp=8192, heads=32, kv_heads=32),
    "smollm2-135m": _smollm2(layers=30, hidden=576, mlp=1536, heads=9, kv_heads=3),
    "deepseek-r1": _DEEPSEEK
    | {"max_position_embeddings": 163840, "rope_parameters": _YARN | {"factor": 40.0, "rope_theta": 1e4}},
    "kimi-k2": _DEEPSEEK
    | _sizes(61, 7168, 64, 64, n_routed_experts=384, n_group=1, topk_group=1, first_k_dense_replace=1)
    | {"vocab_size": 163840, "num_nextn_predict_layers": 0, "max_position_embeddings": 131072},
    "glm-4.5": _sizes(92, 5120, 96, 8, model_type="glm4_moe", head_dim=128, attention_bias=True, use_qk_norm=True)
    | {"intermediate_size": 12288, "moe_intermediate_size": 1536, "n_routed_experts": 160, "first_k_dense_replace": 3},
    "minimax-m2": _BLOCKS | {"model_type": "minimax_m2", "partial_rotary_factor": 0.5},
    "qwen3-235b-a22b": _BLOCKS
    | _sizes(94, 4096, 64, 4, model_type="qwen3_moe", head_dim=128, moe_intermediate_size=1536, norm_topk_prob=True)
    | {"max_position_embeddings": 40960},
    "qwen3.5-27b": _QWEN3_5
    | _sizes(64, 5120, 24, 4, model_type="qwen3_5_text", intermediate_size=17408, linear_num_value_heads=48),
    "qwen3.5-397b-a17b": _QWEN3_5
    | _BLOCKS
    | _sizes(60, 4096, 32, 2, model_type="qwen3_5_moe_text", linear_num_value_heads=64, num_experts=512)
    | {"num_experts_per_tok": 10, "moe_intermediate_size": 1024, "shared_expert_intermediate_size": 1024},
    "gpt-oss-120b": {"model_type": "gpt_oss", "quantization_config": {"quant_method": "mxfp4"}},
    "gemma-3-27b": _sizes(62, 5376, 32, 16, model_type="gemma3_text", head_dim=128, intermediate_size=21504)
    | {"sliding_window": 1024, "query_pre_attn_scalar": 168},
    "gemma-4-31b": _GEMMA_4 | _sizes(60, 5376, 32, 16, intermediate_size=21504, num_global_key_value_heads=4),
    "gemma-4-26b-a4b": _GEMMA_4
    | _sizes(30, 2816, 16, 8, intermediate_size=2112, num_global_key_value_heads=2, enable_moe_block=True)
    | {"num_experts": 128, "top_k_experts": 8, "moe_intermediate_size": 704},
}
