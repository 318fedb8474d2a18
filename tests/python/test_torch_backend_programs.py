"""Unmodified PyTorch programs, which must give the result of one process."""

import copy
import signal
import socket
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

pytest.importorskip("torch", reason="PyTorch is not installed")

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close
from torch_ranks import on_ranks

import pardev.torch

OURS = ("host", "hosts")


def make_problem():
    torch.manual_seed(0)
    layers = nn.Linear(8, 12), nn.Tanh(), nn.Linear(12, 8)
    return nn.Sequential(*layers), torch.randn(12, 8)


def train(model, x, steps=3):
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for _ in range(steps):
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()
    return [
        p.full_tensor() if hasattr(p, "full_tensor") else p for p in model.parameters()
    ]


@on_ranks(2, (*OURS, "nccl"))
def test_ddp(rank, size):
    model, x = make_problem()
    expected = train(copy.deepcopy(model), x)
    for options in {}, {"bucket_cap_mb": 1e-4, "find_unused_parameters": True}:
        ddp = DistributedDataParallel(copy.deepcopy(model), **options)
        assert_close(train(ddp, x.chunk(size)[rank]), expected)

    ddp = DistributedDataParallel(copy.deepcopy(model))
    with ddp.join(divide_by_initial_world_size=False):
        train(ddp, x, steps=1 + 2 * rank)
    assert_close(list(ddp.parameters()), expected)


@on_ranks(2, OURS)
def test_ddp_hooks_and_sparse_gradients(rank, size):
    from torch.distributed.algorithms.ddp_comm_hooks import default_hooks, powerSGD_hook

    model, x = make_problem()
    expected = train(copy.deepcopy(model), x, 4)
    low_rank = powerSGD_hook.PowerSGDState(None, 8, 2, min_compression_rate=0.1)
    for state, hook in [
        (None, default_hooks.fp16_compress_hook),
        (low_rank, powerSGD_hook.powerSGD_hook),
    ]:
        ddp = DistributedDataParallel(copy.deepcopy(model), bucket_cap_mb=1e-4)
        ddp.register_comm_hook(state, hook)
        assert_close(train(ddp, x.chunk(size)[rank], 4), expected, rtol=0, atol=1e-3)

    table, words = nn.Embedding(9, 4, sparse=True), torch.tensor([1, 2, 2, 7])
    expected = train(copy.deepcopy(table), words)
    ddp = DistributedDataParallel(table)
    assert_close(train(ddp, words.chunk(size)[rank]), expected)


@on_ranks(4, OURS)
def test_fsdp_tensor_parallelism_and_checkpoints(rank, folder):
    from torch.distributed import checkpoint
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import Shard, parallel

    model, x = make_problem()
    expected = train(copy.deepcopy(model), x)
    mesh = dist.init_device_mesh("cpu", (2, 2), mesh_dim_names=("data", "tensor"))
    plan = {"0": parallel.ColwiseParallel(), "2": parallel.RowwiseParallel()}
    fully_shard(
        parallel.parallelize_module(model, mesh["tensor"], plan), mesh=mesh["data"]
    )
    assert_close(train(model, x.chunk(2)[rank // 2]), expected)

    checkpoint.save(model.state_dict(), checkpoint_id=f"{folder}/saved")
    line = dist.init_device_mesh("cpu", (4,))
    other = fully_shard(make_problem()[0], mesh=line)
    checkpoint.load(state := other.state_dict(), checkpoint_id=f"{folder}/saved")
    assert_close([p.full_tensor() for p in state.values()], expected)
    columns = state["0.weight"].redistribute(line, [Shard(1)])
    assert_close(columns.to_local(), expected[0].chunk(4, 1)[rank])


@on_ranks(2, OURS)
def test_pipeline(rank, size):
    from torch.distributed.pipelining import PipelineStage, Schedule1F1B

    model, x = make_problem()
    whole = copy.deepcopy(model)
    nn.functional.mse_loss(whole(x), x).backward()
    own = slice(0, 2) if rank == 0 else slice(2, 3)
    stage = PipelineStage(model[own], rank, size, torch.device("cpu"))
    schedule = Schedule1F1B(stage, 4, nn.functional.mse_loss)
    schedule.step(x) if rank == 0 else schedule.step(target=x)
    assert_close(*([p.grad for p in m[own].parameters()] for m in (model, whole)))


@on_ranks(2)
def test_compiled_functional_collectives(rank):
    from torch.distributed import _functional_collectives as functional

    @torch.compile(backend="aot_eager", fullgraph=True)
    def compute(x):
        total = functional.all_reduce(x + 1, "sum", dist.group.WORLD)
        dist.all_reduce(total, dist.ReduceOp.MAX)
        half = functional.reduce_scatter_single(total, "avg", 0, dist.group.WORLD)
        return 2 * functional.all_gather_single(half, 0, dist.group.WORLD)

    assert compute(torch.arange(4.0) * rank).tolist() == [4, 6, 8, 10]


@on_ranks(2)
def test_data_loader_workers(rank):
    sampler = torch.utils.data.DistributedSampler(range(8), shuffle=False)
    loader = torch.utils.data.DataLoader(range(8), 2, sampler=sampler, num_workers=2)
    for _ in range(2):
        pending = dist.barrier(async_op=True)
        sums = []
        for batch in loader:
            dist.all_reduce(batch)
            sums += batch.tolist()
        assert pending.wait() and sums == [1, 5, 9, 13]


def test_torchrun_with_gloo_replaced_a_restart_and_ctrl_c(tmp_path):
    program = """
        import os, sys, time, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        rank = dist.get_rank()
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0" and rank == 1:
            os._exit(1)
        dist.all_reduce(x := torch.ones(1))
        name = dist.group.WORLD._get_backend(x.device).name()
        try:
            os.write(1, f"{name} {x.item()} {sys.argv[1]}\\n".encode())
            dist.barrier() if rank == 0 else time.sleep(100)
        except KeyboardInterrupt:
            os.write(1, b"interrupted\\n")
    """
    (script := tmp_path / "train.py").write_text(textwrap.dedent(program))
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = f"""-m torch.distributed.run --nproc-per-node=2 --max-restarts=1
        --master-addr=127.0.0.1 --master-port={port} -m pardev.torch {script} flag"""
    with subprocess.Popen(
        [sys.executable, *command.split()],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as job:
        lines = [job.stdout.readline() for _ in range(2)]
        job.send_signal(signal.SIGINT)
        output, errors = job.communicate(timeout=120)
    assert lines == ["pardev 2.0 flag\n"] * 2, errors
    assert output == "interrupted\n" * 2, errors
    assert errors.count('pardev: serving the back end "gloo"') == 2  # One per attempt.


def test_an_old_pytorch_gets_a_clear_message(monkeypatch):
    monkeypatch.setattr(torch, "__version__", "2.9.1+cpu")
    monkeypatch.setattr(dist.Backend, "_plugins", {})
    pardev.torch._on_import_of_torch()
    for call in (
        lambda: dist.Backend._plugins["PARDEV"].creator_fn(None, None),
        pardev.torch.replace_gloo,
    ):
        with pytest.raises(RuntimeError, match=r"PyTorch 2\.14 or later.*2\.9\.1"):
            call()


def test_pytorchs_own_suite():
    suite = Path(__file__).with_name("pytorch_suite.py")
    job = subprocess.run([sys.executable, suite], capture_output=True, text=True)
    outcomes = [line.split() for line in job.stdout.splitlines()]
    failed = [words[2] for words in outcomes if words[:1] == ["failed"]]
    # It asks the back end's name, and PyTorch calls every plug-in "custom".
    assert (job.returncode, failed) == (0, ["test_ddp_logging_data_cpu"]), job.stderr
    passed = [words[1] for words in outcomes if words[:1] == ["passed"]]
    assert passed.count("gloo") >= 89 and passed.count("mpi") >= 9
