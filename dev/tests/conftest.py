"""Helpers for tests that drive the real binary. Import them with `from conftest import ...`.

A test that takes the `device` fixture runs once on `cpu` and once on `cuda`, and skips the latter without a GPU.
"""

import functools
import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).resolve().parents[2]
BINARY = Path(os.environ.get("TRAIN_GPT", ROOT / "train_gpt"))


def command_line(*arguments):
    """Strings that start with a dash are split at spaces, so that "-b 2 -t 8" is four arguments."""
    words = [str(BINARY)]
    for argument in arguments:
        is_flags = isinstance(argument, str) and argument.startswith("-")
        words += argument.split() if is_flags else [str(argument)]
    return words


def attempt(*arguments, timeout=300, **options):
    """Runs train_gpt, whatever comes of it. `options` are those of subprocess.run."""
    line = command_line(*arguments)
    return subprocess.run(line, capture_output=True, text=True, timeout=timeout, check=False, **options)


def train_gpt(*arguments, **options):
    """Runs train_gpt, which must succeed."""
    result = attempt(*arguments, **options)
    assert result.returncode == 0, result.stderr
    return result


def refusal(*arguments, **options):
    """Runs train_gpt, which must fail with one line of error, and returns that line."""
    result = attempt(*arguments, **options)
    assert result.returncode == 1, f"status {result.returncode}: {result.stderr}"
    lines = result.stderr.splitlines()
    assert [line for line in lines if line.startswith("error: ")] == lines[-1:], result.stderr
    return lines[-1]


def evaluate(*arguments, **options):
    """The JSON line that `train_gpt eval` prints."""
    return json.loads(train_gpt("eval", *arguments, **options).stdout)


def write_shard(path, tokens, wide=False):
    """An llm.c token shard: 16 bits a token, or 32 if wide."""
    header = np.zeros(256, "<i4")
    header[:3] = (20240801, 7, len(tokens)) if wide else (20240520, 1, len(tokens))
    path.write_bytes(header.tobytes() + np.asarray(tokens, "<u4" if wide else "<u2").tobytes())
    return path


def read_log(out, having="loss"):
    """The lines of a run's log that have a field: by default its steps, or with "val_loss" its validations."""
    lines = [json.loads(line) for line in (out / "log.jsonl").read_text().splitlines()]
    return [line for line in lines if having in line]


@functools.cache
def has_cuda():
    return "no GPU" not in train_gpt("--version").stdout


@pytest.fixture
def cuda():
    if not has_cuda():
        pytest.skip("no GPU")
    return "cuda"


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    return request.getfixturevalue("cuda") if request.param == "cuda" else "cpu"
