"""Trains a PyTorch model on Fashion-MNIST, with one replica per thread.

Any number of devices and processes gives the result of one, up to rounding:

    python examples/train_torch.py --devices cpu:0,cpu:1
    mpirun -n 2 python examples/train_torch.py --devices cpu:0
"""

import argparse
import gzip
from pathlib import Path

import numpy as np
import torch

import pardev

Dataset = tuple[torch.Tensor, torch.Tensor]

BATCH_SIZE = 128


def load(folder: Path, split: str, limit: int | None = None) -> Dataset:
    def read(name: str, header_bytes: int) -> np.ndarray:
        contents = gzip.decompress((folder / f"{split}-{name}-ubyte.gz").read_bytes())
        return np.frombuffer(contents, np.uint8, offset=header_bytes)

    images = read("images-idx3", 16).reshape(-1, 784)[:limit]
    labels = read("labels-idx1", 8)[:limit]
    return torch.tensor(images) / 255, torch.tensor(labels).long()


def make_model() -> torch.nn.Module:
    return torch.nn.Sequential(
        torch.nn.Linear(784, 256), torch.nn.ReLU(), torch.nn.Linear(256, 10)
    )


def flatten_gradients(model: torch.nn.Module) -> torch.Tensor:
    """Makes every gradient a view of one tensor, which one all-reduce covers."""
    parameters = list(model.parameters())
    sizes = [parameter.numel() for parameter in parameters]
    flat = parameters[0].new_zeros(sum(sizes))
    for parameter, view in zip(parameters, flat.split(sizes), strict=True):
        parameter.grad = view.view_as(parameter)
    return flat


def train(
    replica: pardev.Replica,
    model: torch.nn.Module,
    training: Dataset,
    test: Dataset,
    epochs: int,
) -> None:
    place = replica.device.lower().replace("gpu", "cuda")

    def share_of(rows: torch.Tensor, data: Dataset) -> Dataset:
        mine = rows.tensor_split(replica.size)[replica.rank]
        return data[0][mine].to(place), data[1][mine].to(place)

    model.to(place)
    for weights in model.state_dict().values():
        replica.broadcast(weights, root=0, out=weights)
    gradients = flatten_gradients(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    shuffler = torch.Generator().manual_seed(0)  # The same on every replica.

    for epoch in range(1, epochs + 1):
        order = torch.randperm(len(training[0]), generator=shuffler)
        total_loss = 0.0
        for batch in order.split(BATCH_SIZE):
            images, labels = share_of(batch, training)
            # Dividing by the whole batch keeps uneven and empty shares right.
            loss = torch.nn.functional.cross_entropy(
                model(images), labels, reduction="sum"
            )
            gradients.zero_()
            (loss / len(batch)).backward()
            replica.all_reduce(gradients, out=gradients)
            optimizer.step()
            total_loss += loss.item()

        images, labels = share_of(torch.arange(len(test[0])), test)
        with torch.no_grad():
            correct = (model(images).argmax(1) == labels).sum().item()
        total_loss, correct = replica.all_reduce([total_loss, correct]).tolist()
        if replica.rank == 0:
            print(
                f"epoch {epoch}: loss {total_loss / len(order):.4f}, "
                f"test accuracy {correct / len(test[0]):.4f}"
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--devices", default="cpu:0,cpu:1")
    parser.add_argument("--epochs", type=int, default=3)
    parser.add_argument("--examples", type=int, help="train on only this many")
    parser.add_argument(
        "--data", type=Path, default="/usr/share/datasets/fashion-mnist"
    )
    flags = parser.parse_args()

    torch.set_num_threads(1)  # The replicas are the parallelism.
    training, test = load(flags.data, "train", flags.examples), load(flags.data, "t10k")
    device = pardev.ParallelDevice(flags.devices.split(","))
    # Threads share PyTorch's default generator, so only this one draws from it.
    torch.manual_seed(0)
    models = [make_model() for _ in device.components]
    device.run(
        lambda replica: train(
            replica, models[replica.local_rank], training, test, flags.epochs
        )
    )


if __name__ == "__main__":
    main()
