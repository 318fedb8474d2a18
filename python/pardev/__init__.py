"""Turns several GPUs or CPUs into one device."""

from pardev import _exit, _extension  # noqa: F401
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
    load_file_system_plugin,
)
from pardev._errors import Error
from pardev._files import Checkpoint, load, save
from pardev._replacement import rejoin, share_state
from pardev._store import Store

__all__ = [
    "Checkpoint",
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
    "load",
    "load_file_system_plugin",
    "rejoin",
    "save",
    "share_state",
]
