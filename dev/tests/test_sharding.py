"""ZeRO-1 and offload with real ranks, against one rank without either. On a GPU the ranks share the card."""

import json
import re
import shutil
import subprocess

import numpy as np
import pytest
from conftest import ROOT, command_line, read_log, refusal, train_gpt, write_shard
from safetensors.numpy import load_file, save_file
from small_runs import ROUNDING, SEQ, VOCAB, checkpoint, column, small_run, state, tokens, weights, write_config


def assert_follows(out, plain, device):
    assert column(out) == pytest.approx(column(plain), rel=ROUNDING[device])
    assert column(out, "grad_norm") == pytest.approx(column(plain, "grad_norm"), rel=10 * ROUNDING[device])


def assert_plan_matches_plain(tmp_path, device, plan):
    flags = [*small_run(tmp_path, device), "-x 4 -n 1 --keep 4 --clip 0.25"]
    train_gpt(*flags, "--out", tmp_path / "plain")
    train_gpt(*flags, plan, "--out", tmp_path / "other")
    assert min(column(tmp_path / "plain", "grad_norm")) > 0.25
    assert_follows(tmp_path / "other", tmp_path / "plain", device)

    # After one step, the mean is a tenth of the clipped gradient.
    gradient, expected = state(tmp_path / "other", 1, "mean"), state(tmp_path / "plain", 1, "mean")
    assert np.linalg.norm(gradient - expected) < 5 * ROUNDING[device] * np.linalg.norm(expected)
    assert np.linalg.norm(gradient) == pytest.approx(0.025, rel=1e-4)


@pytest.mark.parametrize(
    "plan",
    ["--ranks 3 -b 2 --bucket-mib 0.03", "--ranks 2 -b 1 --bucket-mib 0.03 --offload --sum-on host"],
)
def test_matches_one_rank(tmp_path, device, plan):
    assert_plan_matches_plain(tmp_path, device, plan)


# The largest tensors have 16,384 elements, which is 0.0625 MiB, and a block has 50,048.
@pytest.mark.parametrize(
    "plan",
    [
        *(f"--ranks 2 --bucket-mib {elements / 2**18}" for elements in [16383, 16384, 16385, 50048 - 16, 1000]),
        "--ranks 4 -b 1",
        "--ranks 8",
        "--offload",
        "--offload -b 3 --offload-share 0",
        "--offload -b 3 --offload-share 1 --sum-on host",
        "--ranks 3 --offload --bucket-mib 0.01",
        "--ranks 3 --offload -b 1 --sum-on host",
        "--ranks 3 --offload -b 1 --sum-on device",
    ],
)
def test_more_plans_match_one_rank(tmp_path, plan):
    assert_plan_matches_plain(tmp_path, "cpu", plan)


def test_two_runs_give_the_same_bits(tmp_path, device):
    for name in "ab":
        train_gpt(*small_run(tmp_path, device), "-x 4 --ranks 2 --offload --bucket-mib 0.05 --out", tmp_path / name)
    assert weights(tmp_path / "a") == weights(tmp_path / "b")


def test_reductions_begin_while_backward_runs(tmp_path):
    arguments = command_line(*small_run(tmp_path), "-x 2 --ranks 2 --bucket-mib 0.05")[1:]
    report = subprocess.run([ROOT / "build/overlap", *arguments], capture_output=True, text=True, check=True).stdout
    early, count = map(int, re.search(r"reduce-scatters: .*; (\d+) of (\d+) began before", report).groups())
    assert count - early == 1 < early  # all but the embedding's


def test_each_rank_keeps_its_share_of_the_state(tmp_path):
    def state_bytes(ranks):
        stderr = train_gpt(*small_run(tmp_path), f"-x 1 --ranks {ranks}").stderr
        return int(re.search(r"optimizer's state is ([\d,]+) bytes", stderr)[1].replace(",", ""))

    whole = state_bytes(1)
    assert state_bytes(2) == whole / 2
    assert whole / 3 <= state_bytes(3) < 1.002 * whole / 3


def test_resumes_on_other_ranks_and_with_offload(tmp_path, device):
    flags = [*small_run(tmp_path, device), "-x 6 -n 3"]
    train_gpt(*flags, "--ranks 3 --out", tmp_path / "whole")
    for name, plan in [("two", "--ranks 2"), ("one", "--ranks 1"), ("offload", "--offload"), ("host", "--device cpu")]:
        shutil.copytree(tmp_path / "whole", tmp_path / name)
        shutil.rmtree(checkpoint(tmp_path / name, 6))
        assert "step_00000003" in train_gpt(*flags, plan, "--resume --out", tmp_path / name).stderr
        assert_follows(tmp_path / name, tmp_path / "whole", device)


def test_tokens_are_averaged_over_the_whole_step(tmp_path):
    """Three ranks count 2, 6 and 0 targets, and two micro-batches 2 and 6."""
    chats = tmp_path / "chats.jsonl"
    rows = [{"prompt": "p" * 20, "completion": "a"}, {"prompt": "q" * 20, "completion": "bcdef"}]
    chats.write_text("".join(json.dumps(row) + "\n" for row in rows))
    flags = ["--model", "tiny", "--train", chats, "--device cpu -t 32 -d 64 -x 2 -v 0"]
    train_gpt(*flags, "--out", tmp_path / "plain")
    assert column(tmp_path / "plain", "targets") == [8, 8]
    for name, plan in [("ranks", "--ranks 3"), ("micro", "-b 1")]:
        train_gpt(*flags, plan, "--out", tmp_path / name)
        assert_follows(tmp_path / name, tmp_path / "plain", "cpu")


def poisoned_run(tmp_path, device, bad_rows):
    """Flags for 28 rows, of which `bad_rows` hold the one token whose embedding is not a number."""
    flags = small_run(tmp_path, device, rows=28)
    untied = write_config(tmp_path / "config.json", tie_word_embeddings=False)
    train_gpt(*flags, "--model", untied, "--device cpu -x 1 --out", tmp_path / "start")
    model = tmp_path / "start/model"
    tensors = load_file(model / "model.safetensors")
    tensors["transformer.wte.weight"][VOCAB - 1] = np.nan
    save_file(tensors, model / "model.safetensors", {"format": "pt"})

    data = tokens(28 * SEQ + 1)
    data[np.array(bad_rows) * SEQ + 5] = VOCAB - 1
    write_shard(tmp_path / "train.bin", data)
    return [*flags, "--model", model, "-k constant -u 0"]


def test_every_rank_skips_a_step_that_is_not_finite_on_one(tmp_path, device):
    flags = poisoned_run(tmp_path, device, [11])
    train_gpt(*flags, "--ranks 2 -x 8 -n 1 --keep 8 --out", tmp_path / "run")
    skipped = [line["step"] for line in read_log(tmp_path / "run", "skipped")]
    assert len(skipped) == 2  # once an epoch
    assert all(line["grad_norm"] > 0 for line in read_log(tmp_path / "run") if line["step"] not in skipped)

    # A run that ends on such a step exports the weights of the step before.
    last = skipped[-1]
    for steps in [last - 1, last]:
        train_gpt(*flags, f"--device cpu --ranks 2 --offload -x {steps} --out", tmp_path / str(steps))
    assert weights(tmp_path / str(last)) == weights(tmp_path / str(last - 1))


def test_several_such_steps_stop_the_run_and_spare_its_checkpoints(tmp_path):
    flags = [*poisoned_run(tmp_path, "cpu", [11]), "--ranks 2 -n 1 --keep 1 --resume --out", tmp_path / "run"]
    train_gpt(*flags, "-x 8")
    train_gpt(*flags, "-x 12")
    error = refusal(*flags, "-x 40 -l 1000 -c 1000")
    assert "not finite for 5 steps in a row" in error

    log = read_log(tmp_path / "run")
    assert all("skipped" in line for line in log[-5:])
    assert list((tmp_path / "run/checkpoints").iterdir()) == [checkpoint(tmp_path / "run", log[-6]["step"])]
