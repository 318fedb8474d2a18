"""Signal handlers, limits and variables of the process around the library."""

import functools
import signal
import subprocess

import pytest

# Leaves that many bytes of address space.
LIMIT_MEMORY = """
import resource
def leave(room):
    used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
    resource.setrlimit(resource.RLIMIT_AS, (used + room, resource.RLIM_INFINITY))
"""


def test_matmul_under_a_signal_timer(run_script):
    code = """
        random = np.random.default_rng(0)
        a, b = (random.random(shape, np.float32) for shape in [(64, 784), (784, 256)])
        expected = device.execute("MatMul", [a, b])[0].numpy()
        bystanders = [np.full(size, 7, np.uint8) for size in range(1, 99999, 999)]
        ticks = []
        signal.signal(signal.SIGALRM, lambda *_: ticks.append(1))
        signal.setitimer(signal.ITIMER_REAL, 0.001, 0.001)
        while len(ticks) < 1000:
            assert (device.execute("MatMul", [a, b])[0] == expected).all()
        signal.setitimer(signal.ITIMER_REAL, 0)
        print(all((array == 7).all() for array in bystanders))
    """
    assert run_script(code) == ["True"]


def test_exit_during_a_matmul(start_script):
    process = start_script("""
        x = np.ones((2500, 2500), np.float32)
        kept = device.start_execute("MatMul", [x, x])
        time.sleep(0.05)
        sys.exit(7)
    """)
    assert process.communicate(timeout=120) == ("", "")
    assert process.returncode == 7


@pytest.mark.parametrize("room", [0, 1 << 20, 6 << 20])
def test_the_first_matmul_with_little_address_space(run_script, room):
    code = f"""{LIMIT_MEMORY}
x = np.ones((1500, 1500), np.float32)
leave({room})
try:
    device.execute("MatMul", [x, x])
except pardev.Error as error:
    print(error.code)
leave(1 << 32)
print(device.execute("MatMul", [x[:2], x])[0][0, 0])
"""
    assert run_script(code) == ["RESOURCE_EXHAUSTED", "1500.0"]


@pytest.mark.parametrize(
    "call",
    [
        "device.synchronize()",
        "pardev.ParallelDevice(['cpu:0'])",
        "narrow.start_execute('Neg', [1])",
    ],
)
def test_no_thread_can_be_started(run_script, call):
    code = f"""{LIMIT_MEMORY}
narrow = pardev.ParallelDevice(["cpu:0"], max_pending=1)
busy, done = threading.Event(), threading.Event()
block = lambda _: (busy.set(), done.wait())
filler = threading.Thread(target=narrow.run, args=[block])
filler.start()
busy.wait()
leave(1 << 20)  # Less than a stack.
try:
    {call}
except pardev.Error as error:
    print(error.code, "thread" in error.message)
finally:
    leave(1 << 32)
    done.set()
print(device.all_reduce(1).item())
"""
    assert run_script(code) == ["RESOURCE_EXHAUSTED", "True", "2"]


def test_openmp_variables_leave_the_affinity_alone(run_script, monkeypatch):
    monkeypatch.setenv("OMP_PROC_BIND", "true")
    code = """
        x = np.ones((64, 64), np.float32)
        device.execute("MatMul", [x, x])
        own = lambda _: os.sched_getaffinity(0)
        masks = [own(0), *device.run(own)]
        print(*(mask == os.sched_getaffinity(os.getppid()) for mask in masks))
    """
    assert run_script(code) == ["True"] * 3


def test_a_stop_of_the_process_is_no_timeout(start_script):
    process = start_script("""
        def step(replica):
            if replica.rank == 1:
                time.sleep(0.1)
                print("stopping")
                os.kill(os.getpid(), signal.SIGSTOP)
                time.sleep(0.1)
            return replica.all_reduce(1).item()
        print(*device.run(step, timeout=2))
    """)
    assert process.stdout.readline() == "stopping\n"
    with pytest.raises(subprocess.TimeoutExpired):
        process.wait(3)
    process.send_signal(signal.SIGCONT)
    assert process.communicate(timeout=60) == ("2 2\n", "")


class Signalling:
    """A sequence, during whose reading a signal comes."""

    def __len__(self):
        return 1

    def __getitem__(self, index):
        signal.raise_signal(signal.SIGUSR1)
        return [1][index]


class SignallingProducer:
    def __dlpack__(self, **_):
        signal.raise_signal(signal.SIGUSR1)


@pytest.mark.parametrize("kind", [TimeoutError, ValueError, TypeError])
@pytest.mark.parametrize("partial", [False, True])
def test_what_a_signal_handler_raises_is_not_blamed_on_the_value(pair, kind, partial):
    def handler(number, frame):
        del number, frame
        raise kind("the handler's")

    def other(*arguments):
        raise arguments[0]("the handler's")

    previous = signal.signal(
        signal.SIGUSR1, functools.partial(other, kind) if partial else handler
    )
    try:
        for call in (
            lambda: pair.all_reduce([Signalling()]),
            lambda: pair.pack([[Signalling()], [[1]]]),
            lambda: pair.all_reduce(SignallingProducer()),
            lambda: pair.all_reduce(1, out=[SignallingProducer()] * 2),
        ):
            with pytest.raises(kind, match="the handler's"):
                call()
    finally:
        signal.signal(signal.SIGUSR1, previous)


def test_a_signal_timer_raises_while_a_long_list_is_read(run_script):
    code = """
        def expire(*_):
            raise TimeoutError
        signal.signal(signal.SIGALRM, expire)
        rows = [[1.0] * 10] * 300_000
        signal.setitimer(signal.ITIMER_REAL, 0.02)
        try:
            while True:
                device.all_reduce(rows)
        except TimeoutError:
            print("expired")
    """
    assert run_script(code) == ["expired"]


@pytest.mark.parametrize(
    "call",
    [
        "'MatMul', [ones(4000, 26), ones(26, 4000)]",
        "'MatMul', [ones(4000, 26), ones(4000, 26)], transpose_b=True",
        "'MatMul', [ones(4000, 0), ones(0, 4000)]",
        "'Add', [ones(4000, 1), ones(1, 4000)]",
        "'Gather', [ones(2, 4000), ones(4000)]",
        "'Sum', [ones(0, 4000, 4000)], axes=[0]",
    ],
)
def test_a_large_op_on_small_inputs_is_not_run_by_the_caller(run_script, call):
    """It could not see Ctrl-C meanwhile. Whoever writes a result takes its faults."""
    code = f"""
        import resource
        ones = lambda *shape: np.ones(shape, np.int32)
        faults = lambda who: resource.getrusage(who).ru_minflt
        def execute(op, inputs, **attributes):
            inputs = [device.pack([x, x]) for x in inputs]
            before = faults(resource.RUSAGE_THREAD), faults(resource.RUSAGE_SELF)
            device.execute(op, inputs, **attributes)
            own = faults(resource.RUSAGE_THREAD) - before[0]
            print(own < (faults(resource.RUSAGE_SELF) - before[1]) / 3)
        execute({call})
    """
    assert run_script(code) == ["True"]
