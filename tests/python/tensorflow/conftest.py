"""One TensorFlow context, with four logical CPUs, serves all of these tests."""

import os
import subprocess
import sys
import textwrap

import numpy as np
import pytest

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ.setdefault("NO_GCE_CHECK", "true")

import keras
import tensorflow as tf
from keras.src.utils.naming import reset_uids

from pardev.tensorflow import ParallelDevice

tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0],
    [tf.config.LogicalDeviceConfiguration()] * 4,
)
# Fewer threads than replicas, whatever the machine: kernels must not hold them.
tf.config.threading.set_inter_op_parallelism_threads(2)


class Device(ParallelDevice):
    """With shorthands for plain values."""

    def of(self, *values, dtype=None):
        with tf.device(None):
            return self.pack([tf.constant(value, dtype) for value in values])

    def values(self, x):
        return [part.numpy().tolist() for part in self.unpack(x)]

    def expect(self, x, *values):
        """Checks each component's value, and that it is on its own device."""
        parts = self.unpack(x)
        for part, value, component in zip(parts, values, self.components, strict=True):
            assert part.shape == np.shape(value)
            np.testing.assert_allclose(part.numpy(), value, rtol=1e-5, atol=1e-6)
            assert part.device == component
            # TensorFlow keeps the int32 results of a function on the first CPU.
            assert part.backing_device == component or part.dtype == tf.int32


@pytest.fixture(scope="session")
def make():
    return Device


@pytest.fixture(scope="session")
def device():
    return Device(["CPU:0", "CPU:1"], timeout=60)


@pytest.fixture(scope="session")
def strict():
    return Device(["/job:localhost/device:CPU:0", "CPU:1"], strict=True, timeout=60)


@pytest.fixture(scope="session")
def three():
    return Device(["CPU:1", "CPU:2", "CPU:3"], timeout=60)


@pytest.fixture(params=["device", "strict"])
def either(request):
    return request.getfixturevalue(request.param)


@pytest.fixture(params=["eager", "function"])
def compiled(request):
    """A decorator that is tf.function, or does nothing."""
    return tf.function if request.param == "function" else lambda body: body


@pytest.fixture
def compare(three):
    """Trains on one device and on three. 11 rows make batches of 5, 5 and 1."""

    def start_anew():
        reset_uids()  # Which number the names of metrics.
        keras.utils.set_random_seed(1)

    def run(build, *data, on=three, reference=None, tolerance=1e-5, **options):
        options = {"batch_size": 5, "shuffle": False, "verbose": 0, **options}
        start_anew()
        plain = (reference or build)()
        expected = plain.fit(*data, **options).history
        start_anew()
        with on:
            model = build()
        on.distribute(model)
        history = model.fit(*data, **options).history
        assert history.keys() == expected.keys()
        for name, values in history.items():
            assert np.ravel(values) == pytest.approx(
                np.ravel(expected[name]), rel=10 * tolerance
            ), name
        for a, b in zip(model.get_weights(), plain.get_weights(), strict=True):
            np.testing.assert_allclose(a, b, atol=tolerance, equal_nan=False)
        return model, plain

    return run


@pytest.fixture
def run_program(tmp_path):
    """Runs Python source in a new process, and returns what it printed."""

    def run(source, *arguments, launcher=()):
        path = tmp_path / "program.py"
        path.write_text(textwrap.dedent(source))
        result = subprocess.run(
            [*launcher, sys.executable, path, *arguments],
            capture_output=True,
            text=True,
            timeout=240,
            check=False,
        )
        assert result.returncode == 0, result.stdout + result.stderr
        assert "leaked" not in result.stderr
        return result.stdout

    return run
