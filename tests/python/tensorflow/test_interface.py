"""What programs written for TensorFlow's own parallel device rely on."""

import itertools
import re

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python.distribute.parallel_device import parallel_device
from tensorflow.python.eager import context
from tensorflow.python.ops import collective_ops

import pardev
import pardev.tensorflow
from pardev.tensorflow import _device

keys = itertools.count(100)


def native_sum(x):
    """TensorFlow's own collective."""
    key = next(keys)
    return collective_ops.all_reduce_v2(x, 2, group_key=key, instance_key=key)


def test_names(either):
    prefix = "/job:localhost/replica:0/task:0/device:"
    assert either.components == (f"{prefix}CPU:0", f"{prefix}CPU:1")
    assert (either.size, either.first_rank, either.global_size) == (2, 0, 2)


def test_constants_in_the_scope(either):
    with either:
        total = tf.constant(1.0) + tf.constant(2.0)
        zeros = tf.zeros([tf.identity(tf.constant(10))])
    assert total.device == either.name
    either.expect(total, 3.0, 3.0)
    either.expect(zeros, [0.0] * 10, [0.0] * 10)


def test_device_ids(either):
    either.expect(either.device_ids, 0, 1)
    assert either.device_ids.dtype == tf.int32
    assert [i.device for i in either.unpack(either.device_ids)] == [*either.components]


@pytest.mark.parametrize("components", [["CPU:0", "CPU:1"], ["CPU:0", "CPU:0"]])
def test_variables_are_independent(make, components):
    device = make(components, strict=True)
    start, change = device.of(20.0, 20.0), device.of(3.0, -2.0)
    with device:
        variable = tf.Variable(start)
        variable.assign_add(change)
    device.expect(variable, 23.0, 18.0)


def test_strict_refuses_implicit_copies(strict):
    plain, pair = tf.constant(1.0), strict.of(3.0, 3.0)
    with (
        pytest.raises(
            tf.errors.InvalidArgumentError,
            match="First pack non-parallel tensors for each device",
        ),
        strict,
    ):
        plain + plain
    with pytest.raises(tf.errors.UnimplementedError, match="unpack"):
        pair.numpy()
    with pytest.raises(RuntimeError, match="pack one"):
        plain._copy(device_name=strict.name)
    with pytest.raises(tf.errors.InternalError, match="parallel device explicitly"):
        pair + pair


def test_a_refused_input_is_abridged(strict):
    large = tf.ones([3] * 6)
    with pytest.raises(tf.errors.InvalidArgumentError) as error, strict:
        tf.identity(large)
    assert re.search(r"TensorHandle\(.{1,150}\[\.\.\.\], shape=", error.value.message)


def test_one_component_can_be_read(make):
    device = make(["CPU:1"], strict=True)
    with device:
        found = tf.constant([0])
        if tf.reduce_any(tf.constant([2, 3, 4]) == 4):
            found += 1
    assert device.values(found) == [[1]]


def test_text(either):
    pair = either.of([5.0, 6.0], [6.0, 7.0])
    with either:
        variable = tf.Variable(pair)
    for text in str(pair), repr(pair), str(variable), repr(variable):
        assert '"CPU:0": [5, 6], "CPU:1": [6, 7]' in text
    assert '"CPU:1": ["b"]' in str(either.of("a", "b"))


def test_generators(either):
    with either:
        same = tf.random.Generator.from_seed(0).normal([10])
        different = tf.random.Generator.from_seed(either.device_ids).normal([10])
    left, right = either.values(same)
    assert left == right
    left, right = either.values(different)
    assert left != right


def test_tensorflows_own_collectives(strict, compiled):
    pair = strict.of(-1.5, 3.5)
    with strict:
        total = compiled(native_sum)(pair)
    strict.expect(total, 2.0, 2.0)


def test_an_asynchronous_scope(either, compiled):
    pair = either.of(-1.5, 3.5)
    with context.async_scope(), either:
        native, ours = native_sum(pair), compiled(either.all_reduce)(pair)
    either.expect(native, 2.0, 2.0)
    either.expect(ours, 2.0, 2.0)


def test_tensorflows_own_broadcast(strict):
    key = next(keys)

    @tf.function
    def exchange(rank):
        def send():
            value = tf.constant([2.0])
            sent = collective_ops.broadcast_send(
                value * 3, [1], tf.float32, 2, key, key
            )
            with tf.control_dependencies([sent]):
                return tf.identity(value)

        def receive():
            return collective_ops.broadcast_recv([1], tf.float32, 2, key, key)

        return tf.switch_case(rank, [send, receive])

    with strict:
        result = exchange(strict.device_ids)
    assert strict.values(result) == [[2.0], [6.0]]


def test_misuse(either, three, make):
    one = tf.constant(1.0)
    with pytest.raises(ValueError, match="at least one"):
        make([])
    with pytest.raises(ValueError, match="each of the 2 components, but got 1"):
        either.pack([one])
    with pytest.raises(ValueError, match="expected a tensor"):
        either.pack([1.0, 2.0])
    with pytest.raises(ValueError, match="expected a tensor"):
        either.unpack(1.0)
    for foreign in one, three.device_ids, tf.Variable(1.0):
        with pytest.raises(ValueError, match="lives on"):
            either.unpack(foreign)
    with pytest.raises(ValueError, match="not a parallel device"):
        pardev.tensorflow.unpack(one)
    with either, pytest.raises(AssertionError), either:
        pass
    with pytest.raises(tf.errors.InvalidArgumentError, match="already a parallel"):
        either.pack([either.device_ids] * 2)
    for other in 1, 1j:
        with pytest.raises(tf.errors.InternalError, match="the same dtype"):
            either.of("text", other)
    with pytest.raises(tf.errors.InvalidArgumentError, match="into 2, not 1 into 3"):
        either._group.unpack(either.device_ids, 3)

    @tf.function
    def enter():
        with either:
            pass

    with pytest.raises(NotImplementedError, match=r"inside `tf\.function`"):
        enter()


def test_registration_errors(make, monkeypatch):
    with pytest.raises(pardev.Error, match=r"cannot use the component .*CPU:9"):
        make(["CPU:9"])
    with pytest.raises(pardev.Error, match="timeout"):
        make(["CPU:0"], timeout=0)
    taken = int(make(["CPU:0"]).name.rpartition(":")[2])
    monkeypatch.setattr(_device, "_device_numbers", itertools.count(taken))
    with pytest.raises(pardev.Error, match="ALREADY_EXISTS"):
        make(["CPU:0"])
    monkeypatch.setattr(_device, "_struct_version", lambda host: 5)
    with pytest.raises(pardev.Error, match=r"version 5 of .* only version 4") as error:
        make(["CPU:0"])
    assert error.value.code == "FAILED_PRECONDITION"


def test_beside_tensorflows_own_device(device):
    theirs = parallel_device.ParallelDevice(["CPU:0", "CPU:1"])
    assert theirs.pack([tf.ones([1]), tf.ones([2])]).shape.as_list() == [None]
    device.expect(device.device_ids, 0, 1)


def test_datasets_can_be_packed(either):
    datasets = [tf.data.Dataset.from_tensor_slices(v) for v in ([1, 2, 3], [2, 4, 6])]
    packed = either.pack(datasets)
    with either:
        iterator = iter(packed)
        first = next(iterator)
    assert either.values(first) == [1, 2]
    assert [int(next(part)) for part in either.unpack(iterator)] == [2, 4]


def test_structures(either):
    packed = either.pack([{"a": tf.constant(0.0)}, {"a": tf.constant(1.0)}])
    assert either.unpack(packed) == [{"a": 0.0}, {"a": 1.0}]


def test_variables_are_packed_and_unpacked_by_value(either):
    plain = [tf.Variable(0.0), tf.Variable(1.0)]
    outside = either.pack(plain)
    with either:
        inside = either.pack(plain)
        parallel = tf.Variable(inside)
    parts = either.unpack(parallel)
    for variable in plain:
        variable.assign(-10.0)
    with either:
        parallel.assign(-10.0)
    assert either.values(outside) == either.values(inside) == parts == [0.0, 1.0]


def test_a_function_captures_and_loops(either):
    with either:
        captured = tf.constant([1.0, 2.0])
    steps = either.of(1, 3)

    @tf.function
    def add_ones(steps):
        total = captured
        for _ in tf.range(steps):
            total += tf.ones_like(captured)
        return total

    with either:
        either.expect(add_ones(steps), [2.0, 3.0], [4.0, 5.0])


@pytest.mark.parametrize(
    ("reduce", "value", "slope"),
    [(tf.math.reduce_euclidean_norm, 5**0.5, 5**-0.5), (tf.reduce_sum, 5.0, 1.0)],
)
def test_gradients_of_reductions(either, reduce, value, slope):
    with either, tf.GradientTape() as tape:
        x = tf.ones([5, 5])
        tape.watch(x)
        y = reduce(x, axis=tf.constant(1))
    with either:
        gradient = tape.gradient(y, x)
    assert y.device == gradient.device == either.name
    either.expect(y, *[[value] * 5] * 2)
    either.expect(gradient, *[np.full((5, 5), slope)] * 2)


def test_variables_created_in_a_function(either):
    variables = []

    @tf.function
    def scale(x):
        if not variables:
            variables.append(tf.Variable(2.0))
            variables.append(tf.Variable(lambda: tf.constant(2.0)))
            variables.append(tf.Variable(variables[0] + 0))
            with tf.init_scope():
                variables.append(tf.Variable(tf.constant(2.0)))
        for variable in variables:
            x *= variable
        return x

    with either:
        either.expect(scale(tf.constant(1.0)), 16.0, 16.0)


def test_different_shapes(either):
    uneven = either.of([1.0, 2.0], [5.0])
    with either:
        doubled = uneven * 2.0
        either.expect(tf.size(doubled), 2, 1)
    assert doubled.shape.as_list() == [None]
    either.expect(doubled, [2.0, 4.0], [10.0])
    assert either.of(np.ones((2, 3, 4)), np.ones((1, 3, 5))).shape.as_list() == [
        None,
        3,
        None,
    ]
    with pytest.raises(
        tf.errors.UnimplementedError, match="not all have the same rank"
    ):
        _ = either.of([1.0, 2.0], [[5.0]]).shape


def test_ops_that_may_need_no_kernel(either):
    x, scalar = either.of(np.ones((2, 3)), np.ones((3, 2))), either.of(1.0, 2.0)
    none = either.of([], [], dtype=tf.int32)
    with either:
        either.expect(tf.shape(x), [2, 3], [3, 2])
        either.expect(tf.shape(scalar), [], [])
        assert tf.shape(x, tf.int64).dtype == tf.int64
        either.expect(tf.reshape(x, tf.shape(x)), np.ones((2, 3)), np.ones((3, 2)))
        either.expect(tf.reshape(x, [2, 3]), np.ones((2, 3)), np.ones((2, 3)))
        either.expect(tf.reduce_sum(x, none), np.ones((2, 3)), np.ones((3, 2)))
        either.expect(tf.reduce_sum(x, [0]), [2, 2, 2], [3, 3])
        with pytest.raises(tf.errors.InvalidArgumentError):
            tf.reshape(x, none)


@pytest.mark.parametrize("synchronized", [True, False])
def test_a_training_step(strict, synchronized):
    x = strict.of([[-0.5]], [[0.5]])
    with strict:
        kernel, bias = tf.Variable(tf.ones([1, 5])), tf.Variable(tf.ones([5]))
        strict.expect(tf.constant([[2.0]]) @ kernel + bias, *[[[3.0] * 5]] * 2)
        with tf.GradientTape() as tape:
            loss = (x @ kernel + bias - tf.range(5.0)) ** 2
        gradients = tape.gradient(loss, [kernel, bias])
        for variable, gradient in zip([kernel, bias], gradients, strict=True):
            variable.assign_sub(
                0.01 * (native_sum(gradient) if synchronized else gradient)
            )
    if synchronized:
        strict.expect(kernel, *[[[0.99] * 5]] * 2)
        strict.expect(bias, *[[0.96, 1.00, 1.04, 1.08, 1.12]] * 2)
    else:
        strict.expect(
            bias, [0.99, 1.01, 1.03, 1.05, 1.07], [0.97, 0.99, 1.01, 1.03, 1.05]
        )
        assert [drift.variable for drift in strict.drifted_variables(kernel)] == [
            kernel
        ]


def test_nested_devices(make, device, compiled):
    outer = make([device.name, "CPU:2"])
    x = outer.pack([device.of(1.0, 2.0), tf.constant(3.0)])
    with outer:
        tripled = x * 3.0
        total = compiled(outer.all_reduce)(x)
    inner, last = outer.unpack(tripled)
    device.expect(inner, 3.0, 6.0)
    assert (float(last), last.device) == (9.0, outer.components[1])
    assert float(total) == 6.0
    inner, last = outer.unpack(outer.split(np.arange(4)))
    assert [*device.values(inner), last.numpy().tolist()] == [[0, 1], [2], [3]]
