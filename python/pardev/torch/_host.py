"""The collectives of ranks that share memory."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from pardev.torch import _link
from pardev.torch._errors import Error, translate
from pardev.torch._link import Reduction
from pardev.torch._store import Members, peek, put
from pardev.torch._tensors import DTYPES
from pardev.torch._waiting import check_interrupts, poll

Rows = Sequence[int]

# Connecting takes a few steps, for which a call's own timeout may be too short.
MIN_CONNECT_SECONDS = 1.0

# To the library, `agree` is an all-reduce of this shape, which no user's is likely
# to have.
CHECK_SHAPE = [1, 1, 2, 1]
_CHECK = f"all_reduce(int64{CHECK_SHAPE}, sum)"


class Host:
    """Blocking calls on contiguous tensors, which the library compares itself.

    `x` is the input, and `out` the output; the caller has checked their sizes. A
    failure is final until every rank has called `reconnect`.
    """

    compares_calls = True

    def __init__(
        self,
        store: dist.Store,
        members: Members,
        timeout: float,
        watch: Callable[[], None] = check_interrupts,
        purpose: str = "collectives",
    ) -> None:
        self.members = members
        self.rank, self.size = members.rank, members.size
        self.call = ""  # The one that `agree` is comparing.
        self._store, self._watch = store, watch
        self._number = 0  # Of the first call on this link.
        patience = max(timeout, MIN_CONNECT_SECONDS)
        if members.name is None:
            self._processes = _link.Processes(store, self.rank, self.size, patience)
        else:
            name = f"{members.name}/{purpose}"
            self._processes = _link.Processes.named(name, self.rank, self.size)
        self.connect(timeout)

    def connect(self, timeout: float) -> None:
        patience = max(timeout, MIN_CONNECT_SECONDS)
        self.link = _link.Link(self._processes, patience, self._watch)
        self.set_timeout(timeout)

    def reconnect(self, number: int, timeout: float) -> int:
        """Returns the highest `number` of all ranks."""
        self.connect(timeout)
        highest = torch.tensor(number, device="cpu")
        self.all_reduce(highest, _link.REDUCTIONS["max"])
        self._number = int(highest)
        return self._number

    def set_timeout(self, seconds: float) -> None:
        self.link.set_timeout(seconds)

    def abort(self, cause: Error) -> None:
        """Fails the calls of all ranks. For any thread."""
        self.link.abort(cause.code, cause.message)

    def explain(self, cause: Error) -> Error:
        """After `abort`: what to raise, in PyTorch's terms."""
        cause = translate(cause, self.members.global_ranks)
        message = cause.message
        call, self.call = self.call, ""
        if _CHECK in message:
            key = f"call/{self._number}"
            if call:
                put(self._store, key, call)
            elif poll(
                lambda: peek(self._store, key), MIN_CONNECT_SECONDS, lambda: None
            ):
                call = peek(self._store, key)
            message = message.replace(_CHECK, call or "another collective")
        return cause if message == cause.message else Error(cause.code, message)

    def close(self) -> None:
        del self.link, self._processes

    def barrier(self) -> None:
        self.link.barrier()

    def all_reduce(self, x: Tensor, how: Reduction) -> None:
        address = x.data_ptr()
        self.link.all_reduce(address, address, DTYPES[x.dtype], x.shape, how)

    def reduce(self, x: Tensor, how: Reduction, root: int) -> None:
        address = x.data_ptr()
        self.link.reduce(address, address, DTYPES[x.dtype], x.shape, how, root)

    def broadcast(self, x: Tensor, root: int) -> None:
        address = x.data_ptr()
        self.link.broadcast(address, address, DTYPES[x.dtype], x.shape, root)

    def all_gather(self, out: Tensor, x: Tensor, rows: Rows = ()) -> None:
        dtype = DTYPES[x.dtype]
        self.link.all_gather(x.data_ptr(), out.data_ptr(), dtype, x.shape, rows)

    def gather(self, out: Tensor, x: Tensor, root: int, rows: Rows = ()) -> None:
        dtype = DTYPES[x.dtype]
        self.link.gather(x.data_ptr(), out.data_ptr(), dtype, x.shape, root, rows)

    def scatter(self, out: Tensor, x: Tensor, root: int) -> None:
        shape = (self.size, *out.shape)
        self.link.scatter(x.data_ptr(), out.data_ptr(), DTYPES[out.dtype], shape, root)

    def reduce_scatter(self, out: Tensor, x: Tensor, how: Reduction) -> None:
        dtype = DTYPES[x.dtype]
        self.link.reduce_scatter(x.data_ptr(), out.data_ptr(), dtype, x.shape, how)

    def all_to_all(self, out: Tensor, x: Tensor, give: Rows, take: Rows) -> None:
        dtype = DTYPES[x.dtype]
        self.link.all_to_all(x.data_ptr(), out.data_ptr(), dtype, x.shape, give, take)
