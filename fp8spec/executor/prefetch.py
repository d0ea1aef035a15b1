"""Speculative expert prefetch: while the drafter works, read the experts that verification will probably need.

A token is guessed to go where the same token went last time. Nothing here is read by a pass, so output cannot change.
"""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from fp8spec.kernels.tensors import State
from fp8spec.layout import Row, Slot
from fp8spec.models.blocks.moe import Moe
from fp8spec.models.transformer import Model

_CACHE_LINE = 64  # bytes; reading one brings them all into the cache
_CPU_CACHE = 32 << 20  # a typical last level
_INFINITY_CACHE = 256 << 20  # of an MI300X


def _last_level_cache(device: torch.device) -> int:
    if device.type != "cuda":
        return _CPU_CACHE
    return _INFINITY_CACHE if torch.version.hip else torch.cuda.get_device_properties(device).L2_cache_size


class ExpertPrefetcher:
    def __init__(self, model: Model, max_drafts: int) -> None:
        """Run `self.model` in place of `model`: its routers note their choices."""
        self._longest_run = max_drafts + 1
        self._device = device = model.kernels.device
        self._layers = model.moe_blocks
        self._top_k = max(moe.router.top_k for moe in model.moe_blocks)
        shape = len(self._layers), model.embedding.outputs, self._top_k
        self._recent = torch.zeros(shape, dtype=torch.int16, device=device)
        tables = iter(self._recent)
        layers = list(model.layers)
        for index, layer in enumerate(layers):
            if isinstance(layer.feed_forward, Moe):
                router = replace(layer.feed_forward.router, recent=next(tables))
                layers[index] = replace(layer, feed_forward=replace(layer.feed_forward, router=router))
        self.model = replace(model, layers=layers)
        self._stream = torch.cuda.Stream(device) if device.type == "cuda" else None
        self._forked = False
        self._thread = ThreadPoolExecutor(1, "expert-prefetch")
        self._running: Future[object] | None = None
        self._cache_bytes = _last_level_cache(device)

    def predict(self, state: State, rows: int, index: int) -> Tensor:
        """[layers, rows * top_k] experts for each row's token at `index` of its run, where 0 is its last known one."""
        table = state.rows[:rows]
        slots = table[:, Row.SLOT]
        positions = state.slots[slots, Slot.LENGTH] - 1 + table[:, Row.SUBMITTED].clamp(max=index)
        # The step does not wait for this, so what it reads may be half written, or padding.
        tokens = state.tokens[slots, positions.clamp(0, state.tokens.shape[1] - 1)]
        return self._recent[:, tokens.clamp(0, self._recent.shape[1] - 1)].flatten(1).int()

    def start(self, state: State, rows: int, index: int) -> None:
        """The longest run may fill half the cache. That is seldom more than the start of the first layer's experts."""
        guesses = rows * self._longest_run * self._top_k
        warm = partial(self._warm, state, rows, index, budget=self._cache_bytes // 2 // guesses)
        self.model.kernels.enqueue(partial(self._aside, warm))

    def finish(self) -> None:
        """Join the side stream, since a captured graph must end on one stream."""
        if self._stream and self._forked:
            torch.cuda.current_stream(self._device).wait_stream(self._stream)
        self._forked = False

    def _aside(self, work: Callable[[], object]) -> None:
        if self._stream:
            self._forked = True
            self._stream.wait_stream(torch.cuda.current_stream(self._device))
            with torch.cuda.stream(self._stream):
                work()
        elif self._running is None or self._running.done():  # a guess that has to queue would come too late
            if self._running:
                self._running.result()  # raises what it raised
            self._running = self._thread.submit(work)

    def _warm(self, state: State, rows: int, index: int, budget: int) -> list[Tensor]:
        """Read `budget` bytes for each guess, in the order in which the pass will. Returns the bytes it touched."""
        touched: list[Tensor] = []
        for layer, experts in zip(self._layers, self.predict(state, rows, index), strict=True):
            for weight in (layer.gate_up, layer.down):
                if budget <= 0:
                    return touched
                stack = weight.values.view(torch.uint8).view(weight.experts, -1)
                own = (experts - layer.first_expert).clamp(0, weight.experts - 1)  # another rank may hold it
                touched.append(stack[:, :budget:_CACHE_LINE][own])
                budget -= stack.shape[1]
        return touched
