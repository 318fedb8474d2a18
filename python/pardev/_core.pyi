import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, Protocol, TypeAlias, TypeVar, final, overload

import numpy as np
import numpy.typing as npt

from pardev._store import Store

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
_Key = TypeVar("_Key", bound=str | int)
_Many: TypeAlias = Sequence[_Value] | Mapping[Any, _Value]
_ManyOut = TypeVar("_ManyOut", bound=_Many)

__version__: str

def load_file_system_plugin(library: str | os.PathLike[str]) -> None:
    """Adds the URL scheme of a shared library that fills pardev's C table."""

class _Writer:
    def take(
        self, arrays: dict[str, Any], metadata: dict[str, str], copy: bool, /
    ) -> None: ...
    def digest(self, name: str, /) -> str: ...
    def write(
        self, url: str, if_version: str | None, timeout: float | None, /
    ) -> str: ...
    def drop(self) -> None: ...
    def cancel(self) -> None: ...

def _load(
    url: str, names: list[str] | None, mmap: bool, timeout: float | None, /
) -> tuple[dict[str, Tensor], dict[str, str], str]: ...
def _version(url: str, timeout: float | None, /) -> str: ...
def _spans_processes(value: object, /) -> bool: ...
def _stop_runs() -> None: ...
def gpu_count() -> int:
    """How many devices "gpu:N" there are: 0 without a driver or without CUDA."""

def index_on_host() -> int:
    """This process's place among those that a launcher started on its host.

    If an MPI launcher does not say, the first call waits for every process.
    """

def _rejoin(error: Exception, timeout: float | None, /) -> bool:
    """False if `error` stands as it is."""

def _enter_roster() -> tuple[int, int, int] | None:
    """The rank, size and generation, if processes can be replaced. A spare blocks."""

def _check_generation(generation: int, /) -> None:
    """Raises once the processes of `generation` can no longer all meet."""

@final
class Tensor:
    """A value on one device or on a parallel device.

    numpy.asarray and every from_dlpack share the memory of a tensor of one
    device. They copy a parallel tensor, whose components must then be equal.

    Operators and indexing give arrays of NumPy's, or tensors of PyTorch's if the
    other operand is one. pickle and copy give a tensor on a CPU.
    """

    @property
    def shape(self) -> tuple[int | None, ...]:
        """A dimension in which the components differ is None."""
    @property
    def ndim(self) -> int:
        """The number of dimensions."""
    @property
    def size(self) -> int:
        """The number of elements, which the components must agree on."""
    @property
    def dtype(self) -> np.dtype[Any]:
        """NumPy's, or that of ml_dtypes for bfloat16 and float8."""
    @property
    def device(self) -> str:
        """The name of the device that holds it."""
    def numpy(self) -> npt.NDArray[Any]:
        """The same as numpy.asarray(self)."""
    def tolist(self) -> Any:
        """The elements, as nested lists of Python's numbers."""
    def item(self) -> Any:
        """The one element, as a number of Python's."""
    def __len__(self) -> int: ...
    def __iter__(self) -> Iterator[Any]: ...
    def __reversed__(self) -> Iterator[Any]: ...
    def __bytes__(self) -> bytes: ...
    def __getitem__(self, key: Any, /) -> Any: ...
    def __contains__(self, key: object) -> bool: ...
    def __index__(self) -> int: ...
    def __round__(self, ndigits: int | None = None) -> Any: ...
    def __complex__(self) -> complex: ...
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
    def __add__(self, other: _Value) -> Any: ...
    def __radd__(self, other: _Value) -> Any: ...
    def __sub__(self, other: _Value) -> Any: ...
    def __rsub__(self, other: _Value) -> Any: ...
    def __mul__(self, other: _Value) -> Any: ...
    def __rmul__(self, other: _Value) -> Any: ...
    def __matmul__(self, other: _Value) -> Any: ...
    def __rmatmul__(self, other: _Value) -> Any: ...
    def __truediv__(self, other: _Value) -> Any: ...
    def __rtruediv__(self, other: _Value) -> Any: ...
    def __floordiv__(self, other: _Value) -> Any: ...
    def __rfloordiv__(self, other: _Value) -> Any: ...
    def __mod__(self, other: _Value) -> Any: ...
    def __rmod__(self, other: _Value) -> Any: ...
    def __divmod__(self, other: _Value) -> Any: ...
    def __rdivmod__(self, other: _Value) -> Any: ...
    def __pow__(self, other: _Value) -> Any: ...
    def __rpow__(self, other: _Value) -> Any: ...
    def __lshift__(self, other: _Value) -> Any: ...
    def __rlshift__(self, other: _Value) -> Any: ...
    def __rshift__(self, other: _Value) -> Any: ...
    def __rrshift__(self, other: _Value) -> Any: ...
    def __and__(self, other: _Value) -> Any: ...
    def __rand__(self, other: _Value) -> Any: ...
    def __or__(self, other: _Value) -> Any: ...
    def __ror__(self, other: _Value) -> Any: ...
    def __xor__(self, other: _Value) -> Any: ...
    def __rxor__(self, other: _Value) -> Any: ...
    def __neg__(self) -> Any: ...
    def __pos__(self) -> Any: ...
    def __abs__(self) -> Any: ...
    def __invert__(self) -> Any: ...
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
class FileStore:
    """A Store with a file per key."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        """Makes the folder if need be. The caller removes it."""
    def set(self, key: str, value: bytes) -> None:
        """Gives `key` a value, in place of any earlier one."""
    def get(self, key: str) -> bytes | None:
        """The value of `key`, or None. Does not wait."""

@final
class ProcessGroup:
    """Processes of one host that an application has started, for ParallelDevice."""

    def __init__(
        self, store: Store, index: int, size: int, *, timeout: float | None = None
    ) -> None:
        """Makes this process number `index` of `size`.

        Blocks until all have called it with the same store, or for `timeout`
        seconds, 600 if None. Afterwards the store may serve another group.
        """
    @property
    def index(self) -> int:
        """This process's place, from 0."""
    @property
    def size(self) -> int:
        """The number of processes."""

@final
class Request:
    """A call of a replica that has been started. Any thread may use it.

    Leave its arrays alone until it has finished. It keeps them alive, and finishes
    before the run does, even if it is dropped. If it fails, so does the run.
    """

    def wait(self, timeout: float | None = None) -> Any:
        """Returns what the blocking call would, however often it is asked.

        After `timeout` seconds it raises TimeoutError, and the call goes on.
        """
    def done(self) -> bool:
        """Whether wait would return or raise at once."""
    def cancel(self) -> None:
        """Fails the run with CANCELLED, unless the call has finished."""
    @property
    def source(self) -> int | None:
        """The sender, once wait or done has found that a receive succeeded."""

@final
class Replica:
    """One device's part in ParallelDevice.run, valid until its function returns.

    Every replica makes the same collective calls in the same order. Each blocks,
    and returns a new tensor, or fills and returns `out`, which may be the input.
    One that raises pardev.Error fails the whole run, even if that is caught.
    A call whose name begins with start returns a Request instead of blocking.
    """

    @property
    def rank(self) -> int:
        """Its place among all replicas, or in its group, from 0."""
    @property
    def size(self) -> int:
        """The number of replicas in all processes, or in its group."""
    @property
    def local_rank(self) -> int:
        """Its place among the replicas of this process."""
    @property
    def device(self) -> str:
        """The name of its device, such as "CPU:1"."""
    @property
    def stop_requested(self) -> bool:
        """Whether the run has failed or been cancelled. Long work should look."""
    def local(self, x: _Value) -> Tensor:
        """This replica's component of a parallel tensor, or `x` on its device."""
    def execute(
        self, op: str, inputs: Sequence[_Value] = (), **attributes: Any
    ) -> list[Tensor]:
        """Runs an op on this replica's device."""
    def split(self, color: int | None, key: int = 0) -> Replica | None:
        """Groups the replicas by `color`, in the order of `key` and then of rank.

        A collective. Returns this replica as a member of its group, valid as long
        as this one; or None, if `color` is None or negative.
        """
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
    def gather(self, x: _Value, root: int = 0, *, out: None = None) -> Tensor:
        """Gives the root what all_gather would, and the others their own input."""
    @overload
    def gather(self, x: _Value, root: int = 0, *, out: _Out) -> _Out: ...
    @overload
    def scatter(self, x: _Value, root: int = 0, *, out: None = None) -> Tensor:
        """Splits the root's rows as array_split does. Others pass dtype and shape."""
    @overload
    def scatter(self, x: _Value, root: int = 0, *, out: _Out) -> _Out: ...
    @overload
    def reduce_scatter(self, x: _Value, op: _Op = "sum", *, out: None = None) -> Tensor:
        """Splits the rows of the reduction over the replicas, as array_split does."""
    @overload
    def reduce_scatter(self, x: _Value, op: _Op = "sum", *, out: _Out) -> _Out: ...
    @overload
    def all_to_all(
        self, x: _Value, *, send_rows: _Value | None = None, out: None = None
    ) -> Tensor:
        """Block j of rank i's rows becomes block i of rank j's result.

        The blocks are equal, or block j has send_rows[j] rows.
        """
    @overload
    def all_to_all(
        self, x: _Value, *, send_rows: _Value | None = None, out: _Out
    ) -> _Out: ...
    @overload
    def all_reduce_many(
        self, xs: Sequence[_Value], op: _Op = "sum", *, out: None = None
    ) -> list[Tensor]:
        """An all_reduce of each array of a list, or by key of a dict, in one call."""
    @overload
    def all_reduce_many(
        self, xs: Mapping[_Key, _Value], op: _Op = "sum", *, out: None = None
    ) -> dict[_Key, Tensor]: ...
    @overload
    def all_reduce_many(
        self, xs: _Many, op: _Op = "sum", *, out: _ManyOut
    ) -> _ManyOut: ...
    @overload
    def broadcast_many(
        self, xs: Sequence[_Value], root: int = 0, *, out: None = None
    ) -> list[Tensor]:
        """A broadcast of each array of a list, or by key of a dict, in one call."""
    @overload
    def broadcast_many(
        self, xs: Mapping[_Key, _Value], root: int = 0, *, out: None = None
    ) -> dict[_Key, Tensor]: ...
    @overload
    def broadcast_many(
        self, xs: _Many, root: int = 0, *, out: _ManyOut
    ) -> _ManyOut: ...
    def broadcast_object(self, value: Any, root: int = 0) -> Any:
        """Gives every replica a copy of the root's `value`, by pickle."""
    def all_gather_object(self, value: _Result) -> list[_Result]:
        """Gives every replica a copy of each one's `value`, by pickle."""
    def gather_object(self, value: _Result, root: int = 0) -> list[_Result] | None:
        """Gives the root what all_gather_object would, and the others None."""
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
    def start_all_reduce(
        self, x: _Value, op: _Op = "sum", *, out: _SupportsDLPack | None = None
    ) -> Request:
        """Starts what all_reduce does."""
    def start_reduce(
        self,
        x: _Value,
        op: _Op = "sum",
        root: int = 0,
        *,
        out: _SupportsDLPack | None = None,
    ) -> Request:
        """Starts what reduce does."""
    def start_broadcast(
        self, x: _Value, root: int = 0, *, out: _SupportsDLPack | None = None
    ) -> Request:
        """Starts what broadcast does."""
    def start_all_gather(
        self, x: _Value, *, out: _SupportsDLPack | None = None
    ) -> Request:
        """Starts what all_gather does."""
    def start_gather(
        self, x: _Value, root: int = 0, *, out: _SupportsDLPack | None = None
    ) -> Request:
        """Starts what gather does."""
    def start_scatter(
        self, x: _Value, root: int = 0, *, out: _SupportsDLPack | None = None
    ) -> Request:
        """Starts what scatter does."""
    def start_reduce_scatter(
        self, x: _Value, op: _Op = "sum", *, out: _SupportsDLPack | None = None
    ) -> Request:
        """Starts what reduce_scatter does."""
    def start_all_to_all(
        self,
        x: _Value,
        *,
        send_rows: _Value | None = None,
        out: _SupportsDLPack | None = None,
    ) -> Request:
        """Starts what all_to_all does."""
    def start_all_reduce_many(
        self, xs: _Many, op: _Op = "sum", *, out: _Many | None = None
    ) -> Request:
        """Starts what all_reduce_many does."""
    def start_broadcast_many(
        self, xs: _Many, root: int = 0, *, out: _Many | None = None
    ) -> Request:
        """Starts what broadcast_many does."""
    def start_barrier(self) -> Request:
        """Starts what barrier does."""
    def start_send(self, x: _Value, to: int, *, tag: int = 0) -> Request:
        """Starts a send. `tag` is not negative; send and receive use 0."""
    def start_receive(
        self,
        source: int | None = None,
        shape: int | Sequence[int] | None = None,
        dtype: Any = None,
        *,
        tag: int = 0,
        out: _SupportsDLPack | None = None,
    ) -> Request:
        """Starts to receive the oldest send with `tag`, from any rank if None.

        It needs `shape` and `dtype`, or `out`.
        """

class ParallelDevice:
    """Several devices as one, each with a thread of its own. Thread-safe.

    The collectives are Replica's, on parallel tensors; any other input is given
    to every replica. Their `out` is a parallel tensor, or one array per component.
    Such a list may be the input too, for a collective in place.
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
        processes: ProcessGroup | None = None,
        backend: str | None = None,
        native_reductions: bool = False,
        max_pending: int = 64,
        trace_file: str | os.PathLike[str] | None = None,
        cache_limit: int = 268435456,
    ) -> None:
        """Starts the threads. A bad argument fails it in every process.

        Args:
          components: Names such as "cpu:0" and "gpu:1". One may repeat.
          timeout: Seconds that a collective waits for its peers, and that a call
            may go on while no replica enters a collective or returns. 600 if None.
          deterministic: Combines values in rank order on every back end.
          strict: Refuses implicit copies on and off the device.
          communicator: The processes to span: those that a launcher started, this
            one alone, or those of an mpi4py communicator.
          processes: The processes to span, in place of `communicator`.
          backend: Forces "shared_memory", "cuda", "nccl" or "mpi".
          native_reductions: Lets NCCL reduce by its own rules.
          max_pending: How many executions may be unfinished before a start blocks.
          trace_file: Where to write a Chrome trace of every op and collective.
          cache_limit: The most bytes of freed memory that each CPU keeps for reuse.
        """
    @property
    def name(self) -> str:
        """What errors and tensors call it."""
    @property
    def components(self) -> tuple[str, ...]:
        """The names of its devices in this process, in rank order."""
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
    def backend(self) -> str:
        """What moves the data: "shared_memory", "cuda", "nccl" or "mpi"."""
    @property
    def closed(self) -> bool:
        """Whether close has been called."""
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

        The first exception stops the other replicas, and is raised here as itself,
        with a note of its rank and device.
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
    def empty_cache(self) -> None:
        """Frees the memory that the CPU components keep for reuse."""
    def close(self) -> None:
        """Cancels unfinished calls, writes the trace and frees the cache.

        Later calls raise FAILED_PRECONDITION. Tensors stay readable; the threads
        end once the parallel tensors and executions are gone. The end of a `with`
        block calls this.
        """
    def __enter__(self) -> ParallelDevice: ...
    def __exit__(self, *exception: object) -> None: ...
    @overload
    def all_reduce(
        self,
        x: _Value,
        op: _Op = "sum",
        *,
        out: None = None,
        timeout: float | None = None,
    ) -> Tensor:
        """Gives every replica the reduction of all inputs."""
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
    ) -> Tensor:
        """Gives the root the reduction, and the others their own input."""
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
    ) -> Tensor:
        """Gives every replica the root's input."""
    @overload
    def broadcast(
        self, x: _Value, root: int = 0, *, out: _Outs, timeout: float | None = None
    ) -> _Outs: ...
    @overload
    def all_gather(
        self, x: _Value, *, out: None = None, timeout: float | None = None
    ) -> Tensor:
        """Joins the inputs along the first dimension, in which they may differ."""
    @overload
    def all_gather(
        self, x: _Value, *, out: _Outs, timeout: float | None = None
    ) -> _Outs: ...
    @overload
    def gather(
        self,
        x: _Value,
        root: int = 0,
        *,
        out: None = None,
        timeout: float | None = None,
    ) -> Tensor:
        """Gives the root what all_gather would, and the others their own input."""
    @overload
    def gather(
        self, x: _Value, root: int = 0, *, out: _Outs, timeout: float | None = None
    ) -> _Outs: ...
    @overload
    def scatter(
        self,
        x: _Value,
        root: int = 0,
        *,
        out: None = None,
        timeout: float | None = None,
    ) -> Tensor:
        """Splits the root's rows over the replicas, as array_split does."""
    @overload
    def scatter(
        self, x: _Value, root: int = 0, *, out: _Outs, timeout: float | None = None
    ) -> _Outs: ...
    @overload
    def reduce_scatter(
        self,
        x: _Value,
        op: _Op = "sum",
        *,
        out: None = None,
        timeout: float | None = None,
    ) -> Tensor:
        """Splits the rows of the reduction over the replicas, as array_split does."""
    @overload
    def reduce_scatter(
        self, x: _Value, op: _Op = "sum", *, out: _Outs, timeout: float | None = None
    ) -> _Outs: ...
    @overload
    def all_to_all(
        self,
        x: _Value,
        *,
        send_rows: _Value | None = None,
        out: None = None,
        timeout: float | None = None,
    ) -> Tensor:
        """Block j of rank i's rows becomes block i of rank j's result.

        The blocks are equal, or `send_rows` has a list of sizes per component.
        """
    @overload
    def all_to_all(
        self,
        x: _Value,
        *,
        send_rows: _Value | None = None,
        out: _Outs,
        timeout: float | None = None,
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
    def barrier(self, *, timeout: float | None = None) -> None:
        """Returns once the replicas of all processes have reached it."""
