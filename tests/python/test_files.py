"""pardev.save, pardev.load and pardev.Checkpoint, on a local disk."""

import json
import os
import pickle
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
import safetensors
import safetensors.numpy

import pardev

ROOT = Path(__file__).resolve().parents[2]


@pytest.fixture
def file(tmp_path):
    return tmp_path / "model.safetensors"


def as_lists(arrays):
    return {name: x.tolist() for name, x in arrays.items()}


def test_saves_arrays_of_any_layout_as_the_reference_reads_them(file):
    table = np.arange(12.0).reshape(3, 4)
    arrays = {
        "t": table.T,
        "big": table.astype(">i4"),
        "é": 3,
        "none": np.zeros((0, 2)),
    }
    arrays |= {"flags": [True, False], "z": np.complex64(1 + 2j)}
    pardev.save(arrays, file, metadata={"k": '"\n'})
    expected = {name: np.asarray(x).tolist() for name, x in arrays.items()}
    assert as_lists(safetensors.numpy.load_file(file)) == expected
    checkpoint = pardev.Checkpoint(f"file://{file}")
    loaded = checkpoint.load()
    assert as_lists(loaded) == expected and checkpoint.metadata == {"k": '"\n'}
    assert all(type(x) is np.ndarray and x.flags.writeable for x in loaded.values())
    assert list(pardev.load(file, names=["t"])) == ["t"]


@pytest.mark.parametrize(
    ("name", "code"),
    [
        ("bfloat16", "BF16"),
        ("float8_e4m3fn", "F8_E4M3"),
        ("float8_e4m3fnuz", "F8_E4M3FNUZ"),
        ("float8_e5m2", "F8_E5M2"),
        ("float8_e5m2fnuz", "F8_E5M2FNUZ"),
        ("float8_e8m0fnu", "F8_E8M0"),
    ],
)
def test_small_floats_have_the_references_names(file, name, code):
    array = np.array([0.5, 2], getattr(ml_dtypes, name))
    pardev.save({"a": array}, file)
    [(_, stored)] = safetensors.deserialize(file.read_bytes())
    assert (stored["dtype"], stored["data"]) == (code, array.tobytes())
    for mmap in False, True:
        loaded = pardev.load(file, mmap=mmap)["a"]
        assert (loaded.dtype, loaded.tolist()) == (array.dtype, [0.5, 2])


def test_an_error_hides_the_secrets_of_a_url_that_nothing_serves():
    for url in "https://localhost/a?Signature=hush", "unknown://me:hu/shush@bucket/a":
        with pytest.raises(pardev.Error, match="/a") as error:
            pardev.load(url)
        assert "hush" not in str(error.value)


def test_names_what_it_cannot_save(file, pair, raises_error):
    for arrays, code, cause in [
        ({1: 1}, "INVALID_ARGUMENT", "strings, not 1"),
        ({"\ud800": 1}, "INVALID_ARGUMENT", "Unicode"),
        ({"a": {"b": 1}}, "INVALID_ARGUMENT", '"a" is a dict'),
        ({"a": 1, "b": "text"}, "INVALID_ARGUMENT", '"b".*not supported'),
        ({"a": 1j}, "UNIMPLEMENTED", '"a" is complex128'),
        ({"a": pair.pack([1, 2])}, "FAILED_PRECONDITION", '"a"'),
    ]:
        with raises_error(code, cause):
            pardev.save(arrays, file)
    with raises_error("INVALID_ARGUMENT", 'no array "b"'):
        pardev.save({"a": 1}, file, device=pair, sharded=["b"])
    assert not os.listdir(file.parent)


def test_says_what_another_kind_of_file_is(file, raises_error):
    np.savez(file.with_suffix(".npz"), a=1)
    np.save(file.with_suffix(".npy"), 1)
    file.with_suffix(".csv").write_text("größe,label\n1,2\n")
    file.with_suffix(".pt").write_bytes(pickle.dumps({"weight": [0.5] * 9}, 2))
    kinds = {".npz": "zip", ".npy": "NumPy", ".csv": "CSV", ".pt": "pickle"}
    for suffix, kind in kinds.items():
        with raises_error("INVALID_ARGUMENT", f"{kind}.*pardev.save"):
            pardev.load(file.with_suffix(suffix))
    with raises_error("FAILED_PRECONDITION", "directory without.*pardev.save"):
        pardev.load(file.parent)


def test_reads_shards_by_their_index_or_their_folder(tmp_path, raises_error):
    shards = {
        "m-1.safetensors": {"a": 1, "old": 0},
        "m-2.safetensors": {"b": 2, "c": 3},
    }
    for name, arrays in shards.items():
        pardev.save(arrays, tmp_path / name)
    with raises_error("FAILED_PRECONDITION", "m-1.safetensors, m-2.safetensors"):
        pardev.load(tmp_path)

    index = tmp_path / "model.safetensors.index.json"
    places = {"a": "m-1.safetensors", "b": "m-2.safetensors", "c": "m-2.safetensors"}
    index.write_text(json.dumps({"metadata": {"total_size": 24}, "weight_map": places}))
    for path in index, tmp_path, f"{tmp_path}/":
        assert as_lists(pardev.load(path)) == {"a": 1, "b": 2, "c": 3}
    assert as_lists(pardev.load(index, names=["c"], mmap=True)) == {"c": 3}
    for place, cause in [
        ("m-1.safetensors", 'has no "c"'),
        ("m-3.safetensors", "m-3.*No such file"),
        ("../m-2.safetensors", "no file of its folder"),
    ]:
        index.write_text(json.dumps({"weight_map": places | {"c": place}}))
        with raises_error("DATA_LOSS", cause):
            pardev.load(index)


def test_a_mapping_is_the_files_own_memory_and_outlives_it(file, pair):
    pardev.save({"a": np.arange(1000), "flags": np.ones(3, bool)}, file)
    array = pardev.load(file, mmap=True)["a"]
    parts = pair.unpack(pardev.load(file, device=pair, mmap=True)["a"])
    mapped = [
        range(*(int(x, 16) for x in line.split()[0].split("-")))
        for line in Path("/proc/self/maps").read_text().splitlines()
        if line.endswith(str(file)) and " r--s " in line
    ]
    for x in array, *map(np.asarray, parts):
        assert any(x.ctypes.data in region for region in mapped)
        assert not x.flags.writeable
    pardev.save({"a": 0}, file)
    assert array.sum() == 499500


def test_a_stale_job_cannot_overwrite_its_successor(file, raises_error):
    first, second = pardev.Checkpoint(file), pardev.Checkpoint(file)
    assert not first.exists() and not second.exists()
    first.save({"by": 1})
    with raises_error("ABORTED", "created"):
        second.save({"by": 2})
    assert second.load()["by"] == 1
    second.save({"by": 2})
    second.save({"by": 3})
    first.save({"by": 1}, background=True)
    with raises_error("ABORTED", "replaced"):
        first.wait()
    first.wait()
    assert pardev.load(file)["by"] == 3


def test_a_background_save_has_the_values_of_its_call(file):
    array = np.zeros(1 << 20)
    checkpoint = pardev.Checkpoint(file)
    for step in range(3):
        checkpoint.save({"a": array, "b": array[: 9 * step]}, background=True)
        array += 1
        checkpoint.wait()
        assert checkpoint.done() and (pardev.load(file)["a"] == step).all()


def test_the_exit_waits_for_a_save_and_tells_of_its_failure(file, start_script):
    process = start_script(f"""
        kept = pardev.Checkpoint("{file}/absent")
        kept.save({{"a": 1}}, background=True)
        pardev.Checkpoint("{file}").save({{"a": np.ones(1 << 22)}}, background=True)
        """)
    _, errors = process.communicate(timeout=60)
    assert "background failed" in errors and "absent" in errors
    assert pardev.load(file)["a"].sum() == 1 << 22


def test_a_load_needs_little_more_memory_than_its_arrays(file, run_script):
    pardev.save({str(i): np.ones(8 << 20, "u1") for i in range(12)}, file)
    [growth] = run_script(f"""
        peak = lambda: int(open("/proc/self/status").read().split("HWM:")[1].split()[0])
        before = peak()
        arrays = pardev.load("{file}", device=device)
        pardev.save(arrays, "{file}")
        print((peak() - before) >> 10)
        """)
    assert 90 <= int(growth) < 96 + 32


def test_a_plugin_adds_a_scheme(raises_error):
    with raises_error("UNIMPLEMENTED", "no file system serves mem://"):
        pardev.load("mem://a")
    pardev.load_file_system_plugin(
        ROOT / "build/release/examples/libfile_system_plugin.so"
    )
    pardev.save({"a": [1, 2]}, "mem://run/a.safetensors")
    assert as_lists(pardev.load("mem://run", mmap=True)) == {"a": [1, 2]}


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
def test_keeps_a_files_owner_group_and_mode(file):
    pardev.save({}, file)
    os.chown(file, 12345, 23456)
    file.chmod(0o640)
    pardev.save({"a": 1}, file)
    info = file.stat()
    assert (info.st_uid, info.st_gid, info.st_mode & 0o777) == (12345, 23456, 0o640)


@pytest.mark.skipif(os.geteuid() != 0, reason="needs root")
def test_refuses_another_users_file_in_a_sticky_folder(file, run_script):
    file.touch()
    file.chmod(0o666)
    file.parent.chmod(0o1777)
    words = run_script(f"""
        pardev.save({{}}, "{file}")
        os.chdir("{file.parent}")
        os.seteuid(12345)
        try:
            pardev.save({{}}, "{file.name}")
        except pardev.Error as error:
            print(error)
        """)
    assert words[0] == "FAILED_PRECONDITION:" and words[-1] == "sticky"


def test_refuses_a_mount_point(file):
    file.touch()
    script = f'mount --bind {file} {file} && echo mounted && exec "$@"'
    save = f"import pardev; pardev.save({{}}, '{file}')"
    result = subprocess.run(
        ["unshare", "-rm", "sh", "-c", script, "-", sys.executable, "-c", save],
        capture_output=True,
        text=True,
    )
    if "mounted" not in result.stdout:
        pytest.skip("needs the right to mount")
    assert "mount its folder instead" in result.stderr


SPANNING = """
import os, sys, numpy as np, pardev, pytest
rank = int(os.environ["RANK"])
device = pardev.ParallelDevice(["cpu:0", "cpu:1"][: rank + 1])
shared = sys.argv[1]
path = shared if rank == 0 else "/absent/file"  # Only the first needs to see it.

file = pardev.Checkpoint(path, device=device)
assert file.exists()
state = file.load(sharded=["rows"])
own = np.array_split(np.arange(7), 3)[device.first_rank :][: device.size]
assert [x.tolist() for x in device.unpack(state["rows"])] == [x.tolist() for x in own]
assert np.array_equal(state["w"], np.arange(600_000)) and state["step"].item() == 4
assert pardev.load(shared, device=device, mmap=True)["step"].item() == 4

with pytest.raises(pardev.Error, match="differs between ranks 0 and 1"):
    file.save({"w": device.pack([rank] * device.size)})
with pytest.raises(pardev.Error, match="pass its device"):
    pardev.save(state, path)
with pytest.raises(pardev.Error, match="strings"):
    file.save({1: 1} if rank == 1 else {})
with pytest.raises(pardev.Error, match="NOT_FOUND"):
    pardev.save({}, path + "x/a", device=device)
file.save(state | {"step": 5}, sharded=["rows"], background=True)
file.wait()
print("passed")
"""


def test_saves_and_loads_on_any_devices_and_processes(file, pair, run_job):
    state = {"w": pair.pack([np.arange(600_000)] * 2), "step": 4}
    state["rows"] = pair.pack([np.arange(5), np.arange(5, 7)])
    pardev.save(state, file, device=pair, sharded=["rows"])
    run_job("pardev_run", 2, "-c", SPANNING, file)
    loaded = pardev.load(file)
    assert loaded["step"] == 5 and loaded["rows"].tolist() == list(range(7))
    assert np.array_equal(loaded["w"], np.arange(600_000))
