"""Both sides of a comparison, and the server, against lm-eval's own `hf` back end."""

import json
import subprocess
import sys

import pytest
import tiny
from lm_eval.api.instance import Instance
from lm_eval.models.huggingface import HFLM
from lm_eval.models.openai_completions import LocalCompletionsAPI
from serving import serving
from tokenizers import Tokenizer as Core
from tokenizers.processors import TemplateProcessing

from fp8spec import LLM, Fp8SpecError
from fp8spec.eval.baseline import Baseline
from fp8spec.eval.harness import Fp8SpecLM

LENGTH = 64


def requests(kind, arguments):
    return [Instance(kind, {}, args, 0) for args in arguments]


def pairs(rows):
    return requests("loglikelihood", [(row["question"], f" {c}") for row in rows for c in row["choices"][:2]])


def assert_same_scores(ours, theirs):
    assert [score for score, _ in ours] == pytest.approx([score for score, _ in theirs], abs=2e-3)
    assert [greedy for _, greedy in ours] == [greedy for _, greedy in theirs]


@pytest.fixture(scope="module", params=["no start token", "start token"])
def model(request, tmp_path_factory):
    folder = tiny.write_model(tmp_path_factory.mktemp("model"))
    if request.param == "start token":
        core = Core.from_file(f"{folder}/tokenizer.json")
        core.post_processor = TemplateProcessing(single="<|im_start|> $A", special_tokens=[("<|im_start|>", 1)])
        tokenizer = tiny.PreTrainedTokenizerFast(
            tokenizer_object=core, bos_token="<|im_start|>", eos_token="<|im_end|>", chat_template=tiny.TEMPLATE
        )
        tokenizer.save_pretrained(folder)
        assert tokenizer.encode("a")[0] == 1
    return folder


@pytest.fixture(scope="module")
def hf(model):
    return HFLM(model, dtype="float32", device="cpu", max_length=LENGTH)


@pytest.fixture(scope="module", params=["engine", "baseline"])
def ours(request, model):
    options = dict(dtype="float32", spec_model=model, spec_tokens=2, max_num_batched_tokens=48, max_model_len=128)
    lm = Fp8SpecLM(model, max_length=LENGTH, batch_size=4, **options)
    if request.param == "baseline":
        lm.candidate = Baseline(model, lm.encoder.tokenizer, tiny.VOCAB)
    return lm


def test_loglikelihood(ours, hf, rows):
    chat = [{"role": "user", "content": "a cat"}]
    assert ours.apply_chat_template(chat) == hf.apply_chat_template(chat)
    edges = [("", "the cat"), ("a ", "mat"), (rows[0]["page"] * 2, " sat"), (hf.apply_chat_template(chat), "yes")]
    asked = pairs(rows[:6]) + requests("loglikelihood", edges)
    before = ours.truncated
    assert_same_scores(ours.loglikelihood(asked), hf.loglikelihood(asked))
    assert ours.truncated == before + 1


def test_greedy_continuation_is_recognized(ours, hf, rows):
    prompts = [row["question"] for row in rows]
    texts = hf.generate_until(requests("generate_until", [(prompt, {"max_gen_toks": 1}) for prompt in prompts]))
    asked = requests("loglikelihood", [pair for pair in zip(prompts, texts, strict=True) if pair[1].isalnum()])
    expected = hf.loglikelihood(asked)
    assert any(greedy for _, greedy in expected)
    assert_same_scores(ours.loglikelihood(asked), expected)


def test_rolling(ours, hf, rows):
    asked = requests("loglikelihood_rolling", [(rows[0]["page"] + rows[1]["page"],), ("a",)])
    assert ours.loglikelihood_rolling(asked) == pytest.approx(hf.loglikelihood_rolling(asked), rel=1e-5, abs=1e-3)


def test_generate_until(ours, hf, rows):
    prompts = [rows[0]["question"], rows[1]["question"], rows[2]["page"]]
    free = hf.generate_until(requests("generate_until", [(prompt, {"max_gen_toks": 12}) for prompt in prompts]))
    stop = next(c for text in free for c in text[2:] if c.isalnum() and c.isascii())
    asked = requests("generate_until", [(prompt, {"until": [stop], "max_gen_toks": 12}) for prompt in prompts])
    expected = hf.generate_until(asked)
    assert ours.generate_until(asked) == expected != free
    assert isinstance(ours.candidate, Baseline) or ours.candidate.engine.stats.accepted_tokens


def test_an_option_that_would_be_ignored_is_refused(ours):
    with pytest.raises(Fp8SpecError, match="num_beams"):
        ours.generate_until(requests("generate_until", [("a", {"num_beams": 4, "max_gen_toks": 4})]))


def test_local_completions_against_the_server(target, rows, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    hf = HFLM(target, dtype="float32", device="cpu")
    rolling = requests("loglikelihood_rolling", [(rows[0]["page"],)])
    writing = requests("generate_until", [(rows[0]["question"], {"until": ["\n"], "max_gen_toks": 8})])
    with serving(lambda: LLM(target, dtype="float32").engine) as client:
        url = str(client.base_url.join("/v1/completions"))
        api = LocalCompletionsAPI(base_url=url, model="tiny", tokenizer=target, tokenizer_backend="huggingface")
        assert_same_scores(api.loglikelihood(pairs(rows)), hf.loglikelihood(pairs(rows)))
        assert api.loglikelihood_rolling(rolling) == pytest.approx(hf.loglikelihood_rolling(rolling), rel=1e-5)
        assert api.generate_until(writing) == hf.generate_until(writing)


def test_lm_evals_own_command_line(target, data):
    task = (data / "choose.yaml").read_text().replace("nobody/no-such-data", "json")
    (data / "choose.yaml").write_text(f"{task}dataset_kwargs: {{data_files: {{test: {data}/choose/test.jsonl}}}}\n")
    arguments = f"--model fp8spec --model_args pretrained={target},spec_method=none --apply_chat_template".split()
    arguments += ["--tasks", str(data / "choose.yaml"), "--output_path", str(data / "out")]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HUB_OFFLINE", "1")
        patch.setenv("HF_DATASETS_CACHE", str(data / "datasets"))
        done = subprocess.run([sys.executable, "-m", "fp8spec.eval", *arguments], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    results = json.loads(next((data / "out").glob("**/results*.json")).read_text())
    assert results["n-samples"]["choose"]["effective"] == 20
    assert results["config"]["truncated_requests"] == 0
