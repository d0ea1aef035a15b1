"""`fp8spec eval`: compare a model with its baseline, and exit with the verdict."""

from pathlib import Path
from typing import Annotated

import typer


def evaluate(
    model: Annotated[str, typer.Argument(help="The model to judge: a hub name or a folder.")],
    baseline: Annotated[str, typer.Option(metavar="MODEL", help="The 16-bit model that it was made from.")],
    suite: Annotated[str, typer.Option(metavar="quick|full|FILE", help="What to measure and tolerate.")] = "quick",
    tasks: Annotated[
        str | None, typer.Option(metavar="A,B", help="lm-eval tasks to run in place of the suite's.")
    ] = None,
    limit: Annotated[int | None, typer.Option(min=1, metavar="N", help="A random N items of each task.")] = None,
    data_dir: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Read DIR/TASK/SPLIT.jsonl, not the hub.")
    ] = None,
    output: Annotated[Path, typer.Option("--output", "-o", metavar="DIR", help="Where the reports go.")] = Path(
        "eval-report"
    ),
) -> None:
    """Say whether an FP8 model is safe to ship. Exits 0 for PASS, 1 for FAIL, 2 on an error, 3 for INCONCLUSIVE."""
    from fp8spec.errors import Fp8SpecError
    from fp8spec.eval.suite import Task, read_suite

    chosen = read_suite(suite)
    if tasks is not None:
        if not (names := [name.strip() for name in tasks.split(",") if name.strip()]):
            raise Fp8SpecError("--tasks names no task")
        known = {task.name: task for task in chosen.tasks}
        chosen = chosen.model_copy(update={"tasks": [known.get(name) or Task(name=name) for name in names]})

    from fp8spec.eval import report, run
    from fp8spec.eval.verdict import EXIT_STATUS

    output = output.expanduser()
    result = run.evaluate(model, baseline, chosen, output, data_dir and data_dir.expanduser(), limit)
    report.show(result)
    print(f"Report: {output / 'report.html'}")
    raise typer.Exit(EXIT_STATUS[result["verdict"]])
