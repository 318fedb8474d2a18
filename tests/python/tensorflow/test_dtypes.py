"""Complex numbers and float8 in the collectives."""

import numpy as np
import pytest
import tensorflow as tf

FLOAT8 = ["e5m2", "e4m3fn", "e4m3fnuz", "e4m3b11fnuz", "e5m2fnuz"]


@pytest.mark.parametrize("dtype", [tf.complex64, tf.complex128])
def test_complex(device, compiled, dtype):
    x = device.of([1 + 2j], [3 - 4j], dtype=dtype)
    for op, value in ("sum", 4 - 2j), ("prod", 11 + 2j), ("mean", 2 - 1j):
        with device:
            result = compiled(device.all_reduce)(x, op)
        assert (result.dtype, device.values(result)) == (dtype, [[value]] * 2)
    with device:
        gathered = compiled(device.all_gather)(x)
    assert device.values(gathered) == [[1 + 2j, 3 - 4j]] * 2
    with pytest.raises(tf.errors.InvalidArgumentError, match="not defined on complex"):
        device.all_reduce(x, "max")


@pytest.mark.parametrize("name", FLOAT8)
def test_float8(device, compiled, name):
    dtype = tf.as_dtype(f"float8_{name}")
    x = device.of(*np.array([[1.5], [-2]], dtype.as_numpy_dtype))
    with device:
        gathered = compiled(device.all_gather)(x)
        second = compiled(device.broadcast)(x, 1)
    assert (gathered.dtype, device.values(gathered)) == (dtype, [[1.5, -2]] * 2)
    assert device.values(second) == [[-2]] * 2
    with pytest.raises(tf.errors.InvalidArgumentError, match="wider float"):
        device.all_reduce(x)
