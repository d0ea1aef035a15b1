"""The command line of `vllm serve`.

It is parsed with argparse, as vLLM's is, because its flags take several values, underscores and dotted JSON keys.
"""

import argparse
import logging
import os
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NoReturn

from fp8spec import vllm_options
from fp8spec.config import EngineConfig
from fp8spec.errors import Fp8SpecError
from fp8spec.server import flag_table
from fp8spec.server.config_file import read_config
from fp8spec.server.flag_table import FLAGS, Flag, Given, spell
from fp8spec.server.options import ServerOptions
from fp8spec.utils.documents import json_or_text

log = logging.getLogger(__name__)

SHORT = {
    "O": "optimization_level",
    "cc": "compilation_config",
    "dp": "data_parallel_size",
    "dpb": "data_parallel_backend",
    "ep": "enable_expert_parallel",
    "pp": "pipeline_parallel_size",
    "q": "quantization",
    "sc": "speculative_config",
    "tp": "tensor_parallel_size",
}
_FLAG = re.compile(r"--?(?P<name>[a-zA-Z][\w-]*)(?P<key>\.[\w.+-]+)?(?:=(?P<value>.*))?", re.DOTALL)


@dataclass(frozen=True)
class Command:
    engine: EngineConfig
    server: ServerOptions
    dry_run: bool
    gpu: str | None


def parse(arguments: list[str], command: str = "serve MODEL") -> Command:
    line = _read_command_line(arguments)
    path = line.values.pop("config", None)
    given = line.over(read_config(Path(path)) if path else {})
    if "model" not in given:
        raise Fp8SpecError(f"name a model: fp8spec {command}")
    model = given.pop("model")
    dry_run = given.pop("dry_run", False)
    gpu = given.pop("gpu", None)
    if gpu and not dry_run:
        raise Fp8SpecError("--gpu only applies to --dry-run")
    _check_older_switches(given)

    if "api_key" not in given and "VLLM_API_KEY" in os.environ:
        given["api_key"] = [os.environ["VLLM_API_KEY"]]
        if not given["api_key"][0].strip():
            raise Fp8SpecError("VLLM_API_KEY is empty; give it a key, or unset it to serve without one")
    given.setdefault("served_model_name", [model])
    server = {flag.name: given.pop(flag.name) for flag in flag_table.SERVER if flag.name in given}
    server = vllm_options.translate(server, spell)
    return Command(EngineConfig.from_options(model, given, spell), ServerOptions(**server), dry_run, gpu)


def parse_offline(command: str, arguments: list[str]) -> Command:
    """For a command that takes the flags of `serve`, but runs one engine for itself."""
    parsed = parse(arguments, f"{command} --model MODEL")
    if parsed.dry_run or parsed.server.data_parallel_size > 1 or parsed.server.data_parallel_backend:
        raise Fp8SpecError(f"--dry-run and --data-parallel-size belong to `fp8spec serve`, not to {command}")
    return parsed


def _check_older_switches(given: dict[str, Any]) -> None:
    if given.pop("disable_log_requests", False):
        for name in ("enable_log_requests", "enable_log_outputs"):
            if given.get(name):
                log.warning("--disable-log-requests overrides %s", spell(name))
            given[name] = False
    reasoning = given.get("enable_reasoning")
    if reasoning and "reasoning_parser" not in given:
        raise Fp8SpecError("--enable-reasoning needs --reasoning-parser")
    if reasoning is False and given.setdefault("reasoning_parser", "none") != "none":
        raise Fp8SpecError("--no-enable-reasoning contradicts --reasoning-parser")


def _read_command_line(arguments: list[str]) -> Given:
    given = Given()
    namespace, extra = _parser().parse_known_args(_normalize(arguments, given))
    if extra:
        raise Fp8SpecError(f"unexpected argument {extra[0]!r}")
    found = vars(namespace)
    if "MODEL" in found:
        model = found.pop("MODEL")
        if found.setdefault("model", model) != model:
            raise Fp8SpecError(f"two models are named: {model} and {found['model']}")
    for name, value in found.items():
        if isinstance(value, list):
            given.values[name] = [FLAGS[name].read(text) for text in value]
        else:
            given.values[name] = value if isinstance(value, bool) else FLAGS[name].read(value)
    return given


def _normalize(arguments: list[str], given: Given) -> list[str]:
    """Spell each flag in full with hyphens, and refuse unknown ones. Each `--flag.key value` goes to `given`."""
    plain = []
    seen = set()
    words = iter(arguments)
    for word in words:
        if level := re.fullmatch(r"-O(\d)", word):
            word = f"--optimization-level={level[1]}"
        match = _FLAG.fullmatch(word)
        if not match or word in ("-h", "--help"):
            plain.append(word)
            continue
        name = SHORT.get(match["name"], match["name"]) + (match["key"] or "")
        name = name.replace("-", "_")
        value = match["value"]
        if match["key"]:
            given.add_key(name, json_or_text(_next_value(name, words) if value is None else value))
            continue
        flag = FLAGS.get(name.removeprefix("no_"))
        if flag is None or (flag.name != name and flag.kind is not bool):
            raise flag_table.unknown(name)
        if flag.name in seen:  # as in vLLM, so that a script's caller can override its flags
            log.warning("%s is given twice; the last one counts", spell(flag.name))
        seen.add(flag.name)
        plain.append(spell(name) if value is None else f"{spell(name)}={value}")
    return plain


def _next_value(name: str, words: Iterator[str]) -> str:
    value = next(words, None)
    if value is None or value.startswith("--"):
        raise Fp8SpecError(f"{spell(name)} needs a value")
    return value


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise Fp8SpecError(message)

    def format_help(self) -> str:
        from fp8spec.models.shapes import NAMED  # it imports torch, which only --help should wait for

        self.epilog = (
            "With --dry-run or --load-format dummy, MODEL and --spec-model may be a built-in shape, which needs no "
            f"download: {', '.join(NAMED)}. Many more of vLLM's flags are accepted, with a notice of what happens."
        )
        return super().format_help()


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        "fp8spec serve",
        usage="%(prog)s MODEL [options]",
        description="Serve a model with speculative decoding, behind vLLM's API and flags.",
        argument_default=argparse.SUPPRESS,
        allow_abbrev=False,
    )
    parser.add_argument("MODEL", nargs="?", help="a hub name, a folder, or a built-in shape (see below)")
    for flag in (*flag_table.COMMAND, *flag_table.INERT):
        _add(parser, flag)
    groups = {"speculation": flag_table.SPECULATION, "engine": flag_table.ENGINE, "server": flag_table.SERVER}
    for title, flags in groups.items():
        group = parser.add_argument_group(title)
        for flag in flags:
            _add(group, flag)
    return parser


def _add(group: argparse._ActionsContainer, flag: Flag) -> None:
    text = argparse.SUPPRESS
    if flag.help is not None:
        also = "".join(f" (also -{short})" for short, name in SHORT.items() if name == flag.name)
        text = (flag.help + also).replace("%", "%%")
    if flag.kind is bool:
        group.add_argument(spell(flag.name), dest=flag.name, help=text, action=argparse.BooleanOptionalAction)
    elif flag.takes_json:
        group.add_argument(spell(flag.name), dest=flag.name, help=text, metavar="JSON")
    elif flag.kind is list:
        group.add_argument(spell(flag.name), dest=flag.name, help=text, metavar="TEXT", nargs="+")
    else:
        metavar = flag.metavar or ("TEXT" if flag.kind is str else "N")
        group.add_argument(spell(flag.name), dest=flag.name, help=text, metavar=metavar)
