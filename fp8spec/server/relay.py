"""The app on the port of a server with replicas. Ray Serve's handle picks the replica for each request.

It stands in for Ray's HTTP proxy, which answers a replica's death with plain text or a bare cut, holds requests while
no replica is up, and takes its port and TLS from settings that the whole cluster shares.
"""

import asyncio
import logging
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from fastapi import FastAPI, Response
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.core import Metric
from pydantic_core import to_json
from ray.exceptions import RayError
from ray.serve.exceptions import RayServeException
from ray.serve.handle import DeploymentHandle
from starlette.requests import ClientDisconnect
from starlette.types import Receive, Scope, Send

from fp8spec.server.app import answer_errors
from fp8spec.server.errors import ApiError
from fp8spec.server.replica import Report
from fp8spec.server.transport import BoundedRequest

log = logging.getLogger("fp8spec")

SCOPE_KEYS = ("type", "http_version", "method", "scheme", "path", "root_path", "query_string", "headers")
REPORT_TIMEOUT = 5.0  # half of what Prometheus gives a scrape
CLUSTER_TIMEOUT = 60.0


class Relay:
    def __init__(self, handle: DeploymentHandle, count_ready: Callable[[], int], wanted: int) -> None:
        self._handle, self._streaming = handle, handle.options(method_name="answer", stream=True)
        self._count_ready, self._wanted, self._ready = count_ready, wanted, wanted
        self._counted = time.monotonic()
        self._open: set[asyncio.Future[str]] = set()  # each takes the reason to end its request
        self.app = app = FastAPI(openapi_url=None)
        app.add_api_route("/health", self._health)
        app.add_api_route("/ping", self._health, methods=["GET", "POST"])
        app.add_api_route("/load", self._load)
        app.add_api_route("/metrics", self._metrics)
        app.router.default = self._forward
        answer_errors(app)

    def fail_all(self, message: str) -> None:
        while self._open:
            self._open.pop().set_result(message)

    @contextmanager
    def watching(self) -> Iterator[None]:
        """Keep count of the replicas. Asking blocks for as long as the cluster is down, hence a daemon thread."""
        stop = threading.Event()
        thread = threading.Thread(target=self._watch, args=(stop,), name="replica count", daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join(5)

    def _watch(self, stop: threading.Event) -> None:
        while not stop.wait(1):
            try:
                ready = self._count_ready()
            except (RayError, RayServeException):  # replicas go on serving while Ray restarts its controller
                continue
            if ready != self._ready:
                level = logging.WARNING if ready < self._ready else logging.INFO
                log.log(level, "%d of %d replicas are ready", ready, self._wanted)
            self._ready, self._counted = ready, time.monotonic()

    async def _health(self) -> Response:
        self._check_ready()
        if time.monotonic() - self._counted > CLUSTER_TIMEOUT:
            raise ApiError(503, f"the Ray cluster has not answered for {CLUSTER_TIMEOUT:g} s")
        return Response()

    def _check_ready(self) -> None:
        if not self._ready:
            raise ApiError(503, "no replica is ready; try again later")

    async def _load(self) -> dict[str, int]:
        return {"server_load": sum(report.load for report in await self._reports())}

    async def _metrics(self) -> Response:
        return Response(generate_latest(_Merged(await self._reports())), media_type=CONTENT_TYPE_LATEST)

    async def _reports(self) -> list[Report]:
        self._check_ready()
        try:
            calls = self._handle.broadcast("report")
            reports = await calls.results_async(timeout_s=REPORT_TIMEOUT, return_exceptions=True)
        except (TimeoutError, RayError, RayServeException) as error:
            raise ApiError(503, "the replicas did not report; try again later") from error
        return sorted((report for report in reports if isinstance(report, Report)), key=lambda report: report.rank)

    async def _forward(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            body = await BoundedRequest(scope, receive).body()
        except ClientDisconnect:
            return
        self._check_ready()
        response: Any = self._streaming.remote({key: scope[key] for key in SCOPE_KEYS}, body)
        started = finished = False

        async def copy() -> None:
            nonlocal started, finished
            async for messages in response:
                for message in messages:
                    started, finished = True, message["type"] == "http.response.body" and not message.get("more_body")
                    await send(message)

        copying, ended = asyncio.create_task(copy()), asyncio.Future[str]()
        gone = asyncio.ensure_future(receive())  # after the body, only a disconnect can come
        outcomes: list[asyncio.Future[Any]] = [copying, gone, ended]
        self._open.add(ended)
        try:
            done, _ = await asyncio.wait(outcomes, return_when=asyncio.FIRST_COMPLETED)
        finally:
            self._open.discard(ended)
            copying.cancel()
            copying.add_done_callback(lambda task: task.cancelled() or task.exception())  # Ray raises an error instead
            gone.cancel()
            if not finished:
                response.cancel()
        cause = copying.exception() if copying in done else None
        if finished or gone in done:
            return
        error = ApiError(503, ended.result() if ended.done() else f"the replica was lost ({type(cause).__name__})")
        if not started:
            raise error
        # Only a stream can be left half sent: any other reply comes in one batch.
        await send({"type": "http.response.body", "body": b"data: %b\n\ndata: [DONE]\n\n" % to_json(error.body())})


class _Merged:
    """The series of all replicas, told apart by the `engine` label, as those of vLLM's data-parallel ranks are."""

    def __init__(self, reports: list[Report]) -> None:
        self._reports = reports

    def collect(self) -> Iterable[Metric]:
        merged: dict[str, Metric] = {}
        for report in self._reports:
            for family in report.metrics:
                into = merged.setdefault(family.name, Metric(family.name, family.documentation, family.type))
                for sample in family.samples:
                    into.add_sample(sample.name, sample.labels | {"engine": str(report.rank)}, sample.value)
        return merged.values()
