"""What a reply means. These are pure functions, and any doubt leaves it to the general path."""

import re
from typing import NamedTuple

from shardwise.store import denials
from shardwise.traffic.lean.connection import Headers

_CONTENT_RANGE = re.compile(rb"bytes (\d{1,19})-(\d{1,19})/(\d{1,19})").fullmatch


class Content(NamedTuple):
    """Where in an object of that `size` a body lies."""

    start: int
    length: int
    size: int


def content_of(status: int, headers: Headers, start: int, stop: int | None) -> Content | str:
    """For a 2xx reply: the content if it is exactly that range, or else why it is not plain."""
    stated = headers.get(b"content-length", b"").strip()
    if not stated.isdigit() or b"transfer-encoding" in headers:
        return "the reply has no length"
    if _is_encoded(headers):
        return "the reply is encoded"
    first, size = 0, (length := int(stated))
    if status in (200, 206) and (span := _CONTENT_RANGE(headers.get(b"content-range", b""))):
        first, size = int(span[1]), int(span[3])
        if int(span[2]) + 1 != first + length:
            return "the reply is for another range"
    elif status != 200:
        return "the reply is for another range"
    if slice(start, stop).indices(size)[:2] != (first, first + length):
        return "the reply is for another range"
    return Content(first, length, size)


def hides_cause(headers: Headers) -> bool:
    """For a refusal: whether its body is encoded, or ends only with the connection."""
    has_end = b"content-length" in headers or b"transfer-encoding" in headers
    return _is_encoded(headers) or not has_end


def _is_encoded(headers: Headers) -> bool:
    return headers.get(b"content-encoding", b"identity") != b"identity"


def code_of(headers: Headers, body: str) -> str:
    """The store's own name for an error, or "" if it gives none."""
    stated = headers.get(b"x-ms-error-code") or headers.get(b"x-amz-error-code")
    return stated.decode("latin-1") if stated else denials.field("Code", body)


def is_missing(status: int, code: str) -> bool:
    return status == 404 and not _says_more(status, code)


def is_changed(status: int, code: str) -> bool:
    return status == 412 and not _says_more(status, code)


def may_pass(status: int, code: str) -> bool:
    """Whether it is a throttle or a passing failure, and no more."""
    return status in (408, 429, 500, 502, 503, 504) and not _says_more(status, code)


def _says_more(status: int, code: str) -> bool:
    is_hidden_throttle = status not in (429, 503) and denials.is_throttle(code)
    return is_hidden_throttle or denials.error_for_code("", status, code) is not None


def reason_for(status: int) -> str:
    if 300 <= status < 400:
        return "the reply is a redirect"
    return "access was denied" if status in (401, 403) else f"the reply has status {status}"
