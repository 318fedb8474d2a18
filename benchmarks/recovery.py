"""Kills one of 3 ranks, and times how long it takes until training goes on.

    PYTHONPATH=build/release/python build/torch-venv/bin/python benchmarks/recovery.py

Each round runs every method once, with another victim. A time runs from SIGKILL to
the end of the first step in which the newcomer has taken part. All train a
784-256-10 network by SGD with momentum, on 32 examples per rank.

  pardev_train  With a spare. An epoch is one step, so the time includes an evaluation
  pardev        PyTorch's DDP, with a spare
  torchft       With a spare, if it is installed: `pip install torchft`
  torchrun      DDP on Gloo, with --max-restarts and a checkpoint after each step

Then it times pardev_train with and without those flags, when nothing fails.
It runs in a network namespace of its own, since the peers listen on all addresses.
"""

from __future__ import annotations

import argparse
import contextlib
import importlib.util
import json
import os
import re
import signal
import statistics
import struct
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from datetime import timedelta
from pathlib import Path
from typing import Any

BIN = Path(__file__).resolve().parents[1] / "build/release/bin"
RANKS, ROWS = 3, 32
REPLACING = ["--max-replacements", "1", "--spares", "1"]
TIMEOUT = timedelta(seconds=60)
PORT = 29510
WORKER = [sys.executable, __file__, "--worker"]


def report(**event: object) -> None:
    line = json.dumps({"time": time.monotonic(), "pid": os.getpid(), **event})
    os.write(1, f"{line}\n".encode())


class Worker:
    """A process of a PyTorch job. It trains for ever, and reports each step."""

    def __init__(self) -> None:
        import torch
        from torch import nn

        torch.manual_seed(0)
        self.network = nn.Sequential(nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 10))
        self.optimizer = torch.optim.SGD(self.network.parameters(), 0.01, momentum=0.9)
        self.step = 0
        self.backward(self.network, 0)  # So that a spare has loaded all of its code.

    def backward(self, model: Any, rank: int) -> None:
        import torch

        torch.manual_seed(self.step * RANKS + rank)
        x, y = torch.randn(ROWS, 784), torch.randint(10, (ROWS,))
        self.optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x), y).backward()

    def apply(self, rank: int) -> None:
        self.optimizer.step()
        self.step += 1
        report(rank=rank)

    def state(self) -> list[Any]:
        return [self.step, self.network.state_dict(), self.optimizer.state_dict()]

    def load(self, state: list[Any]) -> None:
        self.step = state[0]
        self.network.load_state_dict(state[1])
        self.optimizer.load_state_dict(state[2])

    def train_with_ddp(self, after_step: Callable[[int], None]) -> None:
        import torch

        rank = torch.distributed.get_rank()
        model = torch.nn.parallel.DistributedDataParallel(self.network, init_sync=False)
        while True:
            self.backward(model, rank)
            self.apply(rank)
            after_step(rank)

    def pardev(self) -> None:
        from pardev.torch import init_process_group, rejoin, share_state

        report(ready=True)
        while True:
            try:
                init_process_group(TIMEOUT)
                self.step = share_state(self.step, self.network, self.optimizer)
                self.train_with_ddp(lambda rank: None)
            except RuntimeError as error:
                rejoin(error)

    def torchrun(self) -> None:
        import torch
        import torch.distributed as dist

        def save(rank: int) -> None:
            if rank == 0:
                torch.save(self.state(), "state.new")
                os.replace("state.new", "state")

        # The launcher's store outlives an attempt, and so would its keys.
        store = dist.PrefixStore(
            os.environ["TORCHELASTIC_RESTART_COUNT"], dist.TCPStore("127.0.0.1", PORT)
        )
        rank = int(os.environ["RANK"])
        dist.init_process_group("gloo", store=store, rank=rank, world_size=RANKS)
        if os.path.exists("state"):
            self.load(torch.load("state"))
        self.train_with_ddp(save)

    def torchft(self) -> None:
        import torch.distributed as dist

        torchft = importlib.import_module("torchft")
        store = dist.TCPStore("127.0.0.1", 0, is_master=True, wait_for_workers=False)
        report(ready=True)
        rank = int(input())
        manager = torchft.Manager(
            pg=torchft.ProcessGroupGloo(TIMEOUT),
            load_state_dict=self.load,
            state_dict=self.state,
            min_replica_size=RANKS,
            use_async_quorum=False,
            rank=0,
            world_size=1,
            store_addr="127.0.0.1",
            store_port=store.port,
            lighthouse_addr=f"http://127.0.0.1:{PORT}",
            replica_id=f"rank{rank}",
            hostname="127.0.0.1",
            heartbeat_interval=timedelta(milliseconds=int(os.environ["BEAT_MS"]) / 5),
        )
        model = torchft.DistributedDataParallel(manager, self.network)
        while True:
            manager.start_quorum()
            self.backward(model, rank)
            if manager.should_commit():
                self.apply(rank)


class Job:
    """Processes that write to one pipe, and end with the `with` block."""

    def __init__(self, exits: contextlib.ExitStack) -> None:
        self._exits = exits
        self.folder = exits.enter_context(tempfile.TemporaryDirectory())
        reader, self._writer = os.pipe()
        self.lines = exits.enter_context(open(reader))  # noqa: SIM115
        exits.callback(os.close, self._writer)

    def start(self, *command: object, signal: int = signal.SIGTERM) -> Any:
        process = subprocess.Popen(
            [str(word) for word in command],
            cwd=self.folder,
            stdin=subprocess.PIPE,
            stdout=self._writer,
            stderr=self._writer,
            text=True,
        )
        self._exits.enter_context(process)
        self._exits.callback(process.send_signal, signal)
        return process

    def events(self) -> Iterator[dict[str, Any]]:
        return (json.loads(line) for line in self.lines if line.startswith('{"time"'))

    def kill_and_time(
        self, victim: int, ready: int, on_kill: Callable[[], None] = lambda: None
    ) -> float:
        """Waits for `ready` processes to say so, and then for some steps."""
        steps = 0
        for event in self.events():
            ready -= "ready" in event
            steps += ready == 0 and event.get("rank") == victim
            if steps == 20:
                break
        began, pid = time.monotonic(), event["pid"]
        os.kill(pid, signal.SIGKILL)
        on_kill()
        back = (e for e in self.events() if e.get("rank") == victim and e["pid"] != pid)
        return float(next(back)["time"] - began)


def write_data(folder: str, examples: int) -> None:
    for split, count in ("train", examples), ("t10k", RANKS):
        images = struct.pack(">4i", 0x803, count, 28, 28) + os.urandom(784 * count)
        labels = struct.pack(">2i", 0x801, count) + bytes(i % 10 for i in range(count))
        Path(folder, f"{split}-images-idx3-ubyte").write_bytes(images)
        Path(folder, f"{split}-labels-idx1-ubyte").write_bytes(labels)


def start_training(job: Job, ranks: int, options: list[str], steps: int) -> Any:
    write_data(job.folder, ranks * ROWS * steps)
    flags = ["--json", "--data", ".", "--batch", ranks * ROWS, "--lr", "0.001"]
    program = [BIN / "pardev_train", *flags, "--devices", "cpu:0", "--epochs", 10**6]
    return job.start(BIN / "pardev_run", "-n", ranks, *options, *program)


def time_pardev_train(job: Job, victim: int) -> float:
    pid = start_training(job, RANKS, REPLACING, steps=1).pid
    warm_at = time.monotonic() + 0.5
    while job.lines.readline() and time.monotonic() < warm_at:
        pass
    children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    began = time.monotonic()
    os.kill(int(children[victim]), signal.SIGKILL)
    kept = next(m for x in job.lines if (m := re.search(r"on after step (\d+)", x)))
    next(x for x in job.lines if x.startswith(f'{{"epoch":{int(kept[1]) + 1},'))
    return time.monotonic() - began


def time_pardev(job: Job, victim: int) -> float:
    job.start(BIN / "pardev_run", "-n", RANKS, *REPLACING, *WORKER, "pardev")
    return job.kill_and_time(victim, ready=RANKS + 1)


def time_torchrun(job: Job, victim: int) -> float:
    options = [f"--nproc-per-node={RANKS}", "--max-restarts=1", f"--master-port={PORT}"]
    places = ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1"]
    launcher = [sys.executable, "-m", "torch.distributed.run", *options, *places]
    job.start(*launcher, *WORKER[1:], "torchrun")
    return job.kill_and_time(victim, ready=0)


def time_torchft(job: Job, victim: int) -> float:
    lighthouse = (
        "from torchft._torchft import LighthouseServer as Server\n"
        f"server = Server('127.0.0.1:{PORT}', {RANKS}, join_timeout_ms=60000, "
        f"quorum_tick_ms=10, heartbeat_timeout_ms={os.environ['BEAT_MS']})\n"
        "print('listening', flush=True)\n"
        "input()"
    )
    job.start(sys.executable, "-c", lighthouse, signal=signal.SIGKILL)
    next(line for line in job.lines if line == "listening\n")
    *ranks, spare = (
        job.start(*WORKER, "torchft", signal=signal.SIGKILL) for _ in range(RANKS + 1)
    )
    for rank, process in enumerate(ranks):
        print(rank, file=process.stdin, flush=True)
    return job.kill_and_time(
        victim, RANKS + 1, lambda: print(victim, file=spare.stdin, flush=True)
    )


def calm_speed(job: Job, options: list[str]) -> float:
    start_training(job, 2, options, steps=100)
    epochs = [json.loads(job.lines.readline()) for _ in range(12)]
    return float(statistics.median(e["samples_per_second"] for e in epochs[3:]))


def in_job(measure: Callable[..., float], argument: object) -> float:
    message = f"{measure.__name__} has not ended within two minutes"
    signal.signal(signal.SIGALRM, lambda *_: sys.exit(message))
    signal.alarm(120)
    with contextlib.ExitStack() as exits:
        return measure(Job(exits), argument)


METHODS = {
    "pardev_train": time_pardev_train,
    "pardev": time_pardev,
    "torchft": time_torchft,
    "torchrun": time_torchrun,
}


def compare(methods: list[str], rounds: int, pairs: int) -> None:
    times: dict[str, list[float]] = {name: [] for name in methods}
    for number in range(rounds):
        for name in methods:
            times[name].append(1e3 * in_job(METHODS[name], number % RANKS))
    medians = {name: statistics.median(each) for name, each in times.items()}
    for name, each in times.items():
        line = f"{name:13}{medians[name]:8.1f} ms  ({min(each):.1f} to {max(each):.1f})"
        if "pardev" in medians and not name.startswith("pardev"):
            line += f"  {medians[name] / medians['pardev']:.1f} times pardev's"
        print(line)
    ratios = []
    for number in range(pairs):
        order = [[], REPLACING][:: 1 if number % 2 else -1]
        speeds = {bool(options): in_job(calm_speed, options) for options in order}
        ratios.append(speeds[False] / speeds[True])
    if len(ratios) > 1:
        low, median, high = statistics.quantiles(ratios)
        print(
            f"With no failure, a step on 2 ranks takes {median:.3f} times as long with "
            f"the flags (quartiles {low:.3f} and {high:.3f})"
        )


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--methods", nargs="*", choices=METHODS, default=list(METHODS))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--pairs", type=int, default=21, help="of runs with no failure")
    parser.add_argument("--heartbeat-ms", default="500", help="torchft's timeout")
    parser.add_argument("--worker", help=argparse.SUPPRESS)
    flags = parser.parse_args()
    if flags.worker:
        getattr(Worker(), flags.worker)()
    if "BEAT_MS" not in os.environ:
        paths = os.environ.get("PYTHONPATH", "").split(":")
        os.environ.update(
            BEAT_MS=flags.heartbeat_ms,
            GLOO_SOCKET_IFNAME="lo",
            OMP_NUM_THREADS="1",
            PYTHONPATH=":".join(os.path.abspath(path) for path in paths if path),
        )
        script = 'ip link set lo up && exec "$@"'
        unshare = ["unshare", "--net", "--map-root-user", "sh", "-c", script, "sh"]
        os.execvp("unshare", [*unshare, sys.executable, *sys.argv])
    if "torchft" in flags.methods and not importlib.util.find_spec("torchft"):
        print("torchft is not installed", file=sys.stderr)
        flags.methods.remove("torchft")
    compare(flags.methods, flags.rounds, flags.pairs)


if __name__ == "__main__":
    main()
