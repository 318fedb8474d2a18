"""The binary operators of pardev.Tensor."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from pardev import _torch


def apply_binary(
    function: Callable[[Any, Any], Any], tensor: Any, other: Any, reflected: bool
) -> Any:
    """Computes in PyTorch if `other` is a tensor of PyTorch's, and else in NumPy."""
    if other is None:
        return NotImplemented
    own = _torch.to_torch(tensor) if _torch.is_tensor(other) else tensor.numpy()
    if type(other) is type(tensor):
        other = other.numpy()
    return function(other, own) if reflected else function(own, other)
