import json
import random
import shutil
from pathlib import Path

import pytest
import tiny
import torch
import yaml

from fp8spec.fp8 import E4M3FN

WORDS = ["the", "cat", "sat", "on", "a", "mat", "and", "ran", "in", "rain", "at", "ten"]
TASKS = {
    "choose": dict(
        output_type="multiple_choice",
        doc_to_text="Q: {{question}}\nA:",
        doc_to_choice="choices",
        doc_to_target="label",
        metric_list=[dict(metric="acc", aggregation="mean", higher_is_better=True)],
    ),
    "read": dict(output_type="loglikelihood_rolling", doc_to_text="", doc_to_target="page"),
    "write": dict(
        output_type="generate_until",
        doc_to_text="{{question}}",
        doc_to_target="page",
        generation_kwargs=dict(until=["e"], do_sample=False, max_gen_toks=12),
        metric_list=[dict(metric="exact_match", aggregation="mean", higher_is_better=True)],
    ),
}


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture(scope="session")
def rows():
    rng = random.Random(0)

    def words(count):
        return " ".join(rng.choices(WORDS, k=count))

    return [
        dict(question=words(rng.randint(3, 20)), choices=[words(2) + c for c in ".!?"], label=i % 3, page=words(40))
        for i in range(20)
    ]


@pytest.fixture
def data(tmp_path, rows):
    """A folder with a YAML file and a data folder for each of TASKS."""
    for name, config in TASKS.items():
        (tmp_path / name).mkdir()
        (tmp_path / name / "test.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        config = dict(task=name, dataset_path="nobody/no-such-data", test_split="test", **config)
        (tmp_path / f"{name}.yaml").write_text(yaml.safe_dump(config))
    return tmp_path


@pytest.fixture
def fp8(target, tmp_path):
    """`target` as the default recipe would leave it, without the wait for Quark."""

    def quantize(tensors):
        for name in [name for name in tensors if name.endswith("_proj.weight")]:
            tensors[name], tensors[f"{name}_scale"] = E4M3FN.quantize(tensors[name])
            if "k_proj" in name or "v_proj" in name:
                tensors[name.replace("weight", "output_scale")] = torch.tensor(0.03)

    folder = Path(tiny.edit_weights(shutil.copytree(target, tmp_path / "fp8"), quantize))
    spec = dict(dtype="fp8_e4m3", qscheme="per_channel", is_dynamic=True)
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] = dict(
        quant_method="quark",
        global_quant_config=dict(weight=spec, input_tensors=spec),
        exclude=["lm_head"],
        export=dict(kv_cache_group=["*k_proj", "*v_proj"]),
    )
    (folder / "config.json").write_text(json.dumps(config))
    return folder
