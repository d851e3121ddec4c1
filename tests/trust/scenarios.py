"""What the simulated clients do, all through `shardwise.aio`, and what they note for the model.

A scenario stores its first state, says what each process opens, and offers `acts()`.
"""

import contextlib
import json
from typing import NamedTuple

import numpy as np

from shardwise import aio
from shardwise.errors import AlreadyExistsError, MetadataError
from tests.trust import model
from tests.trust.medium import is_hidden
from tests.trust.model import NEVER, Append, Attribute, Call, Layout

MOST_CLIENTS = 4
POISON = 999_999_999
ORDERS = "morton", "lexicographic", "colexicographic", "unordered"


class Client(NamedTuple):
    """Two clients may share a process and its handles."""

    name: str
    url: object
    root: aio.Group
    array: aio.Array


class Scenario:
    """A group with the array "a" in it."""

    consolidated_share, calls_each = 0.5, 2
    on_disk_share, stops_processes = 0.1, False

    def __init__(self, medium):
        self.medium, self.dice, self.tick = medium, medium.dice, medium.tick
        self.layout, self.attributes = self.choose_layout(), []
        self.consolidated = {""} if self.dice.random() < self.consolidated_share else set()
        array = self.layout._replace(shape=self.first_shape()).document()
        root = {"zarr_format": 3, "node_type": "group"}
        if self.consolidated:
            listed = {"kind": "inline", "must_understand": False, "metadata": {"a": array}}
            root["consolidated_metadata"] = listed
        medium.put("zarr.json", json.dumps(root).encode())
        medium.put("a/zarr.json", json.dumps(array).encode())

    def choose_layout(self):
        dice = self.dice
        chunks = dice.choice([(2, 2), (1, 3), (3, 2)])
        location = dice.choice(["end", "end", "end", "start", "start", None])
        objects = (2 * chunks[0], dice.choice([2, 3]) * chunks[1]) if location else (4, 6)
        return Layout(
            self.choose_shape(objects),
            chunks if location else objects,
            objects,
            location,
            dice.choice([None, None, "zstd", "gzip"]),
            "gzip" if location and dice.random() < 0.1 else None,
        )

    def choose_shape(self, objects):
        height = self.dice.choice([objects[0], 2 * objects[0] - 1])
        return height, 2 * objects[1] - self.dice.randrange(2)

    def first_shape(self):
        return self.layout.shape

    def options(self, name):
        dice = self.dice
        on_disk = not self.medium.is_local and dice.random() < self.on_disk_share
        return {
            "cache_bytes": dice.choice([0, "auto", "auto", 1500, 1 << 20]),
            "cache_dir": self.medium.cache_dir if on_disk else None,
            "max_memory": dice.choice([None, None, 64, 600, 6000]),
            "subchunk_write_order": dice.choice(ORDERS),
        }

    async def connect(self, name):
        root = await aio.open_group(url := self.medium.connect(), "r+", **self.options(name))
        return Client(name, url, root, await root.getitem("a"))

    async def set_attribute(self, client, node=None, path="a"):
        await (node or client.array).update_attributes({client.name: (value := self.tick())})
        self.attributes.append(Attribute(path, client.name, value, self.tick()))

    def is_refusal(self, error):
        """Whether a call may end with this error, since a rival came first."""
        return False

    async def look_back(self, client):
        """Once all is quiet."""

    def judge(self, all_succeeded):
        model.judge_attributes(self.medium.history, self.attributes)
        model.judge_hierarchy(self.medium.history, self.consolidated, all_succeeded)

    def last_acts(self):
        """Those that need the array to themselves. Each takes two clients, and judges itself."""
        return []


class Cells(Scenario):
    """Reads and writes that overlap."""

    consolidated_share, calls_each = 0, 3

    def __init__(self, medium):
        super().__init__(medium)
        self.cells = np.arange(np.prod(self.layout.shape)).reshape(self.layout.shape)
        self.everything = tuple(map(slice, self.layout.shape))
        self.writes, self.reads, self.outputs = [], [], []

    def acts(self):
        return [self.write] * 3 + [self.read] * 2 + [self.read_many]

    def selection(self):
        """Within the first shape, whatever the array has grown to."""
        dice, shape = self.dice, self.layout.shape
        if (kind := dice.random()) < 0.25:
            box = dice.choice([*self.layout.boxes().values()])
            return tuple(slice(*side.indices(n)) for side, n in zip(box, shape))
        if kind < 0.35:
            return self.everything
        if kind < 0.45:
            return np.unravel_index(dice.sample(range(self.cells.size), 3), shape)
        return tuple(
            slice(*sorted(dice.sample(range(n + 1), 2)), dice.choice([1, 1, 2])) for n in shape
        )

    def call(self, began, ended, *selected):
        whole = np.full(self.layout.shape, -1, np.int32)
        for selection, values in selected:
            whole[selection] = values
        return Call(began, ended, whole)

    async def write(self, client):
        selection, began = self.selection(), self.tick()
        values = (self.cells[selection] + 1000 * began).astype(np.int32)
        values *= self.dice.random() > 0.2  # the fill value empties chunks and deletes shards
        self.writes.append(call := self.call(began, NEVER, (selection, values)))
        at = len(self.writes) - 1
        try:
            await client.array.write(selection, values)
        finally:
            values[...] = POISON  # the caller may use its array again at once
        self.writes[at] = call._replace(ended=self.tick())

    def oldest_allowed(self, client):
        """The tick from which on a read that begins now may take its values."""
        return self.tick()

    async def read(self, client, selection=None):
        selection, began = selection or self.selection(), self.oldest_allowed(client)
        self.outputs.append(out := np.full(self.cells[selection].shape, POISON, np.int32))
        try:
            await client.array.read(selection, out=out)
            self.reads.append(self.call(began, self.tick(), (selection, out)))
        finally:
            out[...] = -POISON

    async def read_many(self, client):
        selections, began = [self.selection(), self.selection()], self.tick()
        results = await client.array.read_many(selections)
        self.reads.append(self.call(began, self.tick(), *zip(selections, results)))

    async def look_back(self, client):
        """With whatever it has cached by now."""
        began, values = self.oldest_allowed(client), await client.array.read(self.everything)
        self.reads.append(self.call(began, self.tick(), (..., values)))
        stats = client.array.stats
        self.medium.seen.update(
            {
                "hedges": stats.hedges,
                "cached": stats.cache_hits,
                "trusted": stats.checks_saved,
                "bytes from memory": stats.bytes_from_memory,
                "bytes from disk": stats.bytes_from_disk,
                "bytes ahead": stats.bytes_ahead,
            }
        )

    def judge(self, all_succeeded):
        assert all((out == -POISON).all() for out in self.outputs), "wrote to a returned array"
        model.judge(self.layout, self.medium.history, self.writes, self.reads)
        super().judge(all_succeeded)


class Growth(Cells):
    """Appends, a resize and attributes, beside writes to the cells that were there at first."""

    consolidated_share, calls_each = 0.25, 2
    LONGEST_APPEND = 3

    def __init__(self, medium):
        self.axis = medium.dice.randrange(2)
        super().__init__(medium)
        self.appends, self.resize_to, self.resized = [], None, False

    def choose_shape(self, objects):
        shape = [side + self.dice.choice([-1, 0, 0, 1]) for side in objects]
        shape[self.axis] = self.dice.randrange(3, 2 * objects[self.axis] + 2)
        return tuple(max(2, length) for length in shape)

    def acts(self):
        acts = [self.write] * 2 + [self.set_attribute] * 2 + [self.read, self.refresh]
        return acts + [self.append] * 6 + [self.resize] * (self.resize_to is None)

    def shape(self, length):
        return tuple(length if n == self.axis else side for n, side in enumerate(self.layout.shape))

    def new_values(self):
        shape = self.shape(self.dice.randint(1, self.LONGEST_APPEND))
        return (np.arange(np.prod(shape)).reshape(shape) + 1000 * self.tick()).astype(np.int32)

    async def append(self, client, factor=1):
        values = self.new_values() * factor
        self.appends.append(call := Append(values.copy()))
        at = len(self.appends) - 1
        try:
            shape = await client.array.append(values, self.axis)
        finally:
            values[...] = POISON
        self.appends[at] = Append(call.values, self.tick(), shape)

    async def resize(self, client):
        """Once, and past all appends, or it could turn out to be a shrink."""
        if self.resize_to is None:
            most = self.LONGEST_APPEND * self.calls_each * MOST_CLIENTS
            self.resize_to = self.layout.shape[self.axis] + most
            await client.array.resize(self.shape(self.resize_to))
            self.resized = True

    async def refresh(self, client):
        ends = [call.shape[self.axis] for call in self.appends if call.shape]
        await client.array.refresh()
        assert client.array.shape[self.axis] >= max(ends, default=0), "refreshed to an old shape"

    async def look_back(self, client):
        await super().look_back(client)
        await client.array.refresh()
        stored, _ = model.values_at(self.layout, self.medium.history)
        if not np.array_equal(got := await client.array.read(), stored):
            raise model.WrongReadError(f"read\n{got}\nbut stored:\n{stored}")

    def judge(self, all_succeeded):
        growth = self.axis, self.appends, self.resize_to, self.resized
        model.judge_growth(self.layout, self.medium.history, *growth)
        beyond = model.values_at(self.layout, self.medium.history)[1]
        if beyond.any() and not self.medium.leftovers():  # a marker has the next writer erase them
            raise model.LostWriteError(f"values lie beyond the shape:\n{beyond}")
        super().judge(all_succeeded)

    def last_acts(self):
        return self.dice.choice([[], [], [], [self.shrink], [self.shrink], [self.overwrite]])

    async def shrink(self, client, _):
        before, _ = model.values_at(self.layout, self.medium.history)
        shape = self.shape(self.dice.randrange(before.shape[self.axis]))
        kept = tuple(map(slice, shape))
        try:
            await client.array.resize(shape)
        finally:
            after, beyond = model.values_at(self.layout, self.medium.history)
            if not np.array_equal(after[kept], before[kept]):
                raise model.LostWriteError(f"shrinking to {shape} left\n{after}\nof\n{before}")
        assert after.shape == shape and not beyond.any(), f"{beyond}\nis left beyond {shape}"

    async def overwrite(self, client, outdated):
        await client.root.create_array("a", shape=self.layout.shape, dtype="f4", overwrite=True)

        def stored():  # a consolidated copy may be written again as it is, to see that it can be
            keys = [key for key in self.medium.history if not is_hidden(key)]
            return {
                key: data for key in keys if (data := model.stored_at(self.medium.history, key))
            }

        before = stored()
        with contextlib.suppress(MetadataError):
            await self.dice.choice([self.append, self.set_attribute])(outdated)
            raise AssertionError("a handle of the replaced array was not refused")
        assert stored() == before, "a refused handle changed something"


class Regions(Cells):
    """Each writer first grows the array to the shape that all of them need."""

    consolidated_share, calls_each = 0.5, 1

    def __init__(self, medium):
        super().__init__(medium)
        self.resized = False

    def first_shape(self):
        return tuple(self.dice.randrange(length) for length in self.layout.shape)

    def acts(self):
        return [self.resize_and_write] * 3 + [self.set_attribute]

    async def resize_and_write(self, client):
        await client.array.resize(self.layout.shape)
        self.resized = True
        await self.write(client)

    async def look_back(self, client):
        shape = model.document_at(self.medium.history, "a")["shape"]
        if self.resized and tuple(shape) != self.layout.shape:
            raise model.LostWriteError(f"an acknowledged resize was undone, to {shape}")


class Nodes(Scenario):
    """Creators under new parents, attributes and consolidation."""

    PARENTS, LEAVES = ("p", "p/q"), ("x", "p/x", "p/y", "p/q/x", "p/q/y")

    def __init__(self, medium):
        super().__init__(medium)
        self.existing = ["", "a"]

    def acts(self):
        return [self.create] * 4 + [self.annotate] * 3 + [self.consolidate] * 2 + [self.require]

    async def create(self, client):
        path, stamp = self.dice.choice(self.LEAVES), self.tick()
        # Of two acknowledged creators, one would lose its attribute.
        attributes = {(name := f"made at {stamp}"): stamp}
        try:
            if self.dice.random() < 0.5:
                await client.root.create_group(path, attributes=attributes)
            else:
                await client.root.create_array(path, shape=1, dtype="u1", attributes=attributes)
        except AlreadyExistsError:
            stored = model.document_at(self.medium.history, path)
            assert stored and name not in stored["attributes"], f"nobody else made {path}"
            self.medium.seen["came second"] += 1
        else:
            self.attributes.append(Attribute(path, name, stamp, self.tick()))
            self.existing += [path, path.rpartition("/")[0]]

    async def require(self, client):
        group = await client.root.require_group(path := self.dice.choice(self.PARENTS))
        self.existing.append(path)
        await self.set_attribute(client, group, path)

    async def annotate(self, client):
        path = self.dice.choice(self.existing)
        await self.set_attribute(client, await client.root.getitem(path), path)

    async def consolidate(self, client):
        await aio.consolidate_metadata(client.url)
        self.consolidated.add("")
