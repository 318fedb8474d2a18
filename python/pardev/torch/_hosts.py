"""The collectives of ranks on several hosts: shared memory within, Gloo between."""

from __future__ import annotations

import ctypes
import json
import math
import os
import socket
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed import ReduceOp

from pardev.torch._errors import (
    TIMED_OUT,
    AgreedError,
    Error,
    invalid,
    timed_out,
    translate,
)
from pardev.torch._host import MIN_CONNECT_SECONDS, Host, Rows
from pardev.torch._link import Reduction
from pardev.torch._store import Members, meet, peek, put
from pardev.torch._tensors import DTYPES, MAX, MEAN, SUM, as_bytes, write
from pardev.torch._waiting import check_interrupts, poll

# How often a waiting rank asks the store whether another has failed, and how long
# the ranks that have entered a call then get to say so.
_WATCH_SECONDS = 0.2
_ROLL_CALL_SECONDS = 2.0

# Gloo's own timeouts come this much after pardev's, which name who is missing.
_GLOO_SLACK_SECONDS = 10.0

_GLOO_OPS = {
    "sum": ReduceOp.SUM,
    "prod": ReduceOp.PRODUCT,
    "min": ReduceOp.MIN,
    "max": ReduceOp.MAX,
    "and": ReduceOp.BAND,
    "or": ReduceOp.BOR,
    "xor": ReduceOp.BXOR,
}
# Types that Gloo lacks, or would round more than once.
_WIDER = {
    torch.bool: torch.uint8,
    torch.int16: torch.int32,
    torch.uint16: torch.int32,
    torch.uint32: torch.int64,
    torch.uint64: torch.int64,
    torch.float16: torch.float32,
    torch.bfloat16: torch.float32,
}


def _place() -> str:
    """Equal in processes that can share memory. Only a connection proves it."""
    try:
        boot = Path("/proc/sys/kernel/random/boot_id").read_text()
        return f"{boot} {os.readlink('/proc/self/ns/net')} {os.geteuid()}"
    except OSError:
        return socket.gethostname()


def connect(
    store: dist.Store, members: Members, timeout: float
) -> tuple[Host | Hosts, dist.Store]:
    """Returns the group's collectives, and a part of `store` that is its alone."""
    if members.name is not None:
        store = dist.PrefixStore(f"{members.name}/", store)
        return Host(store, members, timeout), store
    patience = max(timeout, MIN_CONNECT_SECONDS)
    places, store = meet(store, members, _place(), patience)
    own = dist.PrefixStore("collectives/", store)
    if len(set(places)) == 1:
        try:
            return Host(own, members, timeout), store
        except Error as error:
            if error.code != "UNAVAILABLE":
                raise
    return Hosts(own, members, timeout, places), store


def make_gloo(
    store: dist.Store, name: str, rank: int, size: int, seconds: float
) -> Any:
    prefixed = dist.PrefixStore(f"{name}/", store)
    timeout = timedelta(seconds=seconds + _GLOO_SLACK_SECONDS)
    return dist.ProcessGroupGloo(prefixed, rank, size, timeout)


def abandon(gloo: Any) -> None:
    """Never destroys it, which would wait for a call that may never end."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(gloo))


class Hosts:
    """Has the methods of Host, but the caller must compare the ranks' calls first.

    The first rank of each host is its leader. A failure spreads through the store.
    """

    compares_calls = False

    def __init__(
        self, store: dist.Store, members: Members, timeout: float, places: list[str]
    ) -> None:
        self.members = members
        self.rank, self.size = members.rank, members.size
        self.call = "a call"  # For errors.
        self._all_stores = self._store = store
        self._timeout = timeout
        self._cause: Error | None = None
        self._watched = 0.0
        own = [r for r in range(self.size) if places[r] == places[self.rank]]
        try:
            self._host = self._join(own)
        except Error as error:
            if error.code != "UNAVAILABLE":
                raise
            self._host = self._join(own := [self.rank])
        leaders = self._meet(own[0], timeout)
        self._hosts = [
            [r for r in range(self.size) if leaders[r] == leader]
            for leader in sorted(set(leaders))
        ]
        self._own = own
        self._connect_leaders()

    def _join(self, ranks: list[int]) -> Host:
        store = dist.PrefixStore(f"{ranks[0]}+{len(ranks)}/", self._store)
        names = [self.members.global_ranks[rank] for rank in ranks]
        members = Members(ranks.index(self.rank), names)
        return Host(store, members, self._timeout, self._watch)

    def _meet(self, value: int, timeout: float) -> list[int]:
        patience = max(timeout, MIN_CONNECT_SECONDS)
        values, self._store = meet(self._all_stores, self.members, value, patience)
        self._cause = None
        return values

    def _connect_leaders(self) -> None:
        self._leaders = self._everyone = None
        if self._host.rank == 0:
            index, count = self._hosts.index(self._own), len(self._hosts)
            self._leaders = make_gloo(self._store, "hosts", index, count, self._timeout)

    def reconnect(self, number: int, timeout: float) -> int:
        try:
            highest = max(self._meet(number, timeout))
        except Error as error:
            raise AgreedError(error.code, error.message) from None
        self._timeout = timeout
        self._host.connect(timeout)
        self._connect_leaders()
        return highest

    def set_timeout(self, seconds: float) -> None:
        self._timeout = seconds
        self._host.set_timeout(seconds)

    def abort(self, cause: Error) -> None:
        self._cause = cause
        self._host.abort(cause)

    def explain(self, cause: Error) -> Error:
        """Tells the other hosts, and returns the cause that all ranks report."""

        def first(key: str, error: Error) -> Error:
            mine = json.dumps([error.code, error.message])
            return Error(*json.loads(self._store.compare_set(key, "", mine)))

        def missing() -> list[int]:
            ranks = enumerate(self.members.global_ranks)
            return [name for r, name in ranks if not peek(self._store, f"came/{r}")]

        cause = translate(cause, self._host.members.global_ranks)
        try:
            put(self._store, f"came/{self.rank}", True)
            cause = first("failure", cause)
            if cause.code != TIMED_OUT:
                return cause
            poll(
                lambda: peek(self._store, "verdict") or not missing(),
                _ROLL_CALL_SECONDS,
                lambda: None,
            )
            late = missing()
            return first("verdict", timed_out(self.call, self._timeout, late))
        except dist.DistError:  # The store's host is out of reach too.
            return cause

    def close(self) -> None:
        self._host.close()
        self._leaders = self._everyone = None

    def _watch(self) -> None:
        check_interrupts()
        if self._cause is not None:
            raise self._cause
        if time.monotonic() > self._watched + _WATCH_SECONDS:
            self._watched = time.monotonic()
            if failure := peek(self._store, "failure"):
                raise Error(*failure)

    def _run(
        self, gloo: Any, start: Callable[..., Any], options: Any, *args: Any
    ) -> None:
        options.timeout = timedelta(seconds=self._timeout + _GLOO_SLACK_SECONDS)
        work = start(*args, options)
        try:
            if not poll(work.is_completed, self._timeout, self._watch):
                raise timed_out(self.call, self._timeout, [])
        except BaseException:
            abandon(gloo)
            raise
        try:
            work.wait()
        except RuntimeError as error:
            rank = self.members.global_rank
            message = f"rank {rank} lost its connection to another host: {error}"
            raise Error("UNAVAILABLE", message) from None

    def _combine(self, x: Tensor, how: Reduction, op: ReduceOp) -> None:
        self._host.reduce(x, how, 0)
        if (gloo := self._leaders) is not None:
            options = dist.AllreduceOptions()
            options.reduceOp = op
            self._run(gloo, gloo.allreduce, options, [x])
        self._host.broadcast(x, 0)

    def _share(self, data: Tensor, host: int) -> None:
        """From one host's leader to the other leaders."""
        if (gloo := self._leaders) is not None:
            options = dist.BroadcastOptions()
            options.rootRank = host
            self._run(gloo, gloo.broadcast, options, [data])

    def _exchange(self, out: Tensor, x: Tensor, give: Rows, take: Rows) -> None:
        """An all-to-all of bytes. Each is for one rank, so there is none to combine."""
        if self._everyone is None:
            self._everyone = make_gloo(
                self._store, "ranks", self.rank, self.size, self._timeout
            )
        gloo, options = self._everyone, dist.AllToAllOptions()
        arguments = as_bytes(out), as_bytes(x), take, give
        self._run(gloo, gloo.all_to_all_single, options, *arguments)

    def barrier(self) -> None:
        """The comparison of the calls was one."""

    def all_reduce(self, x: Tensor, how: Reduction) -> None:
        how.check(DTYPES[x.dtype])
        name = how.name
        if (x.is_complex() and name == "prod") or (
            x.dtype == torch.uint64 and name in ("min", "max", "mean")
        ):
            raise invalid(f"across hosts, {x.dtype} has no {name}; convert the tensor")
        x = torch.view_as_real(x.detach()) if x.is_complex() else x.detach()
        if x.dtype == torch.bool and name == "sum":
            return self.all_reduce(x, MAX)
        exact = how is MEAN and not x.is_floating_point()
        wide = x.to(torch.int64 if exact else _WIDER.get(x.dtype, x.dtype))
        step = SUM if how is MEAN else how
        self._combine(wide, step, _GLOO_OPS[step.name])
        if how is MEAN:
            wide = wide.div(self.size, rounding_mode="trunc" if exact else None)
        write(x, wide)

    def reduce(self, x: Tensor, how: Reduction, root: int) -> None:
        self.all_reduce(x if self.rank == root else x.detach().clone(), how)

    def broadcast(self, x: Tensor, root: int) -> None:
        data = as_bytes(x)
        if root in self._own:
            self._host.broadcast(data, self._own.index(root))
        self._share(data, next(i for i, h in enumerate(self._hosts) if root in h))
        if root not in self._own:
            self._host.broadcast(data, 0)

    def all_gather(self, out: Tensor, x: Tensor, rows: Rows = ()) -> None:
        row_bytes = math.prod(x.shape[1:]) * x.itemsize
        sizes = [count * row_bytes for count in rows] or [x.nbytes] * self.size
        order = [rank for host in self._hosts for rank in host]
        result = as_bytes(out)
        by_host = result if order == sorted(order) else torch.empty_like(result)
        parts = by_host.split([sum(sizes[r] for r in host) for host in self._hosts])
        mine = parts[self._hosts.index(self._own)]
        self._host.gather(mine, as_bytes(x), 0, [sizes[rank] for rank in self._own])
        for host, part in enumerate(parts):
            self._share(part, host)
        self._host.broadcast(by_host, 0)
        if by_host is not result:
            places = result.split(sizes)
            blocks = by_host.split([sizes[rank] for rank in order])
            for rank, block in zip(order, blocks, strict=True):
                write(places[rank], block)

    def gather(self, out: Tensor, x: Tensor, root: int) -> None:
        give = [x.nbytes * (rank == root) for rank in range(self.size)]
        self._exchange(out, x, give, [give[self.rank]] * self.size)

    def scatter(self, out: Tensor, x: Tensor, root: int) -> None:
        take = [out.nbytes * (rank == root) for rank in range(self.size)]
        self._exchange(out, x, [take[self.rank]] * self.size, take)

    def reduce_scatter(self, out: Tensor, x: Tensor, how: Reduction) -> None:
        total = x.detach().clone()
        self.all_reduce(total, how)
        write(out, total.tensor_split(self.size)[self.rank])

    def all_to_all(self, out: Tensor, x: Tensor, give: Rows, take: Rows) -> None:
        size = math.prod(x.shape[1:]) * x.itemsize
        self._exchange(out, x, [n * size for n in give], [n * size for n in take])
