"""Sending an attempt on a lean connection, or else handing it to the general transport."""

import asyncio
import copy
from collections.abc import Callable

from shardwise.concurrency import runtime
from shardwise.errors import ShardwiseError, StoreError, ThrottledError, TransientError
from shardwise.store import denials
from shardwise.store.contract import Buffer, ObjectInfo
from shardwise.store.direct import DirectStore, Target
from shardwise.store.remote import missing, refusal, seconds_to_wait, timestamp
from shardwise.traffic import general
from shardwise.traffic.lean import replies
from shardwise.traffic.lean.connection import Headers
from shardwise.traffic.lean.pool import Pool, Pools
from shardwise.traffic.lean.tls import repays_loading
from shardwise.traffic.link import LEAN_REQUEST_CPU
from shardwise.traffic.request import Attempt, Kind, Request

LARGEST = 1 << 20  # bytes; the general path spreads the TLS of larger replies over all cores
AVOIDED_FOR = 60.0  # seconds, after the general path has done what the lean one could not


class LeanTransport:
    def __init__(self, store: DirectStore) -> None:
        self._store, self._pools = store, runtime.current().shared(Pools, Pools)
        self._outbox: list[Attempt] = []
        self._preparing = set[asyncio.Task[None]]()

    def send(self, attempt: Attempt) -> None:
        """Sends an attempt at the end of this turn of the loop, together with the others."""
        if reason := _reason_against(attempt.request):
            return general.send(attempt, reason)
        if (endpoint := attempt.request.route.endpoint).link.tls:
            endpoint.small_reads += 1  # decided here, so that no URL is signed in vain
            if not repays_loading(endpoint.small_reads) and self._store.may_follow_redirects:
                return general.send(attempt, "a handshake would cost more than it saves")
        if not self._outbox:
            asyncio.get_running_loop().call_soon(self._flush)
        self._outbox.append(attempt)

    def _flush(self) -> None:
        attempts, self._outbox = self._outbox, []
        if unprepared := self._send_all(attempts):
            self._preparing.add(task := asyncio.create_task(self._prepare(unprepared)))
            task.add_done_callback(self._preparing.discard)

    def _send_all(self, attempts: list[Attempt]) -> list[Attempt]:
        """Returns those without a target. Each stage is done for all, while its code is cached."""
        store, ready, unprepared = self._store, list[tuple[Pool, _Exchange]](), list[Attempt]()
        live = [attempt for attempt in attempts if attempt.is_live]
        targets = [_target(store, it.request) for it in live]
        for attempt, target in zip(live, targets):
            if type(target) is Target:
                ready.append((self._pools[target.origin], _Exchange(store, attempt, target)))
            elif target:
                general.send(attempt, str(target))
            else:
                unprepared.append(attempt)
        for pool, exchange in ready:
            pool.send(exchange)
        return unprepared

    async def _prepare(self, attempts: list[Attempt]) -> None:
        """Has the store make the targets of attempts, and sends them."""
        try:
            await self._store.prepare({(_method(it.request), it.request.key) for it in attempts})
        except Exception as error:
            if isinstance(error, ShardwiseError):  # such as a login that has expired
                for attempt in attempts:
                    attempt.on_error(copy.copy(error))
        for attempt in self._send_all(attempts):
            general.send(attempt, "no URL could be signed")


def _target(store: DirectStore, request: Request) -> Target | str | None:
    try:
        return store.target(_method(request), request.key)
    except Exception:  # the general path will say what is wrong
        return "the URL is unusual"


def _method(request: Request) -> str:
    return "HEAD" if request.kind is Kind.HEAD else "GET"


def _form(request: Request) -> str:
    """Names the requests that a host is likely to treat alike."""
    return "suffix" if request.start < 0 else _method(request)


def _reason_against(request: Request) -> str | None:
    if request.kind is Kind.STREAM:
        return "the body is streamed"
    if request.size > LARGEST:
        return "the range is large"
    if request.stop is not None and request.stop <= request.start:
        return "the range is empty"
    endpoint = request.route.endpoint
    if endpoint.avoids_lean:
        until, reason = endpoint.avoids_lean.get(_form(request), (0.0, ""))
        return reason if endpoint.link.clock() < until else None
    return None


class _Exchange:
    """One attempt on a lean connection."""

    __slots__ = ("_attempt", "_headers", "_start", "_status", "_store", "is_head", "request")

    def __init__(self, store: DirectStore, attempt: Attempt, target: Target) -> None:
        self._store, self._attempt, request = store, attempt, attempt.request
        self.is_head, start, stop = request.kind is Kind.HEAD, request.start, request.stop
        if stop is not None:
            span = b"Range: bytes=%d-%d\r\n" % (start, stop - 1)
        else:
            span = b"Range: bytes=%d%b\r\n" % (start, b"-" * (start > 0)) if start else b""
        pin = store.condition(request.version) if request.version else b""
        self.request = b"".join((target.head, span, pin, b"\r\n"))

    @property
    def is_wanted(self) -> bool:
        return self._attempt.is_live

    @property
    def guards_secret(self) -> bool:
        return not self._store.may_follow_redirects

    def on_sent(self, hang_up: Callable[[], None]) -> None:
        self._attempt.abort = hang_up
        self._attempt.request.route.counts.lean_requests += 1

    def on_headers(self, status: int, headers: Headers) -> int | None:
        attempt, self._status, self._headers = self._attempt, status, headers
        if 300 <= status < 400 and not self._store.may_follow_redirects:
            name = attempt.request.route.store.locate(attempt.request.key)
            attempt.on_error(
                StoreError(f"{name}: redirects; give the final address as the endpoint")
            )
            return None
        if status >= 300:  # its body may state the cause
            if self.is_head or not replies.hides_cause(headers):
                return 0
            self._hand_over(replies.reason_for(status), is_habit=status != 416)
            return None
        request = attempt.request
        content = replies.content_of(status, headers, request.start, request.stop)
        if isinstance(content, str) or (self.is_head and not content.size):
            self._hand_over(content if isinstance(content, str) else "the reply has no length")
            return None
        version = self._store.version_in(request.key, headers, content.size, request.version)
        if request.version not in (None, version):
            attempt.on_error(self._store.changed(request.key, request.version))
            return None
        request.route.endpoint.link.request_cpu = LEAN_REQUEST_CPU
        self._start, length = content.start, 0 if self.is_head else content.length
        modified = None if request.version else timestamp(headers.get(b"last-modified", b""))
        is_wanted = attempt.on_headers(ObjectInfo(content.size, version), length, modified)
        return length if is_wanted else None

    def on_done(self) -> None:
        self._attempt.abort = None

    def on_body(self, body: Buffer) -> None:
        if self._status < 300:
            self._attempt.on_body(body, self._start)
        else:
            self._on_refusal(self._status, bytes(body).decode(errors="replace"))

    def _on_refusal(self, status: int, body: str) -> None:
        attempt, request = self._attempt, self._attempt.request
        name, code = request.route.store.locate(request.key), replies.code_of(self._headers, body)
        store, is_failed_suffix = self._store, status == 500 and request.start < 0
        if replies.is_missing(status, code):
            attempt.on_error(missing(name, request.version is not None))
        elif status == 404 and (stated := denials.error_for_code(name, status, code)):
            attempt.on_error(stated)
        elif replies.is_changed(status, code) and request.version:
            attempt.on_error(self._store.changed(request.key, request.version))
        elif replies.may_pass(status, code) and not (is_failed_suffix and store.may_fail_suffixes):
            error = refusal(name, status, denials.stated_cause(body), reading=True)
            if isinstance(error, ThrottledError):
                wait = self._headers.get(b"retry-after", b"").decode("latin-1")
                error.retry_after = seconds_to_wait(wait)
            attempt.on_error(error)
        else:
            self._hand_over(replies.reason_for(status), is_habit=status != 416)

    def on_malformed(self) -> None:
        if self._attempt.is_answered:
            self._avoid("the reply is malformed")
            self.on_lost("the reply is malformed")
        else:
            self._hand_over("the reply is malformed")

    def on_lost(self, cause: str) -> None:
        request = self._attempt.request
        self._attempt.on_error(
            TransientError(f"{request.route.store.locate(request.key)}: {cause}")
        )

    def on_no_connection(self, reason: str, has_failed: bool = False) -> None:
        if self._attempt.is_live:
            link = self._attempt.request.route.endpoint.link
            link.request_cpu = link.general_cpu
            general.send(self._attempt, reason, self._avoid if has_failed else None)

    def _hand_over(self, reason: str, is_habit: bool = True) -> None:
        """Sends the attempt again on the general path. If that works, those like it follow it."""
        attempt, route = self._attempt, self._attempt.request.route
        route.counts.requests += 1
        attempt.sent_at = route.endpoint.link.clock()
        general.send(attempt, reason, self._note_habit if is_habit else None)

    def _note_habit(self, reason: str) -> None:
        info = getattr(self._attempt.request, "info", None)
        if info and info.size != 0:  # any host may answer oddly for an empty object
            self._avoid(reason)

    def _avoid(self, reason: str) -> None:
        endpoint = self._attempt.request.route.endpoint
        endpoint.link.request_cpu = endpoint.link.general_cpu
        until = endpoint.link.clock() + AVOIDED_FOR
        endpoint.avoids_lean[_form(self._attempt.request)] = until, reason
