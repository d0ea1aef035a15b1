"""`fp8spec doctor` on this machine, and on mocks of others."""

import importlib
import sys
from types import SimpleNamespace

import pytest
import torch
from typer.testing import CliRunner

from fp8spec.cli.main import app
from fp8spec.conformance.parity import CASES
from fp8spec.doctor import checkup, machine, targets
from fp8spec.doctor.isolation import Outcome
from fp8spec.errors import Fp8SpecError
from fp8spec.kernels import gpu as gpu_module
from fp8spec.kernels.cpu import backend as cpu
from fp8spec.kernels.formats import E4M3FNUZ
from fp8spec.kernels.reference.backend import ReferenceKernels
from fp8spec.kernels.select import select_kernels


def doctor(*options):
    result = CliRunner().invoke(app, ["doctor", *options], catch_exceptions=False)
    return result.exit_code, result.output


@pytest.fixture
def host(monkeypatch, tmp_path):
    """Returns what turns this machine into another. Its kernels are the reference's, on two cases."""
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("CC", sys.executable)  # any program will do
    cases = {name: CASES[name] for name in ("layer: ragged batch", "head: faults")}
    monkeypatch.setattr(checkup, "cases_for", lambda support: cases)
    monkeypatch.setattr(checkup, "select_kernels", lambda backend: ReferenceKernels(E4M3FNUZ))
    for name in gpu_module.VISIBILITY:
        monkeypatch.delenv(name, raising=False)

    monkeypatch.setattr(checkup, "run_trial", lambda name, backend: Outcome("ok", "tried"))

    def become(build=None, driver=None, gpu=None, units=304, count=1):
        monkeypatch.setattr(torch.version, "hip", "7.0" if build == "rocm" else None)
        monkeypatch.setattr(torch.version, "cuda", "12.8" if build == "cuda" else None)
        for name in ("amd", "nvidia"):
            monkeypatch.setattr(gpu_module, f"{name.upper()}_DRIVER", tmp_path / name)
        if driver:
            (tmp_path / driver).touch()
        properties = SimpleNamespace(name="Mock GPU", gcnArchName=f"{gpu}:sramecc+:xnack-", major=8, minor=0)
        properties.multi_processor_count = units
        monkeypatch.setattr(torch.cuda, "device_count", lambda: count)
        monkeypatch.setattr(torch.cuda, "is_available", lambda: gpu is not None)
        monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda: properties.name)
        monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)

    return become


@pytest.mark.slow
def test_the_cpu_back_end_passes_every_case():
    code, output = doctor("--backend", "cpu")
    assert code == 0 and "FAIL" not in output
    assert all(f"ok    {trial}" in output for trial in ("engine", "shapes", "ranks", "quark"))
    assert all(name.partition(": ")[2] in output for name in CASES)


def test_a_healthy_mi300_passes(host):
    host("rocm", "amd", "gfx942")
    code, output = doctor()
    assert code == 0
    assert all(fact in output for fact in ("ROCm 7.0", "(gfx942)", "kernel cache", "e4m3fnuz", "ragged batch"))


@pytest.mark.parametrize(
    ("gpu", "units", "xcds", "partition"),
    [
        ("gfx942", 304, 8, False),
        ("gfx942", 228, 6, False),
        ("gfx942", 38, 1, True),
        ("gfx950", 32, 1, True),
        ("gfx90a", 110, 1, False),
    ],
)
def test_each_card_and_partition_gets_its_own_counts(host, gpu, units, xcds, partition):
    host("rocm", "amd", gpu, units)
    code, output = doctor("--only", "engine")
    assert code == 0 and f"{units} compute units" in output and ("a partition" in output) == partition
    assert "ragged batch" not in output and "quark" not in output
    kernels = select_kernels()
    assert (kernels.gpu.units, kernels.gpu.xcds) == (units, xcds)


@pytest.mark.parametrize(
    ("setup", "advice"),
    [
        ((), "--scheme int8`: a CPU"),
        (("rocm", "amd", "gfx90a"), "--scheme int8`: an MI250X"),
        (("rocm", "amd", "gfx942"), "neither"),
        (("cuda", "nvidia", "A100"), None),
        ((None, "amd"), None),
    ],
)
def test_it_says_which_scheme_is_faster_here(host, setup, advice):
    host(*setup)
    said = [finding.detail for finding in machine.examine("auto") if finding.subject == "faster scheme"]
    assert [advice in detail for detail in said] == ([True] if advice else [])


@pytest.mark.parametrize(("count", "mib", "code"), [(1, 64, 0), (8, 64, 1), (8, 1024, 0)])
def test_several_gpus_need_more_shared_memory_than_docker_gives(host, monkeypatch, count, mib, code):
    host("rocm", "amd", "gfx942", count=count)
    monkeypatch.setattr(machine.shutil, "disk_usage", lambda path: SimpleNamespace(free=mib << 20))
    found, output = doctor()
    assert found == code and ("--shm-size" in output) == bool(code)


def test_the_default_cuda_wheel_on_a_host_with_no_gpu_is_fine(host):
    host("cuda")
    assert doctor()[0] == 0


@pytest.mark.parametrize(
    ("setup", "cause", "remedy"),
    [
        (("cuda", "amd"), "not a ROCm build", "whl/rocm"),
        ((None, "amd"), "not a ROCm build", "whl/rocm"),
        ((None, "nvidia"), "not a CUDA build", "pytorch.org"),
        (("rocm",), "there is no", "--device /dev/kfd"),
        (("rocm", "amd"), "torch sees no GPU", "amd-smi"),
        (("rocm", "amd", "gfx1100"), "(gfx1100) is not supported", "HIP_VISIBLE_DEVICES"),
        (("cuda", "nvidia", "A100"), "(sm_80) is not supported", "CUDA_VISIBLE_DEVICES"),
    ],
)
def test_a_gpu_that_cannot_be_used_gets_a_remedy_and_no_kernel_runs(host, setup, cause, remedy):
    host(*setup)
    code, output = doctor()
    assert code == 1
    assert cause in output and remedy in output.partition("remedy")[2]
    assert "ragged batch" not in output


@pytest.mark.parametrize("dtype", ["auto", "float32"])
@pytest.mark.parametrize(
    "setup", [("cuda", "amd"), (None, "nvidia"), ("rocm",), ("rocm", "amd"), ("rocm", "amd", "gfx1100")], ids=str
)
def test_a_gpu_host_runs_on_its_cpu_only_when_told_to(host, setup, dtype):
    host(*setup)
    with pytest.raises(Fp8SpecError, match=r"--backend (cpu|reference)"):
        select_kernels("auto", dtype)
    assert select_kernels("cpu").device.type == select_kernels("reference", dtype).device.type == "cpu"


def test_float32_does_not_leave_a_healthy_gpu_unasked(host):
    host("rocm", "amd", "gfx942")
    with pytest.raises(Fp8SpecError, match="--backend reference"):
        select_kernels("auto", "float32")


@pytest.mark.parametrize("build", [None, "cuda"])
def test_a_host_with_no_gpu_runs_on_its_cpu(host, build):
    host(build)
    assert isinstance(select_kernels(), cpu.CpuKernels)


@pytest.mark.parametrize("value", ["1", "true"])
@pytest.mark.parametrize(("backend", "gpu"), [("auto", "gfx942"), ("triton", None)])
def test_tritons_interpreter_never_serves(host, monkeypatch, backend, gpu, value):
    importlib.import_module("fp8spec.kernels.triton")  # for the compiler, which later tests in this process need
    host("rocm", "amd", gpu)
    monkeypatch.setenv("TRITON_INTERPRET", value)
    with pytest.raises(Fp8SpecError, match="unset TRITON_INTERPRET"):
        select_kernels(backend)


def test_asking_for_the_cpu_ignores_a_broken_gpu(host):
    host("cuda", "amd")
    assert doctor("--backend", "cpu")[0] == 0


def test_asking_for_triton_needs_a_gpu(host):
    host()
    code, output = doctor("--backend", "triton")
    assert code == 1 and "--target gfx942" in output


def test_a_driver_that_the_user_may_not_open(host, monkeypatch):
    host("rocm", "amd")
    monkeypatch.setattr(machine.os, "access", lambda path, mode: False)  # root may open anything
    code, output = doctor()
    assert code == 1 and "render,video" in output


@pytest.mark.parametrize(
    ("gpu", "name", "value", "remedy"),
    [
        (None, "HIP_VISIBLE_DEVICES", "9", "unset or correct HIP_VISIBLE_DEVICES"),
        ("gfx942", "TRITON_INTERPRET", "1", "unset TRITON_INTERPRET"),
        ("gfx942", "CC", "no-such-compiler", "install gcc"),
    ],
)
def test_a_harmful_variable_is_named(host, monkeypatch, gpu, name, value, remedy):
    host("rocm", "amd", gpu)
    monkeypatch.setenv(name, value)
    code, output = doctor()
    assert code == 1 and remedy in output


@pytest.mark.parametrize("options", [(), ("--target", "gfx942")])
def test_a_cache_that_cannot_be_written(host, monkeypatch, options):
    def refuse(**_):
        raise OSError(30, "Read-only file system")

    host("rocm", "amd", "gfx942")
    monkeypatch.setattr(machine.tempfile, "TemporaryFile", refuse)
    code, output = doctor(*options)
    assert code == 1 and "Read-only file system" in output and "TRITON_CACHE_DIR" in output


def test_triton_missing_or_too_old(host, monkeypatch):
    host()
    monkeypatch.setattr("triton.__version__", "3.2.0")
    assert doctor("--target", "gfx942")[0] == 1
    monkeypatch.setitem(sys.modules, "triton", None)
    code, output = doctor("--target", "gfx942")
    assert code == 1 and "pip install triton" in output


def test_cpu_kernels_that_were_not_built(host, monkeypatch):
    host()
    monkeypatch.setattr(cpu, "available_isas", list)
    code, output = doctor()
    assert code == 1 and "C++ compiler" in output


@pytest.mark.parametrize(
    ("gate", "report"),
    [
        (
            lambda self, product, *rest, gate=ReferenceKernels.glu: gate(self, product * 1.1, *rest),
            "glu: scales",
        ),
        (lambda *_: 1 / 0, "ZeroDivisionError"),
    ],
)
def test_a_bad_kernel_fails_its_case_and_the_rest_still_run(host, monkeypatch, gate, report):
    host("rocm", "amd", "gfx942")
    monkeypatch.setattr(checkup, "select_kernels", lambda backend: type("Bad", (ReferenceKernels,), {"glu": gate})())
    code, output = doctor()
    assert code == 1 and report in output
    assert [line.split()[:2] for line in output.splitlines()[-4:-1]][::2] == [["FAIL", "layer"], ["ok", "head"]]


@pytest.mark.parametrize(("bad", "code"), [(None, 0), ("gfx942", 1)])
def test_every_target_is_reported_and_a_violation_fails(host, monkeypatch, bad, code):
    host()
    seen = []
    monkeypatch.setattr(targets, "report", lambda target: seen.append(target) or target != bad)
    assert doctor("--target", "gfx942", "--target", "sm_90")[0] == code
    assert seen == ["gfx942", "sm_90"]


def test_bad_options():
    assert doctor("--target", "gfx1100")[0] == 2
    with pytest.raises(Fp8SpecError, match="--backend cpu"):
        doctor("--target", "gfx942", "--backend", "cpu")
