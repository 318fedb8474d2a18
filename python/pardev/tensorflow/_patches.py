"""Wrappers around the parts of TensorFlow's Python that misjudge the device.

Each passes anything that is not pardev's to the original, unchanged.

Uneven shapes. A gradient tape aborts the process on a dimension of -1, so the
device never tells TensorFlow that. It gives a mark instead: a huge size that
numbers the components' true shapes. Python sees None in its place, and the ones
and zeros that a tape makes from a marked shape get the true shapes.
"""

from __future__ import annotations

import collections
import contextlib
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python import pywrap_tfe
from tensorflow.python.data.ops import iterator_ops
from tensorflow.python.eager import backprop, context, core
from tensorflow.python.framework import ops, tensor_util
from tensorflow.python.ops import array_ops, gradients_util

from pardev.tensorflow import _adapter, _ops

Original = Callable[..., Any]

_FIRST_MARK = _adapter.FIRST_UNEVEN_MARK
_DIFFER = "cannot be read as one value"


def _shape_tuple(original: Original) -> Original:
    def shape_tuple(tensor: tf.Tensor) -> Any:
        shape = original(tensor)
        for size in shape:
            if size and size >= _FIRST_MARK:
                device, shapes = _adapter.uneven_shapes(size) or (None, [])
                if device == tensor.device:
                    return tuple(
                        sizes[0] if len(set(sizes)) == 1 else None
                        for sizes in zip(*shapes, strict=True)
                    )
        return shape

    return shape_tuple


def _fast_fill(original: Original) -> Original:
    def fast_fill(value: object, shape: Sequence[int], dtype: tf.DType) -> Any:
        uneven = None
        if isinstance(shape, tuple) and shape:
            uneven = _adapter.uneven_shapes(max(shape))
        if uneven is None:
            return original(value, shape, dtype)
        device, shapes = uneven
        group = _ops.groups[device]
        with group.scope():
            index = group.ids - group.registration.first_rank
            own = tf.gather(tf.constant(shapes, tf.int64), index)
            return tf.fill(own, tf.constant(value, dtype))

    return fast_fill


def _size_internal(original: Original) -> Original:
    """tf.size multiplies out an eager tensor's shape, which may hold None."""

    def size_internal(
        input: object,
        name: str | None = None,
        optimize: bool = True,
        out_type: tf.DType = tf.int32,
    ) -> Any:
        if isinstance(input, ops.EagerTensor) and None in input._shape_tuple():
            return tf.raw_ops.Size(input=input, out_type=out_type, name=name)
        return original(input, name, optimize, out_type)

    return size_internal


def _shape_slice(original: Original) -> Original:
    """The gradient of tf.concat reads its inputs' sizes without _shape_tuple."""

    def shape_slice(tensors: Sequence[tf.Tensor], axis: int) -> Any:
        if all(tensor._shape_tuple()[axis] is not None for tensor in tensors):
            return original(tensors, axis)
        return tf.stack([tf.shape(tensor)[axis] for tensor in tensors])

    return shape_slice


def _constant_value_as_shape(original: Original) -> Original:
    """A SparseTensor reads its dense_shape, in which the components may differ."""

    def as_shape(tensor: tf.Tensor) -> Any:
        if not isinstance(tensor, ops.EagerTensor) or tensor.device not in _ops.groups:
            return original(tensor)
        group = _ops.groups[tensor.device]
        shapes = map(as_shape, group.unpack(tensor, group.components))
        return functools.reduce(tf.TensorShape.most_specific_compatible_shape, shapes)

    return as_shape


def _format(original: Original) -> Original:
    """A custom device's tensor is formatted as its summary, not as a number."""

    def format_tensor(tensor: tf.Tensor, spec: str) -> Any:
        if tensor.device in _ops.groups and tensor.dtype.is_numpy_compatible:
            try:
                return format(tensor.numpy(), spec)
            except tf.errors.UnimplementedError:
                with contextlib.suppress(ValueError):  # The spec is for a number.
                    return original(tensor, spec)
                raise
        return original(tensor, spec)

    return format_tensor


def _ones_rank_cache(original: Original) -> Original:
    """A sum's gradient caches a constant, whichever device that was made on."""
    caches: dict[str, object] = collections.defaultdict(context._EagerTensorCache)

    def ones_rank_cache(eager: context.Context) -> Any:
        device = eager.device_name
        return caches[device] if device in _ops.groups else original(eager)

    return ones_rank_cache


def _update_server_def(original: Original) -> Original:
    """Gives a worker that replaces another the device's own tensor."""

    def update_server_def(*args: object, **kwargs: object) -> None:
        original(*args, **kwargs)
        for group in _ops.groups.values():
            group.renew_ids()

    return update_server_def


def _is_custom_device(original: Original) -> Original:
    """Has the host write and read a checkpoint, once, and not each replica."""
    return lambda name: name not in _ops.groups and original(name)


def _raising_interrupts(original: Original) -> Original:
    """Raises what a signal handler raised, not the error of the op it stopped."""

    def call(*args: object) -> Any:
        try:
            return original(*args)
        except tf.errors.CancelledError:
            _adapter.raise_interrupt()
            raise

    return call


def _status_to_exception(original: Original) -> Original:
    """The same for the ops that TensorFlow runs by its fast path."""

    def status_to_exception(status: Any) -> Any:
        if status.code == tf.errors.CANCELLED:
            _adapter.raise_interrupt()
        if status.code == tf.errors.UNIMPLEMENTED and _DIFFER in status.message:
            return _ops.ComponentsDifferError(None, None, status.message)
        return original(status)

    return status_to_exception


def _next_internal(original: Original) -> Original:
    """One replica's end of input would pass for that of all."""

    def next_internal(iterator: Any) -> Any:
        group = None
        if tf.executing_eagerly():
            group = _ops.groups.get(iterator._iterator_resource.device)
        if group is None:
            return original(iterator)
        with group.scope():
            element = iterator.get_next_as_optional()
            found = [bool(x.numpy()) for x in group.replicas(element.has_value())]
            if all(found):
                return element.get_value()
        if not any(found):
            raise tf.errors.OutOfRangeError(None, None, "End of sequence")
        raise group.uneven_datasets_error(found)

    return next_internal


def _gradients_helper(original: Original) -> Original:
    """Orders the collectives in the backward pass of a tf.function.

    For a tape outside the function, TensorFlow builds that pass without its
    automatic control dependencies, so each replica could pick another order.
    """

    def gradients_helper(*args: object, **kwargs: object) -> Any:
        gradients = original(*args, **kwargs)
        graph = ops.get_default_graph()
        if graph.building_function and not graph._add_control_dependencies:
            users = (
                op
                for op in graph.get_operations()
                if op._is_stateful and any(map(_ops.is_token, op.inputs))
            )
            for earlier, later in itertools.pairwise(users):
                later._add_control_input(earlier)
        return gradients

    return gradients_helper


@functools.cache
def install() -> None:
    for owner, name, wrap in (
        (ops.EagerTensor, "_shape_tuple", _shape_tuple),
        (backprop, "_fast_fill", _fast_fill),
        (array_ops, "size_internal", _size_internal),
        (pywrap_tfe, "TFE_Py_TensorShapeSlice", _shape_slice),
        (tensor_util, "constant_value_as_shape", _constant_value_as_shape),
        (ops.EagerTensor, "__format__", _format),
        (context.Context, "ones_rank_cache", _ones_rank_cache),
        (context.Context, "update_server_def", _update_server_def),
        (context, "is_custom_device", _is_custom_device),
        (pywrap_tfe, "TFE_Py_Execute", _raising_interrupts),
        (core, "_status_to_exception", _status_to_exception),
        (iterator_ops.OwnedIterator, "_next_internal", _next_internal),
        (gradients_util, "_GradientsHelper", _gradients_helper),
    ):
        setattr(owner, name, wrap(getattr(owner, name)))
