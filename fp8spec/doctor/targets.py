"""`fp8spec doctor --target`: compile every kernel variant for a GPU, and check the code against the rules."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

import torch
import triton
from rich import box
from rich.console import Console
from rich.progress import track
from rich.table import Table

from fp8spec.doctor.assembly import Facts, inspect
from fp8spec.doctor.variants import Launch, launches
from fp8spec.kernels.triton.offline import compile_for
from fp8spec.kernels.triton.tiles import TARGETS

_MATRIX_KERNELS = ("linear", "grouped", "head", "attend", "by_head")
_ROUNDING_KERNELS = ("norm", "merge", "gate")


@dataclass(frozen=True)
class Variant:
    launch: Launch
    facts: Facts

    @property
    def operands(self) -> str:
        """The type that a matrix kernel should multiply."""
        arguments = self.launch.arguments
        if "x" in arguments:
            return _type_name(arguments["x"])
        return "fp8" if arguments["FP8_PRODUCTS"] else "bf16"

    @property
    def reads_pairs(self) -> bool:
        return self.launch.name == "attend" and self.launch.arguments["k_cache"].dtype == torch.int16

    @property
    def kernel(self) -> str:
        arguments = self.launch.arguments
        words = [self.launch.name]
        if self.launch.name in _MATRIX_KERNELS:
            stored = _type_name(arguments["w" if "w" in arguments else "k_cache"])
            words.append(stored if stored == self.operands else f"{stored}>{self.operands}")
        elif self.launch.name in _ROUNDING_KERNELS and arguments["out"][0].dtype == torch.int8:
            words.append("int8")
        if arguments.get("BLOCKS"):
            words.append("blocks")
            if self.operands == "fp8" and not arguments["X_BLOCKS"]:
                words.append("per-token")
        if arguments.get("ROTATE"):
            words.append("rotated")
        if arguments.get("mean") is not None:
            words.append("centred")
        if arguments.get("key_balance") is not None:
            words.append("balanced")
        return " ".join(words)

    @property
    def tile(self) -> str:
        return "x".join(str(self.launch.arguments[n]) for n in ("ROWS", "COLUMNS") if n in self.launch.arguments)

    @property
    def shape(self) -> str:
        names = ("EXPERTS", "N", "K", "WIDTH", "HEADS", "D", "R", "PAGE")
        return " ".join(f"{name}={self.launch.arguments[name]}" for name in names if self.launch.arguments.get(name))


def _type_name(tensor: torch.Tensor) -> str:
    return {torch.bfloat16: "bf16", torch.int8: "int8"}.get(tensor.dtype, "fp8")


def report(target: str) -> bool:
    """Print what each kernel compiles to. False if any breaks a rule."""
    wanted = launches(target)
    errors = Console(stderr=True)
    progress = track(wanted, f"Compiling for {target}", console=errors, transient=True, disable=not errors.is_terminal)
    return show(target, compile_all(target, progress))


def compile_all(target: str, wanted: Iterable[Launch]) -> list[Variant]:
    variants: dict[str, Variant] = {}
    for launch in wanted:
        compiled = compile_for(target, launch.kernel, **launch.arguments)
        if compiled.hash not in variants:
            variants[compiled.hash] = Variant(launch, inspect(compiled))
    return list(variants.values())


def violations(target: str, variants: list[Variant]) -> list[str]:
    found: list[str] = []
    first_seen: dict[tuple[str, str], Variant] = {}
    for variant in variants:
        facts, limit = variant.facts, TARGETS[target].shared_bytes
        rules = {
            f"spills {facts.spilled_bytes} bytes": facts.spilled_bytes > 0,
            f"needs {facts.shared_bytes} bytes of LDS, above the limit of {limit}": facts.shared_bytes > limit,
        }
        if variant.launch.name in _MATRIX_KERNELS:
            other = first_seen.setdefault((variant.kernel, variant.shape), variant)
            widened = not TARGETS[target].multiplies_fp8 or variant.reads_pairs
            native = variant.operands == "int8" or (variant.operands == "fp8" and not widened)
            widens = native and not facts.multiplies(variant.operands)
            rules |= {
                "uses no matrix instruction": not facts.matrix,
                f"widens its {variant.operands.upper()} operands": widens,
                f"loads {facts.load_bytes} bytes a lane, not 16": facts.load_bytes != 16,
                f"sums in another order than tile {other.tile}": facts.order != other.facts.order,
            }
        name = " ".join(filter(None, (variant.kernel, variant.tile, variant.shape)))
        found += [f"{name}: {rule}" for rule, broken in rules.items() if broken]
    return list(dict.fromkeys(found))


def show(target: str, variants: list[Variant]) -> bool:
    groups = defaultdict(list)
    for variant in sorted(variants, key=lambda v: (v.kernel, v.launch.arguments.get("ROWS", 0))):
        groups[variant.kernel, variant.tile].append(variant.facts)
    table = Table("kernel", "tile", "matrix instruction", box=box.MARKDOWN)
    for heading in ("variants", "load bytes", "registers", "spilled bytes", "LDS bytes"):
        table.add_column(heading, justify="right")
    for (kernel, tile), group in groups.items():
        figures = (
            len(group),
            min(facts.load_bytes for facts in group),
            max(facts.registers for facts in group),
            max(facts.spilled_bytes for facts in group),
            max(facts.shared_bytes for facts in group),
        )
        table.add_row(kernel, tile, " ".join(sorted({m for facts in group for m in facts.matrix})), *map(str, figures))
    console = Console(highlight=False, markup=False)
    console.width = max(console.width, 140)  # a narrower table would cut the instructions' names
    console.print(f"{target}, Triton {triton.__version__}. Compiled only; each line is the worst of its variants.")
    console.print(table)
    found = violations(target, variants)
    for violation in found:
        console.print(f"Violation: {violation}", style="red")
    console.print(f"{len(variants)} variants, {len(found)} violations.")
    return not found
