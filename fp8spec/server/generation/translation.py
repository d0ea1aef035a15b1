"""What the APIs that translate to a chat completion share: the base of their bodies, and of their replies."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, TypeAdapter
from pydantic_core import to_json

from fp8spec.errors import RequestError
from fp8spec.request import Update
from fp8spec.server.errors import event_frame
from fp8spec.server.generation.blocks import Blocks, Event
from fp8spec.server.generation.fields import check_fields
from fp8spec.server.generation.schema import Body, ChatRequest, Checked
from fp8spec.server.generation.service import Exchange, renamed
from fp8spec.server.transport.bodies import validate
from fp8spec.text.messages import MEDIA, TEXT_ONLY

Json = dict[str, Any]
_CHAT = TypeAdapter(ChatRequest)


class Part(Checked):
    """An object of such an API."""

    REFUSED: ClassVar[Mapping[str, str]] = {}  # fields that cannot be honoured, with the reason
    HARMLESS: ClassVar[tuple[str, ...]] = ()  # those that cannot change a reply

    @classmethod
    def _check_names(cls, given: Json) -> None:
        check_fields(cls._unsettled(given), cls._names())

    @classmethod
    def _unsettled(cls, given: Json) -> Json:
        for name, reason in cls.REFUSED.items():
            if given.get(name):
                raise RequestError(f"{name} is not supported; {reason}", name)
        return {name: value for name, value in given.items() if name not in cls.REFUSED and name not in cls.HARMLESS}


class Shared(Body):
    """Fields that go to the chat completion as they are, and are checked there."""

    stream: bool = False
    temperature: float | None = None
    top_p: float | None = None
    top_k: int | None = None
    min_p: float | None = None
    seed: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repetition_penalty: float | None = None
    ignore_eos: bool = False
    cache_salt: str | None = None
    chat_template_kwargs: Json = {}


class Translated(Part, Shared):
    NAMES: ClassVar[Mapping[str, str]] = {}  # this API's, for the fields of a chat completion

    @classmethod
    def _check_names(cls, given: Json) -> None:
        check_fields(cls._unsettled(given), cls._names(), ChatRequest.model_fields, cls.NAMES)

    def _chat_request(self, **fields: Any) -> ChatRequest:
        with renamed(self.NAMES):
            return validate(_CHAT, {name: getattr(self, name) for name in Shared.model_fields} | fields)


def of_kinds(field: str, noun: str, kinds: Mapping[str, type], advice: str, default: str | None = None) -> Any:
    """The type of objects that are told apart by their `type`. Any other kind is refused by name."""
    members = list(dict.fromkeys(kinds.values()))

    def pick(given: Any) -> Any:
        kind = (given.get("type") or default) if isinstance(given, dict) else None
        if not isinstance(kind, str):
            raise RequestError(f"each {noun} in {field} must be an object with a type", field)
        if kind not in kinds:
            why = TEXT_ONLY if MEDIA.search(kind) else advice
            raise RequestError(f"{field} has a {noun} of type {kind[:100]!r}, which is not supported; {why}", field)
        return kinds[kind].model_validate(given | {"type": kind})  # type: ignore[attr-defined]

    union: Any = members[0]
    for member in members[1:]:
        union |= member
    return Annotated[union, BeforeValidator(pick)]


class BlockReply(ABC):
    """The reply of an API that has one choice, and names its events."""

    def __init__(self, exchange: Exchange) -> None:
        self.exchange, self.job, self.request_id = exchange, exchange.job, exchange.id
        (self._sequence,) = self.job.sequences
        self.model = exchange.options.served_model_name[0]
        self.blocks = Blocks(exchange.prepared, exchange.body.include_reasoning)
        self.output = Update("")  # all that has been read

    @abstractmethod
    def whole(self) -> Json: ...

    @abstractmethod
    def opening(self) -> Iterator[Json]: ...

    @abstractmethod
    def translate(self, event: Event) -> Iterator[Json]: ...

    @abstractmethod
    def closing(self) -> Iterator[Json]: ...

    @property
    def was_cut(self) -> bool:
        return self.output.finish_reason == "length"

    @property
    def prompt_tokens(self) -> int:
        return len(self._sequence.request.prompt)

    @property
    def cached_tokens(self) -> int:
        return self._sequence.cached_tokens if self.exchange.options.enable_prompt_tokens_details else 0

    def body(self) -> bytes:
        self._read()
        return to_json(self.whole())

    def events(self) -> bytes:
        sent = len(self.output.tokens)
        least = self.exchange.options.stream_interval if sent else 1
        if self.job.unfinished and self._sequence.tokens - sent < least:
            return b""
        events = [] if sent else list(self.opening())
        for event in self._read():
            events += self.translate(event)
        if not self.job.unfinished:
            events += self.closing()
        return b"".join(map(event_frame, events))

    def _read(self) -> list[Event]:
        update = self._sequence.take_unread()
        self.output.tokens += update.tokens
        self.output.finish_reason, self.output.stop_reason = update.finish_reason, update.stop_reason
        events = self.blocks.feed(update)
        self.job.unparsed_tool_calls = self.blocks.unparsed_calls
        return events
