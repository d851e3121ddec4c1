"""Shapes, sizes and codecs in a few words, for people to read."""

from collections.abc import Sequence

from shardwise.format.metadata import ArrayMetadata


def shape_text(shape: Sequence[int]) -> str:
    return " x ".join(map(str, shape)) or "scalar"


def count_text(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def size_text(size: int) -> str:
    power = min(max(0, size.bit_length() - 1) // 10, 6)
    return f"{size / 1024**power:.1f} {' KMGTPE'[power]}iB" if power else f"{size} B"


def codec_names(metadata: ArrayMetadata) -> list[str]:
    """In the order of encoding, without the sharding itself."""
    return [codec.label for codec in metadata.codec_chain.leaves()]
