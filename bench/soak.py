"""Mixed requests from many clients, with disconnects, bad requests and a KV pool small enough to preempt.

    python bench/soak.py

Each answer is compared with the one that the same request got alone, from a server that does not speculate.
"""

import argparse
import http.client
import json
import random
import socket
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from local_server import local_server, tiny, wire

PAGES, PAGE_SIZE = 16, 16  # the pool holds one sequence of full length
FLAT_BYTES = 16 * 2**20
EXTRAS = [
    {},
    {"temperature": 0.8},
    {"temperature": 1, "top_p": 0.9, "top_k": 20, "n": 2},
    {"frequency_penalty": 0.5, "stop": ["e", "th"]},
    {"ignore_eos": True, "logit_bias": {"70": 3}},
    {"structured_outputs": {"regex": "[a-m]{3,}, [0-9]+"}},
    {"temperature": 1, "response_format": {"type": "json_object"}},
]
BAD = [{"top_p": 7}, {"prompt": [10**6], "messages": []}, {"max_tokens": 10**6}, {"structured_outputs": {"regex": "("}}]


def make_case(rng: random.Random) -> tuple[str, dict]:
    text = rng.choice(["", "the same start, long enough to fill a few pages. "])
    text += "".join(rng.choices("abcdefgh é🦙", k=rng.randint(1, 20)))
    body = {"temperature": 0, "seed": rng.randrange(1000), "max_tokens": rng.randint(1, 40)} | rng.choice(EXTRAS)
    body["return_token_ids"] = True
    if rng.random() < 0.5:
        return "/v1/chat/completions", body | {"messages": [{"role": "user", "content": text}]}
    return "/v1/completions", body | {"prompt": text} | rng.choice([{}, {}, {"echo": True, "logprobs": 1}])


def call(port: int, path: str, body: dict | None = None) -> tuple[int, bytes]:
    link = http.client.HTTPConnection("127.0.0.1", port, timeout=300)
    link.request("POST" if body else "GET", path, body and json.dumps(body), {"Content-Type": "application/json"})
    with link.getresponse() as reply:
        answer = reply.status, reply.read()
    link.close()
    return answer


def answer(port: int, path: str, body: dict) -> dict:
    """Each choice's text, tokens and finish reasons, whether streamed or whole."""
    status, data = call(port, path, body)
    frames = [frame.removeprefix(b"data: ") for frame in data.strip().split(b"\n\n")]
    if status != 200 or (body.get("stream") and frames.pop() != b"[DONE]") or b'{"error"' in data:
        raise RuntimeError(f"HTTP {status} for {body}: {data[-300:]!r}")
    found: dict = {}
    for choice in (choice for frame in frames for choice in json.loads(frame)["choices"]):
        text, tokens, reasons = found.get(choice["index"], ("", [], ""))
        text += choice["text"] if "text" in choice else (choice.get("message") or choice["delta"])["content"]
        found[choice["index"]] = text, tokens + choice.get("token_ids", []), reasons + (choice["finish_reason"] or "")
    return found


def metric(port: int, name: str) -> float:
    lines = call(port, "/metrics")[1].decode().splitlines()
    return sum(float(line.rsplit(" ", 1)[1]) for line in lines if line.startswith(name))


def soak(port: int, plain_port: int, requests: int, clients: int) -> dict:
    rng = random.Random(0)
    cases = [make_case(rng) for _ in range(min(200, requests // 5))]
    expected = [answer(plain_port, *case) for case in cases]

    def one(number: int) -> str:
        rng = random.Random(number)
        index, luck = rng.randrange(len(cases)), rng.random()
        path, body = cases[index]
        body = body | {"stream": rng.random() < 0.5}
        if luck < 0.1:
            return "refused" if call(port, path, body | rng.choice(BAD))[0] == 400 else "wrong"
        if luck < 0.25:
            with socket.create_connection(("127.0.0.1", port)) as link:
                request = wire(path, body)
                link.sendall(request[: rng.choice([len(request) - 9, None, None, None])])
                time.sleep(rng.choice([0, 0.01, 0.1, 0.5]))
            return "disconnected"
        return "right" if answer(port, path, body) == expected[index] else "wrong"

    outcomes, memory = Counter({"wrong": 0}), []
    with ThreadPoolExecutor(clients) as pool:
        for part in range(5):
            outcomes.update(pool.map(one, range(part * requests // 5, (part + 1) * requests // 5)))
            memory.append(metric(port, "process_resident_memory_bytes"))
    # This needs every page at once, so it would never end if one had leaked.
    length = PAGES * PAGE_SIZE - 8
    answer(port, "/v1/completions", {"prompt": [9] * length, "max_tokens": 8, "ignore_eos": True})
    return {
        **outcomes,
        "left_open": json.loads(call(port, "/load")[1])["server_load"] + metric(port, "vllm:num_requests_"),
        "pages_in_use": metric(port, "vllm:kv_cache_usage_perc") * PAGES,
        "preemptions": metric(port, "vllm:num_preemptions_total"),
        "accepted_drafts": metric(port, "vllm:spec_decode_num_accepted_tokens_total"),
        "resident_mib": [round(size / 2**20, 1) for size in memory],
        "memory_flat": memory[-1] - memory[1] < FLAT_BYTES,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--requests", type=int, default=10_000)
    parser.add_argument("--clients", type=int, default=64)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        target, draft = tiny.write_model(f"{folder}/target"), tiny.write_draft(f"{folder}/draft")
        pool = {"num_gpu_blocks_override": PAGES, "block_size": PAGE_SIZE}
        with (
            local_server(target, pool | {"spec_method": "none"}) as plain,
            local_server(target, pool | {"spec_model": draft, "spec_tokens": 3}) as port,
        ):
            report = soak(port, plain, args.requests, args.clients)
            print(json.dumps(report))
    clean = not (report["wrong"] or report["left_open"] or report["pages_in_use"])
    raise SystemExit(not (clean and report["preemptions"] and report["accepted_drafts"] and report["memory_flat"]))


if __name__ == "__main__":
    main()
