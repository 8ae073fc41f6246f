"""The PyTorch side of dev/bench.py. Prints one JSON line for each measurement.

`step` trains GPT-2 124M the fastest way that plain PyTorch offers: BF16 autocast with a BF16 residual stream,
torch.compile, cuDNN attention, a padded vocabulary and fused AdamW. `layers` times the untiled head and MLP,
compiled, and cuDNN's attention.
"""

import argparse
import json
import statistics
import time
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel

LAYERS, WIDTH, HEADS, VOCAB = 12, 768, 12, 50304
BATCH, LENGTH, MICRO_BATCHES = 64, 1024, 8
ROWS = BATCH * LENGTH


def new_mlp() -> nn.Module:
    return nn.Sequential(nn.Linear(WIDTH, 4 * WIDTH), nn.GELU("tanh"), nn.Linear(4 * WIDTH, WIDTH))


def head_loss(x: Tensor, weight: Tensor, targets: Tensor) -> Tensor:
    return functional.cross_entropy(functional.linear(x, weight).float(), targets)


def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    """Each is [sequences, length, heads, head size]."""
    q, k, v = (part.transpose(1, 2) for part in (q, k, v))
    return functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2)


class Block(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.qkv = nn.Sequential(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 3 * WIDTH))
        self.out = nn.Linear(WIDTH, WIDTH)
        self.mlp = nn.Sequential(nn.LayerNorm(WIDTH), new_mlp())

    def forward(self, x: Tensor) -> Tensor:
        x = x + self.out(attend(*self.qkv(x).view(BATCH, LENGTH, 3, HEADS, -1).unbind(2)).flatten(2))
        return x + self.mlp(x)


def time_steps(steps: int) -> None:
    tokens, positions, norm = nn.Embedding(VOCAB, WIDTH), nn.Embedding(LENGTH, WIDTH), nn.LayerNorm(WIDTH)
    blocks = nn.Sequential(*(torch.compile(Block()) for _ in range(LAYERS)))
    head = torch.compile(lambda x, targets: head_loss(norm(x).flatten(0, 1), tokens.weight, targets.flatten()))
    parameters = list(nn.ModuleList([tokens, positions, norm, blocks]).cuda().parameters())
    for matrix in (parameter for parameter in parameters if parameter.ndim == 2):
        nn.init.normal_(matrix, std=0.02)
    optimizer = torch.optim.AdamW(parameters, lr=1e-4, fused=True)

    ends = [time.perf_counter()]
    for step in range(steps):
        for inputs, targets in torch.randint(VOCAB, (MICRO_BATCHES, 2, BATCH, LENGTH), device="cuda"):
            with torch.autocast("cuda", torch.bfloat16):
                loss = head(blocks((tokens(inputs) + positions.weight).bfloat16()), targets)
            (loss / MICRO_BATCHES).backward()
        nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        torch.cuda.synchronize()
        if step == 0:
            torch.cuda.reset_peak_memory_stats()
        ends.append(time.perf_counter())
        speed, memory = MICRO_BATCHES * ROWS / (ends[-1] - ends[-2]), torch.cuda.max_memory_allocated() / 2**30
        print(json.dumps({"tokens_per_s": speed, "memory_gib": memory}), flush=True)


def report(name: str, work: Callable[[], object]) -> None:
    """As build/bench does: the median of runs back to back for half a second."""

    def median_ms(repeats: int) -> float:
        marks = [torch.cuda.Event(enable_timing=True) for _ in range(repeats + 1)]
        marks[0].record()
        for mark in marks[1:]:
            work()
            mark.record()
        torch.cuda.synchronize()
        return statistics.median_low(a.elapsed_time(b) for a, b in zip(marks, marks[1:], strict=False))

    repeats = max(3, int(500 / median_ms(3)))
    torch.cuda.reset_peak_memory_stats()
    held, ms = torch.cuda.memory_allocated(), median_ms(repeats)
    print(json.dumps({"name": name, "ms": ms, "gib": (torch.cuda.max_memory_allocated() - held) / 2**30}), flush=True)


def noise(*shape: int, deviation: float = 1) -> Tensor:
    return torch.normal(0, deviation, shape, dtype=torch.bfloat16, device="cuda", requires_grad=True)


def time_attention(sequences: int, heads: int, length: int, size: int) -> None:
    q, k, v, dout = (noise(sequences, length, heads, size) for _ in range(4))
    name, out = f"attention {sequences}x{heads}x{length}x{size}", attend(q, k, v)
    report(f"{name} forward", lambda: attend(q, k, v))
    report(f"{name} backward", lambda: torch.autograd.grad(out, (q, k, v), dout, retain_graph=True))


def time_layers() -> None:
    x, dout, weight = noise(ROWS, WIDTH), noise(ROWS, WIDTH), noise(VOCAB, WIDTH, deviation=0.02)
    targets = torch.randint(VOCAB, (ROWS,), device="cuda")
    head, mlp = torch.compile(head_loss), torch.compile(new_mlp().to("cuda", torch.bfloat16))
    with torch.no_grad():
        report(f"head {ROWS}x{WIDTH}x{VOCAB} without gradients", lambda: head(x, weight, targets))
    report(f"head {ROWS}x{WIDTH}x{VOCAB}", lambda: torch.autograd.grad(head(x, weight, targets), (x, weight)))
    report(f"mlp {ROWS}x{WIDTH}", lambda: torch.autograd.grad(mlp(x), (x, *mlp.parameters()), dout))
    for shape in (64, 12, 1024, 64), (64, 6, 1024, 128), (2, 12, 32768, 64):
        time_attention(*shape)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=("step", "layers"))
    parser.add_argument("--steps", type=int, default=6)
    args = parser.parse_args()
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        time_steps(args.steps) if args.what == "step" else time_layers()
