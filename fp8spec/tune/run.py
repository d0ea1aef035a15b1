"""Tuning each shape of a model, and storing its tiles as soon as they are found."""

import statistics
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
import triton

from fp8spec.doctor.variants import PAGE_SIZE, one_layer
from fp8spec.kernels.formats import WeightFormat
from fp8spec.kernels.gpu import compute_units, gpu_target
from fp8spec.kernels.triton.backend import TritonKernels
from fp8spec.kernels.triton.tiles import FIELDS, Table, Tile, tuned_path
from fp8spec.microbench.bandwidth import sweeper, time_once
from fp8spec.models.transformer import Model
from fp8spec.tune.problems import Workload, jobs
from fp8spec.tune.search import Compile, Timer, Vet, compile_together, keeps_rules, search

_REPEATS = 15


def tune_this_gpu(
    configs: list[dict[str, Any]], weights: WeightFormat, fp8_head: bool, fp8_attention: bool, ranks: int
) -> None:
    # With the built-in tiles alone, since theirs are the bits to keep.
    kernels, workload = TritonKernels(gpu_target(), "cuda", units=compute_units()), Workload()
    if (path := tuned_path(kernels.gpu)).exists():
        Table.read(path)  # a damaged one is named now, and not after minutes of timing
    path.parent.mkdir(parents=True, exist_ok=True)
    card = f"{torch.cuda.get_device_name()}, Triton {triton.__version__}"
    sweep = sweeper(kernels)

    def timer(work: Callable[[], None]) -> float:
        return statistics.median(time_once(kernels, work, before=sweep) for _ in range(_REPEATS))

    vet, compile = partial(keeps_rules, kernels.target), partial(compile_together, kernels.target)
    for config in configs:
        model = model_to_tune(
            config, kernels, workload, weights, fp8_head=fp8_head, fp8_products=fp8_attention, ranks=ranks
        )
        for kernel, shape, tiles in tune(model, kernels, workload, timer, vet, compile):
            store(kernels, card, kernel, shape, tiles)
            print(f"{kernel} {shape}: {len(tiles)} tiles", flush=True)
    print(f"Wrote {path}")


def model_to_tune(
    config: dict[str, Any], kernels: TritonKernels, workload: Workload, weights: WeightFormat, **options: Any
) -> Model:
    """A quantized checkpoint keeps its own formats.

    Centring brings a bias, which takes registers. A tile that has room for it serves without it too.
    """
    pages, longest = workload.sequences * workload.context // PAGE_SIZE, max(workload.context, workload.prompt) + 1
    format = None if config.get("quantization_config") else weights
    return one_layer(config, kernels, pages, weights=format, centred=True, max_len=longest, **options)


def tune(
    model: Model, kernels: TritonKernels, workload: Workload, timer: Timer, vet: Vet, compile: Compile
) -> Iterator[tuple[str, str, list[Tile]]]:
    """The kernel, the name and the best tiles of each of the model's shapes."""
    for job in jobs(model, kernels, workload):
        problems = [(job.pose(tile.up_to), tile) for tile in job.tiles]
        tiles = [search(problem, kernels, tile, timer, vet, compile) for problem, tile in problems]
        yield job.kernel, job.shape, tiles


def store(kernels: TritonKernels, card: str, kernel: str, shape: str, tiles: list[Tile]) -> None:
    """The user's table holds only what was tuned, so every other shape follows the built-in tiles of a new release."""
    path = tuned_path(kernels.gpu)
    table = Table.read(path) if path.exists() else Table(None, {name: {} for name in FIELDS})
    table.kernels[kernel][shape] = tiles
    path.parent.mkdir(parents=True, exist_ok=True)
    replace(table, tuned_on=card).write(path)
