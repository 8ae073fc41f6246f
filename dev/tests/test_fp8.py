"""--precision fp8 through the real binary. The CPU emulates its rounding."""

import json
import re
import shutil
import zlib

import numpy as np
import pytest
from conftest import attempt, evaluate, read_log, refusal, train_gpt, write_shard
from safetensors.numpy import load_file, save_file
from small_runs import (
    SEQ,
    VOCAB,
    checkpoint,
    column,
    cut_short,
    small_run,
    state,
    timeless,
    tokens,
    weights,
    write_config,
)
from text_tools import published

FP8, BF16 = "--precision fp8", "--precision bf16"


@pytest.fixture
def device(device):
    if device == "cuda" and "has no FP8" in attempt("--model tiny --dry-run", FP8).stderr:
        pytest.skip("this GPU has no FP8")
    return device


def run_of(family, folder, device):
    flags = small_run(folder, device)
    if family != "gpt2":
        shape = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 4, "num_key_value_heads": 2}
        common = {"model_type": family, "vocab_size": VOCAB, "max_position_embeddings": SEQ, "num_hidden_layers": 3}
        (folder / "config.json").write_text(json.dumps(common | shape | {"head_dim": 32, "eos_token_id": 0}))
    return flags


def fp8_state(out, step):
    return json.loads((checkpoint(out, step) / "checkpoint.json").read_text()).get("fp8")


@pytest.mark.parametrize("optimizer", ["adamw", "muon"])
@pytest.mark.parametrize("family", ["gpt2", "llama", "qwen2", "qwen3"])
def test_learns_as_bf16_does(tmp_path, device, family, optimizer):
    for name in ("bf16", "fp8"):
        flags = f"-x 60 -n 0 --optimizer {optimizer} --precision {name} --out"
        train_gpt(*run_of(family, tmp_path, device), flags, tmp_path / name)
    found, expected = column(tmp_path / "fp8"), column(tmp_path / "bf16")
    assert found != expected
    assert expected[-1] < expected[0] / 2
    assert np.mean(found[-10:]) == pytest.approx(np.mean(expected[-10:]), abs=0.03)
    assert not read_log(tmp_path / "fp8", "skipped")


@pytest.mark.parametrize(
    "plan",
    [
        "--recompute none",
        "--recompute block --head-tile 48 --mlp-tile 128",
        "--ranks 3 -b 3 --bucket-mib 0.03",
        "--ranks 2 -b 2 --offload --sum-on host",
        "--offload -b 3",
    ],
)
def test_every_plan_rounds_alike(tmp_path, device, plan):
    """With shared scales, two plans are far closer to each other than either is to BF16. A first step's scales depend
    on its first micro-batch, so all go on from one checkpoint. Every MLP tile has 64 rows or more, since fewer run
    other kernels on a GPU."""
    resume, out = cut_short(tmp_path, [*small_run(tmp_path, device), FP8, f"-x 10 -n 9 -d {16 * SEQ}"])
    for name, flags in [("bf16", BF16), ("other", plan)]:
        train_gpt(*resume, flags, "--out", shutil.copytree(out, tmp_path / name))
    bf16, plain, other = (state(tmp_path / name, 10, "mean") for name in ("bf16", "whole", "other"))
    assert np.linalg.norm(other - plain) < 0.2 * np.linalg.norm(plain - bf16)


@pytest.mark.parametrize("plan", ["-b 4", "--ranks 2 --offload --bucket-mib 0.05"])
def test_resuming_changes_no_bit(tmp_path, device, plan):
    flags, out = cut_short(tmp_path, [*small_run(tmp_path, device), FP8, plan, "-x 10 -n 5"])
    train_gpt(*flags)
    assert weights(out) == weights(tmp_path / "whole")
    assert timeless(out) == timeless(tmp_path / "whole")
    assert fp8_state(out, 10) == fp8_state(tmp_path / "whole", 10)


@pytest.mark.parametrize(("first", "then"), [(BF16, FP8), (FP8, BF16), (FP8, f"{FP8} --ranks 3")])
def test_resumes_in_another_precision_or_on_other_ranks(tmp_path, first, then):
    flags, out = cut_short(tmp_path, [*small_run(tmp_path), first, "-x 10 -n 5"])
    stderr = train_gpt(*flags, then).stderr
    assert column(out) == pytest.approx(column(tmp_path / "whole"), rel=0.01)
    assert ("FP8 moves" in stderr) == (first == BF16)
    assert (fp8_state(out, 10) is None) == (then == BF16)


def test_a_peak_that_cannot_be_is_refused(tmp_path):
    flags, out = cut_short(tmp_path, [*small_run(tmp_path), FP8, "-x 10 -n 5"])
    path = checkpoint(out, 5) / "checkpoint.json"
    rest = re.sub(r'("peaks": \[\s*)', r"\1-", path.read_text().split(",", 1)[1])
    path.write_text(f'{{"crc32": "{zlib.crc32(rest.encode()):08x}",{rest}')
    assert "damaged (an FP8 value is out of range)" in refusal(*flags)


def test_validation_is_that_of_the_export_and_changes_no_bit(tmp_path, device):
    val = write_shard(tmp_path / "val.bin", tokens(7 * SEQ + 1, seed=1))
    flags = [*small_run(tmp_path, device), FP8, "-x 6 --val", val]
    train_gpt(*flags, "--out", tmp_path / "plain")
    train_gpt(*flags, "-v 2 --out", tmp_path / "watched")
    assert weights(tmp_path / "watched") == weights(tmp_path / "plain")
    scores = evaluate("--model", tmp_path / "plain/model", "--val", val, f"--device {device} -b 7", FP8)
    assert scores["loss"] == read_log(tmp_path / "watched", "val_loss")[-1]["val_loss"]


def test_sampling_stays_in_bf16(tmp_path, device):
    (tmp_path / "text.txt").write_text("one two three " * 500)
    train_gpt(
        f"--model tiny -t 32 -b 2 -x 3 --device {device}", FP8, "-i", tmp_path / "text.txt", "-o", tmp_path / "run"
    )
    flags = ["sample", "--model", tmp_path / "run/model", f"--device {device} --prompt one --tokens 20 --seed 1"]
    found, expected = (train_gpt(*flags, precision, errors="replace") for precision in (FP8, BF16))
    assert found.stdout == expected.stdout
    assert "BF16" in found.stderr


def test_a_width_that_fp8_cannot_take_is_refused(tmp_path):
    flags = small_run(tmp_path)
    write_config(tmp_path / "config.json", n_inner=72)
    assert "MLP width is 72: pass --precision bf16" in refusal(*flags, FP8, "--out", tmp_path / "run")
    assert not (tmp_path / "run").exists()


def plant_outlier(model):
    """As in published models, one neuron fires on the first token alone, many thousand times as hard as the rest."""
    tensors = load_file(model / "model.safetensors")
    tensors["transformer.wpe.weight"][0, 0] = 100  # after a norm this is 8, where other tokens' are below 4
    tensors["transformer.h.0.mlp.c_fc.weight"][:, 0] = 0
    tensors["transformer.h.0.mlp.c_fc.weight"][0, 0] = 20_000
    tensors["transformer.h.0.mlp.c_fc.bias"][0] = -5 * 20_000
    save_file(tensors, model / "model.safetensors", {"format": "pt"})


def test_fine_tuning_spares_the_sublayer_with_outliers(tmp_path, device):
    val = write_shard(tmp_path / "val.bin", tokens(64 * SEQ + 1, seed=1))
    flags = [*small_run(tmp_path, device), "--val", val]
    train_gpt(*flags, "-x 100 --optimizer adamw --out", tmp_path / "base")
    flags += ["--model", tmp_path / "base/model", "-x 10 -n 5 -v 10 -l 3e-4"]
    assert "stay in BF16" not in train_gpt(*flags, FP8, "--out", tmp_path / "healthy").stderr

    plant_outlier(tmp_path / "base/model")
    train_gpt(*flags, BF16, "--out", tmp_path / "bf16")
    stderr = train_gpt(*flags, FP8, "--out", tmp_path / "fp8").stderr
    everywhere, left = map(float, re.search(r"loss by (\S+), or by (\S+) .* BF16: MLP 0\n", stderr).groups())
    assert everywhere > 10 * left
    for having in ("loss", "val_loss"):
        found, expected = ([line[having] for line in read_log(tmp_path / name, having)] for name in ("fp8", "bf16"))
        assert found == pytest.approx(expected, abs=0.02)

    resume, out = cut_short(tmp_path, [*flags, FP8, "--ranks 2"])
    train_gpt(*resume)
    assert fp8_state(out, 10)["bf16_sublayers"] == [1]
    assert weights(out) == weights(tmp_path / "whole")


def test_a_step_of_published_gpt2_follows_bf16(tmp_path):
    (tmp_path / "text.txt").write_text(
        "The ferry left late, because a cart of turnips had overturned on the ramp. Nobody aboard seemed to mind. An "
        "old surveyor unrolled his maps across two benches and began to explain, to anyone who would listen, why the "
        "river had moved half a mile east since his youth, and where he expected it to go next. By noon it was raining."
    )
    flags = ["--model", published("openai-community/gpt2", weights=True), "--train", tmp_path / "text.txt"]
    found, expected = (
        train_gpt(*flags, "--device cpu -t 32 -b 2 -x 1 -v 0", each, timeout=900) for each in (FP8, BF16)
    )
    assert re.search(r"stay in BF16: .*the head\n", found.stderr)
    found, expected = json.loads(found.stdout), json.loads(expected.stdout)
    assert found["loss"] == pytest.approx(expected["loss"], abs=0.05)
    assert found["grad_norm"] == pytest.approx(expected["grad_norm"], rel=0.2)
