"""A small GPT-2 and data that it can learn, for the tests of the trainer."""

import json

import numpy as np
from conftest import read_log, write_shard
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
    """The flags for steps of seven rows, which neither two nor three ranks divide."""
    config = write_config(folder / "config.json")
    shard = write_shard(folder / "train.bin", tokens(rows * SEQ + 1))
    return ["--model", config, "--train", shard, f"--device {device} -d {7 * SEQ} -v 0"]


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
