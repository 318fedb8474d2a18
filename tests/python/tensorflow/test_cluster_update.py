"""A parallel device outlives the replacement of a remote worker."""

PROGRAM = """
    import contextlib
    import socket
    import subprocess
    import sys
    import pytest

    WORKER = '''
    import sys
    import tensorflow as tf
    addresses = sys.stdin.readline().split()
    server = tf.distribute.Server({"worker": addresses}, "worker", 1)
    print(flush=True)
    sys.stdin.read()
    '''

    exits = contextlib.ExitStack()
    workers = []
    for _ in range(2):  # They import TensorFlow while this process does.
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        worker = subprocess.Popen([sys.executable, "-c", WORKER], **pipes)
        workers.append(exits.enter_context(worker))
        exits.callback(worker.kill)

    import tensorflow as tf
    from tensorflow.python.eager import context
    from pardev.tensorflow import ParallelDevice

    sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(3)]
    kept, lost, new = [f"127.0.0.1:{s.getsockname()[1]}" for s in sockets]
    for s in sockets:
        s.close()

    def serve(worker, address):
        print(kept, address, file=worker.stdin, flush=True)
        worker.stdout.readline()

    def values(x):
        return [float(part) for part in device.unpack(x)]

    with exits:
        server = tf.distribute.Server({"worker": [kept, lost]}, "worker", 0)
        serve(workers[0], lost)
        tf.config.experimental_connect_to_cluster(
            tf.train.ClusterSpec({"worker": [kept, lost]}),
            make_master_device_default=False,
        )
        names = [f"/job:worker/replica:0/task:{task}/device:CPU:0" for task in (0, 1)]
        device = ParallelDevice(names, timeout=60)
        double = tf.function(lambda x: 2 * x, autograph=False)
        old = device.pack([tf.constant(3.0), tf.constant(4.0)])
        with device:
            old = double(old)
            variable = tf.Variable(old)
            assert values(device.device_ids) == [0, 1]
        assert values(old) == [6, 8]

        workers[0].kill()
        workers[0].wait()
        with pytest.raises(tf.errors.OpError, match="task:1"):
            old + 1
        serve(workers[1], new)
        server_def = context.get_server_def()
        next(j for j in server_def.cluster.job if j.name == "worker").tasks[1] = new
        context.update_server_def(server_def)

        survivor, gone = device.unpack(old)
        assert float(survivor + 1) == 7
        with pytest.raises(tf.errors.OpError):
            float(gone + 1)
        with pytest.raises(tf.errors.OpError, match="task:1"):
            old + 1
        with pytest.raises(tf.errors.OpError, match="task:1"):
            variable + 1

        mended = device.pack([survivor, survivor])
        with device:
            assert values(mended + 1) == [7, 7]
            assert values(double(mended)) == [12, 12]
            assert values(device.all_reduce(mended)) == [12, 12]
            assert values(device.device_ids + 1) == [1, 2]
            assert values(tf.Variable(mended) + 1) == [7, 7]
        handle = device.unpack(variable.handle)[0]
        assert float(tf.raw_ops.ReadVariableOp(resource=handle, dtype=tf.float32)) == 6
    print("done")
"""


def test_a_worker_is_replaced(run_program):
    assert run_program(PROGRAM) == "done\n"
