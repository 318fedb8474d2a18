"""Keras layers that mix rows, or keep state, act on the whole batch."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from pardev.tensorflow import _intercept
from pardev.tensorflow._reductions import Reductions
from pardev.tensorflow._shard import Shard, is_numeric, writes
from pardev.tensorflow._types import Call

_MIXING = tuple(
    getattr(keras.layers, name)
    for name in ("CutMix", "MixUp", "RandomElasticTransform")
    if hasattr(keras.layers, name)
)


@functools.cache
def install() -> None:
    _intercept.function(keras.layers.Layer, "__call__", _call, leave=False)
    _intercept.function(tf.nn, "moments", _moments)


def _needs_whole_batch(layer: Any, args: Any, kwargs: dict[str, Any]) -> bool:
    if isinstance(layer, keras.layers.RNN):
        return bool(layer.stateful)
    if isinstance(layer, keras.layers.BatchNormalization) and layer.trainable:
        # With a mask, Keras works out the moments itself.
        x = args[0] if args else kwargs.get("inputs")
        masks = kwargs.get("mask"), getattr(x, "_keras_mask", None)
        return any(mask is not None for mask in masks)
    return isinstance(layer, _MIXING)


@contextlib.contextmanager
def _with_plain_moments(layer: Any) -> Iterator[None]:
    """Keras's own way to synchronize works too, but takes five collectives."""
    if type(layer) is not keras.layers.BatchNormalization or not layer.synchronized:
        yield
        return
    layer.synchronized = False
    try:
        yield
    finally:
        layer.synchronized = True


def _call(step: Any, layer: Any, call: Call, /, *args: Any, **kwargs: Any) -> Any:
    if not _needs_whole_batch(layer, args, kwargs):
        with step.gradients.in_layer(), _with_plain_moments(layer):
            result = call(*args, **kwargs)
        is_text = isinstance(layer, keras.layers.TextVectorization)
        return _pad_to_longest(step.shard, result) if is_text else result
    with _intercept.using(None):
        args, kwargs = step.shard.gather((args, kwargs), alike=False)
    if isinstance(layer, _MIXING) and step.shard.is_direct:
        # One of them takes an unknown number of rows for 1.
        for x in tf.nest.flatten((args, kwargs)):
            if tf.is_symbolic_tensor(x) and x.shape.rank:
                x.set_shape([step.shard.static_batch_size, *x.shape[1:]])
    with _intercept.unsplit():
        own = step.shard.own(call(*args, **kwargs))
    step.reductions.add_rows(own)
    return own


def _pad_to_longest(shard: Shard, tokens: Any) -> Any:
    """Keras has padded each text to the longest of this replica's."""
    if not is_numeric(tokens) or tokens.shape.rank != 2:
        return tokens
    if tokens.shape[1] is not None and not tf.executing_eagerly():
        return tokens
    length = tf.shape(tokens)[1]
    return tf.pad(
        tokens, [[0, 0], [0, shard.device.all_reduce(length, "max") - length]]
    )


def _moments(
    step: Any,
    call: Call,
    x: Any,
    axes: Any,
    shift: Any = None,
    keepdims: bool = False,
    name: str | None = None,
) -> tuple[tf.Tensor, tf.Tensor]:
    """Those of the whole batch, with one collective each way."""
    shard: Shard = step.shard
    indices = tf.get_static_value(tf.convert_to_tensor(axes, tf.int32))
    axis = shard.batch_axis(x.shape) if is_numeric(x) else None
    if (
        indices is None
        or axis is None
        or axis not in indices.ravel() % x.shape.rank
        or not (tf.executing_eagerly() or step.reductions.is_own(x))
    ):
        return call(x, axes, shift, keepdims, name)  # type: ignore[no-any-return]
    axes = indices.ravel().tolist()
    count = tf.reduce_prod(tf.gather(tf.shape(x, tf.int64), indices % x.shape.rank))
    with step.mixing.excused():
        moments = _own_moments(call, x, axes, count)
    # In float64, where the difference of squares loses nothing.
    mean, variance, count = (tf.cast(y, tf.float64) for y in (*moments, count))
    own = tf.stack([tf.ones_like(mean), mean, variance + mean * mean])
    sums = tf.math.multiply_no_nan(own, count)
    count, first, second = tf.unstack(shard.exchange(shard.device.all_reduce, sums))
    mean = first / count
    results = tf.stack([mean, tf.maximum(second / count - mean * mean, 0.0)])
    if not keepdims:
        results = tf.squeeze(results, [1 + axis % x.shape.rank for axis in axes])
    mean, variance = tf.unstack(tf.cast(results, x.dtype))
    return mean, variance


def _own_moments(call: Call, x: tf.Tensor, axes: list[int], count: tf.Tensor) -> Any:
    """With a gradient of two passes over `x`, which is fewer than TensorFlow's."""
    x = tf.cast(x, tf.float64 if x.dtype == tf.float64 else tf.float32)

    def backward(of_mean: tf.Tensor, of_variance: tf.Tensor) -> tf.Tensor:
        size = tf.cast(count, x.dtype)
        slope = 2 * of_variance / size
        return x * slope + (of_mean / size - slope * moments[0])

    moments = tf.custom_gradient(lambda y: (call(y, axes, keepdims=True), backward))(x)
    return moments


class Updates:
    """Combines what each replica's layers write to their non-trainable weights."""

    def __init__(self, shard: Shard, reductions: Reductions, model: Any) -> None:
        self._shard = shard
        self._reductions = reductions
        self._before = [
            (weight, weight.value.read_value())
            for layer in model._flatten_layers()
            # Its statistics are the whole batch's already.
            if type(layer) is not keras.layers.BatchNormalization
            for weight in layer._non_trainable_variables
            if weight.value.device == shard.device.name
            and is_numeric(tf.zeros((), weight.dtype))
        ]

    def combine(self) -> None:
        shard, device = self._shard, self._shard.device
        averaged = []
        for weight, old in self._before:
            ops = writes(weight)
            if ops == []:
                continue
            new = weight.value.read_value()
            if weight.aggregation == "sum":
                weight.assign(old + device.all_reduce(new - old))
            elif weight.aggregation == "only_first_replica":
                weight.assign(device.broadcast(new))
            elif old.dtype.is_floating:
                if ops and [op.type for op in ops] == ["AssignVariableOp"]:
                    new = self._reductions.whole(ops[0].inputs[1])
                averaged.append((weight, old, new - old))
            else:
                differs = tf.reduce_any(new != device.broadcast(new))
                tf.debugging.Assert(
                    tf.logical_not(device.all_reduce(differs, "or")),
                    [
                        f"the replicas wrote different values to {weight.path}; give "
                        'it aggregation="sum" or "only_first_replica"'
                    ],
                )
        # Averaging the changes leaves a constant weight exactly as it is.
        means = shard.mean([change for _, _, change in averaged])
        for (weight, old, _), mean in zip(averaged, means, strict=True):
            weight.assign(old + mean)
