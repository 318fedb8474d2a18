"""Sends and receives, which go on apart from the collectives."""

from __future__ import annotations

import contextlib
import itertools
import json
import threading
import time
from collections.abc import Callable
from datetime import timedelta
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from pardev.torch import _link
from pardev.torch._errors import REMEDY, TIMED_OUT, Error, invalid, timed_out, translate
from pardev.torch._host import Host
from pardev.torch._hosts import abandon, make_gloo
from pardev.torch._store import Members
from pardev.torch._tensors import DTYPES, as_bytes, dense, spec, write
from pardev.torch._work import Work

ANY_SOURCE = -1

_MAX_TAG = 2**30 - 1


class Call(NamedTuple):
    sends: bool
    tensor: Tensor
    peer: int
    tag: int

    def describe(self, members: Members) -> str:
        peer = self.peer
        name = (
            "any rank" if peer == ANY_SOURCE else f"rank {members.global_ranks[peer]}"
        )
        verb, direction = ("send", "to") if self.sends else ("receive", "from")
        tag = f", tag {self.tag}" if self.tag else ""
        return f"{verb}({spec(self.tensor)}, {direction} {name}{tag})"

    def check(self, members: Members) -> None:
        if not (0 if self.sends else ANY_SOURCE) <= self.peer < members.size:
            raise invalid(f"there is no rank {self.peer} in the group")
        if not 0 <= self.tag <= _MAX_TAG:
            raise invalid(f"the tag is {self.tag}; it must be from 0 to {_MAX_TAG}")

    def timeout_error(self, members: Members, seconds: float) -> Error:
        peers = [] if self.peer == ANY_SOURCE else [members.global_ranks[self.peer]]
        return timed_out(self.describe(members), seconds, peers)


def _in_background(target: Callable[[], object]) -> threading.Thread:
    thread = threading.Thread(target=target, name="pardev:transfer", daemon=True)
    thread.start()
    return thread


class _HostTransfer(Work):
    def __init__(self, owner: HostTransfers, link: _link.Link, call: Call) -> None:
        super().__init__([call.tensor])
        self._owner, self._link, self._call = owner, link, call
        x = self._staged = dense(call.tensor)
        start = link.start_send if call.sends else link.start_receive
        self._transfer = start(x.data_ptr(), DTYPES[x.dtype], x.shape, *call[2:])
        self._finishing = threading.Lock()

    def progress(self, seconds: float | None) -> None:
        if self.done:
            return
        limit = self._owner.timeout if seconds is None else seconds
        if not self._transfer.wait_for(limit):
            if seconds == 0:
                return
            cause = self._call.timeout_error(self._owner.members, limit)
            self._link.abort(cause.code, cause.message)
        failure: Exception | None = None
        with self._finishing:
            try:
                self.source = self._transfer.finish()
                if not self._call.sends and not self.done:
                    write(self._call.tensor, self._staged)
            except Error as error:
                failure = translate(error, self._owner.members.global_ranks)
            except Exception as exception:
                failure = exception
        self.finish(failure)

    def make_future(self) -> Future:
        _in_background(lambda: self.progress(None))
        return super().make_future()


class HostTransfers:
    """Through shared memory. A failure ends all of the group's that are under way.

    All ranks must then reconnect, including those that make no transfers, so a thread
    in each looks out for that.
    """

    def __init__(self, store: dist.Store, members: Members, timeout: float) -> None:
        self.members, self.timeout = members, timeout
        self._closed = threading.Event()
        self._host = Host(store, members, timeout, self._check_open, "transfers")
        self._lock = threading.Lock()
        self._started: set[Work] = set()  # Their callers may drop them.
        self._prune_at = 0
        self._mender = _in_background(self._mend_while_open)

    def start(self, call: Call) -> Work:
        with self._lock:
            self._check_open()
            self._mend()
            work = _HostTransfer(self, self._host.link, call)
        if len(self._started) >= self._prune_at:
            earlier = self._started.copy()
            self._prune_at = 2 * sum(not other.is_completed() for other in earlier)
        self._started.add(work)
        work.when_done(lambda: self._started.discard(work))
        return work

    def close(self, cause: Error, grace: float) -> None:
        deadline = time.monotonic() + grace
        for work in self._started.copy():
            work.progress(max(deadline - time.monotonic(), 0))
        self._closed.set()
        self._mender.join()
        with self._lock:
            if self._started:
                self._host.abort(cause)
            self._started.clear()
            self._host.close()

    def _check_open(self) -> None:
        if self._closed.is_set():
            raise Error("FAILED_PRECONDITION", "the process group has been destroyed")

    def _mend(self) -> None:
        if self._host.link.has_failed():
            try:
                self._host.connect(self.timeout)
            except Error as error:
                raise translate(error, self.members.global_ranks) from None

    def _mend_while_open(self) -> None:
        with contextlib.suppress(Error):  # A rank has gone; `start` will say which.
            while not self._closed.wait(0.2):
                try:
                    with self._lock:
                        self._mend()
                except Error as error:
                    if error.code != TIMED_OUT:
                        raise


class _GlooTransfer(Work):
    def __init__(self, owner: GlooTransfers, call: Call) -> None:
        super().__init__([call.tensor])
        self.owner, self.call = owner, call

    def progress(self, seconds: float | None) -> None:
        limit = self.owner.timeout if seconds is None else seconds
        super().progress(limit)
        if seconds != 0:
            self.finish(self.call.timeout_error(self.owner.members, limit))


class GlooTransfers:
    """For a group that spans hosts, with a thread for each transfer.

    Under the call's tag goes only a number. Under a tag made of that, the two ends
    compare their calls, and then the data follows.
    """

    _FOREVER = timedelta(days=365)  # A timeout would end Gloo's group for good.
    _NOTE_BYTES = 1024

    def __init__(self, store: dist.Store, members: Members, timeout: float) -> None:
        self.members, self.timeout = members, timeout
        self._gloo = make_gloo(store, "gloo", members.rank, members.size, timeout)
        self._numbers = itertools.count()
        self._threads: set[threading.Thread] = set()

    def start(self, call: Call) -> Work:
        if call.peer == self.members.rank:
            raise invalid("across hosts, a rank cannot send to itself; use copy_()")
        work, staged = _GlooTransfer(self, call), dense(call.tensor)
        number = torch.tensor([next(self._numbers)], device="cpu")
        if call.peer == ANY_SOURCE:
            opening = self._gloo.recv_anysource([number], 2 * call.tag)
        else:
            post = self._gloo.send if call.sends else self._gloo.recv
            opening = post([number], call.peer, 2 * call.tag)

        def run() -> None:
            error = None
            try:
                opening.wait(self._FOREVER)
                work.source = call.peer if call.sends else opening._source_rank()
                self._complete(work, staged, int(number))
            except Error as refusal:
                error = refusal
            except RuntimeError as cause:
                what = call.describe(self.members)
                error = Error("UNAVAILABLE", f"{what} lost its connection: {cause}")
            work.finish(error)

        self._threads = {thread for thread in self._threads if thread.is_alive()}
        self._threads.add(_in_background(run))
        return work

    def _complete(self, work: _GlooTransfer, staged: Tensor, number: int) -> None:
        call, members, peer, gloo = work.call, self.members, work.source, self._gloo
        upward = (members.rank < peer) == call.sends
        tag = (4 * number + 2 * upward + 1) % 2**31
        own = [spec(staged), call.describe(members), work.done]
        note = bytearray(json.dumps(own).encode().ljust(self._NOTE_BYTES))
        answer = bytearray(self._NOTE_BYTES)
        for step in (
            gloo.recv([torch.frombuffer(answer, dtype=torch.uint8)], peer, tag),
            gloo.send([torch.frombuffer(note, dtype=torch.uint8)], peer, tag),
        ):
            step.wait(self._FOREVER)
        their_spec, their_call, given_up = json.loads(answer)
        name = members.global_ranks[peer]
        if given_up or own[2]:
            raise Error(TIMED_OUT, f"on rank {name}, {their_call} had timed out")
        if their_spec != own[0]:
            raise invalid(
                f"the ranks disagree: rank {members.global_rank} called {own[1]}, but "
                f"rank {name} called {their_call}; {REMEDY}"
            )
        if staged.numel() > 0:
            post = gloo.send if call.sends else gloo.recv
            post([as_bytes(staged)], peer, tag).wait(self._FOREVER)
        if not call.sends:
            write(call.tensor, staged)

    def close(self, cause: Error, grace: float) -> None:
        deadline = time.monotonic() + grace
        for thread in self._threads:
            thread.join(max(deadline - time.monotonic(), 0))
        if any(thread.is_alive() for thread in self._threads):
            abandon(self._gloo)
        else:
            del self._gloo
