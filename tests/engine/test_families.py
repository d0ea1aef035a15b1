"""In every family, only the request decides its answer: not drafts, batches, chunks, windows or preemption."""

import random

import pytest

from fp8spec import LLM, Fp8SpecError
from fp8spec.kernels.formats import FP8
from tests.helpers import published, tiny
from tests.helpers.drafts import edit_config
from tests.helpers.support import generate
from tests.helpers.workloads import check_one_answer, draw_requests, run


@pytest.mark.slow
@pytest.mark.parametrize("family", published.NEWER)
def test_only_the_request_decides_its_answer(tmp_path, family):
    source = published.write_family(tmp_path / "source", family)
    target = tiny.write_quantized(source, tmp_path / "fp8", FP8, centred=True, kv_scale=0.05, balanced=True)
    draft = tiny.write_draft(tmp_path / "draft", **tiny.family(family))
    events = check_one_answer(target, draft, "cpu", seeds=range(8), precision={})
    assert events["accepted from draft_model"] and events["rejected"] and events["preemptions"]
    assert bool(events["cache_hits"]) != family.startswith("qwen3_5")
    if family in published.WITH_MTP:
        events = check_one_answer(target, draft, "cpu", seeds=range(4), precision={}, speculative_config={})
        assert events["accepted from mtp"] and events["rejected"]


def test_a_delta_net_drops_the_masks_of_a_parallel_draft(tmp_path):
    target = tiny.write_model(tmp_path / "target", **tiny.family("qwen3_5_text"))
    draft = edit_config(tiny.write_model(tmp_path / "draft", **tiny.family("qwen3_5_text")), pard_token=5)
    llm = LLM(target, spec_model=draft, speculative_config=dict(num_speculative_tokens=6, quantization="auto"))
    llm_of_itself = LLM(draft, spec_model=draft, spec_tokens=6)
    assert generate(llm, ["the cat"], max_tokens=40) == generate(llm_of_itself, ["the cat"], max_tokens=40)
    (own,) = llm_of_itself.engine.stats.by_drafter.values()
    assert own.accepted[0] == own.drafted[0] > 5  # its first draft follows no mask, so it is the target's own token


def test_the_plan_says_that_a_delta_net_turns_the_prefix_cache_off(tmp_path, target):
    model = tiny.write_model(tmp_path, **tiny.family("qwen3_5_text"))
    assert "prefix cache: off" in str(LLM(model).engine.setup)
    assert "prefix cache: off" in str(LLM(target, spec_model=model).engine.setup)
    assert "prefix cache" not in str(LLM(target).engine.setup)


def test_fp8_products_are_refused_for_latents(tmp_path):
    with pytest.raises(Fp8SpecError, match="fp8_attention is not supported with latent attention"):
        LLM(tiny.write_model(tmp_path, **tiny.family("deepseek_v3")), fp8_attention=True)


@pytest.mark.slow
@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("family", ["mistral", "gpt_oss", "gemma3_text"])
def test_a_small_window_pool_gives_the_answers_of_a_whole_cache(tmp_path, family, overlap):
    model = tiny.write_model(tmp_path, **tiny.family(family))
    whole = LLM(model, spec_method="none", disable_hybrid_kv_cache_manager=True, enable_prefix_caching=False).engine
    page_bytes = 16 * whole.setup.target.kv_bytes_per_token
    options = dict(max_num_batched_tokens=48, async_scheduling=overlap, spec_model=model, spec_tokens=4)
    room = 16 * page_bytes + (6 if family == "mistral" else 11) * page_bytes  # the draft keeps every token
    engine = LLM(model, kv_cache_memory_bytes=room, max_model_len=256, **options).engine
    assert whole.memory.window_pages == 0 and 0 < engine.memory.window_pages < 16 == engine.memory.pages

    rng = random.Random(0)
    requests = draw_requests(rng, 24, engine.vocab_size, longest_prompt=200, longest_output=50)
    assert run(engine, requests, rng) == run(whole, requests)
    stats = engine.stats
    assert stats.accepted_tokens and stats.prefix_cache_hits and stats.kv_cache_usage == 0
