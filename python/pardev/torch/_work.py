"""The handles of started calls."""

from __future__ import annotations

import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from pardev.torch._errors import TIMED_OUT, Error


class Work(dist.Work):  # type: ignore[misc]
    """A call that some thread will `finish`.

    A subclass may override `progress`, to do that on the thread that waits.
    """

    source = -1  # The sender, once a receive has succeeded.

    def __init__(self, results: list[Tensor]) -> None:
        super().__init__()
        self.results = results
        self.done = False
        self.error: BaseException | None = None
        self._listeners: list[Callable[[], None]] = []
        self._lock = threading.Lock()

    def finish(self, error: BaseException | None = None) -> None:
        with self._lock:
            if self.done:
                return
            self.error = error
            self.done = True
        for listener in self._listeners:
            listener()
        self._listeners.clear()

    def when_done(self, listener: Callable[[], None]) -> None:
        with self._lock:
            if not self.done:
                return self._listeners.append(listener)
        listener()

    def progress(self, seconds: float | None) -> None:
        """Returns once it is done, or after `seconds`."""
        if not self.done and seconds != 0:
            signal = threading.Lock()
            signal.acquire()
            self.when_done(signal.release)
            signal.acquire(timeout=-1 if seconds is None else seconds)

    def wait(self, timeout: timedelta | None = None) -> bool:
        if not self.done:
            seconds = timeout.total_seconds() if timeout else None
            self.progress(seconds)
            if not self.done:
                raise Error(TIMED_OUT, f"wait() timed out after {seconds:g}s")
        if self.error is not None:
            raise self.error
        return True

    def is_completed(self) -> bool:
        self.progress(0)
        return self.done

    def is_success(self) -> bool:
        return self.error is None

    def source_rank(self) -> int:
        return self.source

    _source_rank = source_rank

    def result(self) -> list[Tensor]:
        return self.results

    def get_future(self) -> Future:
        if _finder.found is not None:
            _finder.found.append(self)
            return Future()
        return self.make_future()

    def make_future(self) -> Future:
        future = Future()

        def settle() -> None:
            error = self.error
            if error is None:
                future.set_result(self.results)
            elif isinstance(error, Exception):
                future.set_exception(error)
            else:
                future.set_exception(Error("CANCELLED", "the call was interrupted"))

        # To C++, an exception that Python has set is a value like any other.
        checked = future.then(Future.value)
        self.when_done(settle)
        return checked


def failed(error: BaseException, results: list[Tensor]) -> Work:
    work = Work(results)
    work.finish(error)
    return work


def trace(work: Work, record: Any) -> None:
    """Ends the profiler's `record` with `work`."""
    ended = Future()
    torch.ops.profiler._call_end_callbacks_on_jit_fut(record, ended)

    # PyTorch's tools know a collective by its ending on another thread.
    def end() -> None:
        thread = threading.Thread(target=ended.set_result, args=[None])
        thread.start()
        thread.join()

    work.when_done(end)


class _Finder(threading.local):
    found: list[Work] | None = None


_finder = _Finder()


def find_in(holder: dist.Work) -> Work | None:
    """Callers get a C++ holder of each Work, which passes `get_future` on."""
    found: list[Work] = []
    _finder.found = found
    try:
        holder.get_future()
    except RuntimeError:  # Another back end's, which has none.
        pass
    finally:
        _finder.found = None
    return found[0] if found else None
