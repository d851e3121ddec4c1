"""A loopback server that is S3, GCS and a web host at once, logs requests and injects faults."""

import asyncio
import contextlib
import fnmatch
import itertools
import random
import re
import socket
import struct
import threading
from dataclasses import dataclass
from urllib.parse import parse_qsl, unquote

from tests.support.objects import GCS, S3, WEB, Answer, Objects, Request, error

ACCESS_KEY, SECRET_KEY = "testkey", "testsecret"
_used_ports = set()


@dataclass
class _Rule:
    fault: object
    method: str | None
    key: str
    times: float
    after: int


class Server(Objects):
    """A fault is one of:

    - an int: answer with that status; an `Answer`: answer exactly that
    - a float: wait that many seconds, then answer
    - "reset": drop the connection; "lost": perform the request, then drop it
    - "short": send half of the body, then hang up
    - bytes: send them as they are, and hang up if they say "Connection: close"
    - a function: call it with the request first; it may return another fault
    """

    def __init__(self, tls=None):
        super().__init__()
        self._tls = tls
        self.log = []
        self.probes = []
        """Requests that try out conditions on a scratch key. `log` and faults leave them out."""
        self.probe_fault = lambda request: None
        self.latency = 0.0
        self.in_flight = self.most_in_flight = 0
        self.before_body = None
        """If set, it is awaited with each request before that one's body is taken."""
        self._rules, self._streams, self._numbers = [], {}, itertools.count()
        self._socket = _fresh_socket()
        self.address = f"{'https' if tls else 'http'}://127.0.0.1:{self._socket.getsockname()[1]}"
        self._loop, self._stop = asyncio.new_event_loop(), asyncio.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def s3(self, path="data"):
        """`(url, storage_options)`, as are `gcs` and `http`. All three name the same objects."""
        return f"s3://{S3}/{path}", s3_options(self.address)

    def gcs(self, path="data"):
        return f"gs://{GCS}/{path}", {"base_url": self.address, "bearer_token": "dummy"}

    def http(self, path="data"):
        return f"{self.address}/{WEB}/{path}", None

    def inject(self, fault, *, method=None, key="*", times=1, after=0):
        """Let `after` matching requests pass, then hit `times` (None: all). `key` is a glob."""
        self._rules.append(_Rule(fault, method, key, times or float("inf"), after))

    def inject_randomly(
        self, seed, rate, faults=(503, 500, "reset", "short", "lost", 0.02), **where
    ):
        """Hit that share of the requests, which `method` and `key` may narrow."""
        dice = random.Random(seed)
        self.inject(
            lambda _: dice.choice(faults) if dice.random() < rate else None, times=None, **where
        )

    def clear_faults(self):
        self._rules = []

    def take_log(self):
        """The requests since the last call, in order of arrival."""
        log, self.log = self.log, []
        return log

    @property
    def open_connections(self):
        """Their numbers, as in `Request.connection`."""
        streams = self._streams.copy().items()
        return {
            n for n, (reader, writer) in streams if not (reader.at_eof() or writer.is_closing())
        }

    def send_unasked(self, data):
        for _, writer in [*self._streams.values()]:
            self._loop.call_soon_threadsafe(writer.write, data)

    def hang_up(self):
        for _, writer in [*self._streams.values()]:
            self._loop.call_soon_threadsafe(writer.close)

    def close(self):
        if self._thread.is_alive():
            self._loop.call_soon_threadsafe(self._stop.set)
            self._thread.join()

    def _run(self):
        with asyncio.Runner(loop_factory=lambda: self._loop) as runner:
            runner.run(self._serve())

    async def _serve(self):
        server = await asyncio.start_server(
            self._talk, sock=self._socket, backlog=1024, ssl=self._tls
        )
        await self._stop.wait()
        server.close()

    async def _talk(self, reader, writer):
        writer.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self._streams[number := next(self._numbers)] = reader, writer
        with contextlib.suppress(OSError, asyncio.IncompleteReadError, asyncio.CancelledError):
            while await self._exchange(reader, writer, number):
                pass
        del self._streams[number]
        writer.close()

    async def _exchange(self, reader, writer, number):
        """Answer one request, and say whether the connection lives on."""
        request = _parse(await reader.readuntil(b"\r\n\r\n"))
        request.connection = number
        if self.before_body:
            await self.before_body(request)
        body = await reader.readexactly(request.received)
        if request.key.endswith(".shardwise-partial"):
            self.probes.append(request)
            fault = self.probe_fault(request) or None
        else:
            fault = await self._admit(request)
        if isinstance(fault, bytes):
            writer.write(fault)
            return b"Connection: close" not in fault
        if fault != "reset":
            answer = error(fault) if isinstance(fault, int) else fault
            answer = answer if isinstance(answer, Answer) else self.answer(request, body)
            request.status = answer.status
        if fault in ("reset", "lost"):
            linger = struct.pack("ii", 1, 0)
            writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
            return False
        short = fault == "short" and request.method == "GET" and len(answer.body) > 0
        writer.write(self._render(request, answer, short))
        await writer.drain()
        return not short

    async def _admit(self, request):
        """Log it and let it wait. Returns its fault, if any."""
        self.log.append(request)
        self.in_flight += 1
        self.most_in_flight = max(self.most_in_flight, self.in_flight)
        try:
            fault = self._fault(request)
            if delay := self.latency + (fault if isinstance(fault, float) else 0):
                await asyncio.sleep(delay)
        finally:
            self.in_flight -= 1
        return fault

    def _fault(self, request):
        for rule in self._rules:
            matches = fnmatch.fnmatchcase(request.key, rule.key)
            if rule.times and matches and rule.method in (None, request.method):
                if rule.after:
                    rule.after -= 1
                    continue
                rule.times -= 1
                if fault := rule.fault(request) if callable(rule.fault) else rule.fault:
                    return fault
        return None

    def _render(self, request, answer, short):
        web, head = request.bucket == WEB, request.method == "HEAD"
        headers, body = dict(answer.headers), b"" if head else answer.body
        if web and self.chunked and not head:
            headers["Transfer-Encoding"] = "chunked"
            body = (b"%x\r\n%b\r\n" % (len(body), body) if body else b"") + b"0\r\n\r\n"
        elif "Transfer-Encoding" not in headers and not (
            web and head and (self.chunked or not self.length_on_head)
        ):
            headers.setdefault("Content-Length", len(answer.body))
        if answer.status < 300 and not head:
            request.sent = len(answer.body) // (2 if short else 1)
        lines = [f"HTTP/1.1 {answer.status} -", *(f"{k}: {v}" for k, v in headers.items()), "", ""]
        return "\r\n".join(lines).encode() + (body[: len(body) // 2] if short else body)


def s3_options(endpoint):
    return {
        "endpoint": endpoint,
        "region": "us-east-1",
        "access_key_id": ACCESS_KEY,
        "secret_access_key": SECRET_KEY,
    }


def _parse(head):
    first, *lines = head.decode().strip().split("\r\n")
    method, target, _ = first.split(" ")
    path, _, query = re.sub("^http://[^/]*", "", target).partition("?")  # as a proxy gets it
    bucket, _, key = unquote(path[1:]).partition("/")
    headers = {k.lower(): v.strip() for k, v in (line.split(":", 1) for line in lines)}
    query = dict(parse_qsl(query, keep_blank_values=True))
    length = int(headers.get("content-length", 0))
    return Request(method, bucket, key, query, headers, length, target=target)


def _fresh_socket():
    """On a port new to this process, which remembers what it has learned of each endpoint."""
    while True:
        sock = socket.create_server(("127.0.0.1", 0), backlog=1024)
        if (port := sock.getsockname()[1]) not in _used_ports:
            _used_ports.add(port)
            return sock
        sock.close()
