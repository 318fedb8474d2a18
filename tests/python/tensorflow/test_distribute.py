"""Keras's fit and evaluate give the results of one device."""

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


@pytest.fixture
def compare(three):
    """Trains on one device and on three, which get 2, 2, 1 and then 1, 0, 0 rows."""

    def run(build, *data, tolerance=1e-5, **options):
        options = {"batch_size": 5, "shuffle": False, "verbose": 0, **options}
        keras.utils.set_random_seed(1)
        plain = build()
        expected = plain.fit(*data, **options).history
        keras.utils.set_random_seed(1)
        with three:
            model = build()
        three.distribute(model)
        history = model.fit(*data, **options).history
        assert history.keys() == expected.keys()
        for name, values in history.items():
            assert np.ravel(values) == pytest.approx(
                np.ravel(expected[name]), rel=10 * tolerance
            ), name
        for a, b in zip(model.get_weights(), plain.get_weights(), strict=True):
            np.testing.assert_allclose(a, b, atol=tolerance, equal_nan=False)

    return run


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
    with pytest.raises(ValueError, match="steps_per_execution=1"):
        model.evaluate(X, R, verbose=0)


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
        metrics = [Smallest(), range_of_errors, "mae"]
        stack = layers.Dense(1), Penalty()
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
