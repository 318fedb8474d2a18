import pickle
import subprocess
import sys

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
