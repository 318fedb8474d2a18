"""Redoes the end of a traced loss, with its reductions over the whole batch.

A step's own arithmetic may end in a mean over its rows, a sum, or a function of
several of those. Only the graph tells which.
"""

from __future__ import annotations

import functools
import math
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import execute

from pardev.tensorflow._shard import Shard
from pardev.tensorflow._types import Nest

_SUMS = "Sum", "L2Loss"
_REDUCTIONS = *_SUMS, "Mean", "Max", "Min"
# The power of its first input by which an op's result grows.
_POWERS = {"Sqrt": 0.5, "Rsqrt": -0.5, "Square": 2.0, "Reciprocal": -1.0}
_POWERS |= dict.fromkeys(
    [
        *_REDUCTIONS,
        *("Abs", "Cast", "ExpandDims", "Identity", "Neg", "Prod", "Reshape"),
        *("Squeeze", "StopGradient"),
    ],
    1.0,
)
_ADDITIONS = "Add", "AddN", "AddV2", "Maximum", "Minimum", "Pack", "SelectV2", "Sub"


class Reductions:
    """Follows one replica's rows through the graphs of a step.

    Each tensor that depends on them has a degree: the power of their number by
    which it grows. That is 1 for a sum, 0 for a mean, and NaN if unknown.
    """

    def __init__(self, shard: Shard) -> None:
        self._shard = shard
        self.start()

    def start(self) -> None:
        # By id. The graphs, as keys of `_visited`, keep their tensors alive.
        self._degrees: dict[int, float] = {}
        self._visited: dict[Any, int] = {}
        self._marks: dict[int, tuple[Any, bool]] = {}

    def add_rows(self, rows: Nest) -> None:
        """Notes tensors that hold this replica's part of the batch."""
        for x in tf.nest.flatten(rows, expand_composites=True):
            if tf.is_symbolic_tensor(x):
                self._visited.setdefault(x.graph, 0)
                self._degrees[id(x)] = 0.0

    def mark(self, x: Any, final: bool) -> Any:
        """Notes that `x` is on the scale of one device. `final`: it has its value."""
        if isinstance(x, tf.Tensor):
            self._marks[id(x)] = x, final or self._marks.get(id(x), (x, False))[1]
            self._degrees[id(x)] = 0.0
        return x

    @property
    def has_marks(self) -> bool:
        return bool(self._marks)

    def is_marked(self, x: Any) -> bool:
        return id(x) in self._marks

    def is_own(self, x: Any) -> bool:
        """Whether a graph shows that `x` depends on this replica's rows."""
        return id(x) in self._degrees or self.degree(x) is not None

    def degree(self, x: Any) -> float | None:
        """None if `x` is eager, or does not depend on this replica's rows."""
        if not tf.is_symbolic_tensor(x):
            return None
        operations = x.graph.get_operations()
        for op in operations[self._visited.get(x.graph, 0) :]:
            for output in op.outputs:
                if (degree := self._degree_of(output)) is not None:
                    self._degrees.setdefault(id(output), degree)
        self._visited[x.graph] = len(operations)
        return self._degrees.get(id(x))

    def _degree_of(self, x: tf.Tensor) -> float | None:
        op, kind = x.op, x.op.type
        if kind == "Placeholder":  # Of a function that the step calls.
            inner = x.graph is not self._shard.graph
            return 0.0 if inner and _has_rows(x) else None
        if kind == "IdentityN":
            return self._degrees.get(id(op.inputs[x.value_index]))
        known = [self._degrees.get(id(y)) for y in op.inputs]
        if kind == "PardevCollective" or all(degree is None for degree in known):
            return None
        degrees, first = [degree or 0.0 for degree in known], op.inputs[0]
        if kind in _REDUCTIONS and not first.shape.is_fully_defined():
            if x.shape.is_fully_defined():
                return degrees[0] + (kind in _SUMS)
            axes = tf.get_static_value(op.inputs[1])
            return math.nan if axes is None or 0 in axes.flat else degrees[0]
        if kind == "MatMul" and x.shape.is_fully_defined():  # It may sum over rows.
            return sum(degrees) + (not first.shape.is_fully_defined())
        if kind in ("Shape", "Size"):
            return float(_has_rows(first))
        if kind in ("StridedSlice", "Unpack") and first.op.type == "Shape":
            index = x.value_index
            if kind == "StridedSlice":
                index = tf.get_static_value(op.inputs[1])
            return degrees[0] if index == 0 else 0.0
        if kind in ("Mul", "MulNoNan"):
            return degrees[0] + degrees[1]
        if kind in ("DivNoNan", "RealDiv"):
            return degrees[0] - degrees[1]
        if kind in _ADDITIONS:
            return max(degree for degree in known if degree is not None)
        return degrees[0] * _POWERS[kind] if kind in _POWERS else 0.0

    def whole(self, x: Any, share: float = 1.0) -> Any:
        """The value that `x` has for the whole batch, if its graph shows that.

        With `share`, for that part of the batch, if all parts were alike.
        """
        graph = tf.compat.v1.get_default_graph()
        # Not all replicas may take a branch, so it gets no collectives.
        if (
            self.degree(x) is None
            or x.graph is not graph
            or graph.is_control_flow_graph
        ):
            return x
        results: dict[tuple[int, float], tf.Tensor] = {}

        def redo(y: tf.Tensor, share: float) -> tf.Tensor:
            if (id(y), share) not in results:
                results[id(y), share] = redo_once(y, share)
            return results[id(y), share]

        def redo_once(y: tf.Tensor, share: float) -> tf.Tensor:
            if id(y) not in self._degrees:
                return y
            if self.is_marked(y) and share != 1:
                return redo(y, 1.0) * share
            if self._marks.get(id(y), (y, False))[1]:
                return y
            own = [z for z in y.op.inputs if id(z) in self._degrees]
            if not all(map(_is_summary, own)):
                return self._reduce(y, share)
            return _apply_again(y, [redo(z, share) for z in y.op.inputs])

        return redo(x, share) if _is_summary(x) else x

    def _reduce(self, x: tf.Tensor, share: float) -> tf.Tensor:
        """For the op that gets from the rows, or their number, to `x`."""
        kind, degree, shard = x.op.type, self._degrees[id(x)], self._shard

        def reduce(value: Any, op: str = "sum") -> Any:
            collective = functools.partial(shard.device.all_reduce, op=op)
            return shard.exchange(collective, value)

        if kind in ("Max", "Min") and degree == 0:
            return reduce(x, kind.lower())
        if kind in (*_SUMS, "Cast", "MatMul") and degree == 1:
            return reduce(x) * share
        if kind == "Mean" and degree == 0:
            count = tf.cast(tf.size(x.op.inputs[0]), tf.float64)
            part = tf.math.multiply_no_nan(tf.cast(x, tf.float64), count)
            return tf.cast(tf.math.divide_no_nan(*reduce([part, count])), x.dtype)
        return x


def _has_rows(x: tf.Tensor) -> bool:
    return bool(x.shape.rank) and x.shape[0] is None


def _is_summary(x: tf.Tensor) -> bool:
    """Whether `x` can be worked out from reductions: it has no rows, nor counts any."""
    is_value = x.dtype.is_floating or x.dtype.is_bool
    return bool(is_value and x.shape.is_fully_defined())


def _apply_again(x: tf.Tensor, inputs: list[tf.Tensor]) -> tf.Tensor:
    """Runs the op that made `x` on other inputs, if it is a plain function of them."""
    op = x.op
    if (
        all(new is old for new, old in zip(inputs, op.inputs, strict=True))
        or op.op_def.is_stateful
        or op.type == "IdentityN"  # A custom gradient.
        or any("func" in attribute.type for attribute in op.op_def.attr)
    ):
        return x
    attributes = dict(op.node_def.attr)
    outputs = op.graph.create_op(op.type, inputs, attrs=attributes).outputs
    values = [item for name in attributes for item in (name, op.get_attr(name))]
    execute.record_gradient(op.type, inputs, tuple(values), outputs)
    return outputs[x.value_index]
