"""Groups, started calls, lists and objects, on four threads and four processes."""

import contextlib
import gc
import pickle
import sys
import threading
import time
import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import pardev

SCENARIOS = []


def scenario(function):
    """Takes a device of four replicas, however they are spread over processes."""
    SCENARIOS.append(function)
    return function


def on_every_replica(function):
    def run(device):
        device.run(function)

    run.__name__ = function.__name__
    return scenario(run)


def fails(device, function, code, match):
    with pytest.raises(pardev.Error, match=match) as caught:
        device.run(function)
    assert caught.value.code == code


def train(x, y, w1, w2, sum_over_hidden, average_over_rows):
    for _ in range(5):
        hidden = np.tanh(x @ w1)
        error = (sum_over_hidden(hidden @ w2) - y) / len(x)
        gradients = {
            "w1": x.T @ (error @ w2.T * (1 - hidden**2)),
            "w2": hidden.T @ error,
        }
        gradients = average_over_rows(gradients)
        w1, w2 = w1 - 0.1 * gradients["w1"], w2 - 0.1 * gradients["w2"]
    return w1, w2


@on_every_replica
def a_mesh_trains_as_one_device_does(replica):
    shapes = (8, 5), (8, 3), (5, 6), (6, 3)
    x, y, w1, w2 = map(np.random.default_rng(0).standard_normal, shapes)
    expected = train(x, y, w1, w2, lambda z: z, lambda g: g)

    tensor, data = replica.split(replica.rank // 2), replica.split(replica.rank % 2)
    rows = slice(4 * data.rank, 4 * data.rank + 4)
    units = slice(3 * tensor.rank, 3 * tensor.rank + 3)
    own = train(
        *(x[rows], y[rows], w1[:, units], w2[units]),
        lambda z: tensor.all_reduce(z, out=z),
        lambda g: data.start_all_reduce_many(g, "mean", out=g).wait(),
    )
    assert_allclose(np.transpose(tensor.all_gather(own[0].T)), expected[0], rtol=1e-12)
    assert_allclose(tensor.all_gather(own[1]), expected[1], rtol=1e-12)


@on_every_replica
def a_split_orders_by_key_and_leaves_out(replica):
    group = replica.split([None, 7, 7, 7][replica.rank], key=-replica.rank)
    assert replica.split(-1) is None
    if replica.rank == 0:
        assert group is None
        return
    assert (group.rank, group.size) == (3 - replica.rank, 3)
    assert group.all_gather_object(replica.rank) == [3, 2, 1]
    inner = group.split(group.rank // 2)
    assert inner.all_reduce(replica.rank).item() == [1, 5, 5][replica.rank - 1]


@scenario
def a_group_ends_with_its_run(device):
    group = device.run(lambda replica: replica.split(0))[0]
    with pytest.raises(pardev.Error, match="only until"):
        group.barrier()


@scenario
def a_failure_in_one_group_ends_the_other(device):
    def step(replica):
        row, column = replica.split(replica.rank // 2), replica.split(replica.rank % 2)
        row.all_reduce(np.zeros(2 if replica.rank == 3 else 1))
        column.barrier()

    fails(device, step, "INVALID_ARGUMENT", "disagree")


@on_every_replica
def started_calls_go_on_while_python_computes(replica):
    x = np.full(100_000, float(replica.rank))
    if replica.rank != 0:
        replica.receive(0, (), "int64")
    request = replica.start_all_reduce(x, out=x)
    if replica.rank == 0:
        assert not request.done()
        with pytest.raises(TimeoutError):
            request.wait(0.01)
        for rank in 1, 2, 3:
            replica.send(0, rank)
    while x[-1] != 6 and not replica.stop_requested:  # Nobody waits or polls.
        time.sleep(0.001)
    assert request.wait() is request.wait(0) is x
    request.cancel()
    assert request.done() and request.source is None and set(x) == {6}


@on_every_replica
def started_and_blocking_calls_keep_their_order(replica):
    requests = [replica.start_all_reduce(i + replica.rank) for i in range(300)]
    barrier = replica.start_barrier()
    x = np.full((2, 3), replica.rank, order="F")
    if replica.rank == 1:
        replica.start_all_reduce(x, out=x).wait()
    else:
        replica.all_reduce(x, out=x)
    assert barrier.done() and barrier.wait() is None and (x == 6).all()
    assert [r.wait().item() for r in requests] == [4 * i + 6 for i in range(300)]


@scenario
def dropped_requests_finish(device):
    def step(replica):
        total, received = np.zeros(50_000), np.zeros(4)
        replica.start_all_reduce(np.full(50_000, replica.rank + 1.0), out=total)
        replica.start_receive((replica.rank - 1) % 4, out=received[::2])
        replica.start_send(np.full(2, 5.0), (replica.rank + 1) % 4)
        return total, received, replica.start_all_gather(replica.rank)

    for total, received, request in device.run(step):
        assert set(total) == {10} and received.tolist() == [5, 0, 5, 0]
        assert request.done() and request.wait().tolist() == [0, 1, 2, 3]


@on_every_replica
def dropped_requests_do_not_pile_up(replica):
    arrays = []
    for _ in range(50):
        x = np.ones(10)
        arrays.append(weakref.ref(x))
        replica.start_all_reduce(x, out=x)
        replica.barrier()
    gc.collect()
    assert sum(array() is not None for array in arrays) <= 3


@on_every_replica
def transfers_match_by_tag_and_from_any_source(replica):
    if replica.rank != 0:
        sends = [
            replica.start_send(np.full(70_000, 10 * replica.rank + tag), 0, tag=tag)
            for tag in (1, 2)
        ]
        assert [send.wait() for send in sends] == [None, None]
        return
    for tag, outs in (2, [None] * 3), (1, list(np.zeros((3, 70_000), int))):
        requests = [
            replica.start_receive(None, 70_000, int, tag=tag, out=out) for out in outs
        ]
        values = [set(np.asarray(request.wait())) for request in requests]
        assert values == [{10 * request.source + tag} for request in requests]
        assert {request.source for request in requests} == {1, 2, 3}


@scenario
def a_started_call_that_fails_fails_the_run(device):
    def mismatch(replica):
        replica.start_all_reduce(np.zeros(1 + replica.rank // 3))

    def wrong_out(replica):
        replica.start_all_gather(1.0, out=np.zeros(4 + replica.rank // 3))

    def cancel(replica):
        request = replica.start_receive(None, 1, float)
        if replica.rank == 2:
            request.cancel()
        request.wait()

    def abandon(replica):
        replica.start_receive(None, 1, float)
        if replica.rank == 1:
            raise pardev.Error("NOT_FOUND", "no data")

    fails(device, mismatch, "INVALID_ARGUMENT", "disagree")
    fails(device, wrong_out, "INVALID_ARGUMENT", "out is")
    fails(device, cancel, "CANCELLED", "cancelled")
    fails(device, abandon, "NOT_FOUND", "no data")
    for arguments, match in [
        ({"source": -1}, "source=None"),
        ({"source": 4}, "4"),
        ({"tag": -1}, "tag"),
        ({"shape": 2}, "out is"),
    ]:
        fails(
            device,
            lambda r, arguments=arguments: r.start_receive(out=np.ones(1), **arguments),
            "INVALID_ARGUMENT",
            match,
        )


@on_every_replica
def a_dict_pairs_by_key(replica):
    items = [("b", np.full(9000, replica.rank)), (3, 1.5), ("a", np.int8([1, 2]))]
    xs = dict(items[:: -1 if replica.rank % 2 else 1])
    sums = replica.all_reduce_many(xs)
    assert list(sums) == list(xs)
    assert (set(sums["b"]), sums[3].item(), sums["a"].tolist()) == ({6}, 6, [4, 8])
    assert set(replica.broadcast_many(xs, root=2)["b"]) == {2}
    assert (replica.all_reduce_many([]), replica.broadcast_many({})) == ([], {})


@on_every_replica
def tied_arrays_are_reduced_once(replica):
    tied, other = np.ones(20_000), np.ones((3, 2))
    xs = [tied, other.T, tied, tied[5000:]]
    assert replica.all_reduce_many(xs, out=xs) is xs
    assert set(tied) == set(other.flat) == {4}
    a, b = np.ones(20_000), np.full(20_000, 2.0)
    replica.all_reduce_many([a, b], out=[b, a])
    assert (set(a), set(b)) == ({8}, {4})


@on_every_replica
def a_list_is_still_one_array_for_the_other_calls(replica):
    assert replica.all_reduce([1, 2]).tolist() == [4, 8]
    assert replica.broadcast([np.ones(2), np.ones(2)]).shape == (2, 2)


@scenario
def lists_that_differ_are_refused(device):
    for own, usual, out, match in [
        ({"accuracy": 2}, {"loss": 1}, None, "'accuracy'|'loss'"),
        ([1, 2], [1], None, "disagree"),
        ([1, None], [1, 2], None, "entry 1 is None"),
        (np.ones(2), [1, 2], None, "a list or a dict"),
        ({0.5: 1}, {0: 1}, None, "str or an int"),
        ([1], [1], [], "list of 1"),
        ({"w": 1}, {"w": 1}, {"v": np.ones(1)}, "keys of the input"),
        ({"w": 1}, {"w": 1}, {"w": np.ones(1)}, "'w': out is"),
    ]:

        def step(replica, own=own, usual=usual, out=out):
            if replica.rank == 2:
                replica.all_reduce_many(own, out=out)
            replica.all_reduce_many(usual)

        fails(device, step, "INVALID_ARGUMENT", match)


@scenario
def uneven_rows_move(device):
    def sent(rank):
        return np.repeat(10 * rank + np.arange(4), (np.arange(4) + rank) % 3)

    def received(rank):
        return [x for peer in range(4) for x in sent(peer) if x % 10 == rank]

    def step(replica):
        rank = replica.rank
        rows = (np.arange(4) + rank) % 3
        there = replica.all_to_all(sent(rank), send_rows=rows)
        assert there.tolist() == received(rank)
        back = replica.all_to_all(there, send_rows=replica.all_to_all(rows))
        assert_array_equal(back, sent(rank))
        joined = np.concatenate([sent(peer) for peer in range(4)])
        assert_array_equal(
            replica.gather(sent(rank), root=3), joined if rank == 3 else sent(rank)
        )
        part = replica.scatter(np.arange(6) * rank, root=1)
        assert_array_equal(part, np.array_split(np.arange(6), 4)[rank])

    device.run(step)
    ranks = range(device.first_rank, device.first_rank + device.size)
    result = device.all_to_all(
        device.pack(map(sent, ranks)), send_rows=[(np.arange(4) + r) % 3 for r in ranks]
    )
    assert [part.tolist() for part in device.unpack(result)] == [*map(received, ranks)]
    fails(
        device,
        lambda replica: replica.all_to_all([1, 2], send_rows=[1, 1, 0, replica.rank]),
        "INVALID_ARGUMENT",
        "adds up to",
    )


@on_every_replica
def objects_travel(replica):
    def of(rank):
        return [None, "text", {"big": bytes(300_000)}, range(3)][rank]

    own, everyones = of(replica.rank), [of(rank) for rank in range(4)]
    assert replica.all_gather_object(own) == everyones
    assert replica.gather_object(own, 1) == (everyones if replica.rank == 1 else None)
    assert [replica.broadcast_object(own, root) for root in range(4)] == everyones
    assert replica.broadcast_object(threading.Lock() if replica.rank else 5) == 5


class Unreadable:
    def __reduce__(self):
        return pickle.loads, (b"",)


@scenario
def a_bad_object_fails_every_rank(device):
    returned = []
    for name, bad, match in [
        ("all_gather_object", threading.Lock(), "rank 2.*cannot pickle a lock"),
        ("gather_object", Unreadable(), "cannot unpickle the object of rank 2"),
    ]:

        def step(replica, name=name, bad=bad):
            with contextlib.suppress(pardev.Error):
                returned.append(getattr(replica, name)(bad if replica.rank == 2 else 1))

        fails(device, step, "INVALID_ARGUMENT", match)
    assert not returned
    fails(device, lambda r: r.broadcast_object(1, 4), "INVALID_ARGUMENT", "4")
    fails(
        device,
        lambda r: r.broadcast_object(1, r.rank // 3),
        "INVALID_ARGUMENT",
        "disagree",
    )


@pytest.fixture(scope="module")
def four():
    with pardev.ParallelDevice([f"cpu:{i}" for i in range(4)], timeout=60) as device:
        yield device


@pytest.mark.parametrize("run", SCENARIOS, ids=lambda run: run.__name__)
def test_on_threads(four, run):
    run(four)


@pytest.mark.parametrize(
    ("launcher", "count", "backend"),
    [
        ("pardev_run", 4, "shared_memory"),
        ("pardev_run", 2, "shared_memory"),
        ("mpirun", 2, "mpi"),
    ],
)
def test_on_processes(run_job, launcher, count, backend):
    run_job(launcher, count, __file__, str(4 // count), backend)


@pytest.mark.parametrize("name", ["all_reduce_many", "start_all_reduce_many"])
def test_replicas_must_not_share_an_out(four, name):
    shared = np.ones(4)

    def step(replica):
        xs = [np.ones(1), shared]
        getattr(replica.split(replica.rank % 2), name)(xs, out=xs)

    fails(four, step, "INVALID_ARGUMENT", "shares memory")


def test_a_started_call_needs_no_gil(pair):
    xs = [np.ones(1000), np.ones(1000)]
    both_started = threading.Barrier(2)

    def step(replica):
        x = xs[replica.rank]
        replica.start_all_reduce(x, out=x)
        both_started.wait()
        while x[-1] != 2:  # Never lets go of the GIL.
            pass

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1000)
    try:
        pair.run(step)
    finally:
        sys.setswitchinterval(interval)
    assert_array_equal(xs, 2)


@pytest.mark.parametrize("ending", ["request.wait()", "request.wait(1000)", "pass"])
def test_ctrl_c_ends_a_started_call(run_script, ending):
    assert run_script(f"""
        def step(replica):
            request = replica.start_receive(None, 1, float)
            if replica.rank == 0:
                threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()
            {ending}

        try:
            device.run(step)
        except KeyboardInterrupt:
            print(device.all_reduce(1).item())
    """) == ["2"]


if __name__ == "__main__":
    components = [f"cpu:{i}" for i in range(int(sys.argv[1]))]
    with pardev.ParallelDevice(components, backend=sys.argv[2], timeout=60) as spanning:
        for run in SCENARIOS:
            run(spanning)
    print("passed")
