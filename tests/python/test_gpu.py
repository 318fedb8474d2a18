"""GPU components, against the test double of CUDA."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import pardev

PACKAGE = Path(pardev.__file__).parent
ON_DOUBLE = PACKAGE.parents[1] / "tests/python/_core.so"


@pytest.mark.skipif(not ON_DOUBLE.exists(), reason="built without CUDA")
@pytest.mark.parametrize("components", ["gpu:0,gpu:1,gpu:2", "gpu:0,cpu:0,gpu:0"])
def test_collectives(tmp_path, components):
    shutil.copytree(PACKAGE, tmp_path / "pardev", ignore=shutil.ignore_patterns("*.so"))
    shutil.copy(ON_DOUBLE, tmp_path / "pardev")
    suite = Path(__file__).with_name("test_collectives.py")
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-x", "-q", suite],
        env=os.environ | {"PYTHONPATH": str(tmp_path), "PARDEV_TEST_TRIO": components},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
