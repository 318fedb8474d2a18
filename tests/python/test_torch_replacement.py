"""DDP under pardev_run --max-replacements. This file is also the program."""

import hashlib
import os
import re
import signal
import subprocess
import sys
from datetime import timedelta
from pathlib import Path

import pytest

import pardev.torch

torch = pytest.importorskip("torch", reason="PyTorch is not installed")
dist, nn = torch.distributed, torch.nn

ROOT = Path(__file__).resolve().parents[2]
RUN = ROOT / "build/release/bin/pardev_run"
STEPS = 8


def gradient(model, step, rank):
    torch.manual_seed(3 * step + rank)
    return model(torch.randn(4, 40)).square().mean()


def build():
    torch.manual_seed(0)
    network = nn.Sequential(nn.Linear(40, 40), nn.Dropout(0.1), nn.Linear(40, 2))
    optimizer = torch.optim.Adam(network.parameters())
    return network, optimizer, torch.optim.lr_scheduler.StepLR(optimizer, 2)


def train(faults):
    """`faults` has the step and the point at which each incarnation dies."""

    def strike(point):
        if faults.get(os.environ["PARDEV_INCARNATION"]) == (step, point):
            os.kill(os.getpid(), signal.SIGKILL)

    network, optimizer, schedule = build()
    step = 0
    while True:
        try:
            pardev.torch.init_process_group(timedelta(seconds=100))
            step = pardev.torch.share_state(step, network, optimizer, schedule)
            strike("groups")
            pair = dist.new_group([0, 1])
            model = nn.parallel.DistributedDataParallel(network, bucket_cap_mb=0.001)
            while step < STEPS:
                loss = gradient(model, step, dist.get_rank())
                strike("forward")
                if dist.get_rank() < 2:
                    dist.barrier(pair)
                optimizer.zero_grad()
                loss.backward()
                strike("backward")
                optimizer.step()
                schedule.step()
                step += 1
            dist.barrier()
            break
        except RuntimeError as error:
            pardev.torch.rejoin(error)
    dist.destroy_process_group()
    weights = nn.utils.parameters_to_vector(network.parameters()).detach()
    return hashlib.sha256(weights.numpy().tobytes()).hexdigest()


def main():
    # The spares are the fourth incarnation and those after it.
    faults = {"1": (2, "forward"), "3": (4, "backward"), "5": (5, "groups")}
    disturbed = train(faults)
    assert os.environ["RANK"] in ("0", "1", "2")
    os.write(1, f"{disturbed} {calm()}\n".encode())


def calm():
    """The same training in one process, which adds the gradients in rank order."""
    network, optimizer, schedule = build()
    weights = list(network.parameters())
    for step in range(STEPS):
        parts = [
            torch.autograd.grad(gradient(network, step, r), weights) for r in range(3)
        ]
        for weight, a, b, c in zip(weights, *parts, strict=True):
            weight.grad = a * (1 / 3) + b * (1 / 3) + c * (1 / 3)
        optimizer.step()
        schedule.step()
    weights = nn.utils.parameters_to_vector(weights).detach()
    return hashlib.sha256(weights.numpy().tobytes()).hexdigest()


def test_ddp_with_a_subgroup_keeps_its_bits():
    options = ["-n", "3", "--max-replacements", "3", "--spares", "1"]
    result = subprocess.run(
        [RUN, *options, sys.executable, __file__],
        capture_output=True,
        text=True,
        timeout=250,
    )
    assert result.returncode == 0, result.stderr
    assert re.findall(r"rank (\d) .* takes its place", result.stderr) == ["0", "2", "2"]
    hashes = result.stdout.split()
    assert len(hashes) == 6 and len(set(hashes)) == 1


def test_the_example_needs_under_ten_more_lines_and_no_launcher_flag():
    example = ROOT / "examples/replace_torch.py"
    assert len(re.findall(r"  # \+", example.read_text())) <= 10
    command = [RUN, "-n", "1", sys.executable, example, "100"]
    out = subprocess.check_output(command, text=True, timeout=200)
    assert re.fullmatch(r"step 100: loss [01]\.\d+\nweights: \w+\n", out)


def test_the_store_counts(tmp_path):
    from pardev.torch._generation_store import GenerationStore

    store = dist.PrefixStore("a", own := GenerationStore(tmp_path, 0))
    assert [store.add("n", 2), store.add("n", -3), store.get("n")] == [2, -1, b"-1"]
    with pytest.raises(pardev.torch.Error, match="timed out"):
        own.wait(["absent"], timedelta(milliseconds=10))


if __name__ == "__main__":
    main()
