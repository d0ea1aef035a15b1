"""The Triton kernels' logic, in the interpreter: e4m3fnuz as on gfx942, and e4m3fn in both weight layouts."""

import pytest
import tiny
from interpreter import interpreted
from support import generate
from sweep import cases
from workloads import FP8, check_one_answer

from fp8spec import LLM
from fp8spec.doctor.parity import CASES
from fp8spec.kernels.triton import TritonKernels

SLOW = ("layer: a large batch", "invariance: BF16 in a window", "invariance: bounds of a long prompt")
USUAL = {
    "gfx942": [name for name in CASES if name not in SLOW],
    "gfx950": ["layer: FP8 products", "layer: clipping", "head: FP8 weights"],
    "sm_90": ["layer: odd sizes", "layer: BF16", "layer: long sums", "layer: faults", "head: FP8 weights"],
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


@interpreted
def test_only_the_request_decides_its_answer(pair):
    events = check_one_answer(*pair, "triton", seeds=range(2), count=2, max_len=24, longest_output=7)
    assert events["accepted"] > 0
