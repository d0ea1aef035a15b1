"""Top-k and top-p read a few tiles of the logits, and draw the tokens that a sweep of all would."""

from dataclasses import replace

import pytest
import torch

from fp8spec.conformance.model import Model
from fp8spec.conformance.scene import Design, Scene, Sequence
from fp8spec.kernels.triton.backend import TritonKernels
from fp8spec.kernels.triton.launch.base import run
from fp8spec.layout import Row, Sampling
from tests.helpers.interpreter import interpreted

pytestmark = pytest.mark.slow

DESIGN = Design(hidden=64, intermediate=0, vocab=16384)
OPTIONS = {
    "top-p": dict(temperature=0.3, sampling_options={Sampling.TOP_P: 0.9}),
    "top-k and top-p": dict(temperature=0.7, top_k=20, sampling_options={Sampling.TOP_P: 0.8}),
    "min-p": dict(temperature=0.7, sampling_options={Sampling.MIN_P: 0.1}),
}


@pytest.mark.parametrize("options", OPTIONS)
@interpreted
def test_few_tiles_are_read_and_the_tokens_are_those_of_a_sweep(options):
    read = []

    def launch(kernel, grid, *args, **kwargs):
        if kernel.fn.__name__ != "select":
            return run(kernel, grid, *args, **kwargs)
        lines = dict(zip(kernel.arg_names, args, strict=False))["lines"].fill_(torch.nan)
        run(kernel, grid, *args, **kwargs)
        read.append((~lines.isnan()).float().mean().item())  # every sweep is of these copies

    def draw(sequences):
        scene = Scene(TritonKernels("gfx942", "cpu", launch), DESIGN, sequences)
        Model(scene).run(scene.plan())
        return scene.column(Row.TOKENS)

    sequences = [Sequence(4, seed=seed, **OPTIONS[options]) for seed in range(12)]
    assert draw(sequences) == draw([replace(sequence, biases={5: 0.0}) for sequence in sequences])
    assert read[0] < 0.25 and read[1] == 1
