"""Published `vllm serve` lines work as they stand. Only the model's name is replaced, since nothing is downloaded."""

import json
import re
import shlex
import subprocess
import sys

import httpx
import pytest

from fp8spec.errors import Fp8SpecError
from fp8spec.server import flags
from fp8spec.startup.memory import Device
from fp8spec.startup.resolve import resolve
from tests.helpers import tiny


def shape(model_type, layers, hidden, mlp, heads, kv_heads, vocab, context, **more):
    sizes = dict(num_hidden_layers=layers, hidden_size=hidden, intermediate_size=mlp, num_attention_heads=heads)
    sizes |= dict(num_key_value_heads=kv_heads, vocab_size=vocab, max_position_embeddings=context)
    return dict(model_type=model_type, head_dim=128, **sizes, **more)


LLAMA_8B = shape("llama", 32, 4096, 14336, 32, 8, 128256, 131072)
LLAMA_70B = shape("llama", 80, 8192, 28672, 64, 8, 128256, 131072)
EXPERTS = dict(num_experts=128, num_experts_per_tok=8, moe_intermediate_size=1536)
QWEN3_235B = shape("qwen3_moe", 94, 4096, 12288, 64, 4, 151936, 40960, **EXPERTS)
STATIC_FP8 = {"quantization_config": dict(quant_method="fp8", activation_scheme="static", kv_cache_scheme="static")}
BLOCK_FP8 = {"quantization_config": dict(quant_method="fp8", activation_scheme="dynamic", weight_block_size=[128, 128])}
CONFIGS = {
    "meta-llama/Llama-3.1-8B-Instruct": LLAMA_8B,
    "meta-llama/Llama-3.1-70B-Instruct": LLAMA_70B,
    "amd/Llama-3.1-8B-Instruct-FP8-KV": LLAMA_8B | STATIC_FP8,
    "amd/Llama-3.1-70B-Instruct-FP8-KV": LLAMA_70B | STATIC_FP8,
    "Qwen/Qwen3-8B": shape("qwen3", 36, 4096, 12288, 32, 8, 151936, 40960, rope_theta=1e6),
    "Qwen/Qwen3-32B": shape("qwen3", 64, 5120, 25600, 64, 8, 151936, 40960),
    "Qwen/Qwen3-235B-A22B": QWEN3_235B,
    "Qwen/Qwen3-235B-A22B-FP8": QWEN3_235B | BLOCK_FP8,
    "Qwen/Qwen2.5-32B": shape("qwen2", 64, 5120, 27648, 40, 8, 152064, 131072),
    "deepseek-ai/DeepSeek-R1-Distill-Qwen-32B": shape("qwen2", 64, 5120, 27648, 40, 8, 152064, 131072),
    "mistralai/Mistral-Small-24B-Instruct-2501": shape("mistral", 40, 5120, 32768, 32, 8, 131072, 32768),
}

AMD_BENCHMARK = (
    "amd/Llama-3.1-70B-Instruct-FP8-KV --swap-space 16 --disable-log-requests --quantization fp8 --kv-cache-dtype fp8"
    " --dtype float16 --max-model-len 8192 --tensor-parallel-size 8 --max-num-batched-tokens 65536"
    " --gpu-memory-utilization 0.99 --num_scheduler-steps 10"
)
AMD_KV_SCALES = (
    "meta-llama/Llama-3.1-8B-Instruct --kv-cache-dtype fp8 --calculate-kv-scales --gpu-memory-utilization 0.90"
)
QWEN_MOE = (
    " --trust-remote-code -tp 4 --disable-log-requests --swap-space {} --distributed-executor-backend mp"
    " --max-num-batched-tokens 32768 --max-model-len 32768 --no-enable-prefix-caching --gpu-memory-utilization 0.8"
)
QWEN_REASONING = "Qwen/Qwen3-8B --enable-reasoning --reasoning-parser deepseek_r1"
MISTRAL = (
    "mistralai/Mistral-Small-24B-Instruct-2501 --tokenizer_mode mistral --config_format mistral --load_format mistral"
    " --tool-call-parser mistral --enable-auto-tool-choice"
)
# Each line, and what its plan must have: the context, the ranks, FP8 weights, and an FP8 cache.
LINES = [
    # AMD's guides to vLLM on ROCm
    (AMD_BENCHMARK, 8192, 8, True, True),
    (AMD_KV_SCALES, 131072, 1, False, True),
    ("meta-llama/Llama-3.1-8B-Instruct --quantization fp8 --dtype auto", 131072, 1, True, False),
    (
        "meta-llama/Llama-3.1-70B-Instruct --quantization ptpc_fp8 --dtype auto --tensor-parallel-size 4",
        *(131072, 4, True, False),
    ),
    (
        "amd/Llama-3.1-8B-Instruct-FP8-KV --dtype auto --max-model-len 8192 --gpu-memory-utilization 0.90",
        *(8192, 1, True, True),
    ),
    (
        """meta-llama/Llama-3.1-8B-Instruct --compilation-config '{"cudagraph_mode": "FULL_DECODE_ONLY"}'""",
        *(131072, 1, False, False),
    ),
    # vLLM's recipes
    ("Qwen/Qwen3-235B-A22B" + QWEN_MOE.format(32), 32768, 4, False, False),
    ("Qwen/Qwen3-235B-A22B-FP8" + QWEN_MOE.format(16), 32768, 4, True, False),
    ("Qwen/Qwen3-8B --max-num-batched-tokens 16384 --gpu-memory-utilization 0.8", 40960, 1, False, False),
    ("Qwen/Qwen2.5-32B --host 0.0.0.0 --port 8000 --tensor-parallel-size 2", 131072, 2, False, False),
    (
        "Qwen/Qwen3-32B --host 0.0.0.0 --port 8000 --seed 42 --tensor-parallel-size 2 --data-parallel-size 1"
        " --max-model-len 9216 --max-num-batched-tokens 4096 --max-num-seqs 135 --gpu-memory-utilization 0.98"
        " --block-size 256 --kv-cache-dtype fp8 --no-enable-prefix-caching --async-scheduling",
        *(9216, 2, False, True),
    ),
    ("meta-llama/Llama-3.1-8B-Instruct --tensor-parallel-size 1 --disable-log-requests", 131072, 1, False, False),
    # Model cards, and Qwen's manual
    (QWEN_REASONING, 40960, 1, False, False),
    (
        "Qwen/Qwen3-8B --enable-auto-tool-choice --tool-call-parser hermes --reasoning-parser deepseek_r1",
        *(40960, 1, False, False),
    ),
    (
        """Qwen/Qwen3-8B --rope-scaling '{"rope_type":"yarn","factor":4.0,"original_max_position_embeddings":32768}'"""
        " --max-model-len 131072",
        *(131072, 1, False, False),
    ),
    (
        "deepseek-ai/DeepSeek-R1-Distill-Qwen-32B --tensor-parallel-size 2 --max-model-len 32768 --enforce-eager",
        *(32768, 2, False, False),
    ),
    (MISTRAL, 32768, 1, False, False),
]


def test_the_flags_of_newer_families_are_taken(caplog):
    def parsed(line):
        command = flags.parse(line.split())
        return command.server, resolve(command.engine, Device.named("mi300x"), weights=False)

    assert parsed("deepseek-r1 -tp 8 --block-size 1")[1].limits.page_size == 64 and "--block-size 1" in caplog.text
    assert parsed("minimax-m2 -tp 4 --reasoning-parser minimax_m2_append_think")[0].reasoning_parser == "minimax_m2"
    assert not parsed("qwen3.5-27b --mamba-cache-mode align --mamba-ssm-cache-dtype float32")[1].prefix_caching
    assert parsed("gpt-oss-120b -q mxfp4")[1].target.spec.quantization.quantized
    with pytest.raises(Fp8SpecError, match="not a mxfp4 checkpoint"):
        parsed("gemma-3-27b -q mxfp4")


def plan(line, folder):
    name, *arguments = shlex.split(line)
    (folder / "config.json").write_text(json.dumps(CONFIGS[name]))
    tiny.write_tokenizer(folder)
    return resolve(flags.parse([str(folder), *arguments]).engine, Device.named("mi300x"), weights=False)


@pytest.mark.parametrize("line, context, ranks, fp8_weights, fp8_cache", LINES, ids=lambda value: str(value)[:60])
def test_it_plans_for_an_mi300x(line, context, ranks, fp8_weights, fp8_cache, tmp_path):
    setup = plan(line, tmp_path)
    target = setup.target
    assert (setup.limits.max_len, target.ranks) == (context, ranks)
    assert bool(target.round_weights or target.spec.quantization.quantized) == fp8_weights
    assert target.kv_dtype == ("fp8" if fp8_cache else "bfloat16")


def test_the_config_file_of_vllms_recipe_for_llama(tmp_path):
    (tmp_path / "llama.yaml").write_text(
        "kv-cache-dtype: fp8\n"
        """compilation-config: '{"pass_config":{"fuse_allreduce_rms":true,"eliminate_noops":true}}'\n"""
        "async-scheduling: true\nno-enable-prefix-caching: true\nmax-num-batched-tokens: 8192\n"
    )
    setup = plan(f"amd/Llama-3.1-70B-Instruct-FP8-KV --config {tmp_path}/llama.yaml --tensor-parallel-size 1", tmp_path)
    assert (setup.limits.tokens, setup.target.kv_dtype, setup.config.enable_prefix_caching) == (8192, "fp8", False)


@pytest.mark.parametrize(
    "arguments, name",
    [
        ("--enable-auto-tool-choice --tool-call-parser pythonic", "pythonic"),
        ("""--speculative_config '{"method": "medusa", "model": "d", "dtype": "float16"}'""", "medusa"),
    ],
)
def test_what_is_missing_is_refused_by_name(arguments, name):
    with pytest.raises(Fp8SpecError, match=name):
        flags.parse(["m", *shlex.split(arguments)])


@pytest.mark.slow
@pytest.mark.parametrize(
    "line, model_type",
    [(AMD_KV_SCALES + " --dtype float16 -q ptpc_fp8", "llama"), (QWEN_REASONING, "qwen3"), (MISTRAL, "mistral")],
    ids=["amd", "qwen", "mistral"],
)
def test_it_serves(line, model_type, tmp_path):
    arguments = [tiny.write_model(tmp_path, model_type=model_type), *shlex.split(line)[1:], "--port", "0"]
    command = [sys.executable, "-m", "fp8spec", "serve", *arguments]
    with subprocess.Popen(command, stderr=subprocess.PIPE, stdout=subprocess.DEVNULL, text=True) as process:
        try:
            log = ""
            while not (url := re.search(r"http://127.0.0.1:\d+", log)):
                log += process.stderr.readline() or pytest.fail(log)
            body = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 4, "ignore_eos": True}
            reply = httpx.post(f"{url[0]}/v1/chat/completions", json=body, timeout=60, trust_env=False)
            assert reply.json()["usage"]["completion_tokens"] == 4 and "WARNING" in log
            process.terminate()
            records = [line for line in (log + process.stderr.read()).splitlines() if not line.startswith(" ")]
            assert [line for line in records if not re.match(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d ", line)] == []
        finally:
            process.kill()
