"""Timing streamed chat completions from any OpenAI-compatible server on this machine."""

import http.client
import json
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cache
from pathlib import Path

TEXT_FIELDS = ("reasoning", "reasoning_content", "content")


@dataclass(frozen=True)
class Prompt:
    group: str
    text: str


@dataclass(frozen=True)
class Reply:
    group: str
    wait: float  # seconds to the first text
    decode: float  # seconds from there to the end
    prompt_tokens: int
    tokens: int  # from `usage`, since one chunk may carry several
    text: str


def read_prompts(path: Path) -> list[Prompt]:
    """JSON Lines with `turns` (Spec-Bench) or `prompt` (HumanEval), and optionally `group`."""
    try:
        prompts, lines = [], path.read_text("utf-8-sig").split("\n")
    except (OSError, UnicodeError) as error:
        raise SystemExit(f"cannot read {path}: {error}") from None
    for number, line in enumerate(lines, 1):
        try:
            if line.strip():
                row = json.loads(line)
                text = row["turns"][0] if "turns" in row else row["prompt"]
                if not isinstance(text, str):
                    raise TypeError("the prompt is not a string")
                prompts.append(Prompt(row.get("group", path.stem), text))
        except (ValueError, LookupError, TypeError) as error:
            raise SystemExit(
                f"{path}, line {number}: expected an object with `turns` or `prompt` ({error!r})"
            ) from None
    if not prompts:
        raise SystemExit(f"{path} has no prompts")
    return prompts


def send(port: int, route: str, body: dict | None = None) -> http.client.HTTPResponse:
    """A server that is not ready raises an OSError. One that refuses the request ends the benchmark."""
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=1800)
    connection.request(
        "POST" if body else "GET", route, body and json.dumps(body), {"Content-Type": "application/json"}
    )
    if (response := connection.getresponse()).status != 200:
        kind = ConnectionError if response.status == 503 else SystemExit
        raise kind(f"{route} on port {port} answered HTTP {response.status}: {response.read()[:200]!r}")
    return response


@cache
def model_name(port: int) -> str:
    return json.load(send(port, "/v1/models"))["data"][0]["id"]


def ask(port: int, prompt: Prompt, tokens: int, temperature: float = 0.0, top_p: float = 1.0) -> Reply:
    body = {"messages": [{"role": "user", "content": prompt.text}], "max_tokens": tokens, "seed": 0}
    body |= {"temperature": temperature, "top_p": top_p, "top_k": 0, "min_p": 0.0}  # no server's own defaults
    body |= {"model": model_name(port), "stream": True, "stream_options": {"include_usage": True}}
    start = time.perf_counter()
    response = send(port, "/v1/chat/completions", body)
    first, text, usage = None, "", {}
    for chunk in (json.loads(line[5:]) for line in response if line.startswith(b"data: {")):
        usage = chunk.get("usage") or usage
        if piece := "".join(choice["delta"].get(field) or "" for choice in chunk["choices"] for field in TEXT_FIELDS):
            first, text = first or time.perf_counter(), text + piece
    end = time.perf_counter()
    if not usage:
        raise SystemExit(f"the server on port {port} sent no `usage`, so its tokens cannot be counted")
    first = first or end
    return Reply(prompt.group, first - start, end - first, usage["prompt_tokens"], usage["completion_tokens"], text)


def ask_together(port: int, prompts: list[Prompt], tokens: int, **sampling: float) -> tuple[list[Reply], float]:
    """One client for each prompt. Returns the replies and the wall time."""
    start = time.perf_counter()
    with ThreadPoolExecutor(len(prompts)) as pool:
        replies = list(pool.map(lambda prompt: ask(port, prompt, tokens, **sampling), prompts))
    return replies, time.perf_counter() - start


def decode_rate(replies: list[Reply]) -> float:
    return sum(reply.tokens - 1 for reply in replies) / max(sum(reply.decode for reply in replies), 1e-9)
