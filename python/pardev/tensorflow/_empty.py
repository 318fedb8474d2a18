"""Keeps an empty shard from the kernels that cannot take one.

For a batch without rows, oneDNN's convolutions give a wrong shape, and its
pooling aborts the process. They get a row of zeros, whose result is dropped.
"""

from __future__ import annotations

import functools
import inspect
from typing import Any

import keras
import tensorflow as tf
from tensorflow.python.saved_model import save_context

from pardev.tensorflow import _intercept, _ops
from pardev.tensorflow._shard import current_graph
from pardev.tensorflow._types import Call

_FUNCTIONS = (
    *("atrous_conv2d", "conv1d", "conv2d", "conv3d", "convolution"),
    *("depthwise_conv2d", "separable_conv2d", "pool"),
    *(f"{kind}_pool{n}" for kind in ("avg", "max") for n in ("", "1d", "2d", "3d")),
)


def _may_be_empty(x: Any) -> bool:
    if not isinstance(x, tf.Tensor) or not x.shape.rank or x.shape[0]:
        return False
    if tf.executing_eagerly():
        return x.device in _ops.groups
    if step := _intercept.current.step:
        return bool(step.shard.may_be_empty)
    if save_context.in_save_context():
        return False
    captures = getattr(current_graph(), "external_captures", ())
    return _ops.in_scope() or any(y.device in _ops.groups for y in captures)


def _guard(original: Call, position: int = 0) -> Call:
    name = list(inspect.signature(original).parameters)[position]

    @functools.wraps(original)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        x = args[position] if len(args) > position else kwargs.get(name)
        if not _may_be_empty(x):
            return original(*args, **kwargs)
        assert x is not None
        rows = tf.shape(x)[0]
        others = [[0, 0]] * (x.shape.rank - 1)
        padded = tf.pad(x, [[0, tf.maximum(1 - rows, 0)], *others])
        if len(args) > position:
            args = *args[:position], padded, *args[position + 1 :]
        else:
            kwargs[name] = padded
        return original(*args, **kwargs)[:rows]

    return guarded


@functools.cache
def install() -> None:
    for name in _FUNCTIONS:
        setattr(tf.nn, name, _guard(getattr(tf.nn, name)))
    for n in 1, 2, 3:  # Eagerly, Keras refuses the maximum of an empty tensor.
        layer = getattr(keras.layers, f"GlobalMaxPooling{n}D")
        layer.call = _guard(layer.call, 1)
