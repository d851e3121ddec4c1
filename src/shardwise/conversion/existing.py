"""The finished copy that an update starts from, and what of its layout it keeps."""

import contextlib
import posixpath

from shardwise.concurrency.tasks import each, gather
from shardwise.conversion import ome
from shardwise.conversion.ledger import Ledger, as_text
from shardwise.conversion.options import ConvertOptions
from shardwise.conversion.steps import Flags
from shardwise.conversion.survey import Survey
from shardwise.errors import InvalidArgumentError, MetadataError
from shardwise.format import v2
from shardwise.format.documents import Document
from shardwise.format.metadata import ArrayMetadata
from shardwise.nodes import recovery
from shardwise.nodes.claim import read_marker, read_task
from shardwise.nodes.commit import Commit
from shardwise.nodes.parents import Parents
from shardwise.storage.base import Storage
from shardwise.store.contract import scratch_name

# The fields of either format that say how an array's objects are named and encoded.
_ENCODING = (
    *("chunk_grid", "chunk_key_encoding", "codecs", "data_type", "fill_value"),
    *("chunks", "compressor", "dimension_separator", "dtype", "filters", "order"),
)
_PACKING = "_FillValue", "_Unsigned", "add_offset", "calendar", "missing_value", "scale_factor"
_COMPRESSORS = "blosc", "crc32c", "gzip", "zstd"


class ExistingCopy:
    """Make one with `inspect`."""

    def __init__(
        self,
        survey: Survey,
        ledgers: dict[str, Ledger],
        was_interrupted: bool = False,
        may_overwrite: bool = False,
    ) -> None:
        self.store, self.survey, self.nodes = survey.store, survey, survey.nodes
        self.ledgers, self.was_interrupted = ledgers, was_interrupted
        self.may_overwrite = may_overwrite
        """Whether the user vouches that it is a copy of the source."""
        self.commit = Commit(self.store, Parents())
        self.replacements: dict[str, Commit] = {}
        """For the arrays whose objects cannot stay, by path."""
        self.arrays = {path: it for path in ledgers if (it := _if_writable(self.nodes.get(path)))}
        """Those that can be written as they are, by path."""

    @classmethod
    async def inspect(cls, store: Storage, flags: Flags) -> "ExistingCopy":
        """Unless in a dry run, it first finishes a killed update's replacements and shrinks."""
        survey, own = await Survey.of(store), await read_task(store)
        if own and not flags.dry_run:
            folders = {*survey.nodes, *survey.unreadable, *survey.unfinished}
            members = [store.child(path) for path in sorted(folders - {""})]
            tasks = await gather(read_task, members)
            left = [it for it, task in zip(members, tasks) if task.keys() & {"resizing", "staged"}]
            if left := [store] if "resizing" in own else left:
                await each(recovery.finish_what_was_left, left)
                survey = await Survey.of(store)
        arrays = [path for path, node in survey.nodes.items() if node["node_type"] == "array"]
        ledgers = await gather(lambda path: Ledger.read(store.below(path)), arrays)
        if flags.verify:  # all values are compared, whatever their versions
            ledgers = [it.without_digests() for it in ledgers]
        inner = [store.child(path) for path in arrays if path]
        was_interrupted = bool(own) or any(await gather(_was_growing, inner))
        return cls(survey, dict(zip(arrays, ledgers)), was_interrupted, flags.overwrite)

    def adapt(self, options: ConvertOptions, source: Survey) -> ConvertOptions:
        """Fills in what the options leave open with what was asked for before."""
        root, url, self.given = self.nodes[""], self.store.url, options
        if options.write_v2 and root["zarr_format"] != 2:
            raise InvalidArgumentError(
                f"{url}: is Zarr v3; --overwrite without --update replaces it"
            )
        asked = (it.options for it in self.ledgers.values() if it.options and not it.is_level)
        options = options.over(next(asked, {}))._replace(write_v2=root["zarr_format"] == 2)
        fields = ome.fields_of(root, "")
        is_around = source.nodes[""]["node_type"] == "array" and "0" in ome.level_axes(fields)
        if is_around:
            labels = options.labels or "image-label" in fields or None
            options = options._replace(levels=options.levels or 1, labels=labels)
        kind = "group" if options.levels else source.nodes[""]["node_type"]
        if kind != root["node_type"]:
            raise InvalidArgumentError(
                f"{url}: is {'a group' if kind == 'array' else 'an array'}, and so no copy that "
                "this source and these options give; --overwrite without --update replaces it"
            )
        return options

    def options_for(self, path: str, general: ConvertOptions) -> ConvertOptions:
        """Each array remembers its own layout. `general` is what `adapt` gave."""
        if not (ledger := self.ledgers.get(path)) or ledger.is_level:
            return general
        own = self.given.over(ledger.options)
        return general._replace(chunk=own.chunk, shard=own.shard, compression=own.compression)

    def added_levels(self, path: str, source: Document) -> tuple[int, bool]:
        """How many levels an image has, if more than in the source; and whether they are labels."""
        ours, theirs = (
            [*ome.objects(ome.fields_of(node, "").get("multiscales")), {}][0]
            for node in (self.nodes.get(path, {}), source)
        )
        datasets = ome.objects(ours.get("datasets"))
        if len(datasets) <= len(ome.objects(theirs.get("datasets"))):
            return 0, False
        last = self.ledgers.get(posixpath.join(path, ome.path_of(datasets[-1])))
        return len(datasets), ours.get("type") == "mode" or bool(
            last and last.options.get("labels")
        )

    def apart_from_levels(self) -> set[str]:
        """The paths of the nodes that are no image's levels."""
        named = {
            posixpath.join(path, name)
            for path, node in self.nodes.items()
            for name in ome.level_axes(ome.fields_of(node, ""))
        }
        return (
            self.nodes.keys() - named - {path for path, it in self.ledgers.items() if it.is_level}
        )

    def place(
        self, path: str, new: Document, compares_codecs: bool, may_differ: bool
    ) -> tuple[Commit, Document]:
        """Decides where an array's objects go, and returns the document that they follow.

        If its values `may_differ`, they must not be read with the old scale or epoch meanwhile.
        """
        if path not in self.ledgers:
            return self.commit, new
        old, is_repacked = self.arrays.get(path), packing_of(self.nodes[path]) != packing_of(new)
        if (
            old
            and _can_hold(old, ArrayMetadata(new), compares_codecs)
            and not (is_repacked and may_differ)
        ):
            kept = {name: old.document[name] for name in _ENCODING if name in old.document}
            if "compressor" in kept and kept["compressor"] == v2.as_stored(new)["compressor"]:
                kept["compressor"] = new["compressor"]  # which may ask for a checksum
            return self.commit, {name: new[name] for name in new if name not in _ENCODING} | kept
        self.replacements[path] = commit = Commit(self.store.below(path), Parents(), scratch_name())
        return commit, new


async def _was_growing(member: Storage) -> bool:
    """Whether an update has left its marker. One with a holder is of the member's own update."""
    marker = await read_marker(member)
    return "updating" in marker and "run" not in marker


def _if_writable(node: Document | None) -> ArrayMetadata | None:
    with contextlib.suppress(MetadataError):
        if node and node["node_type"] == "array" and not (found := ArrayMetadata(node)).edges:
            return found
    return None


def packing_of(array: Document) -> str:
    """The attributes that say what a stored number means."""
    attributes = array.get("attributes") or {}
    is_time = " since " in str(attributes.get("units"))
    return as_text([attributes.get(name) for name in (*_PACKING, *["units"] * is_time)])


def _can_hold(old: ArrayMetadata, new: ArrayMetadata, compares_codecs: bool) -> bool:
    def facts(array: ArrayMetadata) -> object:
        fill = array.fill.item() if array.dtype.hasobject else array.fill.tobytes()
        is_null = array.document.get("fill_value") is None
        codecs = [
            (codec.name, codec.settings.get("level", codec.settings.get("clevel")))
            for codec in array.codec_chain.leaves()
            if compares_codecs and codec.name in _COMPRESSORS
        ]
        return array.zarr_format, array.dtype, fill, is_null, array.chunks, array.shards, codecs

    return facts(old) == facts(new)
