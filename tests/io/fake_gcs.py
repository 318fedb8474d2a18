"""A strict fake of the parts of Cloud Storage's JSON API that pardev uses.

Unlike gcp-storage-emulator, it checks tokens, preconditions, checksums and chunk
sizes, keeps less of a chunk than it is sent, and lists two entries to a page.
"""

import base64
import ctypes
import dataclasses
import gzip
import itertools
import json
import re
import secrets
import threading
from urllib.parse import parse_qsl, unquote

from loopback import LoopbackServer, Reply

TOKEN = "dummy-oauth-token"
QUANTUM = 256 << 10
MOST_KEPT = 6 << 20


def crc32c(data):
    crc = ctypes.CDLL("libisal.so.2").crc32_iscsi(bytes(data), len(data), -1)
    return base64.b64encode((~crc & 0xFFFFFFFF).to_bytes(4, "big")).decode()


def error(status, message):
    return Reply(status, json.dumps({"error": {"message": message}}).encode())


@dataclasses.dataclass
class Session:
    name: str
    condition: str | None
    resource: dict
    data: bytearray = dataclasses.field(default_factory=bytearray)
    outcome: Reply | None = None


class FakeGcs(LoopbackServer):
    def __init__(self, bucket):
        super().__init__(self.respond)
        self.bucket = bucket
        self.objects = {}  # Each name's resource and bytes.
        self.sessions = {}
        self.generations = itertools.count(1_700_000_000_000_000)
        self.lock = threading.Lock()

    def store(self, name, data, **resource):
        resource |= {"name": name, "size": str(len(data)), "crc32c": crc32c(data)}
        resource["generation"] = str(next(self.generations))
        self.objects[name] = resource, bytes(data)
        return Reply(200, json.dumps(resource).encode())

    def holds(self, session):
        resource, _ = self.objects.get(session.name, ({"generation": "0"}, b""))
        return session.condition in (None, resource["generation"])

    def respond(self, request):
        path, _, text = request.target.partition("?")
        query = dict(parse_qsl(text))
        found = re.fullmatch(r"(/upload)?/storage/v1/b/([^/]+)/o(?:/([^/]+))?", path)
        with self.lock:
            if "upload_id" in query:
                return self.resume(request, query["upload_id"])
            if request.headers["Authorization"] != f"Bearer {TOKEN}":
                return error(401, "Invalid Credentials")
            if not found or found[2] != self.bucket:
                return error(404, "The specified bucket does not exist.")
            if found[1]:
                return self.begin(request, query)
            if not found[3]:
                return self.list(query)
            return self.access(request, unquote(found[3]), query)

    def access(self, request, name, query):
        resource, data = self.objects.get(name, (None, b""))
        if not resource or query.get("generation") not in (
            None,
            resource["generation"],
        ):
            return error(404, f"No such object: {self.bucket}/{name}")
        if request.method == "DELETE":
            del self.objects[name]
            return Reply(204)
        if query.get("alt") != "media":
            return Reply(200, json.dumps(resource).encode())
        headers = {"x-goog-generation": resource["generation"]}
        if resource.get("contentEncoding") == "gzip":
            if request.headers["Accept-Encoding"] != "gzip":
                return Reply(200, gzip.decompress(data), headers)
            headers["content-encoding"] = "gzip"
        first, last = map(int, request.headers["Range"][6:].split("-"))
        if first >= len(data):
            return error(416, "The requested range cannot be satisfied.")
        last = min(last, len(data) - 1)
        headers["content-range"] = f"bytes {first}-{last}/{len(data)}"
        return Reply(206, data[first : last + 1], headers)

    def list(self, query):
        prefix = query.get("prefix", "")
        entries = set()
        for name in self.objects:
            if name.startswith(prefix):
                head, mark, _ = name[len(prefix) :].partition(query["delimiter"])
                entries.add((prefix + head + mark, bool(mark)))
        after = base64.b64decode(query.get("pageToken", "")).decode()
        rest = sorted(entry for entry in entries if entry[0] > after)
        page = {
            "items": [self.objects[name][0] for name, folder in rest[:2] if not folder],
            "prefixes": [name for name, folder in rest[:2] if folder],
            "nextPageToken": rest[2:]
            and base64.b64encode(rest[1][0].encode()).decode(),
        }
        return Reply(200, json.dumps({k: v for k, v in page.items() if v}).encode())

    def begin(self, request, query):
        if (request.method, query["uploadType"]) != ("POST", "resumable"):
            return error(400, "Not a resumable upload.")
        resource = json.loads(request.body)
        session = Session(query["name"], query.get("ifGenerationMatch"), resource)
        if not self.holds(session):
            return error(412, "At least one of the pre-conditions did not hold.")
        name = "session-" + secrets.token_hex(8)
        self.sessions[name] = session
        url = f"http://{request.headers['Host']}{request.target}&upload_id={name}"
        return Reply(200, headers={"location": url})

    def resume(self, request, name):
        session = self.sessions.get(name)
        if session is None:
            return error(404, f"No such upload: {name}")
        if session.outcome is not None:
            return session.outcome
        if request.method == "DELETE":
            del self.sessions[name]
            return Reply(499)
        span = re.fullmatch(
            r"bytes (?:(\d+)-(\d+)|\*)/(\d+)", request.headers["Content-Range"]
        )
        first, size, total = int(span[1] or 0), len(request.body), int(span[3])
        if size != int(span[2] or -1) - first + 1 or (
            size and first != len(session.data)
        ):
            return error(400, "Invalid request. The Content-Range is wrong.")
        if first + size < total and size % QUANTUM:
            return error(400, "Invalid request. The chunk is not aligned.")
        session.data += request.body[:MOST_KEPT]
        if len(session.data) < total:
            held = len(session.data)
            return Reply(308, headers={"range": f"bytes=0-{held - 1}"} if held else {})
        data, session.data = session.data, bytearray()
        if session.resource.get("crc32c", crc32c(data)) != crc32c(data):
            session.outcome = error(400, "Provided CRC32C does not match.")
        elif not self.holds(session):
            session.outcome = error(412, "A pre-condition did not hold.")
        else:
            session.outcome = self.store(session.name, data, **session.resource)
        return session.outcome
