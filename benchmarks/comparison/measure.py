"""Runs the benchmark programs, and reads their figures."""

import json
import os
import statistics
import subprocess
import sys
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path

# A benchmark's name, with the bytes that it moved or the quantity measured.
Key = tuple[str, str]
Figures = dict[Key, float]
Job = Callable[[], Figures]

RATE = "samples_per_second"
# Of two things timed in turns: their times, and the second over the first.
PAIRED = "first", "second", "ratio"


def run(*command: str | Path) -> tuple[list[str], float]:
    """Returns the command's lines of output, and its peak memory in MB."""
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        assert process.stdout is not None
        lines = process.stdout.read().splitlines()
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode != 0:
        sys.exit(f"compare: {' '.join(map(str, command))} failed")
    return lines, usage.ru_maxrss * 1024 / 1e6


def measure(*command: str | Path) -> Figures:
    """Reads lines of "name bytes microseconds" or "name quantity value ..."."""
    figures = {}
    for line in run(*command)[0]:
        try:
            name, *rest = line.split()
            pairs = zip(rest[::2], rest[1::2], strict=True)
            figures.update({(name, what): float(value) for what, value in pairs})
        except ValueError:
            print(line, file=sys.stderr)  # A peer's own warning.
    return figures


def measure_mpi(peers: Path, mpi: str, *arguments: str) -> Figures:
    figures = measure(peers, mpi, *arguments)
    return {(mpi, size): time for (_, size), time in figures.items()}


def measure_as(owner: str, *command: str | Path) -> Figures:
    """As `measure`, with `owner` before each name."""
    figures = measure(*command)
    return {(f"{owner} {name}", what): x for (name, what), x in figures.items()}


def measure_while_busy(owner: str, *command: str | Path) -> Figures:
    """As `measure_as`, beside a process that never sleeps."""
    with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as loop:
        try:
            return measure_as(owner, *command)
        finally:
            loop.kill()


def paired(name: str, values: Sequence[str]) -> Figures:
    pairs = zip(PAIRED, values, strict=True)
    return {(name, what): float(value) for what, value in pairs}


def measure_over_mpi(*command: str | Path) -> Figures:
    """Reads pardev_mpi_bench's lines of "bytes time time ratio extra"."""
    figures = {}
    for line in run(*command)[0]:
        if line[:1].isdigit():
            size, *values, _ = line.split()
            figures.update(paired(size, values))
    return figures


def measure_python(programs: Path, table: str) -> Figures:
    """Runs python_calls.py on the package that was built with `programs`."""
    build = programs.parent
    lines, _ = run(
        "env",
        f"PYTHONPATH={build / 'python'}",
        build.parent / "venv/bin/python",
        "-B",
        Path(__file__).parents[1] / "python_calls.py",
        table,
    )
    figures = {}
    for line in lines:
        name, *values = line.split("\t")
        figures.update(paired(name, values))
    return figures


def measure_training(name: str, *command: str | Path) -> Figures:
    lines, megabytes = run(*command, "--json")
    epochs = [json.loads(line) for line in lines]
    return {
        (name, RATE): statistics.median(epoch[RATE] for epoch in epochs),
        (name, "accuracy"): epochs[-1]["accuracy"],
        (name, "megabytes"): megabytes,
    }


def median_of_rounds(name: str, jobs: list[Job], rounds: int) -> Figures:
    samples: dict[Key, list[float]] = defaultdict(list)
    for index in range(rounds):
        print(f"{name}: round {index + 1} of {rounds}", file=sys.stderr)
        # Alternating the order spreads any drift evenly.
        for job in jobs if index % 2 == 0 else reversed(jobs):
            for key, value in job().items():
                samples[key].append(value)
    return {key: statistics.median(values) for key, values in samples.items()}
