"""A small GPT-2 and data that it can learn, for the tests of the trainer."""

import json
import shutil

import numpy as np
from conftest import read_log, train_gpt, write_shard
from safetensors.numpy import load_file

VOCAB, SEQ = 100, 32
MODEL = {"model_type": "gpt2", "vocab_size": VOCAB, "n_positions": SEQ, "n_layer": 4, "n_embd": 64, "n_head": 2}
MODEL |= {"bos_token_id": 0, "eos_token_id": 0}

# How far losses may part through rounding alone. In BF16 a weight that rounds the other way moves by 0.4%.
ROUNDING = {"cpu": 2e-5, "cuda": 2e-3}


def tokens(count, seed=0):
    """A walk over all but the last token, which mostly goes up by one."""
    return np.cumsum(np.random.default_rng(seed).choice([1, 1, 1, 2, 7], count)) % (VOCAB - 1)


def write_config(path, **changes):
    path.write_text(json.dumps(MODEL | changes))
    return path


def small_run(folder, device="cpu", rows=64):
    """The flags for AdamW steps of seven rows, which neither two nor three ranks divide."""
    config = write_config(folder / "config.json")
    shard = write_shard(folder / "train.bin", tokens(rows * SEQ + 1))
    return ["--model", config, "--train", shard, f"--device {device} --optimizer adamw -d {7 * SEQ} -v 0"]


def column(out, name="loss"):
    return [line[name] for line in read_log(out)]


def weights(out):
    return (out / "model/model.safetensors").read_bytes()


def checkpoint(out, step):
    return out / f"checkpoints/step_{step:08}"


def state(out, step, kind):
    """One kind of a checkpoint's state, as one vector."""
    tensors = load_file(checkpoint(out, step) / f"{kind}.safetensors")
    return np.concatenate([tensors[name].ravel() for name in sorted(tensors)])


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def timeless(out):
    """Every line of the log, without what depends on the clock."""
    timed = ["seconds", "tokens_per_s", "mfu"]
    return [{key: value for key, value in line.items() if key not in timed} for line in read_log(out, "step")]


def cut_short(tmp_path, flags, **options):
    """Runs ten steps in `whole`, and leaves `run` as if it had died just before its last checkpoint."""
    train_gpt(*flags, "--out", tmp_path / "whole", **options)
    out = shutil.copytree(tmp_path / "whole", tmp_path / "run")
    shutil.rmtree(checkpoint(out, 10))
    shutil.rmtree(out / "model")
    return [*flags, "--resume --out", out], out
