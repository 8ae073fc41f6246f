"""--memory and --dry-run. A dry run plans for a GPU whether or not there is one."""

import json
import re
import shutil

import pytest
from conftest import read_log, refusal, train_gpt
from small_runs import ROUNDING, SEQ, checkpoint, column, small_run, weights, write_config

PARTS = ["weights", "gradients", "optimizer", "activations", "workspace"]


@pytest.fixture
def any_gpu(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")


def dry_run(*flags):
    """The table by row: words for the choices, and numbers for the sizes and the speed."""
    rows = dict(re.findall(r"^(\S+(?: \S+)?)  +(.*)$", train_gpt(*flags, "--dry-run").stdout, re.MULTILINE))
    numbers = {*PARTS, "total", "host", "saving", "estimate"}
    return {name: float(text.split()[0]) if name in numbers else text for name, text in rows.items()}


def plan_line(result):
    return re.search(r"^each rank.*?: (.*)", result.stderr, re.MULTILINE)[1]


def deep_run(folder, device="cpu"):
    """About 27 MiB of weights and state in FP32, and as much again in activations."""
    flags = small_run(folder, device, rows=256)
    return [*flags, "--model", write_config(folder / "deep.json", n_layer=32), f"-d {28 * SEQ}"]


def test_the_table_counts_eighteen_bytes_a_parameter_and_adds_up(any_gpu):
    plan, gib = dry_run("--model gpt2-1.5b"), 1_557_611_200 / 2**30
    assert [plan[part] for part in PARTS[:3]] == pytest.approx([2 * gib, 4 * gib, 12 * gib], rel=1e-3)
    assert plan["total"] == pytest.approx(sum(plan[part] for part in PARTS), abs=0.003)
    assert (plan["recompute"], plan["offload"], plan["host"]) == ("mlp", "nothing", 0)
    assert dry_run("--model gpt2-1.5b --out nowhere")["saving"] == pytest.approx(12 * gib, rel=1e-3)


@pytest.mark.parametrize("ranks", [3, 8, 512])
def test_ranks_divide_the_optimizer_and_the_step(any_gpu, ranks):
    one, many = (dry_run(f"--model gpt2-1.5b -d {1536 * 1024} --ranks {count}") for count in (1, ranks))
    assert many["optimizer"] == pytest.approx(one["optimizer"] / ranks, abs=0.002)
    assert many["weights"] == one["weights"]
    micro_batches, rows = map(int, re.findall(r"\d+", many["micro-batches"])[:2])
    assert micro_batches * rows * ranks == 1536


def test_a_dry_run_opens_neither_weights_nor_data_and_writes_nothing(tmp_path, any_gpu):
    write_config(tmp_path / "config.json")
    for name in ["model.safetensors", "tokenizer.json"]:
        (tmp_path / name).write_text("not yet downloaded")
    result = train_gpt(
        "--model", tmp_path, "--train absent.bin --val absent.txt -s 5 --dry-run --out", tmp_path / "run"
    )
    assert "from its weights" in result.stderr and "activations" in result.stdout
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    "flags, memory",
    [
        ("--model gpt2-124m -d 524288", 4),
        ("--model gpt2-124m -d 524288 --precision fp8", 4),
        ("--model gpt2-124m -t 32768 -d 65536", 12),
        ("--model gpt2-1.5b -d 131072", 12),
        ("--model qwen3-4b -t 4096", 12),
        ("--model llama3.1-8b -t 8192 --ranks 8", 24),
    ],
)
def test_large_runs_fit_small_cards_with_the_same_plan_each_time(any_gpu, flags, memory):
    plan = dry_run(flags, f"--memory {memory}")
    assert 0.8 * memory < plan["total"] <= memory
    assert plan == dry_run(flags, f"--memory {memory}")


def test_pinned_memory_takes_page_tables_on_the_card(any_gpu):
    plain, offloaded = (dry_run("--model qwen3-4b -t 4096 -b 1", flag) for flag in ["--no-offload", "--offload"])
    assert offloaded["workspace"] - plain["workspace"] == pytest.approx(0.064, abs=0.003)  # as an H200's driver shows


def test_more_memory_buys_speed(any_gpu):
    plans = [dry_run(f"--model gpt2-350m -d 131072 --memory {memory}") for memory in (2.5, 5, 16, 100)]
    speeds = [plan["estimate"] for plan in plans]
    assert speeds == sorted(set(speeds))
    assert plans[0]["recompute"].startswith("block") and plans[0]["host"] > 0
    assert (plans[-1]["recompute"], plans[-1]["offload"]) == ("none", "nothing")


@pytest.mark.parametrize("model, weights", [("gpt2-1.5b", 48 * 1600 * 6400), ("qwen3-1.7b", 28 * 2048 * 6144)])
def test_the_estimate_counts_the_projections_that_a_block_repeats(any_gpu, model, weights):
    mlp, block = (1 / dry_run(f"--model {model} -b 16 -r {mode}")["estimate"] for mode in ["mlp", "block"])
    assert block - mlp > 2 * weights / 700e12  # what an H200 sustains


@pytest.mark.parametrize(
    "flag, row, expected",
    [
        ("-b 2", "micro-batches", "64 x 2 rows of 1024 tokens"),
        ("-b 32", "micro-batches", "4 x 32 rows of 1024 tokens"),
        ("-r none", "recompute", "none"),
        ("-r block", "recompute", "block"),
        ("--head-tile 300", "head tile", "300 rows"),
        ("--mlp-tile 700", "MLP tile", "700 rows"),
        ("--no-offload", "offload", "nothing"),
        ("--offload --sum-on device", "offload", "the optimizer"),
        ("--offload --sum-on host", "offload", "the optimizer, and the sum of micro-batches"),
    ],
)
def test_a_flag_is_never_overridden(any_gpu, flag, row, expected):
    plan = dry_run("--model gpt2-124m -d 131072 --memory 4", flag)
    assert plan[row] == expected and plan["total"] <= 4


def test_a_refusal_names_flags_that_fit(any_gpu):
    error = refusal("--model gpt2-1.5b -b 64 -r none --memory 12 --dry-run")
    remedy = re.search(r"room for 12.00 GiB: it fits with (.*) in place", error)[1]
    assert dry_run("--model gpt2-1.5b --memory 12", remedy)["total"] <= 12

    error = refusal("--model llama3.1-8b --memory 8 --dry-run")
    least = float(re.search(r"pass --memory ([\d.]+) or more", error)[1])
    assert dry_run(f"--model llama3.1-8b --memory {least}")["total"] <= least


def test_a_capped_run_takes_what_its_dry_run_says_and_computes_the_same(tmp_path, device):
    flags = [*deep_run(tmp_path, device), "-x 3 -v 3 -m 1 --val", tmp_path / "train.bin"]
    whole = dry_run(*flags)
    memory = whole["total"] - 0.7 * whole["activations"]
    capped = dry_run(*flags, f"--memory {memory}")
    lines = [
        plan_line(train_gpt(*flags, "--out", tmp_path / "whole")),
        plan_line(train_gpt(*flags, f"--memory {memory} --out", tmp_path / "capped")),
    ]
    assert lines[0] != lines[1]
    assert lines[1].startswith(capped["micro-batches"].split(" of ")[0])
    saved = column(tmp_path / "whole", "memory_gib")[0] - column(tmp_path / "capped", "memory_gib")[0]
    assert saved == pytest.approx(whole["total"] - capped["total"], abs=0.001)

    for name in ["loss", "val_loss"]:
        ours, theirs = ([line[name] for line in read_log(tmp_path / run, name)] for run in ["capped", "whole"])
        assert ours == pytest.approx(theirs, rel=ROUNDING[device])


def test_a_resumed_run_keeps_its_plan_while_that_fits_and_no_flag_objects(tmp_path):
    flags = [*deep_run(tmp_path), "-x 4 -n 2 --resume --out"]
    first = plan_line(train_gpt(*flags, tmp_path / "whole", "--memory 0.05"))
    assert "plan" in json.loads((checkpoint(tmp_path / "whole", 2) / "checkpoint.json").read_text())

    def resume(name, *more):
        shutil.copytree(tmp_path / "whole", tmp_path / name)
        shutil.rmtree(checkpoint(tmp_path / name, 4))
        return plan_line(train_gpt(*flags, tmp_path / name, *more))

    for name, more in [("same", ["--memory 0.05"]), ("more", ["--memory 1"]), ("unsaid", [])]:
        assert resume(name, *more) == first
        assert weights(tmp_path / name) == weights(tmp_path / "whole")
    assert first.startswith(dry_run(*flags, tmp_path / "whole")["micro-batches"].split(" of ")[0])

    assert resume("less", "--memory 0.035") != first
    assert column(tmp_path / "less", "memory_gib")[-1] <= 0.035
    assert resume("told", "-b 28").startswith("1 x 28 rows")


def test_evaluation_fits_its_batch_to_the_memory(tmp_path):
    train_gpt(*small_run(tmp_path), "-x 1 --out", tmp_path / "run")
    flags = ["eval", "--model", tmp_path / "run/model", "--device cpu -m 1 --val", tmp_path / "train.bin"]
    whole, capped = (json.loads(train_gpt(*flags, *more).stdout) for more in ([], ["--memory 0.0015"]))
    assert capped == pytest.approx(whole, rel=ROUNDING["cpu"])
    assert "lower --batch" in refusal(*flags, "--memory 0.0015 -b 64")
