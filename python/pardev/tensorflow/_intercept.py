"""Sends calls of TensorFlow's and Keras's public interface to the running step.

Outside a step, a wrapper only calls the original.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import threading
from collections.abc import Iterator
from typing import Any

from tensorflow.python.distribute import distribute_lib

from pardev.tensorflow._types import Call


class _Current(threading.local):
    step: Any = None
    unsplit = False


current = _Current()


@contextlib.contextmanager
def using(step: Any) -> Iterator[None]:
    """Enters a step and its replica context, or with None leaves them."""
    previous, current.step = current.step, step
    if step is None:
        mode = distribute_lib._get_default_replica_mode()
    else:
        mode = step.context._thread_context
    distribute_lib._push_per_thread_mode(mode)
    try:
        yield
    finally:
        distribute_lib._pop_per_thread_mode()
        current.step = previous


@contextlib.contextmanager
def unsplit() -> Iterator[None]:
    """For code in which every replica works on the whole batch."""
    previous, current.unsplit = current.unsplit, True
    try:
        with using(None):
            yield
    finally:
        current.unsplit = previous


def function(module: object, name: str, handler: Call, leave: bool = True) -> None:
    """Has handler(step, original, arguments...) stand in for a function.

    `leave`: the handler runs outside the step, so it sees only outermost calls.
    """
    original = inspect.getattr_static(module, name, None) or getattr(module, name)
    if hasattr(original, "_pardev_intercepts"):
        return
    is_method = isinstance(module, type)

    @functools.wraps(original, updated=())
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        call, step = original, current.step
        if is_method:  # It may be a tf.function.
            owner, args = args[:1], args[1:]
            call = original.__get__(owner[0], type(owner[0]))
        else:
            owner = ()
        if step is None:
            return call(*args, **kwargs)
        if not leave:
            return handler(step, *owner, call, *args, **kwargs)
        with using(None):
            return handler(step, *owner, call, *args, **kwargs)

    vars(wrapped)["_pardev_intercepts"] = True
    setattr(module, name, wrapped)


def methods(root: type, name: str, handler: Call, but: tuple[type, ...] = ()) -> None:
    """The same in all subclasses, with handler(step, self, method, arguments...)."""

    def handle(step: Any, owner: Any, call: Call, /, *args: Any, **kwargs: Any) -> Any:
        if isinstance(owner, but):
            return call(*args, **kwargs)
        with using(None):
            return handler(step, owner, call, *args, **kwargs)

    classes = [root]
    while classes:
        cls = classes.pop()
        if hasattr(inspect.getattr_static(cls, name), "__get__"):
            function(cls, name, handle, leave=False)
        classes += reversed(type.__subclasses__(cls))
