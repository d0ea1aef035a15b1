"""What serving needs of a host, tried on small models. `isolation` runs each trial as this module, in a child.

A trial returns what it has shown, or raises.
"""

import importlib.util
import json
import os
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch

from fp8spec.conformance.compare import near, require
from fp8spec.conformance.invariance import check_wide_bounds
from fp8spec.conformance.model import Model
from fp8spec.conformance.scene import Design, Scene, Sequence
from fp8spec.conformance.twin import Twin
from fp8spec.doctor.isolation import Outcome
from fp8spec.errors import one_line
from fp8spec.kernels.select import select_kernels
from fp8spec.llm import LLM
from fp8spec.models.hf import as_linear
from fp8spec.models.spec import ModelSpec
from fp8spec.request import SamplingParams
from fp8spec.utils.host import die_with_parent

_TINY = {
    "model_type": "llama",
    "hidden_size": 256,
    "intermediate_size": 512,
    "num_hidden_layers": 2,
    "vocab_size": 1000,
}
_TINY |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 256}
_SMALL: dict[str, Any] = {"load_format": "dummy", "quantization": "fp8", "kv_cache_dtype": "fp8", "max_num_seqs": 4}
_SMALL |= {"max_num_batched_tokens": 64, "num_gpu_blocks_override": 64}
_PROMPTS = [list(range(first, first + length)) for first, length in ((3, 5), (100, 90), (300, 17), (500, 40), (700, 2))]
# At so high a temperature the noise decides, which a draft shares. So even a dummy's drafts are accepted.
_PARAMS = [
    SamplingParams(
        temperature=5.0, seed=seed, top_p=0.9 if seed % 2 else 1.0, max_tokens=12 + 5 * seed, ignore_eos=True
    )
    for seed in range(len(_PROMPTS))
]
_LLAMA_8B = Design(4096, 14336, heads=32, kv_heads=8, head_size=128, page_size=64, centred=True, balanced_keys=True)
_SMOLLM_135M = Design(576, 1536, heads=9, kv_heads=3, centred=True, balanced_keys=True)
_SPARE_TOKENS = (0, 20, 50, 100, 500, 2100)  # bounds that reach each tile


class Skipped(Exception):
    """This host lacks what the trial is about."""


def engine(backend: str) -> str:
    return _graphs_against_eager(backend, ranks=1)


def ranks(backend: str) -> str:
    if select_kernels(backend).device.type == "cuda" and torch.cuda.device_count() < 2:
        raise Skipped("tensor parallelism needs two GPUs")
    return f"on two ranks, {_graphs_against_eager(backend, ranks=2)}"


def shapes(backend: str) -> str:
    kernels = select_kernels(backend)
    name, design = ("Llama 3.1 8B", _LLAMA_8B) if kernels.device.type == "cuda" else ("SmolLM2-135M", _SMOLLM_135M)
    scene = Scene(Twin(kernels), design, [Sequence(700, fresh=4 * len(_SPARE_TOKENS)), Sequence(300, seed=1)])
    model = Model(scene)
    for spare in _SPARE_TOKENS:
        model.run(scene.plan([4, 1], spare=spare))
    check_wide_bounds(kernels, design, length=700, spare=_SPARE_TOKENS[-1])
    return f"a layer of {name} matches the reference in every tile"


def quark(backend: str) -> str:
    if not importlib.util.find_spec("quark"):
        raise Skipped("AMD Quark is not installed; only `quantize` needs it")
    from fp8spec.quantize.quark import QuarkLayer
    from fp8spec.quantize.recipe import Recipe

    device, layer = select_kernels(backend).device, ModelSpec.parse(_TINY, "the trial").layers[0]
    sizes = {module: shape for matrix in layer.matrices.values() for module, shape in matrix.modules.items()}
    weights = {module: torch.randn(shape) for module, shape in sizes.items()}
    linears = {module: as_linear(weight.to(device, copy=True)) for module, weight in weights.items()}
    rounding = QuarkLayer(layer, Recipe(), linears, device)
    rounding.fit_weight_scales()
    exported = rounding.export_weights()
    for module, weight in weights.items():
        values, scales = exported[f"{module}.weight"], exported[f"{module}.weight_scale"]
        require(values.dtype == torch.float8_e4m3fn, f"{module} was exported as {values.dtype}")
        near(module, values.float() * scales.view(-1, 1), weight, 2**-4 + 1e-6, 1e-4)  # half a step of E4M3
    return "a layer was rounded to FP8 and exported"


def _graphs_against_eager(backend: str, ranks: int) -> str:
    """More prompts than slots, so that prompts and decoding rows share steps."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(_TINY))

        def answer(**options: Any) -> tuple[list[Any], int, int, int]:
            llm = LLM(folder, backend=backend, tensor_parallel_size=ranks, **_SMALL, **options)
            tokens = [result.outputs[0].token_ids for result in llm.generate(_PROMPTS, _PARAMS, use_tqdm=False)]
            stats = llm.engine.stats
            return tokens, stats.accepted_tokens, stats.steps, llm.engine.runner.replayed_steps

        expected, *_ = answer(spec_method="none", enforce_eager=True, async_scheduling=False)
        tokens, accepted, steps, replayed = answer(spec_model=folder, spec_tokens=3, async_scheduling=True)
    require(replayed >= steps, f"only {replayed} of {steps} steps ran from graphs")
    require(accepted > 0, "no draft was accepted")
    require(tokens == expected, "graphs with a draft gave other tokens than eager, plain decoding")
    return f"{steps} steps from graphs, with {accepted} accepted drafts, gave the tokens of eager decoding"


def main(name: str, backend: str, parent: int, path: Path) -> None:
    die_with_parent(parent)
    try:
        outcome = Outcome("ok", {"engine": engine, "shapes": shapes, "ranks": ranks, "quark": quark}[name](backend))
    except Skipped as reason:
        outcome = Outcome("skipped", str(reason))
    except Exception as error:
        if os.environ.get("FP8SPEC_DEBUG"):
            raise
        outcome = Outcome("failed", f"{type(error).__name__}: {one_line(error)}")
    path.write_text(json.dumps(outcome))


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]), Path(sys.argv[4]))
