"""Signals, exit, fork and garbage collection."""

import gc
import signal
import threading
import time
import weakref

import numpy as np
import pytest

import pardev

# Leaves rank 1 asleep, and the device blocked, for longer than any test.
BLOCK_DEVICE = """
asleep = threading.Event()
def block(replica):
    if replica.rank == 1:
        asleep.set()
        time.sleep(1000)
    replica.barrier()
"""
IN_BACKGROUND = """
threading.Thread(target=device.run, args=[block], daemon=True).start()
asleep.wait()
"""


def finish(process):
    output, errors = process.communicate(timeout=120)
    assert (process.returncode, errors) == (0, "")
    return output.split()


@pytest.mark.parametrize(
    ("before", "wait"),
    [
        ("", "device.run(block)"),
        (IN_BACKGROUND, "device.all_reduce(1)"),
        (IN_BACKGROUND, "device.execute('Neg', [1])"),
        (IN_BACKGROUND, "device.start_execute('Neg', [1]).join()"),
        (IN_BACKGROUND, "[device.start_execute('Neg', [1]) for _ in range(99)]"),
        (IN_BACKGROUND, "device.synchronize()"),
    ],
    ids=["run", "collective", "execute", "join", "full_queue", "synchronize"],
)
def test_ctrl_c_ends_a_program_that_waits(start_script, before, wait):
    process = start_script(f"{BLOCK_DEVICE}{before}print('waiting')\n{wait}")
    assert process.stdout.readline() == "waiting\n"
    time.sleep(0.3)
    process.send_signal(signal.SIGINT)
    errors = process.communicate(timeout=60)[1]
    assert process.returncode == -signal.SIGINT
    assert errors.endswith("KeyboardInterrupt\n")


def test_ctrl_c_stops_busy_replicas_and_the_device_goes_on(start_script):
    code = """
        def spin(replica):
            replica.barrier()
            if replica.rank == 1:
                os.kill(os.getpid(), signal.SIGINT)
            while True:
                pass
        try:
            device.run(spin)
        except KeyboardInterrupt:
            print(*device.run(lambda replica: replica.all_reduce(2).item()))
    """
    assert finish(start_script(code)) == ["4", "4"]


def test_nothing_writes_to_out_after_ctrl_c(start_script):
    code = """
        x = np.ones(65 << 20, np.uint8)  # Too large to be waited out unseen.
        outs = [np.zeros_like(x)[::-1], np.zeros_like(x)[::-1]]
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        try:
            signal.setitimer(signal.ITIMER_REAL, 0.01)
            device.all_reduce(x, out=outs)
            time.sleep(100)
        except KeyboardInterrupt:
            outs[0][-1] = outs[1][-1] = 9
            device.synchronize()
            print(outs[0][-1], outs[1][-1])
    """
    assert finish(start_script(code)) == ["9", "9"]


def test_no_signal_handler_is_installed(start_script):
    code = """
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        def caught():
            lines = open("/proc/self/status").read().splitlines()
            mask = next(line for line in lines if line.startswith("SigCgt"))
            return int(mask.split()[1], 16) % (1 << 31)  # The C library's are above.
        print(*device.run(lambda replica: caught()), caught())
    """
    assert finish(start_script(code)) == ["0"] * 3


@pytest.mark.parametrize(
    "code",
    [
        "kept = [device.start_execute('Neg', [np.ones(9)]) for _ in range(20)]",
        BLOCK_DEVICE + IN_BACKGROUND + "kept = device.start_execute('Neg', [1])",
        """
        def step(replica):
            while True:
                replica.all_reduce(np.ones(9))
                started.set()
        started = threading.Event()
        threading.Thread(target=device.run, args=[step], daemon=True).start()
        started.wait()
        """,
        """
        def loop():
            while True:
                device.all_reduce(np.ones(9))
                device.run(id)
                started.set()
        started = threading.Event()
        threading.Thread(target=loop, daemon=True).start()
        started.wait()
        """,
        """
        class Late:
            def __del__(self, device=device, error=pardev.Error):
                try:
                    device.run(id)
                except error:
                    pass
        late = Late()
        """,
    ],
    ids=["pending", "asleep", "collectives", "daemon_caller", "finalizer"],
)
def test_exit_with_work_under_way(start_script, code):
    finish(start_script(code))


def test_the_trace_is_complete_at_exit(start_script, tmp_path):
    path = tmp_path / "trace.json"
    code = f"""
        device = pardev.ParallelDevice(["cpu:0"], trace_file={str(path)!r})
        device.run(lambda replica: replica.barrier())
    """
    finish(start_script(code))
    assert "barrier" in path.read_text()


def test_the_child_of_a_fork(start_script):
    code = f"""
import warnings
warnings.simplefilter("ignore", DeprecationWarning)
part = device.unpack(device.all_reduce(4))[0]
{BLOCK_DEVICE + IN_BACKGROUND}
started = device.start_execute("Neg", [1])
if os.fork() == 0:
    for call in (device.barrier, lambda: device.run(id), started.join):
        try:
            call()
        except pardev.Error as error:
            print(error.code)
    del started
    fresh = pardev.ParallelDevice(["cpu:0", "cpu:1"])
    print(fresh.run(lambda replica: replica.all_reduce(np.asarray(part)))[0].item())
    sys.exit()
print(os.wait()[1])
"""
    assert finish(start_script(code)) == [*["FAILED_PRECONDITION"] * 3, "16", "0"]


def test_a_long_chain_of_arrays_and_tensors_is_freed(start_script):
    code = """
        import weakref
        def step(replica):
            x = np.ones(3)
            first = weakref.ref(x)
            for _ in range(100_000 * replica.rank):
                x = np.from_dlpack(replica.local(x))
            del x
            return first()
        print(*device.run(step))
    """
    assert finish(start_script(code)) == ["None", "None"]


def test_a_dropped_device_frees_what_its_threads_held():
    local = threading.local()

    def remember(_):
        local.array = np.ones(3)
        return weakref.ref(local.array)

    device = pardev.ParallelDevice(["cpu:0", "cpu:1"])
    arrays = device.run(remember)
    tensor = device.all_reduce(2)
    del device
    assert tensor.item() == 4
    assert all(array() is not None for array in arrays)
    del tensor
    assert all(array() is None for array in arrays)


def test_a_replica_may_collect_devices_and_executions(pair):
    other = pardev.ParallelDevice(["cpu:0", "cpu:1"])
    other.run(id)
    x = np.ones(3)
    garbage = [other, other.start_execute("Neg", [x]), pair.start_execute("Neg", [x])]
    garbage.append(garbage)
    alive = [weakref.ref(other), weakref.ref(x)]
    holder = [garbage]
    del other, x, garbage
    pair.run(lambda _: (holder.clear(), gc.collect()))
    deadline = time.monotonic() + 60
    while any(ref() is not None for ref in alive):
        assert time.monotonic() < deadline
        pair.barrier()
