"""`fp8spec quantize`: write an FP8 checkpoint, then say what it holds and how to serve it."""

import ctypes
import multiprocessing
import os
import shlex
import threading
from collections.abc import Callable
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer

from fp8spec.errors import Fp8SpecError

if TYPE_CHECKING:
    from fp8spec.quantize.recipe import Recipe

T = TypeVar("T")
_M_MMAP_THRESHOLD = -3  # from malloc.h


def quantize(
    model: Annotated[str, typer.Argument(help="A 16-bit model: a hub name or a folder.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="A new or empty folder.")],
    draft: Annotated[
        str | None, typer.Option(metavar="MODEL", help="A smaller model with the same tokenizer; it goes in DIR/draft.")
    ] = None,
    scheme: Annotated[
        str | None,
        typer.Option(metavar="ptpc|static", help="Scales per token and channel (the default), or one a tensor."),
    ] = None,
    calibration: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="Text, JSON, JSON Lines, CSV, Parquet or a hub data set. Default: built in."),
    ] = None,
    recipe: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A YAML recipe. --scheme and --calibration override it.")
    ] = None,
) -> None:
    """Write an FP8 checkpoint with AMD Quark. If it is interrupted, the same command resumes."""
    from fp8spec.quantize.pairing import measure_acceptance
    from fp8spec.quantize.recipe import Recipe

    output = output.expanduser()
    sizes = _in_child(_write, model, output, Recipe.read(recipe, scheme, calibration), draft)
    if draft is not None:
        cost = sizes["draft"][1] / sizes["target"][1]
        print(f"Size ratio: the target is {1 / cost:.1f} times the draft", flush=True)
        try:
            print("\n".join(_in_child(measure_acceptance, output, cost).describe()))
        except Exception as error:  # whatever stopped the trial, the checkpoint is written
            print(f"The checkpoint is complete, but acceptance was not measured: {' '.join(str(error).split())}")
    for role, (before, after) in sizes.items():
        print(f"{role.capitalize()} weights: {before / 1e6:,.1f} MB -> {after / 1e6:,.1f} MB")
    print(f"Next: fp8spec serve {shlex.quote(str(output))}")


def _write(model: str, output: Path, recipe: "Recipe", draft: str | None) -> dict[str, tuple[int, int]]:
    # Each tensor is mapped afresh. Asking torch for huge pages halves the time that the kernel spends on that.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    from fp8spec.quantize import pipeline

    return pipeline.quantize(model, output, recipe, draft)


def _in_child(function: Callable[..., T], *arguments: Any) -> T:
    """Run in a process of its own, so that Quark's memory is returned before the trial loads both models.

    Forking is safe, because this process never imports torch.
    """
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork"), initializer=_start_child) as pool:
        try:
            return pool.submit(function, *arguments).result()
        except BrokenProcessPool:
            raise Fp8SpecError("the worker process was killed, most likely for lack of memory") from None


def _start_child() -> None:
    _die_with_parent()
    # glibc raises this threshold to 32 MB as large blocks are freed. Tensors then land on its heap, where the holes
    # that they leave add up from layer to layer. With a fixed one, each is mapped, and given back when it is dropped.
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 2**20)


def _die_with_parent() -> None:
    def watch() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(2)

    threading.Thread(target=watch, daemon=True).start()
