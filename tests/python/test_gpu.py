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
@pytest.mark.parametrize(
    ("name", "components"),
    [
        ("test_collectives.py", "gpu:0,gpu:1,gpu:2"),
        ("test_collectives.py", "gpu:0,cpu:0,gpu:0"),
        ("gpu_producers.py", ""),
    ],
)
def test_suite(tmp_path, name, components):
    shutil.copytree(PACKAGE, tmp_path / "pardev", ignore=shutil.ignore_patterns("*.so"))
    shutil.copy(ON_DOUBLE, tmp_path / "pardev")
    suite = Path(__file__).with_name(name)
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-x", "-q", "-s", suite],
        env=os.environ | {"PYTHONPATH": str(tmp_path), "PARDEV_TEST_TRIO": components},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout + result.stderr
    assert "violation" not in result.stdout + result.stderr
