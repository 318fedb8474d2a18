"""Data parallelism for Keras models."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import tensorflow as tf

if TYPE_CHECKING:
    from pardev.tensorflow._device import ParallelDevice

Step = Callable[[Any], Any]

_MEAN_REDUCTIONS = ("sum_over_batch_size", "mean")


def _wrap(owner: object, name: str, wrapper: Callable[..., Any]) -> None:
    """Sets a method of one object to wrapper(the class's method, arguments...)."""
    method = types.MethodType(getattr(type(owner), name), owner)

    @functools.wraps(method)  # Keras reads the signature.
    def wrapped(*args: object, **kwargs: object) -> Any:
        return wrapper(method, *args, **kwargs)

    setattr(owner, name, wrapped)


def vary_dropout(device: ParallelDevice, model: Any) -> None:
    def draw(method: Callable[..., Any], *args: object, **kwargs: object) -> Any:
        return device.replica_seed(method(*args, **kwargs))

    for layer in model._flatten_layers():
        for generator in layer._seed_generators:
            _wrap(generator, "next", draw)


def distribute(device: ParallelDevice, model: Any) -> None:
    if device.strict:
        raise ValueError("Keras mixes in ordinary tensors; use strict=False")
    if not model.built or not model.compiled:
        raise ValueError("build and compile the model in the device's scope first")
    if model.jit_compile or model.steps_per_execution != 1:
        raise ValueError(
            "compile the model with jit_compile=False and steps_per_execution=1"
        )
    for loss in tf.nest.flatten(model.loss):
        if getattr(loss, "reduction", "mean") not in _MEAN_REDUCTIONS:
            raise ValueError(
                f"the loss must be a mean over the batch, not {loss.reduction!r}"
            )
    device.broadcast_variables([model, model.optimizer or []])
    vary_dropout(device, model)

    def in_scope(name: str, make: Callable[..., None], force: bool = False) -> None:
        # So that the variables which the first step creates are parallel too.
        if getattr(model, name) is None or force:
            make(force)
            setattr(model, name, functools.partial(call, getattr(model, name)))

    def call(function: Step, iterator: object) -> Any:
        with tf.device(device.name):
            return function(iterator)

    _wrap(model, "compute_loss", _refuse_masks)
    _wrap(model, "train_step", functools.partial(_train_step, device, model))
    _wrap(model, "test_step", functools.partial(_sharded_step, device, model))
    for name in "train_function", "test_function":
        _wrap(model, f"make_{name}", functools.partial(in_scope, name))
        setattr(model, name, None)


def _refuse_masks(method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Keras divides a masked loss by each replica's own count of valid steps."""
    predictions = tf.nest.flatten(args[2] if len(args) > 2 else kwargs.get("y_pred"))
    if any(getattr(y, "_keras_mask", None) is not None for y in predictions):
        raise ValueError(
            "distribute cannot average a loss over masked outputs; pass the mask as "
            "sample_weight, or write the step with average_gradients"
        )
    return method(*args, **kwargs)


def _common_batch(device: ParallelDevice, batch: Any) -> Any:
    """An iterator made in the scope may shuffle differently on each replica."""
    if all(
        isinstance(x, tf.Tensor)
        and (x.dtype.is_floating or x.dtype.is_integer or x.dtype.is_bool)
        for x in tf.nest.flatten(batch)
        if x is not None
    ):
        return device.broadcast(batch)
    pieces = tf.nest.flatten(batch, expand_composites=True)
    prints = tf.stack(
        [tf.fingerprint(tf.reshape(x, [1, -1])) for x in pieces if x is not None]
    )
    tf.debugging.assert_equal(
        prints,
        device.broadcast(prints),
        "the replicas drew different batches; make the dataset and call fit outside "
        "the device's scope, or seed the shuffle",
    )
    return batch


def _sharded_step(device: ParallelDevice, model: Any, step: Step, batch: Any) -> Any:
    """Runs `step` on each replica's share, and adds up the metrics' variables."""
    for total in model.metrics_variables:
        is_first = tf.equal(device.device_ids, 0)
        total.assign(tf.where(is_first, total.value, tf.zeros_like(total.value)))
    logs = step(device.split(_common_batch(device, batch)))
    totals = model.metrics_variables  # The first step creates some.
    for total, value in zip(totals, device.all_reduce(totals), strict=True):
        total.assign(value)
    return {**logs, **model.get_metrics_result()}


def _train_step(device: ParallelDevice, model: Any, step: Step, batch: Any) -> Any:
    def train(share: Any) -> Any:
        count = tf.shape(next(x for x in tf.nest.flatten(share) if x is not None))[0]

        def apply(method: Callable[..., Any], grads: Any, *args: Any, **kw: Any) -> Any:
            return method(device.average_gradients(list(grads), count), *args, **kw)

        # Such as the moving statistics of batch normalization.
        statistics = [
            weight.value
            for layer in model._flatten_layers()
            if layer.trainable
            for weight in layer._non_trainable_variables
            if tf.as_dtype(weight.dtype).is_floating
        ]
        before = [weight.read_value() for weight in statistics]
        _wrap(model.optimizer, "apply", apply)
        try:
            logs = step(share)
        finally:
            del model.optimizer.apply
        if statistics:
            # Averaging the changes leaves the constant ones exactly as they are.
            changes = [new - old for new, old in zip(statistics, before, strict=True)]
            means = device.average_gradients(changes, count)
            for weight, old, mean in zip(statistics, before, means, strict=True):
                weight.assign(old + mean)
        return logs

    return _sharded_step(device, model, train, batch)
