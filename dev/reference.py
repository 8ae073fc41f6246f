"""Writes what test_gpt compares with: the results of transformers' own classes on a small model of each family.

    python dev/reference.py build/reference

Each case gets a folder with
    model/          the starting weights
    gradients/      the first batch's gradients, saved as if they were weights
    trained/        the weights after every batch has been a step of AdamW
    reference.json  the recipe, the batches, the losses, and how far BF16 autocast is from all of these
"""

import copy
import json
import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

VOCAB, ROWS, LENGTH, STEPS = 150, 2, 160, 10

# The large epsilon keeps rounding errors in gradients near zero from becoming whole steps. The clip bites.
RECIPE = {"lr": 0.002, "beta1": 0.9, "beta2": 0.95, "epsilon": 1e-3, "weight_decay": 0.1, "clip": 0.5}

LLAMA3_ROPE = {"rope_type": "llama3", "low_freq_factor": 1.0, "high_freq_factor": 4.0, "rope_theta": 5e5}
SCALED = {"factor": 4.0, "original_max_position_embeddings": 64}


def shape(width: int, hidden: int, heads: int, kv_heads: int) -> dict[str, int]:
    return {
        "hidden_size": width,
        "intermediate_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
    }


CASES: dict[str, dict[str, Any]] = {
    "gpt2": {"n_embd": 128, "n_inner": 128, "n_head": 2, "attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0},
    "llama": {**shape(64, 128, 4, 2), "head_dim": 64, "rope_parameters": LLAMA3_ROPE | SCALED},
    "qwen2": {
        **shape(96, 104, 6, 2),
        "tie_word_embeddings": True,
        "rope_parameters": {"rope_type": "yarn", "rope_theta": 1e4} | SCALED,
    },
    "qwen3": {**shape(64, 128, 2, 1), "head_dim": 128, "tie_word_embeddings": True},
}


@dataclass
class Run:
    token_losses: Tensor  # of the first batch, as the gradients are
    gradients: dict[str, Tensor]
    losses: Tensor
    trained: dict[str, Tensor]


def make_model(family: str, **changes: Any) -> Any:
    """Gains and biases are random too, and attention is far from uniform, so that no mistake hides."""
    common = {"vocab_size": VOCAB, "num_hidden_layers": 2, "max_position_embeddings": 256}
    config = AutoConfig.for_model(family, bos_token_id=0, eos_token_id=0, **common | CASES[family] | changes)
    model = AutoModelForCausalLM.from_config(config)
    for name, parameter in model.named_parameters():
        is_gain = parameter.ndim == 1 and name.endswith("weight")
        torch.nn.init.normal_(parameter, mean=float(is_gain), std=config.hidden_size**-0.5)
    return model


def make_batches() -> tuple[Tensor, Tensor]:
    """Inputs and targets, [steps, rows, length]. Some tokens are common. Every other batch has masked prompts."""
    frequencies = 1 / torch.arange(1, VOCAB + 1)
    tokens = torch.multinomial(frequencies, STEPS * ROWS * (LENGTH + 1), replacement=True).view(STEPS, ROWS, -1)
    inputs, targets = tokens[..., :-1], tokens[..., 1:].clone()
    targets[::2, 0, :21] = targets[::2, 1, 100:130] = -1
    return inputs, targets


def train(start: Any, inputs: Tensor, targets: Tensor, autocast: bool) -> Run:
    model = copy.deepcopy(start)
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": RECIPE["weight_decay"]},
        {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, RECIPE["lr"], (RECIPE["beta1"], RECIPE["beta2"]), RECIPE["epsilon"])
    losses = torch.zeros(STEPS)
    for step in range(STEPS):
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            logits = model(inputs[step]).logits.float()
        each = torch.nn.functional.cross_entropy(
            logits.flatten(0, 1), targets[step].flatten(), ignore_index=-1, reduction="none"
        )
        loss = each.sum() / (targets[step] >= 0).sum()
        optimizer.zero_grad()
        loss.backward()
        if step == 0:
            token_losses = each.detach()
            gradients = {name: p.grad.clone() for name, p in model.named_parameters()}
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), RECIPE["clip"])
        assert step > 0 or norm > RECIPE["clip"]
        optimizer.step()
        losses[step] = loss.detach()
    return Run(token_losses, gradients, losses, {name: p.detach() for name, p in model.named_parameters()})


def error(found: Tensor, expected: Tensor) -> float:
    return float((found.double() - expected.double()).norm() / expected.double().norm())


def save_as_weights(start: Any, tensors: dict[str, Tensor], folder: Path) -> None:
    model = copy.deepcopy(start)
    for name, parameter in model.named_parameters():
        parameter.data = tensors[name]
    model.save_pretrained(folder)


def write_case(family: str, folder: Path) -> None:
    torch.manual_seed(0)
    model = make_model(family)
    inputs, targets = make_batches()
    exact, rounded = (train(model, inputs, targets, autocast) for autocast in (False, True))

    errors = {"token losses": error(rounded.token_losses, exact.token_losses)}
    errors["step losses"] = error(rounded.losses, exact.losses)
    for name, start in model.named_parameters():
        errors[f"gradient of {name}"] = error(rounded.gradients[name], exact.gradients[name])
        errors[f"update of {name}"] = error(rounded.trained[name] - start.data, exact.trained[name] - start.data)

    model.save_pretrained(folder / "model")
    save_as_weights(model, exact.gradients, folder / "gradients")
    save_as_weights(model, exact.trained, folder / "trained")
    reference = {
        "recipe": RECIPE,
        "length": LENGTH,
        "inputs": inputs.flatten(1).tolist(),
        "targets": targets.flatten(1).tolist(),
        "token_losses": exact.token_losses.tolist(),
        "step_losses": exact.losses.tolist(),
        "autocast_errors": errors,
    }
    (folder / "reference.json").write_text(json.dumps(reference))


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    for case in CASES:
        write_case(case, Path(sys.argv[1]) / case)
