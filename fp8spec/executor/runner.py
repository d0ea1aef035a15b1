"""Running plans on the device: warm-up, graphs, and reading results without blocking the next step."""

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Literal

import numpy as np

from fp8spec.executor.buckets import Buckets, Phase
from fp8spec.executor.prefetch import ExpertPrefetcher
from fp8spec.executor.step import Step
from fp8spec.executor.streams import GpuStream, HostStream
from fp8spec.executor.upload import Uploader, Write
from fp8spec.kernels.protocol import Kernels
from fp8spec.layout import Row
from fp8spec.models.loading import load
from fp8spec.models.transformer import Ranks
from fp8spec.scheduler.costs import Timing
from fp8spec.scheduler.sequence import PlannedRow, StepPlan
from fp8spec.startup.resolve import Setup

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Results:
    rows: list[list[int]]  # the `Row` table
    timing: Timing | None
    logprobs: np.ndarray | None = None  # as in `State`, if any row asked for them
    logprob_ids: np.ndarray | None = None
    logits: np.ndarray | None = None


Order = Write | Phase | Literal["warm up"]


class Runner:
    """All that changes the device is an `Order`, so a rank that executes the same orders holds the same state."""

    def __init__(self, setup: Setup, kernels: Kernels, ranks: Ranks | None = None) -> None:
        config = setup.config
        self.kernels = kernels
        self.limits = limits = setup.limits
        drafter = setup.drafter.build(kernels, limits, setup.target) if setup.drafter else None
        target = load(
            setup.target,
            kernels=kernels,
            pages=limits.pages,
            page_size=limits.page_size,
            fp8_products=config.fp8_attention,
            ranks=ranks,
            slots=limits.sequences,
            window_pages=limits.window_pages,
        )
        prefetcher = None
        if config.speculative.expert_prefetch:
            prefetcher = ExpertPrefetcher(target, limits.max_drafts)
            target = prefetcher.model
        self.step = Step(target, drafter, setup.lookup, setup.allocate_state(kernels.device), prefetcher)
        self.stream = GpuStream(kernels.device) if kernels.device.type == "cuda" else HostStream()
        self.upload = Uploader(self.step.state)
        self.buckets = Buckets(self.step, limits, setup.drafter_traits)
        self.graphs: dict[Phase, Callable[[], None]] = {}
        self.replayed_steps = 0  # those that were graphs from end to end
        self._capturing = not config.enforce_eager
        self._compiled_layers = {index + later for index in setup.target.spec.distinct_layers for later in (0, 1)}
        self._has_stepped = False
        # A head's writing of the last step's context. It opens the next step, so that no token waits for it.
        self._owed: list[Phase] = []

    def warm_up(self) -> None:
        """Compile and capture all that a step can launch. Other ranks find this one's kernels in Triton's cache."""
        log.info("warming up; the first start on a machine compiles the kernels, which takes minutes")
        target = self.step.target
        # Most layers are alike, and whatever this misses is compiled when it first runs.
        layers = [layer for index, layer in enumerate(target.layers) if index in self._compiled_layers]
        short = replace(self.step, target=replace(target, layers=layers), prefetcher=None)
        self.kernels.compile([_work(short, phase) for phase in self.buckets.every_phase()])
        self.announce(["warm up"])
        self.execute("warm up")

    def launch(self, plan: StepPlan) -> Callable[[], Results]:
        """Queue a step. Returns what waits for its results."""
        stream = self.stream
        phases = self.buckets.phases(plan.rows)
        drafting, verify = [*phases.lookup, *phases.draft], phases.verify
        owed, self._owed = self._owed, phases.context

        guided = {index: row for index, row in enumerate(plan.rows) if row.emits and row.sequence.request.constraint}
        opening: list[Order] = [*owed, *self.upload.plan(plan, phases.rows)]
        opening += [self.upload.masks(row.sequence, drafts=[]) for row in guided.values()]
        # Only the host knows what a grammar allows after each draft, so verification must wait for its masks.
        masks_follow = any(row.most_drafts for row in guided.values())
        self.announce([*opening, *drafting] if masks_follow else [*opening, *drafting, verify])

        for order in opening:
            self.execute(order)
        graphs = [self._graph(phase) for phase in phases.all]  # now, or a CPU's recording would be timed
        self.replayed_steps += all(graphs)
        variants = self.kernels.variants
        draft_marks = [stream.mark()]
        for phase in drafting:
            self.execute(phase)
            draft_marks.append(stream.mark())
        verify_start = draft_marks[-1]
        if masks_follow:
            masks = self._masks_after_drafts(guided)
            self.announce([*masks, verify])
            for write in masks:
                self.execute(write)
            verify_start = stream.mark()
        self.execute(verify)
        verify_end = stream.mark()
        wait = self._fetch_results(plan.rows)
        # The first step pays for first touches of memory. That, or a compiler's time, would make drafts look dear.
        steady = self._has_stepped and self.kernels.variants == variants
        self._has_stepped = True

        def results() -> Results:
            table, *extras = wait()
            timing = None
            if steady:
                seconds = [stream.seconds(start, end) for start, end in pairwise(draft_marks)]
                lookup = seconds.pop(0) if phases.lookup else None
                timing = Timing(seconds, stream.seconds(verify_start, verify_end), lookup)
            return Results(table.tolist(), timing, *extras)

        return results

    @contextmanager
    def watched_through(self, kernels: Kernels) -> Iterator[None]:
        """Make the target's calls through `kernels`. A graph would hide them, so there is none meanwhile."""
        before = self.step, self.graphs, self._capturing
        self.step = replace(self.step, target=replace(self.step.target, kernels=kernels))
        self.graphs, self._capturing = {}, False
        try:
            yield
        finally:
            self.step, self.graphs, self._capturing = before

    def announce(self, orders: list[Order]) -> None:
        """Tell the other ranks, if there are any, what this one is about to execute."""

    def execute(self, order: Order) -> None:
        if isinstance(order, Write):
            order.apply(self.step.state, self.stream)
        elif isinstance(order, Phase):
            (self._graph(order) or _work(self.step, order))()
        else:
            self._run_and_capture_all()

    def _run_and_capture_all(self) -> None:
        """On padding alone. A capture cannot load a kernel or open a link, so every phase runs before any is taken."""
        phases = self.buckets.every_phase()
        self.step.state.rows.zero_()
        for phase in phases:
            _work(self.step, phase)()
        if self.step.target.ranks:
            self.step.target.ranks.drain()
        for phase in phases:
            self._graph(phase)

    def _graph(self, phase: Phase) -> Callable[[], None] | None:
        """A GPU has all its graphs from warm-up. A CPU records one in milliseconds, when it first comes up."""
        if phase not in self.graphs and phase.captured and self._capturing:
            try:
                self.graphs[phase] = self.kernels.capture(_work(self.step, phase))
            except RuntimeError as error:
                log.warning("graph capture failed, so steps run eagerly and more slowly: %s", error)
                self._capturing = False
        return self.graphs.get(phase)

    def _masks_after_drafts(self, guided: dict[int, PlannedRow]) -> list[Write]:
        """Waits for the drafts of these rows, which are given by their index in the step."""
        (table,) = self.stream.fetch([self.step.state.rows[: max(guided) + 1]])()
        masks = []
        for index, row in guided.items():
            drafts = table[index, Row.DRAFTS : Row.DRAFTS + table[index, Row.SUBMITTED]]
            masks.append(self.upload.masks(row.sequence, drafts.tolist()))
        return masks

    def _fetch_results(self, rows: list[PlannedRow]) -> Callable[[], list[np.ndarray]]:
        state = self.step.state
        wanted = [state.rows[: len(rows)]]
        if any(row.sequence.needs_logits for row in rows):
            samples = sum(row.samples + row.most_drafts for row in rows)
            wanted += [state.logprobs[:samples], state.logprob_ids[:samples]]
            if any(row.sequence.request.keep_logits for row in rows):
                wanted.append(state.logits[:samples])
        return self.stream.fetch(wanted)


def _work(step: Step, phase: Phase) -> Callable[[], None]:
    return partial(getattr(step, phase.name), phase.shape)
