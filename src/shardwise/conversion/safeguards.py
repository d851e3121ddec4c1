"""What an update refuses before it writes, even in a true copy."""

import contextlib
import operator
import posixpath

from shardwise.concurrency.tasks import each
from shardwise.conversion.arrays import names_of
from shardwise.conversion.existing import ExistingCopy
from shardwise.conversion.paths import ancestors
from shardwise.conversion.survey import LIKE_A_CHUNK, is_leftover, log
from shardwise.engine.stored_array import StoredArray
from shardwise.errors import InvalidArgumentError, MetadataError
from shardwise.format.consolidated import Nodes
from shardwise.format.documents import METADATA_NAMES, Document, lengths
from shardwise.format.layout import Shape
from shardwise.format.metadata import ArrayMetadata
from shardwise.format.summary import shape_text
from shardwise.nodes.claim import MARKER
from shardwise.storage.folders import folder_of


def check_kinds(copy: ExistingCopy, nodes: Nodes) -> None:
    """Refuses to turn a group into an array or back."""
    for path in nodes.keys() & copy.nodes.keys():
        if (kind := copy.nodes[path]["node_type"]) != nodes[path]["node_type"]:
            raise InvalidArgumentError(
                f"{copy.store.below(path).url}: is {'an' if kind == 'array' else 'a'} {kind}, "
                "and not so in the source; delete it, or use --overwrite without --update"
            )


def warn_of_shrinking(copy: ExistingCopy, sources: dict[str, StoredArray]) -> None:
    for path in sorted(copy.ledgers.keys() & sources.keys()):
        sides = shrinking(copy.nodes[path], sources[path])
        if sides and not copy.ledgers[path].is_level:
            log.warning("%s: shrinks from %s, as its source has", copy.store.below(path).url, sides)


def shape_of(array: Document) -> Shape:
    """Empty if it is damaged."""
    with contextlib.suppress(MetadataError):
        return lengths(array.get("shape"), "shape", 0)
    return ()


def shrinking(array: Document, source: StoredArray) -> str | None:
    """Names both shapes, if the array would lose cells."""
    old, new = shape_of(array), source.metadata.shape
    shrinks = len(new) != len(old) or any(map(operator.lt, new, old))
    return f"{shape_text(old)} to {shape_text(new)}" if shrinks else None


def check_dimensions(copy: ExistingCopy, nodes: Nodes, kept: set[str]) -> None:
    """Refuses to let an array outgrow one that is `kept` as it is: xarray would open neither."""
    resized = {
        (posixpath.dirname(path), name, before): (path, length)
        for path in (nodes.keys() & copy.ledgers.keys()) - kept
        if shape_of(nodes[path]) != shape_of(copy.nodes[path])
        for name, before in _dimensions(copy.nodes[path]).items()
        if (length := _dimensions(nodes[path]).get(name, before)) != before
    }
    for path in sorted(kept & copy.ledgers.keys()) if resized else ():
        for name, length in _dimensions(nodes[path]).items():
            for group in ancestors(path):
                other, new = resized.get((group, name, length), ("", length))
                is_coordinate = other == posixpath.join(group, name)
                if other and (is_coordinate or group == posixpath.dirname(path)):
                    raise InvalidArgumentError(
                        f"{copy.store.below(path).url}: would keep {length} steps along {name}, "
                        f"while {other} gets {new}, so that xarray could open neither; update it "
                        "too, or delete it from the copy"
                    )


def _dimensions(array: Document) -> dict[str, int]:
    """The lengths of the dimensions that have names."""
    with contextlib.suppress(MetadataError):
        names = names_of(ArrayMetadata(array)) or ()
        return {name: length for name, length in zip(names, array["shape"]) if name}
    return {}


async def check_replaced_folders(copy: ExistingCopy, files: list[str]) -> None:
    """Raises if an array that is made anew has files in its folder that the source lacks."""
    copied = {*files}

    async def check(path: str) -> None:
        old, store = None, copy.store.below(path)
        with contextlib.suppress(MetadataError):
            old = ArrayMetadata(copy.nodes[path])
        async for key, _ in folder_of(store).walk():
            is_chunk = copy.ledgers[path].reaches(old, key) if old else LIKE_A_CHUNK.fullmatch(key)
            is_own = is_chunk or key in ("", MARKER, *METADATA_NAMES) or is_leftover(key)
            if not (is_own or key.endswith("/") or posixpath.join(path, key) in copied):
                raise InvalidArgumentError(
                    f"{store.locate(key)}: would be lost, as the array there must be made anew; "
                    "move it away, and update again"
                )

    await each(check, copy.replacements)
