import contextlib
import shutil
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

import pardev

ROOT = Path(__file__).parents[2]


@pytest.fixture
def pair():
    """A device of two CPUs, which must still work when the test is over."""
    device = pardev.ParallelDevice(["cpu:0", "cpu:1"], timeout=60.0)
    yield device
    assert device.all_reduce(device.pack([1, 2])).item() == 3


@pytest.fixture
def raises_error():
    @contextlib.contextmanager
    def expect(code, match=None):
        with pytest.raises(pardev.Error, match=match) as caught:
            yield
        assert caught.value.code == code

    return expect


@pytest.fixture
def launch():
    """The start of a command that runs `count` processes."""

    def command(launcher, count):
        if launcher == "pardev_run":
            return [ROOT / "build/release/bin/pardev_run", "-n", str(count)]
        if not shutil.which("mpirun"):
            pytest.skip("mpirun is not installed")
        return [ROOT / "tests/mpi/launch", str(count)]

    return command


@pytest.fixture
def run_job(launch):
    """Runs a Python program in `count` processes, which must all print "passed"."""

    def run(launcher, count, *program):
        result = subprocess.run(
            [*launch(launcher, count), sys.executable, *program],
            capture_output=True,
            text=True,
            timeout=200,
        )
        outcome = result.returncode, result.stdout.count("passed")
        assert outcome == (0, count), result.stdout + result.stderr

    return run


@pytest.fixture
def start_script():
    """Starts Python on some code, in which `device` has two CPUs."""
    processes = []

    def start(code):
        prelude = (
            "import os, signal, sys, threading, time, numpy as np, pardev\n"
            "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
            "device = pardev.ParallelDevice(['cpu:0', 'cpu:1'])\n"
        )
        processes.append(
            subprocess.Popen(
                [sys.executable, "-u", "-c", prelude + textwrap.dedent(code)],
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
            )
        )
        return processes[-1]

    yield start
    for process in processes:
        with process:
            process.kill()


@pytest.fixture
def run_script(start_script):
    """Runs code that must end well and in silence, and returns its words."""

    def run(code):
        process = start_script(code)
        output, errors = process.communicate(timeout=120)
        assert (process.returncode, errors) == (0, "")
        return output.split()

    return run
