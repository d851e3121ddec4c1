"""Reading from a web host, even one that breaks RFC 9110. Runs on the runtime's loop."""

import base64
import contextlib
import functools
import hashlib
import logging
import re
import secrets
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Mapping
from typing import Any
from urllib.parse import quote, unquote

import aiohttp
import numpy as np
from yarl import URL

from shardwise.concurrency import runtime
from shardwise.errors import (
    ConflictError,
    InvalidArgumentError,
    NotFoundError,
    NotListableError,
    ReadOnlyError,
    StoreError,
    ThrottledError,
    TransientError,
)
from shardwise.store import denials, environment
from shardwise.store.contract import (
    UNSETTLED,
    Body,
    Buffer,
    Entry,
    ExplainedDenialError,
    ObjectInfo,
    Reply,
)
from shardwise.store.direct import DirectStore, Target, if_match
from shardwise.store.features import DeclaringStore, Features
from shardwise.store.http import web
from shardwise.store.remote import (
    HeldReply,
    changed,
    check_options,
    empty_reply,
    is_on,
    missing,
    refusal,
    seconds_to_wait,
    timestamp,
)
from shardwise.store.sharing import ClientRef
from shardwise.store.suffixes import WORTH_A_REQUEST, read_tail_of

_CONTENT_RANGE = re.compile(r"bytes[ =](\d{1,20})-(\d{1,20})/(?:(\d{1,20})|\*)")
_SUFFIX_REFUSALS = (400, 405, 416, 501)
# A signed URL may be good for GET alone, and only the reply to a GET can say why it was denied.
_HEAD_REFUSALS = (400, 401, 403, 405, 501)
_PREALLOCATED = 1 << 30  # the most bytes to allocate just because Content-Length says so
_LONGEST_ERROR_BODY = 16 << 10


class _Host:
    """What a process has learned about a host."""

    def __init__(self) -> None:
        self.takes_suffixes = self.takes_open_ends = True
        self.outdated: set[tuple[str, str | None]] = set()
        """Keys, and versions of them that the host has called out of date."""
        self.has_replicas = False
        self.suffix_failures = 0
        """Answers of 500 in a row. Some hosts give that to every suffix range."""


class HTTPStore(DeclaringStore, DirectStore):
    writable, may_fail_suffixes = False, True

    def __init__(self, scheme: str, authority: str, query: str, options: Mapping[str, Any]) -> None:
        userinfo, _, host = authority.rpartition("@")
        try:
            self.url = str(URL(f"{scheme}://{host}").origin())
        except ValueError:
            raise InvalidArgumentError(f"{scheme}:// must be followed by a valid host") from None
        check_options(self.url, options, ("client_options", "forbidden_as_missing", "headers"))
        client_options = options.get("client_options", {})
        check_options(self.url, client_options, ("allow_http", "default_headers"))
        if scheme == "http" and not is_on(client_options.get("allow_http", True)):
            raise InvalidArgumentError(f"{self.url}: allow_http is off")
        self._forbidden_as_missing = is_on(options.get("forbidden_as_missing"))
        self._query = query and "?" + web.escape(query)
        self._headers: dict[str, str] = {}
        if userinfo:
            pair = unquote(userinfo if ":" in userinfo else f"{userinfo}:")
            self._headers["Authorization"] = f"Basic {base64.b64encode(pair.encode()).decode()}"
        given = {**client_options.get("default_headers", {}), **options.get("headers", {})}
        for name, value in given.items():
            if not isinstance(value, str) or not f"{name}{value.strip()}".isprintable():
                raise InvalidArgumentError(f"{self.url}: header {name!r} must be one line of text")
            self._headers[str(name).title()] = value.strip()
        self._note_environment()

    def _note_environment(self) -> None:
        # Stores share cookies and proxies only if they also share what decides them.
        given = (self.url, self._query, *self._headers.items())
        identity = repr((given, environment.snapshot()))
        self._session = ClientRef(web.HttpSession, identity, self.url, self._headers)

    def features(self) -> Features:
        # A host may answer by query or by header, so those count; but they may be secret.
        given = self.url, self._query, sorted(self._headers.items()), self._forbidden_as_missing
        address = hashlib.blake2s(repr(given).encode()).hexdigest()
        return Features(address, address, direct=self)

    def _url_of(self, key: str) -> str:
        return f"{self.url}/{quote(key, safe='/:@=,')}{self._query}"

    def plain_address(self, key: str) -> tuple[str, dict[str, str]]:
        """A folder's URL and the headers for it, for another client."""
        if self._query:
            raise InvalidArgumentError(f"{self.locate(key)}: this cannot be read with a query")
        return self._url_of(key), self._headers

    def target(self, method: str, key: str) -> Target | str:
        if self._forbidden_as_missing:
            return "the option forbidden_as_missing is set"
        return self._session.get().target(method, self._url_of(key))

    def condition(self, version: str) -> bytes:
        return if_match(etag) if (etag := _to_match(version)) else b""

    def version_in(
        self, key: str, headers: Mapping[bytes, bytes], size: int, pinned: str | None
    ) -> str | None:
        names = b"etag", b"last-modified", b"date"
        stated = (headers.get(name, b"").decode(errors="surrogateescape") for name in names)
        version = _version_of(*stated, size=size, pin=pinned)
        if pinned in (None, version):
            self._watch_for_replicas(key, version)
        return version

    def changed(self, key: str, version: str) -> ConflictError:
        if len(outdated := self._host().outdated) > 1000:
            outdated.clear()
        outdated.add((key, version))
        return changed(self.locate(key))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_session": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._note_environment()

    def __repr__(self) -> str:
        return f"<HTTPStore {self.url}>"

    def _host(self) -> _Host:
        return runtime.current().shared((_Host, self.url), _Host)

    async def _request(
        self, method: str, key: str, span: str = "", version: str | None = None
    ) -> aiohttp.ClientResponse:
        headers = {**web.COMMON_HEADERS}
        if span:
            headers["Range"] = f"bytes={span}"
        if version and (etag := _to_match(version)):
            headers["If-Match"] = etag
        url = URL(self._url_of(key), encoded=True)
        return await self._session.get().request(method, url, headers, self.locate(key))

    async def _check(self, response: aiohttp.ClientResponse, key: str, version: str | None) -> None:
        status, name = response.status, self.locate(key)
        if status in (200, 203, 206) and version in (None, _version(response, version)):
            self._watch_for_replicas(key, _version(response))
            return
        try:
            cause = await _stated_cause(response, name) if status >= 400 else ""
        finally:
            response.release()
        if ours := denials.error_for_code(name, status, cause):
            raise ours
        if cause and status in (401, 403):
            raise ExplainedDenialError(f"{name}: HTTP {status} {cause}")
        if status in (200, 203, 206, 412) and version is not None:
            raise self.changed(key, version)
        if status in (404, 410) or (status == 403 and self._forbidden_as_missing):
            raise missing(name, version is not None)
        advice = "; a service's token goes in --token-file, or in the storage option 'headers'"
        error = refusal(name, status, cause, reading=True, advice=advice * (status == 401))
        if status == 409:  # nothing was being written, so it is no race
            error = StoreError(*error.args)
        if isinstance(error, ThrottledError):
            error.retry_after = seconds_to_wait(response.headers.get("Retry-After", ""))
        raise error

    def _watch_for_replicas(self, key: str, version: str | None) -> None:
        host = self._host()
        if (key, version) in host.outdated and not host.has_replicas:
            host.has_replicas = True
            logging.getLogger("shardwise").warning(
                "%s: its ETag changed and came back, as when the replicas behind a host each have "
                "their own. Reads stay right, but may fetch whole shards; have the servers agree "
                "on ETags, or send none",
                self.locate(key),
            )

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
        await self._check(response, key, version)
        reply = self._reply(response, key, version)
        if not reply.narrow(start, stop):
            raise StoreError(f"{name}: the host sent other bytes than those asked for")
        return reply

    def _reply(self, response: aiohttp.ClientResponse, key: str, pin: str | None) -> "_HTTPReply":
        read = functools.partial(self.read, key)
        return _HTTPReply(response, self.locate(key), _version(response, pin), read)

    async def _read_suffix(self, key: str, length: int, version: str | None) -> Reply:
        host, size = self._host(), None
        if host.takes_suffixes:
            response = await self._request("GET", key, f"-{length}", version)
            host.suffix_failures = host.suffix_failures + 1 if response.status == 500 else 0
            is_refused = response.status in _SUFFIX_REFUSALS or host.suffix_failures >= 3
            if is_refused or (response.status == 206 and _is_encoded(response)):
                response.release()
            else:
                await self._check(response, key, version)
                sent = self._reply(response, key, version)
                if response.status != 206 and (sent.info.size or 0) > length + WORTH_A_REQUEST:
                    sent.close()  # Azure honours only a range that names both of its ends
                    size, host.takes_open_ends = sent.info.size, False
                elif reply := await sent.tail(length):
                    return reply
        read = functools.partial(self.read, key, version=version)
        if size := size or (await self._head(key, version)).size:
            whole = await read_tail_of(self.locate(key), read, length, size, host.takes_open_ends)
        elif isinstance(whole := await read(), _HTTPReply):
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
            await self._check(response, key, version)
            # Hosts that do not know the length may also say 0.
            if response.content_length and not _is_encoded(response):
                return ObjectInfo(response.content_length, _version(response, version))
        response = await self._request("GET", key, "0-0", version)
        if response.status == 416:
            response.release()
            response = await self._request("GET", key, "", version)
        await self._check(response, key, version)
        reply = self._reply(response, key, version)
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
    """A body that may hold more than was asked for, which is dropped, or less, which is fetched."""

    def __init__(
        self,
        response: aiohttp.ClientResponse,
        name: str,
        version: str | None,
        read: Callable[..., Awaitable[Reply]],
    ) -> None:
        self._response, self._name, self._read = response, name, read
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
        self.info = ObjectInfo(size, version)
        self.modified = timestamp(response.headers.get("Last-Modified", ""))
        self.start, self._stop = self._sent_start, self._sent_stop

    def narrow(self, start: int, stop: int | None) -> bool:
        """Keep just that range. False, and closed, if the body does not hold its start."""
        end = self._sent_stop if self.info.size is None else self.info.size
        if end is not None:
            start, stop = min(start, end), end if stop is None else min(stop, end)
        if start < self._sent_start or (
            self._sent_stop and stop and stop > self._sent_stop <= start
        ):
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
        if self._sent_stop is None or self._stop is None or self._stop - self.start > _PREALLOCATED:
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
        reply = self
        while True:
            async with contextlib.aclosing(reply.as_sent()) as pieces:
                async for piece in pieces:
                    yield piece
            if reply.end is None or reply.end == self._stop:
                return
            try:
                rest = await self._read(reply.end, self._stop, version=self.info.version)
            except (ConflictError, NotFoundError):
                rest = None
            if not isinstance(rest, _HTTPReply) or rest.info != self.info:
                raise TransientError(f"{self._name}: changed while it was being read")
            reply = rest

    @property
    def end(self) -> int | None:
        """Where in the object the part that was sent and is wanted ends, if that is known."""
        return self._sent_stop and min(self._sent_stop, self._stop or 0)

    async def as_sent(self) -> AsyncGenerator[Buffer, None]:
        at, stop = self._sent_start, self.end or self._stop
        try:
            while stop is None or at < stop:
                # Unlike `readany`, this does not copy what has come into one piece.
                piece, chunk_ended = await self._response.content.readchunk()
                if not piece and not chunk_ended:
                    break
                first, at = at, at + len(piece)
                if piece and at > self.start:
                    yield memoryview(piece)[max(0, self.start - first) : stop and stop - first]
        except web.FAILURES as error:
            raise web.translate(error, self._name) from None
        finally:
            self.close()
        if self._sent_stop is not None and stop is not None and at < stop:
            raise TransientError(f"{self._name}: the body was cut short")

    def close(self) -> None:
        self._response.release()  # keeps the connection only if the body has all come


async def _stated_cause(response: aiohttp.ClientResponse, name: str) -> str:
    """The cause that an error reply states, or "". A CDN passes on its bucket's error document."""
    body = b""
    try:
        while piece := await response.content.read(_LONGEST_ERROR_BODY - len(body)):
            body += piece
    except web.FAILURES as error:
        raise web.translate(error, name) from None
    code = response.headers.get("x-ms-error-code") or response.headers.get("x-amz-error-code")
    in_header = denials.stated_cause(f"<Code>{code or ''}</Code>")
    return denials.stated_cause(body.decode(errors="replace")) or in_header


def _to_match(version: str) -> str | None:
    """The ETag for If-Match. An unquoted one is invalid there, so only the reply's counts."""
    return version.partition(UNSETTLED)[0] if version.startswith('"') else None


def _version(response: aiohttp.ClientResponse, pin: str | None = None) -> str | None:
    stated = (response.headers.get(name, "") for name in ("ETag", "Last-Modified", "Date"))
    return _version_of(*stated, size=_whole_size(response), pin=pin)


def _version_of(
    etag: str, modified: str, date: str, *, size: int | None, pin: str | None
) -> str | None:
    """A strong ETag (Azure's lack their quotes), or else a digest of the date, size and weak one.

    Many ETags are made from that date too. So within its very second, a version is unsettled:
    it is unique, and matches only as the `pin` of another request in that second.
    """
    changed_at = timestamp(modified)
    if not etag or etag.upper().startswith("W/"):
        parts = changed_at, size, etag
        digest = hashlib.blake2s(repr(parts).encode(), digest_size=12).hexdigest()
        etag = "" if None in parts else digest
    if not etag or changed_at is None or (timestamp(date) or time.time()) >= changed_at + 1:
        return etag or None
    is_pinned = pin and pin.startswith(etag + UNSETTLED)
    return pin if is_pinned else etag + UNSETTLED + secrets.token_hex(8)


def _whole_size(response: aiohttp.ClientResponse) -> int | None:
    if response.status != 206:
        return None if _is_encoded(response) else response.content_length
    span = _CONTENT_RANGE.fullmatch(response.headers.get("Content-Range", ""))
    return int(span[3]) if span and span[3] else None


def _is_encoded(response: aiohttp.ClientResponse) -> bool:
    return response.headers.get("Content-Encoding", "").lower() in ("gzip", "deflate", "br", "zstd")
