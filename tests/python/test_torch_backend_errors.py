"""The back end's errors, and the calls that follow them."""

import multiprocessing
import os
import re
import signal
import threading
import time
from datetime import timedelta

import pytest

pytest.importorskip("torch", reason="PyTorch is not installed")

import torch
import torch.distributed as dist
from torch.distributed import ReduceOp
from torch.nn.parallel import DistributedDataParallel
from torch_ranks import check_next_call, delegated, fails, on_ranks

OURS = ("host", "hosts")
ALL = (*OURS, "nccl")
BRIEF, AMPLE = timedelta(seconds=0.3), timedelta(seconds=60)


def meet(folder, name, size):
    """A barrier that needs no group."""
    dist.FileStore(f"{folder}/{name}", -1).barrier(name, size, AMPLE)


def interrupt_soon():
    threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()


@on_ranks(4, ALL)
def test_a_mismatch_raises_on_every_rank(rank):
    group = dist.new_group([1, 2, 3])
    if rank == 0:
        return
    odd = rank == 3
    x, out = torch.ones(6), torch.empty(6)
    rows = [3, 2, 1] if odd else [2, 2, 2]
    sparse = x.to_sparse()
    for call, *phrases in [
        (lambda: dist.all_reduce(x.int() if odd else x, group=group), "int32[6]"),
        (lambda: dist.all_reduce(x.view(2, 3) if odd else x, group=group), "[2, 3]"),
        (
            lambda: dist.all_reduce(x, ReduceOp.MAX if odd else ReduceOp.SUM, group),
            "max",
        ),
        (
            lambda: dist.broadcast(x, 3 if odd else 1, group),
            "root rank 1",
            "root rank 3",
        ),
        (
            lambda: (dist.reduce if odd else dist.broadcast)(x, 1, group=group),
            "reduce(",
        ),
        (
            lambda: dist.all_reduce(sparse if odd else x, group=group),
            "sparse_coo float32[6]",
        ),
        (
            lambda: dist.barrier(group) if odd else dist.all_reduce(x, group=group),
            "barrier()",
            "all_reduce(float32[6], sum)",
        ),
        (lambda: dist.all_to_all_single(out, x, None, rows, group), "sends 3"),
        (
            lambda: dist.all_gather([out[: 5 + odd]] * 3, x[: 5 + odd], group),
            "[5]",
            "[6]",
        ),
    ]:
        before = len(delegated)
        with fails("INVALID_ARGUMENT", "disagree", "rank 3", *phrases) as caught:
            call()
        # Either of the other two, by its global rank.
        assert re.search(r"rank [12] (called|sends)|to rank [12]", caught.value.message)
        assert "rank 0" not in caught.value.message
        assert x.tolist() == [1] * 6 and len(delegated) == before
        check_next_call(group)

    work = dist.all_reduce(x[: 1 + odd], group=group, async_op=True)
    with fails("INVALID_ARGUMENT", "float32[1]", "float32[2]"):
        work.wait()
    with pytest.raises(RuntimeError, match="disagree"):
        work.get_future().wait()
    with fails("INVALID_ARGUMENT", "on rank 3", "float32[17]"):
        dist.all_gather_single(torch.empty(18 - odd), x, group)
    check_next_call(group)


@on_ranks(4, ALL)
def test_a_timeout_names_who_is_missing(rank, folder):
    group = dist.new_group([1, 2, 3])
    if rank == 0:
        return
    check_next_call(group)
    dist.set_timeout(BRIEF if rank == 1 else AMPLE, group)
    if rank == 3:
        meet(folder, "late", 3)
    with fails("DEADLINE_EXCEEDED", "all_reduce(float32[3], sum)", "for rank 3"):
        check_next_call(group)
    if rank != 3:
        meet(folder, "late", 3)
    dist.set_timeout(AMPLE, group)
    check_next_call(group)


@on_ranks(2, OURS)
def test_a_rank_that_misses_several_calls_pairs_with_the_right_one(rank, folder):
    dist.set_timeout(BRIEF if rank == 0 else AMPLE)
    if rank == 1:
        meet(folder, "late", 2)
    for _ in range(2 if rank == 0 else 1):
        with fails("DEADLINE_EXCEEDED"):
            dist.all_reduce(torch.tensor([0]))
    dist.set_timeout(AMPLE)
    if rank == 0:
        meet(folder, "late", 2)
    else:
        with pytest.raises(dist.DistBackendError, match=r"late|timed out"):
            dist.all_reduce(torch.tensor([0]))
    dist.all_reduce(x := torch.tensor([1]))
    assert x == 2


@on_ranks(3, OURS)
def test_failed_transfers(rank, folder):
    x = torch.ones(2 + rank)
    if rank < 2:
        with fails("INVALID_ARGUMENT", "send(float32[2]", "receive(float32[3]"):
            dist.send(x, 1) if rank == 0 else dist.recv(x, 0)
        # Without rank 2's help.
        dist.send(x, 1) if rank == 0 else dist.recv(x[1:].zero_(), 0)
        assert x.tolist() == [1] * len(x)
    check_next_call()
    if rank == 0:
        dist.set_timeout(BRIEF)
        with fails("DEADLINE_EXCEEDED", "receive(float32[2]", "rank 2"):
            dist.recv(x, 2)
        with fails("INVALID_ARGUMENT", "tag"):
            dist.send(x, 1, tag=-1)
        dist.set_timeout(AMPLE)
    check_next_call()


@on_ranks(3, OURS)
def test_a_failed_transfer_names_global_ranks(rank):
    group, x = dist.new_group([1, 2]), torch.ones(rank)
    if rank > 0:
        with fails(
            "INVALID_ARGUMENT",
            "rank 1 called send(float32[1], to rank 2)",
            "rank 2 called receive(float32[2], from rank 1)",
        ):
            dist.send(x, 2, group) if rank == 1 else dist.recv(x, 1, group)
    dist.barrier()


@on_ranks(2, ["nccl"])
def test_a_delegated_transfer_is_compared(rank):
    check_next_call()
    with fails("INVALID_ARGUMENT", "disagree", "float32", "int32"):
        dist.send(torch.ones(2), 1) if rank == 0 else dist.recv(torch.ones(2).int(), 0)
    check_next_call()


@on_ranks(2, ALL)
def test_ddp_takes_its_next_step(rank):
    torch.manual_seed(0)
    model = DistributedDataParallel(torch.nn.Linear(2, 1, bias=False))

    def step():
        model.zero_grad()
        model(torch.full([2], float(rank))).backward()
        assert model.module.weight.grad.tolist() == [[0.5, 0.5]]

    step()
    step()
    with pytest.raises(RuntimeError, match=r"disagree.*all_reduce.*broadcast"):
        step() if rank == 0 else dist.broadcast(torch.ones(1), 0)
    step()


@on_ranks(2, OURS)
def test_ctrl_c(rank, folder):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    group = dist.new_group()
    model = DistributedDataParallel(torch.nn.Linear(2, 1), process_group=group)
    for _ in range(2):
        model(torch.ones(2)).backward()

    def backward():
        try:
            model(torch.ones(2)).backward()
        finally:
            time.sleep(0.01)  # Python's handler has yet to run.

    for index, call in enumerate([lambda: check_next_call(group), backward]):
        if rank == 0:
            with pytest.raises(KeyboardInterrupt):
                interrupt_soon()
                call()
        meet(folder, f"interrupted{index}", 2)
        if rank == 1:
            with pytest.raises(RuntimeError, match=r"CANCELLED.*interrupted"):
                call()
        check_next_call(group)

    if rank == 0:
        for call in lambda: dist.recv(torch.ones(1), 1), dist.new_group:
            with pytest.raises(KeyboardInterrupt):
                interrupt_soon()
                call()
    meet(folder, "end", 2)
    if rank == 1:
        dist.send(torch.ones(1), 0)


@on_ranks(3, OURS)
def test_a_death_ends_the_call(rank, route):
    check_next_call()
    if rank == 1:
        os._exit(0)
    with fails("UNAVAILABLE", "rank 1 has died" if route == "host" else "connection"):
        check_next_call()
    if route == "host":
        with pytest.raises(dist.DistBackendError, match="rank 1 has died"):
            check_next_call()


@on_ranks(3)
def test_a_rank_that_never_joins_is_named(rank, folder):
    if rank != 1:
        with fails("DEADLINE_EXCEEDED", "joining", "rank 1;"):
            dist.new_group(timeout=BRIEF)
    meet(folder, "end", 3)


@on_ranks(2)
def test_abort_and_destruction_end_started_calls(rank, folder):
    group = dist.new_group()
    if rank == 0:
        work = dist.all_reduce(torch.ones(1), group=group, async_op=True)
        receive = dist.irecv(torch.ones(1), 1, group)
        group.abort()
        for wait in work.wait, receive.wait:
            with fails("CANCELLED", "aborted"):
                wait()
    meet(folder, "aborted", 2)
    if rank == 1:
        with fails("CANCELLED", "rank 0 has aborted"):
            check_next_call(group)
    check_next_call()


@on_ranks(2, OURS)
def test_a_forked_child_cannot_harm_the_group(rank):
    def misuse():
        for call in check_next_call, lambda: dist.send(torch.ones(1), 1 - rank):
            with fails("FAILED_PRECONDITION", "fork()"):
                call()

    child = multiprocessing.get_context("fork").Process(target=misuse)
    child.start()
    child.join()
    assert child.exitcode == 0
    check_next_call()
