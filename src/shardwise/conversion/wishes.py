"""What a conversion is asked to produce, from text as people type it."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeAlias

from shardwise.errors import InvalidArgumentError, MetadataError
from shardwise.format.creation import as_sides
from shardwise.format.layout import Shape

ShapeText: TypeAlias = str | Sequence[int] | Mapping[str, int]
Sides: TypeAlias = Shape | dict[str, int]
"""By place or by the name of an axis. -1 is the whole axis."""

SHARD_WORDS = ("auto", "none", "single", "chunk", "superchunk")
MOST_LEVELS = 64
_SIDE = "-1|[0-9]{1,18}"
_CODECS = {"gzip": "gzip", "zstd": "zstd", "blosc": "blosc", "crc32": "crc32c", "crc32c": "crc32c"}


class Wishes(NamedTuple):
    """The options that decide what is stored. None keeps what the source has."""

    chunk: Sides | None
    shard: Sides | str
    compression: tuple[str, ...] | None
    write_v2: bool
    levels: int | str | None = None
    labels: bool | None = None
    """True or None, never False, so that it matches an older marker that lacks the field."""

    @classmethod
    def parse(
        cls,
        chunk: ShapeText | None,
        shard: ShapeText | None,
        compression: str | Sequence[str] | None,
        write_v2: bool,
        levels: int | str | None = None,
        labels: bool = False,
    ) -> "Wishes":
        if labels and levels is None:
            raise InvalidArgumentError("labels says how to make levels, so it needs levels too")
        word = "none" if shard is None else _tidy(shard) or "auto"
        return cls(
            None if chunk is None or not _tidy(chunk) else _sides(chunk, "chunk", ()),
            str(word) if word in SHARD_WORDS else _sides(shard or (), "shard", SHARD_WORDS),
            _codecs([compression] if isinstance(compression, str) else compression or []),
            bool(write_v2),
            None if levels is None else _levels(levels),
            bool(labels) or None,
        )


def _tidy(value: ShapeText) -> ShapeText:
    return value.strip().lower() if isinstance(value, str) else value


def _sides(value: ShapeText, what: str, words: Sequence[str]) -> Sides:
    if isinstance(value, str):
        value = _parsed(value, what, words)
    try:
        if isinstance(value, Mapping):
            return dict(zip(map(str, value), as_sides([*value.values()], what)))
        return as_sides(value, what)
    except MetadataError as error:
        raise InvalidArgumentError(str(error)) from error


def _parsed(text: str, what: str, words: Sequence[str]) -> list[int] | dict[str, int]:
    bare = text.replace("\N{MINUS SIGN}", "-").strip("()[]{} \t\r\n").rstrip(",")
    fields = re.split(r"\s*[,x\N{MULTIPLICATION SIGN}]\s*|\s+", bare.lower())
    if all(re.fullmatch(_SIDE, field) for field in fields):
        return [*map(int, fields)]
    pair = rf"""["']?([^=:,"'\s][^=:,"']*?)["']?\s*[=:]\s*({_SIDE})(?:\s*,\s*|\s+|$)"""
    pairs = re.findall(pair, bare)
    if pairs and not re.sub(pair, "", bare):
        if len(named := {name: int(side) for name, side in pairs}) < len(pairs):
            raise InvalidArgumentError(f"{what} names an axis twice: {text!r:.80}")
        return named
    choices = f", or one of {', '.join(words)}" if words else ""
    raise InvalidArgumentError(
        f"{what} must be a shape such as 1,64,64 or time=-1,lat=10{choices}; not {text!r:.80}"
    )


def _levels(value: int | str) -> int | str:
    text = str(value).strip().lower()
    if text != "auto" and not (re.fullmatch("[0-9]{1,9}", text) and 1 <= int(text) <= MOST_LEVELS):
        raise InvalidArgumentError(
            f"levels must be auto or a count from 1 to {MOST_LEVELS}, the full size included; "
            f"not {value!r:.80}"
        )
    return text if text == "auto" else int(text)


def _codecs(texts: Sequence[str]) -> tuple[str, ...] | None:
    names = " ".join(map(str, texts)).lower().replace(",", " ").split()
    if not names:
        return None
    if set(names) == {"none"}:
        return ()
    if not _CODECS.keys() >= set(names):
        raise InvalidArgumentError(
            f"compression takes gzip, zstd, blosc and crc32, or none alone; not {names!r:.80}"
        )
    return tuple(dict.fromkeys(_CODECS[name] for name in names))
