"""Writes what test_gpt compares with: the results of transformers' own classes on a small model of each family.

    python dev/reference.py build/reference

Each case gets a folder with
    model/                 the starting weights
    gradients.safetensors  their gradients
    trained/               the weights after every batch has been a step of AdamW
    reference.json         the recipe, the batches, the losses, and how far BF16 autocast is from all of these
"""

import copy
import json
import sys
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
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
        **shape(72, 104, 9, 3),
        "head_dim": 32,
        "tie_word_embeddings": True,
        "rope_parameters": {"rope_type": "yarn", "rope_theta": 1e4} | SCALED,
    },
    "qwen3": {**shape(64, 128, 2, 1), "head_dim": 128, "tie_word_embeddings": True},
}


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


def backward(model: Any, inputs: Tensor, targets: Tensor, autocast: bool) -> Tensor:
    """Sets the gradients of the mean loss, and returns each token's loss."""
    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        logits = model(inputs).logits.float()
    losses = torch.nn.functional.cross_entropy(
        logits.flatten(0, 1), targets.flatten(), ignore_index=-1, reduction="none"
    )
    model.zero_grad()
    (losses.sum() / (targets >= 0).sum()).backward()
    return losses.detach()


def gradients_of(model: Any, inputs: Tensor, targets: Tensor, autocast: bool) -> dict[str, Tensor]:
    """A matrix's on the first batch, as [outputs, inputs], and a vector's on every batch, one after another.

    A vector is too short for one batch to measure its rounding error, which varies threefold between batches.
    """
    gradients: dict[str, list[Tensor]] = {name: [] for name, _ in model.named_parameters()}
    for step in range(STEPS):
        backward(model, inputs[step], targets[step], autocast)
        for name, parameter in model.named_parameters():
            if step == 0 or parameter.ndim == 1:
                gradients[name].append(parameter.grad.t() if name.startswith("transformer.h.") else parameter.grad)
    return {name: torch.cat(parts).flatten() for name, parts in gradients.items()}


def train(start: Any, inputs: Tensor, targets: Tensor, autocast: bool) -> tuple[Any, dict[str, Tensor]]:
    """The trained model, and everything that is compared."""
    model = copy.deepcopy(start)
    results = {"token losses": backward(model, inputs[0], targets[0], autocast), "step losses": torch.zeros(STEPS)}
    results |= {f"gradient of {name}": g for name, g in gradients_of(model, inputs, targets, autocast).items()}
    betas = RECIPE["beta1"], RECIPE["beta2"]
    optimizer = torch.optim.AdamW(decay_groups(model, RECIPE["weight_decay"]), RECIPE["lr"], betas, RECIPE["epsilon"])
    for step in range(STEPS):
        losses = backward(model, inputs[step], targets[step], autocast)
        results["step losses"][step] = losses.sum() / (targets[step] >= 0).sum()
        norm = torch.nn.utils.clip_grad_norm_(model.parameters(), RECIPE["clip"])
        assert step > 0 or norm > RECIPE["clip"]
        optimizer.step()
    results |= {f"update of {name}": model.get_parameter(name).data - p.data for name, p in start.named_parameters()}
    return model, results


def decay_groups(model: Any, weight_decay: float) -> list[dict[str, Any]]:
    return [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": weight_decay},
        {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0.0},
    ]


def error(found: Tensor, expected: Tensor) -> float:
    return float((found.double() - expected.double()).norm() / expected.double().norm())


def write_case(family: str, folder: Path) -> None:
    torch.manual_seed(0)
    model = make_model(family)
    inputs, targets = make_batches()
    trained, exact = train(model, inputs, targets, autocast=False)
    _, rounded = train(model, inputs, targets, autocast=True)

    model.save_pretrained(folder / "model")
    trained.save_pretrained(folder / "trained")
    save_file({name: exact[name] for name in exact if name.startswith("gradient")}, folder / "gradients.safetensors")
    reference = {
        "recipe": RECIPE,
        "length": LENGTH,
        "inputs": inputs.flatten(1).tolist(),
        "targets": targets.flatten(1).tolist(),
        "token_losses": exact["token losses"].tolist(),
        "step_losses": exact["step losses"].tolist(),
        "autocast_errors": {name: error(rounded[name], exact[name]) for name in exact},
    }
    (folder / "reference.json").write_text(json.dumps(reference))


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    for case in CASES:
        write_case(case, Path(sys.argv[1]) / case)
