"""zarr-python's reads and writes, done by shardwise. Call `enable()` before opening an array."""

from shardwise.zarr_plugin import CodecPipeline  # first, for its error if zarr is missing

# isort: split
from shardwise.zarr import calls  # noqa: F401  # a slow import, kept off zarr's loop
from shardwise.zarr.counting import stats
from shardwise.zarr.enabling import enable

__all__ = ["CodecPipeline", "enable", "stats"]
