"""From options to a full description of what will run. It keeps nothing on the device."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from fp8spec.config import EngineConfig
from fp8spec.drafters.protocol import DrafterSpec
from fp8spec.drafters.select import check_all_used, select_drafter, select_lookup
from fp8spec.errors import Fp8SpecError
from fp8spec.kernels.formats import FP8, WeightFormat
from fp8spec.kernels.select import select_kernels
from fp8spec.kernels.support import Support
from fp8spec.kernels.tensors import State
from fp8spec.layout import MAX_DRAFTS, DrafterTraits, Limits, Lookup
from fp8spec.models.blocks.latent import LatentSpec
from fp8spec.models.checkpoint import DRAFT, locate, locate_draft, read_json, settings_files
from fp8spec.models.config import pard_token, read_config, refuse_remote_code
from fp8spec.models.families import FAMILIES
from fp8spec.models.hashing import Stamps, checkpoint_hash, checkpoint_stamps, stamps
from fp8spec.models.heads.detect import head_method
from fp8spec.models.heads.loading import HeadSetup
from fp8spec.models.heads.mtp import MtpSetup, mtp_body
from fp8spec.models.heads.spec import HeadSpec
from fp8spec.models.kv_scales import calibrate, stored_scales
from fp8spec.models.setup import ModelSetup
from fp8spec.models.shapes import NAMED
from fp8spec.models.spec import ModelSpec
from fp8spec.startup.checks import check_runs, divided, gpu_support
from fp8spec.startup.limits import allocate_state, overhead_bytes, sequences_with_states, step_limits
from fp8spec.startup.memory import STATES, Device, MemoryPlan, check_corpus_fits, plan_memory
from fp8spec.text.calibration import built_in_prompts
from fp8spec.text.kimi_tokenizer import is_kimi
from fp8spec.text.tokenizer import Tokenizer, check_draft_has_tokenizer, check_same_tokens, has_tokenizer
from fp8spec.utils.arithmetic import ceil_div

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Setup:
    config: EngineConfig
    target: ModelSetup
    drafter: DrafterSpec | None
    lookup: Lookup | None
    limits: Limits
    memory: MemoryPlan
    tokenizer: Tokenizer | None  # a plan or dummy weights may do without
    generation: dict[str, Any]  # generation_config.json
    stamps: Stamps  # of the target's files, from before they were read

    @property
    def methods(self) -> list[str]:
        """Of all that draft, a model's first."""
        return [source.method for source in (self.drafter_traits, self.lookup) if source]

    @property
    def method(self) -> str:
        return next(iter(self.methods), "none")

    @property
    def drafter_traits(self) -> DrafterTraits | None:
        return self.drafter.traits if self.drafter else None

    @property
    def draft(self) -> ModelSetup | None:
        return self.drafter.model if self.drafter else None

    @property
    def prefix_caching(self) -> bool:
        """KV pages alone are no hit for a model with recurrent states."""
        recurrent = any(model.spec.recurrent for model in _by_role(self.target, self.draft).values())
        return self.config.enable_prefix_caching and not recurrent

    @property
    def standard_rule(self) -> bool:
        return _standard_rule(self.config, self.drafter)

    def allocate_state(self, device: torch.device) -> State:
        return allocate_state(device, self.config, self.limits, self.target.vocab, self.standard_rule)

    def checkpoint_hash(self) -> str | None:
        """The target's, or None for dummy weights. Ask once it is loaded. A file that changed meanwhile is an error."""
        return checkpoint_hash(self.target.folder, self.stamps) if self.target.folder else None

    def __str__(self) -> str:
        limits = self.limits
        lines = [f"{role}: {_describe(model)}" for role, model in _by_role(self.target, self.draft).items()]
        lines.append(f"drafter: {self._describe_drafter()}")
        lines.append(f"limits: context {limits.max_len}, {limits.sequences} sequences, {limits.tokens} tokens a step")
        if self.config.enable_prefix_caching and not self.prefix_caching:
            lines.append("prefix cache: off, since a delta net's state is not kept for earlier positions")
        if any(moe.expert_parallel for moe in self.target.spec.moe_blocks):
            lines.append(f"experts: dealt whole to the {self.target.ranks} ranks (expert parallelism)")
        lines.append(str(self.memory))
        pages_per_request = ceil_div(limits.max_len, limits.page_size)
        fitting = min(self.memory.pages // pages_per_request, limits.sequences)
        if limits.window:
            fitting = min(fitting, limits.window_pages // limits.pages_per_window)
        lines.append(f"  requests that fit at once, at the full context of {limits.max_len:,} tokens: {fitting:,}")
        return "\n".join(lines)

    def _describe_drafter(self) -> str:
        if not self.methods:
            return self.method
        most = self.limits.max_drafts
        length = f"0 to {most} drafts, adaptive" if self.config.speculative.adaptive else f"{most} drafts"
        if self.drafter_traits and self.drafter_traits.most_drafts < most:
            length += f" (up to {self.drafter_traits.most_drafts} from the model)"
        rule = "standard" if self.standard_rule else "coupled"
        kept = self.lookup.corpus_requests if self.lookup else 0
        corpus = f", a corpus of {kept:,} earlier outputs" if kept else ""
        return f"{' with '.join(self.methods)}, {length}, {rule} rule{corpus}"


def dry_run(config: EngineConfig, gpu: str | None = None) -> str:
    """The plan for this machine or for a named GPU, from configs alone."""
    if gpu:
        return str(resolve(config, Device.named(gpu), weights=False))
    kernels = select_kernels(config.backend, config.dtype)
    return str(resolve(config, Device.measure(kernels.device), weights=False, support=kernels.support))


def resolve(config: EngineConfig, device: Device, weights: bool = True, support: Support | None = None) -> Setup:
    """Without `weights`, only configs and tokenizers are read. The setup can then be shown, but not loaded.

    `support` is that of the kernels that will run it. Only a plan for a named GPU has none.
    """
    weights = weights and config.load_format != "dummy"
    support = support or gpu_support(config)

    stamped = stamps(settings_files(Path(config.model).expanduser()))  # a hub's snapshots never change
    folder = _find(config.model, config.revision, weights)
    spec = _read(config, config.model, folder, config.hf_overrides)
    if config.tokenizer:
        tokenizer = _tokenizer(config, locate(config.tokenizer, weights=False), required=True)
    else:
        tokenizer = _tokenizer(config, folder, required=weights)
    target = _target(config, folder, spec, tokenizer)
    check_runs(config.model, target, support)
    target = divided(target, support, config.enable_expert_parallel)

    options = config.speculative
    draft_name = _draft_name(config, folder)
    draft = _draft(config, draft_name, target, tokenizer, weights) if draft_name else _mtp(config, target)
    drafter = select_drafter(config, draft) if draft else None
    lookup = select_lookup(options, has_model=draft is not None)
    check_all_used(options, draft is not None, lookup)
    if lookup and lookup.corpus_requests:
        check_corpus_fits(lookup.corpus_tokens)
    if draft:
        check_runs("the draft", draft, support)
    if options.expert_prefetch and not (spec.moe_blocks and (drafter or lookup)):
        raise Fp8SpecError("expert_prefetch needs a mixture of experts, and a drafter")

    try:
        limits, memory = _plan(config, device, target, drafter, lookup)
    except Fp8SpecError:
        if not isinstance(draft, MtpSetup) or options.method != "auto":
            raise
        draft, drafter, lookup = None, None, select_lookup(options, has_model=False)
        limits, memory = _plan(config, device, target, drafter, lookup)
        log.warning("the model's MTP layer does not fit in memory beside it, so it does not draft")
    generation = _generation_config(folder, config.hf_overrides)
    if weights and tokenizer:  # last, so that whatever is refused costs no long download
        folder = locate(config.model, config.revision)
        if isinstance(draft, MtpSetup) and mtp_body(spec, folder) != draft.spec:  # only now are its tensors known
            return resolve(config, device, weights, support)
        stamped = checkpoint_stamps(folder) | stamped
        target = _with_kv_scales(replace(target, folder=folder), "target", config, device, tokenizer)
        if drafter and draft:
            draft = replace(draft, folder=_draft_weights(config) if draft_name else folder)
            drafter = drafter.with_model(_with_kv_scales(draft, "draft", config, device, tokenizer))
    return Setup(config, target, drafter, lookup, limits, memory, tokenizer, generation, stamped)


def _plan(
    config: EngineConfig, device: Device, target: ModelSetup, drafter: DrafterSpec | None, lookup: Lookup | None
) -> tuple[Limits, MemoryPlan]:
    """The limits decide the overhead. What memory is left for KV may then lower the context limit."""
    copies = (config.speculative.num_speculative_tokens or MAX_DRAFTS) if lookup else 0
    max_drafts = max(copies, drafter.traits.most_drafts if drafter else 0)
    models = _by_role(target, drafter.model if drafter else None)
    limits = step_limits(config, device.for_one_of(target.ranks), models, max_drafts)
    overhead = overhead_bytes(config, device, limits, models, _standard_rule(config, drafter))
    if STATES in overhead and not config.max_num_seqs:
        sequences = min(
            sequences_with_states(config, device.for_one_of(target.ranks), models, overhead), limits.sequences
        )
        return _plan(replace(config, max_num_seqs=sequences), device, target, drafter, lookup)
    memory = plan_memory(config, device.for_one_of(target.ranks), models, overhead, limits)
    if memory.tokens < limits.max_len:
        log.warning("the KV pools hold %d tokens, so that is the context limit, not %d", memory.tokens, limits.max_len)
    max_len = min(limits.max_len, memory.tokens)
    return replace(limits, pages=memory.pages, window_pages=memory.window_pages, max_len=max_len), memory


def _by_role(target: ModelSetup, draft: ModelSetup | None) -> dict[str, ModelSetup]:
    return {"target": target, "draft": draft} if draft else {"target": target}


def _find(name: str, revision: str | None, weights: bool) -> Path | None:
    """A model's folder, still without its weights. A built-in shape has none."""
    if name in NAMED and not weights:
        return None
    if "/" not in name and not Path(name).expanduser().exists():
        if name in NAMED:
            raise Fp8SpecError(f"{name} is a built-in shape with no weights; add --dry-run or --load-format dummy")
        raise Fp8SpecError(
            f"{name!r} is not a folder, a hub name (owner/model) or a built-in shape ({', '.join(NAMED)})"
        )
    return locate(name, revision, weights=False)


def _read(config: EngineConfig, name: str, folder: Path | None, overrides: dict[str, Any]) -> ModelSpec:
    if folder is None:
        return ModelSpec.named(name, overrides)
    spec = ModelSpec.read(folder, overrides)
    if config.trust_remote_code and not FAMILIES[read_config(folder, overrides)["model_type"]].published_with_code:
        refuse_remote_code(folder / "config.json")
    return spec


def _tokenizer(config: EngineConfig, folder: Path | None, required: bool) -> Tokenizer | None:
    if folder is None or not (required or has_tokenizer(folder)):
        return None
    if config.trust_remote_code and not is_kimi(folder):
        refuse_remote_code(folder / "tokenizer_config.json")
    return Tokenizer(folder)


def _target(config: EngineConfig, folder: Path | None, spec: ModelSpec, tokenizer: Tokenizer | None) -> ModelSetup:
    if (config.max_model_len or 0) > spec.max_len:
        raise Fp8SpecError(
            f"max_model_len is {config.max_model_len}, but the model's context is {spec.max_len}. "
            "If its model card describes RoPE scaling for longer texts, give that with --hf-overrides"
        )
    if config.fp8_attention and any(isinstance(mixer, LatentSpec) for mixer in spec.attentions):
        raise Fp8SpecError("fp8_attention is not supported with latent attention; leave it out")
    max_len = config.max_model_len or spec.max_len
    windows = [mixer.window for mixer in spec.attentions if 2 * mixer.window <= max_len]  # a longer one saves little
    return ModelSetup(
        spec,
        folder if config.load_format != "dummy" else None,
        vocab=min(spec.vocab, tokenizer.size) if tokenizer else spec.vocab,
        max_len=max_len,
        window=0 if config.disable_hybrid_kv_cache_manager else max(windows, default=0),
        round_weights=_rounds_weights(config.model, config.quantization, spec, "--quantization"),
        fp8_head=config.fp8_head,
        kv_dtype=_kv_dtype(config, config.kv_cache_dtype, spec, "target"),
        ranks=config.tensor_parallel_size,
        dtype=torch.float32 if config.dtype == "float32" else torch.bfloat16,
    )


def _draft_name(config: EngineConfig, folder: Path | None) -> str | None:
    options = config.speculative
    if options.off or not options.takes_model:
        return None
    if options.method == "mtp" and options.model in (None, config.model):
        return None
    name = options.model or (str(folder / DRAFT) if folder and (folder / DRAFT).is_dir() else None)
    if name is None and options.method != "auto":
        raise Fp8SpecError(f"{config.model} has no draft folder; name a draft with --spec-model")
    return name


def _draft(
    config: EngineConfig, name: str, target: ModelSetup, target_tokenizer: Tokenizer | None, weights: bool
) -> ModelSetup:
    options = config.speculative
    folder = _find(name, options.revision, weights)
    raw = read_config(folder) if folder else {}
    if folder and head_method(raw):
        return _head(config, name, folder, target)
    if options.aux_hidden_state_layer_ids:
        raise Fp8SpecError(f"aux_hidden_state_layer_ids are a head's, but {name} reads no hidden states")
    spec = _read(config, name, folder, overrides={})
    if folder and target_tokenizer and weights:
        check_draft_has_tokenizer(folder)
    tokenizer = _tokenizer(config, folder, required=False) if target_tokenizer else None
    if target_tokenizer and tokenizer:
        check_same_tokens(target_tokenizer, tokenizer)
    elif spec.vocab < target.vocab:  # with no tokenizers to compare, this is the only sign of another family
        raise Fp8SpecError(f"the draft has embeddings for {spec.vocab} tokens, but the target uses {target.vocab}")
    drafts_for_itself = folder is not None and folder == target.folder
    kv_dtype = config.kv_cache_dtype if options.kv_cache_dtype == "inherit" else options.kv_cache_dtype
    return ModelSetup(
        spec,
        folder if target.folder else None,
        vocab=target.vocab,
        max_len=min(target.max_len, spec.max_len, options.max_model_len or spec.max_len),
        round_weights=_rounds_weights(name, options.quantization, spec, "the draft's quantization"),
        # A draft's FP8 LM head can only lower acceptance. But a model that drafts for itself must agree with itself.
        fp8_head=config.fp8_head or not (drafts_for_itself or config.dtype == "float32"),
        kv_dtype=_kv_dtype(config, kv_dtype, spec, "draft"),
        dtype=target.dtype,
        mask_token=-1 if options.parallel_drafting is False else pard_token(raw, name),
    )


def _mtp(config: EngineConfig, target: ModelSetup) -> MtpSetup | None:
    options = config.speculative
    if options.off or not options.takes_model:
        return None
    body = mtp_body(target.spec, target.folder)
    if body is None and options.method == "mtp":
        raise Fp8SpecError(f"the speculation method is mtp, but {config.model} has no MTP layer in its weights")
    if body is None:
        return None
    if options.aux_hidden_state_layer_ids:
        raise Fp8SpecError("aux_hidden_state_layer_ids are a head's, but an MTP layer reads only the last state")
    if options.kv_cache_dtype.startswith("fp8"):
        log.warning("the speculative config's kv_cache_dtype changes nothing: an MTP layer's small cache is never FP8")
    rounds = _rounds_weights("the MTP layer", options.quantization, body, "the draft's quantization")
    return MtpSetup.beside(target, body, rounds or target.round_weights)


def _head(config: EngineConfig, name: str, folder: Path, target: ModelSetup) -> HeadSetup:
    options = config.speculative
    head = HeadSpec.read(folder, target.spec, options.aux_hidden_state_layer_ids)
    if options.kv_cache_dtype.startswith("fp8"):
        log.warning("the speculative config's kv_cache_dtype changes nothing: a head's small cache is never FP8")
    round_weights = _rounds_weights(name, options.quantization, head.body, "the draft's quantization")
    return HeadSetup.beside(target, head, folder if target.folder else None, round_weights)


def _rounds_weights(name: str, asked: str, spec: ModelSpec, option: str) -> bool:
    """Whether the weights are rounded to FP8 as they load. Else `asked` must say what the checkpoint is already."""
    quantization = spec.quantization
    if asked == "fp8" and any(format.int8 for format in quantization.formats):
        raise Fp8SpecError(f"{name} has INT8 weights, which are not rounded again to FP8; leave out {option}")
    if asked not in ("auto", "fp8", quantization.method):
        raise Fp8SpecError(f"{name} is not a {asked} checkpoint; leave out {option}")
    return asked == "fp8" and not quantization.quantized


def _draft_weights(config: EngineConfig) -> Path:
    if config.speculative.model:
        return locate(config.speculative.model, config.speculative.revision)
    return locate_draft(config.model, config.revision)


def _kv_dtype(config: EngineConfig, asked: str, spec: ModelSpec, role: str) -> str:
    if asked.startswith("fp8") or (asked == "auto" and spec.quantization.kv_scales):
        return "fp8"
    if asked == "auto" and spec.quantization.quantized:
        log.info("the %s declares no KV scales that fit, so its cache is not FP8; see --kv-cache-dtype", role)
    return "float32" if asked == "auto" and config.dtype == "float32" else "bfloat16"


def _with_kv_scales(
    model: ModelSetup, role: str, config: EngineConfig, device: Device, tokenizer: Tokenizer
) -> ModelSetup:
    """Rank 0 settles the scales before the others start, so that all have the same."""
    if model.kv_dtype != "fp8":
        return model
    scales = stored_scales(model)
    if scales is not None:
        return replace(model, kv_scales=scales)
    log.info("the %s has no KV scales that fit, so they are calibrated now, on the built-in text", role)
    interpreted = config.backend == "triton" and not device.gpu  # it would take hours
    kernels = select_kernels("reference" if interpreted else config.backend, config.dtype)
    return replace(model, kv_scales=calibrate(model, kernels, built_in_prompts(tokenizer)), kv_measured=True)


def _standard_rule(config: EngineConfig, drafter: DrafterSpec | None) -> bool:
    """For drafts that are certain, such as a lookup's, the two rules are the same."""
    return drafter is not None and config.speculative.rejection_sample_method == "standard"


def _generation_config(folder: Path | None, overrides: dict[str, Any]) -> dict[str, Any]:
    if folder is None:
        return {}
    path = folder / "generation_config.json"
    generation = read_json(path) if path.exists() else {}
    if "eos_token_id" in overrides or generation.get("eos_token_id") is None:
        generation["eos_token_id"] = read_config(folder, overrides).get("eos_token_id")
    ends = generation["eos_token_id"]
    if ends is not None and not all(type(token) is int for token in (ends if isinstance(ends, list) else [ends])):
        raise Fp8SpecError(f"{path}: eos_token_id is {ends!r}; it must be a token id, or a list of them")
    return generation


def _describe(model: ModelSetup) -> str:
    unquantized = "BF16" if model.dtype == torch.bfloat16 else "float32"
    quantization = model.spec.quantization
    kinds = {_kind(format) for format in ({FP8} if model.round_weights else quantization.formats)}
    weights = " and ".join(sorted(kinds)) or unquantized
    centred = ", centred inputs" if quantization.centred else ""
    kv = f"{model.kv_dtype} KV" + (", balanced keys" if model.balances_keys else "")
    lm_head = "FP8" if model.fp8_head else unquantized
    taps = (
        f", reading the inputs of the target's layers {list(model.head.taps)}" if isinstance(model, HeadSetup) else ""
    )
    return f"{model.folder or 'dummy weights'} ({weights} weights{centred}, {lm_head} LM head, {kv}{taps})"


def _kind(format: WeightFormat) -> str:
    if format.fp8:
        return "FP8"
    return "rotated INT8" if format.rotated else "INT8"
