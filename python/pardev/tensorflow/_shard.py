"""One replica's rows of a batch, and the ways from them to the whole batch."""

from __future__ import annotations

import inspect
from typing import Any

import tensorflow as tf

from pardev.tensorflow._types import Device, Nest


def is_numeric(x: object) -> bool:
    """Whether a collective takes `x`."""
    return isinstance(x, tf.Tensor) and bool(
        x.dtype.is_floating or x.dtype.is_integer or x.dtype.is_bool
    )


def is_builtin(definition: Any) -> bool:
    """Whether a class or a function is Keras's own."""
    return str(definition.__module__).startswith("keras.")


def is_rowwise(function: Any, options: dict[str, Any], y_pred: Any) -> bool:
    """Whether a loss or metric function is known to take each row by itself."""
    if not inspect.isfunction(function) or not is_builtin(function):
        return False
    name, rank = function.__name__, len(getattr(y_pred, "shape", None) or ())
    axis = options.get("axis", None if name in ("dice", "tversky") else -1)
    if name == "circle" or axis is None or rank < 2:
        return False
    return all(index % rank for index in tf.nest.flatten(axis))


class Shard:
    """The rows of the current step.

    Each replica's loss stands for the whole batch's, and the gradients are then
    weighted by `fraction`. That is exact for a mean over rows, and for any
    function of what `gather` returns.
    """

    def __init__(self, device: Device) -> None:
        self.device = device
        self.static_batch_size: int | None = None
        self._static_rows: int | None = None
        # A variable, since a tf.function that a step calls outlives that step.
        with tf.device(device.name):
            self.fraction = tf.Variable(0.0, trainable=False, dtype=tf.float64)

    def take(self, batch: Nest) -> Nest:
        """Starts a step, and returns this replica's rows."""
        data = self.device.split(batch)
        whole, own = (
            next(x for x in tf.nest.flatten(nest) if x is not None)
            for nest in (batch, data)
        )
        rows, total = (tf.cast(tf.shape(x)[0], tf.float64) for x in (own, whole))
        self.fraction.assign(tf.math.divide_no_nan(rows, total))
        self.static_batch_size, self._static_rows = whole.shape[0], own.shape[0]
        return data

    def has_rows(self, x: Nest) -> bool:
        """Whether `x` holds only numeric tensors with a batch axis."""
        leaves = [leaf for leaf in tf.nest.flatten(x) if leaf is not None]
        return all(
            is_numeric(leaf)
            and leaf.shape.rank
            and leaf.shape[0] in (None, self._static_rows)
            for leaf in leaves
        )

    def unless_empty(self, x: tf.Tensor) -> tf.Tensor:
        """Zero on a replica without rows, where a mean is NaN."""
        return tf.where(self.fraction > 0, x, tf.zeros_like(x))

    def gather(self, x: Nest) -> Nest:
        """All replicas' rows of each tensor, with Keras's masks and logits."""
        return tf.nest.map_structure(self._gather_one, x)

    def _gather_one(self, x: Any) -> Any:
        if not is_numeric(x) or x.shape.rank == 0:
            return x
        rows = tf.shape(x)[0]
        whole, sizes = self.device.all_gather([tf.stop_gradient(x), rows])
        if x.dtype.is_floating:
            begin = tf.reduce_sum(sizes[: self.device.device_ids])
            whole = self._connect(x, whole, begin, begin + rows)
        for name in "_keras_mask", "_keras_logits":
            if (attached := getattr(x, name, None)) is not None:
                setattr(whole, name, self._gather_one(attached))
        return whole

    def _connect(
        self, own: tf.Tensor, whole: tf.Tensor, begin: tf.Tensor, end: tf.Tensor
    ) -> tf.Tensor:
        """Gives `own` its rows of the gradient, undoing the weight to come."""
        fraction = tf.cast(self.fraction, own.dtype)

        def backward(gradient: tf.Tensor) -> tf.Tensor:
            rows = tf.convert_to_tensor(gradient)[begin:end]
            return tf.math.divide_no_nan(rows, fraction)

        return tf.custom_gradient(lambda _: (tf.identity(whole), backward))(own)

    def mean(self, values: list[Any], weighted: bool = False) -> list[Any]:
        """Weights by `fraction`, unless that is done, and sums over the replicas.

        Sparse gradients stay so, since optimizers treat them differently.
        """
        weight = tf.sign(self.fraction) if weighted else self.fraction.value()

        def weigh(x: Any) -> tf.Tensor:
            x = tf.convert_to_tensor(x)
            return tf.raw_ops.MulNoNan(x=x, y=tf.cast(weight, x.dtype))

        def join(x: tf.IndexedSlices) -> tf.IndexedSlices:
            slices, indices = self.device.all_gather([weigh(x.values), x.indices])
            return tf.IndexedSlices(slices, indices, x.dense_shape)

        sums = self.device.all_reduce(
            [
                None if x is None or isinstance(x, tf.IndexedSlices) else weigh(x)
                for x in values
            ]
        )
        return [
            join(x) if isinstance(x, tf.IndexedSlices) else total
            for x, total in zip(values, sums, strict=True)
        ]
