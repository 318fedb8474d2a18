"""pardev's C++ Communicator, over the addresses of contiguous CPU tensors.

Calls that block release the GIL, run the handlers of signals, and raise
pardev.torch.Error. A dtype is a value of DTYPES.
"""

from collections.abc import Callable, Sequence
from typing import Any

_Shape = tuple[int, ...]
_Rows = Sequence[int]

DTYPES: dict[str, int]
REDUCTIONS: dict[str, Reduction]

def count_interrupts() -> None:
    """Has every SIGINT counted, and then passed on to Python's handler."""

def interrupts() -> int: ...

class Reduction:
    @property
    def name(self) -> str: ...
    def check(self, dtype: int, /) -> None:
        """Raises unless it is defined on `dtype`."""

class Processes:
    """Processes that share memory. UNAVAILABLE in all of them if they cannot."""

    def __init__(self, store: Any, index: int, size: int, timeout: float, /): ...
    @staticmethod
    def named(name: str, index: int, size: int, /) -> Processes:
        """Among this generation of pardev_run's ranks. They meet in the first Link."""

class Transfer:
    """A started send or receive. To drop it unfinished fails its link."""

    def wait_for(self, seconds: float, /) -> bool: ...
    def finish(self) -> int:
        """Raises its error, or returns its peer."""

class Link:
    """One rank's end of a group, which any failure ends for good.

    `watch` is called now and then in a long wait, and may raise to end it.
    """

    def __init__(
        self, group: Processes, timeout: float, watch: Callable[[], None], /
    ): ...
    def set_timeout(self, seconds: float, /) -> None: ...
    def has_failed(self) -> bool: ...
    def abort(self, code: str, message: str, /) -> None: ...
    def barrier(self) -> None: ...
    def all_reduce(
        self, x: int, out: int, dtype: int, shape: _Shape, how: Reduction, /
    ) -> None: ...
    def reduce(
        self, x: int, out: int, dtype: int, shape: _Shape, how: Reduction, root: int, /
    ) -> None: ...
    def reduce_scatter(
        self, x: int, out: int, dtype: int, shape: _Shape, how: Reduction, /
    ) -> None: ...
    def broadcast(
        self, x: int, out: int, dtype: int, shape: _Shape, root: int, /
    ) -> None: ...
    def scatter(
        self, x: int, out: int, dtype: int, shape: _Shape, root: int, /
    ) -> None: ...
    def all_gather(
        self, x: int, out: int, dtype: int, shape: _Shape, rows: _Rows, /
    ) -> None: ...
    def gather(
        self, x: int, out: int, dtype: int, shape: _Shape, root: int, rows: _Rows, /
    ) -> None: ...
    def all_to_all(
        self, x: int, out: int, dtype: int, shape: _Shape, give: _Rows, take: _Rows, /
    ) -> None: ...
    def start_send(
        self, x: int, dtype: int, shape: _Shape, peer: int, tag: int, /
    ) -> Transfer: ...
    def start_receive(
        self, out: int, dtype: int, shape: _Shape, peer: int, tag: int, /
    ) -> Transfer: ...
