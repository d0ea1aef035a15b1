"""Recipes: what to quantize, and on which text. A recipe names only what differs from default.yaml."""

import os
from dataclasses import dataclass, fields, replace
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from fp8spec.documents import read_document
from fp8spec.errors import Fp8SpecError

VERSION = 1
SCHEMES = ("ptpc", "static")
DEFAULT = Path(__file__).with_name("default.yaml")


@dataclass(frozen=True)
class Calibration:
    source: str | None  # a file or a hub data set; None is the built-in text
    column: str | None
    subset: str | None
    split: str
    samples: int  # at most this many sequences
    length: int  # of at most this many tokens

    def __post_init__(self) -> None:
        for f in fields(self):
            value = getattr(self, f.name)
            if f.type is int and (type(value) is not int or value < 1):
                raise Fp8SpecError(f"calibration.{f.name} is {value!r}; it must be a whole number of at least 1")
            if f.type is not int and not isinstance(value, str | None):
                raise Fp8SpecError(f"calibration.{f.name} is {value!r}; it must be text")


@dataclass(frozen=True)
class Recipe:
    scheme: str
    exclude: list[str]
    kv_headroom: float
    calibration: Calibration

    def __post_init__(self) -> None:
        if self.scheme not in SCHEMES:
            raise Fp8SpecError(f"scheme is {self.scheme!r}; it must be {' or '.join(SCHEMES)}")
        if not isinstance(self.exclude, list) or not all(isinstance(pattern, str) for pattern in self.exclude):
            raise Fp8SpecError(f"exclude is {self.exclude!r}; it must be a list of patterns, such as ['*.down_proj']")
        if type(self.kv_headroom) not in (int, float) or not 1 <= self.kv_headroom <= 64:
            raise Fp8SpecError(f"kv_headroom is {self.kv_headroom!r}; it must be a number from 1 to 64")

    @staticmethod
    def read(path: Path | None = None, scheme: str | None = None, calibration: str | None = None) -> "Recipe":
        """The defaults, under the recipe at `path`, under the command's own options."""
        options = read_document(DEFAULT, VERSION)
        try:
            options = _overlay(options, read_document(path, VERSION) if path else {}, "")
            del options["version"]
            data = Calibration(**options.pop("calibration"))
            if path and data.source and os.path.exists(beside := path.parent / os.path.expanduser(data.source)):
                data = replace(data, source=str(beside))
            recipe = Recipe(**options, calibration=data)
        except Fp8SpecError as error:
            raise Fp8SpecError(f"recipe {path}: {error}") from error
        if calibration is not None:
            recipe = replace(recipe, calibration=replace(data, source=calibration))
        return recipe if scheme is None else replace(recipe, scheme=scheme)

    def excluded(self, linears: list[str]) -> list[str]:
        """Those of `linears` that stay as they are: the ones that match, and those fused with them at serving."""
        groups = {fused_group(name) for name in linears if any(fnmatchcase(name, p) for p in self.exclude)}
        return [name for name in linears if fused_group(name) in groups]


def fused_group(linear: str) -> str:
    """A name shared by the linears that a server multiplies in one kernel, which therefore need one format."""
    if ".experts." in linear:
        return linear.partition(".experts.")[0] + ".experts"
    parent, _, role = linear.rpartition(".")
    return f"{parent}.{input_role(role)}"


def input_role(role: str) -> str:
    """One name for the sibling linears that read the same input."""
    return {"k_proj": "q_proj", "v_proj": "q_proj", "up_proj": "gate_proj", "w3": "w1"}.get(role, role)


def _overlay(defaults: dict[str, Any], given: Any, section: str) -> dict[str, Any]:
    if not isinstance(given, dict):
        raise Fp8SpecError(f"{section[:-1]} must be a mapping with the keys {', '.join(defaults)}")
    merged = dict(defaults)
    for key, value in given.items():
        if key not in defaults:
            raise Fp8SpecError(f"unknown key {section}{key}; the keys are {', '.join(defaults)}")
        if value is not None:
            merged[key] = _overlay(defaults[key], value, f"{key}.") if isinstance(defaults[key], dict) else value
    return merged
