"""A short run of bench/soak.py."""

import importlib
from pathlib import Path

from serving import serving

from fp8spec.config import EngineConfig, SpeculativeConfig
from fp8spec.engine import Engine


def test_soak(target, draft, plain, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "bench")
    bench = importlib.import_module("soak")
    drafting = SpeculativeConfig(model=draft, num_speculative_tokens=3)
    config = EngineConfig(target, num_gpu_blocks_override=bench.PAGES, block_size=bench.PAGE_SIZE, speculative=drafting)
    with serving(lambda: Engine(config)) as client:
        report = bench.soak(client.server.port, plain.server.port, requests=400, clients=64)
    assert (report["wrong"], report["left_open"], report["pages_in_use"]) == (0, 0, 0), report
    assert all(report[key] > 0 for key in ("right", "refused", "disconnected", "preemptions", "accepted_drafts"))
