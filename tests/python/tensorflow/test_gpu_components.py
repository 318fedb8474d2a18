"""Runs gpu_cases.py, which needs the adapter that is linked against the double."""

import shutil
from pathlib import Path

import pytest

import pardev

PACKAGE = Path(pardev.__file__).parent
BUILT = PACKAGE.parents[1] / "tests/python"


@pytest.mark.skipif(not (BUILT / "_adapter.so").exists(), reason="built without NCCL")
def test_on_the_double(tmp_path, monkeypatch, run_job):
    copy = tmp_path / "pardev"
    shutil.copytree(PACKAGE, copy, ignore=shutil.ignore_patterns("_adapter.*so"))
    shutil.copy(BUILT / "_adapter.so", copy / "tensorflow")
    plugin = BUILT / "libpardev_tensorflow_gpu_plugin.so"
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("PARDEV_TEST_PLUGIN", str(plugin))
    monkeypatch.setenv("PARDEV_TEST_FOLDER", str(tmp_path))
    cases = Path(__file__).with_name("gpu_cases.py")
    run_job("pardev_run", 2, "-m", "pytest", "-x", "-q", "--noconftest", cases)
