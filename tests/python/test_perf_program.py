"""Runs pardev_perf as a script written for nccl-tests would."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

BUILD = Path(__file__).resolve().parents[2] / "build/release"
PERF = BUILD / "bin/pardev_perf"
RUN = BUILD / "bin/pardev_run"
FAULTY = BUILD / "tests/bin/pardev_perf_faulty"
ON_DOUBLE = BUILD / "tests/bin/pardev_perf_on_double"
LAUNCH = Path(__file__).resolve().parents[1] / "mpi/launch"

COLLECTIVES = [
    "all_reduce",
    "reduce",
    "reduce_scatter",
    "broadcast",
    "all_gather",
    "gather",
    "scatter",
    "alltoall",
    "sendrecv",
]
TWO = "--devices cpu:0,cpu:1 -n 2 "


def run(program, arguments, *more, **environment):
    return subprocess.run(
        [program, *arguments.split(), *more],
        capture_output=True,
        text=True,
        errors="replace",
        timeout=200,
        env=os.environ | environment,
        check=False,
    )


def rows_of(result, exit_code=0):
    assert result.returncode == exit_code, result.stderr
    rows = [line.split() for line in result.stdout.splitlines() if line[0] != "#"]
    assert rows
    assert {len(row) for row in rows} == {13}
    return rows


def assert_all_right(result, collective):
    in_place = "N/A" if collective == "sendrecv" else "0"
    assert {(row[8], row[12]) for row in rows_of(result)} == {("0", in_place)}
    assert "# Out of bounds values : 0 OK\n" in result.stdout


@pytest.mark.parametrize("collective", [*COLLECTIVES, "barrier"])
@pytest.mark.parametrize("ranks", [1, 2, 7])
def test_every_type_op_and_root_is_right(collective, ranks):
    root = "all" if ranks < 7 else 6
    flags = f"-g {ranks} -b 0 -e 40K -i 20001 -d all -o all -r {root} -n 1"
    devices = ",".join(f"cpu:{rank}" for rank in range(ranks))
    assert_all_right(run(PERF, f"{collective} {flags} --devices {devices}"), collective)


@pytest.mark.skipif(not ON_DOUBLE.exists(), reason="built without CUDA")
@pytest.mark.parametrize("collective", COLLECTIVES)
@pytest.mark.parametrize(
    ("flags", "backend"),
    [
        ("--devices gpu:0,gpu:0", "cuda"),
        ("-g 2 --backend nccl", "nccl"),
        ("-t 2 --backend nccl --deterministic -z 1", "nccl"),
        ("--devices gpu:0,cpu:0", "shared_memory"),
    ],
)
def test_runs_on_the_double_of_a_gpu(collective, flags, backend):
    result = run(ON_DOUBLE, f"{collective} -b 64 -e 64K -f 1024 -n 2 {flags}")
    assert_all_right(result, collective)
    assert re.search(rf"% +{backend}/(?!none)\w+\n", result.stdout)


@pytest.mark.parametrize("collective", COLLECTIVES)
@pytest.mark.parametrize("fault", ["bit", "stale"])
def test_a_faulty_back_end_fails(collective, fault):
    flags = f"{collective} {TWO} -b 64 -e 64K -f 1024 -r 1"
    result = run(FAULTY, flags, FAULT=fault)
    assert [row[8] for row in rows_of(result, exit_code=1)] == ["1", "1"]
    assert re.search(r"# Out of bounds values : [1-9] FAILED\n", result.stdout)
    assert "wrong" in result.stderr


def test_a_fault_only_in_place_is_found_unless_checks_are_off():
    flags = f"all_reduce {TWO} -b 1K -e 1K"
    [row] = rows_of(run(FAULTY, flags, FAULT="in_place"), exit_code=1)
    assert (row[8], row[12]) == ("0", "1")
    [row] = rows_of(run(FAULTY, flags + " -c 0", FAULT="in_place"))
    assert (row[8], row[12]) == ("N/A", "N/A")


@pytest.mark.parametrize(
    ("flags", "sizes"),
    [
        ("-b 8 -e 128 -f 4", [8, 32, 128]),
        ("-b8 -e100 -f4", [8, 32]),
        ("-b 0 -e 16 -f 16", [0, 0, 16]),
        ("--minbytes 1k --maxbytes=2KB --stepbytes 0.5K", [1024, 1536, 2048]),
        ("-b 1M -e 2.5m -f 1 -G 0 -K 0 --memory 0 -p 1 -T 60", [1 << 20, 2 << 20]),
        ("-b 7 -e 7 -N 2 -w 0 -m 3 -c 2 -a 3 -z 3", [4, 4]),
        ("-c 0 -z 2 -a 0", [32 << 20]),
    ],
)
def test_sizes(flags, sizes):
    rows = rows_of(run(BUILD / "bin/all_reduce_perf", TWO + flags))
    assert [int(row[0]) for row in rows] == sizes


@pytest.mark.parametrize(
    ("collective", "columns", "bus_factor"),
    [
        ("all_reduce", [1000, 500, "half", "max", -1], 4 / 3),
        ("reduce", [1000, 500, "half", "max", 2], 1),
        ("reduce_scatter", [960, 160, "half", "max", -1], 2 / 3),
        ("broadcast", [1000, 500, "half", "none", 2], 1),
        ("all_gather", [960, 160, "half", "none", -1], 2 / 3),
        ("alltoall", [960, 160, "half", "none", -1], 2 / 3),
        ("gather", [960, 160, "half", "none", 2], 2 / 3),
        ("scatter", [960, 160, "half", "none", 2], 2 / 3),
        ("sendrecv", [1000, 500, "half", "sum", -1], 1),
    ],
)
def test_columns_and_json(collective, columns, bus_factor, tmp_path):
    path = tmp_path / 'a "name"\\.json'
    flags = "--devices cpu:0,cpu:1,cpu:0 -b 1000 -e 1000 -d half -o max -r 2 -J"
    result = run(BUILD / f"bin/{collective}_perf", flags, path)
    [row] = rows_of(result)
    assert row[:5] == [str(column) for column in columns]

    document = json.loads(path.read_text())
    assert document["args"][-1] == str(path)
    assert document["config"]["iterations"] == 20
    assert [device["device"] for device in document["config"]["devices"]] == [0, 1, 0]
    assert document["out_of_bounds"] == {"count": 0, "okay": True}
    [entry] = document["results"]
    keys = ["size", "count", "type", "redop"]
    assert [*(entry[key] for key in keys), int(entry["root"])] == columns
    timings = entry["out_of_place"], entry["in_place"]
    for timing, printed in zip(timings, (row[5], row[9]), strict=True):
        decimals = len(printed.partition(".")[2])
        assert printed == f"{timing['time']:.{decimals}f}"
        assert timing["alg_bw"] == pytest.approx(columns[0] / timing["time"] / 1e3)
        assert timing["bus_bw"] == pytest.approx(timing["alg_bw"] * bus_factor)
    mean = sum(timing["bus_bw"] for timing in timings) / 2
    assert document["average_bus_bandwidth"]["bandwidth"] == pytest.approx(mean)
    footer = re.search(r"# Avg bus bandwidth +: (\S+)", result.stdout)
    assert float(footer[1]) == pytest.approx(mean, rel=1e-4)

    assert 0 < entry["latency_median"] <= entry["latency_p99"]
    share = timings[0]["alg_bw"] / entry["copy_bw"]
    assert entry["share_of_copy_bw"] == pytest.approx(share)
    assert entry["backend"] == "shared_memory"
    assert entry["algorithm"] == ("pull" if collective == "sendrecv" else "one_shot")


def test_root_minus_one_is_every_root():
    rows = rows_of(run(PERF, f"gather {TWO} -b 64 -e 64 -r -1"))
    assert [row[4] for row in rows] == ["0", "1"]


@pytest.mark.parametrize(
    ("flags", "environment", "version", "yes", "no"),
    [
        ("", {}, 1, True, False),
        ("--json_version 3", {}, 3, "true", "false"),
        ("", {"PARDEV_PERF_JSON_VERSION": "3"}, 3, "true", "false"),
    ],
)
def test_json_versions(tmp_path, flags, environment, version, yes, no):
    path = tmp_path / "out.json"
    rows_of(run(PERF, f"barrier {TWO} {flags} -J {path}", **environment))
    document = json.loads(path.read_text())
    assert (document["version"], document["nccl_version"]) == (version, 0)
    assert document["out_of_bounds"] == {"count": 0, "okay": yes}
    assert document["config"]["blocking_collectives"] == no


@pytest.mark.skipif(not ON_DOUBLE.exists(), reason="built without CUDA")
def test_json_has_the_version_of_the_nccl_in_use(tmp_path):
    path = tmp_path / "out.json"
    rows_of(run(ON_DOUBLE, f"barrier -g 2 -n 2 --backend nccl -J {path}"))
    assert 21800 <= json.loads(path.read_text())["nccl_version"] < 30000


@pytest.mark.parametrize(("least", "okay"), [("1e-9", True), ("1e9", False)])
def test_a_bandwidth_under_the_least_fails_the_run(tmp_path, least, okay):
    path = tmp_path / "out.json"
    result = run(
        PERF, f"all_reduce {TWO} -b 1K -e 1K -J {path}", NCCL_TESTS_MIN_BW=least
    )
    rows_of(result, exit_code=0 if okay else 1)
    verdict = "OK" if okay else "FAILED"
    assert re.search(rf"# Avg bus bandwidth    : \S+ {verdict}\n", result.stdout)
    assert json.loads(path.read_text())["average_bus_bandwidth"]["okay"] is okay


@pytest.mark.parametrize(
    ("name", "value", "refused"),
    [
        ("NCCL_TESTS_SPLIT_MASK", "0x0", False),
        ("NCCL_TESTS_SPLIT_MASK", "0x1", True),
        ("NCCL_TESTS_SPLIT", "MOD 2", True),
        ("NCCL_TESTS_MIN_BW", "fast", True),
    ],
)
def test_a_variable_that_cannot_be_honoured_is_named(name, value, refused):
    result = run(PERF, f"barrier {TWO}", **{name: value})
    assert (result.returncode, name in result.stderr) == (refused, refused)


def test_output_that_cannot_be_written_is_an_error():
    with open("/dev/full", "w") as full:
        result = subprocess.run(
            [PERF, "barrier", *TWO.split()], stdout=full, check=False
        )
    assert result.returncode == 1


def test_a_killed_run_leaves_json_that_says_so(tmp_path):
    path = tmp_path / "out.json"
    command = [PERF, "barrier", *TWO.split(), "-N", "1000000000", "-J", path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        next(line for line in process.stdout if line[0] != "#")
        process.kill()
    assert "has not ended" in json.loads(path.read_text())["errors"][0]


def test_the_copies_of_a_long_run_are_no_hang():
    flags = "all_reduce --devices cpu:0 -b 32M -e 32M -n 1 -m 1200 -c 0 -T 3"
    assert len(rows_of(run(PERF, flags))) == 1


@pytest.mark.skipif(shutil.which("mpirun") is None, reason="needs mpirun")
def test_processes_of_one_host_share_its_memory():
    def limit(processes):
        result = run(LAUNCH, f"{processes} {PERF} reduce --devices cpu:0 -e 200000G")
        return int(re.search(r"allows at most (\d+)", result.stderr)[1])

    assert limit(2) == limit(1) // 2


def test_an_existing_json_file_is_kept(tmp_path):
    path = tmp_path / "out.json"
    path.write_text("mine")
    rows_of(run(PERF, f"barrier {TWO} -J", path))
    assert path.read_text() == "mine"
    assert len(json.loads((tmp_path / "out.json.0").read_text())["results"]) == 1


@pytest.mark.parametrize(
    ("flags", "phrase"),
    [
        ("", "COLLECTIVE"),
        ("hypercube", '"hypercube"'),
        ("reduce -G 2", "--cudagraph"),
        ("reduce --local_register 1", "-R"),
        ("reduce -K 1", "--per_iter_skip"),
        ("reduce -r -2", "--root"),
        ("reduce --json_version 2", "1, 3"),
        ("reduce -Q", "-Q"),
        ("reduce -o mulsum", '"mulsum"'),
        ("reduce -d f8e4m3", '"f8e4m3"'),
        ("reduce -b 1T", '"1T"'),
        ("reduce -b nan", '"nan"'),
        ("reduce -b K", '"K"'),
        ("reduce -e 1M", "--minbytes"),
        ("reduce -b 1 -i 0", "--stepbytes"),
        ("reduce -n 0", "--iters"),
        ("reduce -z 4", "--blocking"),
        ("reduce --devices cpu:0 -g 2", "2 devices"),
        ("reduce --devices cpu:0,,cpu:1", "empty name"),
        ("reduce --devices tpu:0", "tpu"),
        ("reduce --devices cpu:0 -r 1", "--root"),
        ("reduce --devices cpu:0 --backend nccl", "nccl"),
        ("reduce --devices cpu:0 -J /missing/out.json", "/missing/out.json"),
        ("reduce --devices cpu:0 -e 200000G", "memory"),
    ],
)
def test_a_refusal_is_one_line_that_names_the_cause(flags, phrase):
    result = run(PERF, flags)
    assert result.returncode == 1
    assert re.fullmatch(r"pardev_perf: .*\n", result.stderr)
    assert phrase.lower() in result.stderr.lower()


@pytest.mark.skipif(shutil.which("mpirun") is None, reason="needs mpirun")
@pytest.mark.parametrize(
    ("launcher", "backend", "collective"),
    [
        *(([RUN, "-n"], "shared_memory", collective) for collective in COLLECTIVES),
        *(([LAUNCH], "mpi", collective) for collective in COLLECTIVES),
        ([LAUNCH], "shared_memory", "all_reduce"),
    ],
)
def test_spans_processes(launcher, backend, collective):
    flags = f"{collective} {TWO} -b 64 -e 64K -f 1024 -r 3"
    if backend == "mpi":
        flags += " --backend mpi"
    result = run(launcher[0], "", *launcher[1:], "2", PERF, *flags.split())
    assert_all_right(result, collective)
    assert len(rows_of(result)) == 2
    assert len(set(re.findall(r"Pid +(\d+)", result.stdout))) == 2
    assert re.findall(r"Rank +(\d)", result.stdout) == ["0", "1", "2", "3"]
    assert re.search(rf"% +{backend}/(?!none)\w+\n", result.stdout)


def test_alone_ignores_the_launcher():
    result = run(RUN, "-n 2", PERF, "barrier", "--devices=cpu:0", "--alone")
    assert result.returncode == 0, result.stderr
    assert re.findall(r"Rank +(\d)", result.stdout) == ["0", "0"]


def test_a_bad_flag_in_one_process_fails_its_peer():
    script = '"$0" barrier --devices cpu:0 -n $RANK; echo $?'  # No rank fails.
    result = run(RUN, "-n 2 sh -c", script, PERF)
    assert result.stdout == "1\n1\n"
    assert result.stderr.count("--iters") == 2
