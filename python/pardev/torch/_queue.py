"""Runs a group's collectives in order, and reconnects after one has failed."""

from __future__ import annotations

import collections
import queue
import threading
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from torch import Tensor

from pardev.torch import _link
from pardev.torch._collectives import Peers
from pardev.torch._errors import AgreedError, Error, for_peers
from pardev.torch._waiting import this_thread
from pardev.torch._work import Work

# Takes the peers, and then its arguments, of which the last is PyTorch's options.
Job = Callable[..., None]

_NO_TIME = timedelta(0)


class _Queued(Work):
    def __init__(
        self, owner: Queue, job: Job, args: tuple[Any, ...], results: list[Tensor]
    ) -> None:
        super().__init__(results)
        self.owner, self.job, self.args = owner, job, args
        self.interrupts = _link.interrupts()

    def progress(self, seconds: float | None) -> None:
        if seconds is None:
            self.owner.help(self)
        super().progress(seconds)


class Queue:
    """Whichever thread has the turn runs the calls: the queue's, or one that waits.

    The callbacks of a call's future run within its turn, and so do the calls that
    they make. These thus come next on every rank, however late the future ends.
    """

    def __init__(self, peers: Peers, timeout: float) -> None:
        self.peers = peers
        self.timeout = timeout
        self.number = 0  # Of the last call. The ranks pair their calls by it.
        self._timeout_in_force = timeout
        self._resumes_at = 0
        self._broken = False
        self.closed: Error | None = None
        self._busy = False
        self._turn = threading.RLock()
        self._in_callbacks: int | None = None  # The thread that is.
        self._pending: collections.deque[_Queued] = collections.deque()
        self._alarm: queue.SimpleQueue[bool] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None

    def timeout_of(self, options: Any) -> float:
        own: timedelta = options.timeout  # Negative if unset.
        return own.total_seconds() if own > _NO_TIME else self.timeout

    def run(self, job: Job, args: tuple[Any, ...]) -> None:
        """Runs a call on this thread, after those that have been started."""
        with self._turn:
            if self._busy:
                raise Error(
                    "FAILED_PRECONDITION",
                    "a signal's handler cannot use the group whose call it has "
                    "interrupted; raise an exception, or set a flag",
                )
            while self._pending and self._in_callbacks is None:
                self._run_queued(self._pending.popleft())
            self._run(job, args)

    def start(self, job: Job, args: tuple[Any, ...], results: list[Tensor]) -> Work:
        work = _Queued(self, job, args, results)
        if self.closed is not None:
            work.finish(self.closed)
        elif self._in_callbacks == threading.get_ident():
            self._run_queued(work)
        else:
            if self._thread is None:
                self._thread = threading.Thread(
                    target=self._serve, name="pardev", daemon=True
                )
                self._thread.start()
            self._pending.append(work)
            self._alarm.put(True)
        return work

    def help(self, work: Work) -> None:
        """Runs the calls up to `work`, unless another thread is at it."""
        if self._turn.acquire(blocking=False):
            try:
                while self._pending and not work.done and not self._busy:
                    self._run_queued(self._pending.popleft())
            finally:
                self._turn.release()

    def abort(self, cause: Error) -> None:
        """Fails every call from now on, on every rank. Does not block."""
        if self.closed is None:
            self.closed = cause
            self.peers.abort(cause)

    def disown(self, cause: Error) -> None:
        """Fails every call from now on, and tells no rank."""
        self.closed = cause
        self._turn = threading.RLock()
        self._pending.clear()
        self._busy = False

    def close(self, cause: Error, grace: float) -> None:
        """Gives the started calls `grace` seconds to end, and disconnects."""
        self._alarm.put(False)
        if self._thread is not None and self._thread is not threading.current_thread():
            self._thread.join(grace)
            if self._thread.is_alive():
                self.abort(cause)
                self._thread.join(grace)
        if not self._turn.acquire(blocking=False):
            self.abort(cause)
            return
        self.closed = self.closed or cause
        if not self._busy:
            self.peers.close()
        self._turn.release()

    def _serve(self) -> None:
        while self._alarm.get():
            if self._pending:
                with self._turn:
                    while self._pending:
                        this_thread.interrupts = self._pending[0].interrupts
                        self._run_queued(self._pending.popleft())

    def _run_queued(self, work: _Queued) -> None:
        error = None
        try:
            self._run(work.job, work.args)
        except BaseException as exception:
            error = exception
        work.args = ()
        outer, self._in_callbacks = self._in_callbacks, threading.get_ident()
        try:
            work.finish(error)
        finally:
            self._in_callbacks = outer
        if error is not None and not isinstance(error, Exception):
            raise error

    def _run(self, job: Job, args: tuple[Any, ...]) -> None:
        if self.closed is not None:
            raise self.closed
        peers, timeout = self.peers, self.timeout_of(args[-1])
        try:
            self._busy = True
            self.number += 1
            if self._broken or self.number < self._resumes_at:
                self._catch_up(timeout)
            if timeout != self._timeout_in_force:
                peers.set_timeout(timeout)
                self._timeout_in_force = timeout
            job(peers, *args)
        except AgreedError:
            raise
        except BaseException as exception:
            self._broken = True
            peers.abort(cause := for_peers(exception, peers.members.global_rank))
            explained = peers.explain(cause)
            if explained is cause or not isinstance(exception, Exception):
                raise
            raise explained from None
        finally:
            self._busy = False

    def _catch_up(self, timeout: float) -> None:
        if self._broken:
            self._resumes_at = self.peers.reconnect(self.number, timeout)
            self._timeout_in_force = timeout
            self._broken = False
        if self.number < self._resumes_at:
            raise AgreedError(
                "ABORTED",
                f"rank {self.peers.members.global_rank} came too late for a call, "
                "which other ranks had given up; raise the timeout",
            )
