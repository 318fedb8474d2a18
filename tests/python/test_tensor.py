"""A result behaves as an array."""

import copy
import operator
import pickle

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import pardev

ARRAY = np.array([[2, 4], [6, 8]])
NAMES = "add sub mul matmul truediv floordiv mod pow lshift rshift and_ or_ xor lt eq"


@pytest.fixture(params=["parallel", "component"])
def result(request, pair):
    def make(value):
        tensor = pair.broadcast(value)
        return tensor if request.param == "parallel" else pair.unpack(tensor)[1]

    return make


@pytest.mark.parametrize(
    "function", [*(vars(operator)[n] for n in NAMES.split()), divmod]
)
def test_binary_operators(result, function):
    tensor, other = result(ARRAY), ARRAY.T // 2
    operands = [other, other.tolist(), result(other)]
    if function is not operator.matmul:
        assert_array_equal(function(tensor, 3), function(ARRAY, 3), strict=True)
        assert_array_equal(function(3, tensor), function(3, ARRAY), strict=True)
    for operand in operands:
        assert_array_equal(function(tensor, operand), function(ARRAY, other))
        assert_array_equal(function(operand, tensor), function(other, ARRAY))


def test_unary_operators_and_indexing(result):
    tensor = result(ARRAY)
    for function in (operator.neg, operator.pos, operator.invert, abs, list, np.sum):
        assert_array_equal(function(tensor), function(ARRAY))
    for key in (0, -1, (1, 0), slice(1), (..., None), None, ARRAY > 4, [1, 1]):
        assert_array_equal(tensor[key], ARRAY[key], strict=True)
    assert tensor[result(1)].tolist() == [6, 8]
    assert (len(tensor), tensor.ndim, tensor.size) == (2, 2, 4)
    assert_array_equal(list(reversed(tensor)), ARRAY[::-1])
    assert 4 in tensor and 5 not in tensor
    with pytest.raises(IndexError):
        tensor[2]


def test_an_augmented_assignment_leaves_the_tensor_alone(result):
    tensor = total = result(ARRAY)
    total += 1
    assert_array_equal(total, ARRAY + 1)
    assert_array_equal(tensor, ARRAY)


def test_scalars(result):
    assert list(range(result(3))) == [0, 1, 2]
    assert (round(result(2.6)), round(result(2.26), 1)) == (3, 2.3)
    assert bytes(result(np.int16(3))) == b"\x03\x00"
    assert complex(result(1 + 2j)) == 1 + 2j
    for call in (len, iter, range):
        with pytest.raises(TypeError):
            call(result(2.0))


@pytest.mark.parametrize(
    "value", [ARRAY, np.float32(2), np.ones((0, 2)), ARRAY.astype(ml_dtypes.bfloat16)]
)
def test_pickle_and_copy(result, value):
    tensor = result(value)
    copies = [pickle.loads(pickle.dumps(tensor, protocol)) for protocol in (0, 2, 5)]
    for other in (*copies, copy.copy(tensor), copy.deepcopy(tensor)):
        assert isinstance(other, pardev.Tensor)
        assert other.device == ("CPU:1" if tensor.device == "CPU:1" else "CPU:0")
        assert_array_equal(other.numpy(), value, strict=True)
        assert not np.shares_memory(other, tensor)


def test_unequal_components_must_be_unpacked(pair, raises_error):
    uneven = pair.pack([[1], [1, 2]])
    assert uneven.ndim == 1
    for call in (len, abs, pickle.dumps, lambda t: t + 1, lambda t: t[0], np.size):
        with raises_error("FAILED_PRECONDITION", "unpack"):
            call(uneven)
