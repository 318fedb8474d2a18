import ast
import pickle
import re
import subprocess
import sys
from pathlib import Path

import pardev


def test_import_loads_no_framework():
    script = "import pardev, sys; print(*{m.split('.')[0] for m in sys.modules})"
    modules = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "pardev" in modules
    assert not {"tensorflow", "keras", "torch", "mpi4py"} & set(modules)


def test_error_survives_pickling():
    error = pickle.loads(pickle.dumps(pardev.Error("NOT_FOUND", "no such op")))
    assert (error.code, error.message) == ("NOT_FOUND", "no such op")
    assert str(error) == "NOT_FOUND: no such op"


def test_the_stub_matches_the_extension():
    stub = ast.parse(Path(pardev.__file__).with_name("_core.pyi").read_text())
    classes = {node.name: node for node in stub.body if isinstance(node, ast.ClassDef)}
    for actual in (
        pardev.Execution,
        pardev.ParallelDevice,
        pardev.Replica,
        pardev.Tensor,
    ):
        methods = {
            node.name: node.args
            for node in reversed(classes[actual.__name__].body)  # The first overload.
            if isinstance(node, ast.FunctionDef)
        }
        assert {name for name in vars(actual) if name[0] != "_"} <= set(methods)
        for name, declared in methods.items():
            member = vars(actual)[name]
            if not isinstance(member, property):
                named = [*declared.args[1:], *declared.kwonlyargs]
                assert re.findall(r"(\w+):", member.__doc__.splitlines()[0]) == [
                    argument.arg for argument in named
                ], name
