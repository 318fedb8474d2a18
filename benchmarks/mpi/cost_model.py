#!/usr/bin/env python3
"""Estimates an all-reduce on 8 to 1,024 hosts from pardev_mpi_bench's output.

The input is a run on two processes, best over TCP. pardev sizes its messages for
shared memory if all have one host name, so on one machine, as root:

    mpirun -n 2 --mca btl tcp,self --mca btl_tcp_if_include lo unshare --uts \\
      sh -c 'hostname host$$ && exec build/release/bin/pardev_mpi_bench' >tcp.txt

S bytes on P hosts, in k pieces, are modelled as a vote, and then a reduce-scatter
and an all-gather by halving:

    3 ceil(log4 P) a  +  2 k ceil(log2 P) a  +  2 (P - 1) / P * S b

The time of a message, a, and of a byte, b, are fitted to the run. The model leaves
out congestion, slow hosts, the combining within a process, and NCCL.
"""

import argparse
import dataclasses
import math
import sys
from collections.abc import Iterable

HOSTS = (8, 32, 128, 512, 1024)
SIZES = {"1 KiB": 1 << 10, "1 MiB": 1 << 20, "100 MiB": 100 << 20}
# As in collectives/mpi.
ENCLOSURE_BYTES = 3072
RADIX = 4


def piece_bytes(hosts: int) -> int:
    return max(1 << 20, hosts * (64 << 10))


@dataclasses.dataclass(frozen=True)
class Model:
    """Both parameters are in microseconds."""

    per_message: float
    per_byte: float

    def on_two(self, size: int) -> float:
        messages = 1 if size <= ENCLOSURE_BYTES else 2
        return messages * self.per_message + size * self.per_byte

    def on_many(self, hosts: int, size: int) -> float:
        halvings = math.ceil(math.log2(hosts))
        vote = (RADIX - 1) * math.ceil(halvings / math.log2(RADIX))
        steps = 2 * halvings * math.ceil(size / piece_bytes(hosts))
        volume = 2 * (hosts - 1) / hosts * size
        return (vote + steps) * self.per_message + volume * self.per_byte


def read_times(lines: Iterable[str]) -> dict[int, float]:
    """Returns pardev's microseconds by bytes."""
    rows = [line.split() for line in lines if line.strip()]
    if ["#", "processes", "2"] not in rows:
        raise ValueError("this is not the output of pardev_mpi_bench on 2 processes")
    times = {int(row[0]): float(row[2]) for row in rows if row[0].isdigit()}
    if not times or min(times) > ENCLOSURE_BYTES or max(times) < 1 << 20:
        raise ValueError("the run needs a small size, and one of 1 MiB or more")
    return times


def fit(times: dict[int, float]) -> Model:
    """Least squares on the relative error, so that every size counts alike."""
    a = [Model(1, 0).on_two(size) / time for size, time in times.items()]
    b = [Model(0, 1).on_two(size) / time for size, time in times.items()]
    aa, bb = sum(x * x for x in a), sum(y * y for y in b)
    ab = sum(x * y for x, y in zip(a, b, strict=True))
    determinant = aa * bb - ab * ab
    return Model(
        (sum(a) * bb - sum(b) * ab) / determinant,
        (sum(b) * aa - sum(a) * ab) / determinant,
    )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("results", type=argparse.FileType(), help="a file, or -")
    parser.add_argument(
        "--latency-us", type=float, default=0, help="added to each message"
    )
    parser.add_argument(
        "--link-gbps", type=float, default=math.inf, help="caps the bandwidth"
    )
    arguments = parser.parse_args()
    if arguments.link_gbps <= 0 or arguments.latency_us < 0:
        parser.error("the bandwidth must be positive, and the latency not negative")
    try:
        times = read_times(arguments.results)
    except (ValueError, IndexError) as error:
        sys.exit(f"{arguments.results.name}: {error}")
    fitted = fit(times)
    worst = max(abs(fitted.on_two(size) / time - 1) for size, time in times.items())
    model = Model(
        fitted.per_message + arguments.latency_us,
        max(fitted.per_byte, 8e-3 / arguments.link_gbps),
    )

    print(
        f"The fit is a = {fitted.per_message:.1f} us and "
        f"1/b = {1e-3 / fitted.per_byte:.2f} GB/s, and misses a measured size by at "
        f"most {worst:.0%}.\n"
    )
    print("| Hosts | " + " | ".join(f"{name}, estimated ms" for name in SIZES) + " |")
    print("|--:" * (len(SIZES) + 1) + "|")
    for hosts in HOSTS:
        cells = (f"{model.on_many(hosts, size) / 1000:.3g}" for size in SIZES.values())
        print(f"| {hosts:,} | " + " | ".join(cells) + " |")


if __name__ == "__main__":
    main()
