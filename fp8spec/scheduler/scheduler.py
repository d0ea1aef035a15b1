"""Continuous batching: who runs in the next step, with how many tokens, on which pages."""

import hashlib
from collections import OrderedDict

from fp8spec.layout import DrafterTraits, Limits, Lookup, Row
from fp8spec.request import NoDraft, Stats
from fp8spec.scheduler.corpus import Corpus
from fp8spec.scheduler.costs import Timing
from fp8spec.scheduler.draft_length import DraftLength
from fp8spec.scheduler.pages import Pages, page_key
from fp8spec.scheduler.sequence import PlannedRow, Sequence, StepPlan
from fp8spec.scheduler.windows import Windows
from fp8spec.utils.arithmetic import ceil_div


class Scheduler:
    """First come, first served. It may plan a step while another is in flight, so it works with upper bounds."""

    def __init__(
        self,
        limits: Limits,
        drafter: DrafterTraits | None,
        lookup: Lookup | None,
        draft_length: DraftLength,
        prefix_caching: bool,
        stats: Stats,
    ) -> None:
        self.limits = limits
        self.drafter = drafter
        self.lookup = lookup
        self.corpus = Corpus(lookup) if lookup and lookup.corpus_requests else None
        self.draft_length = draft_length
        self.prefix_caching = prefix_caching
        self.stats = stats
        self.pages = Pages(limits.pages)
        self.windows = Windows(limits) if limits.window else None
        self._pools = [self.pages, self.windows.pages] if self.windows else [self.pages]
        self.waiting: OrderedDict[Sequence, None] = OrderedDict()
        self.running: dict[Sequence, None] = {}  # oldest first
        self._free_slots = list(reversed(range(limits.sequences)))
        self._lookahead = drafter.lookahead if drafter else 0

    def add(self, sequence: Sequence) -> None:
        self.waiting[sequence] = None

    def finish(self, sequence: Sequence) -> None:
        """Remove a sequence for good, and learn from its output."""
        self.remove(sequence)
        self.draft_length.observe_end(sequence)
        if self.corpus:
            self.corpus.add(sequence.request.cache_salt, sequence.tokens[len(sequence.request.prompt) :])

    def remove(self, sequence: Sequence) -> None:
        """Its slot and pages may be reused at once, since the device runs steps in order."""
        self.waiting.pop(sequence, None)
        if sequence in self.running:
            del self.running[sequence]
            self.pages.release(sequence.pages)
            self._free_slots.append(sequence.slot)
            sequence.pages = []
            if self.windows:
                self.windows.release(sequence)
        sequence.epoch += 1
        if not self.running and (held := sum(pool.count - pool.available for pool in self._pools)):
            raise AssertionError(f"{held} pages are held by no sequence")

    def requeue(self, sequence: Sequence) -> None:
        """It is recomputed before any other is admitted. Its tokens in flight are dropped, and drawn again."""
        self.remove(sequence)
        self.waiting[sequence] = None
        self.waiting.move_to_end(sequence, last=False)

    def plan(self) -> StepPlan:
        """Decoding rows come first. Prefill gets the budget that they leave, and drafts get the rest."""
        plan = StepPlan()
        preemptions = self.stats.preemptions
        self._add_decodes(plan)
        self._add_prefills(plan, may_admit=self.stats.preemptions == preemptions)
        if self.drafter or self.lookup:
            self._add_drafts(plan)
        for row in plan.rows:
            row.sequence.in_flight = row
            row.sequence.max_in_flight += row.feed + row.most_drafts
            if row.emits:
                row.sequence.min_in_flight += 1
        return plan

    def observe(self, plan: StepPlan, results: list[list[int]], timing: Timing | None) -> None:
        """Learn from a finished step's `Row` table, and count its drafts. Call it before the step's `commit`s."""
        self.draft_length.observe(plan, results, timing)
        stats = self.stats
        decoding = submitted = 0
        for row, result in zip(plan.rows, results, strict=True):
            if not row.decodes or row.void:
                continue
            decoding += 1
            drafts = result[Row.SUBMITTED]
            if not drafts:
                stats.undrafted[self._why_no_draft(plan, row, result)] += 1
                continue
            submitted += drafts
            source = self.lookup if result[Row.COPIED] else self.drafter
            assert source
            stats.count_run(source.method, drafts, accepted=max(result[Row.EMITTED] - 1, 0))
        if decoding:
            stats.draft_length = submitted / decoding

    def commit(self, row: PlannedRow, emitted: int, draft_kv_length: int) -> None:
        """Take a finished row, whose `emitted` tokens the sequence already has, and publish the pages it filled."""
        sequence = row.sequence
        sequence.max_in_flight -= row.feed + row.most_drafts
        if sequence.in_flight is row:
            sequence.in_flight = None
        if row.emits:
            sequence.min_in_flight -= 1
        accepted = max(emitted - 1, 0)  # the last token emitted has not been fed, so it has no KV yet
        sequence.kv_length += row.feed + accepted
        sequence.draft_kv_length = min(draft_kv_length, sequence.kv_length)
        if self.prefix_caching:
            self._publish(sequence)
        if self.windows:
            self.windows.slide(sequence)

    def update_gauges(self) -> None:
        self.stats.running = len(self.running)
        self.stats.waiting = len(self.waiting)
        self.stats.kv_cache_usage = max(1 - pool.available / pool.count for pool in self._pools)
        neighbours = sum(len(sequence.pages) - 1 for sequence in self.running)
        self.stats.fragmentation = sum(sequence.page_breaks for sequence in self.running) / max(neighbours, 1)

    def _publish(self, sequence: Sequence) -> None:
        page_size = self.limits.page_size
        keyed = min(sequence.kv_length, len(sequence.tokens) - self._lookahead)
        for index in range(sequence.published_pages, keyed // page_size):
            self.pages.publish(sequence.pages[index], self._key(sequence, index))
            if self.windows:
                self.windows.publish(sequence, index, self._key(sequence, index))
            sequence.published_pages += 1
        full_draft_pages = sequence.draft_kv_length // page_size
        for page in sequence.pages[sequence.draft_pages : full_draft_pages]:
            self.pages.has_draft[page] = True
            sequence.draft_pages += 1

    def _add_decodes(self, plan: StepPlan) -> None:
        for sequence in list(self.running):
            if sequence not in self.running or sequence.prefill_left or sequence.remaining <= 0:
                continue
            positions = sequence.kv_length + sequence.max_in_flight + 1
            if self._waits_for_window(sequence, positions, plan):
                continue
            while not self._reserve(sequence, positions, plan):
                newest = next(reversed(self.running))
                self._preempt(newest)
                if newest is sequence:
                    return
            plan.rows.append(PlannedRow(sequence, sequence.epoch, feed=1, samples=1, emits=True, decodes=True))

    def _waits_for_window(self, sequence: Sequence, positions: int, plan: StepPlan) -> bool:
        """Its row in flight may give window pages back. A preemption would void that row, and all would repeat."""
        if self.windows is None or sequence.in_flight is None:
            return False
        return self.windows.reserve(sequence, positions, plan) < positions

    def _add_prefills(self, plan: StepPlan, may_admit: bool) -> None:
        tokens_left = self.limits.tokens - len(plan.rows)
        samples_left = self.limits.samples - len(plan.rows)
        started = iter([sequence for sequence in self.running if sequence.prefill_left])
        while tokens_left and samples_left:
            sequence = next(started, None)
            if sequence is None and may_admit:
                sequence = self._admit(plan)
            if sequence is None:
                return
            # Only the last tokens go through the LM head: those before an unscored one, and the very last.
            unsampled = max(sequence.prefill_left - sequence.unscored - 1, 0)
            feed = min(sequence.prefill_left, tokens_left, unsampled + samples_left)
            if self.windows:  # their pages are taken a chunk at a time, and may cut it short
                first = len(sequence.tokens) - sequence.prefill_left
                feed = min(feed, self.windows.reserve(sequence, first + feed, plan) - first)
            if not feed:
                return
            samples = max(feed - unsampled, 0)
            sequence.prefill_left -= feed
            last_chunk = sequence.prefill_left == 0
            plan.rows.append(PlannedRow(sequence, sequence.epoch, feed, samples, emits=last_chunk, decodes=False))
            if not last_chunk:
                return
            tokens_left -= feed
            samples_left -= samples

    def _add_drafts(self, plan: StepPlan) -> None:
        """Only decoding rows draft, or are read by a draft model. So a first token never waits for its drafter."""
        rows = [row for row in plan.rows if row.decodes]
        if not rows:
            return
        for row in rows:
            row.draft_lag = self._draft_lag(row.sequence)
        self.draft_length.choose(plan, rows)
        for row in rows:
            if row.most_drafts and row.sequence.remaining <= 1:
                row.drafts = row.copies = 0
                row.no_draft = NoDraft.LAST_TOKEN
        if self.drafter:
            self._feed_drafter(plan, rows, self.drafter)
        self._share_spare_tokens(plan, [row for row in rows if row.most_drafts])
        for row in rows:
            if self.corpus and row.copies:
                row.excerpt = self.corpus.excerpt(row.sequence.request.cache_salt, row.sequence.tokens)

    def _draft_lag(self, sequence: Sequence) -> int:
        """If a lookup takes a row in flight from the model, this falls short, and the model loses one more step."""
        if self.drafter is None or self.drafter.reads == "taps":
            return 0
        lag = sequence.kv_length - sequence.draft_kv_length
        if row := sequence.in_flight:
            unread_drafts = self.drafter.steady_feed - 1 if row.drafts else row.copies
            lag = max(lag + row.feed - row.draft_feed, 0) + unread_drafts
        return lag

    def _feed_drafter(self, plan: StepPlan, rows: list[PlannedRow], drafter: DrafterTraits) -> None:
        """Plan what the model reads. It drafts only once it has read all that it has not seen."""
        budget = self.limits.draft_tokens
        for row in rows:
            sequence = row.sequence
            if drafter.max_context is not None and len(sequence.tokens) > drafter.max_context:
                row.drafts, row.no_draft = 0, NoDraft.CONTEXT
            if not row.drafts:
                continue
            row.draft_feed = min(row.draft_lag + row.feed, budget)
            budget -= row.draft_feed
            positions = sequence.kv_length + sequence.max_in_flight + 1
            if row.draft_lag and row.draft_feed <= row.draft_lag:
                row.drafts, row.no_draft = 0, NoDraft.CATCHING_UP
            elif (
                row.draft_feed and budget >= drafter.masks and self._reserve(sequence, positions + drafter.masks, plan)
            ):
                budget -= drafter.masks
            else:
                row.drafts, row.no_draft = 0, NoDraft.LOAD

    def _share_spare_tokens(self, plan: StepPlan, ready: list[PlannedRow]) -> None:
        spare_tokens = self.limits.tokens - sum(row.feed for row in plan.rows)
        spare_samples = self.limits.samples - sum(row.samples for row in plan.rows)
        spare = min(spare_tokens, spare_samples)  # a draft takes one of each
        for index, row in enumerate(ready):
            fair_share = ceil_div(spare, len(ready) - index)
            room = self._reserve_drafts(
                row.sequence, min(row.most_drafts, row.sequence.remaining - 1, fair_share), plan
            )
            row.drafts, row.copies = min(row.drafts, room), min(row.copies, room)
            spare -= room
            if not room:
                row.no_draft = NoDraft.LOAD

    def _reserve_drafts(self, sequence: Sequence, drafts: int, plan: StepPlan) -> int:
        """How many of these drafts get pages. They are never worth a preemption."""
        positions = sequence.kv_length + sequence.max_in_flight + 1
        return max(min(drafts, self._grow(sequence, positions + drafts, plan) - positions), 0)

    def _why_no_draft(self, plan: StepPlan, row: PlannedRow, result: list[int]) -> NoDraft:
        if self.drafter is None and self.lookup is None:
            return NoDraft.DISABLED
        if (row.drafts and not result[Row.PROPOSED]) or (self.drafter is None and row.copies and not result[Row.MATCH]):
            return NoDraft.NO_MATCH
        return row.no_draft or plan.no_draft

    def _admit(self, plan: StepPlan) -> Sequence | None:
        """Start the first waiting sequence, if there is a slot and there are pages for all its known tokens."""
        if not self.waiting or not self._free_slots:
            return None
        sequence = next(iter(self.waiting))
        page_size = self.limits.page_size
        hits = self._find_prefix(sequence)
        already_held = sum(not self.pages.is_idle(page) for page in hits)
        needed = ceil_div(len(sequence.tokens), page_size) - already_held
        if needed + len(self.running) > self.pages.available:  # a page each to grow into, or it is soon preempted
            return None
        keys = sequence.page_keys[: len(hits)]
        if self.windows and not self.windows.has_room(sequence, keys, len(self.running)):
            return None

        del self.waiting[sequence]
        self.running[sequence] = None
        sequence.slot = self._free_slots.pop()
        sequence.page_breaks = 0
        for page in hits:
            self.pages.hold(page)
            self._append(sequence, page, plan)
        self._take_pages(sequence, len(sequence.tokens), plan)
        if self.windows:
            self.windows.admit(sequence, keys, plan)

        sequence.published_pages = len(hits)
        sequence.kv_length = len(hits) * page_size
        sequence.prefill_left = len(sequence.tokens) - sequence.kv_length
        sequence.max_in_flight = sequence.min_in_flight = 0
        sequence.draft_pages = next((i for i, page in enumerate(hits) if not self.pages.has_draft[page]), len(hits))
        sequence.draft_kv_length = sequence.draft_pages * page_size
        sequence.in_flight = None
        if sequence.prefix_hit_tokens is None:  # a preempted sequence is not counted again
            sequence.prefix_hit_tokens = sequence.kv_length
            self.stats.prompt_tokens += len(sequence.tokens)
            if self.prefix_caching:
                self.stats.prefix_cache_queries += len(sequence.tokens)
                self.stats.prefix_cache_hits += sequence.kv_length
        plan.admitted.append(sequence)
        return sequence

    def _find_prefix(self, sequence: Sequence) -> list[int]:
        """The cached pages that a sequence starts with, short of the tokens whose logits it needs."""
        if not self.prefix_caching:
            return []
        reusable_tokens = len(sequence.tokens) - sequence.unscored - 1
        hits = []
        for index in range(reusable_tokens // self.limits.page_size):
            page = self.pages.find(self._key(sequence, index))
            if page is None:
                break
            hits.append(page)
        return hits[: self.windows.usable_prefix(sequence.page_keys[: len(hits)])] if self.windows else hits

    def _reserve(self, sequence: Sequence, positions: int, plan: StepPlan) -> bool:
        return self._grow(sequence, positions, plan) >= min(positions, sequence.limit - 1)

    def _grow(self, sequence: Sequence, positions: int, plan: StepPlan) -> int:
        """Returns how many positions have pages. The last token is never fed, so none needs more than `limit - 1`."""
        positions = min(positions, sequence.limit - 1)
        covered = self._take_pages(sequence, positions, plan)
        return min(covered, self.windows.reserve(sequence, positions, plan)) if self.windows else covered

    def _take_pages(self, sequence: Sequence, positions: int, plan: StepPlan) -> int:
        while len(sequence.pages) * self.limits.page_size < positions and self.pages.available:
            last_page = sequence.pages[-1] if sequence.pages else None
            self._append(sequence, self.pages.take(after=last_page), plan)
        return len(sequence.pages) * self.limits.page_size

    def _append(self, sequence: Sequence, page: int, plan: StepPlan) -> None:
        plan.new_pages.append((sequence.slot, len(sequence.pages), page))
        if sequence.pages and page != sequence.pages[-1] + 1:
            sequence.page_breaks += 1
        sequence.pages.append(page)

    def _preempt(self, sequence: Sequence) -> None:
        self.requeue(sequence)
        self.stats.preemptions += 1

    def _key(self, sequence: Sequence, index: int) -> bytes:
        """A page is named by every token that its KV depends on, the drafter's included."""
        keys = sequence.page_keys
        while len(keys) <= index:
            if keys:
                previous = keys[-1]
            else:
                salt = sequence.request.cache_salt or ""
                previous = hashlib.sha256(salt.encode(errors="surrogatepass")).digest()
            start = len(keys) * self.limits.page_size
            keys.append(page_key(previous, sequence.tokens[start : start + self.limits.page_size + self._lookahead]))
        return keys[index]
