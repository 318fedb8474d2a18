"""Compares calls that the C++ library does not see whole, or at all."""

from __future__ import annotations

import hashlib
import json
from typing import TYPE_CHECKING, NamedTuple

import torch

from pardev.torch._errors import REMEDY, AgreedError
from pardev.torch._host import CHECK_SHAPE, Host, Rows
from pardev.torch._tensors import SUM

if TYPE_CHECKING:
    from pardev.torch._hosts import Hosts


class Signature(NamedTuple):
    """`text` must be the same on all ranks, and each must take what the other gives."""

    text: str
    give: Rows = ()
    take: Rows = ()


def _hash(value: object) -> int:
    digest = hashlib.blake2b(repr(value).encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little")


def _signed(value: int) -> int:
    return (value + 2**63) % 2**64 - 2**63


def _gather(peers: Host | Hosts, own: Signature) -> list[Signature]:
    data = torch.frombuffer(bytearray(json.dumps(own).encode()), dtype=torch.uint8)
    sizes = data.new_empty(peers.size, dtype=torch.int64)
    peers.all_gather(sizes, sizes.new_tensor([len(data)]))
    rows = sizes.tolist()
    everything = data.new_empty(sum(rows))
    peers.all_gather(everything, data, rows)
    return [Signature(*json.loads(bytes(x.tolist()))) for x in everything.split(rows)]


def _difference(calls: list[Signature], names: list[int]) -> str:
    for name, call in zip(names, calls, strict=True):
        if call.text != calls[0].text:
            return (
                f"the ranks disagree: rank {names[0]} called {calls[0].text}, but "
                f"rank {name} called {call.text}; {REMEDY}"
            )
    return next(
        f"the ranks disagree on the splits: in {call.text}, rank {names[sender]} sends "
        f"{count} to rank {names[to]}, which expects {calls[to].take[sender]}; {REMEDY}"
        for sender, call in enumerate(calls)
        for to, count in enumerate(call.give)
        if count != calls[to].take[sender]
    )


def agree(peers: Host | Hosts, call: Signature) -> None:
    """Returns once all ranks have made matching calls, or raises on all of them."""
    rank, text = peers.rank, _hash(call.text)
    # Over all ranks, what is given cancels what is taken.
    balance = sum(_hash((rank, to, n)) for to, n in enumerate(call.give))
    balance -= sum(_hash((by, rank, n)) for by, n in enumerate(call.take))
    sums = torch.tensor([_signed(text), _signed(balance)], device="cpu")
    peers.call = call.text
    peers.all_reduce(sums.view(CHECK_SHAPE), SUM)
    if peers.compares_calls:
        peers.call = ""
    if sums.tolist() != [_signed(text * peers.size), 0]:
        difference = _difference(_gather(peers, call), peers.members.global_ranks)
        raise AgreedError("INVALID_ARGUMENT", difference)
