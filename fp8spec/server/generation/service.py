"""From a request of any API to a job for the engine. The same limits, tenants and logs so hold on every route."""

import logging
import re
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from fastapi import Request

from fp8spec.errors import RequestError
from fp8spec.server.errors import ApiError
from fp8spec.server.generation.prepare import Prepared, Preparer
from fp8spec.server.generation.schema import ChatRequest, Generation
from fp8spec.server.options import ServerOptions
from fp8spec.server.presets import Presets
from fp8spec.server.transport.access import Trace
from fp8spec.server.transport.generating import Generating, Reply
from fp8spec.server.transport.lanes import Lanes
from fp8spec.server.worker import Job, Worker

if TYPE_CHECKING:
    from fp8spec.text.tokenizer import Tokenizer

log = logging.getLogger("fp8spec")


@dataclass(frozen=True)
class Exchange:
    """All that a reply is written from."""

    id: str
    body: Any  # the `Generation` that was prepared
    prepared: Prepared
    job: Job
    tokenizer: "Tokenizer"
    options: ServerOptions
    fingerprint: str | None


class Service:
    def __init__(self, worker: Worker, lanes: Lanes, presets: Presets) -> None:
        self.worker, self.lanes = worker, lanes
        self.preparer = Preparer(worker.engine, worker.options, presets)

    def check_model(self, name: str | None) -> None:
        if name and name not in self.worker.options.served_model_name:
            raise ApiError(404, f"The model `{name}` does not exist.", "model")

    async def generate(
        self,
        http: Request,
        translate: Callable[[], Generation],
        reply: Callable[[Exchange], Reply],
        names: Mapping[str, str] | None = None,
    ) -> Generating:
        """`translate` runs on a thread. `names` are those that the API has for a chat completion's fields."""
        worker, arrived, trace, names = self.worker, time.monotonic(), Trace.of(http.scope), names or {}

        def prepare() -> tuple[Generation, Prepared]:
            body = translate()
            self.check_model(body.model)
            with renamed(names):
                preparer: Any = self.preparer.chat if isinstance(body, ChatRequest) else self.preparer.completion
                return body, preparer(body)

        body, prepared = await self.lanes.run(trace.received, prepare)
        prepared.output_field = names.get(prepared.output_field, prepared.output_field)
        with worker.reserving(len(prepared.requests)):
            await self.preparer.constrain(prepared)
        for request in prepared.requests:  # or one key's holder could confirm another's prompt, a page at a time
            request.cache_salt = trace.tenant + (request.cache_salt or "")  # all tenants are of one length
        if worker.options.enable_log_requests:
            _log_request(trace, prepared, body.n, worker.options.max_log_len)
        job = Job(prepared.requests, body.n, body.stream, arrived)
        tokenizer = self.preparer.tokenizer
        exchange = Exchange(trace.id, body, prepared, job, tokenizer, self.preparer.options, worker.checkpoint_hash)
        return Generating(worker, self.lanes, reply(exchange))


@contextmanager
def renamed(names: Mapping[str, str]) -> Iterator[None]:
    """An error about a translated request names the fields that its client sent."""
    try:
        yield
    except RequestError as error:
        # Other names, such as `stop`, are ordinary words too.
        message = re.sub(r"\b[a-z]+(_[a-z]+)+\b", lambda word: names.get(word[0], word[0]), str(error))
        raise RequestError(message, names.get(error.param or "", error.param)) from None


def _log_request(trace: Trace, prepared: Prepared, n: int, max_length: int | None) -> None:
    prompts: list[Any] = prepared.texts or [request.prompt for request in prepared.requests[::n]]
    shown = [prompt[:max_length] for prompt in prompts]
    log.info("request %r: %r, %r", trace.id, shown, prepared.requests[0].params)  # %r escapes control characters
