"""Trains GPT-2 three times, from the same weights on the same batches, and compares the loss curves.

    python dev/compare/loss_curve.py --shard train.bin --out curves    # writes loss_curve.json and loss_curve.png
    python dev/compare/loss_curve.py --out curves                      # only reports and plots again

The three are train_gpt, and transformers in BF16 autocast and in TF32. The last is the yardstick: train_gpt must stay
as close to it as BF16 autocast does, or within 1%.
"""

import argparse
import copy
import json
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.nn import functional
from transformers import GPT2Config, GPT2LMHeadModel

OURS, BF16, TF32 = "train_gpt", "PyTorch BF16", "PyTorch TF32"
BETAS, WEIGHT_DECAY, CLIP = (0.9, 0.95), 0.1, 1.0


def mix_bits(value: int) -> int:
    value = (value + 0x9E3779B97F4A7C15) % 2**64
    value = (value ^ value >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    value = (value ^ value >> 27) * 0x94D049BB133111EB % 2**64
    return value ^ value >> 31


def shuffled_row(index: int, rows: int) -> int:
    """The row that train_gpt takes as its `index`-th with seed 0, as in Dataset::shuffled_rows."""
    epoch, value = divmod(index, rows)
    key, half = mix_bits(mix_bits(0) + epoch), max(3, ((rows - 1).bit_length() + 1) // 2)
    while True:
        for turn in range(6):
            high, low = divmod(value, 2**half)
            value = low << half | (high ^ mix_bits(key ^ (low << 3 | turn))) % 2**half
        if value < rows:
            return value


def read_batches(args: argparse.Namespace) -> torch.Tensor:
    """[steps, batch, seq + 1]"""
    wide = np.fromfile(args.shard, "<i4", 1)[0] == 20240801
    tokens = np.memmap(args.shard, "<u4" if wide else "<u2", "r", 1024)
    rows = (len(tokens) - 1) // args.seq
    starts = np.array([shuffled_row(index, rows) for index in range(args.steps * args.batch)]) * args.seq
    batches = tokens[starts[:, None] + np.arange(args.seq + 1)].astype(np.int64)
    return torch.from_numpy(batches).view(args.steps, args.batch, -1).to(args.device)


def run_ours(model: Any, args: argparse.Namespace) -> list[dict[str, float]]:
    flags = f"--device {args.device} --precision bf16 -b {args.batch} -t {args.seq} -x {args.steps} -v 0 --seed 0"
    flags += f" -l {args.lr} -u {args.steps // 4} -c {WEIGHT_DECAY} --clip {CLIP} --beta1 {BETAS[0]} --beta2 {BETAS[1]}"
    with tempfile.TemporaryDirectory() as folder:
        model.save_pretrained(folder)
        command = [args.binary.resolve(), "--model", folder, "--train", args.shard, *flags.split()]
        log = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    return [json.loads(line) for line in log.splitlines()]


def run_pytorch(start: Any, batches: torch.Tensor, rates: list[float], autocast: bool) -> list[float]:
    model = copy.deepcopy(start)
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": WEIGHT_DECAY},
        {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, betas=BETAS, fused=True)

    # A head of 50,257 rows misses the fast matmuls, so it is padded with rows that get no probability.
    padding = -model.config.vocab_size % 128
    bias = functional.pad(torch.zeros(model.config.vocab_size, device=batches.device), (0, padding), value=-1e4)
    losses = []
    for batch, rate in zip(batches, rates, strict=True):
        with torch.autocast(batches.device.type, torch.bfloat16, enabled=autocast):
            x = model.transformer(batch[:, :-1], use_cache=False).last_hidden_state.flatten(0, 1)
            logits = functional.linear(x, functional.pad(model.lm_head.weight, (0, 0, 0, padding)), bias)
        loss = functional.cross_entropy(logits.float(), batch[:, 1:].flatten())
        del logits
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), CLIP)
        for group in optimizer.param_groups:
            group["lr"] = rate
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.detach())
    return [float(loss) for loss in losses]


def measure(args: argparse.Namespace, path: Path) -> None:
    torch.manual_seed(0)
    torch.backends.cuda.matmul.allow_tf32 = True
    shape = {"n_layer": args.layers, "n_embd": args.width, "n_head": args.width // 64, "vocab_size": args.vocab}
    no_dropout = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
    config = GPT2Config(n_positions=args.seq, activation_function="gelu_pytorch_tanh", **shape, **no_dropout)
    with torch.device(args.device):
        model = GPT2LMHeadModel(config)
    batches = read_batches(args)
    log = run_ours(model, args)
    curves = {OURS: [step["loss"] for step in log]}
    for name in (BF16, TF32):
        began = time.monotonic()
        curves[name] = run_pytorch(model, batches, [step["lr"] for step in log], autocast=name == BF16)
        print(f"{name}: {time.monotonic() - began:.0f} s", file=sys.stderr)
        path.write_text(json.dumps(curves))


def deviation(curves: dict[str, list[float]], name: str) -> np.ndarray:
    """From the TF32 run, in percent."""
    return 100 * (np.array(curves[name]) / curves[TF32] - 1)


def plot(curves: dict[str, list[float]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 5.5), layout="constrained")
    above, below = figure.subplots(2, sharex=True, height_ratios=(2, 1))
    steps = np.arange(len(curves[OURS])) + 1
    for name, color, width in ((TF32, "0.75", 4), (BF16, "tab:orange", 1), (OURS, "tab:blue", 1)):
        above.plot(steps, curves[name], color=color, linewidth=width, label=name)
        below.plot(steps, deviation(curves, name), color=color, linewidth=1)
    above.set(ylabel="training loss")
    above.legend()
    below.set(xlabel="step", ylabel="difference from TF32, %")
    figure.savefig(path, dpi=110)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--shard", type=Path, help="an llm.c token shard")
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--binary", type=Path, default=Path(__file__).parents[2] / "train_gpt")
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--no-plot", action="store_true")
    defaults = {"steps": 200, "batch": 32, "seq": 1024, "layers": 12, "width": 768, "vocab": 50257, "lr": 6e-4}
    for name, default in defaults.items():
        parser.add_argument(f"--{name}", type=type(default), default=default, help=f"default: {default}")
    args = parser.parse_args()

    path = args.out / "loss_curve.json"
    if args.shard:
        args.out.mkdir(parents=True, exist_ok=True)
        measure(args, path)
    curves = json.loads(path.read_text())
    apart = {name: np.abs(deviation(curves, name)) for name in (OURS, BF16)}
    for name, percent in apart.items():
        print(
            f"{name}: last loss {curves[name][-1]:.4f}; from TF32 by {percent[0]:.4f}% at the first step, "
            f"{percent.mean():.3f}% on average, {percent.max():.3f}% at most"
        )
    if not args.no_plot:
        plot(curves, path.with_suffix(".png"))
    return int(not apart[OURS].max() <= max(apart[BF16].max(), 1))


if __name__ == "__main__":
    sys.exit(main())
