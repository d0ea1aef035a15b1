"""bench/servers.py, against mock servers."""

import json
import sys
from pathlib import Path

import pytest

HERE = Path(__file__).parent


def mock(name, fault="none"):
    return f"--server={name}={sys.executable} {HERE / 'mock_server.py'} {{port}} {fault}"


@pytest.fixture
def servers(monkeypatch):
    monkeypatch.syspath_prepend(HERE.parents[1] / "bench")
    import servers

    monkeypatch.setattr(servers, "describe_machine", dict)
    monkeypatch.setattr(servers.signal, "signal", lambda *_: None)
    return servers


@pytest.fixture
def run(servers, tmp_path, monkeypatch):
    def run(*flags):
        texts = [f"prompt {i}" + " and more" * 150 * (i % 3 == 0) for i in range(20)]
        rows = (json.dumps({"group": "ab"[i % 2], "turns": [text]}) for i, text in enumerate(texts))
        (prompts := tmp_path / "prompts.jsonl").write_text("\ufeff" + "\r\n".join(rows))
        words = f"--prompts {prompts} --output {tmp_path} --count 4 --extra 2 --clients 1 2 --repeats 2".split()
        (code := tmp_path / "code.jsonl").write_text("".join(f'{{"prompt": "def f{i}():"}}\n' for i in range(3)))
        words += ["--tokens=7", f"--code={code}"]
        monkeypatch.setattr(sys, "argv", ["servers.py", *words, *flags])
        servers.main()
        return json.loads((tmp_path / "servers.json").read_text())

    return run


@pytest.mark.slow
def test_two_servers(run, tmp_path, capsys):
    report = run(mock("x"), mock("y"), "--skip=y:sampled,code", "--start=1")
    timed = [turn for turn in report["turns"] if turn["server"] == "y"]
    assert [turn["measure"] for turn in timed] == ["greedy"] * 4 + ["editing"] * 2 + ["load"] * 4
    assert [len(turn["replies"]) for turn in timed[-4:]] == [1, 2, 1, 2]
    assert [turn["server"] for turn in report["turns"][:4]] == ["x", "y", "y", "x"]
    assert list(report["tokens_per_s"]["sampled, decoding"]) == ["x"]
    assert {"prefill", "greedy, whole", "editing, decoding", "2 at once"} < set(report["ratios"]["x/y"])
    assert "| code, whole | " in capsys.readouterr().out
    assert {path.name for path in tmp_path.glob("*.png")} == {"groups.png", "load.png"}

    # The mock answers with its prompt. A repeat could be answered from a cache, or drafted from the first answer.
    prompts = [reply["text"] for turn in report["turns"] if turn["server"] == "x" for reply in turn["replies"]]
    assert len(set(prompts)) == len(prompts) == 18
    assert prompts[0] == "prompt 1"


def test_a_ratio_is_to_the_fastest_rival_and_rounds_have_the_same_groups(servers):
    from client import Reply

    def turns(server, wait, *seconds):
        replies = [Reply(group, wait, time, 500, 11, "") for group, time in zip("abab", seconds, strict=True)]
        return [servers.Turn("greedy", server, [reply], wait + reply.decode, long=True) for reply in replies]

    timed = turns("x", 1, 1, 1, 1, 1) + turns("y", 2, 1, 3, 1, 5) + turns("z", 0.5, 4, 4, 4, 4)
    ratios = servers.summarize(timed, 2, [("x", ["y", "z"])])["ratios"]["x/y,z"]
    assert ratios["greedy, decoding"] == {"against": "y", "ratio": 2.5, "rounds": [2, 3]}
    assert ratios["prefill"] == {"against": "z", "ratio": 0.5, "rounds": [0.5, 0.5]}
    assert ratios["greedy, whole"]["ratio"] == pytest.approx(18 / 8)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([mock("x", "refuse")], "HTTP 400: b'no such model'"),
        ([mock("x", "uncounted")], "no `usage`"),
        (["--server=x=no-such-program {port}"], "cannot start x"),
        (["--server=x=true '{port}"], "cannot start x: No closing quotation"),
        (["--server=x=true"], "{port} in the command"),
        ([mock("x"), mock("x")], "a new name"),
        ([mock("x"), "--skip=x:sampeld"], "names no server's measure"),
        ([mock("x"), "--compare=x/y"], "'y', which is no server"),
        ([mock("x"), "--clients", "0"], "must be above 0"),
        ([mock("x"), "--extra=4"], "4 are needed for code"),
        ([mock("x"), "--count=0", "--extra=0", "--clients"], "nothing to time"),
        ([mock("x"), "--repeats=3"], "9 are needed of up to 600 characters"),
        ([mock("x"), "--prompts=no-such-file"], "cannot read no-such-file"),
    ],
)
def test_bad_input_is_named(run, capsys, flags, message):
    with pytest.raises(SystemExit) as stop:
        run(*flags)
    assert message in f"{stop.value} {capsys.readouterr().err}"
