"""The adapter's ops, eager and in graphs, and their gradients."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

import tensorflow as tf
from tensorflow.python import pywrap_tfe
from tensorflow.python.eager import context, core, execute, record
from tensorflow.python.framework import op_def_library
from tensorflow.python.ops import handle_data_util
from tensorflow.python.util import nest as nest_util

from pardev.tensorflow import _adapter

_COLLECTIVE = "PardevCollective"

# The shape of a token's empty value, by which its captures are recognized.
_TOKEN_SHAPE = [0, 0x7DE7]

# By device name. TensorFlow never unregisters a device.
groups: dict[str, Group] = {}


class ComponentsDifferError(tf.errors.UnimplementedError, TypeError):  # type: ignore[misc]
    """A tensor cannot be read as one value.

    TensorFlow takes a TypeError to mean that a size is symbolic, and then leaves
    it to an op, as it must here.
    """


def in_scope(name: str | None = None) -> bool:
    """Whether ops go to that parallel device, or any. Also while tracing."""
    device = context.context().device_name
    return device in groups and name in (None, device)


def first_replica(x: Any) -> Any:
    """The ordinary tensor of this process's first replica."""
    group = groups.get(getattr(x, "device", ""))
    return x if group is None else group.replicas(x)[0]


def is_token(tensor: tf.Tensor) -> bool:
    """Whether `tensor`, in a graph, stands for a group's token."""
    if tensor.dtype != tf.resource:
        return False
    values = handle_data_util.get_resource_handle_data(tensor).shape_and_type
    return any([d.size for d in value.shape.dim] == _TOKEN_SHAPE for value in values)


class Group:
    """The replicas of one registered device."""

    def __init__(
        self,
        name: str,
        registration: _adapter.Registration,
        components: Sequence[str],
        remote: Sequence[str],
    ) -> None:
        self.name = name
        self.registration = registration
        self.components = len(components)
        self._names = components
        self._remote = remote
        # Tells a kernel which replica it works for, and orders the collectives.
        (self._token,) = self._execute("PardevReplica", [], None, 1)
        handle_data_util.set_handle_data(
            self._token,
            handle_data_util.create_handle_data(
                tf.TensorShape(_TOKEN_SHAPE), tf.float32
            ),
        )
        with self.scope():  # A loop's gradient asks for the shape of its value.
            tf.raw_ops.AssignVariableOp(
                resource=self._token, value=tf.zeros(_TOKEN_SHAPE)
            )
        (self.ids,) = self._execute("PardevDeviceIds", [], None, 1)
        groups[name] = self

    def renew_ids(self) -> None:
        """After a cluster update: a worker that is replaced takes its id along."""
        if self._remote:
            with contextlib.suppress(tf.errors.OpError):  # One is still missing.
                (self.ids,) = self._execute("PardevDeviceIds", [], None, 1)

    def scope(self) -> contextlib.AbstractContextManager[object]:
        """Places eager ops on the device. A graph is placed by its call."""
        if not tf.executing_eagerly():
            return contextlib.nullcontext()
        scope: contextlib.AbstractContextManager[object] = tf.device(self.name)
        return scope

    def _execute(
        self,
        op: str,
        inputs: list[tf.Tensor],
        attributes: tuple[object, ...] | None,
        outputs: int,
    ) -> list[tf.Tensor]:
        try:
            results: list[tf.Tensor] = pywrap_tfe.TFE_Py_Execute(
                context.context()._handle, self.name, op, inputs, attributes, outputs
            )
        except core._NotOkStatusException as error:
            raise core._status_to_exception(error) from None
        return results

    def pack(self, components: list[tf.Tensor]) -> tf.Tensor:
        parts = components
        if len({part.device for part in parts} & groups.keys()) > 1:
            # TensorFlow gives no op inputs on two custom devices.
            with record.stop_recording():
                parts = [
                    replica
                    for name, part in zip(self._names, parts, strict=True)
                    for replica in self._replicas_on(name, part)
                ]
        (packed,) = self._execute("PardevPack", parts, None, 1)
        if record.could_possibly_record():
            record.record_operation(
                "PardevPack",
                [packed],
                components,
                functools.partial(self._pack_gradient, len(components)),
            )
        return packed

    def _replicas_on(self, name: str, part: tf.Tensor) -> list[tf.Tensor]:
        if part.device in groups and part.device != name:
            raise tf.errors.InvalidArgumentError(
                None, None, f"the tensor to pack for {name} lives on {part.device}"
            )
        if name not in groups:
            return [part]
        with groups[name].scope():
            return groups[name].replicas(tf.identity(part))

    def replicas(self, packed: tf.Tensor) -> list[tf.Tensor]:
        """Unpacks nested devices too."""
        return [
            replica
            for part in self.unpack(packed, self.components)
            for replica in (
                groups[part.device].replicas(part) if part.device in groups else [part]
            )
        ]

    def unpack(self, packed: tf.Tensor, count: int) -> list[tf.Tensor]:
        components = self._execute("PardevUnpack", [packed], None, count)
        if record.could_possibly_record():
            record.record_operation(
                "PardevUnpack", components, [packed], self._unpack_gradient
            )
        return components

    def _pack_gradient(self, count: int, gradient: tf.Tensor) -> list[tf.Tensor]:
        with self.scope():
            return self.unpack(tf.identity(tf.convert_to_tensor(gradient)), count)

    def _unpack_gradient(self, *gradients: tf.Tensor) -> list[tf.Tensor]:
        # In the device's scope, each is a parallel tensor of equal components.
        plain = [
            self.unpack(gradient, len(gradients))[index]
            if gradient.device == self.name
            else gradient
            for index, gradient in enumerate(map(tf.convert_to_tensor, gradients))
        ]
        return [self.pack(plain)]

    def collective(
        self,
        kind: str,
        inputs: Sequence[tf.Tensor],
        reduction: str = "sum",
        root: int = 0,
        token: tf.Tensor | None = None,
    ) -> list[tf.Tensor]:
        """Runs the collective on each of `inputs`, as one op."""
        if not inputs:
            return []
        attributes = ("kind", kind, "reduction", reduction, "root", root)
        if tf.executing_eagerly():
            operands = [*inputs, self._token]
            outputs = self._execute(_COLLECTIVE, operands, attributes, len(inputs))
        else:
            op = self._trace(kind, inputs, reduction, root, token)
            operands, outputs = list(op.inputs), list(op.outputs)
        if execute.must_record_gradient():
            execute.record_gradient(
                _COLLECTIVE, operands, (*attributes, "group", self.name), outputs
            )
        return outputs

    def uneven_datasets_error(self, lengths: Sequence[int]) -> Exception:
        short, long = (
            self.registration.first_rank + lengths.index(extreme(lengths))
            for extreme in (min, max)
        )
        error: Exception = tf.errors.InvalidArgumentError(
            None,
            None,
            f"the dataset of rank {short} ends before that of rank {long}; make them "
            "equally long, or split one dataset's batches",
        )
        return error

    def check_keys(self, nest: Any) -> None:
        """Fails in all processes unless their dicts in `nest` have the same keys."""
        replicas = self.registration.global_size
        if self.registration.size == replicas:
            return
        paths = [path for path, _ in nest_util.flatten_with_tuple_paths(nest)]
        if not any(isinstance(key, str) for path in paths for key in path):
            return
        keys = ", ".join("/".join(map(str, path)) for path in paths)
        with self.scope():
            own = tf.constant([ord(letter) for letter in f"{{{keys}}}"])
            everyone = self.collective("all_gather", [own])[0]
            text, expected = (
                tf.strings.unicode_encode(letters, "UTF-8")
                for letters in (everyone, tf.tile(own, [replicas]))
            )
            tf.debugging.Assert(
                text == expected, ["the keys differ between processes; by rank:", text]
            )

    def _trace(
        self,
        kind: str,
        inputs: Sequence[tf.Tensor],
        reduction: str,
        root: int,
        token: tf.Tensor | None,
    ) -> tf.Operation:
        if self._remote:
            raise tf.errors.UnimplementedError(
                None,
                None,
                f"a collective inside a tf.function cannot reach {self._remote[0]}: "
                "the function runs in that remote worker, out of reach of this "
                "process's communicators; return the value, and call the "
                "collective eagerly",
            )
        _, _, op, results = op_def_library._apply_op_helper(
            _COLLECTIVE,
            inputs=inputs,
            replica=self._token if token is None else token,
            kind=kind,
            reduction=reduction,
            root=root,
            group=self.name,
        )
        for given, result in zip(inputs, results, strict=True):
            if kind != "all_gather":
                result.set_shape(given.shape)
            elif given.shape.rank is not None:
                result.set_shape([None, *given.shape[1:]])
        return op


class _Backward:
    """The gradients of one collective, for the sum of all replicas' losses."""

    def __init__(self, group: Group, token: tf.Tensor) -> None:
        self.run = functools.partial(group.collective, token=token)
        self._ids = group.ids

    @property
    def _rank(self) -> tf.Tensor:
        if tf.executing_eagerly():
            return self._ids
        # The backward graph of a loop or a branch cannot capture an eager tensor.
        graph = tf.compat.v1.get_default_graph()
        while hasattr(graph, "_forward_graph"):
            graph = graph.outer_graph
        return graph.capture(self._ids)

    def broadcast(self, total: tf.Tensor, root: int) -> tf.Tensor:
        return tf.where(tf.equal(self._rank, root), total, tf.zeros_like(total))

    def all_gather(self, total: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
        own_rows = tf.concat([tf.shape(x), [1]], axis=0)[0]  # A scalar is one row.
        (rows,) = self.run("all_gather", [own_rows])
        begin = tf.gather(tf.cumsum(rows, exclusive=True), self._rank)
        return tf.reshape(total[begin : begin + own_rows], tf.shape(x))

    def extreme(self, total: tf.Tensor, x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        chosen = tf.cast(tf.equal(x, y), total.dtype)
        (ties,) = self.run("all_reduce", [chosen])
        return total * chosen / ties

    def product(self, total: tf.Tensor, x: tf.Tensor) -> tf.Tensor:
        (everyone,) = self.run("all_gather", [tf.expand_dims(x, 0)])
        others = tf.math.cumprod(everyone, exclusive=True) * tf.math.cumprod(
            everyone, exclusive=True, reverse=True
        )
        return total * tf.gather(others, self._rank)


def _collective_gradient(
    op: tf.Operation, *gradients: tf.Tensor | None
) -> list[tf.Tensor | None]:
    kind, reduction, name = (
        tf.compat.as_str(op.get_attr(key)) for key in ("kind", "reduction", "group")
    )
    *inputs, token = op.inputs
    backward = _Backward(groups[name], token)
    wanted = [
        index
        for index, x in enumerate(inputs)
        if x.dtype.is_floating and gradients[index] is not None
    ]
    results: list[tf.Tensor | None] = [None] * len(op.inputs)
    with groups[name].scope():
        totals = backward.run(
            "all_reduce",
            [tf.convert_to_tensor(gradients[index]) for index in wanted],
            reduction="mean" if reduction == "mean" else "sum",
        )
        for index, total in zip(wanted, totals, strict=True):
            x = inputs[index]
            if kind == "broadcast":
                results[index] = backward.broadcast(total, op.get_attr("root"))
            elif kind == "all_gather":
                results[index] = backward.all_gather(total, x)
            elif reduction in ("min", "max"):
                results[index] = backward.extreme(total, x, op.outputs[index])
            elif reduction == "prod":
                results[index] = backward.product(total, x)
            else:
                results[index] = total
    return results


tf.RegisterGradient(_COLLECTIVE)(_collective_gradient)
