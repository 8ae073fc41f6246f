"""Writes what test_gpt compares with: the results of transformers' own classes on a small model of each family.

    python dev/reference.py build/reference

Each case gets a folder with
    model/                 the starting weights
    gradients.safetensors  their gradients
    trained/               the weights after every batch has been a step of AdamW
    reference.json         the recipe, the batches, the losses, and how far BF16 and FP8 are from all of these
"""

import contextlib
import copy
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from torch import Tensor
from torch.overrides import TorchFunctionMode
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


def to_fp8(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Rounds with the scale that just fits the tensor, as torchao does."""
    scale = torch.finfo(dtype).max / x.float().abs().max().clamp(min=1e-20)
    return (x.float() * scale).to(dtype).float() / scale


class Fp8Product(torch.autograd.Function):
    """x @ weight, with E4M3 operands and an E5M2 gradient."""

    @staticmethod
    def forward(context: Any, x: Tensor, weight: Tensor) -> Tensor:
        x, weight = to_fp8(x, torch.float8_e4m3fn), to_fp8(weight, torch.float8_e4m3fn)
        context.save_for_backward(x, weight)
        with torch.autocast("cpu", enabled=False):
            return x @ weight

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, Tensor]:
        (x, weight), gradient = context.saved_tensors, to_fp8(gradients[0], torch.float8_e5m2)
        return gradient @ weight.t(), x.flatten(0, -2).t() @ gradient.flatten(0, -2)


class Fp8Layers(TorchFunctionMode):
    """Puts Fp8Product into every linear layer. GPT-2's are calls of addmm."""

    def __torch_function__(self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.nn.functional.linear:
            x, weight, bias = args[0], args[1].t(), args[2]
        elif func is torch.addmm:
            bias, x, weight = args
        else:
            return func(*args, **(kwargs or {}))
        return (Fp8Product.apply(x, weight) + (0 if bias is None else bias)).bfloat16()


def backward(model: Any, inputs: Tensor, targets: Tensor, precision: str) -> Tensor:
    """Sets the gradients of the mean loss, and returns each token's loss."""
    layers = Fp8Layers() if precision == "fp8" else contextlib.nullcontext()
    with torch.autocast("cpu", torch.bfloat16, enabled=precision != "fp32"), layers:
        logits = model(inputs).logits.float()
    losses = torch.nn.functional.cross_entropy(
        logits.flatten(0, 1), targets.flatten(), ignore_index=-1, reduction="none"
    )
    model.zero_grad()
    (losses.sum() / (targets >= 0).sum()).backward()
    return losses.detach()


def gradients_of(model: Any, inputs: Tensor, targets: Tensor, precision: str) -> dict[str, Tensor]:
    """A matrix's on the first batch, as [outputs, inputs], and a vector's on every batch, one after another.

    A vector is too short for one batch to measure its rounding error, which varies threefold between batches.
    """
    gradients: dict[str, list[Tensor]] = {name: [] for name, _ in model.named_parameters()}
    for step in range(STEPS):
        backward(model, inputs[step], targets[step], precision)
        for name, parameter in model.named_parameters():
            if step == 0 or parameter.ndim == 1:
                gradients[name].append(parameter.grad.t() if name.startswith("transformer.h.") else parameter.grad)
    return {name: torch.cat(parts).flatten() for name, parts in gradients.items()}


def train(start: Any, inputs: Tensor, targets: Tensor, precision: str) -> tuple[Any, dict[str, Tensor]]:
    """The trained model, and everything that is compared."""
    model = copy.deepcopy(start)
    results = {"token losses": backward(model, inputs[0], targets[0], precision), "step losses": torch.zeros(STEPS)}
    results |= {f"gradient of {name}": g for name, g in gradients_of(model, inputs, targets, precision).items()}
    betas = RECIPE["beta1"], RECIPE["beta2"]
    optimizer = torch.optim.AdamW(decay_groups(model, RECIPE["weight_decay"]), RECIPE["lr"], betas, RECIPE["epsilon"])
    for step in range(STEPS):
        losses = backward(model, inputs[step], targets[step], precision)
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


def write_case(family: str, folder: Path, **changes: Any) -> None:
    torch.manual_seed(0)
    model = make_model(family, **changes)
    inputs, targets = make_batches()
    trained, exact = train(model, inputs, targets, "fp32")
    rounded = {precision: train(model, inputs, targets, precision)[1] for precision in ("bf16", "fp8")}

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
        "errors": {key: {name: error(found[name], exact[name]) for name in exact} for key, found in rounded.items()},
    }
    (folder / "reference.json").write_text(json.dumps(reference))


if __name__ == "__main__":
    transformers.logging.disable_progress_bar()
    for case in CASES:
        write_case(case, Path(sys.argv[1]) / case)
    write_case("qwen2", Path(sys.argv[1]) / "wider_qwen2", hidden_size=80, intermediate_size=112)  # as FP8 needs
