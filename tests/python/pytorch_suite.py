"""Runs the back-end tests that come in PyTorch's wheel, and prints each outcome.

pardev stands under Gloo's name, which unlocks the tests that are kept for Gloo. The
all-to-all tests that are kept for MPI follow, under its own.
"""

import argparse
import gc
import multiprocessing
import os
import re
import sys
import unittest
from concurrent.futures import ProcessPoolExecutor

import torch._dynamo
import torch.distributed as dist
from torch.testing._internal import common_distributed, common_utils

import pardev.torch

FORK = multiprocessing.get_context("fork")


def load_tests_of(backend, selected_as):
    """The suite's decorators choose its tests when it is imported."""
    for feature in "ddp", "subgroup", "plugin":
        common_distributed.DistTestCases.backend_feature[feature].add(backend)
    common_utils.SEED = 1234
    os.environ["BACKEND"] = selected_as
    from torch.testing._internal.distributed import distributed_test as suite

    os.environ["BACKEND"] = suite.BACKEND = backend
    suite.MASTER_ADDR = "127.0.0.1"

    class Tests(suite.TestDistBackend, suite.DistributedTest._DistTestBase):
        def setUp(self):
            super().setUp()
            self._start_processes(FORK.Process)

    return Tests


def needs_a_gpu(test):
    """Its ranks would start only to skip it, which takes as long as to run it."""
    decorator = getattr(test.__code__, "co_qualname", "")
    if decorator.startswith(("skip_if_no_gpu", "skip_if_lt_x_gpu")):
        return True
    return hasattr(test, "__wrapped__") and needs_a_gpu(test.__wrapped__)


def run_one(name):
    result = unittest.TestResult()
    unittest.TestSuite([tests(name)]).run(result)
    for _, details in result.errors + result.failures:
        print(f"{name}:\n{details}", file=sys.stderr, flush=True)
    if not result.wasSuccessful():
        return "failed"
    return "skipped" if result.skipped else "passed"


def run_all(flags, backend, selected_as, pattern):
    global tests
    tests = load_tests_of(backend, selected_as)
    names = [
        name
        for name in unittest.defaultTestLoader.getTestCaseNames(tests)
        if re.search(pattern, name) and re.search(flags.match, name)
        if not needs_a_gpu(getattr(tests, name))
    ]
    with ProcessPoolExecutor(flags.jobs, FORK) as pool:
        for name, outcome in zip(names, pool.map(run_one, names), strict=True):
            print(f"{outcome} {selected_as} {name}", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--backend", choices=["pardev", "gloo"], default="pardev")
    parser.add_argument("--ranks", type=int, default=2)
    parser.add_argument("--jobs", type=int, default=6, help="they mostly sleep")
    parser.add_argument("--match", default="", help="a pattern for the tests' names")
    flags = parser.parse_args()
    os.environ.update(WORLD_SIZE=str(flags.ranks), GLOO_SOCKET_IFNAME="lo")
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    torch.set_num_threads(1)
    gc.freeze()  # Or each rank would copy the pages of all these modules.

    passes = [("gloo", "gloo", "")]
    if flags.backend == "pardev":
        pardev.torch.replace_gloo()
        dist.is_backend_available("pardev")
        passes.append(("pardev", "mpi", "all_to_all"))
    for arguments in passes:
        process = FORK.Process(target=run_all, args=(flags, *arguments))
        process.start()
        process.join()
        if process.exitcode != 0:
            sys.exit(1)


if __name__ == "__main__":
    main()
