"""Ctrl-C, exit and the state that PyTorch keeps per process."""

import signal
import subprocess

import pytest

pytest.importorskip("torch", reason="PyTorch is not installed")

# Ctrl-C comes at the start of one op, which takes `seconds` or so.
LONG_OP = """
import torch
torch.set_num_threads(1)
x = torch.eye(700)
start = time.thread_time()
x @ x
count = int({seconds} / (time.thread_time() - start)) + 2
chain = x.expand(count, 700, 700)
def step(replica):
    try:
        replica.barrier()
        if replica.rank == 0:
            threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGINT]).start()
        while True:
            torch.addbmm(x, chain, chain)
    finally:
        time.sleep(0.5)
        os.write(1, b"saved ")
"""
CATCH = "try: device.run(step)\nexcept KeyboardInterrupt: print('caught')"


def test_ctrl_c_in_a_long_op_is_caught(run_script):
    words = run_script(LONG_OP.format(seconds=2) + CATCH)
    assert sorted(words) == ["caught", "saved", "saved"]


def test_ctrl_c_in_a_long_op_is_not_caught(start_script):
    process = start_script(LONG_OP.format(seconds=2) + "device.run(step)")
    output, errors = process.communicate(timeout=120)
    assert (process.returncode, output) == (-signal.SIGINT, "saved saved ")
    assert errors.endswith("KeyboardInterrupt\n")


def test_a_second_ctrl_c_ends_the_wait_at_exit(start_script):
    announce = "\nimport atexit; atexit.register(print, 'exiting')"
    process = start_script(LONG_OP.format(seconds=1000) + CATCH + announce)
    assert [process.stdout.readline() for _ in range(2)] == ["caught\n", "exiting\n"]
    with pytest.raises(subprocess.TimeoutExpired):
        process.wait(0.5)
    process.send_signal(signal.SIGINT)
    assert process.communicate(timeout=60) == ("", "")
    assert process.returncode == -signal.SIGINT


def test_a_replica_wakes_inside_pytorch_during_the_shutdown(run_script):
    code = """
        import torch
        future, asleep = torch.futures.Future(), threading.Event()
        class Late:
            def __del__(self, wake=future.set_result, sleep=time.sleep):
                wake(1)
                sleep(0.5)
        sys.modules["late"] = Late()
        step = lambda replica: replica.rank or (asleep.set(), future.wait())
        threading.Thread(target=device.run, args=[step], daemon=True).start()
        asleep.wait()
        time.sleep(0.2)
    """
    assert run_script(code) == []


def test_flushing_subnormals_changes_no_sum(run_script):
    code = """
        import torch
        tiny = np.full(100_000, 1e-39, np.float32)
        expected = (tiny + tiny).tobytes()
        torch.set_flush_denormal(True)
        for x in tiny[:1], tiny:
            sums = device.unpack(device.all_reduce(x))
            sums += device.run(lambda replica: replica.all_reduce(x))
            print(*(s.numpy().tobytes() == expected[: x.nbytes] for s in sums))
    """
    assert run_script(code) == ["True"] * 8


@pytest.mark.parametrize("first", ["import torch", ""])
def test_one_warning_of_the_shared_generator(run_script, first):
    code = f"""
        import warnings
        {first}
        def private(_):
            import torch
            torch.rand(2, generator=torch.Generator())
        def shared(_):
            import torch
            torch.rand(2)
        alone = pardev.ParallelDevice(["cpu:0"])
        for on, step in (device, private), (alone, shared), *[(device, shared)] * 2:
            with warnings.catch_warnings(record=True) as caught:
                warnings.simplefilter("always")
                on.run(step)
            ours = [w for w in caught if "one process per replica" in str(w.message)]
            print([w.filename for w in ours])
    """
    assert run_script(code) == ["[]", "[]", "['<string>']", "[]"]
