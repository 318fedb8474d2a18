"""close, the cache, and how a replica's thread and exception are labelled."""

import dataclasses
import os
import resource
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import pardev

CPUS = ["cpu:0", "cpu:1"]


def resident_mib():
    pages = int(Path("/proc/self/statm").read_text().split()[1])
    return pages * resource.getpagesize() >> 20


def test_with_closes_the_device(raises_error, tmp_path):
    path = tmp_path / "trace.json"
    with pardev.ParallelDevice(CPUS, trace_file=path) as device:
        total = device.all_reduce(2)
        assert not device.closed
    assert device.closed and "closed" in repr(device)
    assert total == 4
    assert "all_reduce" in path.read_text()
    for call in (device.barrier, device.__enter__, lambda: device.run(id)):
        with raises_error("FAILED_PRECONDITION", "closed"):
            call()
    device.cancel_all()
    device.close()


def test_close_ends_the_threads():
    local = threading.local()

    def remember(_):
        local.array = np.ones(3)
        return weakref.ref(local.array)

    with pardev.ParallelDevice(CPUS) as device:
        arrays = device.run(remember)
    assert [array() for array in arrays] == [None, None]


def test_close_cancels_and_does_not_wait_for_a_sleeper(raises_error):
    device = pardev.ParallelDevice(CPUS)
    asleep, wake = threading.Event(), threading.Event()
    with ThreadPoolExecutor() as pool:
        run = pool.submit(device.run, lambda _: (asleep.set(), wake.wait()))
        try:
            asleep.wait()
            device.close()
            with raises_error("CANCELLED"):
                run.result(60)
        finally:
            wake.set()


def test_a_replica_cannot_close_its_device(pair, raises_error):
    with raises_error("FAILED_PRECONDITION", "inside its own work"):
        pair.run(lambda _: pair.close())


@pytest.mark.parametrize(("limit", "kept"), [(256 << 20, 128), (1 << 20, 0)])
def test_the_cache_has_a_limit_and_can_be_emptied(limit, kept):
    device = pardev.ParallelDevice(CPUS, cache_limit=limit)
    before = resident_mib()
    device.execute("Fill", shape=[16 << 20], value=1.0)
    device.synchronize()
    assert resident_mib() - before == pytest.approx(kept, abs=16)
    device.empty_cache()
    assert resident_mib() - before < 16


def test_threads_have_names(pair):
    def names(_):
        comm = Path(f"/proc/{os.getpid()}/task/{threading.get_native_id()}/comm")
        return threading.current_thread().name, comm.read_text().strip()

    for _ in range(2):
        assert pair.run(names) == [("pardev:0",) * 2, ("pardev:1",) * 2]
    assert not [t for t in threading.enumerate() if t.name.startswith("pardev")]


@dataclasses.dataclass(frozen=True)
class Frozen(Exception):
    pass


@pytest.mark.parametrize("kind", [ValueError, Frozen])
def test_an_exception_has_a_note_of_its_rank(pair, kind):
    exception = kind()

    def step(replica):
        if replica.rank == 1:
            raise exception
        replica.barrier()

    for _ in range(2):
        with pytest.raises(kind):
            pair.run(step)
        assert exception.__notes__ == ["pardev: raised on rank 1 (CPU:1)"]
