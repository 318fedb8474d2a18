"""Values on their way in and out."""

import array
import gc
import hashlib
import weakref

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import pardev

BASE = np.arange(120, dtype=np.float32).reshape(2, 3, 4, 5)


class Legacy:
    """A producer, or a tensor for a consumer, from before DLPack 1.0."""

    def __init__(self, source):
        self.source = source

    def __dlpack__(self, stream=None):
        return self.source.__dlpack__()

    def __dlpack_device__(self):
        return self.source.__dlpack_device__()


def through(device, value):
    return device.unpack(device.pack([value, value]))[1]


def read_only(x):
    x = x.view()
    x.flags.writeable = False
    return x


def unaligned():
    x = np.frombuffer(bytearray(41), np.float64, offset=1)
    x[:] = range(5)
    return x


def field():
    return np.array([(1, 2.5), (3, 4.5)], [("a", "i1"), ("b", "f4")])["b"]


@pytest.mark.parametrize(
    "wrap",
    [
        lambda x: x,
        Legacy,
        memoryview,
        lambda x: x.__dlpack__(),
        lambda x: x.__dlpack__(max_version=(1, 0)),
    ],
)
@pytest.mark.parametrize("x", [BASE, BASE[1, 1:], BASE[:1, None], BASE > 7])
def test_compact_memory_is_shared_both_ways(pair, wrap, x):
    tensor = pair.unpack(pair.pack([wrap(x), x]))[0]
    for result in (
        np.asarray(tensor),
        tensor.numpy(),
        np.from_dlpack(tensor),
        np.from_dlpack(Legacy(tensor)),
    ):
        assert_array_equal(result, x, strict=True)
        assert result.ctypes.data == x.ctypes.data
    assert not np.shares_memory(np.from_dlpack(tensor, copy=True), x)
    assert not np.shares_memory(np.array(tensor), x)


@pytest.mark.parametrize(
    "x",
    [
        BASE.T,
        BASE[::-1, :, ::-2],
        np.broadcast_to(BASE[0, 0, 0], (3, 5)),
        BASE.astype(">f4"),
        BASE.astype(">i2")[:, ::2],
        BASE.astype(ml_dtypes.bfloat16).T,
        np.array([0, 1, 200], np.uint8).view(bool),
        unaligned(),
        unaligned()[::-2],
        field(),
        np.array(3.5),
        np.float16(2),
        np.zeros((1, 0, 2)),
        array.array("h", [1, 2]),
    ],
)
def test_any_layout_has_the_right_values(pair, x):
    expected = np.asarray(x)
    expected = expected.astype(expected.dtype.newbyteorder("="))
    assert_array_equal(np.asarray(through(pair, x)), expected, strict=True)
    for result in pair.run(lambda replica: replica.all_reduce(x, "max")):
        assert_array_equal(np.asarray(result), expected, strict=True)


def test_random_views(pair):
    random = np.random.default_rng(1)
    for _ in range(200):
        index = tuple(
            slice(random.integers(n), None, random.choice([1, 1, 2, -1, -3]))
            for n in BASE.shape
        )
        order = random.permutation(4) if random.integers(2) else range(4)
        dtype = random.choice(["u1", "i2", "f4", "f8"])
        wholes = [BASE.astype(dtype), BASE.astype(dtype)]
        views = [whole[index].transpose(order) for whole in wholes]
        pair.all_reduce(pair.pack(views), out=views)
        expected = BASE.astype(dtype)
        expected[index] *= 2
        assert_array_equal(wholes, [expected] * 2)


def test_bfloat16_is_shared_and_sums_in_float32(pair):
    x = np.array([256, 1], ml_dtypes.bfloat16)
    tensor = through(pair, x)
    assert tensor.dtype == ml_dtypes.bfloat16
    assert np.shares_memory(np.asarray(tensor), x)
    outs = [np.zeros_like(x), np.zeros_like(x)]
    pair.all_reduce(through(pair, Legacy(tensor)), out=outs)
    assert outs[1].tolist() == [512, 2]


def test_read_only_memory_stays_so(pair):
    x = read_only(BASE)
    tensor = pair.unpack(pair.execute("Reshape", [x], shape=[-1])[0])[1]
    for result in (np.asarray(tensor), np.from_dlpack(tensor)):
        assert np.shares_memory(result, x)
        assert not result.flags.writeable
    assert not np.shares_memory(np.from_dlpack(Legacy(tensor)), x)
    with pytest.raises(BufferError):
        tensor.__dlpack__(copy=False)
    assert np.asarray(pair.unpack(pair.all_reduce(x))[0]).flags.writeable


def test_out_must_be_writable(pair, raises_error):
    x = np.ones(2)
    repeated = np.lib.stride_tricks.as_strided(np.ones(1), (2,), (0,))
    for out, text in [
        (read_only(x), "read-only"),
        (through(pair, read_only(x)), "read-only"),
        (x.tobytes(), "read-only"),
        (repeated, "broadcast"),
        (np.lib.stride_tricks.as_strided(np.ones(3), (2, 2), (8, 8)), "share memory"),
        (x.astype(">f8"), "native byte order"),
    ]:
        with raises_error("INVALID_ARGUMENT", text):
            pair.run(lambda replica, out=out: replica.all_reduce(x, out=out))
        assert x.tolist() == [1, 1]
    outs = [unaligned(), unaligned()]
    assert pair.all_reduce(np.ones(5), out=outs)[1].tolist() == [2] * 5


@pytest.mark.parametrize(
    ("values", "dtype"),
    [
        ([1, 2], "int64"),
        ([1, 2.5], "float64"),
        ([True, False], "bool"),
        ([(1 << 63) + 1, 1], "uint64"),
        ([[], [1, 2]], "int64"),
        ([[[1, 2]], ((3, 4),)], "int64"),
        ([np.float32(1), 2.5], "float32"),
        ([[200], np.ones(1, np.uint8)], "uint8"),
        (np.array([4, 5], np.int16), "int16"),
    ],
)
def test_python_values_share_a_dtype(pair, values, dtype):
    for part, value in zip(pair.unpack(pair.pack(values)), values, strict=True):
        assert_array_equal(np.asarray(part), np.asarray(value, dtype), strict=True)


@pytest.mark.parametrize(
    ("values", "text"),
    [
        ([1], "2 components, but got 1"),
        ([1, 2, 3], "2 components, but got 3"),
        (["a", "b"], "dtype <U1"),
        ([None, None], "NoneType"),
        ([np.ones(1, np.clongdouble)] * 2, "not supported"),
        ([[[1], [1, 2]], 1], "cannot read a list"),
        ([1 << 70, 1], "not supported"),
        ([1 << 63, -1], "out of the range of uint64"),
        ([np.ones(1, ml_dtypes.int4)] * 2, "int4 .* not supported"),
        ([np.float32(1), np.int32(1)], "float32 and int32"),
        ([np.uint8(1), 300], "out of the range of uint8"),
    ],
)
def test_bad_values(pair, raises_error, values, text):
    with raises_error("INVALID_ARGUMENT", text):
        pair.pack(values)


def test_results_are_aligned_as_tensorflow_demands(pair):
    totals = [pair.all_reduce(np.ones(size, np.uint8)) for size in range(1, 80)]
    for total in totals:
        for tensor in (total, *pair.unpack(total)):
            assert np.from_dlpack(tensor).ctypes.data % 64 == 0


def test_a_capsule_is_consumed_once(pair, raises_error):
    with raises_error("INVALID_ARGUMENT", "consumed"):
        through(pair, BASE.__dlpack__())


def test_reading_a_parallel_tensor(pair, raises_error):
    equal = pair.pack([[1.5, 2], [1.5, 2]])
    assert np.asarray(equal).tolist() == np.from_dlpack(equal).tolist() == [1.5, 2]
    assert np.asarray(equal, np.float32).dtype == np.float32
    with pytest.raises(ValueError, match="without a copy"):
        np.asarray(equal, copy=False)
    for unequal in (pair.pack([1, 2]), pair.pack([[1], [1, 2]])):
        for read in (np.asarray, np.from_dlpack):
            with raises_error("FAILED_PRECONDITION", "unpack"):
                read(unequal)
    assert unequal.shape == (None,)
    assert '{"CPU:0": [1], "CPU:1": [1, 2]}' in repr(unequal)


def test_a_tensor_as_a_number_and_as_bytes(pair):
    assert (float(pair.all_reduce(1.25)), int(pair.all_reduce(2))) == (2.5, 4)
    assert not pair.all_reduce(0)
    tensor = through(pair, BASE)
    assert (tensor.shape, tensor.dtype, tensor.device) == (BASE.shape, "f4", "CPU:1")
    assert hashlib.sha1(tensor).digest() == hashlib.sha1(BASE).digest()
    with pytest.raises(BufferError):
        tensor.__dlpack__(dl_device=(2, 0))


def test_a_tensor_is_formatted_as_its_number(pair):
    mean = pair.all_reduce(pair.pack([1.0, 1.5]), op="mean")
    assert f"{mean:.3f}" == "1.250"
    assert f"{mean}" == str(mean)


def test_a_tensor_compares_by_value(pair):
    total = pair.all_reduce(pair.pack([1, 2]))
    assert total == 3
    assert total == pair.unpack(total)[1]
    assert (total != 3, total < 3, total > 3) == (False, False, False)
    assert 3 <= total <= 3
    assert (pair.all_reduce([1, 2]) == [2, 5]).tolist() == [True, False]
    assert pair.device_ids not in [None]
    assert {total: 1}[total] == 1


def test_memory_lives_as_long_as_its_last_user(pair):
    x = np.arange(1000.0)
    alive = weakref.ref(x)
    tensor = through(pair, x)
    users = [np.asarray(tensor), np.from_dlpack(tensor), tensor.__dlpack__()]
    del x, tensor
    while users:
        gc.collect()
        assert alive() is not None
        users.pop()
    assert alive() is None


def test_complex_numbers(pair, raises_error):
    x = np.complex64([1 + 2j])
    assert np.shares_memory(np.from_dlpack(through(pair, x)), x)
    assert memoryview(through(pair, x)).format == "Zf"
    assert pair.all_reduce(pair.pack([1j, 2])).item() == 2 + 1j
    assert pair.pack([x, [3j]]).dtype == np.complex64
    with raises_error("INVALID_ARGUMENT", "float32 and complex128"):
        pair.pack([np.float32(1), 1j])


def test_masked_elements_are_refused(pair, raises_error):
    x = np.ma.array([1, 2], mask=[False, True])
    for call in (
        lambda: pair.all_reduce(x),
        lambda: pair.all_reduce([[x]]),
        lambda: pair.all_reduce([1, 2], out=[x, x]),
    ):
        with raises_error("INVALID_ARGUMENT", "masked"):
            call()
    assert pair.all_reduce(np.ma.array([1, 2])).tolist() == [2, 4]


def test_the_producer_gives_the_cause(pair):
    class Remote:
        def __dlpack__(self, **_):
            raise BufferError("it is on another host")

    for arguments in ({"x": Remote()}, {"x": 1, "out": [Remote(), Remote()]}):
        with pytest.raises(pardev.Error, match="on another host") as caught:
            pair.all_reduce(**arguments)
        assert isinstance(caught.value.__cause__, BufferError)
