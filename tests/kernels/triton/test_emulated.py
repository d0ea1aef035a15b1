"""The code that the compiler emits for gfx942, run against the reference."""

from dataclasses import replace

import pytest
import triton

from fp8spec.conformance.invariance import check_far_experts, check_far_pages, check_wide_bounds
from fp8spec.conformance.parity import CASES, DEEP, Mismatch
from fp8spec.kernels.formats import E4M3FN
from fp8spec.kernels.triton import cache, experts, gemm
from fp8spec.kernels.triton.backend import TritonKernels
from fp8spec.kernels.triton.launch import mixers
from tests.helpers.gfx942.emulator import Emulator
from tests.helpers.gfx942.wave import EmulationError
from tests.helpers.sweep import cases

pytestmark = pytest.mark.slow

FP8_MFMA, BF16_MFMA = "v_mfma_f32_16x16x32_fp8_fp8", "v_mfma_f32_16x16x16_bf16"
INT8_MFMA = "v_mfma_i32_16x16x32_i8"
# The usual cases, each with an instruction that a kernel must really have executed.
WITNESSES = {
    "layer: ragged batch": ("linear", FP8_MFMA),
    "layer: long contexts": ("attend", BF16_MFMA),
    "layer: balanced keys": ("rope", "v_cvt_pk_fp8_f32"),
    "layer: balanced keys, head size 128, QK norm": ("attend", BF16_MFMA),
    "layer: FP8 products": ("attend", FP8_MFMA),
    "layer: clipping": ("rope", "v_cvt_pk_fp8_f32"),
    "layer: longest run of drafts": ("head", BF16_MFMA),
    "head: FP8 weights": ("head", FP8_MFMA),
    "head: nuclei of a large vocabulary": ("select", "s_endpgm"),
    "split head: nuclei": ("summarize", "s_endpgm"),
    "ranks: shares of a sum": ("fold", "s_endpgm"),
    "layer: decoding beside prompts": ("merge", "s_endpgm"),
    "drafts: lookup": ("look_up", "s_endpgm"),
    "drafts: a block that sees itself": ("attend", BF16_MFMA),
    "drafts: masks after the text": ("extend_drafts", "s_endpgm"),
    "drafts: Markov bias and confidence": ("head", BF16_MFMA),
    "drafts: context from taps": ("place", "s_endpgm"),
    "blocks: experts": ("grouped", FP8_MFMA),
    "blocks: odd sizes": ("linear", FP8_MFMA),
    "weight-only: odd sizes": ("linear", BF16_MFMA),
    "weight-only: experts with blocks": ("grouped", BF16_MFMA),
    "int8: long sums, static scales, bias": ("linear", INT8_MFMA),
    "rotated: experts": ("grouped", INT8_MFMA),
    "centred: rotated INT8": ("linear", INT8_MFMA),
    "centred: FP8": ("norm", "v_cvt_pk_fp8_f32"),
    "experts: sigmoid, in groups": ("choose", "s_endpgm"),
    "experts: one rank's, gated": ("place", "s_endpgm"),
    "family: QK norm across heads": ("mean_squares", "s_endpgm"),
    "family: sinks, clamps and expert biases": ("grouped", FP8_MFMA),
    "family: gated heads of 256": ("attend", BF16_MFMA),
    "family: heads of 512, V norm, GELU, capped logits": ("attend", BF16_MFMA),
    "latent: decoding": ("by_head", BF16_MFMA),
    "delta: ragged batch": ("recur", "s_endpgm"),
}


def emulated(launcher=None):
    return TritonKernels("gfx942", "cpu", launcher or Emulator())


def planted(kernel, old, new):
    """Kernels in which one has a mistake in its source."""
    assert kernel.src.count(old) == 1, "the kernel has changed; plant this fault again"
    faulty, emulator = triton.jit(kernel.fn, do_not_specialize=kernel.do_not_specialize), Emulator()
    faulty._unsafe_update_src(kernel.src.replace(old, new))
    return emulated(
        lambda launched, *rest, **named: emulator(faulty if launched is kernel else launched, *rest, **named)
    )


@pytest.mark.parametrize("case", cases(*WITNESSES))
def test_kernels_match_their_twins(case):
    CASES[case](emulated(emulator := Emulator()))
    assert emulator.executed[WITNESSES.get(case, ("arrange", "s_endpgm"))] > 0


def test_a_prompts_tiles_give_the_bits_of_a_decode_steps(monkeypatch):
    # Between the scratch that the two bounds need, so that attention is split within the tight ones only.
    monkeypatch.setattr(mixers, "_SEGMENT_BYTES", 2**20)
    check_wide_bounds(emulated(), DEEP, length=770, spare=520)


def test_offsets_into_the_pool_have_64_bits():
    check_far_pages(emulated())


def test_a_32_bit_offset_is_caught():
    with pytest.raises(EmulationError, match=r"rope: .*out of bounds"):
        check_far_pages(planted(cache.rope, "page.to(tl.int64)", "page"))


def test_offsets_into_a_stack_of_experts_have_64_bits():
    check_far_experts(emulated())
    with pytest.raises(EmulationError, match=r"grouped: .*out of bounds"):
        check_far_experts(planted(experts.grouped, "expert.to(tl.int64)", "expert"))


def test_a_missing_mask_is_caught():
    with pytest.raises(EmulationError, match=r"linear: .*out of bounds"):
        CASES["layer: ragged batch"](planted(gemm.linear, ", mask=inside", ""))


def test_fn_bytes_read_as_fnuz_are_caught():
    kernels = emulated()

    def pack_as_fn(weight, pack=kernels.pack):
        fp8 = weight.format.fp8
        return pack(replace(weight, values=E4M3FN.round(weight.values).view(kernels.fp8.dtype)) if fp8 else weight)

    kernels.pack = pack_as_fn
    with pytest.raises(Mismatch, match="linear"):
        CASES["layer: ragged batch"](kernels)


def test_a_missing_barrier_is_caught():
    with pytest.raises((Mismatch, EmulationError)):
        CASES["layer: ragged batch"](emulated(Emulator(lambda text: text.replace("s_barrier", "s_nop 0"))))


@pytest.mark.parametrize("line", ["v_sin_f32_e32 v0, v0", "v_add_f32_e64 v0, v0, v0 mul:2"])
def test_an_unknown_instruction_or_modifier_fails_even_if_it_is_never_reached(line):
    with pytest.raises(EmulationError, match="unknown instruction"):
        CASES["layer: ragged batch"](emulated(Emulator(lambda text: text.replace("s_endpgm", f"s_endpgm\n{line}"))))
