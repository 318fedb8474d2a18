"""pardev_train under mpirun."""

import contextlib
import json
import os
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
FLAGS = [
    *("--json", "--deterministic", "--data", "../data", "--checkpoint", "model"),
    *("--hidden", "8", "--batch", "21", "--optimizer", "adam", "--dropout", "0.1"),
    *("--batch-norm", "--sharded", "--resume", "--timeout", "60"),
]
# Each process works in a folder of its own, as on hosts that share no disk.
IN_OWN_FOLDER = (
    'cd "${OMPI_COMM_WORLD_RANK:-$PMI_RANK}" && echo $$ >pid && '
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

    def start(*flags, alone=False):
        launcher = [ROOT / "tests/mpi/launch", "2", "sh", "-c", IN_OWN_FOLDER, "sh"]
        devices = "cpu:0,cpu:1,cpu:2,cpu:3" if alone else "cpu:0,cpu:1"
        command = [TRAIN, *FLAGS, "--devices", devices, *flags]
        jobs.append(
            subprocess.Popen(
                command if alone else launcher + command,
                cwd=tmp_path / "alone" if alone else tmp_path,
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


def test_a_signal_to_one_process_stops_all_and_they_resume_exactly(tmp_path, start):
    job = start("--epochs", "100000")
    assert json.loads(job.stdout.readline())["epoch"] == 1
    os.kill(int((tmp_path / "1/pid").read_text()), signal.SIGTERM)
    assert job.communicate()[1].count("--resume continues") == 1
    assert job.returncode == 128 + signal.SIGTERM

    with safe_open(tmp_path / "0/model", "np") as file:
        done = int(file.metadata()["pardev.epoch"])
    assert epochs(start("--epochs", str(done + 2))) == [done + 1, done + 2]
    epochs(start("--epochs", str(done + 2), alone=True))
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
    job = start()
    out, err = job.communicate()
    assert job.returncode == 1
    assert "epoch" not in out
    assert cause in err
