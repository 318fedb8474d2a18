"""Random small models give the result of one device.

PARDEV_MODEL_SEEDS=100:300 runs those seeds instead of the first few.
"""

import functools
import os
import random

import keras
import numpy as np
import pytest
from keras import layers, losses, metrics, optimizers
from keras.layers import Bidirectional, TimeDistributed

SEEDS = range(*map(int, os.environ.get("PARDEV_MODEL_SEEDS", "0:4").split(":")))
CLASSES = 3

# Each entry makes a layer, or a function of one tensor. Activations are smooth,
# since rounding may put a value on either side of a kink.
ANYWHERE = [
    lambda: layers.Dense(4, "tanh"),
    lambda: layers.Dense(4, "elu", kernel_regularizer="l2"),
    lambda: layers.Dense(4, activity_regularizer="l2"),
    lambda: layers.Dense(4, kernel_constraint="unit_norm"),
    lambda: layers.BatchNormalization(epsilon=0.1),
    lambda: layers.BatchNormalization(epsilon=0.1, synchronized=True),
    lambda: layers.LayerNormalization(epsilon=0.1),
    lambda: layers.GroupNormalization(1, epsilon=0.1),
    lambda: layers.SpectralNormalization(layers.Dense(4)),
    lambda: layers.Dropout(0.3),
    lambda: layers.AlphaDropout(0.2),
    lambda: layers.GaussianDropout(0.2),
    lambda: layers.GaussianNoise(0.3),
    lambda: lambda x: x + layers.Dense(x.shape[-1], "tanh")(x),
    lambda: lambda x: layers.Concatenate()([x, layers.Dropout(0.5)(x)]),
]
IMAGES = [
    lambda: layers.Conv2D(3, 2, padding="same", activation="tanh"),
    lambda: layers.Conv2D(2, 2, padding="same", dilation_rate=2),
    lambda: layers.Conv2DTranspose(2, 2),
    lambda: layers.DepthwiseConv2D(2, padding="same"),
    lambda: layers.SeparableConv2D(3, 2, padding="same"),
    lambda: layers.MaxPooling2D(padding="same"),
    lambda: layers.AveragePooling2D(2, padding="same"),
    lambda: layers.UpSampling2D(interpolation="bilinear"),
    lambda: layers.SpatialDropout2D(0.3),
    layers.RandomFlip,
    lambda: layers.RandomRotation(0.2),
    lambda: layers.RandomTranslation(0.2, 0.2),
    lambda: layers.RandomZoom(0.2),
    lambda: layers.RandomBrightness(0.2, (-9, 9)),
    lambda: layers.RandomContrast(0.2, (-9, 9)),
]
SEQUENCES = [
    lambda: layers.LSTM(3, return_sequences=True),
    lambda: layers.LSTM(3, return_sequences=True, dropout=0.2, recurrent_dropout=0.2),
    lambda: Bidirectional(layers.GRU(2, return_sequences=True, dropout=0.2)),
    lambda: layers.SimpleRNN(3, return_sequences=True),
    lambda: layers.Conv1D(3, 2, padding="causal"),
    lambda: layers.MaxPooling1D(padding="same"),
    lambda: layers.SpatialDropout1D(0.3),
    lambda: TimeDistributed(layers.Dense(3)),
    lambda: lambda x: layers.MultiHeadAttention(2, 2, dropout=0.2)(x, x),
    lambda: lambda x: layers.Attention(dropout=0.2)([x, x]),
]
POOLS = {
    2: [layers.Identity],
    3: [layers.Flatten, layers.GlobalAveragePooling1D, layers.GlobalMaxPooling1D],
    4: [layers.Flatten, layers.GlobalAveragePooling2D, layers.GlobalMaxPooling2D],
}
# The last activation, the losses and the metrics, by the kind of label.
TASKS = {
    "real": (
        None,
        [losses.MeanSquaredError, losses.Huber, losses.CosineSimilarity],
        [metrics.RootMeanSquaredError, metrics.MeanAbsoluteError, metrics.R2Score],
    ),
    "binary": (
        "sigmoid",
        [losses.BinaryCrossentropy, losses.BinaryFocalCrossentropy, losses.Dice],
        [metrics.AUC, metrics.Precision, metrics.BinaryAccuracy, metrics.BinaryIoU],
    ),
    "one_hot": (
        "softmax",
        [losses.CategoricalCrossentropy, losses.KLDivergence, losses.Poisson],
        [metrics.CategoricalAccuracy, lambda: metrics.F1Score("macro")],
    ),
    "index": (
        "softmax",
        [
            losses.SparseCategoricalCrossentropy,
            functools.partial(losses.SparseCategoricalCrossentropy, ignore_class=0),
        ],
        [metrics.SparseCategoricalAccuracy, metrics.SparseCategoricalCrossentropy],
    ),
}
# With a small epsilon, these would magnify the rounding of a gradient of zero.
OPTIMIZERS = [
    functools.partial(optimizers.SGD, momentum=0.9),
    *(
        functools.partial(getattr(optimizers, name), epsilon=0.01)
        for name in ("Adam", "AdamW", "Adamax", "Nadam", "RMSprop", "Adagrad")
    ),
]
OPTIONS = [
    {},
    {"clipnorm": 0.5},
    {"global_clipnorm": 0.5},
    {"use_ema": True, "ema_momentum": 0.5},
    {"gradient_accumulation_steps": 2},
]


def build(seed, x, task, run_eagerly):
    draw = random.Random(seed)
    y = inputs = keras.Input(x.shape[1:], dtype=x.dtype.name)
    if x.dtype.kind == "i":
        y = layers.Embedding(5, 3, mask_zero=draw.random() < 0.5)(y)
    special = {2: [], 3: SEQUENCES, 4: IMAGES}[len(y.shape)]
    for _ in range(draw.randint(1, 3)):
        y = draw.choice(draw.choice([ANYWHERE, special or ANYWHERE]))()(y)
    y = draw.choice(ANYWHERE)()(draw.choice(POOLS[len(y.shape)])()(y))
    activation, loss_kinds, metric_kinds = TASKS[task]
    model = keras.Model(inputs, layers.Dense(CLASSES, activation)(y))
    reduction = draw.choice(["sum_over_batch_size", "mean_with_sample_weight", "sum"])
    model.compile(
        draw.choice(OPTIMIZERS)(0.01, **draw.choice(OPTIONS)),
        draw.choice(loss_kinds)(reduction=reduction),
        **{draw.choice(["metrics", "weighted_metrics"]): [draw.choice(metric_kinds)()]},
        steps_per_execution=draw.choice([1, 1, 2]),
        run_eagerly=run_eagerly,
    )
    return model


@pytest.fixture(scope="module")
def devices(make, device, three):
    return [device, three, make([f"CPU:{index % 4}" for index in range(5)])]


@pytest.mark.filterwarnings("ignore:.*mask")
@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_model(compare, devices, seed):
    rng = np.random.default_rng(seed)
    batch = int(rng.integers(1, 9))
    rows = 2 * batch + int(rng.integers(batch + 1))
    shape = [(4,), (4, 2), (5, 5, 2), None][rng.integers(4)]
    if shape is None:
        x = rng.integers(1, 5, (rows, 4), np.int32)
        x[np.arange(4) > rng.integers(4, size=(rows, 1))] = 0
    else:
        x = rng.normal(size=(rows, *shape)).astype(np.float32)
    task, index = rng.choice(list(TASKS)), rng.integers(CLASSES, size=rows)
    real = rng.normal(size=(rows, CLASSES)).astype(np.float32)
    y = {
        "real": real,
        "binary": np.float32(real > 0),
        "one_hot": np.eye(CLASSES, dtype=np.float32)[index],
        "index": index,
    }[task]
    weights = rng.uniform(0.2, 2, rows) if rng.random() < 0.3 else None
    model, plain = compare(
        functools.partial(build, seed, x, task, run_eagerly=rng.random() < 0.2),
        x,
        y,
        on=devices[rng.integers(len(devices))],
        # Which is quicker than a trace.
        reference=functools.partial(build, seed, x, task, run_eagerly=True),
        sample_weight=weights,
        batch_size=batch,
        validation_data=(x[:batch], y[:batch]) if rng.random() < 0.3 else None,
        tolerance=1e-4,
    )
    expected = plain(x, training=False)
    np.testing.assert_allclose(model.predict_on_batch(x), expected, 1e-3, 1e-4)
