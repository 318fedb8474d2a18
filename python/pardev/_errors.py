"""The package's exception, and its dealings with others."""

from __future__ import annotations

import contextlib
import signal
import traceback
from types import FrameType


class Error(Exception):
    """A failure that the library reports.

    Attributes:
      code: Its kind, such as "INVALID_ARGUMENT" or "DEADLINE_EXCEEDED".
      message: Its cause, and usually the remedy.
    """

    __module__ = "pardev"

    def __init__(self, code: str, message: str) -> None:
        super().__init__(code, message)
        self.code = code
        self.message = message

    def __str__(self) -> str:
        return f"{self.code}: {self.message}"


def invalid(message: str) -> Error:
    return Error("INVALID_ARGUMENT", message)


def describe(exception: BaseException) -> tuple[str, bytes]:
    """Returns the code and the text that other replicas get for `exception`."""
    if isinstance(exception, Error):
        code, text = exception.code, exception.message
    else:
        code, text = "UNKNOWN", f"{type(exception).__name__}: {exception}"
    return str(code), str(text).encode(errors="backslashreplace")


def add_note(exception: BaseException, note: str) -> None:
    """As BaseException.add_note, which Python 3.10 lacks, but never twice."""
    with contextlib.suppress(AttributeError, TypeError):  # Its notes are no list.
        notes = vars(exception).setdefault("__notes__", [])
        if note not in notes:
            notes.append(note)


def _is_signal_handler(frame: FrameType, caller: FrameType | None) -> bool:
    # A handler is given the frame that it interrupts, though it may drop that.
    if caller is not None:
        for value in list(frame.f_locals.values()):
            if value is caller or (
                type(value) is tuple and len(value) > 1 and value[-1] is caller
            ):
                return True
    handlers = map(signal.getsignal, range(1, signal.NSIG))
    return any(getattr(h, "__code__", None) is frame.f_code for h in handlers)


def reraise_interruption(exception: BaseException) -> None:
    """Raises what says nothing of the value that was being read when it came."""
    if not isinstance(exception, Exception) or isinstance(exception, MemoryError):
        raise exception
    caller = None
    for frame, _ in traceback.walk_tb(exception.__traceback__):
        ours = frame.f_globals.get("__package__") == "pardev"
        if not ours and _is_signal_handler(frame, caller):
            raise exception
        caller = frame
