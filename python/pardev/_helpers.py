"""The Python code that pardev._core calls, by these names."""

from numpy import ndarray

from pardev._convert import (
    dtype_name,
    numpy_dtype,
    plain_attribute,
    read_for_dlpack,
    refuse,
    resolve,
    to_numpy,
    to_one_dtype,
    view_for_dlpack,
)
from pardev._docstrings import docstring
from pardev._errors import Error, add_note, describe, reraise_interruption
from pardev._lists import flatten
from pardev._objects import dump, load, make_room
from pardev._operators import apply_binary
from pardev._store import peek
from pardev._threads import (
    Interruption,
    active_threads,
    current_exceptions,
    name_this_thread,
    unseen,
)
from pardev._torch import announce_write, torch_function, watch_generator

__all__ = [
    "Error",
    "Interruption",
    "active_threads",
    "add_note",
    "announce_write",
    "apply_binary",
    "current_exceptions",
    "describe",
    "docstring",
    "dtype_name",
    "dump",
    "flatten",
    "load",
    "make_room",
    "name_this_thread",
    "ndarray",
    "numpy_dtype",
    "peek",
    "plain_attribute",
    "read_for_dlpack",
    "refuse",
    "reraise_interruption",
    "resolve",
    "to_numpy",
    "to_one_dtype",
    "torch_function",
    "unseen",
    "view_for_dlpack",
    "watch_generator",
]
