#!/usr/bin/env python3
"""Object stores on loopback, with dummy keys, for tests and the benchmark.

Usage: servers.py minio|seaweedfs|fake_gcs|gcs_emulator COMMAND...
Runs the command beside that server, with PARDEV_TEST_URL set to a folder of it.
Exits with 77 if the server is not installed; scripts/test installs them.
"""

import contextlib
import ctypes
import dataclasses
import hashlib
import hmac
import http.client
import json
import os
import signal
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from fake_gcs import TOKEN, FakeGcs

INSTALLED = Path(__file__).resolve().parents[2] / "build/servers"
BUCKET = "bucket"
KEY = "dummy-access-key"
SECRET = "dummy-secret-key"


class NotInstalledError(Exception):
    pass


def program(path):
    if not (INSTALLED / path).exists():
        raise NotInstalledError(f"{INSTALLED / path} is not installed")
    return INSTALLED / path


def is_setting(name):
    """Whether the variable could lead a test to any other server or keys."""
    prefixes = ("AWS_", "GOOGLE_", "CLOUDSDK_", "STORAGE_", "PARDEV_IO_", "MINIO_")
    return name.startswith(prefixes) or name.lower().endswith("_proxy")


def clean_environment():
    return {name: value for name, value in os.environ.items() if not is_setting(name)}


def free_ports(count):
    with contextlib.ExitStack() as stack:
        sockets = [socket.create_server(("127.0.0.1", 0)) for _ in range(count)]
        return [stack.enter_context(s).getsockname()[1] for s in sockets]


@dataclasses.dataclass
class Server:
    scheme: str
    port: int
    lacks: str = ""  # What the conformance suite must not expect of it.
    fake: FakeGcs | None = None

    @property
    def url(self):
        return f"{self.scheme}://{BUCKET}"

    def environment(self, port=None):
        """Points both schemes at this server, or at a proxy's `port`."""
        endpoint = f"http://127.0.0.1:{port or self.port}"
        return {
            "AWS_ENDPOINT_URL": endpoint,
            "AWS_ACCESS_KEY_ID": KEY,
            "AWS_SECRET_ACCESS_KEY": SECRET,
            "STORAGE_EMULATOR_HOST": endpoint,
            "GOOGLE_OAUTH_ACCESS_TOKEN": TOKEN,
        }

    def request(self, method, path, query="", body=b""):
        """Returns the status and the body of a request that is signed for S3."""
        stamp = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
        digest = hashlib.sha256(body).hexdigest()
        headers = {
            "host": f"127.0.0.1:{self.port}",
            "x-amz-content-sha256": digest,
            "x-amz-date": stamp,
        }
        names = ";".join(headers)
        lines = [f"{name}:{value}" for name, value in headers.items()]
        canonical = "\n".join([method, path, query, *lines, "", names, digest])
        scope = f"{stamp[:8]}/us-east-1/s3/aws4_request"
        hashed = hashlib.sha256(canonical.encode()).hexdigest()
        key = f"AWS4{SECRET}".encode()
        for text in *scope.split("/"), f"AWS4-HMAC-SHA256\n{stamp}\n{scope}\n{hashed}":
            key = hmac.digest(key, text.encode(), "sha256")
        headers["authorization"] = (
            f"AWS4-HMAC-SHA256 Credential={KEY}/{scope}, SignedHeaders={names}, "
            f"Signature={key.hex()}"
        )
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=30)
        with contextlib.closing(connection):
            connection.request(method, path + (query and "?" + query), body, headers)
            response = connection.getresponse()
            return response.status, response.read()


@contextlib.contextmanager
def running(server, command, folder, ready, **variables):
    """Runs a server until the context, or this process, ends."""
    prctl, set_parent_death_signal = ctypes.CDLL(None).prctl, 1
    log = Path(folder, "log")
    with log.open("w") as output:
        process = subprocess.Popen(
            command,
            cwd=folder,
            env={**clean_environment(), "HOME": folder, **variables},
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=output,
            preexec_fn=lambda: prctl(set_parent_death_signal, signal.SIGKILL),
        )
    try:
        deadline = time.monotonic() + 120
        while True:
            with contextlib.suppress(OSError, http.client.HTTPException):
                if ready():
                    break
            if process.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"{command[0]} did not start:\n{log.read_text()}")
            time.sleep(0.05)
        yield server
    finally:
        process.kill()
        process.wait()


def has_bucket(server):
    server.request("PUT", f"/{BUCKET}")
    return server.request("PUT", f"/{BUCKET}/ready", body=b".")[0] == 200


def minio(folder):
    server = Server("s3", *free_ports(1))
    address = f"127.0.0.1:{server.port}"
    return running(
        server,
        [program("bin/minio"), "server", "--quiet", "--address", address, "data"],
        folder,
        lambda: has_bucket(server),
        MINIO_ROOT_USER=KEY,
        MINIO_ROOT_PASSWORD=SECRET,
        MINIO_BROWSER="off",
        MINIO_UPDATE="off",
        MINIO_CALLHOME_ENABLE="off",
        MINIO_CI_CD="1",  # Or it sets gigabytes aside.
    )


def seaweedfs(folder):
    identity = {
        "name": "tests",
        "credentials": [{"accessKey": KEY, "secretKey": SECRET}],
        "actions": ["Admin", "Read", "Write", "List"],
    }
    Path(folder, "s3.json").write_text(json.dumps({"identities": [identity]}))
    parts = ["s3", "master", "volume", "filer"]
    flags = [f"-{part}.port{kind}" for part in parts for kind in ("", ".grpc")]
    ports = free_ports(len(flags))
    server = Server("s3", ports[0], lacks="backslashes")
    command = [
        *(program("bin/weed"), "server", f"-dir={folder}", "-s3", "-s3.config=s3.json"),
        *("-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"),
        *("-master.volumeSizeLimitMB=1024", "-volume.max=50", "-s3.port.iceberg=0"),
        *("-master.peers=none", "-volume.minFreeSpace=100MiB"),
        *(f"-{part}.localSocket={folder}/{part}.sock" for part in ("s3", "filer")),
        *(f"{flag}={port}" for flag, port in zip(flags, ports, strict=True)),
    ]
    return running(server, command, folder, lambda: has_bucket(server))


def gcs_emulator(folder):
    server = Server("gs", *free_ports(1), lacks="preconditions")
    command = [
        *(program("venv/bin/gcp-storage-emulator"), "start", "--in-memory"),
        *("--host=127.0.0.1", f"--port={server.port}", f"--default-bucket={BUCKET}"),
    ]
    return running(server, command, folder, lambda: server.request("GET", "/"))


@contextlib.contextmanager
def fake_gcs(folder):
    with FakeGcs(BUCKET) as fake:
        yield Server("gs", fake.port, fake=fake)


@contextlib.contextmanager
def start(name):
    kinds = {f.__name__: f for f in (minio, seaweedfs, gcs_emulator, fake_gcs)}
    with tempfile.TemporaryDirectory() as folder, kinds[name](folder) as server:
        yield server


def main():
    if len(sys.argv) < 3:
        return __doc__
    try:
        with start(sys.argv[1]) as server:
            environment = {
                **clean_environment(),
                **server.environment(),
                "PARDEV_TEST_URL": f"{server.url}/tests",
                "PARDEV_TEST_LACKS": server.lacks,
            }
            return subprocess.call(sys.argv[2:], env=environment)
    except NotInstalledError as error:
        print(f"Skipped: {error}")
        return 77


if __name__ == "__main__":
    sys.exit(main())
