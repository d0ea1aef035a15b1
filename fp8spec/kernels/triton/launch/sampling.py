"""The launches that begin and end a pass: its layout, the LM head, sampling and the lookup."""

from functools import partial
from typing import Any

from torch import Tensor
from triton import next_power_of_2

from fp8spec.kernels.protocol import HeadSplit
from fp8spec.kernels.tensors import (
    PLAIN_HEAD,
    Activations,
    Batch,
    HeadExtras,
    Items,
    State,
    Weight,
)
from fp8spec.kernels.triton import gemm, ledger, lookup, selection
from fp8spec.kernels.triton import lm_head as head_kernels
from fp8spec.kernels.triton.launch.base import Launcher, books, read_product, weight_key
from fp8spec.layout import DraftPass, Item, Shape, Span
from fp8spec.utils.arithmetic import ceil_div

_SUMMARIZED = 32  # tiles that a program of `summarize` takes


class SamplingLaunches(Launcher):
    def arrange(self, state: State, shape: Shape, draft: DraftPass | None = None) -> Batch:
        spans = self._ints(shape.rows, Span.WIDTH)
        fed, samples = (Items(self._ints(bound, Item.WIDTH), self._ints(1)) for bound in (shape.tokens, shape.samples))
        tables = spans, fed.table, fed.count, samples.table, samples.count
        numbers = dict(vars(draft or DraftPass()), READS=None if draft is None else int(draft.reads))
        del numbers["reads"]
        self._launch(ledger.arrange, (shape.rows,), *books(state), *tables, num_warps=4, **numbers)
        return Batch(shape, draft is not None, spans, fed, samples)

    def sample(
        self,
        x: Activations,
        lm_head: Weight,
        state: State,
        batch: Batch,
        split: HeadSplit | None = None,
        head: HeadExtras = PLAIN_HEAD,
    ) -> None:
        samples, bound, tiles = (
            batch.samples,
            batch.shape.samples,
            ceil_div(lm_head.outputs, head_kernels.COLUMNS.value),
        )
        tile = self.table.pick("head", weight_key(lm_head), bound)
        scores, tokens, vocab = self._floats(bound, tiles), self._ints(bound, tiles), state.logits.shape[1]
        kept = batch.draft or (batch.shape.needs_logits and not split)
        masses = {name: self._floats(bound, tiles) if kept else None for name in ("tile_peaks", "tile_masses")}
        if head.token_ids is not None and batch.shape.needs_logits:
            self.enqueue(partial(state.blank_logits, batch.shape.samples))
        self._launch(
            head_kernels.head,
            (ceil_div(bound, tile.rows) * tiles,),
            items=samples.table,
            count=samples.count,
            slots=state.slots,
            sampling_options=state.sampling_options,
            logits=state.logits if batch.shape.needs_logits else None,
            tile_scores=scores,
            tile_tokens=tokens,
            first=split.first if split else 0,
            token_ids=head.token_ids,
            step_rows=None if head.block_logits is None else state.rows,
            VOCAB=vocab,
            CAP=float(head.cap),
            **read_product(head.block_logits),
            **masses,
            **self._product(x, lm_head, tile),
        )
        if split:
            scores, tokens = split.winners(scores, tokens)
            if batch.shape.needs_logits:
                split.complete(state.logits[:bound])
                masses = self._summarize(state, batch)
        picks, confidences = self._select(state, batch, head, masses) if batch.shape.needs_logits else (None, None)
        arguments = *books(state), batch.spans, picks, scores, tokens
        options: dict[str, Any] = {"TILES": scores.shape[1], "BLOCK": next_power_of_2(scores.shape[1])}
        if batch.draft:
            options |= masses | {
                "confidences": confidences,
                "sampling_options": state.sampling_options,
                "policy": state.policy,
                "confidence_bias": head.confidence_bias,
                "WIDTH": 0 if head.confidence_bias is None else lm_head.outputs + 1,
            }
            options |= read_product(None if head.confidence_bias is None else head.block_logits)
        finish = ledger.extend_drafts if batch.draft else ledger.verify
        self._launch(finish, (batch.shape.rows,), *arguments, num_warps=4 if batch.draft else 8, **options)

    def look_up(self, state: State, rows: int, shortest: int, longest: int) -> None:
        arguments = *books(state), state.excerpts, state.policy, shortest, longest
        self._launch(lookup.look_up, (rows,), *arguments, num_warps=8)

    def _summarize(self, state: State, batch: Batch) -> dict[str, Any]:
        samples, vocab = batch.samples, state.logits.shape[1]
        bound, tiles = batch.shape.samples, ceil_div(vocab, head_kernels.COLUMNS.value)
        masses = {name: self._floats(bound, tiles) for name in ("tile_peaks", "tile_masses")}
        arguments = state.logits, samples.table, samples.count, state.sampling_options
        grid = bound, ceil_div(tiles, _SUMMARIZED)
        self._launch(head_kernels.summarize, grid, *arguments, **masses, N=vocab, BLOCK=_SUMMARIZED, num_warps=4)
        return masses

    def _select(self, state: State, batch: Batch, head: HeadExtras, masses: dict[str, Any]) -> tuple[Tensor, Tensor]:
        bound, vocab, tiles = batch.shape.samples, state.logits.shape[1], masses["tile_peaks"].shape[1]
        picks, confidences = self._ints(bound), self._floats(bound)
        programs = min(bound, self.gpu.units)
        block = min(next_power_of_2(vocab), 4096 if self.gpu.amd else 2048)  # eight waves; more would spill
        line = gemm.round_up(vocab, head_kernels.COLUMNS.value)
        self._launch(
            selection.select,
            (programs,),
            *(batch.samples.table, batch.samples.count, *books(state), state.sampling_options),
            *(state.bias_ids, state.bias_values, state.bans, state.masks, state.masks.stride(0)),
            *(state.logits, state.logprobs, state.logprob_ids, state.logprobs.stride(0), state.proposals),
            *(masses["tile_peaks"], masses["tile_masses"], head.token_ids),
            *(self._floats(programs, line), self._ints(programs, line), self._ints(programs, tiles)),
            *(picks, confidences),
            N=vocab,
            OUTPUTS=vocab if head.token_ids is None else len(head.token_ids),
            TILE_BLOCK=next_power_of_2(tiles),
            BLOCK=block,
            DRAFT=batch.draft,
            num_warps=self._warps(block),
        )
        return picks, confidences
