"""The Triton kernels' logic, in the interpreter: e4m3fnuz as on gfx942, and e4m3fn in both weight layouts."""

import pytest

from fp8spec import LLM
from fp8spec.conformance.parity import CASES
from fp8spec.kernels.triton.backend import TritonKernels
from tests.helpers import heads, tiny
from tests.helpers.drafts import watch_drafts
from tests.helpers.interpreter import interpreted
from tests.helpers.support import generate
from tests.helpers.sweep import TRITON_CASES, cases
from tests.helpers.workloads import FP8, check_one_answer

pytestmark = pytest.mark.slow

SLOW = ("layer: a large batch", "invariance: BF16 in a window", "invariance: bounds of a long prompt")
SLOW += ("blocks: odd sizes", "blocks: prompts", "experts: ragged batch", "experts: many pairs")
SLOW += ("replay: a recorded step follows the router", "invariance: experts with block scales")
SLOW += ("blocks: experts", "invariance: experts within wide bounds")
SLOW += ("weight-only: prompts", "weight-only: experts", "invariance: block scales", "invariance: weight-only")
SLOW += ("invariance: weight-only experts with block scales", "blocks: experts, a scale per token")
SLOW += ("invariance: block scales within wide bounds", "invariance: weight-only within wide bounds")
SLOW += ("int8: prompts", "int8: an outlier", "int8: experts", "rotated: prompts", "rotated: experts in prompts")
SLOW += ("rotated: an outlier", "rotated: faults", "centred: FP8 prompts", "centred: rotated INT8 prompts")
SLOW += ("centred: INT8", "invariance: INT8", "invariance: rotated experts", "invariance: centred FP8")
SLOW += ("invariance: centred, rotated INT8 within wide bounds", "invariance: centred, rotated INT8")
SLOW += ("invariance: balanced keys", "invariance: latents", "invariance: latents within wide bounds")
SLOW += ("invariance: delta net", "invariance: gated heads of 256", "invariance: heads of 512", "invariance: sinks")
SLOW += ("invariance: sigmoid routing", "delta: prompts", "delta: rollback", "latent: BF16 prompts")
SLOW += ("latent: many heads, centred", "family: gated heads of 256 in BF16 prompts")
SLOW += ("family: heads of 512 in BF16 prompts", "experts: sigmoid, in groups", "experts: one rank's, gated")
USUAL = {
    "gfx942": [name for name in TRITON_CASES if name not in SLOW],
    "gfx90a": ["layer: FP8 products", "layer: clipping", "head: FP8 weights", "weight-only: odd sizes"],
    "gfx950": ["layer: FP8 products", "layer: clipping", "head: FP8 weights"],
    "sm_90": ["layer: odd sizes", "layer: BF16", "layer: long sums", "layer: faults", "head: FP8 weights"],
}
USUAL["sm_90"] += ["blocks: experts", "weight-only: blocks", "centred: rotated INT8"]
USUAL["sm_90"] += ["layer: FP8 products", "invariance: range of queries", "layer: faults with FP8 products"]
USUAL["gfx90a"] += ["layer: faults with FP8 products"]
MIXTURES = {
    "mixtral": dict(num_local_experts=4, num_experts_per_tok=2, intermediate_size=64),
    "qwen3_moe": dict(num_experts=6, num_experts_per_tok=3, moe_intermediate_size=32),
}


@pytest.mark.parametrize(("gpu", "case"), [(gpu, case) for gpu, usual in USUAL.items() for case in cases(*usual)])
@interpreted
def test_kernels_match_their_twins(gpu, case):
    CASES[case](TritonKernels(gpu, "cpu"))


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """A target and a draft of one layer each: a launch takes tens of milliseconds here."""
    return [
        write(tmp_path_factory.mktemp("model"), num_hidden_layers=1) for write in (tiny.write_model, tiny.write_draft)
    ]


@interpreted
def test_speculation_gives_the_tokens_of_plain_decoding(pair):
    target, draft = pair

    def decode(**speculation):
        llm = LLM(target, backend="triton", max_model_len=32, max_num_seqs=2, **FP8, **speculation)
        assert llm.engine.kernels.name == "triton"
        return [output.token_ids for output in generate(llm, ["the cat", "in"], max_tokens=7)], llm.engine.stats

    plain, _ = decode(spec_method="none")
    tokens, stats = decode(spec_model=draft, spec_tokens=2)
    assert tokens == plain
    assert 0 < stats.accepted_tokens < stats.draft_tokens


@pytest.mark.parametrize("kind", cases("qwen3_moe", of=MIXTURES))
@interpreted
def test_a_mixture_speculates_to_the_tokens_of_plain_decoding(kind, tmp_path):
    sizes = dict(model_type=kind, num_hidden_layers=1, hidden_size=64, num_attention_heads=2, **MIXTURES[kind])
    target, draft = tiny.write_model(tmp_path / "target", **sizes), tiny.write_draft(tmp_path / "draft", **sizes)

    def decode(**speculation):
        llm = LLM(target, backend="triton", max_model_len=16, max_num_seqs=1, **FP8, **speculation)
        return generate(llm, ["the cat"], max_tokens=6)[0].token_ids, llm.engine.stats

    tokens, stats = decode(spec_model=draft, spec_tokens=2)
    assert tokens == decode(spec_method="none")[0]
    assert stats.accepted_tokens > 0


@pytest.mark.parametrize("case", cases("dspark-fill-in", of=["eagle3.1", "dflash", "dspark-fill-in"]))
@interpreted
def test_a_head_drafts_as_on_the_reference(case, tmp_path):
    """At so high a temperature the shared noise decides, so rounding tips no draft, and some are accepted."""
    target = tiny.write_model(tmp_path / "target", num_hidden_layers=1, vocab_size=heads.VOCABULARY)
    head = dict(model=heads.write_head(tmp_path / "head", case), aux_hidden_state_layer_ids=[0, 1, 1])

    def drafts(backend):
        llm = LLM(target, backend=backend, max_model_len=16, max_num_seqs=1, speculative_config=head, spec_tokens=2)
        rows = watch_drafts(llm)
        generate(llm, ["the cat"], max_tokens=7, temperature=20.0, seed=2)
        assert llm.engine.stats.accepted_tokens
        return [row.drafts for row in rows]

    assert drafts("triton") == drafts("reference")


@interpreted
def test_only_the_request_decides_its_answer(pair):
    events = check_one_answer(*pair, "triton", seeds=range(2), count=2, max_len=24, longest_output=7)
    assert events["accepted"] > 0
