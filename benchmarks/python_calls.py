"""Times pardev's Python calls on two replicas, for benchmarks/compare.

"calls" sets each beside the same work with threading and NumPy, and "layouts" sets
the row-major layout beside other dense ones. A line has a name, both times in
microseconds and the second over the first, as medians of interleaved batches.
"""

import argparse
import statistics
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor

import numpy as np

import pardev

RANKS = range(2)
BATCHES = 9
SIZES = {"8 B": 8, "64 KiB": 64 << 10, "16 MiB": 16 << 20}

# Makes that many calls.
Batch = Callable[[int], object]


def repeat(call: Callable[[], object]) -> Batch:
    def batch(count: int) -> None:
        for _ in range(count):
            call()

    return batch


def all_reduce_cases(
    device: pardev.ParallelDevice, pool: ThreadPoolExecutor, label: str
) -> Iterator[tuple[str, int, Batch, Batch]]:
    arrays = [np.zeros(SIZES[label] // 4, np.float32) for _ in RANKS]
    halves = [np.split(array, 2) for array in arrays]
    barrier = threading.Barrier(2)
    count = min(500, (128 << 20) // SIZES[label])

    def reduce_half(rank: int) -> None:
        np.add(halves[0][rank], halves[1][rank], out=halves[0][rank])
        np.copyto(halves[1][rank], halves[0][rank])

    def thread_loop(rank: int, count: int) -> None:
        for _ in range(count):
            barrier.wait()
            reduce_half(rank)
            barrier.wait()

    def replica_loop(replica: pardev.Replica, count: int) -> None:
        array = arrays[replica.rank]
        for _ in range(count):
            replica.all_reduce(array, out=array)

    packed = device.pack(arrays)
    yield (
        f"`device.all_reduce` in place, {label}",
        count,
        repeat(lambda: device.all_reduce(packed, out=packed)),
        repeat(lambda: list(pool.map(reduce_half, RANKS))),
    )
    yield (
        f"`replica.all_reduce` in place, {label}",
        count,
        lambda count: device.run(lambda replica: replica_loop(replica, count)),
        lambda count: list(pool.map(thread_loop, RANKS, [count] * 2)),
    )


def cases(
    device: pardev.ParallelDevice, pool: ThreadPoolExecutor
) -> Iterator[tuple[str, int, Batch, Batch]]:
    scalars = [np.ones((), np.float32) for _ in RANKS]
    packed = device.pack(scalars)
    yield (
        "`device.run` of an empty function",
        500,
        repeat(lambda: device.run(id)),
        repeat(lambda: list(pool.map(id, RANKS))),
    )
    yield (
        "`device.execute` of a scalar add",
        500,
        repeat(lambda: device.execute("Add", [packed, packed])),
        repeat(lambda: list(pool.map(np.add, scalars, scalars))),
    )
    for label in SIZES:
        yield from all_reduce_cases(device, pool, label)


def layout_cases(
    device: pardev.ParallelDevice,
) -> Iterator[tuple[str, int, Batch, Batch]]:
    """Pairs a reduction in place of each dense layout with the row-major one."""

    def on_replicas(arrays: list[np.ndarray]) -> Batch:
        def loop(replica: pardev.Replica, count: int) -> None:
            array = arrays[replica.rank]
            for _ in range(count):
                replica.all_reduce(array, out=array)

        return lambda count: device.run(lambda replica: loop(replica, count))

    def on_device(arrays: list[np.ndarray]) -> Batch:
        return repeat(lambda: device.all_reduce(arrays, out=arrays))

    layouts = {"channels-last": (0, 3, 1, 2), "Fortran": (3, 2, 1, 0)}
    for label in "64 KiB", "16 MiB":
        size = SIZES[label]
        rows = [np.zeros((size >> 14, 16, 16, 16), np.float32) for _ in RANKS]
        for layout, axes in layouts.items():
            views = [array.transpose(axes) for array in rows]
            for caller, make in ("device", on_device), ("replica", on_replicas):
                name = f"`{caller}`, {label}, {layout}"
                yield name, min(500, (128 << 20) // size), make(rows), make(views)


def microseconds(batch: Batch, count: int) -> float:
    start = time.perf_counter()
    batch(count)
    return (time.perf_counter() - start) * 1e6 / count


def report(rows: Iterator[tuple[str, int, Batch, Batch]]) -> None:
    for name, count, first, second in rows:
        pairs = [
            (microseconds(first, count), microseconds(second, count))
            for _ in range(BATCHES)
        ]
        left, right = map(statistics.median, zip(*pairs, strict=True))
        ratio = statistics.median(b / a for a, b in pairs)
        print(f"{name}\t{left:.2f}\t{right:.2f}\t{ratio:.3f}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=["calls", "layouts"])
    table = parser.parse_args().table
    with (
        pardev.ParallelDevice(["cpu:0", "cpu:1"]) as device,
        ThreadPoolExecutor(2) as pool,
    ):
        report(cases(device, pool) if table == "calls" else layout_cases(device))


if __name__ == "__main__":
    main()
