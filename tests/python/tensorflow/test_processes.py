"""What needs a TensorFlow context of its own."""

from pathlib import Path

import pytest

ROOT = Path(__file__).parents[3]
EXAMPLE = ROOT / "examples/tensorflow_host/keras_cnn.py"

REMOTE = """
    import socket
    import threading
    import pytest
    import tensorflow as tf
    from pardev.tensorflow import ParallelDevice

    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(2)]
    addresses = [f"127.0.0.1:{s.getsockname()[1]}" for s in sockets]
    for s in sockets:
        s.close()
    cluster = tf.train.ClusterSpec({"worker": addresses})
    servers = [tf.distribute.Server(cluster, "worker", task) for task in (0, 1)]
    tf.config.experimental_connect_to_cluster(
        cluster, make_master_device_default=False
    )
    names = [f"/job:worker/replica:0/task:{task}/device:CPU:0" for task in (0, 1)]
    device = ParallelDevice(names, timeout=60)

    def expect(x, *values):
        parts = device.unpack(x)
        assert [part.backing_device for part in parts] == names
        assert [float(part) for part in parts] == list(values)

    change = device.pack([tf.constant(3.0), tf.constant(-2.0)])
    with device:
        variable = tf.Variable(20.0)
        variable.assign_add(change)
        for i in range(100):
            expect(change * change, 9, 4)
            expect(change + i, 3 + i, i - 2)  # A new constant, sent just before.
        for _ in range(30):  # Each a new function, sent just before.
            expect(tf.function(lambda x: x + variable, autograph=False)(change), 26, 16)
    expect(variable, 23, 18)
    assert "task:1" in str(change)
    expect(device.all_reduce(change), 1, 1)
    with pytest.raises(tf.errors.UnimplementedError, match="remote worker"):
        tf.function(device.all_reduce)(change)
    with pytest.raises(tf.errors.InvalidArgumentError, match="task:1"):
        tf.debugging.check_numerics(tf.sqrt(change), "a negative root")
    expect(change + 1, 4, -1)

    @tf.function
    def spin(x):
        while x < 0:
            x *= 1
        return x

    def keep_cancelling():
        while not stopped.wait(1):
            device.cancel()

    stopped = threading.Event()
    canceller = threading.Thread(target=keep_cancelling, daemon=True)
    canceller.start()
    with pytest.raises(tf.errors.CancelledError):
        spin(change)
    stopped.set()
    canceller.join()
    expect(change + 1, 4, -1)
    print("done")
"""

ASYNCHRONOUS = """
    import os
    import tensorflow as tf
    from tensorflow.python.eager import context
    from tensorflow.python.ops import collective_ops
    from pardev.tensorflow import ParallelDevice

    for mode in context.ASYNC, context.SYNC:
        context._reset_context()
        context._set_context(context.Context(execution_mode=mode))
        tf.config.set_logical_device_configuration(
            tf.config.list_physical_devices("CPU")[0],
            [tf.config.LogicalDeviceConfiguration()] * 2,
        )
        device = ParallelDevice(["CPU:0", "CPU:1"], strict=True, timeout=60)
        x = device.pack([tf.constant(-1.0) * 1.5, tf.constant(3.5)])
        with device:
            totals = [
                collective_ops.all_reduce_v2(x, 2, group_key=1, instance_key=1),
                device.all_reduce(x),
                tf.function(device.all_reduce)(x),
            ]
        assert [[float(v) for v in device.unpack(t)] for t in totals] == [[2, 2]] * 3

    if os.fork() == 0:
        try:
            device.all_reduce(x)
        except tf.errors.FailedPreconditionError:
            os._exit(0)
        os._exit(1)
    assert os.wait()[1] == 0
    print("done")
"""

# The first process has two replicas, and the second has one.
SPANNING = """
    import os
    import sys
    import numpy as np
    import pytest
    import tensorflow as tf
    import pardev
    from pardev.tensorflow import ParallelDevice

    index = pardev.index_on_host()
    usual = {"components": ["CPU:0"] * (2 - index), "backend": sys.argv[2] or None}
    for bad, kind, match in [
        ({"timeout": float("nan")}, pardev.Error, "nan"),
        ({"backend": "mip"}, pardev.Error, "mip"),
        ({"components": ["CPU:9"]}, pardev.Error, "CPU:9"),
        ({"components": []}, ValueError, "at least one"),
        ({"strict": "yes"}, TypeError, "incompatible"),
        ({"misspelt": 1}, TypeError, "misspelt"),
    ]:
        with pytest.raises(kind if index else pardev.Error, match=match):
            ParallelDevice(**usual | (bad if index else {}))
    assert pardev.ParallelDevice(["cpu:0"]).all_reduce(1).item() == 2

    device = ParallelDevice(**usual, timeout=120)
    assert device.backend == (sys.argv[2] or "shared_memory")
    ranks = [[0, 1], [2]][index]
    assert (device.first_rank, device.global_size) == (ranks[0], 3)
    assert [int(rank) for rank in device.unpack(device.device_ids)] == ranks

    x = np.arange(1.0, 5.0, dtype=np.float32)  # Uneven in the first process only.
    with device:
        weight = tf.Variable(tf.cast(device.device_ids, tf.float32) + 2)
        assert [drift.difference for drift in device.drifted_variables(weight)] == [2]
        device.broadcast_variables(weight)

        def gradient(share):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean((weight * share) ** 2)
            return device.average_gradients(tape.gradient(loss, weight), tf.size(share))

        share = device.split(x)
        assert device.all_gather(share).numpy().tolist() == x.tolist()
        for step in gradient, tf.function(gradient):
            assert float(step(share)) == pytest.approx(4 * np.mean(x**2))

        @tf.function
        def checked(rank):
            tf.debugging.Assert(rank < 2, ["the last rank objects"])
            return device.all_reduce(rank)

        with pytest.raises(tf.errors.InvalidArgumentError, match="last rank objects"):
            checked(device.device_ids)
        with pytest.raises(tf.errors.InvalidArgumentError, match="no reduction"):
            device.all_reduce(device.device_ids, ["sum", "median"][index])
        with pytest.raises(tf.errors.InvalidArgumentError, match=r"loss.*accuracy"):
            device.all_reduce([{"loss": 1}, {"accuracy": 2}][index])
        if index == 0:  # What holds no collective is a process's own business.
            assert float(tf.function(lambda: weight + 1)() * 2) == 6
            tf.train.Checkpoint(weight=weight).write(sys.argv[1])

        @tf.function
        def nested(rank):
            branches = [lambda: rank, lambda: tf.function(device.all_reduce)(rank)]
            return tf.switch_case(tf.minimum(rank + 1, 1), branches)

        assert int(nested(device.device_ids)) == 3

    assert ParallelDevice(["CPU:0"], communicator="self").global_size == 1
    os.write(1, b"done\\n")
"""

KERAS = """
    import os
    import sys
    from pathlib import Path
    import keras
    import numpy as np
    import pytest
    import tensorflow as tf
    from keras import callbacks, layers
    from pardev.tensorflow import ParallelDevice

    device = ParallelDevice(["CPU:0"], timeout=120)
    rank, folder = device.first_rank, Path(sys.argv[1])
    draw = np.random.default_rng(1)
    x, y = draw.random((16, 8, 8, 1), np.float32), draw.integers(3, size=16)

    def build(seed):
        keras.utils.set_random_seed(seed)
        model = keras.Sequential([
            keras.Input([8, 8, 1]),
            layers.Conv2D(4, 3),
            layers.BatchNormalization(synchronized=True),
            layers.ReLU(),
            layers.MaxPooling2D(),
            layers.Flatten(),
            layers.Dropout(0.3),
            layers.Dense(3, "softmax"),
        ])
        optimizer = keras.optimizers.SGD(0.02, momentum=0.9)
        model.compile(optimizer, "sparse_categorical_crossentropy")
        return model

    def fit(model, *hooks, y=y, verbose=0):
        return model.fit(x, y, 5, 5, verbose, list(hooks), shuffle=False)

    with device:
        model = build(seed=rank)
    device.distribute(model)
    saved, log = folder / "model.weights.h5", folder / "log.csv"
    checkpoint = callbacks.ModelCheckpoint(saved, save_weights_only=True)
    fit(model, checkpoint, callbacks.CSVLogger(log, append=True), verbose=2)
    assert len(log.read_text().splitlines()) == 1 + 5
    plain = build(seed=0)
    fit(plain)
    model.load_weights(saved)
    for ours, theirs in zip(model.get_weights(), plain.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-4)
    if rank == 1:
        expected = plain(x)
        np.testing.assert_allclose(model.predict(x, verbose=0), expected, atol=1e-4)

    def in_the_last_process(action):
        def after(batch, logs):
            if rank == 1 and batch == 1:
                action()

        return callbacks.LambdaCallback(on_train_batch_end=after)

    fit(model, in_the_last_process(lambda: setattr(model, "stop_training", True)))
    assert int(model.optimizer.iterations.numpy()) == 22
    with pytest.raises([tf.errors.AbortedError, ZeroDivisionError][rank]):
        fit(model, in_the_last_process(lambda: 1 / 0))
    assert int(model.optimizer.iterations.numpy()) == 24
    with pytest.raises(tf.errors.InvalidArgumentError, match="label value of 7"):
        fit(model, y=np.where(np.arange(16) == 4, 7, y))
    with pytest.raises(ValueError, match="same batches"):
        model.evaluate(x[: 10 + 5 * rank], y[: 10 + 5 * rank], 5, verbose=0)
    assert device.drifted_variables([model, model.optimizer]) == []
    before = int(model.optimizer.iterations.numpy())  # A failed step may count.
    fit(model)
    assert int(model.optimizer.iterations.numpy()) == before + 20
    os.write(1, b"done\\n")
"""


def test_remote_components(run_program):
    assert run_program(REMOTE) == "done\n"


def test_an_asynchronous_context_a_new_one_and_a_fork(run_program):
    assert run_program(ASYNCHRONOUS) == "done\n"


def test_the_example_learns(run_program):
    # The last batch has one row.
    output = run_program(EXAMPLE.read_text(), "--epochs=1", "--examples=6017")
    assert float(output.split()[-1]) > 0.7


@pytest.mark.parametrize(
    ("launcher", "backend"), [("pardev_run", ""), ("mpirun", "mpi")]
)
def test_a_device_that_spans_processes(
    run_program, launch, launcher, backend, tmp_path
):
    saved = tmp_path / "saved"
    output = run_program(SPANNING, saved, backend, launcher=launch(launcher, 2))
    assert (tmp_path / "saved.index").exists()
    assert output == "done\n" * 2


def test_keras_on_two_processes(run_program, launch, tmp_path):
    output = run_program(KERAS, tmp_path, launcher=launch("pardev_run", 2))
    assert (output.count("Epoch 1/5"), output.count("done")) == (1, 2)
