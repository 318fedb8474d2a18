"""Collectives, their gradients, and what happens when they fail."""

import os
import signal
import threading
import time

import numpy as np
import pytest
import tensorflow as tf


@pytest.mark.parametrize(
    ("op", "expected"),
    [
        ("sum", [5, 3]),
        ("mean", [2, 1]),
        ("prod", [6, -4]),
        ("min", [2, -1]),
        ("max", [3, 4]),
        ("xor", [1, -5]),
    ],
)
def test_reductions(either, compiled, op, expected):
    x = either.of([2, -1], [3, 4])
    with either:
        result = compiled(lambda x: either.all_reduce(x, op))(x)
    either.expect(result, expected, expected)
    either.expect(x, [2, -1], [3, 4])


def test_every_dtype(device, compiled):
    names = "int8 uint8 int16 uint16 int32 uint32 int64 uint64 half bfloat16 double"
    dtypes = [tf.as_dtype(name) for name in names.split()]
    inputs = [device.of([1, 2], [3, 4], dtype=dtype) for dtype in dtypes]
    totals = compiled(device.all_reduce)([*inputs, None, device.of(True, False)])
    assert [total.dtype for total in totals[:-2]] == dtypes
    assert all(total.numpy().tolist() == [4, 6] for total in totals[:-2])
    assert totals[-2] is None
    assert bool(totals[-1])


def test_means_do_not_overflow(device):
    assert float(device.all_reduce(device.of(4e4, 4e4, dtype=tf.half), "mean")) == 4e4
    most = 2**31 - 1
    assert int(device.all_reduce(device.of(most, most), "mean")) == most


def test_broadcast_and_uneven_gather(three, compiled):
    @compiled
    def exchange(rows, scalar):
        return three.broadcast(scalar, root=2), three.all_gather([rows, scalar])

    rows = three.of(np.ones((2, 2)), np.ones((0, 2)), np.full((1, 2), 3.0))
    last, (joined, stacked) = exchange(rows, three.of(5, 6, 7))
    three.expect(last, 7, 7, 7)
    three.expect(joined, *[[[1, 1], [1, 1], [3, 3]]] * 3)
    three.expect(stacked, *[[5, 6, 7]] * 3)


def test_large_and_empty(device, compiled):
    values = np.random.default_rng(0).normal(size=(2, 1_000_003)).astype(np.float32)
    large, empty = compiled(device.all_reduce)([device.of(*values), device.of([], [])])
    np.testing.assert_array_equal(large.numpy(), values[0] + values[1])
    assert empty.numpy().shape == (0,)


def test_buffers_are_shared_with_tensorflow(device, compiled):
    def address(tensor):
        return np.asarray(memoryview(tensor)).ctypes.data

    first, second = tf.ones([1000]), tf.zeros([1000])
    packed = device.pack([first, second])
    assert [*map(address, device.unpack(packed))] == [address(first), address(second)]
    at_root, _ = device.unpack(compiled(device.broadcast)(packed))
    assert address(at_root) == address(first)


def test_xla_runs_functions_but_no_collective(device):
    x = device.of(1.0, 2.0)
    assert device.values(tf.function(lambda x: x * x, jit_compile=True)(x)) == [1, 4]
    with pytest.raises(tf.errors.InvalidArgumentError, match="PardevCollective"):
        tf.function(device.all_reduce, jit_compile=True)(x)


def test_collectives_in_a_loop_on_one_repeated_component(make):
    device = make(["CPU:0"] * 5)

    @tf.function
    def accumulate(x):
        total = 0
        for i in tf.range(20):
            total += device.all_reduce(x * i) - device.all_reduce(x, "max")
        return total

    assert int(accumulate(device.device_ids)) == 10 * 190 - 4 * 20


def test_branches_match_by_order(device):
    @tf.function
    def branch(rank):
        if rank == 0:
            return device.broadcast(tf.constant(6.0)) - 4
        return device.broadcast(tf.constant(0.0))

    assert device.values(branch(device.device_ids)) == [2.0, 6.0]


COLLECTIVES = {
    "sum": (lambda d, x: d.all_reduce(x), lambda xs: tf.add_n(xs)),
    "mean": (lambda d, x: d.all_reduce(x, "mean"), lambda xs: tf.add_n(xs) / 3),
    "max": (lambda d, x: d.all_reduce(x, "max"), lambda xs: tf.reduce_max(xs, 0)),
    "prod": (lambda d, x: d.all_reduce(x, "prod"), lambda xs: tf.reduce_prod(xs, 0)),
    "broadcast": (lambda d, x: d.broadcast(x, 1), lambda xs: xs[1] + 0 * sum(xs)),
    "all_gather": (lambda d, x: d.all_gather(x), lambda xs: tf.concat(xs, 0)),
}


@pytest.mark.parametrize("tape", ["eager", "inside", "outside"])
@pytest.mark.parametrize("name", COLLECTIVES)
def test_gradients_equal_those_of_one_device(three, name, tape):
    ours, reference = COLLECTIVES[name]
    values = [[1.0, 5.0, 0.0], [2.0, 5.0, 3.0], [4.0, -1.0, 2.0]]
    if name == "all_gather":
        values = [[1.0, 5.0], [2.0], [4.0, -1.0, 2.0]]

    def loss_of(y, scale):
        return tf.reduce_sum(tf.cumsum(y * y)) * scale

    xs = [tf.constant(value) for value in values]
    with tf.GradientTape() as plain:
        plain.watch(xs)
        loss = sum(loss_of(reference(xs), scale) for scale in (1.0, 2.0, 3.0))
    expected = plain.gradient(loss, xs)

    def forward(x, scale):
        return loss_of(ours(three, x), scale)

    def gradient(x, scale):
        with tf.GradientTape() as inner:
            inner.watch(x)
            loss = (tf.function(forward) if tape == "outside" else forward)(x, scale)
        return inner.gradient(loss, x)

    x, scale = three.of(*values), three.of(1.0, 2.0, 3.0)
    with three:
        result = (tf.function(gradient) if tape == "inside" else gradient)(x, scale)
    three.expect(result, *(part.numpy() for part in expected))


def test_a_backward_pass_keeps_its_order(device):
    """Each replica is slow on another branch, so an unordered pass would cross."""
    total = tf.function(device.all_reduce)

    def delayed(x, slow):
        @tf.custom_gradient
        def identity(x):
            def backward(gradient):
                def pause(gradient, slow):
                    time.sleep(0.2 * slow)
                    return gradient

                paused = tf.numpy_function(pause, [gradient, slow], tf.float32)
                return tf.reshape(paused, [])

            return tf.identity(x), backward

        return identity(x)

    @tf.function
    def loss(a, b):
        rank = device.device_ids
        return delayed(total(a), rank) + 10 * delayed(total(b), 1 - rank)

    a, b = device.of(1.0, 2.0), device.of(3.0, 4.0)
    with device:
        with tf.GradientTape() as tape:
            tape.watch([a, b])
            value = loss(a, b)
        gradients = tape.gradient(value, [a, b])
    assert [device.values(gradient) for gradient in gradients] == [[2, 2], [20, 20]]


def test_the_gradient_of_collectives_in_a_loop(device):
    @tf.function
    def power(x):
        for _ in tf.range(3):
            x = device.all_reduce(x * 2)
        return x

    x = device.of(1.0, 2.0)
    with device, tf.GradientTape() as tape:
        tape.watch(x)
        y = power(x)
    assert (float(y), float(tape.gradient(y, x))) == (96.0, 64.0)


@pytest.mark.parametrize("name", ["broadcast", "all_gather", "prod"])
def test_gradients_in_a_loop_and_a_branch(device, name):
    def step(x):
        return tf.reduce_sum(COLLECTIVES[name][0](device, x * x))

    def loss(x):
        for _ in tf.range(2):
            x = step(x)
        if x > 0:
            x = step(x)
        return x

    def gradient(function):
        x = device.of(0.5, 1.0)
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = function(x)
        return device.values(tape.gradient(y, x))

    with device:
        assert gradient(tf.function(loss)) == pytest.approx(gradient(loss))


def test_gradients_through_pack_and_unpack(device):
    xs = [tf.constant([1.0, 2.0]), tf.constant([3.0])]
    with tf.GradientTape() as tape:
        tape.watch(xs)
        squares = device.unpack(device.pack(xs) ** 2)
        loss = 10 * tf.reduce_sum(squares[0])
    assert [g.numpy().tolist() for g in tape.gradient(loss, xs)] == [[20, 40], [0]]


def assert_recovered(device):
    device.expect(device.all_reduce(device.device_ids), 1, 1)
    device.expect(tf.function(device.all_reduce)(device.device_ids), 1, 1)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda d: d.all_reduce(d.of([1.0], [1.0, 2.0])), r"float32\[1\]"),
        (lambda d: d.all_reduce(d.device_ids, "median"), "no reduction"),
        (lambda d: d.all_reduce(d.of(1.0, 2.0), "xor"), "xor"),
        (lambda d: d.all_reduce(d.of("a", "b")), "string"),
        (lambda d: d.broadcast(d.device_ids, 2), "root"),
    ],
)
def test_a_bad_call_fails_and_the_next_works(device, call, message):
    with pytest.raises(tf.errors.InvalidArgumentError, match=message):
        call(device)
    assert_recovered(device)


def test_a_mismatch_in_a_function(device):
    gather = tf.function(lambda rank: device.all_reduce(tf.ones([rank + 1])))
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"float32\[2\]"):
        gather(device.device_ids)
    assert_recovered(device)


def test_an_assertion_is_the_cause(device):
    @tf.function
    def checked(flag):
        tf.debugging.Assert(flag, ["not flagged"])
        return device.all_reduce(tf.cast(flag, tf.int32))

    with pytest.raises(tf.errors.InvalidArgumentError, match="not flagged") as error:
        checked(device.of(True, False))
    assert "rank 1 (CPU:1)" in error.value.message
    assert int(checked(device.of(True, True))) == 2


def test_a_skipped_collective_fails_at_once(device):
    @tf.function
    def skip(rank):
        return device.all_reduce(rank) if rank == 0 else rank

    with pytest.raises(tf.errors.OpError, match=r"rank 1 \(CPU:1\)") as error:
        skip(device.device_ids)
    assert not isinstance(error.value, tf.errors.DeadlineExceededError)
    assert_recovered(device)


def stall(device, started=lambda: None):
    """Rank 1 loops for ever, while rank 0 waits for it in a collective."""

    @tf.function
    def run(rank):
        tf.numpy_function(started, [], [])
        step = tf.constant(0, tf.int64)
        while rank == 1 and step >= 0:
            step += 1
        return device.all_reduce(step)

    return run(device.device_ids)


def test_a_timeout(make):
    device = make(["CPU:0", "CPU:1"], timeout=3)
    with pytest.raises(tf.errors.DeadlineExceededError, match=r"rank 1 \(CPU:1\)"):
        stall(device)
    assert_recovered(device)


def once(action):
    first = threading.Lock()

    def started():
        if first.acquire(blocking=False):
            action()

    return started


def test_cancel(device):
    with pytest.raises(tf.errors.CancelledError):
        stall(device, once(threading.Timer(0.05, device.cancel).start))
    assert_recovered(device)


@pytest.fixture
def interruptible():
    """A shell starts background jobs with SIGINT ignored."""
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, previous)


def test_ctrl_c(device, interruptible):
    with pytest.raises(KeyboardInterrupt):
        stall(device, once(lambda: os.kill(os.getpid(), signal.SIGINT)))
    assert_recovered(device)


def test_ctrl_c_in_an_op_that_runs_once(device, interruptible):
    ordinary = tf.queue.FIFOQueue(1, tf.int32)
    with pytest.raises(KeyboardInterrupt), device:
        threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
        ordinary.dequeue()
    assert_recovered(device)


def test_ctrl_c_in_a_single_op(device, interruptible):
    with device:
        queue = tf.raw_ops.FIFOQueueV2(component_types=[tf.int32])
    with pytest.raises(KeyboardInterrupt), device:
        threading.Timer(0.2, os.kill, [os.getpid(), signal.SIGINT]).start()
        tf.raw_ops.QueueDequeueV2(handle=queue, component_types=[tf.int32])
    assert_recovered(device)


def test_a_signal_that_raises_nothing_cancels_nothing(device):
    seen = threading.Event()

    def wait():
        os.kill(os.getpid(), signal.SIGUSR1)
        return seen.wait(30)

    previous = signal.signal(signal.SIGUSR1, lambda *_: seen.set())
    try:
        with device:
            assert tf.function(lambda: tf.numpy_function(wait, [], tf.bool))()
    finally:
        signal.signal(signal.SIGUSR1, previous)


def test_concurrent_callers(device):
    results = {}

    def work(k):
        add = tf.function(device.all_reduce) if k % 2 else device.all_reduce
        x = device.of(k, 100)
        with device:
            results[k] = {int(add(x + i)) - 2 * i for i in range(50)}

    threads = [threading.Thread(target=work, args=[k]) for k in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == {k: {100 + k} for k in range(4)}
