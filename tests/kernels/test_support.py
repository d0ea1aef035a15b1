from dataclasses import replace

import pytest
import torch

from fp8spec.conformance.parity import CASES, RAGGED, SMALL, _layer, cases_for
from fp8spec.errors import Fp8SpecError
from fp8spec.kernels import formats, support
from fp8spec.kernels.cpu.backend import CpuKernels, available_isas
from fp8spec.kernels.reference.backend import ReferenceKernels
from fp8spec.kernels.tensors import Attention, Weight

INT4 = replace(formats.FP8, name="int4", code=99)


@pytest.mark.parametrize("backend", [support.CPU, support.TRITON], ids=lambda backend: backend.backend)
@pytest.mark.parametrize(
    ("needs", "what", "limit"),
    [
        (dict(matrices=[(formats.FP8, 64), (INT4, 64)]), "weight format 'int4'", "'bf16', 'fp8'"),
        (dict(head_sizes=[128, 96]), "head size 96", "64, 128, 256, 512"),
        (dict(latents=[(256, 64)]), "a latent of 256 with a rotary key of 64", "512 with 64"),
        (dict(experts=513), "an MoE layer of 513 experts", "up to 512"),
        (dict(widths=[64, 48]), "a width of 48", "multiples of 32"),
    ],
)
def test_what_a_back_end_does_not_run_is_refused_by_name(backend, needs, what, limit):
    matrices = [(format, 192) for format in backend.formats]
    backend.check("model", matrices=matrices, head_sizes=[64, 128], experts=256, widths=[32, 96])
    with pytest.raises(Fp8SpecError, match=f"^model: {what} .* by the {backend.backend} back end, only {limit}"):
        backend.check("model", **needs)


@pytest.mark.parametrize("backend", [support.CPU, support.REFERENCE], ids=lambda backend: backend.backend)
def test_int8_widths_that_would_go_wrong_are_refused_by_name(backend):
    backend.check("model", matrices=[(formats.INT8, 96), (formats.INT8_ROTATED, 2**17), (formats.FP8, 2**18)])
    with pytest.raises(Fp8SpecError, match=r"^model: a width of 96 in weight format 'int8 rotated' .* multiples of 64"):
        backend.check("model", matrices=[(formats.INT8_ROTATED, 96)])
    with pytest.raises(Fp8SpecError, match=r"a width of 131136 in weight format 'int8' .* widths up to 131072"):
        backend.check("model", matrices=[(formats.INT8, 2**17 + 64)])


def test_the_reference_runs_the_wider_range_that_it_states():
    support.REFERENCE.check("model", head_sizes=[80], widths=[50])
    _layer(replace(SMALL, head_size=80, hidden=50), RAGGED[2:4], ReferenceKernels())
    with pytest.raises(Fp8SpecError, match="head size 81"):
        support.REFERENCE.check("model", head_sizes=[81])


@pytest.mark.parametrize("isa", available_isas())
@pytest.mark.parametrize(
    "promise",
    [
        dict(head_sizes=(64, 1024)),
        dict(head_sizes=(64, 72)),
        dict(max_experts=513),
        dict(width_multiple=2),
        dict(formats=(INT4,)),
    ],
    ids=str,
)
def test_the_cpu_back_end_cannot_state_more_than_its_library_holds(monkeypatch, isa, promise):
    monkeypatch.setattr(CpuKernels, "support", replace(support.CPU, **promise))
    with pytest.raises(Fp8SpecError, match="do not match"):
        CpuKernels(isa)


def test_the_parity_table_runs_every_stated_format():
    designs = [case.args[0] for case in CASES.values() if getattr(case, "func", None) is _layer]
    for experts in (False, True):
        covered = {design.weights for design in designs if bool(design.experts) == experts}
        assert covered == {*support.CPU.formats, *support.TRITON.formats, *support.REFERENCE.formats}


def test_a_back_end_is_not_given_cases_in_formats_that_it_lacks():
    assert cases_for(support.REFERENCE) == CASES
    without = replace(support.REFERENCE, formats=tuple(set(support.REFERENCE.formats) - {formats.INT8_ROTATED}))
    left_out = set(CASES) - set(cases_for(without))
    assert left_out == {name for name in CASES if "rotated" in name} | {"centred: faults"}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(format=formats.INT8_ROTATED), "a multiple of 64 inputs, not 96"),
        (dict(input_mean=torch.zeros(64)), "96 inputs needs an input mean of as many float32 values"),
        (dict(input_mean=torch.zeros(96).bfloat16()), "96 inputs needs an input mean of as many float32 values"),
        (dict(input_scale=0.1), "a dynamic scale"),
        (dict(experts=2, outputs=2), "a dense"),
        (dict(format=formats.FP8_WEIGHT_ONLY), "a dynamic scale"),
    ],
)
def test_a_rotation_and_a_mean_must_fit_the_weight(changes, message):
    values, scales = formats.quantize_int8(torch.ones(4, 96))
    weight = Weight(values, 4, 96, scales, format=formats.INT8, input_mean=torch.zeros(96))
    with pytest.raises(ValueError, match=message):
        replace(weight, **changes)


@pytest.mark.parametrize(
    ("size", "balance", "message"),
    [
        (80, torch.ones(2, 80), "a multiple of 64, not 80"),
        (64, torch.ones(1, 64), r"float32, of shape \(2, 64\)"),
        (64, torch.ones(2, 64).bfloat16(), "must be float32"),
    ],
)
def test_a_key_balance_must_fit_the_heads(size, balance, message):
    with pytest.raises(ValueError, match=message):
        Attention(4, 2, size, 16, torch.empty(0), torch.empty(0), key_balance=balance)


@pytest.mark.parametrize("format", [formats.BF16, formats.FP8_BLOCKS], ids=lambda format: format.name)
def test_scales_must_fit_the_format(format):
    values, scales = formats.E4M3FN.quantize(torch.ones(4, 256))
    with pytest.raises(ValueError, match=f"format '{format.name}' needs scales of shape"):
        Weight(values, 4, 256, scales, format=format)


def test_a_variable_chooses_the_build(monkeypatch):
    assert f"({available_isas()[0]}," in CpuKernels().name
    monkeypatch.setenv("FP8SPEC_CPU_KERNELS", "Portable")
    assert "(portable," in CpuKernels().name
    monkeypatch.setenv("FP8SPEC_CPU_KERNELS", "avx3")
    with pytest.raises(Fp8SpecError, match=r"no avx3 kernels; FP8SPEC_CPU_KERNELS may be .*portable"):
        CpuKernels()
