"""Shapes, sizes and codecs in a few words, for people to read."""

from collections.abc import Sequence

from shardwise.format.documents import Document, extension


def shape_text(shape: Sequence[int]) -> str:
    return " x ".join(map(str, shape)) or "scalar"


def size_text(size: int) -> str:
    power = min(max(0, size.bit_length() - 1) // 10, 6)
    return f"{size / 1024**power:.1f} {' KMGTPE'[power]}iB" if power else f"{size} B"


def codec_names(document: Document) -> list[str]:
    """Of a valid array's document, in the order of encoding, without the sharding itself."""
    if document["zarr_format"] == 2:
        listed = [*(document.get("filters") or ()), document.get("compressor")]
        return [codec["id"] for codec in listed if codec]
    return _names(document["codecs"])


def _names(codecs: list[object]) -> list[str]:
    names = []
    for name, options in (extension(codec, "a codec") for codec in codecs):
        names += _names(options["codecs"]) if name == "sharding_indexed" else [name]
    return names
