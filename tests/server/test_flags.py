"""The command line, and the command as a process."""

import re
import shlex
import signal
import socket
import subprocess
import sys
from dataclasses import fields
from pathlib import Path

import httpx
import pytest

from fp8spec.config import EngineConfig, SpeculativeConfig
from fp8spec.errors import Fp8SpecError
from fp8spec.server import flags
from fp8spec.server.flag_table import FLAGS, spell
from fp8spec.server.options import ServerOptions
from fp8spec.server.run import Server, reserve


def parse(line):
    return flags.parse(shlex.split(line))


def test_a_vllm_command_line(caplog):
    command = parse(
        "m -tp 1 -q fp8 --max_model_len=32K --kv-cache-memory-bytes 1.5g --served-model-name a b"
        " --no-enable-prefix-caching"
        " --swap-space 16 --trust-remote-code -O3 -cc.mode=3 --gpu-memory-utilization 0.9 --allowed-origins '[\"x\"]'"
    )
    engine, server = command.engine, command.server
    assert (engine.model, engine.quantization, engine.max_model_len) == ("m", "fp8", 32768)
    assert (engine.kv_cache_memory_bytes, engine.enable_prefix_caching) == (1_500_000_000, False)
    assert (server.host, server.served_model_name, server.allowed_origins) == ("127.0.0.1", ["a", "b"], ["x"])
    noticed = {message.split()[0] for message in caplog.messages}
    assert noticed == {"--swap-space", "--optimization-level", "--compilation-config"}


@pytest.mark.parametrize(
    "line",
    [
        "--spec-model d --spec-tokens 3",
        """--speculative-config '{"model": "d", "num_speculative_tokens": 3}'""",
        """-sc '{"model": "d", "num_speculative_tokens": "3"}'""",
        "-sc.model d --speculative_config.num_speculative_tokens=3",
        """-sc '{"model": "d"}' --spec-tokens 3""",
    ],
)
def test_ways_to_ask_for_speculation(line):
    assert parse(f"m {line}").engine.speculative == SpeculativeConfig(model="d", num_speculative_tokens=3)


def test_key_from_the_environment(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "k")
    assert parse("m").server.api_key == ["k"] and parse("m --api-key j").server.api_key == ["j"]


@pytest.mark.parametrize("value", ["", " ", "\n"])
def test_an_empty_key_in_the_environment_opens_no_server(monkeypatch, value):
    monkeypatch.setenv("VLLM_API_KEY", value)
    with pytest.raises(Fp8SpecError, match="VLLM_API_KEY is empty"):
        parse("m")
    assert parse("m --api-key j").server.api_key == ["j"]


@pytest.mark.parametrize("value", ["", " "])
def test_no_flag_takes_an_empty_value_for_its_default(value):
    names = [flag.name for flag in FLAGS.values() if flag.kind is not bool and flag.name not in ("root_path", "model")]
    assert {"host", "api_key", "ssl_certfile", "spec_model", "config", "revision"} < set(names)
    for name in names:
        with pytest.raises(Fp8SpecError, match=f"{spell(name)} is empty"):
            flags.parse(["m", spell(name), value])
    for arguments in ([value], ["m", f"-sc.model={value}"], ["m", "--api-key", "k", value]):
        with pytest.raises(Fp8SpecError, match="is empty"):
            flags.parse(arguments)


def test_flags_that_keep_things_private_are_honoured(caplog):
    server = parse("m --max-log-len 0 --no-enable-tokenizer-info-endpoint --no-enable-prompt-tokens-details").server
    assert server.max_log_len == 0
    assert not server.enable_tokenizer_info_endpoint and not server.enable_prompt_tokens_details
    assert not caplog.messages
    server = parse("m --disable-log-requests --enable-log-requests --enable-log-outputs").server
    assert not server.enable_log_requests and not server.enable_log_outputs
    assert not parse("m --no-disable-log-requests").server.enable_log_requests


def test_a_notice_says_what_happens_and_none_comes_for_what_is_so(caplog):
    parse("m --enable-chunked-prefill --disable-custom-all-reduce --structured-outputs-config.backend guidance -pp 1")
    assert not caplog.messages
    parse("m --no-enable-chunked-prefill")
    assert caplog.messages == [
        "turning off --enable-chunked-prefill changes nothing: "
        "prefill is always chunked, to at most --max-num-batched-tokens a step"
    ]


def test_a_flag_given_twice_is_noticed_without_its_value(caplog):
    assert parse("m --api-key first --api_key second").server.api_key == ["second"]
    assert caplog.messages == ["--api-key is given twice; the last one counts"]


@pytest.mark.parametrize(
    "line",
    [
        """--hf-overrides '{"rope_scaling": {"rope_type": "linear", "factor": 4}, "rope_theta": 1e6}'""",
        """--rope-scaling '{"rope_type": "linear", "factor": 4}' --rope-theta 1000000""",
        "--hf-overrides.rope_scaling.rope_type linear --hf_overrides.rope_scaling.factor=4 --rope_theta 1e6",
    ],
)
def test_ways_to_override_the_config(line):
    expected = {"rope_scaling": {"rope_type": "linear", "factor": 4}, "rope_theta": 1e6}
    assert parse(f"m {line}").engine.hf_overrides == expected


def test_help_names_every_option_and_the_built_in_shapes(capsys):
    with pytest.raises(SystemExit):
        parse("-h")
    text = capsys.readouterr().out
    options = [f.name for kind in (EngineConfig, ServerOptions) for f in fields(kind)]
    assert [name for name in options if spell(name) not in text] == ["model"]
    assert "llama-3.1-70b" in "".join(text.split())


def test_the_manual_names_every_flag():
    manual = (Path(__file__).parents[2] / "docs" / "flags.md").read_text()
    words = re.findall(r"`--([a-z][a-z0-9-]+[a-z])[` ]", manual)
    named = {word.removeprefix("no-").replace("-", "_") for word in words}
    assert named ^ FLAGS.keys() == {"help", "model"}


@pytest.mark.parametrize(
    "line, cause",
    [
        ("", "name a model"),
        ("m extra", "extra"),
        ("m -pp 2", "--pipeline-parallel-size 2"),
        ("m --enable-lora", "--enable-lora is not supported"),
        ("--uds socket m", "--uds is not supported"),
        ("m --model other", "two models"),
        ("m --max-modl-len 8", "unknown option --max-modl-len; did you mean --max-model-len"),
        ("m --no-enable-prefix-cache", "did you mean --no-enable-prefix-caching"),
        ("m --Port 80", "did you mean --port"),
        ("m --enable-mm-embeds", "--enable-mm-embeds is not supported; `fp8spec serve --help`"),
        ("m --speculative-model d", "use --spec-model"),
        ("m -sc.num_speculative_token 3", "did you mean speculative_config.num_speculative_tokens"),
        ("m -sc.model --port 1", "needs a value"),
        ("m -sc {} -sc.model d", "both whole and key by key"),
        ("""m -sc '{"model": "a", "model": "b"}'""", "model is given twice"),
        ("m --port.number 1", "--port.number is not supported"),
        ("m --enable-reasoning", "needs --reasoning-parser"),
        ("m --no-enable-reasoning --reasoning-parser qwen3", "contradicts"),
        ("m --distributed-executor-backend external_launcher", "external_launcher is not supported"),
        ("m --guided-decoding-backend xgrammar:disable-any-whitespace", "not supported"),
        ("m --structured-outputs-config.disable_any_whitespace true", "not supported"),
        ("m --logprobs-mode processed_logprobs", "raw_logprobs"),
        ("m --kv-cache-dtype fp8_e5m2", "fp8_e5m2"),
        ("m --port 99999", "--port"),
        ("m --max-model-len lots", "lots"),
        ("m --speculative-config [", "JSON object"),
        ("m --spec-method eagle", "eagle"),
        ("m --api-key ''", "empty"),
        ("m --enable-auto-tool-choice --tool-call-parser none", "--tool-call-parser"),
        ("m --config missing.yaml", "missing.yaml"),
        ("m --gpu h100", "--dry-run"),
    ],
)
def test_refusals(line, cause):
    with pytest.raises(Fp8SpecError, match=cause):
        parse(line)


@pytest.mark.parametrize(
    "option",
    [
        {"chat_template": "{% if %}"},
        {"chat_template": "missing.jinja"},
        {"ssl_certfile": "missing.pem"},
        {"override_generation_config": {"top_p": 7}},
        {"override_generation_config": {"num_beams": 2}},
    ],
)
def test_mistakes_show_before_the_load(option):
    with pytest.raises((Fp8SpecError, FileNotFoundError)):
        Server(lambda: pytest.fail("loaded"), ServerOptions(port=0, **option), "m")


def test_the_port_is_held_during_the_load():
    with reserve(ServerOptions(port=0)) as held:
        with pytest.raises(Fp8SpecError, match="in use"):
            reserve(ServerOptions(port=held.getsockname()[1]))
        with pytest.raises(ConnectionRefusedError):
            socket.create_connection(held.getsockname())


SERVE = [sys.executable, "-m", "fp8spec", "serve"]


@pytest.mark.slow
def test_a_port_in_use_is_one_line():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        done = subprocess.run([*SERVE, "m", "--port", str(taken.getsockname()[1])], capture_output=True, text=True)
    assert done.returncode == 2 and re.fullmatch(r"error: .*in use\n", done.stderr)


@pytest.mark.slow
def test_sigterm_lets_a_stream_finish(target, draft):
    command = [*SERVE, target, "--spec-model", draft, "--port", "0", "--num-gpu-blocks-override", "32"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, stdout=subprocess.DEVNULL, text=True) as process:
        try:
            log = ""
            while not (url := re.search(r"http://127.0.0.1:\d+", log)):
                log += process.stderr.readline() or pytest.fail(log)
            assert all(word in log for word in ("back end", "FP8 format", "draft", "KV"))
            body = {"prompt": "a", "max_tokens": 200, "ignore_eos": True, "stream": True}
            with httpx.stream("POST", f"{url[0]}/v1/completions", json=body, timeout=60, trust_env=False) as reply:
                process.send_signal(signal.SIGTERM)
                data = reply.read()
            assert b'"finish_reason":"length"' in data and data.endswith(b"[DONE]\n\n")
            assert not re.search("Traceback|leaked", process.stderr.read()) and process.wait(60) == 0
        finally:
            process.kill()
