"""pardev_train under pardev_run and mpirun."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import save_file

ROOT = Path(__file__).resolve().parents[2]
TRAIN = Path(os.environ.get("PARDEV_TRAIN", ROOT / "build/release/bin/pardev_train"))
RUN = [ROOT / "build/release/bin/pardev_run", "-n", "2"]
MPIRUN = [ROOT / "tests/mpi/launch", "2"]
FLAGS = [
    *("--json", "--deterministic", "--data", "../data", "--checkpoint", "model"),
    *("--hidden", "8", "--batch", "21", "--optimizer", "adam", "--dropout", "0.1"),
    *("--batch-norm", "--sharded", "--resume", "--timeout", "60"),
]
# Each process works in a folder of its own, as on hosts that share no disk.
IN_OWN_FOLDER = (
    'cd "${RANK:-${OMPI_COMM_WORLD_RANK:-$PMI_RANK}}" && echo $$ >pid && '
    'exec "$@" $(cat flags 2>/dev/null)'
)

pytestmark = pytest.mark.skipif(
    not TRAIN.exists() or not shutil.which("mpiexec"),
    reason="needs pardev_train and mpiexec",
)


@pytest.fixture
def start(tmp_path):
    random = np.random.default_rng(0)
    x = random.normal(size=(400, 5))
    y = x.argmax(axis=1)
    save_file(
        {"train_x": x, "train_y": y, "test_x": x[:50], "test_y": y[:50]},
        tmp_path / "data",
    )
    for folder in "0", "1", "alone":
        (tmp_path / folder).mkdir()
    jobs = []

    def start(launcher, *flags, devices=2):
        """Without a launcher, in one process. No devices are the default ones."""
        command = [TRAIN, *FLAGS, *flags]
        if devices:
            command += ["--devices", ",".join(f"cpu:{i}" for i in range(devices))]
        if launcher:
            command = [*launcher, "sh", "-c", IN_OWN_FOLDER, "sh", *command]
        jobs.append(
            subprocess.Popen(
                command,
                cwd=tmp_path if launcher else tmp_path / "alone",
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.PIPE,
                text=True,
            )
        )
        return jobs[-1]

    yield start
    for job in jobs:
        with job:
            job.terminate()  # So that a launcher ends its processes.
            with contextlib.suppress(subprocess.TimeoutExpired):
                job.wait(timeout=10)
            job.kill()


def epochs(job):
    out, err = job.communicate()
    assert job.returncode == 0, err
    return [json.loads(line)["epoch"] for line in out.splitlines()]


def epochs_saved(path):
    with safe_open(path, "np") as file:
        return int(file.metadata()["pardev.epoch"])


def test_a_signal_to_the_launcher_saves_and_the_end_is_that_of_threads(tmp_path, start):
    job = start(RUN, "--epochs", "100000", devices=1)
    assert json.loads(job.stdout.readline())["epoch"] == 1
    job.terminate()
    assert job.communicate()[1].count("--resume continues") == 1
    assert job.returncode == 128 + signal.SIGTERM

    last = epochs_saved(tmp_path / "0/model") + 2
    assert epochs(start(RUN, "--epochs", str(last), devices=1)) == [last - 1, last]
    epochs(start(None, "--epochs", str(last)))
    assert (tmp_path / "0/model").read_bytes() == (
        tmp_path / "alone/model"
    ).read_bytes()


def test_each_process_takes_one_cpu_by_default(tmp_path, start, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    epochs(start(RUN, "--batch", "128", devices=0))
    epochs(start(None, "--batch", "128"))
    assert (tmp_path / "0/model").read_bytes() == (
        tmp_path / "alone/model"
    ).read_bytes()


def test_alone_ignores_the_launcher(tmp_path, start):
    assert epochs(start(RUN, "--alone", "--epochs", "1")) == [1, 1]
    assert (tmp_path / "0/model").read_bytes() == (tmp_path / "1/model").read_bytes()


def test_a_killed_process_is_named_as_the_cause(tmp_path, start):
    job = start(RUN, "--epochs", "100000", devices=1)
    job.stdout.readline()
    os.kill(int((tmp_path / "1/pid").read_text()), signal.SIGKILL)
    err = job.communicate()[1]
    assert job.returncode == 128 + signal.SIGKILL
    assert re.search(r"pardev_run: rank 1 .* signal 9", err)


@pytest.mark.parametrize("backend", [[], ["--backend", "mpi"]])
def test_a_signal_to_one_process_stops_all_and_they_resume_exactly(
    tmp_path, start, backend
):
    job = start(MPIRUN, *backend, "--epochs", "100000")
    assert json.loads(job.stdout.readline())["epoch"] == 1
    os.kill(int((tmp_path / "1/pid").read_text()), signal.SIGTERM)
    assert job.communicate()[1].count("--resume continues") == 1
    assert job.returncode == 128 + signal.SIGTERM

    last = epochs_saved(tmp_path / "0/model") + 2
    assert epochs(start(MPIRUN, *backend, "--epochs", str(last))) == [last - 1, last]
    epochs(start(None, "--epochs", str(last), devices=4))
    assert (tmp_path / "0/model").read_bytes() == (
        tmp_path / "alone/model"
    ).read_bytes()
    assert not (tmp_path / "1/model").exists()


@pytest.mark.parametrize(
    ("process", "flags", "cause"),
    [
        ("1", "--lr 0.5", "--lr is 0.5 here, but 0.001 in the first process"),
        ("1", "--data absent", "absent: cannot open"),
        ("0", "--checkpoint absent/model", "absent/model: cannot write"),
    ],
)
def test_one_processes_mistake_ends_the_job(tmp_path, start, process, flags, cause):
    (tmp_path / process / "flags").write_text(flags)
    job = start(MPIRUN)
    out, err = job.communicate()
    assert job.returncode == 1
    assert "epoch" not in out
    assert cause in err


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--epochs 0", "--epochs"),
        ("--backend none", "--backend"),
        ("--devices tpu:0", "tpu:0"),
        ("--data absent", "absent: cannot open"),
    ],
)
def test_a_mistake_reaches_a_peer_that_no_launcher_ends(tmp_path, start, flags, cause):
    (tmp_path / "1/flags").write_text(flags)
    out, err = start([*RUN, "sh", "-c", '"$@"; echo $?', "sh"]).communicate()
    assert out == "1\n1\n"
    assert [cause in line for line in err.splitlines()] == [True, True]
