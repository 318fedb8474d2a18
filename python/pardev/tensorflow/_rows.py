"""Which rows of a batch a replica gets."""

from __future__ import annotations

from typing import Any

import tensorflow as tf
from tensorflow.python.framework import composite_tensor


def bounds(rows: Any, rank: tf.Tensor, replicas: int) -> tuple[tf.Tensor, tf.Tensor]:
    """The first row of the replica `rank`, and the one after its last."""
    base, extra = rows // replicas, rows % replicas
    begin = base * rank + tf.minimum(rank, extra)
    return begin, begin + base + tf.cast(tf.less(rank, extra), tf.int32)


def between(x: Any, begin: int | tf.Tensor, end: int | tf.Tensor) -> Any:
    if not isinstance(x, tf.SparseTensor):
        return x[begin:end]
    first, count = tf.cast(begin, tf.int64), tf.cast(end - begin, tf.int64)
    others = x.dense_shape[1:]
    rows = tf.sparse.slice(
        x, tf.concat([[first], 0 * others], 0), tf.concat([[count], others], 0)
    )
    if not tf.executing_eagerly():
        rows.set_shape(tf.TensorShape([None]).concatenate(x.shape[1:]))
    return rows


def count(x: Any) -> tf.Tensor:
    return x.nrows(tf.int32) if isinstance(x, tf.RaggedTensor) else tf.shape(x)[0]


def static_count(batch: Any) -> int:
    """The rows of a batch of arrays or eager tensors."""
    first = next(leaf for leaf in tf.nest.flatten(batch) if leaf is not None)
    shape = tf.TensorShape(getattr(first, "shape", ()))
    return int(count(first) if shape[0] is None else shape[0]) if shape.rank else 0


def check(batch: Any) -> None:
    leaves = [leaf for leaf in tf.nest.flatten(batch) if leaf is not None]
    shapes = [tf.TensorShape(getattr(leaf, "shape", ())) for leaf in leaves]
    if any(shape.rank == 0 for shape in shapes):
        raise ValueError("split takes arrays or tensors that have rows")
    rows = {shape[0] for shape in shapes if shape.rank} - {None}
    if len(rows) > 1:
        raise ValueError(f"the parts of a batch differ in rows: {sorted(rows)}")


def to_tensor(x: Any) -> Any:
    if isinstance(x, composite_tensor.CompositeTensor) and not isinstance(
        x, tf.Variable
    ):
        return x
    return tf.convert_to_tensor(x)


def is_on(device: str, x: Any) -> bool:
    """Whether any tensor in `x`, which may be sparse or ragged, is on the device."""
    pieces = tf.nest.flatten(x, expand_composites=True)
    return any(getattr(piece, "device", None) == device for piece in pieces)
