"""Checks the planner against a real GPU, and prints Markdown tables. Nothing else may be using the card.

  caps    runs under --memory: the plan and its estimate beside the driver's peak and the real speed
  sweep   the planner's choice beside plans made by hand, on three cases
  flat    2,000 steps with validation, samples and checkpoints: host and GPU memory over the run

Further arguments, each a string of flags, replace the usual cases.
A speed is the median after the first step, and with offload after the second.
"""

import argparse
import ctypes
import json
import re
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

import numpy as np

ROOT = Path(__file__).resolve().parents[2]
GIB = 2**30
CAPS = [
    "-e gpt2-124m -d 524288 -x 3",
    "-e gpt2-124m -d 524288 -x 4 --memory 4",
    "-e gpt2-1.5b -d 131072 -x 2",
    "-e gpt2-1.5b -d 131072 -x 3 --memory 12",
    "-e gpt2-124m -t 32768 -d 65536 -x 4 --memory 12",
    "-e qwen3-160m -t 131072 -d 131072 -x 1 --memory 7",
    "-e qwen3-4b -t 4096 -d 4096 -x 2 --memory 12",
]
SWEEPS = [
    "-e gpt2-124m -d 131072 -x 4 --memory 4",
    "-e gpt2-350m -d 65536 -x 3 --memory 16",
    "-e qwen2.5-0.5b -t 2048 -d 32768 -x 3 --memory 12",
]
BATCHES = [64, 32, 16, 8, 4, 2, 1]


class Card:
    """The memory in use on the first GPU, as the driver reports it, beyond what was at the start."""

    def __init__(self) -> None:
        self.nvml, self.handle, self.idle = ctypes.CDLL("libnvidia-ml.so.1"), ctypes.c_void_p(), 0.0
        if self.nvml.nvmlInit_v2() or self.nvml.nvmlDeviceGetHandleByIndex_v2(0, ctypes.byref(self.handle)):
            sys.exit("the driver shows no GPU")
        self.idle = self.used()

    def used(self) -> float:
        total_free_used = (ctypes.c_ulonglong * 3)()
        if self.nvml.nvmlDeviceGetMemoryInfo(self.handle, total_free_used):
            sys.exit("the driver does not report its memory")
        return total_free_used[2] / GIB - self.idle


@dataclass
class Sample:
    gpu: float
    host: float
    steps: int


def resident_gib(process: subprocess.Popen) -> float:
    found = re.search(r"VmRSS:\s+(\d+)", Path(f"/proc/{process.pid}/status").read_text())
    return int(found[1]) / 2**20 if found else 0


def steps_in(log: Path) -> list[dict]:
    lines = log.read_text().split("\n")[:-1] if log.exists() else []
    return [json.loads(line) for line in lines if "tokens_per_s" in line]


class Trials:
    def __init__(self, folder: Path) -> None:
        self.folder, self.card, self.tokens = folder, Card(), folder / "tokens.npy"
        np.save(self.tokens, np.random.default_rng(0).integers(256, size=2**22, dtype="<u2"))

    def command(self, flags: str) -> list[str]:
        common = f"--device cuda --optimizer adamw -v 0 --train {self.tokens}"
        return [str(ROOT / "train_gpt"), *common.split(), *flags.split()]

    def plan(self, flags: str) -> dict[str, str]:
        """The dry run's table by row, which is empty if nothing fits."""
        table = subprocess.run([*self.command(flags), "--dry-run"], capture_output=True, text=True, check=False).stdout
        return dict(re.findall(r"^(\S+(?: \S+)?)  +(.*)$", table, re.MULTILINE))

    def watch(self, flags: str, log: Path) -> list[Sample]:
        samples = []
        with (self.folder / "stdout").open("w") as stdout, (self.folder / "stderr").open("w") as stderr:
            process = subprocess.Popen(self.command(flags), stdout=stdout, stderr=stderr)
            while process.poll() is None:
                steps = log.read_bytes().count(b"tokens_per_s") if log.exists() else 0
                samples.append(Sample(self.card.used(), resident_gib(process), steps))
                time.sleep(0.02)
        if process.returncode:
            sys.exit(f"{flags} failed: {(self.folder / 'stderr').read_text()[-500:]}")
        return samples

    def run(self, flags: str) -> float:
        """Prints a row of the table, and returns the speed."""
        plan, log, started = self.plan(flags), self.folder / "stdout", time.perf_counter()
        peak = max(sample.gpu for sample in self.watch(flags, log))
        steps = steps_in(log)
        steady = steps[1 if plan["offload"] == "nothing" else 2 :] or steps[-1:]
        speed = statistics.median(step["tokens_per_s"] for step in steady)
        choices = [plan["micro-batches"].split(" of ")[0], plan["recompute"]]
        choices += [f"tiles of {plan['head tile'].split()[0]} and {plan['MLP tile'].split()[0]}"]
        choices += [] if plan["offload"] == "nothing" else [f"offloads {plan['offload']}"]
        print(
            f"| `{flags}` | {'; '.join(choices)} | {plan['total'].split()[0]} | {peak:.3f} "
            f"| {int(plan['estimate'].split()[0]):,} | {speed:,.0f} | {time.perf_counter() - started:.1f} |",
            flush=True,
        )
        return speed

    def by_hand(self, flags: str) -> list[str]:
        """Each recompute mode at the largest power of two that fits, and with offload where that is below eight."""
        plans = []
        for mode in ["none", "mlp", "block"]:
            best = 0
            for place in ["--no-offload", "--offload --sum-on device"]:
                tried = ThreadPoolExecutor().map(self.plan, [f"{flags} -r {mode} {place} -b {b}" for b in BATCHES])
                batch = max((int(plan["micro-batches"].split()[2]) for plan in tried if plan), default=0)
                if batch > best and best < 8:
                    plans.append(f"-r {mode} {place} -b {batch}")
                    best = batch
        return plans

    def sweep(self, flags: str) -> None:
        chosen = self.run(flags)
        best = max(self.run(f"{flags} {plan}") for plan in self.by_hand(flags))
        print(f"| The planner over the best by hand | | | | | {chosen / best:.3f} | |", flush=True)

    def flat(self) -> None:
        out = self.folder / "run"
        flags = f"-e tiny -t 256 -b 32 -x 2000 -v 50 -s 100 -n 100 --out {out}"
        samples = self.watch(flags, out / "log.jsonl")
        print("| Steps | Most GiB on the GPU | Most GiB on the host |\n|---|---|---|")
        for first in range(0, 2000, 400):
            part = [sample for sample in samples if first < sample.steps < first + 400]
            gpu, host = max(sample.gpu for sample in part), max(sample.host for sample in part)
            print(f"| {first + 1} to {first + 400} | {gpu:.3f} | {host:.3f} |")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("table", choices=["caps", "sweep", "flat"])
    parser.add_argument("flags", nargs=argparse.REMAINDER, help="cases in place of the usual ones")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        trials = Trials(Path(folder))
        if args.table == "flat":
            trials.flat()
            return
        print("| Flags | Plan | GiB planned | Driver's peak | Tokens/s estimated | Measured | Seconds |")
        print("|---|---|---|---|---|---|---|")
        for flags in args.flags or (SWEEPS if args.table == "sweep" else CAPS):
            (trials.sweep if args.table == "sweep" else trials.run)(flags)


if __name__ == "__main__":
    main()
