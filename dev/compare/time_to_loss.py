"""Trains qwen3-124m from random weights, and reports its loss, its seconds and what the process takes beyond them.

    python dev/compare/time_to_loss.py --corpus corpus --out speedrun    # writes time_to_loss.json and .png
    python dev/compare/time_to_loss.py --out speedrun                    # only reports and plots again

The corpus is a folder with train.bin and val.bin. Each exported model is scored on the first rows of val.bin, and
transformers scores the first model again. Flags that this script does not know go to train_gpt.
"""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

SEQ, STEP_ROWS, VAL_BATCH, CURVE_POINTS = 1024, 20, 32, 6
AGREEMENT = 0.005  # between our loss and transformers'

# Seconds and validation loss on the corpus of docs/performance.md, on an H200.
PEERS = {
    "nanochat": (51.9, 1.905),
    "qwen3-160m with Muon, in PyTorch": (47.6, 1.903),
    "llm.c, GPT-2 124M": (114, 3.752),
}
Run = dict[str, Any]


def train_gpt(args: argparse.Namespace, *flags: object) -> str:
    done = subprocess.run([args.binary.resolve(), *map(str, flags)], capture_output=True, text=True, check=False)
    if done.returncode:
        sys.exit(done.stderr)
    return done.stdout


def validation_flags(args: argparse.Namespace) -> list[object]:
    return ["--val", args.corpus / "val.bin", "--seq", SEQ, "-b", VAL_BATCH, "-m", args.val_rows // VAL_BATCH]


def train(args: argparse.Namespace, precision: str, seed: int, folder: Path, flags: list[str]) -> Run:
    """The first seed validates as it goes, for the plot. The others show what the process alone takes."""
    draws_curve = seed == args.seeds[0]
    began = time.monotonic()
    train_gpt(
        args,
        *("--model", "qwen3-124m", "--train", args.corpus / "train.bin", "--out", folder, "--steps", args.steps),
        *("--optimizer", "muon", "--step-tokens", STEP_ROWS * SEQ, "--short-steps", round(0.3 * args.steps)),
        *("--precision", precision, "--seed", seed, "--recompute", "none", "--checkpoint-every", 0),
        *(("-v", -(-args.steps // CURVE_POINTS), *validation_flags(args)) if draws_curve else ("-v", 0)),
        *flags,
    )
    elapsed = time.monotonic() - began
    log = [json.loads(line) for line in (folder / "log.jsonl").read_text().splitlines()]
    seconds = {line["step"]: line["seconds"] for line in log if "seconds" in line}
    return {
        "precision": precision,
        "seed": seed,
        "tokens": sum(line.get("targets", 0) for line in log),
        "seconds": seconds[args.steps],
        "beyond": None if draws_curve else elapsed - seconds[args.steps],
        "curve": [(seconds[line["step"]], line["val_loss"]) for line in log if "val_loss" in line],
    }


def loss_in_transformers(args: argparse.Namespace, folder: Path) -> float:
    import numpy as np
    import torch
    from transformers import Qwen3ForCausalLM

    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.backends.cuda.matmul.allow_tf32 = True
    model = Qwen3ForCausalLM.from_pretrained(folder).to(device)
    tokens = np.fromfile(args.corpus / "val.bin", "<u2", args.val_rows * SEQ + 1, offset=1024)
    rows = torch.from_numpy(tokens.astype(np.int64)).unfold(0, SEQ + 1, SEQ).to(device)
    losses = []
    with torch.no_grad(), torch.autocast(device, torch.bfloat16):
        for batch in rows.split(VAL_BATCH):
            logits = model(batch[:, :-1], use_cache=False).logits
            losses.append(torch.nn.functional.cross_entropy(logits.flatten(0, 1), batch[:, 1:].flatten()))
    return float(torch.stack(losses).mean())


def measure(args: argparse.Namespace, flags: list[str]) -> list[Run]:
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor() as pool:
        pool.submit(__import__, "transformers.models.qwen3.modeling_qwen3")  # takes seconds, and none of the GPU
        folders = {(p, seed): Path(scratch, f"{p}_{seed}") for seed in args.seeds for p in args.precisions}
        runs = []
        for (precision, seed), folder in folders.items():
            runs.append(train(args, precision, seed, folder, flags))
            print(runs[-1], file=sys.stderr)

        models = [folder / "model" for folder in folders.values()]
        scores = pool.map(lambda model: train_gpt(args, "eval", "--model", model, *validation_flags(args)), models)
        runs[0]["loss in transformers"] = loss_in_transformers(args, models[0])
        return [run | {"loss": json.loads(score)["loss"]} for run, score in zip(runs, scores, strict=True)]


def by_precision(runs: list[Run]) -> dict[str, list[Run]]:
    return {run["precision"]: [other for other in runs if other["precision"] == run["precision"]] for run in runs}


def report(runs: list[Run]) -> None:
    for precision, alike in by_precision(runs).items():
        print(f"{precision}, {alike[0]['tokens']:,} tokens:")
        for name, style in (("loss", ".4f"), ("seconds", ".2f"), ("beyond", ".2f")):
            if values := [run[name] for run in alike if run[name] is not None]:
                print(f"  {name}: {statistics.fmean(values):{style}} from", *(format(x, style) for x in values))
    print(f"transformers: {runs[0]['loss in transformers']:.4f}, where we have {runs[0]['loss']:.4f}")


def plot(runs: list[Run], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7.5, 4), layout="constrained")
    axes = figure.add_subplot(xlabel="seconds of training", ylabel="validation loss")
    for precision, alike in by_precision(runs).items():
        axes.plot(*zip(*alike[0]["curve"], strict=True), marker=".", label=f"train_gpt, {precision.upper()}")
    for (name, point), marker in zip(PEERS.items(), "sD^", strict=True):
        axes.plot(*point, marker, label=name)
    axes.axhline(PEERS["nanochat"][1], color="0.6", linewidth=0.8, linestyle="--", zorder=0)
    axes.set_xlim(left=0)
    axes.legend(loc="center right")
    figure.savefig(path, dpi=110)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter, allow_abbrev=False
    )
    parser.add_argument("--corpus", type=Path)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--binary", type=Path, default=Path(__file__).parents[2] / "train_gpt")
    parser.add_argument("--steps", type=int, default=820)
    parser.add_argument("--val-rows", type=int, default=1792)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--precisions", nargs="+", default=["fp8", "bf16"])
    parser.add_argument("--no-plot", action="store_true")
    args, flags = parser.parse_known_args()

    path = args.out / "time_to_loss.json"
    if args.corpus:
        args.out.mkdir(parents=True, exist_ok=True)
        path.write_text(json.dumps(measure(args, flags)))
    runs = json.loads(path.read_text())
    report(runs)
    if not args.no_plot:
        plot(runs, path.with_suffix(".png"))
    return int(not abs(runs[0]["loss in transformers"] - runs[0]["loss"]) <= AGREEMENT)


if __name__ == "__main__":
    sys.exit(main())
