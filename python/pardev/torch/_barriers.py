"""Barriers, whose errors also have the words that PyTorch's programs look for."""

from __future__ import annotations

from typing import Any

import torch.distributed as dist

from pardev.torch._collectives import BARRIER, Peers
from pardev.torch._errors import TIMED_OUT, Error
from pardev.torch._queue import Queue
from pardev.torch._store import peek, put


def reword_timeout(error: Error, seconds: float) -> Error:
    if error.code != TIMED_OUT:
        return error
    return Error(error.code, f"Timed out waiting {1e3 * seconds:g}ms: {error.message}")


def monitored_barrier(
    queue: Queue, store: dist.Store, options: Any, name_all: bool
) -> None:
    members = queue.peers.members
    if not options.timeout:
        rank = members.global_rank
        raise Error(TIMED_OUT, f"Rank {rank} timed out in monitoredBarrier after 0 ms")

    def sign_in(peers: Peers, options: Any) -> None:
        put(store, f"barrier/{peers.rank}", queue.number)
        BARRIER.perform(peers, options)

    try:
        queue.run(sign_in, (options,))
    except Error as error:
        missing = [
            str(name)
            for rank, name in enumerate(members.global_ranks)
            if rank != members.rank and peek(store, f"barrier/{rank}") != queue.number
        ]
        if members.rank != 0:
            what = (
                f"Rank {members.global_rank} successfully reached monitoredBarrier, "
                "but received errors while waiting for send/recv from rank "
                f"{members.global_ranks[0]}"
            )
        elif missing:
            who = f"Ranks {', '.join(missing)}" if name_all else f"Rank {missing[0]}"
            what = f"{who} failed to pass monitoredBarrier"
        else:
            raise
        raise Error(error.code, f"{what}: {error.message}") from None
