"""The conversions that pardev._core leaves to NumPy."""

from __future__ import annotations

import functools
import sys
from typing import Any, NoReturn

import numpy as np
import numpy.typing as npt

from pardev import _torch
from pardev._errors import invalid, reraise_interruption

_Array = npt.NDArray[Any]
_DLPACK_CUDA = 2

_NUMPY_DTYPES = {"bool", "float16", "float32", "float64", "complex64", "complex128"} | {
    f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)
}
_FLOAT8_FORMATS = "e3m4 e4m3 e4m3b11fnuz e4m3fn e4m3fnuz e5m2 e5m2fnuz e8m0fnu"
_ML_DTYPES = {"bfloat16", *(f"float8_{name}" for name in _FLOAT8_FORMATS.split())}


@functools.cache
def numpy_dtype(name: str) -> np.dtype[Any]:
    if name not in _ML_DTYPES:
        return np.dtype(object if name == "resource" else name)
    import ml_dtypes

    if not hasattr(ml_dtypes, name):
        raise invalid(f"ml_dtypes {ml_dtypes.__version__} has no {name}; upgrade it")
    dtype: np.dtype[Any] = np.dtype(getattr(ml_dtypes, name))
    return dtype


def dtype_name(dtype: Any) -> str:
    """Names a dtype of NumPy's or PyTorch's, a scalar type, or a name."""
    name = str(dtype).removeprefix("torch.")
    if name in _ML_DTYPES or dtype is None:
        return name
    try:
        return str(np.dtype(name if str(dtype).startswith("torch.") else dtype).name)
    except (TypeError, ValueError) as error:
        reraise_interruption(error)
        raise invalid(f"{dtype!r} is not a dtype") from None


def plain_attribute(name: str, value: object) -> object:
    """Turns NumPy's numbers and arrays into Python's."""
    if isinstance(value, np.generic | np.ndarray) and value.dtype.kind in "biuf":
        return value.astype(float if value.dtype.kind == "f" else value.dtype).tolist()
    raise invalid(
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


@functools.lru_cache  # Reading a dtype's name is slow.
def _name_of(dtype: np.dtype[Any]) -> str:
    return dtype.name


def _refuse_masks(value: Any, depth: int = 0) -> None:
    """Looks for masked elements in `value`, and in lists down to that depth."""
    masked = getattr(sys.modules.get("numpy.ma"), "MaskedArray", None)
    if masked is None:
        return
    if isinstance(value, masked) and np.ma.is_masked(value):
        raise invalid(
            "the array has masked elements, and its mask would be lost; pass "
            "x.filled(value), and the mask as an array of its own"
        )
    if depth > 0 and isinstance(value, list | tuple):
        kinds = set(map(type, value))
        if any(issubclass(kind, (masked, list, tuple)) for kind in kinds):
            for item in value:
                _refuse_masks(item, depth - 1)


def _gpu_of(value: Any) -> int | None:
    if not hasattr(type(value), "__dlpack_device__"):
        return None
    try:
        memory, ordinal = value.__dlpack_device__()
    except Exception as error:  # __dlpack__ will say why, if it cannot export.
        reraise_interruption(error)
        return None
    return int(ordinal) if memory == _DLPACK_CUDA else None


def resolve(value: Any, as_destination: bool) -> tuple[object, bool, int | None]:
    """Returns a value whose meaning is all in its memory.

    With it come whether it is PyTorch's, and the GPU that holds it, if one does.
    """
    if _torch.is_tensor(value):
        gpu = _gpu_of(value) if value.is_cuda else None
        return _torch.resolve(value, as_destination), True, gpu
    _refuse_masks(value)
    return value, False, _gpu_of(value)


def refuse(value: object, cause: Exception) -> NoReturn:
    raise invalid(
        f"cannot read a {type(value).__name__} as an array: {cause}"
    ) from cause


def _cause(value: object, refusal: Exception | None) -> Exception | None:
    """What __dlpack__ raised, if that says more than NumPy will."""
    exports = hasattr(type(value), "__dlpack__")
    return refusal if exports and not isinstance(value, np.ndarray) else None


def _as_array(value: Any, cause: Exception | None = None) -> _Array:
    try:
        array = np.asarray(value)
    except Exception as error:
        reraise_interruption(error)
        cause = cause or error
    else:
        _refuse_masks(value, array.ndim)
        name = _name_of(array.dtype)
        if name in _NUMPY_DTYPES or name in _ML_DTYPES:
            return array
    if cause is not None:
        refuse(value, cause)
    raise invalid(
        f"the dtype {array.dtype} (of a {type(value).__name__}) is not supported; "
        "convert it to bool, an integer or a float of 8 to 64 bits, complex64 or "
        "complex128"
    )


def _dlpack_can_describe(array: _Array) -> bool:
    return array.dtype.isnative and all(s % array.itemsize == 0 for s in array.strides)


def _exportable(array: _Array) -> tuple[_Array, str | None]:
    """NumPy exports no type of ml_dtypes, so one travels as integers and a name."""
    name = _name_of(array.dtype)
    if name in _ML_DTYPES:
        return array.view(f"u{array.itemsize}"), name
    return array, None


def read_for_dlpack(
    value: object, refusal: Exception | None
) -> tuple[_Array, str | None]:
    """Returns an array that NumPy exports, and its true dtype if that differs.

    `refusal` is what the value's own __dlpack__ raised.
    """
    array = _as_array(value, _cause(value, refusal))
    # NumPy before 2.1 exports nothing that is read-only.
    if not _dlpack_can_describe(array) or not array.flags.writeable:
        array = array.astype(array.dtype.newbyteorder("="), order="C")
    return _exportable(array)


def view_for_dlpack(value: Any, refusal: Exception | None) -> tuple[_Array, str | None]:
    """As read_for_dlpack, for `out`: a view of its memory, never a copy."""
    try:
        array = _as_array(value if isinstance(value, np.ndarray) else memoryview(value))
    except (TypeError, ValueError, BufferError) as error:
        reraise_interruption(error)
        cause = _cause(value, refusal)
        raise invalid(
            f"out: cannot write to this {type(value).__name__}: "
            f"{cause or 'it is no array'}"
        ) from cause
    if not array.flags.writeable:
        raise invalid("out: the array is read-only")
    if not _dlpack_can_describe(array):
        raise invalid(
            "out: the array must be in native byte order, with strides of whole "
            "elements"
        )
    return _exportable(array)


def _kind_order(dtype: np.dtype[Any]) -> int:
    return {"b": 0, "i": 1, "u": 1, "c": 3}.get(dtype.kind, 2)


def to_one_dtype(values: list[Any], like: str) -> list[_Array]:
    """Reads Python's numbers and lists as the dtype `like`, or else a common one.

    No complex number becomes a float, no float an integer, and no integer a bool.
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
            raise invalid(f"an integer is out of the range of {dtype}")
    return arrays
