"""Speculation against plain decoding when clients come in bursts, on the timings that real processors gave."""

import random

import numpy as np
import pytest

from fp8spec.layout import BINS
from fp8spec.scheduler.draft_length import AdaptiveLength, FixedLength
from tests.scheduler.device import LOOKUP, MAX_DRAFTS, MODEL, Device, build

# Milliseconds by tokens in the pass, of SmolLM2-1.7B and of its 135M draft. The last size is a prompt's.
RECORDED = {
    "Zen 3, FP8": ({1: 82, 3: 100, 5: 155, 16: 380, 512: 10600}, {1: 8, 16: 34, 512: 1000}),
    "Zen 4, FP8": ({1: 66, 5: 88, 16: 194, 512: 5400}, {1: 6.8, 16: 18, 512: 520}),
    "Zen 5, FP8": ({1: 56, 6: 64, 12: 82, 14: 100, 16: 106, 22: 132, 512: 2550}, {1: 4.5, 16: 11, 512: 300}),
    "Zen 5, INT8": ({1: 54, 12: 66, 16: 72, 24: 86, 40: 120, 512: 1300}, {1: 4.5, 16: 8, 512: 170}),
}
LIMIT = 128


class Answer:
    """Some answers are easier to draft than others, and most end before their limit."""

    def __init__(self, rng):
        self.prompt, self.length = rng.randrange(40, 100), min(rng.randrange(15, 200), LIMIT)
        ease = rng.uniform(0.55, 0.88)
        odds = [rng.betavariate(1.5 * ease, 1.5 * (1 - ease)) for _ in range(LIMIT + BINS)]
        self.guesses = [(rng.random() < each, min(int(each * BINS), BINS - 1)) for each in odds]
        self.copyable = [right and rng.random() < 0.6 for right, _ in self.guesses]
        self.matches = [rng.choice([2, 2, 3, 4]) * (rng.random() < 0.15 + 0.2 * each) for each in self.copyable]


class Bursts(Device):
    def __init__(self, machine, speculates, seed):
        control = AdaptiveLength(MODEL, 15) if speculates else FixedLength(0)
        super().__init__(build(control, *[MODEL, LOOKUP] * speculates, prefix_caching=False, tokens=512))
        self.target, self.draft = RECORDED[machine]
        self.texts, self.clock_noise = random.Random(seed), random.Random(seed)
        self.answers, self.spell, self.usual_clock = {}, 1, 0.0
        self.lookup_seconds = 2e-5

    def noisy(self, recorded, tokens):
        """As on a shared host: passes vary, and there are slow spells. Only the controller sees that noise."""
        usual = np.interp(tokens, list(recorded), list(recorded.values())) / 1000
        self.usual_clock += usual
        return usual * self.spell * self.clock_noise.uniform(0.9, 1.25)

    def seconds(self, tokens):
        if self.clock_noise.random() < 0.1:
            self.spell = self.clock_noise.choice([1, 1, 1.2, 1.5])
        return self.noisy(self.target, tokens)

    def draft_seconds(self, tokens):
        return self.noisy(self.draft, tokens) if tokens else 1e-4

    def guesses(self, sequence):
        return self.answers[sequence].guesses[sequence.generated :][:MAX_DRAFTS]

    def match(self, sequence):
        answer = self.answers[sequence]
        return answer.matches[sequence.generated], answer.copyable[sequence.generated :][:BINS]

    def serve(self, clients, prompt=None):
        for answer in (Answer(self.texts) for _ in range(clients)):
            self.answers[self.add([1] * (prompt or answer.prompt), LIMIT)] = answer
        while self.scheduler.running or self.scheduler.waiting:
            self.step()
            for sequence in list(self.scheduler.running):
                if sequence.generated >= self.answers[sequence].length:
                    self.scheduler.finish(sequence)


def gain(machine, clients, seed):
    """Of whole requests, from a fresh start."""
    plain, drafting = devices = [Bursts(machine, speculates, seed) for speculates in (False, True)]
    for device in devices:
        for _ in range(max(3, 12 // clients)):
            device.serve(clients)
    assert drafting.scheduler.stats.accepted_tokens
    return plain.usual_clock / drafting.usual_clock


@pytest.mark.slow
@pytest.mark.parametrize("clients", [1, 4, 16])
@pytest.mark.parametrize("machine", RECORDED)
def test_speculation_does_not_lose(machine, clients):
    assert gain(machine, clients, seed=0) >= (1.2 if clients == 1 else 0.97)


@pytest.mark.parametrize(("prompt", "stall", "requests"), [(None, 100, 4), (1000, 20, 24)])
def test_one_stalled_catch_up_does_not_stop_the_model_for_good(prompt, stall, requests):
    """Probes are paid for at the price that the stall set, so a longer one takes longer to forget."""
    device = Bursts("Zen 5, FP8", speculates=True, seed=0)
    usual = device.draft_seconds
    device.draft_seconds = lambda tokens: usual(tokens) * (stall if tokens > 16 else 1)
    device.serve(1, prompt)
    device.draft_seconds = usual
    accepted = device.scheduler.stats.by_drafter["draft_model"].accepted
    before = sum(accepted)
    for _ in range(requests):
        device.serve(1, prompt)
    assert sum(accepted) > before + 50
