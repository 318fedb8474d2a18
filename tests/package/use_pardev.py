"""What scripts/check_package runs against the installed Python package."""

import importlib.metadata
import importlib.util
import sys
from pathlib import Path

import numpy as np

import pardev

folder = Path(pardev.__file__).parent
assert folder.is_relative_to(sys.prefix), folder
assert (folder / "py.typed").exists() and (folder / "_core.pyi").exists()
assert pardev.__version__ == importlib.metadata.version("pardev")
assert "every replica" in pardev.ParallelDevice.run.__doc__
assert importlib.util.find_spec("tensorflow") is None

arrays = [np.float32([1, 2]), np.float32([3, 4])]
device = pardev.ParallelDevice(["cpu:0", "cpu:1"], timeout=30.0, deterministic=False)
total = device.all_reduce(device.pack(arrays), op="sum")
assert [np.from_dlpack(part).tolist() for part in device.unpack(total)] == [[4, 6]] * 2
means = device.run(lambda replica: replica.all_reduce(arrays[replica.rank], op="mean"))
assert np.asarray(means).tolist() == [[2, 3]] * 2
print(total)
