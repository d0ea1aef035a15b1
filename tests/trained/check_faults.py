"""Whether `quick` fails each fault that is planted in a trained checkpoint, and names its cause.

fp8spec quantize HuggingFaceTB/SmolLM2-135M-Instruct -o 135m-fp8
FP8SPEC_CHECKPOINT=135m-fp8 pytest -s tests/trained/check_faults.py
"""

import os
import shutil
from dataclasses import replace

import pytest
import torch

from fp8spec.eval import run
from fp8spec.eval.output import claim
from fp8spec.eval.suite import read_suite
from fp8spec.kernels.select import select_kernels
from tests.eval.faults import edit_json, scale, with_temperature

BASELINE = "HuggingFaceTB/SmolLM2-135M-Instruct"


def with_scales(change):
    class Rescaling(type(select_kernels())):
        def pack(self, weight):
            return super().pack(weight if weight.scales is None else replace(weight, scales=change(weight.scales)))

    return Rescaling()


def noisy(scales):
    return scales * (1 + 0.02 * torch.randn(len(scales), generator=torch.Generator().manual_seed(len(scales))))


FAULTS = {  # each edits the checkpoint, or gives faulty kernels
    "halved weights": ("engine", lambda _: with_scales(lambda scales: scales / 2)),
    "noise": ("engine", lambda _: with_scales(noisy)),
    "one scale": ("weights", lambda folder: scale(folder, "layers.15.mlp.down_proj.weight_scale", 2)),
    "saturated KV": ("KV cache", lambda folder: scale(folder, "output_scale", 0.1)),
    "RoPE": ("config", lambda folder: edit_json(folder / "config.json", rope_theta=10000)),
    "temperature": ("speculation", lambda _: with_temperature(0, lambda batch: batch.shape.longest > 1)),
}


def judge(plant, tmp_path):
    folder = shutil.copytree(os.environ["FP8SPEC_CHECKPOINT"], tmp_path / "model")
    kernels = plant(folder)
    # The fault in the verifier is planted in Python, which a graph would leave out.
    (suite := tmp_path / "suite.yaml").write_text("{version: 1, engine: {enforce_eager: true}}")
    with claim(tmp_path / "out"):
        report = run.evaluate(str(folder), BASELINE, read_suite(str(suite)), tmp_path / "out", None, None, kernels)
    print("\n", {row["name"]: (row["value"], row["status"]) for row in report["measures"] if row["status"] != "PASS"})
    return report


@pytest.mark.parametrize("fault", FAULTS)
def test_quick_fails(fault, tmp_path):
    cause, plant = FAULTS[fault]
    report = judge(plant, tmp_path)
    assert report["verdict"] == "FAIL" and report["diagnosis"]["cause"] == cause


def test_quick_does_not_pass_kv_scales_that_clip_a_little(tmp_path):
    """Their margin of 2 takes half of this fault, so KL rises by only a third: less than `quick` is meant to fail."""
    assert judge(lambda folder: scale(folder, "output_scale", 0.25), tmp_path)["verdict"] != "PASS"
