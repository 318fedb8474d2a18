"""GPU components on the double of CUDA and NCCL.

test_gpu_components.py runs this in a job of two processes, with three GPUs in each.
"""

import contextlib
import ctypes
import os
import signal
import threading
import time

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.framework import load_library

from pardev.tensorflow import ParallelDevice

load_library.load_pluggable_device_library(os.environ["PARDEV_TEST_PLUGIN"])
double = ctypes.CDLL(os.environ["PARDEV_TEST_PLUGIN"])
double.HostBytes.restype = ctypes.c_int64
double.ShareNccl(os.environ["PARDEV_TEST_FOLDER"].encode())

# TensorFlow's GPU:i is then CUDA's device i + 1.
tf.config.set_visible_devices(tf.config.list_physical_devices("GPU")[1:], "GPU")
tf.config.threading.set_inter_op_parallelism_threads(2)

# A shell starts background jobs with SIGINT ignored.
signal.signal(signal.SIGINT, signal.default_int_handler)

FIRST = os.environ["RANK"] == "0"
GPUS = ["GPU:0", "GPU:1", "GPU:2"]


def by_process(body):
    """Halves the time of a local case: one process runs it in a function."""
    return tf.function(body) if FIRST else body


def connected(components, timeout=60, **options):
    device = ParallelDevice(components, timeout=timeout, **options)
    expect(device, device.all_reduce(device.device_ids), 3)
    return device


@pytest.fixture(scope="module")
def local():
    return connected(GPUS, communicator="self")


@pytest.fixture(scope="module")
def spanning():
    return connected(GPUS[:2] if FIRST else GPUS[2:], backend="nccl")


@pytest.fixture(params=["local", "spanning"])
def device(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["eager", "function"])
def compiled(request):
    return tf.function if request.param == "function" else lambda body: body


@pytest.fixture(autouse=True)
def _no_violations():
    yield
    assert double.CountViolations() == 0


def pack(device, values, dtype=None):
    """From one value for each rank of all processes."""
    own = values[device.first_rank :][: len(device.components)]
    with tf.device("CPU:0"):
        return device.pack([tf.constant(value, dtype) for value in own])


def expect(device, x, value):
    for part in device.unpack(x):
        np.testing.assert_array_equal(part.numpy(), value)


@contextlib.contextmanager
def on_gpus_alone(function=b"ncclAllReduce", calls=0):
    """Checks that no byte crosses to or from the host, and NCCL's calls."""
    host_bytes, before = double.HostBytes(), double.CountCalls(function)
    yield
    assert double.HostBytes() == host_bytes
    assert double.CountCalls(function) == before + calls


def memory_in_use():
    return tf.config.experimental.get_memory_info("GPU:0")["current"]


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def after_all_reduces(count, action):
    """Calls `action` on another thread, once NCCL has been given `count` more."""
    count += double.CountCalls(b"ncclAllReduce")

    def run():
        wait_until(lambda: double.CountCalls(b"ncclAllReduce") >= count)
        action()

    threading.Thread(target=run).start()


@contextlib.contextmanager
def hanging_all_reduces():
    double.HangAllReduces(True)
    try:
        yield
    finally:
        double.HangAllReduces(False)


def test_nccl_moves_the_data(device, compiled):
    assert device.backend == "nccl"
    ranks = len(device.components)
    values = np.arange(3000, dtype=np.float32).reshape(3, 1000)
    x = pack(device, values)
    with device:  # The plugin's Neg writes late, on TensorFlow's stream.
        with on_gpus_alone(b"ncclAllReduce", 2 * ranks):
            total, plain = compiled(lambda x: device.all_reduce([-x, x]))(x)
        with on_gpus_alone(b"ncclBroadcast", ranks):
            last = compiled(lambda x: -device.broadcast(x, root=2))(x)
        with on_gpus_alone(b"ncclAllGather", ranks):
            everything = compiled(device.all_gather)(x)
    expect(device, total, -values.sum(axis=0))
    expect(device, plain, values.sum(axis=0))
    expect(device, last, -values[2])
    expect(device, everything, values.ravel())
    assert tuple(p.backing_device for p in device.unpack(total)) == device.components


def test_a_mismatch_never_reaches_nccl(device, compiled):
    x = pack(device, [[1.0], [2.0], [3.0, 4.0]])
    with (
        on_gpus_alone(),
        pytest.raises(tf.errors.InvalidArgumentError, match=r"rank 2 \(GPU:2"),
    ):
        compiled(device.all_reduce)(x)
    expect(device, compiled(device.all_gather)(x), [1, 2, 3, 4])


@pytest.mark.parametrize(
    ("dtype", "reduction", "values", "expected"),
    [
        (tf.float16, "mean", [40000] * 3, 40000),
        (tf.bfloat16, "sum", [256, 1, 1], 258),
        (tf.float32, "max", [1, np.nan, 2], np.nan),
        (tf.int32, "mean", [2**31 - 1] * 3, 2**31 - 1),
        (tf.int16, "xor", [1, 3, 4], 6),
        (tf.complex64, "prod", [1j, 1j, 2], -2),
        (tf.bool, "and", [True, False, True], False),
        (tf.float32, "sum", [[]] * 3, []),
    ],
)
def test_value_rules(local, dtype, reduction, values, expected):
    result = by_process(local.all_reduce)(pack(local, values, dtype), reduction)
    assert result.dtype == dtype
    expect(local, result, np.array(expected, dtype.as_numpy_dtype))


def test_an_int32_on_the_host_and_no_rows(device, compiled):
    x = pack(device, [[1.0], [], [2.0, 3.0]])
    with device:
        sizes = tf.raw_ops.Size(input=x)
        total = compiled(lambda n: device.all_reduce(n) + 1)(sizes)
    assert "CPU" in device.unpack(sizes)[0].backing_device
    expect(device, total, 4)
    expect(device, compiled(device.all_gather)(x), [1, 2, 3])


def test_a_training_step(device, compiled):
    with device:
        weight = tf.Variable(2.0)

        @compiled
        def step(x):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(weight * x)
            gradient = tape.gradient(loss, weight)
            weight.assign(weight - device.average_gradients(gradient, tf.size(x)))

        step(device.split(tf.range(7.0)))
    assert float(weight) == pytest.approx(-1)


def test_memory_goes_back_to_tensorflow(local):
    reduce = by_process(local.all_reduce)
    x = pack(local, np.ones((3, 4096), np.float32))
    wrong = pack(local, [np.ones(4096 + rank, np.float32) for rank in range(3)])
    before = memory_in_use()
    total = reduce(x)
    assert memory_in_use() >= before + 4 * 4096
    del total
    with pytest.raises(tf.errors.InvalidArgumentError):
        reduce(wrong)
    wait_until(lambda: memory_in_use() <= before)


@pytest.mark.parametrize(
    ("last", "forced", "backend"),
    [
        ("GPU:0", None, "cuda"),
        ("CPU:0", None, "shared_memory"),
        ("GPU:1", "shared_memory", "shared_memory"),
    ],
)
def test_other_back_ends(last, forced, backend):
    device = ParallelDevice(["GPU:0", last], communicator="self", backend=forced)
    assert device.backend == backend
    x = pack(device, [[1.0], [2.0]])
    before = double.HostBytes()
    with device:
        total = by_process(lambda x: -device.all_reduce(-x))(x)
    assert (double.HostBytes() == before) == (backend == "cuda")
    expect(device, total, [3])


def test_an_interruption_ends_a_hang_whose_memory_stays_taken(local):
    stop, error = (
        (local.cancel, tf.errors.CancelledError)
        if FIRST
        else (lambda: signal.raise_signal(signal.SIGINT), KeyboardInterrupt)
    )
    reduce = by_process(local.all_reduce)
    x = pack(local, np.ones((3, 4096), np.float32))
    before = memory_in_use()
    after_all_reduces(3, stop)
    with hanging_all_reduces(), pytest.raises(error):
        reduce(x)
    assert memory_in_use() >= before + 4 * 4096
    expect(local, reduce(x), np.full(4096, 3))
    wait_until(lambda: memory_in_use() <= before)


def test_garbage_from_an_abort_in_another_process_reaches_no_variable(spanning):
    x = pack(spanning, [1.0, 2.0, 3.0])
    with spanning:
        variable = tf.Variable(0.0)
    step = tf.function(lambda x: variable.assign(spanning.all_reduce(x)))
    step(x)
    aborts = double.CountCalls(b"ncclCommAbort")
    if not FIRST:
        # Aborts a kernel that has yet to start. When it does, the first
        # process's take its garbage, and end as if all were well.
        double.HangGpu(3, True)

        def abort():
            double.BreakNccl(3)
            wait_until(lambda: double.CountCalls(b"ncclCommAbort") > aborts)
            double.HangGpu(3, False)

        after_all_reduces(1, abort)
    with pytest.raises(tf.errors.UnavailableError):
        step(x)
    expect(spanning, variable, 6)
    expect(spanning, step(x), 6)


# Last, since nothing orders its abort against a device that spans processes.
def test_a_timeout_ends_a_hang():
    device = connected(GPUS, timeout=4, communicator="self")
    x = pack(device, [1.0, 2.0, 3.0])
    with hanging_all_reduces(), pytest.raises(tf.errors.DeadlineExceededError):
        by_process(device.all_reduce)(x)
