"""From the replies that bench/servers.py timed to rates, ratios, a table and plots."""

from collections import Counter, defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from client import Reply, decode_rate
from figures import bars, save, subplots

ONE_CLIENT = ("greedy", "sampled", "code", "editing")


@dataclass(frozen=True)
class Turn:
    """What one server answered to one prompt, or to several at once."""

    measure: str
    server: str
    replies: list[Reply]
    seconds: float
    long: bool = False  # the prompt is long enough to time prefill


class Work(NamedTuple):
    round: int
    tokens: int
    seconds: float


Figures = dict[str, dict[str, list[Work]]]  # by figure and server


def figures_of(turns: list[Turn], rounds: int) -> Figures:
    """Each group's prompts are dealt out to the rounds in turn, so that all rounds have the same mix."""
    figures: Figures = defaultdict(lambda: defaultdict(list))
    dealt: Counter[tuple[str, str, str | int]] = Counter()
    for turn in turns:
        reply, clients = turn.replies[0], len(turn.replies)
        kind = turn.measure, turn.server, clients if turn.measure == "load" else reply.group
        index = dealt[kind] % rounds
        dealt[kind] += 1
        whole = Work(index, sum(reply.tokens for reply in turn.replies), turn.seconds)
        if turn.measure == "load":
            figures[f"{clients} at once"][turn.server].append(whole)
            continue
        figures[f"{turn.measure}, decoding"][turn.server].append(Work(index, reply.tokens - 1, reply.decode))
        figures[f"{turn.measure}, whole"][turn.server].append(whole)
        if turn.long and turn.measure == "greedy":
            figures["prefill"][turn.server].append(Work(index, reply.prompt_tokens, reply.wait))
    return figures


def rate(works: list[Work], round: int | None = None) -> float:
    works = [work for work in works if round in (None, work.round)]
    return sum(work.tokens for work in works) / max(sum(work.seconds for work in works), 1e-9)


def compare(by_server: dict[str, list[Work]], server: str, rivals: list[str]) -> dict | None:
    """Against the rival that is fastest over all rounds. Each round has its own ratio too."""
    timed = [rival for rival in rivals if rival in by_server and rate(by_server[rival])]
    if server not in by_server or not timed:
        return None
    best = max(timed, key=lambda rival: rate(by_server[rival]))
    ours, theirs = by_server[server], by_server[best]
    rounds = sorted({work.round for work in theirs if work.tokens})
    by_round = [rate(ours, index) / rate(theirs, index) for index in rounds]
    return {"against": best, "ratio": rate(ours) / rate(theirs), "rounds": by_round}


def summarize(turns: list[Turn], rounds: int, comparisons: list[tuple[str, list[str]]]) -> dict:
    figures = figures_of(turns, rounds)
    texts = defaultdict(list)
    for turn in turns:
        if turn.measure == "greedy":
            texts[turn.server].append(turn.replies[0].text)
    return {
        "tokens_per_s": {name: {s: rate(works) for s, works in each.items()} for name, each in figures.items()},
        # Servers round differently, so their answers differ. A longer one spreads its prefill over more tokens.
        "tokens": {
            name: {s: sum(w.tokens for w in works) for s, works in each.items()} for name, each in figures.items()
        },
        "ratios": {
            f"{server}/{','.join(rivals)}": {
                name: found for name, each in figures.items() if (found := compare(each, server, rivals))
            }
            for server, rivals in comparisons
        },
        "same_greedy_text": {
            server: [s for s in texts if s != server and texts[s] == texts[server]] for server in texts
        },
    }


def table(summary: dict) -> str:
    """In Markdown: a line for each figure, with each server's rate and then each ratio, with its rounds'."""
    rates, ratios = summary["tokens_per_s"], summary["ratios"]
    servers = list(dict.fromkeys(server for each in rates.values() for server in each))
    lines = [["Tokens/s", *servers, *ratios], ["---"] * (1 + len(servers) + len(ratios))]
    for name, each in rates.items():
        lines.append([name, *(f"{each[server]:.1f}" if server in each else "" for server in servers)])
        for found in (by_figure.get(name) for by_figure in ratios.values()):
            by_round = ", ".join(f"{ratio:.2f}" for ratio in found["rounds"]) if found else ""
            lines[-1].append(f"{found['ratio']:.2f} ({by_round})" if found else "")
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def plot(turns: list[Turn], folder: Path) -> None:
    groups: dict = defaultdict(lambda: defaultdict(list))
    loads: dict = defaultdict(lambda: defaultdict(list))
    for turn in turns:
        if turn.measure == "load":
            output = sum(reply.tokens for reply in turn.replies) / turn.seconds
            loads[turn.server][len(turn.replies)].append((output, 1000 / max(decode_rate(turn.replies), 1e-9)))
        elif turn.measure != "sampled":
            groups[turn.server][turn.replies[0].group] += turn.replies
    if groups:
        axes = subplots(1)
        bars(axes, {server: {g: decode_rate(r) for g, r in each.items()} for server, each in groups.items()})
        axes.set(title="Greedy decoding, one client", ylabel="tokens/s")
        save(folder / "groups.png")
    if loads:
        axes = subplots(1)
        for server, points in loads.items():
            means = {clients: np.mean(rounds, 0) for clients, rounds in points.items()}
            axes.plot(*zip(*means.values(), strict=True), marker="o", label=server)
            for clients, mean in means.items():
                axes.annotate(f" {clients}", mean)
        axes.set(title="As clients rise", xlabel="output tokens/s, prompts included", ylabel="ms a token, for a client")
        axes.legend(fontsize=8)
        save(folder / "load.png")
