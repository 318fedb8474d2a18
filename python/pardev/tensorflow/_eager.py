"""Public functions of TensorFlow that eagerly assume one value, or one device."""

from __future__ import annotations

import functools
import itertools
from typing import Any

import tensorflow as tf

from pardev.tensorflow import _ops
from pardev.tensorflow._types import Call, Nest

_queue_numbers = itertools.count()


def _group_of(x: Nest) -> _ops.Group | None:
    """The device that an eager op on `x` runs on, if it is parallel."""
    names = [getattr(leaf, "device", None) for leaf in tf.nest.flatten(x)]
    return next((_ops.groups[n] for n in names if n in _ops.groups), None)


def _asserting_per_replica(original: Call) -> Call:
    @functools.wraps(original)
    def check(*args: Any, **kwargs: Any) -> Any:
        try:
            return original(*args, **kwargs)
        except _ops.ComponentsDifferError:
            group = _group_of((args, kwargs))
            if group is None:
                raise
        leaves = [
            group.replicas(leaf)
            if _group_of(leaf) is group
            else [leaf] * group.registration.size
            for leaf in tf.nest.flatten((args, kwargs))
        ]
        first = group.registration.first_rank
        for rank, own in enumerate(zip(*leaves, strict=True), first):
            own_args, own_kwargs = tf.nest.pack_sequence_as((args, kwargs), own)
            try:
                with tf.device(None):
                    original(*own_args, **own_kwargs)
            except tf.errors.InvalidArgumentError as error:
                message = f"rank {rank}: {error.message}"
                raise tf.errors.InvalidArgumentError(None, None, message) from None
        return None

    return check


def _embedding_lookup(original: Call) -> Call:
    """TensorFlow would move the lookup to an ordinary table's own device."""

    @functools.wraps(original)
    def lookup(params: Any, ids: Any, *args: Any, **kwargs: Any) -> Any:
        group = _group_of(ids) if tf.executing_eagerly() else None
        if group is not None and _group_of(params) is None:
            with group.scope():  # Which mirrors the table, without a copy.
                params = tf.nest.map_structure(tf.identity, params)
        return original(params, ids, *args, **kwargs)

    return lookup


def _fifo_queue(original: Call) -> Call:
    """Unlike the other queues, this one leaves the scope to go to the CPU."""

    @functools.wraps(original)
    def initialize(queue: Any, capacity: int, *args: Any, **kwargs: Any) -> None:
        original(queue, capacity, *args, **kwargs)
        shared_name = args[3] if len(args) > 3 else kwargs.get("shared_name")
        if shared_name or not _ops.in_scope():
            return
        with tf.init_scope():
            handle = tf.raw_ops.FIFOQueueV2(
                component_types=queue.dtypes,
                shapes=queue.shapes
                if all(s.rank is not None for s in queue.shapes)
                else [],
                capacity=capacity,
                shared_name=f"pardev_queue_{next(_queue_numbers)}",
            )
        tf.queue.QueueBase.__init__(
            queue, queue.dtypes, queue.shapes, queue.names, handle
        )

    return initialize


def _jacobian(original: Call) -> Call:
    @functools.wraps(original)
    def jacobian(tape: Any, target: Any, *args: Any, **kwargs: Any) -> Any:
        tensors = tf.nest.flatten((target, args, kwargs))
        if tf.executing_eagerly() and any(
            _group_of(x) and None in x.shape.as_list() for x in tensors
        ):
            raise NotImplementedError(
                f"{original.__name__} cannot take shards of different sizes eagerly, "
                "since TensorFlow cannot capture them; use a tf.function that takes "
                "the shards as arguments"
            )
        return original(tape, target, *args, **kwargs)

    return jacobian


@functools.cache
def install() -> None:
    wrappers: list[tuple[object, str, Call]] = [
        (tf.nn, "embedding_lookup", _embedding_lookup),
        (tf.queue.FIFOQueue, "__init__", _fifo_queue),
        (tf.GradientTape, "jacobian", _jacobian),
        (tf.GradientTape, "batch_jacobian", _jacobian),
    ]
    wrappers += [
        (module, name, _asserting_per_replica)
        for module in (tf, tf.debugging)
        for name in dir(module)
        if name.lower().startswith("assert")
    ]
    for owner, name, wrap in wrappers:
        setattr(owner, name, wrap(getattr(owner, name)))
