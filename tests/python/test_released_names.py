"""Uses every public Python name of release 0.1.0.

DO NOT EDIT. This file stands for the programs that users have written: if it
fails, fix the package. New names are tested elsewhere.
"""

import os
import subprocess
import sys

import numpy as np
import pytest

import pardev
from pardev import (
    Error,
    Execution,
    ParallelDevice,
    Replica,
    Tensor,
    gpu_count,
    index_on_host,
)


def make():
    return ParallelDevice(components=["cpu:0", "cpu:1"])


def parts(device, tensor):
    return [part.tolist() for part in device.unpack(x=tensor)]


def test_module():
    assert gpu_count() >= 0 and index_on_host() == 0
    assert {"Error", "Execution", "ParallelDevice", "Replica"} < set(pardev.__all__)
    error = Error(code="NOT_FOUND", message="no such op")
    assert isinstance(error, Exception) and str(error) == "NOT_FOUND: no such op"
    assert (error.code, error.message) == ("NOT_FOUND", "no such op")


def test_device(tmp_path):
    device = ParallelDevice(
        ["cpu:0", "cpu:1"],
        timeout=60.0,
        deterministic=True,
        strict=False,
        communicator="self",
        backend="shared_memory",
        native_reductions=False,
        max_pending=8,
        trace_file=tmp_path / "trace.json",
    )
    assert (device.components, device.backend) == (("CPU:0", "CPU:1"), "shared_memory")
    assert (device.size, device.first_rank, device.global_size) == (2, 0, 2)
    assert parts(device, device.device_ids) == [0, 1]
    assert device.device_ids.device == device.name
    x = device.pack(values=[[1, 2], [3, 4]])
    (total,) = device.execute(op="Sum", inputs=[x], timeout=60.0, axes=[0])
    assert parts(device, total) == [3, 7]
    execution = device.start_execute(op="Sum", inputs=[x], timeout=60.0, axes=[0])
    assert isinstance(execution, Execution)
    device.barrier(timeout=60.0)
    device.synchronize()
    assert execution.done()
    execution.cancel()
    device.cancel_all()
    assert parts(device, execution.join()[0]) == [3, 7]
    assert (tmp_path / "trace.json").stat().st_size > 0
    assert ParallelDevice(["cpu:0"], communicator="world").global_size == 1


REDUCTIONS = {"sum": 9, "prod": 18, "min": 3, "max": 6, "and": 2, "or": 7, "xor": 5}
# A name, its arguments, and each rank's result for the inputs [1, 2] and [3, 4].
COLLECTIVES = [
    ("all_reduce", {"op": "mean"}, [[2, 3], [2, 3]]),
    ("reduce", {"op": "sum", "root": 1}, [[1, 2], [4, 6]]),
    ("broadcast", {"root": 1}, [[3, 4], [3, 4]]),
    ("all_gather", {}, [[1, 2, 3, 4]] * 2),
    ("reduce_scatter", {"op": "sum"}, [[4], [6]]),
    ("all_to_all", {}, [[1, 3], [2, 4]]),
]


@pytest.mark.parametrize(("op", "expected"), REDUCTIONS.items())
def test_reductions(op, expected):
    device = make()
    assert device.all_reduce(device.pack([3, 6]), op).item() == expected


@pytest.mark.parametrize(
    ("name", "arguments", "expected"),
    [*COLLECTIVES, ("send_receive", {"to": 1, "source": 0}, [[1, 2], [1, 2]])],
)
def test_collectives_of_the_device(name, arguments, expected):
    device = make()
    x, call = device.pack([[1, 2], [3, 4]]), getattr(device, name)
    assert parts(device, call(x=x, out=None, timeout=60.0, **arguments)) == expected
    if name != "send_receive":
        assert parts(device, call(x, *arguments.values())) == expected
    outs = list(np.zeros_like(expected))
    assert call(x, out=outs, **arguments) is outs
    assert np.array_equal(outs, expected)


@pytest.mark.parametrize(("name", "arguments", "expected"), COLLECTIVES)
def test_collectives_of_a_replica(name, arguments, expected):
    def step(replica):
        x, call = [[1, 2], [3, 4]][replica.rank], getattr(replica, name)
        out = np.zeros_like(expected[replica.rank])
        assert call(x=x, out=out, **arguments) is out
        assert call(x, *arguments.values()).tolist() == out.tolist()
        return out.tolist()

    assert make().run(function=step, timeout=60.0) == expected


def test_replica():
    device = make()
    packed = device.pack([[1, 2], [3, 4]])

    def step(replica):
        assert isinstance(replica, Replica) and not replica.stop_requested
        assert (replica.size, replica.local_rank) == (2, replica.rank)
        own, peer, out = replica.local(x=packed), 1 - replica.rank, np.zeros(2, int)
        replica.send_receive(x=own, to=peer, source=peer, out=out)
        if replica.rank == 0:
            replica.send(x=own, to=1)
            replica.send(own, 1)
        else:
            assert replica.receive(source=0, shape=[2], dtype=int).tolist() == [1, 2]
            assert replica.receive(0, out=np.zeros(2, int)).tolist() == [1, 2]
        replica.barrier()
        (total,) = replica.execute(op="Sum", inputs=[out], axes=[0])
        return replica.device, total.item()

    assert device.run(step) == [("CPU:0", 7), ("CPU:1", 3)]


def test_tensor():
    device = make()
    x = device.unpack(device.all_reduce(np.float32(1.25)))[0]
    assert isinstance(x, Tensor)
    assert (x.shape, x.dtype, x.device) == ((), np.float32, "CPU:0")
    assert x.numpy() == x.tolist() == x.item() == float(x) == 2.5
    assert (int(x), bool(x), f"{x:.2f}") == (2, True, "2.50")
    assert x == 2.5 and x != 2 and 2 < x < 3 and x >= 2.5 and x <= 2.5 and x > 2
    assert x.__array__(dtype=np.float64, copy=True).dtype == np.float64
    assert x.__dlpack_device__() == (1, 0)
    capsule = x.__dlpack__(stream=None, max_version=(1, 0), dl_device=(1, 0), copy=True)
    assert device.all_reduce(capsule).item() == 5
    assert np.from_dlpack(x) == np.asarray(memoryview(x)) == 2.5


def use_tensorflow():
    import keras
    import tensorflow as tf

    from pardev.tensorflow import Drift, ParallelDevice, unpack

    tf.config.set_logical_device_configuration(
        tf.config.list_physical_devices("CPU")[0],
        [tf.config.LogicalDeviceConfiguration()] * 2,
    )

    def values(tensor):
        return [part.numpy().tolist() for part in unpack(tensor=tensor)]

    assert ParallelDevice(["CPU:0"], True, 60.0).strict
    device = ParallelDevice(
        components=["CPU:0", "CPU:1"],
        strict=False,
        timeout=60.0,
        deterministic=True,
        communicator="self",
    )
    assert (device.size, device.first_rank, device.global_size) == (2, 0, 2)
    assert device.components[1].endswith("CPU:1")
    assert values(device.device_ids) == [0, 1]
    x = device.pack(tensors=[tf.constant([1.0]), tf.constant([3.0])])
    assert x.device == device.name
    assert device.unpack(parallel_tensor=x)[1].numpy() == 3
    device.cancel()
    assert values(device.all_reduce(x=x, op="max")) == [[3], [3]]
    assert values(device.broadcast(x=x, root=1)) == [[3], [3]]
    assert values(device.all_gather(x=x)) == [[1, 3], [1, 3]]
    assert values(device.reduce_mean(x=x)) == [2, 2]
    assert values(device.split(batch=np.arange(3))) == [[0, 1], [2]]
    mean = device.average_gradients(gradients=x, count=device.device_ids)
    assert values(mean) == [[3], [3]]
    first, second = values(device.replica_seed(seed=1))
    assert first != second

    with device:
        variable = tf.Variable([0.0], name="weight")
        variable.assign(x)
    (drift,) = device.drifted_variables(variables=[variable])
    assert isinstance(drift, Drift) and drift.variable is variable
    assert drift.name.startswith("weight") and drift.difference == 2
    assert Drift(name="a", difference=1.0, variable=variable)[:2] == ("a", 1.0)
    device.broadcast_variables(variables=variable, root=1)
    assert not device.drifted_variables(variable)

    with device:
        noisy = keras.Sequential([keras.Input([64]), keras.layers.Dropout(0.5)])
        device.vary_dropout(model=noisy)
        first, second = values(noisy(tf.ones([1, 64]), training=True))
        model = keras.Sequential([keras.Input([1]), keras.layers.Dense(1)])
        model.compile(keras.optimizers.SGD(0.1), "mse", jit_compile=False)
    assert first != second
    device.distribute(model=model)
    history = model.fit(np.ones((4, 1)), np.full((4, 1), 5.0), epochs=2, verbose=0)
    assert history.history["loss"][1] < history.history["loss"][0]


def test_tensorflow():
    """In a process of its own, since it configures TensorFlow's devices."""
    result = subprocess.run(
        [sys.executable, __file__],
        env=os.environ | {"NO_GCE_CHECK": "true"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stderr


if __name__ == "__main__":
    use_tensorflow()
