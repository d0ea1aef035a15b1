"""What becomes of vLLM's options and values that have no field of ours, as flags and as keywords alike.

An option belongs in `INERT` only if it protects nothing and changes no answer. Any that is named nowhere is refused.
"""

import logging
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from difflib import get_close_matches
from typing import Any

from fp8spec.errors import Fp8SpecError

log = logging.getLogger(__name__)

Spelling = Callable[[str], str]  # an option's name as the user writes it
_SIMILARITY = 0.85  # a typo's; vLLM's other flags share long prefixes with ours, and must not pass for typos


@dataclass(frozen=True)
class Inert:
    """An option that is accepted, and changes nothing."""

    fact: str  # what happens here, for the notice or the refusal
    kind: type = str  # how its flag is read: bool for a switch, list if it takes several values
    true_here: tuple[Any, ...] = ()  # values that say just that, and need no notice
    only: tuple[Any, ...] | None = None  # if given, values that are neither here nor in `true_here` are refused


def _fixed(fact: str, *values: Any) -> Inert:
    return Inert(fact, type(values[0]), true_here=values, only=())


_GRAPHS = "a GPU captures whole steps as graphs, unless --enforce-eager is given"
_KERNELS = "fp8spec has kernels of its own"
_CHUNKS = "prefill is always chunked, to at most --max-num-batched-tokens a step"
_TEXT_ONLY = "only text is served"
_HF_FILES = "the repository's Hugging Face files are read"
_GRAMMARS = Inert(
    "llguidance enforces every grammar",
    true_here=("auto", "guidance"),
    only=("xgrammar", "outlines", "lm-format-enforcer"),
)

INERT = {
    "api_server_count": Inert("one process serves HTTP", true_here=("1",)),
    "attention_backend": Inert(_KERNELS),
    "calculate_kv_scales": Inert("an FP8 cache is calibrated at load if the checkpoint has no scales", bool, (False,)),
    "chat_template_content_format": _fixed("content parts are joined into one string", "auto", "string"),
    "compilation_config": Inert(_GRAPHS),
    "config_format": Inert(_HF_FILES, true_here=("auto", "hf"), only=("mistral",)),
    "cpu_offload_gb": _fixed("all weights stay on the device", 0.0),
    "cudagraph_capture_sizes": Inert(_GRAPHS, list),
    "disable_cascade_attn": Inert("cascade attention is never used", bool, (True,)),
    "disable_custom_all_reduce": Inert("no custom all-reduce is used", bool, (True,)),
    "disable_frontend_multiprocessing": Inert("HTTP is served by the engine's process", bool, (True,)),
    "distributed_executor_backend": Inert(
        "ranks are processes on this machine", true_here=("mp", "uni"), only=("ray",)
    ),
    "enable_chunked_prefill": Inert(_CHUNKS, bool, (True,)),
    "enable_lora": _fixed("merge the adapter into the model first", False),
    "enable_reasoning": Inert("a reasoning parser is all that is needed", bool, (False,)),
    "enable_server_load_tracking": Inert("/load is always served, and tells no more than /metrics", bool, (True,)),
    "enable_sleep_mode": Inert("the engine never sleeps, and /sleep is a 404", bool, (False,)),
    "guided_decoding_backend": _GRAMMARS,
    "language_model_only": Inert(_TEXT_ONLY, bool, (True,)),
    "limit_mm_per_prompt": Inert(_TEXT_ONLY),
    "log_error_stack": Inert("only an unexpected error is logged with its stack", bool, (False,)),
    "logprobs_mode": _fixed("logprobs are the model's, before any sampling option", "raw_logprobs"),
    "long_prefill_token_threshold": Inert(_CHUNKS),
    "mamba_cache_mode": Inert("the prefix cache is off for a model with delta nets", true_here=("none",)),
    "mamba_ssm_cache_dtype": Inert("a delta net's state is float32", true_here=("auto", "float32")),
    "max_cudagraph_capture_size": Inert(_GRAPHS),
    "max_num_partial_prefills": Inert(_CHUNKS),
    "max_parallel_loading_workers": Inert("all ranks load at once, a layer at a time"),
    "max_seq_len_to_capture": Inert(_GRAPHS),
    "mm_encoder_tp_mode": Inert(_TEXT_ONLY),
    "mm_processor_cache_gb": Inert(_TEXT_ONLY),
    "mm_processor_cache_type": Inert(_TEXT_ONLY),
    "num_scheduler_steps": Inert("each step is scheduled; on a GPU, while the one before runs", true_here=("1",)),
    "optimization_level": Inert(_GRAPHS),
    "performance_mode": Inert("the draft length follows the load"),
    "pipeline_parallel_size": _fixed("use tensor parallelism", 1),
    "prefix_caching_hash_algo": Inert("pages are always keyed by SHA-256", true_here=("sha256",)),
    "runner": _fixed("only text generation is served", "auto", "generate"),
    "safetensors_load_strategy": Inert("weights are read a layer at a time"),
    "scheduling_policy": _fixed("requests are served in order of arrival", "fcfs"),
    "structured_outputs_config": Inert(
        _GRAMMARS.fact,
        dict,
        true_here=tuple({"backend": name} for name in _GRAMMARS.true_here),
        only=tuple({"backend": name} for name in _GRAMMARS.only or ()),
    ),
    "swap_space": Inert("a preempted request is recomputed, so nothing is swapped", true_here=("0",)),
    "task": _fixed("only text generation is served", "auto", "generate"),
    "tokenizer_mode": Inert(_HF_FILES, true_here=("auto", "hf"), only=("mistral",)),
    "use_tqdm_on_load": Inert("loading reports its own progress", bool),
}

_MEASURED = "the draft length follows measured acceptance and speed"
# Keys of the speculative config.
INERT_SPECULATION = {
    "attention_backend": Inert(_KERNELS),
    "disable_padded_drafter_batch": Inert("kernels skip all padding", bool, (False, True)),
    "draft_sample_method": Inert("a model draws its drafts as the request's tokens are", true_here=("probabilistic",)),
    "draft_tensor_parallel_size": Inert("every rank holds the whole draft", true_here=("1",)),
    "dspark_draft_topk": Inert("DSpark's bias is added to every token's logit"),
    "dtype": Inert("the draft runs in the target's type", true_here=("auto",)),
    "enforce_eager": Inert(_GRAPHS, bool, (False,)),
    "suffix_decoding_max_spec_factor": Inert(_MEASURED),
    "suffix_decoding_min_token_prob": Inert(_MEASURED),
    "use_local_argmax_reduction": Inert("every rank holds the whole draft", bool, (False,)),
}

_BF16 = ("bfloat16", "BF16 is used in its place")
_OWN_READER = ("auto", "the repository's Hugging Face safetensors are read by fp8spec's own loader")
# Values of our own options: the value that stands in for each, and a notice unless the two are the same thing.
STAND_INS: dict[str, dict[str, tuple[str | None, str | None]]] = {
    "dtype": {"float16": _BF16, "half": _BF16, "float": ("float32", None)},
    "kv_cache_dtype": {"float16": _BF16},
    "quantization": {"ptpc_fp8": ("fp8", None), "fp8_per_channel": ("fp8", None)},
    "load_format": {
        "hf": ("auto", None),
        "fastsafetensors": _OWN_READER,
        "instanttensor": _OWN_READER,
        "mistral": _OWN_READER,
    },
    "max_model_len": {"auto": (None, None), "-1": (None, None)},
    "block_size": {"1": (None, "no kernel here needs pages of one token, so they have the usual size")},
    "reasoning_parser": {"minimax_m2_append_think": ("minimax_m2", "reasoning has its own field, beside the content")},
}

# Common options that are refused, with what to do instead.
_ADVICE = {
    "download_dir": "set HF_HUB_CACHE",
    "hf_token": "set HF_TOKEN",
    "lora_modules": "merge the adapter into the model first",
    "nnodes": "all ranks are on one machine",
    "num_speculative_tokens": "use {spec_tokens}",
    "speculative_model": "use {spec_model}",
    "tokenizer_revision": "give a folder to {tokenizer}",
}


def translate(options: Mapping[str, Any], spell: Spelling) -> dict[str, Any]:
    """Drop the inert options, and put our values in place of vLLM's. A notice says what happens instead."""
    ours = {}
    for name, value in drop_inert(options, INERT, spell).items():
        text = str(value).removeprefix("torch.")
        if text in STAND_INS.get(name, {}):
            value, notice = STAND_INS[name][text]
            if notice:
                log.warning("%s %s: %s", spell(name), text, notice)
        elif name == "dtype":  # it may be a torch.dtype
            value = text
        ours[name] = value
    return ours


def drop_inert(options: Mapping[str, Any], inert: Mapping[str, Inert], spell: Spelling) -> dict[str, Any]:
    for name in filter(inert.__contains__, options):
        _accept(spell(name), options[name], inert[name])
    return {name: value for name, value in options.items() if name not in inert}


def unknown(name: str, known: Iterable[str], spell: Spelling, otherwise: str) -> Fp8SpecError:
    """The error for an option that nothing takes. It never shows the value, which may be a secret."""
    if name in _ADVICE:
        advice = _ADVICE[name].format_map({other: spell(other) for other in ("spec_tokens", "spec_model", "tokenizer")})
        return Fp8SpecError(f"{spell(name)} is not supported; {advice}")
    if close := get_close_matches(name.lower(), known, 1, _SIMILARITY):
        return Fp8SpecError(f"unknown option {spell(name)}; did you mean {spell(close[0])}?")
    return Fp8SpecError(f"{spell(name)} is not supported; {otherwise}")


def _accept(label: str, value: Any, option: Inert) -> None:
    if option.kind is bool and not isinstance(value, bool):
        raise Fp8SpecError(f"{label} is {value!r}; it must be true or false")
    if value in option.true_here or str(value) in option.true_here:
        return
    if option.kind is bool:
        given = label if value else f"turning off {label}"
    else:
        given = label if option.only is None else f"{label} {value}"
    if option.only is not None and value not in option.only:
        allowed = "" if option.kind is bool else f"; it can be {' or '.join(map(str, option.true_here + option.only))}"
        raise Fp8SpecError(f"{given} is not supported: {option.fact}{allowed}")
    log.warning("%s changes nothing: %s", given, option.fact)
