"""Time several OpenAI-compatible servers in one run, in alternating order. Writes servers.json and plots.

    python bench/servers.py --prompts spec_bench.jsonl --code humaneval.jsonl --output results \\
        --server 'fp8spec=fp8spec serve smollm-fp8 --port {port}' --server 'peer=vllm serve ... --port {port}'

Each server is started from its command, and is suspended while another is timed. No server sees a prompt twice, so
neither a prefix cache nor a memory of earlier answers can help. A peer may be given several times, with the settings
that are its best for each measure: `--skip` leaves out the others, and `--compare` takes the fastest.
"""

import argparse
import json
import os
import shlex
import signal
import socket
import subprocess
import time
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict
from pathlib import Path

import psutil
import workloads
from client import Prompt, ask, ask_together, read_prompts
from figures import describe_machine
from ratios import ONE_CLIENT, Turn, plot, summarize, table

from fp8spec.microbench.results import keep_earlier

MEASURES = (*ONE_CLIENT, "load")
SAMPLED = {"temperature": 0.7, "top_p": 0.9}
LONGEST_START = 3600  # seconds

Batches = list[tuple[str, list[Prompt]]]  # each with its measure


class Server:
    def __init__(self, name: str, command: str, log: Path, cleanup: ExitStack) -> None:
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.name, self.port = name, probe.getsockname()[1]
        start = time.perf_counter()
        with log.open("w") as sink:
            try:
                words = shlex.split(command.replace("{port}", str(self.port)))
                self.process = subprocess.Popen(words, stdout=sink, stderr=sink, start_new_session=True)
            except (OSError, ValueError) as error:
                raise SystemExit(f"cannot start {name}: {error}") from None
        cleanup.callback(self._signal, signal.SIGKILL)
        while True:
            with suppress(OSError):
                ask(self.port, Prompt("", "Hello."), 1)
                break
            if self.process.poll() is not None:
                raise SystemExit(f"{name} exited; see {log}")
            if time.perf_counter() - start > LONGEST_START:
                raise SystemExit(f"{name} never answered on port {self.port}; see {log}")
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


def choose_prompts(args: argparse.Namespace) -> Batches:
    """Each measure takes the next prompts of the file that suit it."""
    unused = read_prompts(args.prompts)[args.start :]

    def take(count: int, prompts: list[Prompt], kind: str) -> list[Prompt]:
        if len(prompts) < count:
            raise SystemExit(f"too few prompts: {count} are needed {kind}, and {len(prompts)} are left")
        return prompts[:count]

    batches: Batches = []
    for measure in ("greedy", "sampled"):
        batches += [(measure, [prompt]) for prompt in take(args.count, unused, f"for {measure} decoding")]
        unused = unused[args.count :]
    if args.code:
        functions = workloads.code(read_prompts(args.code)[args.start :])
        batches += [("code", [prompt]) for prompt in take(args.extra, functions, "for code")]
    if args.count:
        batches += [("editing", [prompt]) for prompt in take(args.extra, workloads.editing(unused), "for editing")]
    short = [prompt for prompt in unused if len(prompt.text) <= args.longest]
    short = take(sum(args.clients) * args.repeats, short, f"of up to {args.longest} characters for the clients")
    for clients in args.clients * args.repeats:
        batches.append(("load", short[:clients]))
        short = short[clients:]
    return batches


def time_turns(servers: list[Server], batches: Batches, args: argparse.Namespace) -> Iterator[list[Turn]]:
    """For each batch, the turns of all servers."""
    seen: Counter[tuple[str, int]] = Counter()
    for measure, prompts in batches:
        seen[measure, len(prompts)] += 1
        turns = []
        for server in servers[:: 1 if seen[measure, len(prompts)] % 2 else -1]:
            if (server.name, measure) not in args.skip:
                with server.awake() as port:
                    timed = ask_together(port, prompts, args.tokens, **(SAMPLED if measure == "sampled" else {}))
                turns.append(Turn(measure, server.name, *timed, long=len(prompts[0].text) > args.longest))
        yield turns


def parse() -> tuple[argparse.Namespace, dict[str, str]]:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--server", action="append", required=True, metavar="NAME=COMMAND")
    add("--skip", action="append", default=[], metavar="NAME:MEASURE,...", help=f"of {', '.join(MEASURES)}")
    add("--compare", action="append", metavar="NAME/NAME,...", help="by default, the first against each other")
    add("--prompts", type=Path, required=True)
    add("--code", type=Path, help="functions to complete, as in HumanEval")
    add("--output", type=Path, required=True)
    add("--start", type=int, default=0, help="prompts to pass over, such as those that settings were tuned on")
    add("--count", type=int, default=18, help="prompts for one greedy client, and as many for one that samples")
    add("--extra", type=int, default=6, help="prompts for code, and as many for editing")
    add("--longest", type=int, default=600, help="characters; longer prompts time prefill, and shorter ones load")
    add("--clients", type=int, nargs="*", default=[1, 4, 16])
    add("--tokens", type=int, default=128)
    add("--repeats", type=int, default=3, help="of each load; one client's prompts form as many rounds")
    args = parser.parse_args()
    commands: dict[str, str] = {}
    for name, _, command in (server.partition("=") for server in args.server):
        if "{port}" not in command or set(name) & set("/,:") or name in commands:
            parser.error(f"--server {name}: give NAME=COMMAND, a new name without / , or : and {{port}} in the command")
        commands[name] = command
    skips = (text.partition(":") for text in args.skip)
    args.skip = {(name, measure) for name, _, measures in skips for measure in measures.split(",")}
    if unknown := args.skip - {(name, measure) for name in commands for measure in MEASURES}:
        parser.error(f"--skip {':'.join(min(unknown))} names no server's measure; give NAME:MEASURE,...")
    first, *others = commands
    comparisons = (text.partition("/") for text in args.compare or [f"{first}/{other}" for other in others])
    args.compare = [(name, rivals.split(",")) for name, _, rivals in comparisons]
    if strangers := {each for name, rivals in args.compare for each in (name, *rivals)} - set(commands):
        parser.error(f"--compare names {min(strangers)!r}, which is no server; give NAME/NAME,...")
    if min(args.start, args.count, args.extra) < 0 or min(args.repeats, *args.clients, args.tokens - 1) < 1:
        parser.error("counts cannot be negative, --repeats and --clients must be above 0, and --tokens above 1")
    return args, commands


def main() -> None:
    args, commands = parse()
    if not (batches := choose_prompts(args)):
        raise SystemExit("nothing to time: --count or --clients must be above 0")
    args.output.mkdir(parents=True, exist_ok=True)
    keep_earlier(args.output / "servers.json")
    report: dict = {"version": 2, "machine": describe_machine(), "commands": commands}
    turns: list[Turn] = []
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # or suspended servers would be left behind
    with ExitStack() as cleanup:
        servers = [Server(name, command, args.output / f"{name}.log", cleanup) for name, command in commands.items()]
        report["start_seconds"] = {server.name: server.start_seconds for server in servers}
        for timed in time_turns(servers, batches, args):  # saved after every batch, since a run is long
            turns += timed
            report["resident_bytes"] = {server.name: server.resident_bytes() for server in servers}
            report |= summarize(turns, args.repeats, args.compare) | {"turns": list(map(asdict, turns))}
            (args.output / "servers.json").write_text(json.dumps(report, indent=1))
    plot(turns, args.output)
    print(table(report))


if __name__ == "__main__":
    main()
