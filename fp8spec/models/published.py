"""From what publishers write to the plain text model that it describes: its config, and its tensors' names."""

import re
from typing import Any

# The multimodal types whose text model is served, each with that model's type if its `text_config` names none.
_WRAPPERS = {
    "gemma3": "gemma3_text",
    "gemma4": "gemma4_text",
    "glm4v_moe": "glm4_moe",
    "kimi_k25": "kimi_k2",
    "mistral3": "mistral",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
    "qwen3_vl": "qwen3",
    "qwen3_vl_moe": "qwen3_moe",
}
# Types that compute what another does. A text's three positions are equal, so multimodal RoPE is the usual one.
_SAME_AS = {
    "glm4v_moe_text": "glm4_moe",
    "kimi_k2": "deepseek_v3",
    "qwen3_vl_text": "qwen3",
    "qwen3_vl_moe_text": "qwen3_moe",
}
_WRAPPERS_OWN = ("quantization_config", "tie_word_embeddings", "eos_token_id", "transformers_weights")
_TEXT_PREFIXES = {
    "model.language_model.": "model.",
    "language_model.model.": "model.",
    "language_model.lm_head.": "lm_head.",
}
_TOWERS = re.compile(
    r"(model\.)?(visual|vision_tower|audio_tower|embed_vision|embed_audio|multi_modal_projector|mm_projector)\."
)


def is_multimodal(config: dict[str, Any]) -> bool:
    return isinstance(config.get("text_config"), dict) and str(config.get("model_type")) in _WRAPPERS


def text_config(config: dict[str, Any]) -> dict[str, Any]:
    """The config under which transformers computes what the publisher's text model does."""
    if is_multimodal(config):
        outer = {key: config[key] for key in _WRAPPERS_OWN if config.get(key) is not None}
        config = {"model_type": _WRAPPERS[config["model_type"]]} | config["text_config"] | outer
        config = _as_type(config, _SAME_AS.get(config["model_type"], config["model_type"]))
    elif str(config.get("model_type")) in _SAME_AS:
        config = _as_type(config, _SAME_AS[config["model_type"]])
    if config.get("model_type") == "minimax_m2" and type(config.get("rotary_dim")) is int:  # transformers ignores it
        config = config | {"partial_rotary_factor": config["rotary_dim"] / (config.get("head_dim") or 128)}
    return config


def text_name(stored: str) -> str | None:
    """The text model's own name for a multimodal checkpoint's tensor, or None if it is not the text model's."""
    prefix = next((prefix for prefix in _TEXT_PREFIXES if stored.startswith(prefix)), None)
    if prefix:
        return _TEXT_PREFIXES[prefix] + stored.removeprefix(prefix)
    return None if _TOWERS.match(stored) else stored


def wrapped_names(name: str) -> list[str]:
    """The reverse: what a multimodal checkpoint may call one of the text model's modules."""
    return [prefix + name.removeprefix(own) for prefix, own in _TEXT_PREFIXES.items() if name.startswith(own)]


def _as_type(config: dict[str, Any], model_type: str) -> dict[str, Any]:
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES  # it takes seconds

    if config["model_type"] == "qwen3_vl_moe_text":  # its class has no such option, and always does it
        config = config | {"norm_topk_prob": True}
    config = config | {"model_type": model_type}
    if model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        config["architectures"] = [MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[model_type]]
    for key in ("rope_parameters", "rope_scaling"):
        if isinstance(config.get(key), dict) and not model_type.startswith("qwen3_5"):
            config[key] = {name: value for name, value in config[key].items() if not name.startswith("mrope_")}
    return config
