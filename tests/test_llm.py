"""The offline API."""

import json
import math
import shutil
from concurrent.futures import ThreadPoolExecutor

import pandas
import pytest
import torch

from fp8spec import LLM, Fp8SpecError, SamplingParams, StructuredOutputsParams
from fp8spec.kernels.cpu import backend as cpu
from fp8spec.request import Request
from fp8spec.text.tokenizer import Tokenizer
from tests.helpers import tiny
from tests.helpers.support import generate, prompt_logits


@pytest.fixture(scope="module")
def llm(target, draft):
    return LLM(target, spec_model=draft, spec_tokens=3, max_num_batched_tokens=16)


def test_prompt_forms(llm):
    ids = llm.get_tokenizer().encode("hello")
    outputs = generate(llm, ["hello", ids, {"prompt": "hello"}, {"prompt_token_ids": ids}])
    assert outputs == generate(llm, "hello") * 4 == generate(llm, ids) * 4
    assert outputs[0].text == llm.get_tokenizer().decode(outputs[0].token_ids, skip_special_tokens=True)


def test_arrays_series_and_generators_are_lists_and_other_things_are_refused(llm):
    expected = generate(llm, ["a", "b"])
    assert generate(llm, pandas.Series(["a", "b"], index=[5, 7])) == generate(llm, iter("ab")) == expected
    assert generate(llm, torch.tensor(llm.get_tokenizer().encode("a"))) == expected[:1]
    for prompts, message in ((b"a", "not bytes"), (["a", math.nan], "prompt 1: .*not float")):
        with pytest.raises(ValueError, match=message):
            generate(llm, prompts)
    with pytest.raises(ValueError, match="must be a list, not dict"):
        llm.chat(dict(role="user", content="a"))


def test_stop_strings_follow_reasoning_whose_markers_are_special_tokens(tmp_path):
    model = tiny.write_model(tmp_path, vocab_size=tiny.VOCAB + 1)
    hf = Tokenizer(model).hf
    hf.add_tokens(["</think>"], special_tokens=True)
    hf.save_pretrained(model)
    likes = {tiny.VOCAB: 100, hf.encode("a")[0]: 60}
    options = dict(logit_bias=likes, repetition_penalty=100.0, stop="a")
    (output,) = generate(LLM(model, reasoning_parser="qwen3"), "<think>", **options)
    assert (output.text, output.stop_reason) == ("</think>", "a")


def test_a_format_applies_to_harmonys_final_channel(target):
    options = dict(structured_outputs=StructuredOutputsParams(choice=["yes"]), max_tokens=60)
    llm = LLM(target, reasoning_parser="openai_gptoss")
    (output,) = generate(llm, "<|start|>assistant", logit_bias={llm.get_tokenizer().encode("f")[0]: 100}, **options)
    assert output.text == "<|channel|>final<|message|>yes"


def test_chat_applies_the_template(llm):
    conversations = [[dict(role="user", content=c)] for c in ("hi", [dict(type="text", text="hi")])]
    first, second = llm.chat(conversations, SamplingParams(temperature=0))
    assert first.prompt == "<|im_start|>user\nhi<|im_end|>\n<|im_start|>assistant\n" and first.prompt_token_ids[0] == 1
    assert first.outputs == second.outputs == llm.chat(conversations[0], SamplingParams(temperature=0))[0].outputs


def test_a_keyword_of_chat_must_be_one_that_the_template_uses(llm):
    hello = [dict(role="user", content=["hi"])]
    with pytest.raises(ValueError, match="does not use 'sampling_param'"):
        llm.chat(hello, sampling_param=SamplingParams())
    assert llm.chat(hello, chat_template="{{ tone }} {{ messages[0].content }}", tone="dry")[0].prompt == "dry hi"


def test_a_bad_prompt_in_a_batch_is_given_by_its_index(llm):
    with pytest.raises(ValueError, match=r"prompt 2: .*maximum context length"):
        llm.generate(["a", "b", [7] * 256])
    with pytest.raises(ValueError, match=r"prompt 1: .*role"):
        llm.chat([[dict(role="user", content="a")], [dict(content="b")]])


def test_each_thread_gets_its_own_answers(llm):
    def ask(number):
        return generate(llm, [f"prompt {number}", f"and {number}"], max_tokens=30 + number)

    alone, accepted = list(map(ask, range(8))), llm.engine.stats.accepted_tokens
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(ask, [*range(8)] * 3)) == alone * 3
    assert llm.engine.stats.accepted_tokens > accepted and not llm.engine.busy


def test_an_interrupted_call_leaves_the_engine_clean(llm, monkeypatch):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    expected = generate(llm, "hello")
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr("fp8spec.engine.shared.TURN_SECONDS", 0.001)
        patch.setattr(llm, "_merge", interrupt)
        generate(llm, ["a", "b"], max_tokens=200)
    assert not llm.engine.busy and generate(llm, "hello") == expected


def test_structured_output(llm):
    schema = {"type": "array", "items": {"enum": ["red", "blue"]}, "minItems": 2, "maxItems": 2}
    wanted = StructuredOutputsParams(json=schema, disable_any_whitespace=True)
    for result in llm.generate(["a", "b"], SamplingParams(structured_outputs=wanted, n=2, max_tokens=40, stop=",")):
        for output in result.outputs:
            assert len(json.loads(output.text)) == 2 and set(json.loads(output.text)) <= {"red", "blue"}
    with pytest.raises(ValueError, match="not a usable grammar"):
        generate(llm, "a", structured_outputs=StructuredOutputsParams(regex="("))


def test_only_a_running_grammar_turns_overlap_off(target):
    llm = LLM(target, async_scheduling=True, max_num_seqs=1, spec_method="none")
    plain = SamplingParams(max_tokens=20, ignore_eos=True)
    guided = SamplingParams(structured_outputs=StructuredOutputsParams(regex="a{9}"))
    step, overlapped = llm.engine.step, []

    def watched():
        updates = step()
        overlapped.extend((update.id, bool(llm.engine._in_flight)) for update in updates)
        return updates

    llm.engine.step = watched
    assert llm.generate(["a", "b"], [plain, guided])[1].outputs[0].text == "a" * 9
    assert overlapped[:19] == [("0-0", True)] * 19 and overlapped[-5:] == [("1-0", False)] * 5


def test_unseeded_requests_differ_after_a_restart_unless_a_seed_is_given(target):
    def sample(**options):
        return generate(LLM(target, **options), "hello", temperature=2, max_tokens=30)

    assert sample() != sample() and sample(seed=0) == sample(seed=0)


def test_one_bad_default_does_not_cost_the_others(tmp_path, target):
    folder = shutil.copytree(target, tmp_path / "model")
    (folder / "generation_config.json").write_text('{"temperature": 0.6, "top_p": 0, "skip_special_tokens": false}')
    assert LLM(folder).get_default_sampling_params() == SamplingParams(temperature=0.6, skip_special_tokens=False)


def test_logprobs_are_the_models_own(llm):
    params = SamplingParams(seed=1, top_k=5, frequency_penalty=1.0, logprobs=3, prompt_logprobs=2, ignore_eos=True)
    (result,) = llm.generate("a prompt that takes several chunks to read", params)
    output = result.outputs[0]
    ids = result.prompt_token_ids + output.token_ids
    tables = result.prompt_logprobs[1:] + output.logprobs
    assert result.prompt_logprobs[0] is None and llm.engine.stats.accepted_tokens
    for token, table, line in zip(ids[1:], tables, prompt_logits(llm, ids).log_softmax(-1), strict=True):
        assert table.keys() >= {token, *line.topk(2).indices.tolist()}
        for other, entry in table.items():
            assert entry.logprob == pytest.approx(float(line[other]), abs=1e-5)
            assert entry.rank == 1 + (line > line[other]).sum()
    assert output.cumulative_logprob == pytest.approx(
        sum(t[i].logprob for t, i in zip(output.logprobs, output.token_ids, strict=True))
    )


def test_scoring_a_tail_takes_the_rest_from_the_cache(llm):
    ids, params = list(range(20, 70)), SamplingParams(max_tokens=0, prompt_logprobs=0)
    expected = prompt_logits(llm, ids)
    llm.engine.add(Request("tail", ids, params, score_from=40, keep_logits=True))
    updates = [update for _ in range(4) for update in llm.engine.step()]
    assert updates[-1].cached_tokens == 32 and updates[-1].finish_reason == "length" and not updates[-1].tokens
    assert torch.cat([torch.from_numpy(update.prompt_logits) for update in updates]).equal(expected[39:])


def test_generation_config_gives_defaults_and_end_tokens(tmp_path, target, llm):
    greedy = generate(llm, "hello")[0].token_ids
    folder = shutil.copytree(target, tmp_path / "model")
    (folder / "generation_config.json").write_text(f'{{"top_k": 1, "eos_token_id": [2, {greedy[4]}]}}')
    assert LLM(folder).generate("hello")[0].outputs[0].token_ids == greedy[: greedy.index(greedy[4]) + 1]


@pytest.mark.parametrize(
    "bad",
    [
        dict(temperature=-1),
        dict(temperature=math.nan),
        dict(top_p=0),
        dict(top_k=1.5),
        dict(min_tokens=17),
        dict(stop=[""]),
        dict(stop=[1]),
        dict(ignore_eos="false"),
        dict(structured_outputs={"regex": "a"}),
        dict(stop_token_ids=[1] * 1025),
        dict(logprobs=21),
        dict(logit_bias={999: 1.0}),
        dict(allowed_token_ids=[]),
        dict(stop_token_ids=[-1]),
        dict(bad_words=["xyz" * 20]),
    ],
    ids=str,
)
def test_bad_options_are_named_and_leave_the_engine_clean(llm, bad):
    with pytest.raises(ValueError, match=next(iter(bad)).replace("bad_words", "bad word")):
        llm.generate(["fine", "bad"], [SamplingParams(), SamplingParams(**bad)])
    assert not llm.engine.busy


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(enable_lora=True), "enable_lora"),
        (dict(max_model_len=257), "context is 256"),
        (dict(max_num_seqs=0), "max_num_seqs"),
        (dict(spec_method="eagle"), "must be one of"),
        (dict(spec_method="draft_model"), "no draft folder"),
        (dict(spec_tokens=2, speculative_config=dict(num_speculative_tokens=3)), "given both"),
        (dict(speculative_config=dict(fly_window_size=3)), "not supported"),
    ],
)
def test_bad_engine_options(target, options, message):
    with pytest.raises(Fp8SpecError, match=message):
        LLM(target, **options)


def test_the_default_drafter_is_the_bundled_draft_or_a_lookup(tmp_path, target, draft):
    folder = shutil.copytree(target, tmp_path / "model")
    assert LLM(folder).engine.setup.method == "suffix"
    shutil.copytree(draft, folder / "draft")
    assert LLM(folder).engine.setup.draft.folder == folder / "draft"


@pytest.mark.skipif(torch.cuda.is_available(), reason="a GPU would be chosen")
def test_without_compiled_kernels_it_runs_and_says_that_it_is_slow(target, monkeypatch, caplog):
    monkeypatch.setattr(cpu, "available_isas", list)
    llm = LLM(target)
    assert llm.engine.kernels.name == "reference" and "very slow" in caplog.text
    assert len(generate(llm, "hi")[0].token_ids) == 16
