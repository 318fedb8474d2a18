"""The back end's exception."""

from __future__ import annotations

import re
from collections.abc import Iterable

import torch.distributed as dist

import pardev

TIMED_OUT = "DEADLINE_EXCEEDED"
REMEDY = "make matching calls, in the same order, on every rank"


class Error(pardev.Error, dist.DistBackendError):  # type: ignore[misc]
    """A pardev.Error that is also the RuntimeError which PyTorch users catch."""

    __module__ = "pardev.torch"


class AgreedError(Error):
    """A failure that leaves the ranks connected, and in step."""


def invalid(message: str) -> Error:
    return Error("INVALID_ARGUMENT", message)


def for_peers(exception: BaseException, rank: int) -> Error:
    """What other ranks hear of `exception`, which the global `rank` has met."""
    if isinstance(exception, Error):
        return exception
    if not isinstance(exception, Exception):
        return Error("CANCELLED", f"rank {rank} was interrupted")
    return Error("UNKNOWN", f"rank {rank}: {type(exception).__name__}: {exception}")


# Where the library's messages number a rank within its group.
_RANKS = re.compile(
    r"rank (\d+) \(in process \d+ on [^)]*\)|process \d+ on \S+ \(rank (\d+)\)"
    r"|(?<=, root )(\d+)|rank (\d+)(?= has entered| last entered)"
)
_PEERS = re.compile(r"(?:(?<=, to )|(?<=, from ))rank (\d+)")


def translate(error: Error, global_ranks: list[int]) -> Error:
    """Puts an error of the library in PyTorch's terms. Others stay as they are."""

    def rename(match: re.Match[str]) -> str:
        return f"rank {global_ranks[int(match[match.lastindex or 0])]}"

    message = error.message
    if _RANKS.search(message):
        message = _RANKS.sub(rename, _PEERS.sub(rename, message))
    message = re.sub(r"pass the result of \w+Rows as .*", REMEDY, message)
    message = message.replace(
        "the creation of a device or communicator", "reconnecting after a failure"
    )
    return error if message == error.message else Error(error.code, message)


def timed_out(what: str, seconds: float, missing: Iterable[int]) -> Error:
    ranks = [f"rank {rank}" for rank in missing]
    more = f" and {len(ranks) - 8} more" if len(ranks) > 8 else ""
    return Error(
        TIMED_OUT,
        f"{what} timed out after {seconds:g}s waiting for "
        f"{', '.join(ranks[:8]) or 'its peers'}{more}; find what holds that rank up, "
        "or raise the timeout",
    )
