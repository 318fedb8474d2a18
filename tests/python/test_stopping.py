"""What a replica may still do once it has been told to stop."""

import contextlib
import signal
import threading
import time

import numpy as np
import pytest

import pardev

SAVE = """
def step(replica):
    try:
        replica.barrier()
        if replica.rank == 0:
            os.kill(os.getpid(), signal.SIGINT)
        while True:
            {work}
    finally:
        if replica.rank == 1:
            print("saving")
            time.sleep({seconds})
            print("saved")
"""
each_work = pytest.mark.parametrize("work", ["replica.barrier()", "time.sleep(0.01)"])


@each_work
def test_a_slow_finally_ends_before_ctrl_c_is_raised(run_script, work):
    catch = "try: device.run(step)\nexcept KeyboardInterrupt: print('caught')"
    code = SAVE.format(work=work, seconds=1) + catch
    assert run_script(code) == ["saving", "saved", "caught"]


@each_work
def test_a_second_ctrl_c_forces_the_end(start_script, work):
    process = start_script(SAVE.format(work=work, seconds=1000) + "device.run(step)")
    assert process.stdout.readline() == "saving\n"
    time.sleep(0.6)
    assert process.poll() is None
    process.send_signal(signal.SIGINT)
    assert process.communicate(timeout=60)[0] == ""
    assert process.returncode == -signal.SIGINT


def test_the_exit_lets_the_replicas_of_a_daemon_thread_clean_up(run_script):
    code = """
        def step(replica):
            try:
                while True:
                    replica.barrier()
                    started.set()
            finally:
                time.sleep(0.6)
                os.write(1, b"saved ")
        started = threading.Event()
        threading.Thread(target=device.run, args=[step], daemon=True).start()
        started.wait()
    """
    assert run_script(code) == ["saved"] * 2


def test_the_exit_does_not_wait_for_a_replica_that_ignored_its_interrupt(run_script):
    code = """
        def step(replica):
            try:
                started.wait()
                while True:
                    pass
            except BaseException as error:
                os.write(1, f"{type(error).__name__} ".encode())
            while True:
                pass
        started = threading.Barrier(3)
        threading.Thread(target=device.run, args=[step], daemon=True).start()
        started.wait()
    """
    assert run_script(code) == ["KeyboardInterrupt"] * 2


def test_cancel_all_does_not_cut_a_finally_short(pair, raises_error):
    saved = []

    def step(replica):
        try:
            replica.barrier()
            pair.cancel_all()
            replica.barrier()
        finally:
            with contextlib.suppress(KeyError):
                try:
                    raise KeyError
                finally:
                    time.sleep(0.6)
            saved.append(replica.rank)

    with raises_error("CANCELLED"):
        pair.run(step)
    assert sorted(saved) == [0, 1]


def test_a_cleanup_gets_no_more_than_the_timeout_of_its_call(pair, raises_error):
    wake = threading.Event()

    def step(replica):
        try:
            while True:
                time.sleep(0.01)
        finally:
            assert wake.wait(60)
            woken.append(replica.rank)

    woken = []
    with raises_error("DEADLINE_EXCEEDED"):
        pair.run(step, timeout=0.3)
    assert woken == []
    wake.set()


def test_a_loop_of_handlers_is_no_cleanup(pair, raises_error):
    def step(replica):
        pair.cancel_all()
        while True:
            try:
                replica.barrier()
            except pardev.Error:
                time.sleep(0.05)

    with raises_error("CANCELLED"):
        pair.run(step)


def test_a_cleanup_lasts_no_longer_than_the_timeout(raises_error):
    device = pardev.ParallelDevice(["cpu:0"], timeout=0.5)

    def step(replica):
        try:
            device.cancel_all()
            replica.barrier()
        finally:
            while True:
                time.sleep(0.01)

    with raises_error("CANCELLED"):
        device.run(step)
    assert device.run(lambda replica: replica.rank, timeout=60) == [0]


def test_memory_of_a_cancelled_call_is_free_for_other_replicas(pair, raises_error):
    reused, started, left = np.ones(4), threading.Barrier(2), threading.Event()

    def step(replica):
        started.wait()
        if replica.rank == 0:
            pair.cancel_all()
        else:
            left.wait()
        try:
            replica.all_reduce(reused, out=reused)
        finally:
            left.set()

    with raises_error("CANCELLED"):
        pair.run(step)
