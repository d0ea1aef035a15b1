"""Adaptive draft length for a lookup, which gives a whole run at once and reports the length of its match.

A lookup costs next to nothing, so it runs even while none of its drafts is worth verifying. The target's own token
then shows whether its guess was right, and copying starts as soon as the text begins to repeat.
"""

import numpy as np

from fp8spec.layout import BINS, Policy, Row
from fp8spec.request import NoDraft
from fp8spec.scheduler.costs import PROBE_SHARE, PROMISING_ACCEPTANCE, Timing, VerifyCost, caution
from fp8spec.scheduler.model_length import Rival
from fp8spec.scheduler.sequence import Copying, PlannedRow, StepPlan

_MEMORY = 0.96  # the share of the evidence that is kept from one step with a match to the next
_NEW_TEXT_LOSS = 0.5  # the share of that evidence that is dropped when every row is a new request
_START_MEMORY = 0.95  # the same for how often a lookup finds each length of match, at every lookup
_TOKEN_MEMORY = 0.98  # the same for the share of a request that is copied, at every token
# Until its own trials say otherwise, a match is thought to fail this much as often as one that is a token shorter.
_PRIOR_MISS_RATIO = 0.92
_PRIOR_TRIALS = 3
_LOOKUP_GAIN = 0.1
_GROWTH = 4  # a row gets room for a match that is this much longer than its last. More would only widen graphs.


class LookupLength:
    def __init__(self, max_drafts: int, verify_cost: VerifyCost) -> None:
        self.max_drafts = max_drafts
        self.verify_cost = verify_cost
        self.lookup_seconds = 0.0
        self.probe_budget = 0.0  # seconds
        # By length of match. Each draft of a run lengthens the match by one.
        self._hits = np.zeros(BINS)
        self._trials = np.zeros(BINS)
        self._starts = np.zeros(BINS)  # lookups that found this length of match
        self._lookups = 1.0  # all of them, with or without a match
        self._match_at = np.minimum(np.arange(BINS)[:, None] + np.arange(max_drafts), BINS - 1)  # [start, index]
        self._promising_tokens = (PROMISING_ACCEPTANCE ** np.arange(1, max_drafts + 1)).cumsum()

    def choose(self, plan: StepPlan, rows: list[PlannedRow], rival: Rival | None) -> None:
        """A run's odds follow from the match that it starts with, so each start has one length that is fastest."""
        acceptance = self._acceptance()[self._match_at]
        odds = acceptance.cumprod(axis=1)
        share = self._starts / self._lookups
        # A row reaches an index if it has a match, and the drafts before that index are likely enough.
        reach = np.concatenate([[share.sum()], share @ odds[:, :-1]])
        fed = sum(row.feed for row in plan.rows)
        verify_seconds = self.verify_cost.per_draft(fed, live_rows=np.maximum(len(rows) * reach, 1))
        plain_seconds = (float(self.verify_cost.curve(len(rows))) + self.verify_cost.overhead) / len(rows)
        plain_seconds /= caution(len(rows))
        lengths, tokens, seconds = _fastest(odds, verify_seconds, plain_seconds)

        hopeless = bool((self._promising_tokens * plain_seconds <= verify_seconds.cumsum()).all())
        if hopeless and rival is None:
            plan.no_draft = NoDraft.LOAD
        if len(rows) * share @ (tokens * plain_seconds - seconds) <= self.lookup_seconds:
            if hopeless or self.probe_budget <= 0:
                return
            plan.lookup_probe = True

        instead = lengths
        if rival:
            count = len(rival.draft_seconds)
            # A model copies too. It is thought to be right wherever the lookup is, and elsewhere as often as usual.
            its_odds = (1 - (1 - acceptance[:, :count]) * (1 - rival.acceptance)).cumprod(axis=1)
            _, its_tokens, its_seconds = _fastest(its_odds, verify_seconds[:count] + rival.draft_seconds, plain_seconds)
            instead = np.where(tokens / seconds > its_tokens / its_seconds, lengths, 0)
        plan.policy[Policy.COPY_ALONE], plan.policy[Policy.COPY_INSTEAD] = lengths, instead
        _give_room(rows, lengths, instead)

    def observe(self, plan: StepPlan, results: list[list[int]], timing: Timing | None) -> None:
        self._learn_acceptance(plan, results)
        if timing is None:
            return
        if timing.lookup is not None:
            self.lookup_seconds += _LOOKUP_GAIN * (timing.lookup - self.lookup_seconds)
            if plan.lookup_probe:
                self.probe_budget -= timing.lookup
        # Savings do not pile up, since they would be spent in one burst.
        self.probe_budget = min(self.probe_budget, 0) + PROBE_SHARE * timing.verify

    def _acceptance(self) -> np.ndarray:
        """By length of match. Each length starts from the one before, so a long run needs few trials of its own."""
        by_match = []
        estimate = 0.0
        for hits, count in zip(self._hits.tolist(), self._trials.tolist(), strict=True):
            prior = 1 - (1 - estimate) * _PRIOR_MISS_RATIO
            estimate = (hits + prior * _PRIOR_TRIALS) / (count + _PRIOR_TRIALS)
            by_match.append(estimate)
        return np.array(by_match)

    def _learn_acceptance(self, plan: StepPlan, results: list[list[int]]) -> None:
        if lookups := sum(row.copies > 0 for row in plan.rows):
            self._lookups = self._lookups * _START_MEMORY + lookups
            self._starts *= _START_MEMORY
        kept = _MEMORY if any(result[Row.MATCH] for result in results) else 1
        kept *= 1 - _NEW_TEXT_LOSS * len(plan.admitted) / len(plan.rows)
        self._hits *= kept
        self._trials *= kept
        for row, result in zip(plan.rows, results, strict=True):
            start = min(result[Row.MATCH], BINS - 1)
            hits = _hits(result) if start else []
            self._starts[start] += start > 0
            for index, hit in enumerate(hits):
                self._trials[min(start + index, BINS - 1)] += 1
                self._hits[min(start + index, BINS - 1)] += hit
            _follow(row.sequence.copying, result, holds=bool(hits) and all(hits))


def _fastest(odds: np.ndarray, added: np.ndarray, plain: float) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """For each start, the length of run that gives most tokens a second, with its tokens and its seconds.

    `odds` are [start, index]. `added` are the seconds of each draft, and `plain` those of a step with none.
    """
    tokens = np.ones((len(odds), len(added) + 1))
    tokens[:, 1:] += odds.cumsum(axis=1)
    seconds = plain + np.concatenate([[0], added.cumsum()])
    lengths = (tokens / seconds).argmax(axis=1)
    return lengths, tokens[np.arange(len(odds)), lengths], seconds[lengths]


def _give_room(rows: list[PlannedRow], alone: np.ndarray, instead: np.ndarray) -> None:
    """Every row gets a lookup, for its evidence. One that is in the middle of a copy needs no pass of the model."""
    longest_alone, longest_instead = (np.maximum.accumulate(lengths).tolist() for lengths in (alone, instead))
    for row in rows:
        copying = row.sequence.copying
        if row.drafts and copying.unbroken and instead[min(copying.match, BINS - 1)]:
            row.drafts, row.no_draft = 0, NoDraft.NO_MATCH
        longest = longest_instead if row.drafts else longest_alone
        row.copies = max(longest[min(copying.match + _GROWTH, BINS - 1)], row.drafts, 1)


def _hits(result: list[int]) -> list[bool]:
    """Whether each of a lookup's tokens was right, as far as that is known."""
    offered = result[Row.DRAFTS : Row.DRAFTS + result[Row.COPIED]]
    if result[Row.GUESS] >= 0:
        offered.append(result[Row.GUESS])
    emitted = result[Row.TOKENS : Row.TOKENS + result[Row.EMITTED]]
    return [ours == theirs for ours, theirs in zip(offered, emitted, strict=False)]


def _follow(copying: Copying, result: list[int], holds: bool) -> None:
    copying.match = result[Row.MATCH] + result[Row.EMITTED] if holds else 0
    copying.unbroken = holds and result[Row.COPIED] > 0
    emitted = result[Row.EMITTED]
    copying.tokens = copying.tokens * _TOKEN_MEMORY**emitted + emitted
    copying.copied = copying.copied * _TOKEN_MEMORY**emitted + (emitted if result[Row.COPIED] and emitted > 2 else 0)
