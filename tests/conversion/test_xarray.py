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


def test_a_sparse_array_keeps_its_mask_in_v2_or_is_refused(src, dst):
    group = zarr.create_group(src)
    sparse = {"shape": (10**6,), "chunks": (1,), "dtype": "i2", "dimension_names": "x"}
    group.create_array("kept", fill_value=0, attributes={"_FillValue": -1}, **sparse)[0] = -1
    (sevens := group.create_array("sevens", fill_value=7, **sparse))[0] = 1
    with pytest.raises(ValueError, match=r"sevens: .*too many.*leave out --write-v2"):
        shardwise.convert(src, dst, write_v2=True)
    assert not dst.exists()
    sevens.attrs["_FillValue"] = 7
    shardwise.convert(src, dst, write_v2=True)
    assert len(files(dst)) < 10
    copy = xarray.open_dataset(dst, engine="zarr", consolidated=False).isel(x=slice(2))
    np.testing.assert_array_equal([copy.kept, copy.sevens], [[np.nan, 0], [1, np.nan]])


@pytest.mark.parametrize(
    ("dtype", "fill"),
    [(zarr.dtype.VariableLengthBytes(), b""), ("S2", b"\xff"), ("M8[s]", np.datetime64(5, "s"))],
)
@pytest.mark.parametrize("gap", [None, 0, 2], ids=["none", "stored", "absent"])
def test_a_mask_that_v3_lacks_is_refused_if_it_masks_a_cell(src, dst, tmp_path, dtype, fill, gap):
    layout = {"shape": (3,), "chunks": (2,), "attributes": {"_ARRAY_DIMENSIONS": ["x"]}}
    group = zarr.create_group(src, zarr_format=2)
    array = group.create_array("a", dtype=dtype, fill_value=fill, **layout)
    values = np.array([b"a", b"b", b"c"] if isinstance(fill, bytes) else [1, 2, 3], array.dtype)
    if gap is not None:
        values[gap] = fill
    array[:] = values
    zarr.create_group(other := tmp_path / "other")
    before = xarray.open_zarr(src, consolidated=False).a.load()
    for copy, make in {
        dst: lambda: shardwise.convert(src, dst, verify=True),
        other: lambda: shardwise.create_array(other / "a", data=shardwise.open(src / "a")),
    }.items():
        if before.isnull().any():
            with pytest.raises(ValueError, match="no way to in v3; keep it in v2"):
                make()
            assert not (copy / "a").exists()
        else:
            make()
            assert xarray.open_zarr(copy, consolidated=False).a.equals(before)


def test_dimensions_that_only_netcdf_names(src, dst):
    zarr.create_group(src, zarr_format=2).create_array("a", data=np.arange(1, 4))
    header = src / "a/.zarray"
    header.write_text('{"_NCZARR_ARRAY": {"dimrefs": ["/lat"]},' + header.read_text()[1:])
    shardwise.convert(src, dst)
    assert document(dst / "a")["dimension_names"] == ["lat"]
