import pytest
import torch

from fp8spec.models import smoothing
from fp8spec.models.spec import ModelSpec
from fp8spec.models.statistics import INPUT_FACTOR, modules_with, read_statistics
from fp8spec.quantize.pipeline import quantize
from tests.helpers import tiny
from tests.quantize.test_quark_checkpoint import distance, float_model, logits, recipe, served_logits


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    return tiny.with_huge_inputs(tiny.write_model(tmp_path_factory.mktemp("source"), mlp_bias=True))


@pytest.mark.slow
def test_huge_inputs_do_not_round_the_others_away(source, tmp_path, monkeypatch):
    quantize(source, tmp_path / "smoothed", recipe("int8"))
    monkeypatch.setattr(smoothing, "MIN_SCALE", torch.inf)  # every layer then counts as silent
    quantize(source, tmp_path / "plain", recipe("int8"))
    smoothed, plain = (
        distance(served_logits(tmp_path / n), logits(float_model(source))) for n in ("smoothed", "plain")
    )
    assert smoothed < 0.1 and plain > 3 * smoothed


@pytest.mark.parametrize(("excluded", "smoothed"), [("down_proj", "gate_proj"), ("gate_proj", "down_proj")])
@torch.no_grad()
def test_smoothing_changes_no_logit_and_goes_on_beside_an_excluded_matrix(source, tmp_path, excluded, smoothed):
    quantize(source, out := tmp_path / "out", recipe("int8", exclude=[f"*.0.mlp.{excluded}"]))
    statistics, model = read_statistics(out), float_model(source)
    names = f"0.mlp.{smoothed}", "1.mlp.gate_proj", "1.mlp.down_proj"
    assert modules_with(INPUT_FACTOR, statistics) == {f"model.layers.{name}" for name in names}
    before = logits(model)
    assert distance(served_logits(out), before) < 0.1
    for layer in ModelSpec.read(out).layers:
        for name, multiplier in smoothing.multipliers(layer, statistics).items():
            assert (multiplier != 1).any()
            model.get_parameter(name).mul_(multiplier)
    assert torch.equal(logits(model), before)


@pytest.mark.parametrize(
    ("module", "inputs", "factors"),
    [
        ("gate_proj", [0, 2, 2, -512], [1, 1, 1, 16]),
        ("down_proj", [0, 2, 2, -512], [1, 1, 1, 4]),
        ("gate_proj", [0, 0, 0, 5], [1, 1, 1, 1]),
    ],
)
def test_only_inputs_far_above_the_median_get_a_factor(module, inputs, factors):
    peaks = smoothing.Peaks(module)
    peaks.observe(torch.tensor([inputs]))
    assert peaks.factors().tolist() == factors
