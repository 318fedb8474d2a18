"""Turns several GPUs or CPUs into one device."""

from pardev import _exit  # noqa: F401
from pardev._core import (
    Execution,
    FileStore,
    ParallelDevice,
    ProcessGroup,
    Replica,
    Request,
    Tensor,
    __version__,
    gpu_count,
    index_on_host,
)
from pardev._errors import Error
from pardev._replacement import rejoin, share_state
from pardev._store import Store

__all__ = [
    "Error",
    "Execution",
    "FileStore",
    "ParallelDevice",
    "ProcessGroup",
    "Replica",
    "Request",
    "Store",
    "Tensor",
    "__version__",
    "gpu_count",
    "index_on_host",
    "rejoin",
    "share_state",
]
