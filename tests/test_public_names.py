"""Every public name is a permanent promise: adding one means changing this file and docs/api.md."""

import dataclasses
import inspect
import re
from pathlib import Path

import pytest

import shardwise
from shardwise import aio, errors
from shardwise.aio.opening import CreateArguments, OpenArguments

OPENING = "consolidate_metadata create_array create_group open open_array open_group"
NODE = "attrs read_only stats update_attributes url zarr_format"
ARRAY = f"""{NODE} append batch chunks dimension_names dtype explain fill_value iter_many nbytes
    ndim oindex read read_many resize shape shards size stored_chunks vindex write"""
GROUP = f"{NODE} create_array create_group keys members require_group"
ERRORS = """ConflictError CorruptDataError MetadataError NotFoundError ShardwiseError StoreError
    TransientError"""
OPTIONS = "cache_bytes fsync max_memory storage_options subchunk_write_order write_empty_chunks"


def public(thing):
    return [name for name in dir(thing) if not name.startswith("_")]


def fields(instance):
    return [field.name for field in dataclasses.fields(instance)]


def sample():
    return shardwise.create_array("memory://public-names", shape=1, dtype="u1", overwrite=True)


PINNED = {
    "shardwise": (
        lambda: [name for name in shardwise.__all__ if hasattr(shardwise, name)],
        f"""{OPENING} {ERRORS} Array Entry Group ObjectInfo Reply Store aio convert from_dask
        open_store""",
    ),
    "aio": (lambda: aio.__all__, f"{OPENING} Array Group"),
    "errors": (
        lambda: public(errors),
        f"""{ERRORS} AccessDeniedError AlreadyExistsError InvalidArgumentError MissingExtraError
        NoSuchMemberError NotListableError ReadOnlyError ThrottledError""",
    ),
    "Array": (lambda: public(sample()), f"{ARRAY} to_dask"),
    "aio.Array": (lambda: public(aio.Array), ARRAY),
    "Group": (lambda: public(shardwise.Group), f"{GROUP} arrays get groups"),
    "aio.Group": (lambda: public(aio.Group), f"{GROUP} getitem"),
    "attrs": (lambda: set(public(sample().attrs)) - set(dir(dict)), "asdict put"),
    "Store": (
        lambda: public(shardwise.Store),
        "delete endpoint head list locate read read_ranges url writable write",
    ),
    "Reply": (lambda: public(shardwise.Reply), "close read stream"),
    "Entry": (lambda: shardwise.Entry._fields, "key size"),
    "ObjectInfo": (lambda: shardwise.ObjectInfo._fields, "size version"),
    "stats": (
        lambda: fields(sample().stats),
        "bytes bytes_written cache_hits hedges limit requests retries",
    ),
    "explain": (
        lambda: fields(sample().explain()),
        "absent_chunks bytes chunks index_requests needed_bytes requests shards",
    ),
    "open(...)": (lambda: OpenArguments.__optional_keys__, OPTIONS),
    "create_array(...)": (
        lambda: CreateArguments.__optional_keys__,
        f"""{OPTIONS} attributes chunk_bytes chunks chunks_per_shard compressors data
        dimension_names dtype fill_value index_location overwrite shape shards""",
    ),
    "convert(...)": (
        lambda: inspect.signature(shardwise.convert).parameters,
        """chunk compression destination dry_run max_memory overwrite progress resume scheduler
        shard source storage_options verify write_v2""",
    ),
}


@pytest.mark.parametrize(("find", "names"), PINNED.values(), ids=PINNED)
def test_names_are_pinned_and_in_the_reference(find, names):
    assert sorted(find()) == sorted(names.split())
    reference = (Path(__file__).parents[1] / "docs" / "api.md").read_text("utf-8")
    documented = re.findall(r"\w+", " ".join(re.findall("`(.+?)`", reference)))
    assert not set(names.split()) - set(documented)
