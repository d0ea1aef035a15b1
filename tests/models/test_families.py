"""What sets each family apart is read from its config, and what no block computes is refused by name."""

import json
import re
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from fp8spec import LLM, Fp8SpecError
from fp8spec.config import EngineConfig
from fp8spec.kernels.cpu import backend as cpu
from fp8spec.kernels.formats import FP8
from fp8spec.kernels.reference.backend import ReferenceKernels
from fp8spec.models.checkpoint import Checkpoint
from fp8spec.models.families import FAMILIES
from fp8spec.models.quantization import Quantization
from fp8spec.models.quantization.schemes import Scheme
from fp8spec.models.reader import Reader
from fp8spec.models.shapes import NAMED
from fp8spec.models.spec import ModelSpec
from fp8spec.models.weights import WeightLoader
from fp8spec.quantize.pipeline import quantize
from fp8spec.quantize.recipe import Recipe
from fp8spec.startup.resolve import dry_run
from tests.helpers import tiny
from tests.helpers.producers import float_model
from tests.helpers.support import prompt_logits

IDS = [(7 * i * i + 3) % 250 for i in range(24)]
BLOCK = "model.layers.1.block_sparse_moe"
ROPE_BY_TYPE = dict(full_attention=dict(rope_type="default", rope_theta=1e4))


def logits(model, **overrides):
    return prompt_logits(LLM(model, dtype="float32", hf_overrides=overrides), IDS)


def parse(model_type, **changes):
    return ModelSpec.parse(NAMED["smollm2-135m"] | dict(model_type=model_type, num_hidden_layers=2) | changes, "config")


@pytest.fixture(scope="module")
def granitemoe(tmp_path_factory):
    return tiny.write_model(tmp_path_factory.mktemp("granitemoe"), **tiny.family("granitemoe"))


@pytest.mark.parametrize(
    "neutral",
    [
        dict(embedding_multiplier=1.0),
        dict(attention_multiplier=0.125),
        dict(residual_multiplier=1.0),
        dict(logits_scaling=1.0),
    ],
)
def test_each_of_granites_multipliers_matters_in_the_tiny_model(granitemoe, neutral):
    """So the comparison with transformers, which allows 2e-4, would miss none."""
    assert (logits(granitemoe, **neutral) - logits(granitemoe)).abs().max() > 0.5


def test_smollm3_rotates_only_the_layers_that_its_config_names(tmp_path):
    model = tiny.write_model(tmp_path, **tiny.family("smollm3"))
    assert (logits(model, no_rope_layers=[1, 1]) - logits(model)).abs().max() > 0.5
    layers = parse("smollm3", num_hidden_layers=8, pad_token_id=0).layers
    assert [index for index, layer in enumerate(layers) if not any(layer.mixer.rope.frequencies)] == [3, 7]


def test_granites_experts_load_under_the_published_names_and_under_transformers_own(tmp_path, granitemoe):
    published = {name for name in load_file(f"{granitemoe}/model.safetensors") if name.startswith(BLOCK)}
    assert published == {f"{BLOCK}.{part}.weight" for part in ("input_linear", "output_linear", "router.layer")}

    def rename(tensors):
        for name in list(tensors):
            new = name.replace("input_linear.weight", "experts.gate_up_proj").replace("router.layer", "router")
            tensors[new.replace("output_linear.weight", "experts.down_proj")] = tensors.pop(name)

    renamed = tiny.edit_weights(tiny.write_model(tmp_path, **tiny.family("granitemoe")), rename)
    assert logits(renamed).equal(logits(granitemoe))


@pytest.mark.slow
def test_granites_fp8_experts_are_stored_singly_as_vllm_reads_them(tmp_path, granitemoe):
    quantize(granitemoe, tmp_path / "out", Recipe.read(None, rounding="nearest", samples=2, length=16))
    stored = json.loads((tmp_path / "out/model.safetensors.index.json").read_text())["weight_map"]
    experts = [f"{BLOCK}.experts.{e}.{role}_proj" for e in range(4) for role in ("gate", "up", "down")]
    expected = {f"{module}.{tensor}" for module in experts for tensor in ("weight", "weight_scale")}
    assert {name for name in stored if name.startswith(BLOCK)} == expected | {f"{BLOCK}.router.layer.weight"}

    checkpoint = Checkpoint(tmp_path / "out")
    up = f"{BLOCK}.experts.2.up_proj"
    real = checkpoint.read(f"{up}.weight").float() * checkpoint.read(f"{up}.weight_scale").view(-1, 1)
    stack = load_file(f"{granitemoe}/model.safetensors")[f"{BLOCK}.input_linear.weight"]
    torch.testing.assert_close(real, stack[2, 192:].float(), rtol=2**-4, atol=1e-5)


@pytest.mark.slow
def test_excluding_one_matrix_of_one_expert_keeps_its_whole_block_in_bf16(tmp_path, granitemoe):
    recipe = replace(Recipe.read(None, "static", samples=2, length=16), exclude=[f"{BLOCK}.experts.3.down_proj"])
    quantize(granitemoe, tmp_path / "out", recipe)
    layers = LLM(tmp_path / "out").engine.runner.step.target.layers
    kept = [[name for name, weight in layer.matrices.items() if not weight.format.fp8] for layer in layers]
    assert kept == [[], ["gate_up", "down"]]


@pytest.mark.parametrize("model_type", FAMILIES)
def test_a_spec_names_every_matrix_of_a_checkpoint_with_its_shape(tmp_path, model_type):
    folder = Path(tiny.write_model(tmp_path, **tiny.family(model_type)))
    spec, checkpoint = ModelSpec.read(folder), Checkpoint(folder)
    described = {}
    for layer in spec.layers:
        for matrix in layer.matrices.values():
            described |= matrix.modules
    shapes = {name.removesuffix(".weight"): checkpoint.read(name).shape for name in checkpoint.files}
    plain = (*(moe.router_module for moe in spec.moe_blocks), "in_proj_a", "in_proj_b", "expert_gate", "kv_b_proj")
    matrices = {name: shape for name, shape in shapes.items() if ".layers." in name and len(shape) == 2}
    assert described == {name: shape for name, shape in matrices.items() if not name.endswith(plain)}


@pytest.mark.parametrize(
    ("model_type", "changes", "message"),
    [
        ("qwen3", dict(layer_types=["full_attention", "linear_attention"]), "layer 1 has the type 'linear_attention'"),
        ("llama", dict(layer_types=["chunked_attention"] * 2), "layer 0 has the type 'chunked_attention'"),
        ("llama", dict(layer_types=["sliding_attention"] * 2, sliding_window=8), "layer 0 has the type 'sliding_"),
        ("qwen3", dict(rope_parameters=ROPE_BY_TYPE), "rope_parameters for each layer type (full_attention)"),
        ("granite", dict(logits_scaling=0), "logits_scaling is 0; it must be a number above 0"),
        ("granitemoe", dict(residual_multiplier=None), "residual_multiplier is None"),
        ("granitemoe", dict(num_local_experts=2, num_experts_per_tok=3), "num_experts_per_tok is 3"),
        ("granitemoe", dict(hidden_act="gelu"), "activation 'gelu' is not supported"),
        ("smollm3", dict(no_rope_layers=[1], layer_types=["full_attention"] * 2), "no_rope_layers has no entry for"),
    ],
)
def test_what_no_block_computes_is_refused_by_name(model_type, changes, message):
    with pytest.raises(Fp8SpecError, match=f"^config: {re.escape(message)}"):
        parse(model_type, **changes)


@pytest.mark.parametrize(
    ("sizes", "message"),
    [
        (dict(head_dim=32), "head size 32"),
        (dict(intermediate_size=200), "a width of 200"),
        (
            tiny.family("mixtral") | dict(num_local_experts=513, num_hidden_layers=1, intermediate_size=32),
            "513 experts",
        ),
    ],
)
def test_sizes_are_refused_by_the_back_end_that_lacks_them(tmp_path, target, sizes, message):
    model = tiny.write_model(tmp_path / "model", **sizes)
    with pytest.raises(Fp8SpecError, match=f"{message} is not supported by the cpu back end"):
        LLM(model)
    with pytest.raises(Fp8SpecError, match=f"the draft: .*{message}"):
        LLM(target, spec_model=model)
    with pytest.raises(Fp8SpecError, match=f"{message} is not supported by the triton back end"):
        dry_run(EngineConfig(model), "mi300x")
    with pytest.raises(Fp8SpecError, match=message):
        quantize(model, tmp_path / "out", Recipe.read(None))


def test_the_fallback_on_the_reference_back_end_runs_its_own_sizes(tmp_path, monkeypatch):
    monkeypatch.setattr(cpu, "available_isas", list)
    model = tiny.write_model(tmp_path, head_dim=32)
    assert prompt_logits(LLM(model), IDS).isfinite().all()
    assert "target weights" in dry_run(EngineConfig(model))


@pytest.mark.parametrize("model_type", ["llama", "granite", "granitemoe"])
def test_a_window_in_the_config_of_a_family_without_one_is_ignored_as_in_transformers(tmp_path, model_type):
    model = tiny.write_model(tmp_path / "stray", **tiny.family(model_type), sliding_window=8)
    expected = float_model(model)(torch.tensor([IDS])).logits[0, :-1]
    torch.testing.assert_close(logits(model), expected, atol=2e-4, rtol=0)
    with pytest.raises(Fp8SpecError, match="has no key 'sliding_window'"):
        logits(tiny.write_model(tmp_path / "plain", **tiny.family(model_type)), sliding_window=8)


def load_gate_up(quantization):
    """The format that the plan gives each module of a Mixtral's experts, and the matrix that loads, of dummy values."""
    matrix = parse("mixtral", num_local_experts=2, intermediate_size=32).layers[0].matrices["gate_up"]
    loader = WeightLoader(Reader(None, quantization, torch.device("cpu")), ReferenceKernels(), torch.bfloat16, False)
    weight = loader.matrix(matrix, matrix)
    return {quantization.format(module) for module in matrix.modules}, weight


@pytest.mark.parametrize(("pattern", "fp8"), [("re:.*gate.*", True), ("*.mlp.experts.*", False), ("*.w[13]", False)])
def test_mixtrals_experts_are_planned_in_the_format_that_they_load_in(pattern, fp8):
    planned, weight = load_gate_up(replace(Quantization.uniform(FP8), exclude=(pattern,)))
    assert planned == {weight.format} and weight.format.fp8 == fp8


def test_experts_with_static_and_with_dynamic_inputs_are_refused_together():
    rules = ((("*.experts.0.*",), Scheme(static=True)), (("*",), Scheme()))
    with pytest.raises(Fp8SpecError, match="other experts run as one matrix, so they must share a scheme"):
        load_gate_up(Quantization(rules))
