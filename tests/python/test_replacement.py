"""pardev_run --max-replacements. This file is also a program that it runs.

PARDEV_RANDOM_KILLS=200 makes the random test a long one.
"""

import contextlib
import json
import os
import random
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file

import pardev

BUILD = Path(__file__).resolve().parents[2] / "build/release"
RUN = BUILD / "bin/pardev_run"
TRAIN = Path(os.environ.get("PARDEV_TRAIN", BUILD / "tests/bin/pardev_train_faulty"))
# An epoch has 5 steps.
FLAGS = [
    *("--json", "--checkpoint", "model", "--devices", "cpu:0", "--hidden", "64"),
    *("--batch", "21", "--optimizer", "adam", "--dropout", "0.1", "--batch-norm"),
]


class Job:
    def __init__(self, folder, ranks, options, command, faults=""):
        self.folder = folder
        (folder / "tmp").mkdir(parents=True, exist_ok=True)
        self.process = subprocess.Popen(
            [RUN, "-n", str(ranks), *options.split(), *command],
            cwd=folder,
            env={**os.environ, "FAULTS": faults, "TMPDIR": str(folder / "tmp")},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            bufsize=0,
        )
        self.out = self.err = ""

    def next_line(self):
        line = self.process.stdout.readline().decode()
        self.out += line
        return line

    def await_message(self, pattern):
        while line := self.process.stderr.readline().decode():
            self.err += line
            if match := re.search(pattern, line):
                return match
        raise AssertionError(self.err)

    def children(self):
        """Oldest first."""
        pid = self.process.pid
        listed = Path(f"/proc/{pid}/task/{pid}/children").read_text()
        return [int(word) for word in listed.split()]

    def finish(self, status=0):
        out, err = self.process.communicate(timeout=200)
        self.out += out.decode()
        self.err += err.decode()
        assert self.process.returncode == status, self.err
        assert not list((self.folder / "tmp").iterdir())
        return self

    def lines(self):
        return [json.loads(line) for line in self.out.splitlines()]

    def outcome(self):
        """All but the losses and the speed."""
        scores = [(line["epoch"], line["accuracy"]) for line in self.lines()]
        return scores, (self.folder / "model").read_bytes()


@pytest.fixture
def start(tmp_path):
    jobs = []

    def start(*arguments, **options):
        jobs.append(Job(tmp_path / str(len(jobs)), *arguments, **options))
        return jobs[-1]

    yield start
    for job in jobs:
        with job.process:
            job.process.kill()


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    x = np.random.default_rng(0).normal(size=(100, 20))
    y = x.argmax(axis=1)
    path = tmp_path_factory.mktemp("data") / "data"
    save_file({"train_x": x, "train_y": y, "test_x": x[:50], "test_y": y[:50]}, path)
    return path


@pytest.fixture
def train(start, data):
    def train(ranks, faults="", *flags, options="--max-replacements 9", wrapper=()):
        epochs = () if "--epochs" in flags else ("--epochs", "3")
        command = [*wrapper, TRAIN, *FLAGS, "--data", data, *epochs, *flags]
        return start(ranks, options, command, faults=faults)

    return train


@pytest.fixture
def calm(train):
    return lambda ranks, *flags: train(ranks, "", *flags, options="").finish()


@pytest.mark.parametrize("ranks", [3, 4])
@pytest.mark.parametrize("point", ["before", "inside", "after", "update"])
def test_each_rank_dies_at_each_point_of_a_step(train, calm, ranks, point):
    expected = calm(ranks)
    # An epoch's first step, one within, its last, and the job's last.
    for rank, step in zip(range(ranks), [10, 7, 1, 15], strict=False):
        options = f"--max-replacements 1 --spares {rank % 2}"
        job = train(ranks, f"{rank + 1}:{point}:{step}:kill", options=options).finish()
        assert job.outcome() == expected.outcome()
        assert f"rank {rank} (pid" in job.err
        kept = step if point == "update" else step - 1
        assert f"going on after step {kept}, with a survivor's state" in job.err
        assert "resuming" not in job.err
        for line, truth in zip(job.lines(), expected.lines(), strict=True):
            is_disturbed = line["epoch"] == (step + 4) // 5
            margin = 0.2 if is_disturbed else 0
            assert line["loss"] == pytest.approx(truth["loss"], rel=margin, abs=0)


@pytest.mark.parametrize("ranks", [3, 4])
@pytest.mark.parametrize(
    ("faults", "deaths", "step"),
    [
        ("2:after:7:kill 1:transfer:5:kill", 2, 6),  # The donor.
        ("2:after:7:kill {new}:transfer:5:kill", 2, 6),  # The newcomer.
        ("1:inside:7:kill 3:inside:7:kill", 2, 6),  # Two at once.
        ("3:barrier:7:kill 1:barrier:7:miss", 1, 7),  # Rank 0 is one step behind.
        ("3:barrier:10:kill 1:barrier:10:miss", 1, 10),
    ],
)
def test_hard_cases(train, calm, ranks, faults, deaths, step):
    job = train(ranks, faults.format(new=ranks + 1)).finish()
    assert job.outcome() == calm(ranks).outcome()
    assert job.err.count("takes its place") == deaths
    assert f"going on after step {step}," in job.err


def test_the_only_survivor_that_is_ahead_dies_too(train, calm):
    job = train(3, "3:barrier:7:kill 1:barrier:7:miss 2:transfer:3:kill").finish()
    assert job.outcome() == calm(3).outcome()
    assert "going on after step 6," in job.err


def test_a_newcomer_does_not_let_the_job_overwrite_anothers_checkpoint(train):
    other_job = (
        '[ $PARDEV_INCARNATION -le 3 ] || { echo x >new; mv new model; }; exec "$@"'
    )
    job = train(3, "1:before:7:kill", wrapper=("sh", "-c", other_job, "sh")).finish(1)
    assert "changed by another job" in job.err
    assert (job.folder / "model").read_text() == "x\n"


def test_several_devices_in_each_process(train, start, data):
    command = [TRAIN, *FLAGS, "--data", data]
    command[command.index("cpu:0")] = "cpu:0,cpu:1"
    job = start(3, "--max-replacements 1", command, faults="1:inside:14:kill").finish()
    assert "survivor's state" in job.err
    assert job.outcome() == start(3, "", command).finish().outcome()


@pytest.mark.parametrize(
    ("ranks", "wrapper"), [(3, ()), (4, ("sh", "-c", 'setsid "$@"; exit $?', "sh"))]
)
def test_a_stopped_process_is_ended_before_it_is_replaced(train, calm, ranks, wrapper):
    job = train(ranks, "1:inside:7:stop", "--timeout", "2", wrapper=wrapper)
    pid = int(job.await_message(r"rank 0 \(pid (\d+)\) was silent")[1])
    with contextlib.suppress(ProcessLookupError):
        os.killpg(pid, signal.SIGCONT)
    assert job.finish().outcome() == calm(ranks).outcome()
    assert job.err.count("takes its place") == 1


@pytest.mark.parametrize("step", [3, 8, 10])
def test_a_sharded_optimizer_goes_back_to_the_checkpoint(train, calm, step):
    job = train(3, f"1:before:{step}:kill", "--sharded").finish()
    assert job.outcome() == calm(3, "--sharded").outcome()
    assert "with --sharded, some state dies" in job.err
    assert ("resuming model in epoch 2" in job.err) == (step > 5)


@pytest.mark.parametrize("flags", [(), ("--overwrite",)])
def test_with_no_survivor_the_checkpoint_serves(train, calm, flags):
    job = train(2, "1:update:7:kill 2:update:7:kill", *flags).finish()
    assert job.outcome() == calm(2).outcome()
    assert "no process has the state any more" in job.err
    assert "resuming model in epoch 2" in job.err


@pytest.mark.parametrize("faults", ["1:saved:5:kill", "1:saved:5:kill 2:saved:5:kill"])
@pytest.mark.parametrize("flags", [(), ("--sharded",)])
def test_an_epoch_that_was_saved_is_still_printed(train, calm, faults, flags):
    job, expected = train(2, faults, *flags).finish(), calm(2, *flags)
    assert job.err.count("takes its place") == faults.count("kill")
    assert job.outcome() == expected.outcome()
    assert job.lines()[0]["loss"] == expected.lines()[0]["loss"]


def test_a_lone_process_is_replaced(train, calm):
    options = "--max-replacements 1 --spares 1"
    job = train(1, "1:update:0:kill", options=options).finish()
    assert "a spare (pid" in job.err
    assert job.outcome() == calm(1).outcome()


def test_random_kills(train, calm):
    kills = int(os.environ.get("PARDEV_RANDOM_KILLS", "12"))
    for ranks in 3, 4:
        chance = random.Random(ranks)
        options = "--max-replacements 999 --spares 1"
        job = train(ranks, "", "--epochs", "1000000", options=options)
        job.next_line()
        pids = job.children()[:ranks]
        for _ in range(kills // 2):
            rank = chance.randrange(ranks)
            time.sleep(chance.expovariate(1 / 0.02))
            os.kill(pids[rank], signal.SIGKILL)
            pids[rank] = int(job.await_message(r"\(pid (\d+)\) takes its place")[1])
            os.set_blocking(job.process.stdout.fileno(), False)
            job.out += (job.process.stdout.read() or b"").decode()
            os.set_blocking(job.process.stdout.fileno(), True)
            if chance.random() < 0.7:  # The other kills may hit the recovery.
                job.next_line()
        for _ in range(3):  # By then, all catch signals again.
            job.next_line()
        job.process.terminate()
        job.finish(128 + signal.SIGTERM)
        assert job.err.count("takes its place") == kills // 2
        assert "with a survivor's state" in job.err
        # Up to the end of the next epoch, in which the signal came.
        epochs = ("--epochs", str(job.lines()[-1]["epoch"] + 2))
        there = ("env", "-C", job.folder)
        resumed = train(ranks, "", *epochs, "--resume", options="", wrapper=there)
        job.out += resumed.finish().out
        assert job.outcome() == calm(ranks, *epochs).outcome()


def test_past_the_limit_the_job_ends(train):
    faults = "2:before:3:kill 3:before:9:kill"
    job = train(3, faults, options="--max-replacements 1").finish(128 + signal.SIGKILL)
    assert re.search(
        r"rank 2 \(pid \d+\) was killed by signal 9 \(Killed\)\n$", job.err
    )
    assert "has died" in job.err and "joined again" not in job.err


def test_an_error_of_its_own_is_not_replaced(train):
    wrapper = ("sh", "-c", 'exec "$@" $([ $RANK = 1 ] && echo --lr 0.5)', "sh")
    job = train(3, wrapper=wrapper).finish(1)
    assert "--lr is 0.5 here" in job.err and "takes its place" not in job.err


def test_a_signal_for_the_whole_job_replaces_nobody(start):
    command = ["sh", "-c", "echo; exec sleep 60"]
    for sent in signal.SIGTERM, signal.SIGUSR1:
        job = start(1, "--max-replacements 5", command)
        job.next_line()
        job.process.send_signal(sent)
        assert "takes its place" not in job.finish(128 + sent).err


def test_a_spare_that_fails_does_not_end_the_job(start):
    wait = 'test -n "$RANK" || exit 3; until [ -e go ]; do sleep 0.01; done'
    job = start(2, "--max-replacements 5 --spares 1", ["sh", "-c", wait])
    job.await_message(r"a spare \(pid \d+\) exited with status 3")
    (job.folder / "go").touch()
    job.finish()


def test_a_killed_launcher_leaves_no_folder(start):
    job = start(1, "--max-replacements 1", ["sh", "-c", "echo; exec sleep 60"])
    job.next_line()
    assert list((job.folder / "tmp").iterdir())
    job.process.kill()
    job.finish(-signal.SIGKILL)  # The sweeper holds the pipes until it is done.


def users_loop(fault):
    step, weights = 0, np.zeros(3)
    while True:
        try:
            device = pardev.ParallelDevice(
                ["cpu:0"], timeout=2 if fault == "hang" else 60
            )
            step, weights = pardev.share_state(device, step, weights)
            while step < 10:
                if (os.environ["PARDEV_INCARNATION"], step) == ("1", 4):
                    if fault == "exit":
                        sys.exit(7)
                    if fault == "hang":
                        time.sleep(600)
                    os.kill(os.getpid(), signal.SIGKILL)
                own = np.full(3, (step + 1.0) * (device.first_rank + 1))
                weights = weights / 2 + device.all_reduce(own).numpy()
                step += 1
            device.barrier()
            break
        except pardev.Error as error:
            os.write(2, f"{error}\n".encode())
            pardev.rejoin(error)
    os.write(1, f"{device.first_rank} {weights[0]}\n".encode())


@pytest.mark.parametrize("fault", ["kill", "hang"])
def test_a_users_loop_in_python(start, fault):
    job = start(3, "--max-replacements 2 --spares 1", [sys.executable, __file__, fault])
    total = sum(6 * (step + 1) / 2 ** (9 - step) for step in range(10))
    assert sorted(job.finish().out.splitlines()) == [f"{r} {total}" for r in range(3)]
    assert "the group can be joined again" in job.err
    assert ("was silent" in job.err) == (fault == "hang")


def test_rejoin_raises_if_the_process_has_exited(start):
    job = start(2, "--max-replacements 2", [sys.executable, __file__, "exit"]).finish(7)
    assert "takes its place" not in job.err and "pardev.Error" in job.err


def test_rejoin_raises_without_the_launcher():
    error = pardev.Error("UNAVAILABLE", "process 1 has died")
    with pytest.raises(pardev.Error) as caught:
        pardev.rejoin(error)
    assert caught.value is error


if __name__ == "__main__":
    users_loop(sys.argv[1])
