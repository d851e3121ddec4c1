"""The class behind `shardwise.zarr.CodecPipeline`, and the entry point that zarr-python finds.

zarr imports every installed pipeline, chosen or not, so the engine is loaded only on first use.
"""

import importlib
from collections.abc import Iterable
from typing import Any, Self

from shardwise.errors import MissingExtraError

try:
    import zarr.abc.codec
    from zarr.core.codec_pipeline import BatchedCodecPipeline
except ImportError as error:
    raise MissingExtraError(
        'this needs zarr 3.1.6 or newer: pip install "shardwise[zarr]"'
    ) from error


class CodecPipeline(zarr.abc.codec.CodecPipeline):
    """Reads and writes the chunks of one of zarr's arrays."""

    __module__ = "shardwise.zarr"  # zarr looks a pipeline up by its qualified name

    def __init__(self, calls: Any) -> None:
        self._calls = calls
        self._stock: zarr.abc.codec.CodecPipeline = calls.fallback.stock

    def __eq__(self, other: object) -> bool:
        return isinstance(other, CodecPipeline) and self._stock == other._stock

    def __hash__(self) -> int:
        return hash(self._stock)

    @classmethod
    def from_array_metadata_and_store(cls, array_metadata: Any, store: Any) -> Self:
        return cls(
            importlib.import_module("shardwise.zarr.calls").Calls.at_opening(array_metadata, store)
        )

    @classmethod
    def from_codecs(cls, codecs: Iterable[Any]) -> Any:
        """Gives zarr's own pipeline. zarr asks this way when it has no store, as inside a shard."""
        return BatchedCodecPipeline.from_codecs(codecs)

    async def read(self, batch_info: Iterable[Any], out: Any, drop_axes: Any = ()) -> Any:
        return await self._calls.read([*batch_info], out, drop_axes)

    async def write(self, batch_info: Iterable[Any], value: Any, drop_axes: Any = ()) -> None:
        await self._calls.write([*batch_info], value, drop_axes)

    # The rest touches no store.

    def evolve_from_array_spec(self, array_spec: Any) -> Self:
        return self

    @property
    def supports_partial_decode(self) -> bool:
        return self._stock.supports_partial_decode

    @property
    def supports_partial_encode(self) -> bool:
        return self._stock.supports_partial_encode

    def validate(self, **arguments: Any) -> None:
        self._stock.validate(**arguments)

    def compute_encoded_size(self, byte_length: int, array_spec: Any) -> int:
        return self._stock.compute_encoded_size(byte_length, array_spec)

    async def decode(self, chunk_bytes_and_specs: Any) -> Any:
        return await self._stock.decode(chunk_bytes_and_specs)

    async def encode(self, chunk_arrays_and_specs: Any) -> Any:
        return await self._stock.encode(chunk_arrays_and_specs)
