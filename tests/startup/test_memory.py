import shutil
from dataclasses import is_dataclass

import pytest
import torch
from safetensors.torch import load_file

from fp8spec import LLM, Fp8SpecError
from fp8spec.config import EngineConfig, SpeculativeConfig
from fp8spec.kernels.formats import FP8, INT8, INT8_ROTATED
from fp8spec.models.families import FAMILIES
from fp8spec.startup.memory import GIB, Device
from fp8spec.startup.resolve import dry_run, resolve
from tests.helpers import tiny


def pair(target, draft, **options):
    return EngineConfig(target, speculative=SpeculativeConfig(model=draft), **options)


def tensors_in(part, skipped=("kernels", "cache", "states", "held", "pending", "recent")):
    if torch.is_tensor(part):
        return {part}
    if is_dataclass(part):
        part = [value for name, value in vars(part).items() if name not in skipped]
    return {tensor for each in part for tensor in tensors_in(each)} if isinstance(part, list | tuple) else set()


def held_bytes(model):
    return sum(tensor.nbytes for tensor in tensors_in(model))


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
        assert model.layers[0].mixer.attention.cache.data_ptr() % (256 * 1024) == 0
        assert sum(layer.mixer.attention.cache.nbytes for layer in model.layers) == plan.parts[f"{role} KV pool"]
        assert held_bytes(model) == pytest.approx(plan.parts[f"{role} weights"], rel=0.005)


@pytest.mark.parametrize("model_type", FAMILIES)
def test_the_plan_counts_every_family_s_weights(tmp_path, model_type):
    llm = LLM(tiny.write_model(tmp_path, **tiny.family(model_type) | dict(tie_word_embeddings=False)), dtype="float32")
    parts, model = llm.engine.memory.parts, llm.engine.runner.step.target
    assert parts["target weights"] == held_bytes(model)
    assert parts["target KV pool"] + parts.get("window pool", 0) == sum(each.cache.nbytes for each in model.attentions)
    rules = [layer.mixer.rule for layer in model.layers if hasattr(layer.mixer, "rule")]
    memory = [part for rule in rules for part in (rule.states, rule.held, rule.pending, rule.recent)]
    assert parts.get("recurrent states", 0) == sum(part.nbytes for part in memory)


@pytest.mark.parametrize("format", [FP8, INT8, INT8_ROTATED], ids=lambda format: format.name)
@pytest.mark.parametrize("model_type", ["qwen2", "qwen3_moe"])
@pytest.mark.parametrize("load_format", ["auto", "dummy"])
def test_the_plan_counts_8_bit_weights_with_their_statistics_and_biases(tmp_path, format, model_type, load_format):
    source = tiny.write_model(tmp_path / "source", **tiny.family(model_type))
    llm = LLM(
        tiny.write_quantized(source, tmp_path, format, centred=True, balanced=True),
        dtype="float32",
        load_format=load_format,
    )
    model = llm.engine.runner.step.target
    assert model.layers[1].feed_forward.down.input_mean is not None
    assert model.layers[1].mixer.attention.key_balance is not None
    assert llm.engine.memory.parts["target weights"] == held_bytes(model)


def test_a_built_in_shape_can_be_planned_in_int8():
    rotated = dict(quantization_config=tiny.quark_config(INT8_ROTATED))
    fp8, int8 = (dry_run(EngineConfig("llama-3.1-8b", hf_overrides=each), "mi300x") for each in ({}, rotated))
    assert int8 == fp8.replace("(FP8 weights", "(rotated INT8 weights") != fp8


def test_a_small_pool_lowers_the_default_context_and_says_so(caplog):
    setup = resolve(EngineConfig("smollm2-135m", kv_cache_memory_bytes=2**24), Device.named("h100"), weights=False)
    assert setup.limits.max_len == setup.memory.tokens == 1408 and "context limit" in caplog.text


@pytest.mark.parametrize("kv", ["auto", "bfloat16", "fp8"])
def test_float32_weights_stay_float32_whatever_the_cache(tmp_path, kv):
    def refine(tensors):
        tensors.update({name: tensor.float() * 1.001 for name, tensor in tensors.items()})

    folder = tiny.edit_weights(tiny.write_model(tmp_path), refine)
    llm = LLM(folder, dtype="float32", kv_cache_dtype=kv)
    model, stored = llm.engine.runner.step.target, load_file(tmp_path / "model.safetensors")
    assert model.layers[1].feed_forward.down.values.equal(stored["model.layers.1.mlp.down_proj.weight"])
    assert model.lm_head.values.equal(stored["lm_head.weight"])
    assert llm.engine.memory.parts["target weights"] == held_bytes(model)
    assert "float32 weights" in str(llm.engine.setup)


@pytest.mark.parametrize("drafter", [dict(method="ngram"), dict(method="none"), dict(model="llama-3.2-1b")])
def test_the_plan_counts_the_drafts_probabilities_only_if_they_are_kept(drafter):
    speculative = SpeculativeConfig(rejection_sample_method="standard", **drafter)
    setup = resolve(EngineConfig("llama-3.1-8b", speculative=speculative), Device.named("mi300x"), weights=False)
    state = setup.allocate_state(torch.device("meta"))
    assert (state.proposals is not None) == ("model" in drafter)
    assert setup.memory.parts["sampling state"] == sum(t.nbytes for t in vars(state).values() if t is not None)


@pytest.mark.parametrize("length, sequences, fitting", [(1000, 256, 6), (1024, 256, 6), (1025, 256, 5), (1000, 4, 4)])
def test_the_plan_says_how_many_full_length_requests_fit(length, sequences, fitting):
    config = EngineConfig("smollm2-135m", max_model_len=length, max_num_seqs=sequences, num_gpu_blocks_override=100)
    assert dry_run(config, "h100").endswith(f"at the full context of {length:,} tokens: {fitting}")


def test_folders_with_only_a_config_can_be_planned(tmp_path, target):
    shutil.copy(f"{target}/config.json", tmp_path)
    plan = dry_run(pair(str(tmp_path), str(tmp_path)), "mi300x")
    assert plan == dry_run(pair(target, target), "mi300x").replace(target, str(tmp_path))
    assert "draft KV pool" in dry_run(pair(target, str(tmp_path)), "mi300x")


def test_a_mistaken_shape_is_explained():
    with pytest.raises(Fp8SpecError, match=r"'llama-3-8b' is not a folder, .* built-in shape \(llama-3.1-8b, "):
        dry_run(EngineConfig("llama-3-8b"), "mi300x")
    with pytest.raises(Fp8SpecError, match="built-in shape with no weights; add --dry-run"):
        LLM("smollm2-135m")
