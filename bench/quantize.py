"""Peak resident memory and time of `fp8spec quantize`, on a named model or on generated ones of N and 10 N layers.

    python bench/quantize.py HuggingFaceTB/SmolLM2-1.7B-Instruct
    python bench/quantize.py --layers 2

--draft and --recipe go to the command. Generated layers have the shape of --shape's.
"""

import argparse
import json
import multiprocessing
import os
import platform
import subprocess
import sys
import tempfile
import time
from pathlib import Path

TOKENIZER = "HuggingFaceTB/SmolLM2-135M-Instruct"


def generate(folder: Path, shape: str, layers: int) -> None:
    """Random BF16 weights, a shard for each layer, with a real tokenizer."""
    import torch
    from safetensors.torch import save_file
    from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

    from fp8spec.models.shapes import NAMED

    config = AutoConfig.for_model(**NAMED[shape] | {"num_hidden_layers": layers})
    config.save_pretrained(folder)
    AutoTokenizer.from_pretrained(TOKENIZER).save_pretrained(folder)
    with torch.device("meta"):
        shapes = {name: tensor.shape for name, tensor in AutoModelForCausalLM.from_config(config).named_parameters()}
    files = {name: f"model-{name.split('.')[2] if '.layers.' in name else 'outer'}.safetensors" for name in shapes}
    torch.manual_seed(0)
    for file in dict.fromkeys(files.values()):
        tensors = {name: torch.ones(shapes[name], dtype=torch.bfloat16) for name in shapes if files[name] == file}
        save_file({name: t.normal_(0, 0.02) if t.dim() == 2 else t for name, t in tensors.items()}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


def download(model: str) -> None:
    from fp8spec.models.checkpoint import locate

    locate(model)


def apart(function, *arguments) -> None:
    """In a process of its own, because Linux starts a child's peak at its parent's."""
    process = multiprocessing.Process(target=function, args=arguments)
    process.start()
    process.join()
    if process.exitcode:
        sys.exit(2)


def measure(label: str, model: str, scratch: Path, options: list[str]) -> tuple[float, float]:
    """The command works in one process at a time, so the largest peak among its processes is the command's."""
    command = [sys.executable, "-m", "fp8spec", "quantize", model, "-o", str(scratch / "out"), *options]
    start = time.monotonic()
    _, status, usage = os.wait4(subprocess.Popen(command, stdout=sys.stderr).pid, 0)
    if status:
        sys.exit(2)
    gigabytes, seconds = usage.ru_maxrss * 1024 / 1e9, time.monotonic() - start
    print(f"| {label} | {gigabytes:.2f} | {seconds:.0f} | {usage.ru_utime + usage.ru_stime:.0f} |", flush=True)
    return gigabytes, seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    which = parser.add_mutually_exclusive_group(required=True)
    which.add_argument("model", nargs="?", help="a hub name or a folder")
    which.add_argument("--layers", type=int, help="generate a model of this many layers, and one of ten times as many")
    parser.add_argument("--shape", default="smollm2-1.7b", help="one of the shapes that `serve --dry-run` knows")
    parser.add_argument("--draft")
    parser.add_argument("--recipe")
    args = parser.parse_args()
    options = [word for key in ("draft", "recipe") if (value := vars(args)[key]) for word in (f"--{key}", value)]

    print(f"{platform.machine()}, {len(os.sched_getaffinity(0))} cores\n")
    print("| Model | Peak resident GB | Seconds | CPU seconds |\n| --- | --- | --- | --- |", flush=True)
    for name in filter(None, (args.model, args.draft)):
        apart(download, name)
    results = []
    for layers in [0] if args.model else [args.layers, 10 * args.layers]:
        with tempfile.TemporaryDirectory() as scratch:
            if layers:
                apart(generate, Path(scratch, "model"), args.shape, layers)
            label = args.model or f"{layers} generated layers of {args.shape}"
            results.append(measure(label, args.model or f"{scratch}/model", Path(scratch), options))
    if not args.model:
        memory, seconds = (deep / shallow for shallow, deep in zip(*results, strict=True))
        print(f"\nTen times the layers took {memory:.2f} times the memory, and {seconds:.1f} times as long.")


if __name__ == "__main__":
    main()
