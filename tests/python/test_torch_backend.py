"""The values of the back end's calls, on each of its routes."""

import threading
from datetime import timedelta
from unittest import mock

import pytest

pytest.importorskip("torch", reason="PyTorch is not installed")

import torch
import torch.distributed as dist
from torch.distributed import ReduceOp
from torch_ranks import check_next_call, delegated, fails, on_ranks

OURS = ("host", "hosts")
ALL = (*OURS, "nccl")


def block(rank, *shape):
    return torch.arange(torch.Size(shape).numel()).view(shape).float() + 100 * rank


def strided(x):
    return x.repeat_interleave(2, -1)[..., ::2]


def check(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


@on_ranks(3, ALL)
def test_every_collective(rank, size, route):
    ranks = range(size)
    layouts = [torch.clone] if route == "nccl" else [torch.clone, strided]
    for layout, is_async, columns in [
        (layout, is_async, columns)
        for layout in layouts
        for is_async, columns in ((False, 2), (True, 5000), (False, 0))
    ]:

        def call(function, *args, is_async=is_async, **options):
            work = function(*args, async_op=is_async, **options)
            # Gloo's reduce-scatter never says that it has completed.
            assert not is_async or (
                work.wait() and (work.is_completed() or route == "nccl")
            )

        def room(rows, layout=layout, columns=columns):
            return layout(torch.full([rows, columns], -1.0))

        xs = [layout(block(r, 6, columns)) for r in ranks]
        mine = [x[2 * rank : 2 * rank + 2] for x in xs]
        own = xs[rank]

        call(dist.all_reduce, x := layout(own))
        check(x, sum(xs))
        call(dist.broadcast, x := layout(own), 2)
        check(x, xs[2])
        call(dist.all_gather_single, x := room(6 * size), own)
        check(x, torch.cat(xs))
        call(dist.all_gather, parts := [room(6) for _ in ranks], own)
        check(parts, xs)
        call(dist.reduce, x := layout(own), 1, ReduceOp.MAX)
        if rank == 1 or route != "nccl":
            check(x, xs[-1] if rank == 1 else own)
        parts = [room(6) for _ in ranks if rank == 1]
        call(dist.gather, own, parts, 1)
        check(parts, xs if rank == 1 else [])
        call(dist.scatter, x := room(6), xs if rank == 2 else None, 2)
        check(x, own)
        call(dist.reduce_scatter_single, x := room(2), own)
        check(x, sum(mine))
        call(dist.reduce_scatter, x := room(2), list(own.split(2)))
        check(x, sum(mine))
        call(dist.all_to_all_single, x := room(6), own)
        check(x, torch.cat(mine))
        give = [1, 5, 0]
        call(
            dist.all_to_all_single,
            x := room(3 * give[rank]),
            own,
            [give[rank]] * 3,
            give,
        )
        check(x, torch.cat([x.split(give)[rank] for x in xs]))
        call(dist.all_to_all, parts := [room(2) for _ in ranks], list(own.split(2)))
        check(parts, mine)
        call(dist.barrier)
    assert len(set(delegated)) == (11 if route == "nccl" else 0)


@on_ranks(3, OURS)
def test_uneven_overlapping_and_coalesced_calls(rank, size):
    xs = [block(r, r, 2) for r in range(size)]
    dist.all_gather(parts := [torch.empty_like(x) for x in xs], xs[rank])
    check(parts, xs)
    dist.reduce_scatter(x := torch.empty(rank, 2), xs)
    check(x, size * xs[rank])

    x = block(rank, 3)
    dist.all_gather_single(x, x[rank : rank + 1])
    check(x, torch.tensor([0.0, 101, 202]))
    dist.all_gather_single(x, x[:1].fill_(rank))
    check(x, block(0, 3))
    dist.reduce_scatter_single(x[:1], x)
    assert x[0] == size * rank
    dist.all_to_all_single(x := block(rank, 3), x)
    check(x, 100 * block(0, 3) + rank)
    dist.gather_single(torch.tensor(rank), x := torch.full([size], -1), 1)
    assert x.tolist() == ([0, 1, 2] if rank == 1 else [-1] * 3)

    outs = [torch.empty(3 * n) for n in (1, 2)]
    with dist._coalescing_manager():
        for out in outs:
            dist.all_gather_single(out, torch.full([len(out) // 3], float(rank)))
    assert [out.tolist() for out in outs] == [[0, 1, 2], [0, 0, 1, 1, 2, 2]]


@on_ranks(3, OURS)
def test_value_rules(rank, size, route):
    def reduced(values, dtype, op=ReduceOp.SUM):
        x = torch.tensor([values[rank]] * 70, dtype=dtype)
        dist.all_reduce(x, op)
        assert x.dtype == dtype and len(set(map(repr, x.tolist()))) == 1
        return x.tolist()[0]

    assert reduced([256, 1, 1], torch.bfloat16) == 258  # One rounding.
    assert reduced([6e4, 6e4, 6e4], torch.float16, ReduceOp.AVG) == 6e4
    assert reduced([-100, -100, -51], torch.int8, ReduceOp.AVG) == -83
    assert reduced([30000, 30000, 1], torch.int16) == 60001 - 2**16
    assert reduced([2**32 - 1, 0, 1], torch.uint32, ReduceOp.MAX) == 2**32 - 1
    assert reduced([True, True, False], torch.bool) is True
    assert reduced([True, True, False], torch.bool, ReduceOp.MIN) is False
    assert reduced([1, 3, 6], torch.int32, ReduceOp.BXOR) == 4
    assert reduced([2, 3, 4], torch.float64, ReduceOp.PRODUCT) == 24
    assert reduced([1j, 2, 3j], torch.complex64) == 2 + 4j
    assert reduced([1, 2, 3], torch.float32, ReduceOp.PREMUL_SUM(0.5)) == 3
    # In rank order on one host, and host by host otherwise.
    assert reduced([1e8, 1, -1e8], torch.float32) == (route == "hosts")
    with fails("INVALID_ARGUMENT", "float32"):
        reduced([1, 2, 3], torch.float32, ReduceOp.BAND)

    x = torch.full([2], rank).to(torch.float8_e4m3fn)
    dist.all_gather_single(out := x.new_empty(2 * size), x)
    assert out.float().tolist() == [0, 0, 1, 1, 2, 2]


@on_ranks(3, OURS)
def test_sparse_and_special_tensors(rank, size):
    def sparse(rank):
        rows = torch.tensor([[rank, 4, 4][:rank]], dtype=torch.int64)
        values = block(rank, rank, 2)
        return torch.sparse_coo_tensor(rows, values, [5, 2], check_invariants=True)

    dist.all_reduce(x := sparse(rank))
    check(x.to_dense(), sum(sparse(r).to_dense() for r in range(size)))
    with fails("INVALID_ARGUMENT", "to_dense()"):
        dist.all_reduce(x, ReduceOp.MAX)

    leaf = torch.ones(2, 2).T.requires_grad_()
    dist.all_reduce(leaf, async_op=True).get_future().wait()
    check(leaf.detach(), torch.full([2, 2], 3.0))
    with torch.inference_mode():
        dist.all_reduce(x := torch.ones(2, 2).T, async_op=True).get_future().wait()
        check(x, torch.full([2, 2], 3.0))


@on_ranks(3, ALL)
def test_transfers(rank, size, route):
    check_next_call()
    ahead, behind = (rank + 1) % size, (rank - 1) % size
    x = torch.empty(300_000)
    batch = [
        dist.P2POp(dist.isend, block(rank, 300_000), ahead),
        dist.P2POp(dist.irecv, x, behind),
    ]
    assert all(work.wait() for work in dist.batch_isend_irecv(batch))
    check(x, block(behind, 300_000))

    sends = [dist.isend(torch.tensor([tag]), ahead, tag=tag) for tag in (1, 2)]
    for tag in 2, 1:
        dist.recv(x := torch.tensor([0]), behind, tag=tag)
        assert x == tag
    assert all(work.wait() for work in sends)
    if route == "nccl":
        assert delegated.count("send") == delegated.count("recv") == 3
        return

    if rank == 0:
        x = strided(torch.empty(4))
        assert {(dist.recv(x), int(x[0])) for _ in range(2)} == {(1, 100), (2, 200)}
    else:
        dist.isend(strided(block(rank, 4)), 0)  # Nobody keeps its handle.
    objects = [{"from": rank}]
    if rank == 1:
        dist.send_object_list(objects, 2)
    elif rank == 2:
        dist.recv_object_list(objects, 1)
        assert objects == [{"from": 1}]
    dist.barrier()


@on_ranks(4, OURS)
def test_subgroups_and_objects(rank, size):
    for ranks in [0, 2], [1, 2, 3], [3]:
        group = dist.new_group(ranks)
        if rank in ranks:
            dist.all_gather_object(names := [None] * len(ranks), "x" * rank, group)
            assert names == ["x" * r for r in ranks]
            dist.broadcast_object_list(word := [rank], ranks[-1], group)
            assert word == ranks[-1:]
            dist.destroy_process_group(group)
    # PyTorch 2.14 splits only a group that is bound to an accelerator.
    dist.group.WORLD.bound_device_id = torch.device("cpu", 0)
    with mock.patch("torch.accelerator.is_available", return_value=True):
        half = dist.split_group(split_ranks=[[0, 3], [1, 2]])
    dist.all_reduce(x := torch.tensor(rank), ReduceOp.MAX, half)
    assert x == [3, 2, 2, 3][rank]
    dist.scatter_object_list(word := [None], list("abcd"), 1)
    dist.gather_object(word[0], words := [None] * size if rank == 3 else None, 3)
    assert rank != 3 or words == list("abcd")


@on_ranks(2)
def test_a_started_call_needs_no_wait_and_blocks_nothing(rank):
    other = dist.new_group()
    x, done = torch.ones(1 << 20), threading.Event()
    if rank == 1:
        dist.barrier(other)
    work = dist.all_reduce(x, async_op=True)
    work.get_future().add_done_callback(lambda _: done.set())
    if rank == 0:
        with fails("DEADLINE_EXCEEDED"):
            work.wait(timedelta(milliseconds=10))
        assert not work.is_completed()
        dist.barrier(other)
    assert done.wait(60) and work.is_completed() and bool((x == 2).all())


@on_ranks(2)
def test_calls_from_callbacks_keep_their_place(rank):
    def again(future):
        (x,) = future.value()
        return dist.all_reduce(x[1:], async_op=True).get_future().wait()

    xs = [torch.ones(size) for size in range(2, 200)]
    futures = [dist.all_reduce(x, async_op=True).get_future().then(again) for x in xs]
    torch.futures.wait_all(futures)
    assert all(x.tolist() == [2] + [4] * (len(x) - 1) for x in xs)
