"""Gives a step the gradients of the whole batch, however it has scaled its loss.

The loss may be a mean over the replica's rows. Or it may be a share, as for
MirroredStrategy, so that all replicas' add up to the whole: a sum over rows, or a
mean divided by num_replicas_in_sync.
"""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from pardev.tensorflow._reductions import Reductions
from pardev.tensorflow._shard import Shard
from pardev.tensorflow._types import Call, Nest


class _Known(NamedTuple):
    """A loss that the step has differentiated, or a gradient that it has got."""

    given: Any  # Keeps its id from being used again.
    whole: Any
    is_share: bool
    # Keras's and tf.nn's losses are shares under a strategy, but not here.
    is_share_in_a_strategy: bool


class Gradients:
    """A method with `call` stands in for that, its namesake."""

    def __init__(self, shard: Shard, reductions: Reductions) -> None:
        self._shard = shard
        self._reductions = reductions
        # These last, since a tf.function that a step calls is traced only once.
        self.optimizers: dict[int, Any] = {}
        self._divides = False
        self.start()

    def start(self) -> None:
        self._asked = self._summed = False
        self._layers = 0
        self._losses: dict[int, _Known] = {}
        self._gradients: dict[int, _Known] = {}

    @contextlib.contextmanager
    def in_layer(self) -> Iterator[None]:
        self._layers += 1
        try:
            yield
        finally:
            self._layers -= 1

    def note_division(self) -> None:
        """The step has asked for the number of replicas. A layer has other uses."""
        self._asked |= not self._layers

    def whole(self, x: Any) -> Any:
        """The whole batch's value of a scalar that the step logs."""
        known = self._losses.get(id(x))
        return known.whole if known else self._reductions.whole(x)

    def total(self, x: Any, in_a_strategy: bool) -> Any:
        """If the step takes `x` for a share, the sum of all, which is known."""
        known = self._losses.get(id(x))
        value = known.whole if known else x
        known = known or self._origin(x)
        if known and (
            known.is_share_in_a_strategy if in_a_strategy else known.is_share
        ):
            return value
        return None

    def _origin(self, x: Any) -> _Known | None:
        """A gradient from which `x` was worked out, with no use of any rows."""
        pending, seen = [x], set()
        while pending and self._gradients:
            y = pending.pop()
            if id(y) in self._gradients:
                return self._gradients[id(y)]
            if id(y) not in seen and tf.is_symbolic_tensor(y):
                seen.add(id(y))
                if y.op.type != "PardevCollective" and not self._reductions.is_own(y):
                    pending += y.op.inputs
        return None

    def gradient(
        self, tape: Any, call: Call, target: Any, sources: Nest, *args: Any, **kw: Any
    ) -> Nest:
        shard = self._shard
        of_weights = all(
            isinstance(source, tf.Variable | keras.Variable)
            for source in tf.nest.flatten(sources)
        )
        if tape._tape is None or not (of_weights or shard.has_rows(sources)):
            return call(target, sources, *args, **kw)
        seeded = kw.get("output_gradients", args[0] if args else None) is not None
        weighted = not of_weights and shard.has_rows(target)
        together, known = _all_replicas_come_here(), _Known(None, None, False, False)
        if isinstance(target, tf.Tensor) and not (weighted or seeded):
            with contextlib.nullcontext() if tape._recording else tape:
                known = self._understand(target, together)
                weighted = together
                weight = tf.cast(shard.fraction, target.dtype) if together else 1.0
                target = known.whole * weight
        shard.weighted = weighted
        gradients = call(target, sources, *args, **kw)
        shard.weighted = False
        if not (of_weights and together):
            return gradients
        wholes = shard.mean(tf.nest.flatten(gradients), weighted)
        for x in wholes:
            if x is not None:
                self._gradients[id(x)] = known._replace(given=x, whole=x)
        return tf.nest.pack_sequence_as(gradients, wholes)

    def _understand(self, target: tf.Tensor, together: bool) -> _Known:
        """The whole batch's loss; unless `together`, as these rows suggest it."""
        shard, reductions = self._shard, self._reductions
        self._divides |= self._asked
        is_marked = reductions.is_marked(target)
        divided = self._divides and not is_marked
        if tf.executing_eagerly() and divided:
            raise ValueError(
                "this step asks for num_replicas_in_sync, and run_eagerly=True hides "
                "what it does with it; use run_eagerly=False, or scale the loss with "
                "tf.nn.compute_average_loss and tf.nn.scale_regularization_loss"
            )
        if tf.executing_eagerly() and not (is_marked or self._summed):
            warnings.warn(
                "with run_eagerly=True, a loss that a step works out itself is taken "
                "for a mean over rows; for any other, use run_eagerly=False",
                stacklevel=6,
            )
        loss = tf.reduce_sum(target) if target.shape.rank else target
        is_sum = reductions.degree(loss) == 1
        replicas = shard.device.global_size if divided else 1
        if together:
            loss = reductions.whole(loss, 1 / replicas) * replicas
        elif is_sum:
            loss = tf.math.divide_no_nan(loss, tf.cast(shard.fraction, loss.dtype))
        else:
            loss *= replicas
        is_share = divided or is_sum or self._summed
        known = _Known(target, loss, is_share, is_share or reductions.has_marks)
        if together and not target.shape.rank:
            self._losses[id(target)] = known
        return known

    def scale_loss(self, optimizer: Any, call: Call, loss: Any) -> Any:
        scaled = call(loss)
        is_marked = self._reductions.is_marked(loss)
        return self._reductions.mark(scaled, final=False) if is_marked else scaled

    def apply(
        self, optimizer: Any, call: Call, grads: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """Averages what does not come straight from a tape, in case it differs."""
        self.optimizers[id(optimizer)] = optimizer
        grads = list(grads)
        means = self._shard.mean([None if self._is_whole(x) else x for x in grads])
        grads = [
            x if mean is None else mean for x, mean in zip(grads, means, strict=True)
        ]
        return call(grads, *args, **kwargs)

    def _is_whole(self, x: Any) -> bool:
        if isinstance(x, tf.IndexedSlices) and not tf.executing_eagerly():
            # Gathered again, its indices would repeat, which Adam notices.
            return not self._reductions.is_own(x.values)
        return id(x) in self._gradients

    def compute_average_loss(
        self,
        call: Call,
        per_example_loss: Any,
        sample_weight: Any = None,
        global_batch_size: Any = None,
    ) -> tf.Tensor:
        loss = call(per_example_loss, sample_weight, global_batch_size)
        if global_batch_size is not None:
            if not tf.executing_eagerly():
                return loss  # The graph shows that it is a sum.
            loss = self._shard.exchange(self._shard.device.all_reduce, loss)
            self._summed = True
        return self._reductions.mark(loss, final=True)


def _all_replicas_come_here() -> bool:
    """Not so in a branch or a loop, such as one over rows by tf.vectorized_map."""
    if tf.executing_eagerly():
        return True
    graph = tf.compat.v1.get_default_graph()
    return not graph.is_control_flow_graph and "loop_body" not in graph.get_name_scope()
