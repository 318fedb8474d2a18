"""PyTorch's launcher and stores. This file is also the program that it runs."""

import socket
import subprocess
import sys

import pytest

import pardev

torch = pytest.importorskip("torch", reason="PyTorch is not installed")


def main(path):
    index = pardev.index_on_host()
    device = pardev.ParallelDevice(["cpu:0"], timeout=60)
    assert (device.first_rank, device.all_reduce(torch.ones(1)).item()) == (index, 2)

    group = pardev.ProcessGroup(torch.distributed.FileStore(path), 1 - index, 2)
    device = pardev.ParallelDevice(["cpu:0"], processes=group, timeout=60)
    model = torch.nn.Sequential(torch.nn.Linear(80, 80), torch.nn.Linear(80, 80))
    model[1].weight = model[0].weight
    state = model.state_dict()
    for value in state.values():
        value.fill_(index + 1)
    device.run(lambda replica: replica.start_all_reduce_many(state, out=state))
    assert all((parameter == 3).all() for parameter in model.parameters())
    print("passed")


def test_torchrun_and_a_store_of_pytorchs(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2"]
    address = ["--master-addr=127.0.0.1", f"--master-port={port}"]
    result = subprocess.run(
        [*torchrun, *address, __file__, tmp_path / "store"],
        capture_output=True,
        text=True,
        timeout=200,
    )
    assert (result.returncode, result.stdout.count("passed")) == (0, 2), result.stderr


if __name__ == "__main__":
    main(sys.argv[1])
