"""Keras losses of the whole batch, from one replica's rows."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf
from keras.src.losses.loss import reduce_weighted_values

from pardev.tensorflow._shard import Shard, is_builtin, is_numeric, is_rowwise

_MEANS = ("sum_over_batch_size", "mean")
AVERAGES = (*_MEANS, "mean_with_sample_weight")


def compute(
    shard: Shard,
    compiled: bool,
    loss: Any,
    call: Callable[..., Any],
    y_true: Any,
    y_pred: Any,
    sample_weight: Any = None,
) -> Any:
    """Stands in for `call`, the loss's own. `compiled`: it came from compile."""
    arguments = y_true, y_pred, sample_weight
    builtin = is_builtin(type(loss))
    if not compiled and not shard.has_rows(y_pred):
        return call(*arguments)

    plain = loss.reduction in _MEANS and _mask(y_pred) is None
    rowwise = builtin and is_rowwise(loss.fn, loss._fn_kwargs, y_pred)
    if rowwise and plain and loss._fn_kwargs.get("ignore_class") is None:
        return call(*arguments)
    if rowwise and is_numeric(y_pred):
        return _reduce_rows(shard, loss, *arguments)
    if all(x is None or is_numeric(x) for x in tf.nest.flatten(arguments)):
        return call(*shard.gather(arguments))
    if plain and not (builtin and is_builtin(loss.fn)):
        return call(*arguments)
    raise ValueError(
        f"the loss {loss.name} needs the whole batch, but distribute cannot gather "
        "sparse, ragged or string tensors; make its arguments dense, or use a mean "
        "over rows"
    )


def _mask(x: Any) -> Any:
    return getattr(x, "_keras_mask", None)


def _reduce_rows(shard: Shard, loss: Any, y_true: Any, y_pred: Any, weight: Any) -> Any:
    """Loss.__call__, but gathers the rows' losses: far less than the predictions."""
    values = loss.call(
        *(keras.ops.convert_to_tensor(y, loss.dtype) for y in (y_true, y_pred))
    )
    masks = [mask for mask in map(_mask, (y_pred, values)) if mask is not None]
    mask = masks[0] & masks[-1] if masks else None
    values, mask = shard.gather([tf.identity(values), mask])
    if shard.has_rows(weight):
        weight = shard.gather(weight)
    return reduce_weighted_values(values, weight, mask, loss.reduction, loss.dtype)
