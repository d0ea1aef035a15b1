"""A response, whole or as its events. Each block is one output item."""

import time
from collections.abc import Iterator
from itertools import count

from fp8spec.server.api.responses.schema import ResponsesRequest
from fp8spec.server.generation.blocks import Block, Event
from fp8spec.server.generation.service import Exchange
from fp8spec.server.generation.translation import BlockReply, Json
from fp8spec.structured.reply import reasoning_parser

_ID_PREFIXES = {"reasoning": "rs", "text": "msg", "call": "fc"}
_STREAMS = {"reasoning": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}
_ECHOED = {"instructions", "max_output_tokens", "metadata", "parallel_tool_calls", "reasoning", "text", "tool_choice"}
_ECHOED |= {"tools", "truncation"}


class ResponsesReply(BlockReply):
    def __init__(self, request: ResponsesRequest, exchange: Exchange) -> None:
        super().__init__(exchange)
        self._request, self._created, self._numbers = request, int(time.time()), count()

    def whole(self) -> Json:
        return self._finished(self.blocks.whole(self.was_cut))

    def opening(self) -> Iterator[Json]:
        for kind in ("created", "in_progress"):
            yield self._event(kind, response=self._response("in_progress"))

    def translate(self, event: Event) -> Iterator[Json]:
        block, stream = event.block, _STREAMS[event.block.kind]
        is_call = block.kind == "call"
        place: Json = {"item_id": _id(block), "output_index": block.index} | ({} if is_call else {"content_index": 0})
        logprobs: Json = {"logprobs": []} if block.kind == "text" else {}
        if event.step == "start":
            yield self._event("output_item.added", output_index=block.index, item=_item(block, "in_progress"))
            if not is_call:
                yield self._event("content_part.added", **place, part=_part(block, ""))
        elif event.step == "delta":
            yield self._event(f"{stream}.delta", **place, **logprobs, delta=event.text)
        else:
            if is_call:
                yield self._event(f"{stream}.done", **place, name=block.name, arguments=block.text)
            else:
                yield self._event(f"{stream}.done", **place, **logprobs, text=block.text)
                yield self._event("content_part.done", **place, part=_part(block, block.text))
            item = _item(block, self._status(block, self.blocks.all))
            yield self._event("output_item.done", output_index=block.index, item=item)

    def closing(self) -> Iterator[Json]:
        response = self._finished(self.blocks.all)
        yield self._event(response["status"], response=response)

    def _event(self, kind: str, **fields: object) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self._numbers), **fields}

    def _status(self, block: Block, blocks: list[Block]) -> str:
        cut = block is blocks[-1] and block.kind != "call" and self.was_cut
        return "incomplete" if cut or block.broken else "completed"

    def _finished(self, blocks: list[Block]) -> Json:
        if self.was_cut:
            response = self._response("incomplete") | {"incomplete_details": {"reason": "max_output_tokens"}}
        else:
            response = self._response("completed") | {"completed_at": int(time.time())}
        usage = {
            "input_tokens": self.prompt_tokens,
            "input_tokens_details": {"cached_tokens": self.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": len(self.output.tokens),
            "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens()},
            "total_tokens": self.prompt_tokens + len(self.output.tokens),
        }
        return response | {"output": [_item(block, self._status(block, blocks)) for block in blocks], "usage": usage}

    def _response(self, status: str) -> Json:
        params = self.exchange.prepared.requests[0].params
        return {
            "id": f"resp_{self.request_id}",
            "object": "response",
            "created_at": self._created,
            "status": status,
            "model": self.model,
            "system_fingerprint": self.exchange.fingerprint,
            "output": [],
            "usage": None,
            "error": None,
            "incomplete_details": None,
            "store": False,
            "temperature": params.temperature,
            "top_p": params.top_p,
            **self._request.model_dump(include=_ECHOED, by_alias=True, exclude_none=True),
        }

    def _reasoning_tokens(self) -> int:
        parser, tokens = reasoning_parser(self.exchange.prepared.requests[0].reasoning), 0
        for token in self.output.tokens:
            if not (parser.inside or parser.undecided):
                break
            parser.feed(self.exchange.tokenizer.token_bytes(token).decode(errors="replace"), last=False)
            tokens += 1
        return tokens if parser.has_reasoned else 0


def _id(block: Block) -> str:
    return f"{_ID_PREFIXES[block.kind]}_{block.key}"


def _item(block: Block, status: str) -> Json:
    """An item that is in progress is shown empty: its deltas follow."""
    item, begun = {"id": _id(block), "status": status}, status == "in_progress"
    if block.kind == "call":
        call = {"call_id": f"call_{block.key}", "name": block.name, "arguments": "" if begun else block.text}
        return {"type": "function_call", **item, **call}
    content = [] if begun else [_part(block, block.text)]
    if block.kind == "reasoning":
        return {"type": "reasoning", **item, "summary": [], "content": content}
    return {"type": "message", **item, "role": "assistant", "content": content}


def _part(block: Block, text: str) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": []}
