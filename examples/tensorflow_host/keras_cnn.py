"""Trains a Keras CNN on Fashion-MNIST, with each batch split over several CPUs."""

import argparse
import gzip
import time
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

from pardev.tensorflow import ParallelDevice


def load(folder: Path, split: str) -> tuple[np.ndarray, np.ndarray]:
    def read(name: str, header: int) -> np.ndarray:
        data = gzip.decompress((folder / f"{split}-{name}-ubyte.gz").read_bytes())
        return np.frombuffer(data, np.uint8, offset=header)

    return read("images-idx3", 16).reshape(-1, 28, 28, 1), read("labels-idx1", 8)


def build_model() -> keras.Model:
    layers = keras.layers
    return keras.Sequential(
        [
            keras.Input([28, 28, 1], dtype="uint8"),
            layers.Rescaling(1 / 255),
            layers.Conv2D(16, 4, strides=2, activation="relu"),
            layers.Conv2D(32, 3, strides=2, activation="relu"),
            layers.Flatten(),
            layers.Dropout(0.1),
            layers.Dense(128, activation="relu"),
            layers.Dense(10),
        ]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, default=2)
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--batch", type=int, default=128, help="over all devices")
    parser.add_argument("--examples", type=int, help="train on only this many")
    parser.add_argument(
        "--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist")
    )
    flags = parser.parse_args()
    x, y = (array[: flags.examples] for array in load(flags.data, "train"))
    test_x, test_y = load(flags.data, "t10k")

    # Logical devices come first: creating the parallel device starts TensorFlow.
    tf.config.set_logical_device_configuration(
        tf.config.list_physical_devices("CPU")[0],
        [tf.config.LogicalDeviceConfiguration()] * flags.devices,
    )
    device = ParallelDevice([f"CPU:{i}" for i in range(flags.devices)])

    keras.utils.set_random_seed(0)
    starts = range(0, len(x), flags.batch)
    with device:  # Each replica gets its own copy of these variables.
        model = build_model()
        rate = keras.optimizers.schedules.CosineDecay(4e-3, flags.epochs * len(starts))
        optimizer = keras.optimizers.Adam(rate)
        optimizer.build(model.trainable_variables)
    device.broadcast_variables(model)
    device.vary_dropout(model)

    @tf.function(reduce_retracing=True)  # type: ignore[untyped-decorator]
    def train(images: tf.Tensor, labels: tf.Tensor) -> None:
        with tf.GradientTape() as tape:
            logits = model(images, training=True)
            loss = tf.reduce_mean(
                keras.losses.sparse_categorical_crossentropy(labels, logits, True)
            )
        gradients = tape.gradient(loss, model.trainable_variables)
        optimizer.apply(device.average_gradients(gradients, tf.shape(images)[0]))

    @tf.function  # type: ignore[untyped-decorator]
    def accuracy(images: tf.Tensor, labels: tf.Tensor) -> tf.Tensor:
        right = tf.argmax(model(images), axis=1) == tf.cast(labels, tf.int64)
        return device.reduce_mean(tf.cast(right, tf.float32))

    for epoch in range(1, flags.epochs + 1):
        began = time.perf_counter()
        order = np.random.default_rng(epoch).permutation(len(x))
        with device:
            for start in starts:
                rows = order[start : start + flags.batch]
                train(*device.split((x[rows], y[rows])))
            # Equal on all replicas, so it reads as one value.
            score = float(accuracy(*device.split((test_x, test_y))))
        seconds = time.perf_counter() - began
        if device.first_rank == 0:
            print(f"epoch {epoch}: {seconds:.1f} s, test accuracy {score:.4f}")

    if drifted := device.drifted_variables([model, optimizer]):
        raise SystemExit(f"the replicas differ in {[drift.name for drift in drifted]}")


if __name__ == "__main__":
    main()
