"""Finding what a chat template would leave out. Each part of a request gets a mark, to look for in the prompt."""

import re
import secrets
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from fp8spec.errors import RequestError
from fp8spec.text.messages import Message

_STEM = "m" + secrets.token_hex(6)  # letters and digits survive any escaping, and no user can know these
_MARK = re.compile(_STEM + r"(\d+)x", re.IGNORECASE)


class _Document(dict[str, Any]):
    """Notes the keys that a template looks for in vain."""

    def __init__(self, content: Mapping[str, Any]) -> None:
        super().__init__(content)
        self._missing: list[str] = []

    def __missing__(self, key: str) -> Any:
        self._missing.append(key)
        raise KeyError(key)


class Probe:
    """A marked copy of a conversation."""

    def __init__(
        self,
        messages: Sequence[Message],
        tools: Sequence[Mapping[str, Any]] | None,
        documents: Sequence[Mapping[str, Any]] | None,
        *,
        check_tools: bool,
        continued: bool,
    ) -> None:
        self._parts: list[tuple[str, int]] = []  # the kind and index of each mark
        self.tools = [self._tool(tool, i) for i, tool in enumerate(tools)] if tools and check_tools else tools
        self.documents = [self._document(document, i) for i, document in enumerate(documents or ())] or None
        self.messages = [self._message(message, i) for i, message in enumerate(messages)]
        last = self.messages[-1]
        if continued and last.get("reasoning"):  # templates are right to drop that of earlier turns
            marked = self._mark(str(last["reasoning"]), "reasoning", len(messages) - 1)
            last |= {"reasoning": marked, "reasoning_content": marked}
            last |= {"thinking": marked} if "thinking" in last else {}

    def dropped(self, prompt: str) -> RequestError | None:
        """The first part that is not in the prompt that was rendered from this copy."""
        shown = {int(number) for number in _MARK.findall(prompt)}
        missing = next((part for number, part in enumerate(self._parts) if number not in shown), None)
        if missing is None:
            return None
        kind, index = missing
        if kind == "tools":
            return RequestError("the chat template does not show tools to the model, so it cannot choose one", kind)
        if kind == "documents":
            assert self.documents is not None
            keys = " and ".join(map(repr, dict.fromkeys(self.documents[index]._missing)))
            reason = f"it reads {keys}, which that lacks" if keys else "put its text in a message"
            return RequestError(f"the chat template would drop the text of documents[{index}]: {reason}", kind)
        role = self.messages[index]["role"]
        message = f"the chat template would drop the {kind} of messages[{index}], whose role is {role!r}"
        return RequestError(message, "messages")

    def _mark(self, text: str, kind: str, index: int) -> str:
        """At the end, which is what a template keeps if it cuts off the reasoning."""
        self._parts.append((kind, index))
        return f"{text}{_STEM}{len(self._parts) - 1}x"

    def _message(self, message: Message, index: int) -> Message:
        marked = dict(message)
        if message["content"].strip():
            marked["content"] = self._mark(message["content"], "content", index)
        if "tool_calls" in message:
            marked["tool_calls"] = [self._call(call, index) for call in message["tool_calls"]]
        return marked

    def _call(self, call: Mapping[str, Any], index: int) -> dict[str, Any]:
        """Kimi's template shows the name only as a part of the id."""
        marked = self._named(call, "tool_calls", index)
        key, stem = str(call.get("id")), f"functions.{call['function']['name']}:"
        if key.startswith(stem):
            marked["id"] = f"functions.{marked['function']['name']}:{key.removeprefix(stem)}"
        return marked

    def _tool(self, tool: Mapping[str, Any], index: int) -> Mapping[str, Any]:
        if isinstance(tool.get("function"), Mapping):
            return self._named(tool, "tools", index)
        return {**tool, "name": self._mark(str(tool.get("name")), "tools", index)}

    def _named(self, holder: Mapping[str, Any], kind: str, index: int) -> dict[str, Any]:
        function = holder["function"]
        return {**holder, "function": {**function, "name": self._mark(str(function.get("name")), kind, index)}}

    def _document(self, document: Mapping[str, Any], index: int) -> _Document:
        """Its text is under `text`, or else is its longest string. Titles and ids are the template's to show or not."""
        text = document.get("text")
        if not (text and isinstance(text, str)):
            text = max(_strings(document), key=len, default="")
        if not text:
            raise RequestError(f"documents[{index}] holds no text", "documents")
        return _Document(_replaced(document, text, self._mark(text, "documents", index)))


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list):
        for inner in value.values() if isinstance(value, Mapping) else value:
            yield from _strings(inner)


def _replaced(value: Any, old: str, new: str) -> Any:
    if isinstance(value, Mapping):
        return {key: _replaced(inner, old, new) for key, inner in value.items()}
    if isinstance(value, list):
        return [_replaced(inner, old, new) for inner in value]
    return new if value == old else value
