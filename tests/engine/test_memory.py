import pytest
import torch

from fp8spec import LLM, Fp8SpecError
from fp8spec.config import EngineConfig, SpeculativeConfig
from fp8spec.memory import GIB, Device
from fp8spec.setup import dry_run, resolve


def pair(target, draft, **options):
    return EngineConfig(target, speculative=SpeculativeConfig(model=draft), **options)


def test_llama_70b_with_a_1b_draft_fills_one_mi300x():
    config = pair("llama-3.1-70b", "llama-3.2-1b")
    plan = resolve(config, Device.named("mi300x"), weights=False).memory
    assert plan.parts["target weights"] == pytest.approx(68.45e9 + 2 * 2.1e9, rel=0.005)
    assert plan.parts["target KV pool"] == plan.tokens * 80 * 2 * 8 * 128
    assert plan.parts["draft KV pool"] == plan.tokens * 16 * 2 * 8 * 64
    assert 0.919 * 192 * GIB < plan.total <= 0.92 * 192 * GIB
    assert f"{plan.tokens:,} tokens" in dry_run(config, "mi300x")


def test_too_little_memory_fails_with_the_sums():
    with pytest.raises(Fp8SpecError, match=r"too little memory: target weights 67\.\d+ GiB \+ draft weights .* = "):
        dry_run(pair("llama-3.1-70b", "llama-3.2-1b"), "h100")
    with pytest.raises(Fp8SpecError, match=r"4096 tokens at 109824 bytes each .* --kv-cache-memory-bytes"):
        dry_run(pair("smollm2-1.7b", "smollm2-135m", kv_cache_memory_bytes=2**26, max_model_len=4096))


def test_the_plan_is_what_gets_allocated(target, draft, caplog):
    llm = LLM(target, spec_model=draft, kv_cache_memory_bytes=2**20, quantization="fp8", backend="reference")
    plan, step = llm.engine.memory, llm.engine.runner.step
    assert plan.tokens == 2**20 // (2 * 1024)
    for role, model in dict(target=step.target, draft=step.drafter.model).items():
        assert model.layers[0].attention.cache.data_ptr() % (256 * 1024) == 0
        assert sum(layer.attention.cache.nbytes for layer in model.layers) == plan.parts[f"{role} KV pool"]
        held = [model.final_gain, model.layers[0].attention.rotary, model.embedding, model.head]
        held += [
            part for layer in model.layers for name, part in vars(layer).items() if name not in ("attention", "router")
        ]
        tensors = [t for part in held for t in ([part] if torch.is_tensor(part) else [part.values, part.scales])]
        assert sum(t.nbytes for t in tensors if t is not None) == pytest.approx(
            plan.parts[f"{role} weights"], rel=0.005
        )


def test_a_small_pool_lowers_the_default_context_and_says_so(caplog):
    setup = resolve(EngineConfig("smollm2-135m", kv_cache_memory_bytes=2**24), Device.named("h100"), weights=False)
    assert setup.limits.max_len == setup.memory.tokens == 1408 and "context limit" in caplog.text
