"""Every public name is a permanent promise: adding one means changing this file and docs/api.md.

So is every parameter, flag, variable and route. released/surface.txt has those that were released.
"""

import dataclasses
import inspect
import json
import re
from pathlib import Path

import pytest

import shardwise
from shardwise import aio, errors
from shardwise.handles.opening import CreateArguments, OpenArguments
from tests.released.surface import surface
from tests.service.running import Running, until

OPENING = "consolidate_metadata create_array create_group open open_array open_group"
NODE = "attrs read_only stats update_attributes url zarr_format"
ARRAY = f"""{NODE} append appender batch chunks dimension_names dtype explain fill_value iter_many
    nbytes ndim oindex read read_many refresh resize shape shards size stored_chunks vindex write"""
GROUP = f"{NODE} create_array create_group keys members require_group"
ERRORS = """ConflictError CorruptDataError MetadataError NotFoundError ShardwiseError StoreError
    TransientError"""
OPTIONS = """cache_bytes cache_dir cache_dir_bytes fsync max_age max_memory max_overfetch
    max_requests missing single_writer storage_options subchunk_write_order timeout
    write_empty_chunks"""
ADDED_SINCE_THE_RELEASE = {
    "shardwise convert --labels default=False",
    "shardwise convert --levels VALUE default=None",
    "shardwise verify --against VALUE default=None",
    "shardwise serve --cache-bytes VALUE default='256MiB' $SHARDWISE_CACHE_BYTES",
    "shardwise serve --cache-dir VALUE default=None $SHARDWISE_CACHE_DIR",
    "shardwise serve --cache-dir-bytes VALUE default='10GiB' $SHARDWISE_CACHE_DIR_BYTES",
    "shardwise serve --trusted-proxy VALUE default=None repeated $SHARDWISE_TRUSTED_PROXY",
    *(
        f"GET/HEAD /share/{{name}}{path}{query}"
        for path in ("", "/{path}")
        for query in ("", "?expires default=86400")
    ),
    "Array.refresh(self)",
    "Group.__delitem__",
    "aio.Group.delitem(self, path) async",
    "aio.Array.refresh(self) async",
    "Array.appender(self, axis=0)",
    "aio.Array.appender(self, axis=0)",
    "shardwise.batches(arrays, batch_size, *, rows=None, drop_last=False, shuffle=True, seed=0, "
    "epoch=0, rank=0, world_size=1, start=0)",
    "shardwise.verify(url, against=None, *, storage_options=None, progress=False)",
    "shardwise bench --json default=False",
    "shardwise verify --json default=False",
    "shardwise convert --variable VALUE default=None repeated",
    "shardwise convert --update default=False",
    "shardwise.add_levels(url, levels='auto', labels=False, *, max_memory='512MiB', "
    "storage_options=None, progress=False)",
    "shardwise levels <url>",
    "shardwise levels --endpoint VALUE default=None $SHARDWISE_ENDPOINT",
    "shardwise levels --labels default=False",
    "shardwise levels --levels VALUE default='auto'",
    "shardwise levels --max-memory VALUE default='512MiB'",
    "shardwise levels --profile VALUE default=None $SHARDWISE_PROFILE",
    "shardwise levels --region VALUE default=None $SHARDWISE_REGION",
    "errors.TimedOutError is TransientError, TimeoutError",
    "$SHARDWISE_LINK_KEY",
    "shardwise serve --config VALUE default=None $SHARDWISE_CONFIG",
    "shardwise serve --tls-cert VALUE default=None $SHARDWISE_TLS_CERT",
    "shardwise serve --tls-key VALUE default=None $SHARDWISE_TLS_KEY",
    *(
        f"shardwise {command} --token-file VALUE default=None"
        for command in ("bench", "convert", "info", "read", "verify")
    ),
    *(
        f"GET/HEAD /slice/{{name}}{path}?{query}"
        for path in ("", "/{path}")
        for query in (
            "sel default=None",
            "decode default=None cf",
            "colormap default=None gray|gray_r|ocean|ocean_r|blue-red|blue-red_r|viridis|viridis_r|"
            "magma|magma_r|inferno|inferno_r|plasma|plasma_r",
        )
    ),
    *(
        f"shardwise {command} {flag}"
        for command in ("bench", "convert", "info", "read", "serve", "verify")
        for flag in (
            "--forbidden-as-missing default=False $SHARDWISE_FORBIDDEN_AS_MISSING",
            "--references VALUE default=None repeated $SHARDWISE_REFERENCES",
        )
    ),
}


def public(thing):
    return [name for name in dir(thing) if not name.startswith("_")]


def fields(instance):
    return [field.name for field in dataclasses.fields(instance)]


def sample():
    return shardwise.create_array("memory://public-names", shape=1, dtype="u1", overwrite=True)


PINNED = {
    "shardwise": (
        lambda: [name for name in shardwise.__all__ if hasattr(shardwise, name)],
        f"""{OPENING} {ERRORS} Array Entry Group ObjectInfo Reply Store add_levels aio
        batches convert from_dask open_store verify""",
    ),
    "aio": (lambda: aio.__all__, f"{OPENING} Array Group"),
    "zarr": (lambda: shardwise.zarr.__all__, "CodecPipeline enable stats"),
    "service": (lambda: shardwise.service.__all__, "application"),
    "application(...)": (
        lambda: inspect.signature(shardwise.service.application).parameters,
        "cache_bytes config cors max_age max_slice mounts storage_options token",
    ),
    "zarr.stats": (lambda: fields(shardwise.zarr.stats()), "fallback native"),
    "errors": (
        lambda: public(errors),
        f"""{ERRORS} AccessDeniedError AlreadyExistsError InvalidArgumentError MissingExtraError
        NoSuchMemberError NotListableError ReadOnlyError ThrottledError TimedOutError""",
    ),
    "Array": (lambda: public(sample()), f"{ARRAY} to_dask"),
    "aio.Array": (lambda: public(aio.Array), ARRAY),
    "Group": (lambda: public(shardwise.Group), f"{GROUP} arrays get groups"),
    "aio.Group": (lambda: public(aio.Group), f"{GROUP} delitem getitem"),
    "appender": (lambda: public(sample().appender()), "append close flush"),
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
        """bytes bytes_ahead bytes_from_disk bytes_from_memory bytes_written cache_hits checks_saved
        general_requests hedges lean_requests limit requests retries""",
    ),
    "explain": (
        lambda: fields(sample().explain()),
        "absent_chunks bytes chunks index_requests needed_bytes requests shards",
    ),
    "verify": (
        lambda: public(shardwise.verify(sample().url)),
        "arrays chunks left_out objects ok problems without_checksum",
    ),
    "open(...)": (lambda: OpenArguments.__optional_keys__, OPTIONS),
    "create_array(...)": (
        lambda: CreateArguments.__optional_keys__,
        f"""{OPTIONS} attributes chunk_bytes chunks chunks_per_shard compressors data
        dimension_names dtype fill_value index_location overwrite shape shards zarr_format""",
    ),
    "convert(...)": (
        lambda: inspect.signature(shardwise.convert).parameters,
        """chunk compression destination dry_run labels levels max_memory overwrite progress resume
        scheduler shard source storage_options update variables verify write_v2""",
    ),
}


@pytest.mark.parametrize(("find", "names"), PINNED.values(), ids=PINNED)
def test_names_are_pinned_and_in_the_reference(find, names):
    assert sorted(find()) == sorted(names.split())
    reference = (Path(__file__).parents[1] / "docs" / "api.md").read_text("utf-8")
    documented = re.findall(r"\w+", " ".join(re.findall("`(.+?)`", reference)))
    assert not set(names.split()) - set(documented)


def released():
    return {*(Path(__file__).parent / "released" / "surface.txt").read_text("utf-8").splitlines()}


def test_parameters_flags_variables_and_routes_are_pinned():
    widened = {re.sub(r"(read_many.*\*, )", r"\1out=None, ", line) for line in released()}
    keywords = "write_v2=False, levels=None, labels=False,"
    widened = {line.replace("write_v2=False,", keywords) for line in widened}
    widened = {line.replace("*, chunk=", "*, variables=None, chunk=") for line in widened}
    widened = {line.replace("False, verify=", "False, update=False, verify=") for line in widened}
    widened = {line.replace("<mounts ", "<mounts default=None ") for line in widened}
    assert surface() == widened | ADDED_SINCE_THE_RELEASE


def test_the_released_routes_and_their_parameters_are_answered():
    """The pinned routes are those that the service describes, so ask the service itself."""
    data = Path(__file__).parent / "released" / "data" / "group-v3"
    queries = {"format": "=json", "select": "=1:3", "range": "=auto&format=png"}
    routes = [line.split()[1] for line in released() if line.startswith("GET/HEAD")]
    assert routes
    with Running(f"group={data}", f"array={data / 'counts'}") as service:
        until(lambda: service.get("/readyz").status == 200)
        for route in routes:
            name = "group" if "{path}" in route else "array"
            target = route.format(name=name, path="counts", key="zarr.json")
            target += queries.get(route.partition("?")[2], "")
            assert [service.get(target, m).status for m in ("GET", "HEAD")] == [200, 200], target


def test_the_released_defaults_of_creating(tmp_path):
    """They are passed as `**arguments`, so no signature shows them."""
    array = shardwise.create_array(tmp_path, shape=(1 << 32,), dtype="u1")
    (sharding,) = json.loads((tmp_path / "zarr.json").read_text())["codecs"]
    assert array.chunks == (1 << 20,) and 500 <= array.shards[0] >> 20 <= 2000
    assert [codec["name"] for codec in sharding["configuration"]["codecs"]] == ["bytes", "zstd"]
    assert sharding["configuration"]["index_location"] == "end"
    assert (array.fill_value, array.dimension_names, array.attrs) == (0, None, {})
    array[0] = 0
    assert array.stored_chunks() == []
    with pytest.raises(errors.AlreadyExistsError):
        shardwise.create_array(tmp_path, shape=1, dtype="u1")
