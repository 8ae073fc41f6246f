"""Times a training step of GPT-2 124M on the CPU, in train_gpt and in PyTorch, on the same cores.

PyTorch runs transformers' GPT-2 in FP32 with SDPA, fused GELU, no dropout, clipping and fused AdamW.
Other arguments go to train_gpt, such as `--recompute none`. Prints one JSON line.
"""

import argparse
import json
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from transformers import GPT2Config, GPT2LMHeadModel

BINARY = Path(__file__).resolve().parents[2] / "train_gpt"
VOCAB = 50257


def our_speeds(args: argparse.Namespace, flags: list[str], tokens: np.ndarray) -> list[float]:
    with tempfile.TemporaryDirectory() as folder:
        data, out = Path(folder, "tokens.npy"), Path(folder, "run")
        np.save(data, tokens.astype("<u2").ravel())
        shape = f"-b {args.batch} -t {args.seq} -d {args.batch * args.seq} -x {args.steps} -m 1".split()
        files = ["--train", str(data), "--val", str(data), "--out", str(out)]
        subprocess.run(
            [BINARY, "--model", "gpt2-124m", "--device", "cpu", "--optimizer", "adamw", *files, *shape, *flags],
            check=True,
        )
        log = map(json.loads, (out / "log.jsonl").read_text().splitlines())
        return [line["tokens_per_s"] for line in log if "tokens_per_s" in line]


def pytorch_speeds(args: argparse.Namespace, tokens: np.ndarray) -> list[float]:
    config = GPT2Config(activation_function="gelu_pytorch_tanh", resid_pdrop=0, embd_pdrop=0, attn_pdrop=0)
    model = GPT2LMHeadModel(config).train()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)

    def loss_of(rows: torch.Tensor) -> torch.Tensor:
        logits = model(rows[:, :-1], use_cache=False).logits
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), rows[:, 1:].flatten())

    forward = torch.compile(loss_of) if args.compile else loss_of
    speeds = []
    for rows in torch.from_numpy(tokens):
        start = time.perf_counter()
        forward(rows).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        speeds.append(args.batch * args.seq / (time.perf_counter() - start))
    return speeds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--seq", type=int, default=1024)
    parser.add_argument("--steps", type=int, default=4, help="the first one warms up and is not counted")
    parser.add_argument("--compile", action="store_true", help="run PyTorch under torch.compile")
    args, flags = parser.parse_known_args()

    tokens = np.random.default_rng(0).integers(VOCAB, size=(args.steps, args.batch, args.seq + 1))
    ours = statistics.median(our_speeds(args, flags, tokens)[1:])
    theirs = statistics.median(pytorch_speeds(args, tokens)[1:])
    result = {"train_gpt_tokens_per_s": ours, "pytorch_tokens_per_s": theirs, "ratio": ours / theirs}
    print(json.dumps({"threads": torch.get_num_threads()} | {key: round(value, 2) for key, value in result.items()}))


if __name__ == "__main__":
    main()
