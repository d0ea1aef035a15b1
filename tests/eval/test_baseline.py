"""What the baseline costs: its memory, and the tokens that it reads."""

import os
import random
import threading
from dataclasses import replace
from itertools import takewhile
from pathlib import Path

import pytest
import torch
from transformers import core_model_loading

from fp8spec import LLM, Fp8SpecError
from fp8spec.eval import baseline as baseline_module
from fp8spec.eval import run
from fp8spec.eval.baseline import Baseline, workload
from fp8spec.eval.candidate import Candidate
from fp8spec.eval.footprint import Footprint, Workload
from fp8spec.eval.jobs import Generate, Score
from fp8spec.startup.memory import Device
from fp8spec.text.tokenizer import Tokenizer
from tests.helpers import tiny


def baseline_of(folder, jobs=()):
    return Baseline(Path(folder), Tokenizer(folder), tiny.VOCAB, workload=workload([], jobs))


def tokens(count, seed):
    return tuple(random.Random(seed).choices(range(3, tiny.VOCAB), k=count))


def count_tokens(baseline):
    """A list that gets the number of tokens in each pass."""
    fed = []
    baseline.model.get_input_embeddings().register_forward_pre_hook(lambda _, inputs: fed.append(inputs[0].numel()))
    return fed


def with_memory(monkeypatch, total, free):
    monkeypatch.setattr(baseline_module, "devices", lambda _: [Device("CPU", False, total, free)])


@pytest.mark.parametrize("model_type", ["llama", "mixtral"])
def test_it_says_what_it_needs_and_holds_no_tensor_twice(tmp_path, monkeypatch, caplog, model_type):
    """Experts that threads read ahead would all be in memory beside their stacks, and so would a mapped file."""
    caplog.set_level("INFO", "fp8spec")
    baseline = baseline_of(tiny.write_model(tmp_path, **tiny.family(model_type)))
    readers, read = set(), core_model_loading._materialize_copy

    def watched(*args, **kwargs):
        assert "the baseline needs" in caplog.text
        assert str(tmp_path) not in Path("/proc/self/maps").read_text()
        readers.add(threading.current_thread())
        return read(*args, **kwargs)

    monkeypatch.setattr(core_model_loading, "_materialize_copy", watched)
    environment = dict(os.environ)
    assert baseline.footprint.weights == sum(parameter.nbytes for parameter in baseline.model.parameters())
    assert readers == {threading.current_thread()} and os.environ == environment


@pytest.mark.slow
def test_one_that_does_not_fit_now_is_refused_before_it_is_read(judge, monkeypatch):
    with_memory(monkeypatch, total=10**9, free=2 * 10**6)
    monkeypatch.setattr(baseline_module, "unread_tensors", None)
    with pytest.raises(Fp8SpecError, match=r"needs \d+ MB \(2 MB for weights, .* 160 tokens\), but 2 MB .* max_length"):
        judge()


def test_one_that_could_never_fit_is_refused_before_it_is_fetched(judge, monkeypatch):
    with_memory(monkeypatch, total=10**6, free=10**6)
    locate = run.locate
    monkeypatch.setattr(run, "locate", lambda *given, weights=True: locate(*given) if not weights else pytest.fail())
    with pytest.raises(Fp8SpecError, match="but 1 MB is available; free some memory, or use a machine with more"):
        judge()


def test_generation_takes_as_many_rows_as_half_the_spare_memory_holds():
    footprint = Footprint(weights=1000, activations=200, kv_per_token=2, workload=Workload(40, 50))
    assert [footprint.rows(50, available) for available in (1300, 2200, 10**6)] == [1, 5, 32]
    assert footprint.rows(25, 2200) == 10
    with pytest.raises(Fp8SpecError, match="KV for generation"):
        footprint.plan(1299)


@pytest.mark.slow
@pytest.mark.parametrize("model_type", sorted(tiny.FAMILY_OPTIONS))
def test_a_batch_generates_what_transformers_does_for_each_prompt_alone(tmp_path, model_type):
    start = tokens(12, 0)
    prompts = [start + tokens(length, length) for length in (1, 9, 20, 5)] + [start, tokens(1, 7), tokens(17, 8)]
    jobs = [Generate(ids, (), (), 16, (("temperature", 0.0),), 0) for ids in prompts]
    baseline = baseline_of(tiny.write_model(tmp_path, **tiny.family(model_type)), jobs)
    alone = []
    for ids in (torch.tensor([prompt]) for prompt in prompts):
        whole = baseline.model.generate(ids, attention_mask=torch.ones_like(ids), max_new_tokens=16, pad_token_id=0)
        alone.append(whole[0, ids.shape[1] :].tolist())
    ends = (tiny.EOS, alone[2][0], alone[1][-1], alone[4][len(alone[4]) // 2])  # so that rows end at different steps
    jobs = [replace(job, stop_ids=ends) for job in jobs]
    outputs = [list(takewhile(lambda token: token not in ends, output)) for output in alone]
    expected = {job: job.text(output, baseline.tokenizer) for job, output in zip(jobs, outputs, strict=True)}
    steps = [min(len(output), 15) for output in outputs]
    fed = count_tokens(baseline)
    assert dict(baseline.run(jobs)) == expected and min(steps) < max(steps)
    if baseline.spec.recurrent:  # its rows run one at a time
        assert sum(fed) == sum(map(len, prompts)) + sum(steps)
        return
    # No padding is read, nor a start that the row before has read, nor a row that has ended.
    assert sum(fed[: len(jobs)]) <= sum(map(len, prompts)) - 2 * len(start)
    assert sum(fed[len(jobs) :]) == sum(steps) and len(fed) == len(jobs) + max(steps)


def test_a_sample_depends_on_its_seed_and_not_on_its_batch(target):
    options = (("min_p", 0.01), ("temperature", 1.5), ("top_k", 50), ("top_p", 0.95))
    jobs = [Generate(tokens(5, 0), (), (), 12, options, seed) for seed in range(4)]
    baseline = baseline_of(target, jobs)
    together = dict(baseline.run(jobs))
    assert together == {job: text for each in jobs for job, text in baseline.run([each])}
    assert len(set(together.values())) == 4
    greedy = dict(baseline.run([replace(jobs[0], sampling=(("temperature", 0.0),))]))
    for only_the_top in (("top_k", 1), ("top_p", 1e-6), ("min_p", 1.0)):
        narrow = dict(baseline.run([replace(jobs[0], sampling=(("temperature", 1.5), only_the_top))]))
        assert list(narrow.values()) == list(greedy.values())


@pytest.mark.parametrize("context", [32, 608])
def test_both_sides_read_a_question_once_for_all_its_choices(tmp_path, context):
    folder = tiny.write_model(tmp_path, max_position_embeddings=1024)
    questions = [(3 + i, *tokens(context, i)) for i in range(3)]
    jobs = [Score((*ids, 3 + choice, *tokens(3, choice)), len(ids)) for ids in questions for choice in range(4)]
    baseline, candidate = baseline_of(folder), Candidate(LLM(folder, dtype="float32").engine)
    fed = count_tokens(baseline)
    before, after = dict(baseline.run(jobs)), dict(candidate.run(jobs))
    assert [before[job][0] for job in jobs] == pytest.approx([after[job][0] for job in jobs], abs=2e-3)
    assert sum(fed) == 3 * (context + 1 + 4 * 3)
    assert candidate.engine.stats.prefix_cache_hits == 3 * 3 * context
