"""What concurrent reads and writes may give, judged from the bytes that were stored.

Time is a counter. A call has the ticks at which it began and ended.
"""

import itertools
import json
import math
import struct
import zlib
from typing import NamedTuple

import numpy as np
import zstandard

NEVER = 2**62
DECOMPRESS = {
    None: bytes,
    "gzip": lambda data: zlib.decompress(data, 31),
    "zstd": zstandard.ZstdDecompressor().decompress,
}


class LostWriteError(AssertionError):
    pass


class WrongReadError(AssertionError):
    pass


class WrongMetadataError(AssertionError):
    pass


class Layout(NamedTuple):
    """Of a two-dimensional int32 array at "a", whose fill value is 0."""

    shape: tuple
    chunks: tuple
    objects: tuple
    index_location: str | None
    compressor: str | None
    wrapper: str | None

    def document(self):
        plain = {"name": "bytes", "configuration": {"endian": "little"}}
        codecs = [plain] + [{"name": self.compressor}] * bool(self.compressor)
        if self.index_location:
            sharding = {"chunk_shape": self.chunks, "codecs": codecs}
            sharding |= {"index_codecs": [plain, "crc32c"], "index_location": self.index_location}
            codecs = [{"name": "sharding_indexed", "configuration": sharding}]
            codecs += [{"name": self.wrapper}] * bool(self.wrapper)
        return {
            "zarr_format": 3,
            "node_type": "array",
            "shape": self.shape,
            "data_type": "int32",
            "chunk_grid": {"name": "regular", "configuration": {"chunk_shape": self.objects}},
            "chunk_key_encoding": {"name": "default"},
            "fill_value": 0,
            "codecs": codecs,
        }

    def boxes(self):
        """Each object's key, and its part of the array."""
        starts = [range(0, length, side) for length, side in zip(self.shape, self.objects)]
        (height, width), boxes = self.objects, {}
        for y, x in itertools.product(*starts):
            boxes[f"a/c/{y // height}/{x // width}"] = np.s_[y : y + height, x : x + width]
        return boxes

    def decode(self, data):
        """An object's values, worked out without shardwise."""
        grid = [side // chunk for side, chunk in zip(self.objects, self.chunks)]
        count, empty = math.prod(grid), bytes(4 * math.prod(self.chunks))
        if data is None:
            return np.zeros(self.objects, np.int32)
        index = 0, len(data)
        if self.index_location:
            data = DECOMPRESS[self.wrapper](data)
            at = 0 if self.index_location == "start" else len(data) - 16 * count - 4
            index = struct.unpack_from(f"<{2 * count}q", data, at)
        chunks = [
            empty if offset < 0 else DECOMPRESS[self.compressor](data[offset : offset + length])
            for offset, length in zip(index[::2], index[1::2])
        ]
        values = np.frombuffer(b"".join(chunks), "<i4").reshape(*grid, *self.chunks)
        return values.transpose(0, 2, 1, 3).reshape(self.objects)


class Call(NamedTuple):
    began: int
    ended: int
    """NEVER for a write that was not acknowledged: it may land or not."""
    values: np.ndarray
    """Shaped like the array, with -1 in the cells that the call did not touch."""


def judge(layout, history, writes, reads):
    writes = [Call(-1, 0, np.zeros(layout.shape, np.int32)), *writes]
    began, ended, written = map(np.array, zip(*writes))
    began, ended = began[:, None, None], ended[:, None, None]
    for key, box in layout.boxes().items():
        states, mine = [(0, None), *history[key]], written[(slice(None), *box)]
        since = np.array([tick for tick, _ in states])
        until = np.array([*since[1:], NEVER])
        stored = np.array([layout.decode(data) for _, data in states])
        stored = stored[:, : mine.shape[1], : mine.shape[2]]
        # At each change and each acknowledgement, a cell holds the value of a write that has
        # begun, and that no acknowledged write came wholly after.
        ticks = np.union1d(since, ended[ended < NEVER])
        held, now = stored[since.searchsorted(ticks, "right") - 1], ticks[:, None, None, None]
        newest = np.where((mine >= 0) & (ended <= now), began, -1).max(1, keepdims=True)
        right = ((mine == held[:, None]) & (began < now) & (ended > newest)).any(1).all((1, 2))
        if not right.all():
            raise LostWriteError(f"{key} held\n{held[~right][0]}\nat tick {ticks[~right][0]}")
        for read in reads:
            # All that a read gives of an object is from one state that it had during the read.
            got, during = read.values[box], stored[(since < read.ended) & (until > read.began)]
            if not ((during == got) | (got == -1)).all((1, 2)).any():
                raise WrongReadError(f"{key} was read as\n{got}\nbut held\n{during}")


def stored_at(history, key, tick=NEVER):
    return next((data for since, data in reversed(history[key]) if since <= tick), None)


def document_at(history, path, tick=NEVER):
    return json.loads(stored_at(history, f"{path}/zarr.json".lstrip("/"), tick) or "null")


def values_at(layout, history, tick=NEVER):
    """The whole array, and what its last objects hold beyond its shape."""
    shape = document_at(history, "a", tick)["shape"]
    keys = [key.split("/") for key in history if key.startswith("a/c/")]
    last = np.max([[-1, -1]] + [[*map(int, key[2:])] for key in keys], axis=0)
    counts = np.maximum(last + 1, -(-np.array(shape) // layout.objects))
    padded = layout._replace(shape=tuple(counts * layout.objects))
    values = np.zeros(padded.shape, np.int32)
    for key, box in padded.boxes().items():
        values[box] = layout.decode(stored_at(history, key, tick))
    inside = values[: shape[0], : shape[1]].copy()
    values[: shape[0], : shape[1]] = 0
    return inside, values


class Append(NamedTuple):
    values: np.ndarray
    """None of them is fill, or is written by any other call."""
    ended: int = NEVER
    shape: tuple | None = None
    """As returned."""


def judge_growth(layout, history, axis, appends, resize, resized):
    """`resize` is the length that a call asked for, past all that appends alone can reach."""

    def rows(values):
        return np.moveaxis(values, axis, 0)

    final = rows(values_at(layout, history)[0])
    lengths = [json.loads(data)["shape"][axis] for _, data in history["a/zarr.json"]]
    explained = np.arange(len(final)) < layout.shape[axis]
    if resize and len(final) >= resize:
        added = slice([length for length in lengths if length < resize][-1], resize)
        if final[added].any():
            raise LostWriteError(f"a resize added {added}, but the array is\n{final}")
        explained[added] = True
    elif resized:  # only one that failed may be taken back
        raise LostWriteError(f"a resize to {resize} was undone: the lengths were {lengths}")
    failed = [rows(call.values) for call in appends if call.ended == NEVER]
    for values, ended, shape in (call for call in appends if call.ended < NEVER):
        values = rows(values)
        place = slice(shape[axis] - len(values), shape[axis])
        for stored in rows(values_at(layout, history, ended)[0]), final:
            if not np.array_equal(stored[place], values):
                raise LostWriteError(f"appended at {place}:\n{values}\nbut stored:\n{stored}")
        explained[place] = True
    # What is left can only be appends that failed, each of them whole and once.
    for start, values in itertools.product(np.flatnonzero(~explained), failed):
        if np.array_equal(final[start : start + len(values)], values):
            explained[start : start + len(values)] = True
    left = final[layout.shape[axis] :]
    if not explained.all() or np.unique(left[left != 0]).size != np.count_nonzero(left):
        raise LostWriteError(f"no append explains {np.flatnonzero(~explained)} of\n{final}")


def judge_stream(layout, history, axis, appends, may_append_fill):
    def rows(tick=NEVER):
        return np.moveaxis(values_at(layout, history, tick)[0], axis, 0)

    final = rows()
    for values, ended, shape in (call for call in appends if call.shape):
        values = np.moveaxis(values, axis, 0)
        place = slice(shape[axis] - len(values), shape[axis])
        for stored in rows(ended), final:
            if not np.array_equal(stored[place], values):
                raise LostWriteError(f"appended at {place}:\n{values}\nbut stored:\n{stored}")
    for tick, _ in history["a/zarr.json"]:
        shown = rows(tick)[layout.shape[axis] :]
        if not (may_append_fill or shown.all()) or not np.array_equal(
            shown, final[layout.shape[axis] :][: len(shown)]
        ):
            raise WrongReadError(f"at tick {tick} the frames were\n{shown}\nand at last\n{final}")


class Attribute(NamedTuple):
    """Acknowledged. Only one client sets this name, and to ever greater values."""

    path: str
    name: str
    value: int
    ended: int


def judge_attributes(history, attributes):
    for path, name, value, ended in attributes:
        later = [tick for tick, _ in history[f"{path}/zarr.json".lstrip("/")] if tick > ended]
        for tick in ended, *later:
            document = document_at(history, path, tick) or {}
            if document.get("attributes", {}).get(name, -1) < value:
                raise LostWriteError(f"{name}={value} of {path!r} is lost at tick {tick}")


def judge_hierarchy(history, consolidated, all_succeeded):
    """`consolidated` are the groups that were acknowledged to be so."""
    paths = [key.rpartition("/")[0] for key in history if key.endswith("zarr.json")]
    nodes = {path: node for path in paths if (node := document_at(history, path))}
    copies = {path: node.pop("consolidated_metadata", None) for path, node in nodes.items()}
    for path, copy in copies.items():
        if nodes.get(path.rpartition("/")[0], {}).get("node_type") != "group":
            raise WrongMetadataError(f"{path!r} is in no group")
        if path in consolidated and not copy:
            raise WrongMetadataError(f"{path!r} is no longer consolidated")
        top = f"{path}/".lstrip("/")
        below = {p.removeprefix(top): n for p, n in nodes.items() if p and p.startswith(top)}
        if copy and all_succeeded and copy["metadata"] != below:
            wrong = {p: n for p, n in below.items() if copy["metadata"].get(p) != n}
            raise WrongMetadataError(
                f"{path!r} has consolidated {copy['metadata']},\nbut has {wrong}"
            )
