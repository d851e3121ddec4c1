"""zarr-python's reads and writes, done by shardwise. Choose it in zarr's config:

zarr.config.set({"codec_pipeline.path": "shardwise.zarr.CodecPipeline"})
"""

from shardwise.zarr_plugin import CodecPipeline  # first, for its error if zarr is missing

# isort: split
from shardwise.zarr import calls  # noqa: F401  # a slow import, kept off zarr's loop
from shardwise.zarr.counting import stats

__all__ = ["CodecPipeline", "stats"]
