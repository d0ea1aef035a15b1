"""`scripts/gpu-check`: its own logic on made-up stages, and its real ones on the CPU back end."""

import runpy
from pathlib import Path

import psutil
import pytest

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[1]
Check = runpy.run_path(str(ROOT / "scripts" / "gpu-check"))["Check"]


@pytest.fixture
def run(tmp_path, monkeypatch):
    """Runs stages that are given by their code. Returns the exit status and the report."""
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))

    def start(seconds=60, **stages):
        check = Check("cpu", tmp_path / "out", seconds)
        check.stages = {name: [name] for name in stages}
        for name, code in stages.items():
            (tmp_path / f"{name}.py").write_text(code)
        return check.run(), (tmp_path / "out" / "report.md").read_text()

    return start


def test_it_stops_at_the_limit_and_goes_on_from_there(run, tmp_path):
    once = f"open({str(tmp_path / 'ran')!r}, 'x')"
    slow = "import os, time; print('process', os.getpid()); time.sleep(600)"
    code, report = run(3, first=once, second=slow, third="")
    assert code == 3 and all(line in report for line in ("first | passed", "second | unfinished", "third | not run"))
    assert not psutil.pid_exists(int(report.split("process ")[1].split()[0]))
    assert "third | not run" in run(2, first=once, second=slow, third="")[1]
    assert "third | passed" in run(3, first=once, second=slow, third="")[1]  # the slow one has had a whole run
    assert run(first=once, second="", third="")[0] == 0


def test_a_failure_is_reported_with_no_folder_of_the_user_and_the_rest_still_run(run):
    code, report = run(first="import os; raise SystemExit(f'broken in {os.getcwd()}/x')", second="")
    assert code == 1 and "broken in ./x" in report and "second | passed" in report
    code, report = run(first="print('skip  ranks')", second="1 / 0")  # after a remedy
    assert code == 0 and "first | skipped" in report and "second | passed" in report


def test_results_of_another_back_end_or_other_files_are_not_overwritten(run, tmp_path):
    run(first="")
    with pytest.raises(ValueError, match="another back end"):
        Check("triton", tmp_path / "out", 60)
    with pytest.raises(ValueError, match="other files"):
        Check("cpu", tmp_path, 60)


def test_real_stages_pass_without_the_packages_that_a_bare_gpu_host_lacks(tmp_path, monkeypatch):
    absent = ["quark", "lm_eval", "fastapi", "llguidance", "datasets", "uvicorn", "prometheus_client"]
    (tmp_path / "sitecustomize.py").write_text(f"import sys; sys.modules.update(dict.fromkeys({absent}))")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    check = Check("cpu", tmp_path / "out", 600)
    check.stages = {name: check.stages[name] for name in ("doctor-engine", "tests")}
    check.stages["tests"] += ["-k", "(ragged and not delta) or arrivals"]
    check.progress.tests["tests/gpu/test_gpu.py::test_kernels_match_their_twins[layer: ragged batch]"] = "SKIPPED"
    assert check.run() == 0
    report = (tmp_path / "out" / "report.md").read_text()
    assert "accepted drafts" in report and "Tests: 2 passed, 1 skipped." in report
