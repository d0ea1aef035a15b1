"""The compile rules, on one variant of each kernel, operand type and tile. `fp8spec doctor --target` checks all."""

from functools import cache

import pytest
import torch

from fp8spec.doctor import targets
from fp8spec.doctor.assembly import Facts
from fp8spec.doctor.variants import Launch, Recorder, allocate_state, launches, one_layer
from fp8spec.errors import Fp8SpecError
from fp8spec.kernels.triton.backend import TritonKernels
from fp8spec.kernels.triton.offline import compile_for
from fp8spec.kernels.triton.tiles import TARGETS, Table, table_path
from fp8spec.layout import Shape
from fp8spec.models.shapes import NAMED

KERNELS = {"arrange", "embed", "norm", "linear", "rope", "attend", "merge", "gate", "head", "select"}
KERNELS |= {"verify", "extend_drafts", "look_up", "place", "choose", "sort_pairs", "grouped", "fold", "summarize"}
KERNELS |= {"mean_squares", "split_latents", "rotate_queries", "by_head", "convolve", "recur", "remember", "gated_norm"}
FP8_INSTRUCTIONS = {
    "gfx90a": "v_mfma_f32_16x16x16f16",
    "gfx942": "v_mfma_f32_16x16x32_fp8_fp8",
    "gfx950": "v_mfma_f32_16x16x128_f8f6f4",
    "sm_90": "wgmma.k32.e4m3",
}
INT8_INSTRUCTIONS = {"gfx942": "v_mfma_i32_16x16x32_i8", "gfx950": "v_mfma_i32_16x16x64_i8", "sm_90": "wgmma.k32.s8"}
INT8_INSTRUCTIONS["gfx90a"] = "v_mfma_i32_16x16x16i8"


@cache
def cover(target):
    """The last launch of each kind has the most to do: it is Llama 70B's deepest product, or writes logits."""

    def kind(launch):
        types = [launch.arguments[name].dtype for name in ("x", "w", "k_cache") if name in launch.arguments]
        blocks = [bool(launch.arguments.get(name)) for name in ("BLOCKS", "X_BLOCKS")]
        if extras := for_families(launch):
            return launch.name, *types, *extras, *(launch.arguments.get(name) for name in ("ROWS", "SPLIT"))
        if launch.arguments.get("mean") is not None:
            return launch.name, "centred", launch.arguments["ROTATE"]
        if extras := for_heads(launch):
            return launch.name, *extras
        if launch.arguments.get("key_balance") is not None:
            return launch.name, "balanced", launch.arguments["D"]
        if launch.name == "linear" and torch.int8 in types:  # a decode step's tile, and a prompt's
            return launch.name, *types, launch.arguments["ROWS"] == 16
        if any(blocks) or len(set(types)) > 1 or launch.name == "grouped":  # the same loop: one tile will do
            return launch.name, *types, *blocks
        options = [launch.arguments.get(name) for name in ("ROWS", "COLUMNS", "FP8_PRODUCTS")]
        return launch.name, *types, *options, launch.name == "linear" and launch.arguments["SPLIT"]

    return list({kind(launch): launch for launch in launches(target)}.values())


def for_families(launch):
    """What sets apart the variants that only some families launch."""
    switches = "R", "V_NORM", "RANKS", "QKV", "GATES", "KIND", "CAP"
    extras = [(name, launch.arguments[name]) for name in switches if launch.arguments.get(name)]
    extras += [name for name in ("sinks", "choice_bias") if launch.arguments.get(name) is not None]
    return extras + [launch.arguments[name] for name in ("D", "EXPERTS") if wide(launch, name)]


def wide(launch, name):
    return launch.name != "grouped" and launch.arguments.get(name, 0) > 128


def for_heads(launch):
    """What sets apart the variants that only heads launch."""
    given = {name for name, value in launch.arguments.items() if value is not None}
    if launch.name == "place":
        return [name in given for name in ("source", "product", "norm_weight", "READ", "WRITE")]
    if launch.name == "norm" and "norm_weight" not in given:
        return ["no norm", launch.arguments["WIDTH"]]
    if launch.arguments.get("CAUSAL") is False or launch.arguments.get("HEADS") == 0:
        return ["block", launch.arguments.get("ROWS")]
    if launch.name == "arrange":
        return [launch.arguments["READS"]] if "READS" in given else []
    return sorted(given & {"token_ids", "step_rows", "confidence_bias"})


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
def test_every_kernel_keeps_the_rules(target):
    wanted = cover(target)
    assert {launch.name for launch in wanted} == KERNELS
    sizes = {(launch.arguments["D"], launch.arguments["R"]) for launch in wanted if launch.name == "attend"}
    assert sizes >= {(256, 0), (512, 0), (512, 64)}
    if target != "gfx942":  # these take minutes, and `doctor --target` has them
        wanted = [launch for launch in wanted if not for_families(launch)]
    variants = targets.compile_all(target, wanted)
    assert targets.violations(target, variants) == []
    variants = [variant for variant in variants if not for_families(variant.launch)]
    for kernel in ("grouped fp8", "grouped fp8 blocks", "linear fp8 blocks"):
        assert [v.facts.matrix for v in variants if v.kernel == kernel] == [(FP8_INSTRUCTIONS[target],)]
    for kernel, count in (("linear int8", 2), ("grouped int8", 1)):
        assert [v.facts.matrix for v in variants if v.kernel == kernel] == [(INT8_INSTRUCTIONS[target],)] * count
    rounding = {f"{name} {way}" for name in ("norm", "merge", "gate") for way in ("centred", "int8 rotated centred")}
    assert {variant.kernel for variant in variants} >= rounding | {"rope balanced"}
    widening = {v.launch.arguments["ROWS"] for v in variants if v.kernel == "attend fp8>bf16"}
    assert widening == {tile.rows for tile in tiles(target, "attend")}
    for kernel in ("linear fp8>bf16", "linear fp8>bf16 blocks", "grouped fp8>bf16", "grouped fp8>bf16 blocks"):
        ((instruction,),) = [v.facts.matrix for v in variants if v.kernel == kernel]
        assert "bf16" in instruction
    for kernel in ("linear fp8", "head fp8", "attend fp8"):
        found = [variant for variant in variants if variant.kernel == kernel]
        assert {v.launch.arguments["ROWS"] for v in found} >= {tile.rows for tile in tiles(target, kernel.split()[0])}
        # At head size 64, attention's sums are too short for gfx950's widest instruction.
        narrow = {"v_mfma_f32_16x16x32_fp8_fp8"} if (target, kernel) == ("gfx950", "attend fp8") else set()
        wanted = {FP8_INSTRUCTIONS[target], *narrow}
        if (target, kernel) == ("sm_90", "attend fp8"):  # it widens pairs, which is faster than its FP8 instruction
            wanted = {"mma.k16.f16", "wgmma.k16.f16"}
        assert all(any(name in variant.facts.matrix for name in wanted) for variant in found)


def tiles(target, kernel):
    return Table.read(table_path(target)).tiles(kernel, "default")


def is_plain_fp8(arguments):
    return arguments["x"].dtype == torch.float8_e4m3fnuz and not arguments["BLOCKS"]


def skinny_product(**changes):
    launch = next(x for x in cover("gfx942") if x.name == "linear" and is_plain_fp8(x.arguments))
    return Launch(launch.kernel, launch.grid, launch.arguments | changes)


def as_fn(name):
    return skinny_product().arguments[name].view(torch.float8_e4m3fn)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("plant", "complaint"),
    [
        (lambda: {"x": as_fn("x"), "w": as_fn("w"), "UNROLL": 1}, "widens its FP8 operands"),
        (lambda: {"w": skinny_product().arguments["w"].flatten()[1:], "UNROLL": 1}, "bytes a lane, not 16"),
        (lambda: {"ROWS": 256, "COLUMNS": 256, "num_warps": 16, "UNROLL": 1}, "spills"),
        (lambda: {"ROWS": 256, "num_warps": 8}, "above the limit of 65536"),
        (lambda: {"kpack": 1}, "sums in another order"),
        (lambda: {"ROWS": 2, "COLUMNS": 16, "matrix_instr_nonkdim": 0, "UNROLL": 1}, "uses no matrix instruction"),
    ],
    ids=["fn on gfx942", "misaligned", "spills", "LDS", "order", "no MFMA"],
)
def test_report_fails_on_a_planted_violation(plant, complaint, monkeypatch, capsys):
    wanted = [skinny_product()]
    monkeypatch.setattr(targets, "launches", lambda *_: wanted)
    assert targets.report("gfx942")
    assert FP8_INSTRUCTIONS["gfx942"] in capsys.readouterr().out
    wanted.append(skinny_product(**plant()))
    assert not targets.report("gfx942")
    assert complaint in capsys.readouterr().out


@pytest.mark.parametrize("target", TARGETS)
def test_an_int8_product_on_other_matrix_instructions_is_a_violation(target):
    launch = next(x for x in cover(target) if x.name == "linear" and x.arguments["x"].dtype == torch.int8)

    def complaints(instruction):
        facts = Facts((instruction,), operand_widths=(), load_bytes=16, registers=64, spilled_bytes=0, shared_bytes=0)
        return [line.partition(": ")[2] for line in targets.violations(target, [targets.Variant(launch, facts)])]

    assert complaints(INT8_INSTRUCTIONS[target]) == []
    assert complaints(FP8_INSTRUCTIONS[target]) == ["widens its INT8 operands"]


@pytest.mark.slow
def test_batch_size_alone_compiles_nothing_new():
    """Triton would specialize a plain argument that is 1, or a multiple of 16."""
    recorder = Recorder()
    kernels = TritonKernels("gfx942", "meta", recorder)
    model = one_layer(NAMED["llama-3.1-8b"], kernels, 1 << 17, fp8_head=False)
    state, binaries = allocate_state(model, 16, 16), set()
    for rows in (1, 3, 16):
        recorder.clear()
        model.run(state, kernels.arrange(state, Shape(rows, rows, rows, 1)))
        variants = targets.compile_all("gfx942", recorder)
        assert targets.violations("gfx942", variants) == []
        binaries.add(tuple(compile_for("gfx942", launch.kernel, **launch.arguments).hash for launch in recorder))
    assert len(binaries) == 1


def test_kernels_with_free_sums_are_one_binary_for_every_batch():
    """The compiler chooses the order of `tl.sum`, so a second variant could sum in another."""
    recorder = Recorder()
    kernels = TritonKernels("gfx942", "meta", recorder)
    model = one_layer(NAMED["llama-3.1-8b"], kernels, 1 << 17, fp8_head=False)
    state, binaries, parts = allocate_state(model, 16, 16), set(), set()
    for tokens in (1, 16384):
        recorder.clear()
        model.run(state, kernels.arrange(state, Shape(1, tokens, 1, tokens)))
        summing = [launch for launch in recorder if launch.name in ("norm", "rope")]
        binaries.add(tuple(compile_for("gfx942", launch.kernel, **launch.arguments).hash for launch in summing))
        parts.add(summing[-1].arguments["parts"])
    assert len(binaries) == 1 and len(parts) == 2


def test_unknown_target_is_refused():
    with pytest.raises(Fp8SpecError, match="gfx1100"):
        targets.report("gfx1100")
