"""A train_step written for MirroredStrategy trains as on one device."""

import keras
import numpy as np
import pytest
import tensorflow as tf

rng = np.random.default_rng(0)
X = rng.normal(size=(11, 4)).astype(np.float32)
Y = rng.normal(size=(11, 1)).astype(np.float32)


def replicas():
    return tf.distribute.get_strategy().num_replicas_in_sync


def total(x):
    return tf.distribute.get_replica_context().all_reduce("SUM", x)


def merged(x):
    context = tf.distribute.get_replica_context()
    return context.merge_call(lambda s, x: s.reduce("SUM", x, axis=None), [x])


def gathered(x):
    return tf.distribute.get_replica_context().all_gather(x, axis=0)


def count(rows):
    return tf.cast(tf.size(rows), tf.float32)


# From each row's loss, and a penalty on the weights.
LOSSES = {
    "given_size": lambda rows, penalty: (
        tf.nn.compute_average_loss(rows, global_batch_size=8)
        + tf.nn.scale_regularization_loss(penalty)
    ),
    "inferred_size": lambda rows, penalty: (
        tf.nn.compute_average_loss(rows) + tf.nn.scale_regularization_loss(penalty)
    ),
    "constant": lambda rows, penalty: tf.reduce_sum(rows) / 8 + penalty / replicas(),
    "divided": lambda rows, penalty: (tf.reduce_mean(rows) + penalty) / replicas(),
    "sum": lambda rows, _: tf.reduce_sum(rows) * (1 / 8),
    "counted": lambda rows, _: tf.reduce_sum(rows) / total(count(rows)),
    "merged": lambda rows, _: tf.reduce_sum(rows) / merged(count(rows)),
    "gathered": lambda rows, _: tf.reduce_logsumexp(gathered(rows)) / replicas(),
    "unreduced": lambda rows, _: rows / 8,
    "mean": lambda rows, _: tf.reduce_mean(rows),
    "root_of_mean": lambda rows, penalty: tf.sqrt(tf.reduce_mean(rows)) + penalty,
}


class Model(keras.Model):
    """Trains one layer with each loss, which takes a single trace."""

    def __init__(self, names, **options):
        super().__init__()
        self.heads = {name: keras.layers.Dense(1, name=name) for name in names}
        for head in self.heads.values():
            head.build(X.shape)
        self.built = True
        self.compile(keras.optimizers.SGD(0.1), **options)

    def train_step(self, data):
        x, y = data
        gradients, weights, logs = [], [], {}
        for name, head in self.heads.items():
            with tf.GradientTape() as tape:
                rows = tf.reduce_sum((head(x) - y) ** 2, axis=1)
                loss = LOSSES[name](rows, tf.nn.l2_loss(head.kernel))
            gradients += tape.gradient(loss, head.weights)
            weights += head.weights
            if not loss.shape.rank:
                logs[name] = total(loss) if name == "divided" else loss
        self.optimizer.apply_gradients(zip(gradients, weights, strict=True))
        return logs


@pytest.mark.parametrize(
    "names",
    [
        ["constant", "divided", "gathered", "sum"],
        ["given_size", "inferred_size", "sum", "counted", "merged", "unreduced"],
        ["mean", "root_of_mean"],
    ],
    ids=["asks_for_replicas", "does_not_ask", "for_one_device"],
)
def test_the_ways_to_scale_a_loss(compare, names):
    compare(lambda: Model(names), X, Y)


class ByHand(keras.Sequential):
    """Adds the gradients up itself, and has no optimizer."""

    def train_step(self, data):
        x, y = data
        with tf.GradientTape(persistent=True) as tape:
            rows = (self(x) - y) ** 2
            mean, share = tf.reduce_mean(rows), tf.reduce_sum(rows) / 8
        kernel, bias = self.weights
        kernel.assign_sub(total(0.1 * tape.gradient(share, kernel)))
        bias.assign_sub(0.1 * total(tape.gradient(mean, bias)) / replicas())
        return {"loss": total(share)}


class InALoop(keras.Sequential):
    def train_step(self, data):
        x, y = data

        def update(index):
            with tf.GradientTape() as tape:
                rows = (self(x) - y) ** 2
                loss = tf.nn.compute_average_loss(rows, global_batch_size=8)
            self.optimizer.apply(tape.gradient(loss, self.weights), self.weights)
            return [index + 1]

        tf.while_loop(lambda index: index < 2, update, [0])
        return {}


@pytest.mark.parametrize("kind", [ByHand, InALoop])
def test_other_ways_to_update(compare, kind):
    def build():
        model = kind([keras.Input([4]), keras.layers.Dense(1)])
        model.compile(keras.optimizers.SGD(0.1))
        model.optimizer.build(model.weights)
        return model

    compare(build, X, Y)


def test_eagerly(compare):
    compare(lambda: Model(["given_size", "inferred_size"], run_eagerly=True), X, Y)
    with pytest.raises(ValueError, match="run_eagerly=False"):
        compare(lambda: Model(["divided"], run_eagerly=True), X, Y)
    with pytest.warns(UserWarning, match="taken for a mean"):
        compare(lambda: Model(["mean"], run_eagerly=True), X, Y)


def test_the_replica_context(three):
    class Reporter(keras.Sequential):
        def test_step(self, data):
            context = tf.distribute.get_replica_context()
            ranks = context.all_gather(context.replica_id_in_sync_group[None], 0)
            return {"digits": tf.reduce_sum(ranks * [100, 10, 1]), "n": replicas()}

    with three:
        model = Reporter([keras.Input([4]), keras.layers.Dense(1)])
        model.compile()
    three.distribute(model)
    assert model.test_on_batch(X, Y, return_dict=True) == {"digits": 12, "n": 3}
    assert not tf.distribute.has_strategy()
