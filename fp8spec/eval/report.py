"""report.json, and the two views of it: a table for the terminal and one HTML page."""

import json
import math
import os
import platform
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

import jinja2
import torch
from rich import box
from rich.console import Console
from rich.table import Table

from fp8spec import __version__
from fp8spec.eval.diagnosis import Diagnosis
from fp8spec.eval.verdict import FAIL, INCONCLUSIVE, PASS, UNGATED, Findings, Measure, decide

VERSION = 1
_FILES = ("report.json", "report.html")
_COLOURS = {PASS: "green", FAIL: "bold red", INCONCLUSIVE: "yellow", UNGATED: "dim"}


def environment(device: torch.device) -> dict[str, Any]:
    info = Path("/proc/cpuinfo")
    lines = [line for line in info.read_text().splitlines() if line.startswith("model name")] if info.exists() else []
    hardware = {"cpu": lines[0].partition(": ")[2] if lines else platform.machine(), "cores": os.cpu_count()}
    hardware["gpu"] = torch.cuda.get_device_name(device) if device.type == "cuda" else None
    versions = {"fp8spec": __version__, "python": platform.python_version(), "torch": str(torch.__version__)}
    return {"versions": versions | {name: version(name) for name in ("transformers", "lm-eval")}, "hardware": hardware}


def remove(folder: Path) -> None:
    for name in _FILES:
        (folder / name).unlink(missing_ok=True)


def write(folder: Path, about: dict[str, Any], findings: Findings, diagnosis: Diagnosis | None) -> dict[str, Any]:
    report = _strict(
        {
            "version": VERSION,
            "verdict": decide(findings.measures),
            **about,
            "measures": [_row(measure) for measure in findings.measures],
            "diagnosis": diagnosis and asdict(diagnosis),
            "worst": [asdict(contrast) for contrast in findings.worst],
            "items": findings.items,
        }
    )
    for name, content in zip(_FILES, (json.dumps(report, indent=1, allow_nan=False), _page(report)), strict=True):
        (partial := folder / f"{name}.partial").write_text(content + "\n", "utf-8", errors="replace")
        partial.replace(folder / name)
    return report


def _row(measure: Measure) -> dict[str, Any]:
    row = {"name": measure.name, "section": measure.section, "status": measure.status, **asdict(measure.interval)}
    row |= {"unit": measure.unit, "more_items": measure.more_items}
    row |= {"tolerance": measure.tolerance and measure.tolerance.model_dump()}
    return (
        row | {key: getattr(measure, key) for key in ("baseline", "candidate", "at_chance", "note")} | measure.details
    )


def _strict(value: Any) -> Any:
    """JSON has no infinity and no NaN. They become null."""
    if isinstance(value, dict):
        return {key: _strict(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_strict(item) for item in value]
    return (float(value) if math.isfinite(value) else None) if isinstance(value, float) else value


def _number(value: float | None, missing: str = "") -> str:
    return missing if value is None else f"{value:.4g}" if value == 0 or not 1e-4 <= abs(value) < 1 else f"{value:#.3g}"


def _limits(row: dict[str, Any]) -> str:
    if not (limit := row["tolerance"]):
        return ""
    if limit["min"] is not None and limit["max"] is not None:
        return f"{limit['min']:g} to {limit['max']:g}"
    return f"≤ {limit['max']:g}" if limit["min"] is None else f"≥ {limit['min']:g}"


def _range(row: dict[str, Any]) -> str:
    return "" if row["low"] == row["high"] is not None else f"{_number(row['low'], '?')} to {_number(row['high'], '?')}"


def remarks(report: dict[str, Any]) -> list[str]:
    """What the table alone does not say."""
    lines = []
    for row in report["measures"]:
        if row["at_chance"]:
            lines.append(f"{row['name']}: on these items the baseline is no better than chance, so this gates nothing.")
        elif row["status"] == INCONCLUSIVE and (more := row["more_items"]):
            short = row["items"] + more > row.get("available", math.inf)
            beyond = f", but the data set has only {row['available']:,} in all" if short else ""
            amount = f"about {more:,}" if more > 1 else "a few"
            lines.append(f"{row['name']}: {amount} more {row['unit']} would decide{beyond}.")
        elif row["status"] == INCONCLUSIVE:
            lines.append(f"{row['name']}: the estimate does not say how many more {row['unit']} would decide.")
    if all(row["status"] == UNGATED for row in report["measures"]):
        lines.append("Nothing was gated, so this run proves nothing.")
    names = {row["name"] for row in report["measures"]}
    if "KL, short" in names and "KL, long" not in names:
        lines.append("No text reaches `long_from`, so long positions were not checked.")
    if report["truncated"]:
        lines.append(f"Items truncated, alike on both sides: {report['truncated']:,}.")
    return lines


def show(report: dict[str, Any]) -> None:
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:  # a log has no edge
        console.width = 200
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    interval = f"{report['suite']['confidence'] * 100:g}% interval"
    for title in ("Measure", "Baseline", "Candidate", "Value", interval, "Limit", "Items", "Status", "Note"):
        table.add_column(title, overflow="fold")
    for row in report["measures"]:
        numbers = [_number(row[key]) for key in ("baseline", "candidate", "value")]
        cells = row["name"], *numbers, _range(row), _limits(row), str(row["items"]), row["status"], row["note"]
        table.add_row(*cells, style=_COLOURS[row["status"]])
    console.print(table)
    lines = remarks(report)
    if found := report["diagnosis"]:
        lines += ["", f"Cause: {found['cause']}. {found['advice']}"]
        if found["kl"]:
            lines.append("KL by part: " + ", ".join(f"{k} {_number(v, 'not finite')}" for k, v in found["kl"].items()))
        lines += [f"  {place['share']:6.1%}  layer {place['layer']}, {place['part']}" for place in found["layers"]]
        if found["recipe"]:
            lines += [
                "Lines for your recipe that keep the worst matrices in BF16:",
                *found["recipe"],
            ]
    console.print("\n".join([*lines, ""]), soft_wrap=True)
    console.print(f"Verdict: {report['verdict']}", style=_COLOURS[report["verdict"]])


def _plot(row: dict[str, Any]) -> dict[str, float] | None:
    """Places from 0 to 100 on an axis of the row's own."""
    if row["value"] is None or not (limit := row["tolerance"]):
        return None
    marks = [x for x in (row["value"], row["low"], row["high"], limit["min"], limit["max"]) if x is not None]
    span = max(marks) - min(marks)

    def place(x: float | None, missing: float) -> float:
        return missing if x is None else round(10 + 80 * (x - min(marks)) / span, 1) if span else 50

    ends = {"value": (row, 50), "low": (row, 0), "high": (row, 100), "min": (limit, 0), "max": (limit, 100)}
    return {key: place(source[key], missing) for key, (source, missing) in ends.items()}


def _page(report: dict[str, Any]) -> str:
    pages = jinja2.Environment(autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True)
    template = pages.from_string(Path(__file__).with_name("report.html").read_text("utf-8"))
    return template.render(report, remarks=remarks(report), number=_number, limits=_limits, span=_range, plot=_plot)
