"""Engines that take turns on the same prompts, a step at a time."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from client import read_prompts
from workloads import copying, editing

from fp8spec import SamplingParams
from fp8spec.engine.loop import Engine
from fp8spec.request import Request
from fp8spec.text.chat import FIXED_CLOCK, ChatTemplate

WORKLOADS = ("chat", "copying", "editing")


def prompts_of(workload: str, path: Path, engine: Engine, longest: int) -> Iterator[list[int]]:
    """In the file's order. Chat takes prompts of up to `longest` characters, and the others the start of long ones."""
    prompts = read_prompts(path)
    if workload == "chat":
        turns = [prompt.text for prompt in prompts if len(prompt.text) <= longest]
    else:
        turns = [prompt.text for prompt in (copying if workload == "copying" else editing)(prompts)]
    template = ChatTemplate(engine.tokenizer, clock=FIXED_CLOCK)
    for turn in turns:
        yield engine.tokenizer.encode(template.render([{"role": "user", "content": turn}]), add_special_tokens=False)
    raise SystemExit(f"{path} has only {len(turns)} prompts for the {workload} workload; ask for fewer")


@dataclass
class Lane:
    """One engine's decoding: only steps in which every request already has its first token count."""

    engine: Engine
    tokens: int = 0
    seconds: float = 0.0
    prefill_seconds: float = 0.0  # of the other steps

    def step(self) -> None:
        sequences = [*self.engine.scheduler.waiting, *self.engine.scheduler.running]
        decoding = all(len(sequence.tokens) > len(sequence.request.prompt) for sequence in sequences)
        start = time.perf_counter()
        updates = self.engine.step()
        if decoding:
            self.seconds += time.perf_counter() - start
            self.tokens += sum(len(update.tokens) for update in updates)
        else:
            self.prefill_seconds += time.perf_counter() - start


def race(engines: dict[str, Engine], batches: list[list[list[int]]], params: SamplingParams) -> dict[str, Lane]:
    """The engine that is furthest behind takes the next step, so a change in the machine's speed hits all alike."""
    lanes = {name: Lane(engine) for name, engine in engines.items()}
    for batch in batches:
        for engine in engines.values():
            for index, prompt in enumerate(batch):
                engine.add(Request(str(index), prompt, params))
        while busy := [lane for lane in lanes.values() if lane.engine.busy]:
            min(busy, key=lambda lane: lane.tokens).step()
    return lanes
