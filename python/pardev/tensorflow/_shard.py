"""One replica's rows of a batch, and the ways from them to the whole batch."""

from __future__ import annotations

import functools
import inspect
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import record

from pardev.tensorflow import _rows
from pardev.tensorflow._types import Call, Device, Nest


def is_numeric(x: object) -> bool:
    """Whether a collective takes `x`."""
    return isinstance(x, tf.Tensor) and bool(
        x.dtype.is_floating or x.dtype.is_integer or x.dtype.is_bool
    )


def is_builtin(definition: Any) -> bool:
    """Whether a class or a function is Keras's own."""
    return str(definition.__module__).startswith("keras.")


def is_rowwise(function: Any, options: dict[str, Any], y_pred: Any) -> bool:
    """Whether a loss or metric function is known to take each row by itself."""
    if not inspect.isfunction(function) or not is_builtin(function):
        return False
    name, rank = function.__name__, len(getattr(y_pred, "shape", None) or ())
    axis = options.get("axis", None if name in ("dice", "tversky") else -1)
    if name == "circle" or axis is None or rank < 2:
        return False
    return all(index % rank for index in tf.nest.flatten(axis))


def current_graph() -> Any:
    """The function being traced, even in a loop or a branch. None if eager."""
    if tf.executing_eagerly():
        return None
    graph = tf.compat.v1.get_default_graph()
    while getattr(graph, "is_control_flow_graph", False):
        graph = graph.outer_graph
    return graph


def writes(variable: Any) -> list[tf.Operation] | None:
    """The ops so far that may write a Keras variable. None if eager."""
    graph = current_graph()
    if graph is None:
        return None
    users = graph.capture(variable.value.handle).consumers()
    return [op for op in users if op.type not in ("ReadVariableOp", "ResourceGather")]


@functools.cache
def _saved_bounds(device: str) -> tf.Variable:
    """For a tf.function that a step calls, since its trace outlives that step."""
    with tf.device(device):
        return tf.Variable([0, 0, 0], trainable=False, dtype=tf.int64)


class Shard:
    """The rows of the current step.

    Each replica's loss stands for the whole batch's, and the gradients are then
    weighted by `fraction`. That is exact for a mean over rows, and for any
    function of what `gather` or `exchange` returns.
    """

    def __init__(self, device: Device) -> None:
        self.device = device
        self.graph: Any = None
        self.static_batch_size: int | None = None
        # Whether the loss of the current backward pass has its weight already.
        self.weighted = False
        self._static_rows: int | None = None
        self._saved = _saved_bounds(device.name)

    def take(self, batch: Nest) -> Nest:
        """Starts a step, and returns this replica's rows."""
        _rows.check(batch)
        batch = _map(_rows.to_tensor, batch)
        whole = next(x for x in tf.nest.flatten(batch) if x is not None)
        total = _rows.count(whole)
        self.graph, self.weighted = current_graph(), False
        rank = self.device.device_ids
        if self.graph is not None:
            # A process's only rank would be a constant, and its rows' number static.
            rank = tf.raw_ops.PlaceholderWithDefault(input=rank, shape=[])
        begin, end = _rows.bounds(total, rank, self.device.global_size)
        self._bounds = begin, end, total
        self._fraction = _fraction(begin, end, total)
        self._saved.assign(tf.cast(self._bounds, tf.int64), read_value=False)
        data = self.own(batch)
        own = next(x for x in tf.nest.flatten(data) if x is not None)
        self.static_batch_size, self._static_rows = whole.shape[0], own.shape[0]
        return data

    @property
    def bounds(self) -> tuple[tf.Tensor, ...]:
        """This replica's first row, the one after its last, and the batch's size."""
        if current_graph() is self.graph:
            return self._bounds
        return tuple(tf.unstack(tf.cast(self._saved, tf.int32)))

    @property
    def fraction(self) -> tf.Tensor:
        """This replica's part of the rows."""
        return (
            self._fraction if current_graph() is self.graph else _fraction(*self.bounds)
        )

    @property
    def is_direct(self) -> bool:
        """Whether ops go to the step itself, not to a branch, loop or function."""
        eager = tf.executing_eagerly()
        return self.graph is (None if eager else tf.compat.v1.get_default_graph())

    @property
    def may_be_empty(self) -> bool:
        rows = self.static_batch_size if current_graph() is self.graph else None
        return rows is None or rows < self.device.global_size

    def is_row_count(self, size: int | None) -> bool:
        """Whether a dimension's static size is that of the batch axis."""
        return size in (None, self._static_rows)

    def batch_axis(self, shape: tf.TensorShape) -> int | None:
        """The first axis, or else an unknown one, as when time comes before rows."""
        if not shape.rank:
            return None
        if self.is_row_count(shape[0]):
            return 0
        return shape.as_list().index(None) if None in shape.as_list() else None

    def has_rows(self, x: Nest) -> bool:
        """Whether `x` holds only numeric tensors with a batch axis."""
        leaves = [leaf for leaf in tf.nest.flatten(x) if leaf is not None]
        return all(
            is_numeric(leaf) and leaf.shape.rank and self.is_row_count(leaf.shape[0])
            for leaf in leaves
        )

    def unless_empty(self, x: tf.Tensor) -> tf.Tensor:
        """Zero on a replica without rows, where a mean is NaN."""
        return tf.where(self.fraction > 0, x, tf.zeros_like(x))

    def own(self, whole: Nest) -> Nest:
        """This replica's rows of each tensor, with Keras's masks and logits."""
        begin, end, _ = self.bounds
        return _map_attached(lambda x: _rows.between(x, begin, end), whole)

    def gather(self, x: Nest, alike: bool = True) -> Nest:
        """All replicas' rows of each tensor, with Keras's masks and logits.

        `alike`: all replicas go on to work out the same function of the result,
        so the backward pass needs no collective.
        """

        def gather_one(x: Any) -> Any:
            if not is_numeric(x) or x.shape.rank == 0:
                return x
            if not alike:
                return self.exchange(self.device.all_gather, x)
            rows = tf.shape(x)[0]
            whole, sizes = self.device.all_gather([tf.stop_gradient(x), rows])
            if not x.dtype.is_floating:
                return whole
            begin = tf.reduce_sum(sizes[: self.device.device_ids])
            return self._connect(x, whole, begin, begin + rows)

        return _map_attached(gather_one, x)

    def _connect(
        self, own: tf.Tensor, whole: tf.Tensor, begin: tf.Tensor, end: tf.Tensor
    ) -> tf.Tensor:
        """Gives `own` its rows of the gradient, undoing the weight to come."""
        fraction = tf.cast(self.fraction, own.dtype)

        def backward(gradient: tf.Tensor) -> tf.Tensor:
            rows = tf.convert_to_tensor(gradient)[begin:end]
            return tf.math.divide_no_nan(rows, fraction)

        return tf.custom_gradient(lambda _: (tf.identity(whole), backward))(own)

    def exchange(self, collective: Call, x: Nest) -> Nest:
        """Runs a collective whose gradient is that of the weighted losses."""
        if not record.could_possibly_record() and current_graph() is self.graph:
            return collective(x)
        fraction = self.fraction

        def scale_gradient(divide: bool, value: Any) -> Any:
            if not (isinstance(value, tf.Tensor) and value.dtype.is_floating):
                return value

            def backward(gradient: tf.Tensor) -> tf.Tensor:
                gradient = tf.convert_to_tensor(gradient)
                if not self.weighted:
                    operation = tf.math.divide_no_nan if divide else _times
                    gradient = operation(gradient, tf.cast(fraction, value.dtype))
                # A second derivative passes the collective the other way.
                return scale_gradient(not divide, gradient)

            return tf.custom_gradient(lambda y: (tf.identity(y), backward))(value)

        x = _map(functools.partial(scale_gradient, True), x)
        return _map(functools.partial(scale_gradient, False), collective(x))

    def mean(self, values: list[Any], weighted: bool = False) -> list[Any]:
        """Weights by `fraction`, unless that is done, and sums over the replicas.

        Sparse gradients stay so, since optimizers treat them differently.
        """

        @functools.cache
        def weight(dtype: tf.DType) -> tf.Tensor:
            return tf.cast(tf.sign(self.fraction) if weighted else self.fraction, dtype)

        def weigh(x: Any) -> Any:
            if x is None:
                return None
            if isinstance(x, tf.IndexedSlices):
                rows = self.device.all_gather([weigh(x.values), x.indices])
                return tf.IndexedSlices(*rows, x.dense_shape)
            x = tf.convert_to_tensor(x)
            if self.may_be_empty:
                return _times(x, weight(x.dtype))
            return x if weighted else x * weight(x.dtype)

        parts = list(map(weigh, values))
        sums = self.device.all_reduce(
            [None if isinstance(x, tf.IndexedSlices) else x for x in parts]
        )
        return [x if s is None else s for x, s in zip(parts, sums, strict=True)]


def _times(x: tf.Tensor, weight: tf.Tensor) -> tf.Tensor:
    """Zero for a weight of zero, even if `x` is NaN."""
    return tf.raw_ops.MulNoNan(x=x, y=weight)


def _fraction(begin: tf.Tensor, end: tf.Tensor, total: tf.Tensor) -> tf.Tensor:
    rows, total = (tf.cast(x, tf.float64) for x in (end - begin, total))
    return tf.math.divide_no_nan(rows, total)


def _map(function: Call, x: Nest) -> Nest:
    return tf.nest.map_structure(lambda y: None if y is None else function(y), x)


def _map_attached(function: Call, x: Nest) -> Nest:
    def apply(tensor: Any) -> Any:
        result = function(tensor)
        for name in "_keras_mask", "_keras_logits":
            attached = getattr(tensor, name, None)
            if attached is not None and result is not tensor:
                setattr(result, name, apply(attached))
        return result

    return _map(apply, x)
