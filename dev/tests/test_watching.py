"""TensorBoard's view of a run, scripts/plot.py and scripts/speedrun.sh."""

import os
import shutil
import subprocess
import sys

import pytest
from conftest import BINARY, ROOT, read_log, train_gpt
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator


def train(out, *flags):
    train_gpt("--model tiny --device cpu -t 16 -b 2 -x 6 -v 3 -n 2 --train", __file__, "--out", out, *flags)


def test_tensorboard_shows_the_log_once_across_a_resume(tmp_path):
    train(tmp_path)
    for checkpoint in sorted((tmp_path / "checkpoints").glob("*[0-9]"))[1:]:  # as if killed after the first
        shutil.rmtree(checkpoint)
    shutil.rmtree(tmp_path / "model")
    train(tmp_path, "--resume --lr 1e-5")
    assert len(list(tmp_path.glob("events.out.tfevents.*"))) == 2

    events = EventAccumulator(str(tmp_path), tensor_size_guidance={"scalars": 0}).Reload()
    for field in ("loss", "lr", "grad_norm", "tokens_per_s", "val_loss"):
        lines = read_log(tmp_path, field)
        assert [event.step for event in events.Tensors(field)] == [line["step"] for line in lines]
        values = [event.tensor_proto.float_val[0] for event in events.Tensors(field)]
        assert values == pytest.approx([line[field] for line in lines], rel=1e-6)


def test_plot_compares_runs(tmp_path):
    train(tmp_path / "first")
    train(tmp_path / "$second$", "--lr 1e-4")
    best = [min(line["val_loss"] for line in read_log(tmp_path / run, "val_loss")) for run in ("first", "$second$")]
    with (tmp_path / "first/log.jsonl").open("a") as log:
        log.write('{"step": 7, "lo')
    line = [sys.executable, ROOT / "scripts/plot.py", "first", "$second$", "--x=seconds", "--out=curves.svg"]
    table = subprocess.run(line, cwd=tmp_path, capture_output=True, text=True, check=True).stdout
    rows = [row.split() for row in table.splitlines()[1:]]
    assert [row[:2] for row in rows] == [["first", "6"], ["$second$", "6"]]
    assert [row[3] for row in rows] == [f"{loss:.4f}" for loss in best]
    assert "val_loss" in (tmp_path / "curves.svg").read_text()


def test_speedrun_goes_from_text_to_a_model_samples_and_a_plot(tmp_path):
    flags = "--model tiny --device cpu -t 32 -b 4 -x 20"
    line = [ROOT / "scripts/speedrun.sh", ROOT / "scripts", tmp_path / "a run", *flags.split()]
    for _ in range(2):  # the second finds it done
        subprocess.run(line, env=os.environ | {"TRAIN_GPT": str(BINARY)}, capture_output=True, check=True)
    losses = [line["loss"] for line in read_log(tmp_path / "a run")]
    assert len(losses) == 20
    assert losses[-1] < losses[0] - 1
    assert (tmp_path / "a run/samples.txt").read_bytes().count(b"--- sample") == 3
    assert (tmp_path / "a run/loss.png").read_bytes().startswith(b"\x89PNG")
