"""Waits that Ctrl-C ends, on any thread."""

from __future__ import annotations

import signal
import threading
import time
from collections.abc import Callable

from pardev.torch import _link
from pardev.torch._errors import Error


class _Thread(threading.local):
    # The count of interrupts when the call was started that this thread runs for
    # another. Only the main thread sees a KeyboardInterrupt, and none while DDP
    # waits there for that call.
    interrupts: int | None = None


this_thread = _Thread()


def watch_interrupts() -> None:
    if signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        _link.count_interrupts()


def check_interrupts() -> None:
    if this_thread.interrupts not in (None, _link.interrupts()):
        raise Error("CANCELLED", "Ctrl-C interrupted the call")


def poll(
    is_done: Callable[[], object],
    seconds: float,
    watch: Callable[[], None] = check_interrupts,
) -> bool:
    """Naps for a small part of the time waited so far. False after `seconds`."""
    start = time.monotonic()
    watched = 0.0
    while not is_done():
        elapsed = time.monotonic() - start
        if elapsed >= seconds:
            return False
        if elapsed > watched + 0.02:
            watch()
            watched = elapsed
        time.sleep(min(elapsed / 16, 0.02))
    return True
