"""Where a step's time goes, beside the memory's bandwidth, and how it scales. Writes steps.json and steps.png.

python bench/steps.py smollm-fp8 --prompts spec_bench.jsonl --output results
"""

import argparse
import json
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

from client import read_prompts
from figures import describe_machine, save, subplots

from fp8spec import LLM, SamplingParams
from fp8spec.engine.loop import Engine
from fp8spec.kernels.cpu.backend import CpuKernels
from fp8spec.layout import DrafterTraits, Limits, Row
from fp8spec.microbench.bandwidth import SWEEP_BYTES, sweeper
from fp8spec.microbench.results import write_results
from fp8spec.models.setup import ModelSetup
from fp8spec.request import Request, Stats
from fp8spec.scheduler.draft_length import FixedLength
from fp8spec.scheduler.scheduler import Scheduler
from fp8spec.scheduler.sequence import Sequence

PARTS = ("verify", "draft", "host")
PROMPT = 512  # tokens
PEAK_TOKENS = 64  # the peak is timed on as many multiplications as these need


def time_steps(
    engine: Engine, prompt: list[int], lengths: range, rounds: int, between: Callable[[], None] = lambda: None
) -> dict[int, dict[str, float]]:
    """Median seconds by draft length. The lengths take turns, so that the machine's noise hits all alike."""
    control, seen, samples = engine.scheduler.draft_length, [], defaultdict(list)
    control.observe = lambda plan, results, timing: seen.append((plan.rows[0], results[0], timing))
    engine.add(Request("timed", prompt, SamplingParams(temperature=0, max_tokens=None, ignore_eos=True)))
    for step in range(2 * rounds * len(lengths)):
        between()
        control.drafts, start = lengths[step // 2 % len(lengths)], time.perf_counter()
        engine.step()
        wall, (row, result, timing) = time.perf_counter() - start, seen[-1]
        if row.decodes and timing and row.draft_feed <= 2:  # not catching up after the turn without drafts
            samples[result[Row.SUBMITTED]].append((timing.verify, timing.draft, wall - timing.verify - timing.draft))
    engine.abort("timed")
    return {k: dict(zip(PARTS, map(statistics.median, zip(*samples[k], strict=True)), strict=True)) for k in lengths}


def time_prefill(engine: Engine, text: list[int], rounds: int) -> dict[str, float]:
    """On a CPU, with a dense model. The peak is measured before and after each prompt, since the clock changes."""
    kernels, target = engine.kernels, engine.setup.target
    assert isinstance(kernels, CpuKernels)
    layers = target.spec.layers
    weights = sum(m.outputs * m.inputs for layer in layers for block in layer.blocks for m in block.matrices.values())
    attention = sum(layer.mixer.heads * layer.mixer.head_size for layer in layers) * PROMPT  # K and V, half of it each
    int8 = any(format.int8 for format in target.spec.quantization.formats)

    def at_peak() -> float:
        start = time.perf_counter()
        kernels.spin(PEAK_TOKENS * weights, int8)
        kernels.spin(PEAK_TOKENS * attention, int8=False)
        return (time.perf_counter() - start) * PROMPT / PEAK_TOKENS

    shares, rates = [], []
    for index in range(1, rounds + 1):  # each starts at another token, so none is in the prefix cache
        engine.add(Request("timed", text[index : index + PROMPT], SamplingParams(max_tokens=1)))
        before, start = at_peak(), time.perf_counter()
        while engine.busy:
            engine.step()
        seconds = time.perf_counter() - start
        shares.append((before + at_peak()) / 2 / seconds)
        rates.append(PROMPT / seconds)
    return {"tokens_per_s": statistics.median(rates), "of_peak": statistics.median(shares)}


def time_scheduling(queue: int) -> float:
    """Seconds to plan and commit a step of 64 running requests, with `queue` more waiting."""
    limits = Limits(max_len=4096, sequences=64, tokens=4096, samples=512, max_drafts=3, page_size=16, pages=2**14)
    drafter = DrafterTraits("draft_model", "text", "per_draft", most_drafts=3, steady_feed=2)
    scheduler = Scheduler(limits, drafter, None, FixedLength(3), prefix_caching=True, stats=Stats())
    for index in range(64 + queue):
        scheduler.add(Sequence(Request(str(index), [index] * 32, SamplingParams()), [index] * 32, 4096))
    times = []
    for _ in range(200):
        start = time.perf_counter()
        for row in scheduler.plan().rows:
            row.sequence.tokens.append(0)
            scheduler.commit(row, 1, row.sequence.kv_length)
        scheduler.update_gauges()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", help="a checkpoint with a draft folder")
    parser.add_argument("--prompts", type=Path, required=True)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--context", type=int, default=128, help="tokens; ten times this is timed too")
    args = parser.parse_args()
    engine = LLM(args.model, spec_tokens=5).engine
    target, draft = engine.setup.target, engine.setup.draft
    text = engine.tokenizer.encode("\n".join(prompt.text for prompt in read_prompts(args.prompts)[:30]))
    report = {"version": 1, "machine": describe_machine()}
    sweep, rates = sweeper(engine.kernels), []

    def time_sweep() -> None:  # between the steps, since a shared host's bandwidth changes by the second
        start = time.perf_counter()
        sweep()
        rates.append(SWEEP_BYTES / (time.perf_counter() - start))

    steps = time_steps(engine, text[: args.context], range(6), 15, time_sweep)
    bandwidth = statistics.median(rates)
    report["read_bytes_per_s"] = {"median": bandwidth, "least": min(rates), "best": max(rates)}
    turns = [time_steps(engine, text[: n * args.context], range(1), 5)[0]["verify"] for n in (1, 10) * 5]
    near, far = statistics.median(turns[::2]), statistics.median(turns[1::2])

    def read_by(source: ModelSetup, context: int) -> int:  # an embedding that is not also the head is only looked into
        unread = 2 * source.vocab * source.spec.hidden * (source.fp8_head or not source.spec.tied)
        return source.weight_bytes - unread + context * source.kv_bytes_per_token

    plain = sum(steps[0].values())
    report["steps"] = steps
    report["ratios"] = {
        "plain decoding / bandwidth": read_by(target, args.context) / plain / bandwidth,
        "verifying five tokens / plain step": steps[4]["verify"] / steps[0]["verify"],
        "draft pass / reading its weights": steps[4]["draft"] / 4 / (read_by(draft, 0) / bandwidth),
        "ten times the context: time": far / near,
        "ten times the context: bytes": read_by(target, 10 * args.context) / read_by(target, args.context),
        "ten times the queue: scheduling time": time_scheduling(10_000) / time_scheduling(1000),
    }
    if isinstance(engine.kernels, CpuKernels) and not engine.runner.step.target.moe_blocks:
        report["prefill"] = time_prefill(engine, text, rounds=9)
    args.output.mkdir(parents=True, exist_ok=True)
    write_results(args.output / "steps.json", report)
    axes = subplots(1)
    for index, part in enumerate(PARTS):
        below = [1000 * sum(step[other] for other in PARTS[:index]) for step in steps.values()]
        axes.bar(list(steps), [1000 * step[part] for step in steps.values()], bottom=below, label=part)
    axes.axhline(1000 * read_by(target, args.context) / bandwidth, color="black", label="reading the target once")
    axes.set(title="Where a step's time goes, one client", xlabel="drafts", ylabel="ms")
    axes.legend()
    save(args.output / "steps.png")
    print(json.dumps(report, indent=1))


if __name__ == "__main__":
    main()
