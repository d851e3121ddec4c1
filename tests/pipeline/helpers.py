"""zarr-python's stores for a place, and its own pipeline as the oracle."""

import obstore.store
import zarr
from zarr.codecs import BytesCodec
from zarr.storage import FsspecStore, ObjectStore

OURS = {"codec_pipeline.path": "shardwise.zarr.CodecPipeline"}
LAYOUT = {"shape": (8, 8), "dtype": "int32", "chunks": (2, 2), "shards": (4, 4)}


class Mine(BytesCodec):
    """A class of the user's, which only zarr can run."""


def stock():
    return zarr.config.set({"codec_pipeline.path": "zarr.core.codec_pipeline.BatchedCodecPipeline"})


def lenient(**settings):
    settings = {"strict": False} | settings
    return zarr.config.set({f"codec_pipeline.{name}": value for name, value in settings.items()})


def create(store, **arguments):
    return zarr.create_array(store, **LAYOUT | arguments)


def read_by_stock(store, **arguments):
    with stock():
        return zarr.open_array(store, mode="r", **arguments)[...]


def through_obstore(place):
    url, options = place
    plain = {"allow_http": True}
    return ObjectStore(obstore.store.from_url(url, client_options=plain, **options or {}))


def through_s3fs(place, **more):
    url, options = place
    theirs = {
        "endpoint_url": options["endpoint"],
        "key": options["access_key_id"],
        "secret": options["secret_access_key"],
        "client_kwargs": {"region_name": options["region"]},
        "skip_instance_cache": True,
    }
    return FsspecStore.from_url(url, theirs | more)
