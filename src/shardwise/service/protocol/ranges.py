"""Ranges and preconditions as in RFC 9110, whose sections the comments name. No I/O."""

import re
from typing import NamedTuple, TypeAlias

GZIP_MARK = "-gzip"  # ends the ETag of a compressed answer, which names the same version
MOST_RANGES = 256
BEYOND = 2**62  # stands for any position past the largest object

Spec: TypeAlias = tuple[int, int | None]
"""As in a slice: `(5, None)` is open, and `(-5, None)` is the last five bytes."""
Range: TypeAlias = tuple[int, int]

_SPEC = re.compile(r"[ \t]*(?:([0-9]+)-([0-9]*)|-([0-9]+))[ \t]*")
_PLAIN = re.compile(r"bytes=([0-9]{1,18})-([0-9]{1,18})").fullmatch
_TAG = re.compile(r'(W/)?("[^"]*")')


def parse_ranges(header: str) -> list[Spec] | None:
    """Parses a Range header.

    None for another unit, which is ignored; empty if invalid or too many (14.2).
    """
    if plain := _PLAIN(header):  # nearly every request
        start, end = int(plain[1]), int(plain[2])
        return [(start, end + 1)] if start <= end else []
    unit, _, listed = header.partition("=")
    if unit.lower() != "bytes":
        return None
    items = [item for item in listed.split(",") if item.strip(" \t")]  # 5.6.1.2
    if len(items) > MOST_RANGES:
        return []
    specs: list[Spec] = []
    for item in items:
        if not (found := _SPEC.fullmatch(item)):
            return []
        first, last, suffix = found.groups()
        if last and last.zfill(len(first)) < first.zfill(len(last)):
            return []
        if first:
            specs.append((_number(first), _number(last) + 1 if last else None))
        elif length := _number(suffix):
            specs.append((-length, None))
    return specs


def _number(digits: str) -> int:
    """Of any length (14.1.1)."""
    return min(int(digits.lstrip("0")[:20] or 0), BEYOND)


def satisfiable(specs: list[Spec], size: int) -> list[Range]:
    """Returns the ranges to send.

    In the order asked for (15.3.7.2). Overlapping ones merge, so no byte is sent twice.
    """
    if len(specs) == 1:
        start, stop, _ = slice(*specs[0]).indices(size)
        return [(start, stop)] if start < stop else []
    found = []
    for order, spec in enumerate(specs):
        start, stop, _ = slice(*spec).indices(size)
        if start < stop:
            found.append((start, stop, order))
    merged: list[tuple[int, int, int]] = []
    for start, stop, order in sorted(found):
        if merged and start < merged[-1][2]:
            earlier, start, end = merged.pop()
            order, stop = min(order, earlier), max(stop, end)
        merged.append((order, start, stop))
    return [(start, stop) for _, start, stop in sorted(merged)]


class Asked(NamedTuple):
    """A request's ranges and conditions.

    We state no modification dates, so the conditions on them do not apply (13.1.3, 13.1.4).
    """

    specs: list[Spec] | None = None
    if_match: str | None = None
    if_none_match: str | None = None
    if_range: str | None = None

    def decide(self, size: int | None, etag: str | None) -> tuple[int, list[Range]]:
        """The status for an object that exists, and the ranges of a 206. The order is 13.2.2's."""
        specs, if_match, if_none_match, if_range = self
        if if_match is not None and not _matches(if_match, etag, weakly=False):
            return 412, []
        if if_none_match is not None and _matches(if_none_match, etag, weakly=True):
            return 304, []
        if specs is None or size is None or (if_range is not None and if_range != etag):
            return 200, []
        if ranges := satisfiable(specs, size):
            # With no version to hold on to, separate reads could mix two objects.
            return (206, ranges) if etag or len(ranges) == 1 else (200, [])
        # A suffix of an empty object is satisfiable (14.1.1), yet no Content-Range can state it.
        return 200 if any(start < 0 for start, _ in specs) else 416, []


def _matches(header: str, etag: str | None, weakly: bool) -> bool:
    tags = _TAG.findall(header) + _TAG.findall(header.replace(f'{GZIP_MARK}"', '"'))
    return header == "*" or any(tag == etag and (weakly or not weak) for weak, tag in tags)
