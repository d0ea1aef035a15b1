"""Each scheme is held to its own correct rounding: a healthy checkpoint passes, and twice its KL fails."""

import math
import shutil
from dataclasses import replace
from pathlib import Path
from statistics import fmean

import pytest
import torch

from fp8spec import LLM, Fp8SpecError
from fp8spec.eval import rounding
from fp8spec.kernels import formats
from fp8spec.kernels.formats import InputFormat
from fp8spec.kernels.select import select_kernels
from fp8spec.models.checkpoint import STATISTICS
from fp8spec.models.statistics import pack_statistics, read_statistics
from fp8spec.quantize.pipeline import quantize
from fp8spec.quantize.recipe import Recipe
from tests.helpers import tiny

RECIPES = {
    "default": {},
    "nearest": dict(rounding="nearest"),
    "static": dict(scheme="static"),
    "int8": dict(scheme="int8"),
}
OTHER_TOOLS = {"plain FP8": formats.FP8, "plain INT8": formats.INT8}
SCHEMES = [*RECIPES, *OTHER_TOOLS]


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    return tmp_path_factory.mktemp("schemes")


@pytest.fixture
def checkpoint(target, made, tmp_path):
    """A copy of the healthy checkpoint of a scheme, which is made only once."""

    def checkpoint(scheme):
        if not (made / scheme).exists():
            if scheme in RECIPES:
                quantize(target, made / scheme, Recipe.read(None, samples=24, length=160, **RECIPES[scheme]))
            else:
                tiny.write_quantized(target, made / scheme, OTHER_TOOLS[scheme])
        shutil.rmtree(tmp_path / scheme, ignore_errors=True)
        return Path(shutil.copytree(made / scheme, tmp_path / scheme))

    return checkpoint


def kl(report):
    return next(row["value"] for row in report["measures"] if row["name"] == "KL")


def ratios(report):
    return [row["value"] for row in report["measures"] if row["kind"] == "kl_ratio"]


def is_healthy(report):
    """The bands are averaged: with so few distinct tokens, the luck of one rounding moves each by a fifth."""
    return report["verdict"] == "PASS" and 0.7 < fmean(ratios(report)) < 1.3


def noise(size, outputs):
    return 1 + size * torch.randn(outputs, generator=torch.Generator().manual_seed(outputs))


def noisy_kernels(size):
    class Noisy(type(select_kernels())):
        def pack(self, weight):
            if weight.scales is not None:
                weight = replace(weight, scales=weight.scales * noise(size, weight.outputs))
            return super().pack(weight)

    return Noisy()


def with_noisy_scales(folder, size):
    def damage(tensors):
        for name in [name for name in tensors if name.endswith("weight_scale")]:
            outputs = len(tensors[name.removesuffix("_scale")])
            tensors[name] = tensors[name].flatten() * noise(size, outputs)

    return tiny.edit_weights(folder, damage)


@pytest.mark.slow
@pytest.mark.parametrize("where", ["engine", "checkpoint"])
@pytest.mark.parametrize("scheme", SCHEMES)
def test_a_healthy_checkpoint_passes_and_noise_that_doubles_its_kl_fails(judge, checkpoint, scheme, where):
    def with_noise(size):
        if where == "engine":
            return judge(noisy_kernels(size), model=checkpoint(scheme), stop_early=False)
        return judge(model=with_noisy_scales(checkpoint(scheme), size), stop_early=False)

    healthy = with_noise(0)
    assert is_healthy(healthy), ratios(healthy)
    size, too_small, too_large = 0.2 * math.sqrt(kl(healthy)), 0, 0
    for _ in range(8):
        doubled = with_noise(size)
        growth = kl(doubled) / kl(healthy)
        if 1.8 < growth < 2.2:
            break
        too_small, too_large = (size, too_large) if growth < 2 else (too_small, size)
        # The KL of noise grows about as its square, but steps by that rule alone can swing from side to side.
        size = (too_small + too_large) / 2 if too_small and too_large else size / math.sqrt(growth - 1)
    assert 1.8 < growth < 2.2
    assert doubled["verdict"] == "FAIL", ratios(doubled)
    parts = doubled["diagnosis"]["kl"]
    if where == "checkpoint":  # the replay is right, whatever the format
        assert parts["together"] == pytest.approx(parts["engine"], rel=0.25)
    else:
        assert parts["together"] < parts["engine"] / 1.15


@pytest.mark.slow
@pytest.mark.parametrize("scheme", ["default", "int8"])
@pytest.mark.parametrize(
    ("name", "cause", "part"),
    [("mlp.gate_proj.input_mean", "activations", "gate_up"), ("self_attn.k_proj.key_balance", "KV cache", "KV cache")],
)
def test_a_damaged_statistic_does_not_excuse_itself(judge, checkpoint, scheme, name, cause, part):
    model = checkpoint(scheme)
    statistics = read_statistics(model)
    vector = statistics[f"model.layers.1.{name}"]
    if cause == "activations":
        vector += 12
    else:
        vector /= 200 ** torch.rand(vector.shape, generator=torch.Generator().manual_seed(0)).round()
    tiny.write_statistics(model, statistics)
    found = judge(model=model)["diagnosis"]
    assert (found["cause"], found["layers"][0]["layer"], found["layers"][0]["part"]) == (cause, 1, part)
    assert found["kl"]["together"] == pytest.approx(found["kl"]["engine"], rel=0.25)
    assert ("--scheme int8" in found["advice"]) == (scheme == "default" and cause == "activations")


@pytest.mark.slow
def test_a_copy_that_lost_its_statistics_is_neither_judged_nor_served(judge, checkpoint):
    (model := checkpoint("default")).joinpath(STATISTICS).unlink()
    for use in (lambda: judge(model=model), lambda: LLM(model)):
        with pytest.raises(Fp8SpecError, match=f"lacks {STATISTICS}"):
            use()


@pytest.mark.slow
@pytest.mark.parametrize("scheme", RECIPES)
def test_the_suggested_recipe_changes_only_what_is_excluded(judge, checkpoint, tmp_path, scheme):
    found = judge(model=with_noisy_scales(checkpoint(scheme), 0.2))["diagnosis"]
    (tmp_path / "recipe.yaml").write_text("\n".join(found["recipe"]))
    suggested = Recipe.read(tmp_path / "recipe.yaml")
    original = Recipe.read(None, samples=24, length=160, **RECIPES[scheme])
    assert suggested.exclude and replace(suggested, exclude=original.exclude) == original


@pytest.mark.slow
def test_a_baseline_that_is_not_the_source_is_named_as_the_cause(judge, checkpoint, target, tmp_path):
    def is_remarked(report):
        return any("not those that" in remark for remark in report["remarks"])

    def tune(tensors):
        tensors["model.layers.1.mlp.up_proj.weight"] *= 2

    copy = shutil.copytree(target, tmp_path / "copy")
    assert not is_remarked(judge(model=checkpoint("default"), baseline=copy))
    report = judge(model=checkpoint("default"), baseline=tiny.edit_weights(copy, tune))
    assert is_remarked(report) and (report["verdict"], report["diagnosis"]["cause"]) == ("FAIL", "baseline")


@pytest.mark.slow
def test_the_yardstick_follows_the_engines_options(judge, checkpoint):
    """The runs share a cache, so each must also get its own entry."""
    options = [dict(kv_cache_dtype="bfloat16"), dict(fp8_attention=False), dict(fp8_attention=True)]
    reports = [judge(model=checkpoint("int8"), engine=engine) for engine in options]
    assert all(map(is_healthy, reports)), list(map(ratios, reports))
    assert 1.5 * kl(reports[0]) < kl(reports[1]) < kl(reports[2]) / 1.15


@pytest.mark.slow
def test_keys_are_held_to_a_balance_only_where_one_is_declared(judge, tmp_path):
    def enlarge(tensors):
        """As in trained models, the feature that RoPE turns most slowly is large in both Q and K."""
        for name in [name for name in tensors if name.endswith(("q_proj.bias", "k_proj.bias"))]:
            tensors[name][31::64] = 6

    source = tiny.edit_weights(tiny.write_model(tmp_path / "source", attention_bias=True), enlarge)
    quantize(source, model := tmp_path / "model", Recipe.read(None, "int8", samples=24, length=160))
    balanced = judge(model=model, baseline=source)
    (model / STATISTICS).write_bytes(pack_statistics({}))
    plain = judge(model=model, baseline=source)
    assert kl(plain) > 2 * kl(balanced)
    assert is_healthy(balanced) and is_healthy(plain), (ratios(balanced), ratios(plain))


@pytest.mark.slow
def test_smoothing_is_simulated_and_hides_no_damage(judge, tmp_path):
    source = tiny.with_huge_inputs(tiny.write_model(tmp_path / "source"))
    quantize(source, model := tmp_path / "model", Recipe.read(None, "int8", samples=24, length=160, rounding="nearest"))
    assert is_healthy(report := judge(model=model, baseline=source)), ratios(report)
    tiny.edit_weights(
        model, lambda tensors: tensors.get("model.layers.1.self_attn.o_proj.weight_scale", torch.ones(1)).mul_(2)
    )
    found = judge(model=model, baseline=source)["diagnosis"]
    assert (found["cause"], found["layers"][0]["layer"], found["layers"][0]["part"]) == ("weights", 1, "out")
    assert found["kl"]["activations"] < 2 * kl(report)


@pytest.mark.slow
def test_a_baseline_with_fewer_layers_than_were_smoothed_is_named(judge, checkpoint, tmp_path):
    report = judge(model=checkpoint("int8"), baseline=tiny.write_model(tmp_path / "other", num_hidden_layers=1))
    assert (report["verdict"], report["diagnosis"]["cause"]) == ("FAIL", "config")


@pytest.mark.slow
def test_fp8_attention_is_simulated_within_a_window(judge, tmp_path):
    source = tiny.write_model(tmp_path / "source", **tiny.family("mistral"))
    model = tiny.write_quantized(source, tmp_path / "model")
    assert is_healthy(judge(model=model, baseline=source, engine=dict(fp8_attention=True)))


@pytest.mark.slow
def test_a_model_with_nothing_rounded_is_held_to_plain_fp8(judge, target):
    report = judge(model=target, engine=dict(kv_cache_dtype="bfloat16"))
    assert report["verdict"] == "PASS" and max(ratios(report)) < 0.1


def test_the_simulation_rounds_as_the_formats_define():
    x = torch.randn(9, 256, generator=torch.Generator().manual_seed(0))

    def real(values, scales):
        return values.float() * scales[:, None]

    expected = {
        (InputFormat.FP8, None): real(*formats.E4M3FN.quantize(x)),
        (InputFormat.INT8, None): real(*formats.quantize_int8(x)),
        (InputFormat.INT8, 0.01): real(*formats.quantize_int8(x, 0.01)),
        (InputFormat.INT8_ROTATED, None): formats.hadamard(real(*formats.quantize_int8(formats.hadamard(x)))),
    }
    for (format, scale), values in expected.items():
        torch.testing.assert_close(rounding.rounded(x, format, scale), values)


def test_fp8_attention_is_the_same_in_parts_and_close_to_exact(monkeypatch):
    generator = torch.Generator().manual_seed(0)
    q, k, v = (torch.randn(1, heads, 50, 64, generator=generator) for heads in (4, 2, 2))
    whole = rounding._attend_in_fp8(q, k, v, None, 0.125)
    monkeypatch.setattr(rounding, "_SCORES_AT_ONCE", 4 * 50 * 7)
    torch.testing.assert_close(rounding._attend_in_fp8(q, k, v, None, 0.125), whole)
    exact = torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True).transpose(1, 2)
    assert 0.01 < (whole - exact).norm() / exact.norm() < 0.05
