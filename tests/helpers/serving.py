"""A server on a thread of the test, and an engine that says what it is told to."""

import json
import threading
import time
from contextlib import contextmanager
from itertools import cycle
from types import MappingProxyType, SimpleNamespace

import httpx

from fp8spec.request import Stats, TokenLogprobs, Update
from fp8spec.server.options import ServerOptions
from fp8spec.server.run import Server
from fp8spec.text.detokenizer import Detokenizer

HELLO = [{"role": "user", "content": "Hello"}]


class ScriptedEngine:
    """Every request gets `script` and then the end token, `group` tokens a step. With ignore_eos it repeats."""

    max_model_len = 10**6
    lost = None
    setup = SimpleNamespace(checkpoint_hash=lambda: None, target=SimpleNamespace(folder=None))
    kernels = SimpleNamespace(device=SimpleNamespace(type="cpu"))
    sampling_defaults = MappingProxyType({})

    def __init__(self, tokenizer):
        self.tokenizer, self.vocab_size, self.eos_ids = tokenizer, tokenizer.size, {tokenizer.hf.eos_token_id}
        self.memory, self.stats = SimpleNamespace(pages=8, page_size=16), Stats()
        self.script, self.group = "ok", 1
        self.before_step = lambda: time.sleep(0.0005)
        self.added, self.running = [], {}

    @property
    def busy(self):
        return bool(self.running)

    def check(self, request):
        pass

    def add(self, request):
        self.added.append(request)
        tokens = cycle([*self.tokenizer.encode(self.script), *self.eos_ids])
        output = Detokenizer(request, self.tokenizer, self.eos_ids, request.params.max_tokens or self.max_model_len)
        self.running[request.id] = tokens, output

    def abort(self, key):
        self.running.pop(key, None)

    def step(self):
        self.before_step()
        self.stats.steps += 1
        updates = [Update(key) for key in self.running]
        for update in updates:
            tokens, output = self.running[update.id]
            while len(update.tokens) < self.group and not update.finish_reason:
                token = next(tokens)
                if output.params.logprobs is not None:
                    update.logprobs.append(TokenLogprobs(token, -1.0, 1, [], output.length))
                update.drafted.append(len(update.tokens) < self.group - 1)
                output.push(token, update)
            if update.finish_reason:
                del self.running[update.id]
        return updates


class Client(httpx.Client):
    def ok(self, path, **body):
        reply = self.post(path, json=body)
        assert reply.status_code == 200, reply.text
        return reply.json()

    def complete(self, prompt="the cat", **body):
        return self.ok("/v1/completions", **{"prompt": prompt, "temperature": 0} | body)

    def chat(self, messages=HELLO, **body):
        return self.ok("/v1/chat/completions", **{"messages": messages, "temperature": 0} | body)

    def chunks(self, path, **body):
        reply = self.post(path, json={"stream": True, "temperature": 0} | body)
        assert reply.status_code == 200 and reply.headers["content-type"].startswith("text/event-stream"), reply.text
        *frames, done, rest = reply.content.split(b"\n\n")
        assert (done, rest) == (b"data: [DONE]", b"")
        return [json.loads(frame.removeprefix(b"data: ")) for frame in frames]

    def events(self, path, **body):
        """Of an API whose events have names."""
        reply = self.post(path, json={"stream": True} | body)
        assert reply.status_code == 200 and reply.headers["content-type"].startswith("text/event-stream"), reply.text
        return named_events(reply.content)

    def refusal(self, path, status=400, **body):
        reply = self.post(path, json=body)
        assert reply.status_code == status, reply.text
        error = reply.json()["error"]
        assert error.keys() == {"message", "type", "param", "code"} and error["code"] == status
        return error

    def metric(self, name):
        lines = self.get("/metrics").text.splitlines()
        values = [float(line.rsplit(" ", 1)[1]) for line in lines if line.split("{")[0].split(" ")[0] == name]
        assert values, name
        return sum(values)


def named_events(data):
    *frames, rest = data.split(b"\n\n")
    events = [json.loads(frame.partition(b"\ndata: ")[2]) for frame in frames]
    assert not rest and [frame.split(b"\n")[0].decode() for frame in frames] == [f"event: {e['type']}" for e in events]
    return events


def streamed_calls(choices):
    """The functions that the deltas of a chat stream add up to."""
    functions = []
    for call in (call for choice in choices for call in choice["delta"].get("tool_calls", ())):
        if "id" in call:
            functions.append({"name": call["function"]["name"], "arguments": ""})
        assert call["index"] == len(functions) - 1
        functions[-1]["arguments"] += call["function"]["arguments"]
    return functions


def until(condition):
    for _ in range(6000):
        if condition():
            return
        time.sleep(0.005)
    raise AssertionError("the condition never held")


@contextmanager
def serving(load, verify=False, **options):
    """Yields a client, with the server as `.server` and its engine as `.engine`."""
    options = ServerOptions(**{"port": 0, "served_model_name": ["tiny"], "uvicorn_log_level": "error"} | options)
    server = Server(load, options, "root")
    thread = threading.Thread(target=server.serve_until_stopped, daemon=True)
    thread.start()
    until(lambda: server.started)
    url = f"{'https' if options.ssl_certfile else 'http'}://127.0.0.1:{server.port}"
    try:
        with Client(base_url=url, timeout=60, trust_env=False, verify=verify) as client:
            client.server, client.engine = server, server.worker.engine
            yield client
    finally:
        server.should_exit = True
        thread.join()
