"""Turns several GPUs or CPUs into one device."""

from pardev._errors import Error

__all__ = ["Error"]
