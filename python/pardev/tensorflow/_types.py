"""The types that the device and its Keras support share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Protocol, TypeAlias

import tensorflow as tf

# A tensor, or lists, tuples and dicts of them, as tf.nest understands.
Nest: TypeAlias = Any


class Device(Protocol):
    """The part of ParallelDevice that the Keras support is written against."""

    name: str
    strict: bool

    @property
    def device_ids(self) -> tf.Tensor: ...
    def all_reduce(self, x: Nest) -> Nest: ...
    def all_gather(self, x: Nest) -> Nest: ...
    def broadcast(self, x: Nest) -> Nest: ...
    def split(self, batch: Nest) -> Nest: ...
    def broadcast_variables(self, variables: Any) -> None: ...
    def drifted_variables(self, variables: Any) -> Sequence[Any]: ...
    def replica_seed(self, seed: int | tf.Tensor) -> tf.Tensor: ...
