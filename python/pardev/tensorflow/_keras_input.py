"""Gives all replicas the same batch.

Keras is made to read its input once, on the host, when it is called in a scope.
Each replica would otherwise run its own iterator, and those would take turns at
one Python generator.
"""

from __future__ import annotations

import functools
from typing import Any

import tensorflow as tf
from keras.src.backend.tensorflow.trainer import TFEpochIterator

from pardev.tensorflow import _ops, _rows
from pardev.tensorflow._shard import is_numeric
from pardev.tensorflow._types import Device, Nest


def next_batch(iterator: Any) -> Nest:
    """None at the end."""
    with tf.device(None):
        return without_optionals(next(iterator, None))


def without_optionals(batch: Nest) -> Nest:
    """Keras passes a missing input through a dataset as an empty Optional."""
    return tf.nest.map_structure(
        lambda x: None if isinstance(x, tf.experimental.Optional) else x, batch
    )


def is_packed(x: Any) -> bool:
    """Whether `x` is a dataset of which each replica was given its own."""
    return isinstance(x, tf.data.Dataset) and (
        hasattr(x, "_pardev_packed") or any(map(is_packed, x._inputs()))
    )


def common_batch(device: Device, batch: Nest) -> Nest:
    """Each process, and each replica's iterator, may shuffle differently."""
    leaves = [x for x in tf.nest.flatten(batch) if x is not None]
    if all(is_numeric(_rows.to_tensor(x)) for x in leaves):
        return device.broadcast(batch)
    pieces = tf.nest.flatten(leaves, expand_composites=True)
    prints = tf.stack([tf.fingerprint(tf.reshape(x, [1, -1])) for x in pieces])
    tf.debugging.Assert(
        device.all_reduce(tf.reduce_all(prints == device.broadcast(prints)), "and"),
        [
            "the replicas drew different batches; make the dataset and call fit "
            "outside the device's scope, or seed the shuffle"
        ],
    )
    return batch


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


def _check_lengths(x: Any) -> None:
    """Keras reads a dataset's length, if it is known, as one value."""
    if is_packed(x) and (group := _ops.groups.get(x._variant_tensor.device)):
        lengths = [int(length) for length in group.replicas(x.cardinality())]
        if len(set(lengths)) > 1 and min(lengths) >= 0:
            raise group.uneven_datasets_error(lengths)


@functools.cache
def install() -> None:
    original = TFEpochIterator.__init__

    def initialize(epochs: Any, *args: Any, **kwargs: Any) -> None:
        _check_lengths(kwargs.get("x"))
        if _ops.in_scope() and _is_read_once(
            kwargs.get("x"), kwargs.get("steps_per_execution", 1)
        ):
            with tf.device(None):
                original(epochs, *args, **kwargs)
            epochs._distributed_dataset = _HostDataset(epochs._distributed_dataset)
        else:
            original(epochs, *args, **kwargs)

    TFEpochIterator.__init__ = initialize
