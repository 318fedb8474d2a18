"""Each collective, on the device and on a replica, against NumPy."""

import functools
import os

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import pardev

SIZE = 3
DTYPES = [*"?bBhHiIqQefd", ml_dtypes.bfloat16]
OPS = {
    "sum": np.add,
    "prod": np.multiply,
    "min": np.minimum,
    "max": np.maximum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
}
# The name, its arguments, and each rank's result for the inputs `xs`.
CASES = [
    ("all_reduce", {}, lambda xs: [sum(xs)] * SIZE),
    ("all_reduce", {"op": "mean"}, lambda xs: [sum(xs) / SIZE] * SIZE),
    ("reduce", {"root": 1}, lambda xs: [xs[0], sum(xs), xs[2]]),
    ("broadcast", {}, lambda xs: [xs[0]] * SIZE),
    ("broadcast", {"root": 2}, lambda xs: [xs[2]] * SIZE),
    ("all_gather", {}, lambda xs: [np.concatenate(xs)] * SIZE),
    ("gather", {"root": 1}, lambda xs: [xs[0], np.concatenate(xs), xs[2]]),
    ("scatter", {"root": 2}, lambda xs: np.split(xs[2], SIZE)),
    ("reduce_scatter", {"op": "max"}, lambda xs: np.split(np.max(xs, 0), SIZE)),
    (
        "all_to_all",
        {},
        lambda xs: list(np.concatenate([np.split(x, SIZE) for x in xs], axis=1)),
    ),
]


@pytest.fixture(scope="module")
def trio():
    components = os.environ.get("PARDEV_TEST_TRIO", "cpu:0,cpu:1,cpu:2")
    return pardev.ParallelDevice(components.split(","), timeout=60)


def inputs(shape, dtype=np.float32):
    return list(np.random.default_rng(0).integers(0, 5, (SIZE, *shape)).astype(dtype))


def assert_all_equal(results, expected):
    for result, wanted in zip(results, expected, strict=True):
        assert_array_equal(np.asarray(result), wanted, strict=True)


def on_device(device, name, xs, arguments, outs=None):
    result = getattr(device, name)(device.pack(xs), **arguments, out=outs)
    return device.unpack(result) if outs is None else result


def on_replicas(device, name, xs, arguments, outs=None):
    def call(replica):
        out = None if outs is None else outs[replica.rank]
        return getattr(replica, name)(xs[replica.rank], **arguments, out=out)

    return device.run(call)


def started(device, name, xs, arguments, outs=None):
    def call(replica):
        out = None if outs is None else outs[replica.rank]
        start = getattr(replica, f"start_{name}")
        return start(xs[replica.rank], **arguments, out=out).wait()

    return device.run(call)


both_ways = pytest.mark.parametrize("call", [on_device, on_replicas])


@pytest.mark.parametrize("call", [on_device, on_replicas, started])
@pytest.mark.parametrize("shape", [(6, 2), (0, 2), (3, 0), (30003,)])
@pytest.mark.parametrize(("name", "arguments", "reference"), CASES)
def test_values(trio, call, shape, name, arguments, reference):
    xs = inputs(shape)
    expected = reference(inputs(shape))
    results = call(trio, name, xs, arguments)
    assert_all_equal(results, expected)
    assert not any(np.shares_memory(r, x) for r in results for x in xs)

    for step in (1, -2):
        whole = [np.full((*e.shape, 2), -7, e.dtype) for e in expected]
        outs = [
            np.full_like(e, -7) if step == 1 else w[::-1, ..., 0]
            for e, w in zip(expected, whole, strict=True)
        ]
        results = call(trio, name, xs, arguments, outs)
        assert all(result is out for result, out in zip(results, outs, strict=True))
        assert_all_equal(outs, expected)
        assert all((w[..., 1] == -7).all() for w in whole)
    assert_all_equal(xs, inputs(shape))

    # In place, or else into the start of the input.
    if max(map(len, expected)) <= shape[0]:
        outs = xs if expected[0].shape == shape else [x[: len(x) // SIZE] for x in xs]
        call(trio, name, xs, arguments, outs)
        assert_all_equal(outs, expected)


@both_ways
@pytest.mark.parametrize("dtype", DTYPES)
def test_every_dtype_and_reduction(trio, call, dtype):
    xs = inputs((37,), dtype)
    for op, function in OPS.items():
        if op in ("and", "or", "xor") and xs[0].dtype.kind not in "biu":
            continue
        expected = functools.reduce(function, xs)
        assert_all_equal(call(trio, "all_reduce", xs, {"op": op}), [expected] * SIZE)


@both_ways
def test_uneven_rows(trio, call):
    xs = [np.full((rows, 2), rows) for rows in (2, 0, 3)]
    assert_all_equal(call(trio, "all_gather", xs, {}), [np.concatenate(xs)] * SIZE)
    assert_all_equal(call(trio, "all_gather", [4, 5, 6], {}), [[4, 5, 6]] * SIZE)
    xs = inputs((4,))
    assert_all_equal(call(trio, "reduce_scatter", xs, {}), np.array_split(sum(xs), 3))


def test_out_may_be_a_parallel_tensor(pair):
    a, b = np.array([1, 2]), np.array([10, 20])
    x = pair.pack([a, b])
    assert pair.all_reduce(x, out=x) is x
    pair.run(lambda replica: replica.all_reduce(x, out=x))
    assert a.tolist() == b.tolist() == [22, 44]


def tangle(how, size):
    """Inputs and outs in which one replica's out is another's input."""
    whole = np.arange(4.0 * size).reshape(4, size)
    a, b, c, d = whole
    return {
        "rotated": ([a, b, c], [b, c, a]),
        "shifted": ([a, b, c], np.split(whole.ravel()[1:][: 3 * size], 3)),
        "reversed": ([a, b, c], [d, a[::-1], c]),
        "one_input": ([a, a, a], [a, b, c]),
    }[how]


TANGLES = ["rotated", "shifted", "reversed", "one_input"]


@pytest.mark.parametrize("how", TANGLES)
@pytest.mark.parametrize("size", [6, 30003])
def test_on_the_device_out_may_be_any_input(trio, how, size):
    for name, arguments in [
        ("all_reduce", {}),
        ("reduce", {"root": 1}),
        ("broadcast", {"root": 1}),
        ("all_to_all", {}),
        ("send_receive", {"source": 1, "to": 2}),
    ]:
        xs, outs = tangle(how, size)
        expected = on_device(trio, name, xs, arguments)
        on_device(trio, name, xs, arguments, outs)
        assert_all_equal(outs, [np.asarray(part) for part in expected])


@pytest.mark.parametrize("how", TANGLES)
def test_a_replica_may_not_overwrite_the_input_of_another(trio, raises_error, how):
    xs, outs = tangle(how, 6)
    with raises_error("INVALID_ARGUMENT", "shares memory with the input of rank"):
        on_replicas(trio, "all_reduce", xs, {}, outs)
    assert_all_equal(xs, tangle(how, 6)[0])


def test_one_array_for_every_replica(pair, raises_error):
    x = np.ones(2)
    packed = pair.pack([x, x])
    for _ in range(10):
        pair.all_reduce(packed, out=packed)
    pair.run(lambda replica: replica.broadcast(x, out=x))
    for value in (x, packed):
        with raises_error("INVALID_ARGUMENT", "shares memory with the input"):
            pair.run(lambda replica, v=value: replica.all_reduce(v, out=v))
    assert x.tolist() == [1024, 1024]


@both_ways
def test_outs_may_share_memory_only_for_equal_results(trio, raises_error, call):
    xs = inputs((6,))
    whole = np.zeros((6, SIZE), np.float32)
    call(trio, "reduce", xs, {}, list(whole.T))
    assert_all_equal(whole.T, [sum(xs), xs[1], xs[2]])
    flat = whole.ravel()
    call(trio, "all_gather", xs, {}, [flat] * SIZE)
    assert_array_equal(flat, np.concatenate(xs))
    for name, outs in [
        ("all_to_all", [flat[:6]] * SIZE),
        ("reduce", [whole[:, 0]] * SIZE),
        ("all_reduce", [flat[:6], flat[5:11], flat[12:]]),
    ]:
        with raises_error("INVALID_ARGUMENT", "shares memory with the out of rank"):
            call(trio, name, xs, {}, outs)


def test_an_input_of_one_call_may_be_the_out_of_the_next(pair):
    shared = np.ones(2)

    def step(replica):
        mine = np.full(2, 0.5)
        for _ in range(50):
            replica.all_reduce(shared)
            replica.all_reduce(mine, out=None if replica.rank else shared)
            replica.barrier()

    pair.run(step)
    assert shared.tolist() == [1, 1]


def test_transfers(trio):
    moved = trio.send_receive(trio.pack([[1], [2], [3, 4]]), source=2, to=0)
    assert [part.tolist() for part in trio.unpack(moved)] == [[3, 4], [2], [3, 4]]

    def ring(replica):
        x = np.array([replica.rank])
        after, before = (replica.rank + 1) % SIZE, (replica.rank - 1) % SIZE
        return replica.send_receive(x, to=after, source=before, out=x).item()

    assert trio.run(ring) == [2, 0, 1]

    def scatter(replica):
        if replica.rank == 0:
            replica.send([1.5, 2.5], to=1)
            return replica.send(np.int8(7), to=2)
        if replica.rank == 1:
            return replica.receive(0, [2], "float64").tolist()
        return replica.receive(0, out=np.zeros((), np.int8)).tolist()

    assert trio.run(scatter) == [None, [1.5, 2.5], 7]


@pytest.mark.parametrize("shape", [2, np.int64(2), [2], np.array([2])])
def test_the_shape_of_a_receive(pair, shape):
    def step(replica):
        if replica.rank == 0:
            return replica.send([1, 2], to=1)
        return replica.receive(0, shape, int).tolist()

    assert pair.run(step)[1] == [1, 2]


def test_barrier(trio):
    arrived = []

    def meet(replica):
        arrived.append(replica.rank)
        replica.barrier()
        return len(arrived)

    assert trio.run(meet) == [SIZE] * SIZE
    trio.barrier()


@both_ways
@pytest.mark.parametrize(
    ("name", "xs", "arguments", "outs", "text"),
    [
        ("all_reduce", [np.ones(2), np.ones(3)], {}, None, r"float64\[3\]"),
        ("all_reduce", [1, 2], {"op": "avg"}, None, "must be one of sum, prod"),
        ("all_reduce", [1.0, 2.0], {"op": "xor"}, None, "xor"),
        ("broadcast", [1, 2], {"root": 2}, None, "no rank 2"),
        ("reduce_scatter", [1, 2], {}, None, "scalar"),
        ("all_to_all", [[1], [2]], {}, None, "evenly"),
        ("send_receive", [1, 2], {"source": 0, "to": 5}, None, "rank 5"),
        ("all_reduce", [[1.0], [2.0]], {}, [np.ones(2)] * 2, r"out is float64\[2\]"),
        ("all_reduce", [[1], [2]], {}, [np.ones(1)] * 2, "result is int64"),
        ("all_reduce", [[1], [2]], {}, [[0], [0]], "cannot write to this list"),
    ],
)
def test_bad_calls(pair, raises_error, call, name, xs, arguments, outs, text):
    with raises_error("INVALID_ARGUMENT", text):
        call(pair, name, xs, arguments, outs)


def test_an_unpacked_input_is_mirrored_but_a_list_of_arrays_is_refused(
    pair, raises_error
):
    assert pair.all_reduce([1, 2]).tolist() == [2, 4]
    with raises_error("INVALID_ARGUMENT", "pack them"):
        pair.all_reduce([np.ones(2), np.ones(2)])


@pytest.mark.parametrize("name", ["send_receive", "all_reduce", "broadcast"])
@pytest.mark.parametrize("wrong", range(SIZE))
def test_a_failed_call_writes_nothing(trio, raises_error, name, wrong):
    arguments = {"source": 0, "to": 1} if name == "send_receive" else {}
    outs = [np.full(2 + (rank == wrong), -1, np.float32) for rank in range(SIZE)]
    with raises_error("INVALID_ARGUMENT", "out is"):
        on_device(trio, name, inputs((2,)), arguments, outs)
    assert all((out == -1).all() for out in outs)


@both_ways
@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
def test_complex_reductions(trio, raises_error, call, dtype):
    xs = [(3 * x + 3j * x[::-1]).astype(dtype) for x in inputs((37,))]
    for op, expected in [
        ("sum", sum(xs)),
        ("prod", xs[0] * xs[1] * xs[2]),
        ("mean", sum(xs) / SIZE),
    ]:
        assert_all_equal(call(trio, "all_reduce", xs, {"op": op}), [expected] * SIZE)
    with raises_error("INVALID_ARGUMENT", "not defined on complex"):
        call(trio, "all_reduce", xs, {"op": "max"})


FORMATS = "e3m4 e4m3 e4m3b11fnuz e4m3fn e4m3fnuz e5m2 e5m2fnuz e8m0fnu"
FLOAT8 = [getattr(ml_dtypes, f"float8_{name}") for name in FORMATS.split()]


@both_ways
@pytest.mark.parametrize("dtype", [np.complex64, np.complex128, *FLOAT8])
def test_complex_and_float8_are_moved(trio, call, dtype):
    size = SIZE * 96 * np.dtype(dtype).itemsize
    xs = list(np.arange(size).astype(np.uint8).view(dtype).reshape(SIZE, 48, 2))
    for name, arguments, reference in CASES:
        if "reduce" in name:
            continue
        expected = reference(xs)
        outs = [np.empty_like(e)[::-1] for e in expected]
        call(trio, name, xs, arguments, outs)
        for results in (call(trio, name, xs, arguments), outs):
            for result, wanted in zip(results, expected, strict=True):
                assert result.dtype == dtype
                assert np.asarray(result).tobytes() == wanted.tobytes()


def test_float8_is_received_but_not_reduced(pair, raises_error):
    x = np.array([1.5, -2], ml_dtypes.float8_e4m3fn)

    def step(replica):
        if replica.rank == 0:
            return replica.send(x, to=1)
        return replica.receive(0, 2, "float8_e4m3fn").tolist()

    assert pair.run(step)[1] == [1.5, -2]
    with raises_error("INVALID_ARGUMENT", "wider float"):
        pair.all_reduce(x)


def test_lists_objects_and_groups(trio):
    def step(replica):
        rank = replica.rank
        xs = {"small": np.float32([rank]), "large": np.full(9000, rank)}
        assert replica.all_reduce_many(xs, out=xs) is xs
        assert {*xs["small"], *xs["large"]} == {3}
        assert [x.item() for x in replica.broadcast_many([rank, 0.5], 2)] == [2, 0.5]
        assert replica.all_gather_object("x" * rank) == ["", "x", "xx"]
        assert replica.broadcast_object({rank}, 1) == {1}
        moved = replica.all_to_all([rank] * 3, send_rows=[0, 1, 2])
        assert moved.tolist() == np.repeat([0, 1, 2], rank).tolist()
        ring = replica.split(0, key=-rank)
        ring.start_send(rank, (ring.rank + 1) % SIZE)
        return ring.start_receive(out=np.zeros((), int)).wait().item()

    assert trio.run(step) == [1, 2, 0]
