"""Times pardev's loads and saves on S3, beside other clients. `run` starts it.

Each figure is the median of interleaved rounds.
"""

import argparse
import contextlib
import ctypes
import multiprocessing
import os
import socket
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np

import pardev

MIB = 1 << 20
TENSOR = 16 * MIB
DELAY = 0.030
BYTES_PER_SECOND = 50e6
ENDPOINT = os.environ["AWS_ENDPOINT_URL"]
FOLDER = os.environ["PARDEV_TEST_URL"]


def medians(rounds: int, cases: dict[str, Callable[[], object]]) -> dict[str, float]:
    """In seconds, after a round to warm up. Freeing a result is not timed.

    Each case gets its memory from the system, as a program's one load does.
    """
    times: dict[str, list[float]] = {name: [] for name in cases}
    for _ in range(rounds + 1):
        for name, case in cases.items():
            began = time.perf_counter()
            result = case()
            times[name].append(time.perf_counter() - began)
            del result
            ctypes.CDLL(None).malloc_trim(0)
    return {name: statistics.median(values[1:]) for name, values in times.items()}


def peers(url: str, size: int) -> dict[str, Callable[[], object]]:
    """Each holds all of the file in memory. Only Run:ai's makes tensors of it."""
    os.environ.update(
        AWS_CONFIG_FILE=os.devnull,
        AWS_SHARED_CREDENTIALS_FILE=os.devnull,
        AWS_REGION="us-east-1",
        AWS_EC2_METADATA_DISABLED="true",
        RUNAI_STREAMER_MEMORY_LIMIT="-1",
        RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING="0",
    )
    import obstore
    import runai_model_streamer
    import tensorstore

    bucket, key = url.removeprefix("s3://").split("/", 1)
    store = obstore.store.S3Store(bucket, client_options={"allow_http": True})
    spec = {"driver": "s3", "bucket": bucket, "endpoint": ENDPOINT}
    kvstore = tensorstore.KvStore.open(spec | {"aws_region": "us-east-1"}).result()
    end = obstore.head(store, key)["size"]
    ranges = [(at, min(at + 8 * MIB, end)) for at in range(0, end, 8 * MIB)]
    pool = ThreadPoolExecutor(16)

    def whole(parts: list[Any]) -> list[Any]:
        assert sum(map(len, parts)) >= size
        return parts

    def obstore_range(part: tuple[int, int]) -> Any:
        return obstore.get_range(store, key, start=part[0], end=part[1])

    def tensorstore_ranges() -> object:
        reads = [kvstore.read(key, byte_range=slice(*part)) for part in ranges]
        return [read.result() for read in reads]

    def runai() -> object:
        with runai_model_streamer.SafetensorsStreamer() as streamer:
            streamer.stream_file(url)
            return whole([tensor for _, tensor in streamer.get_tensors()])

    return {
        "obstore, 16 ranges at once": lambda: whole([*pool.map(obstore_range, ranges)]),
        "obstore, one request": lambda: whole([obstore.get(store, key).bytes()]),
        "tensorstore, ranges": tensorstore_ranges,
        "Run:ai's streamer": runai,
    }


def slow_link(listener: socket.socket) -> None:
    """Delays each reply, and limits each connection's rate in each direction."""

    def pump(source: socket.socket, sink: socket.socket, asked: list[float]) -> None:
        is_reply = sink.getsockname() == listener.getsockname()
        out, into = os.pipe()
        due = 0.0
        with contextlib.suppress(OSError):
            while count := os.splice(source.fileno(), into, MIB):
                if not is_reply:
                    asked[0] = time.monotonic()
                earliest = asked[0] + DELAY if is_reply else 0
                due = max(due, earliest, time.monotonic() - 0.02)
                due += count / BYTES_PER_SECOND
                if (wait := due - time.monotonic()) > 0.005:
                    time.sleep(wait)
                while count:
                    count -= os.splice(out, sink.fileno(), count)
        with contextlib.suppress(OSError):
            sink.shutdown(socket.SHUT_RDWR)
        os.close(out)
        os.close(into)

    while True:
        near, _ = listener.accept()
        far = socket.create_connection(("127.0.0.1", int(ENDPOINT.rsplit(":")[-1])))
        asked = [0.0]
        for source, sink in (near, far), (far, near):
            sink.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            threading.Thread(target=pump, args=(source, sink, asked)).start()


@contextlib.contextmanager
def through_a_slow_link() -> Iterator[None]:
    with socket.create_server(("127.0.0.1", 0)) as listener:
        link = multiprocessing.get_context("fork").Process(
            None, slow_link, "", [listener]
        )
        link.start()
        os.environ["AWS_ENDPOINT_URL"] = f"http://127.0.0.1:{listener.getsockname()[1]}"
        try:
            yield
        finally:
            os.environ["AWS_ENDPOINT_URL"] = ENDPOINT
            link.kill()
            link.join()


def load_on_one_connection(url: str) -> object:
    os.environ["PARDEV_IO_CONNECTIONS"] = "1"
    try:
        return pardev.load(url)
    finally:
        del os.environ["PARDEV_IO_CONNECTIONS"]


def time_cancelling(url: str, arrays: dict[str, Any], rounds: int) -> None:
    loads, saves = [], []
    file = pardev.Checkpoint(f"{url}.cancelled")
    for _ in range(rounds):
        began = time.perf_counter()
        with contextlib.suppress(pardev.Error):
            pardev.load(url, timeout=0.2)
            sys.exit("the load ended before its deadline; raise --mib")
        loads.append(time.perf_counter() - began - 0.2)
        file.save(arrays, background=True)
        time.sleep(0.35)
        began = time.perf_counter()
        file.cancel()
        with contextlib.suppress(pardev.Error):
            file.wait()
            sys.exit("the save ended before it was cancelled; raise --mib")
        saves.append(time.perf_counter() - began)
    for name, times in ("a load, at its deadline", loads), ("a save", saves):
        median, most = 1e3 * statistics.median(times), 1e3 * max(times)
        print(f"Cancelling {name}: {median:.0f} ms, at most {most:.0f}")


def time_stall(arrays: dict[str, Any], rounds: int) -> None:
    file = pardev.Checkpoint(f"{FOLDER}/stall")
    copies = {name: x.copy() for name, x in arrays.items()}
    stalls, memcpys = [], []
    for _ in range(rounds + 1):
        began = time.perf_counter()
        for name, x in arrays.items():
            np.copyto(copies[name], x)
        memcpys.append(time.perf_counter() - began)
        began = time.perf_counter()
        file.save(arrays, background=True)
        stalls.append(time.perf_counter() - began)
        file.wait()
    memcpy = statistics.median(memcpys)
    print(
        f"Python's stall in a background save: "
        f"{statistics.median(stalls[1:]) / memcpy:.2f}x a memcpy of "
        f"{1e3 * memcpy:.0f} ms, and {stalls[0] / memcpy:.2f}x the first time"
    )


MEASURE_MEMORY = """
import pardev, sys
peak = lambda: int(open("/proc/self/status").read().split("HWM:")[1].split()[0]) << 10
before = peak()
size = sum(x.nbytes for x in pardev.load(sys.argv[1]).values())
print(f"Memory of a load: the tensors {(peak() - before - size) / 2**20:+.0f} MiB")
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--mib", type=int, default=1024)
    flags = parser.parse_args()
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]

    url, size = f"{FOLDER}/model.safetensors", flags.mib * MIB
    block = np.random.default_rng(0).integers(0, 256, TENSOR, np.uint8)
    arrays = {f"{i:03}": block + np.uint8(i % 256) for i in range(size // TENSOR)}
    pardev.save(arrays, url)
    assert all((x == arrays[name]).all() for name, x in pardev.load(url).items())
    os.sync()
    subprocess.run([sys.executable, "-c", MEASURE_MEMORY, url], check=True)

    with through_a_slow_link():
        cases: dict[str, Callable[[], object]] = {"16": lambda: pardev.load(url)}
        fast = medians(flags.rounds, cases)["16"]
        # The link sets this time, so one round will do.
        began = time.perf_counter()
        load_on_one_connection(url)
        slow = time.perf_counter() - began
        print(
            f"Loading over a slow link: {fast:.2f} s, {slow / fast:.1f}x one "
            f"connection, and {size / BYTES_PER_SECOND / fast:.1f}x its rate"
        )
        quarter = dict(list(arrays.items())[: max(len(arrays) // 4, 16)])
        time_cancelling(url, quarter, flags.rounds)

    cases = {"pardev": lambda: pardev.load(url), **peers(url, size)}
    times = medians(flags.rounds, cases)
    best = min(seconds for name, seconds in times.items() if name != "pardev")
    print(f"Loading {flags.mib} MiB on loopback:")
    for name, seconds in times.items():
        print(f"  {name:28} {seconds:6.2f} s  {seconds / best:5.2f}x the fastest peer")

    time_stall(quarter, flags.rounds)
    for mib in flags.mib // 8, flags.mib // 2:
        for mode in "save", "restore":
            program = "build/release/bin/pardev_checkpoint_bench"
            arguments = [mode, f"{FOLDER}/checkpoint", str(mib), str(flags.rounds)]
            subprocess.run([program, *arguments], check=True)


if __name__ == "__main__":
    main()
