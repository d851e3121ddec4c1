"""One keep-alive HTTP/1.1 connection, which carries one exchange at a time."""

import asyncio
from collections.abc import Callable
from typing import Protocol

import httptools

from shardwise.store.contract import Buffer

LONGEST_HEAD = 64 << 10  # bytes, of the headers and of a body whose length is not to be trusted

Headers = dict[bytes, bytes]
"""By lower-case name."""


class Exchange(Protocol):
    """A request, and what to do with its reply. After any call but `on_headers`, it has ended."""

    request: bytes
    is_head: bool

    def on_sent(self, hang_up: Callable[[], None]) -> None: ...

    def on_headers(self, status: int, headers: Headers) -> int | None:
        """The most bytes of body to take; or None, to hang up."""

    def on_done(self) -> None:
        """The connection is free for others, so must no longer be hung up."""

    def on_body(self, body: Buffer) -> None: ...

    def on_malformed(self) -> None: ...

    def on_lost(self, cause: str) -> None: ...


class Owner(Protocol):
    def on_data(self, connection: "Connection") -> None: ...

    def on_idle(self, connection: "Connection") -> None: ...

    def on_closed(self, connection: "Connection") -> None: ...


class _Message:
    """Collects what the parser finds. All decisions wait until the parser has returned."""

    def __init__(self) -> None:
        self.headers: Headers = {}
        self.pieces: list[bytes] = []
        self.on_header, self.on_body = self.headers.__setitem__, self.pieces.append
        self.begun, self.has_headers, self.is_complete, self.keeps_alive = 0, False, False, False
        self.parser = httptools.HttpResponseParser(self)

    def on_message_begin(self) -> None:
        self.begun += 1

    def on_headers_complete(self) -> None:
        self.has_headers, self.keeps_alive = True, self.parser.should_keep_alive()

    def on_message_complete(self) -> None:
        self.is_complete = True

    def reset(self) -> None:
        self.headers.clear()
        self.pieces.clear()
        self.begun, self.has_headers, self.is_complete = 0, False, False


class Connection(asyncio.Protocol):
    """It is used again only after a reply that ended exactly where it said it would."""

    _transport: asyncio.Transport

    def __init__(self, owner: Owner) -> None:
        self._owner, self._message = owner, _Message()
        self.exchange: Exchange | None = None
        self.silent_ticks = 0
        """Counted up by the pool's one timer, and cleared by any sign of life."""
        self._received, self._allowed, self._is_judged = 0, LONGEST_HEAD, False
        self.is_closed = False
        self._unread: bytes | None = None

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = transport  # type: ignore[assignment]

    def send(self, exchange: Exchange) -> None:
        self.exchange, self.silent_ticks = exchange, 0
        self._received, self._allowed, self._is_judged = 0, LONGEST_HEAD, False
        exchange.on_sent(self.close)
        if self._unread is not None:  # it came before the request, so is no answer to it
            self.fail("the connection was out of step")
        elif not self._transport.is_closing():  # else `connection_lost` is about to be called
            self._transport.write(exchange.request)

    def data_received(self, data: bytes) -> None:
        if self._unread is None:
            self._unread = data
            self._owner.on_data(self)
        else:
            self.read_on()
            self._parse(data)

    def read_on(self) -> None:
        """Handles what has come. Its owner calls this for all its connections in a row."""
        data, self._unread = self._unread, None
        if data is not None:
            self._parse(data)

    def _parse(self, data: bytes) -> None:
        if (exchange := self.exchange) is None:  # nobody asked, so the stream is out of step
            return self.close()
        message, self.silent_ticks = self._message, 0
        self._received += len(data)
        try:
            message.parser.feed_data(data)
        except (httptools.HttpParserError, httptools.HttpParserUpgrade):
            return self._give_up(exchange)
        if message.begun > 1 or (exchange.is_head and message.pieces):
            return self._give_up(exchange)
        if message.has_headers and not self._is_judged:
            self._is_judged = True
            headers = {name.lower(): value for name, value in message.headers.items()}
            if (most := exchange.on_headers(message.parser.get_status_code(), headers)) is None:
                return self.close()
            self._allowed += most
        if self._received > self._allowed:
            self._give_up(exchange)
        elif message.is_complete or (exchange.is_head and message.has_headers):
            self._finish(exchange, message)

    def _finish(self, exchange: Exchange, message: _Message) -> None:
        body, self.exchange = b"".join(message.pieces), None
        exchange.on_done()
        if exchange.is_head:  # the parser still waits for a body
            self._message = _Message()
        else:
            message.reset()
        if message.keeps_alive:
            self._owner.on_idle(self)  # first, so that the request which follows finds it
        else:
            self.close()
        exchange.on_body(body)

    def _give_up(self, exchange: Exchange) -> None:
        self.close()
        exchange.on_malformed()

    def close(self) -> None:
        """Hangs up. An exchange under way is not told."""
        if not self.is_closed:
            self.is_closed, self.exchange = True, None
            self._message.reset()
            self._transport.abort()
            self._owner.on_closed(self)

    def fail(self, cause: str) -> None:
        """Hangs up, and tells the exchange under way."""
        exchange = self.exchange
        self.close()
        if exchange:
            exchange.on_lost(cause)

    def eof_received(self) -> None:
        self.connection_lost(None)

    def connection_lost(self, error: Exception | None) -> None:
        self.read_on()
        self.fail("the body was cut short" if self._is_judged else "the connection was closed")
