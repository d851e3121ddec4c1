"""Creating arrays: what is refused, what is overwritten, and what others make of the result."""

import datetime
import json

import numpy as np
import pytest
import zarr
from numpy.testing import assert_array_equal

import shardwise
from shardwise import ShardwiseError
from tests.writing.helpers import counting, create, files, reopen, with_tensorstore


def codec(name, **settings):
    return {"name": name, "configuration": settings}


BAD = [
    ({"shape": (-1, 8)}, "shape"),
    ({"shape": (8.5, 8)}, "shape"),
    ({"shape": "8,8"}, "shape"),
    ({"shape": None}, "shape and dtype"),
    ({"shape": (1,) * 33, "chunks": 1, "shards": 1}, "limit"),
    ({"dtype": None}, "shape and dtype"),
    ({"dtype": "int33"}, "int33"),
    ({"dtype": object}, "dtype=str"),
    ({"dtype": [("a", "O")]}, "Python objects"),
    ({"chunks": (0, 2)}, "chunks"),
    ({"chunks": (2,)}, "2 axes"),
    ({"chunks": True}, "chunks"),
    ({"chunks": None}, "chunks"),
    ({"chunks": (3, 3)}, "whole number of chunks"),
    ({"chunks": 2**20, "shards": None}, "limit"),
    ({"chunks": 1, "shards": 2**20}, "limit"),
    ({"shards": (1, 1)}, "whole number of chunks"),
    ({"shards": False}, "shards"),
    ({"chunk_bytes": 0}, "chunk_bytes"),
    ({"chunk_bytes": "big"}, "chunk_bytes"),
    ({"chunks_per_shard": 0}, "chunks_per_shard"),
    ({"compressors": "snappy"}, "choose from zstd"),
    ({"compressors": 5}, "codec"),
    ({"compressors": "numcodecs.pickle"}, "pickle"),
    ({"compressors": codec("zstd", level=99)}, "level"),
    ({"compressors": codec("zstd", levle=1)}, "levle"),
    ({"compressors": codec("gzip", level="1")}, "level"),
    ({"compressors": codec("blosc", cname="zip")}, "zip"),
    ({"compressors": codec("numcodecs.lzma", preset=99)}, "preset|options"),
    ({"compressors": ["zstd", codec("numcodecs.shuffle", elementsize=4096)]}, "compressors"),
    ({"fill_value": 0.5}, "fill value"),
    ({"fill_value": np.nan}, "fill value"),
    ({"fill_value": 2**40}, "fill value"),
    ({"fill_value": [1, 2]}, "fill value"),
    ({"dtype": "uint8", "fill_value": -1}, "fill value"),
    ({"dtype": "float16", "fill_value": -99999}, "fill value"),
    ({"attributes": np.ones(3)}, "attributes"),
    ({"dtype": "U2", "fill_value": "long"}, "fill value"),
    ({"index_location": "middle"}, "index_location"),
    ({"subchunk_write_order": "hilbert"}, "morton"),
    ({"dimension_names": ["x"]}, "dimension_names"),
    ({"dimension_names": [1, 2]}, "dimension_names"),
    ({"attributes": {"a": object()}}, "attributes"),
    ({"attributes": ["a"]}, "attributes"),
    ({"data": np.ones((3, 3))}, "broadcast"),
    ({"data": [["x"] * 8] * 8}, "int32"),
    ({"data": [[1], [2, 3]]}, "int32"),
    ({"data": 2**40}, "int32"),
    ({"max_memory": 0}, "max_memory"),
]


@pytest.mark.parametrize(("arguments", "message"), BAD, ids=[" ".join(a) for a, _ in BAD])
def test_a_bad_argument_is_refused_before_anything_changes(tmp_path, arguments, message):
    create(tmp_path / "old", data=1)
    before = files(tmp_path)
    for name in "old", "new":
        with pytest.raises(ValueError, match=message) as refusal:
            create(tmp_path / name, overwrite=True, **arguments)
        assert isinstance(refusal.value, ShardwiseError)
    assert files(tmp_path) == before
    assert not (tmp_path / "new").exists()


def test_a_misspelled_argument_is_a_type_error(tmp_path):
    with pytest.raises(TypeError, match="compressor"):
        create(tmp_path, compressor="gzip")
    assert files(tmp_path) == {}


def test_a_refused_member_leaves_no_parents_behind(tmp_path):
    group = shardwise.create_group(tmp_path)
    with pytest.raises(ValueError, match="chunks"):
        group.create_array("a/b/c", shape=4, dtype="u1", chunks=0)
    assert [*files(tmp_path)] == ["zarr.json"]


def test_a_web_host_cannot_be_written_to(server):
    with pytest.raises(PermissionError, match="only be read"):
        create(server.http())
    assert server.log == []


def test_existing_data_needs_overwrite(writable):
    create(writable, data=1, attributes={"old": True})
    with pytest.raises(FileExistsError, match="overwrite=True"):
        create(writable)
    with pytest.raises(FileExistsError):
        shardwise.create_group(writable[0], storage_options=writable[1])
    assert reopen(writable)[0, 0] == 1
    array = create(writable, shape=8, chunks=2, shards=4, overwrite=True)
    array[0] = 5
    assert reopen(writable)[...].tolist() == [5] + [0] * 7
    assert reopen(writable).attrs == {}


def test_overwriting_spares_a_neighbour_whose_name_begins_alike(writable):
    url, options = writable
    neighbour = create((f"{url}/a2", options), data=1)
    create((f"{url}/a", options), data=2)
    create((f"{url}/a", options), overwrite=True)
    assert neighbour[...].all()


@pytest.mark.parametrize("old", ["v2 array", "group", "damaged", "chunks alone"])
def test_overwriting_leaves_nothing_of_what_was_there(tmp_path, old):
    if old == "v2 array":
        zarr.create_array(tmp_path, data=counting((8, 8)), zarr_format=2)
    elif old == "group":
        shardwise.create_group(tmp_path).create_array("a/b", data=[1])
    else:
        create(tmp_path, data=1)
        metadata = tmp_path / "zarr.json"
        metadata.write_text("{") if old == "damaged" else metadata.unlink()
    with pytest.raises(FileExistsError):
        create(tmp_path)
    assert not create(tmp_path, overwrite=True)[...].any()
    assert [*files(tmp_path)] == ["zarr.json"]


def test_overwriting_spares_a_folder_that_is_no_zarr(tmp_path):
    (tmp_path / "thesis.tex").write_text("years of work")
    create(tmp_path, overwrite=True)
    assert [*files(tmp_path)] == ["thesis.tex", "zarr.json"]


def test_overwriting_does_not_take_any_folder_named_c_for_chunks(tmp_path):
    (tmp_path / "c").mkdir()
    (tmp_path / "c/main.c").write_text("int main;")
    with pytest.raises(FileExistsError, match=r"main\.c"):
        create(tmp_path, overwrite=True)
    assert [*files(tmp_path)] == ["c/main.c"]


@pytest.mark.parametrize(
    ("link", "target"), [("raw", ""), ("a/raw", ""), ("c", "c"), ("a/c", "c"), ("f", "c/0/0")]
)
def test_overwriting_removes_a_link_and_not_what_it_points_to(tmp_path, link, target):
    create(tmp_path / "precious", data=1)
    before = files(tmp_path / "precious")
    shardwise.create_group(tmp_path / "root").create_group("a")
    (tmp_path / "root" / link).symlink_to(tmp_path / "precious" / target)
    create(tmp_path / "root", overwrite=True, data=2)
    assert not (tmp_path / "root" / link).is_symlink()
    assert files(tmp_path / "precious") == before


@pytest.mark.parametrize(("link", "target"), [("root/a", ""), ("root/a/c", "c")])
def test_overwriting_what_is_only_linked_to_is_refused(tmp_path, link, target):
    create(tmp_path / "precious", data=1)
    before = files(tmp_path / "precious")
    group = shardwise.create_group(tmp_path / "root")
    (tmp_path / link).parent.mkdir(exist_ok=True)
    (tmp_path / link).symlink_to(tmp_path / "precious" / target)
    with pytest.raises(FileExistsError, match="symbolic link"):
        group.create_array("a", data=[1], overwrite=True)
    assert files(tmp_path / "precious") == before


def test_an_array_can_be_overwritten_with_its_own_values(writable):
    old = create(writable, data=counting((8, 8)))
    assert_array_equal(create(writable, data=old, shards=None, overwrite=True), counting((8, 8)))


@pytest.mark.parametrize(
    "compressors",
    [
        None,
        [],
        "zstd",
        " GZip ",
        "blosc",
        ("zstd", "crc32c"),
        codec("zstd", level=-5, checksum=True),
        [codec("blosc", cname="lz4", shuffle="bitshuffle")],
        zarr.codecs.BloscCodec(),
        zarr.codecs.ZstdCodec(level=3),
    ],
)
def test_others_read_each_way_to_name_compressors(tmp_path, compressors):
    create(tmp_path, data=counting((8, 8)), compressors=compressors, dimension_names=["y", None])
    assert_array_equal(zarr.open_array(tmp_path)[...], counting((8, 8)))
    assert_array_equal(with_tensorstore(tmp_path), counting((8, 8)))


@pytest.mark.filterwarnings("ignore::zarr.errors.UnstableSpecificationWarning")
@pytest.mark.parametrize(
    ("dtype", "value", "fill", "read_as"),
    [
        (">i4", 258, None, 0),
        (bool, False, True, True),
        ("uint64", 2**64 - 1, 2**63 + 1, 2**63 + 1),
        ("float16", 1.5, -np.inf, -np.inf),
        (complex, 1j, 2 + 3j, 2 + 3j),
        (str, "ünï", "n/a", "n/a"),
        ("U4", "ünï", None, ""),
        (bytes, b"\0a", b"\xff", b"\xff"),
        ("S4", b"ab", "none", b"none"),
        ("M8[D]", np.datetime64("2020-02-29"), "1999-12-31", np.datetime64("1999-12-31")),
        ("M8[s]", np.datetime64(5, "s"), datetime.date(1970, 1, 2), np.datetime64(86400, "s")),
        ("m8[s]", np.timedelta64(5, "s"), np.timedelta64(1, "m"), np.timedelta64(60, "s")),
    ],
)
def test_zarr_python_reads_each_kind_of_type(tmp_path, dtype, value, fill, read_as):
    array = create(tmp_path, shape=5, dtype=dtype, chunks=2, shards=4, fill_value=fill)
    array[0] = value
    for reader in reopen(tmp_path), zarr.open_array(tmp_path):
        assert [*reader[...]] == [value] + [read_as] * 4


def test_shape_and_type_come_from_the_data(tmp_path):
    values = np.asfortranarray(counting((3, 5), ">u2"))
    array = shardwise.create_array(tmp_path, data=values)
    assert (array.shape, array.dtype) == ((3, 5), np.dtype("u2"))
    assert_array_equal(with_tensorstore(tmp_path), values)


def test_numpy_numbers_are_stored_as_json(tmp_path):
    sizes = np.array([8, 8])
    attributes = {"n": np.int8(1), "scale": np.array([0.5, 2]), "pair": (1, 2)}
    create(tmp_path, shape=sizes, chunks=sizes // 4, shards=np.int64(4), attributes=attributes)
    stored = json.loads((tmp_path / "zarr.json").read_text())
    assert stored["shape"] == [8, 8]
    assert stored["attributes"] == {"n": 1, "scale": [0.5, 2], "pair": [1, 2]}
