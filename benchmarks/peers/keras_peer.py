"""Keras's fit on one device, and on 2 logical CPUs with MirroredStrategy and pardev.

All run in one process, an epoch each in turns, and each figure is a median.
"""

import argparse
import os
import statistics
import time
from collections.abc import Callable

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
os.environ.setdefault("NO_GCE_CHECK", "true")

import keras
import tensorflow as tf
import workload as w
from keras import layers

from pardev.tensorflow import ParallelDevice

COMPONENTS = ["CPU:0", "CPU:1"]
TURNS = 5

Stack = Callable[[], list[keras.Layer]]


def mlp() -> list[keras.Layer]:
    return [layers.Flatten(), layers.Dense(w.HIDDEN, "relu")]


def cnn() -> list[keras.Layer]:
    return [
        layers.Reshape([28, 28, 1]),
        layers.Conv2D(16, 4, strides=2),
        layers.BatchNormalization(synchronized=True),
        layers.ReLU(),
        layers.Conv2D(32, 3, strides=2),
        layers.BatchNormalization(synchronized=True),
        layers.ReLU(),
        layers.Flatten(),
        layers.Dropout(0.1),
        layers.Dense(128, "relu"),
    ]


def lstm() -> list[keras.Layer]:
    return [layers.LSTM(64)]


# With the steps of an epoch.
MODELS: dict[str, tuple[Stack, int]] = {
    "mlp": (mlp, 200),
    "cnn": (cnn, 60),
    "lstm": (lstm, 40),
}


def build(stack: Stack) -> keras.Model:
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input([28, 28]), *stack(), layers.Dense(10)])
    model.compile(
        keras.optimizers.SGD(w.LEARNING_RATE, w.MOMENTUM),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        metrics=["accuracy"],
        jit_compile=False,
    )
    return model


class Stopwatch(keras.callbacks.Callback):  # type: ignore[misc]
    """Leaves out what precedes the second step: a trace, and starting the input."""

    def on_train_batch_begin(self, batch: int, logs: object = None) -> None:
        if batch == 1:
            self._start = time.perf_counter()

    def on_epoch_end(self, epoch: int, logs: object = None) -> None:
        seconds = time.perf_counter() - self._start
        self.rate = (self.params["steps"] - 1) * w.GLOBAL_BATCH / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", help=f"of {list(MODELS)} (default: all)")
    names = parser.parse_args().models or list(MODELS)
    if unknown := set(names) - set(MODELS):
        parser.error(f"unknown model {unknown.pop()}")

    tf.config.set_logical_device_configuration(
        tf.config.list_physical_devices("CPU")[0],
        [tf.config.LogicalDeviceConfiguration()] * len(COMPONENTS),
    )
    strategy = tf.distribute.MirroredStrategy(COMPONENTS)
    device = ParallelDevice(COMPONENTS)
    images, labels = w.load("train")
    for name in names:
        stack, steps = MODELS[name]
        models = {"one_device": build(stack)}
        with strategy.scope():
            models["mirrored"] = build(stack)
        with device:
            models["pardev"] = build(stack)
        device.distribute(models["pardev"])

        rows = steps * w.GLOBAL_BATCH
        data = images[:rows].reshape(-1, 28, 28), labels[:rows]
        batches = tf.data.Dataset.from_tensor_slices(data).batch(w.GLOBAL_BATCH).cache()
        rates: dict[str, list[float]] = {owner: [] for owner in models}
        losses = {}
        for _ in range(TURNS):
            for owner, model in models.items():
                watch = Stopwatch()
                run = model.fit(batches, shuffle=False, verbose=0, callbacks=[watch])
                rates[owner].append(watch.rate)
                losses[owner] = run.history["loss"][0]
        for owner, loss in losses.items():
            rate = statistics.median(rates[owner])
            print(f"{owner}_{name} samples_per_second {rate:.0f} loss {loss:.4f}")


if __name__ == "__main__":
    main()
