"""What scripts/check_package runs against the wheel, in a root with only Python."""

import importlib.metadata
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np


def run(*command, **environment):
    result = subprocess.run(
        command,
        env=os.environ | environment,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=120,
    )
    assert result.returncode == 0, result.stdout
    return result.stdout


def loader_log(code):
    return run(sys.executable, "-c", "import pardev\n" + code, LD_DEBUG="libs")


wheel = importlib.metadata.distribution("pardev")
assert "manylinux" in wheel.read_text("WHEEL")
for file in wheel.files:
    assert re.match(r"pardev(/|\.libs/|-.*\.dist-info/)|.*/bin/pardev_", str(file)), (
        file
    )

# Each library that it carries has a licence, which is named as its Debian package is.
licences = {file.name for file in wheel.files if file.parent.name == "licenses"}
libraries = [file.name for file in wheel.files if file.parent.name == "pardev.libs"]
assert any("absl" in library for library in libraries)
for library in libraries:
    name = re.match("[a-z]+", library)[0]
    assert any(licence.startswith(name) for licence in licences), library

examples = re.findall(r"```python\n(.*?)```", Path("README.md").read_text(), re.DOTALL)
outputs = [run(sys.executable, "-c", example) for example in examples]
assert "[4. 6.]\n" in outputs, outputs

assert not re.search("libcuda|libnccl|libcublas", loader_log(examples[0]))
if "cuda-runtime" in licences:
    assert "libcuda.so" in loader_log("pardev.gpu_count()")

perf = ["pardev_perf", "all_reduce", "--devices", "cpu:0", "-b", "1K", "-e", "1K"]
assert "Rank  1" in run("pardev_run", "-n", "2", *perf)

Path("data").mkdir()
labels = np.arange(256, dtype=np.uint8) % 2
images = np.uint8(255) * np.eye(4, dtype=np.uint8)[labels].reshape(-1, 2, 2)
for part in "train", "t10k":
    for kind, array in ("images-idx3", images), ("labels-idx1", labels):
        header = np.array([0x800 + array.ndim, *array.shape], ">u4")
        Path(f"data/{part}-{kind}-ubyte").write_bytes(
            header.tobytes() + array.tobytes()
        )
print(
    run("pardev_train", "--data", "data", "--devices", "cpu:0,cpu:1", "--epochs", "3")
)
