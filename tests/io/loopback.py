"""An HTTP server on loopback, in a thread of this process."""

import dataclasses
import http.server
import socket
import struct
import threading
from email.message import Message


@dataclasses.dataclass
class Request:
    method: str
    target: str
    headers: Message
    body: bytes


@dataclasses.dataclass
class Reply:
    status: int
    body: bytes = b""
    headers: dict[str, str] = dataclasses.field(default_factory=dict)
    sent: int | None = None  # If set, the connection ends after so much body.


class _Handler(http.server.BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def serve(self):
        size = int(self.headers.get("Content-Length", 0))
        request = Request(self.command, self.path, self.headers, self.rfile.read(size))
        reply = self.server.answer(request) if len(request.body) == size else None
        self.close_connection = reply is None or reply.sent is not None
        if reply is None:
            reset = struct.pack("ii", 1, 0)
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, reset)
            self.connection.close()
            return
        self.send_response_only(reply.status)
        headers = {"content-length": len(reply.body), **reply.headers}
        for name, value in headers.items():
            self.send_header(name, value)
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(memoryview(reply.body)[: reply.sent])

    do_GET = do_HEAD = do_PUT = do_POST = do_DELETE = serve


class LoopbackServer(http.server.ThreadingHTTPServer):
    """Calls `answer`, which returns a Reply, or None to reset the connection."""

    request_queue_size = 128

    def __init__(self, answer, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.answer = answer
        self.port = self.server_address[1]
        if tls is not None:
            self.socket = tls.wrap_socket(self.socket, server_side=True)

    def server_bind(self):
        self.socket.bind(self.server_address)  # With no lookup of its name.
        self.server_address = self.socket.getsockname()

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *exception):
        self.shutdown()
        self.server_close()

    def finish_request(self, request, address):
        try:
            super().finish_request(request, address)
        except OSError:
            request.close()  # The client has gone, as tests make it do.
