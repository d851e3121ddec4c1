"""What a conversion is asked to produce, from text as people type it."""

import re
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

from shardwise.errors import InvalidArgumentError, MetadataError
from shardwise.format.creation import as_shape
from shardwise.format.layout import Shape

ShapeText: TypeAlias = str | Sequence[int]

SHARD_WORDS = ("auto", "none", "single", "chunk", "superchunk")
_CODECS = {"gzip": "gzip", "zstd": "zstd", "blosc": "blosc", "crc32": "crc32c", "crc32c": "crc32c"}


class Wishes(NamedTuple):
    """The options that decide what is stored. None keeps what the source has."""

    chunk: Shape | None
    shard: Shape | str
    compression: tuple[str, ...] | None
    write_v2: bool

    @classmethod
    def parse(
        cls,
        chunk: ShapeText | None,
        shard: ShapeText | None,
        compression: str | Sequence[str] | None,
        write_v2: bool,
    ) -> "Wishes":
        shard = "none" if shard is None else _tidy(shard) or "auto"
        return cls(
            None if chunk is None or not _tidy(chunk) else _shape(chunk, "chunk", ()),
            str(shard) if shard in SHARD_WORDS else _shape(shard, "shard", SHARD_WORDS),
            _codecs([compression] if isinstance(compression, str) else compression or []),
            bool(write_v2),
        )


def _tidy(value: ShapeText) -> ShapeText:
    return value.strip().lower() if isinstance(value, str) else value


def _shape(value: ShapeText, what: str, words: Sequence[str]) -> Shape:
    if isinstance(value, str):
        fields = re.split(
            r"\s*[,x\N{MULTIPLICATION SIGN}]\s*|\s+", value.lower().strip("()[] \t").rstrip(",")
        )
        if not all(re.fullmatch("[0-9]{1,18}", field) for field in fields):
            choices = f", or one of {', '.join(words)}" if words else ""
            raise InvalidArgumentError(
                f"{what} must be a shape such as 1,64,64{choices}; not {value!r:.80}"
            )
        value = [int(field) for field in fields]
    try:
        return as_shape(value, what, 1)
    except MetadataError as error:
        raise InvalidArgumentError(str(error)) from error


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
