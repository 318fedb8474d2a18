"""Random numbers for a shard: its rows of what one device would draw."""

from __future__ import annotations

import contextlib
import functools
import inspect
import numbers
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf
from keras.src.backend.common import global_state
from tensorflow.python.saved_model import save_context

from pardev.tensorflow import _intercept, _ops
from pardev.tensorflow._shard import Shard, is_numeric
from pardev.tensorflow._types import Call, Device

_GLOBAL = "global_seed_generator"
_SAMPLERS = (
    *("categorical", "normal", "truncated_normal", "uniform"),
    *("stateless_binomial", "stateless_categorical", "stateless_gamma"),
    *("stateless_normal", "stateless_truncated_normal", "stateless_uniform"),
)

# Those made in a scope. A tf.function does not keep their variables alive.
_retired_generators: list[Any] = []


@functools.cache
def install() -> None:
    for name in _SAMPLERS:
        _intercept.function(tf.random, name, _sample)
    _intercept.function(tf.nn, "dropout", _sample)
    _intercept.function(tf.nn.experimental, "stateless_dropout", _dropout)


def _place(step: Any, shape: Any) -> tuple[int, tf.Tensor, tf.Tensor] | None:
    """The batch axis of `shape`, this replica's offset in it, and its whole size."""
    shard: Shard = step.shard
    if tf.executing_eagerly():
        if shard.graph is not None:  # An initializer.
            return None
    elif not step.reductions.is_own(shape):
        return None
    sizes = tf.broadcast_to(False, shape).shape
    axis = shard.batch_axis(sizes)
    if axis is None or (axis > 0 and sizes[0] == 1):  # All rows share that noise.
        return None
    begin, end, total = shard.bounds
    # A row may have been reshaped into several.
    factor = -(-shape[axis] // tf.maximum(end - begin, 1))
    return axis, begin * factor, total * factor


def _is_common(shard: Shard, drawn: tf.Tensor) -> bool:
    """Whether one draw serves all rows, and all replicas are sure to make it."""
    if not shard.is_direct or not drawn.shape.is_fully_defined():
        return False
    return not any(map(shard.is_row_count, drawn.shape))


def _to_shape(shape: Any) -> tf.Tensor:
    if isinstance(shape, list | tuple) and shape:
        return tf.stack([tf.cast(size, tf.int32) for size in shape])
    return tf.cast(tf.convert_to_tensor(shape, dtype_hint=tf.int32), tf.int32)


def _noise_shape(x: tf.Tensor, noise_shape: Any) -> tf.Tensor:
    if noise_shape is None:
        return tf.shape(x)
    if not tf.is_tensor(noise_shape):
        noise_shape = [
            tf.shape(x)[axis] if size is None else size
            for axis, size in enumerate(noise_shape)
        ]
    return _to_shape(noise_shape)


def _sample(step: Any, call: Call, /, *args: Any, **kwargs: Any) -> tf.Tensor:
    """Draws for the whole batch, with ones in place of others' parameters."""
    arguments = inspect.signature(call).bind(*args, **kwargs).arguments
    if "shape" in arguments:
        name, shape = "shape", _to_shape(arguments["shape"])
    elif "x" in arguments:
        arguments["x"] = tf.convert_to_tensor(arguments["x"])
        name = "noise_shape"
        shape = _noise_shape(arguments["x"], arguments.get(name))
    else:
        name, shape = "", tf.shape(arguments["logits"])
    place = _place(step, shape)
    if place is None:
        result = call(*args, **kwargs)
        is_stateful = not call.__name__.startswith("stateless")
        if is_stateful and name == "shape" and _is_common(step.shard, result):
            return step.shard.exchange(step.shard.device.broadcast, result)
        return result
    axis, begin, total = place
    own, before = tf.broadcast_to(False, shape).shape, (slice(None),) * axis
    for key, x in arguments.items():
        if key == name or not is_numeric(x) or x.shape.rank != own.rank:
            continue
        if key != "seed" and x.shape[axis] == own[axis]:
            paddings = [[0, 0]] * own.rank
            paddings[axis] = [begin, total - begin - shape[axis]]
            arguments[key] = tf.pad(x, paddings, constant_values=1)
    if name:
        sizes = tf.unstack(shape, own.rank)
        arguments[name] = tf.stack([*sizes[:axis], total, *sizes[axis + 1 :]])
    result = call(**arguments)[(*before, slice(begin, begin + shape[axis]))]
    if name == "shape":
        result.set_shape(own)
    return result


def _dropout(
    step: Any,
    call: Call,
    x: Any,
    rate: Any,
    seed: Any,
    rng_alg: Any = None,
    noise_shape: Any = None,
    name: str | None = None,
) -> tf.Tensor:
    """The commonest sampler draws only its own rows: Philox can skip ahead."""
    x = tf.convert_to_tensor(x)
    shape = _noise_shape(x, noise_shape)
    usual = rng_alg is None and isinstance(rate, numbers.Real) and 0 < float(rate) < 1
    place = _place(step, shape) if usual else None
    if place is None or place[0] != 0:
        return _sample(step, call, x, rate, seed, rng_alg, noise_shape, name)
    sizes = tf.cast(shape, tf.int64)
    first = tf.cast(place[1], tf.int64) * tf.reduce_prod(sizes[1:])
    per_counter = 2 if x.dtype == tf.float64 else 4
    key, counter = tf.raw_ops.StatelessRandomGetKeyCounter(seed=seed)
    counter = tf.bitcast(counter, tf.int64) + first // per_counter * [1, 0]
    skipped = first % per_counter
    noise = tf.raw_ops.StatelessRandomUniformV2(
        shape=[skipped + tf.reduce_prod(sizes)],
        key=key,
        counter=tf.bitcast(counter, tf.uint64),
        alg=tf.random.Algorithm.PHILOX.value,
        dtype=x.dtype,
    )
    kept = tf.reshape(noise[skipped:] >= rate, shape)
    result = tf.where(kept, x * (1 / (1 - rate)), tf.zeros((), x.dtype))
    if not tf.executing_eagerly():
        result.set_shape(x.shape)
    return result


class UnseededGenerator:
    """Takes the place of Keras's global seed generator in one model's steps.

    That one's state is ordinary, so it cannot be advanced by every replica.
    """

    def __init__(self, device: Device) -> None:
        self._device = device
        self._generator: Any = None
        self._global: Any = None

    @property
    def variables(self) -> list[Any]:
        return [self._generator.state] if self._generator else []

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        self._global = global_state.get_global_attribute(_GLOBAL)
        global_state.set_global_attribute(_GLOBAL, self)
        try:
            yield
        finally:
            global_state.set_global_attribute(_GLOBAL, self._global)

    def next(self, ordered: bool = True) -> tf.Tensor:
        if self._generator is None:
            together = _intercept.current.step is not None
            with tf.init_scope(), _intercept.using(None):
                with tf.device(None):
                    self._global = self._global or keras.random.SeedGenerator()
                    state = self._global.next(ordered)
                with tf.device(self._device.name):
                    self._generator = keras.random.SeedGenerator(0)
                    state = self._device.broadcast(state) if together else state
                    self._generator.state.assign(state)
        return self._generator.next(ordered)


def retire_parallel_generator() -> None:
    """At the end of a scope: a global generator made in it serves no other model."""
    generator = global_state.get_global_attribute(_GLOBAL)
    if isinstance(generator, keras.random.SeedGenerator) and (
        getattr(generator.state.value, "device", None) in _ops.groups
    ):
        _retired_generators.append(generator)
        global_state.set_global_attribute(_GLOBAL, None)


def next_seed(device: Device, draw: Call, *args: Any, **kwargs: Any) -> tf.Tensor:
    """A layer's seed, which differs per replica in the user's own training loop."""
    seed = draw(*args, **kwargs)
    if _intercept.current.step or _intercept.current.unsplit:
        return seed
    call = global_state.get_global_attribute("current_call_ctx")
    training = call is not None and call.get_value("training")
    if save_context.in_save_context() or not (training or _ops.in_scope(device.name)):
        return seed
    return device.replica_seed(seed)
