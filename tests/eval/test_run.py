"""Whole runs on tiny models, healthy and with planted faults."""

import json
import random
import shutil
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from fp8spec import LLM, Fp8SpecError
from fp8spec.eval import diagnosis
from fp8spec.kernels.reference.backend import ReferenceKernels
from fp8spec.kernels.select import select_kernels
from fp8spec.quantize.pipeline import quantize
from fp8spec.quantize.recipe import Recipe
from tests.eval.conftest import WORDS
from tests.eval.faults import edit_json, scale, with_temperature
from tests.helpers import tiny

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def draft(tmp_path_factory):
    return tiny.write_draft(tmp_path_factory.mktemp("draft"), noise=0.04)


@pytest.fixture
def drafting(draft):
    return dict(text=False, speculation=dict(tokens=32), engine=dict(spec_model=draft, enforce_eager=True))


def rows_of(report):
    return {row["name"]: row for row in report["measures"]}


def failed(report):
    return {row["name"] for row in report["measures"] if row["status"] == "FAIL"}


def test_a_correct_checkpoint_passes(judge, draft, tmp_path):
    report = judge(speculation={}, engine=dict(spec_model=draft))
    rows = rows_of(report)
    assert report["verdict"] == "PASS" and report["diagnosis"] is None
    assert rows["KL"]["value"] > 1e-3 and 0.7 < rows["KL against correct FP8, long"]["value"] < 1.3
    assert rows["acceptance"]["status"] == rows["seeded outputs changed"]["status"] == "PASS"
    assert (report["version"], report["longest_position"], report["truncated"]) == (2, 159, 0)
    assert json.loads((tmp_path / "out/report.json").read_text()) == report
    assert sorted(path.name for path in (tmp_path / "out").iterdir()) == ["report.html", "report.json"]


def test_one_doubled_weight_scale(judge, fp8, tmp_path):
    scale(fp8, "layers.1.mlp.up_proj.weight_scale", 2)
    report = judge()
    found = report["diagnosis"]
    assert (report["verdict"], found["cause"]) == ("FAIL", "weights")
    assert (found["layers"][0]["layer"], found["layers"][0]["part"]) == (1, "gate_up")
    (tmp_path / "recipe.yaml").write_text("\n".join(found["recipe"]))
    assert Recipe.read(tmp_path / "recipe.yaml").exclude[:2] == [f"model.layers.1.mlp.{m}_proj" for m in ("gate", "up")]


def test_any_fault_that_doubles_kl(judge):
    """Noise on every weight's scale, which is none of the faults that the limit was checked against."""
    healthy = rows_of(judge())["KL"]["value"]

    class Noisy(type(select_kernels())):
        def pack(self, weight):
            noise = 1 + 0.0335 * torch.randn(weight.outputs, generator=torch.Generator().manual_seed(weight.outputs))
            return super().pack(weight if weight.scales is None else replace(weight, scales=weight.scales * noise))

    report = judge(Noisy())
    assert 1.8 < rows_of(report)["KL"]["value"] / healthy < 2.2
    assert (report["verdict"], report["diagnosis"]["cause"]) == ("FAIL", "engine")


def test_kv_scales_that_saturate(judge, fp8):
    scale(fp8, "layers.0.self_attn.k_proj.output_scale", 0.1)
    found = judge()["diagnosis"]
    assert (found["cause"], found["layers"][0]["layer"], found["layers"][0]["part"]) == ("KV cache", 0, "KV cache")


def test_static_input_scales_that_saturate(judge, fp8):
    def add_scales(tensors):
        for name in [name for name in tensors if name.endswith("weight_scale")]:
            tensors[name.replace("weight", "input")] = torch.tensor(0.001 if "1.mlp.down" in name else 0.05)

    tiny.edit_weights(fp8, add_scales)
    dynamic, static = '"per_channel", "is_dynamic": true', '"per_tensor", "is_dynamic": false'
    (fp8 / "config.json").write_text((fp8 / "config.json").read_text().replace(dynamic, static))
    found = judge()["diagnosis"]
    assert (found["cause"], found["layers"][0]["layer"], found["layers"][0]["part"]) == ("activations", 1, "down")


def test_a_fault_at_long_positions_only(judge):
    class Drifting(type(select_kernels())):
        def rope(self, qkv, layer, *rest):
            rotary = torch.cat([layer.rotary[:80], layer.rotary[80:].flip(0)])
            return super().rope(qkv, replace(layer, rotary=rotary), *rest)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(diagnosis, "TOKENS", 64)  # the fault lies beyond what is replayed by default
        report = judge(Drifting())
    assert failed(report) == {"KL against correct FP8, long"} and report["diagnosis"]["cause"] == "engine"


def test_a_fault_at_the_last_positions_is_not_diluted_by_a_wide_long_band(judge, tmp_path):
    class Drifting(type(select_kernels())):
        def rope(self, qkv, layer, *rest):
            rotary = torch.cat([layer.rotary[:144], 1.3 * layer.rotary[144:]])
            return super().rope(qkv, replace(layer, rotary=rotary), *rest)

    words = random.Random(0).choices(WORDS, k=3000)
    (tmp_path / "long.txt").write_text(" ".join(words))
    text = dict(source="long.txt", long_from=16)
    assert judge(text=text)["verdict"] == "PASS"
    report = judge(Drifting(), text=text)
    assert rows_of(report)["KL against correct FP8, long"]["status"] == "PASS"
    assert failed(report) == {"KL against correct FP8, furthest"}


@pytest.mark.parametrize("kind", ["mixtral", "qwen3_moe"])
def test_mixtures(judge, tmp_path, kind):
    """Every token takes every expert: in a random model, near ties between experts would drown all else."""
    sizes = dict(model_type=kind, num_local_experts=3, num_experts_per_tok=3, moe_intermediate_size=192)
    source = tiny.write_model(tmp_path / "source", **sizes)
    quantize(source, model := tmp_path / "model", Recipe.read(None))
    assert judge(model=model, baseline=source)["verdict"] == "PASS"
    scale(model, ("1.block_sparse_moe.experts.2.w2.weight_scale", "1.mlp.experts.2.down_proj.weight_scale"), 3)
    found = judge(model=model, baseline=source)["diagnosis"]
    assert (found["cause"], found["layers"][0]["layer"], found["layers"][0]["part"]) == ("weights", 1, "down")
    (tmp_path / "recipe.yaml").write_text("\n".join(found["recipe"]))
    quantize(source, tmp_path / "again", Recipe.read(tmp_path / "recipe.yaml"))
    assert LLM(tmp_path / "again").engine.runner.step.target.layers[1].feed_forward.down.scales is None


def test_a_wrong_rope_base(judge, fp8):
    edit_json(fp8 / "config.json", rope_parameters=dict(rope_type="default", rope_theta=1e5))
    found = judge()["diagnosis"]
    assert found["cause"] == "config" and "RoPE" in found["advice"]


@pytest.mark.parametrize("minus_zero", ["kept", "cleared"])
def test_fn_bytes_read_as_fnuz(judge, minus_zero):
    class Misreading(ReferenceKernels):
        def pack(self, weight):
            if weight.scales is None:
                return weight
            raw = weight.values.view(torch.uint8).clone()
            raw[raw == 0x80], raw[0, 0] = 0, 0x80 if minus_zero == "kept" else 0
            return replace(weight, values=raw.view(torch.float8_e4m3fnuz))

    report = judge(Misreading(), max_length=64)
    assert (report["verdict"], report["diagnosis"]["cause"]) == ("FAIL", "engine")
    assert ("failed requests" in failed(report)) == (minus_zero == "kept")


def test_a_verifier_that_ignores_temperature(judge, drafting):
    report = judge(with_temperature(0, lambda batch: batch.shape.longest > 1), **drafting)
    assert failed(report) == {"seeded outputs changed", "mean quantile of samples"}
    assert report["diagnosis"]["cause"] == "speculation" and report["worst"][0]["right"][0] == "Speculative"


def test_a_sampler_that_ignores_temperature_on_every_path(judge, drafting):
    assert failed(judge(with_temperature(1, lambda _: True), **drafting)) == {"mean quantile of samples"}


def test_the_standard_rule_is_held_to_the_distribution_only(judge, drafting):
    drafting["engine"]["speculative_config"] = dict(rejection_sample_method="standard")
    report = judge(**drafting)
    assert report["verdict"] == "PASS" and "seeded outputs changed" not in rows_of(report)


def test_a_useless_draft(judge, drafting, tmp_path):
    drafting["engine"]["spec_model"] = tiny.write_model(tmp_path / "stranger", seed=5)
    assert failed(judge(**drafting)) == {"acceptance"}


def test_a_baseline_that_only_guesses_checks_no_perplexity(judge):
    report = judge(tolerances=dict(kl=False, top1=False))
    row = rows_of(report)["perplexity ratio"]
    assert (report["verdict"], row["status"], row["at_chance"]) == ("INCONCLUSIVE", "INCONCLUSIVE", True)


def test_hf_overrides_change_the_baseline_too(judge):
    plain = judge()
    report = judge(engine=dict(hf_overrides=dict(rope_theta=1e5)))
    assert report["verdict"] == "PASS"
    before, after = (rows_of(each)["perplexity ratio"]["baseline"] for each in (plain, report))
    assert after != pytest.approx(before, rel=1e-3)


def test_the_baselines_own_code_is_never_run(judge, target, tmp_path):
    baseline = Path(shutil.copytree(target, tmp_path / "baseline"))
    (baseline / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    edit_json(baseline / "config.json", auto_map=dict(AutoModelForCausalLM="own.Model", AutoConfig="own.Config"))
    assert judge(baseline=baseline)["verdict"] == "PASS" and not (tmp_path / "ran").exists()


def test_a_baseline_whose_json_files_have_a_bom(judge, target, tmp_path):
    baseline = Path(shutil.copytree(target, tmp_path / "baseline"))
    for path in baseline.glob("*.json"):
        path.write_text(path.read_text(), "utf-8-sig")
    assert judge(baseline=baseline)["measures"] == judge()["measures"]


def test_a_switch_in_quotes_is_never_taken_for_true(judge):
    with pytest.raises(Fp8SpecError, match="fp8_head is 'false'"):
        judge(engine=dict(fp8_head="false"))


def test_a_suite_takes_the_keywords_of_llm(judge):
    report = judge(engine=dict(trust_remote_code=True, disable_log_stats=True, spec_method="ngram"))
    assert report["verdict"] == "PASS"


def test_bad_options(refused):
    refused("fp8_heads", engine=dict(fp8_heads=True))
    refused("random weights cannot be judged", engine=dict(load_format="dummy"))
    refused("absent.txt: there is no such file", text=dict(source="absent.txt"))
    refused("measures nothing", text=False)


def test_bad_baselines(refused, data, fp8, target):
    refused("is quantized", baseline=fp8)
    other = Path(shutil.copytree(target, data / "other"))
    (other / "chat_template.jinja").write_text("Say: " + tiny.TEMPLATE)
    refused("the text gets different token ids", baseline=other)
    (data / "plain.txt").write_text("the cat sat")
    options = dict(text=dict(source="plain.txt"), tasks=["choose.yaml"], chat=True)
    refused("task choose: item 0 gets different token ids", baseline=other, **options)
    (other / "tokenizer.json").write_text((other / "tokenizer.json").read_text().replace("<|pad|>", "<|x|>"))
    refused("different tokenizers", baseline=other)
