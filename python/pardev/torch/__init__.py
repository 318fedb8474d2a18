"""A back end for torch.distributed. docs/pytorch.md has the details.

    torch.distributed.init_process_group("pardev")

needs no import, since PyTorch finds this package by its entry point.
"""

# PyTorch imports this module while it is itself being imported, so it must be
# light, and must not import PyTorch at its top.

from __future__ import annotations

import importlib
import os
import sys
from typing import TYPE_CHECKING, Any, NoReturn

if TYPE_CHECKING:
    from pardev.torch._errors import Error
    from pardev.torch._replacement import init_process_group, rejoin, share_state

__all__ = [
    "Error",
    "init_process_group",
    "register",
    "rejoin",
    "replace_gloo",
    "share_state",
]

_OLDEST = (2, 14)
_DEVICES = ["cpu", "cuda"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    module = "_errors" if name == "Error" else "_replacement"
    return getattr(importlib.import_module(f"{__name__}.{module}"), name)


def _is_supported() -> bool:
    import torch

    return tuple(map(int, torch.__version__.split(".")[:2])) >= _OLDEST


def _refuse(*_: object) -> NoReturn:
    import torch

    oldest = ".".join(map(str, _OLDEST))
    raise RuntimeError(
        f"pardev's back end needs PyTorch {oldest} or later, but this is "
        f'{torch.__version__}; run `pip install "torch>={oldest}"`, or use "gloo"'
    )


def _create(group: Any, options: Any) -> Any:
    if not _is_supported():
        _refuse()
    from pardev.torch._backend import Backend

    return Backend.create(group, options)


def _replaces_gloo() -> bool:
    import torch.distributed as dist

    gloo = dist.Backend._plugins.get("GLOO")
    return gloo is not None and gloo.creator_fn is _create


def _register_as(name: str) -> None:
    import torch.distributed as dist

    dist.Backend.register_backend(name, _create, extended_api=True, devices=_DEVICES)


def register() -> None:
    """Makes the back end "pardev" known, where pardev's entry points are not."""
    _register_as("pardev")


def replace_gloo() -> None:
    """Makes the groups that ask for "gloo" from now on pardev's, and says so."""
    if not _is_supported():
        _refuse()
    _register_as("gloo")
    if os.environ.get("RANK", "0") == "0":
        print('pardev: serving the back end "gloo"', file=sys.stderr, flush=True)


def _on_import_of_torch() -> None:
    """Lets a PyTorch that looks for no back end say why "pardev" does not work."""
    import torch

    if not _is_supported() and torch.distributed.is_available():
        register()
