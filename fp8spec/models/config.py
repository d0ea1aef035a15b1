"""A model's config.json, as its user meant it."""

import copy
from collections.abc import Mapping
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import transformers

from fp8spec.errors import Fp8SpecError, one_line
from fp8spec.models.checkpoint import read_json
from fp8spec.models.published import text_config

# transformers 5 keeps all of RoPE in the first. Older configs, and the advice in model cards, use the others.
_ROPE_KEYS = ("rope_parameters", "rope_scaling", "rope_theta")
# Read here though not every family's config class declares them.
_OPTIONAL_KEYS = {*_ROPE_KEYS, "head_dim", "quantization_config", "torch_dtype"}


def read_config(folder: Path, overrides: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """The text model's config, with `overrides` laid over it. transformers and vLLM read the result as we do."""
    if (folder / "adapter_config.json").exists():
        raise Fp8SpecError(
            f"{folder} holds a LoRA or other adapter (adapter_config.json), which would be left out. Merge it first, "
            "with PEFT's merge_and_unload(), and save the result in a new folder"
        )
    path = folder / "config.json"
    overrides = dict(overrides or {})
    if isinstance(overrides.get("text_config"), Mapping):  # as a multimodal model's card gives them
        overrides |= overrides.pop("text_config")
    config = text_config(override(text_config(read_json(path, _refuse_repeated_rope)), overrides, str(path)))
    if (folder / "hf_quant_config.json").exists() and not config.get("quantization_config"):
        raise Fp8SpecError(
            f"{folder} was quantized by ModelOpt (hf_quant_config.json), which is not supported; "
            "use `fp8spec quantize` on the 16-bit model"
        )
    return config


def override(config: dict[str, Any], overrides: Mapping[str, Any], origin: str) -> dict[str, Any]:
    """`origin` names the config in errors."""
    if overrides:
        _check_keys(config, overrides, origin)
    result = {**config, **overrides}
    both_styles = config.get("rope_parameters") and (config.get("rope_scaling") or config.get("rope_theta"))
    if not both_styles and not overrides.keys() & set(_ROPE_KEYS):
        return result
    # Given both styles, transformers drops one of them whole. So theta and the scaling are chosen apart.
    scaling = _scaling(overrides, "hf_overrides")
    if scaling is None:
        scaling = _scaling(config, origin) or {}
    theta = _theta(overrides, "hf_overrides")
    if theta is None:
        theta = _theta(config, origin)
    rope = {"rope_type": scaling.get("type", "default")} | scaling
    if theta is not None:
        rope["rope_theta"] = theta
    return {key: value for key, value in result.items() if key not in _ROPE_KEYS} | {"rope_parameters": rope}


def transformers_config(config: Mapping[str, Any], origin: str = "config.json") -> Any:
    """transformers' object for the unquantized model. It runs none of a model's own code."""
    options = {key: copy.deepcopy(value) for key, value in config.items() if key != "quantization_config"}
    try:
        return transformers.AutoConfig.for_model(**options)
    except Exception as error:  # transformers validates with several libraries' errors
        raise Fp8SpecError(f"{origin} is invalid: {one_line(error)}") from error


def pard_token(config: Mapping[str, Any], origin: str) -> int:
    """The mask token of a PARD model, or -1 for any other."""
    if config.get("pard2") or config.get("spd_type") == "pard2":
        raise Fp8SpecError(f"{origin} is a PARD-2 model, which also reads hidden states; only PARD is supported")
    token = config.get("pard_token")
    if token is not None and not (type(token) is int and 0 <= token < config.get("vocab_size", 0)):
        raise Fp8SpecError(f"{origin}: pard_token is {token!r}; it must be a token id within vocab_size")
    return -1 if token is None else token


def refuse_remote_code(path: Path) -> None:
    """For a user who asked to run a model's own code, and so would not expect the built-in classes in its place."""
    if path.exists() and read_json(path).get("auto_map"):
        raise Fp8SpecError(
            f"{path} names code of its own (auto_map), which fp8spec never runs. Leave out trust_remote_code if the "
            "standard architecture and tokenizer are right for this model"
        )


def _check_keys(config: dict[str, Any], overrides: Mapping[str, Any], origin: str) -> None:
    """A key that nothing reads would leave the model as it was, without a word."""
    defaults = transformers_config({"model_type": overrides.get("model_type", config.get("model_type"))}, origin)
    known = {*config, *defaults.to_dict(), *defaults.attribute_map, *_OPTIONAL_KEYS}
    for key in overrides:
        if key not in known:
            hint = "".join(f"; did you mean {match!r}?" for match in get_close_matches(str(key), known, 1))
            raise Fp8SpecError(f"hf_overrides: a {defaults.model_type} config has no key {key!r}{hint}")
    architectures = overrides.get("architectures") or []
    if not all(str(name).endswith("ForCausalLM") for name in architectures):
        raise Fp8SpecError(f"hf_overrides: architectures is {architectures!r}, but only causal language models run")


def _rope_sections(config: Mapping[str, Any], origin: str) -> dict[str, dict[str, Any]]:
    """The sections that are present, with the one that prevails first."""
    sections = {key: config[key] or {} for key in ("rope_scaling", "rope_parameters") if key in config}
    for key, section in sections.items():
        if not isinstance(section, dict):
            raise Fp8SpecError(f"{origin}: {key} is {section!r}; it must be a JSON object")
    return sections


def _scaling(config: Mapping[str, Any], origin: str) -> dict[str, Any] | None:
    """All of RoPE but theta. It is empty if scaling is turned off by a null, and None if nothing is said of it."""
    sections = _rope_sections(config, origin).values()
    for section in sections:
        scaling = {key: value for key, value in section.items() if key != "rope_theta"}
        if scaling:
            return scaling
    return {} if {} in sections else None


def _theta(config: Mapping[str, Any], origin: str) -> float | None:
    places = {"at the top": config} | {f"in {key}": part for key, part in _rope_sections(config, origin).items()}
    thetas = {place: part["rope_theta"] for place, part in places.items() if part.get("rope_theta") is not None}
    first = next(iter(thetas.values()), None)
    if any(theta != first for theta in thetas.values()):
        found = " and ".join(f"{theta} {place}" for place, theta in thetas.items())
        raise Fp8SpecError(f"{origin}: rope_theta is {found}; keep one, or choose with --rope-theta")
    return first


def _refuse_repeated_rope(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """JSON keeps the last of two equal keys, so a line pasted above `"rope_scaling": null` would do nothing."""
    content = dict(pairs)
    for key, value in pairs:
        if key in _ROPE_KEYS and value not in (None, content[key]):
            raise ValueError(f"{key} is given twice, with different values; keep one")
    return content
