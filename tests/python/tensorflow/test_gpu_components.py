"""Runs gpu_cases.py, which needs the extension that is linked against the double."""

import shutil
from pathlib import Path

import pytest

import pardev

PACKAGE = Path(pardev.__file__).parent
BUILT = PACKAGE.parents[1] / "tests/python"
PLUGIN = BUILT / "libpardev_tensorflow_gpu_plugin.so"


@pytest.mark.skipif(not PLUGIN.exists(), reason="built without NCCL")
def test_on_the_double(tmp_path, monkeypatch, run_job):
    copy = tmp_path / "pardev"
    shutil.copytree(PACKAGE, copy, ignore=shutil.ignore_patterns("*.so"))
    shutil.copy(BUILT / "_core.so", copy)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    monkeypatch.setenv("PARDEV_TEST_PLUGIN", str(PLUGIN))
    monkeypatch.setenv("PARDEV_TEST_FOLDER", str(tmp_path))
    cases = Path(__file__).with_name("gpu_cases.py")
    run_job("pardev_run", 2, "-m", "pytest", "-x", "-q", "--noconftest", cases)
