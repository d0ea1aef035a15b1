"""The flat `quantization_config` whose `quant_method` is "fp8", which transformers and AutoFP8 write."""

from typing import Any

from fp8spec.kernels.formats import BLOCK, InputFormat
from fp8spec.models.quantization.schemes import Parsed, fp8_scheme, names_in, require


def parse(raw: dict[str, Any]) -> Parsed:
    require(
        "fp8", raw, fmt=("e4m3", "float8_e4m3fn", None), store_dtype=(None,), weight_block_size=([BLOCK, BLOCK], None)
    )
    require("fp8", raw, activation_scheme=("static", "dynamic", None), kv_cache_scheme=("static", "dynamic", None))
    require("fp8", raw, scale_fmt=("float", None))  # "ue8m0" would round the inputs' scales to powers of two
    blocked = raw.get("weight_block_size") is not None
    activation_scheme = raw.get("activation_scheme", "dynamic")
    if activation_scheme is None:
        inputs = InputFormat.BF16
    elif activation_scheme == "dynamic" and blocked:
        inputs = InputFormat.FP8_BLOCKS
    else:
        inputs = InputFormat.FP8
    scheme = fp8_scheme(blocked, inputs, static=activation_scheme == "static")
    # An entry is any run of whole parts of a name: `mlp.gate` must not take in `mlp.gate_proj`.
    names = names_in(raw, "ignored_layers") + names_in(raw, "modules_to_not_convert")
    forms = ("{}", "{}.*", "*.{}", "*.{}.*")
    exclude = tuple(form.format(name) for name in names for form in forms[: 1 if name.startswith("re:") else None])
    return exclude, [(("*",), scheme)], raw.get("kv_cache_scheme") == "static"
