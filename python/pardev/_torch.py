"""What PyTorch needs beyond DLPack. Nothing here imports it."""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable
from typing import Any

from pardev._errors import invalid

_warned_of_generator = False


def is_tensor(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def to_torch(tensor: object) -> Any:
    return sys.modules["torch"].from_dlpack(tensor)


def resolve(tensor: Any, as_destination: bool) -> Any:
    """Applies a pending negation or conjugation, which DLPack cannot express."""
    if tensor.is_neg() or tensor.is_conj():
        if as_destination:
            raise invalid(
                "out: the tensor is a negated or conjugated view of its memory; "
                "pass out.resolve_conj().resolve_neg(), and copy that back"
            )
        return tensor.resolve_conj().resolve_neg()
    if as_destination and not tensor.requires_grad:  # Or else it will be refused.
        announce_write(tensor)
    return tensor


def announce_write(tensor: Any) -> None:
    """Makes autograd refuse a backward pass that needs the old value."""
    if not tensor.is_inference():
        sys.modules["torch"].autograd.graph.increment_version(tensor)


def torch_function(
    function: Callable[..., Any],
    types: object,
    args: tuple[Any, ...] = (),
    kwargs: dict[str, Any] | None = None,
) -> Any:
    """Lets PyTorch's functions and operators take a pardev.Tensor."""

    def convert(value: Any) -> Any:
        if getattr(type(value), "__torch_function__", None) is torch_function:
            return to_torch(value)
        if isinstance(value, slice):
            return slice(*map(convert, (value.start, value.stop, value.step)))
        if isinstance(value, list | tuple):
            return (list if isinstance(value, list) else tuple)(map(convert, value))
        return value

    keywords = {name: convert(value) for name, value in (kwargs or {}).items()}
    return function(*convert(args), **keywords)


def _generator() -> Any:
    return getattr(sys.modules.get("torch"), "default_generator", None)


def watch_generator() -> Callable[[], None] | None:
    """Returns what to call after a run, to warn if it drew from the generator."""
    if _warned_of_generator:
        return None
    generator = _generator()
    before = None if generator is None else generator.get_state()
    return lambda: _warn_of_draws(before)


def _warn_of_draws(before: Any) -> None:
    global _warned_of_generator
    generator = _generator()
    if generator is None or _warned_of_generator:
        return
    if before is None:  # The run itself imported PyTorch.
        before = type(generator)().manual_seed(generator.initial_seed()).get_state()
    if not before.equal(generator.get_state()):
        _warned_of_generator = True
        warnings.warn(
            "the replicas are threads, and drew from the one generator that PyTorch "
            "has per process: a seed will not repeat the run, and dropout under "
            "activation checkpointing gives wrong gradients. Run one process per "
            "replica, as with `pardev_run -n 2`",
            RuntimeWarning,
            stacklevel=3,
        )
