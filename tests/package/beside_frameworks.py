"""Imports the modules named by the arguments, in that order, and uses them all."""

import importlib
import sys
from pathlib import Path

for name in sys.argv[1:]:
    importlib.import_module(name)

import numpy as np  # noqa: E402
import tensorflow as tf  # noqa: E402
import torch  # noqa: E402

import pardev  # noqa: E402
import pardev.tensorflow  # noqa: E402

assert Path(pardev.__file__).is_relative_to(sys.prefix), pardev.__file__

device = pardev.ParallelDevice(["cpu:0", "cpu:1"])
total = device.all_reduce(device.pack([torch.tensor([1.0]), np.float32([2])]))
assert np.asarray(device.unpack(total)[0]).tolist() == [3]

store = torch.distributed.HashStore()
torch.distributed.init_process_group("pardev", store=store, rank=0, world_size=1)
gathered = torch.zeros(2)
torch.distributed.all_gather_single(gathered, torch.tensor([1.0, 2.0]))
assert gathered.tolist() == [1, 2]
torch.distributed.destroy_process_group()

both = pardev.tensorflow.ParallelDevice(["CPU:0", "CPU:0"])
packed = both.pack([tf.constant(3.0), tf.constant(4.0)])
with both:
    total = both.all_reduce(packed * packed)
assert [float(part) for part in both.unpack(total)] == [25, 25]

maps = Path("/proc/self/maps").read_text().split()
assert {word for word in maps if "/pardev/" in word} == {pardev._core.__file__}
