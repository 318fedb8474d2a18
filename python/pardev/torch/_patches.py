"""Passes on the calls that PyTorch before 2.16 keeps from a back end in Python."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from pardev.torch._work import find_in


def _divert(owner: type, name: str, find: Callable[..., Any]) -> None:
    """Calls the method on what `find` gives for the same arguments, unless None."""
    theirs = getattr(owner, name)

    @functools.wraps(theirs)
    def method(self: Any, *args: Any, **options: Any) -> Any:
        if not options and (ours := find(self, *args)) is not None:
            return getattr(ours, name)(*args)
        return theirs(self, *args, **options)

    setattr(owner, name, method)


def apply(backend_type: type) -> None:
    def find_backend(group: dist.ProcessGroup, *args: Any) -> Any:
        backend = group._get_backend(args[1].device) if len(args) == 3 else None
        return backend if isinstance(backend, backend_type) else None

    if torch.__version__ >= (2, 16):
        return
    for name in "is_completed", "is_success", "result", "source_rank", "_source_rank":
        _divert(dist.Work, name, find_in)
    _divert(dist.ProcessGroup, "gather_single", find_backend)
