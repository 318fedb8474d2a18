"""Draws figures as SVG plots."""

from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from .measure import RATE, Figures
from .tables import ALL_REDUCE_LABELS, TRAINING_LABELS, by_size, size_name

OURS = "#0b63c5"
THEIRS = "#9aa0a6"


def new_axes(title: str) -> Axes:
    axes = Figure(figsize=(7.5, 4.2), layout="constrained").subplots()
    axes.set_title(title)
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def save(axes: Axes, path: Path) -> None:
    # The same figures give the same file.
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "pardev"}):
        axes.figure.savefig(path, metadata={"Date": None, "Creator": None})


def all_reduce(figures: Figures, path: Path) -> None:
    axes = new_axes("float32 all-reduce on 2 CPU devices (lower is better)")
    styles = {
        "pardev_all_reduce": (OURS, "o-"),
        "bare_all_reduce": (THEIRS, ":"),
        "openmpi": ("#d9730d", "s-"),
        "mpich": ("#2e8540", "^-"),
        "gloo_all_reduce": ("#8e44ad", "v-"),
    }
    for name, (color, marks) in styles.items():
        times = by_size(figures, name)
        label = ALL_REDUCE_LABELS[name].replace("`", "")
        axes.loglog(list(times), list(times.values()), marks, color=color, label=label)
    sizes = list(by_size(figures, "pardev_all_reduce"))
    axes.set_xticks(sizes, [size_name(size) for size in sizes])
    axes.minorticks_off()
    axes.set_ylabel("Microseconds per call")
    axes.grid(alpha=0.3)
    axes.figure.legend(loc="outside lower center", ncols=2, frameon=False)
    save(axes, path)


def training(figures: Figures, path: Path) -> None:
    axes = new_axes("Training on two cores (higher is better)")
    bars = axes.barh(
        list(TRAINING_LABELS.values()),
        [figures[name, RATE] / 1000 for name in TRAINING_LABELS],
        color=[OURS if "pardev" in name else THEIRS for name in TRAINING_LABELS],
    )
    axes.bar_label(bars, fmt="%.0f", padding=3)
    axes.invert_yaxis()
    axes.set_xlabel("Thousand samples per second")
    save(axes, path)
