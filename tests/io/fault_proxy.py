"""A proxy on loopback that spoils the requests, or the replies, that a test picks."""

import contextlib
import http.client
import threading

from loopback import LoopbackServer, Reply

FAULTS = ["503", "reset", "stall", "short", "corrupt request", "lost reply"]


def flipped(data):
    middle = len(data) // 2
    return data[:middle] + bytes([data[middle] ^ 1]) + data[middle + 1 :]


class FaultProxy(LoopbackServer):
    """`choose` takes a Request, and returns None, a fault's name or a Reply.

    It may also return a function that does so.
    """

    def __init__(self, upstream, tls=None):
        super().__init__(self.relay, tls)
        self.upstream = upstream
        self.choose = lambda request: None
        self.requests = []  # Each one's method, target and headers.
        self.ended = threading.Event()

    def __exit__(self, *exception):
        self.ended.set()
        super().__exit__(*exception)

    def inject(self, fault, when=lambda request: True, times=1):
        """Spoils the next requests of a kind. Returns a list of those that it did."""
        hit = []
        lock = threading.Lock()

        def choose(request):
            with lock:
                if len(hit) < times and when(request):
                    hit.append(request.target)
                    return fault
                return None

        self.choose = choose
        return hit

    def forward(self, request):
        connection = http.client.HTTPConnection("127.0.0.1", self.upstream, timeout=60)
        with contextlib.closing(connection):
            connection.putrequest(
                request.method,
                request.target,
                skip_host=True,
                skip_accept_encoding=True,
            )
            for name, value in request.headers.items():
                connection.putheader(name, value)
            # A server may refuse before it has read the body.
            with contextlib.suppress(ConnectionError):
                connection.endheaders(request.body)
            response = connection.getresponse()
            headers = {name.lower(): value for name, value in response.getheaders()}
            for name in "transfer-encoding", "connection":
                headers.pop(name, None)
            return Reply(response.status, response.read(), headers)

    def relay(self, request):
        self.requests.append((request.method, request.target, request.headers))
        fault = self.choose(request)
        if callable(fault):
            fault = fault(request)
        if isinstance(fault, Reply):
            return fault
        if fault == "503":
            return Reply(503)
        if fault == "stall":
            self.ended.wait()
        if fault in ("reset", "stall"):
            return None
        if fault == "corrupt request" and request.method == "PUT" and request.body:
            request.body = flipped(request.body)
        reply = self.forward(request)
        if fault == "short":
            reply.sent = len(reply.body) // 2
        if fault == "corrupt reply":
            reply.body = flipped(reply.body)
        return None if fault == "lost reply" else reply
