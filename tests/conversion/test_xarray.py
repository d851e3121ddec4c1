"""xarray sees the same data set before and after a conversion, in either direction."""

import numpy as np
import pytest
import xarray
import zarr

import shardwise
from tests.conversion.helpers import document, files
from tests.support.versions import OLD_XARRAY

pytestmark = pytest.mark.filterwarnings("ignore")

TYPES = "? i1 u1 >i2 u4 i8 u8 f2 f4 >f8 c8 c16 U2 S2 T M8[s] m8[s]".split()  # noqa: SIM905


def choices(dtype):
    """Few values, so that the data often holds the fill value and the mask."""
    words = ["", "a", "NA"]
    by_kind = {"b": [False, True], "f": [0, -9, 0.1, np.nan, np.inf], "c": [0, 1j, -9, np.nan]}
    by_kind |= {"U": words, "S": words, "T": words} | dict.fromkeys("Mm", (0, 7, "NaT"))
    whole = [0, 7, np.iinfo(dtype).max] if dtype.kind in "iu" else None
    return np.array([np.array(value, dtype) for value in by_kind.get(dtype.kind, whole)], dtype)


def add_variable(group, name, dtype, dice):
    def pick():
        return pool[dice.integers(len(pool))]

    pool, rank, v2 = choices(dtype), int(dice.integers(4)), group.metadata.zarr_format == 2
    names, fill, attributes = [*"xyz"][:rank], pick(), {}
    if v2 and dtype.kind in "Mm":
        fill = pool[-1]  # the only one that v3 can mask
    elif v2 and dice.random() < 0.3:
        fill = None
    if dtype.kind not in "Mm" and dice.random() < 0.5:
        mask = np.asarray(pick(), dtype).item()
        if dtype.kind in "ST":
            attributes["_FillValue"] = mask.decode() if dtype.kind == "S" else mask
        elif not v2:
            attributes["_FillValue"] = xarray.backends.zarr.FillValueCoder.encode(mask, dtype)
        elif dtype.kind in "iuf":
            attributes["_FillValue"] = mask
        if v2 and dtype.kind == "S":
            del attributes["_FillValue"]  # JSON has no bytes to compare with
    if dtype.kind in "iuf" and dice.random() < 0.3:
        attributes |= {"scale_factor": 0.5, "add_offset": 3.0}
    array = group.create_array(
        name,
        shape=(3,) * rank,
        chunks=(2,) * rank,
        dtype=dtype,
        fill_value=fill,
        attributes=attributes | ({"_ARRAY_DIMENSIONS": names} if v2 else {}),
        dimension_names=None if v2 else names or None,
    )
    written = (slice(dice.integers(2, 4)),) * rank  # which may leave chunks absent
    array[written] = dice.choice(pool.astype(object), (3,) * rank).astype(dtype)[written]


def seen(path):
    data = xarray.open_dataset(path, engine="zarr", consolidated=False).load()
    for variable in data.values():
        if variable.dtype.kind in "Mm":  # in v2 their fill value shows; NaT masks nothing
            assert str(variable.attrs.pop("_FillValue", "NaT")) == "NaT"
    return data


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("code", TYPES)
def test_any_variable_there_and_back(src, dst, tmp_path, code, zarr_format):
    if OLD_XARRAY and np.dtype(code).kind in "SUT":
        pytest.skip("this xarray reads no _FillValue of a string in Zarr v3")
    dice = np.random.default_rng([TYPES.index(code), zarr_format])
    group = zarr.create_group(src, zarr_format=zarr_format)
    for number in range(10):
        add_variable(group, f"v{number}", np.dtype(code), dice)
    shardwise.convert(src, dst, write_v2=zarr_format == 3, verify=True)
    shardwise.convert(dst, tmp_path / "back", write_v2=zarr_format == 2, verify=True)
    before = seen(src)
    for after in (seen(dst), seen(tmp_path / "back")):
        xarray.testing.assert_identical(after, before)


def test_a_mask_that_cannot_be_kept_is_warned_of(src, dst, tmp_path, caplog):
    group = zarr.create_group(src)
    sparse = {"shape": (10**6,), "chunks": (1,), "dtype": "i2", "dimension_names": "x"}
    group.create_array("lost", fill_value=7, **sparse)[0] = 1
    group.create_array("kept", fill_value=0, attributes={"_FillValue": -1}, **sparse)[0] = -1
    shardwise.convert(src, dst, write_v2=True)
    assert "lost: is too sparse" in caplog.text and "kept:" not in caplog.text
    assert len(files(dst)) < 10
    kept = xarray.open_dataset(dst, engine="zarr", consolidated=False)["kept"][:2]
    np.testing.assert_array_equal(kept, [np.nan, 0])

    dates = {"dtype": "M8[s]", "fill_value": 0, "attributes": {"_ARRAY_DIMENSIONS": ["t"]}}
    zarr.create_array(tmp_path / "dates", shape=(1,), zarr_format=2, **dates)
    shardwise.convert(tmp_path / "dates", tmp_path / "new")
    assert "has no way to in v3" in caplog.text


def test_dimensions_that_only_netcdf_names(src, dst):
    zarr.create_group(src, zarr_format=2).create_array("a", data=np.arange(1, 4))
    header = src / "a/.zarray"
    header.write_text('{"_NCZARR_ARRAY": {"dimrefs": ["/lat"]},' + header.read_text()[1:])
    shardwise.convert(src, dst)
    assert document(dst / "a")["dimension_names"] == ["lat"]
