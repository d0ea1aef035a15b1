"""`fp8spec tune`: find this GPU's fastest tiles for some models, and keep them in the user's cache folder."""

from pathlib import Path
from typing import Annotated

import typer

from fp8spec.config import EngineConfig
from fp8spec.errors import Fp8SpecError


def tune(
    models: Annotated[list[str], typer.Argument(help="Named shapes, or folders whose config gives one.")],
    bf16: Annotated[bool, typer.Option("--bf16", help="Tune BF16 weights and cache instead of FP8.")] = False,
    int8: Annotated[bool, typer.Option("--int8", help="Tune INT8 weights instead of FP8.")] = False,
    fp8_head: Annotated[bool, typer.Option("--fp8-head", help="Tune an FP8 LM head, as every draft has.")] = False,
    fp8_attention: Annotated[bool, typer.Option(help="As in `serve`.")] = EngineConfig.fp8_attention,
    tensor_parallel_size: Annotated[
        int, typer.Option("--tensor-parallel-size", "-tp", min=1, metavar="N", help="Tune one of so many ranks.")
    ] = 1,
) -> None:
    """Fit the GPU kernels' tiles to this card. No answer changes by a bit."""
    if bf16 and int8:
        raise Fp8SpecError("--bf16 and --int8 each name the weights' format; give one")
    import torch

    from fp8spec.kernels import formats
    from fp8spec.models.config import read_config
    from fp8spec.models.shapes import NAMED

    for name in models:
        if name not in NAMED and not Path(name).is_dir():
            raise Fp8SpecError(f"{name!r} is neither a folder nor one of the named shapes: {', '.join(NAMED)}")
    configs = [NAMED.get(name) or read_config(Path(name)) for name in models]
    if (bf16 or int8) and any(config.get("quantization_config") for config in configs):
        raise Fp8SpecError("a quantized checkpoint is tuned in its own formats; leave out --bf16 and --int8")
    if not torch.cuda.is_available():
        raise Fp8SpecError("tuning needs a GPU, and torch sees none; run `fp8spec doctor`")
    from fp8spec.tune.run import tune_this_gpu

    weights = formats.BF16 if bf16 else formats.INT8_ROTATED if int8 else formats.FP8
    tune_this_gpu(configs, weights, fp8_head, fp8_attention, tensor_parallel_size)
