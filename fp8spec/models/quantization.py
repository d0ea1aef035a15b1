"""A checkpoint's `quantization_config`, parsed once."""

from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Any

from fp8spec.errors import Fp8SpecError


@dataclass(frozen=True)
class Quantization:
    fp8: bool = False  # the layers' matrices are FP8, but for those that match `exclude`
    exclude: tuple[str, ...] = ()
    static: bool = False  # each matrix's input has a calibrated scale
    kv_scales: bool = False

    def covers(self, module: str) -> bool:
        return self.fp8 and not any(fnmatchcase(module, pattern) for pattern in self.exclude)

    @staticmethod
    def parse(raw: dict[str, Any] | None, source: str) -> "Quantization":
        if not raw:
            return Quantization()
        if raw.get("quant_method") != "quark":
            raise Fp8SpecError(f"{source}: quantization {raw.get('quant_method')!r} is not supported, only Quark's FP8")
        schemes = [raw.get("global_quant_config") or {}, *(raw.get("layer_quant_config") or {}).values()]
        for scheme in schemes:
            for part in ("weight", "input_tensors"):
                spec = scheme.get(part) or {}
                if spec.get("dtype") != "fp8_e4m3" or spec.get("qscheme") not in ("per_tensor", "per_channel"):
                    found = f"{spec.get('dtype')}, {spec.get('qscheme')}"
                    raise Fp8SpecError(f"{source}: {part} must be fp8_e4m3, per tensor or channel, not {found}")
        return Quantization(
            fp8=True,
            exclude=tuple(raw.get("exclude") or ()),
            static=not schemes[0]["input_tensors"].get("is_dynamic"),
            kv_scales=bool((raw.get("export") or {}).get("kv_cache_group")),
        )
