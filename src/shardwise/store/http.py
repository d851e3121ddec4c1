"""Reading from a web host, however little of RFC 9110 it keeps. Runs on the runtime's loop."""

import base64
import re
import urllib.request
from collections.abc import AsyncIterator, Mapping
from typing import Any
from urllib.parse import quote, unquote

import aiohttp
import numpy as np
from yarl import URL

from shardwise import runtime
from shardwise.errors import (
    InvalidArgumentError,
    NotListableError,
    ReadOnlyError,
    StoreError,
    ThrottledError,
    TransientError,
)
from shardwise.store.contract import Body, Buffer, Entry, ObjectInfo, Reply, Store
from shardwise.store.remote import (
    CONNECT_TIMEOUT,
    SILENCE_TIMEOUT,
    HeldReply,
    changed,
    check_options,
    empty_reply,
    is_on,
    missing,
    refusal,
)

_CONTENT_RANGE = re.compile(r"bytes[ =](\d{1,20})-(\d{1,20})/(?:(\d{1,20})|\*)")
_SUFFIX_REFUSALS = (400, 405, 416, 501)
_HEAD_REFUSALS = (400, 403, 405, 501)  # a signed URL may be good for GET alone
_TRUSTED = 1 << 30  # the longest body for which room is made on the host's word
_FAILURES = (aiohttp.ClientError, OSError)


class _Host:
    """What a process has learned about a host."""

    def __init__(self, origin: str) -> None:
        scheme, _, host = origin.partition("://")
        proxy = urllib.request.getproxies().get(scheme)
        self.proxy = None if not proxy or urllib.request.proxy_bypass(host) else proxy
        self.takes_suffixes = True


class HTTPStore(Store):
    writable = False

    def __init__(self, scheme: str, authority: str, query: str, options: Mapping[str, Any]) -> None:
        userinfo, _, host = authority.rpartition("@")
        try:
            self.url = str(URL(f"{scheme}://{host}").origin())
        except ValueError:
            raise InvalidArgumentError(f"{scheme}:// must be followed by a valid host") from None
        check_options(self.url, options, ("client_options", "forbidden_as_missing", "headers"))
        client_options = options.get("client_options", {})
        check_options(self.url, client_options, ("allow_http", "default_headers"))
        self._forbidden_as_missing = is_on(options.get("forbidden_as_missing"))
        # A signature covers the query as it was written, so what is escaped stays as it is.
        self._query = query and "?" + quote(query, safe="%/?:@!$&'()*+,;=[]")
        self._headers = {"Accept-Encoding": "identity"}
        if userinfo:
            pair = unquote(userinfo if ":" in userinfo else f"{userinfo}:")
            self._headers["Authorization"] = f"Basic {base64.b64encode(pair.encode()).decode()}"
        given = {**client_options.get("default_headers", {}), **options.get("headers", {})}
        for name, value in given.items():
            if not isinstance(value, str) or not f"{name}{value.strip()}".isprintable():
                raise InvalidArgumentError(f"{self.url}: header {name!r} must be one line of text")
            self._headers[name] = value.strip()

    def __repr__(self) -> str:
        return f"<HTTPStore {self.url}>"

    def _host(self) -> _Host:
        return runtime.current().shared((_Host, self.url), lambda: _Host(self.url))

    async def _request(
        self, method: str, key: str, span: str = "", version: str | None = None
    ) -> aiohttp.ClientResponse:
        headers = self._headers.copy()
        if span:
            headers["Range"] = f"bytes={span}"
        if version is not None:
            headers["If-Match"] = version
        url = URL(f"{self.url}/{quote(key, safe='/:@=,')}{self._query}", encoded=True)
        try:
            return await _session().request(method, url, headers=headers, proxy=self._host().proxy)
        except _FAILURES as error:
            raise _translate(error, self.locate(key)) from None

    def _check(self, response: aiohttp.ClientResponse, key: str, version: str | None) -> None:
        status = response.status
        if status in (200, 203, 206) and version in (None, _version(response)):
            return
        response.release()
        name = self.locate(key)
        if status in (200, 203, 206):
            raise changed(name)
        if status in (404, 410) or (status == 403 and self._forbidden_as_missing):
            raise missing(name, version is not None)
        error = refusal(name, status, "", reading=True)
        wait = response.headers.get("Retry-After", "")
        if isinstance(error, ThrottledError) and wait.isdecimal():
            error.retry_after = float(wait)
        raise error

    async def read(
        self, key: str, start: int = 0, stop: int | None = None, *, version: str | None = None
    ) -> Reply:
        if start < 0:
            return await self._read_suffix(key, -start, version)
        name = self.locate(key)
        if stop is not None and stop <= start:
            return empty_reply(name, await self._head(key, version), start, version)
        span = f"{start}-{stop - 1}" if stop is not None else f"{start}-" if start else ""
        response = await self._request("GET", key, span, version)
        if response.status == 416:
            response.release()
            info = await self._head(key, version)
            if info.size is None or info.size <= start:
                return empty_reply(name, info, start, version)
            # It grew meanwhile, or the host refuses a range that merely ends too late.
            span = f"{start}-{min(stop or info.size, info.size) - 1}"
            response = await self._request("GET", key, span, version)
        if response.status == 206 and _is_encoded(response):  # a part of a gzip stream is useless
            response.release()
            response = await self._request("GET", key, "", version)
        self._check(response, key, version)
        reply = _HTTPReply(response, name)
        if not reply.narrow(start, stop):
            raise StoreError(f"{name}: the host sent other bytes than those asked for")
        return reply

    async def _read_suffix(self, key: str, length: int, version: str | None) -> Reply:
        host = self._host()
        if host.takes_suffixes:
            response = await self._request("GET", key, f"-{length}", version)
            if response.status in _SUFFIX_REFUSALS or (
                response.status == 206 and _is_encoded(response)
            ):
                response.release()
            else:
                self._check(response, key, version)
                if reply := await _HTTPReply(response, self.locate(key)).tail(length):
                    return reply
        size = (await self._head(key, version)).size
        whole = await self.read(key, max(0, (size or 0) - length), version=version)
        if size and whole.info.size not in (size, None):
            whole.close()
            raise TransientError(f"{self.locate(key)}: changed while it was being read")
        if not size and isinstance(whole, _HTTPReply):  # it is the whole object
            whole = await whole.tail(length) or whole
        if whole.info.size != 0:  # any host may refuse a suffix of nothing
            host.takes_suffixes = False
        return whole

    async def head(self, key: str) -> ObjectInfo:
        return await self._head(key, None)

    async def _head(self, key: str, version: str | None) -> ObjectInfo:
        response = await self._request("HEAD", key, "", version)
        response.release()
        if response.status not in _HEAD_REFUSALS:
            self._check(response, key, version)
            # Hosts that do not know the length may also say 0.
            if response.content_length and not _is_encoded(response):
                return ObjectInfo(response.content_length, _version(response))
        response = await self._request("GET", key, "0-0", version)
        if response.status == 416:
            response.release()
            response = await self._request("GET", key, "", version)
        self._check(response, key, version)
        reply = _HTTPReply(response, self.locate(key))
        reply.close()
        return reply.info

    async def write(
        self, key: str, body: Body, *, if_absent: bool = False, version: str | None = None
    ) -> str | None:
        raise ReadOnlyError(f"{self.locate(key)}: a web host can only be read")

    async def delete(self, key: str) -> None:
        raise ReadOnlyError(f"{self.locate(key)}: a web host can only be read")

    def list(self, prefix: str = "", *, recursive: bool = True) -> AsyncIterator[Entry]:
        raise NotListableError(f"{self.locate(prefix)}: a web host cannot list its keys")


class _HTTPReply(Reply):
    """A body that may hold more than was asked for. The rest is dropped as it comes."""

    def __init__(self, response: aiohttp.ClientResponse, name: str) -> None:
        self._response, self._name = response, name
        size = response.content_length
        self._sent_start, self._sent_stop = 0, size
        if response.status == 206:
            if not (span := _CONTENT_RANGE.fullmatch(response.headers.get("Content-Range", ""))):
                response.release()
                raise StoreError(f"{name}: the host sent a part without a valid Content-Range")
            self._sent_start, self._sent_stop = int(span[1]), int(span[2]) + 1
            size = int(span[3]) if span[3] else None
        if _is_encoded(response):
            size = self._sent_stop = None
        self.info = ObjectInfo(size, _version(response))
        self.start, self._stop = self._sent_start, self._sent_stop

    def narrow(self, start: int, stop: int | None) -> bool:
        """Keep just that range. False, and closed, if the body does not hold it."""
        end = self._sent_stop if self.info.size is None else self.info.size
        if end is not None:
            start, stop = min(start, end), end if stop is None else min(stop, end)
        if start < self._sent_start or (self._sent_stop and stop and stop > self._sent_stop):
            self.close()
            return False
        self.start, self._stop = start, stop
        return True

    async def tail(self, length: int) -> Reply | None:
        """The object's last bytes; None if the body does not hold them."""
        if (size := self.info.size or self._sent_stop) is not None:
            self.info = self.info._replace(size=size)
            return self if self.narrow(max(0, size - length), size) else None
        kept, size = bytearray(), 0
        async for piece in self.stream():
            size += len(piece)
            kept += piece
            del kept[:-length]
        return HeldReply(self.info._replace(size=size), size - len(kept), kept)

    async def read(self) -> Buffer:
        if self._sent_stop is None or self._stop is None or self._stop - self.start > _TRUSTED:
            grown = bytearray()  # in place, where joining pieces would hold the body twice
            async for piece in self.stream():
                grown += piece
            return grown
        body: Buffer = b""
        at, length = 0, self._stop - self.start
        async for piece in self.stream():
            if len(piece) == length:
                body = piece
            elif isinstance(body := body or np.empty(length, np.uint8).data, memoryview):
                body[at : (at := at + len(piece))] = piece
        return body

    async def stream(self) -> AsyncIterator[Buffer]:
        at, stop = self._sent_start, self._stop
        try:
            while stop is None or at < stop:
                # Unlike `readany`, this does not copy what has come into one piece.
                piece, chunk_ended = await self._response.content.readchunk()
                if not piece and not chunk_ended:
                    break
                first, at = at, at + len(piece)
                if piece and at > self.start:
                    yield memoryview(piece)[max(0, self.start - first) : stop and stop - first]
        except _FAILURES as error:
            raise _translate(error, self._name) from None
        finally:
            self.close()
        if self._sent_stop is not None and stop is not None and at < stop:
            raise TransientError(f"{self._name}: the body was cut short")

    def close(self) -> None:
        self._response.release()  # keeps the connection only if the body has all come


async def header_of(url: str, name: str) -> str:
    """A header of the reply to an anonymous HEAD, whatever its status; "" if there is none."""
    origin = str(URL(url).origin())
    try:
        async with _session().head(url, proxy=_Host(origin).proxy) as response:
            return response.headers.get(name, "")
    except _FAILURES as error:
        raise _translate(error, origin) from None


def _session() -> aiohttp.ClientSession:
    return runtime.current().shared(aiohttp.ClientSession, _open_session)


def _open_session() -> aiohttp.ClientSession:
    session = aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),  # the traffic layer sets the limit
        cookie_jar=aiohttp.DummyCookieJar(),
        read_bufsize=1 << 20,
        timeout=aiohttp.ClientTimeout(sock_connect=CONNECT_TIMEOUT, sock_read=SILENCE_TIMEOUT),
    )
    session._retry_connection = False  # aiohttp has no public switch for its one silent retry
    runtime.current().on_close(session.close)
    return session


def _version(response: aiohttp.ClientResponse) -> str | None:
    """Only a strong ETag promises equal bytes (RFC 9110, 8.8.1)."""
    etag = response.headers.get("ETag", "")
    return etag if etag.startswith('"') else None


def _is_encoded(response: aiohttp.ClientResponse) -> bool:
    return response.headers.get("Content-Encoding", "").lower() in ("gzip", "deflate", "br", "zstd")


def _translate(error: Exception, name: str) -> StoreError:
    # Most of aiohttp's messages hold the URL, query and all.
    cause = error if isinstance(error, aiohttp.ClientConnectorError) else type(error).__name__
    lasting = (aiohttp.ClientSSLError, aiohttp.TooManyRedirects, aiohttp.RedirectClientError)
    return (StoreError if isinstance(error, lasting) else TransientError)(f"{name}: {cause}")
