"""From an array's document to that of its converted form."""

import math
from typing import Any, NamedTuple

from shardwise.conversion import encoding, grids
from shardwise.conversion.ome import Warn
from shardwise.conversion.options import ConvertOptions, Sides
from shardwise.errors import MetadataError
from shardwise.format import creation, dtypes, layout, masks, v2
from shardwise.format.documents import Document, optional
from shardwise.format.dtypes import Array as Values
from shardwise.format.layout import Shape
from shardwise.format.metadata import ArrayMetadata

MOST_GAPS = 10_000  # absent chunks written out to keep a mask; more only if as many are stored


class Context(NamedTuple):
    """What an array's new form depends on, besides its own document."""

    axes: list[Any] | None
    """The names of the image's axes, if the array is a level of an OME-Zarr image."""
    in_group: bool
    in_dataset: bool = False
    """Whether its group is one that xarray opens."""
    stored_chunks: int | None = None
    """How many chunks the source has stored, or None if that is not known."""
    is_computed: bool = False
    """Whether its values are new, so that no chunk can be copied."""
    is_plain: bool = False
    """Whether it was no level of an image, and becomes one."""
    existing: ArrayMetadata | None = None
    """The copy that is being updated, which keeps its layout unless the options say otherwise."""


class Converted(NamedTuple):
    document: Document
    repack: bool
    """Whether chunks can be copied undecoded."""
    fills_gaps: bool
    """Whether absent chunks are written out, because the fill value changes."""
    lost_mask: Values | None = None
    """What xarray masks in the source, and cannot in the copy."""


def converted(
    source: ArrayMetadata, options: ConvertOptions, context: Context, warn: Warn
) -> Converted:
    """Works out an array's new document, and how its chunks get there."""
    rank = len(source.shape)
    attributes = dict(source.document.get("attributes") or {})
    names = _dimension_names(source, attributes, context.axes, warn)
    existing = (
        context.existing if context.existing and len(context.existing.shape) == rank else None
    )
    chunks = _chunks(source, existing, options.chunk, names, warn)
    copies = chunks == source.chunks and not (context.is_computed or source.has_uneven_chunks)
    codecs, repack = encoding.choose(source, options, copies, warn)
    if names is None and not rank and context.in_dataset and source.zarr_format == 3:
        names = []  # which v3 need not spell out
    for_xarray = names is not None if context.axes is None else _has_mask(source, context.is_plain)
    is_variable = context.in_group or masks.MASK in attributes
    is_null = source.zarr_format == 2 and source.document.get("fill_value") is None
    fill = None if is_null else source.fill
    fills_gaps, lost_mask = False, None
    if for_xarray and source.zarr_format == 2 and not options.write_v2:
        lost_mask = masks.to_v3(fill, source.dtype, attributes)
    elif for_xarray and source.zarr_format == 3 and options.write_v2 and is_variable:
        fill, fills_gaps = _masking_fill(source, attributes, context.stored_chunks)
    if for_xarray and options.write_v2 and names == context.axes and masks.MASK not in attributes:
        masks.name_in_attribute(fill, attributes)
    repack &= not fills_gaps
    if options.checksum and not repack and not options.configures("zstd"):
        codecs = codecs.with_checksum()
    if options.write_v2:
        if names is not None and names != context.axes:
            attributes["_ARRAY_DIMENSIONS"] = names
        fields = {"zarr_format": 2, "node_type": "array", "attributes": attributes}
        grid = {"shape": list(source.shape), "chunks": list(chunks), "dimension_separator": "/"}
        document = fields | grid | codecs.to_v2(source.dtype)
        document["fill_value"] = v2.spell_fill(fill, codecs.big_endian, warn)
        return Converted(document, repack, fills_gaps)
    shards = _shards(source, existing, chunks, options, names, warn)
    document = creation.array_document(
        source.shape,
        source.dtype,
        chunks=chunks,
        shards=shards,
        dimension_names=names,
        attributes=attributes,
    )
    inner = codecs.to_v3(source.dtype)
    document["codecs"] = inner if shards is None else [creation.sharded(chunks, inner)]
    document["fill_value"] = dtypes.fill_to_json(source.fill)
    return Converted(extensions(source.document) | document, repack, False, lost_mask)


def _has_mask(source: ArrayMetadata, is_plain: bool) -> bool:
    """Whether a level of an image keeps what xarray masks in it.

    Writers of OME-Zarr name their axes for xarray too, but mean nothing by a fill value of zero.
    """
    if source.zarr_format == 3:
        return is_plain and masks.MASK in (source.document.get("attributes") or {})
    return names_of(source) is not None and (is_plain or any(source.fill.tobytes()))


def extensions(document: Document) -> Document:
    """The fields that a reader need not understand, which travel along."""
    return {
        name: value
        for name, value in document.items()
        if optional(value) and name != "consolidated_metadata"
    }


def may_be_variable(array: ArrayMetadata) -> bool:
    """Whether it could belong to an xarray data set. AnnData's arrays have an encoding type."""
    attributes = array.document.get("attributes") or {}
    is_named = array.dimension_names is not None or not array.shape
    return is_named and "encoding-type" not in attributes


def names_of(array: ArrayMetadata) -> list[Any] | None:
    """The names of an array's axes, from whichever convention it uses."""
    attributes = dict(array.document.get("attributes") or {})
    return _dimension_names(array, attributes, None, warn=lambda _: None)


def axis_named(name: str, names: list[Any] | None) -> list[int]:
    """The axes with that name. Letter case is ignored unless there is an exact match."""
    exact = [axis for axis, it in enumerate(names or ()) if it == name]
    return exact or [at for at, it in enumerate(names or ()) if it and it.lower() == name.lower()]


def _by_place(given: Sides, names: list[Any] | None, kept: Shape, shape: Shape) -> Shape:
    """Returns a side for each axis. Axes that are not named take theirs from `kept`."""
    if isinstance(given, dict):
        named = {axis: side for name, side in given.items() for axis in axis_named(name, names)}
        given = tuple(named.get(axis, side) for axis, side in enumerate(kept))
    elif isinstance(given, int):
        given = (given,) * len(shape)
    if len(given) != len(shape):
        return given
    return tuple(max(1, length) if side == -1 else side for side, length in zip(given, shape))


def time_axes(names: list[Any] | None) -> list[int]:
    spelled = (str(name).lower() for name in names or ())
    return [axis for axis, name in enumerate(spelled) if name == "t" or "time" in name]


def _chunks(
    source: ArrayMetadata,
    existing: ArrayMetadata | None,
    given: Sides | str | None,
    names: list[Any] | None,
    warn: Warn,
) -> Shape:
    kept = (existing or source).chunks
    if isinstance(given, str) and not existing:
        return layout.auto_chunks(source.shape, source.dtype.itemsize, layout.AUTO_CHUNK_BYTES)
    if not given or isinstance(given, str):
        return kept
    if len(chunks := _by_place(given, names, kept, source.shape)) != len(kept):
        warn(f"has {len(kept)} axes, so keeps its chunks {kept} rather than take {chunks}")
        return kept
    return kept if existing and _cut_alike(chunks, kept, source.shape) else chunks


def _shards(
    source: ArrayMetadata,
    existing: ArrayMetadata | None,
    chunks: Shape,
    options: ConvertOptions,
    names: list[Any] | None,
    warn: Warn,
) -> Shape | None:
    given, can_stay = options.shard, existing and existing.chunks == chunks
    if isinstance(given, dict) and not (source.shards or any(axis_named(n, names) for n in given)):
        given = "auto"
    if not isinstance(given, str):
        given = _by_place(given, names, (existing or source).object_shape, source.shape)
        if len(given) != len(chunks):
            warn(f"has {len(chunks)} axes, so gets automatic shards rather than {given}")
            given = "auto"
    if given == "none":
        return None
    growing = {*(time_axes(names) if names else [0])} if options.grows else set()
    if existing:
        growing |= {at for at, length in enumerate(existing.shape) if length != source.shape[at]}
    if given == "auto":
        room = tuple(0 if at in growing else length for at, length in enumerate(source.shape))
        count = layout.chunks_per_auto_shard(chunks, source.dtype.itemsize)
        new = layout.auto_shards(room, chunks, count)
        return existing.shards if existing and can_stay else new
    counts = grids.counts(source.shape, chunks)
    if given == "single":
        grid = counts
    elif isinstance(given, str):
        grid = ({"chunk": 1, "superchunk": 2}[given],) * len(chunks)
    else:
        grid = grids.counts(given, chunks)
    cut = (side if at in growing else min(side, counts[at]) for at, side in enumerate(grid))
    new = grids.times(tuple(max(1, side) for side in cut), chunks)
    stays = (
        can_stay and existing and existing.shards and _cut_alike(new, existing.shards, source.shape)
    )
    return existing.shards if existing and stays else new


def _cut_alike(one: Shape, other: Shape, shape: Shape) -> bool:
    """Whether pieces of the two shapes divide an array in the same way."""
    return [*map(min, one, shape)] == [*map(min, other, shape)]


def _dimension_names(
    source: ArrayMetadata, attributes: Document, axes: list[Any] | None, warn: Warn
) -> list[Any] | None:
    """Finds the axes' names. Where they replace xarray's attribute, it leaves `attributes`."""

    def fit(names: object) -> bool:
        return isinstance(names, list) and [*map(type, names)] == [str] * len(source.shape)

    def fit_in_part(names: object) -> bool:
        return isinstance(names, list) and fit(["" if name is None else name for name in names])

    names = None if source.dimension_names is None else list(source.dimension_names)
    netcdf = source.document.get("_NCZARR_ARRAY")
    if source.zarr_format == 2 and "_ARRAY_DIMENSIONS" in attributes:
        if fit_in_part(attributes["_ARRAY_DIMENSIONS"]):
            names = attributes.pop("_ARRAY_DIMENSIONS")
        else:
            warn("_ARRAY_DIMENSIONS does not name each axis; kept as an attribute")
    elif isinstance(netcdf, dict) and fit(netcdf.get("dimrefs")):
        names = [path.rpartition("/")[2] for path in netcdf["dimrefs"]]
    if not axes:
        return names
    if not fit(axes):
        warn(f"has {len(source.shape)} axes, but its multiscales names {axes}")
        return names
    if names not in (None, axes):
        warn(f"its dimensions {names} are renamed to the image's axes {axes}")
    return axes


def _masking_fill(
    source: ArrayMetadata, attributes: Document, stored: int | None
) -> tuple[Values | None, bool]:
    """Returns an xarray variable's v2 fill value, and whether absent chunks are written out."""
    fill = masks.to_v2(source.fill, attributes)
    absent = dtypes.parse_fill(None, source.dtype) if fill is None else fill
    gaps = math.prod(grids.counts(source.shape, source.chunks)) - (stored or 0)
    if not gaps or repr(dtypes.fill_to_json(absent)) == repr(dtypes.fill_to_json(source.fill)):
        return fill, False
    if stored is None or gaps <= max(stored, MOST_GAPS):
        return fill, True
    if fill is not None and fill.dtype.kind in "iuf" and not any(source.fill.tobytes()):
        attributes[masks.MASK] = fill.item()
        return None, False  # null reads as zero, and leaves the attribute in force
    raise MetadataError(
        f"its {gaps:,} absent chunks are too many to write out, and in Zarr v2 they keep their "
        f"value {source.fill} only if xarray masks it; leave out --write-v2, or if that value "
        f"stands for no data, make it the attribute {masks.MASK} of the source"
    )
