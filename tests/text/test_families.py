"""Earlier calls, in templates that read them as Kimi's, Gemma's and gpt-oss's do."""

from fp8spec.text.chat import ChatTemplate

CALLS = [{"id": f"toolu_{name}", "function": {"name": name, "arguments": "{}"}} for name in "fg"]
MESSAGES = [
    {"role": "user", "content": "Hi"},
    {"role": "assistant", "content": "Wait", "reasoning": "hm", "tool_calls": CALLS},
    *({"role": "tool", "tool_call_id": f"toolu_{name}", "content": name.upper()} for name in "gf"),
]


def test_kimi_sees_each_function_in_its_id(tokenizer):
    source = (
        "{% set unused = '<|tool_calls_section_begin|>' %}{% for m in messages %}[{{ m.content }}"
        "{% for call in m.tool_calls %} {{ call.id }}{% endfor %}{{ m.tool_call_id }}]{% endfor %}"
    )
    prompt = ChatTemplate(tokenizer, source).render(MESSAGES)
    assert prompt == "[Hi][Wait functions.f:0 functions.g:1][Gfunctions.g:1][Ffunctions.f:0]"


def test_gemma_gets_the_text_before_the_calls(tokenizer):
    source = (
        "{% set unused = '<|tool_call>' %}{% for m in messages %}"
        "[{% for call in m.tool_calls %}{{ call.function.name }}{% endfor %}{{ m.content }}]{% endfor %}"
    )
    assert ChatTemplate(tokenizer, source).render(MESSAGES) == "[Hi][Wait][fg][G][F]"


def test_harmony_gets_each_call_before_its_result(tokenizer):
    source = (
        "{% set unused = '<|channel|>' %}{{ tools[0].function.name + tools[0].function.description }}"
        "{% for m in messages %}[{{ m.thinking }}|{{ m.tool_calls[0].function.name if m.tool_calls else m.content }}]"
        "{% endfor %}"
    )
    prompt = ChatTemplate(tokenizer, source).render(MESSAGES, tools=[{"function": {"name": "f"}}])
    assert prompt == "f[|Hi][|Wait][hm|g][|G][|f][|F]"
