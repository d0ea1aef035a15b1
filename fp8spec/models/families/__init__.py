"""The model families, by the `model_type` of their configs. Each is one file here, and one line below."""

from fp8spec.models.families import (
    deepseek_v3,
    gemma3,
    gemma4,
    glm4_moe,
    gpt_oss,
    granite,
    granitemoe,
    llama,
    minimax_m2,
    mixtral,
    qwen2,
    qwen3,
    qwen3_5,
    qwen3_moe,
    smollm3,
)
from fp8spec.models.families.family import Family

FAMILIES: dict[str, Family] = {
    "llama": llama.FAMILY,
    "mistral": llama.FAMILY,
    "qwen2": qwen2.FAMILY,
    "qwen3": qwen3.FAMILY,
    "mixtral": mixtral.FAMILY,
    "qwen3_moe": qwen3_moe.FAMILY,
    "granite": granite.FAMILY,
    "granitemoe": granitemoe.FAMILY,
    "smollm3": smollm3.FAMILY,
    "glm4_moe": glm4_moe.FAMILY,
    "minimax_m2": minimax_m2.FAMILY,
    "qwen3_5_text": qwen3_5.DENSE,
    "qwen3_5_moe_text": qwen3_5.MOE,
    "gpt_oss": gpt_oss.FAMILY,
    "gemma3_text": gemma3.FAMILY,
    "gemma4_text": gemma4.FAMILY,
    "deepseek_v3": deepseek_v3.FAMILY,
}
# Close relatives, with what they have that is not computed here.
REFUSED = dict.fromkeys(("deepseek_v32", "glm_moe_dsa"), "its sparse indexer")
