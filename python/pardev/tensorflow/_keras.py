"""Data parallelism for Keras models."""

from __future__ import annotations

import contextlib
import functools
import inspect
import types
import warnings
from typing import Any

import keras
import tensorflow as tf

from pardev.tensorflow import _intercept, _keras_input, _ops, _random, _rows
from pardev.tensorflow._processes import Point, Processes
from pardev.tensorflow._shard import is_builtin
from pardev.tensorflow._step import Step
from pardev.tensorflow._types import Call, Device, Nest


def _wrap(owner: object, name: str, wrapper: Call) -> None:
    """Sets a method of one object to wrapper(the class's method, arguments...)."""
    method = types.MethodType(getattr(type(owner), name), owner)

    @functools.wraps(method)  # Keras reads the signature.
    def wrapped(*args: object, **kwargs: object) -> Any:
        return wrapper(method, *args, **kwargs)

    setattr(owner, name, wrapped)


def _unsplit(method: Call, /, *args: Any, **kwargs: Any) -> Any:
    with _intercept.unsplit():
        return method(*args, **kwargs)


def vary_dropout(device: Device, model: Any) -> None:
    for layer in model._flatten_layers():
        for generator in layer._seed_generators:
            _wrap(generator, "next", functools.partial(_random.next_seed, device))
        if isinstance(layer, keras.Model):
            for name in {"predict_step", "export"} - vars(layer).keys():
                _wrap(layer, name, _unsplit)


def distribute(device: Device, model: Any) -> None:
    if device.strict:
        raise ValueError("Keras mixes in ordinary tensors; use strict=False")
    _Trainer(device, model)


class _Trainer:
    """Stands in for a model's methods, each of which it gets as first argument."""

    def __init__(self, device: Device, model: Any) -> None:
        self._device = device
        self._model = model
        self._step = Step(device, model)
        self._processes = Processes(device, self._parallel_variables)
        self._has_batch = False  # Whether all replicas are known to have the same.
        self._splits = True  # Whether the replicas share the work of that batch.
        self._packed = False  # Whether each replica has its own dataset.
        self._adopt()
        _wrap(model, "fit", self._fit)
        _wrap(model, "evaluate", self._loop)
        _wrap(model, "predict", self._predict)
        _wrap(model, "predict_step", self._predict_step)
        for kind in "train", "test":
            _wrap(model, f"{kind}_step", self._run_step)
        for kind in "train", "test", "predict":
            _wrap(model, f"make_{kind}_function", functools.partial(self._make, kind))
            setattr(model, f"{kind}_function", None)

    def _is_parallel(self, variable: Any) -> bool:
        return bool(variable.value.device == self._device.name)

    def _parallel_variables(self) -> list[Any]:
        return list(filter(self._is_parallel, self._step.variables))

    def _check(self) -> None:
        model = self._model
        optimizer = getattr(model, "optimizer", None)
        written = model.trainable_variables + model.metrics_variables
        for variable in written + getattr(optimizer, "variables", []):
            if not self._is_parallel(variable):
                raise ValueError(
                    f"{variable.path} was made outside the device's scope; build and "
                    "compile the model in it, or freeze the layer"
                )

    def _adopt(self) -> None:
        """Gives all replicas the same model. Frozen weights may stay ordinary."""
        device, model = self._device, self._model
        self._check()
        with tf.device(device.name):
            for layer in model._flatten_layers():
                for generator in layer._seed_generators:
                    if not self._is_parallel(state := generator.state):
                        generator.state = keras.random.SeedGenerator(0).state
                        generator.state.assign(state)
        device.broadcast_variables(self._parallel_variables())
        if self._processes.several:
            for variable in model.variables:
                if not self._is_parallel(variable):
                    variable.assign(device.broadcast(variable.value))
        vary_dropout(device, model)

    def _build(self, batch: Nest) -> None:
        """Makes the weights first, so that they start equal in all processes."""
        model = self._model
        if model.built or type(model).call is keras.Model.call:
            return
        x = keras.utils.unpack_x_y_sample_weight(batch)[0]
        with tf.device(self._device.name), self._step.unsplit():
            if model.run_eagerly:
                model(x)
            else:
                forward = tf.function(lambda x: model(x), autograph=False)
                forward.get_concrete_function(x)
        self._adopt()

    def _make(self, kind: str, make: Call, force: bool = False) -> Any:
        model, name = self._model, f"{kind}_function"
        if getattr(model, name) is None or force:
            self._check()  # It may have been compiled again.
            if model.jit_compile:
                warnings.warn(
                    "XLA cannot compile pardev's collectives. Proceeding with "
                    "jit_compile=False; pass that to compile to silence this.",
                    stacklevel=2,
                )
                model.jit_compile = False
            functions = {}  # Two, so that neither gets the other's traces.
            for splits in False, True:
                make(True)
                functions[splits] = getattr(model, name)
            call = functools.partial(self._call, kind, functions)
            run = self._predict_batches if kind == "predict" else self._run_steps
            setattr(model, name, functools.partial(run, call))
        return getattr(model, name)

    def _call(self, kind: str, functions: dict[bool, Call], batches: list[Nest]) -> Any:
        """In the scope, so that the variables which a step creates are parallel."""
        custom = not is_builtin(getattr(type(self._model), f"{kind}_step"))
        if self._processes.several or not custom:  # It may not call the model so.
            self._build(batches[0])
        # Many kernels cannot take an empty shard. A custom step may count on its own.
        rows = min(map(_rows.static_count, batches))
        self._has_batch, self._splits = True, custom or rows >= self._device.global_size
        try:
            with tf.device(self._device.name):
                return functions[self._splits](batches)
        finally:
            self._has_batch, self._splits = False, True

    def _run_steps(self, function: Call, iterator: Any) -> Any:
        logs = []
        with self._processes.guard():
            for _ in range(self._model.steps_per_execution):
                batch = _keras_input.next_batch(iterator)
                self._processes.agree_on_batch(batch is not None)
                if batch is None:
                    break
                if self._packed:
                    batch = self._device.all_gather(batch)
                elif self._processes.several or _rows.is_on(self._device.name, batch):
                    batch = _keras_input.common_batch(self._device, batch)
                logs.append(function([batch]))
        if not logs:
            raise StopIteration
        return logs[-1]

    def _run_step(self, step: Call, batch: Nest) -> Any:
        if not self._has_batch:
            batch = _keras_input.common_batch(self._device, batch)
        return (self._step.run if self._splits else self._step.run_unsplit)(step, batch)

    def _predict_batches(self, function: Call, batches: list[Nest]) -> Any:
        batches = list(map(_keras_input.without_optionals, batches))
        if self._processes.several:
            guard: Any = contextlib.nullcontext()  # It may be the only one to predict.
        else:
            guard = self._processes.guard()
            if _rows.is_on(self._device.name, batches):
                batches = _keras_input.common_batch(self._device, batches)
        with guard:
            outputs = function(batches)
        return tf.nest.map_structure(
            _ops.first_replica, outputs, expand_composites=True
        )

    def _predict_step(self, step: Call, batch: Nest) -> Any:
        if not self._has_batch:
            return _unsplit(step, batch)
        return self._step.predict(step, batch, self._splits)

    def _arguments(
        self, method: Call, args: Any, kwargs: Any
    ) -> inspect.BoundArguments:
        """With progress in the first process only."""
        bound = inspect.signature(method).bind(*args, **kwargs)
        if self._device.first_rank != 0:
            _set_argument(bound, "verbose", lambda _: 0)
        return bound

    def _predict(self, predict: Call, /, *args: Any, **kwargs: Any) -> Any:
        bound = self._arguments(predict, args, kwargs)
        with tf.device(None):
            return predict(*bound.args, **bound.kwargs)

    def _loop(self, loop: Call, /, *args: Any, **kwargs: Any) -> Any:
        """fit or evaluate. Out of the scope, so that the input is read once."""
        bound = self._arguments(loop, args, kwargs)
        if self._processes.several:
            _set_argument(bound, "callbacks", self._processes.callbacks)
        x = args[0] if args else kwargs.get("x")
        outer, self._packed = self._packed, _keras_input.is_packed(x)
        try:
            with self._processes.guard(), tf.device(None):
                result = loop(*bound.args, **bound.kwargs)
                self._processes.vote(Point.END)  # The first has written its files.
        finally:
            self._packed = outer
        return result

    def _fit(self, fit: Call, /, *args: Any, **kwargs: Any) -> Any:
        """A custom step may update weights in a way that no wrapper sees."""
        device, model = self._device, self._model
        history = self._loop(fit, *args, **kwargs)
        custom = not is_builtin(type(model).train_step)
        if custom and (drifts := device.drifted_variables(model.trainable_variables)):
            raise ValueError(
                f"train_step left {drifts[0].name} different on each replica; update "
                "weights with a Keras optimizer, or use average_gradients"
            )
        return history


def _set_argument(bound: inspect.BoundArguments, name: str, change: Call) -> None:
    """Also where an override takes it among its **kwargs."""
    for parameter in bound.signature.parameters.values():
        if parameter.name == name:
            bound.arguments[name] = change(bound.arguments.get(name))
            return
        if parameter.kind == parameter.VAR_KEYWORD:
            others = bound.arguments.setdefault(parameter.name, {})
            others[name] = change(others.get(name))
