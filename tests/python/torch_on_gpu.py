"""Checks the back end on CUDA tensors: torchrun --nproc-per-node 2 torch_on_gpu.py

With one GPU, the errors still involve two ranks, but NCCL only one. The argument
"cpu" checks the script itself.
"""

import contextlib
import sys
from datetime import timedelta

import torch
import torch.distributed as dist

import pardev.torch


@contextlib.contextmanager
def fails(*phrases):
    try:
        yield
    except pardev.torch.Error as error:
        assert all(phrase in str(error) for phrase in phrases), error
    else:
        raise AssertionError(f"no error with {phrases}")


def check_errors(rank, device):
    x = torch.ones(2, device=device)
    with fails("disagree", "float32[2]", "int32[2]"):
        dist.all_reduce(x.int() if rank == 1 else x)
    brief = dist.new_group(timeout=timedelta(seconds=2))
    if rank == 0:
        with fails("timed out", "rank 1"):
            dist.all_reduce(x, group=brief)
    dist.barrier()


def check_values(rank, size, group, device):
    def full(value, count=1):
        return torch.full([count], float(value), device=device)

    dist.all_reduce(x := full(1, 1 << 20), group=group)
    assert bool((x == size).all())
    dist.all_gather_single(x := full(-1, size), full(rank), group, True).wait()
    assert x.tolist() == list(range(size))
    dist.reduce_scatter_single(y := full(-1), x, group=group)
    assert y.item() == size * rank
    dist.all_to_all_single(x, full(rank, size), group=group)
    assert x.tolist() == list(range(size))

    x, other = full(-1, 1 << 20), size - 1 - rank
    batch = [
        dist.P2POp(dist.isend, full(rank, 1 << 20), other, group),
        dist.P2POp(dist.irecv, x, other, group),
    ]
    assert all(work.wait() for work in dist.batch_isend_irecv(batch))
    assert bool((x == other).all())

    layer = torch.nn.Linear(1, 1, device=device)
    model = torch.nn.parallel.DistributedDataParallel(layer, process_group=group)
    for _ in range(3):
        model.zero_grad()
        model(full(rank)).backward()
        assert layer.weight.grad.item() == (size - 1) / 2
    dist.barrier(group)


def main():
    dist.init_process_group("pardev", timeout=timedelta(seconds=30))
    rank, size, device = dist.get_rank(), 2, "cpu"
    if sys.argv[1:] != ["cpu"]:
        size, device = min(size, torch.cuda.device_count()), "cuda"
        torch.cuda.set_device(rank % size)
    check_errors(rank, device)
    group = dist.new_group(range(size))
    if rank < size:
        check_values(rank, size, group, device)
    dist.barrier()
    if rank == 0:
        print(f"checked errors on 2 ranks, and values on {size}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
