"""Ordinary tensors beside parallel ones, batches, Keras, and saving."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from pardev.tensorflow import _keras_input

rng = np.random.default_rng(0)
X = rng.normal(size=(11, 4)).astype(np.float32)
Y = rng.integers(3, size=11)


def test_equal_components_read_as_one(device):
    assert device.of([1, 2], [1, 2]).numpy().tolist() == [1, 2]
    assert float(device.of(2.5, 2.5)) == 2.5
    assert bool(device.of(True, True))
    assert device.of("long " * 9, "long " * 9).numpy() == b"long " * 9
    assert device.of(1j, 1j).numpy() == 1j
    for pair in (1, 2), ([1], [1, 1]), ("a", "b"), (1j, 2j), ([0.0], [-0.0]):
        with pytest.raises(tf.errors.UnimplementedError, match=r"differ.*unpack"):
            device.of(*pair).numpy()


def test_equal_components_format_as_one(device):
    same, different = device.of(1.5, 1.5), device.of(1.5, 2.5)
    assert f"{same:.4f} {same} {device.of(7, 7):03d}" == "1.5000 1.5 007"
    assert "2.5" in f"{different}"
    with pytest.raises(tf.errors.UnimplementedError, match=r"differ.*unpack"):
        format(different, ".4f")


def test_a_copy_goes_where_it_is_sent(device):
    pair = device.of(1.0, 1.0)
    with tf.device("CPU:3"):
        assert tf.identity(pair).backing_device.endswith("CPU:3")


def test_ordinary_inputs_are_mirrored(device):
    device.expect(device.device_ids + tf.constant(10), 10, 11)


def test_an_ordinary_variable_is_written_once(device, compiled):
    plain = tf.Variable([1.0, 2.0])
    with device:
        compiled(lambda x: plain.assign_add(x))(tf.ones([2]))
        rows = compiled(lambda i: tf.gather(plain, i))(device.device_ids)
    assert plain.numpy().tolist() == [2.0, 3.0]
    assert device.values(rows) == [2.0, 3.0]
    with pytest.raises(tf.errors.UnimplementedError, match="runs once"), device:
        compiled(lambda x: plain.assign_add(x))(device.of([1.0, 1.0], [2.0, 2.0]))
    assert plain.numpy().tolist() == [2.0, 3.0]


def test_a_function_may_only_read_an_ordinary_variable(device):
    plain = tf.Variable(2)
    with device:
        own = tf.Variable(device.device_ids)
        read = tf.function(lambda: own * plain)
        assert device.values(tf.function(lambda: read() + 1)()) == [1, 3]
        with pytest.raises(tf.errors.InvalidArgumentError, match="device's scope"):
            tf.function(lambda: own * plain.assign_add(1))()
    assert int(plain) == 2


def test_files_are_written_once(device, tmp_path):
    names = [str(tmp_path / name) for name in "ab"]
    with device:
        tf.io.write_file(device.of(*names), device.of("left", "right"))
        with pytest.raises(tf.errors.UnimplementedError, match="differ"):
            tf.io.write_file(names[0], device.of("x", "y"))
        writer = tf.summary.create_file_writer(str(tmp_path / "log"))
        with writer.as_default():
            tf.summary.write("loss", 1.0, step=0)
        writer.close()
    assert [(tmp_path / name).read_text() for name in "ab"] == ["left", "right"]
    (log,) = (tmp_path / "log").iterdir()
    assert log.read_bytes().count(b"loss") == 1


def test_the_ways_to_write_from_a_training_function(device, tmp_path):
    writer = tf.summary.create_file_writer(str(tmp_path / "log"))
    with device:
        weight = tf.Variable(1.0)

    @tf.function
    def step():
        if device.device_ids == 0:
            tf.io.write_file(str(tmp_path / "rank"), tf.as_string(device.device_ids))
        return device.reduce_mean(weight.assign_add(1.0))

    with device, writer.as_default():
        tf.summary.write("loss", step(), step=0)
    writer.close()
    assert (tmp_path / "rank").read_text() == "0"
    (log,) = (tmp_path / "log").iterdir()
    _, event = tf.compat.v1.train.summary_iterator(str(log))
    assert tf.make_ndarray(event.summary.value[0].tensor) == 2.0


@pytest.mark.parametrize("source", ["arrays", "tensors", "function", "iterator"])
def test_split(three, source):
    batch = {"x": np.arange(8).reshape(4, 2), "y": (np.arange(4), None)}
    if source == "iterator":
        with three:
            batch = next(iter(tf.data.Dataset.from_tensors(batch)))
    elif source != "arrays":
        batch["x"] = tf.constant(batch["x"])
    with three:
        split = tf.function(three.split) if source == "function" else three.split
        shards = split(batch)
    assert three.values(shards["x"]) == [[[0, 1], [2, 3]], [[4, 5]], [[6, 7]]]
    assert three.values(shards["y"][0]) == [[0, 1], [2], [3]]


def test_split_a_ragged_batch(device):
    shards = device.unpack(device.split(tf.ragged.constant([[1], [2, 3], [4]])))
    assert [shard.to_list() for shard in shards] == [[[1], [2, 3]], [[4]]]


def test_split_ragged_and_sparse_batches_made_in_the_scope(device):
    with device:
        batch = tf.ragged.constant([[1], [2, 3], [4]]), tf.sparse.from_dense(X[:3])
        ragged, sparse = map(device.unpack, device.split(batch))
    assert [shard.to_list() for shard in ragged] == [[[1], [2, 3]], [[4]]]
    np.testing.assert_array_equal(tf.sparse.to_dense(sparse[1]), X[2:3])


@pytest.mark.parametrize("rows", [4, 2])
def test_split_a_sparse_batch(three, compiled, rows):
    batch = tf.sparse.from_dense(X[:rows])
    with three:
        shards = compiled(three.split)(batch)
    assert shards.shape.as_list() == [None, 4]
    parts = [tf.sparse.to_dense(part).numpy() for part in three.unpack(shards)]
    for part, expected in zip(parts, np.array_split(X[:rows], 3), strict=True):
        np.testing.assert_array_equal(part, expected)


@pytest.mark.parametrize("noise_shape", [None, (None, 1)])
def test_eager_dropout_on_uneven_shards(device, noise_shape):
    def drop(x):
        return keras.layers.Dropout(0.5, noise_shape, seed=1)(x, training=True)

    expected = drop(X[:3]).numpy(), drop(X[3:5]).numpy()
    with device:
        device.expect(drop(device.split(X[:5])), *expected)


def test_split_refuses_what_is_no_batch(device):
    with pytest.raises(ValueError, match=r"differ in rows: \[2, 3\]"):
        device.split((np.ones(2), np.ones(3)))
    with pytest.raises(ValueError, match="have rows"):
        device.split(tf.constant(1))


def test_the_mean_of_uneven_shards(either):
    x = either.of([1.0, 1.0, 1.0], [5.0])
    either.expect(either.reduce_mean(x), 2.0, 2.0)


@pytest.mark.parametrize("rows", [5, 2, 6])
def test_uneven_shards_give_the_gradient_of_one_device(three, compiled, rows):
    def gradients(weights, x, y):
        table, kernel, unused = weights
        with tf.GradientTape() as tape:
            left, _ = tf.split(tf.concat([x, tf.gather(table, y)], axis=1), [5, 1], 1)
            losses = tf.nn.sparse_softmax_cross_entropy_with_logits(y, left @ kernel)
            loss = tf.reduce_mean(losses)
        return tape.gradient(loss, [table, kernel, unused])

    def make_weights():
        return [tf.Variable(v) for v in (X[:3, :2], X[:5, :3], 0.0)]

    expected = gradients(make_weights(), X[:rows], Y[:rows])
    with three:
        weights = make_weights()
        *averages, unused = compiled(
            lambda x, y: three.average_gradients(
                gradients(weights, x, y), tf.shape(x)[0]
            )
        )(*three.split((X[:rows], Y[:rows])))
    assert unused is None
    for average, reference in zip(averages, expected, strict=False):
        three.expect(average, *[tf.convert_to_tensor(reference).numpy()] * 3)


def test_the_gradient_of_an_uneven_target(either):
    x = either.of([1.0, 2.0, 3.0], [4.0, 5.0])
    with either:
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = x * x
        either.expect(tape.gradient(y, x), [2.0, 4.0, 6.0], [8.0, 10.0])


def test_the_gradient_of_a_concatenation_of_uneven_shards(device):
    a, b = device.of([1.0], [1.0, 1.0]), device.of([1.0, 1.0], [1.0])
    with tf.GradientTape() as tape:
        tape.watch([a, b])
        loss = tf.reduce_sum(tf.concat([a, b], 0) * [1.0, 2.0, 3.0])
    for_a, for_b = map(device.values, tape.gradient(loss, [a, b]))
    assert (for_a, for_b) == ([[1], [1, 2]], [[2, 3], [3]])


def test_sizes_of_uneven_shards_are_values(device):
    with device:
        x = device.split(X[:3])
        device.expect(tf.ones([tf.shape(x)[0], 2]), np.ones([2, 2]), np.ones([1, 2]))
        with tf.GradientTape() as tape:
            tape.watch(x)
            y = x * x
        with pytest.raises(NotImplementedError, match=r"use a tf\.function"):
            tape.jacobian(y, x)


def test_an_eager_assert_names_the_rank(device):
    x = device.of([1.0], [2.0, -1.0])
    with device:
        tf.debugging.assert_less(x, 3.0)
        for check in (
            lambda: tf.debugging.assert_positive(x, "my words"),
            lambda: tf.assert_greater(x, 0.0, message="my words"),
            lambda: tf.debugging.Assert(tf.reduce_all(x > 0), ["my words"]),
        ):
            with pytest.raises(
                tf.errors.InvalidArgumentError, match=r"(?s)rank 1.*my words"
            ):
                check()


def test_a_lookup_in_an_ordinary_table(device, compiled):
    table = tf.Variable([[1.0], [2.0]])

    @compiled
    def look_up(ids):
        with tf.GradientTape() as tape:
            rows = tf.nn.embedding_lookup(table, ids)
        return rows, tf.convert_to_tensor(tape.gradient(rows, table))

    with device:
        rows, gradient = look_up(device.of([1], [0, 0]))
    assert device.values(rows) == [[[2.0]], [[1.0], [1.0]]]
    assert device.values(gradient) == [[[0.0], [1.0]], [[2.0], [0.0]]]


def test_a_queue_made_in_the_scope(device):
    with device:
        queue = tf.queue.FIFOQueue(2, tf.int32)
        queue.enqueue(device.device_ids + 5)
        assert device.values(queue.dequeue()) == [5, 6]


def test_packing_one_tensor_of_each_inner_device(make, device, three):
    outer = make([device.name, three.name])
    packed = outer.pack([device.of(1.0, 2.0), three.of(3.0, 4.0, 5.0)])
    left, right = outer.unpack(packed * 2)
    assert (device.values(left), three.values(right)) == ([2, 4], [6, 8, 10])
    with pytest.raises(tf.errors.InvalidArgumentError, match="lives on"):
        outer.pack([right, left])


def test_packed_datasets_must_be_equally_long(device):
    packed = device.pack([tf.data.Dataset.range(4), tf.data.Dataset.range(3)])
    seen = []
    with pytest.raises(tf.errors.InvalidArgumentError, match="rank 1 ends"), device:
        seen.extend(map(device.values, packed))
    assert seen == [[0, 0], [1, 1], [2, 2]]


@pytest.mark.parametrize("rows", [5, 1])
def test_a_cnn_on_uneven_and_empty_shards(device, compiled, rows):
    def build():
        keras.utils.set_random_seed(1)
        layers = keras.layers
        stack = layers.Conv2D(3, 2), layers.MaxPool2D(), layers.Flatten()
        return keras.Sequential([keras.Input([6, 6, 1]), *stack, layers.Dense(3)])

    def gradients(model, images, labels):
        loss_of = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        with tf.GradientTape() as tape:
            loss = loss_of(labels, model(images, training=True))
        return tape.gradient(loss, model.trainable_variables)

    batch = np.random.default_rng(1).random((rows, 6, 6, 1), np.float32), Y[:rows]
    expected = gradients(build(), *batch)
    with device:
        images, labels = device.split(batch)
        own = compiled(gradients)(build(), images, labels)
        averages = device.average_gradients(own, tf.size(labels))
    for average, reference in zip(averages, expected, strict=True):
        np.testing.assert_allclose(average.numpy(), reference, atol=1e-6)


def test_drift_is_reported_and_mended(either):
    start = either.of([1.0, np.nan], [1.25, np.nan])
    with either:
        same = tf.Variable([1.0, np.nan], name="same")
        near = tf.Variable(start, name="near")
        unseeded = tf.Variable(tf.random.normal([3], seed=None))
        count = tf.Variable(either.device_ids + 7, name="count")
    variables = [same, near, count, tf.Variable(1.0)]
    report = either.drifted_variables(variables)
    assert [drift[:2] for drift in report] == [("near:0", 0.25), ("count:0", 1.0)]
    either.broadcast_variables([near, count, unseeded], root=1)
    assert either.drifted_variables([*variables, unseeded]) == []
    either.expect(count, 8, 8)
    with pytest.raises(ValueError, match="scope"):
        either.broadcast_variables(variables)


def test_replica_seeds(either, compiled):
    @compiled
    def mask():
        seed = either.replica_seed(7)
        return tf.nn.experimental.stateless_dropout(tf.ones([64]), 0.5, seed)

    with either:
        left, right = either.values(mask())
        assert either.values(mask()) == [left, right]
    assert left != right


def build(*extra):
    keras.utils.set_random_seed(1)
    model = keras.Sequential(
        [keras.Input([4]), keras.layers.Dense(8, "relu"), *extra, keras.layers.Dense(3)]
    )
    model.compile(
        keras.optimizers.SGD(0.1, momentum=0.9),
        keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        metrics=["accuracy"],
    )
    return model


def assert_same_weights(left, right):
    for a, b in zip(left.get_weights(), right.get_weights(), strict=True):
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=1e-6)


def test_fit_gives_the_result_of_one_device(three):
    # The last batch has one row, so two replicas get none.
    options = {"batch_size": 5, "epochs": 2, "shuffle": False, "verbose": 0}
    plain = build()
    expected = plain.fit(X, Y, validation_data=(X, Y), **options).history
    with three:
        model = build()
    three.distribute(model)
    history = model.fit(X, Y, validation_data=(X, Y), **options).history
    assert history.keys() == expected.keys()
    for name, values in history.items():
        assert values == pytest.approx(expected[name], rel=1e-4)
    assert_same_weights(model, plain)
    np.testing.assert_allclose(model.predict(X, verbose=0), plain(X), atol=1e-5)


def test_fit_in_the_scope_with_dropout_and_statistics(device, tmp_path):
    def layers():
        return keras.layers.BatchNormalization(), keras.layers.Dropout(0.5)

    with device:
        model = build(*layers())
        device.distribute(model)
        model.fit(X, Y, batch_size=4, verbose=0)
        assert device.drifted_variables([model, model.optimizer]) == []
        assert np.abs(model.layers[1].moving_mean.numpy()).max() > 0
        left, right = device.values(model.layers[2](tf.ones([64]), training=True))
    assert left != right

    model.save_weights(tmp_path / "model.weights.h5")
    plain = build(*layers())
    plain.optimizer.build(plain.trainable_variables)
    plain.load_weights(tmp_path / "model.weights.h5")
    assert_same_weights(model, plain)
    model.export(tmp_path / "exported", verbose=False)
    exported = tf.saved_model.load(tmp_path / "exported")
    np.testing.assert_allclose(exported.serve(X), plain(X), atol=1e-5)
    model.save(tmp_path / "model.keras")
    with device:
        loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert loaded.weights[0].value.device == device.name
    assert_same_weights(loaded, plain)


def test_fit_without_distribute_repeats_the_work(device):
    plain = build()
    plain.fit(X, Y, shuffle=False, verbose=0)
    with device:
        model = build()
        model.fit(X, Y, shuffle=False, verbose=0)
    assert_same_weights(model, plain)


def test_replicas_must_draw_the_same_strings(device):
    assert _keras_input.common_batch(device, device.of(["a"], ["a"])).numpy() == [b"a"]
    with pytest.raises(tf.errors.InvalidArgumentError, match="different batches"):
        tf.function(lambda x: _keras_input.common_batch(device, x))(
            device.of(["a"], ["b"])
        )


def test_a_gradient_leaves_no_parallel_constant_behind(either):
    def gradient():
        x = tf.ones([1] * 5)
        with tf.GradientTape() as tape:
            tape.watch(x)
            total = tf.reduce_sum(x)
        return tape.gradient(total, x)

    with either:
        assert gradient().device == either.name
    assert gradient().device.endswith("CPU:0")


def test_distribute_refuses_a_model_from_outside(device):
    with pytest.raises(ValueError, match="scope"):
        device.distribute(build())


@pytest.mark.parametrize("inside", [False, True])
def test_checkpoints_fit_any_device_count(device, three, tmp_path, inside):
    def scope(device):
        return device if inside else tf.device(None)

    with device:
        weight = tf.Variable([1.0, 2.0])
    saved = tf.train.Checkpoint(a_step=tf.Variable(5), weight=weight)
    with scope(device):
        manager = tf.train.CheckpointManager(saved, tmp_path, max_to_keep=1)
        manager.save()
        path = manager.save()
    assert sorted(file.name for file in tmp_path.iterdir()) == [
        "checkpoint",
        "ckpt-2.data-00000-of-00001",
        "ckpt-2.index",
    ]

    plain = tf.train.Checkpoint(a_step=tf.Variable(0), weight=tf.Variable([0.0, 0.0]))
    plain.restore(path).assert_consumed()
    assert plain.weight.numpy().tolist() == [1.0, 2.0]

    with three:
        wider = tf.train.Checkpoint(weight=tf.Variable([0.0, 0.0]))
    wider.a_step = tf.Variable(0)
    with scope(three):
        wider.restore(path).assert_consumed()
    three.expect(wider.weight, *[[1.0, 2.0]] * 3)
    assert int(wider.a_step) == 5

    late = tf.train.Checkpoint()
    late.restore(path).expect_partial()
    with three:
        late.weight = tf.Variable([0.0, 0.0])
    three.expect(late.weight, *[[1.0, 2.0]] * 3)


def test_a_drifted_variable_is_not_saved(device, tmp_path):
    with device:
        checkpoint = tf.train.Checkpoint(v=tf.Variable(device.device_ids))
    with pytest.raises(tf.errors.UnimplementedError, match=r"differ.*broadcast"):
        checkpoint.write(tmp_path / "ckpt")
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("inside", [False, True])
def test_saved_model(device, three, tmp_path, inside):
    module = tf.Module()
    with device:
        module.v = tf.Variable(-1.0)
    module.f = tf.function(lambda x: x * module.v, [tf.TensorSpec([])])
    with device if inside else tf.device(None):
        tf.saved_model.save(module, str(tmp_path))
    assert float(tf.saved_model.load(tmp_path).f(2.0)) == -2.0
    values = three.of(0.1, 0.2, 0.3)
    with three:
        loaded = tf.saved_model.load(tmp_path)
        three.expect(loaded.f(2.0), -2.0, -2.0, -2.0)
        loaded.v.assign(values)
        three.expect(loaded.f(2.0), 0.2, 0.4, 0.6)
