"""The checkpoint, against Quark's own in-memory route and Quark's own loader."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, DynamicCache

import fp8spec.quantize.quark  # noqa: F401  (first, so that importing Quark compiles nothing)
from fp8spec import LLM
from fp8spec.models.checkpoint import STATISTICS, Checkpoint
from fp8spec.models.families import FAMILIES
from fp8spec.models.spec import ModelSpec
from fp8spec.models.statistics import pack_statistics
from fp8spec.quantize.pipeline import quantize
from fp8spec.quantize.recipe import Recipe
from fp8spec.quantize.samples import calibration_samples
from fp8spec.text.tokenizer import Tokenizer
from tests.helpers import tiny
from tests.helpers.support import generate, prompt_logits

IDS = torch.randint(3, tiny.VOCAB, (48,), generator=torch.Generator().manual_seed(0)).tolist()
DENSE = [model_type for model_type, family in FAMILIES.items() if family.moe_names is None]


def recipe(scheme="ptpc", **changes):
    default = Recipe.read(scheme=scheme)
    return replace(default, calibration=replace(default.calibration, samples=6, length=64), **changes)


def tensors(folder):
    checkpoint = Checkpoint(Path(folder))
    return {name: checkpoint.read(name) for name in checkpoint.files}


def float_model(folder):
    return AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()


def quark_model(source, folder):
    from quark.torch import import_model_from_safetensors

    return import_model_from_safetensors(float_model(source), str(folder)).float()


@torch.no_grad()
def logits(model):
    return model(torch.tensor([IDS])).logits[0, :-1]


def served_logits(folder):
    return prompt_logits(LLM(folder, spec_method="none", max_model_len=64), IDS)


def distance(a, b):
    return ((a - b).norm() / b.norm()).item()


@pytest.mark.parametrize("scheme", ["ptpc", "static"])
def test_same_checkpoint_as_quarks_in_memory_route(target, tmp_path, scheme):
    from quark.torch import LLMTemplate, ModelQuantizer, export_safetensors
    from quark.torch.quantization.config.type import ScaleType

    plan = recipe(scheme, kv_headroom=1, rounding="nearest")
    quantize(target, tmp_path / "ours", plan)

    config = LLMTemplate.get("llama").get_config({"ptpc": "ptpc_fp8", "static": "fp8"}[scheme], kv_cache_scheme="fp8")
    config.kv_cache_post_rope = True
    config.shared_scale_groups = [["q_proj", "k_proj", "v_proj"], ["gate_proj", "up_proj"]]
    for layer in [
        config.global_quant_config,
        *config.layer_quant_config.values(),
        *config.kv_cache_quant_config.values(),
    ]:
        for spec in filter(None, [layer.weight, layer.input_tensors, layer.output_tensors]):
            spec.scale_type = ScaleType.float32
    samples = [torch.tensor([ids]) for ids in calibration_samples(Tokenizer(target), plan, 256)]
    quantizer = ModelQuantizer(config)
    with torch.no_grad():
        export_safetensors(quantizer.freeze(quantizer.quantize_model(float_model(target), samples)), tmp_path / "quark")

    ours, theirs = tensors(tmp_path / "ours"), tensors(tmp_path / "quark")
    assert ours.keys() == theirs.keys()
    for name, tensor in ours.items():
        if name.endswith("_scale"):
            assert tensor.dtype == torch.float32
            torch.testing.assert_close(tensor, theirs[name], rtol=1e-4, atol=0, msg=name)
        else:
            assert tensor.dtype == (torch.float8_e4m3fn if "_proj" in name else torch.bfloat16)
            assert torch.equal(tensor.float(), theirs[name].float()), name
    configs = [json.loads((tmp_path / side / "config.json").read_text()) for side in ("ours", "quark")]
    assert configs[0]["quantization_config"] == configs[1]["quantization_config"]


@pytest.mark.parametrize("scheme", ["ptpc", "static"])
def test_engine_logits_match_quarks_own_model(target, tmp_path, scheme):
    quantize(target, tmp_path / "out", recipe(scheme))
    theirs, unrounded = logits(quark_model(target, tmp_path / "out")), logits(float_model(target))
    (tmp_path / "out" / STATISTICS).write_bytes(pack_statistics({}))  # Quark's model neither centres nor balances
    ours = served_logits(tmp_path / "out")
    # Both round the same weights, so they are nearer to each other than to the source.
    assert distance(ours, theirs) < 0.85 * distance(theirs, unrounded) < 0.15


@pytest.mark.slow
@pytest.mark.parametrize("model_type", FAMILIES)
def test_kv_scales_cover_what_transformers_caches(tmp_path, model_type):
    source = tiny.write_model(tmp_path / "source", **tiny.family(model_type))
    plan = recipe()
    quantize(source, tmp_path / "out", plan)

    model, peaks, spec = float_model(source), [], ModelSpec.read(Path(source))
    cached = [index for index, layer in enumerate(spec.layers) if layer.attention]
    order = "vk" if model_type == "deepseek_v3" else "kv"  # transformers caches the latent as its key
    for ids in calibration_samples(Tokenizer(source), plan, 256):
        with torch.no_grad():
            cache = model(
                torch.tensor([ids]), past_key_values=None if spec.recurrent else DynamicCache()
            ).past_key_values
        peaks.append([[cache.layers[i].keys.abs().max(), cache.layers[i].values.abs().max()] for i in cached])
    out = tensors(tmp_path / "out")
    scales = [[out[f"model.layers.{i}.self_attn.{x}_proj.output_scale"] for x in order] for i in cached]
    torch.testing.assert_close(torch.tensor(scales) * 448, 2 * torch.tensor(peaks).amax(0), rtol=1e-4, atol=0)

    assert {name for name in out if not name.endswith(("weight_scale", "output_scale"))} == tensors(source).keys()
    if model_type in DENSE and not spec.recurrent:  # Quark's loader wants KV scales of every layer
        assert distance(logits(quark_model(source, tmp_path / "out")), logits(model)) < 0.25


def test_excluding_one_fused_linear_excludes_its_siblings(target, tmp_path):
    quantize(target, tmp_path / "out", recipe(exclude=["*.0.self_attn.k_proj", "model.layers.1.mlp.down_proj"]))
    kept = [f"model.layers.0.self_attn.{x}_proj" for x in "qkv"] + ["model.layers.1.mlp.down_proj"]
    out, source = tensors(tmp_path / "out"), tensors(target)
    assert json.loads((tmp_path / "out/config.json").read_text())["quantization_config"]["exclude"] == [
        "lm_head",
        *kept,
    ]
    for name in kept:
        assert torch.equal(out[f"{name}.weight"], source[f"{name}.weight"]) and f"{name}.weight_scale" not in out
    assert sum(tensor.dtype == torch.float8_e4m3fn for tensor in out.values()) == 14 - len(kept)
    assert "model.layers.0.self_attn.k_proj.output_scale" in out
    assert distance(logits(quark_model(target, tmp_path / "out")), logits(float_model(target))) < 0.25
    assert distance(served_logits(tmp_path / "out"), logits(float_model(target))) < 0.25


def test_kv_scales_follow_a_layer_with_huge_values(target, tmp_path):
    def inflate(weights):  # leaves the model's function as it is
        weights["model.layers.0.self_attn.v_proj.weight"] *= 1024
        weights["model.layers.0.self_attn.o_proj.weight"] /= 1024

    quantize(target, tmp_path / "plain", recipe())
    quantize(tiny.edit_weights(tiny.write_model(tmp_path / "source"), inflate), tmp_path / "huge", recipe())
    plain, huge = tensors(tmp_path / "plain"), tensors(tmp_path / "huge")
    for name in (name for name in plain if name.endswith("output_scale")):
        assert huge[name] == plain[name] * (1024 if ".0.self_attn.v_proj" in name else 1)


def test_static_input_scales_get_the_margin_too(target, tmp_path):
    quantize(target, tmp_path / "tight", recipe("static", kv_headroom=1))
    quantize(target, tmp_path / "default", recipe("static"))
    tight, default = tensors(tmp_path / "tight"), tensors(tmp_path / "default")
    inputs = [name for name in tight if name.endswith("input_scale")]
    assert len(inputs) == 14 and all(default[name] == 2 * tight[name] for name in inputs)


def test_unreached_and_empty_experts_get_safe_scales(tmp_path, caplog):
    caplog.set_level("INFO", "fp8spec")
    block = "model.layers.0.block_sparse_moe"

    def starve(weights):  # of x and -x, one always beats the two zero rows
        router = weights[f"{block}.gate.weight"]
        router[1], router[2:] = -router[0], 0
        for role in ("w1", "w2", "w3"):
            weights[f"{block}.experts.3.{role}.weight"].zero_()

    source = tiny.write_model(tmp_path / "source", model_type="mixtral", num_local_experts=4, num_experts_per_tok=1)
    quantize(tiny.edit_weights(source, starve), tmp_path / "out", recipe("static"))

    out = tensors(tmp_path / "out")
    unreached = json.loads((tmp_path / "out/fp8spec.json").read_text())["unreached_experts"]
    assert unreached[:2] == [f"{block}.experts.2", f"{block}.experts.3"]
    assert f"never reached {len(unreached)} experts" in caplog.text
    assert all(tensor.float().isfinite().all() for tensor in out.values())
    assert all(tensor > 0 for name, tensor in out.items() if name.endswith("_scale"))
    for role in ("w1", "w2", "w3"):
        assert out[f"{block}.experts.2.{role}.input_scale"] == out[f"{block}.experts.0.{role}.input_scale"] != 1
    assert torch.equal(out[f"{block}.gate.weight"], tensors(source)[f"{block}.gate.weight"])
    assert f"{block}.gate" in json.loads((tmp_path / "out/config.json").read_text())["quantization_config"]["exclude"]

    def force(weights):  # now every token goes to one of the two
        router = weights[f"{block}.gate.weight"]
        router[2:], router[:2] = router[:2].clone(), 0

    shard = tmp_path / "out" / "model-00002-of-00004.safetensors"
    force(stored := {name: tensor.clone() for name, tensor in load_file(shard).items()})
    save_file(stored, shard)
    assert distance(served_logits(tmp_path / "out"), logits(float_model(tiny.edit_weights(source, force)))) < 0.3


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["ptpc", "static", "int8"])
@pytest.mark.parametrize("model_type", FAMILIES)
def test_every_architecture_speculates_once_quantized(tmp_path, model_type, scheme):
    options = tiny.family(model_type)
    source, draft = tiny.write_model(tmp_path / "source", **options), tiny.write_draft(tmp_path / "draft", **options)
    quantize(source, out := tmp_path / "out", recipe(scheme), draft)

    llm, plain = LLM(out, spec_tokens=3, max_model_len=64), LLM(out, spec_method="none", max_model_len=64)
    for params in ({}, dict(temperature=0.8, seed=1)):
        assert generate(llm, ["the", "a cat", "on"], **params) == generate(plain, ["the", "a cat", "on"], **params)
    assert 0 < llm.engine.stats.accepted_tokens < llm.engine.stats.draft_tokens
    assert distance(prompt_logits(plain, IDS), logits(float_model(source))) < 0.3

    step = llm.engine.runner.step
    for model in (step.target, step.drafter.model):
        assert all(weight.scales is not None for layer in model.layers for weight in layer.matrices.values())
        assert all(attention.cache.itemsize == 1 for attention in model.attentions)
        routers = [moe.router.weight for moe in model.moe_blocks]
        assert bool(routers) == (model_type not in DENSE) and all(router.scales is None for router in routers)
