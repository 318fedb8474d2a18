"""pardev's parallel device in TensorFlow. See docs/tensorflow.md."""

from pardev.tensorflow._device import Drift, ParallelDevice, unpack

__all__ = ["Drift", "ParallelDevice", "unpack"]
