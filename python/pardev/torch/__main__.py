"""Usage: torchrun [OPTION...] -m pardev.torch [-m] PROGRAM [ARGUMENT...]

Runs a script, or with -m a module, with pardev in the place of Gloo.
"""

import os
import runpy
import sys

import pardev.torch


def main() -> None:
    is_module = sys.argv[1:2] == ["-m"]
    del sys.argv[: 1 + is_module]
    if not sys.argv or sys.argv[0].startswith("-"):
        asked = sys.argv[:1] in (["-h"], ["--help"])
        print(__doc__, end="", file=sys.stdout if asked else sys.stderr)
        sys.exit(0 if asked else 2)
    program = sys.argv[0]
    if not is_module and not os.path.exists(program):
        sys.exit(f"pardev: there is no script {program}")
    pardev.torch.replace_gloo()
    if is_module:
        runpy.run_module(program, run_name="__main__", alter_sys=True)
    else:
        if not getattr(sys.flags, "safe_path", sys.flags.isolated):
            sys.path[0] = os.path.dirname(os.path.realpath(program))
        runpy.run_path(program, run_name="__main__")


if __name__ == "__main__":
    main()
