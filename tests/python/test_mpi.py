"""A device that spans processes. This file is also the program that they run."""

import sys

import numpy as np
import pytest

import pardev


def spans_the_world(backend):
    components = ["cpu:0", "cpu:1"][: pardev.index_on_host() + 1]
    device = pardev.ParallelDevice(components, backend=backend)
    assert (device.backend, device.global_size) == (backend or "shared_memory", 3)
    ranks = [[0], [1, 2]][device.first_rank]
    assert [part.item() for part in device.unpack(device.device_ids)] == ranks

    x = device.pack([np.full(rank + 1, rank) for rank in ranks])
    assert device.all_gather(x).tolist() == [0, 1, 1, 2, 2, 2]
    moved = device.send_receive(x, source=2, to=0)
    assert device.all_gather(moved).tolist() == [2, 2, 2, 1, 1, 2, 2, 2]

    def step(replica):
        x = np.full(100_000, 10.0**replica.rank)
        replica.all_reduce(x, out=x)
        return replica.rank, set(x), replica.broadcast(replica.rank, root=2).item()

    assert device.run(step) == [(rank, {111}, 2) for rank in ranks]
    assert pardev.ParallelDevice(["cpu:0"], communicator="self").global_size == 1


def fails_everywhere_and_recovers(backend):
    with pytest.raises(pardev.Error, match="tpu"):
        pardev.ParallelDevice(
            [["cpu:0", "tpu:0"][pardev.index_on_host()]], backend=backend
        )
    device = pardev.ParallelDevice(["cpu:0"], timeout=60, backend=backend)
    at_fault = device.first_rank == 1

    def step(replica):
        if at_fault:
            raise KeyError("missing")
        replica.barrier()

    with pytest.raises(KeyError if at_fault else pardev.Error, match="missing"):
        device.run(step)
    with pytest.raises(pardev.Error, match="not supported"):
        device.all_reduce("text" if at_fault else 1)
    with pytest.raises(pardev.Error, match="disagree"):
        device.all_reduce([1, 2] if at_fault else [1])
    assert device.all_reduce(device.first_rank + 1).item() == 3


def reads_every_layout(backend):
    device = pardev.ParallelDevice(["cpu:0", "cpu:1"], timeout=60, backend=backend)
    values = np.arange(90_000.0).reshape(300, 300)
    for orders in "FF", "CF", "FC":
        xs = [values.copy(orders[device.first_rank // 2]) for _ in range(2)]
        device.all_reduce(xs, out=xs)
        device.run(
            lambda r, xs=xs: r.all_reduce(xs[r.local_rank], out=xs[r.local_rank])
        )
        assert np.array_equal(xs, [16 * values] * 2)


def writes_nothing_if_another_process_fails(backend):
    device = pardev.ParallelDevice(["cpu:0"], timeout=60, backend=backend)
    out = np.zeros(1 + device.first_rank)
    with pytest.raises(pardev.Error, match="out is"):
        device.send_receive([1.0], source=0, to=1, out=[out])
    assert not out.any()


def joins_a_communicator_of_mpi4py(backend):
    from mpi4py import MPI

    reverse = MPI.COMM_WORLD.Split(key=-MPI.COMM_WORLD.rank)
    device = pardev.ParallelDevice(["cpu:0"], communicator=reverse, backend=backend)
    assert device.all_gather(MPI.COMM_WORLD.rank).tolist() == [1, 0]
    assert pardev.ParallelDevice(["cpu:0"], communicator=MPI.COMM_SELF).global_size == 1


@pytest.mark.parametrize(
    ("launcher", "backend"), [("pardev_run", ""), ("mpirun", ""), ("mpirun", "mpi")]
)
def test_in_two_processes(run_job, launcher, backend):
    functions = [
        spans_the_world,
        fails_everywhere_and_recovers,
        reads_every_layout,
        writes_nothing_if_another_process_fails,
    ]
    run_job(launcher, 2, __file__, backend, *(f.__name__ for f in functions))


@pytest.mark.parametrize("backend", ["", "mpi"])
def test_with_mpi4py(run_job, backend):
    run_job("mpirun", 2, __file__, backend, joins_a_communicator_of_mpi4py.__name__)


def test_mpi_is_not_loaded_without_a_launcher(start_script):
    code = "print('libmpi' in open('/proc/self/maps').read(), device.global_size)"
    assert start_script(code).communicate(timeout=60) == ("False 2\n", "")


if __name__ == "__main__":
    for name in sys.argv[2:]:
        globals()[name](sys.argv[1] or None)
    print("passed")
