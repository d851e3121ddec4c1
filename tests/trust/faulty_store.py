"""A bucket in virtual time, and one process's unreliable way to it."""

import asyncio
import functools
import hashlib
from collections.abc import AsyncIterable

from shardwise import open_store
from shardwise.errors import (
    AccessDeniedError,
    ConflictError,
    NotFoundError,
    ThrottledError,
    TransientError,
)
from shardwise.store.bucket.upload import Upload
from shardwise.store.contract import Entry, ObjectInfo, Reply
from shardwise.store.features import DeclaringStore, Features, SameObject
from tests.trust.medium import Medium, is_hidden, process


class Bucket(Medium):
    """Its guards are "swaps" (conditions on writes) and "pins" (on reads)."""

    def __init__(self, dice, without):
        super().__init__(dice)
        self.swaps, self.pins = without != "swaps", without != "pins"
        self.versions_repeat = dice.random() < 0.3  # as ETags do, for equal bytes
        self.copies, self.objects = dice.random() < 0.7, {}
        self.replies = self.uploads = 0
        self.modified = {}

    def connect(self):
        return FaultyStore(self)

    def below(self, url, path):
        return open_store(url).child(path)

    def leftovers(self):
        return [*filter(is_hidden, self.objects)]

    def held(self):
        return {"replies": self.replies, "uploads": self.uploads}

    def put(self, key, data):
        tick = self.record(key, data)
        if data is None:
            return self.objects.pop(key, None)
        version = hashlib.md5(data).hexdigest() if self.versions_repeat else str(tick)
        self.objects[key], self.modified[key] = (data, version), 1e9 + int(self.times[tick])
        return version

    def was_withdrawn_since(self, tick):
        """Whether a write that left then is so late that the array has been cleared meanwhile."""
        is_late = self.times[self.tick()] - self.times[tick] > 0.2 and not self.delays_blind_changes
        states = self.history["a/zarr.json"] + self.history["a/.zarray"] if is_late else ()
        earliest = self.times[tick] - 3  # the check that let it leave may be that old
        return any(self.times[since] > earliest and data is None for since, data in states)

    def holds(self, key, if_absent, version):
        present = self.objects.get(key, (None, None))[1]
        return not self.swaps or (present is None if if_absent else version in (None, present))


class FaultyStore(DeclaringStore):
    def __init__(self, bucket):
        self.url, self._bucket = "faulty://bucket", bucket
        self._latency = bucket.dice.choice([0.001, 0.01, 0.05])

    def features(self):
        return Features(
            SameObject(self), self.url, copy=self._copy if self._bucket.copies else None
        )

    async def _travel(self, may_be_held_up=True):
        slowness = 30 if may_be_held_up and self._bucket.strikes("delay") else 1
        await asyncio.sleep(self._latency * slowness * self._bucket.dice.uniform(0.1, 1))
        if may_be_held_up and (seconds := process.get().stalled_for):
            await asyncio.sleep(seconds)

    async def _request(self, key, perform, if_abandoned=None, is_blind_change=False):
        bucket = self._bucket
        if process.get().is_killed:
            raise AccessDeniedError(f"{key}: refused, as the process is dead")
        try:
            await self._travel(bucket.delays_blind_changes or not is_blind_change)
        except asyncio.CancelledError:
            if if_abandoned and bucket.dice.random() < 0.5:
                if_abandoned()
            raise
        if bucket.strikes("throttle"):
            raise ThrottledError(f"{key}: slow down")
        if bucket.strikes("reset"):
            raise TransientError(f"{key}: reset")
        if bucket.refuses("refusal", 0.05):
            raise AccessDeniedError(f"{key}: refused")
        try:
            return perform()
        finally:
            await self._travel()
            if bucket.strikes("lost reply"):
                raise TransientError(f"{key}: the reply was lost")

    def _look_up(self, key, version=None):
        data, present = self._bucket.objects.get(key, (None, None))
        if self._bucket.pins and version not in (None, present):
            self._bucket.seen["replaced under a read"] += 1
            raise ConflictError(f"{key}: changed")
        if data is None:
            raise NotFoundError(f"{key}: not found")
        return data, ObjectInfo(len(data), version or present)

    async def read(self, key, start=0, stop=None, *, version=None):
        def perform():
            return *self._look_up(key, version), self._bucket.modified[key]

        data, info, modified = await self._request(key, perform)
        reply = _FaultyReply(self, info, slice(start, stop).indices(len(data))[0], data[start:stop])
        reply.modified = modified
        return reply

    async def head(self, key):
        return (await self._request(key, lambda: self._look_up(key)))[1]

    async def write(self, key, body, *, if_absent=False, version=None):
        bucket = self._bucket
        if isinstance(body, AsyncIterable):
            upload = Upload(body)
            if not await upload.ends_within(1 << 30 if if_absent or version else 64):
                return (await upload.send(functools.partial(self.put_async, key), key)).result()
            body = upload.taken
        data = b"".join(body)

        left = bucket.tick()
        if version and not is_hidden(key) and bucket.dice.random() < bucket.stall_rate:
            process.get().stall(bucket.dice.uniform(5, 6))  # just as it swaps

        def perform():
            if if_absent and not is_hidden(key) and bucket.was_withdrawn_since(left):
                raise TransientError(f"{key}: reset")
            if not bucket.holds(key, if_absent, version):
                bucket.seen["lost a swap"] += 1
                raise ConflictError(f"{key}: changed by another writer")
            return bucket.put(key, data)

        def land():
            if if_absent and not is_hidden(key) and bucket.was_withdrawn_since(left):
                return
            if bucket.holds(key, if_absent, version):
                bucket.seen["landed after a cancel"] += 1
                bucket.put(key, data)

        def land_late():
            asyncio.get_running_loop().call_later(bucket.dice.uniform(0, 0.2), land)

        guarded = version and not bucket.versions_repeat
        # Where equal bytes have one version, a condition may hold again later.
        is_blind = not (if_absent or version) or (bucket.versions_repeat and key[-1].isdigit())
        return await self._request(key, perform, land_late if guarded else land, is_blind)

    async def put_async(self, key, parts, **_):
        """As obstore's: an error aborts the upload, but a cancellation leaves it open.

        That is a leak while parts are still taken. After the last, only hanging up keeps the upload
        from landing, and obstore tells nobody the id that an abort would need.
        """
        bucket, data = self._bucket, b""
        bucket.uploads += 1
        bucket.seen["multipart"] += 1
        left = bucket.tick()

        def complete():
            if not is_hidden(key) and bucket.was_withdrawn_since(left):
                raise TransientError(f"{key}: reset")
            return bucket.put(key, data)

        try:
            async for part in parts:
                data += await self._request(key, lambda part=part: bytes(part), None, True)
            try:
                version = await self._request(key, complete, None, True)
            except asyncio.CancelledError:
                bucket.seen["hung up on a completion"] += 1
                bucket.uploads -= 1
                raise
        except Exception:
            bucket.uploads -= 1
            raise
        bucket.uploads -= 1
        return version

    async def delete(self, key):
        def perform():
            self._bucket.seen["delete"] += 1
            self._bucket.put(key, None)

        await self._request(key, perform, perform, True)

    async def _copy(self, key, new_key, _):
        def perform():
            self._bucket.seen["copy"] += 1
            self._bucket.put(new_key, self._look_up(key)[0])
            return True

        return await self._request(key, perform, None, True)

    async def list(self, prefix="", *, recursive=True):
        folder = f"{prefix.strip('/')}/".lstrip("/")

        def perform():
            sizes = {}
            for key, (data, _) in self._bucket.objects.items():
                name, slash, _ = key.removeprefix(folder).partition("/")
                if key.startswith(folder):
                    whole = recursive or not slash
                    sizes[key if whole else f"{folder}{name}/"] = len(data) * whole
            return sorted(sizes.items())

        for entry in await self._request(prefix, perform):
            yield Entry(*entry)


class _FaultyReply(Reply):
    def __init__(self, store, info, start, body):
        self._store, self.info, self.start, self._body = store, info, start, body
        self._open = True
        store._bucket.replies += 1

    async def stream(self):
        try:
            yield self._body[: len(self._body) // 2]
            await self._store._travel()
            if self._store._bucket.strikes("short body"):
                raise TransientError("the body was cut short")
            yield self._body[len(self._body) // 2 :]
        finally:
            self.close()

    def close(self):
        self._store._bucket.replies -= self._open
        self._open = False
