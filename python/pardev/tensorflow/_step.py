"""Runs a Keras step on one shard, so that it acts on the whole batch."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf
from keras.src.trainers import compile_utils

from pardev.tensorflow import _intercept, _layers, _losses, _ops, _random
from pardev.tensorflow._context import ReplicaContext
from pardev.tensorflow._gradients import Gradients
from pardev.tensorflow._metrics import Metrics
from pardev.tensorflow._mixing import Mixing
from pardev.tensorflow._reductions import Reductions
from pardev.tensorflow._shard import Shard, is_builtin, is_numeric
from pardev.tensorflow._types import Call, Device, Nest

# These only pass their arguments on to other losses and metrics.
_CONTAINERS = (
    compile_utils.CompileLoss,
    compile_utils.CompileMetrics,
    compile_utils.MetricsList,
)


class Step:
    """One model's steps. A method with `call` stands in for that function."""

    def __init__(self, device: Device, model: Any) -> None:
        self.shard = Shard(device)
        self.reductions = Reductions(self.shard)
        self.mixing = Mixing(self.reductions)
        self.gradients = Gradients(self.shard, self.reductions)
        self.metrics = Metrics(self.shard, model, self.gradients.whole)
        self.context = ReplicaContext(self)
        self._model = model
        self._unseeded = _random.UnseededGenerator(device)

    @property
    def variables(self) -> list[Any]:
        """All that a step may write."""
        model = self._model
        optimizers = [getattr(model, "optimizer", None)]
        optimizers += self.gradients.optimizers.values()
        found = [
            *model.variables,
            *self.metrics.variables,
            *self._unseeded.variables,
            *(
                v
                for optimizer in optimizers
                for v in getattr(optimizer, "variables", ())
            ),
            *tf.nest.flatten(
                [
                    layer.states
                    for layer in model._flatten_layers()
                    if isinstance(layer, keras.layers.RNN) and layer.states
                ]
            ),
        ]
        return list({id(variable): variable for variable in found}.values())

    @contextlib.contextmanager
    def _running(self, batch: Nest) -> Iterator[Nest]:
        _install()
        data = self.shard.take(batch)
        self.reductions.start()
        self.reductions.add_rows(data)
        self.mixing.start(self.shard.graph)
        self.gradients.start()
        updates = _layers.Updates(self.shard, self.reductions, self._model)
        with (
            _intercept.using(self),
            self._unseeded.installed(),
            tf.variable_creator_scope(_create_variable),
        ):
            yield data
        updates.combine()

    @contextlib.contextmanager
    def unsplit(self) -> Iterator[None]:
        with _intercept.unsplit(), self._unseeded.installed():
            yield

    def run(self, function: Call, batch: Nest) -> Nest:
        """Calls `function` on this replica's rows, and returns the batch's logs."""
        with self.metrics.spread(), self._running(batch) as data:
            logs = function(data)
            self.mixing.refuse(logs)
        return self._whole(logs)

    def run_unsplit(self, function: Call, batch: Nest) -> Nest:
        """Has every replica do all the work. Unseeded draws may drive them apart."""
        device = self.shard.device
        with self.unsplit():
            logs = function(batch)
        variables = [
            variable
            for variable in self.variables
            if variable.value.device == device.name and variable.dtype != "string"
        ]
        for variable, value in zip(variables, device.broadcast(variables), strict=True):
            variable.assign(value)
        return device.broadcast(logs)

    def predict(self, function: Call, batch: Nest, split: bool) -> Nest:
        """The batch's outputs, from those of the shards if they can be joined."""
        device = self.shard.device
        # One process may predict alone, so processes do not share the work.
        if split and device.size == device.global_size:
            with self._running(batch) as data:
                outputs = function(data)
            joins = all(self._can_join(x, data) for x in tf.nest.flatten(outputs))
            if joins and not self.mixing.find(outputs):
                return device.all_gather(outputs)
        with self.unsplit():
            return function(batch)

    def _can_join(self, x: Any, data: Nest) -> bool:
        if x is None or not self.shard.has_rows(x):
            return x is None
        # Text is padded to the longest of a replica's own rows.
        inputs = [y for y in tf.nest.flatten(data) if y is not None]
        return x.shape[1:].is_fully_defined() or all(map(is_numeric, inputs))

    def _whole(self, logs: Nest) -> Nest:
        """Float scalars are averaged, in float64 so that equal ones stay exact."""
        leaves = tf.nest.flatten(logs)
        means = self.shard.mean(
            [
                tf.cast(self.gradients.whole(x), tf.float64)
                if _is_float_scalar(x) and not self.metrics.is_result(x)
                else None
                for x in leaves
            ]
        )
        if any(mean is not None for mean in means):
            _ops.groups[self.shard.device.name].check_keys(logs)
        return tf.nest.pack_sequence_as(
            logs,
            [
                x if mean is None else tf.cast(mean, x.dtype)
                for x, mean in zip(leaves, means, strict=True)
            ],
        )

    @tf.autograph.experimental.do_not_convert  # type: ignore[untyped-decorator]
    def collective(
        self,
        kind: str,
        x: Nest,
        reduction: str,
        root: int = 0,
        in_a_strategy: bool = False,
    ) -> Nest:
        """One that the step calls itself. A tape's gradients are added up already."""
        leaves = tf.nest.flatten(x)
        totals = [None] * len(leaves)
        if (kind, reduction) == ("all_reduce", "sum"):
            totals = [self.gradients.total(y, in_a_strategy) for y in leaves]
        others = tf.nest.pack_sequence_as(
            x, [y if t is None else None for y, t in zip(leaves, totals, strict=True)]
        )
        run = functools.partial(
            self.shard.device._collective, kind, reduction=reduction, root=root
        )
        with _intercept.using(None):
            results = tf.nest.flatten(self.shard.exchange(run, others))
        return tf.nest.pack_sequence_as(
            x, [y if t is None else t for y, t in zip(results, totals, strict=True)]
        )

    def loss(self, loss: Any, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        self.mixing.refuse((args, kwargs))
        entries = getattr(self._model._compile_loss, "_flat_losses", None) or ()
        compiled = any(entry.loss is loss for entry in entries)
        # A custom step may go on to divide a sum by its own count of rows.
        averages = loss.reduction in _losses.AVERAGES
        if not compiled and not (averages and is_builtin(type(loss))):
            value = call(*args, **kwargs)
            return self.reductions.mark(value, final=False) if averages else value
        value = _losses.compute(self.shard, compiled, loss, call, *args, **kwargs)
        return self.reductions.mark(value, final=True)

    def gradient(
        self, tape: Any, call: Call, /, target: Nest, *args: Any, **kwargs: Any
    ) -> Nest:
        self.mixing.refuse(target)
        with self.mixing.excused():
            return self.gradients.gradient(tape, call, target, *args, **kwargs)

    def unscaled(self, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        return self.reductions.mark(call(*args, **kwargs), final=False)


def _is_float_scalar(x: Any) -> bool:
    return isinstance(x, tf.Tensor) and x.dtype.is_floating and x.shape.rank == 0


def _create_variable(create: Call, **kwargs: Any) -> Any:
    with _intercept.using(None):  # As the default strategy, which Keras uses, demands.
        return create(**kwargs)


def _to(part: str, name: str) -> Call:
    def handle(step: Step, /, *args: Any, **kwargs: Any) -> Any:
        return getattr(getattr(step, part), name)(*args, **kwargs)

    return handle


def _plainly(step: Step, owner: Any, call: Call, /, *args: Any, **kwargs: Any) -> Any:
    return call(*args, **kwargs)


def _compute_loss(step: Step, model: Any, /, *args: Any, **kwargs: Any) -> Any:
    return step.unscaled(*args, **kwargs)


@functools.cache
def _install_functions() -> None:
    _layers.install()
    _random.install()
    function = _intercept.function
    function(tf.GradientTape, "gradient", Step.gradient)
    function(tf.nn, "compute_average_loss", _to("gradients", "compute_average_loss"))
    function(tf.nn, "scale_regularization_loss", Step.unscaled)
    function(keras.Model, "compute_loss", _compute_loss, leave=False)


def _install() -> None:
    """A step may use any optimizer, loss or metric, of a class defined since."""
    _install_functions()
    optimizer, metric = keras.optimizers.Optimizer, keras.metrics.Metric
    for root, name, handler in (
        (optimizer, "apply", _to("gradients", "apply")),
        (optimizer, "scale_loss", _to("gradients", "scale_loss")),
        (optimizer, "build", _plainly),
        (keras.losses.Loss, "__call__", Step.loss),
        (metric, "update_state", _to("metrics", "update")),
        (metric, "result", _to("metrics", "result")),
    ):
        _intercept.methods(root, name, handler, but=_CONTAINERS)
