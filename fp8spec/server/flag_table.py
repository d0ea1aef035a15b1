"""The flags of `serve`, and how each one's text is read. Each field of `EngineConfig` and `ServerOptions` is one."""

import json
import re
from dataclasses import MISSING, Field, dataclass, fields
from typing import Any, Literal, get_args, get_origin

from fp8spec import vllm_options
from fp8spec.config import EngineConfig
from fp8spec.errors import Fp8SpecError
from fp8spec.server.options import ServerOptions

_MAY_BE_EMPTY = ("root_path",)
_UNITS = "kmgt"


def spell(name: str) -> str:
    return "--" + name.replace("_", "-")


@dataclass(frozen=True)
class Flag:
    name: str
    kind: Any  # bool, int, float, str, dict, or list for text that may come several times
    help: str | None = None  # without it, --help leaves the flag out
    metavar: str | None = None
    choices: tuple[str, ...] = ()

    @property
    def takes_json(self) -> bool:
        """As in vLLM, the `--allowed-` flags take a JSON list, and other lists are several words."""
        return self.kind is dict or (self.kind is list and self.name.startswith("allowed_"))

    def read(self, text: str) -> Any:
        """One value of a flag that is not a switch."""
        if not text.strip() and self.name not in _MAY_BE_EMPTY:  # most likely an unset variable
            raise Fp8SpecError(f"{spell(self.name)} is empty")
        if text in vllm_options.STAND_INS.get(self.name, {}):
            return text
        try:
            return self._convert(text)
        except ValueError as error:
            raise Fp8SpecError(f"{spell(self.name)} is {text!r}; {error}") from error

    def _convert(self, text: str) -> Any:
        if self.choices and text not in self.choices:
            raise ValueError(f"that is not supported, and it must be one of {', '.join(self.choices)}")
        if self.takes_json:
            return _json(text, self.kind)
        if self.kind is int:
            return _count(text)
        if self.kind is float:
            return _real(text)
        return text


def _count(text: str) -> int:
    """As in vLLM, 1k is 1,000 and 1K is 1,024."""
    if re.fullmatch(r"[-+]?\d+(_\d+)*", text):
        return int(text)
    match = re.fullmatch(rf"(\d+(?:\.\d+)?)([{_UNITS}])", text, re.IGNORECASE)
    if not match:
        raise ValueError("it must be a whole number")
    number, unit = match.groups()
    base = 1000 if unit.islower() else 1024
    return round(float(number) * base ** (_UNITS.index(unit.lower()) + 1))


def _real(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise ValueError("it must be a number, such as 0.5") from None


def _json(text: str, kind: type) -> Any:
    wanted = f"it must be a JSON {'object' if kind is dict else 'list'}"
    try:
        value = json.loads(text, object_pairs_hook=_distinct_keys)
    except json.JSONDecodeError as error:
        raise ValueError(f"{wanted} ({error})") from None
    if not isinstance(value, kind):
        raise ValueError(wanted)
    if isinstance(value, list) and not all(isinstance(item, str) and item.strip() for item in value):
        raise ValueError("each item must be text that is not empty")
    return value


def _distinct_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"{key} is given twice")
        found[key] = value
    return found


def _from_field(f: Field[Any]) -> Flag:
    kind: Any = f.type
    if type(None) in get_args(kind):
        kind = get_args(kind)[0]
    text = f.metadata.get("help", "")
    if f.default is True:
        text += " (default: on)"
    elif f.default is not MISSING and f.default:
        text += f" (default: {f.default})"
    if get_origin(kind) is Literal:
        return Flag(f.name, str, text, "{" + ",".join(get_args(kind)) + "}", get_args(kind))
    return Flag(f.name, get_origin(kind) or kind, text)


COMMAND = [
    Flag("model", str),
    Flag("config", str, "flags in YAML; those on the command line win", "FILE"),
    Flag("dry_run", bool, "print the memory plan and exit"),
    Flag("gpu", str, "with --dry-run, plan for a GPU such as mi250x, mi300x, mi355x or h100", "NAME"),
    Flag("disable_log_requests", bool),  # vLLM's older switch, which overrides those that replaced it
]
SPECULATION = [
    Flag(
        "spec_method",
        str,
        "default: what the draft is for, with suffix lookup beside it",
        "{draft_model,pard,eagle3,dflash,dspark,mtp,suffix,ngram,none}",
    ),
    Flag("spec_model", str, "a draft model or a head; default: the checkpoint's draft folder", "MODEL"),
    Flag("spec_tokens", int, "fix the draft length; by default it adapts", "K"),
    Flag("speculative_config", dict, "the long form"),
]
ENGINE = [
    *(_from_field(f) for f in fields(EngineConfig) if "help" in f.metadata),
    Flag("rope_scaling", dict, "short for that key of --hf-overrides"),
    Flag("rope_theta", float, "short for that key of --hf-overrides"),
]
SERVER = [_from_field(f) for f in fields(ServerOptions)]
INERT = [Flag(name, option.kind) for name, option in vllm_options.INERT.items()]
FLAGS = {flag.name: flag for flag in (*COMMAND, *SPECULATION, *ENGINE, *SERVER, *INERT)}


def unknown(name: str) -> Fp8SpecError:
    off = [f"no_{flag.name}" for flag in FLAGS.values() if flag.kind is bool]
    return vllm_options.unknown(name, [*FLAGS, *off], spell, "`fp8spec serve --help` lists the flags")


class Given:
    """The flags of one source: the command line, or a file."""

    def __init__(self) -> None:
        self.values: dict[str, Any] = {}
        self._keys: list[tuple[str, list[str], Any]] = []  # of JSON flags that were given key by key

    def add_key(self, dotted: str, value: Any) -> None:
        """`--flag.key.inner value`."""
        name, *path = dotted.split(".")
        if name not in FLAGS or not (FLAGS[name].kind is dict or name in vllm_options.INERT):
            raise unknown(dotted)
        if isinstance(value, str) and not value.strip():
            raise Fp8SpecError(f"{spell(dotted)} is empty")
        self._keys.append((name, path, value))

    def over(self, below: dict[str, Any]) -> dict[str, Any]:
        """These flags laid over others. A single key leaves the rest of its flag's object as it was."""
        merged = below | self.values
        for name, path, value in self._keys:
            if name in self.values:
                raise Fp8SpecError(f"{spell(name)} is given both whole and key by key")
            merged[name] = _with_key(merged.get(name), path, value)
        return merged


def _with_key(mapping: Any, path: list[str], value: Any) -> Any:
    if not path:
        return value
    mapping = mapping if isinstance(mapping, dict) else {}
    return mapping | {path[0]: _with_key(mapping.get(path[0]), path[1:], value)}
