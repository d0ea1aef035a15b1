"""The server's parsers: those that the flags name, or else the model's own."""

import logging
from dataclasses import replace
from typing import Any

from fp8spec.errors import Fp8SpecError
from fp8spec.server.options import ServerOptions
from fp8spec.structured.tools import TOOL_FORMATS
from fp8spec.text.chat import Syntax
from fp8spec.text.families import Parsers

log = logging.getLogger("fp8spec")


def with_parsers(options: ServerOptions, own: Parsers) -> ServerOptions:
    """In the result, a parser that is off is None."""
    tools, reasoning, auto = options.tool_call_parser, options.reasoning_parser, options.enable_auto_tool_choice
    chosen: dict[str, Any] = {}
    if tools is None and own.tools and not (own.tools == "openai" and reasoning == "none"):
        chosen["tool_call_parser"] = own.tools
        tools = chosen["tool_call_parser"]
        auto = auto is not False
    if reasoning is None and (own.reasoning or tools == "openai"):
        chosen["reasoning_parser"] = own.reasoning or "openai_gptoss"
        reasoning = chosen["reasoning_parser"]
    if chosen:
        flags = " ".join(f"--{name.replace('_', '-')} {value}" for name, value in chosen.items())
        log.info("chosen for this model: %s (the value none turns a parser off)", flags)
    tools, reasoning = None if tools == "none" else tools, None if reasoning == "none" else reasoning
    if auto and not tools:
        raise Fp8SpecError("--enable-auto-tool-choice needs --tool-call-parser, since none is chosen for this model")
    if tools and (tools == "openai") != (reasoning == "openai_gptoss"):
        raise Fp8SpecError("--tool-call-parser openai and --reasoning-parser openai_gptoss go only with each other")
    return replace(options, tool_call_parser=tools, reasoning_parser=reasoning, enable_auto_tool_choice=auto)


def check_suits(parser: str, syntax: Syntax) -> None:
    form, other = TOOL_FORMATS[parser], syntax.tool_format
    if syntax.mentions(form.marker):
        written = TOOL_FORMATS[other] if other else form
        if written.marker == form.marker and written.opening != form.opening:
            log.warning("the chat template writes calls as %s reads them, so %s may not suit it", other, parser)
    elif other and (other not in ("deepseek_v3", "deepseek_v31") or "tools" in syntax.variables):
        # Models distilled from DeepSeek's have its template, which shows no tools.
        raise Fp8SpecError(
            f"the chat template has the model write {TOOL_FORMATS[other].marker}, which --tool-call-parser {parser} "
            f"would leave in the content; use {other}"
        )
    elif "tools" in syntax.variables and form.prefix:
        log.warning("the chat template never writes %s, so %s may not suit it", form.marker, parser)
    if "tools" not in syntax.variables:
        log.warning("the chat template does not read tools, so automatic tool choice will be refused")
