"""TensorFlow's own parallel device and pardev's, on 2 logical CPUs.

Both run the same code in one process, in turns, and each figure is a median.
"""

import argparse
import os
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ.setdefault("NO_GCE_CHECK", "true")

import numpy as np
import tensorflow as tf
import workload as w
from tensorflow.python.distribute.parallel_device import parallel_device

import pardev.tensorflow

COMPONENTS = ["CPU:0", "CPU:1"]
TURNS = 9

tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0],
    [tf.config.LogicalDeviceConfiguration()] * 2,
)
theirs = parallel_device.ParallelDevice(COMPONENTS)
ours = pardev.tensorflow.ParallelDevice(COMPONENTS)
DEVICES = {"tf": theirs, "pardev_tf": ours}


def all_reduce(device: Any, tensor: tf.Tensor, key: int) -> tf.Tensor:
    if device is ours:
        return ours.all_reduce(tensor)
    return tf.raw_ops.CollectiveReduce(
        input=tensor,
        group_size=2,
        group_key=1,
        instance_key=key,
        merge_op="Add",
        final_op="Id",
        subdiv_offsets=[0],
    )


def micros_in_turns(
    iterations: int, calls: dict[str, tuple[Any, Callable[[], object]]]
) -> dict[str, float]:
    """Times each call within its scope, after one call to warm up."""
    samples: dict[str, list[float]] = {name: [] for name in calls}
    for turn in range(TURNS):
        for name, (device, call) in calls.items():
            with tf.device(None) if device is None else device:
                if turn == 0:
                    call()
                start = time.perf_counter()
                for _ in range(iterations):
                    call()
                samples[name].append((time.perf_counter() - start) * 1e6 / iterations)
    return {name: statistics.median(times) for name, times in samples.items()}


def time_dispatch() -> None:
    def add(x: tf.Tensor) -> Callable[[], object]:
        return lambda: tf.raw_ops.AddV2(x=x, y=x)

    one = tf.constant(1.0)
    calls = {"tf_plain_add": (None, add(one))}
    for name, device in DEVICES.items():
        calls[f"{name}_parallel_add"] = device, add(device.pack([one, one]))
    for name, micros in micros_in_turns(1000, calls).items():
        print(f"{name} 4 {micros:.1f}")


def time_all_reduce() -> None:
    for key, size in enumerate(w.SIZES):
        calls: dict[str, tuple[Any, Callable[[], object]]] = {}
        for name, device in DEVICES.items():
            pair = device.pack([tf.zeros(size // 4), tf.zeros(size // 4)])
            calls[f"{name}_all_reduce"] = device, partial(all_reduce, device, pair, key)
        for name, micros in micros_in_turns(w.iterations_for(size) // 2, calls).items():
            print(f"{name} {size} {micros:.1f}")


class Trainer:
    """The workload's network, trained eagerly on one of the two devices."""

    def __init__(self, device: Any, x: np.ndarray, y: np.ndarray) -> None:
        self.device, self.x, self.y = device, x, y
        self.rng = np.random.default_rng(0)
        self.order = np.empty(0, int)
        initial = [
            tf.constant(self.rng.uniform(-1, 1, shape) / fan_in**0.5, tf.float32)
            for fan_in, fan_out in ((784, w.HIDDEN), (w.HIDDEN, 10))
            for shape in ((fan_in, fan_out), (fan_out,))
        ]
        packed = [device.pack([value, value]) for value in initial]
        with device:
            self.weights = [tf.Variable(value) for value in packed]
            self.velocities = [tf.Variable(tf.zeros_like(value)) for value in packed]

    def step(self) -> None:
        if len(self.order) < w.GLOBAL_BATCH:
            self.order = self.rng.permutation(len(self.x))
        batch, self.order = np.split(self.order, [w.GLOBAL_BATCH])
        halves = np.split(batch, 2)
        images = self.device.pack([tf.constant(self.x[half]) for half in halves])
        labels = self.device.pack([tf.constant(self.y[half]) for half in halves])
        w0, b0, w1, b1 = self.weights
        with self.device:
            with tf.GradientTape() as tape:
                logits = tf.nn.relu(images @ w0 + b0) @ w1 + b1
                losses = tf.nn.sparse_softmax_cross_entropy_with_logits(labels, logits)
                loss = tf.reduce_sum(losses) / w.GLOBAL_BATCH
            for index, gradient in enumerate(tape.gradient(loss, self.weights)):
                tf.raw_ops.ResourceApplyMomentum(
                    var=self.weights[index].handle,
                    accum=self.velocities[index].handle,
                    lr=w.LEARNING_RATE,
                    grad=all_reduce(self.device, gradient, 100 + index),
                    momentum=w.MOMENTUM,
                )

    def accuracy(self, x: np.ndarray, y: np.ndarray) -> float:
        w0, b0, w1, b1 = (self.device.unpack(v)[0].numpy() for v in self.weights)
        return float(((np.maximum(x @ w0 + b0, 0) @ w1 + b1).argmax(1) == y).mean())


def time_training() -> None:
    """One epoch each."""
    x, y = w.load("train")
    trainers = {
        f"{name}_parallel_device": Trainer(device, x, y)
        for name, device in DEVICES.items()
    }
    micros = micros_in_turns(
        len(x) // w.GLOBAL_BATCH // TURNS,
        {name: (None, trainer.step) for name, trainer in trainers.items()},
    )
    test = w.load("t10k")
    for name, trainer in trainers.items():
        rate = w.GLOBAL_BATCH * 1e6 / micros[name]
        accuracy = trainer.accuracy(*test)
        print(f"{name} samples_per_second {rate:.0f} accuracy {accuracy:.4f}")


JOBS = {
    "dispatch": time_dispatch,
    "all_reduce": time_all_reduce,
    "train": time_training,
}

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("jobs", nargs="*", help=f"any of {', '.join(JOBS)} (default: all)")
jobs = parser.parse_args().jobs or list(JOBS)
if unknown := set(jobs) - set(JOBS):
    parser.error(f"unknown job {unknown.pop()}")
for job in jobs:
    JOBS[job]()
