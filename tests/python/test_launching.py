"""How processes find each other. This file is also the program that they run."""

import multiprocessing
import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

import pardev

ALONE = "import pardev; print(pardev.ParallelDevice(['cpu:0']).global_size)"


def sum_of(value, **arguments):
    with pardev.ParallelDevice(["cpu:0"], **{"timeout": 60} | arguments) as device:
        return device.all_reduce(value).item()


def a_bad_argument_fails_every_process(index, **usual):
    for value, (bad, kind, match) in enumerate(
        [
            ({"timeout": float("nan")}, pardev.Error, "not a number"),
            ({"timeout": -1}, pardev.Error, "timeout"),
            ({"timeout": "soon"}, TypeError, "incompatible"),
            ({"backend": "mip"}, pardev.Error, "mip"),
            ({"communicator": "wrold"}, pardev.Error, "communicator"),
            ({"max_pending": 0}, pardev.Error, "max_pending"),
            ({"cache_limit": -1}, TypeError, "incompatible"),
            ({"trace_file": 1}, TypeError, "PathLike"),
            ({"trace_file": "/dev/null/trace"}, pardev.Error, "trace"),
            ({"misspelt": 1}, TypeError, "incompatible"),
        ]
    ):
        with pytest.raises(kind if index == 1 else pardev.Error, match=match):
            sum_of(1, **usual | (bad if index == 1 else {}))
        assert sum_of(value, **usual) == 2 * value


def a_child_stands_alone():
    for environment in None, dict(os.environ):
        output = subprocess.check_output([sys.executable, "-c", ALONE], env=environment)
        assert output == b"1\n"
    if (child := os.fork()) == 0:
        try:
            os._exit(sum_of(7))
        finally:
            os._exit(1)
    assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 7


def a_late_process_is_named(index, signal: Path, **usual):
    if index == 0:
        with pytest.raises(pardev.Error, match="process 1") as caught:
            sum_of(1, timeout=0.2, **usual)
        assert caught.value.code == "DEADLINE_EXCEEDED"
        signal.touch()
    while not signal.exists():
        time.sleep(0.01)
    if index == 1:  # Its call is the one that the other has given up.
        with pytest.raises(pardev.Error, match="process 1"):
            sum_of(1, **usual)
    assert sum_of(100, **usual) == 200


def under_a_launcher(folder, *forced):
    os.environ.pop("OMPI_COMM_WORLD_LOCAL_RANK", None)  # As some launchers lack it.
    index = pardev.index_on_host()
    with pardev.ParallelDevice(["cpu:0"], timeout=60) as device:
        assert (device.backend, device.first_rank) == ("shared_memory", index)
        assert device.all_reduce(1).item() == 2
    a_child_stands_alone()
    for backend in None, *forced:
        a_bad_argument_fails_every_process(index, backend=backend)
        a_late_process_is_named(index, Path(folder, str(backend)), backend=backend)


class DictStore:
    def __init__(self, values):
        self.set, self.get = values.__setitem__, values.__getitem__


def from_a_store(index, folder, values):
    for store in pardev.FileStore(folder), pardev.FileStore(folder), DictStore(values):
        group = pardev.ProcessGroup(store, 1 - index, 2, timeout=60)
        assert (group.index, group.size) == (1 - index, 2)
        with pardev.ParallelDevice(["cpu:0"], processes=group, timeout=60) as device:
            assert device.all_gather(index).tolist() == [1, 0]
    a_bad_argument_fails_every_process(index, processes=group)


def with_multiprocessing(folder):
    context = multiprocessing.get_context("fork")
    with context.Manager() as manager, context.Pool(2) as pool:
        values = manager.dict()
        pool.starmap(from_a_store, [(i, folder, values) for i in (0, 1)], chunksize=1)


@pytest.mark.parametrize("launcher", ["pardev_run", "mpirun"])
def test_under_a_launcher(run_job, launcher, tmp_path):
    forced = ["mpi"] if launcher == "mpirun" else []
    run_job(launcher, 2, __file__, "under_a_launcher", tmp_path, *forced)


def test_with_a_launcher_of_ones_own(tmp_path):
    command = [sys.executable, __file__, "with_multiprocessing", tmp_path]
    assert subprocess.check_output(command, timeout=120) == b"passed\n"


def test_a_file_store(tmp_path):
    store = pardev.FileStore(tmp_path / "new")
    assert store.get("a/b") is None
    store.set("a/b", b"\0\xff")
    assert pardev.FileStore(tmp_path / "new").get("a/b") == b"\0\xff"


def test_a_group_that_cannot_form(tmp_path, raises_error):
    class Broken:
        def get(self, *_):
            raise OSError("unplugged")

        set = get

    store = pardev.FileStore(tmp_path)
    with raises_error("DEADLINE_EXCEEDED", "process 1"):
        pardev.ProcessGroup(store, 0, 2, timeout=0.05)
    with raises_error("INVALID_ARGUMENT"):
        pardev.ProcessGroup(store, 2, 2)
    with raises_error("INVALID_ARGUMENT", "set and get"):
        pardev.ProcessGroup({}, 0, 2)
    with raises_error("UNKNOWN", "OSError: unplugged"):
        pardev.ProcessGroup(Broken(), 0, 2)
    with raises_error("INVALID_ARGUMENT", "ProcessGroup"):
        pardev.ParallelDevice(["cpu:0"], processes=store)


def test_ctrl_c_ends_the_wait_for_a_group(run_script, tmp_path):
    assert run_script(f"""
        threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
        try:
            pardev.ProcessGroup(pardev.FileStore("{tmp_path}"), 0, 2)
        except KeyboardInterrupt:
            print("interrupted")
    """) == ["interrupted"]


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
    print("passed")
