"""Arrays of other libraries in GPU memory. test_gpu.py runs this on the double."""

import ctypes
import os

import numpy as np
import pytest

import pardev


def current_gpu():
    ordinal = ctypes.c_int()
    # The double names itself in this variable, unknown to os.environ.
    getenv = ctypes.CDLL(None).getenv
    getenv.restype = ctypes.c_char_p
    double = ctypes.CDLL(os.fsdecode(getenv(b"PARDEV_NCCL_LIBRARY")))
    assert double.cudaGetDevice(ctypes.byref(ordinal)) == 0
    return ordinal.value


class Producer:
    """Has PyTorch's demands, and the memory of a pardev tensor."""

    def __init__(self, tensor):
        self.tensor = tensor

    def __dlpack_device__(self):
        return self.tensor.__dlpack_device__()

    def __dlpack__(self, *, stream=None, max_version=None):
        if current_gpu() != self.__dlpack_device__()[1]:
            raise BufferError("not on the current GPU")
        assert stream not in (None, 0, 1, 2)
        return self.tensor.__dlpack__(stream=stream, max_version=max_version)


class OldProducer(Producer):
    def __dlpack__(self, stream=None):
        return super().__dlpack__(stream=stream)


class Refuser(Producer):
    def __dlpack__(self, **_):
        raise BufferError("the real reason")


@pytest.fixture
def device():
    with pardev.ParallelDevice(["gpu:1", "gpu:2"]) as made:
        yield made


def parts(device):
    return device.unpack(device.pack([np.float32([1, 2]), np.float32([3, 4])]))


@pytest.mark.parametrize("kind", [Producer, OldProducer])
def test_a_producer_is_asked_on_its_gpu_with_a_stream(device, kind):
    packed = device.pack([kind(part) for part in parts(device)])
    assert device.all_reduce(packed).tolist() == [4, 6]


def test_its_refusal_is_kept(device):
    with pytest.raises(pardev.Error, match="the real reason"):
        device.pack([Refuser(part) for part in parts(device)])
