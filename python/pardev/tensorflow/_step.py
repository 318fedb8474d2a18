"""Runs a Keras step on one shard, so that it acts on the whole batch.

A custom step may use any optimizer, loss or metric, so their classes are wrapped.
The wrappers do nothing outside such a step.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import threading
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf
from keras.src.trainers import compile_utils

from pardev.tensorflow import _losses
from pardev.tensorflow._metrics import Metrics
from pardev.tensorflow._shard import Shard, is_builtin

Call = Callable[..., Any]

# These only pass their arguments on to other losses and metrics.
_CONTAINERS = (
    compile_utils.CompileLoss,
    compile_utils.CompileMetrics,
    compile_utils.MetricsList,
)


class Step:
    """One model's steps.

    Every method but `run` stands in for `call`, its namesake in the first argument.
    """

    def __init__(self, shard: Shard, model: Any) -> None:
        self.shard = shard
        self._model = model
        self._metrics = Metrics(shard, model)
        self._weighted: dict[int, Any] = {}

    def run(self, function: Call, batch: Any) -> Any:
        """Calls `function` on this replica's rows, and returns the batch's logs."""
        _intercept(keras.optimizers.Optimizer, "apply")
        _intercept(keras.optimizers.Optimizer, "scale_loss")
        _intercept(keras.losses.Loss, "__call__")
        _intercept(keras.metrics.Metric, "update_state")
        _intercept(keras.metrics.Metric, "result")
        data = self.shard.take(batch)
        self._metrics.start()
        with _using(self):
            logs = function(data)
        self._metrics.finish()
        return _average_logs(self.shard, logs)

    def scale_loss(self, optimizer: Any, call: Call, loss: Any) -> Any:
        # Weighted first, float16 gradients overflow where one device's would.
        if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
            self._weighted[id(optimizer)] = optimizer
            loss = loss * tf.cast(self.shard.fraction, loss.dtype)
        return call(loss)

    def apply(
        self, optimizer: Any, call: Call, grads: Any, *args: Any, **kwargs: Any
    ) -> Any:
        means = self.shard.mean(list(grads), id(optimizer) in self._weighted)
        return call(means, *args, **kwargs)

    def __call__(self, loss: Any, call: Call, *args: Any, **kwargs: Any) -> Any:
        entries = getattr(self._model._compile_loss, "_flat_losses", None) or ()
        compiled = any(entry.loss is loss for entry in entries)
        if not compiled and not is_builtin(type(loss)):
            return call(*args, **kwargs)
        return _losses.compute(self.shard, compiled, loss, call, *args, **kwargs)

    def update_state(self, metric: Any, call: Call, *args: Any, **kwargs: Any) -> Any:
        return self._metrics.update(metric, call, *args, **kwargs)

    def result(self, metric: Any, call: Call) -> Any:
        return self._metrics.result(metric, call)


class _Current(threading.local):
    step: Step | None = None


_current = _Current()


@contextlib.contextmanager
def _using(step: Step | None) -> Iterator[None]:
    previous, _current.step = _current.step, step
    try:
        yield
    finally:
        _current.step = previous


def _intercept(root: type, name: str) -> None:
    """Sends the outermost calls of a method, in any subclass, to the step."""
    method = inspect.getattr_static(root, name)

    @functools.wraps(method, updated=())
    def wrapped(owner: object, /, *args: Any, **kwargs: Any) -> Any:
        call = method.__get__(owner, type(owner))  # It may be a tf.function.
        step = _current.step
        if step is None or isinstance(owner, _CONTAINERS):
            return call(*args, **kwargs)
        with _using(None):
            return getattr(step, name)(owner, call, *args, **kwargs)

    if hasattr(method, "__get__") and not hasattr(method, "_pardev_intercepts"):
        vars(wrapped)["_pardev_intercepts"] = True
        setattr(root, name, wrapped)
    subclasses: list[type] = root.__subclasses__()
    for subclass in subclasses:
        _intercept(subclass, name)


def _average_logs(shard: Shard, logs: Any) -> Any:
    """Takes float scalars for means. In float64, so that equal ones stay exact."""
    leaves = tf.nest.flatten(logs)
    means = shard.mean(
        [
            tf.cast(x, tf.float64)
            if isinstance(x, tf.Tensor) and x.dtype.is_floating and x.shape.rank == 0
            else None
            for x in leaves
        ]
    )
    return tf.nest.pack_sequence_as(
        logs,
        [
            x if mean is None else tf.cast(mean, x.dtype)
            for x, mean in zip(leaves, means, strict=True)
        ],
    )
