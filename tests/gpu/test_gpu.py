"""What only a GPU can show. Run with `scripts/gpu-check`, which can also try these tests on a CPU."""

import json
import os
from statistics import median

import pytest
import torch
from typer.testing import CliRunner

from fp8spec import LLM
from fp8spec.cli.main import app
from fp8spec.conformance.invariance import check_far_experts, check_far_pages
from fp8spec.conformance.parity import CASES, cases_for
from fp8spec.kernels.select import select_kernels
from fp8spec.kernels.support import TRITON
from fp8spec.microbench.serving import run_arrivals
from tests.helpers import published, tiny
from tests.helpers.support import generate, kl, prompt_logits
from tests.helpers.workloads import FP8, check_one_answer

BACKEND = os.environ.get("FP8SPEC_TEST_BACKEND", "triton")
asked = "FP8SPEC_TEST_BACKEND" in os.environ  # a missing GPU is then a failure
pytestmark = pytest.mark.skipif(not (asked or torch.cuda.is_available()), reason="needs a GPU")
SMALL = dict(max_model_len=96, max_num_seqs=4, kv_cache_memory_bytes=2**24, **FP8)


@pytest.mark.parametrize("case", cases_for(TRITON))
def test_kernels_match_their_twins(case):
    CASES[case](select_kernels(BACKEND))


@pytest.mark.parametrize("check", [check_far_pages, check_far_experts])
def test_offsets_have_64_bits(check):
    check(select_kernels(BACKEND))


def test_a_whole_model_agrees_with_the_reference(target):
    ids = list(range(3, 90))
    gpu, reference = (prompt_logits(LLM(target, backend=name, **SMALL), ids) for name in (BACKEND, "reference"))
    unquantized = prompt_logits(LLM(target, backend="reference"), ids)
    assert kl(reference, gpu) < kl(unquantized, reference)  # closer than FP8 is to BF16


def test_graphs_and_overlap_give_the_tokens_of_eager_plain_decoding(target, draft):
    plain = LLM(target, backend=BACKEND, spec_method="none", enforce_eager=True, async_scheduling=False, **SMALL)
    fast = LLM(target, backend=BACKEND, spec_model=draft, spec_tokens=3, **SMALL)
    prompts = ["the cat", "in a", "one, two, three"]
    want, got = ([output.token_ids for output in generate(llm, prompts, max_tokens=40)] for llm in (plain, fast))
    assert got == want
    assert fast.engine.stats.accepted_tokens > 0
    assert fast.engine.runner.graphs, "capture failed, and the steps ran eagerly"


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_mixture_with_prefetch_is_captured_on_each_rank(tmp_path, ranks):
    if BACKEND == "triton" and ranks > max(torch.cuda.device_count(), 1):
        pytest.skip("needs two GPUs")
    model = tiny.write_model(tmp_path, model_type="mixtral", num_local_experts=8, num_experts_per_tok=2)
    options = dict(SMALL, backend=BACKEND, tensor_parallel_size=ranks)
    want = generate(LLM(model, spec_method="none", enforce_eager=True, **options), ["a", "the cat"], max_tokens=40)
    speculation = dict(model=model, num_speculative_tokens=3, expert_prefetch=True)
    fast = LLM(model, speculative_config=speculation, **options)
    assert generate(fast, ["a", "the cat"], max_tokens=40) == want
    assert fast.engine.stats.accepted_tokens > 0
    assert {phase.name for phase in fast.engine.runner.graphs} == {"draft_pass", "verify"}, "capture failed"


@pytest.mark.parametrize("family", published.NEWER)
def test_each_family_agrees_with_the_reference_and_speculates_from_graphs(tmp_path, family):
    model = published.write_family(tmp_path, family)
    options, ids = dict(SMALL, max_num_seqs=2, max_num_batched_tokens=32), list(range(3, 90))
    plain = LLM(model, backend=BACKEND, spec_method="none", enforce_eager=True, async_scheduling=False, **options)
    reference = prompt_logits(LLM(model, backend="reference", spec_method="none", **options), ids)
    unquantized = prompt_logits(LLM(model, backend="reference", spec_method="none"), ids)
    assert median(map(kl, reference, prompt_logits(plain, ids))) < median(map(kl, unquantized, reference))

    fast = LLM(
        model, backend=BACKEND, spec_model=None if family in published.WITH_MTP else model, spec_tokens=3, **options
    )
    prompts, params = ["the cat", "in a", "one, two, three " * 3], dict(max_tokens=40, temperature=4.0, seed=1)
    assert generate(fast, prompts, **params) == generate(plain, prompts, **params)
    assert fast.engine.stats.accepted_tokens > 0
    assert fast.engine.runner.graphs, "capture failed, and the steps ran eagerly"


def test_only_the_request_decides_its_answer(target, draft):
    events = check_one_answer(target, draft, BACKEND, seeds=range(6), precision=FP8 | {"gpu_memory_utilization": 0.3})
    assert events["accepted"] > 0 and events["rejected"] > 0


def test_steps_under_arrivals_are_replayed_and_compile_nothing(target):
    engine = LLM(target, backend=BACKEND, spec_model=target, spec_tokens=3, **SMALL).engine
    variants = engine.kernels.variants
    run_arrivals(engine, clients=4, longest=30, requests=16)
    assert engine.runner.replayed_steps >= 0.95 * engine.stats.steps and engine.kernels.variants == variants
    assert engine.stats.accepted_tokens > 0


@pytest.mark.skipif(BACKEND != "triton", reason="a CPU skips the slow baselines")
def test_bench_times_every_kernel_beside_torch(tmp_path):
    options = [
        "--model",
        "llama-3.2-1b",
        "--draft",
        "llama-3.2-1b",
        "--batch",
        "16",
        "--spec-tokens",
        "4",
        "--no-serving",
    ]
    result = CliRunner().invoke(app, ["bench", *options, "-o", str(tmp_path / "bench.json")], catch_exceptions=False)
    assert result.exit_code == 0
    for record in json.loads((tmp_path / "bench.json").read_text())["kernels"]:
        assert all(isinstance(seconds, float) for seconds in record["baselines"].values()), record
