"""Times GPT-2 124M and its layers on the GPU beside PyTorch, and prints two Markdown tables.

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
STEPS = 6
LAYERS = """head 65536 768 50257 0  mlp 65536 768 0
            attention 64 12 1024 64  attention 64 6 1024 128  attention 2 12 32768 64"""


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


def compare_steps(with_pytorch: bool) -> None:
    print("| Trainer | Tokens/s | GiB | Seconds to the end of step 1 |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        tokens = Path(folder, "tokens.npy")
        np.save(tokens, np.random.default_rng(0).integers(50257, size=STEPS * 2**19 + 1, dtype="<u2"))
        flags = f"--model gpt2-124m --device cuda -b 64 -t 1024 -d 524288 -x {STEPS} -v 0".split()
        ours = [str(ROOT / "train_gpt"), "--train", str(tokens), *flags]
        print_steps("train_gpt", ours)
        for mode in "none", "block":
            print_steps(f"train_gpt `--recompute {mode}`", [*ours, "--recompute", mode])
    if with_pytorch:
        print_steps("PyTorch, compiled", [*PYTORCH, "step", "--steps", str(STEPS)])


def compare_layers(with_pytorch: bool) -> None:
    ours = subprocess.check_output([ROOT / "build/bench", *LAYERS.split()], text=True)
    lines = subprocess.check_output([*PYTORCH, "layers"], text=True).splitlines() if with_pytorch else []
    theirs = {line["name"]: f"{line['ms']:.3f} | {line['gib']:.2f}" for line in map(json.loads, lines)}
    print("\n| Layer | ms | Extra GiB | PyTorch ms | PyTorch GiB |\n|---|---|---|---|---|")
    for name, ms, gib in re.findall(r"(.+?) +([\d.]+) ms ([\d.]+) GiB", ours):
        print(f"| {name} | {ms} | {gib} | {theirs.get(name, '|')} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--no-pytorch", dest="with_pytorch", action="store_false")
    with_pytorch = parser.parse_args().with_pytorch
    compare_steps(with_pytorch)
    compare_layers(with_pytorch)
