"""Data parallelism for Keras models."""

from __future__ import annotations

import functools
import types
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from pardev.tensorflow._shard import Shard, is_builtin, is_numeric
from pardev.tensorflow._step import Step
from pardev.tensorflow._types import Device

Function = Callable[[Any], Any]


def _wrap(owner: object, name: str, wrapper: Callable[..., Any]) -> None:
    """Sets a method of one object to wrapper(the class's method, arguments...)."""
    method = types.MethodType(getattr(type(owner), name), owner)

    @functools.wraps(method)  # Keras reads the signature.
    def wrapped(*args: object, **kwargs: object) -> Any:
        return wrapper(method, *args, **kwargs)

    setattr(owner, name, wrapped)


def vary_dropout(device: Device, model: Any) -> None:
    def draw(method: Callable[..., Any], *args: object, **kwargs: object) -> Any:
        return device.replica_seed(method(*args, **kwargs))

    for layer in model._flatten_layers():
        for generator in layer._seed_generators:
            _wrap(generator, "next", draw)


def distribute(device: Device, model: Any) -> None:
    if device.strict:
        raise ValueError("Keras mixes in ordinary tensors; use strict=False")
    if not model.built or not model.compiled:
        raise ValueError("build and compile the model in the device's scope first")
    _check_compilation(model)
    device.broadcast_variables([model, model.optimizer or []])
    vary_dropout(device, model)

    def in_scope(name: str, make: Callable[..., None], force: bool = False) -> None:
        # So that the variables which the first step creates are parallel too.
        if getattr(model, name) is None or force:
            _check_compilation(model)  # It may have been compiled again.
            make(force)
            setattr(model, name, functools.partial(call, getattr(model, name)))

    def call(function: Function, iterator: object) -> Any:
        with tf.device(device.name):
            return function(iterator)

    step = Step(Shard(device), model)
    _wrap(model, "fit", functools.partial(_fit, device, model))
    _wrap(model, "train_step", functools.partial(_train_step, step, model))
    _wrap(model, "test_step", functools.partial(_test_step, step))
    for name in "train_function", "test_function":
        _wrap(model, f"make_{name}", functools.partial(in_scope, name))
        setattr(model, name, None)


def _check_compilation(model: Any) -> None:
    if model.jit_compile or model.steps_per_execution != 1:
        raise ValueError(
            "compile the model with jit_compile=False and steps_per_execution=1"
        )


def _fit(
    device: Device, model: Any, fit: Callable[..., Any], *args: Any, **kw: Any
) -> Any:
    """A custom step may update weights in a way that no wrapper sees."""
    history = fit(*args, **kw)
    custom = not is_builtin(type(model).train_step)
    if custom and (drifts := device.drifted_variables(model.trainable_variables)):
        raise ValueError(
            f"train_step left {drifts[0].name} different on each replica; update "
            "weights with a Keras optimizer, or use average_gradients"
        )
    return history


def _common_batch(device: Device, batch: Any) -> Any:
    """An iterator made in the scope may shuffle differently on each replica."""
    if all(x is None or is_numeric(x) for x in tf.nest.flatten(batch)):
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


def _test_step(step: Step, function: Function, batch: Any) -> Any:
    return step.run(function, _common_batch(step.shard.device, batch))


def _train_step(step: Step, model: Any, function: Function, batch: Any) -> Any:
    # Such as the moving statistics of batch normalization.
    statistics = [
        weight.value
        for layer in model._flatten_layers()
        if layer.trainable
        for weight in layer._non_trainable_variables
        if tf.as_dtype(weight.dtype).is_floating
    ]
    before = [weight.read_value() for weight in statistics]
    logs = step.run(function, _common_batch(step.shard.device, batch))
    # Averaging the changes leaves the constant ones exactly as they are.
    changes = [new - old for new, old in zip(statistics, before, strict=True)]
    means = step.shard.mean(changes)
    for weight, old, mean in zip(statistics, before, means, strict=True):
        weight.assign(old + mean)
    return logs
