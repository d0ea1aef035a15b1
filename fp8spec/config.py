"""The engine's options, under vLLM's names."""

import logging
import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from os import PathLike, fspath
from typing import Any, Literal, get_args, get_origin

from fp8spec import vllm_options
from fp8spec.errors import Fp8SpecError
from fp8spec.layout import MAX_DRAFTS

log = logging.getLogger(__name__)

# Options that end in another field: `speculative`, and `hf_overrides`.
_SPECULATION = {"spec_method": "method", "spec_model": "model", "spec_tokens": "num_speculative_tokens"}
_MTP_NAMES = ("deepseek_mtp", "glm4_moe_mtp", "qwen3_5_mtp", "qwen3_next_mtp")
_ROPE = ("rope_scaling", "rope_theta")
# vLLM takes these in quotes too, and published lines have them so.
_SPECULATIVE_COUNTS = (
    "num_speculative_tokens",
    "max_model_len",
    "prompt_lookup_min",
    "prompt_lookup_max",
    "suffix_decoding_max_tree_depth",
    "suffix_decoding_max_cached_requests",
    "suffix_decoding_corpus_tokens",
)


def _option(default: Any, text: str) -> Any:
    return field(default=default, metadata={"help": text})


@dataclass(frozen=True)
class SpeculativeConfig:
    # By default, what the checkpoint of `model` or of the draft folder is for.
    # With neither, the target's own MTP layer, or else suffix.
    method: Literal["auto", "draft_model", "pard", "eagle3", "dflash", "dspark", "mtp", "suffix", "ngram", "none"] = (
        "auto"
    )
    model: str | None = None
    revision: str | None = None
    num_speculative_tokens: int | None = None
    enable_adaptive_verification: bool | None = None  # that number is then the most, and not the length
    rejection_sample_method: Literal["coupled", "standard"] = "coupled"
    quantization: Literal["auto", "fp8"] = "auto"
    kv_cache_dtype: Literal["inherit", "auto", "bfloat16", "fp8", "fp8_e4m3"] = "inherit"
    max_model_len: int | None = None
    parallel_drafting: bool | None = None  # false makes a PARD model draft one token a pass
    aux_hidden_state_layer_ids: tuple[int, ...] | None = None  # a head's taps, in place of its config's
    lookup: bool | None = None  # whether one runs beside a model
    prompt_lookup_min: int | None = None
    prompt_lookup_max: int | None = None
    suffix_decoding_max_tree_depth: int = 24  # the longest match
    suffix_decoding_max_cached_requests: int = 0  # earlier outputs to search
    suffix_decoding_corpus_tokens: int = 2**20
    expert_prefetch: bool = False  # while drafting, warm the experts that an MoE model will probably need

    def __post_init__(self) -> None:
        may_be_zero = {"num_speculative_tokens", "suffix_decoding_max_cached_requests"}
        _check_fields(self, may_be_zero, prefix="the speculative config's ")
        if (self.num_speculative_tokens or 0) > MAX_DRAFTS:
            raise Fp8SpecError(f"num_speculative_tokens is {self.num_speculative_tokens}; the most is {MAX_DRAFTS}")
        if (self.prompt_lookup_min or 0) > (self.prompt_lookup_max or math.inf):
            raise Fp8SpecError("prompt_lookup_min is above prompt_lookup_max")
        if self.model and not self.takes_model:
            raise Fp8SpecError(f"a draft model was given, but the speculation method is {self.method}")
        if self.lookup is False and (self.has_corpus or self.method in ("suffix", "ngram")):
            raise Fp8SpecError("lookup is false, but the rest of the speculative config asks for one")

    @property
    def off(self) -> bool:
        return self.method == "none" or self.num_speculative_tokens == 0

    @property
    def takes_model(self) -> bool:
        return self.method not in ("suffix", "ngram", "none")

    @property
    def has_corpus(self) -> bool:
        return self.suffix_decoding_max_cached_requests > 0

    @property
    def adaptive(self) -> bool:
        """As in vLLM, the number of tokens is only a bound for suffix decoding."""
        if self.enable_adaptive_verification is not None:
            return self.enable_adaptive_verification
        return self.num_speculative_tokens is None or self.method == "suffix"

    @staticmethod
    def from_options(options: Mapping[str, Any]) -> "SpeculativeConfig":
        """`options` are the keys of vLLM's `speculative_config`."""
        options = _given(options)
        for name in _SPECULATIVE_COUNTS:
            if isinstance(options.get(name), str) and options[name].isdecimal():
                options[name] = int(options[name])
        options = vllm_options.drop_inert(options, vllm_options.INERT_SPECULATION, _speculative_key)
        known = [f.name for f in fields(SpeculativeConfig)]
        for name in options:
            if name not in known:
                raise vllm_options.unknown(str(name), known, _speculative_key, f"the keys are {', '.join(known)}")
        options = vllm_options.translate(options, _speculative_key)
        if options.get("method") == "ngram_gpu":
            options["method"] = "ngram"
        if options.get("method") in _MTP_NAMES:
            options["method"] = "mtp"
        if options.get("model") in ("ngram", "[ngram]") and options.get("method", "ngram") == "ngram":  # as in vLLM
            options |= {"method": "ngram", "model": None}
        drafts = options.get("num_speculative_tokens")
        if options.get("method") == "suffix" and type(drafts) is int and drafts > MAX_DRAFTS:
            log.warning("num_speculative_tokens is %d, but a run has at most %d drafts", drafts, MAX_DRAFTS)
            options["num_speculative_tokens"] = MAX_DRAFTS
        if isinstance(options.get("aux_hidden_state_layer_ids"), list):
            options["aux_hidden_state_layer_ids"] = tuple(options["aux_hidden_state_layer_ids"])
        bounds = [options[key] for key in ("prompt_lookup_min", "prompt_lookup_max") if key in options]
        if bounds:  # as in vLLM, one alone sets both
            options.update(prompt_lookup_min=bounds[0], prompt_lookup_max=bounds[-1])
        return SpeculativeConfig(**options)


@dataclass(frozen=True)
class EngineConfig:
    """Options left at None get a default that suits the device. Each field with a help text is a flag of `serve`."""

    model: str
    tokenizer: str | None = _option(None, "hub name or folder, if not the model's own")
    revision: str | None = _option(None, "branch, tag or commit on the hub")
    backend: Literal["auto", "triton", "cpu", "reference"] = _option(
        "auto", "auto is the GPU, or the CPU on a host that has no GPU"
    )
    dtype: Literal["auto", "bfloat16", "float32"] = _option("auto", "float32 runs on the reference back end")
    quantization: Literal["auto", "quark", "compressed-tensors", "fp8", "mxfp4"] = _option(
        "auto", "fp8 quantizes a BF16 checkpoint as it loads"
    )
    load_format: Literal["auto", "safetensors", "dummy"] = _option("auto", "dummy makes random weights, for timing")
    kv_cache_dtype: Literal["auto", "bfloat16", "fp8", "fp8_e4m3"] = _option(
        "auto", "auto is FP8 if the checkpoint has calibrated KV scales, else BF16"
    )
    tensor_parallel_size: int = _option(1, "divide the target among this many GPUs, or CPU processes")
    enable_expert_parallel: bool | None = _option(
        None, "give each GPU whole experts, not a slice of each; by default only where slices would not divide"
    )
    fp8_head: bool = _option(False, "quantize the target's LM head too")
    fp8_attention: bool = _option(False, "with an FP8 cache, round Q and the probabilities to FP8 too; else to BF16")
    max_model_len: int | None = _option(None, "context length, such as 8192 or 32K")
    max_num_seqs: int | None = _option(None, "sequences in one step")
    max_num_batched_tokens: int | None = _option(None, "tokens in one step; longer prompts are prefilled in chunks")
    max_logprobs: int = _option(20, "the most logprobs for one token")
    block_size: int | None = _option(None, "tokens in one KV page")
    gpu_memory_utilization: float = _option(0.92, "the share of each GPU's memory to use")
    kv_cache_memory_bytes: int | None = _option(None, "size of the KV pools together, such as 4G")
    num_gpu_blocks_override: int | None = _option(None, "number of KV pages")
    enable_prefix_caching: bool = _option(True, "reuse the KV of prompts that start alike")
    disable_hybrid_kv_cache_manager: bool = _option(False, "layers with a sliding window keep every token too")
    enforce_eager: bool = _option(False, "do not capture graphs")
    async_scheduling: bool | None = _option(None, "plan a step while the one before runs; by default on a GPU only")
    seed: int | None = _option(None, "makes requests that have no seed repeatable; by default from the system")
    trust_remote_code: bool = _option(False, "no model's code is ever run, so a model that needs its own is refused")
    hf_overrides: dict[str, Any] = field(
        default_factory=dict, metadata={"help": "keys to lay over the target's config.json"}
    )
    speculative: SpeculativeConfig = field(default_factory=SpeculativeConfig)

    def __post_init__(self) -> None:
        _check_fields(self, may_be_zero={"max_logprobs", "seed"})
        share = self.gpu_memory_utilization
        if isinstance(share, bool) or not isinstance(share, int | float) or not 0 < share <= 1:
            raise Fp8SpecError(f"gpu_memory_utilization is {share!r}; it must be in (0, 1]")
        if self.block_size not in (None, 16, 32, 64, 128, 256):
            raise Fp8SpecError(f"block_size is {self.block_size}; it must be 16, 32, 64, 128 or 256")

    @staticmethod
    def from_options(
        model: str | PathLike[str], options: Mapping[str, Any], spell: vllm_options.Spelling = str
    ) -> "EngineConfig":
        """The one way from flags, keywords, YAML or a suite. `spell` names an option as the user wrote it."""
        options = _given(options)
        # Programs written for vLLM pass these two of the server's options, with nothing for an engine to do.
        options.pop("disable_log_stats", None)
        if options.get("data_parallel_size") == 1:
            del options["data_parallel_size"]
        options = vllm_options.translate(options, spell)

        speculation = _gather(options, "speculative_config", _SPECULATION, spell)
        options["hf_overrides"] = _gather(options, "hf_overrides", {name: name for name in _ROPE}, spell)
        known = [f.name for f in fields(EngineConfig) if "help" in f.metadata]
        for name in options:
            if name not in known:
                known += ["speculative_config", *_SPECULATION, *_ROPE, *vllm_options.INERT]
                raise vllm_options.unknown(str(name), known, spell, "`fp8spec serve --help` lists the engine's options")
        return EngineConfig(_plain(model), speculative=SpeculativeConfig.from_options(speculation), **options)


def _speculative_key(name: str) -> str:
    return f"speculative_config.{name}"


def _plain(value: Any) -> Any:
    return fspath(value) if isinstance(value, PathLike) else value


def _given(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: _plain(value) for name, value in options.items() if value is not None}


def _gather(options: dict[str, Any], whole: str, parts: dict[str, str], spell: vllm_options.Spelling) -> dict[str, Any]:
    """Take the mapping `whole` out of `options`, along with the options that each set one of its keys."""
    mapping = options.pop(whole, {})
    if not isinstance(mapping, Mapping):
        raise Fp8SpecError(f"{spell(whole)} is {mapping!r}; it must be a mapping of keys to values")
    gathered = dict(mapping)
    for name, key in parts.items():
        if name not in options:
            continue
        value = options.pop(name)
        if gathered.get(key) not in (None, value):
            raise Fp8SpecError(f"{key} is given both in {spell(whole)} and as {spell(name)}")
        gathered[key] = value
    return gathered


def _check_fields(config: Any, may_be_zero: set[str], prefix: str = "") -> None:
    for f in fields(config):
        value = getattr(config, f.name)
        if value is None and type(None) in get_args(f.type):
            continue
        least = 0 if f.name in may_be_zero else 1
        if wanted := _unmet(f.type, value, least):
            raise Fp8SpecError(f"{prefix}{f.name} is {value!r}; it must be {wanted}")


def _unmet(kind: Any, value: Any, least: int) -> str | None:
    """What a field of this type needs, if the value is not that."""
    if get_origin(kind) is Literal and value not in get_args(kind):
        return f"one of {', '.join(get_args(kind))}"
    if kind in (bool, bool | None) and not isinstance(value, bool):  # the text "false" is true
        return "true or false, not text or a number"
    if kind in (int, int | None) and (type(value) is not int or value < least):
        return f"a whole number of at least {least}"
    if kind in (str, str | None) and not (isinstance(value, str) and value.strip()):
        return "text that is not empty"
    if kind == tuple[int, ...] | None and not (type(value) is tuple and {type(entry) for entry in value} == {int}):
        return "a list of whole numbers"
    return None
