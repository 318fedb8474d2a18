"""A store for PyTorch that no rank holds, and no rank's death can block."""

from __future__ import annotations

import hashlib
import os
import secrets
from datetime import timedelta
from pathlib import Path

import torch.distributed as dist

import pardev
from pardev import _core
from pardev.torch._errors import Error, timed_out
from pardev.torch._waiting import poll

# A counter's file is a list of terms, each of which begins with this.
_TERM = b"\0pardev+"


def _sum(terms: bytes) -> int:
    return sum(int(term) for term in terms.split(_TERM) if term)


class GenerationStore(dist.Store):  # type: ignore[misc]
    """A file per key, for one generation of ranks. Its waits end with that.

    PyTorch's FileStore would not do: it takes locks, and a kill can tear its file.
    """

    # The one that the default group was last made with. PyTorch keeps only the
    # C++ half of a store alive.
    latest: GenerationStore | None = None
    _generation: int

    def __init__(self, job_folder: Path, generation: int) -> None:
        super().__init__()
        # A program may destroy its groups and make new ones, with no failure.
        last = GenerationStore.latest
        self._use: int = (
            last._use + 1 if last is not None and last._generation == generation else 0
        )
        folder = job_folder / f"store_{generation}_{self._use}"
        folder.mkdir(exist_ok=True)
        self._folder, self._generation = str(folder), generation

    def _path(self, key: str) -> str:
        return f"{self._folder}/{hashlib.sha256(key.encode()).hexdigest()}"

    def set(self, key: str, value: str | bytes) -> None:
        partial = f"{self._folder}/.{secrets.token_hex(8)}"
        with open(partial, "wb") as file:
            file.write(value.encode() if isinstance(value, str) else value)
        os.replace(partial, self._path(key))

    def check(self, keys: list[str]) -> bool:
        if all(os.access(self._path(key), os.F_OK) for key in keys):
            return True
        try:
            _core._check_generation(self._generation)
        except pardev.Error as error:
            raise Error(error.code, error.message) from None
        return False

    def wait(self, keys: list[str], timeout: timedelta | None = None) -> None:
        seconds = (timeout or self.timeout).total_seconds()
        if not poll(lambda: self.check(keys), seconds):
            raise timed_out(f"the wait for {keys} in the store", seconds, [])

    def get(self, key: str) -> bytes:
        self.wait([key])
        with open(self._path(key), "rb", buffering=0) as file:
            value = file.read()
        return b"%d" % _sum(value) if value.startswith(_TERM) else value

    def add(self, key: str, amount: int) -> int:
        # An append is atomic, and orders the terms.
        with open(self._path(key), "a+b", buffering=0) as file:
            file.write(b"%s%d\n" % (_TERM, amount))
            end = file.tell()
            return _sum(os.pread(file.fileno(), end, 0))


def name_of_group(group_id: str, ranks: list[int]) -> str | None:
    """What no other group of this generation is called. None without generations."""
    store = GenerationStore.latest
    return None if store is None else f"torch/{store._use}/{group_id}/{ranks}"
