"""A loaded model in the middle of decoding, and a stopwatch for it."""

import statistics
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Literal

import torch

from fp8spec.config import EngineConfig, SpeculativeConfig
from fp8spec.drafters.select import select_drafter
from fp8spec.executor.runner import Runner
from fp8spec.executor.step import Step
from fp8spec.kernels.protocol import Kernels
from fp8spec.layout import MAX_DRAFTS, NO_LIMIT, DrafterTraits, Policy, Row, Sampling, Shape, Slot
from fp8spec.microbench.bandwidth import sweeper, time_once
from fp8spec.models.blocks.delta import DeltaNet
from fp8spec.models.config import read_config
from fp8spec.models.shapes import NAMED
from fp8spec.models.transformer import Model
from fp8spec.startup.memory import Device
from fp8spec.startup.resolve import resolve
from fp8spec.utils.arithmetic import ceil_div

_REPEATS, _ENOUGH_SECONDS = 9, 1.0


def quantization(model: str) -> Literal["auto", "fp8"]:
    """A quantized checkpoint is timed in its own formats, and any other model in FP8."""
    return "auto" if (NAMED.get(model) or read_config(Path(model))).get("quantization_config") else "fp8"


def speculation(draft: str | None) -> SpeculativeConfig:
    return SpeculativeConfig(model=draft, quantization=quantization(draft) if draft else "auto")


def _fill_caches(model: Model) -> None:
    for attention in model.attentions:
        attention.cache.view(torch.uint8).fill_(0x28)  # a small number in every type
    for rule in (layer.mixer.rule for layer in model.layers if isinstance(layer.mixer, DeltaNet)):
        for memory in (rule.states, rule.pending, rule.recent):
            memory.zero_()
        rule.held.fill_(NO_LIMIT)  # so that there is nothing to replay


class Rig:
    """Models are loaded as `serve` would load them, with dummy weights. No prompt is run to fill the caches."""

    def __init__(self, kernels: Kernels, model: str, draft: str | None, rows: int, context: int) -> None:
        self.kernels, self.context = kernels, context
        page_size, length = 64 if kernels.device.type == "cuda" else 16, context + MAX_DRAFTS + 2
        pages = rows * ceil_div(length, page_size)
        config = EngineConfig(
            model,
            load_format="dummy",
            quantization=quantization(model),
            max_model_len=length,
            max_num_seqs=rows,
            max_num_batched_tokens=rows * (MAX_DRAFTS + 1),
            block_size=page_size,
            num_gpu_blocks_override=pages,
            disable_hybrid_kv_cache_manager=True,  # one table of pages is posed
            speculative=speculation(draft),
        )
        self.setup = resolve(config, Device.measure(kernels.device), support=kernels.support)
        self.step = Runner(self.setup, kernels).step
        self._sweep = sweeper(kernels)
        state = self.step.state
        state.pages.copy_(torch.arange(pages).view(rows, -1))
        state.tokens.random_(self.setup.target.vocab)
        state.sampling_options[:, Sampling.TEMPERATURE] = 1
        state.policy[Policy.ACCEPTANCE] = 1  # with thresholds of 0, every draft is kept
        _fill_caches(self.step.target)
        self._slots, self._rows = state.slots.clone(), state.rows.clone()

    def drafting(self, drafts: int) -> tuple[Step, DrafterTraits]:
        """With the drafter as `--spec-tokens` would load it, since that sets the width of a block."""
        setup = self.setup
        assert setup.draft
        options = replace(setup.config.speculative, num_speculative_tokens=drafts)
        spec = select_drafter(replace(setup.config, speculative=options), setup.draft)
        drafter = spec.build(self.kernels, setup.limits, setup.target)
        _fill_caches(drafter.model)
        return replace(self.step, drafter=drafter), spec.traits

    def decode(self, rows: int, drafted: int = 0, room: int = 0) -> Shape:
        """Pose rows that feed one token, with drafts to verify or room to make them."""
        self._pose(rows, self.context, 1, drafted, room)
        return Shape(rows, rows * (1 + drafted), rows * (1 + drafted), 1 + drafted)

    def prompt(self) -> Shape:
        """Pose one row that feeds a whole context."""
        self._pose(1, 0, self.context, 0, 0)
        return Shape(1, self.context, 1, self.context)

    def time(self, work: Callable[[], object]) -> float:
        """Median seconds of a recorded call, each from the posed state and with cold caches."""
        self._restore()
        work()
        return self._median(self.kernels.capture(work))  # type: ignore[arg-type]

    def time_torch(self, work: Callable[[], object]) -> float:
        """Only a GPU's graphs can record torch's own operations."""
        if self.kernels.device.type == "cuda":
            # hipBLASLt makes a handle for each stream on first use, which it cannot do during a capture.
            with torch.cuda.stream(torch.cuda.graph(torch.cuda.CUDAGraph()).capture_stream):
                work()
            torch.cuda.synchronize()
            return self.time(work)
        work()
        return self._median(work)

    def _pose(self, rows: int, cached: int, feed: int, drafted: int, room: int) -> None:
        slot = {Slot.LENGTH: cached + feed, Slot.PROMPT: cached + feed, Slot.LIMIT: self.setup.limits.max_len}
        for column, value in (slot | {Slot.CACHED: cached, Slot.DRAFT_CACHED: cached}).items():
            self._slots[:, column] = value
        self._rows.zero_()
        self._rows[:rows, Row.SLOT] = torch.arange(rows)
        row = {Row.FEED: feed, Row.SAMPLES: 1, Row.DRAFT_FEED: feed, Row.DRAFTS_LEFT: room}
        for field, value in (row | {Row.PROPOSED: drafted, Row.SUBMITTED: drafted}).items():
            self._rows[:rows, field] = value
        self._restore()

    def _restore(self) -> None:
        self.step.state.slots.copy_(self._slots)
        self.step.state.rows.copy_(self._rows)

    def _median(self, work: Callable[[], object]) -> float:
        def prepare() -> None:
            self._restore()
            self._sweep()

        times: list[float] = []
        while len(times) < _REPEATS and sum(times) < _ENOUGH_SECONDS:
            times.append(time_once(self.kernels, work, prepare))
        return statistics.median(times)
