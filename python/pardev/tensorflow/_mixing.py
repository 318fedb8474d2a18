"""Finds where a traced step lets one row's result depend on the other rows.

A replica would use only its own. The batch axis is the one of unknown size.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from pardev.tensorflow._reductions import Reductions
from pardev.tensorflow._types import Nest

# By broadcasting or a product, these can pair every row with every other.
_PAIRING = (
    *("AddV2", "BatchMatMulV2", "Einsum", "Equal", "MatMul", "Mul"),
    *("SquaredDifference", "Sub"),
)


class Mixing:
    def __init__(self, reductions: Reductions) -> None:
        self._reductions = reductions
        self.start(None)

    def start(self, graph: Any) -> None:
        """`graph` is the step's, or None if that runs eagerly."""
        self._graph = graph
        self._visited = 0
        # By a tensor's id, the op that made it a summary of rows, or mixed rows.
        self._summaries: dict[int, tf.Operation] = {}
        self._mixed: dict[int, tf.Operation] = {}

    def find(self, values: Nest) -> tf.Operation | None:
        self._scan(blame=True)
        keys = map(id, tf.nest.flatten(values))
        return next((self._mixed[key] for key in keys if key in self._mixed), None)

    def refuse(self, values: Nest) -> None:
        if op := self.find(values):
            raise ValueError(
                f"{op.name} ({op.type}) combines the rows of a batch, but a replica "
                "has only some; give it tf.distribute.get_replica_context()"
                ".all_gather(x, axis=0), or take statistics with keras.ops.moments"
            )

    @contextlib.contextmanager
    def excused(self) -> Iterator[None]:
        """For ops that are right on a shard, such as those of a backward pass."""
        self._scan(blame=True)
        yield
        self._scan(blame=False)

    def _scan(self, blame: bool) -> None:
        operations = self._graph.get_operations() if self._graph else []
        for op in operations[self._visited :]:
            keys = [id(x) for x in op.inputs]
            mixed = next((self._mixed[k] for k in keys if k in self._mixed), None)
            for output in op.outputs:
                if cause := mixed or (self._cause(output) if blame else None):
                    self._mixed[id(output)] = cause
        self._visited = len(operations)

    def _cause(self, x: tf.Tensor) -> tf.Operation | None:
        op = x.op
        if op.type == "PardevCollective" or x.shape.rank is None:
            return None
        # These have many outputs, each of which depends on only some inputs.
        if op.type == "IdentityN":
            inputs = [op.inputs[x.value_index]]
        elif any("func" in attribute.type for attribute in op.op_def.attr):
            return None
        else:
            inputs = list(op.inputs)
        rows = [y for y in inputs if _unknowns(y) and self._reductions.is_own(y)]
        summaries = [self._summaries[id(y)] for y in inputs if id(y) in self._summaries]
        if not _unknowns(x):
            floats = any(y.dtype.is_floating for y in rows)
            if x.dtype.is_floating and (summaries or floats):
                self._summaries[id(x)] = summaries[0] if summaries else op
            return None
        if summaries:
            return summaries[0]
        pairs = op.type in _PAIRING and [*map(_unknowns, rows)] == [1, 1]
        return op if pairs and _unknowns(x) == 2 else None


def _unknowns(x: tf.Tensor) -> int:
    return 0 if x.shape.rank is None else int(x.shape.as_list().count(None))
