"""Whole runs on tiny models: healthy, with planted faults, interrupted, and with bad input."""

import json
import shutil
import sys
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import tiny
import torch
import yaml

from fp8spec import LLM, Fp8SpecError
from fp8spec.cli.main import main
from fp8spec.eval import diagnosis, run, tasks
from fp8spec.eval.baseline import Baseline
from fp8spec.eval.candidate import Candidate
from fp8spec.eval.suite import read_suite
from fp8spec.kernels.reference import ReferenceKernels
from fp8spec.kernels.select import select_kernels
from fp8spec.plan import Knob
from fp8spec.quantize.pipeline import quantize
from fp8spec.quantize.recipe import Recipe

# The limits on KL itself are for trained models. Its ratio to correct FP8 holds for any model.
SMALL = dict(version=1, max_length=160, text=dict(long_from=80), speculation=False)
SMALL |= dict(tolerances=dict(kl=False, top1=False))


def write_suite(folder, **changes):
    (folder / "suite.yaml").write_text(yaml.safe_dump(SMALL | changes))
    return str(folder / "suite.yaml")


@pytest.fixture
def judge(fp8, target, tmp_path):
    def judge(kernels=None, model=fp8, baseline=target, limit=None, **changes):
        suite = read_suite(write_suite(tmp_path, **changes))
        return run.evaluate(str(model), str(baseline), suite, tmp_path / "out", tmp_path, limit, kernels)

    return judge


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


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def scale(folder, suffix, factor):
    tiny.edit_weights(folder, lambda tensors: [t.mul_(factor) for name, t in tensors.items() if name.endswith(suffix)])


def test_a_correct_checkpoint_passes(judge, draft, tmp_path):
    report = judge(speculation={}, engine=dict(spec_model=draft))
    rows = rows_of(report)
    assert report["verdict"] == "PASS" and report["diagnosis"] is None
    assert rows["KL"]["value"] > 1e-3 and 0.7 < rows["KL against correct FP8, long"]["value"] < 1.3
    assert rows["acceptance"]["status"] == rows["seeded outputs changed"]["status"] == "PASS"
    assert rows["perplexity ratio"]["at_chance"] and report["truncated"] > 0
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
    (fp8 / "config.json").write_text((fp8 / "config.json").read_text().replace('dynamic": true', 'dynamic": false'))
    found = judge()["diagnosis"]
    assert (found["cause"], found["layers"][0]["layer"], found["layers"][0]["part"]) == ("activations", 1, "down")


def test_a_fault_at_long_positions_only(judge):
    class Drifting(type(select_kernels())):
        def rope(self, qkv, layer, state, batch):
            rotary = torch.cat([layer.rotary[:80], layer.rotary[80:].flip(0)])
            return super().rope(qkv, replace(layer, rotary=rotary), state, batch)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(diagnosis, "TOKENS", 64)  # the fault lies beyond what is replayed by default
        report = judge(Drifting())
    assert failed(report) == {"KL against correct FP8, long"} and report["diagnosis"]["cause"] == "engine"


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
    assert LLM(tmp_path / "again").engine.runner.step.target.layers[1].down.scales is None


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


def with_temperature(value, where):
    class Ignoring(type(select_kernels())):
        def sample(self, x, head, state, batch, split=None):
            asked = state.knobs[:, Knob.TEMPERATURE].clone()
            if not batch.draft and where(batch):
                state.knobs[:, Knob.TEMPERATURE] = (asked > 0) * value
            super().sample(x, head, state, batch)
            state.knobs[:, Knob.TEMPERATURE] = asked

    return Ignoring()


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


def relabel(judge, data, rows, target):
    """Make the baseline's choice the right one, so that a random model is far above chance."""
    right = {}
    for label in range(3):
        (data / "choose/test.jsonl").write_text("".join(json.dumps(r | {"label": label}) + "\n" for r in rows))
        report = judge(model=target, text=False, tasks=["choose.yaml"])
        right |= {item["item"]: label for item in report["items"]["choose"] if item["baseline"]}
    lines = [json.dumps(row | {"label": right[i]}) for i, row in enumerate(rows)]
    (data / "choose/test.jsonl").write_text("\ufeff" + "\r\n".join(lines) + "\r\n\r\n")


@pytest.mark.parametrize("right, at_chance", [(0, True), (1, True), (10, False)])
def test_a_lucky_free_answer_is_not_above_chance(right, at_chance):
    task = SimpleNamespace(aggregation=lambda: {"exact_match": tasks.mean}, higher_is_better=dict)
    answers = [tasks._Answer(float(i < right), "", "", choices=0) for i in range(150)]
    fields, _ = tasks._recovery(SimpleNamespace(task=task, metric="exact_match"), answers, answers, 0.95)
    assert fields["at_chance"] == at_chance


def test_tasks(judge, data, rows, target, fp8):
    named = ["choose.yaml", dict(name="read.yaml", max_tokens=50), "write.yaml"]
    report = judge(text=False, tasks=named, limit=12)
    found = rows_of(report)
    assert report["verdict"] == "INCONCLUSIVE" and {row["status"] for row in found.values()} == {"UNGATED"}
    assert found["read perplexity ratio"]["truncated"] == report["truncated"] == 12
    assert found["read perplexity ratio"]["value"] == pytest.approx(1, abs=0.05)
    assert [item["item"] for item in report["items"]["write"]] != list(range(12))

    relabel(judge, data, rows, target)
    report = judge(text=False, tasks=[dict(name="choose.yaml", tolerance=dict(min=0.93, reason="a test"))])
    row = rows_of(report)["choose recovery"]
    assert (report["verdict"], row["baseline"], row["available"]) == ("INCONCLUSIVE", 1, 20) and row["more_items"] > 0

    scale(fp8, "weight_scale", 30)
    report = judge(text=False, tasks=["choose.yaml"])
    row = rows_of(report)["choose recovery"]
    assert failed(report) == {"choose recovery", "mean recovery"} and report["diagnosis"]["cause"] == "weights"
    assert row["lost"] == round(20 * (1 - row["value"])) and row["gained"] == 0
    assert report["worst"][0]["prompt"].startswith("Q: ")


def test_an_item_keeps_its_examples_under_any_limit(data, target):
    suite = read_suite(write_suite(data, tasks=[dict(name="write.yaml", shots=1)]))
    encoder = run.Encoder(run.Tokenizer(target), 1000)

    def prompts(limit):
        (task,) = tasks.prepare(suite, data, limit, (encoder, encoder))
        return {task.documents[request.doc_id]: request.args[0] for request in task.task.instances}

    few, whole = prompts(5), prompts(None)
    assert len(few) == 5 and few.items() < whole.items() and all("\n\n" in prompt for prompt in few.values())


def test_a_short_text_whose_passages_share_a_start(judge, tmp_path):
    (tmp_path / "text.json").write_text(json.dumps(["1" * 40 + "2" * 10, "1" * 40 + "3" * 10, "1" * 20]))
    blocks = judge(text=dict(source="text.json", long_from=80))["items"]["text"]
    assert "long positions were not checked" in (tmp_path / "out/report.html").read_text()
    assert [(b["passage"], b["position"], b["tokens"]) for b in blocks] == [(0, 0, 32), (0, 32, 17), (1, 40, 9)]


def test_the_page_escapes_text_and_loads_nothing(judge, tmp_path):
    (tmp_path / "text.txt").write_text("<script><img src=x>" * 8)
    assert any("<img" in item["prompt"] for item in judge(text=dict(source="text.txt"))["worst"])
    page = (tmp_path / "out/report.html").read_text()
    assert "&lt;img" in page and "<svg" in page
    assert not any(tag in page for tag in ("<script", "<img", "<link", "://"))


def test_an_interrupted_run_resumes_and_the_baseline_is_cached_by_content(judge, target, tmp_path, monkeypatch):
    whole, logits, asked = judge(), Candidate.logits, []

    def counted(self, ids):
        asked.append(ids)
        if len(asked) == 4:
            raise KeyboardInterrupt
        return logits(self, ids)

    monkeypatch.setattr(Candidate, "logits", counted)
    monkeypatch.setattr(Baseline, "model", property(lambda _: pytest.fail("the baseline was loaded")))
    copy = shutil.copytree(target, tmp_path / "copy")
    with pytest.raises(KeyboardInterrupt):
        judge(baseline=copy)
    assert not (tmp_path / "out/report.json").exists()
    assert judge(baseline=copy)["measures"] == whole["measures"]
    assert len(asked) == len(set(asked)) + 1

    scale(copy, "norm.weight", 2)
    with pytest.raises(pytest.fail.Exception, match="the baseline was loaded"):
        judge(baseline=copy)


@pytest.fixture
def refused(judge, tmp_path, monkeypatch):
    """The error comes before any model is loaded and before anything is written."""
    monkeypatch.setattr(run, "Baseline", None)

    def refused(message, **arguments):
        with pytest.raises(Fp8SpecError, match=message):
            judge(**arguments)
        assert not (tmp_path / "out").exists()

    return refused


def test_bad_tasks_and_options(refused, data):
    refused("unknown task .*absent.yaml", tasks=["absent.yaml"])
    refused("has no metric 'f1'; use acc", tasks=[dict(name="choose.yaml", metric="f1")])
    refused("named twice", tasks=["choose.yaml", "choose.yaml"])
    refused("unknown engine option 'fp8_heads'", engine=dict(fp8_heads=True))
    refused("cannot read the text", text=dict(source="absent.txt"))
    refused("measures nothing", text=False)
    (data / "read/test.jsonl").write_text('{"page": "a"}\n{"page"\n')
    refused("line 2", tasks=["read.yaml"])
    (data / "read/test.jsonl").unlink()
    refused("read/test.jsonl is missing; save that split", tasks=["read.yaml"])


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


def test_the_full_suite_reads_local_copies_or_says_what_is_missing(refused, tmp_path, monkeypatch):
    manager = tasks.TaskManager()
    monkeypatch.setattr(tasks, "TaskManager", lambda **_: manager)  # indexing is slow
    refused("unknown task 'arc_esy'; did you mean arc_easy", tasks=["piqa", "arc_esy"])
    assert all(task.name in manager.task_index for task in read_suite("full").tasks)
    for name in ("arc_easy", "arc_challenge"):
        refused(f"{name}/test.jsonl is missing", tasks=[name])
        (tmp_path / name).mkdir()
        row = dict(question="Up?", choices=dict(text=["yes", "no"], label=["A", "B"]), answerKey="A")
        (tmp_path / name / "test.jsonl").write_text(json.dumps(row))
    refused("train.jsonl is missing", tasks=[dict(name="arc_easy", shots=2)])
    refused("arc_easy is named twice", tasks=["ai2_arc", "arc_easy"])  # so the tag's members were loaded

    def unreachable(**_):
        raise ConnectionError("no route")

    monkeypatch.setattr("datasets.load_dataset", unreachable)
    with pytest.raises(Fp8SpecError, match=r"no route.*--data-dir"):
        tasks.prepare(read_suite("full"), None, None, ())


def test_exit_status(fp8, target, data, monkeypatch, capsys):
    def command(*arguments):
        line = ["fp8spec", "eval", str(fp8), "--baseline", target, "-o", str(data / "out"), *arguments]
        monkeypatch.setattr(sys, "argv", line)
        with pytest.raises(SystemExit) as stopped:
            main()
        return stopped.value.code, "".join(capsys.readouterr())

    monkeypatch.setattr("logging.Logger.addHandler", lambda *_: None)
    status, said = command("--suite", write_suite(data))
    assert status == 0 and "Verdict: PASS" in said
    status, said = command("--suite", "absent")
    assert status == 2 and "error: suite absent: cannot read it" in said
    only = ["--tasks", str(data / "choose.yaml"), "--data-dir", str(data), "--limit", "1"]
    status, said = command("--suite", write_suite(data, text=False), *only)
    assert status == 3 and "no better than chance" in said
    scale(fp8, "down_proj.weight_scale", 2)
    status, said = command("--suite", write_suite(data))
    assert status == 1 and "Cause: weights" in said and "mlp.down_proj'" in said
