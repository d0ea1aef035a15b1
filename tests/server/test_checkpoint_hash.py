"""The hash by which a served model is tied to its report."""

import threading
from pathlib import Path
from types import SimpleNamespace

from fp8spec.config import EngineConfig
from fp8spec.engine.loop import Engine
from fp8spec.models.hashing import checkpoint_hash
from fp8spec.server import worker
from tests.helpers import tiny
from tests.helpers.serving import HELLO, ScriptedEngine, serving, until


def shown(client):
    """Every value that the server gives for it."""
    cards = [*client.get("/v1/models").json()["data"], client.get("/v1/models/tiny").json()]
    short = dict(max_tokens=3, stream_options=dict(include_usage=True))
    replies = [client.complete(max_tokens=3), client.chat(max_tokens=3)]
    replies += client.chunks("/v1/completions", prompt="a", **short)
    replies += client.chunks("/v1/chat/completions", messages=HELLO, **short)
    return {card["checkpoint_hash"] for card in cards} | {reply["system_fingerprint"] for reply in replies}


def test_the_targets_hash_is_in_every_card_reply_and_chunk_whatever_drafts(real, plain, target):
    until(lambda: real.server.worker.checkpoint_hash and plain.server.worker.checkpoint_hash)
    assert shown(real) == shown(plain) == {checkpoint_hash(Path(target))}


def test_dummy_weights_have_none(target):
    with serving(lambda: Engine(EngineConfig(target, load_format="dummy", num_gpu_blocks_override=32))) as client:
        assert shown(client) == {None}


def test_a_slow_hash_does_not_hold_up_the_start(tokenizer, monkeypatch):
    monkeypatch.setattr(worker, "HASH_WAIT_SECONDS", 0)
    engine, hashed = ScriptedEngine(tokenizer), threading.Event()
    engine.setup = SimpleNamespace(checkpoint_hash=lambda: hashed.wait() and "abc", target=engine.setup.target)
    with serving(lambda: engine) as client:
        assert shown(client) == {None}
        hashed.set()
        until(lambda: shown(client) == {"abc"})


def test_weights_that_change_during_the_load_get_a_warning_and_no_hash(tmp_path, caplog):
    def load():
        engine = Engine(EngineConfig(tiny.write_model(tmp_path), num_gpu_blocks_override=32))
        tiny.write_model(tmp_path, seed=1)
        return engine

    with serving(load) as client:
        until(lambda: "no checkpoint hash is shown" in caplog.text)
        assert shown(client) == {None}
