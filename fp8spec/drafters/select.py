"""From the options and a loaded config to the drafters. This is the one place that lists the methods."""

import logging

from fp8spec.config import EngineConfig, SpeculativeConfig
from fp8spec.drafters.dflash import DFlashSpec
from fp8spec.drafters.draft_model import ModelDrafterSpec
from fp8spec.drafters.eagle import EagleSpec
from fp8spec.drafters.mtp import MtpSpec
from fp8spec.drafters.protocol import USUAL_DRAFTS, DrafterSpec
from fp8spec.errors import Fp8SpecError
from fp8spec.layout import MAX_DRAFTS, Lookup
from fp8spec.models.heads.loading import HeadSetup
from fp8spec.models.heads.mtp import MtpSetup
from fp8spec.models.heads.spec import Eagle
from fp8spec.models.setup import ModelSetup

log = logging.getLogger(__name__)

_NGRAM_SIZES = 2, 5
_OF_A_MODEL = "revision", "quantization", "kv_cache_dtype", "max_model_len", "aux_hidden_state_layer_ids"
_OF_A_LOOKUP = "prompt_lookup_max", "suffix_decoding_max_tree_depth"
# vLLM serves PARD as a draft model, and DeepSeek publishes its DFlash heads as DSpark's with no Markov part.
_ALSO = {"draft_model": "pard", "dflash": "dspark", "dspark": "dflash"}


def select_drafter(config: EngineConfig, model: ModelSetup) -> DrafterSpec:
    """The checkpoint decides the method. One that was asked for must agree with it."""
    options = config.speculative
    drafts = options.num_speculative_tokens
    drafter: DrafterSpec
    if isinstance(model, MtpSetup):
        drafter = MtpSpec(model, drafts or USUAL_DRAFTS, options.max_model_len)
    elif not isinstance(model, HeadSetup):
        drafter = ModelDrafterSpec(model, drafts or USUAL_DRAFTS, config.fp8_attention)
    elif isinstance(kind := model.head.kind, Eagle):
        drafter = EagleSpec(model, kind, drafts or USUAL_DRAFTS, options.max_model_len)
    else:
        drafter = DFlashSpec(model, kind, drafts or min(kind.drafts, MAX_DRAFTS), options.max_model_len)
        if (drafts or 0) > kind.drafts:
            log.warning(
                "the head was trained for %d drafts, so the rest of its %d will seldom hold", kind.drafts, drafts
            )
    found = drafter.traits.method
    if options.method != "auto" and found not in (options.method, _ALSO.get(options.method)):
        raise Fp8SpecError(f"the speculation method is {options.method}, but the draft is for {found}; leave it out")
    if options.parallel_drafting and drafter.traits.passes != "once":
        raise Fp8SpecError(f"parallel_drafting needs a PARD model, with pard_token in its config; the draft is {found}")
    return drafter


def select_lookup(options: SpeculativeConfig, has_model: bool) -> Lookup | None:
    """Beside a model, a lookup runs by default only if the length adapts: that is what tells when it pays."""
    wanted = (options.adaptive or not has_model or options.has_corpus) if options.lookup is None else options.lookup
    if options.off or not wanted:
        return None
    method = "ngram" if options.method == "ngram" else "suffix"
    shortest, longest = _NGRAM_SIZES if method == "ngram" else (1, options.suffix_decoding_max_tree_depth)
    if not options.adaptive:  # nothing would then notice that one token is a poor match
        shortest = min(_NGRAM_SIZES[0], longest)
    shortest, longest = options.prompt_lookup_min or shortest, options.prompt_lookup_max or longest
    requests = options.suffix_decoding_max_cached_requests
    return Lookup(method, shortest, longest, requests, options.suffix_decoding_corpus_tokens)


def check_all_used(options: SpeculativeConfig, has_model: bool, lookup: Lookup | None) -> None:
    """Name each key of the speculative config that is for a drafter which does not run."""
    if options.off:
        return
    if options.parallel_drafting and not has_model:
        raise Fp8SpecError("parallel_drafting needs a PARD model; name one under model")
    idle = dict.fromkeys(() if has_model else _OF_A_MODEL, "no model drafts")
    idle |= dict.fromkeys(() if lookup else _OF_A_LOOKUP, 'no lookup runs; "lookup": true adds one')
    if not options.has_corpus:
        idle["suffix_decoding_corpus_tokens"] = "suffix_decoding_max_cached_requests is 0"
    for key, reason in idle.items():
        if getattr(options, key) != getattr(SpeculativeConfig, key):
            log.warning("the speculative config's %s changes nothing: %s", key, reason)
