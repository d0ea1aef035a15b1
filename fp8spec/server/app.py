"""The routes."""

import asyncio
import logging
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Any

from fastapi import APIRouter, FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.responses import JSONResponse
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException

from fp8spec import __version__
from fp8spec.errors import RequestError
from fp8spec.server import schema
from fp8spec.server.errors import ApiError
from fp8spec.server.prepare import Prepared, Preparer
from fp8spec.server.replies import ChatReply, CompletionReply, Reply
from fp8spec.server.transport import BoundedRoute, Generating
from fp8spec.server.worker import Job, Worker

log = logging.getLogger("fp8spec")

Json = dict[str, Any]


def build_app(worker: Worker, preparer: Preparer, root: str) -> FastAPI:
    """`root` is the model as the command line named it."""

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        watching = asyncio.create_task(worker.watch())
        yield
        watching.cancel()

    app = FastAPI(title="fp8spec", version=__version__, lifespan=lifespan, docs_url=None, redoc_url=None)
    app.router.route_class = BoundedRoute
    _add_generation(app.router, worker, preparer)
    _add_tokenizer(app.router, worker, preparer)
    _add_status(app.router, worker, root)
    answer_errors(app)
    return app


def answer_errors(app: FastAPI) -> None:
    for kind in (ApiError, RequestError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, _answer_error)


def _check_model(worker: Worker, body: schema.Body) -> None:
    if body.model and body.model not in worker.options.served_model_name:
        raise ApiError(404, f"The model `{body.model}` does not exist.", "model")


def _add_generation(router: APIRouter, worker: Worker, preparer: Preparer) -> None:
    async def generate(
        body: schema.Generation, http: Request, prepare: Callable[[Any], Prepared], kind: type[Reply]
    ) -> Response:
        arrived = time.monotonic()
        _check_model(worker, body)
        worker.check_room(body.n)  # a full server says so before it spends time on tokenizing
        body.request_id = http.headers.get("x-request-id", "")[:256] or body.request_id
        prepared = await asyncio.to_thread(prepare, body)
        job = Job(prepared.requests, body.n, body.stream, arrived)
        reply = kind(body, prepared, job, preparer.tokenizer, worker.options)
        if worker.options.enable_log_requests:  # %r keeps a request's control characters out of the log
            first = prepared.requests[0]
            log.info("request %r: %r, %r", reply.request_id, prepared.texts or first.prompt, first.params)
        return Generating(worker, reply)

    @router.post("/v1/completions")
    async def completions(body: schema.CompletionRequest, http: Request) -> Response:
        return await generate(body, http, preparer.completion, CompletionReply)

    @router.post("/v1/chat/completions")
    async def chat_completions(body: schema.ChatRequest, http: Request) -> Response:
        return await generate(body, http, preparer.chat, ChatReply)


def _add_tokenizer(router: APIRouter, worker: Worker, preparer: Preparer) -> None:
    """These are not coroutines, so FastAPI runs them on its pool."""
    engine, tokenizer = worker.engine, preparer.tokenizer

    @router.post("/tokenize")
    def tokenize(body: schema.TokenizeText | schema.TokenizeChat) -> Json:
        _check_model(worker, body)
        text = body.prompt if isinstance(body, schema.TokenizeText) else preparer.render(body)
        ids = preparer.encode(text, body.add_special_tokens)
        pieces = tokenizer.hf.convert_ids_to_tokens(ids) if body.return_token_strs else None
        return {"count": len(ids), "max_model_len": engine.max_model_len, "tokens": ids, "token_strs": pieces}

    @router.post("/detokenize")
    def detokenize(body: schema.DetokenizeRequest) -> Json:
        _check_model(worker, body)
        if not all(0 <= token < engine.vocab_size for token in body.tokens):
            raise RequestError(f"token ids must be from 0 to {engine.vocab_size - 1}", "tokens")
        return {"prompt": tokenizer.decode(body.tokens)}

    @router.get("/tokenizer_info")
    def tokenizer_info() -> Json:
        hf = tokenizer.hf
        info: Json = {f"{name}_token": getattr(hf, f"{name}_token") for name in ("bos", "eos", "pad", "unk")}
        return info | {"tokenizer_class": type(hf).__name__, "chat_template": preparer.template}


def _add_status(router: APIRouter, worker: Worker, root: str) -> None:
    created = int(time.time())

    @router.get("/health")
    @router.get("/ping")
    @router.post("/ping")
    async def health() -> Response:
        if fault := worker.fault:
            raise ApiError(503, fault)
        return Response()

    @router.get("/load")
    async def load() -> Json:
        return {"server_load": len(worker.jobs)}

    @router.get("/metrics")
    async def metrics() -> Response:
        return Response(worker.metrics.render(), media_type=CONTENT_TYPE_LATEST)

    @router.get("/version")
    async def version() -> Json:
        return {"version": __version__}

    @router.get("/v1/models")
    async def models() -> Json:
        card = {"object": "model", "created": created, "owned_by": "fp8spec", "root": root, "parent": None}
        card |= {"max_model_len": worker.engine.max_model_len, "permission": []}
        return {"object": "list", "data": [{"id": name, **card} for name in worker.options.served_model_name]}


async def _answer_error(request: Request, error: Exception) -> Response:
    headers = None
    if isinstance(error, RequestValidationError):
        error = _explain(error)
    if isinstance(error, RequestError):
        answer = ApiError(400, str(error), error.param)
    elif isinstance(error, HTTPException):
        answer, headers = ApiError(error.status_code, error.detail), error.headers
    elif isinstance(error, ApiError):
        answer = error
    else:  # Starlette raises it again afterwards, which logs it
        answer = ApiError(500, f"unexpected {type(error).__name__}; see the server's log")
    return JSONResponse(answer.body(), answer.status, headers)


def _explain(error: RequestValidationError) -> Exception:
    problems = error.errors()
    for problem in problems:
        if isinstance(ours := problem.get("ctx", {}).get("error"), RequestError):
            return ours
    if isinstance(error.body, bytes):
        return ApiError(400, "send the body as JSON, with Content-Type: application/json", kind="Bad Request")
    # A union reports each of its members; the one that got furthest is the one that was meant.
    problem = max(problems, key=lambda problem: (len(problem["loc"]), not problem["type"].endswith("_type")))
    path = [str(step) for step in problem["loc"][1:] if not any(mark in str(step) for mark in "[-")]
    message = f"{'.'.join(path) or 'body'}: {problem['msg']}"
    return ApiError(400, message, path[0] if path else None, "Bad Request")
