"""The parity table must fail a back end that is the reference with one small mistake in its source."""

import inspect
import types

import pytest

from fp8spec.conformance.parity import CASES, Mismatch
from fp8spec.kernels.formats import E4M3FNUZ
from fp8spec.kernels.reference import backend as reference
from fp8spec.kernels.reference import delta, ledger, sampling

TRUNCATE = "(x.view(torch.int32) & -65536).view(torch.float32)"
LAYER_FAULTS = {
    "BF16 by truncation": ("layer: BF16", "_padded(x.to(self.dtype)", f"_padded({TRUNCATE}.to(self.dtype)"),
    "product left unrounded": ("layer: ragged batch", "_sum(product).to(self.dtype).float()", "_sum(product)"),
    "a share's last part lost": ("ranks: shares of a sum", "self._total(product).to(", "self._total(product[:-1]).to("),
    "epsilon dropped": ("layer: ragged batch", "keepdim=True) + eps)", "keepdim=True) + 1e-6)"),
    "last norm writes back": ("layer: ragged batch", "if not final:", "if True:"),
    "static scale ignored": ("layer: static scales, bias, QK norm", "(x, into.input_scale)", "(x)"),
    "embedding not scaled": ("layer: multipliers", ".float() * scale, tokens)", ".float(), tokens)"),
    "update not scaled": ("layer: multipliers", " * update_scale", ""),
    "update scaled before rounding": ("layer: multipliers", "tokens]) * update_scale", "tokens] * update_scale)"),
    "softmax scale ignored": ("layer: multipliers", "layer.score_scale", "layer.k_scale * layer.head_size**-0.5"),
    "last token of an odd vocabulary lost": (
        "head: odd vocabulary",
        "        if split:",
        "        logits[:, lm_head.outputs // 2 * 2 :] = -99\n        if split:",
    ),
    "bias dropped": ("layer: long sums", "out + weight.bias", "out"),
    "end of a sum dropped": ("layer: odd sizes", "inputs @ values.T", "inputs[:, :512] @ values.T[:512]"),
    "K norm weight used for Q": ("layer: head size 128", "(q, layer.q_norm_weight", "(q, layer.k_norm_weight"),
    "K scale used for V": ("layer: ragged batch", "v / layer.v_scale", "v / layer.k_scale"),
    "no clamp": ("layer: clipping", "self.fp8.round(values) if", "values.to(self.fp8.dtype) if"),
    "clips counted from 240": ("layer: clipping", "values.abs() > self.fp8.limit", "values.abs() > 240"),
    "a block is causal": ("drafts: a block that sees itself", " & layer.causal", ""),
    "no Markov bias": ("drafts: Markov bias and confidence", "logits += lines[:, :-1]", "pass"),
    "the block's first line throughout": ("drafts: Markov bias and confidence", " + rows[:, Row.PROPOSED]", ""),
    "no confidence bias": ("drafts: Markov bias and confidence", " + head.confidence_bias[previous]", ""),
    "outputs taken for ids": ("drafts: reduced vocabulary", "[:, head.token_ids]", "[:, : own.shape[1]]"),
    "a tap's update not scaled": ("drafts: context from taps", "update_scale * self._total", "self._total"),
    "draft's clips counted": ("layer: clipping", "if not batch.draft:", "if True:"),
    "faults not counted": ("layer: faults", "~values.isfinite()", "values > math.inf"),
    "one future token seen": ("layer: ragged batch", "(distance < 0)", "(distance < -1)"),
    "window one too wide": ("layer: long contexts in a window", "distance >= window", "distance > window"),
    "one far token lost": ("layer: long contexts", "(distance < 0)", "(distance < 0) | (keys == 1000)"),
    "fractional maximum": ("layer: BF16", "keepdim=True).ceil()", "keepdim=True)"),
    "Q not rounded to FP8": ("layer: FP8 products", "q = values.double() * scales[..., None]", "pass"),
    "probabilities not scaled up": ("layer: FP8 products", "PROBABILITY_SCALE = 128.0", "PROBABILITY_SCALE = 1.0"),
    "order of a sum follows the batch": (
        "invariance: FP8",
        "(inputs @ values.T).float()",
        "sum((a @ b.T).float() for a, b in zip(*(t.chunk(1 + len(inputs) // 16, 1) for t in (inputs, values))))",
    ),
    "capture runs its work": (
        "replay: a recorded step follows the tables",
        "        return work",
        "        return work() or work",
    ),
}
ODD, TIES = "experts: odd sizes, some unused", "experts: static scales, ties"
LAYER_FAULTS |= {
    "weight's blocks off by one": ("blocks: odd sizes", "].T, weight.inputs)", "].T, weight.inputs).roll(1, 1)"),
    "input's blocks off by one": ("blocks: odd sizes", "], weight.inputs)", "], weight.inputs).roll(1, 1)"),
    "first token's block scales": (
        "blocks: experts",
        "spread_blocks(_scales(x)[tokens]",
        "spread_blocks(_scales(x)[:1]",
    ),
    "one scale for all of a token's blocks": (
        "blocks: odd sizes",
        "self.fp8.quantize_blocks(x)",
        "self.fp8.quantize(x); scales = scales[:, None].repeat(1, -(-x.shape[1] // 128))",
    ),
    "NaN hidden in a block's scale": ("blocks: faults", "quantize_blocks(x)", "quantize_blocks(x.nan_to_num())"),
    "weight-only inputs rounded to FP8": (
        "weight-only: odd sizes",
        "_padded(x.to(self.dtype)",
        "_padded(self.fp8.round(x).to(self.dtype)",
    ),
    "weight-only scales dropped": ("weight-only: experts", "if format.quantized and", "if x.scales is not None and"),
    "weight-only block scales applied in BF16": (
        "weight-only: blocks",
        "inputs @ values.T",
        "inputs @ values.T.bfloat16().double()",
    ),
    "first expert's block scales": ("blocks: experts", "[..., own]", "[..., : weight.outputs]"),
    "ties go to the higher expert": (
        TIES,
        "values.argsort(dim=1, descending=True, stable=True)",
        "values.argsort(dim=1, stable=True).flip(1)",
    ),
    "always renormalized": (ODD, "if router.renormalize:", "if True:"),
    "never renormalized": (TIES, "if router.renormalize:", "if False:"),
    "NaN shares hidden": ("experts: faults", "_padded(shares.float(),", "_padded(shares.float().nan_to_num(),"),
    "NaN takes one expert twice": (
        "experts: faults",
        "        shares = scores.gather",
        "        chosen[scores.isnan().any(1)] = 0; shares = scores.gather",
    ),
    "choices noted by position": (ODD, "recent[live[:, Item.SOURCE]]", "recent[live[:, Item.POSITION]]"),
    "other notes wiped": (ODD, "router.recent[live", "router.recent.zero_()[live"),
    "pairs left unsorted": ("experts: ragged batch", "0] = order", "0] = order.sort().values"),
    "pairs counted by the bound": ("experts: ragged batch", "tokens.count * top_k", "tokens.count * 0 + len(table)"),
    "pairs past 4096 lost": ("experts: many pairs", "0] = order", "0] = order.clamp(max=4095)"),
    "one tile for each expert": ("experts: all tokens on one", "table[start:end, 0]", "table[start:end, 0][:64]"),
    "shares dropped": ("experts: ragged batch", "outputs * routes.shares[..., None]", "outputs"),
    "parts in reverse": (TIES, ".transpose(0, 1).contiguous()", ".transpose(0, 1).flip(0)"),
    "an expert's sum follows its load": (
        "invariance: experts with block scales",
        "pairs // pairs_per_input)",
        "pairs // pairs_per_input) * (1 + 2**-23 * (end - start > 8))",
    ),
    "every rank starts at token 0": ("split head: ties across ranks", "split.first : split.first +", ":"),
    "logits not exchanged": ("split head: stored rows and faults", "split.complete(whole)", "pass"),
}
QUANTIZE, MEAN = "values, scales = quantize(x, into.input_scale)", "x = x - into.input_mean"
ROTATE, EXTREMES = "_hadamard(x)", "int8: weights of -128, clipped inputs"
LAYER_FAULTS |= {
    "INT8 by truncation": (
        "int8: odd sizes",
        QUANTIZE,
        f"{QUANTIZE}; values = (x / scales[:, None]).to(torch.int8)",
    ),
    "a zero row divided by zero": ("int8: odd sizes", QUANTIZE, f"{QUANTIZE}; scales = x.abs().amax(-1) / 127"),
    "INT8 inputs clipped at -128": (EXTREMES, QUANTIZE, f"{QUANTIZE}; values[x / scales[:, None] < -127.5] = -128"),
    "INT8 inputs wrap": (EXTREMES, QUANTIZE, f"{QUANTIZE}; values = (x / scales[:, None]).round().int().char()"),
    "-128 read as -127": (EXTREMES, "values[outputs].double()", "values[outputs].double().clamp(min=-127)"),
    "pairs of products saturate 16 bits": (
        EXTREMES,
        "inputs @ values.T",
        "((inputs[:, None] + 128) * values).unflatten(-1, (-1, 2)).sum(-1).clamp(-(2**15), 2**15 - 1).sum(-1)"
        " - 128 * values.sum(-1)",
    ),
    "static INT8 scale ignored": ("int8: long sums, static scales, bias", "(x, into.input_scale)", "(x)"),
    "an outlier clipped": ("int8: an outlier", "quantize(x, into", "quantize(x.clamp(-8, 8), into"),
    "NaN hidden in an INT8 scale": ("int8: faults", "quantize(x, into", "quantize(x.nan_to_num(), into"),
    "NaN hidden by a static scale": (
        "int8: faults under static scales",
        "quantize(x, into",
        "quantize(x.nan_to_num(), into",
    ),
    "first expert's INT8 scales": ("int8: experts", "[..., own]", "[..., : weight.outputs]"),
    "rotation left out": ("rotated: odd sizes", ROTATE, "x"),
    "rotation left out for experts": ("rotated: experts", "format.rotated:", "format.rotated and into.experts == 1:"),
    "rotation left out under a static scale": (
        "rotated: long sums, static scales",
        "format.rotated:",
        "format.rotated and not into.input_scale:",
    ),
    "rotation not normalized": ("rotated: odd sizes", ROTATE, f"8 * {ROTATE}"),
    "rotation of BF16 values": ("rotated: an outlier", "hadamard(x.double())", "hadamard(x.bfloat16().double())"),
    "a rotation's sum follows the batch": (
        "invariance: centred, rotated INT8",
        ROTATE,
        f"{ROTATE} if len(x) > 8 else hadamard(x)",
    ),
    "keys not balanced": ("layer: balanced keys", "if layer.key_balance is not None:", "if False:"),
    "keys not rotated": ("layer: balanced keys", "_hadamard(k * layer.key_balance)", "k * layer.key_balance"),
    "Q multiplied by the balance": ("layer: balanced keys", "q / layer.key_balance", "q * layer.key_balance"),
    "Q takes another head's balance": (
        "layer: balanced keys",
        "repeat_interleave(layer.heads // layer.kv_heads, 0)",
        "repeat(layer.heads // layer.kv_heads, 1)",
    ),
    "half a wide head rotated": (
        "layer: balanced keys, head size 128, QK norm",
        "_hadamard(k * layer.key_balance)",
        "k * layer.key_balance; k[..., :64] = _hadamard(k[..., :64])",
    ),
    "mean left out": ("centred: FP8", MEAN, "pass"),
    "mean left out of INT8": ("centred: INT8", MEAN, "x = x - into.input_mean * into.format.fp8"),
    "mean rounded to BF16": ("centred: FP8", MEAN, f"{MEAN}.bfloat16()"),
    "mean subtracted after the rotation": ("centred: rotated INT8", MEAN, "x = x - hadamard(into.input_mean)"),
}
SAMPLING_FAULTS = {
    "temperature ignored": ("head: greedy and temperature", "scores.double() / temperature", "scores.double()"),
    "half a seed": ("head: greedy and temperature", "slot[Slot.SEED_HIGH]", "0"),
    "confidence of the raw logits": (
        "head: greedy and temperature",
        "float(p.max())",
        "float(logits.softmax(0).max())",
    ),
    "top-k one too many": ("head: top-k, top-p, min-p", "kept[top_k - 1]", "kept[top_k]"),
    "top-p one too many": ("head: top-k, top-p, min-p", "p.cumsum(0) - p < top_p", "(p.cumsum(0) - 2 * p) < top_p"),
    "min-p ignored": ("head: top-k, top-p, min-p", "if min_p > 0:", "if False:"),
    "ties go to the last id": ("head: ties", "int(scores.argmax())", "len(scores) - 1 - int(scores.flip(0).argmax())"),
    "repetition ignores the sign": ("head: bias and penalties", "seen * repetition", "seen / repetition"),
    "prompt counted in penalties": ("head: bias and penalties", "[slot[Slot.PROMPT] :].bincount", ".bincount"),
    "presence counted as frequency": ("head: bias and penalties", "(counts > 0) *", "counts *"),
    "drafts left out of the history": ("head: bias and penalties", ":position].long()", ": slot[Slot.LENGTH]].long()"),
    "first mask used throughout": ("head: bans and masks", "position - slot[Slot.LENGTH], ids", "0, ids"),
    "ban lasts one too long": ("head: bans and masks", "position < ban", "position <= ban"),
    "ban matches the prompt": ("head: bans and masks", "[slot[Slot.PROMPT] :].flip", ".flip"),
    "rank from zero": ("head: logprobs", ".sum() + 1", ".sum()"),
    "prompt logits not kept": ("head: logprobs", "state.logits[index] = logits", "pass"),
    "draft shares the target's noise": ("head: standard rule", "= Noise.DRAFT", "= Noise.SHARED"),
    "redraw from p": ("head: standard rule", "scores = residual.log()", "pass"),
    "accept with the wrong uniform": ("head: standard rule", "Noise.ACCEPT", "Noise.SHARED"),
    "a copy tested as a model's draft": ("drafts: lookup beside a model", " and not row[Row.COPIED]", ""),
    "empty mask not reported": ("head: faults", "Pick(-Fault.NOTHING_ALLOWED)", "Pick(0)"),
}
LEDGER_FAULTS = {
    "draft limit ignored": ("drafts: limits", "min(end, draft.limit)", "end"),
    "drafts up to the limit": ("drafts: limits", "LIMIT] - 1 - end", "LIMIT] - end"),
    "finished row still runs": ("drafts: limits", "LENGTH] < slot[Slot.LIMIT]", "LENGTH] > 0"),
    "masks past the draft's limit": ("drafts: masks after the text", "min(wanted, draft.limit + 1 - end)", "wanted"),
    "masks stay cached": ("drafts: masks after the text", "span[Span.COUNT], known)", "span[Span.COUNT], 999)"),
    "block cut to the drafts": ("drafts: a block that sees itself", "(1, block - 1 +", "(1, wanted - 1 +"),
    "fill-in read as anchor-first": ("drafts: a block that sees itself", "wanted, draft.fill_in,", "wanted, 0,"),
    "no shift": ("drafts: context from taps", "(draft.shift if draft else 0)", "0"),
    "carried from a rejected draft": ("drafts: context from taps", "=cached - 1 - first", "=count - 1"),
    "excerpt wins ties": ("drafts: lookup", "(text, excerpt)", "(excerpt, text)"),
    "copy past the excerpt": ("drafts: lookup", "else excerpt[end:]", "else excerpt[end:] * BINS"),
    "one policy for all rows": ("drafts: lookup", "Policy.COPY_INSTEAD if", "Policy.COPY_ALONE if"),
    "a model drafts after a copy": ("drafts: lookup beside a model", "if copied:", "if False:"),
    "odds of the last draft only": ("drafts: thresholds", "Row.CONFIDENCE : Row", "Row.CONFIDENCE + index : Row"),
    "GO ignored": ("drafts: thresholds", " and odds >= policy[Policy.GO, index]", ""),
    "earliest match": ("drafts: lookup", "range(len(source) - 1, size - 1, -1)", "range(size, len(source))"),
    "shortest match": ("drafts: lookup", "min(longest, length), shortest - 1, -1", "shortest, longest + 1"),
    "rejected draft stays cached": ("head: greedy and temperature", "min(slot[Slot.DRAFT_CACHED], ", "max(slot[2], "),
    "failed row goes on": ("head: faults", "slot[Slot.LIMIT] = 0", "pass"),
}
SIGMOID, SINKS = "experts: sigmoid, in groups", "family: sinks, clamps and expert biases"
WIDEST, GATED_SHARE = "family: heads of 512, V norm, GELU, capped logits", "experts: one rank's, gated"
LAYER_FAULTS |= {
    "router's logits through BF16": (SIGMOID, "ranked = logits = _sum(", "ranked = logits = self._total("),
    "bias left out of the choice": (SIGMOID, "scores.float() + router.choice_bias", "scores.float()"),
    "bias in the shares": (SIGMOID, "scores.gather(1, chosen)", "ranked.double().gather(1, chosen)"),
    "a group worth its best": (SIGMOID, "groups.topk(2)", "groups.topk(1)"),
    "all groups count": (SIGMOID, "if router.groups == 1:", "if True:"),
    "shares not scaled": (SIGMOID, "shares *= router.share_scales[chosen]", "pass"),
    "NaN hidden from a sigmoid": (
        "experts: sigmoid faults",
        "logits = _sum(logits[",
        "logits = _sum(logits.nan_to_num()[",
    ),
    "other ranks' parts not cleared": (GATED_SHARE, "unrouted=0.0", "unrouted=1.0"),
    "the first expert as the gate": (GATED_SHARE, "gate[:, taken, -1:]", "gate[:, taken, :1]"),
    "state not scaled": (GATED_SHARE, "states * scale", "states"),
    "one rank's squares": ("family: QK norm across heads", "squares[:, : len(q)]", "squares[:1, : len(q)]"),
    "Q's squares for K": ("family: QK norm across heads", "k * factors[:, 1]", "k * factors[:, 0]"),
    "sinks in base 2": (SINKS, "-1, 1, 1) / math.log(2) - top", "-1, 1, 1) - top"),
    "sinks at the probabilities' scale": ("family: sinks with FP8 products", ".double() / unit", ".double()"),
    "pages before the window read": (SINKS, "max(first_position + 1 - window, 0), end", "end"),
    "gate clamped below too": (SINKS, "gate.clamp(max=CLAMP)", "gate.clamp(-2, CLAMP)"),
    "up not clamped": (SINKS, "up.clamp(-CLAMP, CLAMP)", "up"),
    "the first expert's bias": (SINKS, "weight.bias[own]", "weight.bias[: weight.outputs]"),
    "no output gate": ("family: gated heads of 256", "if layer.gated and", "if False and"),
    "V not normed": (WIDEST, "if layer.v_norm:", "if False:"),
    "exact GELU": (WIDEST, 'approximate="tanh"', 'approximate="none"'),
    "logits not capped": (WIDEST, "if head.cap:", "if False:"),
    "one scale for a latent's two parts": (
        "latent: decoding",
        "positions]) / layer.k_scale",
        "positions]) / layer.v_scale",
    ),
    "rotary queries at their own scale": ("latent: decoding", " * (layer.k_scale / layer.v_scale)", ""),
    "the end of a key as its value": ("latent: decoding", "[..., : layer.head_size]", "[..., -layer.head_size :]"),
    "every head the first's matrix": (
        "latent: decoding",
        "heads, matrices)",
        "heads, matrices[:1].expand_as(matrices))",
    ),
    "z not gated by SiLU": ("delta: ragged batch", "normed * silu(z)", "normed * z.sigmoid()"),
}
DELTA_FAULTS = {
    "taps in reverse": ("delta: ragged batch", "layer.taps.T", "layer.taps.flip(0).T"),
    "stale inputs before the start": ("delta: ragged batch", "before[:, None] < 0", "before[:, None] < -9"),
    "q not scaled": ("delta: ragged batch", " * DELTA_HEAD**-0.5", ""),
    "a and b swapped": ("delta: ragged batch", "b, a =", "a, b ="),
    "key heads in turn": ("delta: prompts", "repeat_interleave(heads // layer.key_heads, 0)", "repeat(3, 1)"),
    "update before the decay": ("delta: ragged batch", "(decayed * k)", "(memory * k)"),
    "an old state multiplied by zero": (
        "delta: ragged batch",
        "torch.zeros_like(layer.states[slot])",
        "0 * layer.states[slot]",
    ),
    "accepted drafts not replayed": ("delta: rollback", "min(int(layer.held[slot]), first), first", "0"),
    "drafts taken in": ("delta: rollback", "min(int(state.slots[slot, Slot.LENGTH]), end)", "end"),
}
FAULTS = {
    name: (module, *fault)
    for module, faults in (
        (reference, LAYER_FAULTS),
        (sampling, SAMPLING_FAULTS),
        (ledger, LEDGER_FAULTS),
        (delta, DELTA_FAULTS),
    )
    for name, fault in faults.items()
}


def _copy(module, old="", new=""):
    source = inspect.getsource(module)
    assert not old or source.count(old) == 1, "the reference has changed; plant this fault again"
    copy = types.ModuleType(module.__name__)
    exec(source.replace(old, new), vars(copy))
    return copy


@pytest.mark.slow
@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught(fault):
    module, case, old, new = FAULTS[fault]
    back_end = _copy(reference, old, new) if module is reference else _copy(reference)
    if module is not reference:
        setattr(back_end, module.__name__.rpartition(".")[2], _copy(module, old, new))
    with pytest.raises(Mismatch):
        CASES[case](back_end.ReferenceKernels(E4M3FNUZ))
