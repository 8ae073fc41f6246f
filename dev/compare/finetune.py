"""Times fine-tuning on chats of mixed length in train_gpt and in transformers' Trainer.

Speed counts real tokens, without padding, after two warm-up steps. Both train on answers only and keep FP32 master
weights. Trainer has BF16, SDPA and fused AdamW, and is tried with several batch sizes, and once with chats grouped
by length. Other arguments go to train_gpt. Prints one JSON line.
"""

import argparse
import contextlib
import gc
import json
import math
import random
import re
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from random_models import BINARY, DEVICE, SHAPES, write_model
from tokenizers import Tokenizer
from torch.nn.utils.rnn import pad_sequence
from transformers import PreTrainedModel, Trainer, TrainingArguments

WARM_UP = 2  # steps
Chat = list[dict[str, str]]
Example = dict[str, list[int]]


def make_chats(words: list[str], count: int) -> list[Chat]:
    """One to three exchanges with log-normal lengths: about 500 tokens a chat, and at most 2,000."""
    generator = random.Random(0)

    def message(role: str, median: int, most: int) -> dict[str, str]:
        length = min(most, math.ceil(generator.lognormvariate(math.log(median), 0.8)))
        return {"role": role, "content": "".join(generator.choices(words, k=length))}

    def exchange() -> Chat:
        return [message("user", 60, 200), message("assistant", 140, 450)]

    return [[turn for _ in range(generator.randint(1, 3)) for turn in exchange()] for _ in range(count)]


def encode(chat: Chat, tokenizer: Tokenizer) -> Example:
    ids: list[int] = []
    labels: list[int] = []
    for message in chat:
        opening = tokenizer.encode(("\n" if ids else "") + f"<|im_start|>{message['role']}\n").ids
        body = tokenizer.encode(message["content"] + "<|im_end|>").ids
        ids += opening + body
        labels += [-100] * len(opening) + (body if message["role"] == "assistant" else [-100] * len(body))
    return {"input_ids": ids, "labels": labels}


def pad(examples: list[Example]) -> dict[str, torch.Tensor]:
    def column(name: str, filler: int) -> torch.Tensor:
        return pad_sequence([torch.tensor(example[name]) for example in examples], True, filler)

    ids = column("input_ids", -1)
    return {"input_ids": ids.clamp(min=0), "attention_mask": (ids >= 0).long(), "labels": column("labels", -100)}


def our_speed(folder: Path, chats: list[Chat], flags: list[str]) -> float:
    (folder / "chats.jsonl").write_text("".join(json.dumps({"messages": chat}) + "\n" for chat in chats))
    line = [str(BINARY), "--model", str(folder), "--train", str(folder / "chats.jsonl"), "--device", DEVICE, *flags]
    run = subprocess.run([*line, "--val-every", "0"], capture_output=True, text=True, check=False)
    print(run.stderr, end="", file=sys.stderr)
    packing = re.search(r"with (\d+) tokens .* in (\d+) rows of (\d+)", run.stderr.replace(",", ""))
    if run.returncode or not packing:
        raise SystemExit("train_gpt failed")
    tokens, rows, length = map(int, packing.groups())
    speeds = [json.loads(line)["tokens_per_s"] for line in run.stdout.splitlines()][WARM_UP:]
    return statistics.harmonic_mean(speeds) * tokens / (rows * length)


class TimedTrainer(Trainer):
    real_tokens, start = 0, 0.0

    def training_step(self, model: PreTrainedModel, inputs: dict[str, torch.Tensor], *rest: Any) -> torch.Tensor:
        if self.state.global_step == WARM_UP:
            self.start = synchronized_time()
        if self.state.global_step >= WARM_UP:
            self.real_tokens += inputs["attention_mask"].sum()
        return super().training_step(model, inputs, *rest)


def synchronized_time() -> float:
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return time.perf_counter()


def trainer_speed(model: PreTrainedModel, examples: list[Example], batch: int, order: str, folder: str) -> float:
    """One pass over the examples. Zero if the batch does not fit."""
    settings = TrainingArguments(
        folder,
        per_device_train_batch_size=batch,
        train_sampling_strategy=order,
        num_train_epochs=1,
        bf16=DEVICE == "cuda",
        optim="adamw_torch_fused",
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    model.zero_grad()
    gc.collect()  # the last trainer's optimizer
    trainer = TimedTrainer(model, settings, data_collator=pad, train_dataset=examples)
    try:
        with contextlib.redirect_stdout(sys.stderr):
            trainer.train()
        return int(trainer.real_tokens) / (synchronized_time() - trainer.start)
    except torch.OutOfMemoryError:
        return 0
    finally:
        trainer.accelerator.unwrap_model(model, keep_fp32_wrapper=False)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("--shape", choices=SHAPES, default="qwen3-0.6b")
    parser.add_argument("--batches", type=int, nargs="+", default=[8, 16, 24], help="chats in a step of Trainer")
    parser.add_argument("--trainer-chats", type=int, default=192, help="for each batch size")
    parser.add_argument("--step-tokens", default="65536", help="of train_gpt: its default for a large data set")
    args, flags = parser.parse_known_args()

    # cuDNN's attention would plan anew for every padded length, which so short a run could not amortize.
    torch.backends.cuda.enable_cudnn_sdp(False)
    with tempfile.TemporaryDirectory() as folder:
        model, tokenizer, words = write_model(args.shape, Path(folder))
        chats = make_chats(words, 1500)
        ours = our_speed(
            Path(folder), chats, ["--seq", "2048", "--steps", "10", "--step-tokens", args.step_tokens, *flags]
        )
        examples = [encode(chat, tokenizer) for chat in chats[: args.trainer_chats]]
        by_batch = {batch: trainer_speed(model.float(), examples, batch, "random", folder) for batch in args.batches}
        best = max(by_batch, key=by_batch.__getitem__)
        grouped = trainer_speed(model, examples, best, "group_by_length", folder)
    result = {
        "device": DEVICE,
        "mean_chat_tokens": round(statistics.mean(len(example["labels"]) for example in examples)),
        "train_gpt_tokens_per_s": round(ours),
        "trainer_tokens_per_s_by_batch": {batch: round(speed) for batch, speed in by_batch.items()},
        "trainer_tokens_per_s_grouped_by_length": round(grouped),
        "ratio": round(ours / by_batch[best], 2) if by_batch[best] else None,
    }
    print(json.dumps(result))


if __name__ == "__main__":
    main()
