"""Adaptive draft length for a model, which reports its confidence in each draft."""

from typing import NamedTuple

import numpy as np

from fp8spec.layout import BINS, DrafterTraits, Policy, Row
from fp8spec.request import NoDraft
from fp8spec.scheduler.costs import PROBE_SHARE, PROMISING_ACCEPTANCE, CostCurve, Timing, VerifyCost, caution
from fp8spec.scheduler.sequence import Copying, PlannedRow, Rate, Sequence, StepPlan

# What is assumed before anything is measured.
_FIRST_DRAFTS = 2
_PRIOR_ACCEPTANCE = 0.7
_PRIOR_TRIALS = 2
_PRIOR_BY_CONFIDENCE = 0.3 + 0.68 * (np.arange(BINS) + 0.5) / BINS  # from 0.3 to 0.98
_PRIOR_BIN_TRIALS = 4

# The share of its evidence that each estimate keeps from one step to the next.
_OVERALL_MEMORY = 0.97
_REQUEST_MEMORY = 0.95
_FREQUENCY_MEMORY = 0.998
_OUTPUT_MEMORY = 0.8  # from one request to the next
_MOST_BIN_TRIALS = 200  # a confidence bin stands for no more, so that it can still move
_IDLE_PASS_GAIN = 0.1

_OWN_EVIDENCE = 8.0  # trials after which a request's own acceptance counts as much as everyone's
_HORIZON = 256  # the most tokens over which a catch-up may pay, since a request may end long before its limit
_COPY_EVIDENCE = 16.0  # tokens after which a request's own share of copies counts as much as recent requests'
# An answer's first tokens show whether it copies. A catch-up that costs more than these waits for them, and for as
# long as a lookup's match keeps growing.
_OPENING = 3
_CATCH_UP_MARGIN = 2  # its cost is certain and its gain is not, so the gain must be this many times as large
_PROBE_CATCH_UP = 64  # tokens of catch-up that must be saved for before a probe
_MOST_FOLLOW_UPS = 3
_REPRICE_SHARE = 0.75  # passes are priced again if fewer of the rows than this draft
_CONFIDENT = 0.9  # the quantile of confidence for which passes are planned
_TINY = 1e-3  # guards a division by zero
_NEVER = 2.0  # a threshold that no odds reach
_ODDS = np.linspace(0, 1, 41)  # the grid of the dynamic programme


class Rival(NamedTuple):
    """What a model offers a row, for a lookup to beat."""

    acceptance: float
    draft_seconds: np.ndarray  # one row's, by index in the run


class ModelLength:
    def __init__(self, drafter: DrafterTraits, verify_cost: VerifyCost) -> None:
        self.drafter = drafter
        self.verify_cost = verify_cost
        self.overall = Rate(_PRIOR_ACCEPTANCE, _PRIOR_TRIALS)
        self.by_confidence = [Rate(prior, _PRIOR_BIN_TRIALS) for prior in _PRIOR_BY_CONFIDENCE.tolist()]
        self.frequency = np.ones(BINS)  # of each confidence bin
        self.draft_cost = CostCurve()  # of one pass
        self.idle_pass_seconds = 0.0  # of a pass that was launched, but that no row still wanted
        self.probe_budget = 0.0  # seconds
        self._follow_ups = 0  # probes still owed to the last catch-up
        self._saving = False  # drafting is off, but not for the cost of verifying, so time is saved for a probe
        self._output_tokens = float(_HORIZON)  # of recent requests
        self._early_ends = 1.0  # those of them that ended before their limit
        self._usually_copied = 0.0  # the share of their tokens

    def choose(self, plan: StepPlan, rows: list[PlannedRow]) -> Rival | None:
        if not self.verify_cost.curve:
            min(rows, key=_cheapest_first).drafts = min(_FIRST_DRAFTS, self.drafter.most_drafts)
            return None
        prefill_tokens = sum(row.feed for row in plan.rows) - len(rows)
        prices = self._prices(len(rows), len(rows), prefill_tokens)
        sharing, drafting = rows, self._give_drafts(rows, prices)
        # Rows share the cost of a pass. If some sit out, it may no longer pay for the others.
        while 0 < len(drafting) < _REPRICE_SHARE * len(sharing):
            prices = self._prices(len(rows), len(drafting), prefill_tokens)
            sharing, drafting = drafting, self._give_drafts(drafting, prices)
            for row in sharing:
                row.no_draft = row.no_draft if row.drafts else NoDraft.LOAD
        self._saving = False
        if not drafting:
            self._pause(plan, rows, prices, prefill_tokens)
        if not plan.probe:
            plan.policy[: Policy.GO + 1] = prices.policy
        return Rival(self.overall.mean, prices.draft_seconds)

    def observe(self, plan: StepPlan, results: list[list[int]], timing: Timing | None) -> None:
        self._learn_acceptance(plan, results)
        if timing is None:
            return
        if timing.draft_passes:
            self._learn_draft_cost(plan, results, timing.draft_passes)
            self.probe_budget = self.probe_budget - timing.draft if plan.probe else 0
        elif self._saving:
            self.probe_budget += PROBE_SHARE * timing.verify

    def observe_end(self, sequence: Sequence) -> None:
        self._output_tokens = self._output_tokens * _OUTPUT_MEMORY + sequence.generated
        self._early_ends = self._early_ends * _OUTPUT_MEMORY + (len(sequence.tokens) < sequence.limit)
        if sequence.copying.tokens:
            self._usually_copied = (self._usually_copied + sequence.copying.copied / sequence.copying.tokens) / 2

    def _give_drafts(self, rows: list[PlannedRow], prices: "_Prices") -> list[PlannedRow]:
        """Sets each row's drafts, and returns the rows that have any."""
        trust = self._trust(rows)
        gain, catch_up = self._stakes(rows, prices.surplus(trust), prices.rate)
        pays = gain > catch_up
        if not self.draft_cost and self.drafter.reads == "text" and pays.any():  # one row shows what reading costs
            first = min(np.flatnonzero(pays), key=lambda index: _cheapest_first(rows[index]))
            pays = np.arange(len(rows)) == first
        depth = np.minimum(prices.depth(trust), self._most_drafts(len(rows), prices.rate))
        for row, drafts in zip(rows, np.where(pays, depth, 0).tolist(), strict=True):
            row.drafts = drafts
        for index in np.flatnonzero((gain > 0) & ~pays):
            rows[index].no_draft = NoDraft.CATCHING_UP
        return [row for row in rows if row.drafts]

    def _pause(self, plan: StepPlan, rows: list[PlannedRow], prices: "_Prices", prefill_tokens: int) -> None:
        """No row's drafts pay. Only drafting shows the model's acceptance and costs, so one row may get a probe."""
        if not prices.would_pay(prices.verify_seconds + prices.draft_seconds):
            plan.no_draft = NoDraft.LOAD
        cheapest = min(rows, key=_cheapest_first)
        copies = cheapest.sequence.copying.unbroken  # and so needs no model
        self._saving = not prefill_tokens and not copies and prices.would_pay(prices.verify_seconds)
        if self._saving and self._take_probe(cheapest.draft_lag, float(prices.verify_seconds[0])):
            cheapest.drafts, plan.probe = 1, True

    def _stakes(self, rows: list[PlannedRow], surplus: np.ndarray, rate: float) -> tuple[np.ndarray, np.ndarray]:
        """In tokens: what each row gains if the model drafts from now on, and what the model's reading costs it.

        Where a lookup copies, the model gains nothing, and must still read the copy afterwards. The share that is left
        counts twice: the fewer tokens lie between copies, the more of them are edits, which a model misses too.
        """
        usual = self._output_tokens / max(self._early_ends, _TINY)
        sequences = [row.sequence for row in rows]
        # An answer may end at any token, and so gets only part of the way to its limit.
        unlimited = np.array([max(usual, each.generated, 1) for each in sequences])
        remaining = np.array([each.remaining for each in sequences])
        horizon = np.minimum(unlimited * -np.expm1(-remaining / unlimited), _HORIZON)
        copied = np.array([self._copied_share(each.copying) for each in sequences])
        gain = surplus * horizon * (1 - copied) ** 2 / _CATCH_UP_MARGIN
        if self.drafter.reads == "taps":
            return gain, np.zeros(len(rows))
        lag = np.array([row.draft_lag for row in rows])
        unread = lag + 1 + horizon * copied * (lag >= self.drafter.steady_feed)
        catch_up = rate * np.maximum(self.draft_cost(unread) - self.draft_cost(self.drafter.steady_feed), 0)
        undecided = np.array([each.copying.match or 0 < each.copying.tokens < _OPENING for each in sequences], bool)
        return gain, np.where(undecided & (catch_up > _OPENING), np.inf, catch_up)

    def _copied_share(self, copying: Copying) -> float:
        return (copying.copied + _COPY_EVIDENCE * self._usually_copied) / (copying.tokens + _COPY_EVIDENCE)

    def _take_probe(self, lag: int, verify_seconds: float) -> bool:
        """While drafting is off, a share of each step's time is saved. Probe once that covers a short catch-up.

        A longer one overdraws the budget and delays the next probe, since the lag may grow faster than the savings.
        So it is followed at once by a few more probes, and one unlucky draft does not waste it.
        """
        if self._follow_ups and lag < self.drafter.steady_feed:
            self._follow_ups -= 1
        elif self.probe_budget > self.draft_cost(min(lag + 1, _PROBE_CATCH_UP) + self.drafter.masks) + verify_seconds:
            self._follow_ups = min(lag // _PROBE_CATCH_UP, _MOST_FOLLOW_UPS)
        else:
            return False
        self.probe_budget -= verify_seconds
        return True

    def _trust(self, rows: list[PlannedRow]) -> np.ndarray:
        """Each request's acceptance over everyone's, drawn towards 1 while it has little evidence of its own."""
        own = np.array([row.sequence.acceptance.mean for row in rows]) / max(self.overall.mean, _TINY)
        evidence = np.array([row.sequence.acceptance.weight for row in rows])
        return (own * evidence + _OWN_EVIDENCE) / (evidence + _OWN_EVIDENCE)

    def _most_drafts(self, rows: int, rate: float) -> int:
        """A planned pass is launched even if every row has stopped. Its expected tokens must pay for that much."""
        most = self.drafter.most_drafts
        passes = 1 if self.drafter.passes == "per_draft" else most
        while passes < most and rows * self.overall.mean ** (passes + 1) >= rate * self.idle_pass_seconds:
            passes += 1
        return passes

    def _learn_acceptance(self, plan: StepPlan, results: list[list[int]]) -> None:
        self.overall.weight = max(self.overall.weight * _OVERALL_MEMORY, 1)
        if any(result[Row.PROPOSED] for result in results):
            self.frequency *= _FREQUENCY_MEMORY
        for row, result in zip(plan.rows, results, strict=True):
            row.sequence.acceptance.weight *= _REQUEST_MEMORY
            if not result[Row.PROPOSED]:
                continue
            # A draft that was not verified counts too, since the target's own next token shows the answer for free.
            for index in range(min(result[Row.PROPOSED], result[Row.EMITTED])):
                confidence = result[Row.CONFIDENCE + index]
                hit = result[Row.DRAFTS + index] == result[Row.TOKENS + index]
                in_bin = self.by_confidence[confidence]
                for rate in (self.overall, row.sequence.acceptance, in_bin):
                    rate.add(hit)
                in_bin.weight = min(in_bin.weight, _MOST_BIN_TRIALS)
                self.frequency[confidence] += 1

    def _learn_draft_cost(self, plan: StepPlan, results: list[list[int]], passes: list[float]) -> None:
        """Passes that ran after every row had stopped are priced apart, or they would distort the price of a draft."""
        read = [(row, result) for row, result in zip(plan.rows, results, strict=True) if not result[Row.COPIED]]
        tokens = sum(row.draft_feed for row, _ in read)
        if not tokens:  # lookups took every row
            return
        proposed = [result[Row.PROPOSED] for _, result in read if result[Row.PROPOSED]]
        if self.drafter.passes == "once":
            self.draft_cost.add(tokens + len(proposed) * self.drafter.masks, passes[0])
            return
        live = max(proposed, default=1)
        self.draft_cost.add(tokens, passes[0])
        if live > 1:
            self.draft_cost.add((sum(proposed) - len(proposed)) / (live - 1), sum(passes[1:live]) / (live - 1))
        if len(passes) > live:
            self.idle_pass_seconds += _IDLE_PASS_GAIN * (min(passes[live:]) - self.idle_pass_seconds)
        else:
            self.idle_pass_seconds *= _OVERALL_MEMORY  # or one slow pass could cap the length for good

    def _prices(self, rows: int, drafting: int, prefill_tokens: int) -> "_Prices":
        lengths = np.arange(self.drafter.most_drafts + 1)
        reach = self.overall.mean**lengths  # the chance that so many drafts in a row are accepted
        # The rate is that of the best fixed length.
        step_seconds = self.verify_cost.curve(rows * (lengths + 1)) + self.verify_cost.overhead
        step_seconds[1:] += self._pass_seconds(np.full(len(lengths) - 1, rows)).cumsum()
        rate = float((rows * reach.cumsum() / step_seconds).max()) * caution(rows)

        live_rows = np.maximum(drafting * reach[:-1], 1)
        share = self.frequency / self.frequency.sum()
        acceptance = np.array([in_bin.mean for in_bin in self.by_confidence])
        # The bins learn slowly and the overall rate quickly, so scale the one to the other.
        acceptance *= self.overall.mean / max(share @ acceptance, _TINY)
        return _Prices(
            rate,
            verify_seconds=self.verify_cost.per_draft(prefill_tokens + rows, live_rows),
            draft_seconds=self._pass_seconds(live_rows) / live_rows,
            acceptance=np.minimum(acceptance, 1),
            share=share,
        )

    def _pass_seconds(self, live_rows: np.ndarray) -> np.ndarray:
        """By index in the run, which `live_rows` reach. The first draft of a block pays for all."""
        if self.drafter.passes == "per_draft":
            return self.draft_cost(live_rows)
        seconds = np.zeros(len(live_rows))
        seconds[0] = self.draft_cost(live_rows[0] * ((1 + self.drafter.steady_feed) / 2 + self.drafter.masks))
        return seconds


class _Prices:
    """The thresholds of one step, from a dynamic programme that runs backwards from the deepest draft.

    Let p be the odds that all of a row's drafts so far are accepted, and V[i](p) the expected surplus, in tokens, of
    making draft i. A draft falls in confidence bin b with chance share[b], and its odds are then q = p acceptance[b]:

        keep[i](q) = q + max(V[i + 1](q), 0) - rate * verify_seconds[i]
        V[i](p)    = sum over b of share[b] * max(keep[i](q), 0) - rate * draft_seconds[i]

    V is 0 beyond the deepest draft. Draft i is verified where keep[i] > 0, and another is made where V[i + 1] > 0.
    """

    def __init__(
        self,
        rate: float,
        verify_seconds: np.ndarray,
        draft_seconds: np.ndarray,
        acceptance: np.ndarray,
        share: np.ndarray,
    ) -> None:
        """`rate` is in tokens a second. The seconds are one row's, by index in the run. The rest is by bin."""
        self.rate = rate
        self.verify_seconds = verify_seconds
        self.draft_seconds = draft_seconds
        self.policy = np.full((Policy.GO + 1, BINS), _NEVER, np.float32)
        self.policy[Policy.ACCEPTANCE] = acceptance

        value = np.zeros_like(_ODDS)
        next_odds = _ODDS[:, None] * acceptance
        for index in reversed(range(len(verify_seconds))):
            keep = _ODDS + np.maximum(value, 0) - rate * verify_seconds[index]
            self.policy[Policy.GO, index] = _threshold(value)
            self.policy[Policy.KEEP, index] = _threshold(keep)
            value = np.maximum(np.interp(next_odds, _ODDS, keep), 0) @ share - rate * draft_seconds[index]
        self._first_value = value

        order = acceptance.argsort()
        self._confident_acceptance = acceptance[order][np.searchsorted(share[order].cumsum(), _CONFIDENT)]

    def surplus(self, trust: np.ndarray | float) -> np.ndarray:
        """Tokens a step that a row gains by drafting, if it accepts `trust` times as often as the average."""
        return np.interp(trust, _ODDS, self._first_value) * np.maximum(trust, 1)

    def depth(self, trust: np.ndarray) -> np.ndarray:
        """How far very confident drafts would get. Passes planned beyond that would be launched for nothing."""
        acceptance = np.minimum(trust, 1) * self._confident_acceptance
        odds = acceptance[:, None] ** np.arange(1, BINS + 1)
        goes_on = np.logical_and.accumulate(odds >= self.policy[Policy.GO], axis=1)
        return 1 + goes_on.sum(axis=1)

    def would_pay(self, seconds: np.ndarray) -> bool:
        """Whether any fixed length would gain, if drafts took these seconds and were as good as can be hoped."""
        surplus = PROMISING_ACCEPTANCE ** np.arange(1, len(seconds) + 1) - self.rate * seconds
        return bool(surplus.cumsum().max() > 0)


def _cheapest_first(row: PlannedRow) -> tuple[bool, int]:
    """For a trial of the model: a row that a lookup is unlikely to take, with little to read."""
    return row.sequence.copying.unbroken, row.draft_lag


def _threshold(value: np.ndarray) -> float:
    """The odds from which a value that rises with them is positive."""
    if value[-1] <= 0:
        return _NEVER
    strictly_rising = value + 1e-9 * _ODDS
    return float(np.interp(0, strictly_rising, _ODDS))
