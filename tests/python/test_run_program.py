"""Runs pardev_run as a user, a terminal or a scheduler would."""

import contextlib
import json
import os
import pty
import re
import select
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import pytest

RUN = Path(__file__).resolve().parents[2] / "build/release/bin/pardev_run"
PRELUDE = """
import json, os, signal, socket, subprocess, sys, time
rank = int(os.environ["RANK"])
def say(*words): os.write(1, (" ".join(map(str, words)) + "\\n").encode())
"""
# Prints the pids of a rank and of three kinds of descendant.
FAMILY = """
a=$(env -i sleep 600 >/dev/null 2>&1 & echo $!)
b=$(setsid sleep 600 >/dev/null 2>&1 & echo $!)
sleep 600 &
echo $$ $a $b $!
"""


def python(code):
    return sys.executable, "-IS", "-c", PRELUDE + textwrap.dedent(code)


def run(*arguments, **options):
    return subprocess.run(
        [RUN, *arguments],
        capture_output=True,
        text=True,
        timeout=60,
        check=False,
        **options,
    )


def state(pid):
    """As ps shows it; Z for one that has gone, too."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    except (FileNotFoundError, ProcessLookupError):
        return "Z"


def await_state(pids, wanted):
    deadline = time.monotonic() + 60
    while any(state(pid) not in wanted for pid in pids):
        assert time.monotonic() < deadline, [state(pid) for pid in pids]
        time.sleep(0.01)


@pytest.fixture
def start(tmp_path):
    """Starts a job, and returns it with the numbers on each rank's first line."""
    jobs = []

    def start(ranks, *command):
        job = subprocess.Popen(
            [RUN, "-n", str(ranks), *command],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            cwd=tmp_path,
            env=os.environ | {"TMPDIR": str(tmp_path)},
            start_new_session=True,
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        jobs.append(job)
        lines = [job.stdout.readline() for _ in range(ranks)]
        return job, [[int(word) for word in line.split()] for line in lines]

    yield start
    for job in jobs:
        with job:
            job.kill()


def environments(ranks, **given):
    code = "say(json.dumps(dict(os.environ)))"
    result = run(f"-n{ranks}", *python(code), env=given)
    assert (result.returncode, result.stderr) == (0, "")
    return sorted(map(json.loads, result.stdout.splitlines()), key=lambda e: e["RANK"])


def test_ranks_get_torchruns_variables_and_none_of_an_outer_launchers():
    ranks = environments(3, TORCHELASTIC_RUN_ID="a", PARDEV_JOB_ID="b", RANK="7")
    for rank, variables in enumerate(ranks):
        for name in "RANK", "LOCAL_RANK", "ROLE_RANK":
            assert variables.pop(name) == str(rank)
        assert variables == ranks[0]
    first = ranks[0]
    assert first["WORLD_SIZE"] == first["LOCAL_WORLD_SIZE"] == "3"
    assert (first["GROUP_RANK"], first["MASTER_ADDR"]) == ("0", "127.0.0.1")
    assert first["OMP_NUM_THREADS"] == "1"
    assert "TORCHELASTIC_RUN_ID" not in first

    [alone] = environments(1)
    assert "OMP_NUM_THREADS" not in alone
    assert len({"b", first["PARDEV_JOB_ID"], alone["PARDEV_JOB_ID"]}) == 3
    assert environments(2, OMP_NUM_THREADS="5")[1]["OMP_NUM_THREADS"] == "5"


def test_the_port_is_free():
    code = "socket.socket().bind(('127.0.0.1', int(os.environ['MASTER_PORT'])))"
    assert run("-n", "1", *python(code)).returncode == 0


def test_arguments_go_as_they_are_and_input_to_rank_0():
    code = "say(rank, sys.argv[1:], repr(sys.stdin.read()))"
    result = run("-n", "2", "--", *python(code), "-n", "a b", "", input="text")
    assert sorted(result.stdout.splitlines()) == [
        "0 ['-n', 'a b', ''] 'text'",
        "1 ['-n', 'a b', ''] ''",
    ]


def test_the_ranks_are_its_only_children(start):
    job, ranks = start(3, "sh", "-c", "echo $$; exec sleep 600")
    children = Path(f"/proc/{job.pid}/task/{job.pid}/children").read_text()
    assert sorted([int(pid)] for pid in children.split()) == sorted(ranks)


def test_a_failure_ends_even_stopped_and_deaf_ranks(start):
    code = """
        signal.signal(signal.SIGUSR1, lambda *_: sys.exit(7))
        leave = lambda *_: (say("left", rank), sys.exit(1))
        signal.signal(signal.SIGTERM, signal.SIG_IGN if rank == 3 else leave)
        say(rank, os.getpid())
        time.sleep(600)
    """
    job, ranks = start(4, *python(code))
    pids = dict(ranks)
    os.kill(pids[2], signal.SIGSTOP)
    os.kill(pids[1], signal.SIGUSR1)
    out, err = job.communicate(timeout=60)
    assert job.returncode == 7
    assert err == f"pardev_run: rank 1 (pid {pids[1]}) exited with status 7\n"
    assert sorted(out.splitlines()) == ["left 0", "left 2"]
    assert {state(pid) for pid in pids.values()} == {"Z"}


def test_a_killed_rank_is_the_cause_even_if_a_peer_is_seen_to_exit_first(start):
    code = """
        signal.signal(signal.SIGUSR1, lambda *_: sys.exit(1))
        say(rank, os.getpid())
        time.sleep(600)
    """
    job, ranks = start(2, *python(code))
    pids = dict(ranks)
    for pid, number, then in (
        (job.pid, signal.SIGSTOP, "T"),
        (pids[0], signal.SIGUSR1, "Z"),
        (pids[1], signal.SIGKILL, "Z"),
    ):
        os.kill(pid, number)
        await_state([pid], then)
    job.send_signal(signal.SIGCONT)
    assert re.fullmatch(r"pardev_run: rank 1 .* signal 9 .*\n", job.communicate()[1])
    assert job.returncode == 128 + signal.SIGKILL


def test_a_rank_that_the_launcher_kills_is_not_the_cause():
    result = run("-n", "2", "sh", "-c", "test $RANK = 0 && exec sleep 600; exit 3")
    assert result.returncode == 3
    assert re.fullmatch(r"pardev_run: rank 1 .* status 3\n", result.stderr)


def test_a_rank_that_ends_well_leaves_the_others_running():
    result = run("-n", "2", "sh", "-c", "sleep $RANK.$((RANK * 5)); echo $RANK")
    assert (result.returncode, sorted(result.stdout.split())) == (0, ["0", "1"])


# Reports each signal. SIGWINCH has the highest number, and so is taken last.
REPORTER = """
    watched = {signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1}
    signal.pthread_sigmask(signal.SIG_BLOCK, watched | {signal.SIGWINCH})
    say(os.getpid())
    if rank == 0 and sys.stdin.isatty():
        say("read", input())
    while (info := signal.sigwaitinfo(watched | {signal.SIGWINCH})).si_signo in watched:
        say("got", info.si_signo, "forwarded", info.si_pid == os.getppid())
"""


@pytest.mark.parametrize("send", [os.kill, os.killpg])
@pytest.mark.parametrize(
    "number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1]
)
def test_each_rank_gets_a_signal_once(start, send, number):
    job, _ = start(2, *python(REPORTER))
    send(job.pid, number)
    job.send_signal(signal.SIGWINCH)
    assert job.communicate(timeout=60) == (f"got {number:d} forwarded True\n" * 2, "")
    assert job.returncode == 0


def test_a_rank_may_save_after_a_signal_that_has_killed_its_peer(start):
    code = """
        def save(*_):
            signal.signal(signal.SIGTERM, signal.SIG_DFL)
            time.sleep(1.5)
            sys.exit(say("saved"))
        if rank == 0:
            signal.signal(signal.SIGTERM, save)
        say()
        time.sleep(600)
    """
    job, _ = start(2, *python(code))
    job.terminate()
    assert job.communicate(timeout=60)[0] == "saved\n"
    assert job.returncode == 128 + signal.SIGTERM


@pytest.mark.parametrize("send", [os.kill, os.killpg])
def test_nothing_outlives_a_killed_launcher(start, tmp_path, send):
    job, families = start(2, "sh", "-c", FAMILY + "wait")
    os.kill(families[0][0], signal.SIGSTOP)
    send(job.pid, signal.SIGKILL)
    job.communicate(timeout=60)
    await_state([pid for family in families for pid in family], "Z")
    assert not list(tmp_path.iterdir())


def test_nothing_outlives_a_job_that_ends_well():
    result = run("-n", "2", "sh", "-c", FAMILY)
    assert (result.returncode, result.stderr) == (0, "")
    assert [state(pid) for pid in result.stdout.split()] == ["Z"] * 8


def test_a_child_from_before_its_exec_is_left_alone():
    script = 'sleep 600 >/dev/null & echo $!; exec "$0" -n 1 true'
    pid = int(subprocess.check_output(["sh", "-c", script, RUN], timeout=60))
    assert state(pid) != "Z"
    os.kill(pid, signal.SIGKILL)


def test_input_ctrl_z_and_ctrl_c_in_a_terminal(tmp_path):
    (tmp_path / "rank.py").write_text(python(REPORTER)[-1])
    terminal, other_end = pty.openpty()
    seen = ""

    def type_and_see(keys, pattern):
        nonlocal seen
        os.write(terminal, keys.encode())
        while not (found := re.search(pattern, seen, re.DOTALL)):
            assert select.select([terminal], [], [], 60)[0], seen
            seen += os.read(terminal, 4096).decode()
        seen = seen[found.end() :]
        return found.groups()

    command = "env --default-signal setsid --ctty bash --norc --noediting +o history"
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), other_end)
    with contextlib.ExitStack() as stack:
        stack.enter_context(subprocess.Popen(command.split(), cwd=tmp_path, **streams))
        stack.callback(os.close, other_end)
        stack.callback(os.close, terminal)
        launch = f"{RUN} -n 2 {sys.executable} -IS rank.py\n"
        pids = type_and_see(launch, r"(\d+)\r\n(\d+)\r\n")
        type_and_see("one\n", "read one")
        type_and_see("\x1a", "Stopped")
        await_state(pids, "T")
        type_and_see("fg\n", "rank.py")
        await_state(pids, "RS")
        twice = r"got 2 forwarded (\w+).*?got 2 forwarded (\w+)"
        assert type_and_see("\x03", twice) == ("True", "True")
        for pid in pids:
            os.kill(int(pid), signal.SIGWINCH)
        rest, status = type_and_see("echo status=$?\n", r"(.*)status=(\d+)")
        assert ("got" in rest, status) == (False, "0")


@pytest.mark.parametrize(
    ("arguments", "status", "phrase"),
    [
        ("", 2, "-n is missing"),
        ("true", 2, "-n is missing"),
        ("-n", 2, '""'),
        ("-n 0 true", 2, '"0"'),
        ("-n 2x true", 2, '"2x"'),
        ("-n 99999999999 true", 2, "from 1 to"),
        ("-n 2", 2, "program is missing"),
        ("-np 2 true", 2, "unknown option -np"),
        ("-n 2 --spares 1 true", 2, "--spares needs --max-replacements"),
        ("-n 2 --max-replacements=-1 true", 2, '"-1" is not an integer from 0'),
        ("-n 3 absent", 127, "not on PATH"),
        ("-n 3 ./absent", 127, "No such file"),
        ("-n 3 plain", 127, "write ./plain"),
        ("-n 3 ./plain", 126, "Permission denied"),
        ("-n 3 plain.py", 126, "`python plain.py`"),
        ("-n 3 ./executable.py", 126, "`python ./executable.py`"),
    ],
)
def test_a_refusal_is_one_line_that_names_the_cause(
    tmp_path, arguments, status, phrase
):
    for name in "plain", "plain.py", "executable.py":
        (tmp_path / name).write_text("print()\n")
    (tmp_path / "executable.py").chmod(0o755)
    result = run(*arguments.split(), cwd=tmp_path)
    assert (result.returncode, result.stdout) == (status, "")
    assert re.fullmatch(r"pardev_run: .*\n", result.stderr)
    assert phrase in result.stderr
