"""`fp8spec bench`: time the kernels and whole steps on dummy weights, and write the figures as JSON."""

import os
from pathlib import Path
from typing import Annotated

import typer

from fp8spec.cli.doctor import Backend
from fp8spec.errors import Fp8SpecError
from fp8spec.layout import MAX_DRAFTS


def bench(
    model: Annotated[
        str | None,
        typer.Option(
            metavar="SHAPE",
            help="A named shape, or a checkpoint whose config gives one. Default: llama-3.1-8b; smollm2-135m on a CPU.",
        ),
    ] = None,
    draft: Annotated[str | None, typer.Option(metavar="SHAPE", help="Also time drafting with this model.")] = None,
    batch: Annotated[
        list[int] | None,
        typer.Option(metavar="N", min=1, max=1024, help="May be repeated. Default: 1, 16, 64; 1, 4 on a CPU."),
    ] = None,
    spec_tokens: Annotated[
        list[int] | None,
        typer.Option(metavar="K", min=0, max=MAX_DRAFTS, help="A draft length; may be repeated. Default: 2, 4, 8."),
    ] = None,
    context: Annotated[
        int | None, typer.Option(metavar="N", min=2, help="Tokens in each row. Default: 2048; 256 on a CPU.")
    ] = None,
    tensor_parallel_size: Annotated[
        int, typer.Option("--tensor-parallel-size", "-tp", metavar="N", min=1, help="Ranks of the serving run.")
    ] = 1,
    serving: Annotated[bool, typer.Option(help="Also start an engine, and serve the largest batch.")] = True,
    backend: Annotated[Backend, typer.Option(help="As in `serve`.")] = Backend.auto,
    output: Annotated[
        Path, typer.Option("--output", "-o", metavar="FILE", help="An earlier one is renamed, and kept.")
    ] = Path("fp8spec-bench.json"),
) -> None:
    """Time the kernels beside torch and the bandwidth, then whole steps, then serving. Nothing is downloaded."""
    # An earlier file is renamed, which needs the folder. Only a device or a pipe is written in place.
    in_place = output.exists() and not output.is_file()
    if output.is_dir() or not os.access(output if in_place else output.parent, os.W_OK):
        raise Fp8SpecError(f"cannot write to {output}")  # now, not after minutes of timing
    from fp8spec.kernels.select import select_kernels
    from fp8spec.microbench.report import run, run_serving
    from fp8spec.microbench.results import write_results
    from fp8spec.models.shapes import NAMED

    for name in filter(None, (model, draft)):
        if name not in NAMED and not Path(name).is_dir():
            raise Fp8SpecError(f"{name!r} is neither a folder nor one of the named shapes: {', '.join(NAMED)}")
    kernels = select_kernels(backend.value)
    gpu = kernels.device.type == "cuda"
    shape, batches, length = ("llama-3.1-8b", [1, 16, 64], 2048) if gpu else ("smollm2-135m", [1, 4], 256)
    model, batches, context = model or shape, sorted(set(batch or batches)), context or length
    figures = run(kernels, model, draft, batches, spec_tokens or [2, 4, 8], context)
    try:
        if serving:
            figures["serving"] = run_serving(kernels, model, draft, batches[-1], context, tensor_parallel_size)
    finally:  # what was measured is kept, even if no engine starts
        write_results(output, figures)
    print(f"Wrote {output}")
