"""Carries a PyTorch job on when pardev_run has replaced one of its processes."""

from __future__ import annotations

import importlib
import io
import os
import pickle
import re
import sys
import traceback
from datetime import timedelta
from pathlib import Path
from typing import Any, Protocol

import torch
import torch.distributed as dist
from torch import Tensor

import pardev
from pardev import _core
from pardev.torch._errors import Error, invalid
from pardev.torch._generation_store import GenerationStore

# What is left of a pardev.torch.Error that has passed through a future.
_ERROR_TEXT = re.compile(r"\b(DEADLINE_EXCEEDED|UNAVAILABLE|FAILED_PRECONDITION): (.*)")

_timeout: float | None = None


class Stateful(Protocol):
    def state_dict(self) -> Any: ...
    def load_state_dict(self, state: Any, /) -> object: ...


def init_process_group(timeout: timedelta | None = None, **options: Any) -> None:
    """torch.distributed.init_process_group("pardev"), for a job that can rejoin.

    PyTorch's own store would die with rank 0, so this uses the launcher's. A spare
    waits here until it has a rank, and then gets RANK and LOCAL_RANK. Without
    `pardev_run --max-replacements`, it is the plain call.
    """
    global _timeout
    pardev.torch.register()
    _timeout = None if timeout is None else timeout.total_seconds()
    # Now, so that a spare need not import it once it is needed.
    importlib.import_module("pardev.torch._backend")
    if (place := _core._enter_roster()) is None:
        dist.init_process_group("pardev", timeout=timeout, **options)
        return
    rank, size, generation = place
    os.environ.update(dict.fromkeys(("RANK", "LOCAL_RANK", "ROLE_RANK"), str(rank)))
    hook = None if GenerationStore.latest is None else sys.excepthook
    store = GenerationStore(Path(os.environ["PARDEV_JOB_FOLDER"]), generation)
    GenerationStore.latest = store
    dist.init_process_group(
        "pardev", timeout=timeout, store=store, rank=rank, world_size=size, **options
    )
    if hook is not None:  # Or each generation would add a prefix to tracebacks.
        sys.excepthook = hook


def rejoin(error: BaseException) -> None:
    """After `error` from a call across ranks: waits for a replacement.

    It destroys all process groups. Call `init_process_group` then, and wrap the model
    in DDP anew, as the newcomer does. Raises if no replacement can mend the error, or
    none will come.
    """
    if not isinstance(error, Exception) or GenerationStore.latest is None:
        raise error
    cause = error
    if not isinstance(error, pardev.Error) and (text := _ERROR_TEXT.search(str(error))):
        cause = Error(*text.groups())
    # First, since ranks in other groups may be waiting for this one.
    if dist.is_initialized():
        dist.destroy_process_group()
    # Groups are named by their count, and a failed creation has counted too.
    dist.distributed_c10d._world.group_count = 0
    try:
        can_mend = _core._rejoin(cause, _timeout)
    except pardev.Error as refusal:
        raise Error(refusal.code, refusal.message) from None
    if not can_mend:
        raise error
    # They hold the old DDP, whose hooks would run beside those of the new one.
    traceback.clear_frames(error.__traceback__)


class _Packer(pickle.Pickler):
    """Leaves the tensors out, so that they travel without a copy."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self.tensors: list[Tensor] = []

    def persistent_id(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return None
        if type(value) not in (Tensor, torch.nn.Parameter):
            raise invalid(
                f"cannot share a {type(value).__name__}; a sharded state dies with "
                "its process, so load it from a checkpoint"
            )
        if value.layout != torch.strided:
            return None
        self.tensors.append(value.detach())
        return value.dtype, tuple(value.shape)


class _Unpacker(pickle.Unpickler):
    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.tensors: list[Tensor] = []

    def persistent_load(self, spec: Any) -> Tensor:
        self.tensors.append(torch.empty(spec[1], dtype=spec[0], device="cpu"))
        return self.tensors[-1]


def share_state(step: int, *objects: Stateful) -> int:
    """Loads into `objects` the state of the lowest rank with the highest `step`.

    Returns that step. Every rank calls it after `init_process_group`, and before it
    makes DDP, with the same objects: modules, optimizers, schedulers and whatever
    else has `state_dict` and `load_state_dict`. If a rank dies meanwhile, they stay
    as they were.
    """
    rank, size = dist.get_rank(), dist.get_world_size()
    steps = torch.empty(size, dtype=torch.int64, device="cpu")
    dist.all_gather_single(steps, steps.new_tensor([step]))
    step = int(steps.max())
    donor = steps.tolist().index(step)

    outline: list[Any] = [None]
    if rank == donor:
        packer = _Packer(file := io.BytesIO())
        packer.dump([each.state_dict() for each in objects])
        outline[0] = file.getvalue()
    dist.broadcast_object_list(outline, donor, device=torch.device("cpu"))
    if rank == donor:
        for tensor in packer.tensors:
            dist.broadcast(tensor.cpu().contiguous().view(-1).view(torch.uint8), donor)
        return step

    unpacker = _Unpacker(io.BytesIO(outline[0]))
    states = unpacker.load()
    for tensor in unpacker.tensors:
        dist.broadcast(tensor.view(-1).view(torch.uint8), donor)
    if len(states) != len(objects):
        raise invalid(
            f"rank {donor} shares {len(states)} objects, but rank {rank} {len(objects)}"
        )
    for each, state in zip(objects, states, strict=True):
        each.load_state_dict(state)
    return step
