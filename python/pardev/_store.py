"""What a ProcessGroup asks of a store."""

from __future__ import annotations

from typing import Any, Protocol


class Store(Protocol):
    """Keys and values that all processes of a job can reach.

    FileStore is one, as is each of torch.distributed's. pardev calls it from a
    thread of its own, and only while a ProcessGroup is being made.
    """

    def set(self, key: str, value: Any, /) -> object:
        """Gives `key` the bytes `value`, in place of any earlier ones."""

    def get(self, key: str, /) -> bytes | None:
        """The value of `key`. Without one, returns None or raises KeyError.

        It may block instead, if the store also has PyTorch's `check(keys)`.
        """


def peek(store: Store, key: str) -> bytes | None:
    """The value of `key`, if it has one yet."""
    if hasattr(store, "check") and not store.check([key]):
        return None
    try:
        value: object = store.get(key)
    except KeyError:
        return None
    if isinstance(value, str):
        return value.encode()
    if isinstance(value, bytes | bytearray | memoryview):
        return bytes(value)
    if value is not None:
        raise TypeError(f"get returned a {type(value).__name__}, not bytes")
    return None
