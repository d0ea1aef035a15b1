"""Running plans on the device: shapes, graphs, and reading results without blocking the next step."""

import logging
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import product

import numpy as np

from fp8spec.decode.prefetch import ExpertPrefetcher
from fp8spec.decode.step import Drafter, ModelDrafter, NgramDrafter, Step
from fp8spec.decode.streams import GpuStream, HostStream
from fp8spec.decode.upload import Uploader
from fp8spec.kernels.protocol import Kernels
from fp8spec.models.loading import load
from fp8spec.plan import MAX_DRAFTS, Row, Shape, StepShape
from fp8spec.scheduler.draft_length import Timing
from fp8spec.scheduler.sequence import Plan
from fp8spec.setup import Setup

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Results:
    rows: list[list[int]]  # the `Row` table
    timing: Timing | None
    logprobs: np.ndarray | None = None  # as in `State`, if any row asked for them
    logprob_ids: np.ndarray | None = None
    logits: np.ndarray | None = None


class Runner:
    def __init__(self, setup: Setup, kernels: Kernels) -> None:
        config, limits = setup.config, setup.limits
        self.kernels, self.limits = kernels, limits
        load_model = partial(load, kernels=kernels, pages=limits.pages, page_size=limits.page_size)
        drafter: Drafter | None = None
        if setup.draft:
            drafter = ModelDrafter(load_model(setup.draft, fp8_products=config.fp8_attention), limits.draft_len)
        elif setup.method == "ngram":
            drafter = NgramDrafter(kernels, config.speculative.prompt_lookup_min, config.speculative.prompt_lookup_max)
        target = load_model(setup.target, fp8_products=config.fp8_attention)
        prefetcher = ExpertPrefetcher(target) if config.speculative.expert_prefetch else None
        state = setup.allocate_state(kernels.device)
        self.step = Step(prefetcher.model if prefetcher else target, drafter, state, prefetcher)
        self.stream = GpuStream(kernels.device) if kernels.device.type == "cuda" else HostStream()
        self.upload = Uploader(self.step.state, self.stream, limits.page_size)
        # Kernels skip dead lines, so padding is nearly free. But tiles are chosen by the bounds, so keep those close.
        self._row_buckets = sorted({min(2**i, limits.sequences) for i in range(20)})
        self._draft_buckets = sorted({min(k, limits.drafts) for k in (0, 1, 2, 3, 5, 8, MAX_DRAFTS)})
        self.graphs: dict[tuple[str, StepShape], Callable[[], None]] = {}
        self._capturing = not config.enforce_eager

    def warm_up(self) -> None:
        """Compile and capture every decode shape on padding alone, the largest first: the rest fit its memory."""
        for rows, drafts, stored in product(self._row_buckets[::-1], self._draft_buckets[::-1], (True, False)):
            if stored and drafts == self.limits.drafts:
                log.info("warming up for %d rows; the first start on a machine also compiles the kernels", rows)
            shape = self._decode_shape(rows, drafts, stored)
            self.upload.plan(Plan(), shape.target.rows)
            if self.step.drafter:
                self._run(self.step.draft, shape, True)
            self._run(self.step.verify, shape, True)
        self.upload.plan(Plan(), 1)  # prompts get no graphs, but their kernels should not compile during a request
        for tokens, stored in product({min(2**i, self.limits.tokens) for i in range(4, 20)}, (True, False)):
            prompt = Shape(1, tokens, 1, tokens, stored)
            self.step.draft(shape := StepShape(prompt, prompt, 0))
            self.step.verify(shape)

    def launch(self, plan: Plan) -> Callable[[], Results]:
        """Queue a step. Returns what waits for its results."""
        rows, state, stream = plan.rows, self.step.state, self.stream
        exact, bucket = self._shapes(plan)
        shape = bucket or exact
        catching_up = exact.draft is not None and exact.draft.longest > 2
        self.upload.plan(plan, shape.target.rows)
        guided = [(i, row.sequence) for i, row in enumerate(rows) if row.emits and row.sequence.request.constraint]
        for _, sequence in guided:
            self.upload.masks(sequence, [])
        start = stream.mark()
        drafting = any(row.draft_feed or row.drafts for row in rows)
        steady = not drafting or self._run(
            self.step.draft, exact if catching_up else shape, bool(bucket) and not catching_up
        )
        drafted = stream.mark()
        if guided and shape.drafts:  # only the host knows what may follow each draft
            (table,) = stream.fetch([state.rows[: len(rows)]])()
            for i, sequence in guided:
                self.upload.masks(sequence, table[i, Row.DRAFTS : Row.DRAFTS + table[i, Row.DRAFTED]].tolist())
        masked = stream.mark()
        steady &= self._run(self.step.verify, shape, bool(bucket))
        end = stream.mark()

        wanted, samples = [state.rows[: len(rows)]], sum(row.samples + row.drafts for row in rows)
        if shape.target.stored:
            wanted += [state.logprobs[:samples], state.logprob_ids[:samples]]
            wanted += [state.logits[:samples]] * any(row.sequence.request.keep_logits for row in rows)
        wait = stream.fetch(wanted)

        def results() -> Results:
            table, *extras = wait()
            timing = Timing(stream.seconds(start, drafted), stream.seconds(masked, end)) if steady else None
            return Results(table.tolist(), timing, *extras)

        return results

    def _shapes(self, plan: Plan) -> tuple[StepShape, StepShape | None]:
        """The exact bounds of a step, and the bucket that covers its verification if it only decodes."""
        rows = plan.rows
        drafts, draft_feed = max(row.drafts for row in rows), max(row.draft_feed for row in rows)
        stored = any(row.sequence.stored for row in rows)
        lengths = [row.feed + row.drafts for row in rows]
        samples = max(sum(row.samples + row.drafts for row in rows), 1)
        draft = Shape(len(rows), sum(row.draft_feed for row in rows), len(rows), draft_feed, stored)
        target = Shape(len(rows), sum(lengths), samples, max(lengths), stored)
        bucket = self._decode_shape(len(rows), drafts, stored) if all(row.decodes for row in rows) else None
        return StepShape(target, draft if draft_feed else None, drafts), bucket

    def _decode_shape(self, rows: int, drafts: int, stored: bool) -> StepShape:
        rows = next(bucket for bucket in self._row_buckets if bucket >= rows)
        drafts = next(bucket for bucket in self._draft_buckets if bucket >= drafts)
        tokens = min(rows * (drafts + 1), self.limits.samples)
        draft = Shape(rows, 2 * rows, rows, 2, stored) if self.limits.draft_len else None
        return StepShape(Shape(rows, tokens, tokens, drafts + 1, stored), draft, drafts)

    def _run(self, phase: Callable[[StepShape], None], shape: StepShape, regular: bool) -> bool:
        """Replay the phase if it has a graph; else run it, then capture it. Returns False if that took extra time."""
        if replay := self.graphs.get((phase.__name__, shape)):
            replay()
            return True
        phase(shape)
        if not (regular and self._capturing):
            return True
        try:
            self.graphs[phase.__name__, shape] = self.kernels.capture(partial(phase, shape))
        except RuntimeError as error:
            log.warning("graph capture failed, so steps run eagerly and more slowly: %s", error)
            self._capturing = False
        return False
