"""Times GPT-2 124M and its layers on the GPU beside PyTorch, and prints Markdown tables.

`make bench` builds what this needs and runs it. A step's speed is the median after two warm-up steps.
"""

import argparse
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

ROOT = Path(__file__).resolve().parents[1]
PYTORCH = [sys.executable, str(ROOT / "dev/compare/pytorch_gpu.py")]
STEPS = 5  # three are timed, so that one redone step does not move the median
LAYERS = """head 65536 768 50257 0  mlp 65536 768 0
            attention 64 12 1024 64  attention 64 6 1024 128  attention 2 12 32768 64
            fp8  head 65536 768 50257 2816  mlp 65536 768 0"""
GPT2 = "--model gpt2-124m -b 64 -d 524288"
LARGER = [
    "--model gpt2-1.5b -b 16 -d 131072 --memory 45",
    "--model qwen2.5-0.5b -b 32 -d 524288 --recompute none",
    "--model qwen2.5-1.5b -b 32 -d 524288 --recompute none",
]


def print_steps(name: str, command: list[str]) -> None:
    """`command` prints a JSON line as each step ends."""
    launched = time.perf_counter()
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout
        steps = [json.loads(line) | {"ended": time.perf_counter() - launched} for line in process.stdout]
    if process.returncode:
        sys.exit(f"{name} failed")
    speed = statistics.median(step["tokens_per_s"] for step in steps[2:])
    print(f"| {name} | {speed:,.0f} | {steps[-1]['memory_gib']:.2f} | {steps[0]['ended']:.1f} |", flush=True)


def compare_steps(with_pytorch: bool, with_larger: bool) -> None:
    print("| Trainer | Tokens/s | GiB | Seconds to the end of step 1 |\n|---|---|---|---|")
    runs = [f"{GPT2} --recompute {mode} --precision {p}" for p in ("fp8", "bf16") for mode in ("none", "mlp", "block")]
    runs += [f"{flags} --precision fp8" for flags in LARGER if with_larger]
    with tempfile.TemporaryDirectory() as folder:
        tokens = Path(folder, "tokens.npy")
        np.save(tokens, np.random.default_rng(0).integers(50257, size=STEPS * 2**19 + 1, dtype="<u2"))
        # The rate is as low as early in a real warm-up. At the full one, FP8 would redo some of these first steps.
        common = f"--device cuda --optimizer adamw --lr 1e-5 -t 1024 -x {STEPS} -v 0".split()
        for flags in runs:
            print_steps(f"`{flags}`", [str(ROOT / "train_gpt"), "--train", str(tokens), *common, *flags.split()])
    if with_pytorch:
        print_steps("PyTorch, compiled", [*PYTORCH, "step", "--steps", str(STEPS)])


def compare_layers(with_pytorch: bool) -> None:
    ours = subprocess.check_output([ROOT / "build/bench", *LAYERS.split()], text=True)
    lines = subprocess.check_output([*PYTORCH, "layers"], text=True).splitlines() if with_pytorch else []
    theirs = {line["name"]: f"{line['ms']:.3f} | {line['gib']:.2f}" for line in map(json.loads, lines)}
    print("\n| Layer | ms | Extra GiB | PyTorch ms | PyTorch GiB |\n|---|---|---|---|---|")
    for name, ms, gib in re.findall(r"(.+?) +([\d.]+) ms, floor +[\d.]+ +([\d.]+) GiB", ours):
        print(f"| {name} | {ms} | {gib} | {theirs.get(name.removesuffix(' fp8'), '|')} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-pytorch", dest="with_pytorch", action="store_false")
    parser.add_argument("--larger", action="store_true", help="also time three larger models; needs 100 GiB")
    args = parser.parse_args()
    compare_steps(args.with_pytorch, args.larger)
    compare_layers(args.with_pytorch)
