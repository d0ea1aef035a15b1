"""Messages as chat templates expect them, from the forms that clients send."""

import hashlib
import re
from collections.abc import Mapping, Sequence
from typing import Any

from fp8spec.errors import RequestError
from fp8spec.structured.tools import ToolFormat
from fp8spec.utils.documents import json_or_text

Message = dict[str, Any]

MEDIA = re.compile("image|audio|video")  # in the type of a part
TEXT_ONLY = "only the text model is served, so send no images, audio or video"

_TEXT_PARTS = ("text", "input_text", "output_text", "refusal")
# A message with no content may have these. Any other key probably holds its text.
_KEYS = {"role", "content", "name", "tool_calls", "tool_call_id", "reasoning", "reasoning_content", "annotations"}
_UNSUPPORTED = {"function_call": "use tool_calls"} | dict.fromkeys(("images", "audio", "videos"), TEXT_ONLY)


def normalize(message: Any, index: int, knows_developer: bool) -> Message:
    """Its content becomes one string, and the arguments of its calls objects."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise RequestError(f"messages[{index}] must be an object with a role and content", "messages")
    plain = {key: value for key, value in message.items() if value is not None}
    plain["content"] = text_of(plain.get("content") or plain.pop("refusal", None))
    unread = sorted(key for key in plain.keys() - _KEYS if plain[key])
    for key in _UNSUPPORTED.keys() & unread:
        raise RequestError(f"messages[{index}] has {key}, which is not supported; {_UNSUPPORTED[key]}", "messages")
    if unread and not plain["content"] and not plain.get("tool_calls") and message.get("content") != "":
        raise RequestError(f"messages[{index}] has {unread[0]}, but its text must be under content", "messages")
    if plain["role"] == "developer" and not knows_developer:
        plain["role"] = "system"
    reasoning = plain.get("reasoning") or plain.get("reasoning_content")
    if reasoning:
        plain |= {"reasoning": reasoning, "reasoning_content": reasoning}
    calls = plain.pop("tool_calls", None)  # templates test for the key
    if calls:
        plain["tool_calls"] = [_call(call, index) for call in calls]
    return plain


def text_of(content: Any) -> str:
    """Text parts are joined with newlines."""
    if content is None or isinstance(content, str):
        return content or ""
    if not isinstance(content, Sequence):
        raise RequestError("a message's content must be text, or a list of parts", "messages")
    return "\n".join(map(_part_text, content))


def _part_text(part: Any) -> str:
    if isinstance(part, Mapping):
        kind = part.get("type") or next(filter(MEDIA.search, map(str, part)), "text")  # vLLM's parts need no type
        if kind not in _TEXT_PARTS:
            advice = TEXT_ONLY if MEDIA.search(str(kind)) else "only text is"
            raise RequestError(f"content parts of type {kind!r} are not supported; {advice}", "messages")
        part = part.get("refusal" if kind == "refusal" else "text")
    if not isinstance(part, str):
        raise RequestError("a content part has no text", "messages")
    return part


def _call(call: Any, index: int) -> dict[str, Any]:
    """Arguments that are not JSON, as when `max_tokens` cut them off, stay text."""
    function = call.get("function", call) if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise RequestError(f"a tool call in messages[{index}] has no function name", "messages")
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        parsed = json_or_text(arguments)
        arguments = parsed if isinstance(parsed, dict) else arguments
    others = {key: value for key, value in call.items() if key not in ("name", "arguments") and value is not None}
    return {"type": "function", **others, "function": {"name": function["name"], "arguments": arguments}}


def calls_as_text(message: Message, form: ToolFormat) -> Message:
    """The message with its calls in its content, as the model wrote them."""
    if "tool_calls" not in message:
        return message
    calls = form.write([(call["function"]["name"], call["function"]["arguments"]) for call in message["tool_calls"]])
    rest = {key: value for key, value in message.items() if key != "tool_calls"}
    return rest | {"content": f"{message['content'].rstrip()}\n{calls}" if message["content"].strip() else calls}


def results_as_user(messages: list[Message]) -> list[Message]:
    """Tool results as the user's words, so that the turns alternate as they would with no tools."""
    turns: list[Message] = []
    for message in messages:
        turn = {"role": "user", "content": message["content"]} if message["role"] == "tool" else message
        if turns and turn["role"] == turns[-1]["role"] == "user":
            turn = turn | {"content": f"{turns.pop()['content']}\n\n{turn['content']}"}
        turns.append(turn)
    return turns


def with_short_ids(message: Message) -> Message:
    """Mistral's templates refuse any call id but one of nine letters and digits."""

    def short(key: Any) -> str:
        fits = isinstance(key, str) and len(key) == 9 and key.isalnum()
        return key if fits else hashlib.sha256(ascii(key).encode()).hexdigest()[:9]

    if "tool_calls" in message:
        return message | {"tool_calls": [call | {"id": short(call.get("id"))} for call in message["tool_calls"]]}
    return message | {"tool_call_id": short(message.get("tool_call_id"))} if message["role"] == "tool" else message


def numbered_id(name: str, number: int) -> str:
    return f"functions.{name}:{number}"


def with_numbered_ids(messages: list[Message]) -> list[Message]:
    """Kimi reads the function from a call's id, which counts the calls of the whole conversation."""
    renamed: list[Message] = []
    ids: dict[str, str] = {}
    number = 0
    for message in messages:
        if "tool_calls" in message:
            calls = []
            for call in message["tool_calls"]:
                key = ids[str(call.get("id"))] = numbered_id(call["function"]["name"], number)
                calls.append(call | {"id": key})
                number += 1
            message = message | {"tool_calls": calls}
        elif message["role"] == "tool" and str(message.get("tool_call_id")) in ids:
            message = message | {"tool_call_id": ids[str(message.get("tool_call_id"))]}
        renamed.append(message)
    return renamed


def text_before_calls(messages: list[Message]) -> list[Message]:
    """The text beside calls becomes a message of its own.

    Gemma's template would put it after their results and end the turn. Harmony's would drop it.
    """
    turns: list[Message] = []
    for message in messages:
        if "tool_calls" in message and message["content"].strip():
            turns += [{"role": message["role"], "content": message["content"]}, message | {"content": ""}]
        else:
            turns.append(message)
    return turns


def one_call_each(messages: list[Message]) -> list[Message]:
    """In Harmony a message is text or one call, and a result belongs to the last call. Reasoning is `thinking`."""
    turns: list[Message] = []
    waiting: list[Message] = []  # calls that are put off until their results
    thinking: list[str] = []  # for the first of them to be shown

    def add_call(call: Message) -> None:
        reasoning = {"thinking": thinking.pop()} if thinking else {}
        turns.append({"role": "assistant", "content": "", "tool_calls": [call], **reasoning})

    for message in text_before_calls(messages):
        if message["role"] == "tool" and waiting:
            ids, key = [call.get("id") for call in waiting], message.get("tool_call_id")
            add_call(waiting.pop(ids.index(key) if key in ids else 0))
        while waiting and message["role"] != "tool":
            add_call(waiting.pop(0))
        if "tool_calls" in message:
            waiting, thinking[:] = list(message["tool_calls"]), filter(None, [message.get("reasoning")])
        else:
            turns.append(message | {"thinking": message["reasoning"]} if message.get("reasoning") else message)
    for call in waiting:
        add_call(call)
    return turns


def later_system_as_user(messages: list[Message]) -> list[Message]:
    """Agents put reminders in system messages, in the middle of a conversation."""
    first, *rest = messages
    return [first, *(message | {"role": "user"} if message["role"] == "system" else message for message in rest)]


def system_as_user(messages: list[Message]) -> list[Message] | None:
    """The conversation with its system prompt at the start of the first user message, if it has both."""
    if len(messages) < 2 or messages[0]["role"] != "system":
        return None
    system, *rest = messages
    first = next((i for i, message in enumerate(rest) if message["role"] == "user"), None)
    if first is None:
        return None
    rest[first] = rest[first] | {"content": f"{system['content']}\n\n{rest[first]['content']}"}
    return rest
