"""`fp8spec doctor`: check this machine and its kernels, or compile the kernels for a GPU that is elsewhere."""

from enum import StrEnum
from typing import Annotated

import typer

from fp8spec.errors import Fp8SpecError


class Backend(StrEnum):
    auto = "auto"
    triton = "triton"
    cpu = "cpu"
    reference = "reference"


class Target(StrEnum):
    gfx942 = "gfx942"
    gfx950 = "gfx950"
    sm_90 = "sm_90"


def doctor(
    target: Annotated[
        list[Target] | None,
        typer.Option(help="Compile every kernel for this GPU and report on its code. Needs no GPU."),
    ] = None,
    backend: Annotated[Backend, typer.Option(help="The back end to check, as in `serve`.")] = Backend.auto,
) -> None:
    """Check torch, the GPU, and every kernel against its reference. Exits 1 if a check fails."""
    if target and backend in (Backend.cpu, Backend.reference):
        raise Fp8SpecError(f"--target compiles the triton back end, so it cannot go with --backend {backend}")
    from fp8spec.doctor.checkup import check_machine, check_targets

    passed = check_targets([name.value for name in target]) if target else check_machine(backend.value)
    print("All checks passed." if passed else "Some checks FAILED.")
    raise typer.Exit(0 if passed else 1)
