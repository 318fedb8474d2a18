"""Has Keras read its input once, on the host, when it is called in a scope.

Each replica would otherwise run its own iterator, and those would take turns
at one Python generator.
"""

from __future__ import annotations

import functools
from typing import Any

import tensorflow as tf
from keras.src.backend.tensorflow.trainer import TFEpochIterator
from tensorflow.python.eager import context

from pardev.tensorflow import _ops


class _HostDataset:
    def __init__(self, dataset: tf.data.Dataset) -> None:
        self._dataset = dataset

    def __iter__(self) -> Any:
        with tf.device(None):
            return iter(self._dataset)


def _is_read_once(x: Any, steps_per_execution: int) -> bool:
    if isinstance(x, tf.data.Dataset):
        # Several steps make one function, which cannot step an ordinary iterator.
        return steps_per_execution == 1 and x._variant_tensor.device not in _ops.groups
    leaves = tf.nest.flatten(x)
    return not all(leaf is None or hasattr(leaf, "shape") for leaf in leaves)


@functools.cache
def install() -> None:
    original = TFEpochIterator.__init__

    def initialize(epochs: Any, *args: Any, **kwargs: Any) -> None:
        if context.context().device_name in _ops.groups and _is_read_once(
            kwargs.get("x"), kwargs.get("steps_per_execution", 1)
        ):
            with tf.device(None):
                original(epochs, *args, **kwargs)
            epochs._distributed_dataset = _HostDataset(epochs._distributed_dataset)
        else:
            original(epochs, *args, **kwargs)

    TFEpochIterator.__init__ = initialize
