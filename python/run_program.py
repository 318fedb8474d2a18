#!/usr/bin/env python3
"""Becomes the program of the same name in the package, beside its libraries."""

import importlib.util
import os
import signal
import sys

package = importlib.util.find_spec("pardev")
if package is None or package.origin is None:
    sys.exit(f"{sys.argv[0]}: the package pardev is not installed")
for number in signal.SIGPIPE, signal.SIGXFSZ:  # Python ignores these.
    signal.signal(number, signal.SIG_DFL)
folder = os.path.dirname(package.origin)
os.execv(os.path.join(folder, "bin", os.path.basename(sys.argv[0])), sys.argv)
