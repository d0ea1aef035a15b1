"""Parsers that are chosen from the model, in every API. And parts that are not text."""

import json
import logging
from contextlib import ExitStack
from types import SimpleNamespace

import pytest

from fp8spec.errors import Fp8SpecError
from fp8spec.server import flags
from fp8spec.server.generation.parsers import with_parsers
from fp8spec.server.options import ServerOptions
from fp8spec.text.chat import ChatTemplate
from fp8spec.text.families import Parsers, model_types, parsers_for
from tests.helpers.replies import CALLS, FAMILIES, FUNCTIONS, TAG, with_special_tags
from tests.helpers.serving import HELLO, ScriptedEngine, serving, streamed_calls

CHAT, RESPONSES, MESSAGES = "/v1/chat/completions", "/v1/responses", "/v1/messages"
TOOLS = [{"type": "function", "function": function} for function in FUNCTIONS]


@pytest.fixture
def serve(target, tmp_path):
    """Call it with a family's name, to get a client of a model that always gives that family's reply."""
    with ExitStack() as stack:

        def serve(name, **options):
            family, engine = FAMILIES[name], ScriptedEngine(with_special_tags(target, tmp_path))
            (tmp_path / "config.json").write_text(json.dumps({"model_type": family.model_type}))
            engine.setup = SimpleNamespace(checkpoint_hash=lambda: None, target=SimpleNamespace(folder=tmp_path))
            engine.script, engine.before_step = family.reply, lambda: None
            options |= {"chat_template": family.template, "max_stream_delay": 0}
            return stack.enter_context(serving(lambda: engine, **options))

        yield serve


@pytest.mark.parametrize("name", FAMILIES)
def test_a_family_needs_no_flag_in_any_api(serve, name, caplog):
    with caplog.at_level(logging.INFO, "fp8spec"):
        client = serve(name)
    assert f"--tool-call-parser {name} --reasoning-parser {FAMILIES[name].reasoning_parser} " in caplog.text

    message = client.chat(tools=TOOLS)["choices"][0]["message"]
    functions = [call["function"] for call in message["tool_calls"]]
    assert [(f["name"], json.loads(f["arguments"])) for f in functions] == CALLS
    assert (message["reasoning"], message["content"]) == ("hm", "Looking.")
    parts = [chunk["choices"][0] for chunk in client.chunks(CHAT, messages=HELLO, tools=TOOLS)]
    assert streamed_calls(parts) == functions and parts[-1]["finish_reason"] == "tool_calls"
    assert "".join(part["delta"].get("content", "") for part in parts) == "Looking."

    body = {"input": "Hi", "tools": [{"type": "function", **function} for function in FUNCTIONS]}
    for response in (client.ok(RESPONSES, **body), client.events(RESPONSES, **body)[-1]["response"]):
        assert [item["content"][0]["text"] for item in response["output"][:2]] == ["hm", "Looking."]
        assert [(item["name"], json.loads(item["arguments"])) for item in response["output"][2:]] == CALLS
        assert response["usage"]["output_tokens_details"]["reasoning_tokens"] > 0

    tools = [{"name": f["name"], "input_schema": f.get("parameters", {})} for f in FUNCTIONS]
    body = {"messages": HELLO, "tools": tools, "max_tokens": 999}
    thinking, text, *calls = client.ok(MESSAGES, **body)["content"]
    assert (thinking["thinking"], text["text"], [(c["name"], c["input"]) for c in calls]) == ("hm", "Looking.", CALLS)
    deltas = [event["delta"] for event in client.events(MESSAGES, **body) if "delta" in event]
    assert "".join(d.get("partial_json", "") for d in deltas) == "".join(f["arguments"] for f in functions)

    client.engine.script = client.engine.script.partition("days")[0]
    for choice in ("auto", "none"):
        content = client.chat(tools=TOOLS, tool_choice=choice)["choices"][0]["message"]["content"]
        assert "1234" in content and not TAG.search(content) and "commentary" not in content


def test_kimis_ids_count_the_calls_of_the_conversation(serve):
    earlier = {"role": "assistant", "tool_calls": [{"id": "a", "function": {"name": "now"}}]}
    reply = serve("kimi_k2").chat([*HELLO, earlier, {"role": "tool", "content": "9"}], tools=TOOLS)
    ids = [call["id"] for call in reply["choices"][0]["message"]["tool_calls"]]
    assert ids == ["functions.weather:1", "functions.now:2"]


def test_the_choice_can_be_turned_off(serve):
    client = serve("gemma4", tool_call_parser="none", reasoning_parser="none")
    assert client.refusal(CHAT, messages=HELLO, tools=TOOLS)["param"] == "tool_choice"
    assert client.chat()["choices"][0]["message"]["content"].startswith("thought\nhm")


def test_harmony_cannot_be_told_not_to_reason(serve):
    assert "always reasons" in serve("openai").refusal(CHAT, messages=HELLO, reasoning_effort="none")["message"]


@pytest.mark.parametrize(
    "config, template, parsers",
    [
        ({"model_type": "other", "text_config": {"model_type": "gemma4_text"}}, "gemma4", Parsers("gemma4", "gemma4")),
        ({"model_type": "kimi_k25", "text_config": {"model_type": "deepseek_v3"}}, None, Parsers("kimi_k2", "kimi_k2")),
        ({"model_type": "qwen3_moe"}, "qwen3_coder", Parsers()),
        ({"model_type": "llama"}, "deepseek_v3", Parsers()),
    ],
)
def test_the_type_says_whether_a_model_has_parsers(tokenizer, tmp_path, config, template, parsers):
    (tmp_path / "config.json").write_text(json.dumps(config))
    source = template and FAMILIES[template].template
    assert parsers_for(model_types(tmp_path), ChatTemplate(tokenizer, source)) == parsers


def test_flags_prevail_over_the_model():
    def chosen(line, own):
        options = with_parsers(flags.parse(["m", *line.split()]).server, own)
        return options.tool_call_parser, options.reasoning_parser, bool(options.enable_auto_tool_choice)

    glm, harmony = Parsers("glm45", "glm45"), Parsers("openai", "openai_gptoss")
    assert chosen("--enable-auto-tool-choice", glm) == ("glm45", "glm45", True)
    assert chosen("--tool-call-parser glm47", glm) == ("glm47", "glm45", False)
    assert chosen("--no-enable-auto-tool-choice --no-enable-reasoning", glm) == ("glm45", None, False)
    assert chosen("--reasoning-parser none", harmony) == (None, None, False)
    assert chosen("--tool-call-parser openai", Parsers()) == ("openai", "openai_gptoss", False)
    with pytest.raises(Fp8SpecError, match="only with each other"):
        chosen("--reasoning-parser qwen3", harmony)
    with pytest.raises(Fp8SpecError, match="needs --tool-call-parser"):
        with_parsers(ServerOptions(enable_auto_tool_choice=True), Parsers())


def user(part):
    return [{"role": "user", "content": [part]}]


IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}


@pytest.mark.parametrize(
    "path, body",
    [
        *[(CHAT, {"messages": user({"type": kind})}) for kind in ("image_url", "input_audio", "video_url")],
        (CHAT, {"messages": user({"image_url": "a.png"})}),
        (CHAT, {"messages": [{"role": "user", "content": "a", "images": ["a.png"]}]}),
        *[(RESPONSES, {"input": user({"type": kind})}) for kind in ("input_image", "input_audio", "input_video")],
        (RESPONSES, {"input": [{"type": "function_call_output", "call_id": "a", "output": [{"type": "input_image"}]}]}),
        *[(MESSAGES, {"messages": user(IMAGE | {"type": kind})}) for kind in ("image", "audio", "video")],
        (MESSAGES, {"messages": user({"type": "tool_result", "tool_use_id": "a", "content": [IMAGE]})}),
    ],
)
def test_media_are_refused(unscripted, path, body):
    reply = unscripted.post(path, json=body | ({"max_tokens": 1} if path == MESSAGES else {}))
    assert reply.status_code == 400 and "only the text model is served" in reply.json()["error"]["message"]
