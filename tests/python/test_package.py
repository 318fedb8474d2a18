import ast
import pickle
import pydoc
import re
import subprocess
import sys
from pathlib import Path

import pardev

CLASSES = [
    pardev.Execution,
    pardev.FileStore,
    pardev.ParallelDevice,
    pardev.ProcessGroup,
    pardev.Replica,
    pardev.Request,
    pardev.Tensor,
]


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
    for actual in CLASSES:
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


def test_every_public_name_has_help():
    members = [getattr(pardev, name) for name in pardev.__all__ if name[0] != "_"]
    members += [m for c in CLASSES for name, m in vars(c).items() if name[0] != "_"]
    for member in members:
        assert member.__doc__.rstrip().endswith("."), member
    text = pydoc.render_doc(pardev.ParallelDevice)
    assert "on every replica's thread" in text and "cache_limit: The most" in text


def test_the_version_is_the_projects():
    project = (Path(__file__).parents[2] / "pyproject.toml").read_text()
    assert f'\nversion = "{pardev.__version__}"\n' in project
