"""Each family's published checkpoints load as they are: their configs, their tensors' names, and their formats."""

import re
import shutil
from functools import partial
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from fp8spec import LLM, Fp8SpecError
from fp8spec.config import EngineConfig, SpeculativeConfig
from fp8spec.eval.baseline import Baseline
from fp8spec.models.checkpoint import Checkpoint
from fp8spec.models.reader import Reader
from fp8spec.models.spec import ModelSpec
from fp8spec.quantize.pipeline import quantize
from fp8spec.quantize.recipe import Recipe
from fp8spec.startup.memory import GIB, Device
from fp8spec.startup.resolve import dry_run, resolve
from fp8spec.text.tokenizer import Tokenizer
from tests.helpers import published, tiny
from tests.helpers.support import generate, kl, prompt_logits
from tests.models.test_models import IDS, transformers_logits

OLDER_LAYOUT = dict(prefix="language_model.model.", head="language_model.lm_head.", tower="vision_tower")
# The family of the text model, the type that its own config states, and the layout.
WRAPPERS = {
    "qwen3_5": ("qwen3_5_text", "qwen3_5_text", {}),
    "qwen3_5_moe": ("qwen3_5_moe_text", "qwen3_5_moe_text", {}),
    "qwen3_vl": ("qwen3", "qwen3_vl_text", {}),
    "qwen3_vl_moe": ("qwen3_moe", "qwen3_vl_moe_text", {}),
    "glm4v_moe": ("glm4_moe", "glm4v_moe_text", {}),
    "gemma3": ("gemma3_text", "gemma3_text", OLDER_LAYOUT),
    "gemma4": ("gemma4_text", "gemma4_text", dict(tower="model.vision_tower")),
    "mistral3": ("mistral", "mistral", OLDER_LAYOUT),
    "kimi_k25": ("deepseek_v3", "kimi_k2", OLDER_LAYOUT),
}
QUICK = Recipe.read(None, samples=2, length=32)


def exact_logits(folder, **options):
    return prompt_logits(LLM(folder, dtype="float32", spec_method="none", **options), IDS)


def baseline_logits(folder):
    return torch.cat(list(Baseline(Path(folder), Tokenizer(folder), tiny.VOCAB).logits(IDS)))


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_the_text_model_of_a_multimodal_checkpoint_is_served_quantized_and_judged(tmp_path, wrapper):
    family, text_type, layout = WRAPPERS[wrapper]
    sizes = dict(moe_intermediate_size=96, norm_topk_prob=True) if wrapper == "qwen3_vl_moe" else {}
    model = published.write_family(tmp_path / "model", family, **sizes)
    expected = transformers_logits(model, IDS)
    if wrapper in ("qwen3_5_moe", "qwen3_vl_moe"):
        tiny.edit_weights(model, lambda tensors: published.stack_experts(tensors, wrapper == "qwen3_vl_moe"))
    published.wrap(model, wrapper, text_type, **layout)
    assert_close(exact_logits(model), expected)
    assert_close(baseline_logits(model), expected)

    quantize(model, tmp_path / "out", QUICK)
    llm = LLM(tmp_path / "out")
    assert kl(expected, prompt_logits(llm, IDS)) < 0.2
    assert ("mtp" in llm.engine.setup.methods) == (family in published.WITH_MTP)


@pytest.mark.parametrize(
    ("wrapper", "sections", "vision"),
    [
        ("qwen3_vl", [12, 10, 10], dict(deepstack_visual_indexes=[], out_hidden_size=128, num_position_embeddings=4)),
        ("glm4v_moe", [8, 12, 12], dict(out_hidden_size=128)),
    ],
)
def test_a_text_type_that_is_read_as_another_computes_what_its_own_class_does(tmp_path, wrapper, sections, vision):
    family, text_type, _ = WRAPPERS[wrapper]
    text = AutoConfig.from_pretrained(tiny.write_model(tmp_path, **tiny.family(family))).to_dict()
    text["rope_parameters"]["mrope_section"] = sections
    text |= dict(model_type=text_type) | (dict(use_qk_norm=False) if wrapper == "glm4v_moe" else {})
    vision = dict(depth=1, hidden_size=32, num_heads=2, intermediate_size=32) | vision
    if wrapper == "qwen3_vl_moe":
        del text["norm_topk_prob"]
    config = AutoConfig.for_model(wrapper, text_config=text, vision_config=vision, tie_word_embeddings=False)
    model = tiny.enliven(AutoModelForImageTextToText.from_config(config, dtype=torch.float32)).eval()
    model.save_pretrained(tmp_path)
    assert_close(exact_logits(tmp_path), model(torch.tensor([IDS])).logits[0, :-1])


def test_minimax_turns_only_its_rotary_dim(tmp_path):
    model = published.write_family(tmp_path, "minimax_m2")
    expected = transformers_logits(model, IDS)

    def as_published(config):
        theta = config.pop("rope_parameters")["rope_theta"]
        config.pop("partial_rotary_factor", None)
        config |= dict(rope_theta=theta, rotary_dim=64, use_mtp=True, auto_map=dict(AutoConfig="own.Config"))

    published.edit_config(model, as_published)
    assert_close(exact_logits(model, trust_remote_code=True), expected)
    assert_close(baseline_logits(model), expected)
    assert kl(expected, exact_logits(model, hf_overrides=dict(rotary_dim=128))) > 0.01


def test_a_dense_gemma_4_with_its_own_values_and_a_tied_head(tmp_path):
    changes = dict(enable_moe_block=False, attention_k_eq_v=False, tie_word_embeddings=True)
    model = published.write_family(tmp_path, "gemma4_text", **changes)
    assert_close(exact_logits(model), transformers_logits(model, IDS))
    assert LLM(model).engine.runner.step.target.embedding_scale == 11.3125  # the root of 128, in BF16


@pytest.mark.slow
@pytest.mark.parametrize("family", ["deepseek_v3", "minimax_m2", "qwen3_5_moe_text", "glm4_moe"])
def test_block_scales_follow_rows_that_are_put_in_another_order(tmp_path, family):
    source, kept = published.write_family(tmp_path / "source", family), ["model.layers.1.self_attn.o_proj"]
    model = published.round_in_blocks(source, tmp_path / "fp8", kept, fmt="float8_e4m3fn")
    if family == "qwen3_5_moe_text":
        published.wrap(model, "qwen3_5_moe", family)
    expected, llm = transformers_logits(source, IDS), LLM(model, spec_tokens=2)
    step = llm.engine.runner.step
    assert step.target.layers[1].feed_forward.down.format.blocked and step.target.layers[1].mixer.out.scales is None
    assert sorted(map(kl, expected, prompt_logits(llm, IDS)))[len(IDS) // 2] < 0.02
    if family in published.WITH_MTP:
        assert step.drafter.model.layers[0].feed_forward.down.format.blocked
        params = dict(temperature=8.0, seed=1)
        assert generate(llm, ["a"], **params) == generate(LLM(model, spec_method="none"), ["a"], **params)
        assert llm.engine.stats.accepted_tokens

    calibrated = LLM(model, kv_cache_dtype="fp8", spec_method="none")
    assert sorted(map(kl, expected, prompt_logits(calibrated, IDS)))[len(IDS) // 2] < 0.04
    published.edit_config(model, lambda config: config["quantization_config"].update(activation_scheme=None))
    assert_close(exact_logits(model), expected)  # with no rounding of inputs, nothing is left to differ


@pytest.mark.parametrize("transposed", [False, True])
def test_stacked_experts_have_their_block_scales_stacked_alike(tmp_path, transposed):
    source = published.write_family(tmp_path / "source", "qwen3_moe", hidden_size=384, moe_intermediate_size=256)
    model = published.round_in_blocks(source, tmp_path / "fp8")
    expected = prompt_logits(LLM(model), IDS)
    for suffix in ("", "_scale_inv"):
        tiny.edit_weights(model, partial(published.stack_experts, transposed=transposed, suffix=suffix))
    stored = Checkpoint(Path(model)).stored_name("model.layers.0.mlp.experts.1.up_proj.weight_scale_inv")
    assert stored.endswith("gate_up_proj_scale_inv")
    assert prompt_logits(LLM(model), IDS).equal(expected)


def test_what_is_on_by_default_gives_way_on_a_small_gpu(caplog):
    def plan(name, gpu, **options):
        return resolve(EngineConfig(name, **options), Device.named(gpu), weights=False)

    parts = plan("qwen3.5-27b", "h100").memory.parts
    assert parts["recurrent states"] < parts["target KV pool"]
    limits = plan("gemma-4-31b", "h100").limits
    assert limits.window_pages >= 2 * limits.pages_per_window
    options = dict(tensor_parallel_size=8, gpu_memory_utilization=0.82, hf_overrides=dict(quantization_config=None))
    assert plan("qwen3.5-397b-a17b", "h200", **options).method == "suffix" and "MTP layer does not fit" in caplog.text
    with pytest.raises(Fp8SpecError, match="too little memory"):
        plan("qwen3.5-397b-a17b", "h200", speculative=SpeculativeConfig(method="mtp"), **options)


@pytest.mark.slow
def test_mxfp4_is_widened_exactly_at_load_and_by_quantize(tmp_path):
    source = published.write_family(tmp_path / "source", "gpt_oss")
    model = published.round_to_mxfp4(source, tmp_path / "mxfp4")
    expected = transformers_logits(source, IDS)
    assert_close(exact_logits(model), expected)
    assert_close(baseline_logits(model), expected)
    assert LLM(model).engine.runner.step.target.layers[0].feed_forward.gate_up.format.fp8

    quantize(model, out := tmp_path / "out", QUICK)
    reader, real = Reader(out, ModelSpec.read(out).quantization, torch.device("cpu")), Checkpoint(Path(source))
    for module in ("model.layers.1.mlp.experts.3.up_proj", "model.layers.0.mlp.experts.0.down_proj"):
        weights = real.read(f"{module}.weight").float()
        assert reader.format(module).fp8 and reader.dequantized(module, weights.shape).equal(weights)
    assert kl(expected, prompt_logits(LLM(out), IDS)) < 0.1

    published.edit_config(model, lambda config: config.update(quantization_config=None))
    with pytest.raises(Fp8SpecError, match=r"gate_up_proj_blocks .* must then call for mxfp4"):
        LLM(model)


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("deepseek_v3", dict(model_type="deepseek_v32"), "'deepseek_v32' is not supported, for its sparse indexer"),
        ("deepseek_v3", dict(model_type="glm_moe_dsa"), "its sparse indexer"),
        ("deepseek_v3", dict(index_topk=2048), "the sparse indexer (index_topk)"),
        ("deepseek_v3", dict(scoring_func="softmax"), "scoring_func 'softmax' is not supported"),
        ("deepseek_v3", dict(q_lora_rank=None), "q_lora_rank is None"),
        ("deepseek_v3", dict(kv_lora_rank=256), "a latent of 256 with a rotary key of 64 is not supported"),
        ("glm4_moe", dict(n_group=3), "n_group is 3"),
        ("glm4_moe", dict(topk_group=1), "cannot choose 3 of 8 experts"),
        ("minimax_m2", dict(qk_norm_type="per_head"), "qk_norm_type 'per_head'"),
        ("minimax_m2", dict(attn_type_list=[1, 0]), "lightning attention"),
        ("qwen3_5_text", dict(linear_key_head_dim=64), "linear_key_head_dim 64"),
        ("qwen3_5_text", dict(attn_output_gate=False), "attn_output_gate False"),
        ("gpt_oss", dict(swiglu_limit=5.0), "swiglu_limit 5.0"),
        ("gemma3_text", dict(attn_logit_softcapping=50.0), "attn_logit_softcapping 50.0"),
        ("gemma3_text", dict(use_bidirectional_attention=True), "use_bidirectional_attention True"),
        ("gemma4_text", dict(hidden_size_per_layer_input=256), "per-layer embeddings"),
        ("gemma4_text", dict(num_kv_shared_layers=1), "shared KV layers"),
    ],
)
def test_what_is_not_computed_is_refused_from_the_config_alone(tmp_path, family, changes, message):
    options = dict(num_hidden_layers=2, num_attention_heads=4, num_key_value_heads=2) | tiny.family(family)
    AutoConfig.for_model(**options).save_pretrained(tmp_path)
    published.edit_config(tmp_path, lambda config: config | changes)
    with pytest.raises(Fp8SpecError, match=re.escape(message)):
        dry_run(EngineConfig(str(tmp_path)), "mi300x")


def test_overrides_reach_the_text_model_in_either_form(tmp_path):
    flat = published.write_family(tmp_path / "flat", "qwen3_5_text")
    wrapped = published.wrap(shutil.copytree(flat, tmp_path / "wrapped"), "qwen3_5", "qwen3_5_text")
    yarn = dict(rope_type="yarn", factor=4.0, original_max_position_embeddings=64, partial_rotary_factor=0.25)
    changed = dict(rope_parameters=yarn | dict(rope_theta=1e4, mrope_section=[11, 11, 10]))
    published.edit_config(flat, lambda config: config | changed)
    for overrides in (changed, dict(text_config=changed)):
        assert_close(exact_logits(wrapped, hf_overrides=overrides), transformers_logits(flat, IDS))
    with pytest.raises(Fp8SpecError, match="must be given for each layer type"):
        LLM(published.write_family(tmp_path / "gemma", "gemma3_text"), rope_theta=5e5)


# Billions of parameters as published, and the GPUs that they need.
@pytest.mark.parametrize(
    ("name", "billions", "ranks", "dealt"),
    [
        ("deepseek-r1", 671, 8, False),
        ("kimi-k2", 1026, 8, False),
        ("glm-4.5", 355, 4, False),
        ("minimax-m2", 229, 8, True),
        ("qwen3-235b-a22b", 235, 8, True),
        ("qwen3.5-397b-a17b", 397, 8, False),
        ("qwen3.5-27b", 27, 1, False),
        ("gpt-oss-120b", 117, 1, False),
        ("gemma-3-27b", 27, 1, False),
        ("gemma-4-31b", 31, 1, False),
        ("gemma-4-26b-a4b", 25, 8, True),
    ],
)
def test_the_published_shapes_plan_on_mi300x(name, billions, ranks, dealt):
    setup = resolve(EngineConfig(name, tensor_parallel_size=ranks), Device.named("mi300x"), weights=False)
    spec = setup.target.spec
    shapes = [shape for layer in spec.layers for matrix in layer.matrices.values() for shape in matrix.modules.values()]
    counted = sum(outputs * inputs for outputs, inputs in shapes) + spec.vocab * spec.hidden * (2 - spec.tied)
    assert counted / 1e9 == pytest.approx(billions, rel=0.02)
    assert counted / ranks < setup.memory.parts["target weights"] and setup.memory.total <= 0.92 * 192 * GIB
    assert setup.limits.max_len == spec.max_len
    assert any(moe.expert_parallel for moe in spec.moe_blocks) == dealt


def test_a_plan_that_does_not_fit_names_the_flag_that_would_help():
    for config, advice in (
        (EngineConfig("deepseek-r1", tensor_parallel_size=4, gpu_memory_utilization=0.85), "; divide the model among"),
        (EngineConfig("qwen3.5-27b", max_num_seqs=1024), "; lower --max-num-seqs"),
        (EngineConfig("gemma-3-27b", hf_overrides=dict(sliding_window=0)), "sliding_window is 0"),
    ):
        with pytest.raises(Fp8SpecError, match=advice):
            dry_run(config, "mi300x")
