"""The training loop on one rank: its recipe, its log, and what it refuses."""

import json
import math
import re

import pytest
from conftest import evaluate, read_log, refusal, train_gpt, write_shard
from small_runs import ROUNDING, SEQ, VOCAB, column, files, small_run, tokens, weights, write_config


def test_learns_and_logs(tmp_path, device):
    out, val = tmp_path / "run", write_shard(tmp_path / "val.bin", tokens(16 * SEQ + 1, seed=1))
    result = train_gpt(*small_run(tmp_path, device), "-x 60 -v 25 --val", val, "--out", out)

    steps, validations = read_log(out), read_log(out, "val_loss")
    assert [line["step"] for line in steps] == list(range(1, 61))
    assert {"loss", "lr", "grad_norm", "tokens_per_s", "mfu", "seconds", "memory_gib"} <= set(steps[0])
    assert steps[0]["loss"] == pytest.approx(math.log(VOCAB), rel=0.02)
    assert steps[-1]["seconds"] == pytest.approx(sum(7 * SEQ / line["tokens_per_s"] for line in steps))
    assert [line["step"] for line in validations] == [25, 50, 60]
    assert validations[-1]["val_loss"] < 2.5
    assert result.stdout == "" and re.search(r"step 60/60 \| loss .* tokens/s .* left", result.stderr)

    scores = evaluate("--model", out / "model", "--val", val, "--device", device)
    assert scores["tokens"] == 16 * SEQ
    assert scores["loss"] == pytest.approx(validations[-1]["val_loss"], rel=ROUNDING[device])


def test_validating_sampling_and_saving_change_no_bit(tmp_path, device):
    text = tmp_path / "text.txt"
    text.write_text("the quick brown fox jumps over the lazy dog\n" * 100)
    flags = ["--model", "tiny", "--train", text, "--val", text, f"--device {device} -t 64 -b 2 -d 256 -x 6"]
    train_gpt(*flags, "-v 0 -n 0 --out", tmp_path / "plain")
    train_gpt(*flags, "-v 2 -s 3 -g 80 -n 1 --out", tmp_path / "busy")
    assert column(tmp_path / "busy") == column(tmp_path / "plain")
    assert weights(tmp_path / "busy") == weights(tmp_path / "plain")


def test_the_seed_decides_the_run(tmp_path):
    for name, seed in [("a", 1), ("b", 1), ("c", 2)]:
        train_gpt(*small_run(tmp_path), f"-x 2 --seed {seed} --out", tmp_path / name)
    assert weights(tmp_path / "a") == weights(tmp_path / "b") != weights(tmp_path / "c")


@pytest.mark.parametrize("flags", ["-b 1", "-b 3 -r none", "-r block --head-tile 5 --mlp-tile 33"])
def test_the_plan_changes_only_rounding(tmp_path, flags):
    train_gpt(*small_run(tmp_path), "-x 4 --out", tmp_path / "plain")
    train_gpt(*small_run(tmp_path), flags, "-x 4 --out", tmp_path / "other")
    for name in ["loss", "grad_norm"]:
        assert column(tmp_path / "other", name) == pytest.approx(column(tmp_path / "plain", name), rel=ROUNDING["cpu"])


@pytest.mark.parametrize(
    ("schedule", "left"),
    [
        ("constant", lambda done: 1),
        ("linear", lambda done: 1 - done / 16),
        ("cosine", lambda done: (1 + math.cos(math.pi * done / 16)) / 2),
        ("wsd", lambda done: 1 - math.sqrt(max(0, done - 12) / 4)),
    ],
)
def test_schedules(tmp_path, schedule, left):
    train_gpt(*small_run(tmp_path), f"-d {SEQ} -x 20 -u 4 -l 0.01 -q 0.2 -k {schedule} --out", tmp_path / "run")
    expected = [0.0025, 0.005, 0.0075, 0.01] + [0.002 + 0.008 * left(done) for done in range(16)]
    assert column(tmp_path / "run", "lr") == pytest.approx(expected, rel=1e-6)


def test_follows_pytorch(tmp_path):
    """With accumulation, clipping, and weight decay on matrices alone. Each step sees all the data."""
    torch, transformers = pytest.importorskip("torch"), pytest.importorskip("transformers")
    flags = small_run(tmp_path, rows=7)
    train_gpt(*flags, "-x 1 --out", tmp_path / "start")
    recipe = "-x 5 -b 3 -l 0.003 -k constant -u 0 -c 0.5 --clip 0.5 --bucket-mib 0.02"
    train_gpt(*flags, "--model", tmp_path / "start/model", recipe, "--out", tmp_path / "run")

    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "start/model").eval()
    groups = [{"params": [p], "weight_decay": 0.5 if p.dim() == 2 else 0} for p in model.parameters()]
    optimizer = torch.optim.AdamW(groups, lr=0.003, betas=(0.9, 0.95))
    data = torch.tensor(tokens(7 * SEQ + 1))
    for line in read_log(tmp_path / "run"):
        loss = torch.nn.functional.cross_entropy(model(data[:-1].view(7, SEQ)).logits.flatten(0, 1), data[1:])
        optimizer.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        assert norm > 0.5
        assert (line["loss"], line["grad_norm"]) == pytest.approx((loss.item(), norm.item()), rel=1e-4)


def test_without_out_the_log_goes_to_standard_output(tmp_path):
    flags = small_run(tmp_path)
    before = files(tmp_path)
    lines = train_gpt(*flags, "-x 2", cwd=tmp_path).stdout.splitlines()
    assert [json.loads(line)["step"] for line in lines] == [1, 2]
    assert files(tmp_path) == before


def test_defaults_are_chosen_and_printed(tmp_path):
    text = tmp_path / "text.txt"
    text.write_text("".join(f"{n} and {n + 1} make {2 * n + 1}\n" for n in range(400)))
    scratch = train_gpt("--model", "tiny", "--train", text, "--device cpu --out", tmp_path / "scratch").stderr
    tuned = train_gpt("--model", tmp_path / "scratch/model", "--train", text, "--device cpu --out", tmp_path / "tuned")
    assert "held out" in scratch

    def recipe(stderr):
        return re.search(r"^recipe: (.*)$", stderr, re.MULTILINE)[1]

    assert "--optimizer muon --lr 0.021 " in recipe(scratch)
    assert "--optimizer adamw --lr 0.0001 " in recipe(tuned.stderr)
    validations = read_log(tmp_path / "tuned", "val_loss")
    assert validations[0]["step"] == 0 and validations[-1]["val_loss"] < validations[0]["val_loss"]

    train_gpt("--model", "tiny", "--train", text, recipe(scratch), "--device cpu --out", tmp_path / "spelled")
    assert weights(tmp_path / "spelled") == weights(tmp_path / "scratch")


def test_llmc_spellings_and_a_glob_that_the_shell_expanded(tmp_path):
    shards = [write_shard(tmp_path / f"{n}.bin", tokens(4 * SEQ + 1, n)) for n in range(3)]
    flags = "-b 2 --epochs 2 -v 0 -n 1 -nk 2 -nm 5 -y 1 -r 2 -z 1 -h 0 --device cpu -o"
    train_gpt("-e", write_config(tmp_path / "config.json"), "-i", *shards, flags, tmp_path / "run")
    kept = sorted(path.name[-2:] for path in (tmp_path / "run/checkpoints").iterdir())
    assert kept == ["05", "10", "11", "12"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--batch 0", "--batch cannot be '0'"),
        ("--batch 2x", "--batch cannot be '2x'"),
        ("--lr nan", "--lr cannot be 'nan'"),
        ("--lr -1", "--lr cannot be '-1'"),
        ("--steps 99999999999999999999", "--steps cannot be"),
        ("--schedule cosin", "choose from cosine, linear, constant, wsd"),
        ("--learning-rate 1", "no flag --learning-rate"),
        ("--lr", "lr"),
        ("--steps 2 stray", "'stray' belongs to no flag"),
        ("--steps 2 --epochs 1", "not both"),
        ("--step-tokens 100", "pass --step-tokens 128"),
        ("-b 1000000 -d 32000000", "lower --batch"),
        ("--sum-on host", "needs --offload"),
        ("-ge 2", "llm.c's -ge"),
        ("--model gpt2-125m", "gpt2-124m"),
        ("--val missing.bin", "missing.bin"),
        ("--sample-every 1", "needs a tokenizer"),
        ("--device cuda --precision fp32", "only on the CPU"),
        ("--ranks 2 --val -", "standard input"),
        ("--train - --val -", "cannot both read standard input"),
        ("--optimizer sgd", "choose from adamw"),
    ],
)
def test_bad_flags_are_refused_before_anything_is_written(tmp_path, flags, message):
    assert message in refusal(*small_run(tmp_path), "--out", tmp_path / "run", flags)
    assert not (tmp_path / "run").exists()


def test_missing_flags_are_named():
    assert "--model" in refusal("--train x")
    assert "--train" in refusal("--model tiny")
    assert "--out" in refusal("--model tiny --train x --resume")
    assert "--out is empty" in refusal("--model tiny --train x --out", "")
    assert "--val" in refusal("eval", "--model tiny")
    assert "no weights" in refusal("sample", "--model tiny")
    assert "no command 'evaluate'" in refusal("evaluate")


def test_a_gpu_that_is_not_there_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    assert "--device cpu" in refusal(*small_run(tmp_path, "cuda"))


def test_a_run_that_does_not_fit_is_refused_with_flags_that_would(tmp_path, device):
    flags = [*small_run(tmp_path, device), "--out", tmp_path / "run", "--model"]
    deep = write_config(tmp_path / "deep.json", n_layer=100, n_embd=256)
    error = refusal(*flags, deep, f"-r none -b 100000 -d {100000 * SEQ}")
    assert re.search(r"needs [\d.]+ GiB .* room for [\d.]+ .iB.*: it fits with --batch \d+ ", error)

    vast = write_config(tmp_path / "vast.json", n_layer=400, n_embd=16384, n_head=128)
    assert "a smaller model" in refusal(*flags, vast)
    assert not (tmp_path / "run").exists()
