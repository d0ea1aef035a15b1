"""The default mix of a draft model and a lookup, against each drafter alone and none. Writes drafters.json.

    python bench/drafters.py smollm-fp8 --prompts spec_bench.jsonl --output results

Every setting has its own engine, and they take turns a step at a time. Decoding is timed from the first token on, so it
includes a draft model's reading of the prompt. The engines start knowing nothing, and keep what they learn.
"""

import argparse
from itertools import islice
from pathlib import Path

from figures import describe_machine
from lanes import WORKLOADS, Lane, prompts_of, race

from fp8spec import LLM, SamplingParams
from fp8spec.microbench.results import write_results
from fp8spec.utils.arithmetic import ceil_div

SETTINGS = {
    "plain": {"method": "none"},
    "default": {},
    "model alone": {"lookup": False},
    "suffix alone": {"method": "suffix"},
    "n-grams alone": {"method": "ngram"},
}


def compare(lanes: dict[str, Lane]) -> dict[str, object]:
    plain = lanes["plain"]
    whole = {name: lane.seconds + lane.prefill_seconds for name, lane in lanes.items()}
    return {
        "tokens": plain.tokens,
        "plain_tokens_per_s": plain.tokens / plain.seconds,
        "speed_over_plain": {
            name: lane.tokens / lane.seconds / (plain.tokens / plain.seconds) for name, lane in lanes.items()
        },
        "first_token_over_plain": {name: lane.prefill_seconds / plain.prefill_seconds for name, lane in lanes.items()},
        "whole_over_plain": {name: whole["plain"] / seconds for name, seconds in whole.items()},
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path, help="a checkpoint with a draft folder")
    parser.add_argument("--prompts", type=Path, required=True)
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--settings", nargs="+", choices=list(SETTINGS)[1:], default=list(SETTINGS)[1:])
    parser.add_argument("--clients", type=int, nargs="+", choices=range(1, 65), default=[1], metavar="1..64")
    parser.add_argument("--count", type=int, default=6, help="prompts for each measurement, at the least")
    parser.add_argument("--skip", type=int, default=0, help="prompts to pass over at the start of each workload")
    parser.add_argument("--longest", type=int, default=400, help="characters; longer chat prompts are passed over")
    parser.add_argument("--tokens", type=int, default=128)
    parser.add_argument("--temperature", type=float, default=0.0)
    parser.add_argument("--top-p", type=float, default=1.0)
    args = parser.parse_args()
    params = SamplingParams(temperature=args.temperature, top_p=args.top_p, seed=0, max_tokens=args.tokens)
    common = {"max_model_len": 2048, "max_num_seqs": max(args.clients), "enable_prefix_caching": False}
    names = "plain", *args.settings
    engines = {name: LLM(args.model, speculative_config=SETTINGS[name], **common).engine for name in names}
    race(engines, [[list(range(100, 132))]], SamplingParams(max_tokens=1))  # first touches of memory
    report = {"version": 1, "machine": describe_machine(), "runs": []}
    for workload in args.workloads:
        prompts = islice(prompts_of(workload, args.prompts, engines["plain"], args.longest), args.skip, None)
        for clients in args.clients:
            batches = [list(islice(prompts, clients)) for _ in range(ceil_div(args.count, clients))]
            lanes = race(engines, batches, params)
            report["runs"].append({"workload": workload, "clients": clients} | compare(lanes))
            print(report["runs"][-1], flush=True)
    args.output.mkdir(parents=True, exist_ok=True)
    write_results(args.output / "drafters.json", report)


if __name__ == "__main__":
    main()
