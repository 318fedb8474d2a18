"""Saves and loads dicts of arrays, as safetensors at a path or a URL."""

from __future__ import annotations

import os
import sys
import threading
import weakref
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar

import numpy as np

from pardev import _core
from pardev._convert import numpy_dtype
from pardev._core import ParallelDevice, Replica
from pardev._errors import Error, invalid

_Url = str | bytes | os.PathLike[str] | os.PathLike[bytes]
_Result = TypeVar("_Result")

_PIECE = 4 << 20  # Bounds the memory that a broadcast takes on each device.


def _names(names: Collection[str], argument: str) -> list[str]:
    if isinstance(names, str) or not all(isinstance(name, str) for name in names):
        raise invalid(f"{argument} must be a collection of strings")
    return list(names)


def _check_texts(arrays: Mapping[str, Any], metadata: Mapping[str, str]) -> None:
    for text in *arrays, *metadata, *metadata.values():
        if not isinstance(text, str) or text != text.encode(errors="replace").decode():
            raise invalid(f"names and metadata must be Unicode strings, not {text!r}")
    for name, value in arrays.items():
        if isinstance(value, Mapping):
            raise invalid(f'"{name}" is a dict; give each array a name of its own')


def _report(failures: list[Exception]) -> None:
    for failure in failures:
        print(f"pardev: a save in the background failed: {failure}", file=sys.stderr)


class Checkpoint:
    """A file of arrays that is saved only over the version last seen.

    That is the version of the last `exists`, `load` or `save`, and at first no
    file. So a job cannot overwrite what another has saved meanwhile: its save
    raises ABORTED. One thread at a time may use it, and any may `cancel`.

    If `device` spans processes, all of them make each call, and all get its
    outcome. Only the first reads or writes the file.

    Attributes:
      metadata: That of the last `load`.
    """

    __module__ = "pardev"

    def __init__(self, url: _Url, *, device: ParallelDevice | None = None) -> None:
        self.metadata: dict[str, str] = {}
        self._url = os.fsdecode(url)
        self._device = device
        self._is_first = device is None or device.first_rank == 0
        self._spans = device is not None and device.global_size > device.size
        self._version: str | None = ""
        self._writer = _core._Writer()
        self._idle = threading.Event()
        self._idle.set()
        self._process = os.getpid()
        self._failures: list[Exception] = []
        weakref.finalize(self, _report, self._failures)

    def exists(self, *, timeout: float | None = None) -> bool:
        """Whether there is a file. A refusal to say is an error."""
        self.wait()
        self._version = self._present_version(timeout)
        return bool(self._version)

    def load(
        self,
        *,
        names: Collection[str] | None = None,
        sharded: Collection[str] = (),
        mmap: bool = False,
        timeout: float | None = None,
    ) -> dict[str, Any]:
        """Returns the arrays, as `pardev.load` does."""
        self.wait()
        tensors: dict[str, Any] = {}

        def read() -> tuple[dict[str, Any], dict[str, str], str]:
            if not (self._is_first or mmap):
                return {}, {}, ""
            wanted = None if names is None else _names(names, "names")
            found, metadata, version = _core._load(self._url, wanted, mmap, timeout)
            self._check_sharded(found, sharded)
            tensors.update(found)
            specs = {name: (x.shape, x.dtype.name) for name, x in found.items()}
            return specs, metadata, version

        # Each process maps the file itself, so it must not change meanwhile.
        each_reads = self._spans and mmap
        before = self._present_version(timeout) if each_reads else ""
        specs, metadata, version = self._together(read)[0]
        if each_reads and self._present_version(timeout) != before:
            raise Error("ABORTED", f"{self._url} was replaced while it was read")
        if self._spans and not mmap:
            if not self._is_first:
                for name, (shape, dtype) in specs.items():
                    tensors[name] = np.empty(shape, numpy_dtype(dtype))
            self._broadcast([np.asarray(tensors[name]) for name in specs])
        arrays = {name: self._place(x, name in sharded) for name, x in tensors.items()}
        self.metadata, self._version = metadata, version
        return arrays

    def save(
        self,
        arrays: Mapping[str, Any],
        *,
        metadata: Mapping[str, str] | None = None,
        sharded: Collection[str] = (),
        background: bool = False,
        timeout: float | None = None,
    ) -> None:
        """Writes the arrays, as `pardev.save` does, after any earlier save.

        With `background`, it copies them and returns. The next call waits for the
        file and raises any error, and so does `wait`. The program's exit waits
        too. The copy's memory is kept for the next save.
        """
        self.wait()
        try:
            self._take(dict(arrays), dict(metadata or {}), sharded, background)
        except BaseException:
            self._writer.drop()
            raise
        if not self._is_first:
            self._writer.drop()
        write = self._start if background else self._write
        self._together(lambda: write(timeout) if self._is_first else None)

    def wait(self) -> None:
        """Returns once the last save is durable, or raises its error, once."""

        def finish() -> None:
            if self._process != os.getpid():  # A child of fork() has no such save.
                self._process = os.getpid()
                self._idle.set()
                self._failures.clear()
            self._idle.wait()
            if self._failures:
                raise self._failures.pop()

        self._together(finish)

    def done(self) -> bool:
        """Whether this process has no save under way. `wait` gives the outcome."""
        return self._idle.is_set()

    def cancel(self) -> None:
        """Asks a save to stop, and does not block. It may still succeed."""
        self._writer.cancel()

    def _together(self, work: Callable[[], _Result]) -> list[_Result]:
        """Returns each replica's process's result, or raises any one's error."""
        if self._device is None or not self._spans:
            return [work()]
        failure = None
        try:
            result = work()
        except Exception as error:
            failure = error

        def exchange(replica: Replica) -> list[_Result]:
            if failure is not None:
                raise failure
            return replica.all_gather_object(result)

        return self._device.run(exchange)[0]

    def _check_sharded(self, arrays: Mapping[str, Any], names: Collection[str]) -> None:
        for name in _names(names, "sharded"):
            if self._device is None:
                raise invalid("sharded needs a device")
            if not getattr(arrays.get(name), "ndim", 0):
                raise invalid(f'sharded: there is no array "{name}" that has rows')

    def _take(
        self,
        arrays: dict[str, Any],
        metadata: dict[str, str],
        sharded: Collection[str],
        copy: bool,
    ) -> None:
        spanning: list[str] = []

        def check() -> None:
            _check_texts(arrays, metadata)
            self._check_sharded(arrays, sharded)
            for name, value in arrays.items():
                if name not in sharded and _core._spans_processes(value):
                    spanning.append(name)
            if spanning and not self._spans:
                raise invalid(f'"{spanning[0]}" spans processes; pass its device')

        def take() -> dict[str, str]:
            if self._is_first:
                self._writer.take(arrays, metadata, copy)
            else:
                self._writer.take({name: arrays[name] for name in spanning}, {}, False)
            return {name: self._writer.digest(name) for name in spanning}

        self._together(check)
        if self._device is not None:
            for name in sorted(set(sharded)):
                arrays[name] = self._device.unpack(self._device.gather(arrays[name]))[0]
        digests = self._together(take)
        for rank, other in enumerate(digests):
            for name in sorted({*other, *digests[0]}):
                if other.get(name) != digests[0].get(name):
                    raise Error(
                        "FAILED_PRECONDITION",
                        f'"{name}" differs between ranks 0 and {rank}; to join its '
                        "components' rows, list it in sharded",
                    )

    def _present_version(self, timeout: float | None) -> str:
        return self._together(
            lambda: _core._version(self._url, timeout) if self._is_first else ""
        )[0]

    def _start(self, timeout: float | None) -> None:
        idle = threading.Event()

        def write() -> None:
            try:
                self._write(timeout)
            except Exception as error:
                # Its traceback would keep this object alive.
                self._failures.append(error.with_traceback(None))
            finally:
                idle.set()

        # Not a daemon, even if this thread is one, so that the exit waits.
        thread = threading.Thread(target=write, name="pardev:save", daemon=False)
        try:
            thread.start()
        finally:  # Ctrl-C may end `start` after the thread has been made.
            if thread in threading.enumerate():
                self._idle = idle

    def _write(self, timeout: float | None) -> None:
        self._version = self._writer.write(self._url, self._version, timeout)

    def _broadcast(self, arrays: list[Any]) -> None:
        """Fills `arrays` with the first process's."""

        def share(replica: Replica) -> None:
            for array in arrays:
                flat = array.reshape(-1).view(np.uint8)
                for start in range(0, flat.size, _PIECE):
                    piece = flat[start : start + _PIECE]
                    received = replica.broadcast(piece)
                    if replica.local_rank == 0 and not self._is_first:
                        piece[:] = received

        assert self._device is not None
        self._device.run(share)

    def _place(self, value: Any, sharded: bool) -> Any:
        device = self._device
        if device is None:
            return np.asarray(value)
        if not sharded:
            return device.pack([value] * device.size)
        parts = np.array_split(np.asarray(value), device.global_size)
        own = parts[device.first_rank :][: device.size]
        # A view would keep the other processes' rows alive.
        return device.pack([x.copy() for x in own] if self._spans else own)


def save(
    arrays: Mapping[str, Any],
    url: _Url,
    *,
    device: ParallelDevice | None = None,
    metadata: Mapping[str, str] | None = None,
    sharded: Collection[str] = (),
    timeout: float | None = None,
) -> None:
    """Creates or replaces a safetensors file, and returns once it is durable.

    After a failure or a kill the file is whole, as the old one or the new.

    Args:
      arrays: By name: any library's arrays, or parallel tensors whose components
        are equal.
      url: A path, or a URL such as "s3://bucket/model.safetensors".
      device: That of the parallel tensors. It is needed for `sharded`, or if it
        spans processes. All of them then call, and the first's arrays are saved.
      metadata: Text to keep with the arrays.
      sharded: The names of parallel tensors whose components' rows are joined.
      timeout: In seconds. Without it, only stalls and failures end the transfer.
    """
    file = Checkpoint(url, device=device)
    file._version = None
    file.save(arrays, metadata=metadata, sharded=sharded, timeout=timeout)


def load(
    url: _Url,
    *,
    device: ParallelDevice | None = None,
    names: Collection[str] | None = None,
    sharded: Collection[str] = (),
    mmap: bool = False,
    timeout: float | None = None,
) -> dict[str, Any]:
    """Returns the arrays of a safetensors file, by name.

    Args:
      url: A path or a URL: of a file, of the index of several, or of their folder.
      device: Gives parallel tensors of it, in place of NumPy's arrays. If it spans
        processes, all of them call, and the first reads for the others.
      names: Reads only these.
      sharded: The names of arrays whose rows are split over the replicas, as
        array_split does. Every replica gets all of the others.
      mmap: Has each process map a local file, read-only, so that those of a host
        share its memory. The file must then not be changed in place.
      timeout: In seconds. Without it, only stalls and failures end the transfer.
    """
    return Checkpoint(url, device=device).load(
        names=names, sharded=sharded, mmap=mmap, timeout=timeout
    )
