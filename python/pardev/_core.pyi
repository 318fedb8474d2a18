import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, Protocol, TypeAlias, TypeVar, final, overload

import numpy as np
import numpy.typing as npt

class _SupportsDLPack(Protocol):
    def __dlpack__(self, *args: Any, **kwargs: Any) -> Any: ...

class _MpiCommunicator(Protocol):
    def py2f(self) -> int: ...

_Value: TypeAlias = Tensor | _SupportsDLPack | npt.ArrayLike
# "sum", "prod", "min", "max", "mean", "and", "or" or "xor".
_Op: TypeAlias = str
_Out = TypeVar("_Out", bound=_SupportsDLPack)
_Outs = TypeVar("_Outs", bound=Tensor | Sequence[_SupportsDLPack])
_Result = TypeVar("_Result")

def gpu_count() -> int:
    """How many devices "gpu:N" there are: 0 without a driver or without CUDA."""

def index_on_host() -> int:
    """This process's place among those that a launcher started on its host."""

@final
class Tensor:
    """A value on one device or on a parallel device.

    numpy.asarray and every from_dlpack share the memory of a tensor of one
    device. They copy a parallel tensor, whose components must then be equal.
    """

    @property
    def shape(self) -> tuple[int | None, ...]:
        """A dimension in which the components differ is None."""
    @property
    def dtype(self) -> np.dtype[Any]: ...
    @property
    def device(self) -> str: ...
    def numpy(self) -> npt.NDArray[Any]:
        """The same as numpy.asarray(self)."""
    def tolist(self) -> Any: ...
    def item(self) -> Any: ...
    def __float__(self) -> float: ...
    def __format__(self, format_spec: str) -> str: ...
    def __int__(self) -> int: ...
    def __bool__(self) -> bool: ...
    def __eq__(self, other: object) -> Any:
        """Compares element by element, as NumPy does. So do the other five."""
    def __ne__(self, other: object) -> Any: ...
    def __lt__(self, other: _Value) -> Any: ...
    def __le__(self, other: _Value) -> Any: ...
    def __gt__(self, other: _Value) -> Any: ...
    def __ge__(self, other: _Value) -> Any: ...
    def __array__(
        self, dtype: npt.DTypeLike | None = None, copy: bool | None = None
    ) -> npt.NDArray[Any]: ...
    def __dlpack_device__(self) -> tuple[int, int]: ...
    def __dlpack__(
        self,
        *,
        stream: int | None = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> Any: ...

@final
class Execution:
    """An op that has been started. Dropping it cancels the op."""

    def join(self) -> list[Tensor]:
        """Waits, and returns the outputs or raises the first error. Works once."""
    def cancel(self) -> None:
        """Makes join raise CANCELLED, unless the op has finished. Does not block."""
    def done(self) -> bool:
        """Whether join would return without waiting."""

@final
class Replica:
    """One device's part in ParallelDevice.run, valid until its function returns.

    Every replica makes the same collective calls in the same order. Each blocks,
    and returns a new tensor, or fills and returns `out`, which may be the input.
    One that raises pardev.Error fails the whole run, even if that is caught.
    """

    @property
    def rank(self) -> int: ...
    @property
    def size(self) -> int:
        """The number of replicas, those of other processes included."""
    @property
    def local_rank(self) -> int:
        """Its place among the replicas of this process."""
    @property
    def device(self) -> str: ...
    @property
    def stop_requested(self) -> bool:
        """Whether the run has failed or been cancelled. Long work should look."""
    def local(self, x: _Value) -> Tensor:
        """This replica's component of a parallel tensor, or `x` on its device."""
    def execute(
        self, op: str, inputs: Sequence[_Value] = (), **attributes: Any
    ) -> list[Tensor]:
        """Runs an op on this replica's device."""
    @overload
    def all_reduce(self, x: _Value, op: _Op = "sum", *, out: None = None) -> Tensor:
        """Gives every replica the reduction of all inputs."""
    @overload
    def all_reduce(self, x: _Value, op: _Op = "sum", *, out: _Out) -> _Out: ...
    @overload
    def reduce(
        self, x: _Value, op: _Op = "sum", root: int = 0, *, out: None = None
    ) -> Tensor:
        """Gives the root the reduction, and the others their own input."""
    @overload
    def reduce(
        self, x: _Value, op: _Op = "sum", root: int = 0, *, out: _Out
    ) -> _Out: ...
    @overload
    def broadcast(self, x: _Value, root: int = 0, *, out: None = None) -> Tensor:
        """Gives every replica the root's input. Others pass its dtype and shape."""
    @overload
    def broadcast(self, x: _Value, root: int = 0, *, out: _Out) -> _Out: ...
    @overload
    def all_gather(self, x: _Value, *, out: None = None) -> Tensor:
        """Joins the inputs along the first dimension, in which they may differ."""
    @overload
    def all_gather(self, x: _Value, *, out: _Out) -> _Out: ...
    @overload
    def reduce_scatter(self, x: _Value, op: _Op = "sum", *, out: None = None) -> Tensor:
        """Splits the rows of the reduction over the replicas, as array_split does."""
    @overload
    def reduce_scatter(self, x: _Value, op: _Op = "sum", *, out: _Out) -> _Out: ...
    @overload
    def all_to_all(self, x: _Value, *, out: None = None) -> Tensor:
        """Block j of rank i's rows becomes block i of rank j's result."""
    @overload
    def all_to_all(self, x: _Value, *, out: _Out) -> _Out: ...
    @overload
    def send_receive(
        self, x: _Value, *, to: int, source: int, out: None = None
    ) -> Tensor:
        """Sends `x` while it receives a value of the same dtype and shape."""
    @overload
    def send_receive(self, x: _Value, *, to: int, source: int, out: _Out) -> _Out: ...
    def send(self, x: _Value, to: int) -> None:
        """Blocks until rank `to` has received `x`."""
    @overload
    def receive(
        self, source: int, shape: int | Sequence[int], dtype: Any, *, out: None = None
    ) -> Tensor:
        """Receives the next value that rank `source` sends to this one."""
    @overload
    def receive(self, source: int, *, out: _Out) -> _Out: ...
    def barrier(self) -> None:
        """Returns once every replica has called it."""

class ParallelDevice:
    """Several devices as one, each with a thread of its own. Thread-safe.

    The collectives are Replica's, on parallel tensors; any other input is given
    to every replica. Their `out` is a parallel tensor, or one array per component.
    A call's `timeout` replaces the device's.
    """

    def __init__(
        self,
        components: Sequence[str],
        *,
        timeout: float | None = None,
        deterministic: bool = False,
        strict: bool = False,
        communicator: Literal["world", "self"] | _MpiCommunicator = "world",
        backend: str | None = None,
        native_reductions: bool = False,
        max_pending: int = 64,
        trace_file: str | os.PathLike[str] | None = None,
    ) -> None:
        """Starts the threads.

        Args:
          components: Names such as "cpu:0" and "gpu:1". One may repeat.
          timeout: Seconds that a collective waits for its peers, and that a call
            may go on while no replica enters a collective or returns. 600 if None.
          deterministic: Combines values in rank order on every back end.
          strict: Refuses implicit copies on and off the device.
          communicator: The processes to span: those that mpirun or srun started,
            this one alone, or those of an mpi4py communicator.
          backend: Forces "shared_memory", "cuda", "nccl" or "mpi".
          native_reductions: Lets NCCL reduce by its own rules.
          max_pending: How many executions may be unfinished before a start blocks.
          trace_file: Where to write a Chrome trace of every op and collective.
        """
    @property
    def name(self) -> str: ...
    @property
    def components(self) -> tuple[str, ...]: ...
    @property
    def size(self) -> int:
        """The number of replicas in this process."""
    @property
    def first_rank(self) -> int:
        """The rank of this process's first replica."""
    @property
    def global_size(self) -> int:
        """The number of replicas in all processes."""
    @property
    def backend(self) -> str: ...
    @property
    def device_ids(self) -> Tensor:
        """Each replica's rank, as an int32 scalar."""
    def pack(self, values: Iterable[_Value]) -> Tensor:
        """Makes a parallel tensor of one value per component, sharing its memory."""
    def unpack(self, x: Tensor) -> list[Tensor]:
        """Returns one tensor per component, without a copy."""
    def run(
        self, function: Callable[[Replica], _Result], *, timeout: float | None = None
    ) -> list[_Result]:
        """Calls `function` on every replica's thread, and returns the results.

        The first exception stops the other replicas, and is raised here as itself.
        """
    def execute(
        self,
        op: str,
        inputs: Sequence[_Value] = (),
        *,
        timeout: float | None = None,
        **attributes: Any,
    ) -> list[Tensor]:
        """Runs an op on every replica, and returns one parallel tensor per output."""
    def start_execute(
        self,
        op: str,
        inputs: Sequence[_Value] = (),
        *,
        timeout: float | None = None,
        **attributes: Any,
    ) -> Execution:
        """Starts what execute does. Leave the inputs unchanged until it is done."""
    def cancel_all(self) -> None:
        """Cancels every unfinished call, from any thread. Does not block."""
    def synchronize(self) -> None:
        """Waits for all work so far, raises late GPU errors and writes the trace."""
    @overload
    def all_reduce(
        self,
        x: _Value,
        op: _Op = "sum",
        *,
        out: None = None,
        timeout: float | None = None,
    ) -> Tensor: ...
    @overload
    def all_reduce(
        self, x: _Value, op: _Op = "sum", *, out: _Outs, timeout: float | None = None
    ) -> _Outs: ...
    @overload
    def reduce(
        self,
        x: _Value,
        op: _Op = "sum",
        root: int = 0,
        *,
        out: None = None,
        timeout: float | None = None,
    ) -> Tensor: ...
    @overload
    def reduce(
        self,
        x: _Value,
        op: _Op = "sum",
        root: int = 0,
        *,
        out: _Outs,
        timeout: float | None = None,
    ) -> _Outs: ...
    @overload
    def broadcast(
        self,
        x: _Value,
        root: int = 0,
        *,
        out: None = None,
        timeout: float | None = None,
    ) -> Tensor: ...
    @overload
    def broadcast(
        self, x: _Value, root: int = 0, *, out: _Outs, timeout: float | None = None
    ) -> _Outs: ...
    @overload
    def all_gather(
        self, x: _Value, *, out: None = None, timeout: float | None = None
    ) -> Tensor: ...
    @overload
    def all_gather(
        self, x: _Value, *, out: _Outs, timeout: float | None = None
    ) -> _Outs: ...
    @overload
    def reduce_scatter(
        self,
        x: _Value,
        op: _Op = "sum",
        *,
        out: None = None,
        timeout: float | None = None,
    ) -> Tensor: ...
    @overload
    def reduce_scatter(
        self, x: _Value, op: _Op = "sum", *, out: _Outs, timeout: float | None = None
    ) -> _Outs: ...
    @overload
    def all_to_all(
        self, x: _Value, *, out: None = None, timeout: float | None = None
    ) -> Tensor: ...
    @overload
    def all_to_all(
        self, x: _Value, *, out: _Outs, timeout: float | None = None
    ) -> _Outs: ...
    @overload
    def send_receive(
        self,
        x: _Value,
        *,
        to: int,
        source: int,
        out: None = None,
        timeout: float | None = None,
    ) -> Tensor:
        """Gives rank `to` the component of `source`; the rest keep their own."""
    @overload
    def send_receive(
        self,
        x: _Value,
        *,
        to: int,
        source: int,
        out: _Outs,
        timeout: float | None = None,
    ) -> _Outs: ...
    def barrier(self, *, timeout: float | None = None) -> None: ...
