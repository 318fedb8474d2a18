"""Keeps the processes of a fit together, and the replicas equal after a failure."""

from __future__ import annotations

import contextlib
import enum
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any

import keras
import tensorflow as tf

from pardev.tensorflow import _ops
from pardev.tensorflow._types import Device

_WRITERS = tuple(
    getattr(keras.callbacks, name)
    for name in (
        *("BackupAndRestore", "CSVLogger", "ModelCheckpoint", "OrbaxCheckpoint"),
        *("ProgbarLogger", "RemoteMonitor", "TensorBoard"),
    )
    if hasattr(keras.callbacks, name)
)


class Point(enum.IntEnum):
    """Where a process is when it votes."""

    START = 0
    NEXT_BATCH = 1
    END_OF_BATCH = 2
    END_OF_EPOCH = 3
    END = 4
    FAILURE = 5


class Processes:
    """Those that run one model. With only one, a vote costs nothing."""

    def __init__(self, device: Device, variables: Callable[[], list[Any]]) -> None:
        self.several = device.size < device.global_size
        self._device = device
        self._variables = variables
        self._guarded = False
        self._all_know_of_failure = False

    def vote(self, point: Point, value: int = 0) -> list[int]:
        """Each replica's `value`. Raises in all processes if they are apart."""
        if not self.several:
            return [value]
        with tf.device(None):
            ballot = tf.constant([[int(point), value]], tf.int64)
        points, values = self._device.all_gather(ballot).numpy().T.tolist()
        if point == Point.FAILURE or len(set(points)) == 1:
            return list(values)
        self._all_know_of_failure = True
        if Point.FAILURE in points:
            rank = points.index(Point.FAILURE)
            message = f"the process of rank {rank} has failed or been interrupted"
            raise tf.errors.AbortedError(None, None, message)
        rank = next(rank for rank, other in enumerate(points) if other != points[0])
        raise ValueError(
            f"rank 0 is at {Point(points[0]).name}, but rank {rank} at "
            f"{Point(points[rank]).name}; give every process the same batches and "
            "arguments"
        )

    def agree_on_batch(self, exists: bool) -> None:
        votes = self.vote(Point.NEXT_BATCH, exists)
        if len(set(votes)) > 1:
            self._all_know_of_failure = True
            raise ValueError(
                f"the input of rank {votes.index(0)} has ended, but that of rank "
                f"{votes.index(1)} has not; give every process the same batches"
            )

    @contextlib.contextmanager
    def guard(self) -> Iterator[None]:
        """After an error, all replicas get the variables of the first."""
        if self._guarded:
            yield
            return
        self._guarded, self._all_know_of_failure = True, False
        try:
            yield
        except StopIteration:
            raise
        except BaseException as error:
            with _deferring_an_interrupt():
                # A process that is late would only be waited for again.
                late = isinstance(error, tf.errors.DeadlineExceededError)
                if late or not self.several or not self._recover_together():
                    self._recover_alone()
            raise
        finally:
            self._guarded = False

    def _recover_together(self) -> bool:
        # The first vote may meet another process's step, and fail that.
        for _ in range(2):
            if not self._all_know_of_failure:
                with contextlib.suppress(tf.errors.OpError):
                    self.vote(Point.FAILURE)
                    self._all_know_of_failure = True
        if self._all_know_of_failure:
            with contextlib.suppress(tf.errors.OpError):
                self._device.broadcast_variables(self._variables())
                return True
        return False

    def _recover_alone(self) -> None:
        for variable in self._variables():
            # A trace that fails leaves its new variables without a value.
            with (
                contextlib.suppress(tf.errors.FailedPreconditionError),
                tf.device(self._device.name),
            ):
                variable.value.assign(_ops.first_replica(variable.value.read_value()))

    def callbacks(self, given: Any) -> Any:
        """Leaves files and progress to the first process, and adds the votes."""
        if isinstance(given, keras.callbacks.CallbackList):
            if not any(isinstance(each, _Together) for each in given.callbacks):
                given.callbacks = self.callbacks(given.callbacks)
                given.set_model(given.model)
            return given
        callbacks = keras.tree.flatten(given) if given else []
        if self._device.first_rank != 0:
            callbacks = [each for each in callbacks if not isinstance(each, _WRITERS)]
        return [*callbacks, _Together(self)]

    def start_training(self, model: Any) -> None:
        """The first process may have restored a backup, or another have predicted."""
        optimizer = getattr(model, "optimizer", None)
        if self.vote(Point.START, bool(optimizer and optimizer.built))[0]:
            assert optimizer is not None
            if not optimizer.built:
                with tf.device(self._device.name):
                    optimizer.build(model.trainable_variables)
        model._initial_epoch = self.vote(Point.START, model._initial_epoch or 0)[0]
        self._device.broadcast_variables(self._variables())


class _Together(keras.callbacks.Callback):  # type: ignore[misc]
    """Comes last, and stops all processes if a callback has stopped one."""

    def __init__(self, processes: Processes) -> None:
        super().__init__()
        self._processes = processes

    def _stop(self, point: Point, flag: str) -> None:
        votes = self._processes.vote(point, bool(getattr(self.model, flag, False)))
        setattr(self.model, flag, any(votes))

    def on_train_begin(self, logs: Any = None) -> None:
        self._processes.start_training(self.model)

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._stop(Point.END_OF_BATCH, "stop_training")

    def on_test_batch_end(self, batch: int, logs: Any = None) -> None:
        self._stop(Point.END_OF_BATCH, "stop_evaluating")

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._stop(Point.END_OF_EPOCH, "stop_training")


@contextlib.contextmanager
def _deferring_an_interrupt() -> Iterator[None]:
    """Ctrl-C reaches each process at its own time. A second one is not deferred."""
    handler = signal.getsignal(signal.SIGINT)
    if threading.current_thread() is not threading.main_thread() or not callable(
        handler
    ):
        yield
        return
    deferred = []

    def defer(*arguments: Any) -> None:
        deferred.append(arguments)
        signal.signal(signal.SIGINT, handler)

    signal.signal(signal.SIGINT, defer)
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, handler)
    for arguments in deferred:
        handler(*arguments)
