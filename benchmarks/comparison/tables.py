"""Turns figures into Markdown tables."""

from collections.abc import Iterable, Sequence

from .measure import PAIRED, RATE, Figures

ALL_REDUCE_LABELS = {
    "pardev_all_reduce": "pardev `Communicator`, threads",
    "pardev_tensor_all_reduce": "pardev `ParallelDevice::AllReduce`",
    "bare_all_reduce": "Bare loop, threads",
    "openmpi": "Open MPI, processes",
    "mpich": "MPICH, processes",
    "gloo_all_reduce": "Gloo, processes, in place, from Python",
}

PROCESS_LABELS = {"pardev": "pardev", "openmpi": "Open MPI", "mpich": "MPICH"}

OTHER_COLLECTIVES = {
    "all_gather": "All-gather",
    "reduce_scatter": "Reduce-scatter",
    "broadcast": "Broadcast",
    "all_to_all": "All-to-all",
}

TRAINING_LABELS = {
    "pardev_2_device": "pardev, 2 devices",
    "pardev_2_process": "pardev, 2 processes",
    "pardev_2_over_mpi": "pardev, 2 processes over MPI",
    "pardev_1_device": "pardev, 1 device",
    "bare_2_thread": "Bare loop, 2 threads",
    "bare_1_thread": "Bare loop, 1 thread",
    "jax_2_device": "JAX, 2 devices",
    "jax_1_device": "JAX, 1 device, all cores",
    "torch_ddp": "PyTorch DDP, 2 processes",
    "torch_2_thread": "PyTorch, 2 threads",
    "torch_1_thread": "PyTorch, 1 thread",
}


def number(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:#.3g}"


def ratio(numerator: float, denominator: float) -> str:
    return f"{numerator / denominator:.2f}x"


def size_name(size: int) -> str:
    for unit, shift in ("MiB", 20), ("KiB", 10):
        if size >= 1 << shift:
            return f"{size >> shift} {unit}"
    return f"{size} B"


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [f"| {' | '.join(row)} |\n" for row in (header, *rows)]
    lines.insert(1, "|---" + "|--:" * (len(header) - 1) + "|\n")
    return "".join(lines)


def by_size(figures: Figures, name: str) -> dict[int, float]:
    return {int(size): time for (of, size), time in figures.items() if of == name}


def all_reduce(figures: Figures) -> str:
    sizes = list(by_size(figures, "pardev_all_reduce"))
    times = {
        name: [figures[name, str(size)] for size in sizes] for name in ALL_REDUCE_LABELS
    }
    ours = times["pardev_all_reduce"]
    faster_mpi = map(min, times["openmpi"], times["mpich"])
    return table(
        ["float32 sum on 2 devices, µs", *map(size_name, sizes)],
        [
            *(
                [label, *map(number, times[name])]
                for name, label in ALL_REDUCE_LABELS.items()
            ),
            ["The faster MPI / `Communicator`", *map(ratio, faster_mpi, ours)],
            ["`Communicator` / bare loop", *map(ratio, ours, times["bare_all_reduce"])],
        ],
    )


def process_all_reduce(figures: Figures) -> str:
    sizes = list(by_size(figures, "pardev all_reduce"))

    def row(name: str) -> list[float]:
        return [figures[name, str(size)] for size in sizes]

    times = {name: row(f"{name} all_reduce") for name in PROCESS_LABELS}
    bare = row("bare_processes")
    faster_mpi = map(min, times["openmpi"], times["mpich"])
    return table(
        ["float32 sum on 2 processes, µs", *map(size_name, sizes)],
        [
            *([PROCESS_LABELS[name], *map(number, times[name])] for name in times),
            ["Bare loop", *map(number, bare)],
            ["The faster MPI / pardev", *map(ratio, faster_mpi, times["pardev"])],
            ["pardev / bare loop", *map(ratio, times["pardev"], bare)],
            ["Shared KiB per rank, touched", *map(number, row("pardev touched"))],
            ["Shared KiB per rank, mapped", *map(number, row("pardev mapped"))],
        ],
    )


def process_others(figures: Figures) -> str:
    rows = []
    for collective, label in OTHER_COLLECTIVES.items():
        for size in by_size(figures, f"pardev {collective}"):
            times = [figures[f"{of} {collective}", str(size)] for of in PROCESS_LABELS]
            gain = ratio(min(times[1:]), times[0])
            rows.append([f"{label}, {size_name(size)}", *map(number, times), gain])
    return table(
        ["On 2 processes, µs", *PROCESS_LABELS.values(), "The faster MPI / pardev"],
        rows,
    )


def process_crowded(figures: Figures) -> str:
    times = {name.split()[0]: time for (name, _), time in figures.items()}
    return table(
        ["float32 sum of 1 MiB on 8 processes", "µs", "This / pardev"],
        (
            [PROCESS_LABELS[name], number(time), ratio(time, times["pardev"])]
            for name, time in times.items()
        ),
    )


def process_training(figures: Figures) -> str:
    threads = figures["pardev_2_device", RATE]
    processes = figures["pardev_2_process", RATE]
    return table(
        ["`pardev_train`", "2 threads", "2 processes", "Processes / threads"],
        [["Samples/s", number(threads), number(processes), ratio(processes, threads)]],
    )


def paired_rows(figures: Figures) -> list[list[str]]:
    rows = []
    for name in dict.fromkeys(name for name, _ in figures):
        first, second, quotient = (figures[name, what] for what in PAIRED)
        rows.append([name, number(first), number(second), ratio(quotient, 1)])
    return rows


def over_mpi(figures: Figures) -> str:
    return table(
        ["Size", "`MPI_Allreduce`, µs", "pardev, µs", "pardev / MPI"],
        ([size_name(int(size)), *rest] for size, *rest in paired_rows(figures)),
    )


def python(figures: Figures) -> str:
    header = ["Call", "pardev, µs", "Threads and NumPy, µs", "Speed-up"]
    return table(header, paired_rows(figures))


def layouts(figures: Figures) -> str:
    header = ["`all_reduce` in place", "Row-major, µs", "That layout, µs", "Ratio"]
    return table(header, paired_rows(figures))


def types(figures: Figures) -> str:
    rates = {name: int(size) / time / 1e3 for (name, size), time in figures.items()}
    return table(
        ["Sum of 16 MiB on 2 devices", *rates],
        [
            ["GB/s", *map(number, rates.values())],
            ["Against float32", *(ratio(x, rates["float32"]) for x in rates.values())],
        ],
    )


def crowded(figures: Figures) -> str:
    times = {name: time for (name, _), time in figures.items()}
    ours = times["pardev_all_reduce"]
    return table(
        ["float32 sum of 1 MiB on 8 ranks", "µs", "This / pardev"],
        (
            [ALL_REDUCE_LABELS[name], number(time), ratio(time, ours)]
            for name, time in times.items()
        ),
    )


def memory(figures: Figures) -> str:
    extra = by_size(figures, "pardev_extra_kibibytes")
    return table(
        ["float32 sum in place on 2 devices", *map(size_name, extra)],
        [["Extra KiB per device", *(f"{value:,.0f}" for value in extra.values())]],
    )


def dispatch(figures: Figures) -> str:
    labels = {
        "pardev_execute": "`Execute` of a scalar add",
        "pardev_execute_traced": "The same, with a trace",
        "pardev_start_execute_join": "`StartExecute` and `Join` of a scalar add",
        "pardev_empty_run": "An empty `Run`",
        "spin_round_trip": "Round trip between threads, spinning",
        "condvar_round_trip": "Round trip through a condition variable",
    }
    condvar = figures["condvar_round_trip", "0"]
    return table(
        ["On 2 devices", "µs", "Against the condition variable"],
        (
            [label, number(figures[name, "0"]), ratio(figures[name, "0"], condvar)]
            for name, label in labels.items()
        ),
    )


def by_device_count(figures: Figures, prefix: str) -> dict[int, float]:
    return {
        int(name.removeprefix(prefix)): time
        for (name, _), time in figures.items()
        if name.startswith(prefix)
    }


def scaling(figures: Figures) -> str:
    times = by_device_count(figures, "pardev_all_reduce_on_")
    return table(
        ["Devices", *map(str, times)],
        [
            ["All-reduce of 8 B, µs", *map(number, times.values())],
            ["Per device, µs", *(number(time / n) for n, time in times.items())],
        ],
    )


def busy(figures: Figures) -> str:
    free, held = (figures[f"{x} pardev_all_reduce", "8"] for x in ("free", "held"))
    return table(
        ["All-reduce of 8 B on 2 devices", "On any core", "Held to one", "Ratio"],
        [["µs", number(free), number(held), ratio(free, held)]],
    )


def cancel(figures: Figures) -> str:
    times = by_device_count(figures, "pardev_cancel_on_")
    return table(
        ["Devices", *map(str, times)],
        [["`Cancel` to the last sleeper's return, µs", *map(number, times.values())]],
    )


def training(figures: Figures) -> str:
    def optional(name: str, what: str) -> str:
        return number(figures[name, what]) if (name, what) in figures else ""

    return table(
        ["Training", "Samples/s", "First row / this", "Test accuracy", "Peak MB"],
        (
            [
                label,
                number(figures[name, RATE]),
                ratio(figures["pardev_2_device", RATE], figures[name, RATE]),
                optional(name, "accuracy"),
                optional(name, "megabytes"),
            ]
            for name, label in TRAINING_LABELS.items()
        ),
    )


def keras(figures: Figures) -> str:
    def row(model: str) -> list[str]:
        one, theirs, ours = (
            figures[f"{owner}_{model.lower()}", RATE]
            for owner in ("one_device", "mirrored", "pardev")
        )
        rates = map(number, (one, theirs, ours))
        return [model, *rates, ratio(ours, theirs), ratio(ours, one)]

    owners = "One device", "MirroredStrategy", "pardev"
    return table(
        ["`fit`, samples/s", *owners, "Over MirroredStrategy", "Over one device"],
        map(row, ("MLP", "CNN", "LSTM")),
    )


def tensorflow(figures: Figures) -> str:
    def pair(name: str, what: str) -> tuple[float, float]:
        return figures[f"tf_{name}", what], figures[f"pardev_tf_{name}", what]

    def times(label: str, theirs: float, ours: float) -> list[str]:
        return [label, number(theirs), number(ours), ratio(theirs, ours)]

    adds = pair("parallel_add", "4")
    plain = figures["tf_plain_add", "4"]
    rates = pair("parallel_device", RATE)
    return table(
        ["On 2 components", "TensorFlow's device", "pardev", "Speed-up"],
        [
            times("Scalar add, µs", *adds),
            ["The same, over a plain add", *(ratio(add, plain) for add in adds), ""],
            *(
                times(
                    f"All-reduce of {size_name(size)}, µs",
                    *pair("all_reduce", str(size)),
                )
                for size in by_size(figures, "tf_all_reduce")
            ),
            ["Eager training, samples/s", *map(number, rates), ratio(*rates[::-1])],
        ],
    )
