"""Turns several GPUs or CPUs into one device."""

from pardev._core import (
    Execution,
    ParallelDevice,
    Replica,
    Tensor,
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
    "gpu_count",
    "index_on_host",
]
