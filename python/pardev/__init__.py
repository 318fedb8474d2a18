"""Turns several GPUs or CPUs into one device."""

from pardev import _exit  # noqa: F401
from pardev._core import (
    Execution,
    ParallelDevice,
    Replica,
    Tensor,
    __version__,
    gpu_count,
    index_on_host,
)
from pardev._errors import Error

__all__ = [
    "Error",
    "Execution",
    "ParallelDevice",
    "Replica",
    "Tensor",
    "__version__",
    "gpu_count",
    "index_on_host",
]
