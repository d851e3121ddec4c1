"""Simulated clients that replace, delete, grow and shrink one array, and are killed meanwhile."""

import asyncio
import contextlib
import itertools
import json

import numpy as np

from shardwise import aio
from shardwise.errors import AlreadyExistsError, ConflictError, NotFoundError, StoreError
from shardwise.nodes.checks import OutdatedError
from shardwise.nodes.claim import ClaimLostError
from tests.trust import whole_model
from tests.trust.scenarios import Client, Scenario
from tests.trust.whole_model import NEVER, WIDTH, Act, WrongArrayError

REFUSALS = AlreadyExistsError, ClaimLostError, ConflictError, NotFoundError, OutdatedError


class Lives(Scenario):
    """Each process keeps the handle that it last opened, however outdated that is by now."""

    calls_each, stops_processes = 3, True

    def __init__(self, medium):
        self.medium, self.dice, self.tick = medium, medium.dice, medium.tick
        self.zarr_format, self.done, self._stamps = self.dice.choice([2, 3]), [], itertools.count(1)
        self.layouts = [self.choose_layout() for _ in range(self.dice.choice([1, 2, 3]))]
        self.layout = self.zarr_format, self.layouts
        self._acts = self.choose_acts()
        medium.delays_blind_changes = False
        if self.zarr_format == 2:
            medium.put(".zgroup", b'{"zarr_format": 2}')
        else:
            medium.put("zarr.json", b'{"zarr_format": 3, "node_type": "group"}')

    def choose_layout(self):
        dice = self.dice
        chunks = dice.choice([(2, 2), (1, WIDTH), (3, 2), (2, 3)])
        is_sharded = self.zarr_format == 3 and dice.random() < 0.7
        return {
            "dtype": dice.choice(["int32", "float32"]),
            "chunks": chunks,
            "shards": (2 * chunks[0], dice.choice([1, 2]) * chunks[1]) if is_sharded else None,
            "compressors": None,
        }

    async def connect(self, name):
        url = self.medium.connect()
        client = Client(name, url, await aio.open_group(url, "r+", **self.options(name)), [])
        if not self.done:
            await self.create(client)
            if self.dice.random() < 0.5:
                await aio.consolidate_metadata(url)
        with contextlib.suppress(NotFoundError):
            client.array[:] = [await client.root.getitem("a")]
        return client

    def acts(self):
        return self._acts

    def choose_acts(self):
        """Half of the runs keep to a few, so that those meet more often."""
        changes = [self.replace] * 3 + [self.delete, self.create, self.stream]
        changes += [self.append, self.resize] * 2
        uses = [self.write, self.read] * 2 + [self.write_in_batch, self.reopen]
        few = self.dice.sample(changes, 1) * 2 + self.dice.sample(uses, 2)
        return self.dice.choice([changes + uses, few])

    def is_refusal(self, error):
        says_why = any(words in str(error) for words in ("gone or empty", "may or may not"))
        return isinstance(error, REFUSALS) or (isinstance(error, StoreError) and says_why)

    def new_values(self, rows):
        """No two cells of a run get the same value, and none gets the fill value."""
        return np.arange(rows * WIDTH).reshape(rows, WIDTH) + 100 * next(self._stamps)

    @contextlib.contextmanager
    def noting(self, kind, **fields):
        self.done.append(act := Act(kind, self.tick(), **fields))
        yield act
        act.ended = self.tick()

    async def handle(self, client):
        if not client.array:
            await self.reopen(client)
        return client.array[0]

    async def reopen(self, client):
        if client.array and self.dice.random() < 0.5:
            return await client.array[0].refresh()
        client.array[:] = [await client.root.getitem("a")]

    async def create(self, client, overwrite=False):
        values = self.new_values(self.dice.randint(1, 7))
        values[self.dice.randrange(8) :] *= self.dice.random() < 0.7  # some objects stay absent
        attributes = self.dice.choice([{}, {"made": next(self._stamps)}])
        layout = self.dice.choice(self.layouts) | {"attributes": attributes, "overwrite": overwrite}
        with self.noting("replace" if overwrite else "create", values=values, extra=attributes):
            client.array[:] = [await client.root.create_array("a", data=values, **layout)]

    async def replace(self, client):
        await self.create(client, overwrite=True)

    async def delete(self, client):
        with self.noting("delete"), contextlib.suppress(KeyError):
            await client.root.delitem("a")

    async def append(self, client):
        array, values = await self.handle(client), self.new_values(self.dice.randint(1, 4))
        with self.noting("append", values=values) as act:
            act.length = (await array.append(values))[0]

    async def stream(self, client):
        array, values = await self.handle(client), self.new_values(self.dice.randint(2, 9))
        with self.noting("stream", values=values):
            async with array.appender() as frames:
                for row in values:
                    await frames.append(row[None])
                    await asyncio.sleep(self.dice.choice([0, 0, 0.05]))

    async def resize(self, client):
        array = await self.handle(client)
        with self.noting("resize", length=self.dice.randrange(array.shape[0] + 4)) as act:
            act.extra = array.shape[0]
            await array.resize((act.length, WIDTH))

    def new_write(self, array):
        height = (array.shards or array.chunks)[0] if self.dice.random() < 0.5 else 1
        start = self.dice.randrange(max(array.shape[0], 1)) // height * height
        rows = slice(start, min(start + height, array.shape[0]))
        return rows, self.new_values(rows.stop - rows.start)

    async def write(self, client):
        rows, values = self.new_write(array := await self.handle(client))
        with self.noting("write", values=values, start=rows.start):
            await array.write(rows, values)

    async def write_in_batch(self, client):
        array = await self.handle(client)
        with contextlib.ExitStack() as notes:
            async with array.batch():
                for _ in range(2):
                    rows, values = self.new_write(array)
                    notes.enter_context(self.noting("write", values=values, start=rows.start))
                    await array.write(rows, values)
                    await asyncio.sleep(self.dice.choice([0, 0.5]))

    async def read(self, client):
        array = await self.handle(client)
        with self.noting("read") as act:
            act.values = await array.read()

    async def look_back(self, client):
        """The next ordinary calls finish or clear what was left, and growing then shows nothing."""
        url = self.medium.below(client.url, "a")
        try:
            client.array[:] = [await aio.open_array(url, "r+")]
        except NotFoundError:
            self.done.append(Act("found none", now := self.tick(), now))
            try:
                await self.create(client)
            except AlreadyExistsError:
                # A full disk takes no marker, so nothing tells whose chunks a deletion has left.
                was_cut = any(it.kind == "delete" and it.ended == NEVER for it in self.done)
                if not (was_cut and self.medium.seen["disk full"]):
                    raise WrongArrayError("chunks of no array are in the way") from None
                await self.replace(client)
        await self.dice.choice([self.append, self.resize])(client)
        with self.noting("resize", length=client.array[0].shape[0] + 12) as act:
            act.extra = client.array[0].shape[0]
            await client.array[0].resize((act.length, WIDTH))
        await self.read(client)
        if left := [key for key in self.medium.leftovers() if key.endswith("unfinished.json")]:
            raise WrongArrayError(f"{left} is still there")

    def judge(self, all_succeeded):
        whole_model.judge(self.medium, self.done)
        listed = whole_model.listed_in_copy(self.medium.history)
        own = whole_model.document_of(self.medium.history)
        if listed is not None and listed.get("shape") != own["shape"]:
            raise WrongArrayError(f"the consolidated copy has {json.dumps(listed)}, not {own}")


class Remakes(Lives):
    """Reads meet replacements with the very same metadata, which `Lives` seldom brings about."""

    def choose_acts(self):
        self.layouts[1:] = []
        return [self.replace, self.keep_reading]

    async def create(self, client, overwrite=False):
        values, layout = self.new_values(3), self.layouts[0] | {"overwrite": overwrite}
        with self.noting("replace" if overwrite else "create", values=values, extra={}):
            client.array[:] = [await client.root.create_array("a", data=values, **layout)]

    async def keep_reading(self, client):
        for _ in range(8):
            with contextlib.suppress(NotFoundError):
                await self.read(client)
            await asyncio.sleep(self.dice.choice([0, 0.3]) * self.dice.random())
