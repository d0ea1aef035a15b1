"""What the tuner times: one kernel of a model's layer, on random inputs of each size that a tile serves."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

from fp8spec.doctor.variants import PAGE_SIZE, Launch, Recorder, allocate_state
from fp8spec.kernels import formats
from fp8spec.kernels.tensors import Activations, Attention, Batch, Items, Router, State, Weight
from fp8spec.kernels.triton.backend import TritonKernels
from fp8spec.kernels.triton.launch.base import weight_key
from fp8spec.kernels.triton.launch.mixers import attention_key
from fp8spec.kernels.triton.tiles import MOST_SPLIT_ROWS, Tile
from fp8spec.layout import Item, Row, Sampling, Shape, Slot
from fp8spec.models.transformer import Model
from fp8spec.utils.arithmetic import ceil_div


@dataclass(frozen=True)
class Workload:
    sequences: int = 32  # that decode together, for attention
    context: int = 4096
    prompt: int = 4096  # tokens of a pass that is beyond every `up_to`


@dataclass(frozen=True)
class Problem:
    """One kernel on fixed inputs. `call` goes through the back end, so its launches are those of a real step."""

    kernel: str
    call: Callable[[TritonKernels], object]

    def launches(self, kernels: TritonKernels, tile: Tile) -> list[Launch]:
        recorder = Recorder()
        trial = TritonKernels(kernels.target, kernels.device, recorder, kernels.gpu.units)
        trial.table.kernels[self.kernel] = {"default": [replace(tile, up_to=None)]}
        self.call(trial)
        return [x for x in recorder if x.name in (self.kernel, "merge", "grouped")]  # none that commits tokens

    def result(self, launches: list[Launch]) -> Tensor:
        """The output as bytes, before any rounding that could hide a difference."""
        run(launches)
        arguments = launches[-1].arguments
        if self.kernel == "linear":
            return sum(arguments["out"][1:], arguments["out"][0]).view(torch.uint8)
        outputs = (
            (arguments["tile_scores"], arguments["tile_tokens"]) if self.kernel == "head" else arguments["out"][:2]
        )
        return torch.cat([output.flatten().view(torch.uint8) for output in outputs if output is not None])


@dataclass(frozen=True)
class Job:
    kernel: str
    shape: str
    tiles: list[Tile]  # to start from
    pose: Callable[[int | None], Problem]  # for a tile's `up_to`


def jobs(model: Model, kernels: TritonKernels, workload: Workload) -> list[Job]:
    state = allocate_state(model, workload.sequences, 1)
    for attention in model.attentions:
        attention.cache.copy_(torch.randn(attention.cache.shape, device=kernels.device))
    moes = {id(weight): moe for moe in model.moe_blocks for weight in (moe.gate_up, moe.down)}

    def product(kernel: str, weight: Weight, rows: int | None) -> Problem:
        if moe := moes.get(id(weight)):
            return through_experts(kernels, moe.router, weight, weight is moe.down, rows, workload)
        tokens = rows or workload.prompt
        batch, x = _arrange(kernels, state, 1, tokens, tokens), _activations(weight, tokens)
        if kernel == "head":
            return Problem(kernel, lambda trial: trial.sample(x, weight, state, batch))
        return Problem(kernel, lambda trial: trial.linear(x, weight, batch.tokens))

    def attend(layer: Attention, pairs: int | None) -> Problem:
        group, into = layer.heads // layer.kv_heads, Weight.taking(layer.heads * layer.head_size)
        rows, tokens = (workload.sequences, max(pairs // group, 1)) if pairs else (1, workload.prompt)
        batch = _arrange(kernels, state, rows, tokens, workload.context)
        q = torch.randn(rows * tokens, layer.heads * layer.key_size, device=kernels.device).bfloat16()
        return Problem("attend", lambda trial: trial.attend(q, layer, state, batch, into))

    def tiles(kernel: str, weight: Weight) -> list[Tile]:
        listed = kernels.table.tiles(kernel, weight_key(weight))
        if kernel == "head" or weight.experts > 1:
            return listed
        # A tuned list is taken as it is, so it needs its own tile for the most rows that may split.
        bounds = sorted({tile.up_to for tile in listed if tile.up_to} | {min(MOST_SPLIT_ROWS, workload.prompt // 2)})
        return [replace(kernels.linear_tile(weight, rows or workload.prompt), up_to=rows) for rows in (*bounds, None)]

    products = [
        *(("linear", weight) for layer in model.layers for weight in layer.matrices.values()),
        ("head", model.lm_head),
    ]
    distinct = {(kernel, weight_key(weight)): weight for kernel, weight in products}
    found = [Job(name, key, tiles(name, w), partial(product, name, w)) for (name, key), w in distinct.items()]
    layers = {attention_key(layer): layer for layer in model.attentions}
    return found + [
        Job("attend", key, kernels.table.tiles("attend", key), partial(attend, x)) for key, x in layers.items()
    ]


def through_experts(
    kernels: TritonKernels, router: Router, weight: Weight, down: bool, rows: int | None, workload: Workload
) -> Problem:
    """Even routing, of the most tokens for which the back end would pick a tile that serves `rows`."""
    tokens = max(rows, rows * router.experts // (2 * router.top_k)) if rows else workload.prompt
    table = torch.zeros(tokens, Item.WIDTH, dtype=torch.int32, device=kernels.device)
    logits = torch.randn(1, tokens, router.weight.outputs, device=kernels.device)
    routes = kernels.route(logits, router, Items(table, table.new_tensor([tokens]))).within(0, weight.experts)
    x = _activations(weight, tokens * router.top_k if down else tokens)
    return Problem("linear", lambda trial: (trial.experts_down if down else trial.experts_up)(x, weight, routes))


def run(launches: list[Launch]) -> None:
    for launch in launches:
        launch.kernel[launch.grid](**launch.arguments)


def _arrange(kernels: TritonKernels, state: State, rows: int, tokens: int, context: int) -> Batch:
    """Each row feeds the last tokens of its context, and samples after all of them."""
    pages = ceil_div(context, PAGE_SIZE)
    state.pages[:rows, :pages] = torch.arange(rows * pages).view(rows, pages)
    state.tokens.zero_()
    state.sampling_options[:, Sampling.TEMPERATURE] = 1.0
    state.slots[:, Slot.CACHED], state.slots[:, Slot.LENGTH] = context - tokens, context
    state.slots[:, Slot.LIMIT] = context + 1
    state.rows[:, Row.SLOT] = torch.arange(len(state.rows))
    state.rows[:, Row.FEED] = state.rows[:, Row.SAMPLES] = tokens
    return kernels.arrange(state, Shape(rows, rows * tokens, rows * tokens, tokens))


def _activations(weight: Weight, tokens: int) -> Activations:
    values = torch.randn(tokens, weight.inputs, device=weight.values.device)
    shape = weight.format.inputs.scales_shape(tokens, weight.inputs)
    if shape is None:
        return Activations(values.bfloat16())
    if weight.format.int8:
        values, _ = formats.quantize_int8(values)
    return Activations(values.to(weight.values.dtype), torch.rand(shape, device=values.device))
