"""The baseline, simulated FP8 and the diagnosis on the families that do more than Llama."""

import json
from pathlib import Path

import pytest
import torch

from fp8spec.eval.baseline import Baseline
from fp8spec.eval.jobs import Generate, Score
from fp8spec.quantize.pipeline import quantize
from fp8spec.quantize.recipe import Recipe
from fp8spec.text.tokenizer import Tokenizer
from tests.helpers import published, tiny

IDS = list(range(5, 40))
ALL_EXPERTS = dict.fromkeys(["num_local_experts", "n_routed_experts", "num_experts"], 3) | dict(n_group=1, topk_group=1)
ALL_EXPERTS |= dict(num_experts_per_tok=3, top_k_experts=3)


def baseline_of(folder):
    return Baseline(Path(folder), Tokenizer(folder), tiny.VOCAB)


@pytest.mark.parametrize("model_type", ["llama", "granite", "granitemoe"])
def test_the_baseline_s_logits_are_those_of_transformers_whole_model(tmp_path, model_type):
    baseline = baseline_of(tiny.write_model(tmp_path, **tiny.family(model_type)))
    ours = torch.cat(list(baseline.logits(IDS)))
    torch.testing.assert_close(ours, baseline.model(torch.tensor([IDS[:-1]])).logits[0])


@pytest.mark.slow
@pytest.mark.parametrize("model_type", ["granite", "granitemoe", "smollm3", *published.NEWER])
def test_fp8_loses_what_simulated_fp8_does_and_damage_is_found(judge, tmp_path, model_type):
    options = tiny.family(model_type)
    # In a random model, near ties between experts would drown all else.
    options |= {key: value for key, value in ALL_EXPERTS.items() if key in options}
    source = tiny.write_model(tmp_path / "source", **options)
    quantize(source, model := tmp_path / "model", Recipe.read(None, rounding="nearest", samples=16, length=160))
    report = judge(model=model, baseline=source)
    ratios = [row["value"] for row in report["measures"] if row["name"].startswith("KL against correct FP8")]
    assert report["verdict"] == "PASS" and ratios and all(0.7 < ratio < 1.3 for ratio in ratios)

    def damage(tensors):
        for name, tensor in tensors.items():
            if name.startswith("model.layers.1.") and name.endswith(("down_proj.weight_scale", "w2.weight_scale")):
                tensor[:: 2 if model_type.startswith("gemma") else 1] *= 2  # its norm would undo a factor of them all

    tiny.edit_weights(model, damage)
    found = judge(model=model, baseline=source)["diagnosis"]
    assert (found["cause"], found["layers"][0]["layer"], found["layers"][0]["part"][-4:]) == ("weights", 1, "down")
    assert found["kl"]["together"] == pytest.approx(found["kl"]["engine"], rel=0.2)

    if model_type == "granite":
        config = model / "config.json"
        config.write_text(json.dumps(json.loads(config.read_text()) | dict(residual_multiplier=1.0)))
        assert "differ in the residual multiplier." in judge(model=model, baseline=source)["diagnosis"]["advice"]


@pytest.mark.parametrize("model_type", ["qwen3_5_text", "gpt_oss", "gemma4_text", "deepseek_v3"])
def test_jobs_that_run_together_get_what_whole_passes_give(tmp_path, model_type):
    baseline = baseline_of(tiny.write_model(tmp_path, **tiny.family(model_type)))
    for job, (logprob, _) in baseline.run([Score((*IDS[:9], last, 7), 8) for last in (3, 4, 5)]):
        logprobs = torch.cat(list(baseline.logits(job.ids))).log_softmax(1)
        assert logprob == pytest.approx(sum(float(logprobs[at - 1, job.ids[at]]) for at in range(8, 11)), abs=1e-3)
    for job, text in baseline.run(
        [Generate(tuple(IDS[:length]), (), (), 6, (("temperature", 0),), 0) for length in (20, 30)]
    ):
        ids = list(job.ids)
        while len(ids) < len(job.ids) + 6:
            ids.append(int(baseline.model(torch.tensor([ids])).logits[0, -1].argmax()))
        assert text == job.text(ids[len(job.ids) :], baseline.tokenizer)
