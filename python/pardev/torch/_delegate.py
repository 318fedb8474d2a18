"""CUDA tensors, which pardev checks and PyTorch's NCCL group moves."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.futures import Future

from pardev.torch._errors import Error
from pardev.torch._store import Members
from pardev.torch._work import Work


@dataclass
class Settings:
    """What PyTorch says of a group."""

    members: Members
    name: str
    timeout: timedelta
    options: Any  # The user's `pg_options`.


class Engine(NamedTuple):
    """Another back end, for the tensors of one kind of device."""

    # The attribute that is true of those tensors.
    takes: str
    # Must not wait for ranks that make no call.
    create: Callable[[dist.Store, Settings], Any]
    # Whether the sends and receives of a batch must start together.
    batches: Callable[[], bool]
    # Blocks until the calls made so far have ended.
    synchronize: Callable[[], None]


def _create_nccl(store: dist.Store, settings: Settings) -> Any:
    if not dist.is_nccl_available():
        raise Error("UNIMPLEMENTED", "CUDA tensors need a PyTorch that has NCCL")
    members, options = settings.members, settings.options
    if not isinstance(options, dist.ProcessGroupNCCL.Options):
        options = dist.ProcessGroupNCCL.Options()
    options._timeout = settings.timeout
    options.global_ranks_in_group = members.global_ranks
    options.group_name = settings.name
    return dist.ProcessGroupNCCL(store, members.rank, members.size, options)


NCCL = Engine(
    "is_cuda", _create_nccl, torch.cuda.is_initialized, torch.cuda.synchronize
)


def stand_in(tensor: Tensor) -> Tensor:
    """An empty CPU tensor, whose transfer compares the dtype and shape of `tensor`."""
    return torch.empty([0, *tensor.shape], dtype=tensor.dtype, device="cpu")


class Delegated(Work):
    """The engine's work, if any, and the works that must succeed first."""

    def __init__(self, inner: Any, checks: list[Work], results: list[Tensor]) -> None:
        super().__init__(results)
        self._inner, self._checks = inner, checks

    def wait(self, timeout: timedelta | None = None) -> bool:
        for check in self._checks:
            check.wait(timeout)
        if self._inner is None:
            return True
        return bool(self._inner.wait(timeout) if timeout else self._inner.wait())

    def is_completed(self) -> bool:
        if not all(check.is_completed() for check in self._checks):
            return False
        return (
            not self.is_success() or self._inner is None or self._inner.is_completed()
        )

    def is_success(self) -> bool:
        return all(check.is_success() for check in self._checks)

    def make_future(self) -> Future:
        if self._inner is not None:
            return self._inner.get_future()
        checks = torch.futures.collect_all([c.make_future() for c in self._checks])
        return checks.then(lambda _: self.wait() and self.results)
