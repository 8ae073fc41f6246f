"""Compares the default recipe with AdamW at several rates, given as many steps as fit in the same time.

    python dev/compare/optimizers.py --rates 1e-3 2e-3 4e-3 --model tiny --train tinyshakespeare.txt

Flags that this script does not know go to train_gpt. It fails unless the default has the lowest validation loss.
"""

import argparse
import json
import math
import statistics
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

TIMED_STEPS = 100
Log = list[dict[str, float]]


def column(log: Log, field: str) -> list[float]:
    return [line[field] for line in log if field in line]


def step_seconds(log: Log) -> float:
    return statistics.median(line["targets"] / line["tokens_per_s"] for line in log if "targets" in line)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--rates", type=float, nargs="+", required=True)
    parser.add_argument("--binary", type=Path, default=Path(__file__).parents[2] / "train_gpt")
    args, flags = parser.parse_known_args()

    def train(*more: object) -> Log:
        command = [args.binary.resolve(), *flags, "--val-every", "1000000000", "--val-batches", "64", *map(str, more)]
        done = subprocess.run(command, capture_output=True, text=True, check=False)
        if done.returncode:
            sys.exit(done.stderr)
        return [json.loads(line) for line in done.stdout.splitlines()]

    default = train()
    seconds = column(default, "seconds")[-1]
    pace = step_seconds(train("--optimizer", "adamw", "--steps", TIMED_STEPS))
    steps = math.ceil((seconds - column(default, "seconds")[0]) / pace)  # the first step also loads the kernels
    with ThreadPoolExecutor(3) as pool:  # these are not timed, so they may share the device
        swept = list(pool.map(lambda rate: train("--optimizer", "adamw", "--steps", steps, "--lr", rate), args.rates))

    losses = [column(log, "val_loss")[-1] for log in (default, *swept)]
    print(f"default: {losses[0]:.4f} after {default[-1]['step']} steps, in {seconds:.2f} s")
    for rate, loss in zip(args.rates, losses[1:], strict=True):
        print(f"AdamW at {rate:g}: {loss:.4f} after {steps} steps")
    return int(min(losses[1:]) <= losses[0])


if __name__ == "__main__":
    sys.exit(main())
