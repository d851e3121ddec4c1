import json
import zipfile

import numcodecs
import numpy as np
import pytest
import tensorstore
import zarr

import shardwise
from shardwise.conversion import zipping
from tests.conversion.helpers import assert_holds, counting, files, image, v2_array, v2_group


def members(path):
    with zipfile.ZipFile(path) as archive:
        return {name: archive.read(name) for name in archive.namelist()}


@pytest.mark.parametrize("small", [False, True])
def test_it_is_the_folder_in_one_file_as_rfc_9_asks(src, dst, tmp_path, monkeypatch, small):
    if small:
        monkeypatch.setattr(zipping, "WIDE", 300)
        monkeypatch.setattr(zipping, "HELD", 300)
    full, _ = image(src, "yx", [(40, 40), (20, 20)], (8, 8))
    (src / "é.txt").write_bytes(b"")
    for place in dst, (file := tmp_path / "new/image.ozx"):
        shardwise.convert(src, place, shard="16,16", levels=3, verify=True)
    assert [*file.parent.iterdir()] == [file] and members(file) == files(dst)
    with zipfile.ZipFile(file) as archive:
        listed = archive.infolist()
        about = json.loads(archive.comment)["ome"]
    assert about == {"version": "0.5", "zipFile": {"centralDirectory": {"jsonFirst": True}}}
    first = ["zarr.json", "0/zarr.json", "1/zarr.json", "2/zarr.json"]
    assert [it.filename for it in listed[:4]] == first and listed[0].header_offset == 0
    assert {it.compress_type for it in listed} == {zipfile.ZIP_STORED}
    spec = {"driver": "zip", "base": f"file://{file}", "path": "0/"}
    theirs = tensorstore.open({"driver": "zarr3", "kvstore": spec}).result().read().result()
    with zarr.storage.ZipStore(file) as store:
        for values in theirs, zarr.open_group(store, mode="r")["0"], shardwise.open(file)["0"]:
            np.testing.assert_array_equal(values[...], full)


def test_in_a_bucket(src, server):
    values = np.random.default_rng(0).integers(0, 256, (4, 4 << 20), "uint8")
    v2_array(src, values, (1, 1 << 20))
    url, options = server.s3("data/out.zip")
    for flags in {}, {"overwrite": True}, {"resume": True}:
        shardwise.convert(src, url, shard="1,-1", storage_options=options, **flags)
        assert [*server.objects] == ["data/out.zip"]
    np.testing.assert_array_equal(shardwise.open(url, storage_options=options)[...], values)
    with pytest.raises(FileExistsError, match="--overwrite"):
        shardwise.convert(src, url, storage_options=options)


@pytest.mark.parametrize("moment", ["copying", "packing"])
def test_an_unfinished_one_does_not_open_and_resumes(src, tmp_path, monkeypatch, moment):
    values, file = v2_array(src, counting((40, 40)), (4, 4)), tmp_path / "out.zip"
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(zipping._Zip, "_end", lambda *_: 1 / 0)
        end = 0.5 if moment == "copying" else 2
        shardwise.convert(src, file, shard="8,8", progress=lambda done: 1 / (done < end))
    with pytest.raises(shardwise.NotFoundError):
        shardwise.open(file)
    with pytest.raises(FileExistsError, match="--resume"):
        shardwise.convert(src, file, shard="8,8")
    shardwise.convert(src, file, shard="8,8", resume=True)
    np.testing.assert_array_equal(shardwise.open(file)[...], values)
    assert {*tmp_path.iterdir()} == {src, file}


def test_an_old_zip_stays_until_the_new_one_is_whole(src, tmp_path):
    values, file = v2_array(src, counting((40, 40)), (4, 4)), tmp_path / "out.zip"
    shardwise.convert(src, file)
    before = file.read_bytes()
    zarr.open_array(src)[0] = values[0] = 9
    with pytest.raises(shardwise.CorruptDataError, match="differs from the source"):
        shardwise.convert(src, file, resume=True)
    with pytest.raises(ZeroDivisionError):
        shardwise.convert(src, file, overwrite=True, progress=lambda _: 1 / 0)
    with pytest.raises(ValueError, match="overlaps the source"):
        shardwise.convert(file, file, overwrite=True)
    assert file.read_bytes() == before
    shardwise.convert(src, file, resume=True)
    np.testing.assert_array_equal(shardwise.open(file)[...], values)


def test_a_zip_of_other_things_is_left_alone(src, tmp_path):
    v2_array(src, counting((4,)), (2,))
    with zipfile.ZipFile(file := tmp_path / "thesis.zip", "w") as archive:
        archive.writestr("thesis.tex", "x")
    with pytest.raises(FileExistsError, match="is no Zarr"):
        shardwise.convert(src, file, overwrite=True)
    assert members(file) == {"thesis.tex": b"x"}


def test_a_conversion_that_was_begun_in_a_folder_of_that_name_resumes(src, dst, tmp_path):
    values = v2_array(src, counting((40, 40)), (4, 4))
    with pytest.raises(ZeroDivisionError):
        shardwise.convert(src, dst, shard="8,8", progress=lambda done: 1 / (done < 0.5))
    shardwise.convert(src, folder := dst.rename(tmp_path / "old.zip"), shard="8,8", resume=True)
    assert_holds(folder, values)


def test_a_zip_source_is_not_lost_under_another_name(src, tmp_path, server):
    v2_array(src, counting((8, 8)), (4, 4))
    (alias := tmp_path / "alias").symlink_to(real := tmp_path / "real")
    shardwise.convert(src, real / "o.zarr")
    shardwise.convert(src, real / "o.zarr/b.zip", levels=2)
    before = files(real)
    server.load(real, "data")
    url, options = server.s3("data/o.zarr")
    for source, target, given in [
        (alias / "o.zarr/b.zip", real / "o.zarr", None),
        (alias / "o.zarr/b.zip/1", real / "o.zarr/b.zip", None),
        (server.http("data/o.zarr/b.zip")[0], url, options),
    ]:
        with pytest.raises(ValueError, match="overlaps the source"):
            shardwise.convert(source, target, overwrite=True, storage_options=given)
    assert files(real) == before and "data/o.zarr/b.zip" in server.objects


@pytest.mark.parametrize("fault", ["damaged", "left out"])
def test_an_old_zip_is_not_replaced_by_less(src, tmp_path, fault):
    v2_group(src)
    v2_array(src / "a", counting((40, 40)), (4, 4), compressors=numcodecs.Zstd())
    shardwise.convert(src, file := tmp_path / "out.zip")
    before = file.read_bytes()
    if fault == "damaged":
        (src / "a/0.0").write_bytes(b"no zstd")
    else:
        (src / "a/.zarray").write_text("{")
    with pytest.raises(shardwise.ShardwiseError, match=r"out\.zip is left as it was"):
        shardwise.convert(src, file, overwrite=True)
    assert file.read_bytes() == before and {*tmp_path.iterdir()} == {src, file}
