"""Ends the runs that are under way when the program exits."""

import atexit
import contextlib
import signal
import sys

from pardev import _core


@atexit.register
def _stop_runs() -> None:
    try:
        _core._stop_runs()
    except KeyboardInterrupt:
        # To shut down would pull the libraries from under the replicas.
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        for stream in sys.stdout, sys.stderr:
            with contextlib.suppress(Exception):
                stream.flush()
        signal.raise_signal(signal.SIGINT)
