"""What a conversion is asked to produce, from text as people type it."""

import re
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from shardwise.errors import InvalidArgumentError, MetadataError
from shardwise.format.creation import Codec, as_sides, compressor_list
from shardwise.format.documents import Document
from shardwise.format.layout import Shape

ShapeText: TypeAlias = str | int | Sequence[int] | Mapping[str, int]
Sides: TypeAlias = Shape | dict[str, int] | int
"""By place, by the name of an axis, or one for all. -1 is the whole axis."""
Compression: TypeAlias = Codec | Sequence[Codec] | None

SHARD_WORDS = ("auto", "none", "single", "chunk", "superchunk")
MOST_LEVELS = 64
_SIDE = "-1|[0-9]{1,18}"
# The options that hold for later updates, with their defaults.
_LASTING: Document = {"shard": "auto"} | dict.fromkeys(("chunk", "compression", "levels", "labels"))
_ALIASES = {"crc32": "crc32c", "auto": "zstd"}


class ConvertOptions(NamedTuple):
    """The options that decide what is stored. None keeps what the source has.

    The marker records them under these names, so a new name would keep old runs from resuming.
    """

    chunk: Sides | str | None
    shard: Sides | str
    compression: tuple[Any, ...] | None
    """A bare name keeps the source's settings of that codec."""
    write_v2: bool
    levels: int | str | None = None
    labels: bool | None = None
    """True or None, never False, so that it matches an older marker that lacks the field."""
    in_v2_group: bool | None = None
    """Whether the destination lies in one, where xarray takes a fill value for a mask. As above."""
    checksum: bool = True
    """Whether chunks that are encoded to zstd get one. An earlier release gave them none."""
    grows: bool | None = None
    """Whether the copy is to be updated, so that shards leave room for it to grow. As `labels`."""

    @classmethod
    def parse(
        cls,
        chunk: ShapeText | None,
        shard: ShapeText | None,
        compression: Compression,
        write_v2: bool,
        levels: int | str | None = None,
        labels: bool = False,
    ) -> "ConvertOptions":
        if labels and levels is None:
            raise InvalidArgumentError("labels says how to make levels, so it needs levels too")
        return cls(
            None if chunk is None else _sides(chunk, "chunk", ("auto",)) or None,
            "none" if shard is None else _sides(shard, "shard", SHARD_WORDS) or "auto",
            _codecs(compression),
            bool(write_v2),
            None if levels is None else _levels(levels),
            bool(labels) or None,
        )

    def to_json(self) -> Document:
        codecs = self.compression and [
            codec if _is_bare_name(codec) else _in_full(codec) for codec in self.compression
        ]
        return self._asdict() | {"compression": codecs}

    def asked(self) -> Document:
        """Those that were given, of the options that hold for later updates too."""
        given = self.to_json()
        return {
            name: given[name]
            for name, usual in _LASTING.items()
            if given[name] not in (None, usual)
        }

    def over(self, earlier: Document) -> "ConvertOptions":
        """Takes those that were not given from what was `asked` before."""
        try:
            given = _LASTING | {name: earlier[name] for name in earlier.keys() & _LASTING}
            given["compression"] = "none" if given["compression"] == [] else given["compression"]
            before = ConvertOptions.parse(**given, write_v2=False)
        except (TypeError, ValueError):
            return self
        return self._replace(**{it: getattr(before, it) for it in _LASTING.keys() - self.asked()})

    def configures(self, name: str) -> bool:
        """Whether the user chose the settings of that codec."""
        chosen = (codec for codec in self.compression or () if not _is_bare_name(codec))
        return any(_in_full(codec)["name"] == name for codec in chosen)


def _sides(value: ShapeText, what: str, words: Sequence[str]) -> Sides | str:
    if isinstance(value, str):
        word = value.strip().lower()
        if word in ("", *words):
            return word
        value = _parsed(value, what, words)
    try:
        if isinstance(value, Mapping):
            return dict(zip(map(str, value), as_sides([*value.values()], what)))
        sides = as_sides(value, what)
        return sides if np.iterable(value) else sides[0]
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
        named = {name: int(side) for name, side in pairs}
        if len(named) < len(pairs):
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


def _codecs(compression: Compression) -> tuple[Any, ...] | None:
    """Takes what `create_array` takes, and text such as "zstd:9,crc32"."""
    given = compression if isinstance(compression, list | tuple) else [compression]
    codecs: list[Any] = []
    for codec in given:
        if isinstance(codec, str):
            words = re.findall(r"[^\s,]+", re.sub(r"\s*:\s*", ":", codec.lower()))
            codecs += [_ALIASES.get(word, word) for word in words]
        elif codec is not None:
            codecs.append(codec)
    codecs = [codec for at, codec in enumerate(codecs) if codec not in codecs[:at]]
    if codecs == ["none"]:
        return ()
    for codec in codecs:
        _in_full(codec)
    return tuple(codecs) or None


def _is_bare_name(codec: Codec) -> bool:
    return isinstance(codec, str) and ":" not in codec


def _in_full(codec: Codec) -> Document:
    try:
        found = compressor_list(codec, np.dtype(np.uint8))
    except MetadataError as error:
        raise InvalidArgumentError(f"compression: {error}") from error
    if not found:
        raise InvalidArgumentError("compression takes none only alone")
    return found[0]
