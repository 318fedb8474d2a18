"""Carries a job on when pardev_run has replaced one of its processes."""

from __future__ import annotations

from typing import TypeVar

from pardev import _core

_State = TypeVar("_State")


def rejoin(error: BaseException, *, timeout: float | None = None) -> None:
    """After `error` from a call across processes: waits for a replacement.

    Make a new device then, as the newcomer does. Raises if no replacement can mend
    the error, or none will come, as without `pardev_run --max-replacements`.

    If `error` is a timeout, or this has waited for `timeout` seconds, the processes
    that do not call it too are silent: the launcher kills and replaces them.
    """
    if not isinstance(error, Exception) or not _core._rejoin(error, timeout):
        raise error


def share_state(
    device: _core.ParallelDevice, step: int, state: _State
) -> tuple[int, _State]:
    """Returns the `step` and `state` of the lowest rank with the highest step.

    Every process calls it, at the start and after each `rejoin`. The state travels
    by pickle, so it holds arrays rather than the tensors of a device.
    """

    def share(replica: _core.Replica) -> tuple[int, _State]:
        steps = replica.all_gather_object(step)
        donor = steps.index(max(steps))
        own = state if replica.rank == donor else None
        return steps[donor], replica.broadcast_object(own, donor)

    return device.run(share)[0]
