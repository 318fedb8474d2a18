"""Times pardev and its peers in interleaved rounds, and prints Markdown tables.

It also replaces the tables and plots in docs/. Each figure is the median of the
rounds. Build the release preset first, and keep the machine otherwise idle.
"""

import argparse
import os
import re
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from . import plots, tables
from .measure import (
    Figures,
    Job,
    measure,
    measure_as,
    measure_mpi,
    measure_over_mpi,
    measure_python,
    measure_training,
    measure_while_busy,
    median_of_rounds,
)

ROOT = Path(__file__).resolve().parents[2]
PEERS = ROOT / "benchmarks/peers/run"
LAUNCH = ROOT / "tests/mpi/launch"
# TCP on loopback, and a host name each, by which pardev sizes its messages.
AS_TWO_HOSTS: tuple[str | Path, ...] = (
    *("env", "OMPI_MCA_btl=self,tcp", LAUNCH, "2"),
    *("unshare", "--map-current-user", "--keep-caps", "--uts"),
    *("sh", "-c", 'hostname "host$$" && exec "$0"'),
)


@dataclass
class Group:
    jobs: Callable[[Path, Path], list[Job]]  # Given our programs and the peers.
    table: Callable[[Figures], str]
    plot: Callable[[Figures, Path], None] | None = None


def training_jobs(ours: Path) -> list[Job]:
    program = ours / "pardev_train"
    one_device = program, "--devices=cpu:0"
    commands: dict[str, tuple[str | Path, ...]] = {
        "pardev_2_device": (program, "--devices=cpu:0,cpu:1"),
        "pardev_2_process": (ours / "pardev_run", "-n", "2", *one_device),
        "pardev_2_over_mpi": (LAUNCH, "2", *one_device, "--backend=mpi"),
        "pardev_1_device": one_device,
    }
    return [
        partial(measure_training, name, *command) for name, command in commands.items()
    ]


def busy_jobs(ours: Path) -> list[Job]:
    command = ours / "pardev_bench", "tiny"
    one_core = "taskset", "--cpu-list", str(min(os.sched_getaffinity(0)))
    return [
        partial(measure_while_busy, "free", *command),
        partial(measure_while_busy, "held", *one_core, *command),
    ]


def process_job(ours: Path, processes: str, group: str) -> Job:
    command = ours / "pardev_run", "-n", processes, ours / "pardev_bench", group
    return partial(measure_as, "pardev", *command)


GROUPS = {
    "all_reduce": Group(
        lambda ours, peers: [
            partial(measure_mpi, peers, "openmpi"),
            partial(measure_mpi, peers, "mpich"),
            partial(measure, ours / "pardev_bench", "all_reduce"),
            partial(measure, peers, "limits"),
            partial(measure, peers, "torch", "all_reduce"),
        ],
        tables.all_reduce,
        plots.all_reduce,
    ),
    "process_all_reduce": Group(
        lambda ours, peers: [
            partial(measure_as, "openmpi", peers, "openmpi"),
            partial(measure_as, "mpich", peers, "mpich"),
            process_job(ours, "2", "process_all_reduce"),
            partial(measure, peers, "bare_processes"),
        ],
        tables.process_all_reduce,
    ),
    "process_others": Group(
        lambda ours, peers: [
            partial(measure_as, "openmpi", peers, "openmpi", "2", "others"),
            process_job(ours, "2", "process_others"),
            partial(measure_as, "mpich", peers, "mpich", "2", "others"),
        ],
        tables.process_others,
    ),
    "process_crowded": Group(
        lambda ours, peers: [
            process_job(ours, "8", "process_all_reduce"),
            partial(measure_as, "openmpi", peers, "openmpi", "8"),
        ],
        tables.process_crowded,
    ),
    "process_train": Group(
        lambda ours, _: training_jobs(ours)[:2],
        tables.process_training,
    ),
    "over_mpi": Group(
        lambda ours, _: [
            partial(measure_over_mpi, LAUNCH, "2", ours / "pardev_mpi_bench")
        ],
        tables.over_mpi,
    ),
    "over_tcp": Group(
        lambda ours, _: [
            partial(measure_over_mpi, *AS_TWO_HOSTS, ours / "pardev_mpi_bench")
        ],
        tables.over_mpi,
    ),
    "python": Group(
        lambda ours, _: [partial(measure_python, ours, "calls")],
        tables.python,
    ),
    "layouts": Group(
        lambda ours, _: [partial(measure_python, ours, "layouts")],
        tables.layouts,
    ),
    "types": Group(
        lambda ours, _: [partial(measure, ours / "pardev_bench", "types")],
        tables.types,
    ),
    "crowded": Group(
        lambda ours, _: [
            partial(measure, ours / "pardev_bench", "crowded"),
            partial(measure_mpi, PEERS, "openmpi", "8"),
        ],
        tables.crowded,
    ),
    "memory": Group(
        lambda ours, _: [partial(measure, ours / "pardev_bench", "memory")],
        tables.memory,
    ),
    "dispatch": Group(
        lambda ours, peers: [
            partial(measure, ours / "pardev_bench", "dispatch"),
            partial(measure, peers, "limits"),
        ],
        tables.dispatch,
    ),
    "scaling": Group(
        lambda ours, _: [partial(measure, ours / "pardev_bench", "scaling")],
        tables.scaling,
    ),
    "busy": Group(lambda ours, _: busy_jobs(ours), tables.busy),
    "cancel": Group(
        lambda ours, _: [partial(measure, ours / "pardev_bench", "cancel")],
        tables.cancel,
    ),
    "tensorflow": Group(
        lambda _ours, _peers: [partial(measure, PEERS, "tensorflow")],
        tables.tensorflow,
    ),
    "keras": Group(
        lambda _ours, _peers: [partial(measure, PEERS, "keras")],
        tables.keras,
    ),
    "train": Group(
        lambda ours, peers: [
            partial(measure, peers, "bare_train"),
            *training_jobs(ours),
            partial(measure, peers, "torch", "train"),
            partial(measure, peers, "jax"),
        ],
        tables.training,
        plots.training,
    ),
}


def replace_table(docs: Path, name: str, table: str) -> None:
    """Replaces the table that follows the comment "table: NAME" in any page."""
    old = re.compile(rf"(<!-- table: {name} -->\n\n)(\|.*\n)+")
    for page in docs.glob("*.md"):
        text = page.read_text(encoding="utf-8")
        text, count = old.subn(lambda match: match[1] + table, text)
        if count > 0:
            page.write_text(text, encoding="utf-8")


def main() -> None:
    parser = argparse.ArgumentParser(prog="compare", description=__doc__)
    parser.add_argument("--rounds", type=int, default=5, help="default: 5")
    parser.add_argument(
        "--groups", nargs="+", choices=GROUPS, default=GROUPS, help="default: all"
    )
    parser.add_argument(
        "--peers",
        type=Path,
        default=PEERS,
        help="a program with the command line of benchmarks/peers/run",
    )
    parser.add_argument(
        "--bin",
        type=Path,
        default=ROOT / "build/release/bin",
        help="the folder of the programs, beside that of the Python package",
    )
    parser.add_argument(
        "--docs",
        type=Path,
        default=ROOT / "docs",
        help="the folder whose tables and plots are replaced",
    )
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be at least 1")
    if not options.docs.is_dir():
        parser.error(f"--docs: {options.docs} is not a folder")
    for name in options.groups:
        group = GROUPS[name]
        jobs = group.jobs(options.bin.resolve(), options.peers.resolve())
        try:
            figures = median_of_rounds(name, jobs, options.rounds)
            table = group.table(figures)
            print(table, flush=True)
            replace_table(options.docs, name, table)
            if group.plot is not None:
                group.plot(figures, options.docs / f"{name}.svg")
        except OSError as error:
            sys.exit(f"compare: {error}")
        except KeyError as error:
            sys.exit(f"compare: no program reported {error}")


if __name__ == "__main__":
    main()
