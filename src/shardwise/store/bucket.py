"""The contract on a cloud bucket, through obstore. Its methods run on the runtime's loop."""

import asyncio
import os
from abc import abstractmethod
from collections.abc import AsyncIterable, AsyncIterator, Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, Literal

import obstore

from shardwise import runtime
from shardwise.errors import AccessDeniedError, InvalidArgumentError, StoreError, TransientError
from shardwise.store import forked
from shardwise.store.contract import Body, Buffer, Entry, ObjectInfo, Reply, Store
from shardwise.store.failures import Failure, translate
from shardwise.store.remote import (
    CONNECT_TIMEOUT,
    SILENCE_TIMEOUT,
    changed,
    check_options,
    empty_reply,
    is_on,
)
from shardwise.store.upload import MIN_PART, Streamed, Upload

METADATA_TIMEOUT = 1
"""Seconds to wait for the credentials of a cloud machine, which this may not be."""

_STREAM_PIECE = 256 << 10
_SMALL_BODY = 2 * MIN_PART  # up to here, one PUT beats the three round trips of a multipart upload
_SLOWEST_UPLOAD = 32 << 10  # bytes a second

# obstore's `timeout` covers a whole body, and its `read_timeout` cuts an upload that is moving.
_ROLES: dict[str, tuple[dict[str, str], int]] = {
    "read": ({"timeout": "7d", "read_timeout": f"{SILENCE_TIMEOUT}s"}, 0),
    "write": ({"timeout": "7d"}, 0),
    "multipart": ({"timeout": "20m"}, 6),  # a stream cannot be replayed, so parts are retried here
}


@dataclass(repr=False)
class Connection:
    """What a process keeps for one bucket and one set of options."""

    config: dict[str, Any] | None = None
    """obstore's arguments, once the credentials have been found."""
    found_no_credentials: bool = False
    clients: dict[str, Any] = field(default_factory=dict)
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)


class BucketStore(Store):
    """A cheap description that pickles. Its clients belong to the runtime."""

    _scheme: ClassVar[str]
    _client_class: ClassVar[Any]
    _known: ClassVar[frozenset[str]]
    _aliases: ClassVar[dict[str, str]]
    _variables: ClassVar[tuple[str, ...]]
    """Environment variables that decide whose requests go where."""
    _address_option: ClassVar[str]
    _version_field: ClassVar[Literal["e_tag", "version"]]
    _largest_put: ClassVar[int]

    def __init__(self, bucket: str, options: Mapping[str, Any]) -> None:
        self.url, self._bucket = f"{self._scheme}://{bucket}", bucket
        self._options = options = self._respell(options)
        check_options(self.url, options, self._known)
        self._forbidden_as_missing = is_on(options.pop("forbidden_as_missing", False))
        if not str(options.get(self._address_option, "http://")).startswith(
            ("http://", "https://")
        ):
            raise InvalidArgumentError(
                f"{self.url}: {self._address_option} must start with http:// or https://"
            )
        variables = [os.environ.get(name) for name in self._variables]
        self._identity = repr(
            (self.url, options, id(options.get("credential_provider")), variables)
        )

    def _respell(self, options: Mapping[str, Any]) -> dict[str, Any]:
        spelled = {}
        for name, value in options.items():
            name = str(name).lower().removeprefix("aws_").removeprefix("google_")
            if name in ("config", "client_kwargs") and isinstance(value, Mapping):
                spelled.update(self._respell(value))
            elif value is not None:
                value = value.strip() if isinstance(value, str) else value
                spelled[self._aliases.get(name, name)] = value
        return spelled

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.url}>"

    @property
    def endpoint(self) -> str:
        if not (address := self._address()):
            return self.url
        scheme, _, rest = address.partition("://")
        return f"{scheme}://{rest.rpartition('@')[2].partition('/')[0]}/{self._bucket}"

    def _address(self) -> str | None:
        """Of the service, if it is not the provider's own."""
        return self._options.get(self._address_option)

    @abstractmethod
    async def _configure(self, connection: Connection) -> dict[str, Any]:
        """Find the credentials, and return obstore's arguments."""

    @abstractmethod
    def _fetches_credentials(self, config: Mapping[str, Any]) -> bool:
        """Might obstore ask some service for credentials?"""

    async def _relocate(self, client: Any, failure: Failure) -> bool:
        """If the request went to the wrong place, aim later ones better and say so."""
        return False

    def _connection(self) -> Connection:
        return runtime.current().shared(self._identity, Connection)

    async def _client(self, role: str) -> Any:
        connection = self._connection()
        if role not in connection.clients:
            async with connection.lock:
                forked.note_use()
                if connection.config is None:
                    connection.config = await self._configure(connection)
                if role not in connection.clients:
                    connection.clients[role] = self._build(connection.config, role)
        return connection.clients[role]

    def _build(self, config: Mapping[str, Any], role: str) -> Any:
        timeouts, retries = _ROLES[role]
        options: dict[str, Any] = {"connect_timeout": f"{CONNECT_TIMEOUT}s", **timeouts}
        given = config.get("client_options", {})
        if config.get(self._address_option, "").startswith("http://"):
            options["allow_http"] = True
            proxies = [given.get("proxy_url"), *map(os.environ.get, _PROXY_VARIABLES)]
            if not self._fetches_credentials(config) and "https:" not in str(proxies).lower():
                # No TLS is in play, and this skips loading the root certificates: 20 to 60 ms.
                options["allow_invalid_certificates"] = True
        options.update(given)
        if role != "read":
            options.pop("read_timeout", None)
        arguments = {**config, "client_options": options, "retry_config": {"max_retries": retries}}
        try:
            return self._client_class(self._bucket, **arguments)
        except Exception as error:
            cause = str(error).splitlines()[0]
            raise InvalidArgumentError(f"{self.url}: bad storage_options: {cause}") from None

    async def _error(
        self, error: Exception, client: Any, key: str, reading: bool = False, pinned: bool = False
    ) -> Exception:
        if await self._relocate(client, Failure.of(error)):
            return TransientError(f"{self.locate(key)}: the bucket is in another region")
        connection = self._connection()
        advice = ". No credentials were found, so the request was anonymous"
        ours = translate(
            error,
            self.locate(key),
            reading=reading,
            pinned=pinned,
            forbidden_as_missing=self._forbidden_as_missing,
            advice=advice * connection.found_no_credentials,
        )
        if connection.found_no_credentials and isinstance(ours, AccessDeniedError):
            connection.config = None  # look again next time: the user may have logged in by then
            connection.clients.clear()
        return ours

    async def read(
        self, key: str, start: int = 0, stop: int | None = None, *, version: str | None = None
    ) -> Reply:
        if forked.obstore_hangs:
            return await forked.Forwarded(self).read(key, start, stop, version=version)
        options: Any = {}
        if stop is not None:
            if stop <= start:
                return empty_reply(self.locate(key), await self._head(key, version), start, version)
            options["range"] = (start, stop)
        elif start:
            options["range"] = {"offset": start} if start > 0 else {"suffix": -start}
        # GCS is pinned by the comparison below alone: obstore could only ask for that very
        # generation, which a versioned bucket serves even when it is stale.
        if version is not None and self._version_field == "e_tag":
            options["if_match"] = version
        client = await self._client("read")
        try:
            result = await obstore.get_async(client, key, options=options)
        except Exception as error:
            ours = await self._error(error, client, key, True, version is not None)
            unsatisfiable = Failure.of(error).status == 416
            if (
                "range" in options
                and (unsatisfiable or "Range" in str(error) or "NotPartial" in str(error))
                and type(ours) is StoreError
            ):
                info = await self._head(key, version)
                if info.size is not None and info.size <= max(start, 0):
                    return empty_reply(self.locate(key), info, start, version)
                if unsatisfiable:
                    ours = TransientError(f"{self.locate(key)}: grew while it was being read")
            raise ours from None
        meta = result.meta
        if version is not None and version != meta[self._version_field]:
            del result  # hangs up
            raise changed(self.locate(key))
        return _BucketReply(self, key, result, ObjectInfo(meta["size"], meta[self._version_field]))

    async def head(self, key: str) -> ObjectInfo:
        if forked.obstore_hangs:
            return await forked.Forwarded(self).head(key)
        return await self._head(key, None)

    async def _head(self, key: str, version: str | None) -> ObjectInfo:
        client = await self._client("read")
        try:
            meta = await obstore.head_async(client, key)
        except Exception as error:
            raise await self._error(error, client, key, True, version is not None) from None
        if version not in (None, meta[self._version_field]):
            raise changed(self.locate(key))
        return ObjectInfo(meta["size"], meta[self._version_field])

    async def write(
        self, key: str, body: Body, *, if_absent: bool = False, version: str | None = None
    ) -> str | None:
        if forked.obstore_hangs:
            return await forked.Forwarded(self).write(
                key, body, if_absent=if_absent, version=version
            )
        mode: Any = "create" if if_absent else version and {self._version_field: version}
        if not isinstance(body, AsyncIterable):
            buffers = [body] if isinstance(body, Buffer) else [*body]
            if sum(map(len, buffers)) <= self._largest_put:
                return await self._put(key, buffers, mode)
            body = Streamed(buffers)
        upload = Upload(body)
        if await upload.ends_within(self._largest_put if mode else _SMALL_BODY):
            return await self._put(key, upload.taken, mode)
        if mode:
            raise InvalidArgumentError(
                f"{self.locate(key)}: a conditional write is one PUT, which holds at most "
                f"{self._largest_put:,} bytes here; write whole shards, or use smaller ones"
            )
        client = await self._client("multipart")
        put = await upload.send(client, key, self.locate(key))
        try:
            written: str | None = put.result()[self._version_field]
        except Exception as error:
            raise await self._error(error, client, key) from None
        return written

    async def _put(self, key: str, buffers: list[Buffer], mode: Any) -> str | None:
        client = await self._client("write")
        try:
            async with asyncio.timeout(120 + sum(map(len, buffers)) / _SLOWEST_UPLOAD):
                result = await obstore.put_async(
                    client, key, buffers, mode=mode or None, use_multipart=False
                )
        except TimeoutError:
            raise TransientError(f"{self.locate(key)}: the write timed out") from None
        except Exception as error:
            raise await self._error(error, client, key, pinned=isinstance(mode, dict)) from None
        return result[self._version_field]

    async def delete(self, key: str) -> None:
        if forked.obstore_hangs:
            return await forked.Forwarded(self).delete(key)
        client = await self._client("write")
        try:
            async with asyncio.timeout(SILENCE_TIMEOUT):
                await obstore.delete_async(client, key)
        except TimeoutError:
            raise TransientError(f"{self.locate(key)}: the delete timed out") from None
        except Exception as error:
            if not isinstance(error, FileNotFoundError) or Failure.of(error).code == "NoSuchBucket":
                raise await self._error(error, client, key) from None

    def list(self, prefix: str = "", *, recursive: bool = True) -> AsyncIterator[Entry]:
        if forked.obstore_hangs:
            return forked.Forwarded(self).list(prefix, recursive=recursive)
        return self._list(prefix, recursive)

    async def _list(self, prefix: str, recursive: bool) -> AsyncIterator[Entry]:
        client = await self._client("read")
        itself = prefix.strip("/")  # consoles mark a folder with an object of its name
        try:
            if recursive:
                async for page in obstore.list(client, prefix, chunk_size=1000):
                    for meta in page:
                        if meta["path"] != itself:
                            yield Entry(meta["path"], meta["size"])
                return
            found = await obstore.list_with_delimiter_async(client, prefix)
        except Exception as error:
            raise await self._error(error, client, prefix) from None
        for folder in found["common_prefixes"]:
            yield Entry(f"{folder}/", 0)
        for meta in found["objects"]:
            if meta["path"] != itself:
                yield Entry(meta["path"], meta["size"])


_PROXY_VARIABLES = ("http_proxy", "HTTP_PROXY", "all_proxy", "ALL_PROXY")


class _BucketReply(Reply):
    def __init__(self, store: Store, key: str, result: Any, info: ObjectInfo) -> None:
        self._store, self._key, self._source, self.info = store, key, result, info
        self.start, stop = result.range
        self._length = stop - self.start

    async def read(self) -> Buffer:
        try:
            body = memoryview(await self._source.bytes_async())
        except obstore.exceptions.BaseError as error:
            raise self._cut_short(Failure.of(error).detail) from None
        if len(body) != self._length:
            raise self._cut_short(f"{len(body)} of {self._length} bytes came")
        return body

    async def stream(self) -> AsyncIterator[Buffer]:
        self._source, came = self._source.stream(_STREAM_PIECE), 0
        try:
            while (piece := await anext(self._source, None)) is not None:
                came += len(piece)
                yield piece
        except obstore.exceptions.BaseError as error:
            raise self._cut_short(Failure.of(error).detail) from None
        finally:
            self.close()
        if came != self._length:
            raise self._cut_short(f"{came} of {self._length} bytes came")

    def close(self) -> None:
        self._source = None  # obstore hangs up when the last reference goes

    def _cut_short(self, cause: str) -> TransientError:
        return TransientError(f"{self._store.locate(self._key)}: the body was cut short: {cause}")
