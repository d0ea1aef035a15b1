"""Time several OpenAI-compatible servers in one run, in alternating order. Writes servers.json and plots.

    python bench/servers.py --prompts spec_bench.jsonl --output results \\
        --server 'fp8spec=fp8spec serve smollm-fp8 --port {port}' --server 'peer=vllm serve ... --port {port}'

Each server is started from its command, and is suspended while another is timed. Ratios are the first server's speed
over each other's. `--skip NAME:MEASURE` leaves out a measure for which a server's settings are not its best.
"""

import argparse
import json
import os
import shlex
import signal
import socket
import subprocess
import time
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from pathlib import Path

import psutil
from client import Prompt, Reply, ask, ask_together, decode_rate, prompt_rate, read_prompts
from figures import bars, describe_machine, save, subplots

MEASURES = ("greedy", "sampled", "load")


class Server:
    def __init__(self, name: str, command: str, log: Path, cleanup: ExitStack) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.name, self.port = name, probe.getsockname()[1]
        start, words = time.perf_counter(), shlex.split(command.replace("{port}", str(self.port)))
        with log.open("w") as sink:
            self.process = subprocess.Popen(words, stdout=sink, stderr=sink, start_new_session=True)
        cleanup.callback(self._signal, signal.SIGKILL)
        while True:
            with suppress(OSError):
                ask(self.port, Prompt("", "Hello."), 1)
                break
            if self.process.poll() is not None:
                raise SystemExit(f"{name} exited; see {log}")
            time.sleep(0.25)
        self.start_seconds = time.perf_counter() - start
        ask(self.port, Prompt("", "Describe a harbour at dawn."), 32)
        self._signal(signal.SIGSTOP)

    @contextmanager
    def awake(self) -> Iterator[int]:
        self._signal(signal.SIGCONT)
        yield self.port
        self._signal(signal.SIGSTOP)

    def resident_bytes(self) -> int:
        process = psutil.Process(self.process.pid)
        return sum(p.memory_info().rss for p in (process, *process.children(recursive=True)))

    def _signal(self, number: int) -> None:
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)


def measure(servers: list[Server], prompts: list[Prompt], args: argparse.Namespace, found: dict) -> Iterator[None]:
    """Fills `found[measure][server]`, and pauses after each turn. No prompt is read twice, so no cache can help."""
    short = (prompt for prompt in prompts[args.count :] if len(prompt.text) <= args.longest)
    turns: Counter[str] = Counter()

    def each(name: str) -> Iterator[tuple[list, int]]:
        turns[name] += 1
        for server in servers[:: 1 if turns[name] % 2 else -1]:
            if f"{server.name}:{name}" not in args.skip:
                with server.awake() as port:
                    yield found[name][server.name], port

    for prompt in prompts[: args.count]:
        for replies, port in each("greedy"):
            replies.append(ask(port, prompt, args.tokens))
        if len(prompt.text) > args.longest:
            for server, replies in found["greedy"].items():
                found["prompt"][server].append(replies[-1])
        for replies, port in each("sampled"):  # only decoding is read from this, so here the cache may help
            replies.append(ask(port, prompt, args.tokens, 0.7, 0.9))
        yield
    for clients in args.clients:
        batch = [next(short) for _ in range(clients)]
        for runs, port in each("load"):
            replies, wall = ask_together(port, batch, args.tokens)
            output = sum(reply.tokens for reply in replies) / wall
            runs.append({"clients": clients, "output_tps": output, "ms_per_token": 1000 / decode_rate(replies)})
        yield


def summarize(found: dict, repeats: int) -> dict:
    """Each rate over all prompts, its ratio, and the ratio's range over `repeats` equal shares of the prompts."""
    summary: dict = {"load": found["load"]}
    for name, rate in (("greedy", decode_rate), ("sampled", decode_rate), ("prompt", prompt_rate)):
        ours: list[Reply] = next(iter(found[name].values()), [])
        for server, replies in found[name].items():
            shares = [rate(ours[i::repeats]) / rate(replies[i::repeats]) for i in range(min(repeats, len(replies)))]
            line = {"tps": rate(replies), "ratio": rate(ours) / rate(replies), "range": [min(shares), max(shares)]}
            line["by_group"] = {
                g: rate([r for r in replies if r.group == g]) for g in sorted({r.group for r in replies})
            }
            line["same_text"] = [reply.text for reply in replies] == [reply.text for reply in ours]
            summary.setdefault(name, {})[server] = line
    return summary


def plot(summary: dict, folder: Path) -> None:
    if "greedy" in summary:
        bars(axes := subplots(1), {server: line["by_group"] for server, line in summary["greedy"].items()})
        axes.set(title="Greedy decoding, one client", ylabel="tokens/s")
        save(folder / "groups.png")
    if summary["load"]:
        axes = subplots(1)
        for server, runs in summary["load"].items():
            points = [(run["output_tps"], run["ms_per_token"]) for run in runs]
            axes.plot(*zip(*points, strict=True), "o-", label=server)
            for run, point in zip(runs, points, strict=True):
                axes.annotate(f" {run['clients']}", point)
        axes.set(title="As clients rise", xlabel="output tokens/s, prompts included", ylabel="ms a token, for a client")
        axes.legend()
        save(folder / "load.png")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--server", action="append", required=True, metavar="NAME=COMMAND")
    parser.add_argument("--skip", action="append", default=[], metavar=f"NAME:{'|'.join(MEASURES)}")
    parser.add_argument("--prompts", type=Path, required=True)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--count", type=int, default=12, help="the first prompts are decoded for one client")
    parser.add_argument("--longest", type=int, default=600, help="characters; longer ones time prompt processing")
    parser.add_argument("--clients", type=int, nargs="*", default=[1, 4, 16])
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    prompts, commands = read_prompts(args.prompts), dict(server.split("=", 1) for server in args.server)
    if (short := sum(len(prompt.text) <= args.longest for prompt in prompts[args.count :])) < sum(args.clients):
        parser.error(f"the clients need {sum(args.clients)} short prompts after the first {args.count}, not {short}")
    args.output.mkdir(parents=True, exist_ok=True)
    report = {"version": 1, "machine": describe_machine(), "commands": commands}
    found: dict = defaultdict(lambda: defaultdict(list))
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # or suspended servers would be left behind
    with ExitStack() as cleanup:
        servers = [Server(name, command, args.output / f"{name}.log", cleanup) for name, command in commands.items()]
        report["start_seconds"] = {server.name: server.start_seconds for server in servers}
        for _ in measure(servers, prompts, args, found):  # saved after every turn, since a run is long
            report["resident_bytes"] = {server.name: server.resident_bytes() for server in servers}
            report["summary"] = summarize(found, args.repeats)
            report["replies"] = {n: {s: list(map(asdict, r)) for s, r in found[n].items()} for n in MEASURES[:2]}
            (args.output / "servers.json").write_text(json.dumps(report, indent=1))
    plot(report["summary"], args.output)
    print(json.dumps({key: value for key, value in report.items() if key != "replies"}, indent=1))


if __name__ == "__main__":
    main()
