"""How much of the offline engine's throughput is left behind the HTTP layer, with many streams open.

    python bench/http_overhead.py

The model is the tests' tiny one, so that the engine is as cheap as it gets and the HTTP layer shows. Offline and
served rounds alternate, with the same prompts, and must give the same text. The client shares the machine.
"""

import argparse
import asyncio
import json
import random
import statistics
import tempfile
import time

from local_server import local_server, tiny, wire

from fp8spec import LLM, SamplingParams


async def stream(port: int, body: dict) -> bytes:
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    writer.write(wire("/v1/completions", body))
    data = await reader.read()
    writer.close()
    return data


async def served(port: int, prompts: list[list[int]], options: dict) -> list[bytes]:
    return await asyncio.gather(*(stream(port, {"prompt": prompt, "stream": True} | options) for prompt in prompts))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--streams", type=int, default=256)
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--max-stream-delay", help="passed to the server")
    args = parser.parse_args()

    rng, options = random.Random(0), {"temperature": 0, "max_tokens": args.tokens, "ignore_eos": True}
    with tempfile.TemporaryDirectory() as folder:
        model = tiny.write_model(folder, max_position_embeddings=args.tokens + 32)
        engine = {"spec_method": "none", "max_num_seqs": args.streams, "block_size": 32}
        engine["num_gpu_blocks_override"] = args.streams * (args.tokens // 32 + 3)
        llm, rounds = LLM(model, **engine), []
        flags = engine | ({"max_stream_delay": args.max_stream_delay} if args.max_stream_delay else {})
        with local_server(model, flags) as port:
            for _ in range(1 + args.rounds):  # the first warms both up
                prompts = [rng.choices(range(3, tiny.VOCAB), k=32) for _ in range(args.streams)]
                start = time.perf_counter()
                results = llm.generate(prompts, SamplingParams(**options), use_tqdm=False)
                middle = time.perf_counter()
                replies = asyncio.run(served(port, prompts, options))
                end = time.perf_counter()
                chunks = [[json.loads(x[6:]) for x in r.split(b"\n") if x.startswith(b"data: {")] for r in replies]
                texts = ["".join(chunk["choices"][0]["text"] for chunk in reply) for reply in chunks]
                if texts != [result.outputs[0].text for result in results]:
                    raise SystemExit("the served text differs from the offline text")
                rounds.append((middle - start, end - middle, sum(map(len, chunks))))
    total, timed = args.streams * args.tokens, rounds[1:]
    offline, http, chunk_count = map(statistics.median, zip(*timed, strict=True))
    report = {
        "back_end": llm.engine.kernels.name,
        "streams": args.streams,
        "offline_tokens_per_s": round(total / offline),
        "served_tokens_per_s": round(total / http),
        "kept": round(offline / http, 3),
        "kept_by_round": [round(a / b, 3) for a, b, _ in timed],
        "tokens_per_chunk": round(total / chunk_count, 1),
    }
    print(json.dumps(report))


if __name__ == "__main__":
    main()
