"""What the benchmarks' reports share: the machine's description, and plots."""

import os
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt

from fp8spec.kernels.select import select_kernels
from fp8spec.microbench.bandwidth import read_bandwidth


def describe_machine() -> dict[str, Any]:
    kernels = select_kernels()
    return {"back_end": kernels.name, "load_average": os.getloadavg()[0], "read_bytes_per_s": read_bandwidth(kernels)}


def subplots(count: int) -> Any:
    return plt.subplots(1, count, figsize=(6.5 * count, 3.8), layout="constrained")[1]


def bars(axes: Any, series: dict[str, dict[str, float]]) -> None:
    groups = list(dict.fromkeys(group for values in series.values() for group in values))
    for index, (name, values) in enumerate(series.items()):
        width = 0.8 / len(series)
        places = [groups.index(group) - 0.4 + (index + 0.5) * width for group in values]
        axes.bar(places, list(values.values()), width, label=name)
    axes.set_xticks(range(len(groups)), groups, fontsize=8, rotation=15 * (len(groups) > 6))
    axes.margins(y=0.3)
    axes.legend(ncols=2 if len(series) == 4 else 3, fontsize=8)


def save(path: Path) -> None:
    plt.savefig(path, dpi=90)
