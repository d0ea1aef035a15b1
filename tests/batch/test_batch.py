"""`run-batch`, on a scripted engine in this process, and as a command that is killed."""

import json
import signal
import sqlite3
import subprocess
import sys
import tracemalloc
from types import SimpleNamespace

import pytest

from fp8spec import LLM, Fp8SpecError, SamplingParams
from fp8spec.batch import run as batch
from fp8spec.batch.journal import Journal
from fp8spec.server.flags import parse_offline
from tests.helpers.serving import HELLO, ScriptedEngine


def line(custom_id, url="/v1/chat/completions", **body):
    return json.dumps({"custom_id": custom_id, "method": "POST", "url": url, "body": body or {"messages": HELLO}})


@pytest.fixture
def run(tmp_path, tokenizer, monkeypatch):
    def run(content, *flags, prepare=lambda engine: None, checkpoint="a"):
        run.engine = engine = ScriptedEngine(tokenizer)
        engine.setup = SimpleNamespace(
            checkpoint_hash=lambda: checkpoint, limits=SimpleNamespace(sequences=2), target=engine.setup.target
        )
        prepare(engine)
        monkeypatch.setattr(batch, "load_engine", lambda _: engine)
        if content is not None:
            (tmp_path / "in").write_bytes(content if isinstance(content, bytes) else "\n".join(content).encode())
        return batch.run(tmp_path / "in", tmp_path / "out", parse_offline("run-batch", ["--model", "tiny", *flags]))

    run.results = lambda: [json.loads(text) for text in (tmp_path / "out").read_bytes().splitlines()]
    monkeypatch.setattr(batch, "tune_garbage_collector", lambda: None)
    monkeypatch.setattr(batch.signal, "signal", lambda *_: None)
    return run


def test_each_line_gets_one_result_in_order(run, tmp_path):
    sound = [
        line("chat"),
        line(7, "/v1/completions", prompt="a"),
        line("responses", "/v1/responses", input="a"),
        line("messages", "/v1/messages", messages=HELLO, max_tokens=9),
    ]
    bad = {
        '{"custom_id": "cut': (None, "not valid JSON"),
        '{"custom_id": "bytes", "url": "\udcff"}': ("bytes", "not valid JSON"),
        line("nan", temperature=float("nan")): ("nan", "not valid JSON"),
        "[" * 5000: (None, "not valid JSON"),
        "[1]": (None, "must be an object"),
        line(None): (None, "needs a custom_id"),
        line("chat", messages=[]): ("chat", "same custom_id"),
        line("url", "/v1/embeddings"): ("url", "url must be one of"),
        line("stream", messages=HELLO, stream=True): ("stream", "stream is not supported"),
        line("option", messages=HELLO, top_p=7): ("option", "top_p"),
        line("model", messages=HELLO, model="other"): ("model", "does not exist"),
    }
    assert run("\n".join([sound[0], *bad, *sound[1:]]).encode(errors="surrogateescape")) == len(bad)
    first, *failed, completion, response, message = run.results()
    for number, (result, (custom_id, words)) in enumerate(zip(failed, bad.values(), strict=True), 2):
        assert result["custom_id"] == custom_id and words in result["error"]["message"]
        assert result["error"]["message"].startswith(f"line {number}: ")
    assert [result["response"]["status_code"] for result in failed[-2:]] == [400, 404]
    assert first["response"]["body"]["choices"][0]["message"]["content"] == "ok" and first["error"] is None
    assert (completion["custom_id"], completion["response"]["body"]["choices"][0]["text"]) == (7, "ok")
    assert response["response"]["body"]["output"][0]["content"][0]["text"] == "ok"
    assert message["response"]["body"]["content"][0]["text"] == "ok"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in", "out"]


@pytest.mark.parametrize("start, end", [("\ufeff", "\r\n"), ("\n \n", "\n\n\t\n"), ("", "\r")])
def test_a_bom_line_ends_and_blank_lines_change_nothing(run, start, end):
    assert run((start + "".join(line(name) + end for name in "abc")).encode()) == 0
    assert [result["custom_id"] for result in run.results()] == ["a", "b", "c"]


@pytest.mark.parametrize(
    "content, words",
    [(None, "no file"), (b"\n", "is empty"), (line("a").encode("utf-16"), "UTF-8"), (b"[\n{}\n]", "each line")],
)
def test_what_is_no_batch_is_refused_before_the_model_loads(run, tmp_path, content, words):
    with pytest.raises(Fp8SpecError, match=words):
        run(content, prepare=lambda engine: delattr(engine, "tokenizer"))
    assert {path.name for path in tmp_path.iterdir()} <= {"in"}


def test_other_results_are_never_overwritten(run, tmp_path):
    other = Journal(tmp_path / "out")
    with pytest.raises(Fp8SpecError, match="another run"):
        run([line("a")])
    other.close()
    for name, words in (("out", "exists already"), ("out.partial", "cannot hold")):
        (tmp_path / name).write_text("mine, and long enough to be no database")
        with pytest.raises(Fp8SpecError, match=words):
            run([line("a")])
        assert (tmp_path / name).read_text().startswith("mine")
        (tmp_path / name).unlink()
    with pytest.raises(Fp8SpecError, match="exists already"):
        run([line("a")], prepare=lambda e: setattr(e, "before_step", lambda: (tmp_path / "out").write_text("late")))
    assert (tmp_path / "out").read_text() == "late"


def test_an_engine_that_dies_leaves_no_false_results_and_only_the_same_run_resumes(run):
    def dying(engine):
        engine.before_step = lambda: 1 / (len(engine.added) < 12)

    content = [line(0, messages=HELLO, model="other"), *(line(i) for i in range(1, 30))]
    with pytest.raises(Fp8SpecError, match="the engine died"):
        run(content, prepare=dying)
    for words, other in {
        "the requests": lambda: run(content[1:]),
        "the model": lambda: run(content, checkpoint="b"),
        "sampling": lambda: run(content, "--override-generation-config", '{"temperature": 0.5}'),
        "--kv-cache-dtype": lambda: run(content, "--kv-cache-dtype", "fp8"),
    }.items():
        with pytest.raises(Fp8SpecError, match=f"differs in {words}"):
            other()
    assert run(["\ufeff", *content], "--served-model-name", "other") == 0
    assert [result["custom_id"] for result in run.results()] == list(range(30)) and len(run.engine.added) < 24


def test_a_full_queue_only_delays(run):
    assert run([line(i) for i in range(3)], "--max-num-queued-reqs", "2") == 0


@pytest.mark.slow
def test_memory_does_not_grow_with_the_file(run, tmp_path):
    def peak(count):
        (tmp_path / "out").unlink(missing_ok=True)
        (tmp_path / "in").write_text("\n".join(line(f"{i:>9000}", "/v1/completions", prompt=[5]) for i in range(count)))
        tracemalloc.start()
        run(None)
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    peak(1)
    assert peak(600) < peak(60) + 2**20  # the ids alone are 4.6 MiB more


@pytest.mark.slow
def test_the_command_resumes_after_a_kill(target, draft, tmp_path):
    prompts = [f"the cat {i}" for i in range(300)]
    options = {"temperature": 0, "max_tokens": 40, "ignore_eos": True}
    (tmp_path / "in").write_text("\n".join(line(p, "/v1/completions", prompt=p, **options) for p in prompts))
    code = "import fp8spec.cli.main, fp8spec.utils.progress as p; p.SECONDS_BETWEEN_LINES = 0; fp8spec.cli.main.main()"
    command = [sys.executable, "-c", code, "run-batch", "-i", "in", "-o", "out", "--model", target]
    command += ["--spec-model", draft, "--spec-tokens", "3"]
    with subprocess.Popen([*command, "--max-num-seqs=1"], cwd=tmp_path, stderr=subprocess.PIPE, text=True) as process:
        assert any("Answering: 5 of 300" in text for text in process.stderr)
        process.kill()
    assert process.returncode == -signal.SIGKILL and not (tmp_path / "out").exists()
    journal = sqlite3.connect(tmp_path / "out.partial")
    kept = {result for (result,) in journal.execute("SELECT result FROM results")}
    journal.close()

    again = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert f"resuming: {len(kept)} of 300" in again.stderr and again.stdout == "300 answered, 0 failed: out\n"
    results = (tmp_path / "out").read_bytes().splitlines()
    assert len(kept) >= 5 and kept < set(results)
    expected = [output.outputs[0].text for output in LLM(target).generate(prompts, SamplingParams(**options))]
    assert [json.loads(result)["response"]["body"]["choices"][0]["text"] for result in results] == expected
