"""Timing streamed chat completions from any OpenAI-compatible server on this machine."""

import http.client
import json
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path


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
    prompts = []
    for number, line in enumerate(path.read_text("utf-8-sig").split("\n"), 1):
        try:
            if line.strip():
                row = json.loads(line)
                prompts.append(
                    Prompt(row.get("group", path.stem), row["turns"][0] if "turns" in row else row["prompt"])
                )
        except (ValueError, LookupError, AttributeError) as error:
            raise SystemExit(
                f"{path}, line {number}: expected an object with `turns` or `prompt` ({error!r})"
            ) from None
    return prompts


def ask(port: int, prompt: Prompt, tokens: int, temperature: float = 0.0, top_p: float = 1.0) -> Reply:
    body = {"messages": [{"role": "user", "content": prompt.text}], "max_tokens": tokens, "seed": 0}
    body |= {"temperature": temperature, "top_p": top_p, "top_k": 0, "min_p": 0.0}  # no server's own defaults
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=1800)
    start = time.perf_counter()
    connection.request("POST", "/v1/chat/completions", json.dumps(body), {"Content-Type": "application/json"})
    response = connection.getresponse()
    if response.status != 200:
        raise ConnectionError(f"HTTP {response.status}: {response.read()[:200]!r}")
    first, text, usage = None, "", {}
    for chunk in (json.loads(line[5:]) for line in response if line.startswith(b"data: {")):
        usage = chunk.get("usage") or usage
        if piece := "".join(choice["delta"].get("content") or "" for choice in chunk["choices"]):
            first, text = first or time.perf_counter(), text + piece
    end = time.perf_counter()
    first = first or end
    return Reply(prompt.group, first - start, end - first, usage["prompt_tokens"], usage["completion_tokens"], text)


def ask_together(port: int, prompts: list[Prompt], tokens: int) -> tuple[list[Reply], float]:
    """One client for each prompt. Returns the replies and the wall time."""
    start = time.perf_counter()
    with ThreadPoolExecutor(len(prompts)) as pool:
        replies = list(pool.map(lambda prompt: ask(port, prompt, tokens), prompts))
    return replies, time.perf_counter() - start


def decode_rate(replies: list[Reply]) -> float:
    return sum(reply.tokens - 1 for reply in replies) / sum(reply.decode for reply in replies)


def prompt_rate(replies: list[Reply]) -> float:
    return sum(reply.prompt_tokens for reply in replies) / sum(reply.wait for reply in replies)
