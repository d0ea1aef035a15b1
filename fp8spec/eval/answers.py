"""Where a model's own words lie in a conversation, under any chat template.

An answer is what the template adds to the prompt that the server would build for that turn, up to its end token.
"""

from dataclasses import dataclass, replace

from fp8spec.errors import Fp8SpecError
from fp8spec.eval.jobs import shared_start
from fp8spec.structured.tools import JSON_LIST, TOOL_FORMATS
from fp8spec.text.chat import FIXED_CLOCK, ChatTemplate
from fp8spec.text.conversations import Conversation, Message
from fp8spec.text.rendering import render
from fp8spec.text.tokenizer import Tokenizer

_MARK = "q7c41e9b0a5d3x"  # letters and digits survive any escaping
Span = tuple[int, int]  # its start, and the place after its end


@dataclass(frozen=True)
class Transcript:
    text: str
    answers: list[Span]  # in characters


def transcripts(conversation: Conversation, tokenizer: Tokenizer) -> list[Transcript]:
    """Each answer once, after the text that the model would have read. A turn that nothing prompts is no answer.

    That is one transcript, unless the template rewrites earlier turns, as those that drop old reasoning do.
    """
    turns = [i for i, message in enumerate(conversation.messages) if i and message["role"] == "assistant"]
    if not turns:
        return []
    template = _template(tokenizer)

    def rendered(messages: list[Message], as_prompt: bool = False) -> str:
        return render(replace(conversation, messages=messages), template, add_generation_prompt=as_prompt)

    def reply_length(history: list[Message], answer: Message, text: str) -> int:
        prompt = rendered(history, as_prompt=True)
        if text.startswith(prompt):
            return len(text) - len(prompt)
        # The two differ further up, or the prompt opens a reasoning block. So compare only what follows the history.
        marked = [*history[:-1], history[-1] | {"content": history[-1]["content"] + _MARK}]
        opening, turn = (each.rpartition(_MARK)[2] for each in (rendered(marked, True), rendered([*marked, answer])))
        reply = turn[shared_start(opening, turn) :]
        if not text.endswith(reply):
            raise Fp8SpecError(f"the chat template does not show where the answer in messages[{len(history)}] starts")
        return len(reply)

    closing = rendered([*conversation.messages[: turns[-1]], {"role": "assistant", "content": _MARK}])
    end_token = _first_special_token(closing.rpartition(_MARK)[2], tokenizer)
    found: list[Transcript] = []
    for turn in reversed(turns):
        history, answer = conversation.messages[:turn], conversation.messages[turn]
        text = rendered([*history, answer])
        start = len(text) - reply_length(history, answer, text)
        text = text[:start] + _up_to(end_token, text[start:])
        longer = next((transcript for transcript in found if transcript.text.startswith(text)), None)
        if longer:
            longer.answers.insert(0, (start, len(text)))
        else:
            found.append(Transcript(text, [(start, len(text))]))
    return found[::-1]


def _template(tokenizer: Tokenizer) -> ChatTemplate:
    """If it has no place for tool calls, they are written in the form that it asks the model for."""
    syntax = ChatTemplate(tokenizer).syntax
    form = TOOL_FORMATS.get(syntax.tool_format or "", JSON_LIST)
    if form.head and "tools" not in syntax.variables:  # it asks for none, as in the models distilled from DeepSeek's
        form = JSON_LIST
    return ChatTemplate(tokenizer, clock=FIXED_CLOCK, call_format=form)


def _first_special_token(text: str, tokenizer: Tokenizer) -> str | None:
    ids = tokenizer.encode(text, add_special_tokens=False)
    return next((tokenizer.decode([token]) for token in ids if token in tokenizer.special_ids), None)


def _up_to(end_token: str | None, reply: str) -> str:
    """What follows the end token is the template's. A turn may have none, or end a tool call with another."""
    if end_token and end_token in reply:
        return reply.rpartition(end_token)[0] + end_token
    return reply.rstrip()
