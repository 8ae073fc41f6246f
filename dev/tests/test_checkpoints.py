"""Runs that are stopped, killed and resumed, and the folder that they live in."""

import json
import os
import random
import resource
import shutil
import signal
import subprocess
import time
import zlib
from contextlib import contextmanager

import pytest
from conftest import ROOT, attempt, command_line, read_log, refusal, train_gpt, write_shard
from small_runs import SEQ, checkpoint, column, cut_short, files, small_run, timeless, tokens, weights, write_config
from text_tools import write_lines, write_tokenizer

# With a level rate, a step does not depend on how long the run is.
ENDLESS = "-k constant -u 0 -x 1000000"


@contextmanager
def running(*arguments):
    with subprocess.Popen(command_line(*arguments), stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            process.kill()


def await_step(process):
    assert any(line.startswith("step ") for line in process.stderr)


def saved_steps(out):
    return sorted(int(path.name[5:]) for path in out.glob("checkpoints/step_*"))


def first_half(tmp_path, device="cpu", *more):
    return cut_short(tmp_path, [*small_run(tmp_path, device), "-x 10 -n 5", *more])


@pytest.mark.parametrize("plan", ["-b 4", "--offload --bucket-mib 0.05"])
def test_resuming_changes_no_bit(tmp_path, device, plan):
    flags, out = first_half(tmp_path, device, plan, "-v 5")
    with (out / "log.jsonl").open("a") as log:
        log.write('{"step":11,"lo')
    train_gpt(*flags)
    assert weights(out) == weights(tmp_path / "whole")
    assert timeless(out) == timeless(tmp_path / "whole")
    assert column(out, "seconds") == sorted(column(out, "seconds"))


def test_resume_takes_what_is_not_given_from_the_checkpoint(tmp_path):
    _, out = first_half(tmp_path, "cpu", "-l 0.002 -k linear --seed 3")
    train_gpt(*small_run(tmp_path)[:4], "--device cpu -v 0 --resume --out", out)
    assert weights(out) == weights(tmp_path / "whole")


def test_a_dated_chat_template_resumes_on_another_day(tmp_path):
    template = (
        "{{ strftime_now('%A %d %b %Y') }}{% for m in messages %}"
        "{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>' }}{% endfor %}"
    )
    tokenizer = write_tokenizer(tmp_path / "tokenizer", "qwen", chat_template=template)
    chats = [[{"role": "user", "content": f"{n}?"}, {"role": "assistant", "content": f"{n}!"}] for n in range(8)]
    path = write_lines(tmp_path / "chats.jsonl", [{"messages": chat} for chat in chats])
    flags = ["--device cpu --model tiny -t 64 -d 64 -x 10 -n 5 --tokenizer", tokenizer, "--train", path]
    # These time zones are 26 hours apart.
    today, tomorrow = (os.environ | {"TZ": zone} for zone in ("WEST+12", "EAST-14"))
    resume, out = cut_short(tmp_path, flags, env=today)
    train_gpt(*resume, env=tomorrow)
    train_gpt(*flags, "--out", tmp_path / "later", env=tomorrow)
    assert weights(out) == weights(tmp_path / "whole") != weights(tmp_path / "later")

    (tokenizer / "chat_template.jinja").write_text("a" + template)
    assert "other data" in refusal(*resume)


def test_a_stopped_run_exports_its_model_and_still_goes_on(tmp_path):
    flags, out = first_half(tmp_path)
    for model in (out, f"{out}/model", f"{out}/model/", checkpoint(out, 5)):
        assert "--resume, and --steps" in refusal("sample", "--model", model)
    train_gpt(*flags, "-x 5")
    assert f"its model is {out}/model" in refusal("sample", "--model", out)
    assert weights(out) != weights(tmp_path / "whole")
    train_gpt(*flags)
    assert weights(out) == weights(tmp_path / "whole")


def test_a_run_may_not_write_into_its_data_folder(tmp_path):
    (tmp_path / "my docs").mkdir()
    (tmp_path / "my docs/a.txt").write_text("Some text.")
    flags = ["--device cpu --model tiny --optimizer adamw -x 1 --train", "my docs/", "--out"]
    for out in ("my docs", "my docs/runs/first", tmp_path / "my docs/run"):
        assert "lies in the data folder" in refusal(*flags, out, cwd=tmp_path)
    train_gpt(*flags, "my docs 2", cwd=tmp_path)


def test_one_command_line_starts_a_run_and_leaves_a_finished_one_as_it_is(tmp_path):
    flags = [*small_run(tmp_path), "-x 3 --resume --out", tmp_path / "run"]
    train_gpt(*flags)
    before = files(tmp_path / "run")
    train_gpt(*flags)
    assert before.items() <= files(tmp_path / "run").items()
    (tmp_path / "run/model/README.md").write_text("mine")
    shorter = weights(tmp_path / "run")
    train_gpt(*flags, "-x 5")
    assert weights(tmp_path / "run") != shorter and (tmp_path / "run/model/README.md").read_text() == "mine"
    assert column(tmp_path / "run", "step") == [1, 2, 3, 4, 5]
    assert "already past step 3" in refusal(*flags)


def test_random_kills_end_in_the_same_bits(tmp_path, device):
    flags, out = [*small_run(tmp_path, device), ENDLESS, f"-d {2 * SEQ}"], tmp_path / "run"
    chance = random.Random(0)
    for _ in range(100 if device == "cpu" else 5):
        with running(*flags, "-n 1 --keep 2 --resume --out", out) as process:
            if device == "cuda" or chance.random() < 0.75:
                await_step(process)
            time.sleep(chance.uniform(0, 0.04))
            assert process.poll() is None, process.stderr.read()

    steps = f"-x {max(saved_steps(out), default=0) + 3}"
    train_gpt(*flags, steps, "--resume --out", out)
    train_gpt(*flags, steps, "--out", tmp_path / "whole")
    assert weights(out) == weights(tmp_path / "whole")
    assert timeless(out) == timeless(tmp_path / "whole")
    assert not list(out.rglob(".*"))


@pytest.mark.parametrize(("stop", "ranks"), [(signal.SIGTERM, 1), (signal.SIGINT, 1), (signal.SIGTERM, 2)])
def test_a_signal_finishes_the_step_and_saves(tmp_path, stop, ranks):
    flags, out = [*small_run(tmp_path), ENDLESS, f"--ranks {ranks}"], tmp_path / "run"
    with running(*flags, "--out", out) as process:
        await_step(process)
        process.send_signal(stop)
        assert "continue with --resume" in process.stderr.read()
        assert process.wait() == 0
    last = read_log(out)[-1]["step"]
    assert saved_steps(out) == [last]

    train_gpt(*flags, f"-x {last + 2} --resume --out", out)
    train_gpt(*flags, f"-x {last + 2} --out", tmp_path / "whole")
    assert weights(out) == weights(tmp_path / "whole")


def test_ctrl_c_saves_even_if_it_ends_the_reader_of_the_progress(tmp_path):
    with running(*small_run(tmp_path), ENDLESS, "-n 0 -v 1 --out", tmp_path / "run") as process:
        await_step(process)
        process.stderr.close()
        process.send_signal(signal.SIGINT)
        assert process.wait() == 0
    assert saved_steps(tmp_path / "run") == [read_log(tmp_path / "run")[-1]["step"]]


def test_a_full_disk_spares_the_checkpoint_before(tmp_path):
    flags, out = first_half(tmp_path)
    # Python ignores the signal for too large a file, and so the write fails as it would for lack of space.
    limit = {"restore_signals": False, "preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (50000, 50000))}
    assert "checkpoint was not saved" in refusal(*flags, "-n 1 --keep 1", **limit)
    assert list((out / "checkpoints").iterdir()) == [checkpoint(out, 5)]
    train_gpt(*flags)
    assert weights(out) == weights(tmp_path / "whole")


def test_damage_is_named_and_refused(tmp_path):
    flags, out = first_half(tmp_path)
    chance = random.Random(0)
    for path, whole in files(checkpoint(out, 5)).items():
        flips = [0, 14, len(whole) - 1, *(chance.randrange(len(whole)) for _ in range(3))]
        flipped = [whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in flips]
        for damaged in [*flipped, whole[:-1], whole[: len(whole) // 2], b"", None]:
            path.unlink() if damaged is None else path.write_bytes(damaged)
            assert f"{path} is damaged" in refusal(*flags)
        path.write_bytes(whole)
    assert len(read_log(out)) == 10


def test_a_later_format_is_refused(tmp_path):
    flags, out = first_half(tmp_path)
    path = checkpoint(out, 5) / "checkpoint.json"
    rest = path.read_text().split(",", 1)[1].replace('"version": 2', '"version": 3')
    path.write_text(f'{{"crc32": "{zlib.crc32(rest.encode()):08x}",{rest}')
    assert "format version 3" in refusal(*flags)


def test_another_run_is_refused_by_its_difference(tmp_path):
    flags, out = first_half(tmp_path)
    before = files(out)
    assert "n_layer is 4, not 3" in refusal(*flags, "--model", write_config(tmp_path / "other.json", n_layer=3))
    assert "--seq 32, not 16" in refusal(*flags, "-t 16")
    assert "--step-tokens 224, not 64" in refusal(*flags, "-d 64")
    assert "--seed 0, not 1" in refusal(*flags, "--seed 1")
    write_shard(tmp_path / "train.bin", tokens(64 * SEQ + 1, seed=1))
    assert "other data" in refusal(*flags)
    assert files(out) == before


def test_nothing_is_overwritten(tmp_path):
    flags, run, bare = [*small_run(tmp_path), "-x 2"], tmp_path / "run", tmp_path / "bare"
    train_gpt(*flags, "--out", run)
    train_gpt(*flags, "-n 0 --out", bare)
    before = files(tmp_path)
    assert "pass --resume" in refusal(*flags, "--out", run)
    assert "no checkpoint to resume from" in refusal(*flags, "--resume --out", bare)
    assert "is a file" in refusal(*flags, "--out", tmp_path / "train.bin")
    for out in [run, run / "model", run / "model/../model/"]:
        assert "the model that this run starts from" in refusal(*flags, "--model", run / "model", "--resume --out", out)
    assert files(tmp_path) == before


def test_two_runs_cannot_share_a_folder(tmp_path):
    flags = [*small_run(tmp_path), ENDLESS, "--resume --out", tmp_path / "run"]
    with running(*flags) as process:
        await_step(process)
        assert "another train_gpt is running" in attempt(*flags, timeout=20).stderr


@pytest.mark.parametrize("version", [1, 2])
def test_every_released_format_still_resumes(tmp_path, version):
    """A release saved each fixture after step 3 of 6, and its log has all six. Never write one again. The second is
    of Muon in FP8, and went on in FP32."""
    fixture = ROOT / f"dev/tests/checkpoint_v{version}"
    out = shutil.copytree(fixture, tmp_path / "run")
    config = tmp_path / "config.json"
    config.write_text(json.dumps(json.loads((checkpoint(out, 3) / "checkpoint.json").read_text())["config"]))
    shard = write_shard(tmp_path / "train.bin", [n * n // 3 % 16 for n in range(161)])
    result = train_gpt("--model", config, "--train", shard, "--device cpu -v 0 --resume --out", out)
    assert "step 4/6" in result.stderr and "step 3/6" not in result.stderr
    assert column(out) == pytest.approx(column(fixture), rel=1e-5)
