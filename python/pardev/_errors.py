"""The package's exception."""

from __future__ import annotations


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
