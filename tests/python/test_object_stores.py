"""S3 and GCS, on servers on loopback and through a proxy that injects faults.

PARDEV_TEST_SAVES sets how many saves are killed or spoilt on each store.
"""

import collections
import contextlib
import functools
import gzip
import itertools
import json
import os
import random
import re
import signal
import ssl
import subprocess
import sys
import threading
import time
import traceback
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import pardev

ROOT = Path(__file__).resolve().parents[2]
TRAIN = ROOT / "build/release/bin/pardev_train"
sys.path.insert(0, str(ROOT / "tests/io"))

import servers  # noqa: E402
from fault_proxy import FAULTS, FaultProxy  # noqa: E402
from loopback import Reply  # noqa: E402

SAVES = int(os.environ.get("PARDEV_TEST_SAVES", "14"))
SMALL, LARGE = 1000, 2_200_000  # In elements. The latter makes two parts.


@pytest.fixture(scope="module")
def minio():
    try:
        with servers.start("minio") as server:
            yield server
    except servers.NotInstalledError as error:
        pytest.skip(str(error))


@pytest.fixture(scope="module")
def fake_gcs():
    with servers.start("fake_gcs") as server:
        yield server


@pytest.fixture(params=["minio", "fake_gcs"])
def server(request):
    return request.getfixturevalue(request.param)


only_s3 = pytest.mark.parametrize("server", ["minio"], indirect=True)
only_gcs = pytest.mark.parametrize("server", ["fake_gcs"], indirect=True)


@pytest.fixture(autouse=True)
def proxy(server, monkeypatch, tmp_path):
    """All requests go through it, and no vendor's tool can be found."""
    for name in list(filter(servers.is_setting, os.environ)):
        monkeypatch.delenv(name)
    monkeypatch.setenv("PATH", str(tmp_path))
    with FaultProxy(server.port) as proxy:
        for name, value in server.environment(proxy.port).items():
            monkeypatch.setenv(name, value)
        yield proxy


@pytest.fixture
def url(server, tmp_path):
    return f"{server.url}/{tmp_path.name}-{time.time_ns()}/model.safetensors"


def state(number, size=SMALL):
    return {"w": np.arange(size, dtype=np.int32) + number, "n": np.int64(number)}


def stored(url):
    """The number of the state in the file, which must be whole."""
    arrays = pardev.load(url)
    assert np.array_equal(arrays["w"], state(arrays["n"], arrays["w"].size)["w"])
    return int(arrays["n"])


def has_data(request):
    return request.method == "PUT" and len(request.body) > 0


def is_download(request):
    return "Range" in request.headers


def commits(request):
    """Whether it is the last request of an upload."""
    span, _, total = request.headers.get("Content-Range", "").partition("/")
    if total:
        return span.endswith(f"-{int(total) - 1}") and len(request.body) < 6 << 20
    if request.method == "POST":
        return "uploadId=" in request.target
    return request.method == "PUT" and "partNumber=" not in request.target


def unfinished_uploads(server, url):
    key = url.split("/", 3)[3]
    if server.fake:
        sessions = server.fake.sessions.values()
        return sum(s.name == key and s.outcome is None for s in sessions)
    _, listing = server.request("GET", f"/{servers.BUCKET}", "uploads=")
    return listing.count(f"<Key>{key}</Key>".encode())


@pytest.mark.parametrize("size", [SMALL, LARGE])
def test_a_save_outlasts_each_fault_in_each_kind_of_request(
    proxy, url, monkeypatch, size
):
    file = pardev.Checkpoint(url)
    number = 0
    for fault in FAULTS:
        monkeypatch.setenv("PARDEV_IO_STALL_MS", "300" if fault == "stall" else "")
        for kind in has_data, commits, lambda request: request.method != "PUT":
            hit = proxy.inject(fault, kind)
            file.save(state(number := number + 1, size))
            assert hit
            assert stored(url) == number, fault


def test_a_load_outlasts_each_fault(proxy, url, monkeypatch):
    pardev.save(state(7, LARGE), url)
    for fault in "503", "reset", "stall", "short", "corrupt reply":
        monkeypatch.setenv("PARDEV_IO_STALL_MS", "300" if fault == "stall" else "")
        hit = proxy.inject(
            fault, lambda r: is_download(r) and "=0-" not in r.headers["Range"], 2
        )
        assert stored(url) == 7
        assert len(hit) == 2


def test_damage_is_an_error_and_is_not_cached(proxy, url, raises_error):
    for size in 1, LARGE:  # In the header, and in the data.
        pardev.save(state(7, size), url)
        proxy.inject("corrupt reply", is_download, times=1000)
        with raises_error("DATA_LOSS", "model.safetensors: corrupt"):
            pardev.load(url)
        proxy.inject(None)
        assert stored(url) == 7


def test_an_object_that_is_replaced_during_a_read_is_not_mixed(
    proxy, url, raises_error
):
    pardev.save(state(1, LARGE), url)
    once = threading.Lock()

    def replace(request):
        late = is_download(request) and "=0-" not in request.headers["Range"]
        if late and once.acquire(blocking=False):
            pardev.save(state(2, LARGE), url)

    proxy.choose = replace
    with raises_error("ABORTED", "changed while"):
        pardev.load(url)
    assert stored(url) == 2


@pytest.mark.parametrize("size", [SMALL, LARGE])
def test_a_job_that_is_overtaken_in_its_upload_fails(
    server, proxy, url, raises_error, size
):
    file = pardev.Checkpoint(url)
    for number in 2, 3:  # First on no object, and then on a version.
        file.exists()
        once = threading.Lock()

        def overtake(request, once=once, number=number):
            if commits(request) and once.acquire(blocking=False):
                pardev.save(state(number), url)

        proxy.choose = overtake
        with raises_error("ABORTED", "another job"):
            file.save(state(1, size))
        assert stored(url) == number
        assert unfinished_uploads(server, url) == 0


@only_s3
@pytest.mark.parametrize(
    ("status", "code"), [(200, "InternalError"), (409, "ConditionalRequestConflict")]
)
def test_completing_an_upload_may_fail_late(server, proxy, url, status, code):
    body = f"\n <Error><Code>{code}</Code></Error>".encode()
    hit = proxy.inject(Reply(status, body), commits)
    pardev.Checkpoint(url).save(state(1, LARGE))
    assert hit and stored(url) == 1
    assert unfinished_uploads(server, url) == 0


@only_s3
def test_follows_a_bucket_to_its_region(proxy, url):
    pardev.save(state(1), url)
    moved = Reply(301, headers={"x-amz-bucket-region": "eu-west-3"})
    proxy.inject(moved, lambda r: "/eu-west-3/" not in r.headers["Authorization"], 99)
    assert stored(url) == 1


@only_s3
def test_lists_page_by_page(proxy, url):
    folder, name = url.rsplit("/", 1)
    pardev.save(state(1), url)
    page = (
        b"<ListBucketResult><IsTruncated>true</IsTruncated>"
        b"<NextContinuationToken>a+/=</NextContinuationToken></ListBucketResult>"
    )
    prefix = folder.split("/", 3)[3]
    last = (
        "<ListBucketResult><IsTruncated>false</IsTruncated>"
        f"<Contents><Key>{prefix}/{name}</Key></Contents></ListBucketResult>"
    ).encode()
    proxy.choose = lambda r: (
        None
        if "list-type" not in r.target
        else Reply(200, last if "?continuation-token=a%2B%2F%3D&" in r.target else page)
    )
    assert stored(folder) == 1


@only_gcs
def test_a_key_is_sent_as_it_stands(server):
    key = "odd//./../a b"
    pardev.save(state(1), f"{server.url}/{key}")
    assert key in server.fake.objects and stored(f"{server.url}/{key}") == 1


# Makes each save that it is asked for in a process of its own.
SAVER = """
import os, sys, numpy as np, pardev
file = pardev.Checkpoint(sys.argv[1])
for line in sys.stdin:
    number, size = map(int, line.split())
    if (child := os.fork()) == 0:
        try:
            os.write(1, b"%d\\n" % os.getpid())
            sys.stdin.readline()
            file.exists()
            file.save({"w": np.arange(size, dtype="i4") + number, "n": number})
        except pardev.Error:
            os._exit(1)
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
"""


def test_saves_that_are_killed_or_spoilt_leave_the_old_or_the_new(proxy, url):
    def kill(child, delivered, request):
        with contextlib.suppress(IndexError):  # Another of its requests was first.
            victim = child.pop()
            if delivered:
                proxy.forward(request)
            os.kill(victim, signal.SIGKILL)
        return "reset"

    chance = random.Random(1)
    ways = [(None, False), (None, True), *((f, n) for f in FAULTS for n in (1, 99))]
    ways += [(None, False), (None, True)] * 3
    plans = list(itertools.product([commits, has_data], ways))
    pardev.save(state(0), url)
    outcomes, old = collections.Counter(), 0
    settings = {"PARDEV_IO_ATTEMPTS": "2", "PARDEV_IO_STALL_MS": "500"}
    with subprocess.Popen(
        [sys.executable, "-W", "ignore", "-c", SAVER, url],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        env=os.environ | settings,
    ) as saver:
        for number in range(1, SAVES + 1):
            kind, (fault, how) = plans[(number - 1) % len(plans)]
            print(number, chance.choice([SMALL, LARGE]), file=saver.stdin, flush=True)
            child = [int(saver.stdout.readline())]
            if fault is None:
                hit = proxy.inject(functools.partial(kill, child, how), kind, 99)
            else:
                hit = proxy.inject(fault, kind, how)
            print(file=saver.stdin, flush=True)
            status = int(saver.stdout.readline())
            proxy.inject(None)
            found = stored(url)
            assert hit and found in ([number] if status == 0 else [old, number])
            outcomes[status, "new" if found == number else "old"] += 1
            old = found
    print(outcomes)
    killed = -signal.SIGKILL
    assert {(0, "new"), (1, "old"), (killed, "old"), (killed, "new")} <= {*outcomes}


def test_gives_up_and_says_why(proxy, url, monkeypatch, raises_error):
    proxy.inject("503", times=1000)
    with raises_error("DEADLINE_EXCEEDED", "deadline"):
        pardev.load(url, timeout=0.2)
    monkeypatch.setenv("PARDEV_IO_ATTEMPTS", "2")
    with raises_error("UNAVAILABLE", r"HTTP 503 \(attempt 2 of 2\)"):
        pardev.load(url)
    monkeypatch.setenv("PARDEV_IO_ATTEMPTS", "many")
    with raises_error("INVALID_ARGUMENT", "PARDEV_IO_ATTEMPTS"):
        pardev.load(url)


def test_a_stalled_transfer_can_be_cancelled(proxy, url, raises_error, start_script):
    pardev.save(state(1), url)
    file = pardev.Checkpoint(url)
    file.exists()
    hit = proxy.inject("stall", has_data)
    file.save(state(2, LARGE), background=True)
    while not hit:
        time.sleep(0.01)
    file.cancel()
    with raises_error("CANCELLED"):
        file.wait()

    hit = proxy.inject("stall", is_download)
    process = start_script(f"pardev.load({url!r})")
    while not hit and process.poll() is None:
        time.sleep(0.01)
    process.send_signal(signal.SIGINT)
    assert process.wait(20) == -signal.SIGINT
    assert stored(url) == 1


@pytest.mark.parametrize("size", [SMALL, LARGE])
def test_an_error_shows_no_secret(server, proxy, url, monkeypatch, size):
    if size == SMALL:  # The server would refuse it, and so begin no upload.
        monkeypatch.setenv("AWS_SESSION_TOKEN", "dummy-session-token")
    secrets = ["dummy-", "session-"]

    def echo(request):
        secrets.extend(re.findall("uploadId=([^&]{8})", request.target))
        text = f"{request.target} {request.headers} {servers.SECRET}"
        if server.fake:
            text = text.replace(servers.SECRET, "")
            return Reply(403, json.dumps({"error": {"message": text}}).encode())
        xml = f"<Error><Code>Denied</Code><Message><![CDATA[{text}]]></Message></Error>"
        return Reply(403, xml.encode())

    for kind in lambda request: True, has_data, commits:
        proxy.choose = lambda request, kind=kind: (
            echo(request) if kind(request) else None
        )
        with pytest.raises(pardev.Error, match="HTTP 403") as caught:
            pardev.save(state(1, size), url)
        shown = "".join(traceback.format_exception(caught.value))
        assert "***" in shown
        assert not any(secret in shown for secret in secrets), shown


def test_wrong_keys_are_never_taken_for_no_checkpoint(url, monkeypatch):
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "wrong")
    monkeypatch.setenv("GOOGLE_OAUTH_ACCESS_TOKEN", "wrong")
    with pytest.raises(pardev.Error, match=r"SignatureDoesNotMatch|Invalid Cred"):
        pardev.Checkpoint(url).exists()


def test_asks_a_tool_for_keys_and_again_when_they_expire(
    proxy, url, monkeypatch, tmp_path, raises_error
):
    # Stand-ins, whose first answer has expired. Nothing else is on PATH.
    lines = {
        "aws": "echo AWS_ACCESS_KEY_ID=$key; echo AWS_SECRET_ACCESS_KEY="
        + servers.SECRET,
        "gcloud": "echo $token",
    }
    endpoint = os.environ["STORAGE_EMULATOR_HOST"]
    monkeypatch.setenv(
        "CLOUDSDK_API_ENDPOINT_OVERRIDES_STORAGE", f"{endpoint}/storage/v1/"
    )
    for name in (
        "AWS_ACCESS_KEY_ID",
        "AWS_SECRET_ACCESS_KEY",
        "GOOGLE_OAUTH_ACCESS_TOKEN",
    ):
        monkeypatch.delenv(name)
    monkeypatch.delenv("STORAGE_EMULATOR_HOST")
    with pytest.raises(pardev.Error, match=r"is unset, and `.*` cannot be run"):
        pardev.load(url)
    assert all("Authorization" not in headers for _, _, headers in proxy.requests)

    calls = tmp_path / "calls"
    monkeypatch.setenv("PATH", f"{tmp_path}/.")  # Forgets that there was no tool.
    for name, line in lines.items():
        (tmp_path / name).write_text(
            f"#!/bin/sh\nkey=old token=old\n"
            f"[ -e {calls} ] && key={servers.KEY} token={servers.TOKEN}\n"
            f'echo "$@" >>{calls}\n{line}\n'
        )
        (tmp_path / name).chmod(0o755)
    pardev.save(state(1, LARGE), url)
    assert stored(url) == 1
    assert len(calls.read_text().splitlines()) == 2


def test_verifies_tls(server, url, monkeypatch, tmp_path, raises_error):
    pem = tmp_path / "server.pem"
    subprocess.run(
        [
            *("/usr/bin/openssl", "req", "-x509", "-newkey", "ed25519", "-nodes"),
            *("-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"),
            *("-keyout", pem, "-out", pem),
        ],
        check=True,
        capture_output=True,
    )
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(pem)
    pardev.save(state(1, LARGE), url)
    with FaultProxy(server.port, tls) as secure:

        def load(host):
            for name in "AWS_ENDPOINT_URL", "STORAGE_EMULATOR_HOST":
                monkeypatch.setenv(name, f"https://{host}:{secure.port}")
            return stored(url)

        with raises_error("FAILED_PRECONDITION", "certificate"):
            load("127.0.0.1")
        monkeypatch.setenv("CURL_CA_BUNDLE", str(pem))
        with raises_error("FAILED_PRECONDITION", "certificate"):
            load("localhost")
        assert not secure.requests
        assert load("127.0.0.1") == 1


def test_many_small_tensors_take_few_requests(proxy, url):
    pardev.save({str(i): np.full(100, i) for i in range(1000)}, url)
    proxy.requests.clear()
    assert pardev.load(url)["999"][0] == 999
    assert len(proxy.requests) == 3  # Its version, its header and its data.


@pytest.fixture
def train(server, url):
    """Starts pardev_train on IDX files in the store, which another client put."""
    folder = url.rsplit("/", 1)[0]
    for part, count in ("train", 300), ("t10k", 50):
        labels = (np.arange(count) % 3).astype(np.uint8)
        files = {
            "images-idx3": np.eye(4, dtype=np.uint8)[labels, None],
            "labels-idx1": labels,
        }
        for name, array in files.items():
            header = np.array([0x800 + array.ndim, *array.shape], ">u4").tobytes()
            data = gzip.compress(header + array.tobytes())
            key = f"{folder.split('/', 3)[3]}/raw/{part}-{name}-ubyte.gz"
            if server.fake:
                server.fake.store(key, data, contentEncoding="gzip")
            else:
                assert server.request("PUT", f"/bucket/{key}", body=data)[0] == 200
    processes = []

    def start(*flags, launcher=()):
        command = [*launcher, TRAIN, "--json", "--hidden", "8", "--devices", "cpu:0"]
        command += ["--data", folder, "--checkpoint", url, *flags]
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
        processes.append(subprocess.Popen(command, text=True, **pipes))
        return processes[-1]

    yield start
    for process in processes:
        with process:
            process.kill()


def epochs_saved(url):
    file = pardev.Checkpoint(url)
    file.load()
    return int(file.metadata["pardev.epoch"])


def test_trains_and_resumes_on_other_processes(server, proxy, url, train, launch):
    output, errors = train("--epochs", "2", "--resume").communicate()
    assert len(output.splitlines()) == 2, errors
    assert sum("Range" in headers for _, _, headers in proxy.requests) == 4
    second = train("--epochs", "3", "--resume", launcher=launch("pardev_run", 2))
    output, errors = second.communicate()
    assert json.loads(output)["epoch"] == epochs_saved(url) == 3, errors
    assert unfinished_uploads(server, url) == 0


def test_training_does_not_start_again_on_a_403(proxy, url, train):
    assert train("--epochs", "2").wait() == 0
    looks = ("GET", "HEAD")
    proxy.inject(Reply(403), lambda r: r.method in looks and "model" in r.target, 99)
    process = train("--resume")
    output, errors = process.communicate()
    assert (process.returncode, output) == (1, "") and "HTTP 403" in errors
    proxy.inject(None)
    assert epochs_saved(url) == 2


def test_an_epochs_line_and_a_signal_wait_for_the_save(proxy, url, train):
    held, release = threading.Event(), threading.Event()

    def hold(request):
        if commits(request):
            held.set()
            release.wait()

    proxy.choose = hold
    process = train("--epochs", "1000000")
    assert held.wait(60)
    process.terminate()
    with pytest.raises(subprocess.TimeoutExpired) as early:
        process.communicate(timeout=0.3)
    assert not early.value.stdout  # No epoch has been saved yet.
    release.set()
    output, errors = process.communicate()
    assert process.returncode == 128 + signal.SIGTERM, errors
    assert len(output.splitlines()) == epochs_saved(url) > 0


def test_reads_what_another_client_wrote(server, url):
    data = safetensors.numpy.save({k: np.asarray(x) for k, x in state(5).items()})
    key = url.split("/", 3)[3]
    if server.fake:
        server.fake.store(key, data)
    else:
        server.request("PUT", f"/bucket/{key}", body=data)
    assert stored(url) == 5
