"""Keras's fit and evaluate give the results of one device."""

import os
import signal

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import layers, losses

rng = np.random.default_rng(0)
X = rng.normal(size=(11, 4)).astype(np.float32)
R = rng.normal(size=(11, 1)).astype(np.float32)
LABELS = np.array([0, 0, 1, 2, 1, 0, 0, 2, 2, 1, 1])
TOKENS = rng.integers(3, size=(11, 3))


def sequential(*stack, loss="mse", optimizer="sgd", kind=keras.Sequential, **options):
    if not isinstance(stack[0], keras.KerasTensor):
        stack = keras.Input([4]), *stack
    model = kind(list(stack))
    model.compile(optimizer, loss, **options)
    return model


def range_of_errors(y_true, y_pred):
    return tf.reduce_max(y_true - y_pred) - tf.reduce_min(y_true - y_pred)


def test_losses_that_are_no_mean_over_rows(compare):
    binary = (R > 0).astype(np.float32)
    ignoring = losses.SparseCategoricalCrossentropy(ignore_class=0)
    heads = [
        (ignoring, 3, "softmax", LABELS),
        ("dice", 1, "sigmoid", binary),
        (losses.Tversky(0.3), 1, "sigmoid", binary),
        (losses.Circle(gamma=1), 2, "tanh", LABELS),
        (losses.MeanSquaredError("sum"), 1, None, R),
        (losses.MeanSquaredError("mean_with_sample_weight"), 1, None, R),
        (range_of_errors, 1, None, R),
        ("mse", 1, None, R),
    ]
    functions, widths, activations, labels = map(list, zip(*heads, strict=True))

    def build():
        x = keras.Input([4])
        outputs = [
            layers.Dense(*head, name=f"head{index}")(x)
            for index, head in enumerate(zip(widths, activations, strict=True))
        ]
        model = keras.Model(x, outputs)
        # Tracing eight heads is slow. The next tests cover graphs.
        model.compile(keras.optimizers.SGD(0.1), functions, run_eagerly=True)
        return model

    weights = [np.linspace(0.1, 1, 11, dtype=np.float32)] * len(heads)
    weights[1] = weights[2] = weights[6] = np.ones(11, np.float32)
    compare(build, X, labels, sample_weight=weights)


def test_masked_outputs_and_sparse_gradients(compare):
    def build():
        embedding = layers.Embedding(3, 1, mask_zero=True)
        tokens = keras.Input([3], dtype="int32")
        return sequential(tokens, embedding, optimizer="adam", metrics=["mae"])

    compare(build, TOKENS, X[:, :3, None])


def test_compiling_again(device):
    with device:
        model = sequential(layers.Dense(1))
        device.distribute(model)
        model.compile("sgd", losses.MeanSquaredError("sum"))
    expected = np.sum((model(X).numpy() - R) ** 2)
    assert model.evaluate(X, R, verbose=0) == pytest.approx(expected)
    with device:
        model.compile("sgd", "mse", steps_per_execution=2)
    assert model.evaluate(X, R, verbose=0) == pytest.approx(expected / len(X))
    model.compile("adam", "mse")
    with pytest.raises(ValueError, match="outside the device's scope"):
        model.fit(X, R, verbose=0)


class Penalty(layers.Layer):
    def call(self, x):
        self.add_loss(tf.reduce_mean(x * x))
        return x


class Smallest(keras.metrics.Metric):
    def __init__(self):
        super().__init__(name="smallest")
        self.value = self.add_variable((), keras.initializers.Constant(9.0))

    def update_state(self, y_true, y_pred, sample_weight=None):
        error = tf.reduce_min(tf.abs(y_true - y_pred))
        self.value.assign(tf.minimum(self.value, error))

    def reset_state(self):
        self.value.assign(9.0)

    def result(self):
        return self.value


@pytest.mark.parametrize("eagerly", [False, True])
def test_added_losses_and_metrics_that_are_no_sums(compare, eagerly):
    def build():
        metrics = [Smallest(), range_of_errors, "mae", keras.metrics.Precision()]
        stack = layers.Dense(1, "sigmoid"), Penalty()
        return sequential(*stack, metrics=metrics, run_eagerly=eagerly)

    compare(build, X, R)


def test_wrapped_classes_work_outside_a_step(device):
    class Counter(keras.metrics.Sum):
        def update_state(self, x):
            if x > 0:  # Needs AutoGraph.
                super().update_state(x)

    with device:
        model = sequential(layers.Dense(1))
    device.distribute(model)
    model.test_on_batch(X, R)
    counter = Counter()
    update = tf.function(lambda x: counter.update_state(x))
    for x in 2.0, -1.0:
        update(tf.constant(x))
    assert float(counter.result()) == 2.0


class TwoOptimizers(keras.Sequential):
    def compile(self, *args):
        super().compile(*args, metrics=["mae"])
        self.optimizers = keras.optimizers.SGD(0.1), keras.optimizers.SGD(0.2)
        self.tracker = keras.metrics.Mean(name="tracker")

    @tf.function
    def train_step(self, data):
        x, y = data
        with tf.GradientTape(persistent=True) as tape:
            predictions = self(x)
            loss = tf.reduce_mean((predictions - y) ** 2)
            loss += losses.Dice()(tf.sigmoid(y), tf.sigmoid(predictions))
        for optimizer, layer in zip(self.optimizers, self.layers):  # noqa: B905
            optimizer.apply(tape.gradient(loss, layer.weights), layer.weights)
        self.tracker.update_state(loss)
        mae = self.compute_metrics(x, y, predictions)["mae"]
        return {"loss": loss, "running": self.tracker.result(), "mae": mae}

    def test_step(self, data):
        x, y = data
        return {"error": tf.reduce_mean(tf.abs(self(x) - y))}


def test_custom_steps_with_their_own_optimizers_and_logs(compare):
    def build():
        return sequential(layers.Dense(2), layers.Dense(1), kind=TwoOptimizers)

    compare(build, X, R, validation_data=(X[:5], R[:5]))


def test_fit_reports_weights_that_a_step_drove_apart(device):
    class ByHand(keras.Sequential):
        def train_step(self, data):
            self.layers[0].bias.assign_add(tf.reduce_mean(data[1], 0))
            return {}

    with device:
        model = sequential(layers.Dense(1), kind=ByHand)
    device.distribute(model)
    with pytest.raises(ValueError, match=r"bias different.*average_gradients"):
        model.fit(X, R, verbose=0)


def test_float16_overflows_as_on_one_device(compare):
    # The batch's gradient fits in float16, but not that of a mean of two rows.
    def build():
        dense = layers.Dense(1, kernel_initializer="zeros", dtype="mixed_float16")
        scaling = keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(0.1))
        return sequential(dense, optimizer=scaling)

    y = np.array([[1.5], [1.5], [0], [0], [0]], np.float32)
    compare(build, np.ones((5, 4), np.float32), y, tolerance=1e-4)


def test_sparse_inputs(compare):
    def build():
        return sequential(keras.Input([4], sparse=True), layers.Dense(1))

    dataset = tf.data.Dataset.from_tensor_slices((tf.sparse.from_dense(X), R))
    compare(build, dataset.batch(5), batch_size=None)


@pytest.mark.parametrize("distributed", [True, False])
def test_a_generator_is_read_once_in_the_scope(device, distributed):
    def batches():
        yield from zip(X[:10].reshape(5, 2, 4), R[:10].reshape(5, 2, 1), strict=True)

    with device:
        model = sequential(layers.Dense(1), optimizer=keras.optimizers.SGD(0.0))
        if distributed:
            device.distribute(model)
        predictions = model(X[:10]).numpy()
        loss = pytest.approx(np.mean((predictions - R[:10]) ** 2), rel=1e-5)
        assert model.fit(batches(), shuffle=False, verbose=0).history["loss"] == [loss]
        assert int(model.optimizer.iterations.numpy()) == 5
        assert model.evaluate(batches(), verbose=0) == loss
        predicted = model.predict(batches(), verbose=0)
    np.testing.assert_allclose(predicted, predictions, atol=1e-6)


@pytest.mark.parametrize("synchronized", [True, False])
def test_batch_normalization_sees_the_whole_batch(device, synchronized):
    x = np.array([[1.0], [2.0], [3.0], [10.0]], np.float32)
    with device:
        norm = layers.BatchNormalization(momentum=0.0, synchronized=synchronized)
        model = sequential(keras.Input([1]), norm)
    device.distribute(model)
    model.train_on_batch(x, x)
    assert (norm.moving_mean.numpy(), norm.moving_variance.numpy()) == (4.0, 12.5)


class Standardizing(layers.Layer):
    """Asks tf.distribute for the whole batch's moments."""

    def call(self, x):
        mean, variance = keras.ops.moments(x, [0], synchronized=True)
        return (x - mean) * tf.math.rsqrt(variance + 0.1)


class GradientPenalty(keras.Sequential):
    def train_step(self, data):
        with tf.GradientTape() as tape:
            with tf.GradientTape(persistent=True) as inner:
                inner.watch(data[0])
                scores = self(data[0], training=True)
                loss = tf.reduce_mean(scores)
            slopes = inner.gradient(scores, data[0]) + inner.gradient(loss, data[0])
            loss += tf.reduce_mean((slopes - 1) ** 2)
        weights = self.trainable_weights
        self.optimizer.apply(tape.gradient(loss, weights), weights)
        return {"loss": loss}


def test_second_derivatives_through_the_moments_of_the_batch(compare):
    def build():
        norm = layers.BatchNormalization(epsilon=0.1)
        stack = layers.Dense(2), norm, layers.Dense(2, "tanh"), Standardizing()
        return sequential(*stack, layers.Dense(1, "tanh"), kind=GradientPenalty)

    compare(build, X, R)


class Adversarial(keras.Sequential):
    def train_step(self, data):
        x, y = data
        with tf.GradientTape() as tape:
            tape.watch(x)
            loss = self.compute_loss(x, y, self(x))
        x += 0.1 * tape.gradient(loss, x)
        with tf.GradientTape() as tape:
            loss = self.compute_loss(x, y, self(x))
        gradients, norm = tf.clip_by_global_norm(tape.gradient(loss, self.weights), 0.5)
        self.optimizer.apply(gradients[:1], self.weights[:1])
        self.weights[1].assign_sub(0.1 * gradients[1])
        return {"norm": norm}


@pytest.mark.parametrize("eagerly", [False, True])
def test_a_tape_gives_the_gradients_of_the_whole_batch(compare, eagerly):
    def build():
        return sequential(layers.Dense(1), kind=Adversarial, run_eagerly=eagerly)

    compare(build, X, R)


def test_a_kernel_that_refuses_an_empty_batch(compare):
    def refuse_empty(x):
        with tf.control_dependencies([tf.debugging.assert_positive(tf.size(x))]):
            return x + 0 * tf.random.normal(tf.shape(x))

    def build():
        return sequential(layers.Dense(1), layers.Lambda(refuse_empty, (1,)))

    model, plain = compare(build, X, R, validation_data=(X, R))
    np.testing.assert_allclose(model.predict(X, 5, verbose=0), plain(X), atol=1e-5)


def test_text_is_padded_to_the_longest_of_the_batch(compare):
    def build():
        return sequential(
            keras.Input([], dtype="string"),
            layers.TextVectorization(vocabulary=["a", "b"]),
            layers.Embedding(4, 1),
            layers.GlobalAveragePooling1D(),
        )

    texts = ["a b", "b", "a b b a", "c", "a"]
    compare(build, tf.data.Dataset.from_tensors((texts, R[:5])), batch_size=None)


@pytest.mark.parametrize("replicas", ["device", "three"])
def test_a_cnn_with_batch_normalization_and_dropout(compare, request, replicas):
    def build():
        return sequential(
            keras.Input([8, 8, 1]),
            layers.Conv2D(4, 3),
            layers.BatchNormalization(synchronized=True),
            layers.ReLU(),
            layers.MaxPooling2D(),
            layers.Flatten(),
            layers.Dropout(0.3),
            layers.Dense(3, "softmax"),
            loss="sparse_categorical_crossentropy",
            optimizer=keras.optimizers.SGD(0.02, momentum=0.9),
        )

    # 20 steps. Every fourth has one row.
    draw = np.random.default_rng(1)
    data = draw.random((16, 8, 8, 1), np.float32), draw.integers(3, size=16)
    compare(build, *data, epochs=5, on=request.getfixturevalue(replicas))


class Sampling(layers.Layer):
    """As in a variational autoencoder, it draws at inference too."""

    def __init__(self, seeded=True, **options):
        super().__init__(**options)
        self.generator = keras.random.SeedGenerator(3) if seeded else None

    def call(self, x):
        return x + keras.random.normal(keras.ops.shape(x), seed=self.generator)


def test_a_layer_that_samples_at_inference(compare, tmp_path):
    model, plain = compare(lambda: sequential(layers.Dense(1), Sampling()), X, R)
    for name, each in ("parallel", model), ("plain", plain):
        each.export(tmp_path / name, verbose=False)
    ours, theirs = (tf.saved_model.load(tmp_path / n) for n in ("parallel", "plain"))
    np.testing.assert_allclose(ours.serve(X), theirs.serve(X), atol=1e-5)
    expected = plain.predict(X, 5, verbose=0)
    np.testing.assert_allclose(model.predict(X, 5, verbose=0), expected, atol=1e-5)


class Shift(layers.Layer):
    def call(self, x):
        return x + tf.random.normal([])


def test_unseeded_noise_is_drawn_as_for_one_batch(device):
    def noise(layer):
        with device:
            model = keras.Sequential([layer])
        device.distribute(model)
        return model.predict(0 * X, verbose=0)

    assert len(np.unique(noise(Sampling(seeded=False)))) == X.size
    assert len(np.unique(noise(Shift()))) == 1
    unrelated = sequential(layers.Dense(1), Sampling(seeded=False))
    assert np.isfinite(unrelated.fit(X, R, verbose=0).history["loss"]).all()


class RowCounter(layers.Layer):
    def __init__(self, dtype, aggregation):
        super().__init__()
        self.rows = self.add_weight(
            (), "zeros", dtype, trainable=False, aggregation=aggregation, name="rows"
        )

    def call(self, x):
        self.rows.assign_add(tf.cast(tf.shape(x)[0], self.rows.dtype))
        return x


def test_weights_that_are_sums(compare):
    def build():
        counters = RowCounter("float32", "sum"), RowCounter("int64", "sum")
        return sequential(*counters, RowCounter("float32", "none"), layers.Dense(1))

    model, _ = compare(build, np.resize(X, (21, 4)), np.resize(R, (21, 1)))
    assert [layer.rows.numpy() for layer in model.layers[:3]] == [21, 21, 21]


def test_an_integer_without_aggregation_must_be_written_alike(device):
    with device:
        model = sequential(RowCounter("int64", "none"), layers.Dense(1))
    device.distribute(model)
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"rows; .*aggregation"):
        model.train_on_batch(X, R)
    assert device.drifted_variables(model) == []


def test_a_stateful_lstm(compare):
    def build():
        stack = layers.LSTM(2, stateful=True), layers.Dropout(0.3), layers.Dense(1)
        return sequential(keras.Input([4, 1], batch_size=5), *stack)

    compare(build, X[:10, :, None], R[:10])


def test_frozen_layers_from_outside_the_scope_in_an_unbuilt_model(compare):
    normalization, base = layers.Normalization(), layers.Dense(3, name="base")
    base.trainable = False
    normalization.adapt(X)
    base.build(X.shape)

    def build():
        model = keras.Sequential([normalization, base, layers.Dense(1)])
        model.compile("adam", "mse")
        return model

    compare(build, X, R)


def test_jit_compile_and_several_steps_per_execution(compare):
    def build():
        return sequential(layers.Dense(1), jit_compile=True, steps_per_execution=2)

    with pytest.warns(UserWarning, match="jit_compile=False") as caught:
        model, plain = compare(build, X, R, validation_data=(X, R))
        predicted = model.predict(X, 4, verbose=0)
    assert sum("jit_compile" in str(warning.message) for warning in caught) == 1
    np.testing.assert_allclose(predicted, plain(X), atol=1e-5)


def test_predict_splits_its_batch(three):
    with three:
        rank = layers.Lambda(lambda x: 0 * x + tf.cast(three.device_ids, x.dtype))
        model = keras.Sequential([keras.Input([4]), rank])
    three.distribute(model)
    assert model.predict(X[:6], 5, verbose=0)[:, 0].tolist() == [0, 0, 1, 1, 2, 0]


@pytest.mark.parametrize("cause", ["label", "interrupt"])
def test_the_replicas_are_equal_after_a_failed_step(device, tmp_path, cause):
    class Interrupter(layers.Layer):
        armed = False

        def call(self, x):
            def interrupt(rank):
                if self.armed and rank == 1:
                    os.kill(os.getpid(), signal.SIGINT)

            tf.numpy_function(interrupt, [device.device_ids], [])
            return x

    with device:
        stack = layers.BatchNormalization(), layers.Dropout(0.1), Interrupter()
        loss = losses.SparseCategoricalCrossentropy(from_logits=True)
        model = sequential(*stack, layers.Dense(3), loss=loss, metrics=["accuracy"])
    device.distribute(model)
    options = {"shuffle": False, "verbose": 0}
    stack[-1].armed = cause == "interrupt"
    labels = LABELS if stack[-1].armed else np.append(LABELS[:-1], 7)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        kind = KeyboardInterrupt if stack[-1].armed else tf.errors.InvalidArgumentError
        with pytest.raises(kind):
            model.fit(X, labels, **options)
    finally:
        signal.signal(signal.SIGINT, previous)
    stack[-1].armed = False
    assert device.drifted_variables([model, model.optimizer, model.metrics]) == []
    model.fit(X, LABELS, **options)
    model.save_weights(tmp_path / "model.weights.h5")


def test_one_dataset_per_replica(device):
    def fit(*parts, change=lambda dataset: dataset):
        with device:
            model = sequential(layers.Dense(1, kernel_initializer="zeros"))
        device.distribute(model)
        slices = tf.data.Dataset.from_tensor_slices
        datasets = [change(slices((X[rows], R[rows]))).batch(2) for rows in parts]
        return model.evaluate(device.pack(datasets), verbose=0)

    assert fit(slice(4), slice(4, 8)) == pytest.approx(np.mean(R[:8] ** 2))
    with pytest.raises(tf.errors.InvalidArgumentError, match="rank 1 ends before"):
        fit(slice(6), slice(6, 10))
    with pytest.raises(tf.errors.InvalidArgumentError, match="rank 0 ends before"):
        fit(slice(4), slice(4, 10), change=lambda d: d.filter(lambda *_: True))


@pytest.mark.parametrize(
    ("mix", "op"),
    [
        (lambda x: x - tf.reduce_mean(x, axis=0), "Mean"),
        (lambda x: tf.nn.softmax(x @ tf.transpose(x)) @ x, "MatMul"),
    ],
)
def test_a_layer_that_mixes_rows_is_refused(device, mix, op):
    with device:
        model = sequential(layers.Dense(1), layers.Lambda(mix, (1,)))
    device.distribute(model)
    with pytest.raises(ValueError, match=rf"lambda.*\({op}\) combines.*all_gather"):
        model.fit(X, R, verbose=0)
    np.testing.assert_allclose(model.predict_on_batch(X), model(X), atol=1e-6)


def test_a_layer_may_gather_the_rows_that_it_mixes(compare):
    def mix(x):
        rows = tf.distribute.get_replica_context().all_gather(x, axis=0)
        return tf.nn.softmax(x @ tf.transpose(rows)) @ rows - tf.reduce_max(rows)

    compare(lambda: sequential(layers.Dense(1), layers.Lambda(mix, (1,))), X, R)
