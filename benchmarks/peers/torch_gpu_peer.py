"""Eager PyTorch on one GPU, with the data there too.

Usage: torch_gpu_peer.py DATA_FOLDER [DEVICE]
"""

import sys
from pathlib import Path

import numpy as np
import torch
import workload as w


def train(device: torch.device) -> None:
    torch.manual_seed(0)
    x, y = (torch.from_numpy(array).to(device) for array in w.load("train"))
    net = torch.nn.Sequential(
        torch.nn.Linear(784, w.HIDDEN), torch.nn.ReLU(), torch.nn.Linear(w.HIDDEN, 10)
    ).to(device)
    sgd = torch.optim.SGD(net.parameters(), w.LEARNING_RATE, w.MOMENTUM, fused=True)

    # Nothing waits for the GPU, which can only flatter PyTorch.
    def step(batch: np.ndarray) -> None:
        rows = torch.from_numpy(batch).to(device, non_blocking=True)
        sgd.zero_grad()
        torch.nn.functional.cross_entropy(
            net(x.index_select(0, rows)), y.index_select(0, rows)
        ).backward()
        sgd.step()

    rate = w.samples_per_second(len(x), step)
    test_x, test_y = (torch.from_numpy(array).to(device) for array in w.load("t10k"))
    accuracy = (net(test_x).argmax(1) == test_y).float().mean()
    print(f"torch_gpu samples_per_second {rate:.0f} accuracy {accuracy:.4f}")


if __name__ == "__main__":
    w.DATA = Path(sys.argv[1])
    train(torch.device(sys.argv[2] if len(sys.argv) > 2 else "cuda:0"))
