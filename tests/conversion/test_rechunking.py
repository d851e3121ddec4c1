import logging

import numpy as np
import pytest
import xarray
import zarr

import shardwise
from shardwise.conversion import copier
from shardwise.conversion.survey import LEDGER
from shardwise.format.empty import all_fill
from shardwise.plan import edit
from tests.conversion.helpers import assert_holds, files, v2_array

SERIES = {"chunk": "-1,4,4", "shard": "-1,16,16", "max_memory": "1MiB"}


def noise(shape):
    return np.random.default_rng(0).integers(0, 2**32, shape, "uint32")


@pytest.fixture
def climate(src):
    data = xarray.Dataset(
        {
            "tas": (("time", "lat", "lon"), noise((40, 12, 8))),
            "zonal": (("lat", "time"), noise((12, 40))),
            "bounds": (("lon", "nv"), noise((8, 2))),
        }
    )
    encoding = {"tas": {"chunks": (1, 12, 4)}, "bounds": {"chunks": (4, 1)}}
    data.to_zarr(src, zarr_format=2, encoding=encoding)
    return data


@pytest.mark.parametrize(
    "chunk",
    ["time=-1,lat=5", " Time = -1 , LAT: 5, ", "{'time': −1, 'lat': 5}", {"time": -1, "lat": 5}],  # noqa: RUF001
)
def test_sides_by_name(src, dst, climate, chunk):
    made = shardwise.convert(src, dst, chunk=chunk, shard="lat=10", verify=True)
    assert {it.path: (it.chunks, it.shards) for it in made} == {
        "bounds": ((4, 1), (8, 2)),
        "tas": ((40, 5, 4), (40, 10, 4)),
        "zonal": ((5, 40), (10, 40)),
    }
    xarray.testing.assert_identical(xarray.open_zarr(dst), climate)


@pytest.mark.parametrize(
    ("chunk", "cause"),
    [
        ("tim=-1", "no array has an axis named 'tim'; there are lat, lon, nv, time"),
        ("time=0", "must be"),
        ("time=-2", "such as"),
        ("time=1,4", "such as"),
        ("time=1,time=2", "twice"),
        ({"time": 1.5}, "whole numbers"),
    ],
)
def test_a_slip_is_refused(src, dst, climate, chunk, cause):
    with pytest.raises(ValueError, match=cause):
        shardwise.convert(src, dst, chunk=chunk)
    assert not dst.exists()


def chunk_traffic(server):
    log = [it for it in server.take_log() if "/c/" in it.key and it.method == "GET"]
    return len(log), sum(it.sent for it in log)


@pytest.mark.parametrize("chunk", ["-1,10,10", "1,-1,-1", "20,50,50"])
@pytest.mark.usefixtures("steady")
def test_a_sharded_source_is_read_once_in_large_requests(src, dst, server, chunk):
    values = noise((64, 256, 256))
    zarr.create_array(src, data=values, chunks=(8, 32, 32), shards=(32, 128, 128))
    server.load(src, "data")
    url, options = server.s3()
    shardwise.convert(url, dst, chunk=chunk, storage_options=options)
    requests, size = chunk_traffic(server)
    assert requests <= 48 and size <= 1.02 * values.nbytes
    assert_holds(dst, values)


@pytest.fixture
def maps(src):
    return v2_array(src, noise((100, 90, 70)), (1, 90, 70))


@pytest.mark.usefixtures("steady")
def test_maps_become_series_in_one_pass_within_little_memory(src, dst, server, maps, caplog):
    server.load(src, "data")
    url, options = server.s3()
    with caplog.at_level(logging.INFO, "shardwise"):
        shardwise.convert(url, dst, storage_options=options, dry_run=True, **SERIES)
    assert "reads about 2.4 MiB of the source, which stores 2.4 MiB" in caplog.text
    assert "through a temporary array" in caplog.text and "will rewrite 100 steps" in caplog.text
    shares = []
    shardwise.convert(url, dst, storage_options=options, progress=shares.append, **SERIES)
    read = [it.key for it in server.take_log() if it.method == "GET" and it.key.endswith(".0.0")]
    assert len(read) == len(set(read)) == 100 and shares[-2] == pytest.approx(1)
    assert_holds(dst, maps)
    assert {path.name for path in dst.iterdir()} == {"c", "zarr.json", LEDGER}


@pytest.mark.parametrize("share", [0.2, 0.8])
@pytest.mark.parametrize("memory", ["1MiB", "1.5MiB", "512MiB"])
def test_two_passes_resume_with_any_memory(src, dst, maps, share, memory):
    with pytest.raises(ZeroDivisionError):
        shardwise.convert(src, dst, progress=lambda done: 1 / (done < share), **SERIES)
    assert (dst / ".shardwise-temporary").exists()
    shardwise.convert(src, dst, resume=True, verify=True, **SERIES | {"max_memory": memory})
    assert_holds(dst, maps)
    assert {path.name for path in dst.iterdir()} == {"c", "zarr.json", LEDGER}
    before = files(dst)
    shardwise.convert(src, dst, resume=True, **SERIES)
    assert files(dst) == before


def test_a_stale_temporary_array_never_passes_for_the_source(src, dst, maps):
    with pytest.raises(ZeroDivisionError):
        shardwise.convert(src, dst, progress=lambda done: 1 / (done < 0.4), **SERIES)
    zarr.open_array(src)[0] = maps[0] = 7
    with pytest.raises(shardwise.CorruptDataError, match="differs from the source"):
        shardwise.convert(src, dst, resume=True, **SERIES)
    shardwise.convert(src, dst, resume=True, **SERIES)
    assert_holds(dst, maps)


@pytest.mark.parametrize("spoil", [lambda data: data[:-1], lambda data: bytes(16) + data[16:]])
def test_a_damaged_result_of_two_passes_is_made_again(src, dst, maps, spoil):
    with pytest.raises(ZeroDivisionError):
        shardwise.convert(src, dst, progress=lambda done: 1 / (done < 0.8), **SERIES)
    shard = next(dst.glob("c/0/*/[0-9]"))
    shard.write_bytes(spoil(shard.read_bytes()))
    with pytest.raises(shardwise.CorruptDataError, match="damaged"):
        shardwise.convert(src, dst, resume=True, verify=True, **SERIES)
    shardwise.convert(src, dst, resume=True, **SERIES)
    assert_holds(dst, maps)


def test_damage_in_the_first_of_two_passes_is_not_filled_in(src, dst, maps):
    sound = (src / "7.0.0").read_bytes()
    (src / "7.0.0").write_bytes(sound[:99])
    with pytest.raises(shardwise.CorruptDataError, match=r"7\.0\.0"):
        shardwise.convert(src, dst, **SERIES)
    assert not (dst / "c").exists()
    (src / "7.0.0").write_bytes(sound)
    shardwise.convert(src, dst, resume=True, **SERIES)
    assert_holds(dst, maps)


@pytest.mark.parametrize("seed", range(12))
def test_any_layout_to_any_other(src, dst, seed):
    dice = np.random.default_rng(seed)
    shape = dice.integers(60, 110, 3)

    def sides():
        return tuple(int(dice.choice([3, 7, length // 2, length])) for length in shape)

    old, new = sides(), sides()
    values = noise(shape)
    values[: shape[0] // 3] = 5
    zarr.create_array(src, data=values, chunks=(*old[:2], max(30, old[2])), fill_value=5)
    shard = ["auto", "none", "superchunk"][seed % 3]
    chunk = (max(30, new[0]), *new[1:])
    shardwise.convert(src, dst, chunk=chunk, shard=shard, max_memory="1MiB", verify=True)
    assert_holds(dst, values)


def test_absent_chunks_are_written_out_by_way_of_an_empty_temporary_array(src, dst, caplog):
    layout = {"shape": (100, 90, 70), "chunks": (1, 90, 70), "dimension_names": ["t", "y", "x"]}
    zarr.create_array(src, dtype="u4", fill_value=5, attributes={"_FillValue": 9}, **layout)
    options = {"chunk": "-1,7,7", "write_v2": True, "max_memory": "1MiB"}
    with caplog.at_level("INFO", "shardwise"):
        shardwise.convert(src, dst, dry_run=True, **options)
    assert "temporary array" in caplog.text
    shardwise.convert(src, dst, **options)
    assert_holds(dst, np.full(layout["shape"], 5))


@pytest.mark.parametrize(
    ("old", "new", "shard"),
    [
        ((1, 1 << 16), (1 << 16, 1), "auto"),
        ((64, 64), (1, 1 << 16), "none"),
        ((64, 64), (99, 99), "auto"),
    ],
)
def test_a_vast_sparse_array_costs_what_it_holds(src, dst, old, new, shard, monkeypatch):
    array = zarr.create_array(src, shape=(2**30, 2**30), chunks=old, dtype="u1", fill_value=3)
    places = [(5, 7), (70, 7000), (2**29, 2**28), (2**30 - 1, 2**30 - 1)]
    for at in places:
        array[at] = 0
    looked_at = []

    def counted(stack, fill):
        looked_at.append(stack.size)
        assert sum(looked_at) < 4 << 20
        return all_fill(stack, fill)

    monkeypatch.setattr(edit, "all_fill", counted)
    shardwise.convert(src, dst, chunk=new, shard=shard)
    made = shardwise.open_array(dst)
    assert [made[at] for at in places] == [0] * 4 and len(made.stored_chunks()) == 4


@pytest.mark.parametrize("seed", range(6))
def test_sparse_values_in_any_layout(src, dst, seed, monkeypatch):
    monkeypatch.setattr(copier, "LEAST_NARROWED", 1)
    dice = np.random.default_rng(seed)
    old, new = (tuple(dice.choice([2, 5, 60, 200], 2).tolist()) for _ in range(2))
    values = np.full((301, 203), np.nan)
    values[dice.integers(301, size=6), dice.integers(203, size=6)] = dice.integers(3, size=6)
    shardwise.create_array(src, data=values, chunks=old, fill_value=np.nan)
    shard = ["auto", "none", "superchunk"][seed % 3]
    shardwise.convert(src, dst, chunk=new, shard=shard, max_memory="1MiB", verify=True)
    np.testing.assert_array_equal(shardwise.open_array(dst)[...], values)
