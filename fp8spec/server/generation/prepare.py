"""From a request body to the engine's requests. Runs on a pool thread, since tokenizing takes time."""

import asyncio
import logging
import uuid
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

from fp8spec.errors import CONTEXT_EXCEEDED, Fp8SpecError, RequestError
from fp8spec.request import Reasoning, Request, SamplingParams, StructuredOutputsParams, choices
from fp8spec.server import limits
from fp8spec.server.generation.parsers import check_suits, with_parsers
from fp8spec.server.generation.schema import ChatRequest, CompletionRequest, Conversation, Generation
from fp8spec.server.generation.structure import call_format, output_field, output_format, tool_use
from fp8spec.server.options import ServerOptions
from fp8spec.server.presets import Presets
from fp8spec.structured.compiler import Compiler, under_grammar
from fp8spec.structured.constraint import GrammarConstraint
from fp8spec.structured.grammar import needs_grammar
from fp8spec.structured.reasoning import HARMONY, REASONING_PARSERS, THINK, markers_of, reasoning_after
from fp8spec.structured.tools import ToolUse
from fp8spec.text.chat import ChatTemplate
from fp8spec.text.families import model_types, parsers_for
from fp8spec.text.messages import text_of
from fp8spec.text.offsets import offsets_in

if TYPE_CHECKING:
    from fp8spec.engine.loop import Engine

log = logging.getLogger("fp8spec")

SAMPLING_FIELDS = {f.name for f in fields(SamplingParams)} - {"logprobs", "detokenize", "structured_outputs"}


@dataclass
class Prepared:
    requests: list[Request]  # choice j of prompt i is at i * n + j
    texts: list[str]  # of each prompt, if the reply needs them
    output_field: str  # the one that gave `output`
    offsets: list[list[int]] = field(default_factory=list)  # of each prompt's tokens, if they are echoed with logprobs
    tools: ToolUse | None = None
    parts_reasoning: bool = False  # reasoning has a field of its own
    hidden: tuple[str, ...] = ()  # special tokens that are in the text only for the parsers

    @property
    def output(self) -> StructuredOutputsParams | None:
        return self.requests[0].params.structured_outputs


class Preparer:
    def __init__(self, engine: "Engine", options: ServerOptions, presets: Presets) -> None:
        if engine.tokenizer is None:
            raise Fp8SpecError("the model has no tokenizer; name one with --tokenizer")
        own = parsers_for(model_types(engine.setup.target.folder), ChatTemplate(engine.tokenizer, presets.template))
        options = with_parsers(options, own)
        self.engine, self.tokenizer, self.options = engine, engine.tokenizer, options
        self.chat_template = ChatTemplate(self.tokenizer, presets.template, call_format=call_format(options))
        self._presets = presets
        self._defaults = (engine.sampling_defaults if options.generation_config == "auto" else {}) | presets.sampling
        self._compiler = Compiler(self.tokenizer, engine.vocab_size, engine.eos_ids)
        self._special = {token.content for token in self.tokenizer.hf.added_tokens_decoder.values() if token.special}
        sample = call_format(options).sample
        self._call_tags = tuple(token for token in self._special if token in sample)
        if self._defaults:
            log.info("sampling defaults: %s", self._defaults)
        if self.chat_template.source:
            self._check_flags()

    def _check_flags(self) -> None:
        try:
            self.chat_template.check_variables(self.options.default_chat_template_kwargs)
        except RequestError as error:
            raise Fp8SpecError(f"--default-chat-template-kwargs: {error}") from error
        if self.options.tool_call_parser:
            check_suits(self.options.tool_call_parser, self.chat_template.syntax)

    def completion(self, body: CompletionRequest) -> Prepared:
        given: Any = body.prompt
        prompts = [given] if isinstance(given, str) or isinstance(given[0], int) else given
        sequences = len(prompts) * body.n
        if sequences > limits.MAX_SEQUENCES:
            raise RequestError(f"prompts times n is {sequences}; the most is {limits.MAX_SEQUENCES}", "prompt")
        scored = body.logprobs if body.echo and body.prompt_logprobs is None else body.prompt_logprobs
        max_tokens = 16 if body.max_tokens is None else body.max_tokens
        params = self._params(body, max_tokens=max_tokens, logprobs=body.logprobs, prompt_logprobs=scored)
        ids, total = [], 0
        for prompt in prompts:
            ids.append(self._tokens(prompt, body, body.add_special_tokens))
            total += len(ids[-1]) * body.n
            if total > limits.MAX_TOKENS:
                raise RequestError(f"prompt tokens times n is over {limits.MAX_TOKENS}", "prompt")
        requests = self._requests(body, ids, under_grammar(params))
        as_given = body.truncate_prompt_tokens is None and isinstance(prompts[0], str)
        texts = prompts if as_given else [self.tokenizer.decode(prompt) for prompt in ids if body.echo]
        prepared = Prepared(requests, texts, output_field(body))
        if body.echo and body.logprobs is not None:
            prepared.offsets = [
                offsets_in(text, prompt, self.tokenizer) for text, prompt in zip(texts, ids, strict=True)
            ]
        return prepared

    def chat(self, body: ChatRequest) -> Prepared:
        if body.top_logprobs and not body.logprobs:
            raise RequestError("top_logprobs needs logprobs to be true", "top_logprobs")
        if body.return_drafted and not body.stream:
            raise RequestError("return_drafted needs stream to be true", "return_drafted")
        max_tokens = body.max_completion_tokens or body.max_tokens
        if max_tokens == 0:
            raise RequestError("max_tokens must be at least 1", "max_tokens")
        params = self._params(body, max_tokens=max_tokens, logprobs=body.top_logprobs if body.logprobs else None)
        tools = tool_use(body, params.structured_outputs, self.options)
        chooses_tools = tools is not None and tools.choice == "auto"
        text = self.render(body, check_tools=chooses_tools)
        form = self._reasoning_form(body)
        parts_reasoning = form is not None
        continued = text_of(body.messages[-1].content) if body.continue_final_message else ""
        reasoning = reasoning_after(text, continued, form) if form else None
        if reasoning and tools and tools.form.ends_reasoning:
            reasoning = replace(reasoning, call=tools.form.marker)
        if reasoning and not body.include_reasoning and (body.logprobs or body.return_token_ids or body.return_drafted):
            raise RequestError(
                "logprobs, return_token_ids and return_drafted would show the reasoning that include_reasoning hides",
                "include_reasoning",
            )
        if body.thinking_token_budget and (body.logprobs or not parts_reasoning):
            why = "cannot go with logprobs" if parts_reasoning else "needs --reasoning-parser"
            raise RequestError(f"thinking_token_budget {why}", "thinking_token_budget")
        tags = self._call_tags if tools and tools.form.head else ()
        if tools and not (tools.form.head or tools.form.channels) and self._special.intersection(tools.form.markers):
            params = replace(params, skip_special_tokens=False)  # the parser has to see them
        ids = self._tokens(text, body, body.add_special_tokens)
        requests = self._requests(body, [ids], under_grammar(params, tools))
        for request in requests:
            request.reasoning, request.mark_drafted = reasoning, body.return_drafted
            request.reasoning_budget, request.markers = body.thinking_token_budget, tags
            request.calls_begin = tools.form.calls_begin if tools and chooses_tools else None
        kept = self._special.intersection([*tags, *markers_of(reasoning)])
        hidden = tuple(sorted(kept)) if requests[0].params.skip_special_tokens else ()
        return Prepared(requests, [text], output_field(body), [], tools, parts_reasoning, hidden)

    async def constrain(self, prepared: Prepared) -> None:
        """Compile the request's grammar, if it has one. That takes none of the threads that other requests need."""
        requests = prepared.requests
        if not needs_grammar(prepared.output, prepared.tools):
            return
        compiling = self._compiler.submit(
            prepared.output, prepared.tools, requests[0].reasoning, param=prepared.output_field, sequences=len(requests)
        )
        compiled = await asyncio.wrap_future(compiling)
        for request in requests:
            request.constraint = GrammarConstraint(compiled, request.params)

    def render(self, body: Conversation, check_tools: bool = False) -> str:
        template = self._template_for(body)
        defaults = self.options.default_chat_template_kwargs
        variables = {name: value for name, value in defaults.items() if name in template.syntax.variables}
        if body.reasoning_effort:
            variables |= _effort_variables(body.reasoning_effort, template, self.options.reasoning_parser)
        messages = [message.model_dump(exclude_unset=True) for message in body.messages]
        tools = [tool.model_dump(exclude_none=True) for tool in body.tools or ()]
        limits.check_printed_size([messages, tools, body.documents, body.chat_template_kwargs])
        return template.render(
            messages,
            tools=tools,
            documents=body.documents,
            add_generation_prompt=body.add_generation_prompt,
            continue_final_message=body.continue_final_message,
            variables=variables | body.chat_template_kwargs,
            check_tools=check_tools,
        )

    def encode(self, text: str, add_special_tokens: bool) -> list[int]:
        if len(text) > limits.MAX_TEXT_BYTES or len(text.encode(errors="replace")) > limits.MAX_TEXT_BYTES:
            raise RequestError(f"the prompt is over {limits.MAX_TEXT_BYTES} bytes ({CONTEXT_EXCEEDED})", "prompt")
        return self.tokenizer.encode(text, add_special_tokens)

    def _template_for(self, body: Conversation) -> ChatTemplate:
        if body.chat_template is None:
            return self.chat_template
        if not self.options.trust_request_chat_template:
            raise RequestError("a request's chat_template needs --trust-request-chat-template", "chat_template")
        source = body.chat_template or self._presets.template
        return ChatTemplate(self.tokenizer, source, call_format=call_format(self.options))

    def _reasoning_form(self, body: ChatRequest) -> Reasoning | None:
        if self.options.reasoning_parser:
            return REASONING_PARSERS[self.options.reasoning_parser]
        if body.include_reasoning:
            return None
        form = self._template_for(body).syntax.reasoning
        if form is None:
            raise RequestError(
                f"include_reasoning false needs --reasoning-parser, or a chat template that knows {THINK}",
                "include_reasoning",
            )
        return form

    def _params(self, body: Generation, **chosen: int | None) -> SamplingParams:
        if body.stream_options and not body.stream:
            raise RequestError("stream_options needs stream to be true", "stream_options")
        if body.stream and body.prompt_logprobs is not None:
            raise RequestError("prompt_logprobs cannot be streamed", "prompt_logprobs")
        if (chosen["max_tokens"] or 0) > self.engine.max_model_len:
            raise RequestError(
                f"max_tokens is over the maximum context length, {self.engine.max_model_len}", "max_tokens"
            )
        given = {name: getattr(body, name) for name in SAMPLING_FIELDS} | chosen
        values: dict[str, Any] = {"max_tokens": None, **self._defaults}
        values |= {name: value for name, value in given.items() if value is not None}
        cap = self._presets.sampling.get("max_tokens")  # from the flags, it is more than a default
        if cap is not None:
            values["max_tokens"] = min(values["max_tokens"], cap)
        return SamplingParams(**values, structured_outputs=output_format(body))

    def _tokens(self, prompt: str | list[int], body: Generation, add_special_tokens: bool) -> list[int]:
        keep, limit = body.truncate_prompt_tokens, self.engine.max_model_len
        if keep is not None and not (keep == -1 or 0 < keep <= limit):
            raise RequestError(f"truncate_prompt_tokens must be -1 or from 1 to {limit}", "truncate_prompt_tokens")
        if isinstance(prompt, str):
            if keep is None and len(prompt) > limit and len(prompt) > limit * self._longest_token:
                raise RequestError(
                    f"the prompt is over the maximum context length, {limit} tokens ({CONTEXT_EXCEEDED})", "prompt"
                )
            prompt = self.encode(prompt, add_special_tokens)
        if keep is None:
            return prompt
        if keep == -1:  # as much as leaves room for the reply
            keep = max(1, limit - (getattr(body, "max_completion_tokens", None) or body.max_tokens or 1))
        return prompt[-keep:] if body.truncation_side == "left" else prompt[:keep]

    @cached_property
    def _longest_token(self) -> int:
        return max(map(len, self.tokenizer.pieces.values()))

    def _requests(self, body: Generation, prompts: list[list[int]], params: SamplingParams) -> list[Request]:
        key, single = uuid.uuid4().hex, replace(params, n=1)
        for index, prompt in enumerate(prompts):
            try:
                self.engine.check(Request(key, prompt, single))
            except RequestError as error:
                raise error.of_prompt(index) if len(prompts) > 1 else error from None
        singles = choices(self._within_limits(params, prompts, body.stream))
        return [
            Request(f"{key}-{i}-{j}", prompt, single, body.cache_salt)
            for i, prompt in enumerate(prompts)
            for j, single in enumerate(singles)
        ]

    def _within_limits(self, params: SamplingParams, prompts: list[list[int]], stream: bool) -> SamplingParams:
        """A request that sets no `max_tokens` gets as many as the limits on its size leave."""
        sequences, prompt_tokens = len(prompts) * params.n, sum(map(len, prompts)) * params.n
        logprobs = limits.MAX_LOGPROBS
        if params.prompt_logprobs is not None:
            each = params.prompt_logprobs + limits.LOGPROBS_PER_POSITION
            logprobs -= prompt_tokens * each
            if logprobs < 0:
                raise RequestError(
                    f"prompt tokens times n is over {limits.MAX_LOGPROBS // each}, with logprobs", "prompt"
                )
        room = (limits.MAX_TOKENS - prompt_tokens) // sequences
        if params.logprobs is not None and not stream:  # a stream sends them as they come
            room = min(room, logprobs // (params.logprobs + limits.LOGPROBS_PER_POSITION) // sequences)
        if room < 0:
            raise RequestError(f"prompt tokens times n is over {limits.MAX_TOKENS}", "prompt")
        if self.engine.max_model_len - min(map(len, prompts)) <= room:
            return params
        if params.max_tokens is None and room >= max(params.min_tokens, 1):
            return replace(params, max_tokens=room)
        if params.max_tokens is None or params.max_tokens > room:
            raise RequestError(
                f"max_tokens can be at most {room} for a request with these prompts, n and logprobs", "max_tokens"
            )
        return params


def _effort_variables(effort: str, template: ChatTemplate, parser: str | None) -> dict[str, Any]:
    if effort == "none" and template.syntax.reasoning == HARMONY:
        raise RequestError("this model always reasons, so reasoning_effort cannot turn that off", "reasoning_effort")
    wanted = {"reasoning_effort": effort, "enable_thinking": effort != "none"}
    if parser in ("deepseek_v3", "kimi_k2"):  # their templates' name for the switch
        wanted["thinking"] = effort != "none"
    used = {name: value for name, value in wanted.items() if name in template.syntax.variables}
    if not used and (effort != "none" or template.knows_reasoning):
        raise RequestError("the chat template has no setting for reasoning_effort", "reasoning_effort")
    return used
