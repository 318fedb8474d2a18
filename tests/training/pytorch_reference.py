"""Trains the network of classifier.cc in PyTorch, and prints the results.

python tests/training/pytorch_reference.py > tests/training/pytorch_reference.inc
"""

import math
import textwrap
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch.nn import functional

STEPS = 20
FEATURES, HIDDEN, CLASSES = 5, 8, 3

# Each has an optimizer, the largest gradient norm, and whether it is scheduled.
CASES = {
    "Sgd": (partial(torch.optim.SGD, lr=0.1), 0.0, False),
    "Momentum": (
        partial(torch.optim.SGD, lr=0.1, momentum=0.9, weight_decay=0.01),
        0.5,
        False,
    ),
    "Adam": (partial(torch.optim.Adam, lr=0.02, weight_decay=0.01), 0.0, False),
    "AdamW": (
        partial(torch.optim.AdamW, lr=0.05, betas=(0.8, 0.99), weight_decay=0.1),
        0.5,
        True,
    ),
}


def pattern(first: int, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    indices = range(first, first + math.prod(shape))
    values = [(i * i * 37 + i * 11) % 257 / 128 - 1 for i in indices]
    return torch.tensor(values, dtype=dtype).reshape(shape)


def train(
    make_optimizer: Callable[..., torch.optim.Optimizer],
    max_norm: float,
    scheduled: bool,
    dtype: torch.dtype,
) -> list[float]:
    first = pattern(0, (FEATURES, HIDDEN), dtype).requires_grad_()
    second = pattern(40, (HIDDEN, CLASSES), dtype).requires_grad_()
    bias = pattern(64, (CLASSES,), dtype).requires_grad_()
    gain = pattern(67, (CLASSES,), dtype).requires_grad_()
    norm = torch.nn.BatchNorm1d(HIDDEN, dtype=dtype)
    parameters = [first, norm.weight, norm.bias, second, bias, gain]
    optimizer = make_optimizer(parameters)
    schedules = torch.optim.lr_scheduler
    schedule = None
    if scheduled:
        rate = optimizer.defaults["lr"]
        warmup = schedules.LinearLR(optimizer, start_factor=1 / 4, total_iters=3)
        cosine = schedules.CosineAnnealingLR(optimizer, T_max=16, eta_min=rate / 10)
        schedule = schedules.SequentialLR(optimizer, [warmup, cosine], milestones=[4])

    def logits(x: torch.Tensor) -> torch.Tensor:
        return torch.tanh(norm(x @ first)) @ second + bias

    for step in range(STEPS):
        size = 5 if step % 5 == 4 else 13
        x = pattern(100 * (step + 1), (size, FEATURES), dtype)
        labels = torch.tensor([(step + i * i) % CLASSES for i in range(size)])
        optimizer.zero_grad()
        scores = logits(x) * gain if step % 3 == 1 else logits(x)
        functional.cross_entropy(scores, labels).backward()
        if max_norm:
            # clip_grad_norm_ would add 1e-6 to the norm.
            gradients = [p.grad for p in parameters if p.grad is not None]
            total = torch.nn.utils.get_total_norm(gradients)
            torch.nn.utils.clip_grads_with_norm_(parameters, max_norm, total - 1e-6)
        optimizer.step()
        if schedule:
            schedule.step()
    norm.eval()
    evaluated = logits(pattern(7, (2, FEATURES), dtype))
    results = [*parameters, norm.running_mean, norm.running_var, evaluated]
    return [value for x in results for value in x.flatten().tolist()]


def main() -> None:
    print(f"// Written by pytorch_reference.py with PyTorch {torch.__version__}.")
    for name, case in CASES.items():
        for bits, dtype, digits in (32, torch.float32, 8), (64, torch.float64, 15):
            values = ", ".join(f"{x:.{digits}g}" for x in train(*case, dtype))
            lines = textwrap.wrap(values, 76, break_on_hyphens=False)
            print(f"\nconstexpr double k{name}{bits}[] = {{", *lines, sep="\n    ")
            print("};")


if __name__ == "__main__":
    main()
