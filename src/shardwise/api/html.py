"""An array as a notebook shows it: a table, and a drawing of its shards and chunks."""

import math
from html import escape

from shardwise.format.metadata import ArrayMetadata
from shardwise.format.summary import codec_names, shape_text, size_text
from shardwise.handles.properties import ArrayProperties

SIDE = 160  # pixels
LEAST_SIDE = 24
LEAST_SPACING = 3  # between lines, below which they would only be a grey area


def array_html(array: ArrayProperties, metadata: ArrayMetadata) -> str:
    rows = {
        "Shape": f"{shape_text(array.shape)} ({size_text(array.nbytes)})",
        "Dimensions": ", ".join(name or "-" for name in array.dimension_names or ()),
        "Type": f"{array.dtype}, fill value {array.fill_value}",
        "Shards": _pieces(array, array.shards, metadata) if array.shards else "none",
        "Chunks": _pieces(array, array.chunks, metadata),
        "Grid": "rectilinear; the shapes above are the largest" if metadata.edges else "",
        "Codecs": ", ".join(codec_names(metadata)),
        "Format": f"Zarr v{array.zarr_format}",
    }
    cells = "".join(
        f'<tr><th>{name}</th><td style="text-align:left">{escape(text)}</td></tr>'
        for name, text in rows.items()
        if text
    )
    return (
        f"<div><b>shardwise.Array</b> <code>{escape(array.url)}</code>"
        '<div style="display:flex;flex-wrap:wrap;gap:2em;align-items:center">'
        f"<table>{cells}</table>{'' if metadata.edges else _drawing(array)}</div></div>"
    )


def _pieces(array: ArrayProperties, shape: tuple[int, ...], metadata: ArrayMetadata) -> str:
    counts = (-(-length // side) for length, side in zip(array.shape, shape))
    count = math.prod(
        metadata.object_counts if shape is metadata.object_shape or not array.shards else counts
    )
    return (
        f"{count:,} of {shape_text(shape)} ({size_text(math.prod(shape) * array.dtype.itemsize)})"
    )


def _drawing(array: ArrayProperties) -> str:
    """The last two axes."""
    if not (array.ndim and array.size):
        return ""
    rows, columns = shape = (1, *array.shape)[-2:]
    height, width = (max(LEAST_SIDE, round(SIDE * length / max(shape))) for length in shape)
    paths = ""
    for piece, stroke in ((array.chunks, 0.4), (array.shards, 1.6)):
        if piece:
            tall, wide = (1, *piece)[-2:]
            lines = [f"M0 {y:.1f}h{width}" for y in _borders(rows, tall, height)]
            lines += [f"M{x:.1f} 0v{height}" for x in _borders(columns, wide, width)]
            paths += f'<path d="{"".join(lines)}" stroke-width="{stroke}"/>'
    return (
        f'<svg role="img" width="{width + 2}" height="{height + 2}" stroke="currentColor" '
        f'viewBox="-1 -1 {width + 2} {height + 2}">'
        "<title>The last two axes: thick lines separate shards, and thin ones chunks</title>"
        f'<rect width="{width}" height="{height}" fill="#4a90d9" fill-opacity="0.25"/>{paths}</svg>'
    )


def _borders(length: int, step: int, pixels: int) -> list[float]:
    if pixels * step / length < LEAST_SPACING:
        return []
    return [pixels * at / length for at in range(step, length, step)]
