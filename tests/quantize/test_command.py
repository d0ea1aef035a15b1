"""The command, and its closing report."""

import json
import os
import re
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from fp8spec.cli import quantize as command
from fp8spec.cli.main import app
from fp8spec.kernels.advice import serving_device
from fp8spec.quantize import pairing
from fp8spec.quantize.pairing import Pairing
from fp8spec.text.tokenizer import Tokenizer


@pytest.mark.slow
def test_the_command_needs_no_compiler_and_reports_on_the_pair(target, draft, tmp_path):
    bare = os.environ | {"PATH": "", "TORCH_EXTENSIONS_DIR": str(tmp_path / "extensions"), "OMP_NUM_THREADS": "1"}
    arguments = [sys.executable, "-m", "fp8spec", "quantize", target, "--draft", draft, "-o", "my model"]
    run = subprocess.run(arguments, env=bare, cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    accepted, drafted = map(int, re.search(r"\((\d+) of (\d+) greedy drafts", run.stdout).groups())
    assert 0 < accepted < drafted
    assert "1.0 times the draft" in run.stdout and "projection" in run.stdout and "unlikely to pay" in run.stdout
    assert f"fp8spec eval 'my model' --baseline {target}\n" in run.stdout
    assert run.stdout.endswith("fp8spec serve 'my model'\n")
    assert "checking the model" in run.stderr.splitlines()[0]
    assert ("--scheme int8 is faster" in run.stderr.splitlines()[1]) == (serving_device() in ("cpu", "gfx90a"))
    assert "Quantizing the draft: 0 of 2 layers" in run.stderr and "Quantizing the draft: 2 of 2" in run.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["my model"]


def die(*_):
    os._exit(137)


@pytest.mark.slow
def test_a_trial_that_dies_leaves_a_good_checkpoint(target, draft, tmp_path, monkeypatch, capsys):
    import fp8spec.quantize.quark  # noqa: F401  (once here, and the child inherits it)

    monkeypatch.setattr(pairing, "measure_acceptance", die)
    command.quantize(target, tmp_path / "out", draft)
    assert "acceptance was not measured: the worker process was killed" in capsys.readouterr().out
    assert (tmp_path / "out/draft/config.json").exists()


def test_columns_and_an_encoding_are_taken_from_the_command_line(target, tmp_path):
    (tmp_path / "a.csv").write_bytes("title,body,note\nCafé,It shuts at six,x\n".encode("cp1252"))
    arguments = ["quantize", target, "-o", str(tmp_path / "out"), "--column", "title", "--column", "body"]
    assert "name it with --calibration" in str(CliRunner().invoke(app, arguments).exception)
    result = CliRunner().invoke(app, [*arguments, "--calibration", str(tmp_path / "a.csv"), "--encoding", "cp1252"])
    assert result.exit_code == 0, result.exception
    tokens = json.loads((tmp_path / "out/fp8spec.json").read_text())["calibration"]["tokens"]
    assert tokens == len(Tokenizer(target).encode("Café\n\nIt shuts at six"))


def test_projection():
    assert Pairing(0.1, 50, 100).speedup(2) == pytest.approx((1 + 0.5 + 0.25) / 1.2)
    assert Pairing(0.1, 100, 100, 0.8, 0.5).speedup(1) == pytest.approx(2 * 0.6 / (0.8 + 0.1))  # a mixture
    assert Pairing(0.1, 100, 100).speedup(4) == pytest.approx(5 / 1.4)
    assert "1.46x at draft length 2" in Pairing(0.1, 50, 100).describe()[1]
    for pair, warns in [(Pairing(0.1, 70, 100), False), (Pairing(0.1, 20, 100), True), (Pairing(0.7, 90, 100), True)]:
        assert ("Warning" in pair.describe()[-1]) == warns
