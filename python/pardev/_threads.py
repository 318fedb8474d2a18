"""What Python knows of the replicas' threads."""

from __future__ import annotations

import sys
import threading

# The table behind threading.current_thread().
active_threads: dict[int, threading.Thread] = vars(threading)["_active"]
current_exceptions = vars(sys)["_current_exceptions"]

_own = threading.local()


def name_this_thread(local_rank: int) -> threading.Thread:
    """Names it as the system does. The result lives as long as the thread."""
    active_threads.pop(threading.get_ident(), None)  # That of a thread now gone.
    thread = _own.thread = threading.current_thread()
    thread.name = f"pardev:{local_rank}"
    return thread


unseen: set[int] = set()  # The threads that have yet to raise their Interruption.


class Interruption(KeyboardInterrupt):
    """Becomes a plain KeyboardInterrupt, and notes that it has been raised.

    Python's stable ABI cannot ask a thread whether it has one pending.
    """

    def __new__(cls) -> KeyboardInterrupt:  # type: ignore[misc]
        unseen.discard(threading.get_ident())
        return KeyboardInterrupt()
