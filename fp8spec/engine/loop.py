"""The loop: plan a step, launch it, and commit a finished one."""

import logging
import random
from collections import deque
from collections.abc import Callable

from fp8spec.config import EngineConfig
from fp8spec.engine.validation import Validator
from fp8spec.errors import Fp8SpecError, RequestError
from fp8spec.executor.runner import Results, Runner
from fp8spec.kernels.protocol import Kernels
from fp8spec.kernels.select import select_kernels
from fp8spec.layout import Fault, Row
from fp8spec.parallel.leader import Leader
from fp8spec.request import Request, Stats, TokenLogprobs, Update, sampling_defaults
from fp8spec.scheduler.draft_length import AdaptiveLength, DraftLength, FixedLength
from fp8spec.scheduler.scheduler import Scheduler
from fp8spec.scheduler.sequence import PlannedRow, Sequence, StepPlan
from fp8spec.startup.memory import Device
from fp8spec.startup.resolve import Setup, resolve
from fp8spec.text.detokenizer import Detokenizer

log = logging.getLogger(__name__)


class Engine:
    """Not thread-safe, but for `check` and reading `stats` and `lost`."""

    def __init__(self, config: EngineConfig, kernels: Kernels | None = None) -> None:
        self.kernels = kernels = kernels or select_kernels(config.backend, config.dtype)
        self.setup = setup = resolve(config, Device.measure(kernels.device), support=kernels.support)
        log.info("back end: %s, FP8 format %s\n%s", kernels.name, kernels.fp8.name, setup)
        self.runner = Leader(setup, kernels) if setup.target.ranks > 1 else Runner(setup, kernels)
        gpu = kernels.device.type == "cuda"
        if gpu:  # a CPU records a shape in milliseconds, when it first comes up
            self.runner.warm_up()

        self.tokenizer = setup.tokenizer
        self.memory = setup.memory
        self.max_model_len = setup.limits.max_len
        self.vocab_size = setup.target.vocab
        self.eos_ids = _eos_ids(setup)
        self.sampling_defaults, problems = sampling_defaults(setup.generation)
        for problem in problems:
            log.warning("generation_config.json has a default that is not used: %s", problem)

        self.stats = Stats.for_drafters(setup.methods, setup.limits.max_drafts)
        self.scheduler = Scheduler(
            setup.limits,
            setup.drafter_traits,
            setup.lookup,
            _draft_length(setup),
            setup.prefix_caching,
            self.stats,
        )
        self._validator = Validator(setup, self.eos_ids)
        self._overlap = gpu if config.async_scheduling is None else config.async_scheduling
        self._seeds = random.Random(config.seed)
        self._requests: dict[str, tuple[Sequence, Detokenizer]] = {}
        self._clipped = [0] * setup.limits.sequences  # by slot, as last read
        self._in_flight: deque[tuple[StepPlan, Callable[[], Results]]] = deque()

    @property
    def busy(self) -> bool:
        return bool(self._requests)

    @property
    def lost(self) -> str | None:
        """Why the ranks of this engine have ended, if they have. It shows while the engine is idle too."""
        return self.runner.group.lost if isinstance(self.runner, Leader) else None

    def check(self, request: Request) -> None:
        self._validator.sequence(request)

    def add(self, request: Request) -> None:
        if request.id in self._requests:
            raise RequestError(f"request {request.id!r} is already running")
        sequence = self._validator.sequence(request)
        params = request.params
        sequence.seed = self._seeds.getrandbits(64) if params.seed is None else int(params.seed) % 2**64
        detokenizer = Detokenizer(request, self.tokenizer, self.eos_ids, sequence.limit - len(request.prompt))
        self._requests[request.id] = sequence, detokenizer
        self.scheduler.add(sequence)
        self.stats.waiting += 1

    def abort(self, request_id: str) -> None:
        """Free a request's slot and pages. It gets no further update. An unknown id is ignored."""
        if request_id in self._requests:
            self._remove(request_id)
            self.scheduler.update_gauges()

    def step(self) -> list[Update]:
        """With overlap, one step stays in flight, so the updates are those of the step before."""
        # A grammar's next mask needs the last token.
        overlap = self._overlap and not any(sequence.request.constraint for sequence in self.scheduler.running)
        launched = False
        if overlap or not self._in_flight:
            plan = self.scheduler.plan()
            if plan.rows:
                self._in_flight.append((plan, self.runner.launch(plan)))
                launched = True
        updates = []
        keep_in_flight = 1 if overlap and launched else 0
        if len(self._in_flight) > keep_in_flight:
            plan, wait = self._in_flight.popleft()
            updates = self._commit(plan, wait())
        self.scheduler.update_gauges()
        return updates

    def _commit(self, plan: StepPlan, results: Results) -> list[Update]:
        self.scheduler.observe(plan, results.rows, results.timing)
        self.stats.steps += 1
        for sequence in plan.admitted:
            self._clipped[sequence.slot] = 0
        updates = []
        for row, result in zip(plan.rows, results.rows, strict=True):
            if row.void:
                continue
            update = Update(row.sequence.request.id, cached_tokens=row.sequence.prefix_hit_tokens or 0)
            if not result[Row.FAULT]:
                self._take_prompt_logprobs(row, result, results, update)
            redraw = self._take_tokens(row, result, results, update)
            if not update.error:  # pages with NaN must not reach the prefix cache
                self.scheduler.commit(row, len(update.tokens), result[Row.DRAFT_CACHED])
            if redraw:
                self._take_forced_tokens(row.sequence, update)
            self._count(row.sequence, result, update)
            if update.finish_reason:
                self._remove(update.id)
            elif redraw:
                self.scheduler.requeue(row.sequence)
            if update.tokens or update.prompt_logprobs or update.finish_reason:
                updates.append(update)
        return updates

    def _take_prompt_logprobs(self, row: PlannedRow, result: list[int], results: Results, update: Update) -> None:
        count = row.samples - 1 if row.emits else row.samples  # the last sample of a prefill draws a new token
        if not count:
            return
        sequence = row.sequence
        request = sequence.request
        start = result[Row.SAMPLE_START]
        first_unscored = len(request.prompt) - sequence.unscored
        tokens = request.prompt[first_unscored : first_unscored + count]
        top = request.params.prompt_logprobs or 0
        update.prompt_logprobs = [_logprobs(results, start + i, token, top) for i, token in enumerate(tokens)]
        if request.keep_logits and results.logits is not None:
            update.prompt_logits = results.logits[start : start + count]
        sequence.unscored -= count

    def _take_tokens(self, row: PlannedRow, result: list[int], results: Results, update: Update) -> bool:
        """Returns True if it stopped short of what the device has taken, so that the sequence must be loaded anew.

        That happens when the grammar refuses a token, and when the reasoning's budget is used up.
        """
        request = row.sequence.request
        constraint = request.constraint
        sequence, detokenizer = self._requests[request.id]
        emitted = result[Row.TOKENS : Row.TOKENS + result[Row.EMITTED]]
        if request.params.max_tokens == 0:
            emitted = []
            update.finish_reason = "length" if row.emits and not result[Row.FAULT] else None
        for i, token in enumerate(emitted):
            may_stop = constraint is None or constraint.may_end
            if constraint and not constraint.advance(token):
                return True
            sequence.tokens.append(token)
            if request.mark_drafted:
                update.drafted.append(i < len(emitted) - 1)  # a run ends with a token of the target's own
            if request.params.logprobs is not None:
                sample = result[Row.SAMPLE_START] + row.samples - 1 + i
                update.logprobs.append(_logprobs(results, sample, token, request.params.logprobs, detokenizer.length))
            detokenizer.push(token, update, may_stop)
            if update.finish_reason:
                break
            if detokenizer.forced_tokens():
                return True
        # Tokens before a fault still count, and may end the request before it gets that far.
        if result[Row.FAULT] and not update.finish_reason:
            update.error = _error(Fault(result[Row.FAULT]), request)
        elif constraint and update.finish_reason == "stop":
            update.error = constraint.check(detokenizer.cut)
        if update.error:
            update.finish_reason = "error"
        return False

    def _take_forced_tokens(self, sequence: Sequence, update: Update) -> None:
        request = sequence.request
        _, detokenizer = self._requests[request.id]
        for token in detokenizer.forced_tokens():
            if request.constraint:
                request.constraint.advance(token)
            sequence.tokens.append(token)
            update.drafted += [False] * request.mark_drafted
            detokenizer.push(token, update)
            if update.finish_reason:
                break

    def _count(self, sequence: Sequence, result: list[int], update: Update) -> None:
        stats = self.stats
        stats.generation_tokens += len(update.tokens)
        stats.clipped_values += max(result[Row.CLIPPED] - self._clipped[sequence.slot], 0)
        self._clipped[sequence.slot] = result[Row.CLIPPED]

    def _remove(self, request_id: str) -> None:
        sequence, _ = self._requests.pop(request_id)
        self.scheduler.finish(sequence)
        if sequence.request.constraint:
            sequence.request.constraint.release()


def _draft_length(setup: Setup) -> DraftLength:
    drafter = setup.drafter_traits
    copies = setup.limits.max_drafts if setup.lookup else 0
    if setup.config.speculative.adaptive and setup.methods:
        return AdaptiveLength(drafter, copies, setup.target.spec.sparsity)
    return FixedLength(drafter.most_drafts if drafter else 0, copies)


def _eos_ids(setup: Setup) -> set[int]:
    listed = setup.generation.get("eos_token_id")
    tokens = list(listed) if isinstance(listed, list) else [listed]
    if setup.tokenizer:
        tokens.append(setup.tokenizer.hf.eos_token_id)
    return {token for token in tokens if token is not None and 0 <= token < setup.target.vocab}


def _error(fault: Fault, request: Request) -> Fp8SpecError:
    if fault == Fault.NOT_FINITE:
        return Fp8SpecError("the model produced NaN or infinity for this request; its weights or scales may be damaged")
    cause = request.constraint.failure() if request.constraint else None
    return cause or RequestError("the sampling options and constraints of this request leave no token to choose")


def _logprobs(results: Results, sample: int, token: int, top: int, offset: int = 0) -> TokenLogprobs:
    assert results.logprobs is not None and results.logprob_ids is not None
    # Column 0 is the token's own logprob and rank, and the top tokens follow.
    values = results.logprobs[sample, : 1 + top].tolist()
    ids = results.logprob_ids[sample, : 1 + top].tolist()
    return TokenLogprobs(token, values[0], ids[0], list(zip(ids[1:], values[1:], strict=True)), offset)
