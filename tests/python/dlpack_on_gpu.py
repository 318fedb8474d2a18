"""Checks collectives on the CUDA arrays of PyTorch, and of JAX and CuPy if present."""

import importlib.util
import os

import numpy as np
import torch

import pardev

COUNT = 1 << 20


def check_torch(device):
    # The arrays are written late, on a stream that pardev does not know.
    with torch.cuda.stream(torch.cuda.Stream()):
        arrays = [torch.zeros(COUNT, device="cuda") for _ in range(2)]
        torch.cuda._sleep(200_000_000)
        for rank, array in enumerate(arrays):
            array += rank + 1
        total = device.unpack(device.all_reduce(device.pack(arrays)))[0]
        assert bool((torch.from_dlpack(total) == 3).all())
        device.all_reduce(arrays, out=arrays)
        assert all(bool((array == 3).all()) for array in arrays)

    def step(replica):
        x = torch.full([3, 2], replica.rank + 1.0, device="cuda").bfloat16().t()
        return torch.from_dlpack(replica.all_reduce(x, op="mean")).tolist()

    assert device.run(step) == [[[1.5] * 3] * 2] * 2
    try:
        device.pack([torch.ones(1, device="cuda", requires_grad=True)] * 2)
    except pardev.Error as error:
        assert "detach" in str(error), error
    else:
        raise AssertionError("a tensor that requires gradients was taken")


def check_numpy_like(device, library):
    arrays = [library.full(COUNT, rank + 1, dtype="float32") for rank in range(2)]
    assert arrays[0].__dlpack_device__()[0] == 2, "not on a GPU"
    total = library.from_dlpack(
        device.unpack(device.all_reduce(device.pack(arrays)))[1]
    )
    assert np.all(np.array(total.tolist()) == 3)


def main():
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    checked = ["torch"]
    with pardev.ParallelDevice(["gpu:0", "gpu:0"], timeout=60.0) as device:
        check_torch(device)
        for name, module in [("jax", "jax.numpy"), ("cupy", "cupy")]:
            if importlib.util.find_spec(name):
                check_numpy_like(device, importlib.import_module(module))
                checked.append(name)
    print("checked", ", ".join(checked))


if __name__ == "__main__":
    main()
