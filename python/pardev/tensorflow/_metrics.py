"""Keras metrics of the whole batch, from one replica's rows."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from pardev.tensorflow._shard import Shard, is_builtin, is_rowwise, writes
from pardev.tensorflow._types import Call


class Metrics:
    """Between steps, all replicas hold a metric's whole state.

    Within one, a model's metrics are spread: the state is the sum over the
    replicas. So an additive update needs no collective, and may be in a branch
    that only some take. A variable that a step creates, or that is not the
    model's, is added up after each update instead.
    """

    def __init__(self, shard: Shard, model: Any, whole: Call) -> None:
        self._shard = shard
        self._model = model
        self._whole_scalar = whole
        self._spread: dict[int, Any] = {}
        # For good, since a tf.function that a step calls outlives that step.
        self._never_spread: dict[int, Any] = {}
        self._results: list[Any] = []
        # The writes to the spread variables, and their sums after those.
        self._sums: tuple[list[Any], list[tf.Tensor]] | None = None

    @property
    def variables(self) -> list[Any]:
        return [*self._model.metrics_variables, *self._never_spread.values()]

    @contextlib.contextmanager
    def spread(self) -> Iterator[None]:
        variables = self._model.metrics_variables
        self._spread = {id(v): v for v in variables if id(v) not in self._never_spread}
        self._results, self._sums = [], None
        try:
            self._keep_first(list(self._spread.values()))
            yield
            for variable, total in self._totals():
                variable.assign(total)
        finally:
            self._spread = {}

    def _totals(self) -> list[tuple[Any, tf.Tensor]]:
        """Of the spread variables, with one collective for a whole step if possible."""
        variables = list(self._spread.values())
        done = list(map(writes, variables))
        if self._sums is None or self._sums[0] != done or None in done:
            self._sums = done, self._shard.device.all_reduce(variables)
        return list(zip(variables, self._sums[1], strict=True))

    def result(self, metric: Any, call: Call) -> Any:
        traced = not tf.executing_eagerly()
        if traced and self._shard.is_direct and is_builtin(type(metric).result):
            with keras.StatelessScope(self._totals()):
                result = tf.nest.map_structure(_read, call())
        else:
            with self._whole(metric):
                # The result may be a variable, which is about to be spread again.
                result = tf.nest.map_structure(_read, call())
        self._results += tf.nest.flatten(result)
        return result

    def is_result(self, x: Any) -> bool:
        return any(x is result for result in self._results)

    def update(self, metric: Any, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        """Stands in for `call`, the metric's update_state."""
        arguments = args, kwargs
        tensors = [x for x in tf.nest.flatten(arguments) if tf.is_tensor(x)]
        # Eagerly, some read the number of rows as one value.
        adds = not tf.executing_eagerly() and _adds(metric, *arguments)
        if tensors and self._shard.has_rows(tensors) and not adds:
            args, kwargs = self._shard.gather(arguments)
            with self._whole(metric):
                return call(*args, **kwargs)
        if type(metric).update_state is keras.metrics.Mean.update_state:
            args, kwargs = self._weigh_mean(metric, *args, **kwargs), {}
        self._keep_first(self._variables(metric, spread=False))
        result = call(*args, **kwargs)
        self._add_up(self._variables(metric, spread=False))
        return result

    def _weigh_mean(
        self, metric: Any, values: Any, sample_weight: Any = None
    ) -> tuple[Any, Any]:
        """A scalar is a mean over the replica's rows, and counts in proportion."""
        shard = self._shard
        if keras.ops.convert_to_tensor(values).shape.rank != 0:
            return values, sample_weight
        values = self._whole_scalar(values)
        # Keras weights each output's loss by the batch size, if that is static.
        if metric in getattr(self._model._compile_loss, "metrics", ()):
            sample_weight = shard.fraction * (shard.static_batch_size or 1)
        elif sample_weight is None:
            sample_weight = shard.fraction
        values, sample_weight = (
            shard.unless_empty(keras.ops.cast(x, metric.dtype))
            for x in (values, sample_weight)
        )
        return values, sample_weight

    @contextlib.contextmanager
    def _whole(self, metric: Any) -> Iterator[None]:
        variables = self._variables(metric, spread=True)
        self._add_up(variables)
        yield
        self._keep_first(variables)
        self._variables(metric, spread=False)  # Notes any new ones.

    def _variables(self, metric: Any, spread: bool) -> list[Any]:
        others = {id(v): v for v in metric.variables if id(v) not in self._spread}
        self._never_spread.update(others)
        return [v for v in metric.variables if (id(v) not in others) == spread]

    def _keep_first(self, variables: list[Any]) -> None:
        is_first = tf.equal(self._shard.device.device_ids, 0) if variables else None
        for v in variables:
            v.assign(tf.where(is_first, v.value, tf.zeros_like(v.value)))

    def _add_up(self, variables: list[Any]) -> None:
        totals = self._shard.device.all_reduce(variables)
        for variable, total in zip(variables, totals, strict=True):
            variable.assign(total)


def _read(x: Any) -> Any:
    return tf.convert_to_tensor(x) if isinstance(x, keras.Variable | tf.Variable) else x


def _adds(metric: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether the update is known to add one term per row to the state."""
    if not is_builtin(type(metric).update_state):
        return False
    if not isinstance(metric, keras.metrics.MeanMetricWrapper):
        return True
    y_pred = args[1] if len(args) > 1 else kwargs.get("y_pred")
    return is_rowwise(metric._fn, metric._fn_kwargs, y_pred)
