"""`fp8spec quantize`: write an 8-bit checkpoint, then say what it holds and how to serve it."""

import ctypes
import logging
import multiprocessing
import os
import shlex
from collections.abc import Callable
from concurrent.futures.process import BrokenProcessPool, ProcessPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeVar

import typer

from fp8spec.errors import Fp8SpecError, one_line
from fp8spec.utils.host import die_with_parent

if TYPE_CHECKING:
    from fp8spec.quantize.recipe import Recipe

log = logging.getLogger(__name__)

T = TypeVar("T")
_M_MMAP_THRESHOLD = -3  # from malloc.h
_REPORT_SUFFIX = "-report"  # of the folder beside the checkpoint that gets the reports of --check


def quantize(
    model: Annotated[str, typer.Argument(help="A 16-bit model: a hub name or a folder.")],
    output: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="A new or empty folder.")],
    draft: Annotated[
        str | None, typer.Option(metavar="MODEL", help="A smaller model, PARD model or head; it goes in DIR/draft.")
    ] = None,
    scheme: Annotated[
        str | None,
        typer.Option(
            metavar="ptpc|static|int8",
            help="FP8 with scales per token and channel (the default), FP8 with one a tensor, or rotated INT8.",
        ),
    ] = None,
    rounding: Annotated[
        str | None,
        typer.Option(metavar="gptq|nearest", help="Of weights. gptq (the default) loses less, and nearest is faster."),
    ] = None,
    calibration: Annotated[
        str | None,
        typer.Option(metavar="FILE", help="Text, JSON, JSON Lines, CSV, Parquet or a hub data set. Default: built in."),
    ] = None,
    column: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="A column of that data to read. Repeat it for several.")
    ] = None,
    encoding: Annotated[
        str | None, typer.Option(metavar="NAME", help="That data's encoding, such as cp1252. Default: UTF-8.")
    ] = None,
    recipe: Annotated[
        Path | None, typer.Option(metavar="FILE", help="A YAML recipe. The options above override it.")
    ] = None,
    check: Annotated[
        bool, typer.Option("--check", help="Then run eval's quick suite, report in DIR-report, and exit as eval does.")
    ] = False,
) -> None:
    """Write an 8-bit checkpoint with AMD Quark. If it is interrupted, the same command resumes."""
    from fp8spec.eval.output import claim
    from fp8spec.quantize.recipe import Recipe

    output = output.expanduser()

    def make() -> None:
        chosen = Recipe.read(recipe, scheme, rounding, source=calibration, columns=column or None, encoding=encoding)
        if chosen.calibration.source is None and (column or encoding):
            raise Fp8SpecError("--column and --encoding describe your own data; name it with --calibration")
        _make(model, output, chosen, draft)

    if not check:
        make()
        print(f"Check its accuracy: {shlex.join(['fp8spec', 'eval', str(output), '--baseline', model])}")
        print(f"Serve it: {shlex.join(['fp8spec', 'serve', str(output)])}")
        return
    reports = Path(f"{output.resolve()}{_REPORT_SUFFIX}")
    if output.is_dir() and any(output.iterdir()):  # any report beside it is still true, and stays
        raise Fp8SpecError(
            f"the output folder {output} is not empty; name a new or empty folder. "
            f"To check what it holds: {_check_command(model, output, reports)}"
        )
    with claim(reports):  # first, so that no earlier verdict outlasts a job that fails
        make()
        status = _check(model, output, reports)
    raise typer.Exit(status)


def _make(model: str, output: Path, recipe: "Recipe", draft: str | None) -> None:
    from fp8spec.quantize.pairing import measure_acceptance

    log.info("checking the model and the calibration data")
    sizes = _in_child(_write, model, output, recipe, draft)
    if draft is not None:
        cost = sizes["draft"][1] / sizes["target"][1]
        print(f"Size ratio: the target is {1 / cost:.1f} times the draft", flush=True)
        log.info("measuring how often drafts are accepted")
        try:
            print("\n".join(_in_child(measure_acceptance, output, cost).describe()))
        except Exception as error:  # whatever stopped the trial, the checkpoint is written
            print(f"The checkpoint is complete, but acceptance was not measured: {one_line(error)}")
    for role, (before, after) in sizes.items():
        print(f"{role.capitalize()} weights: {before / 1e6:,.1f} MB -> {after / 1e6:,.1f} MB", flush=True)


def _check(model: str, output: Path, reports: Path) -> int:
    """The exit status of `quick`. The children have ended by now, so all their memory is free for it."""
    from fp8spec.eval import report, run
    from fp8spec.eval.suite import read_suite
    from fp8spec.eval.verdict import EXIT_STATUS

    try:
        result = run.evaluate(str(output), model, read_suite("quick"), reports)
    except BaseException:
        again = _check_command(model, output, reports)
        print(f"The checkpoint is complete, but it was not checked. To check it: {again}", flush=True)
        raise
    report.show(result, reports)
    return EXIT_STATUS[result["verdict"]]


def _check_command(model: str, output: Path, reports: Path) -> str:
    return shlex.join(["fp8spec", "eval", str(output), "--baseline", model, "--output", str(reports)])


def _write(model: str, output: Path, recipe: "Recipe", draft: str | None) -> dict[str, tuple[int, int]]:
    # Each tensor is mapped afresh. Asking torch for huge pages halves the time that the kernel spends on that.
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
    from fp8spec.kernels.advice import serving_device, why_int8_is_faster
    from fp8spec.quantize import pipeline

    if recipe.scheme != "int8" and (why := why_int8_is_faster(serving_device() or "")):
        log.info("to serve on this machine, --scheme int8 is faster: %s. Only fp8spec loads it", why)
    return pipeline.quantize(model, output, recipe, draft)


def _in_child(function: Callable[..., T], *arguments: Any) -> T:
    """Run in a process of its own, so that Quark's memory is returned before the trial loads both models.

    Forking is safe, because this process imports torch only after its last child has ended.
    """
    context = multiprocessing.get_context("fork")
    with ProcessPoolExecutor(1, context, initializer=_start_child, initargs=(os.getpid(),)) as pool:
        try:
            return pool.submit(function, *arguments).result()
        except BrokenProcessPool:
            raise Fp8SpecError(
                "the worker process was killed, most likely for lack of memory, or because a file of weights shrank "
                "while it was read"
            ) from None


def _start_child(parent: int) -> None:
    die_with_parent(parent)
    # glibc raises this threshold to 32 MB as large blocks are freed. Tensors then land on its heap, where the holes
    # that they leave add up from layer to layer. With a fixed one, each is mapped, and given back when it is dropped.
    if mallopt := getattr(ctypes.CDLL(None), "mallopt", None):
        mallopt(_M_MMAP_THRESHOLD, 2**20)
