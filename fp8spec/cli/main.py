"""The `fp8spec` command: its subcommands, its log, and how errors become exit codes."""

import logging
import os
import sys

import typer

from fp8spec import __version__
from fp8spec.cli import serve
from fp8spec.cli.bench import bench
from fp8spec.cli.doctor import doctor
from fp8spec.cli.eval import evaluate
from fp8spec.cli.quantize import quantize
from fp8spec.errors import Fp8SpecError

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
app.command(context_settings=serve.PASS_THROUGH)(serve.serve)
app.command()(quantize)
app.command("eval")(evaluate)
app.command()(bench)
app.command()(doctor)


def _show_version(wanted: bool) -> None:
    if wanted:
        print(__version__)
        raise typer.Exit


@app.callback()
def _options(version: bool = typer.Option(False, "--version", callback=_show_version, is_eager=True)) -> None:
    """FP8 speculative decoding for AMD MI300, behind vLLM's API."""


def main() -> None:
    """Every error exits 2, expected or not: 1 is kept for a failed verdict or check."""
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter("%(asctime)s %(levelname)s %(message)s", "%H:%M:%S"))
    logging.getLogger("fp8spec").addHandler(handler)
    logging.getLogger("fp8spec").setLevel(logging.INFO)
    try:
        app()
    except Exception as error:
        if os.environ.get("FP8SPEC_DEBUG"):
            logging.getLogger("fp8spec").exception("traceback")
        message = " ".join(str(error).split())
        if not isinstance(error, Fp8SpecError | OSError):
            message = f"{type(error).__name__}: {message} (set FP8SPEC_DEBUG=1 for a traceback)"
        print(f"error: {message}", file=sys.stderr)
        sys.exit(2)
