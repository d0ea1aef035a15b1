"""One reply, written out in the format of each family: it reasons, says a few words, and makes two calls."""

# ruff: noqa: RUF001 (DeepSeek's tags have wide bars)

import json
import re
from typing import NamedTuple

from fp8spec.text.tokenizer import Tokenizer

PARAMETERS = {"type": "object", "properties": {"city": {"type": "string"}, "days": {"type": "integer"}}}
FUNCTIONS = [{"name": "weather", "parameters": PARAMETERS}, {"name": "now"}]
CALLS = [("weather", {"city": "1234", "days": 2}), ("now", {})]
_JSON = json.dumps(CALLS[0][1])


class Family(NamedTuple):
    model_type: str
    reasoning_parser: str
    thought: str
    calls: str
    text: str = "Looking."

    @property
    def reply(self):
        return self.thought + self.text + self.calls

    @property
    def template(self):
        """It shows the format, as the real ones do."""
        return (
            "{% raw %}" + self.reply + "<|end|>{% endraw %}{{ tools | tojson }}"
            "{% for m in messages %}[{{ m.role }} {{ m.get('tool_calls') | tojson }}]{{ m.content }}{% endfor %}[reply]"
        )


_THINK = "<think>hm</think>"
FAMILIES = {
    "qwen3_coder": Family(
        "qwen3_5_moe",
        "qwen3",
        _THINK,
        "<tool_call>\n<function=weather>\n<parameter=city>\n1234\n</parameter>\n<parameter=days>\n2\n</parameter>\n"
        "</function>\n</tool_call>\n<tool_call>\n<function=now>\n</function>\n</tool_call>",
    ),
    "glm45": Family(
        "glm4_moe",
        "glm45",
        "\n" + _THINK,
        "<tool_call>weather\n<arg_key>city</arg_key>\n<arg_value>1234</arg_value>\n<arg_key>days</arg_key>\n"
        "<arg_value>2</arg_value>\n</tool_call>\n<tool_call>now\n</tool_call>",
    ),
    "glm47": Family(
        "glm4_moe",
        "glm45",
        _THINK,
        "<tool_call>weather<arg_key>city</arg_key><arg_value>1234</arg_value><arg_key>days</arg_key>"
        "<arg_value>2</arg_value></tool_call><tool_call>now</tool_call>",
    ),
    "minimax_m2": Family(
        "minimax_m2",
        "minimax_m2",
        _THINK,
        '<minimax:tool_call>\n<invoke name="weather">\n<parameter name="city">1234</parameter>\n'
        '<parameter name="days">2</parameter>\n</invoke>\n<invoke name="now">\n</invoke>\n</minimax:tool_call>',
    ),
    "gemma4": Family(
        "gemma4",
        "gemma4",
        "<|channel>thought\nhm<channel|>",
        '<|tool_call>call:weather{city:<|"|>1234<|"|>,days:2}<tool_call|><|tool_call>call:now{}<tool_call|>',
    ),
    "deepseek_v3": Family(
        "deepseek_v3",
        "deepseek_r1",
        _THINK,
        f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>function<｜tool▁sep｜>weather\n```json\n{_JSON}\n```<｜tool▁call▁end｜>\n"
        "<｜tool▁call▁begin｜>function<｜tool▁sep｜>now\n```json\n{}\n```<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    ),
    "deepseek_v31": Family(
        "deepseek_v3",
        "deepseek_v3",
        _THINK,
        f"<｜tool▁calls▁begin｜><｜tool▁call▁begin｜>weather<｜tool▁sep｜>{_JSON}<｜tool▁call▁end｜>"
        "<｜tool▁call▁begin｜>now<｜tool▁sep｜>{}<｜tool▁call▁end｜><｜tool▁calls▁end｜>",
    ),
    "kimi_k2": Family(
        "deepseek_v3",  # as `quantize` writes it
        "kimi_k2",
        _THINK,
        f"<|tool_calls_section_begin|><|tool_call_begin|>functions.weather:0<|tool_call_argument_begin|>{_JSON}"
        "<|tool_call_end|><|tool_call_begin|>functions.now:1<|tool_call_argument_begin|>{}<|tool_call_end|>"
        "<|tool_calls_section_end|>",
    ),
    "openai": Family(
        "gpt_oss",
        "openai_gptoss",
        "<|channel|>analysis<|message|>hm<|end|><|start|>assistant",
        f"<|channel|>commentary to=functions.weather <|constrain|>json<|message|>{_JSON}<|call|>"
        "<|start|>assistant to=functions.now<|channel|>commentary json<|message|>{}",
        "<|channel|>commentary<|message|>Looking.<|end|><|start|>assistant",
    ),
}
TAG = re.compile(r"<[|｜][^<>]*>|<[^<>]*\|>|</?(?:think|(?:minimax:)?tool_call|arg_key|arg_value)>")


def with_special_tags(model, folder):
    """The model's tokenizer, with every family's tags as special tokens."""
    hf = Tokenizer(model).hf
    hf.add_tokens(sorted({tag for f in FAMILIES.values() for tag in TAG.findall(f.reply)}), special_tokens=True)
    hf.save_pretrained(folder)
    return Tokenizer(folder)
