"""Finds the frameworks' native modules, which are in the same file as _core.

So a process has one copy of the library's state, whatever it imports.
"""

import importlib.util
import sys
from importlib.machinery import ModuleSpec

from pardev import _core


class _Finder:
    def find_spec(
        self, name: str, path: object, target: object = None
    ) -> ModuleSpec | None:
        if name not in ("pardev.tensorflow._adapter", "pardev.torch._link"):
            return None
        return importlib.util.spec_from_file_location(name, _core.__file__)


sys.meta_path.insert(0, _Finder())
