"""From the engine's updates to vLLM's response bodies. A whole choice is a stream's chunk that holds everything.

Lists of logprobs are generators, which the JSON writer runs: as dicts they would take several times the memory.
"""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from itertools import chain
from typing import Any

from pydantic_core import to_json

from fp8spec.request import TokenLogprobs, Update
from fp8spec.server.generation.blocks import Block, Blocks, Event
from fp8spec.server.generation.schema import ChatRequest, CompletionRequest, Generation
from fp8spec.server.generation.service import Exchange
from fp8spec.server.worker import Sequence
from fp8spec.structured.reasoning import MAY_REASON, ReasoningParser
from fp8spec.text.messages import numbered_id, text_of

Json = dict[str, Any]
LEAST_LOGPROB = -9999.0  # JSON has no infinity


class Reply(ABC):
    prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, exchange: Exchange) -> None:
        body, job, options = exchange.body, exchange.job, exchange.options
        self.job, self.prepared, self.tokenizer, self.options = job, exchange.prepared, exchange.tokenizer, options
        self.request_id = exchange.id
        self._body: Generation = body
        self._head = {"id": f"{self.prefix}-{self.request_id}", "created": int(time.time())}
        self._head |= {"object": self.chunk_object if body.stream else self.whole_object}
        self._head |= {"model": options.served_model_name[0], "system_fingerprint": exchange.fingerprint}
        self._sent = [0] * len(job.sequences)  # tokens
        self._interval = body.stream_interval or options.stream_interval
        self._as_ids = body.return_tokens_as_token_ids
        if self._as_ids is None:
            self._as_ids = options.return_tokens_as_token_ids
        asked = body.stream_options
        self._usage_at_end = options.enable_force_include_usage or bool(asked and asked.include_usage)
        self._usage_always = self._usage_at_end and bool(asked and asked.continuous_usage_stats)

    @abstractmethod
    def _choice(self, index: int, update: Update, first: bool) -> Json:
        """What is particular to the route, in one choice."""

    def body(self) -> bytes:
        return to_json(self.whole())

    def events(self) -> bytes:
        events = [b"data: %b\n\n" % to_json(chunk) for chunk in self.chunks()]
        return b"".join(events) + (b"" if self.job.unfinished else b"data: [DONE]\n\n")

    def whole(self) -> Json:
        choices = [self._take(index, sequence) for index, sequence in enumerate(self.job.sequences)]
        return self._head | {"choices": choices, "usage": self._usage()}

    def chunks(self) -> Iterator[Json]:
        """Whatever has arrived since the last call."""
        for index, sequence in enumerate(self.job.sequences):
            sent = self._sent[index]
            if sequence.unread and (sequence.unread[-1].finish_reason or self._is_due(index, sequence)):
                for choice in self._split(self._take(index, sequence), first=not sent):
                    chunk = self._head | {"choices": [choice]}
                    if self._usage_always:
                        chunk["usage"] = _usage(len(sequence.request.prompt), sequence.tokens)
                    yield chunk
        if self._usage_at_end and not self.job.unfinished:
            yield self._head | {"choices": [], "usage": self._usage()}

    def _is_due(self, index: int, sequence: Sequence) -> bool:
        sent = self._sent[index]
        return sequence.tokens - sent >= (self._interval if sent else 1)

    def _split(self, choice: Json, first: bool) -> list[Json]:
        return [choice]

    def _take(self, index: int, sequence: Sequence) -> Json:
        update = sequence.take_unread()
        first, self._sent[index] = not self._sent[index], sequence.tokens
        choice = {"index": index, "finish_reason": update.finish_reason, "stop_reason": update.stop_reason}
        if self._body.return_token_ids:
            choice["token_ids"] = update.tokens  # type: ignore[assignment]
        return choice | self._choice(index, update, first)

    def _usage(self) -> Json:
        prompts = self.job.sequences[:: self.job.n]
        usage = _usage(sum(len(s.request.prompt) for s in prompts), sum(s.tokens for s in self.job.sequences))
        if not self.options.enable_prompt_tokens_details:
            return usage
        return usage | {"prompt_tokens_details": {"cached_tokens": sum(s.cached_tokens for s in prompts)}}

    def _name(self, token: int) -> str:
        return f"token_id:{token}" if self._as_ids else self.tokenizer.token_bytes(token).decode(errors="replace")

    def _ranked(self, positions: list[TokenLogprobs]) -> Iterator[Json | None] | None:
        """The `prompt_logprobs` field."""
        return None if self._body.prompt_logprobs is None else chain([None], map(self._ranks, positions))

    def _ranks(self, p: TokenLogprobs) -> Json:
        entries = [(p.token, p.logprob, p.rank), *((t, value, rank) for rank, (t, value) in enumerate(p.top, 1))]
        return {
            str(token): {"logprob": max(value, LEAST_LOGPROB), "rank": rank, "decoded_token": self._name(token)}
            for token, value, rank in entries
        }


def _usage(prompt: int, completion: int) -> Json:
    return {"prompt_tokens": prompt, "completion_tokens": completion, "total_tokens": prompt + completion}


class CompletionReply(Reply):
    prefix, whole_object, chunk_object = "cmpl", "text_completion", "text_completion"
    _body: CompletionRequest

    def __init__(self, exchange: Exchange) -> None:
        super().__init__(exchange)
        self._lengths = [0] * len(self._sent)  # characters generated and sent, for each choice

    def _is_due(self, index: int, sequence: Sequence) -> bool:
        """While text is held back for a stop string, a token's offset may yet lie beyond the reply."""
        released = self._lengths[index] + sum(len(update.text) for update in sequence.unread)
        logprobs = sequence.unread[-1].logprobs
        return super()._is_due(index, sequence) and not (logprobs and logprobs[-1].offset > released)

    def _choice(self, index: int, update: Update, first: bool) -> Json:
        body, prompt = self._body, self.job.sequences[index].request.prompt
        echo = self.prepared.texts[index // body.n] if body.echo else ""
        choice: Json = {"text": echo + update.text if first else update.text, "logprobs": None}
        self._lengths[index] += len(update.text)
        if body.logprobs is not None:
            offsets = [len(echo) + min(position.offset, self._lengths[index]) for position in update.logprobs]
            if body.echo and first:
                offsets = self.prepared.offsets[index // body.n] + offsets
                choice["logprobs"] = self._logprobs(prompt[:1], update.prompt_logprobs + update.logprobs, offsets)
            else:
                choice["logprobs"] = self._logprobs([], update.logprobs, offsets)
        if first and body.return_token_ids:
            choice["prompt_token_ids"] = prompt
        if not body.stream:
            choice["prompt_logprobs"] = self._ranked(update.prompt_logprobs)
        return choice

    def _logprobs(self, unscored: list[int], positions: list[TokenLogprobs], offsets: list[int]) -> Json:
        """`unscored` is an echoed prompt's first token, which nothing predicts."""
        nulls = [None] * len(unscored)
        return {
            "text_offset": offsets,
            "token_logprobs": [*nulls, *(max(position.logprob, LEAST_LOGPROB) for position in positions)],
            "tokens": map(self._name, [*unscored, *(position.token for position in positions)]),
            "top_logprobs": chain(nulls, map(self._top, positions)),
        }

    def _top(self, position: TokenLogprobs) -> dict[str, float]:
        top: dict[str, float] = {}
        for token, value in [*position.top[: self._body.logprobs], (position.token, position.logprob)]:
            top.setdefault(self._name(token), max(value, LEAST_LOGPROB))  # of tokens that print alike, the best
        return top


class ChatReply(Reply):
    prefix, whole_object, chunk_object = "chatcmpl", "chat.completion", "chat.completion.chunk"
    _body: ChatRequest

    def __init__(self, exchange: Exchange) -> None:
        super().__init__(exchange)
        body, tools, last = self._body, self.prepared.tools, self._body.messages[-1]
        goes_on = body.continue_final_message or body.add_generation_prompt is False
        self._role = last.role if goes_on else self.options.response_role
        self._echo = "", text_of(last.content) if body.echo and last.role == self._role else ""  # reasoning, content
        if self.prepared.parts_reasoning:
            self._echo = ReasoningParser(MAY_REASON).feed(self._echo[1], last=True)
        self._named = tools is not None and tools.choice == "named"
        self._blocks = [Blocks(self.prepared, body.include_reasoning) for _ in range(body.n)]
        self._calls = [0] * body.n  # that a stream has started
        self._about_prompt: Json = {}  # goes out once, at the top level
        if body.return_token_ids:
            self._about_prompt["prompt_token_ids"] = self.prepared.requests[0].prompt
        if body.return_prompt_text:
            self._about_prompt["prompt_text"] = self.prepared.texts[0]

    def whole(self) -> Json:
        scores = [position for update in self.job.sequences[0].unread for position in update.prompt_logprobs]
        return super().whole() | self._about_prompt | {"prompt_logprobs": self._ranked(scores)}

    def chunks(self) -> Iterator[Json]:
        for chunk in super().chunks():
            chunk.update(self._about_prompt)
            self._about_prompt = {}
            yield chunk

    def _split(self, choice: Json, first: bool) -> list[Json]:
        if not first:
            return [choice]
        role = {"role": self._role, "content": ""}
        return [{"index": choice["index"], "delta": role, "logprobs": None, "finish_reason": None}, choice]

    def _choice(self, index: int, update: Update, first: bool) -> Json:
        body, blocks = self._body, self._blocks[index]
        events = blocks.feed(update)
        if body.stream:
            texts = [(event.block.kind, event.text) for event in events]
            calls = self._call_deltas(index, events)
        else:
            whole = blocks.whole(keep_last=self._named)
            texts = [(block.kind, block.text) for block in whole]
            calls = [self._call(block, block.text) for block in whole if block.kind == "call"]
        reasoning, content = ("".join(text for kind, text in texts if kind == own) for own in ("reasoning", "text"))
        self.job.unparsed_tool_calls += blocks.unparsed_calls if update.finish_reason else 0
        if first:
            reasoning, content = self._echo[0] + reasoning, self._echo[1] + content
        choice: Json = {"logprobs": None}
        if body.logprobs:
            entries = (
                self._entry(p.token, p.logprob) | {"top_logprobs": [self._entry(*pair) for pair in p.top]}
                for p in update.logprobs
            )
            choice["logprobs"] = {"content": entries}
        if body.return_drafted:
            tokens = zip(update.tokens, update.drafted, strict=True)
            choice["tokens"] = [{"bytes": list(self.tokenizer.token_bytes(t)), "drafted": mark} for t, mark in tokens]
        if update.finish_reason == "stop" and blocks.called and not self._named:  # as OpenAI does
            choice["finish_reason"] = "tool_calls"
        parts = {"content": content, "reasoning": body.include_reasoning and reasoning, "tool_calls": calls}
        given = {name: value for name, value in parts.items() if value}
        if body.stream:
            choice["delta"] = given or {"content": ""}
        else:
            empty: Json = {
                "content": None if calls or reasoning else "",
                "reasoning": None,
                "tool_calls": [],
                "refusal": None,
            }
            choice["message"] = {"role": self._role} | empty | given
        return choice

    def _call_deltas(self, index: int, events: list[Event]) -> list[Json]:
        """One for each call that began or grew."""
        deltas: dict[int, Json] = {}
        for step, block, text in events:
            if block.kind == "call" and step == "start":
                deltas[block.index] = {"index": self._calls[index]} | self._call(block, "")
                self._calls[index] += 1
            elif block.kind == "call" and text:
                grown = {"index": self._calls[index] - 1, "function": {"arguments": ""}}
                deltas.setdefault(block.index, grown)["function"]["arguments"] += text
        return list(deltas.values())

    def _call(self, block: Block, arguments: str) -> Json:
        # Mistral's templates refuse any id but one of nine letters and digits.
        key = block.key[:9] if self.options.tool_call_parser == "mistral" else f"chatcmpl-tool-{block.key}"
        if self.options.tool_call_parser == "kimi_k2":
            earlier = sum(len(message.tool_calls or ()) for message in self._body.messages)
            key = numbered_id(block.name, earlier + block.number)
        return {"id": key, "type": "function", "function": {"name": block.name, "arguments": arguments}}

    def _entry(self, token: int, logprob: float) -> Json:
        data = list(self.tokenizer.token_bytes(token))
        return {"token": self._name(token), "logprob": max(logprob, LEAST_LOGPROB), "bytes": data}
