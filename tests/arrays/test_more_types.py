"""Low precision, records and raw bytes, against tensorstore and zarr-python."""

import json
import sys

import ml_dtypes
import numpy as np
import pytest
import tensorstore as ts
import zarr
from numpy.testing import assert_array_equal

import shardwise
from shardwise.errors import MetadataError, MissingExtraError
from shardwise.service.routes import formats
from shardwise.tools.info import describe
from shardwise.tools.read import save
from tests.support.versions import OLD_ZARR
from tests.writing.helpers import create, reopen, with_tensorstore

pytestmark = pytest.mark.filterwarnings("ignore::FutureWarning")
FLOAT8S = "e3m4 e4m3b11fnuz e4m3fn e4m3fnuz e5m2 e5m2fnuz e8m0fnu"
LOW = ["bfloat16", "float4_e2m1fn", "int2", "int4", *(f"float8_{it}" for it in FLOAT8S.split())]


def same_bits(found, expected):
    """But for the spare ones of a narrow integer."""
    assert found.dtype == expected.dtype
    assert found.astype("f4").tobytes() == expected.astype("f4").tobytes()


@pytest.mark.parametrize("driver", ["zarr", "zarr3"])
@pytest.mark.parametrize("name", LOW)
def test_low_precision_in_both_directions(tmp_path, name, driver):
    dtype = np.dtype(getattr(ml_dtypes, name))
    fill = np.array(np.nan if name.startswith(("b", "float8")) else -1).astype(dtype)
    expected = np.full((8, 8), fill)
    expected[:3] = (np.arange(24).reshape(3, 8) % 4 - 2).astype(dtype)
    spec = {"driver": driver, "kvstore": f"file://{tmp_path}/theirs"}
    layout = {"shape": (8, 8), "chunk_layout": ts.ChunkLayout(chunk_shape=(2, 4))}
    theirs = ts.open(spec, create=True, dtype=dtype, fill_value=fill, **layout).result()
    theirs[:3] = expected[:3]
    same_bits(reopen(tmp_path / "theirs")[...], expected)
    reopen(tmp_path / "theirs")[5, 1:3] = expected[5, 1:3] = 1
    same_bits(theirs.read().result(), expected)
    create(tmp_path / "ours", dtype=name, fill_value=fill)[:6] = expected[:6]
    same_bits(with_tensorstore(tmp_path / "ours"), expected)
    shardwise.convert(
        tmp_path / "theirs", tmp_path / "copy", write_v2=driver == "zarr3", verify=True
    )
    spec = {
        "driver": "zarr" if driver == "zarr3" else "zarr3",
        "kvstore": f"file://{tmp_path}/copy",
    }
    same_bits(ts.open(spec).result().read().result(), expected)


def test_low_precision_is_widened_where_a_format_lacks_it(tmp_path):
    array = create(tmp_path / "a", dtype="bfloat16", data=1.5)
    save(array, 0, tmp_path / "a.npy", False)
    assert_array_equal(np.load(tmp_path / "a.npy"), np.full(8, 1.5, "f4"), strict=True)
    assert formats.encode("json", array[0, :2]) == b"[1.5,1.5]"
    with pytest.raises(ValueError, match="fill value"):
        create(tmp_path / "b", dtype="int4", fill_value=9)


def test_a_missing_extra_is_named(tmp_path, monkeypatch):
    create(tmp_path, dtype="bfloat16")
    monkeypatch.setitem(sys.modules, "ml_dtypes", None)
    with pytest.raises(MissingExtraError, match=r"bfloat16.*shardwise\[ml\]") as caught:
        reopen(tmp_path)
    assert isinstance(caught.value, MetadataError)


RECORDS = [
    np.array([(1.5, "ab"), (-2, "c"), (0, ""), (7, "d")], [("x", "<f4"), ("name", "<U2")]),
    np.array([(1, (2, 3.5))] * 4, [("a", ">i2"), ("b", [("c", "u1"), ("d", ">f8")])]),
    np.array([(1, 2)] * 4, [("a", ">i2"), ("b", "<i4")]),
    np.array([b"abc", b"\0\0\1", b"\0\0\0", b"def"], "V3"),
]


@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("values", RECORDS, ids=lambda it: str(it.dtype))
def test_records_in_both_directions(tmp_path, values, version):
    values = values if version == 2 else values.astype(values.dtype.newbyteorder("="))
    arguments = {"dtype": values.dtype, "chunks": (2,), "fill_value": values[1]}
    theirs = zarr.create_array(tmp_path / "a", shape=(8,), zarr_format=version, **arguments)
    theirs[:4] = values
    ours = reopen(tmp_path / "a")
    assert ours[...].tolist() == [*values.tolist(), *[values[1].tolist()] * 4]
    ours[5] = values[0]
    expected = ours[...].tolist()
    assert theirs[...].tolist() == expected
    shardwise.create_array(tmp_path / "b", data=ours[...], fill_value=values[1].tolist(), chunks=2)
    for to_v2 in False, True:
        shardwise.convert(tmp_path / "a", tmp_path / str(to_v2), write_v2=to_v2, verify=True)
    reader = shardwise if OLD_ZARR else zarr  # 3.1 opens no `struct`, nor its own nested records
    for name in "b", "False", "True":
        assert reader.open_array(tmp_path / name)[...].tolist() == expected


def test_a_field_that_is_an_array_is_read_and_left_out_of_zarr_v3(tmp_path):
    shardwise.convert(shardwise.create_group(tmp_path / "empty").url, tmp_path / "g", write_v2=True)
    fields = [["id", "<u2"], ["xy", ">f4", [2]]]
    spec = {"driver": "zarr", "kvstore": f"file://{tmp_path}/g/a", "field": "xy"}
    metadata = {"dtype": fields, "shape": [3], "chunks": [3], "compressor": None}
    ts.open(spec | {"metadata": metadata}, create=True).result()[1] = [1.5, 2.5]
    assert reopen(tmp_path / "g/a")[1]["xy"].tolist() == [1.5, 2.5]
    with pytest.raises(MetadataError, match=r"left out.*g/a.*field that is an array"):
        shardwise.convert(tmp_path / "g", tmp_path / "v3")


@pytest.mark.parametrize(
    ("data_type", "fill", "expected"),
    [
        ("r16", [1, 2], b"\1\2"),
        ({"name": "structured", "configuration": {"fields": [["a", "int16"]]}}, "AQA=", (1,)),
        ({"name": "struct", "configuration": {"fields": [["a", "string"]]}}, None, None),
        ({"name": "struct", "configuration": {"fields": [["a", "int8"]] * 2}}, None, None),
        ({"name": "struct", "configuration": {"fields": [7]}}, None, None),
        ("r16", [1], None),
    ],
)
def test_other_spellings(tmp_path, data_type, fill, expected):
    create(tmp_path)
    document = json.loads((tmp_path / "zarr.json").read_text())
    (tmp_path / "zarr.json").write_text(
        json.dumps(document | {"data_type": data_type, "fill_value": fill})
    )
    if expected is None:
        with pytest.raises(MetadataError):
            reopen(tmp_path)
    else:
        assert reopen(tmp_path)[0, 0].tolist() == expected


def test_a_fill_value_with_an_unknown_field_is_bad_metadata(tmp_path):
    shardwise.create_array(tmp_path, shape=2, dtype=[("x", "i4")])
    file = tmp_path / "zarr.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | {"fill_value": {"y": 1}}))
    with pytest.raises(MetadataError, match="fill value"):
        shardwise.open(tmp_path)


@pytest.mark.parametrize("spoiled", [{"data_type": "quaternion"}, {"unheard of": {}}, None])
def test_an_array_that_cannot_be_read_hides_no_other(tmp_path, spoiled):
    root = shardwise.create_group(tmp_path / "g")
    for name in "abc":
        root.create_array(name, data=[1])
    file = tmp_path / "g/b/zarr.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | spoiled) if spoiled else "{")
    assert root.keys() == ["a", "b", "c"]
    for listing in root.members, root.arrays:
        with pytest.warns(UserWarning, match="'b' is left out"):
            assert [*dict(listing())] == ["a", "c"]
    told = describe(root.url, None)["members"]
    assert [bool(member["problem"]) for member in told.values()] == [False, True, False]
    with pytest.raises(MetadataError, match="g/b"):
        shardwise.convert(tmp_path / "g", tmp_path / "copy")
    assert shardwise.open(tmp_path / "copy").keys() == ["a", "c"]


@pytest.mark.parametrize("value", [8, [1, -9], np.int64(1000)])
def test_a_number_that_int4_cannot_hold_is_refused(tmp_path, value):
    array = shardwise.create_array(tmp_path, shape=2, dtype=ml_dtypes.int4)
    array[:] = [7, -8]
    with pytest.raises(ValueError, match="cannot be stored as int4"):
        array[:] = value
    assert array[:].tolist() == [7, -8]
