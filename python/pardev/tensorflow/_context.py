"""The replica context and the strategy that tf.distribute reports in a step."""

from __future__ import annotations

import sys
from typing import Any

import tensorflow as tf

from pardev.tensorflow import _intercept
from pardev.tensorflow._types import Call, Nest


def _replicas(step: Any) -> int:
    """num_replicas_in_sync, for the code that asked for it.

    Keras divides its losses by that, which is wrong for uneven shards, so it is
    told 1.
    """
    if sys._getframe(2).f_globals.get("__name__", "").startswith("keras."):
        return 1
    step.gradients.note_division()
    return int(step.shard.device.global_size)


def _reduce(step: Any, op: Any, value: Nest) -> Nest:
    name = str(getattr(op, "value", op)).lower()
    if name not in ("sum", "mean"):
        raise ValueError(f"the reduction is {op!r}, not SUM or MEAN")
    return step.collective("all_reduce", value, name, in_a_strategy=True)


def _gather(step: Any, value: Nest, axis: int) -> Nest:
    def swap(x: Any) -> tf.Tensor:
        return tf.experimental.numpy.swapaxes(x, 0, axis) if axis else x

    rows = step.shard.device.all_gather(tf.nest.map_structure(swap, value))
    return tf.nest.map_structure(swap, rows)


class ReplicaContext(tf.distribute.ReplicaContext):  # type: ignore[misc]
    """One trace serves all replicas, so `merge_call` only changes the context."""

    def __init__(self, step: Any) -> None:
        self._step = step
        super().__init__(_Strategy(step), step.shard.device.device_ids)

    @property
    def num_replicas_in_sync(self) -> int:
        return _replicas(self._step)

    def all_reduce(self, reduce_op: Any, value: Nest, options: Any = None) -> Nest:
        return _reduce(self._step, reduce_op, value)

    def all_gather(self, value: Nest, axis: int, options: Any = None) -> Nest:
        return _gather(self._step, value, axis)


class _Strategy(tf.distribute.Strategy):  # type: ignore[misc]
    def __init__(self, step: Any) -> None:
        self._step = step
        super().__init__(_Extended(self, step))

    @property
    def num_replicas_in_sync(self) -> int:
        return _replicas(self._step)


class _Extended(tf.distribute.StrategyExtended):  # type: ignore[misc]
    """What TensorFlow asks of a strategy's author."""

    # Keeps a function's traces within steps apart from the others.
    _retrace_functions_for_each_device = True

    def __init__(self, strategy: _Strategy, step: Any) -> None:
        super().__init__(strategy)
        self._step = step

    def value_container(self, value: Any) -> Any:
        return value

    def _get_local_replica_id(self, replica_id: tf.Tensor) -> tf.Tensor:
        return replica_id

    def _use_merge_call(self) -> bool:
        return False

    def _in_multi_worker_mode(self) -> bool:
        return False

    def _create_variable(self, next_creator: Call, **kwargs: Any) -> Any:
        return next_creator(**kwargs)

    def _call_for_each_replica(self, fn: Call, args: Any, kwargs: Any) -> Any:
        with _intercept.using(self._step):
            return fn(*args, **kwargs)

    def _local_results(self, value: Nest) -> tuple[Nest]:
        return (value,)

    def _reduce_to(self, op: Any, value: Nest, destinations: Any, options: Any) -> Nest:
        return _reduce(self._step, op, value)

    def _gather_to_implementation(
        self, value: Nest, destinations: Any, axis: int, options: Any
    ) -> Nest:
        return _gather(self._step, value, axis)

    def _update(self, var: Any, fn: Call, args: Any, kwargs: Any, group: bool) -> Any:
        result = fn(var, *args, **kwargs)
        return result if group else tf.nest.map_structure(self._local_results, result)
