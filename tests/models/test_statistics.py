"""The file of input means and key balances: what they gain, that they leave the model as it was, and refusals."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file
from torch.utils._python_dispatch import TorchDispatchMode

from fp8spec import LLM, Fp8SpecError
from fp8spec.kernels.formats import FP8, INT8, INT8_ROTATED
from fp8spec.kernels.reference.backend import ReferenceKernels
from fp8spec.models.checkpoint import STATISTICS
from fp8spec.models.loading import check_loads
from fp8spec.models.reader import Reader
from fp8spec.models.spec import ModelSpec
from fp8spec.models.statistics import pack_statistics, read_statistics
from fp8spec.models.weights import WeightLoader
from tests.helpers import tiny
from tests.helpers.support import kl, prompt_logits

IDS = list(range(40, 90))
LAYER = "model.layers.1"
DOWN = f"{LAYER}.mlp.down_proj"
BALANCE = f"{LAYER}.self_attn.k_proj.key_balance"
VERSION_1 = {"fp8spec_statistics_version": "1"}


@pytest.fixture
def folder(tmp_path, target):
    return Path(tiny.write_quantized(target, tmp_path / "model", FP8))


@pytest.mark.parametrize("format", [FP8, INT8, INT8_ROTATED], ids=lambda format: format.name)
def test_centring_spares_inputs_with_a_large_mean(tmp_path, format):
    """Here a bias on V gives o_proj's inputs a mean of 30, and o_proj's own bias takes its effect back out."""
    attention, mean = f"{LAYER}.self_attn", torch.full((256,), 30.0)

    def shift(tensors):
        tensors[f"{attention}.v_proj.bias"] = tensors[f"{attention}.v_proj.bias"].float() + 30
        tensors[f"{attention}.o_proj.bias"] = tensors[f"{attention}.o_proj.bias"].float() - weight @ mean

    def logits():
        return prompt_logits(LLM(tmp_path, dtype="float32"), IDS)

    tiny.write_quantized(tiny.write_model(tmp_path / "source", attention_bias=True), tmp_path, format, kv_scale=None)
    reader = Reader(tmp_path, ModelSpec.read(tmp_path).quantization, torch.device("cpu"))
    weight = reader.dequantized(f"{attention}.o_proj", (128, 256))
    unshifted = logits()
    tiny.edit_weights(tmp_path, shift)
    uncentred = kl(unshifted, logits())
    tiny.write_statistics(tmp_path, {f"{attention}.o_proj.input_mean": mean})
    assert kl(unshifted, logits()) < 0.001 < uncentred / 10


@pytest.mark.slow
def test_the_fold_widens_a_part_at_a_time_and_gives_the_same_bits_on_any_number_of_threads(tmp_path):
    class Widest(TorchDispatchMode):
        most = 0

        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if torch.is_tensor(result) and result.itemsize > 1:
                self.most = max(self.most, result.numel())
            return result

    source = tiny.write_model(tmp_path / "source", intermediate_size=32768, num_hidden_layers=1)
    spec = ModelSpec.read(Path(tiny.write_quantized(source, tmp_path, FP8, centred=True)))
    reader = Reader(tmp_path, spec.quantization, torch.device("cpu"))
    loader = WeightLoader(reader, ReferenceKernels(), torch.bfloat16, round_weights=False)
    matrix = spec.layers[0].matrices["down"]
    ((module, shape),) = matrix.modules.items()
    with Widest() as widest:
        weight = loader.matrix(matrix, matrix)
    assert weight.inputs < widest.most <= weight.values.numel() // 8
    assert (weight.values.float().abs() == 2**-9).any()  # a subnormal
    exact = reader.dequantized(module, shape).double() @ weight.input_mean.double()
    torch.testing.assert_close(weight.bias, exact.float())
    try:
        torch.set_num_threads(3)
        assert loader.matrix(matrix, matrix).bias.equal(weight.bias)
    finally:
        torch.set_num_threads(1)


def test_version_1_is_safetensors_under_a_name_that_no_engine_takes_for_weights(tmp_path):
    mean = torch.arange(3.0)
    raw = pack_statistics({"a.input_mean": mean, "b.key_balance": torch.ones(2, 3).double().T})
    (tmp_path / "fp8spec.statistics").write_bytes(raw)
    header = json.loads(raw[8 : 8 + int.from_bytes(raw[:8], "little")])
    assert header.pop("__metadata__") == VERSION_1
    assert {name: entry["dtype"] for name, entry in header.items()} == {"a.input_mean": "F32", "b.key_balance": "F32"}
    assert read_statistics(tmp_path)["a.input_mean"].equal(mean)


@pytest.mark.parametrize(
    ("name", "mean", "metadata", "message"),
    [
        (f"{DOWN}.input_mean", torch.zeros(192), {"fp8spec_statistics_version": "2"}, "version 2, but .* upgrade"),
        (f"{DOWN}.input_mean", torch.zeros(192), None, "version None"),
        (
            f"{DOWN}.input_mean",
            torch.zeros(128),
            VERSION_1,
            r"input_mean is \[128\], but config.json calls for \[192\]",
        ),
        (f"{DOWN}.input_mean", torch.zeros(1, 192), VERSION_1, r"input_mean is \[1, 192\]"),
        (f"{DOWN}.input_mean", torch.zeros(192).half(), VERSION_1, "input_mean is torch.float16"),
        (f"{DOWN}.input_mean", torch.full((192,), torch.nan), VERSION_1, "input_mean holds NaN"),
        (f"{DOWN}.input_mean", torch.full((192,), -torch.inf), VERSION_1, "input_mean holds NaN or infinity"),
        (DOWN, torch.zeros(192), VERSION_1, "down_proj has no place"),
        (f"{DOWN}.input_factor", torch.ones(192), VERSION_1, "input_factor has no place"),
        (f"{DOWN}.input_factor", torch.zeros(192), VERSION_1, "input_factor must be positive"),
        (f"{LAYER}.mlp.up_proj.input_mean", torch.zeros(128), VERSION_1, "up_proj.input_mean has no place"),
        ("lm_head.input_mean", torch.zeros(128), VERSION_1, "lm_head.input_mean has no place"),
        (BALANCE, torch.ones(4, 64), VERSION_1, r"key_balance is \[4, 64\], but config.json calls for \[2, 64\]"),
        (BALANCE, torch.eye(2, 64), VERSION_1, "key_balance must be positive"),
        (BALANCE.replace("k_proj", "v_proj"), torch.ones(2, 64), VERSION_1, "v_proj.key_balance has no place"),
    ],
)
def test_a_wrong_tensor_is_named(folder, name, mean, metadata, message):
    save_file({name: mean}, folder / STATISTICS, metadata)
    with pytest.raises(Fp8SpecError, match=f"{STATISTICS}.*{message}"):
        LLM(folder)


@pytest.mark.parametrize("kept", [0, 20, -1, None], ids=["empty", "half a header", "cut short", "a broken link"])
def test_a_damaged_file_is_named(folder, kept):
    path = Path(tiny.add_means(folder), STATISTICS)
    if kept is None:
        path.unlink()
        path.symlink_to(folder / "gone")
    else:
        path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(Fp8SpecError, match=f"{STATISTICS} is damaged"):
        LLM(folder)


@pytest.mark.parametrize("inputs", [None, dict(dtype="fp8_e4m3", qscheme="per_tensor")], ids=["16-bit", "static"])
def test_only_inputs_that_are_scaled_by_token_take_a_mean(folder, inputs):
    config = tiny.quark_config(FP8)
    config["layer_quant_config"][DOWN] = config["global_quant_config"] | dict(input_tensors=inputs)
    tiny.set_quantization(folder, config)
    if inputs:
        tiny.edit_weights(folder, lambda tensors: tensors.update({f"{DOWN}.input_scale": torch.tensor(0.1)}))
    check_loads(folder)
    tiny.write_statistics(folder, {f"{DOWN}.input_mean": torch.zeros(192)})
    with pytest.raises(Fp8SpecError, match=f"{DOWN}.input_mean has no place"):
        check_loads(folder)


@pytest.mark.parametrize("experts", [1, 2])
def test_an_expert_takes_no_mean(tmp_path, experts):
    source = tiny.write_model(
        tmp_path / "source", model_type="mixtral", num_local_experts=experts, num_experts_per_tok=1
    )
    tiny.write_quantized(source, tmp_path)
    tiny.write_statistics(tmp_path, {f"{LAYER}.block_sparse_moe.experts.0.w2.input_mean": torch.zeros(192)})
    with pytest.raises(Fp8SpecError, match=r"experts.0.w2.input_mean has no place"):
        check_loads(tmp_path)


@pytest.mark.parametrize(
    ("kv_scale", "cache", "used"),
    [
        (0.03, "auto", True),
        (0.03, "bfloat16", False),
        (None, "auto", False),
        (None, "fp8", False),
        (1.0, "auto", False),
    ],
    ids=["stored scales", "16-bit cache", "no scales", "no scales, calibrated", "default scales, calibrated"],
)
def test_keys_are_balanced_only_under_the_checkpoints_own_kv_scales(tmp_path, target, kv_scale, cache, used):
    tiny.write_quantized(target, tmp_path, FP8, kv_scale=kv_scale)
    balance = 0.5 + torch.rand(2, 64)
    engine = LLM(tiny.write_statistics(tmp_path, {BALANCE: balance}), kv_cache_dtype=cache).engine
    first, second = (layer.mixer.attention.key_balance for layer in engine.runner.step.target.layers)
    assert first is None and (second.equal(balance) if used else second is None)
    assert ("balanced keys" in str(engine.setup)) == used


def test_a_factor_must_be_as_wide_as_its_mean(folder):
    tiny.write_statistics(folder, {f"{DOWN}.input_mean": torch.zeros(192), f"{DOWN}.input_factor": torch.ones(128)})
    with pytest.raises(Fp8SpecError, match=r"input_factor is \[128\], but config.json calls for \[192\]"):
        check_loads(folder)


def test_a_head_that_cannot_be_rotated_takes_no_balance(tmp_path):
    tiny.write_quantized(tiny.write_model(tmp_path / "source", head_dim=32), tmp_path, FP8, balanced=True)
    with pytest.raises(Fp8SpecError, match=r"key_balance has no place.* head size is a multiple of 64"):
        check_loads(tmp_path)


@pytest.mark.parametrize("backend", ["reference", "cpu"])
def test_a_balance_keeps_huge_features_from_clipping_the_keys(tmp_path, backend):
    """Features i and i + 32 turn together under RoPE, so scaling both up in K and down in Q leaves the model alone."""
    factors = torch.ones(2, 2, 32)
    factors[0, :, ::2] = factors[1, :, 1::2] = 1024
    factors = factors.view(2, 64)

    def skew(tensors):
        tensors[f"{LAYER}.self_attn.k_proj.weight_scale"] *= factors.flatten()
        tensors[f"{LAYER}.self_attn.q_proj.weight_scale"] /= factors.repeat_interleave(2, 0).flatten()

    def logits(**options):
        return prompt_logits(LLM(tmp_path, backend=backend, **options), IDS)

    tiny.write_quantized(tiny.write_model(tmp_path / "source"), tmp_path, INT8)
    exact = logits(kv_cache_dtype="bfloat16")
    noise = kl(exact, logits())
    tiny.edit_weights(tmp_path, skew)
    assert kl(exact, logits()) > 3 * noise
    tiny.write_statistics(tmp_path, {BALANCE: 1 / factors})
    assert kl(exact, logits()) < 1.5 * noise
