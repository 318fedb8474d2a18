"""What the ranks of a group tell each other through PyTorch's store."""

from __future__ import annotations

import json
import secrets
from dataclasses import dataclass
from typing import Any

import torch.distributed as dist

from pardev.torch._errors import timed_out
from pardev.torch._waiting import poll


@dataclass(frozen=True)
class Members:
    """The ranks of a group, as one of them sees it."""

    rank: int
    global_ranks: list[int]
    # If set, they are on one host and meet by it, which is quicker than by a store.
    name: str | None = None

    @property
    def size(self) -> int:
        return len(self.global_ranks)

    @property
    def global_rank(self) -> int:
        return self.global_ranks[self.rank]


def put(store: dist.Store, key: str, value: Any) -> None:
    store.set(key, json.dumps(value))


def peek(store: dist.Store, key: str) -> Any:
    """None if it is not set."""
    return json.loads(store.get(key)) if store.check([key]) else None


def meet(
    store: dist.Store, members: Members, value: Any, timeout: float
) -> tuple[list[Any], dist.Store]:
    """Returns every rank's `value`, and a part of `store` that has never been used.

    The store may hold the keys of an earlier attempt, as it does after a restart.
    So the others echo a fresh number of rank 0's, and it echoes theirs.
    """
    nonce = secrets.token_hex(8)
    echoes: dict[int, Any] = {}
    call = roster = None

    def missing() -> list[int]:
        for rank in range(1, members.size):
            if rank not in echoes and (echo := peek(store, f"{call}/echo/{rank}")):
                echoes[rank] = echo
        return [rank for rank in range(1, members.size) if rank not in echoes]

    def follow() -> bool:
        nonlocal call, roster
        if call is not None:
            roster = peek(store, f"{call}/roster")
            if roster and roster[members.rank][0] == nonce:
                return True
        if (latest := peek(store, "call")) != call:
            call = latest
            put(store, f"{call}/echo/{members.rank}", [nonce, value])
        return False

    if members.rank == 0:
        put(store, "call", call := nonce)
        if complete := poll(lambda: not missing(), timeout):
            roster = [[nonce, value], *(echoes[r] for r in range(1, members.size))]
            put(store, f"{call}/roster", roster)
    else:
        complete = poll(follow, timeout)
    if not complete or roster is None:
        late = (call and missing()) or [0]
        raise timed_out(
            "joining the group", timeout, [members.global_ranks[r] for r in late]
        )
    return [value for _, value in roster], dist.PrefixStore(f"{call}/", store)
