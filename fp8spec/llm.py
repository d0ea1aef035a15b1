"""vLLM's offline API."""

import json
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from numbers import Integral
from os import PathLike
from typing import TYPE_CHECKING, Any

from fp8spec.config import EngineConfig
from fp8spec.engine.loop import Engine
from fp8spec.engine.shared import SharedEngine
from fp8spec.errors import Fp8SpecError, GenerationError, RequestError
from fp8spec.request import Request, SamplingParams, TokenLogprobs, Update, choices
from fp8spec.structured.reasoning import REASONING_PARSERS, reasoning_after
from fp8spec.text.chat import ChatTemplate
from fp8spec.text.families import model_types, parsers_for
from fp8spec.text.messages import text_of
from fp8spec.text.tokenizer import Tokenizer
from fp8spec.utils.progress import progress

if TYPE_CHECKING:
    from fp8spec.structured.compiler import Compiler

Prompt = str | Sequence[int] | Mapping[str, Any]
Params = SamplingParams | Sequence[SamplingParams] | None


@dataclass
class Logprob:
    logprob: float
    rank: int
    decoded_token: str | None


@dataclass
class CompletionOutput:
    index: int
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    cumulative_logprob: float | None = None
    logprobs: list[dict[int, Logprob]] | None = None
    finish_reason: str | None = None  # stop, length, or error with the cause in `stop_reason`
    stop_reason: int | str | None = None

    def finished(self) -> bool:
        return self.finish_reason is not None


@dataclass
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    outputs: list[CompletionOutput]
    finished: bool = True
    num_cached_tokens: int = 0


@dataclass
class _Input:
    text: str | None
    ids: list[int]
    cache_salt: str | None = None
    continued: str = ""  # the text of a last message that the reply goes on with
    parser: str | None = None  # of its reasoning, if the model has one of its own


class LLM:
    """Takes the options of `fp8spec serve` as keywords, such as `max_model_len=4096`. Safe to use from any thread."""

    def __init__(self, model: str | PathLike[str], *, reasoning_parser: str | None = None, **options: Any) -> None:
        if reasoning_parser not in (None, "none", *REASONING_PARSERS):
            raise Fp8SpecError(f"reasoning_parser is {reasoning_parser!r}; use {', '.join(REASONING_PARSERS)} or none")
        self.engine = Engine(EngineConfig.from_options(model, options))
        self._shared = SharedEngine(self.engine)
        self._reasoning_parser = reasoning_parser
        self._model_types = model_types(self.engine.setup.target.folder)
        self._ids = count()

    def get_tokenizer(self) -> Any:
        return self._tokenizer.hf

    def get_default_sampling_params(self) -> SamplingParams:
        return SamplingParams(**self.engine.sampling_defaults)

    def generate(
        self, prompts: Prompt | Sequence[Prompt], sampling_params: Params = None, *, use_tqdm: bool = True
    ) -> list[RequestOutput]:
        """A prompt is text, a list of token ids, or a dict with `prompt` or `prompt_token_ids`."""
        given = [prompts] if isinstance(prompts, str | bytes | Mapping) else _listed(prompts, "prompts")
        if given and isinstance(given[0], Integral):  # the ids of one prompt
            given = [given]
        inputs = []
        for index, prompt in enumerate(given):
            with _naming_prompt(index, len(given)):
                inputs.append(self._read(prompt))
        return self._run(inputs, sampling_params, use_tqdm)

    def chat(
        self,
        messages: Sequence[Any],
        sampling_params: Params = None,
        *,
        use_tqdm: bool = True,
        chat_template: str | None = None,
        tools: Sequence[Any] | None = None,
        documents: Sequence[Mapping[str, Any]] | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        **variables: Any,
    ) -> list[RequestOutput]:
        """One conversation, or a list of them. Other keywords are variables of the chat template."""
        conversations = _listed(messages, "messages")
        if conversations and isinstance(conversations[0], Mapping):
            conversations = [conversations]
        template = ChatTemplate(self._tokenizer, chat_template)
        parser = parsers_for(self._model_types, template).reasoning
        variables = {**(chat_template_kwargs or {}), **variables}
        inputs = []
        for index, conversation in enumerate(conversations):
            with _naming_prompt(index, len(conversations)):
                turns = _listed(conversation, "a conversation")
                text = template.render(
                    turns,
                    tools=tools,
                    documents=documents,
                    add_generation_prompt=add_generation_prompt,
                    continue_final_message=continue_final_message,
                    variables=variables,
                )
                ids = self._tokenizer.encode(text, add_special_tokens=False)  # the template has put in any start token
            continued = text_of(turns[-1].get("content")) if continue_final_message else ""
            inputs.append(_Input(text, ids, continued=continued, parser=parser))
        return self._run(inputs, sampling_params, use_tqdm)

    @property
    def _tokenizer(self) -> Tokenizer:
        if self.engine.tokenizer is None:
            raise RequestError("this model has no tokenizer; pass token ids")
        return self.engine.tokenizer

    @cached_property
    def _compiler(self) -> "Compiler":
        from fp8spec.structured.compiler import Compiler  # only structured output needs llguidance

        return Compiler(self._tokenizer, self.engine.vocab_size, self.engine.eos_ids)

    def _read(self, prompt: Prompt) -> _Input:
        if not isinstance(prompt, Mapping):
            prompt = {"prompt" if isinstance(prompt, str) else "prompt_token_ids": prompt}
        text, ids = prompt.get("prompt"), prompt.get("prompt_token_ids")
        if prompt.keys() - {"prompt", "prompt_token_ids", "cache_salt"} or (ids is None and not isinstance(text, str)):
            raise RequestError(
                f"a prompt needs `prompt` or `prompt_token_ids`, and may have `cache_salt`: {list(prompt)}"
            )
        ids = self._tokenizer.encode(text or "") if ids is None else _listed(ids, "a prompt that is not text")
        return _Input(text, ids, prompt.get("cache_salt"))

    def _run(self, inputs: list[_Input], sampling_params: Params, use_tqdm: bool) -> list[RequestOutput]:
        params = self.get_default_sampling_params() if sampling_params is None else sampling_params
        each = [params] * len(inputs) if isinstance(params, SamplingParams) else list(params)
        if len(each) != len(inputs) or not all(isinstance(options, SamplingParams) for options in each):
            raise RequestError(f"give one SamplingParams, or a list with one for each of the {len(inputs)} prompts")
        results, requests, targets = [], [], {}
        grammars: dict[str, Any] = {}
        for index, (prompt, options) in enumerate(zip(inputs, each, strict=True)):
            result = RequestOutput(str(next(self._ids)), prompt.text, prompt.ids, None, [])
            result.prompt_logprobs = None if options.prompt_logprobs is None else [None]
            results.append(result)
            with _naming_prompt(index, len(inputs)):
                for request in self._requests(result.request_id, prompt, options, grammars):
                    output = CompletionOutput(len(result.outputs))
                    if options.logprobs is not None:
                        output.logprobs, output.cumulative_logprob = [], 0.0
                    result.outputs.append(output)
                    requests.append(request)
                    targets[request.id] = result, output
        bar = progress("Generating", len(requests), "sequences") if use_tqdm else nullcontext(lambda count: None)
        with bar as advance, closing(self._shared.run(requests)) as updates:
            for update in updates:
                self._merge(update, *targets[update.id])
                advance(update.finish_reason is not None)
        _raise_failures(results)
        return results

    def _requests(self, key: str, prompt: _Input, params: SamplingParams, grammars: dict[str, Any]) -> list[Request]:
        """One for each choice. `grammars` holds those that the batch has compiled."""
        requests = [
            Request(f"{key}-{index}", prompt.ids, single, prompt.cache_salt)
            for index, single in enumerate(choices(params))
        ]
        self.engine.check(requests[0])
        reasoning = None
        if form := REASONING_PARSERS.get(self._reasoning_parser or prompt.parser or "none"):
            reasoning = reasoning_after(prompt.text or self._tokenizer.decode(prompt.ids), prompt.continued, form)
        for request in requests:
            request.reasoning = reasoning
        if params.structured_outputs:
            from fp8spec.structured.compiler import under_grammar
            from fp8spec.structured.constraint import GrammarConstraint

            name = json.dumps([vars(params.structured_outputs), repr(reasoning)], default=str)
            if name not in grammars:
                grammars[name] = self._compiler.submit(params.structured_outputs, reasoning=reasoning).result()
            for request in requests:
                request.params = under_grammar(request.params)
                request.constraint = GrammarConstraint(grammars[name], request.params)
        return requests

    def _merge(self, update: Update, result: RequestOutput, output: CompletionOutput) -> None:
        output.text += update.text
        output.token_ids += update.tokens
        output.finish_reason, output.stop_reason = (
            update.finish_reason,
            str(update.error) if update.error else update.stop_reason,
        )
        if output.logprobs is not None:
            output.logprobs += map(self._table, update.logprobs)
            output.cumulative_logprob = sum(
                (entry.logprob for entry in update.logprobs), output.cumulative_logprob or 0.0
            )
        if output.index == 0:
            result.num_cached_tokens = update.cached_tokens
            if result.prompt_logprobs is not None:
                result.prompt_logprobs += map(self._table, update.prompt_logprobs)

    def _table(self, entry: TokenLogprobs) -> dict[int, Logprob]:
        ranked = {entry.token: (entry.logprob, entry.rank)} | {t: (v, i + 1) for i, (t, v) in enumerate(entry.top)}
        tokenizer = self.engine.tokenizer
        return {
            token: Logprob(value, rank, tokenizer.token_bytes(token).decode(errors="replace") if tokenizer else None)
            for token, (value, rank) in ranked.items()
        }


def _listed(values: Any, subject: str) -> list[Any]:
    """Arrays, tensors, series and generators are lists too."""
    values = values.tolist() if hasattr(values, "tolist") else values
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        raise RequestError(f"{subject} must be a list, not {type(values).__name__}")
    return list(values)


@contextmanager
def _naming_prompt(index: int, count: int) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        raise error.of_prompt(index) if count > 1 else error from None


def _raise_failures(results: list[RequestOutput]) -> None:
    """Cut or empty text must not pass for an answer."""
    causes = {
        i: o.stop_reason for i, result in enumerate(results) for o in result.outputs if o.finish_reason == "error"
    }
    if causes:
        first = min(causes)
        message = f"{len(causes)} of {len(results)} prompts failed, first prompt {first}: {causes[first]}"
        raise GenerationError(f"{message}. This error's `results` has the whole batch", results)
