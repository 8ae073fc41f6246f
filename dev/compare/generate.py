"""Times greedy generation of one stream in `train_gpt sample` and in transformers' `generate`.

Both run random weights from a one-token prompt, in BF16 on a GPU, and neither counts its start-up. Other arguments
go to train_gpt. Prints one JSON line.
"""

import argparse
import json
import subprocess
import tempfile
import time
from pathlib import Path

import torch
from random_models import BINARY, DEVICE, SHAPES, write_model
from transformers import PreTrainedModel

WARM_UP = 16  # tokens


def our_speed(folder: Path, prompt: str, count: int, flags: list[str]) -> float:
    """Times the tokens as they arrive: each is one word."""
    line = [str(BINARY), "sample", "--model", str(folder), "--device", DEVICE, "--prompt", prompt, *flags]
    line += ["--temperature", "0", "--tokens", str(WARM_UP + count)]
    arrivals, seen = [], 0
    with subprocess.Popen(line, stdout=subprocess.PIPE, bufsize=0) as process:
        while process.stdout and (text := process.stdout.read(1 << 16)):
            seen += text.count(b" ")
            if seen >= WARM_UP and b" " in text:
                arrivals.append((seen, time.perf_counter()))
    if process.returncode or len(arrivals) < 2:
        raise SystemExit(f"train_gpt gave {seen} tokens in too few parts to time, and status {process.returncode}")
    return (arrivals[-1][0] - arrivals[0][0]) / (arrivals[-1][1] - arrivals[0][1])


def transformers_speed(model: PreTrainedModel, prompt: list[int], count: int) -> float:
    ids = torch.tensor([prompt], device=DEVICE)
    # cuDNN's attention would plan anew for every length of the cache, which is start-up and not generation.
    torch.backends.cuda.enable_cudnn_sdp(False)
    for tokens in (WARM_UP, count):
        start = time.perf_counter()
        model.eval().generate(ids, do_sample=False, max_new_tokens=tokens, eos_token_id=None).cpu()
    return count / (time.perf_counter() - start)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--shapes", nargs="+", choices=SHAPES, default=["gpt2-124m", "qwen3-0.6b"])
    parser.add_argument("--tokens", type=int, default=256)
    args, flags = parser.parse_known_args()

    result = {}
    for shape in args.shapes:
        with tempfile.TemporaryDirectory() as folder:
            model, tokenizer, words = write_model(shape, Path(folder))
            ours = our_speed(Path(folder), words[0], args.tokens, flags)
        theirs = transformers_speed(model, tokenizer.encode(words[0]).ids, args.tokens)
        speeds = {"train_gpt_tokens_per_s": ours, "transformers_tokens_per_s": theirs, "ratio": ours / theirs}
        result[shape] = {key: round(value, 2) for key, value in speeds.items()}
    print(json.dumps({"device": DEVICE, "tokens": args.tokens} | result))


if __name__ == "__main__":
    main()
