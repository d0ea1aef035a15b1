"""The table of checks for a back end. `CASES[name](kernels)` returns quietly, or raises `Mismatch`."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

from fp8spec.conformance.compare import Mismatch, require
from fp8spec.conformance.drafting import check_context, check_lookup, check_markov, check_mix, check_speculation
from fp8spec.conformance.families import DELTA, GATED, GEMMA, GPT_OSS, LATENT, MINIMAX, SIGMOID, check_rollback
from fp8spec.conformance.invariance import check_invariance, check_range_of_queries, check_replay, check_wide_bounds
from fp8spec.conformance.model import Model
from fp8spec.conformance.scene import BLANK, POISON, Design, Scene, Sequence
from fp8spec.conformance.split_head import check_shares, check_split_head
from fp8spec.conformance.twin import Twin
from fp8spec.kernels import formats
from fp8spec.kernels.protocol import Kernels
from fp8spec.kernels.support import Support
from fp8spec.layout import MAX_BANS, MAX_BIASES, MAX_DRAFTS, NO_LIMIT, DraftPass, Fault, Reads, Row, Sampling, Slot

__all__ = ["CASES", "Mismatch", "cases_for"]

SMALL = Design()
ODD = Design(hidden=576, intermediate=416, heads=9, kv_heads=3)
BF16 = Design(weights=formats.BF16, fp8_cache=False)
WIDE_HEADS = Design(hidden=256, heads=8, kv_heads=1, head_size=128, page_size=32)
DEEP = Design(hidden=128, intermediate=2304, heads=2, kv_heads=1)  # its last GEMM is long enough to be split
ALL_FP8 = replace(WIDE_HEADS, heads=2, fp8_products=True, lm_head=formats.FP8)
BALANCED = Design(balanced_keys=True)
MANY_HEADS = Design(heads=32, kv_heads=2, page_size=64)
HEAD_ONLY = Design(hidden=64, intermediate=0)
MIXTURE = Design(intermediate=96, heads=2, kv_heads=1, experts=4)
# No size fills a tile, and experts outnumber the tokens of a small batch.
ODD_MIXTURE = replace(MIXTURE, hidden=160, intermediate=32, experts=37, top_k=5, renormalize=False, recent=True)
BLOCKS = Design(
    hidden=288, intermediate=160, heads=2, kv_heads=1, weights=formats.FP8_BLOCKS, lm_head=formats.FP8_BLOCKS
)
WEIGHT_ONLY = replace(BLOCKS, weights=formats.FP8_WEIGHT_ONLY, lm_head=formats.FP8_WEIGHT_ONLY)
BLOCKS_WEIGHT_ONLY = replace(BLOCKS, weights=formats.FP8_BLOCKS_WEIGHT_ONLY, lm_head=formats.BF16)
INT8 = Design(hidden=288, intermediate=160, heads=2, kv_heads=1, weights=formats.INT8)
ROTATED = Design(hidden=192, intermediate=320, heads=3, kv_heads=1, weights=formats.INT8_ROTATED)
CENTRED_FP8 = replace(INT8, weights=formats.FP8, centred=True, bias=True)
CENTRED_ROTATED = replace(ROTATED, centred=True, bias=True)


def _seeded(*sequences: Sequence) -> list[Sequence]:
    return [replace(sequence, seed=seed) for seed, sequence in enumerate(sequences)]


RAGGED = _seeded(
    Sequence(1),
    Sequence(16),
    Sequence(17, temperature=0.8),
    Sequence(35, fresh=5, ending=(BLANK, 7)),  # the first norm gives a row of zeros
    Sequence(7, fresh=7),
    Sequence(33, fresh=2),
)
PROMPTS = _seeded(Sequence(75, fresh=70), Sequence(20), Sequence(50, fresh=19))
LONG = _seeded(Sequence(258, fresh=4), Sequence(512), Sequence(515, fresh=5), Sequence(1027, fresh=4), Sequence(3))

FAVOURITES = {token: 7.0 for token in range(3, 9)}  # so that penalties and bans fall on tokens that would be drawn
_REPETITIVE = Sequence(20, generated=9, alphabet=6, biases=FAVOURITES)
PLAIN = _seeded(*(Sequence(9 + i, temperature=t, draft_lag=i % 3) for i, t in enumerate((0, 0, 0.3, 0.7, 1, 1, 1.6))))
TRUNCATED = _seeded(
    Sequence(5, temperature=1.5, top_k=1),
    Sequence(5, temperature=2.0, top_k=4),
    Sequence(5, temperature=1.0, top_k=10_000),
    Sequence(5, temperature=1.5, sampling_options={Sampling.TOP_P: 0.5}),
    Sequence(5, temperature=1.0, sampling_options={Sampling.TOP_P: 1e-6}),
    Sequence(5, temperature=2.0, sampling_options={Sampling.MIN_P: 0.3}),
    Sequence(5, temperature=3.0, top_k=12, sampling_options={Sampling.TOP_P: 0.6, Sampling.MIN_P: 0.1}),
    Sequence(5, temperature=0.9),
    Sequence(5),
)
PENALIZED = _seeded(
    replace(_REPETITIVE, sampling_options={Sampling.REPETITION: 1.8}),
    replace(
        _REPETITIVE,
        sampling_options={Sampling.REPETITION: 0.5},
        biases=dict.fromkeys(range(268), -9.0),
        temperature=2.0,
    ),
    replace(_REPETITIVE, sampling_options={Sampling.FREQUENCY: 1.5}),
    replace(_REPETITIVE, sampling_options={Sampling.PRESENCE: 2.0}, generated=1),
    replace(
        _REPETITIVE,
        sampling_options={Sampling.REPETITION: 1.2, Sampling.FREQUENCY: -0.4, Sampling.PRESENCE: 1.0},
        temperature=1.0,
    ),
    replace(_REPETITIVE, sampling_options={Sampling.FREQUENCY: 0.05}, length=1100, generated=1050, temperature=1.0),
)
_STEERED = Sequence(8, biases={5: 60.0, 6: 40.0, 7: 20.0})
RESTRICTED = _seeded(
    Sequence(8, biases={token: -100.0 for token in range(0, 268, 2)}),
    replace(_STEERED, bans=((5, 10),)),
    replace(_STEERED, bans=((5, NO_LIMIT, 5), (5, NO_LIMIT, 6, 5), (6, NO_LIMIT, 6))),
    replace(_STEERED, bans=((5, NO_LIMIT, 9),), ending=(9,)),  # the prefix lies in the prompt, so it does not count
    replace(_STEERED, bans=((5, NO_LIMIT, *[9] * 30),), ending=(9,) * 30, length=40, generated=30),
    Sequence(8, temperature=1.0, bans=tuple((line * 256 // MAX_BANS, NO_LIMIT) for line in range(MAX_BANS))),
    Sequence(8, allowed=0.3),
    Sequence(8, allowed=0.1, temperature=1.0, top_k=5),
)
REPORTING = _seeded(
    Sequence(6, logprobs=0),
    Sequence(6, logprobs=20, temperature=1.0),
    Sequence(6, logprobs=3, temperature=0.5, top_k=3, biases=FAVOURITES),
    Sequence(11, fresh=11, scored=True, logprobs=2),
    Sequence(6, temperature=1.0),
)
MANY_BIASES = {token: 1.0 + token % 5 for token in range(4999, 4999 - 3 * MAX_BIASES, -3)}
BIG_VOCABULARY = [*TRUNCATED[1:], *REPORTING[:2], RESTRICTED[-1], Sequence(5, temperature=1.0, biases=MANY_BIASES)]
NUCLEI = _seeded(
    Sequence(5, temperature=0.6, sampling_options={Sampling.TOP_P: 0.9}),
    Sequence(5, temperature=0.3, sampling_options={Sampling.TOP_P: 0.99}),
    Sequence(5, temperature=4.0, sampling_options={Sampling.TOP_P: 0.95}),  # so flat that every tile is read
    Sequence(5, temperature=1.0, top_k=20, sampling_options={Sampling.TOP_P: 0.8}),
    Sequence(5, temperature=9.0, top_k=60),  # more than there are tiles
    Sequence(5, top_k=3),
)
ODD_VOCAB = 259  # like Granite's 49,155, three past a multiple of 256: rows of logits are not aligned
_LAST = ODD_VOCAB - 1
LAST_TOKEN = _seeded(
    *PLAIN[1:5],
    Sequence(6, ending=(_LAST,), biases={_LAST: 60.0}, logprobs=3),
    Sequence(8, allowed=0.3, temperature=1.0),
    Sequence(5, fresh=5, scored=True, logprobs=2),
    TRUNCATED[6],
)


def _layer(design: Design, sequences: list[Sequence], kernels: Kernels, chunks: list[int] | None = None) -> Scene:
    scene = Scene(Twin(kernels), design, sequences)
    Model(scene).run(scene.plan(chunks, spare=3))
    return scene


def _tight_bounds(kernels: Kernels) -> None:
    scene = Scene(Twin(kernels), SMALL, [Sequence(30, fresh=17)])
    model = Model(scene)
    for chunk in (16, 1, 1):
        model.run(scene.plan([chunk]))


def _clipping(kernels: Kernels) -> None:
    scene = Scene(Twin(kernels), replace(SMALL, kv_range=1.37, input_range=1.1), RAGGED[2:5])
    model, shape = Model(scene), scene.plan(room=1)
    model.run(scene.draft_shape(shape), DraftPass())
    require(not scene.state.slots[:, Slot.CLIPPED].any(), "a draft's clipped values were counted")
    model.run(shape)
    require(min(scene.column(Row.CLIPPED)) > 0, "no value was clipped")


def _faults(design: Design, kernels: Kernels) -> None:
    """A NaN fails its own request and no other, as does a mask that allows nothing."""
    poisoned = Sequence(12, ending=(POISON,))
    sequences = _seeded(Sequence(5), poisoned, replace(poisoned, top_k=3, temperature=1.0), Sequence(5, allowed=0.0))
    expected = [Fault.NONE, Fault.NOT_FINITE, Fault.NOT_FINITE, Fault.NOTHING_ALLOWED]
    if design.intermediate and not design.delta:  # only the fault counter tells of a chunk that has no sample
        sequences.append(Sequence(9, fresh=4, ending=(POISON, 4, 4, 4)))
        expected.append(Fault.NOT_FINITE)
    scene = Scene(Twin(kernels), design, sequences)
    target, shape = Model(scene), scene.plan([1] * len(sequences), room=1)
    Model(scene, blur=0.5).run(scene.draft_shape(shape), DraftPass())
    target.run(shape)
    require(scene.column(Row.FAULT) == expected, f"faults {scene.column(Row.FAULT)}, expected {expected}")


ENDINGS = _seeded(
    *(Sequence(10, left=left) for left in (0, 1, 2, 3, 4)),
    *(Sequence(length, temperature=0.5) for length in (22, 23, 24, 25, 40)),  # around a draft limit of 24
    Sequence(18, fresh=18),  # still in its prompt for one step
    Sequence(20, draft_lag=15),
)
ECHOES = _seeded(
    Sequence(1),
    Sequence(2, ending=(4, 4)),
    Sequence(9, ending=(3, 4, 5, 6, 7, 8, 9, 10, 11)),
    Sequence(12, ending=(4, 5, 6, 7, 9, 5, 6, 8, 3, 4, 5, 6)),  # the longer match beats the later one
    Sequence(8, ending=(4, 5, 7, 4, 5, 8, 4, 5)),
    Sequence(30, alphabet=2, left=3),
    Sequence(30, alphabet=2, left=0),
    Sequence(60, alphabet=3),
    Sequence(1500, alphabet=12),
    Sequence(2300, ending=(BLANK, 6, 7, 8, *range(9, 200), *[200] * 2000, BLANK, 6, 7)),
)


WITH_OPTIONS = _seeded(*PLAIN[1:5], TRUNCATED[6], PENALIZED[2], RESTRICTED[6], Sequence(6, biases={5: 60.0}))
FILL_IN = DraftPass(Reads.NEWEST, block=5, mask_token=9, fill_in=1)


def _block(design: Design, sequences: list[Sequence], kernels: Kernels) -> None:
    scene = Scene(Twin(kernels), design, sequences)
    Model(scene).run(scene.draft_shape(scene.plan(room=4, spare=1), FILL_IN.block), FILL_IN)
    require(max(scene.column(Row.SUBMITTED)) == 4, "the case needs a whole run")


def _crowd(kernels: Kernels) -> None:
    """More rows than fit one tile of any kernel, with padding among them."""
    sequences = _seeded(*(Sequence(4 + i % 7, fresh=1 + i % 3, temperature=i % 2) for i in range(70)))
    _layer(HEAD_ONLY, sequences, kernels, [0 if i % 9 == 4 else 2 for i in range(70)])


def _large_batch(kernels: Kernels) -> None:
    """Several row tiles of the prompt kernels, and more rows and stored samples than one block of scratch holds."""
    decoding = (Sequence(5 + i % 9, temperature=i % 2, top_k=4 * (i % 3)) for i in range(258))
    _layer(
        replace(SMALL, fp8_products=True),
        _seeded(*decoding, Sequence(600, fresh=590), Sequence(270, fresh=260)),
        kernels,
    )


def _many_pairs(kernels: Kernels) -> None:
    """The most experts, and more pairs than routing sorts in one step."""
    design = replace(MIXTURE, hidden=64, intermediate=32, experts=512, top_k=8, recent=True)
    _layer(design, [Sequence(530, fresh=525)], kernels)


def _full_run(kernels: Kernels) -> None:
    """The longest run of drafts, all accepted: a greedy head follows a strong bias, and the text repeats that token."""
    scene = Scene(Twin(kernels), SMALL, [Sequence(20, ending=(5, 5, 5), biases={5: 60.0})])
    shape = scene.plan(room=MAX_DRAFTS)
    scene.kernels.look_up(scene.state, shape.rows, 1, 2)
    Model(scene).run(shape)
    require(scene.column(Row.EMITTED) == [MAX_DRAFTS + 1], "not every draft was accepted")


CASES: dict[str, Callable[[Kernels], object]] = {
    "layer: ragged batch": partial(_layer, SMALL, RAGGED),
    "layer: padding rows and unfinished prompts": partial(_layer, SMALL, RAGGED, chunks=[0, 1, 0, 2, 3, 2]),
    "layer: empty batch": partial(_layer, SMALL, RAGGED[:2], chunks=[0, 0]),
    "layer: tight bounds": _tight_bounds,
    "layer: odd sizes": partial(_layer, ODD, RAGGED[2:]),
    "layer: long sums": partial(_layer, replace(DEEP, bias=True), RAGGED[2:4]),
    "layer: BF16": partial(_layer, replace(BF16, bias=True), RAGGED),
    "layer: BF16 weights, FP8 cache and head": partial(
        _layer, replace(SMALL, weights=formats.BF16, lm_head=formats.FP8), RAGGED
    ),
    "layer: static scales, bias, QK norm": partial(_layer, Design(input_range=7.3, bias=True, qk_norm=True), RAGGED),
    "layer: head size 128": partial(_layer, replace(WIDE_HEADS, qk_norm=True), RAGGED),
    "layer: balanced keys": partial(_layer, replace(BALANCED, heads=6), RAGGED[2:5]),
    "layer: balanced keys, head size 128, QK norm": partial(
        _layer, replace(BALANCED, head_size=128, qk_norm=True), RAGGED[2:4]
    ),
    "layer: faults with balanced keys": partial(_faults, BALANCED),
    "layer: multipliers": partial(
        _layer, Design(softmax_scale=0.07, embedding_scale=12.3, update_scale=0.22), RAGGED[2:5]
    ),
    "layer: prompts": partial(_layer, replace(SMALL, bias=True, heads=6), PROMPTS),
    "layer: decoding beside prompts": partial(_layer, SMALL, [*LONG[:2], Sequence(300, fresh=40, seed=9), LONG[4]]),
    "layer: BF16 prompts in a window": partial(_layer, replace(BF16, window=24, kv_heads=4), PROMPTS),
    "layer: long contexts": partial(_layer, SMALL, LONG),
    "layer: long contexts in a window": partial(_layer, replace(WIDE_HEADS, window=300, fp8_cache=False), LONG),
    "layer: a very long context": partial(_layer, replace(BF16, kv_heads=1, page_size=128), [Sequence(8450, fresh=3)]),
    "layer: FP8 products": partial(_layer, replace(SMALL, fp8_products=True, weights=formats.BF16), [*RAGGED, LONG[2]]),
    "layer: FP8 products in prompts": partial(_layer, replace(WIDE_HEADS, fp8_products=True, heads=2), PROMPTS),
    "layer: a large batch": _large_batch,
    "layer: clipping": _clipping,
    "layer: faults": partial(_faults, SMALL),
    "layer: faults with FP8 products": partial(_faults, replace(SMALL, fp8_products=True)),
    "layer: BF16 faults": partial(_faults, BF16),
    "layer: longest run of drafts": _full_run,
    "blocks: odd sizes": partial(_layer, BLOCKS, RAGGED[2:4]),
    "blocks: long sums, static scales, bias": partial(
        _layer, replace(DEEP, weights=formats.FP8_BLOCKS_PER_TOKEN, input_range=7.3, bias=True), RAGGED[2:4]
    ),
    "blocks: prompts": partial(_layer, BLOCKS, PROMPTS),
    "blocks: experts": partial(_layer, replace(BLOCKS, experts=3), RAGGED[2:4]),
    "blocks: long sums": partial(_layer, replace(DEEP, heads=3, weights=formats.FP8_BLOCKS, bias=True), RAGGED[2:4]),
    "blocks: less than one": partial(_layer, replace(BLOCKS, hidden=64, intermediate=32, heads=1), RAGGED[2:4]),
    "blocks: experts, a scale per token": partial(
        _layer, replace(BLOCKS, weights=formats.FP8_BLOCKS_PER_TOKEN, experts=3), RAGGED[2:4]
    ),
    "blocks: faults": partial(_faults, BLOCKS),
    "weight-only: odd sizes": partial(_layer, WEIGHT_ONLY, RAGGED[2:4]),
    "weight-only: long sums, bias": partial(
        _layer, replace(DEEP, weights=formats.FP8_WEIGHT_ONLY, bias=True), RAGGED[2:4]
    ),
    "weight-only: prompts": partial(_layer, WEIGHT_ONLY, PROMPTS),
    "weight-only: experts": partial(_layer, replace(WEIGHT_ONLY, experts=3), RAGGED[2:4]),
    "weight-only: blocks": partial(_layer, BLOCKS_WEIGHT_ONLY, RAGGED[2:4]),
    "weight-only: experts with blocks": partial(_layer, replace(BLOCKS_WEIGHT_ONLY, experts=3), RAGGED[2:4]),
    "weight-only: faults": partial(_faults, WEIGHT_ONLY),
    "int8: odd sizes": partial(_layer, INT8, RAGGED[2:4]),
    "int8: prompts": partial(_layer, replace(INT8, bias=True), PROMPTS),
    "int8: long sums, static scales, bias": partial(
        _layer, replace(DEEP, weights=formats.INT8, input_range=3.1, bias=True), RAGGED[2:4]
    ),
    "int8: weights of -128, clipped inputs": partial(
        _layer, replace(INT8, overdrive=4.0, input_range=0.9), [*RAGGED[2:4], PROMPTS[2]]
    ),
    "int8: an outlier": partial(_layer, replace(INT8, outlier=12.0), RAGGED[2:4]),
    "int8: experts": partial(_layer, replace(INT8, experts=3), RAGGED[2:4]),
    "int8: faults": partial(_faults, INT8),
    "int8: faults under static scales": partial(_faults, replace(INT8, input_range=3.1)),
    "rotated: odd sizes": partial(_layer, ROTATED, RAGGED[2:4]),
    "rotated: prompts": partial(_layer, ROTATED, PROMPTS),
    "rotated: long sums, static scales": partial(
        _layer, replace(DEEP, weights=formats.INT8_ROTATED, input_range=3.1), RAGGED[2:4]
    ),
    "rotated: long contexts, head size 128": partial(
        _layer, replace(WIDE_HEADS, heads=2, weights=formats.INT8_ROTATED), LONG[2:4]
    ),
    "rotated: an outlier": partial(_layer, replace(ROTATED, outlier=12.0), RAGGED[2:4]),
    "rotated: experts": partial(_layer, replace(ROTATED, experts=3), RAGGED[2:4]),
    "rotated: experts in prompts": partial(_layer, replace(ROTATED, intermediate=64, experts=3), PROMPTS),
    "rotated: faults": partial(_faults, ROTATED),
    "centred: FP8": partial(_layer, CENTRED_FP8, RAGGED[2:4]),
    "centred: FP8 prompts": partial(_layer, CENTRED_FP8, PROMPTS),
    "centred: FP8 in long contexts": partial(_layer, CENTRED_FP8, LONG[2:4]),
    "centred: INT8": partial(_layer, replace(CENTRED_FP8, weights=formats.INT8), RAGGED[2:4]),
    "centred: rotated INT8": partial(_layer, CENTRED_ROTATED, RAGGED[2:4]),
    "centred: rotated INT8 prompts": partial(_layer, CENTRED_ROTATED, PROMPTS),
    "centred: faults": partial(_faults, CENTRED_ROTATED),
    "experts: ragged batch": partial(_layer, MIXTURE, RAGGED, chunks=[1, 0, 1, 4, 7, 2]),
    "experts: empty batch": partial(_layer, MIXTURE, RAGGED[:2], chunks=[0, 0]),
    "experts: odd sizes, some unused": partial(_layer, ODD_MIXTURE, RAGGED[2:4]),
    "experts: BF16, all chosen": partial(
        _layer, replace(MIXTURE, weights=formats.BF16, experts=3, top_k=3), RAGGED[3:]
    ),
    "experts: static scales, ties": partial(
        _layer, replace(MIXTURE, input_range=3.1, experts=8, top_k=3, distinct_experts=4), RAGGED[3:]
    ),
    "experts: all tokens on one": partial(_layer, replace(MIXTURE, experts=16, top_k=1, distinct_experts=1), PROMPTS),
    "experts: many pairs": _many_pairs,
    "experts: faults": partial(_faults, replace(MIXTURE, recent=True)),
    "experts: sigmoid, in groups": partial(_layer, SIGMOID, RAGGED[2:5]),
    "experts: sigmoid, ties, shares as they are": partial(
        _layer, replace(SIGMOID, experts=8, groups=(4, 3), distinct_experts=2, renormalize=False), RAGGED[2:4]
    ),
    "experts: sigmoid faults": partial(_faults, replace(SIGMOID, experts=12)),
    "experts: one rank's, gated": partial(
        _layer, replace(MIXTURE, experts=6, held=(2, 2), shared_gate=True), RAGGED[2:5]
    ),
    "family: QK norm across heads": partial(_layer, MINIMAX, RAGGED[2:4]),
    "family: sinks, clamps and expert biases": partial(_layer, GPT_OSS, [*RAGGED[:4], LONG[0]]),
    "family: sinks with FP8 products": partial(_layer, replace(GPT_OSS, fp8_products=True, experts=0), RAGGED[:4]),
    "family: sinks, BF16": partial(_layer, replace(GPT_OSS, fp8_cache=False, experts=0), RAGGED[:4]),
    "family: faults with clamps": partial(_faults, GPT_OSS),
    "family: gated heads of 256": partial(_layer, GATED, [*RAGGED[2:4], LONG[0]]),
    "family: gated heads of 256 in BF16 prompts": partial(_layer, replace(GATED, fp8_cache=False, window=40), PROMPTS),
    "family: heads of 512, V norm, GELU, capped logits": partial(_layer, GEMMA, [RAGGED[3], LONG[0], REPORTING[2]]),
    "family: heads of 512 in BF16 prompts": partial(_layer, replace(GEMMA, fp8_cache=False), PROMPTS),
    "family: faults under a cap": partial(_faults, replace(HEAD_ONLY, logit_cap=3.0)),
    "latent: decoding": partial(_layer, LATENT, [*RAGGED[2:4], LONG[0]]),
    "latent: BF16 prompts": partial(_layer, replace(LATENT, weights=formats.BF16, fp8_cache=False), PROMPTS),
    "latent: many heads, centred": partial(
        _layer, replace(LATENT, heads=18, weights=formats.FP8, centred=True, bias=True), RAGGED[2:4]
    ),
    "latent: faults": partial(_faults, LATENT),
    "delta: ragged batch": partial(_layer, DELTA, RAGGED, chunks=[1, 1, 0, 4, 7, 2]),
    "delta: prompts": partial(_layer, replace(DELTA, heads=6, kv_heads=2, weights=formats.FP8_BLOCKS), PROMPTS),
    "delta: rollback": check_rollback,
    "delta: faults": partial(_faults, DELTA),
    "head: greedy and temperature": partial(check_speculation, HEAD_ONLY, PLAIN),
    "head: FP8 weights": partial(
        check_speculation, replace(HEAD_ONLY, hidden=192, lm_head=formats.FP8), PLAIN[1:5], steps=1
    ),
    "head: top-k, top-p, min-p": partial(check_speculation, HEAD_ONLY, TRUNCATED),
    "head: bias and penalties": partial(check_speculation, HEAD_ONLY, PENALIZED),
    "head: bans and masks": partial(check_speculation, HEAD_ONLY, RESTRICTED),
    "head: logprobs": partial(check_speculation, HEAD_ONLY, REPORTING),
    "head: ties": partial(check_speculation, replace(HEAD_ONLY, distinct=67), [*TRUNCATED, *REPORTING[:2]], steps=1),
    "head: large vocabulary": partial(
        check_speculation, replace(HEAD_ONLY, vocab=5000), BIG_VOCABULARY, steps=1, drafts=1
    ),
    "head: nuclei of a large vocabulary": partial(
        check_speculation, replace(HEAD_ONLY, vocab=5000), NUCLEI, steps=2, drafts=1
    ),
    "head: odd vocabulary": partial(
        check_speculation, replace(HEAD_ONLY, vocab=ODD_VOCAB), LAST_TOKEN, steps=1, drafts=2
    ),
    "head: standard rule": partial(
        check_speculation, HEAD_ONLY, [*PLAIN[1:], *TRUNCATED[1:7:2], PENALIZED[4]], standard=True
    ),
    "head: faults": partial(_faults, HEAD_ONLY),
    "head: many rows": _crowd,
    "split head: ties across ranks": partial(
        check_split_head, design=replace(HEAD_ONLY, distinct=67), sequences=PLAIN[:5], firsts=(0, 131)
    ),
    "split head: stored rows and faults": partial(
        check_split_head,
        design=replace(HEAD_ONLY, lm_head=formats.FP8),
        sequences=[*PLAIN[3:5], TRUNCATED[1], PENALIZED[4], *REPORTING[2:4], Sequence(12, ending=(POISON,))],
        firsts=(0, 5, 150),
    ),
    "split head: nuclei": partial(
        check_split_head, design=replace(HEAD_ONLY, vocab=1300), sequences=[*NUCLEI, PLAIN[0]], firsts=(0, 650)
    ),
    "ranks: shares of a sum": check_shares,
    "drafts: thresholds": partial(check_speculation, HEAD_ONLY, [*PLAIN, *TRUNCATED[:4]], drafts=4, choosy=True),
    "drafts: limits": partial(check_speculation, HEAD_ONLY, ENDINGS, layout=DraftPass(limit=24)),
    "drafts: lookup": partial(check_lookup, HEAD_ONLY, ECHOES),
    "drafts: lookup beside a model": partial(check_mix, HEAD_ONLY),
    "drafts: reduced vocabulary": partial(check_speculation, HEAD_ONLY, WITH_OPTIONS, reduced=True),
    "drafts: reduced vocabulary, standard rule": partial(
        check_speculation, HEAD_ONLY, WITH_OPTIONS, reduced=True, standard=True
    ),
    "drafts: masks after the text": partial(
        check_speculation, HEAD_ONLY, [*ENDINGS, *PENALIZED[2:5]], layout=DraftPass(limit=24, block=4, mask_token=9)
    ),
    "drafts: a block": partial(
        check_speculation, HEAD_ONLY, [*ENDINGS[:6], *WITH_OPTIONS], layout=replace(FILL_IN, fill_in=0), choosy=True
    ),
    "drafts: a block that sees itself": partial(_block, replace(SMALL, causal=False), [*ENDINGS[1:4], Sequence(254)]),
    "drafts: a block in a window": partial(_block, replace(BF16, causal=False, window=9), RAGGED[1:3]),
    "drafts: Markov bias and confidence": partial(check_markov, HEAD_ONLY, [*ENDINGS[:4], *WITH_OPTIONS]),
    "drafts: context from taps": partial(check_context, replace(DEEP, update_scale=0.7), [*ENDINGS[:4], *RAGGED[2:5]]),
    "replay: a recorded step follows the tables": partial(check_replay, design=SMALL),
    "replay: a recorded step follows the router": partial(check_replay, design=MIXTURE),
    "invariance: range of queries": check_range_of_queries,
    "invariance: FP8": partial(check_invariance, design=replace(DEEP, heads=3), length=524, fresh=24),
    "invariance: BF16 in a window": partial(check_invariance, design=replace(BF16, window=40), length=80, fresh=72),
    "invariance: FP8 products and head": partial(check_invariance, design=ALL_FP8, length=1030, fresh=12),
    "invariance: experts with block scales": partial(
        check_invariance, design=replace(BLOCKS, experts=3), length=30, fresh=24
    ),
    "invariance: block scales": partial(check_invariance, design=BLOCKS, length=30, fresh=24),
    "invariance: weight-only": partial(check_invariance, design=WEIGHT_ONLY, length=30, fresh=24),
    "invariance: weight-only experts with block scales": partial(
        check_invariance, design=replace(BLOCKS_WEIGHT_ONLY, experts=3), length=30, fresh=24
    ),
    "invariance: latents": partial(check_invariance, design=LATENT, length=290, fresh=40),
    "invariance: latents within wide bounds": partial(check_wide_bounds, design=LATENT, length=300, spare=520),
    "invariance: delta net": partial(check_invariance, design=DELTA, length=30, fresh=24),
    "invariance: gated heads of 256": partial(check_invariance, design=GATED, length=290, fresh=40),
    "invariance: heads of 512": partial(check_invariance, design=GEMMA, length=290, fresh=40),
    "invariance: sinks": partial(check_invariance, design=GPT_OSS, length=290, fresh=40),
    "invariance: sigmoid routing": partial(
        check_wide_bounds, design=replace(SIGMOID, hidden=512), length=20, spare=520
    ),
    "invariance: balanced keys": partial(check_invariance, design=BALANCED, length=30, fresh=24),
    "invariance: INT8": partial(check_invariance, design=replace(DEEP, weights=formats.INT8), length=30, fresh=24),
    "invariance: rotated experts": partial(check_invariance, design=replace(ROTATED, experts=3), length=30, fresh=24),
    "invariance: centred FP8": partial(check_invariance, design=CENTRED_FP8, length=30, fresh=24),
    "invariance: centred, rotated INT8": partial(check_invariance, design=CENTRED_ROTATED, length=30, fresh=24),
    "invariance: centred, rotated INT8 within wide bounds": partial(
        check_wide_bounds, design=CENTRED_ROTATED, length=20, spare=520
    ),
    "invariance: experts within wide bounds": partial(
        check_wide_bounds, design=replace(MIXTURE, hidden=512), length=20, spare=520
    ),
    "invariance: block scales within wide bounds": partial(check_wide_bounds, design=BLOCKS, length=20, spare=520),
    "invariance: weight-only within wide bounds": partial(check_wide_bounds, design=WEIGHT_ONLY, length=20, spare=520),
    "invariance: bounds of a short prompt": partial(check_wide_bounds, design=DEEP, length=770, spare=130),
    "invariance: bounds of a long prompt": partial(check_wide_bounds, design=MANY_HEADS, length=770, spare=2100),
}


def cases_for(support: Support) -> dict[str, Callable[[Kernels], object]]:
    """The cases whose weight formats a back end lists."""
    return {name: case for name, case in CASES.items() if _formats(case) <= set(support.formats)}


def _formats(case: Callable[[Kernels], object]) -> set[formats.WeightFormat]:
    """Those of the case's design. A case that is given none keeps to the default formats."""
    arguments = (*case.args, *case.keywords.values()) if isinstance(case, partial) else ()
    design = next((argument for argument in arguments if isinstance(argument, Design)), SMALL)
    return {design.weights, design.lm_head}
