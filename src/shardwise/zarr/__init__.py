"""zarr-python's reads and writes, done by shardwise. Choose it in zarr's config:

    zarr.config.set({"codec_pipeline.path": "shardwise.zarr.CodecPipeline"})

zarr imports every installed pipeline, so the engine is imported only once this one is used.
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, Self

from shardwise.errors import MissingExtraError
from shardwise.zarr.counting import stats

try:
    import zarr.abc.codec
    from zarr.core.codec_pipeline import BatchedCodecPipeline
except ImportError as error:
    raise MissingExtraError(
        'this needs zarr 3.1.6 or newer: pip install "shardwise[zarr]"'
    ) from error

if TYPE_CHECKING:
    from shardwise.zarr.calls import Calls

__all__ = ["CodecPipeline", "stats"]


class CodecPipeline(zarr.abc.codec.CodecPipeline):
    """Of one array. zarr looks it up by its qualified name, so it has to be defined here."""

    def __init__(self, calls: "Calls") -> None:
        self._calls, self._stock = calls, calls.fallback.stock

    def __eq__(self, other: object) -> bool:
        return isinstance(other, CodecPipeline) and self._stock == other._stock

    def __hash__(self) -> int:
        return hash(self._stock)

    @classmethod
    def from_array_metadata_and_store(cls, array_metadata: Any, store: Any) -> Self:
        from shardwise.zarr.calls import Calls

        return cls(Calls(array_metadata))

    @classmethod
    def from_codecs(cls, codecs: Iterable[Any]) -> Any:
        """zarr's own, as there is no array: its sharding codec makes one for the inner chunks."""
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
