"""Python objects as the bytes that a collective moves."""

from __future__ import annotations

import pickle
from typing import Any

import numpy as np
import numpy.typing as npt

from pardev._errors import invalid, reraise_interruption


def dump(value: object) -> npt.NDArray[np.uint8]:
    try:
        data = pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
    except Exception as error:
        reraise_interruption(error)
        raise invalid(f"cannot pickle a {type(value).__name__}: {error}") from error
    return np.frombuffer(bytearray(data), np.uint8)


def make_room(sizes: dict[int, int]) -> npt.NDArray[np.uint8]:
    return np.empty(sum(sizes.values()), np.uint8)


def load(data: npt.ArrayLike, sizes: dict[int, int]) -> list[Any]:
    """Reads one pickle after another. `sizes` has the length of each sender's."""
    rest = np.asarray(data).data
    values = []
    for rank, size in sizes.items():
        try:
            values.append(pickle.loads(rest[:size]))
        except Exception as error:
            reraise_interruption(error)
            raise invalid(
                f"cannot unpickle the object of rank {rank}: {error!r}"
            ) from error
        rest = rest[size:]
    return values
