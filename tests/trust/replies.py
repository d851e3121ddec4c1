"""A web host without sockets, whose replies to the lean transport are wrong in one way each."""

import asyncio
import itertools
import os
import re
import socket
from unittest import mock

import shardwise
from shardwise.concurrency import runtime
from shardwise.concurrency.tuning import Clock, Tuning
from shardwise.errors import ConflictError, ShardwiseError
from shardwise.store.contract import ObjectInfo
from shardwise.store.remote import HeldReply
from tests.traffic.helpers import raw
from tests.trust.virtual_time import VirtualLoop

VERSION = '"now"'
FAULTS = [
    *("cut", "stalled", "too-long", "longer-than-its-range", "chunked", "late", "doubled"),
    *("endless-head", "endless-line", "endless-body", "endless-error"),
    *("another-range", "another-version", "altered-head", "refusal"),
]
MOST_TAKEN = 100_000  # bytes of one reply: 64 KiB for its head, its body, and the last piece
PIECE = 16 << 10


class Wire(asyncio.Transport):
    """One connection. It delivers the pieces of its replies in order, until it is closed."""

    def __init__(self, host, protocol):
        self._host, self._protocol, self._pieces = host, protocol, iter(())
        self._is_closed = self._is_delivering = self.is_spoilt = False

    def is_closing(self):
        return self._is_closed

    def abort(self):
        self._is_closed = True

    def write(self, request):
        self._taken = 0
        self._pieces = itertools.chain(self._pieces, self._host.answer(request.decode(), self))
        if not self._is_delivering:
            self._is_delivering = True
            self._host.call_soon(self._deliver)

    def _deliver(self):
        """A piece is bytes, seconds to wait, or "end" to hang up."""
        if self._is_closed or (piece := next(self._pieces, None)) is None:
            self._is_delivering = False
            return
        self._host.call_later(piece if isinstance(piece, float) else 0, self._deliver)
        if piece == "end":
            self._protocol.eof_received()
        elif piece and isinstance(piece, bytes):
            self._taken += len(piece)
            if self._taken > MOST_TAKEN:
                self._is_closed = True
                raise AssertionError("it takes an endless reply")
            self._protocol.data_received(piece)


class Host(VirtualLoop):
    """Holds one object, since no client can tell a stray reply about another from the right one."""

    def __init__(self, dice):
        super().__init__()
        self.dice, self.data = dice, dice.randbytes(dice.choice([1, 70, 3000]))
        self.fault_rate, self.faults = dice.choice([0, 0.3, 0.7]), []

    async def getaddrinfo(self, *_, **__):
        return [(socket.AF_INET, 0, 0, "", ("127.0.0.1", 0))]

    async def create_connection(self, make, *_, **__):
        (protocol := make()).connection_made(wire := Wire(self, protocol))
        return wire, protocol

    def answer(self, request, wire):
        dice, span = self.dice, re.search(r"Range: bytes=(\d*)-(\d*)", request)
        if span:
            span = slice(int(span[1]), int(span[2]) + 1) if span[1] else slice(-int(span[2]), None)
        is_head, fault = request.startswith("HEAD"), None
        if not wire.is_spoilt and dice.random() < self.fault_rate:
            self.faults.append(fault := dice.choice(FAULTS))
            wire.is_spoilt = True
        for piece in self._pieces(fault, span, is_head, "If-Match" in request):
            if isinstance(piece, bytes) and len(piece) < PIECE:
                cuts = sorted(dice.choices(range(len(piece) + 1), k=dice.choice([0, 1, 4])))
                cuts = range(min(len(piece), 150)) if dice.random() < 0.03 else cuts
                yield from (piece[a:b] for a, b in itertools.pairwise([0, *cuts, None]))
            else:
                yield piece

    def _parts(self, span, data, version=VERSION):
        headers = {"ETag": version}
        if span:
            start, stop, _ = span.indices(len(data))
            headers["Content_Range"] = f"bytes {start}-{stop - 1}/{len(data)}"
        return 206 if span else 200, data[span or slice(None)], headers

    def _pieces(self, fault, span, is_head, is_pinned):
        def render(status, body, headers):
            return raw(status, body * (not is_head), **headers, Content_Length=len(body))

        dice, (status, body, headers) = self.dice, self._parts(span, self.data)
        right, junk = render(status, body, headers), dice.randbytes(dice.randint(1, 50))
        chunked = headers | {"Transfer_Encoding": "chunked"}
        chunk = b"%x\r\n%b\r\n" % (PIECE, bytes(PIECE))
        match fault:
            case "cut":
                return [right[: dice.randrange(len(right))], "end"]
            case "stalled":
                return [right[: dice.randrange(len(right))], 600.0]
            case "too-long":
                return [right + junk]
            case "longer-than-its-range" if span:
                return [render(status, junk + body, headers)]
            case "chunked":
                return [raw(status, b"%x\r\n%b\r\n0\r\n\r\n" % (len(body), body), **chunked)]
            case "late":
                return [dice.choice([0.1, 3.0, 40.0]), right]
            case "doubled" if not is_head:
                return dice.choice([[right * 2], [right, dice.choice([0.0, 0.01]), right]])
            case "endless-head":
                lines = (b"X-%d: %b\r\n" % (n, b"a" * PIECE) for n in itertools.count())
                return itertools.chain([b"HTTP/1.1 206 -\r\n"], lines)
            case "endless-line":
                return itertools.chain([b"HTTP/1.1 206 -\r\nX: "], itertools.repeat(b"a" * PIECE))
            case "endless-body":
                # Only a range says how long the body should be.
                huge = [headers | {"Content_Length": 2**40}] * bool(span)
                head = raw(status, **dice.choice([headers, chunked, *huge]))
                return itertools.chain([head], itertools.repeat(chunk))
            case "endless-error":
                head = raw(500, **dice.choice([{}, chunked, {"Content_Length": 2**40}]))
                return itertools.chain([head], itertools.repeat(chunk))
            case "another-range":
                start = dice.randrange(len(self.data))
                other = dice.choice([None, slice(start, start + len(body)), slice(start, None)])
                return [render(*self._parts(other, self.data))]
            case "another-version" if is_pinned:
                return [render(*self._parts(span, dice.randbytes(len(self.data)), '"then"'))]
            case "altered-head" if span:
                at = dice.randrange(right.index(b"\r\n\r\n"))
                return [right[:at] + junk[:1] + right[at + 1 :]]
            case "refusal":
                wait = dice.choice(["1", "soon", "\xff", "\xb2", "-1"])
                status = dice.choice([100, 204, 304, 400, 416, 429, 500, 503])
                return [render(status, junk, {"Retry_After": wait})]
        return [right]

    # The general path, which always answers rightly.

    async def read(self, key, start=0, stop=None, *, version=None):
        first = slice(start, stop).indices(len(self.data))[0]
        return HeldReply(await self.head(key), first, self.data[start:stop])

    async def head(self, key):
        return ObjectInfo(len(self.data), VERSION)


async def _read_once(store, host):
    dice, data = host.dice, host.data
    start, pin = dice.randrange(len(data)), dice.choice([None, VERSION])
    match dice.randrange(6):
        case 0:
            assert await store.head("k") == (len(data), VERSION)
        case 1:
            assert (await store.read_file("k", lambda size: None)).data == data
        case kind:
            span = (-1 - start, None) if kind == 2 else (start, start + dice.randint(1, 2000))
            reply = await store.read("k", *span, version=pin)
            assert await reply.read() == data[slice(*span)]
            assert reply.start == slice(*span).indices(len(data))[0]


async def _read_some(host):
    async def read_in_turn():
        for _ in range(3):
            try:
                await _read_once(store, host)
            except ShardwiseError as error:
                causes = {"altered-head", *["another-version"] * isinstance(error, ConflictError)}
                assert causes & {*host.faults} or "gave up" in str(error)

    own = runtime.Runtime(host, tuning=Tuning(cores=1), clock=Clock(host.time, host.time))
    own.random = host.dice
    runtime.in_this_context.set(own)
    store = shardwise.open_store("http://127.0.0.1")
    store.backend.read, store.backend.head = host.read, host.head
    try:
        await asyncio.gather(*(read_in_turn() for _ in range(host.dice.randint(1, 2))))
    finally:
        await own.aclose()
    stats = store.stats
    assert stats.lean_requests and not store.route().endpoint.limiter.used
    assert host.faults or not (stats.retries or stats.general_requests)
    return not (stats.retries or stats.general_requests)


def reply(dice):
    """The right bytes or an error, with little taken of an endless reply, and never a hang."""
    host, complaints = Host(dice), []
    host.set_exception_handler(lambda _, complaint: complaints.append(complaint))
    try:
        with mock.patch.dict(os.environ, no_proxy="*"):
            return host.run_until_complete(_read_some(host))
    finally:
        host.close()
        assert not complaints, complaints
