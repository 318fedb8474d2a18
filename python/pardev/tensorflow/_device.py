"""ParallelDevice: registration, the scope, and the calls that users make."""

from __future__ import annotations

import functools
import itertools
import threading
import warnings
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import tensorflow as tf
from tensorflow.python import _pywrap_parallel_device
from tensorflow.python.distribute import device_util
from tensorflow.python.distribute.parallel_device import parallel_device
from tensorflow.python.eager import context
from tensorflow.python.framework import composite_tensor, ops
from tensorflow.python.util import variable_utils

from pardev._errors import Error, describe
from pardev.tensorflow import (
    _adapter,
    _eager,
    _empty,
    _intercept,
    _keras,
    _keras_input,
    _ops,
    _patches,
    _random,
    _rows,
)
from pardev.tensorflow._types import Nest

_DEFAULT_TIMEOUT = 600.0

# TensorFlow's own parallel device and DTensor both count from CUSTOM:0.
_device_numbers = itertools.count(1000)
_registration_lock = threading.Lock()
# Tensors may outlive every other reference to their device.
_devices: list[ParallelDevice] = []

_Init = TypeVar("_Init", bound=Callable[..., None])


class Drift(NamedTuple):
    """A variable whose replicas differ, and their largest distance from rank 0."""

    name: str
    difference: float
    variable: tf.Variable


class _Scopes(threading.local):
    current: Any = None


def _struct_version(host: str) -> int:
    """The version of TFE_CustomDevice that this TensorFlow was built with."""
    device, _ = _pywrap_parallel_device.GetParallelDeviceCapsules(
        f"{host}/device:CUSTOM:0", []
    )
    return _adapter.struct_version(device)


def _variables_of(source: Any) -> list[tuple[str, tf.Variable]]:
    """Names and tf.Variables, from a nest of variables, models and optimizers."""
    found = []
    for item in tf.nest.flatten(source):
        for variable in getattr(item, "variables", [item]):
            if isinstance(variable, tf.Variable):
                found.append((variable.name, variable))
            elif isinstance(getattr(variable, "value", None), tf.Variable):
                found.append((variable.path, variable.value))  # Keras's wrapper.
            else:
                raise TypeError(f"expected a variable or a model, got {variable!r}")
    return found


def _processes_of(communicator: Any) -> tuple[bool, int | None]:
    """Whether it means the world, as a wrong value does; and its handle in MPI."""
    if hasattr(communicator, "py2f"):
        return False, communicator.py2f()
    return not isinstance(communicator, str) or communicator != "self", None


def _fails_everywhere(init: _Init) -> _Init:
    """Tells the other processes of an error that comes before this one joins them.

    They would otherwise pair their creation with this process's next.
    """

    @functools.wraps(init)
    def checked(self: ParallelDevice, /, *args: Any, **kwargs: Any) -> None:
        self._has_joined = False
        try:
            init(self, *args, **kwargs)
        except Exception as error:
            if not self._has_joined:
                timeout = args[2] if len(args) > 2 else kwargs.get("timeout")
                if not (isinstance(timeout, int | float) and timeout > 0):
                    timeout = _DEFAULT_TIMEOUT
                processes = _processes_of(kwargs.get("communicator"))
                _adapter.refuse(*processes, describe(error)[1].decode(), timeout)
            raise

    return cast(_Init, checked)


class ParallelDevice:
    """Several TensorFlow devices as one, on which each op runs on all of them.

    Failures of ops and collectives are tf.errors.OpError, and the next call
    works. The collectives take a tensor or a nest of them, are differentiable,
    and work eagerly, in or out of the scope, and inside a tf.function.
    """

    __module__ = "pardev.tensorflow"
    _has_joined: bool

    @_fails_everywhere
    def __init__(
        self,
        components: Iterable[str | tf.config.LogicalDevice],
        strict: bool = False,
        timeout: float = _DEFAULT_TIMEOUT,
        *,
        deterministic: bool = False,
        communicator: Any = "world",
        backend: str | None = None,
    ) -> None:
        """Registers the device, which lasts as long as TensorFlow's context.

        That initializes the context, so configure logical devices first.

        Args:
          components: Local or remote devices, such as "CPU:1", or the names of
            other devices of this class. One may repeat.
          strict: Refuses implicit copies on and off the device, and ops outside
            its scope, as TensorFlow's own parallel device does.
          timeout: Seconds that a call may go on while no replica returns or
            enters a collective. May be math.inf.
          deterministic: Combines values in rank order across processes too.
          communicator: The processes that the device spans: "world" for all
            that a launcher started, "self" for this one alone, or an mpi4py
            communicator.
          backend: Forces "shared_memory" or "mpi", or for GPUs "nccl" or "cuda".

        Raises:
          pardev.Error: A component is unknown, the timeout is not positive, or
            pardev does not know this TensorFlow's custom device interface.
            Also if another process has passed a bad argument.
        """
        if isinstance(components, str):
            raise TypeError(f"components is a list of names, not {components!r}")
        self.components = tuple(
            device_util.canonicalize(getattr(name, "name", name)) for name in components
        )
        if not self.components:
            raise ValueError("ParallelDevice requires at least one component.")
        if not timeout > 0:
            raise Error("INVALID_ARGUMENT", f"the timeout is {timeout}, not positive")
        if backend not in (None, "shared_memory", "mpi", "nccl", "cuda"):
            raise Error(
                "INVALID_ARGUMENT",
                f"backend is {backend!r}, not shared_memory, mpi, nccl or cuda",
            )
        if communicator not in ("world", "self") and not hasattr(communicator, "py2f"):
            raise ValueError(
                'communicator is "world", "self" or an mpi4py communicator, not '
                f"{communicator!r}"
            )
        self.strict = strict
        self._scopes = _Scopes()

        eager = context.context()
        eager.ensure_initialized()
        host = eager.host_address_space()
        with _registration_lock, tf.init_scope():
            self.name = f"{host}/device:CUSTOM:{next(_device_numbers)}"
            arguments = _adapter.Arguments(
                self.components, self.name, strict, timeout, deterministic, backend
            )
            join_world, handle = _processes_of(communicator)
            self._has_joined = True
            registration = _adapter.register(
                context=eager._handle,
                struct_version=_struct_version(host),
                arguments=arguments,
                join_world=join_world,
                communicator=handle,
                main_thread=threading.main_thread().ident or 0,
            )
            for module in _patches, _eager, _empty, _keras_input:
                module.install()
            remote = [c for c in self.components if not c.startswith(f"{host}/")]
            self._group = _ops.Group(self.name, registration, self.components, remote)
            _devices.append(self)
        self._name = self.name  # As TensorFlow's class has it.
        # Lets tf.function see whether a variable that it created has its value.
        parallel_device._all_parallel_devices[self.name] = self
        for line in registration.warnings:
            warnings.warn(line, RuntimeWarning, stacklevel=3)

    def __repr__(self) -> str:
        return f"ParallelDevice({list(self.components)}, strict={self.strict})"

    @property
    def device_ids(self) -> tf.Tensor:
        """Each replica's rank, as an int32 scalar."""
        return self._group.ids

    @property
    def size(self) -> int:
        """The number of replicas in this process."""
        return self._group.registration.size

    @property
    def first_rank(self) -> int:
        """The rank of this process's first replica."""
        return self._group.registration.first_rank

    @property
    def global_size(self) -> int:
        """The number of replicas in all processes."""
        return self._group.registration.global_size

    @property
    def backend(self) -> str:
        """What moves the data of collectives, such as "shared_memory" or "nccl"."""
        return self._group.registration.backend

    def __enter__(self) -> ParallelDevice:
        """Places this thread's ops and new variables on the device."""
        if self._scopes.current is not None:
            raise AssertionError("this thread is in the device's scope already")
        _require_eager("The scope")
        scope = tf.device(self.name)
        scope.__enter__()
        self._scopes.current = scope
        return self

    def __exit__(self, *exception: object) -> None:
        scope, self._scopes.current = self._scopes.current, None
        scope.__exit__(*exception)
        _random.retire_parallel_generator()

    def cancel(self) -> None:
        """Makes the running ops fail with CancelledError. From any thread."""
        self._group.registration.cancel()

    def pack(self, tensors: Sequence[Nest]) -> Nest:
        """Makes parallel tensors from one tensor, or nest, per component.

        Variables are read. Differentiable.
        """
        _require_eager("pack")
        if len(tensors) != len(self.components):
            raise ValueError(
                f"pack takes one tensor for each of the {len(self.components)} "
                f"components, but got {len(tensors)}"
            )
        if all(type(tensor) is ops.EagerTensor for tensor in tensors):
            return self._group.pack(list(tensors))
        with tf.device(None):
            values = _read_variables(list(tensors))
        return tf.nest.map_structure(self._pack_one, *values)

    def _pack_one(self, *parts: Any) -> Any:
        if all(isinstance(part, tf.Tensor) for part in parts):
            return self._group.pack([*parts])
        # A composite, such as a ragged tensor, whose shapes may differ.
        first, *others = map(tf.type_spec_from_value, parts)
        spec = first.most_specific_common_supertype(others)
        if spec is None:
            raise ValueError(
                f"cannot pack different kinds of value: {[first, *others]}"
            )
        pieces = [tf.nest.flatten(part, expand_composites=True) for part in parts]
        packed = [self._group.pack([*piece]) for piece in zip(*pieces, strict=True)]
        result = tf.nest.pack_sequence_as(spec, packed, expand_composites=True)
        if isinstance(result, tf.data.Dataset):
            result._pardev_packed = True
        return result

    def unpack(self, parallel_tensor: Nest) -> list[Nest]:
        """Returns one tensor, or nest, per component, without a copy.

        Variables are read. Differentiable.
        """
        _require_eager("unpack")
        if type(parallel_tensor) is ops.EagerTensor:
            return self._unpack_one(parallel_tensor)
        for variable in tf.nest.flatten(parallel_tensor):
            if isinstance(variable, tf.Variable):
                self._require_own("variable", variable)
        with tf.device(self.name):
            value = _read_variables(parallel_tensor)
        leaves = [
            self._unpack_one(leaf)
            for leaf in tf.nest.flatten(value, expand_composites=True)
        ]
        return [
            tf.nest.pack_sequence_as(
                value, [leaf[index] for leaf in leaves], expand_composites=True
            )
            for index in range(len(self.components))
        ]

    def _unpack_one(self, tensor: tf.Tensor) -> list[tf.Tensor]:
        self._require_own("tensor", tensor)
        return self._group.unpack(tensor, len(self.components))

    def _require_own(self, what: str, value: tf.Tensor | tf.Variable) -> None:
        if value.device != self.name:
            raise ValueError(
                f"the {what} lives on {value.device}, not on {self.name}; create it "
                "in that parallel device's scope"
            )

    def all_reduce(self, x: Nest, op: str = "sum") -> Nest:
        """Gives every replica the reduction of all replicas' `x`.

        `op` is sum, mean, prod, min or max, or the bitwise and, or or xor.
        """
        return self._collective("all_reduce", x, reduction=op)

    def broadcast(self, x: Nest, root: int = 0) -> Nest:
        """Gives every replica the `x` of rank `root`. All shapes must agree."""
        return self._collective("broadcast", x, root=root)

    def all_gather(self, x: Nest) -> Nest:
        """Joins all replicas' `x` along the first axis, in which they may differ.

        A scalar counts as one row.
        """
        return self._collective("all_gather", x)

    def _collective(
        self, kind: str, x: Nest, reduction: str = "sum", root: int = 0
    ) -> Nest:
        step = _intercept.current.step  # AutoGraph cannot convert ":=".
        if step is not None and step.shard.device is self:
            return step.collective(kind, x, reduction, root)
        if _intercept.current.unsplit:  # Each replica stands for all.
            return x
        if type(x) is ops.EagerTensor:
            return self._group.collective(kind, [x], reduction, root)[0]
        return self._map_all(
            lambda leaves: self._group.collective(kind, leaves, reduction, root), x
        )

    def _map_all(
        self, function: Callable[[list[tf.Tensor]], list[tf.Tensor]], x: Nest
    ) -> Nest:
        """Calls `function` once, on all leaves of `x` but those that are None."""
        self._group.check_keys(x)
        leaves = tf.nest.flatten(x)
        with self._group.scope():
            tensors = [tf.convert_to_tensor(v) for v in leaves if v is not None]
            results = iter(function(tensors))
        return tf.nest.pack_sequence_as(
            x, [None if leaf is None else next(results) for leaf in leaves]
        )

    def split(self, batch: Nest) -> Nest:
        """Gives each replica its run of the rows of `batch`, in rank order.

        The first `rows % global_size` replicas get one row more than the rest,
        who may get none. `batch` is a nest of arrays or tensors with equally many
        rows: ordinary ones, or parallel ones that hold the whole batch on each
        replica, as an iterator in the scope gives. Works inside a tf.function.
        """
        _rows.check(batch)
        return tf.nest.map_structure(self._split_one, batch)

    def _split_one(self, x: Any) -> Any:
        if x is None:
            return None
        on_host = tf.executing_eagerly() and not _rows.is_on(self.name, x)
        if on_host and self.size == len(self.components):
            base, extra = divmod(x.shape[0], self.global_size)
            ranks = range(self.first_rank, self.first_rank + self.size + 1)
            edges = [base * rank + min(rank, extra) for rank in ranks]
            with tf.device(None):
                runs = [_rows.between(x, *run) for run in itertools.pairwise(edges)]
                return self.pack([_rows.to_tensor(run) for run in runs])
        with self._group.scope():
            x = _rows.to_tensor(x)
            bounds = _rows.bounds(_rows.count(x), self.device_ids, self.global_size)
            return _rows.between(x, *bounds)

    def average_gradients(self, gradients: Nest, count: Any = None) -> Nest:
        """Averages each gradient over the replicas, weighted by `count`.

        If each replica's loss is the mean over its `count` examples, the result
        is the gradient of the mean over the whole batch. `count` is a scalar on
        the device, such as tf.shape(x)[0]; None weighs the replicas equally. A
        replica without examples adds nothing, even if its gradients are NaN.
        None stays None, and sparse gradients become dense.
        """
        if count is None:
            return self.all_reduce(gradients, "mean")

        def average(tensors: list[tf.Tensor]) -> list[tf.Tensor]:
            own = tf.cast(count, tf.float64)
            if own.shape.rank not in (0, None):
                raise ValueError(f"count must be a scalar, but has shape {own.shape}")
            share = tf.math.divide_no_nan(own, self.all_reduce(own))
            dtypes = dict.fromkeys(tensor.dtype for tensor in tensors)
            if not all(dtype.is_floating for dtype in dtypes):
                raise TypeError(f"only floats can be averaged, not {list(dtypes)}")
            shares = {dtype: tf.cast(share, dtype) for dtype in dtypes}
            weighted = [tf.raw_ops.MulNoNan(x=t, y=shares[t.dtype]) for t in tensors]
            return self._group.collective("all_reduce", weighted)

        return self._map_all(average, gradients)

    def reduce_mean(self, x: tf.Tensor) -> tf.Tensor:
        """The mean of all elements on all replicas, however many each has."""
        with self._group.scope():
            x = tf.convert_to_tensor(x)
            total, count = self.all_reduce(
                [tf.reduce_sum(tf.cast(x, tf.float64)), tf.size(x, tf.int64)]
            )
            return tf.cast(total / tf.cast(count, tf.float64), x.dtype)

    def broadcast_variables(self, variables: Any, root: int = 0) -> None:
        """Gives all replicas the values of rank `root`.

        `variables` is a variable, a model or an optimizer, or a nest of those.
        """
        targets = _variables_of(variables)
        for name, variable in targets:
            self._require_own(f"variable {name}", variable)
        with self._group.scope():
            for _, variable in targets:
                variable.assign(self.broadcast(variable, root), read_value=False)

    def drifted_variables(self, variables: Any) -> list[Drift]:
        """Lists those of `variables` whose value differs between the replicas.

        Takes what broadcast_variables does. NaN equals NaN.
        """
        _require_eager("drifted_variables")
        drifted = []
        for name, variable in _variables_of(variables):
            if variable.device != self.name:
                continue  # It exists once.
            with self._group.scope():
                own = tf.convert_to_tensor(variable)
                first = self.broadcast(own)
                differs = (own != first) & ((own == own) | (first == first))
                distance = tf.abs(tf.cast(own, tf.float64) - tf.cast(first, tf.float64))
                distances = tf.boolean_mask(
                    tf.reshape(distance, [-1]), tf.reshape(differs, [-1])
                )
                largest = self.all_reduce(
                    tf.reduce_max(tf.concat([distances, [-1.0]], axis=0)), "max"
                )
            if (difference := float(_ops.first_replica(largest).numpy())) != -1:
                drifted.append(Drift(name, difference, variable))
        return drifted

    def replica_seed(self, seed: int | tf.Tensor) -> tf.Tensor:
        """A different stateless seed for each replica, from one or two integers."""
        with self._group.scope():
            pair = tf.convert_to_tensor(seed, dtype_hint=tf.int64)
            if pair.shape.rank == 0:
                pair = tf.stack([pair, tf.zeros_like(pair)])
            return tf.random.fold_in(pair, tf.cast(self.device_ids, pair.dtype))

    def vary_dropout(self, model: Any) -> None:
        """Has the random layers of a Keras model draw differently per replica.

        That holds in the scope, and in training, but not in predict or export.
        Their state stays equal, so it can be saved and does not count as drift.
        """
        _keras.vary_dropout(self, model)

    def distribute(self, model: Any) -> None:
        """Makes a Keras model's fit, evaluate and predict split each batch.

        They give the results of one device. Create and compile the model in the
        device's scope; frozen layers may come from outside it. Also does what
        broadcast_variables and vary_dropout do.
        """
        _keras.distribute(self, model)


def unpack(tensor: tf.Tensor) -> list[tf.Tensor]:
    """Unpacks `tensor` on whichever parallel device it lives."""
    components: list[tf.Tensor] = parallel_device.unpack(tensor)
    return components


def _require_eager(what: str) -> None:
    if not tf.executing_eagerly():
        raise NotImplementedError(
            f"{what} of a ParallelDevice cannot be used inside `tf.function`. Call "
            "the function on the device instead:\n\nwith device:\n  f()"
        )


def _read_variables(nest: Nest) -> Nest:
    """Replaces variables by their values, and refuses what is not a tensor."""

    def check(leaf: Any) -> Any:
        if isinstance(leaf, tf.Tensor | tf.Variable | composite_tensor.CompositeTensor):
            return leaf
        if isinstance(getattr(leaf, "value", None), tf.Variable):
            return leaf.value  # Keras's wrapper.
        raise ValueError(
            f"expected a tensor, got {leaf!r}; convert it with tf.constant first"
        )

    return variable_utils.convert_variables_to_tensors(
        tf.nest.map_structure(check, nest)
    )
