"""The engine's options as keywords, which is how `LLM`, suites and lm-eval give them."""

from dataclasses import fields
from pathlib import Path

import pytest
import torch

from fp8spec.config import EngineConfig, SpeculativeConfig
from fp8spec.errors import Fp8SpecError
from fp8spec.utils.documents import read_document

SWITCHES = [f.name for f in fields(EngineConfig) if f.type in (bool, bool | None)]


def build(**options):
    return EngineConfig.from_options("m", options)


@pytest.mark.parametrize("value", ["false", "False", "", 0, 1])
@pytest.mark.parametrize("name", [*SWITCHES, "enable_chunked_prefill"])
def test_a_switch_takes_only_true_or_false(name, value):
    with pytest.raises(Fp8SpecError, match=f"{name} is .* true or false"):
        build(**{name: value})


@pytest.mark.parametrize(
    "theirs, ours, notice",
    [
        (dict(quantization="ptpc_fp8"), dict(quantization="fp8"), ""),
        (dict(dtype="float16"), dict(dtype="bfloat16"), "BF16"),
        (dict(dtype=torch.half), dict(dtype="bfloat16"), "BF16"),
        (dict(dtype=torch.float32), dict(dtype="float32"), ""),
        (dict(max_model_len=-1), {}, ""),
        (dict(calculate_kv_scales=True), {}, "scales"),
        (dict(load_format="fastsafetensors"), {}, "own loader"),
        (dict(tokenizer_mode="mistral", config_format="mistral", load_format="mistral"), {}, "Hugging Face files"),
        (dict(speculative_config={"dtype": "float16"}), {}, "target's type"),
        (dict(enable_reasoning=True), {}, "reasoning parser"),
        (dict(swap_space=16), {}, "recomputed"),
        (dict(disable_log_stats=True, data_parallel_size=1, pipeline_parallel_size=1, enable_lora=False), {}, ""),
        (dict(trust_remote_code=True, tokenizer=Path("t")), dict(trust_remote_code=True, tokenizer="t"), ""),
        (dict(rope_theta=5e5, hf_overrides={"a": 1}), dict(hf_overrides={"a": 1, "rope_theta": 5e5}), ""),
        (dict(rope_scaling={"factor": 4}), dict(hf_overrides={"rope_scaling": {"factor": 4}}), ""),
        (dict(speculative_config={"model": Path("d")}), dict(speculative=SpeculativeConfig(model="d")), ""),
    ],
    ids=str,
)
def test_vllms_keywords(theirs, ours, notice, caplog):
    assert build(**theirs) == EngineConfig("m", **ours)
    assert notice in caplog.text if notice else not caplog.text


@pytest.mark.parametrize(
    "options, cause",
    [
        (dict(max_modl_len=8), "did you mean max_model_len"),
        (dict(speculative_config={"method": "medusa"}), "medusa"),
        (dict(speculative_config={"expert_prefetch": "no"}), "true or false"),
        (dict(speculative_config='{"method": "ngram"}'), "must be a mapping"),
        (dict(hf_overrides=lambda config: config), "must be a mapping"),
        (dict(hf_overrides={"rope_theta": 1}, rope_theta=2), "given both"),
        (dict(data_parallel_size=2), "data_parallel_size is not supported"),
        (dict(gpu_memory_utilization=True), "gpu_memory_utilization"),
        (dict(spec_model=""), "not empty"),
        (dict(tokenizer=" "), "not empty"),
    ],
)
def test_refusals(options, cause):
    with pytest.raises(Fp8SpecError, match=cause):
        build(**options)


def test_a_refusal_does_not_show_a_secret():
    with pytest.raises(Fp8SpecError, match=r"^hf_token is not supported; set HF_TOKEN$"):
        build(hf_token="secret")


def test_the_callers_mappings_are_left_alone():
    overrides, speculation = {}, {"dtype": "float16"}
    build(hf_overrides=overrides, rope_theta=2.0, speculative_config=speculation, spec_tokens=2)
    assert (overrides, speculation) == ({}, {"dtype": "float16"})


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_recipe_or_suite_has_decimal_numbers_and_no_dates(tmp_path, encoding):
    text = "version: 1\r\na: [010, 1:30, 2025-01-31, 1e1, 2.5, -3, 1_000, off, null, '7', 1.2.3]\r\n"
    (tmp_path / "file.yaml").write_bytes(text.encode(encoding))
    expected = ["010", "1:30", "2025-01-31", 10.0, 2.5, -3, 1000, False, None, "7", "1.2.3"]
    assert read_document(tmp_path / "file.yaml", 1) == {"version": 1, "a": expected}
