"""The conversions that pardev._core leaves to NumPy."""

from __future__ import annotations

import functools
from typing import Any

import numpy as np
import numpy.typing as npt

from pardev._errors import Error

_Array = npt.NDArray[Any]

_DTYPE_NAMES = {"bool", "float16", "bfloat16", "float32", "float64"} | {
    f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)
}


def _invalid(message: str) -> Error:
    return Error("INVALID_ARGUMENT", message)


def describe(exception: BaseException) -> tuple[str, bytes]:
    """Returns the code and the text that other replicas get for `exception`."""
    if isinstance(exception, Error):
        code, text = exception.code, exception.message
    else:
        code, text = "UNKNOWN", f"{type(exception).__name__}: {exception}"
    return str(code), str(text).encode(errors="backslashreplace")


@functools.cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    if name == "bfloat16":
        import ml_dtypes

        dtype: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
        return dtype
    return np.dtype(object if name == "resource" else name)


def dtype_name(dtype: Any) -> str:
    """Names a dtype of NumPy's or PyTorch's, a scalar type, or a name."""
    name = str(dtype).removeprefix("torch.")
    if name == "bfloat16" or dtype is None:
        return name
    try:
        return str(np.dtype(name if str(dtype).startswith("torch.") else dtype).name)
    except (TypeError, ValueError):
        raise _invalid(f"{dtype!r} is not a dtype") from None


def plain_attribute(name: str, value: object) -> object:
    """Turns NumPy's numbers and arrays into Python's."""
    if isinstance(value, np.generic | np.ndarray) and value.dtype.kind in "biuf":
        return value.astype(float if value.dtype.kind == "f" else value.dtype).tolist()
    raise _invalid(
        f"the attribute {name} is of type {type(value).__name__}, but must be "
        "a bool, a number, a string or a list of integers"
    )


def to_numpy(
    memory: Any,
    stored: np.dtype[Any],
    shape: tuple[int, ...],
    wanted: npt.DTypeLike | None,
    copy: bool | None,
) -> _Array:
    """Implements __array__ over an object that exposes the bytes."""
    array = np.frombuffer(memory, stored).reshape(shape)
    result = np.array(array, wanted) if copy else np.asarray(array, wanted)
    if copy is False and result is not array:
        raise ValueError("the tensor cannot change its dtype without a copy")
    return result


def _is_bfloat16(dtype: np.dtype[Any]) -> bool:
    return dtype.kind == "V" and dtype.name == "bfloat16"


@functools.lru_cache  # Reading a dtype's name is slow.
def _is_supported(dtype: np.dtype[Any]) -> bool:
    return dtype.name in _DTYPE_NAMES


def _as_array(value: Any, dtype: np.dtype[Any] | None = None) -> _Array:
    try:
        array = np.asarray(value, dtype)
    except Exception as error:
        raise _invalid(
            f"cannot read a {type(value).__name__} as an array: {error}"
        ) from error
    if _is_supported(array.dtype):
        return array
    raise _invalid(
        f"the dtype {array.dtype} (of a {type(value).__name__}) is not supported; "
        "convert it to bool, an integer of 8 to 64 bits, float16, bfloat16, "
        "float32 or float64"
    )


def _dlpack_can_describe(array: _Array) -> bool:
    return array.dtype.isnative and all(s % array.itemsize == 0 for s in array.strides)


def _disguise_bfloat16(array: _Array) -> tuple[_Array, bool]:
    """NumPy does not export bfloat16, so it travels as uint16 and a flag."""
    return (
        (array.view(np.uint16), True) if _is_bfloat16(array.dtype) else (array, False)
    )


def read_for_dlpack(value: object) -> tuple[_Array, bool]:
    """Returns an array that NumPy exports, and whether it is really bfloat16."""
    array = _as_array(value)
    # NumPy before 2.1 exports nothing that is read-only.
    if not _dlpack_can_describe(array) or not array.flags.writeable:
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    return _disguise_bfloat16(array)


def view_for_dlpack(value: Any) -> tuple[_Array, bool]:
    """As read_for_dlpack, for `out`: a view of its memory, never a copy."""
    try:
        array = _as_array(value if isinstance(value, np.ndarray) else memoryview(value))
    except (TypeError, ValueError, BufferError):
        raise _invalid(
            f"out: cannot write to this {type(value).__name__}; pass an array, and "
            "detach() a PyTorch tensor that requires gradients"
        ) from None
    if not array.flags.writeable:
        raise _invalid("out: the array is read-only")
    if not _dlpack_can_describe(array):
        raise _invalid(
            "out: the array must be in native byte order, with strides of whole "
            "elements"
        )
    return _disguise_bfloat16(array)


def _kind_order(dtype: np.dtype[Any]) -> int:
    return {"b": 0, "i": 1, "u": 1}.get(dtype.kind, 2)


def to_one_dtype(values: list[Any], like: str) -> list[_Array]:
    """Reads Python's numbers and lists as the dtype `like`, or else a common one.

    A float never becomes an integer, nor an integer a bool.
    """
    arrays = [_as_array(value) for value in values]
    if like in ("", "resource"):
        telling = [a for a in arrays if a.size] or arrays
        dtype = np.result_type(*telling)
        if _kind_order(dtype) > max(_kind_order(a.dtype) for a in telling):
            dtype = np.dtype(np.uint64)  # NumPy joins it and int64 as float64.
    else:
        dtype = numpy_dtype(like)
    for i, array in enumerate(arrays):
        if array.size and _kind_order(array.dtype) > _kind_order(dtype):
            continue
        arrays[i] = array.astype(dtype, copy=False)
        if dtype.kind in "iu" and array.dtype != dtype and (arrays[i] != array).any():
            raise _invalid(f"an integer is out of the range of {dtype}")
    return arrays
