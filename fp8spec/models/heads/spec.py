"""A head's architecture, read from its config.json in any of the published formats."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from fp8spec.errors import Fp8SpecError
from fp8spec.models.blocks.attention import AttentionSpec
from fp8spec.models.config import read_config
from fp8spec.models.families.family import Multipliers
from fp8spec.models.heads.detect import head_method
from fp8spec.models.layer import LayerSpec
from fp8spec.models.quantization import Quantization
from fp8spec.models.spec import ModelSpec

METHODS = ("eagle3", "dflash", "dspark")
_SECTIONS = ("eagle_config", "dflash_config")  # a head's own keys are in one of these, or at the top
# Keys that change what a head computes, with the values that are computed here. Absent and null are always right.
_ONLY: dict[str, tuple[Any, ...]] = {
    "add_swa_attention_sink_bias": (False,),
    "attention_mode": ("gqa", "mha"),
    "attention_sink_bias": (False,),
    "attention_value_scale": (1,),
    "conv_kernel_size": (0,),
    "final_logit_softcapping": (0,),
    "is_neox_style": (True,),
    "logit_scale": (1,),
    "markov_head_type": ("vanilla",),
    "parallel_drafting": (False,),
    "projector_type": ("dspark",),
    "selector_rank": (0,),
    "use_aux_hidden_state": (True,),
}
_NUMBER = (int, float)


@dataclass(frozen=True)
class Eagle:
    norm_before_fc: bool  # one norm over all taps
    fc_norm: bool  # a norm for each tap
    norm_before_residual: bool
    norm_output: bool  # the next draft starts from the normed state


@dataclass(frozen=True)
class Block:
    """DFlash's and DSpark's."""

    drafts: int  # that it was trained for
    mask_token: int
    fill_in: bool  # a mask predicts its own position; else each line predicts the next, from the anchor on
    markov_rank: int
    confidence: bool
    confidence_with_markov: bool


@dataclass(frozen=True)
class HeadSpec:
    method: str
    body: ModelSpec
    taps: tuple[int, ...]  # tap i is the target's residual stream as it enters layer i
    tap_width: int
    outputs: int  # of its LM head
    kind: Eagle | Block

    @staticmethod
    def read(folder: Path, target: ModelSpec, taps: tuple[int, ...] | None = None) -> "HeadSpec":
        """`taps` take the place of the config's. A head that cannot have been made for `target` is refused."""
        if (folder / "mask_embedding.pt").exists():
            raise Fp8SpecError(f"{folder} has a mask embedding of its own (mask_embedding.pt), which is not supported")
        if taps and not all(0 <= tap <= len(target.layers) for tap in taps):
            raise Fp8SpecError(
                f"aux_hidden_state_layer_ids is {list(taps)}, but the target has {len(target.layers)} layers"
            )
        config = read_config(folder)
        try:
            return HeadSpec.parse(config, target, taps)
        except Fp8SpecError as error:
            raise Fp8SpecError(f"{folder / 'config.json'}: {error}") from None

    @staticmethod
    def parse(config: dict[str, Any], target: ModelSpec, taps: tuple[int, ...] | None = None) -> "HeadSpec":
        keys, method = _Keys(config), head_method(config)
        if method is None or method not in METHODS:
            raise Fp8SpecError(f"a head of the kind {method!r} is not supported, only {', '.join(METHODS)}")
        keys.refuse_unknown_parts()
        body, kind = _eagle(keys) if method == "eagle3" else _block(keys, method)
        head = HeadSpec(
            method,
            replace(body, tied=False),
            taps=taps or _taps(keys, method, len(target.layers), len(body.layers)),
            tap_width=keys.get("target_hidden_size", int, body.hidden),
            outputs=keys.get("draft_vocab_size", int, body.vocab),
            kind=kind,
        )
        if not 0 < head.outputs <= body.vocab:
            raise Fp8SpecError(f"draft_vocab_size is {head.outputs}; it must be from 1 to vocab_size, {body.vocab}")
        _check_target(keys, head, target)
        return head


def named_head(target: dict[str, Any], method: str) -> dict[str, Any]:
    """The config of a head for a built-in shape, in the proportions of the published ones."""
    if method == "eagle3":
        return target | {"num_hidden_layers": 1, "draft_vocab_size": 32000}
    config = target | {"num_hidden_layers": 5, "mask_token_id": 0, "head_dim": 128}
    if method == "dflash":
        return config | {"architectures": ["DFlashDraftModel"], "block_size": 16}
    confidence = {"enable_confidence_head": True, "confidence_head_with_markov": True}
    return config | confidence | {"architectures": ["DSparkDraftModel"], "block_size": 7, "markov_rank": 256}


class _Keys:
    """A config's keys, wherever its format puts them."""

    def __init__(self, config: dict[str, Any]) -> None:
        self.top = self._all = config
        self.speculators = "speculators_model_type" in config
        self.layer = self.get("transformer_layer_config", dict) if self.speculators else config
        self._all = self.layer | config
        for section in _SECTIONS:
            self._all = self._all | self.get(section, dict, {})

    def __contains__(self, key: str) -> bool:
        return self._all.get(key) is not None

    def get(self, key: str, kind: type | tuple[type, ...], default: Any = None) -> Any:
        """Without a default, the key must be there."""
        value = self._all.get(key)
        if value is None and default is None:
            raise Fp8SpecError(f"{key} is missing")
        if value is not None and type(value) not in (kind if isinstance(kind, tuple) else (kind,)):
            raise Fp8SpecError(f"{key} is {value!r}, which is of the wrong type")
        return default if value is None else value

    def refuse_unknown_parts(self) -> None:
        for key, values in _ONLY.items():
            if key in self and self._all[key] not in values:
                raise Fp8SpecError(f"a head with {key} {self._all[key]!r} is not supported")


def _body(keys: _Keys, **changes: Any) -> ModelSpec:
    layer = keys.layer | changes
    if layer.get("model_type") not in ("llama", "qwen3"):
        raise Fp8SpecError(f"a head with layers of the type {layer.get('model_type')!r} is not supported")
    for key in ("hidden_size", "vocab_size"):  # transformers would take its own default
        keys.get(key, int)
    quantization = Quantization.parse(keys.top.get("quantization_config"), "quantization_config")
    return ModelSpec.parse(layer, "its layers' config", quantization)


def _eagle(keys: _Keys) -> tuple[ModelSpec, Eagle]:
    body = _body(keys)
    first, *others = body.layers
    assert isinstance(first.mixer, AttentionSpec)
    switches = "norm_before_fc", "fc_norm", "norm_before_residual", "norm_output"
    kind = Eagle(**{key: keys.get(key, bool, False) for key in switches})
    if kind.norm_before_fc and kind.fc_norm:
        raise Fp8SpecError("a head with both norm_before_fc and fc_norm is not supported")
    return replace(body, layers=(replace(first, mixer=replace(first.mixer, paired=True)), *others)), kind


def _block(keys: _Keys, method: str) -> tuple[ModelSpec, Block]:
    body = _body(keys, model_type="qwen3")  # Q and K are normed even for a Llama target
    size, mask_token = keys.get("block_size", int, 8 if keys.speculators else 16), keys.get("mask_token_id", int)
    # Speculators' files that lack the field are older than it, and all fill in.
    fill_in = not keys.get("sample_from_anchor", bool, method == "dspark" and not keys.speculators)
    if size < 1 + fill_in:
        raise Fp8SpecError(f"block_size is {size}, which leaves no room for a draft")
    if not 0 <= mask_token < body.vocab:
        raise Fp8SpecError(f"mask_token_id is {mask_token}, but the vocabulary has {body.vocab} tokens")
    dspark = method == "dspark"
    rank = max(keys.get("markov_rank", int, 256 if keys.speculators else 0), 0) if dspark else 0
    trained = keys.speculators or keys.get("confidence_head_alpha", _NUMBER, 0) > 0
    confidence = dspark and keys.get("enable_confidence_head", bool, trained)
    with_markov = confidence and rank > 0 and keys.get("confidence_head_with_markov", bool, keys.speculators)
    embedding, logits = (float(keys.get(key, _NUMBER, 1.0)) for key in ("input_embedding_scale", "output_multiplier"))
    body = replace(body, layers=tuple(_block_layer(keys, layer) for layer in body.layers))
    if narrow := [mixer.window for mixer in body.attentions if 0 < mixer.window < size]:
        raise Fp8SpecError(f"a sliding window of {narrow[0]} is not supported with the longer block_size {size}")
    body = replace(body, multipliers=Multipliers(embedding, logits=logits))
    return body, Block(size - fill_in, mask_token, fill_in, rank, confidence, with_markov)


def _block_layer(keys: _Keys, layer: LayerSpec) -> LayerSpec:
    """A full layer sees the whole block. A sliding one is causal within it, unless a key says otherwise."""
    assert isinstance(layer.mixer, AttentionSpec)
    window = layer.mixer.window
    causal = bool(window) and not keys.get("sliding_window_non_causal", bool, False)
    if keys.get("use_swa", bool, False):
        window = keys.get("swa_window_size", int)
    causal = keys.get("is_causal", bool, keys.get("causal", bool, causal))
    return replace(layer, mixer=replace(layer.mixer, window=window, causal=causal))


def _taps(keys: _Keys, method: str, depth: int, own_depth: int) -> tuple[int, ...]:
    """Some formats count a layer's input and some its output."""
    for key in ("aux_hidden_state_layer_ids", "eagle_aux_hidden_state_layer_ids", "target_layer_ids"):
        if ids := keys.get(key, list, []):
            if any(type(index) is not int for index in ids):
                raise Fp8SpecError(f"{key} is {ids!r}; it must be a list of whole numbers")
            # Under eagle_config both ways are in use. The usual first tap is 2, so as in SGLang a 1 means outputs.
            outputs = key == "target_layer_ids" or (key in keys.get("eagle_config", dict, {}) and ids[0] == 1)
            return tuple(index + outputs for index in ids)
    if method == "eagle3":
        return 2, depth // 2, depth - 3
    if keys.speculators:
        raise Fp8SpecError("aux_hidden_state_layer_ids is missing")
    if own_depth == 1:
        return (depth // 2 + 1,)
    return tuple(round(1 + index * (depth - 4) / (own_depth - 1)) + 1 for index in range(own_depth))


def _check_target(keys: _Keys, head: HeadSpec, target: ModelSpec) -> None:
    depth = len(target.layers)
    facts = {
        "hidden size": (head.tap_width, target.hidden),
        "number of layers": (keys.get("num_target_layers", int, depth), depth),
        "vocabulary size": (head.body.vocab, target.vocab),
    }
    for name, (its, ours) in facts.items():
        if its != ours:
            raise Fp8SpecError(f"this head was made for {_made_for(keys)}, whose {name} is {its}, not {ours}")
    if not all(0 <= tap <= depth for tap in head.taps):
        raise Fp8SpecError(
            f"this head was made for {_made_for(keys)}: it reads the inputs of the layers {list(head.taps)}, "
            f"but this target has {depth}"
        )


def _made_for(keys: _Keys) -> str:
    verifier = keys.get("speculators_config", dict, {}).get("verifier")
    name = verifier.get("name_or_path") if isinstance(verifier, dict) else keys.top.get("target_model_name_or_path")
    return f"another target ({name})" if name else "another target"
