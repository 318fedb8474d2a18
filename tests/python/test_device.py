"""Creating a device, ops, and run."""

import contextlib
import json
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import pardev


def parts(device, tensor):
    return [part.tolist() for part in device.unpack(tensor)]


@contextlib.contextmanager
def occupied(device):
    """Keeps every replica busy, so that later work stays queued."""
    entered, leave = threading.Barrier(device.size + 1), threading.Event()
    with ThreadPoolExecutor() as pool:
        run = pool.submit(device.run, lambda _: (entered.wait(), leave.wait()))
        entered.wait()
        try:
            yield
        finally:
            leave.set()
        run.result()


def test_properties(pair):
    assert pair.components == ("CPU:0", "CPU:1")
    assert (pair.size, pair.first_rank, pair.global_size) == (2, 0, 2)
    assert pair.backend == "shared_memory"
    assert parts(pair, pair.device_ids) == [0, 1]
    assert pair.run(lambda r: (r.rank, r.local_rank, r.size, r.device)) == [
        (0, 0, 2, "CPU:0"),
        (1, 1, 2, "CPU:1"),
    ]


@pytest.mark.parametrize(
    ("components", "options", "code"),
    [
        (["tpu:0"], {}, "NOT_FOUND"),
        (["cpu:x"], {}, "INVALID_ARGUMENT"),
        (["cpu:0"], {"timeout": 0}, "INVALID_ARGUMENT"),
        (["cpu:0"], {"timeout": float("nan")}, "INVALID_ARGUMENT"),
        (["cpu:0"], {"backend": "gloo"}, "INVALID_ARGUMENT"),
        (["cpu:0"], {"max_pending": 0}, "INVALID_ARGUMENT"),
        (["cpu:0"], {"communicator": "all"}, "INVALID_ARGUMENT"),
    ],
)
def test_bad_options(raises_error, components, options, code):
    with raises_error(code):
        pardev.ParallelDevice(components, **options)


def test_strict(raises_error):
    device = pardev.ParallelDevice(["cpu:0", "cpu:0"], strict=True)
    with raises_error("INVALID_ARGUMENT", "pack"):
        device.all_reduce(1)
    assert parts(device, device.all_reduce(device.pack([1, 2]))) == [3, 3]


def test_trace(tmp_path):
    path = tmp_path / "trace é.json"
    device = pardev.ParallelDevice(["cpu:0", "cpu:1"], trace_file=path)
    device.all_reduce(1)
    device.synchronize()
    assert "all_reduce" in json.dumps(json.loads(path.read_text()))


def test_execute(pair, raises_error):
    x = pair.pack([np.float32([[1, 2]]), np.float32([[3, 4]])])
    assert parts(pair, *pair.execute("Mul", [x, 2])) == [[[2, 4]], [[6, 8]]]
    assert parts(pair, *pair.execute("MatMul", [x, x], transpose_b=True)) == [
        [[5]],
        [[25]],
    ]
    assert parts(pair, *pair.execute("Sum", [x], axes=np.array([1]))) == [[3], [7]]
    assert parts(pair, *pair.execute("Gather", [x, 0])) == [[1, 2], [3, 4]]
    for dtype in ("int8", np.int8, np.dtype("i1")):
        assert pair.execute("Cast", [x], dtype=dtype)[0].dtype == np.int8
    (large,) = pair.execute("Fill", shape=(3, 1 << 20), value=np.float32(2))
    assert np.asarray(large).sum() == 6 << 20
    assert pair.run(lambda r: r.execute("Add", [x, r.rank])[0].tolist()) == [
        [[1, 2]],
        [[4, 5]],
    ]
    assert pair.run(lambda r: r.local(x).tolist()) == [[[1, 2]], [[3, 4]]]

    with raises_error("NOT_FOUND", "Frobnicate"):
        pair.execute("Frobnicate", [x])
    with raises_error("INVALID_ARGUMENT", "must be a list"):
        pair.execute("Neg", x)
    with raises_error("INVALID_ARGUMENT", "attribute axes"):
        pair.execute("Sum", [x], axes={})
    with raises_error("INVALID_ARGUMENT", "float64"):
        pair.execute("Add", [np.int32(1), 0.5])


def test_a_variable_keeps_its_own_copy(pair):
    value = np.ones(100)
    (variable,) = pair.execute("VarHandleOp")
    pair.execute("AssignVariableOp", [variable, value])
    value[:] = 5
    pair.execute("AssignAddVariableOp", [variable, value])
    assert pair.execute("ReadVariableOp", [variable])[0].tolist() == [6] * 100
    assert (value == 5).all()


def test_start_execute(pair, raises_error):
    with occupied(pair):
        kept, cancelled = (pair.start_execute("Neg", [n]) for n in (1, 2))
        pair.start_execute("Neg", [3])
        failing = pair.start_execute("Div", [1, 0])
        assert not kept.done()
        cancelled.cancel()
        with raises_error("CANCELLED"):
            cancelled.join()
    assert kept.join()[0].item() == -1
    assert kept.done()
    with raises_error("FAILED_PRECONDITION", "joined already"):
        kept.join()
    with raises_error("INVALID_ARGUMENT", "zero"):
        failing.join()


def test_more_starts_than_max_pending():
    device = pardev.ParallelDevice(["cpu:0", "cpu:1"], max_pending=2)
    started = [device.start_execute("Neg", [n]) for n in range(10)]
    del device
    assert [e.join()[0].item() for e in started] == list(range(0, -10, -1))


class Unprintable(Exception):
    def __str__(self):
        raise RuntimeError


@pytest.mark.parametrize("rank", [0, 1])
@pytest.mark.parametrize(
    "exception",
    [
        ValueError("bad \udc80 text"),
        SystemExit(3),
        KeyboardInterrupt(),
        Unprintable(),
        pardev.Error("OK", "not a failure's code"),
    ],
    ids=lambda exception: type(exception).__name__,
)
def test_an_exception_comes_back_as_itself(pair, rank, exception):
    def step(replica):
        if replica.rank == rank:
            raise exception
        replica.barrier()

    with pytest.raises(type(exception)) as caught:
        pair.run(step)
    assert caught.value is exception
    assert "step" in [frame.name for frame in traceback.extract_tb(caught.tb)]


def test_a_replica_that_skips_a_collective(pair, raises_error):
    with raises_error("FAILED_PRECONDITION", "rank 1 .* returned without"):
        pair.run(lambda replica: replica.rank or replica.barrier())


def test_a_caught_error_still_fails_the_run(pair, raises_error):
    def step(replica):
        with contextlib.suppress(pardev.Error):
            replica.all_reduce("text" if replica.rank else 1)
        with contextlib.suppress(pardev.Error):
            replica.all_reduce(2)

    with raises_error("INVALID_ARGUMENT", "rank 1 .* dtype <U4"):
        pair.run(step)


@pytest.mark.parametrize("sleepers", [{1}, {0, 1}])
def test_a_timeout_does_not_wait_for_a_sleeping_replica(pair, raises_error, sleepers):
    wake, went_on = threading.Event(), []

    def step(replica):
        if replica.rank in sleepers:
            wake.wait()
            went_on.append(replica.rank)
        replica.barrier()

    with raises_error("DEADLINE_EXCEEDED", r"rank 1 \(CPU:1\)"):
        pair.run(step, timeout=0.5)
    wake.set()
    pair.synchronize()
    assert not went_on


def test_cancel_all(pair, raises_error):
    def step(replica):
        if replica.rank == 0:
            replica.barrier()
        pair.cancel_all()
        while not replica.stop_requested:
            time.sleep(0.001)

    with raises_error("CANCELLED"):
        pair.run(step)


def test_cancel_all_ends_the_wait_after_another_failure():
    device = pardev.ParallelDevice(["cpu:0", "cpu:1"], timeout=float("inf"))
    started, wake = threading.Event(), threading.Event()

    def step(replica):
        if replica.rank == 1:
            started.wait()
            raise ValueError
        started.set()
        while not replica.stop_requested:
            time.sleep(0.001)
        while not wake.wait(0.01):
            device.cancel_all()

    with ThreadPoolExecutor() as pool:
        run = pool.submit(device.run, step)
        try:
            assert isinstance(run.exception(60), ValueError)
        finally:
            wake.set()


def test_a_timeout_is_not_hidden_by_the_cancellation_of_inner_work(pair, raises_error):
    inner = pardev.ParallelDevice(["cpu:2"])
    with occupied(inner), raises_error("DEADLINE_EXCEEDED"):
        pair.run(lambda _: inner.barrier(), timeout=0.2)


def test_a_replica_that_retries_a_collective_is_interrupted(pair, raises_error):
    class Slow(BaseException):
        def __str__(self):
            time.sleep(0.05)
            return ""

    class Unreadable:
        def __dlpack__(self, **_):
            raise Slow

    give_up = threading.Event()

    def step(replica):
        pair.cancel_all()
        while not give_up.is_set():
            with contextlib.suppress(Slow):
                replica.all_reduce(Unreadable())

    try:
        with raises_error("CANCELLED"):
            pair.run(step)
        pair.barrier()
    finally:
        give_up.set()


def test_a_replica_cannot_outlive_or_reenter_its_run(pair, raises_error):
    replica = pair.run(lambda replica: replica)[1]
    assert replica.rank == 1
    with raises_error("FAILED_PRECONDITION", "only until"):
        replica.barrier()
    started = pair.start_execute("Neg", [1])
    for call in (pair.barrier, pair.synchronize, started.join, lambda: pair.run(id)):
        with raises_error("FAILED_PRECONDITION", "inside its own work"):
            pair.run(lambda _, call=call: call())


def test_a_replica_may_use_another_device_or_thread(pair):
    inner = pardev.ParallelDevice(["cpu:2", "cpu:3"])

    def step(replica):
        total = inner.run(lambda r: r.all_reduce(replica.rank + 1))[0]
        with ThreadPoolExecutor() as pool:
            return pool.submit(replica.all_reduce, total).result().item()

    assert pair.run(step) == [6, 6]


def test_a_replica_keeps_its_thread(pair):
    local = threading.local()
    pair.run(lambda replica: setattr(local, "rank", replica.rank))
    assert pair.run(lambda _: local.rank) == [0, 1]


def test_many_callers_at_once(pair):
    def work(n):
        if n % 3 == 0:
            return pair.all_reduce(n).item()
        if n % 3 == 1:
            return pair.start_execute("Add", [n, n]).join()[0].item()
        return pair.run(lambda replica: replica.all_reduce(n).item())[1]

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(work, range(300))) == list(range(0, 600, 2))
