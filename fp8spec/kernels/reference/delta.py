"""The gated delta net: a short convolution, then a recurrence. One formula serves prompts, drafts and decoding."""

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

from fp8spec.kernels.tensors import DELTA_HEAD, PENDING, RECENT, TAPS, Batch, DeltaRule, State
from fp8spec.layout import Slot, Span

UNIT_EPS = 1e-6  # under the root that brings q and k to unit length


def convolve(qkvz: Tensor, gates: Tensor, layer: DeltaRule, batch: Batch) -> Tensor:
    """The line of each live token."""
    count = int(batch.tokens.count)
    mixed = torch.empty(count, layer.channels, dtype=torch.float64)
    for slot, first, tokens in _rows(batch):
        before = torch.arange(first - TAPS + 1, first)
        earlier = layer.recent[slot, before % RECENT].masked_fill(before[:, None] < 0, 0)
        inputs = torch.cat([earlier.double(), qkvz[tokens, : layer.channels].double()])
        mixed[tokens] = silu((inputs.unfold(0, TAPS, 1) * layer.taps.T).sum(2))
    q, k, v = _heads(mixed, layer)
    q, k = (x * (x.square().sum(-1, keepdim=True) + UNIT_EPS).rsqrt() for x in (q, k))
    b, a = gates[:count].double().chunk(2, 1)
    decay = (-layer.rates * softplus(a + layer.time_bias)).exp()
    lines = torch.cat([q.flatten(1) * DELTA_HEAD**-0.5, k.flatten(1), v.flatten(1), b.sigmoid(), decay], 1)
    return torch.nn.functional.pad(lines.float(), (0, layer.line - lines.shape[1]))


def recur(lines: Tensor, qkvz: Tensor, layer: DeltaRule, state: State, batch: Batch) -> Tensor:
    out = torch.empty(int(batch.tokens.count), layer.value_heads * DELTA_HEAD)
    for slot, first, tokens in _rows(batch):
        end = first + tokens.stop - tokens.start
        certain = min(int(state.slots[slot, Slot.LENGTH]), end)
        memory = layer.states[slot] if first else torch.zeros_like(layer.states[slot])
        for position in range(min(int(layer.held[slot]), first), first):  # the drafts that were accepted
            memory, _ = _step(memory, layer.pending[slot, position % PENDING], layer)
            if position < certain:
                layer.states[slot] = memory
        for position, token in enumerate(range(tokens.start, tokens.stop), first):
            memory, out[token] = _step(memory, lines[token], layer)
            layer.recent[slot, position % RECENT] = qkvz[token, : layer.channels]
            if position < certain:
                layer.states[slot] = memory
            else:
                layer.pending[slot, position % PENDING] = lines[token]
        layer.held[slot] = certain
    return out


def _step(memory: Tensor, line: Tensor, layer: DeltaRule) -> tuple[Tensor, Tensor]:
    """The state after one more token, and what that token reads from it."""
    heads, line = layer.value_heads, line.double()
    q, k, v = _heads(line[: layer.channels], layer)
    q, k = (x.repeat_interleave(heads // layer.key_heads, 0)[:, :, None] for x in (q, k))
    beta, decay = line[layer.channels :][: 2 * heads].view(2, heads, 1)
    decayed = memory * decay[:, None]
    update = beta * (v - (decayed * k).sum(1))
    memory = (decayed + k * update[:, None]).float()
    return memory, (memory * q).sum(1).flatten().float()


def _heads(channels: Tensor, layer: DeltaRule) -> tuple[Tensor, ...]:
    return channels.unflatten(-1, (-1, DELTA_HEAD)).split([layer.key_heads, layer.key_heads, layer.value_heads], -2)


def _rows(batch: Batch) -> list[tuple[int, int, slice]]:
    """The slot, the first position and the tokens of each row that has any."""
    return [
        (span[Span.SLOT], span[Span.FIRST], slice(span[Span.START], span[Span.START] + span[Span.COUNT]))
        for span in batch.spans.tolist()
        if span[Span.COUNT]
    ]
