"""The object that PyTorch calls. It picks each call's route and thread."""

from __future__ import annotations

import atexit
import operator
import os
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch._C._distributed_c10d import Backend as TorchBackend
from torch.autograd import _profiler_enabled

import pardev.torch
from pardev.torch import _barriers, _generation_store, _hosts, _patches
from pardev.torch import _collectives as ops
from pardev.torch._collectives import Collective, Tensors
from pardev.torch._delegate import NCCL, Delegated, Engine, Settings, stand_in
from pardev.torch._errors import Error, invalid
from pardev.torch._host import Rows
from pardev.torch._queue import Queue
from pardev.torch._store import Members
from pardev.torch._transfers import ANY_SOURCE, Call, GlooTransfers, HostTransfers
from pardev.torch._waiting import watch_interrupts
from pardev.torch._work import Work, failed, trace

# How long calls for which nobody has waited may hold up the end of their group.
_GRACE_SECONDS = 2.0

_open: set[Backend] = set()


@atexit.register
def _shut_down_all() -> None:
    for backend in list(_open):
        backend.shutdown()


def _disown_all() -> None:
    """A child of fork(), such as a DataLoader's worker, has none of the threads."""
    message = "a child of fork() cannot use its parent's process group; make a new one"
    while _open:
        _open.pop().disown(Error("FAILED_PRECONDITION", message))


os.register_at_fork(after_in_child=_disown_all)


def _record(name: str, inputs: Tensors) -> Any:
    """Begins an event of the profiler, under the name that programs know us by."""
    prefix = "gloo" if pardev.torch._replaces_gloo() else "pardev"
    return torch.autograd._record_function_with_args_enter(f"{prefix}:{name}", *inputs)


def _flatten(lists: list[Tensors]) -> Tensors:
    return [tensor for tensors in lists for tensor in tensors]


class Backend(TorchBackend):  # type: ignore[misc]
    """One rank's end of a process group. The names of the methods are PyTorch's."""

    def __init__(self, store: dist.Store, settings: Settings, engine: Engine = NCCL):
        self._members = members = settings.members
        super().__init__(members.rank, members.size)
        self._settings = settings
        timeout = settings.timeout.total_seconds()
        store = dist.PrefixStore("pardev/", store)
        peers, self._store = _hosts.connect(store, members, timeout)
        self._queue = Queue(peers, timeout)
        route = HostTransfers if peers.compares_calls else GlooTransfers
        store = dist.PrefixStore("transfers/", self._store)
        self._transfers: HostTransfers | GlooTransfers = route(store, members, timeout)

        self._engine = engine
        self._is_delegated = operator.attrgetter(engine.takes)
        self._delegate: Any = None
        # Within a batch: the transfers to delegate at its end, and all other work.
        self._batch: tuple[list[Call], list[Work]] | None = None

        watch_interrupts()
        _open.add(self)

    @classmethod
    def create(cls, group: Any, options: Any, engine: Engine = NCCL) -> Backend:
        ranks = list(group.global_ranks_in_group or range(group.group_size))
        name = _generation_store.name_of_group(group.group_id, ranks)
        members = Members(group.group_rank, ranks, name)
        settings = Settings(members, group.group_id, group.timeout, options)
        return cls(group.store, settings, engine)

    def split(self, store: dist.Store, ranks: list[int], options: Any) -> Backend:
        old = self._members
        if old.rank not in ranks:  # PyTorch would crash on None.
            raise invalid("split_group must leave no rank out; use new_group")
        members = Members(ranks.index(old.rank), [old.global_ranks[r] for r in ranks])
        settings = Settings(members, options.group_name, options._timeout, options)
        return Backend(store, settings, self._engine)

    def perform_nocolor_split(self, device: torch.device) -> None:
        """A new group needs nothing of the ranks outside it."""

    def _call(
        self,
        collective: Collective,
        method: str,
        inputs: Tensors,
        results: Tensors,
        *args: Any,
    ) -> Work | None:
        """Never raises for an asynchronous call, which would wreck DDP's state."""
        tensors = inputs or results
        if tensors and self._is_delegated(tensors[0]):
            work = self._check_and_delegate(collective, method, results, args)
        elif _profiler_enabled():
            record = _record(collective.name, inputs)
            trace(work := self._queue.start(collective.perform, args, results), record)
        elif args[-1].asyncOp:
            work = self._queue.start(collective.perform, args, results)
        else:
            self._queue.run(collective.perform, args)
            return None
        if self._batch is not None and work is not None:
            self._batch[1].append(work)
        return work

    def _get_delegate(self) -> Any:
        if self._delegate is None:
            store = dist.PrefixStore("delegate/", self._store)
            self._delegate = self._engine.create(store, self._settings)
        return self._delegate

    def _check_and_delegate(
        self, collective: Collective, method: str, results: Tensors, args: Any
    ) -> Work | None:
        # On this thread, since the engine takes its current stream.
        try:
            self._queue.run(collective.agree, args)
            inner = getattr(self._get_delegate(), method)(*args)
        except Exception as error:
            if not args[-1].asyncOp:
                raise
            return failed(error, results)
        return None if inner is None else Delegated(inner, [], results)

    def allreduce(self, tensors: Tensors, opts: Any) -> Work | None:
        if len(tensors) != 1:
            return failed(invalid("use all_reduce_coalesced for a list"), tensors)
        op = ops.ALL_REDUCE_MANY if tensors[0].is_sparse else ops.ALL_REDUCE
        return self._call(op, "allreduce", tensors, tensors, tensors, opts)

    allreduce_sparse = allreduce

    def allreduce_coalesced(self, tensors: Tensors, opts: Any) -> Work | None:
        op, method = ops.ALL_REDUCE_MANY, "allreduce_coalesced"
        return self._call(op, method, tensors, tensors, tensors, opts)

    def broadcast(self, tensors: Tensors, opts: Any) -> Work | None:
        return self._call(ops.BROADCAST, "broadcast", tensors, tensors, tensors, opts)

    def reduce(self, tensors: Tensors, opts: Any) -> Work | None:
        return self._call(ops.REDUCE, "reduce", tensors, tensors, tensors, opts)

    def allgather(self, outs: list[Tensors], xs: Tensors, opts: Any) -> Work | None:
        op = ops.ALL_GATHER_LIST
        return self._call(op, "allgather", xs, _flatten(outs), outs, xs, opts)

    def allgather_coalesced(
        self, outs: list[Tensors], xs: Tensors, opts: Any
    ) -> Work | None:
        op, method = ops.ALL_GATHER_LISTS, "allgather_coalesced"
        return self._call(op, method, xs, _flatten(outs), outs, xs, opts)

    def all_gather_single(self, out: Tensor, x: Tensor, opts: Any) -> Work | None:
        return self._call(ops.ALL_GATHER, "all_gather_single", [x], [out], out, x, opts)

    def all_gather_single_coalesced(
        self, outs: Tensors, xs: Tensors, opts: Any
    ) -> Work | None:
        op, method = ops.ALL_GATHER_MANY, "all_gather_single_coalesced"
        return self._call(op, method, xs, outs, outs, xs, opts)

    def gather(self, outs: list[Tensors], xs: Tensors, opts: Any) -> Work | None:
        return self._call(ops.GATHER_LIST, "gather", xs, _flatten(outs), outs, xs, opts)

    def gather_single(self, out: Tensor, x: Tensor, opts: Any) -> Work | None:
        return self._call(ops.GATHER, "gather_single", [x], [out], out, x, opts)

    def scatter(self, outs: Tensors, xs: list[Tensors], opts: Any) -> Work | None:
        return self._call(ops.SCATTER, "scatter", _flatten(xs), outs, outs, xs, opts)

    def reduce_scatter(
        self, outs: Tensors, xs: list[Tensors], opts: Any
    ) -> Work | None:
        op = ops.REDUCE_SCATTER_LIST
        return self._call(op, "reduce_scatter", _flatten(xs), outs, outs, xs, opts)

    def reduce_scatter_single(self, out: Tensor, x: Tensor, opts: Any) -> Work | None:
        op = ops.REDUCE_SCATTER
        return self._call(op, "reduce_scatter_single", [x], [out], out, x, opts)

    def reduce_scatter_single_coalesced(
        self, outs: Tensors, xs: Tensors, opts: Any
    ) -> Work | None:
        op, method = ops.REDUCE_SCATTER_MANY, "reduce_scatter_single_coalesced"
        return self._call(op, method, xs, outs, outs, xs, opts)

    def all_to_all_single(
        self, out: Tensor, x: Tensor, take: Rows, give: Rows, opts: Any
    ) -> Work | None:
        op, method = ops.ALL_TO_ALL, "all_to_all_single"
        return self._call(op, method, [x], [out], out, x, take, give, opts)

    def alltoall(self, outs: Tensors, xs: Tensors, opts: Any) -> Work | None:
        return self._call(ops.ALL_TO_ALL_LIST, "alltoall", xs, outs, outs, xs, opts)

    def barrier(self, opts: Any) -> Work | None:
        if self._delegate is not None:
            self._engine.synchronize()
        try:
            return self._call(ops.BARRIER, "barrier", [], [], opts)
        except Error as error:
            raise _barriers.reword_timeout(
                error, self._queue.timeout_of(opts)
            ) from None

    def monitored_barrier(self, opts: Any, wait_all_ranks: bool = False) -> None:
        _barriers.monitored_barrier(self._queue, self._store, opts, wait_all_ranks)

    def send(self, tensors: Tensors, peer: int, tag: int) -> Work:
        return self._transfer("send", True, tensors, peer, tag)

    def recv(self, tensors: Tensors, peer: int, tag: int) -> Work:
        return self._transfer("recv", False, tensors, peer, tag)

    def recv_anysource(self, tensors: Tensors, tag: int) -> Work:
        return self._transfer("recvAnySource", False, tensors, ANY_SOURCE, tag)

    def _transfer(
        self, name: str, sends: bool, tensors: Tensors, peer: int, tag: int
    ) -> Work:
        if self._queue.closed is not None:
            raise self._queue.closed
        if len(tensors) != 1:
            raise invalid(f"{name} takes one tensor, but got {len(tensors)}")
        call = Call(sends, tensors[0], peer, tag)
        call.check(self._members)
        if not self._is_delegated(call.tensor):
            record = _record(name, tensors) if _profiler_enabled() else None
            work = self._transfers.start(call)
            if record is not None:
                trace(work, record)
            if self._batch is not None:
                self._batch[1].append(work)
            return work
        if peer == ANY_SOURCE:
            raise invalid("NCCL cannot receive from any rank; name the sender")
        if self._batch is None:
            return self._delegate_transfers([call], [])
        self._batch[0].append(call)
        return failed(invalid("wait for the batch, not for its parts"), tensors)

    def _delegate_transfers(self, calls: list[Call], others: list[Work]) -> Work:
        # To wait for the checks here could deadlock, since the peer's transfer may
        # come after one that this rank has yet to start.
        start = self._transfers.start
        checks = [start(call._replace(tensor=stand_in(call.tensor))) for call in calls]
        inner = None
        if calls:
            delegate = self._get_delegate()
            if len(calls) > 1:
                delegate._start_coalescing()
            for sends, tensor, peer, tag in calls:
                inner = (delegate.send if sends else delegate.recv)([tensor], peer, tag)
            if len(calls) > 1:
                inner = delegate._end_coalescing()
        return Delegated(inner, checks + others, [call.tensor for call in calls])

    def start_coalescing(self) -> None:
        self._batch = [], []

    def end_coalescing(self) -> Work:
        batch, self._batch = self._batch or ([], []), None
        return self._delegate_transfers(*batch)

    @property
    def supports_coalescing(self) -> bool:
        return self._engine.batches()

    # PyTorch 2.14 recurses for ever on one that a subclass leaves out.
    supports_splitting = True
    supports_shrinking = supports_reconfigure = False
    supports_time_estimate = _supports_time_estimate = False
    supports_window = supports_abort_hooks = False

    @property
    def options(self) -> Any:
        return TorchBackend.Options("pardev", self._settings.timeout)

    def getBackendName(self) -> str:
        return "pardev"

    def _get_sequence_number_for_group(self) -> int:
        return self._queue.number

    def _set_sequence_number_for_group(self) -> None:
        """It is 0 on every rank."""

    def set_timeout(self, timeout: timedelta) -> None:
        self._settings.timeout = timeout
        self._queue.timeout = self._transfers.timeout = timeout.total_seconds()
        if self._delegate is not None:
            self._delegate.set_timeout(timeout)

    def _ended(self, how: str) -> Error:
        rank = self._members.global_rank
        return Error("CANCELLED", f"rank {rank} has {how} the process group")

    def abort(self) -> None:
        if self in _open:
            self._queue.abort(self._ended("aborted"))
            if self._delegate is not None:
                self._delegate.abort()
                self._delegate = None
            self._close(self._ended("aborted"), 0)

    def shutdown(self) -> None:
        self._close(self._ended("destroyed"), _GRACE_SECONDS)

    def disown(self, cause: Error) -> None:
        self._queue.disown(cause)

    def _close(self, cause: Error, grace: float) -> None:
        if self not in _open:
            return
        _open.remove(self)
        self._queue.close(cause, _GRACE_SECONDS)
        self._transfers.close(cause, grace)
        if self._delegate is not None:
            self._delegate.shutdown()
            self._delegate = None


_patches.apply(Backend)
