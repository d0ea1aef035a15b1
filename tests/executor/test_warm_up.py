"""Warm-up leaves nothing for traffic to compile or capture."""

import random
import threading
from functools import cache, partial
from types import SimpleNamespace

import pytest
import torch
import triton

from fp8spec import LLM
from fp8spec.doctor.variants import Recorder, allocate_state, one_layer
from fp8spec.kernels.triton import rowwise
from fp8spec.kernels.triton.backend import TritonKernels
from fp8spec.kernels.triton.offline import absent
from fp8spec.layout import Shape
from fp8spec.microbench.serving import run_arrivals
from fp8spec.models.shapes import NAMED
from fp8spec.parallel import group
from fp8spec.scheduler.sequence import PlannedRow
from tests.helpers.meta import meta_runner

pytestmark = pytest.mark.slow


@cache
def warmed(name, ranks=1):
    runner, setup = meta_runner(name, ranks, spec_model="llama-3.2-1b")
    runner.warm_up()
    return runner, setup


def random_rows(rng, limits):
    """Any step within the scheduler's limits: decoding rows, some far behind with their draft, and then prompts."""

    def size(most):
        return int(2 ** rng.uniform(0, most.bit_length())) % (most + 1)

    sequence, rows = SimpleNamespace(needs_logits=rng.random() < 0.5), []
    decoding = size(limits.sequences - 4)
    drafts = min(size(limits.max_drafts), (limits.samples - 4) // max(decoding, 1) - 1)
    for index in range(decoding):
        feed = size(limits.tokens - 2 * decoding) if index == 0 and rng.random() < 0.3 else rng.randint(0, 2)
        drafting = dict(draft_feed=feed, drafts=min(drafts, 8) * bool(feed), copies=rng.choice([0, drafts]))
        rows.append(PlannedRow(sequence, 0, 1, 1, True, True, **drafting))
    for _ in range(rng.randint(not decoding, 3)):
        left = limits.tokens - 3 - sum(row.feed + row.most_drafts for row in rows)
        rows.append(PlannedRow(sequence, 0, max(size(max(left, 1)), 1), rng.randint(0, 1), True, False))
    return rows


@pytest.mark.parametrize(("name", "ranks"), [("llama-3.1-8b", 1), ("llama-3.1-70b", 8)])
def test_no_plan_launches_a_kernel_that_warm_up_did_not(name, ranks):
    (runner, setup), rng = warmed(name, ranks), random.Random(0)
    variants, graphs = runner.kernels.variants, set(runner.graphs)
    assert 40 < variants < 120 and len(graphs) < (300 if ranks == 1 else 350)
    for _ in range(200):
        rows = random_rows(rng, setup.limits)
        phases = runner.buckets.phases(rows)
        bounds = phases.verify.shape
        assert bounds.rows >= len(rows) and bounds.longest >= max(row.feed + row.most_drafts for row in rows)
        assert bounds.tokens >= sum(row.feed + row.most_drafts for row in rows)
        assert bounds.samples >= sum(row.samples + row.most_drafts for row in rows)
        assert sum(phase.shape.tokens for phase in phases.draft[:1]) >= sum(row.draft_feed for row in rows)
        if not rows[-1].decodes:  # ranks gather the logits of the whole bound
            assert bounds.samples <= max(64, 2 * sum(max(row.samples, 1) + row.most_drafts for row in rows))
        runner.kernels.launches.clear()
        for phase in phases.all:
            runner.execute(phase)
        for launch in (launch for launch in runner.kernels.launches if launch.name == "attend"):
            assert launch.grid[1] <= 4 or launch.grid[0] * launch.grid[1] < 20_000
    assert runner.kernels.variants == variants and set(runner.graphs) == graphs


def test_no_graph_is_empty():
    runner, _ = meta_runner("llama-3.2-1b", max_num_seqs=4)
    runner.warm_up()
    assert {phase.name for phase in runner.graphs} == {"look_up", "verify"}
    for replay in runner.graphs.values():
        runner.kernels.launches.clear()
        replay()
        assert runner.kernels.launches


@pytest.mark.parametrize(("name", "ranks"), [("llama-3.1-8b", 1), ("llama-3.1-70b", 1), ("llama-3.1-70b", 8)])
def test_decoding_rows_split_attention_wherever_they_would_leave_units_idle(name, ranks):
    runner, setup = warmed(name, ranks)
    for phase in (phase for phase in runner.buckets.every_phase() if phase.name == "verify"):
        runner.kernels.launches.clear()
        runner.execute(phase)
        first, *others = (launch.arguments for launch in runner.kernels.launches if launch.name == "attend")
        fewest = 1 if others else phase.shape.rows // 2 + 1
        if fewest * first["KV_HEADS"] < 304:
            assert first["SPLIT"] and first["edge"] >= min(phase.shape.samples, 1024), phase
        assert first["sums"].nbytes < setup.memory.parts["scratch"]


@pytest.mark.parametrize("drafter", ["model", "lookup"])
def test_steps_are_replayed_under_steady_arrivals(target, draft, drafter):
    options = dict(spec_model=target, spec_tokens=3) if drafter == "model" else {}
    engine = LLM(target, max_num_seqs=8, max_num_batched_tokens=2048, async_scheduling=True, **options).engine
    engine.runner.warm_up()  # as on a GPU
    graphs = set(engine.runner.graphs)
    run_arrivals(engine, clients=8, longest=180, requests=40)
    assert engine.runner.replayed_steps >= 0.95 * engine.stats.steps and set(engine.runner.graphs) == graphs
    assert engine.stats.accepted_tokens or drafter == "lookup"


def test_no_collective_runs_eagerly_between_the_wait_for_the_watchdog_and_the_last_capture(monkeypatch):
    runner, setup = meta_runner("llama-3.2-1b", ranks=2, max_num_seqs=2, max_num_batched_tokens=256)
    ranks, events = runner.step.target.ranks, []

    def collective(*arguments):
        assert arguments[-1].asyncOp is False
        events.append("collective")

    ranks._run = partial(group.Group._run, ranks)
    ranks._backend = SimpleNamespace(_allgather_base=collective, alltoall_base=collective)
    ranks.drain = lambda: events.append("drain")
    runner.kernels.capture = lambda work: events.append("capture") or work
    runner.warm_up()
    eager, captures = events.count("collective"), len(runner.graphs)
    assert eager and captures and events == ["collective"] * eager + ["drain"] + ["capture"] * captures

    monkeypatch.setattr(torch.cuda, "synchronize", lambda device: events.append("synchronize"))
    monkeypatch.setattr(group.time, "sleep", events.append)
    group.Group(SimpleNamespace(device=torch.device("cuda")), setup.target, 0).drain()
    assert events[-2] == "synchronize" and events[-1] >= 3 * 0.1  # the watchdog's period


def test_kernels_compile_on_several_threads_and_nothing_runs(monkeypatch):
    kernels = TritonKernels("gfx942", "meta", recorder := Recorder())
    model = one_layer(NAMED["llama-3.2-1b"], kernels, 16)
    state, threads, both = allocate_state(model, 2, 2), set(), threading.Barrier(2, timeout=60)
    tokens = kernels.arrange(state, Shape(1, 1, 1, 1)).tokens
    recorder.clear()

    def compile(*args, **kwargs):
        threads.add(threading.current_thread())
        both.wait()
        return triton.compile(*args, **kwargs)

    def work(width):
        kernels.enqueue(lambda: 1 / 0)
        kernels.add_parts(torch.empty(2, len(tokens.table), width, device="meta"))

    with absent("gfx942"):
        binaries = rowwise.fold.device_caches["gfx942"][0]
        before = len(binaries)
        monkeypatch.setattr(rowwise.fold, "compile", compile)
        kernels.compile([partial(work, width) for width in (96, 160, 96)])
    assert len(threads) == 2 and len(binaries) == before + 2 and not recorder
