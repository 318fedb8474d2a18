"""Runs the body of a test in the ranks of a group, each a process.

They are forked from a server that has imported PyTorch, which takes seconds.
"""

import contextlib
import ctypes
import gc
import inspect
import multiprocessing
import os
import runpy
import subprocess
import sys
import tempfile
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

import pardev.torch
from pardev.torch._backend import Backend
from pardev.torch._delegate import Engine

SERVER = multiprocessing.get_context("forkserver")
SERVER.set_forkserver_preload(
    [
        "pytest",
        "pardev.torch._backend",
        "torch._dynamo",
        "torch.distributed.checkpoint",
        "torch.distributed.fsdp",
        "torch.distributed.pipelining",
        "torch.distributed.tensor.parallel",
    ]
)

CLONE_NEWUSER, CLONE_NEWNET = 0x10000000, 0x40000000
libc = ctypes.CDLL(None, use_errno=True)


def make_two_hosts():
    """Returns two private network namespaces, with a cable between them."""
    if (user := os.geteuid()) != 0:
        assert libc.unshare(CLONE_NEWUSER) == 0, os.strerror(ctypes.get_errno())
        with open("/proc/self/uid_map", "w") as ids:
            ids.write(f"0 {user} 1")
    hosts = []
    for _ in range(2):
        assert libc.unshare(CLONE_NEWNET) == 0, os.strerror(ctypes.get_errno())
        hosts.append(os.open("/proc/self/ns/net", os.O_RDONLY))

    def ip(command):
        path = f"{os.environ['PATH']}:/usr/sbin:/sbin"
        subprocess.run(["ip", *command.split()], check=True, env={"PATH": path})

    other = f"/proc/{os.getpid()}/fd/{hosts[0]}"
    ip(f"link add cable type veth peer name cable netns {other}")
    for index, host in enumerate(hosts):
        assert libc.setns(host, CLONE_NEWNET) == 0
        ip(f"address add 10.0.0.{index + 1}/24 dev cable")
        ip("link set cable up")
        ip("link set lo up")
    return hosts


class GlooAsNccl:
    """Unlike NCCL's, Gloo's constructor waits for all ranks, and it has no batches."""

    def __init__(self, store, settings):
        members = settings.members
        self.gloo = dist.ProcessGroupGloo(store, members.rank, members.size)
        self.batch = None

    def __getattr__(self, name):
        def call(*args):
            delegated.append(name)
            work = getattr(self.gloo, name)(*args)
            if self.batch is not None:
                self.batch.append(work)
            return work

        return call

    def _start_coalescing(self):
        self.batch = []

    def _end_coalescing(self):
        works, self.batch = self.batch, None

        class All:
            def wait(self):
                return all(work.wait() for work in works)

        return All()


delegated = []  # The methods of GlooAsNccl that have been called.


def run_rank(body, route, rank, size, folder, host):
    torch.set_num_threads(1)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo" if host is None else "cable"
    if host is not None:
        assert libc.setns(host, CLONE_NEWNET) == 0
    if route == "nccl":
        engine = Engine("is_cpu", GlooAsNccl, lambda: True, lambda: None)
        dist.Backend.register_backend(
            "pardev",
            lambda group, options: Backend.create(group, options, engine),
            extended_api=True,
            devices=["cpu"],
        )
    dist.init_process_group(
        "pardev",
        f"file://{folder}/store",
        timeout=timedelta(seconds=60),
        rank=rank,
        world_size=size,
    )
    known = {"rank": rank, "size": size, "route": route, "folder": folder}
    body(**{name: known[name] for name in inspect.signature(body).parameters})
    if dist.is_initialized():
        dist.destroy_process_group()


def run_job(file, name, route, size, folder):
    gc.freeze()  # Or each rank would copy the pages of all of PyTorch's modules.
    body = runpy.run_path(file)[name].body
    # Ranks 0 and 2 share a host, so that the hosts' ranks are out of order.
    hosts = make_two_hosts() if route == "hosts" else [None, None]
    ranks = [
        multiprocessing.get_context("fork").Process(
            target=run_rank, args=(body, route, rank, size, folder, hosts[rank % 2])
        )
        for rank in range(size)
    ]
    for process in ranks:
        process.start()
    for process in ranks:
        process.join(120)
        process.kill()
    sys.exit(any(process.exitcode != 0 for process in ranks))


def on_ranks(size, routes=("host",)):
    """Makes a test of a function that takes any of rank, size, route and folder.

    The routes are "host", "hosts", and "nccl", where Gloo and CPU tensors stand in.
    """

    def decorate(body):
        @pytest.mark.parametrize("route", routes)
        def test(route):
            with tempfile.TemporaryDirectory() as folder:
                arguments = (
                    body.__code__.co_filename,
                    body.__name__,
                    route,
                    size,
                    folder,
                )
                job = SERVER.Process(target=run_job, args=arguments)
                job.start()
                job.join()
            assert job.exitcode == 0

        test.body = body
        return test

    return decorate


@contextlib.contextmanager
def fails(code, *phrases):
    with pytest.raises(pardev.torch.Error) as caught:
        yield caught
    error = caught.value
    assert isinstance(error, RuntimeError) and isinstance(error, pardev.Error)
    assert error.code == code and all(p in error.message for p in phrases), error


def check_next_call(group=None):
    x = torch.ones(3)
    dist.all_reduce(x, group=group)
    assert x.tolist() == [dist.get_world_size(group)] * 3
