"""Muon against PyTorch, and with ranks, offload and checkpoints."""

import json
import re
import shutil

import pytest
import torch
from conftest import refusal, train_gpt, write_shard
from safetensors.torch import load_file
from small_runs import ROUNDING, SEQ, VOCAB, checkpoint, column, small_run, tokens, weights
from transformers import AutoModelForCausalLM, GPT2Config, Qwen3Config

POLYNOMIALS = [(7.5598, -20.8383, 14.7170), (4.0953, -3.3128, 0.6866), (3.5965, -2.7605, 0.5630)]
POLYNOMIALS += [(2.5207, -1.8038, 0.4084)]
STEPS, ROWS = 4, 8

# Between them: square, tall and wide matrices, q, k and v stored together and apart, and a tied head and an untied.
CONFIGS = {
    "qwen3": Qwen3Config(
        vocab_size=VOCAB,
        hidden_size=64,
        intermediate_size=168,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        head_dim=16,
    ),
    "gpt2": GPT2Config(
        vocab_size=VOCAB, n_positions=SEQ, n_embd=64, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0
    ),
}


def polynomials(values):
    for linear, cubic, quintic in POLYNOMIALS:
        values = linear * values + cubic * values**3 + quintic * values**5
    return values


def test_the_polynomials_take_singular_values_close_to_one():
    values = polynomials(torch.linspace(0.003, 1.02, 100_000, dtype=torch.float64))
    assert values.min() > 0.77
    assert values.max() < 1.23


def muon_step(weight, gradient, mean, lr, momentum, weight_decay):
    """On a matrix [outputs, inputs], through its singular values."""
    mean.lerp_(gradient, 1 - momentum)
    left, values, right = torch.linalg.svd(gradient.lerp(mean, momentum), full_matrices=False)
    direction = left * polynomials(values / values.norm()) @ right
    weight.mul_(1 - lr * weight_decay).sub_(lr * max(1, weight.shape[0] / weight.shape[1]) ** 0.5 * direction)


def projections(name, tensor):
    """Views of the matrices in one of a block's tensors. GPT-2 stores them transposed."""
    return tensor.T.chunk(3 if "c_attn" in name else 1) if ".c_" in name else [tensor]


def train_in_pytorch(model, rows, recipe):
    named = dict(model.named_parameters())
    means = {name: torch.zeros_like(p) for name, p in named.items() if p.dim() == 2 and re.search(r"\.\d+\.", name)}
    groups = []
    for name, parameter in named.items():
        is_head = parameter is model.lm_head.weight or ("wpe" in name and model.config.tie_word_embeddings)
        rate = recipe["vector_rate" if parameter.dim() == 1 else "head_rate" if is_head else "embedding_rate"]
        if name not in means:
            groups.append({"params": [parameter], "lr": recipe["lr"] * rate})
    adamw = torch.optim.AdamW(groups, betas=(recipe["beta1"], recipe["beta2"]), eps=1e-10, weight_decay=0)

    losses = []
    for step in range(1, STEPS + 1):
        model.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(rows[:, :-1]).logits.flatten(0, 1), rows[:, 1:].flatten())
        loss.backward()
        assert torch.nn.utils.clip_grad_norm_(model.parameters(), recipe["clip"]) > recipe["clip"]
        adamw.step()
        momentum = recipe["momentum"] - 0.1 * (1 - step / 300)
        for name, mean in means.items():
            tensors = (named[name].data, named[name].grad, mean)
            for views in zip(*(projections(name, tensor) for tensor in tensors), strict=True):
                muon_step(*views, recipe["lr"], momentum, recipe["weight_decay"])
        losses.append(loss.item())
    return losses


@pytest.mark.parametrize("family", CONFIGS)
def test_matches_pytorch(tmp_path, device, family):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(CONFIGS[family]).eval()
    model.save_pretrained(tmp_path / "start")
    text = tokens(ROWS * SEQ + 1)  # every step takes all the rows, so their order does not matter
    train_gpt(
        *(
            "--model",
            tmp_path / "start",
            "--train",
            write_shard(tmp_path / "train.bin", text),
            "--out",
            tmp_path / "run",
        ),
        f"--device {device} --optimizer muon -t {SEQ} -b {ROWS} -x {STEPS} -v 0",
        "--lr 0.002 --schedule constant --warmup 0 --weight-decay 2 --clip 0.25",
    )
    recipe = json.loads((checkpoint(tmp_path / "run", STEPS) / "checkpoint.json").read_text())["recipe"]
    losses = train_in_pytorch(model.double(), torch.tensor(text).unfold(0, SEQ + 1, SEQ), recipe)
    assert column(tmp_path / "run") == pytest.approx(losses, rel=ROUNDING[device])

    # Orthogonalising magnifies a gradient's faintest directions, and with them its rounding, a few hundred times.
    allowed = {"cpu": 1e-3, "cuda": 0.25}[device]
    start, ours = (load_file(tmp_path / folder / "model.safetensors") for folder in ("start", "run/model"))
    for name, expected in model.named_parameters():
        if "c_attn.bias" not in name:  # the keys' bias has no true gradient, so AdamW follows its rounding
            assert (ours[name] - expected).norm() < allowed * (expected - start[name]).norm(), name


def muon_run(tmp_path, device):
    return [*small_run(tmp_path, device), "--optimizer muon -x 4 --clip 0.25 --lr 0.003"]


@pytest.mark.parametrize(
    "plan",
    ["--ranks 3 -b 2 --bucket-mib 0.01", "--offload -b 3", "--ranks 2 -b 1 --offload --sum-on host"],
)
def test_matches_one_rank_and_resumes_on_it(tmp_path, device, plan):
    flags = [*muon_run(tmp_path, device), "-n 2"]
    train_gpt(*flags, "--out", tmp_path / "plain")
    train_gpt(*flags, plan, "--out", tmp_path / "other")
    assert column(tmp_path / "other") == pytest.approx(column(tmp_path / "plain"), rel=ROUNDING[device])

    shutil.rmtree(checkpoint(tmp_path / "other", 4))
    train_gpt(*flags, "--resume --out", tmp_path / "other")
    assert column(tmp_path / "other") == pytest.approx(column(tmp_path / "plain"), rel=ROUNDING[device])


def test_resumes_to_the_same_bits_with_no_variance_for_the_matrices(tmp_path, device):
    flags = [*muon_run(tmp_path, device), "-n 2 --out", tmp_path / "run"]
    train_gpt(*flags)
    unbroken = weights(tmp_path / "run")
    shutil.rmtree(checkpoint(tmp_path / "run", 4))
    shutil.rmtree(tmp_path / "run/model")
    assert "was trained with --optimizer muon, not adamw" in refusal(*flags, "--resume --optimizer adamw")
    train_gpt(*flags, "--resume")
    assert weights(tmp_path / "run") == unbroken

    means, variances = (
        load_file(checkpoint(tmp_path / "run", 4) / f"{kind}.safetensors") for kind in ("mean", "variance")
    )
    assert means.keys() - variances.keys() == {
        f"blocks.{layer}.{name}.weight" for layer in range(4) for name in ("qkv", "out", "up", "down")
    }


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--model qwen3-160m", "muon"),
        ("--model qwen3-160m --lr 6e-4", "adamw"),
        ("--model gpt2-1.5b", "adamw"),
    ],
)
def test_is_the_default_for_a_small_new_model_unless_a_rate_is_given(monkeypatch, flags, expected):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    plans = {choice: train_gpt(flags, f"--dry-run --optimizer {choice}").stdout for choice in ("adamw", "muon")}
    assert train_gpt(flags, "--dry-run").stdout == plans[expected]
    assert plans["adamw"] != plans["muon"]


def test_the_defaults_learn_faster_than_adamws_and_fine_tune_gently(tmp_path):
    flags = [*small_run(tmp_path), "-x 40 -n 0"]
    for optimizer in ("adamw", "muon"):
        train_gpt(*flags, f"--optimizer {optimizer} --out", tmp_path / optimizer)
    last = {optimizer: sum(column(tmp_path / optimizer)[-5:]) / 5 for optimizer in ("adamw", "muon")}
    assert last["muon"] < last["adamw"] - 0.3

    def distance_tuned(optimizer):
        out = tmp_path / f"tuned with {optimizer}"
        train_gpt(*flags, "--model", tmp_path / "adamw/model", f"-x 10 --optimizer {optimizer} --out", out)
        before, after = (load_file(folder / "model/model.safetensors") for folder in (tmp_path / "adamw", out))
        return sum((after[name] - before[name]).square().sum() for name in before).sqrt()

    assert 0.2 < distance_tuned("muon") / distance_tuned("adamw") < 2


@pytest.mark.parametrize("plan", ["-b 2", "--ranks 2 -b 1"])
def test_short_steps_train_on_the_first_quarter_of_four_times_the_rows(tmp_path, device, plan):
    """Eight rows are one short step, whose loss is then that of their starts as rows of their own."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(CONFIGS["qwen3"], dtype=torch.float32).eval()
    model.lm_head.weight.data *= 10  # so that tokens differ in their losses
    model.save_pretrained(tmp_path / "start")
    text = tokens(8 * 512 + 1)
    flags = ["--model", tmp_path / "start", "--train", write_shard(tmp_path / "train.bin", text), f"--device {device}"]
    train_gpt(*flags, plan, "-t 512 -d 1024 -x 2 -v 0 -n 0 --short-steps 1 --out", tmp_path / "run")

    starts = torch.tensor(text).unfold(0, 128 + 1, 512)
    expected = torch.nn.functional.cross_entropy(model(starts[:, :-1]).logits.flatten(0, 1), starts[:, 1:].flatten())
    assert column(tmp_path / "run")[0] == pytest.approx(expected.item(), rel=ROUNDING[device])
    assert column(tmp_path / "run", "targets") == [1024, 1024]
    assert "a --seq that 512 divides" in refusal(*flags, "-t 256 --short-steps 1")
