"""libpardev.so.1, as another language sees it. tests/c_api has the rest."""

import ctypes
import importlib.util
import os
import re
import subprocess
import sys
import weakref
from ctypes import byref, c_char_p, c_double, c_int32, c_int64, c_size_t, c_void_p
from pathlib import Path

import numpy as np
import pytest

ROOT = Path(__file__).parents[2]
# Not imported, since the library must stand alone.
BUILD = Path(importlib.util.find_spec("pardev").origin).parents[2]
LIBRARY = BUILD / "lib/libpardev.so.1"
RECORD = ROOT / "tests/c_api/abi.txt"
INVALID_ARGUMENT, INT64 = 3, 7


class Spec(ctypes.Structure):
    _fields_ = [("dtype", c_int32), ("ndim", c_int32), ("shape", c_void_p)]


class OldOptions(ctypes.Structure):
    """The beginning of pardev_communicator_options."""

    _fields_ = [("size", c_size_t), ("timeout", c_double), ("processes", c_void_p)]


def call(name, *arguments):
    """Raises the error, if any, as RuntimeError(code, message)."""
    library = ctypes.CDLL(LIBRARY)
    library.pardev_error_message.restype = c_char_p
    function = library[f"pardev_{name}"]
    function.restype = None if name.endswith("_destroy") else c_void_p
    if error := c_void_p(function(*arguments)):
        cause = library.pardev_error_code(error), library.pardev_error_message(error)
        library.pardev_error_destroy(error)
        raise RuntimeError(*cause)


def make(name, *arguments):
    handle = c_void_p()
    call(name, *arguments, byref(handle))
    return handle


def output(*command, **options):
    return subprocess.check_output(command, text=True, timeout=120, **options)


def declarations():
    """The project's part of the preprocessed header, without needless spaces."""
    whole = output(
        "cc", "-std=c11", "-E", "-I.", "pardev/c/pardev.h", cwd=ROOT / "include"
    )
    pieces = re.split(r'(?m)^# \d+ "(.*)".*$', whole)
    files = zip(pieces[1::2], pieces[2::2], strict=True)
    text = " ".join(body for file, body in files if "pardev/c/" in file)
    # A plugin defines this one.
    text = re.sub(r"__attribute__.*?plugin\(void\); ", "", " ".join(text.split()))
    return "; " + text.replace("( ", "(").replace(") (", ")(")


def prototypes():
    return re.findall(r"(?<=; )([\w* ]+ (pardev_\w+)\((.*?)\))(?=;)", declarations())


def test_it_exports_the_header_and_nothing_else():
    symbols = output("nm", "-D", "--defined-only", "--format=just-symbols", LIBRARY)
    assert sorted(symbols.split()) == sorted(name for _, name, _ in prototypes())
    assert "soname: [libpardev.so.1]" in output("readelf", "-d", LIBRARY)


def test_the_abi_is_the_recorded_one(tmp_path):
    text = declarations()
    lines = [prototype for prototype, _, _ in prototypes()]
    lines += re.findall(r"typedef [\w* ]+ \(\*.*?\)(?=;)", text)
    figures = {name: name for name in re.findall(r"PARDEV_\w+", text)}
    checks = ""
    for name, body in re.findall(r"struct (\w+) \{(.*?)\}", text):
        for field in body.split(";")[:-1]:
            member = re.search(r"\w+(?=\)\(|\[|$)", field)[0]
            figures[f"{name}:{field}"] = f"offsetof({name}, {member})"
        figures[f"sizeof {name}"] = f"sizeof({name})"
        # An old program's padding would be garbage in a field that is put there.
        end = f"offsetof({name}, {member}) + sizeof((({name}*)0)->{member})"
        checks += f'_Static_assert({end} == sizeof({name}), "{name} ends in padding");'
    prints = [
        f'printf("{key} = %d\\n", (int){value});' for key, value in figures.items()
    ]
    source = "#include <stdio.h>\n#include <pardev/c/pardev.h>\n"
    source += f"int main(void) {{ {checks} {' '.join(prints)} }}"
    command = ["cc", "-xc", "-", f"-I{ROOT}/include", "-o", tmp_path / "print"]
    output(*command, input=source)
    lines += output(tmp_path / "print").splitlines()
    if os.environ.get("PARDEV_RECORD_ABI"):
        RECORD.write_text("\n".join(lines) + "\n")
    assert lines == RECORD.read_text().splitlines()


def test_every_call_refuses_null():
    for prototype, name, parameters in prototypes():
        arguments = [
            c_double() if parameter.startswith("double ") else None
            for parameter in parameters.split(", ")
        ]
        name = name.removeprefix("pardev_")
        if name.endswith("_destroy"):
            call(name, *arguments)
        elif prototype.startswith("pardev_error*") and name != "error_create":
            with pytest.raises(RuntimeError) as raised:
                call(name, *arguments)
            assert raised.value.args[0] == INVALID_ARGUMENT, name


def test_dlpack_shares_memory_and_gives_it_back():
    api = ctypes.PyDLL(None)
    api.PyCapsule_GetPointer.restype = c_void_p

    def export(array):
        capsule = ctypes.py_object(array.__dlpack__(max_version=(1, 0)))
        managed = c_void_p(api.PyCapsule_GetPointer(capsule, b"dltensor_versioned"))
        api.PyCapsule_SetName(capsule, b"used_dltensor_versioned")
        return managed

    context = make("context_create", None)
    cpu = make("context_find_device", context, b"cpu:0")
    array = np.arange(100)
    address, alive = array.ctypes.data, weakref.ref(array)
    with pytest.raises(RuntimeError, match="`device` is null"):
        make("tensor_from_dlpack", None, export(array), None)
    tensor = make("tensor_from_dlpack", cpu, export(array), None)
    del array

    shared = make("tensor_to_dlpack", tensor, None)
    copied = make("tensor_to_dlpack", tensor, (c_int64 * 3)(24, 0, 1))
    call("tensor_destroy", tensor)
    for managed in copied, shared:
        assert alive() is not None
        _, _, deleter, _, data = (c_void_p * 5).from_address(managed.value)
        assert (data == address) == (managed is shared)
        assert list((c_int64 * 100).from_address(data)) == list(range(100))
        ctypes.CFUNCTYPE(None, c_void_p)(deleter)(managed)
    assert alive() is None
    call("device_destroy", cpu)
    call("context_destroy", context)


def sum_over_processes(folder, index, size):
    store = make("store_create_in_folder", os.fsencode(folder))
    processes = make("processes_from_store", store, index, size, c_double(60))
    info = (c_int32 * 4)(16)
    call("processes_get_info", processes, info)
    assert info[2:] == [index, size]
    options = OldOptions(ctypes.sizeof(OldOptions), 60, processes)
    rank = make("communicators_create", byref(options), 1)
    value, scalar = c_int64(index + 20), Spec(INT64)
    call("all_reduce", rank, byref(value), byref(value), byref(scalar), 0)
    with pytest.raises(RuntimeError, match="rank"):
        call("broadcast", rank, byref(value), byref(value), byref(scalar), size)
    call("communicator_destroy", rank)
    call("processes_destroy", processes)
    call("store_destroy", store)
    return value.value


def test_two_processes_meet_through_a_store(tmp_path):
    command = [sys.executable, __file__, tmp_path, "1", "2"]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as other:
        assert sum_over_processes(tmp_path, 0, 2) == 41
        assert other.communicate(timeout=60)[0] == b"41\n"


@pytest.mark.parametrize("ours_first", [False, True])
def test_beside_another_abseil(tmp_path, ours_first):
    """TensorFlow exports its own, and here to the whole process."""
    package = importlib.util.find_spec("tensorflow")
    if package is None:
        pytest.skip("TensorFlow is not installed")
    other = Path(package.origin).with_name("libtensorflow_framework.so.2")
    theirs, ours = (
        set(re.findall(r"_ZN4absl\d+(\w+?)6StatusC", output("nm", "-D", library)))
        for library in (other, LIBRARY)
    )
    assert theirs and ours and theirs != ours
    libraries = [LIBRARY, other] if ours_first else [other, LIBRARY]
    assert output(sys.executable, __file__, tmp_path, "0", "1", *libraries) == "20\n"


if __name__ == "__main__":
    for path in sys.argv[4:]:
        ctypes.CDLL(path, ctypes.RTLD_GLOBAL)
    print(sum_over_processes(sys.argv[1], int(sys.argv[2]), int(sys.argv[3])))
