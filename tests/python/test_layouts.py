"""Collectives in place on dense arrays that are not row-major."""

import itertools
import resource
import time

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import pardev

ORDERS = list(itertools.permutations(range(3)))


def stored_as(values, order):
    return values.transpose(order).copy().transpose(np.argsort(order))


def on_device(device, name, arrays):
    getattr(device, name)(arrays, out=arrays)


def on_replicas(device, name, arrays):
    device.run(lambda r: getattr(r, name)(arrays[r.rank][:], out=arrays[r.rank]))


both_ways = pytest.mark.parametrize("call", [on_device, on_replicas])


@both_ways
@pytest.mark.parametrize("shape", [(4, 4, 4), (2, 1, 3), (20, 30, 40)])
@pytest.mark.parametrize("name", ["all_reduce", "reduce", "broadcast", "all_to_all"])
def test_every_pair_of_layouts(pair, call, name, shape):
    values = np.random.default_rng(0).integers(0, 1000, (2, *shape))
    expected = pair.unpack(getattr(pair, name)(pair.pack(values)))
    for orders in itertools.product(ORDERS, repeat=2):
        arrays = list(map(stored_as, values, orders))
        call(pair, name, arrays)
        assert_array_equal(arrays, expected)


@both_ways
def test_equal_layouts_are_not_copied(call):
    device = pardev.ParallelDevice(["cpu:0", "cpu:1"], cache_limit=0)

    def page_faults(orders):
        arrays = [stored_as(np.ones((64, 128, 256)), order) for order in orders]
        counts = []
        for _ in range(3):
            before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
            call(device, "all_reduce", arrays)
            counts.append(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
        assert all((array == 8).all() for array in arrays)
        return min(counts)

    # A copy takes new pages, of 2 MiB at most.
    assert page_faults([ORDERS[1], ORDERS[2]]) >= 16
    assert page_faults([ORDERS[3]] * 2) < 8


@both_ways
def test_arrays_that_only_look_dense(pair, call):
    whole = np.arange(48.0).reshape(4, 12)
    for view in (lambda x: x[:, :4].T, lambda x: x.T[::-1], lambda x: x.T[::2]):
        wholes, expected = [whole.copy(), whole.copy()], whole.copy()
        view(expected)[...] *= 2
        call(pair, "all_reduce", [view(x) for x in wholes])
        assert_array_equal(wholes, [expected] * 2)


@both_ways
def test_one_array_for_every_replica(pair, call):
    x = np.ones((30, 40), order="F")
    call(pair, "all_reduce", [x, x])
    assert (x == 2).all()


@pytest.mark.parametrize("peer", ["late", "not in place"])
def test_a_peer_that_does_not_use_memory_order(pair, peer):
    values = np.arange(6).reshape(2, 3)

    def step(replica):
        x = np.asfortranarray(values)
        if replica.rank == 1 and peer == "late":
            time.sleep(1.3)
        elif replica.rank == 1:
            return replica.all_reduce(x)
        return replica.all_reduce(x, out=x)

    assert_array_equal(pair.run(step), [2 * values] * 2)


def test_a_peer_that_never_comes(pair, raises_error):
    x = np.ones((2, 3), order="F")
    with raises_error("FAILED_PRECONDITION", r"all_reduce\(float64\[2, 3\].*returned"):
        pair.run(lambda replica: replica.rank or replica.all_reduce(x, out=x))
