"""A projection, not a measurement: decoding on MI300X, from bytes moved and launches counted."""

from typing import NamedTuple

from fp8spec.models.heads.spec import Block, HeadSpec, named_head
from fp8spec.models.shapes import NAMED
from fp8spec.models.spec import ModelSpec

BANDWIDTH = 0.8 * 5.3e12  # of the data sheet's peak
LAUNCH_SECONDS = 4e-6  # assumed, for each kernel of a graph
CONTEXT = 2048
COLLECTIVE_SECONDS = 15e-6  # assumed, for a small all-gather
TARGETS = (("llama-3.1-8b", 1), ("llama-3.1-70b", 1), ("llama-3.1-70b", 8))  # and their ranks
ACCEPTANCE = 0.72  # assumed for a draft model; what SmolLM2 135M gets from the 1.7B, greedily
# Drafts, and tokens for each pass of the target on chat and on predictable text. docs/performance.md has the sources.
PUBLISHED = {
    "eagle3": (7, 2.66, 5.30),
    "dflash": (7, 3.11, 5.33),
    "dspark": (7, 3.72, 6.17),
    "pard": (8, 2.72, 3.83),
    "suffix": (15, 1.0, 5.3),
}


class Cost(NamedTuple):
    bytes: float
    launches: int  # as tests/kernels/triton/test_step.py counts them, with the `select` that top-p takes
    collectives: int = 0

    @property
    def seconds(self) -> float:
        """Up to 16 rows are far from the matrix cores' limit, so they cost as one does."""
        return self.bytes / BANDWIDTH + self.launches * LAUNCH_SECONDS + self.collectives * COLLECTIVE_SECONDS


def one_pass(spec: ModelSpec, head_bytes: float, kv_bytes: int = 1) -> Cost:
    weights = sum(matrix.outputs * matrix.inputs for layer in spec.layers for matrix in layer.matrices.values())
    cache = CONTEXT * kv_bytes * sum(layer.mixer.cached_values for layer in spec.layers)
    return Cost(weights + cache + head_bytes, 10 * len(spec.layers) + 6)


def target_pass(name: str, ranks: int) -> Cost:
    """Each sum over ranks is a `fold` and an all-gather. The head's three exchanges take torch's copies besides."""
    spec = ModelSpec.named(name).shard(ranks)
    own = one_pass(spec, 2 * spec.vocab * spec.hidden / ranks)
    sums = 2 * len(spec.layers)
    return own if ranks == 1 else Cost(own.bytes, own.launches + sums + 13 + ranks, sums + 3)


def head_step(name: str, method: str, drafts: int) -> Cost:
    """Tapping the target, writing the context, and drafting."""
    head = HeadSpec.parse(named_head(NAMED[name], method), ModelSpec.named(name))
    body, taps = head.body, len(head.taps)
    draft = one_pass(body, head.outputs * body.hidden, kv_bytes=2)
    fc = 2 * taps * head.tap_width * body.hidden
    if not isinstance(head.kind, Block):
        qkv = body.layers[0].matrices["qkv"]
        return Cost(fc + qkv.outputs * qkv.inputs + drafts * draft.bytes, taps + 11 + drafts * 20)
    kv = sum(layer.mixer.cached_values for layer in body.layers) * body.hidden
    markov = drafts * head.kind.markov_rank * head.outputs
    picks = 6 * drafts - 2 if markov else 0
    return Cost(fc + kv + draft.bytes + markov, taps + 4 + 3 * len(body.layers) + draft.launches + picks)


def main() -> None:
    small = ModelSpec.named("llama-3.2-1b")
    draft = one_pass(small, small.vocab * small.hidden)
    print("| Target | Drafter | Drafts | GB a step | Launches | Chat, tokens/s | Predictable text |")
    print("|" + " --- |" * 7)
    for name, ranks in TARGETS:
        target = target_pass(name, ranks)
        yields = [sum(ACCEPTANCE**index for index in range(k + 1)) for k in range(9)]
        k = max(range(9), key=lambda k: yields[k] / (target.seconds + k * draft.seconds))
        rows = {"none": (0, Cost(0, 0), 1.0, 1.0)}
        rows["draft_model"] = k, Cost(k * draft.bytes, k * draft.launches), yields[k], yields[k]
        for method, (drafts, *lengths) in PUBLISHED.items():
            cost = {"pard": draft, "suffix": Cost(0, 1)}.get(method) or head_step(name, method, drafts)
            rows[method] = drafts, cost, *lengths
        for method, (drafts, cost, *lengths) in rows.items():
            step = Cost(target.bytes + cost.bytes, target.launches + cost.launches, target.collectives)
            rates = " | ".join(f"{length / step.seconds:,.0f}" for length in lengths)
            print(f"| {name} x {ranks} | `{method}` | {drafts} | {step.bytes / 1e9:.1f} | {step.launches} | {rates} |")


if __name__ == "__main__":
    main()
