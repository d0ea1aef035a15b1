"""Whole steps on the Triton back end: on `meta` tensors at real sizes, and in the interpreter at tiny ones."""

from collections import Counter
from contextlib import nullcontext
from dataclasses import replace
from functools import cache
from itertools import pairwise
from unittest.mock import patch

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from triton import cdiv

from fp8spec.conformance.model import Model
from fp8spec.conformance.scene import Design, Scene, Sequence
from fp8spec.conformance.twin import Twin
from fp8spec.doctor.variants import Recorder, allocate_state, one_layer, with_head
from fp8spec.drafters.draft_model import ModelDrafter
from fp8spec.executor.step import Step
from fp8spec.kernels.formats import BF16
from fp8spec.kernels.triton import attention, experts
from fp8spec.kernels.triton.backend import TritonKernels
from fp8spec.kernels.triton.launch import mixers
from fp8spec.kernels.triton.tiles import TARGETS
from fp8spec.layout import DraftPass, Lookup, Shape, StepShape
from fp8spec.models.shapes import NAMED
from tests.helpers.interpreter import interpreted
from tests.helpers.meta import specialization

DECODE = StepShape(Shape(8, 40, 40, 5), Shape(8, 16, 8, 2), drafts=4)
LARGEST = StepShape(Shape(1024, 16384, 2048, 14000, True), Shape(1024, 16384, 1024, 14000, True), drafts=1)
LAYER = ["norm", "linear", "rope", "attend", "merge", "linear", "norm", "linear", "gate", "linear"]


@cache
def meta_step(target):
    recorder = Recorder()
    kernels = TritonKernels(target, "meta", recorder)

    def model(name, fp8_head):
        cut = one_layer(NAMED[name], kernels, 1 << 17, fp8_head=fp8_head)
        return replace(cut, layers=cut.layers * NAMED[name]["num_hidden_layers"])

    big = model("llama-3.1-70b", False)
    drafter = ModelDrafter(model("llama-3.2-1b", True), DraftPass(), limits=None)
    return Step(big, drafter, Lookup("suffix", 2, 24), allocate_state(big, 1024, 2048)), recorder


def record(shape, gpu="gfx942", **changes):
    step, recorder = meta_step(gpu)
    step = replace(step, **changes)
    recorder.clear()
    step.draft(shape)
    step.verify(shape.target)
    return list(recorder)


class Watch(TorchDispatchMode):
    """Counts torch's operations, but for views."""

    def __enter__(self):
        super().__enter__()
        self.used = Counter()
        return self.used

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if not operation.is_view:
            self.used[str(operation)] += 1
        return operation(*args, **kwargs or {})


def one_pass(layers, *ending):
    return ["arrange", "embed", *LAYER * layers, "norm", "head", *ending]


@pytest.mark.slow
@pytest.mark.parametrize("target", TARGETS)
def test_a_layer_takes_ten_launches_and_the_head_two(target):
    launches = record(DECODE, target)
    assert [launch.name for launch in launches] == one_pass(16, "extend_drafts") * 4 + one_pass(80, "verify")
    assert all(launch.arguments["logits"] is None for launch in launches if launch.name == "head")
    assert all(launch.arguments["enable_fp_fusion"] is False for launch in launches)


def test_stored_rows_add_one_launch_to_a_pass_and_a_prompt_one_to_a_layer():
    names = [launch.name for launch in record(LARGEST)]
    expected = one_pass(16, "select", "extend_drafts") + one_pass(80, "select", "verify")
    assert names == [name for name in expected for _ in range(2 if name == "attend" else 1)]


def test_a_lookup_takes_one_launch():
    step, recorder = meta_step("gfx942")
    recorder.clear()
    step.look_up(DECODE.target)
    assert [launch.name for launch in recorder] == ["look_up"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("method", "drafting", "context"), [("eagle3", 7 * 19, 11), ("dflash", 55, 19), ("dspark", 54 + 7 * 5, 19)]
)
def test_the_launches_of_a_head_with_seven_drafts(method, drafting, context):
    """On `meta` tensors, any read by the host would be an error."""
    recorder = Recorder()
    step = with_head("llama-3.1-8b", method, TritonKernels("gfx942", "meta", recorder))
    step.draft(StepShape(DECODE.target, Shape(8, 8, 8, 1), drafts=7))
    assert len(recorder) == drafting
    recorder.clear()
    step.verify(DECODE.target)
    assert len(recorder) == len(one_pass(1, "verify")) + len(step.drafter.taps.layers)
    recorder.clear()
    step.write_context(DECODE.target)
    assert len(recorder) == context


def mixture(count, top_k):
    config = NAMED["llama-3.2-1b"] | {"model_type": "mixtral", "hidden_size": 256, "intermediate_size": 64}
    config |= {"num_local_experts": count, "num_experts_per_tok": top_k, "head_dim": 64}
    return one_layer(config, meta_step("gfx942")[0].target.kernels, 16)


def test_a_mixture_adds_four_launches_and_one_token_starts_programs_for_its_own_experts_only():
    launches = record(StepShape(Shape(1, 1, 1, 1), None, 0), target=mixture(128, 8), drafter=None)
    mlp = ["norm", "linear", "choose", "sort_pairs", "norm", "grouped", "gate", "grouped"]
    assert [launch.name for launch in launches] == ["arrange", "embed", *LAYER[:6], *mlp, "norm", "head", "verify"]
    grouped = [launch for launch in launches if launch.name == "grouped"]
    assert all(x.grid[0] == 8 * x.arguments["N"] // x.arguments["COLUMNS"] for x in grouped)


@pytest.mark.parametrize("mixed", [False, True])
@pytest.mark.parametrize("shape", [DECODE, LARGEST])
def test_torch_only_allocates(shape, mixed):
    model = mixture(8, 2) if mixed else meta_step("gfx942")[0].target
    with Watch() as used:
        record(shape, target=model)
    assert list(used) == ["aten.empty.memory_format"]


def test_skinny_products_fill_an_mi300x():
    products = [launch for launch in record(DECODE)[-800:] if launch.name == "linear"]
    assert min(launch.grid[0] * launch.arguments["num_warps"] for launch in products) >= 1024


@pytest.mark.parametrize(("name", "ranks"), [("llama-3.1-8b", 1), ("llama-3.1-70b", 1), ("llama-3.1-70b", 8)])
def test_products_keep_most_units_busy_at_the_fewest_tokens_of_each_bucket(name, ranks):
    kernels = TritonKernels("gfx942", "meta", recorder := Recorder())
    model = one_layer(NAMED[name], kernels, 16, ranks=ranks)
    state = allocate_state(model, 16, 16)
    for below, bound in pairwise([0, 16, 32, 64, 128, 192, 256, 384, 512, 768, 1024]):
        recorder.clear()
        model.run(state, kernels.arrange(state, Shape(1, bound, 1, bound)))
        for launch in (launch for launch in recorder if launch.name == "linear"):
            height = launch.arguments["ROWS"]
            live = launch.grid[0] // cdiv(bound, height) * cdiv(below + 1, height)
            assert live > 304 / 2, (bound, launch.arguments["N"], launch.arguments["K"])


def test_sm_90_splits_every_low_tile_of_attention():
    kernels = TritonKernels("sm_90", "meta", recorder := Recorder())
    model = one_layer(NAMED["llama-3.1-8b"], kernels, 16)
    state = allocate_state(model, 1024, 16)
    for rows, run in ((1, 1), (1024, 1), (256, 6), (1024, 6)):
        model.run(state, kernels.arrange(state, Shape(rows, rows * run, rows * run, run)))
    tiles = [(launch.arguments["ROWS"], launch.arguments["SPLIT"]) for launch in recorder if launch.name == "attend"]
    assert tiles == [(16, True), (16, True), (32, True), (64, False)]


def test_a_partition_keeps_the_large_tiles_that_would_leave_a_whole_card_idle():
    def tile(units):
        kernels = TritonKernels("gfx942", "meta", Recorder(), units)
        return kernels.linear_tile(one_layer(NAMED["llama-3.1-8b"], kernels, 16).layers[0].mixer.out, 768)

    assert tile(304).split and not tile(38).split


def test_a_sum_over_ranks_takes_two_operations_or_four_in_bf16_and_one_binary_reads_it():
    sent, binaries = [], set()
    kernels = TritonKernels("gfx942", "meta", recorder := Recorder())
    model = one_layer(NAMED["llama-3.1-70b"], kernels, 16, ranks=8)
    model.ranks._run = lambda collective, options, received, own, *splits: sent.append(own.dtype)
    state = allocate_state(model, 16, 16)
    for tokens, operations in ((4, 2), (32, 2), (64, 4), (512, 4), (4096, 4)):
        recorder.clear(), sent.clear()
        batch = kernels.arrange(state, Shape(1, tokens, 1, tokens))
        with Watch() as used:
            residual = model.embed(batch)
            model.final_norm(residual, model.run_layers(residual, state, batch), batch)
        assert list(used) == ["aten.empty.memory_format"] and set(sent) == {torch.bfloat16}
        assert len(sent) + sum(launch.name == "fold" for launch in recorder) == 2 * operations
        binaries.add(tuple(specialization(launch) for launch in recorder if launch.name == "norm"))
    assert len(binaries) == 1


@interpreted
def test_pairs_are_sorted_over_several_sweeps():
    """The parity case that has this many pairs is too slow to interpret."""
    chosen = torch.randint(5, (9008,), dtype=torch.uint8, generator=torch.Generator().manual_seed(0))
    table, count, starts = (torch.zeros(size, dtype=torch.int32) for size in (9008, 1, 7))
    experts.sort_pairs[(6,)](chosen, count + 2999, table, count, starts, TOP_K=3)
    live = chosen[:8997]
    assert count == 8997 and starts.tolist() == [0, *live.bincount(minlength=6).cumsum(0).tolist()]
    assert table[:8997].tolist() == live.argsort(stable=True).tolist() and not table[8997:].any()


@pytest.mark.parametrize("kept", [2, 1])
@interpreted
def test_only_the_chosen_experts_are_read(kept):
    """All experts tie, so the first two are chosen. The stack is cut short, and every access is checked."""
    kernels = TritonKernels("gfx942", "cpu")
    scene = Scene(kernels, Design(heads=2, intermediate=32, experts=8, distinct_experts=1), [Sequence(3)])
    model = Model(scene)
    for name, stack in (("up", model.up), ("down", model.down)):
        setattr(model, name, replace(stack, values=stack.values[: kept * stack.outputs].clone()))
    with nullcontext() if kept == 2 else pytest.raises(Exception, match="out of bounds"):
        model.run(scene.plan(spare=2))


@pytest.mark.slow
@pytest.mark.parametrize(("gpu", "window", "page_size"), [("gfx942", 0, 256), ("sm_90", 700, 64)])
@interpreted
def test_segments_wrap_around_in_long_contexts(gpu, window, page_size):
    """Split and whole, attention matches its twin and gives the same bits once segments hold several runs."""
    length = attention.SEGMENTS.value * attention.RUN.value + 258
    design = Design(heads=2, kv_heads=1, window=window, page_size=page_size, weights=BF16)
    results = []
    for allowance, units in ((1 << 30, None), (1 << 30, 2), (0, None)):  # with two units, a program takes many segments
        scene, seen = Scene(Twin(TritonKernels(gpu, "cpu", units=units)), design, [Sequence(length, fresh=4)]), {}
        with patch.multiple(mixers, _SEGMENT_BYTES=allowance, _PROGRAMS_PER_UNIT=5):
            Model(scene).run(scene.plan(), see=seen.__setitem__)
        results.append(seen["attend"].values)
    assert all(torch.equal(result, results[0]) for result in results[1:])


@pytest.mark.parametrize("gpu", ["gfx90a", "gfx942", "sm_90"])
@interpreted
def test_nan_in_a_query_alone_shows_through_fp8_products(gpu):
    """`rope` counts the faults of K and V only."""

    def see(name, result):
        if name == "rope":
            result[0, 0] = torch.nan
        seen[name] = result

    scene, seen = Scene(TritonKernels(gpu, "cpu"), Design(fp8_products=True), [Sequence(20, fresh=2)]), {}
    Model(scene).run(scene.plan(), see=see)
    assert seen["attend"].scales[:2].isnan().tolist() == [True, False]
