"""Trains on Fashion-MNIST with PyTorch's DistributedDataParallel, on pardev.

It starts a process for each device, unless torchrun has. Any number of them gives
the result of one, up to rounding:

    python examples/train_torch.py --devices cpu:0,cpu:1
    torchrun --nproc-per-node 2 examples/train_torch.py
"""

import argparse
import gzip
import os
import tempfile
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

Dataset = tuple[torch.Tensor, torch.Tensor]

BATCH_SIZE = 128


def load(folder: Path, split: str, limit: int | None = None) -> Dataset:
    def read(name: str, header_bytes: int) -> np.ndarray:
        contents = gzip.decompress((folder / f"{split}-{name}-ubyte.gz").read_bytes())
        return np.frombuffer(contents, np.uint8, offset=header_bytes)

    images = read("images-idx3", 16).reshape(-1, 784)[:limit]
    labels = read("labels-idx1", 8)[:limit]
    return torch.tensor(images) / 255, torch.tensor(labels).long()


def train(flags: argparse.Namespace, device: torch.device) -> None:
    rank, size = dist.get_rank(), dist.get_world_size()
    training, test = load(flags.data, "train", flags.examples), load(flags.data, "t10k")

    def share_of(rows: torch.Tensor, data: Dataset) -> Dataset:
        mine = rows.tensor_split(size)[rank]
        return data[0][mine].to(device), data[1][mine].to(device)

    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 10))
    model = nn.parallel.DistributedDataParallel(network.to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    shuffler = torch.Generator().manual_seed(0)  # The same on every rank.

    for epoch in range(1, flags.epochs + 1):
        order = torch.randperm(len(training[0]), generator=shuffler)
        total_loss = 0.0
        for batch in order.split(BATCH_SIZE):
            images, labels = share_of(batch, training)
            loss = nn.functional.cross_entropy(model(images), labels, reduction="sum")
            optimizer.zero_grad()
            # DDP takes the mean over ranks. This keeps uneven and empty shares right.
            (loss * size / len(batch)).backward()
            optimizer.step()
            total_loss += loss.item()

        images, labels = share_of(torch.arange(len(test[0])), test)
        with torch.no_grad():
            correct = (network(images).argmax(1) == labels).sum().item()
        totals = torch.tensor([total_loss, correct], dtype=torch.float64)
        dist.all_reduce(totals)
        if rank == 0:
            print(
                f"epoch {epoch}: loss {totals[0] / len(order):.4f}, "
                f"test accuracy {totals[1] / len(test[0]):.4f}",
                flush=True,
            )


def run(local_rank: int, flags: argparse.Namespace, rendezvous: str) -> None:
    devices = flags.devices.lower().replace("gpu", "cuda").split(",")
    device = torch.device(devices[local_rank % len(devices)])
    if device.type == "cuda":
        torch.cuda.set_device(device)
    torch.set_num_threads(1)  # The processes are the parallelism.
    dist.init_process_group(
        flags.backend,
        rendezvous,
        rank=int(os.environ.get("RANK", local_rank)),
        world_size=int(os.environ.get("WORLD_SIZE", len(devices))),
    )
    train(flags, device if device.type == "cuda" else torch.device("cpu"))
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--backend", default="pardev")
    parser.add_argument("--devices", default="cpu:0,cpu:1")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--examples", type=int, help="train on only this many")
    parser.add_argument(
        "--data", type=Path, default="/usr/share/datasets/fashion-mnist"
    )
    flags = parser.parse_args()

    if "LOCAL_RANK" in os.environ:
        run(int(os.environ["LOCAL_RANK"]), flags, "env://")
        return
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(
            run,
            (flags, f"file://{folder}/store"),
            nprocs=len(flags.devices.split(",")),
            start_method="fork",
        )


if __name__ == "__main__":
    main()
