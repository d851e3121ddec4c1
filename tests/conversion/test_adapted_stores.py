"""Converting from and to stores of zarr-python, whose addresses say nothing of where they are."""

import shutil

import icechunk
import pytest
import zarr
from zarr.storage import LocalStore, MemoryStore, WrapperStore, ZipStore

import shardwise
from tests.conversion.helpers import counting, files

VALUES = counting((8,))


def wrapped(path):
    return WrapperStore(LocalStore(path))


def test_two_stores_of_one_class_do_not_overlap():
    source, target = MemoryStore(), MemoryStore()
    zarr.create_group(source).create_array("g/a", data=VALUES)
    shardwise.convert(source, target, overwrite=True)  # with nothing to erase
    assert zarr.open_array(target, path="g/a")[...].tolist() == VALUES.tolist()


@pytest.mark.parametrize("kinds", [(wrapped, str), (str, wrapped), (wrapped, wrapped)])
@pytest.mark.parametrize("paths", [("", ""), ("g/a", ""), ("", "g"), ("g", "g/a")])
def test_overwriting_never_erases_the_source(tmp_path, kinds, paths):
    zarr.create_group(tmp_path).create_array("g/a", data=VALUES)
    before = files(tmp_path)
    source, target = (kind(tmp_path / path) for kind, path in zip(kinds, paths, strict=True))
    with pytest.raises(ValueError, match="only if the source's data is not in it"):
        shardwise.convert(source, target, overwrite=True)
    assert files(tmp_path) == before


@pytest.mark.parametrize("target", ["holder", "holder/a.zip"])
def test_overwriting_never_erases_the_zip_file_of_the_source(tmp_path, target):
    zarr.create_group(tmp_path / "holder")
    with ZipStore(tmp_path / "holder/a.zip", mode="w") as store:
        zarr.create_array(store, data=VALUES)
    before = files(tmp_path)
    with pytest.raises(ValueError, match=f"{target}: is not overwritten"):
        shardwise.convert(ZipStore(store.path, mode="r"), tmp_path / target, overwrite=True)
    assert files(tmp_path) == before


@pytest.mark.parametrize("update", [False, True])
def test_icechunk_is_refused_as_a_destination(tmp_path, update):
    zarr.create_array(tmp_path / "a", data=VALUES)
    session = icechunk.Repository.create(icechunk.in_memory_storage()).writable_session("main")
    with pytest.raises(ValueError, match="icechunk takes no conversion"):
        shardwise.convert(tmp_path / "a", session.store, update=update)
    assert not session.has_uncommitted_changes


def test_a_store_that_cannot_delete_is_refused_before_any_copying(tmp_path):
    zarr.create_array(tmp_path / "a", data=VALUES)
    with ZipStore(tmp_path / "b.zip", mode="w") as target:
        zarr.core.sync.sync(target._ensure_open())
        with pytest.raises(ValueError, match=r"cannot delete.*\.zip"):
            shardwise.convert(tmp_path / "a", target)
        assert target._zf.namelist() == []


def test_the_refusal_names_what_an_interrupted_conversion_to_a_zip_left(tmp_path):
    class Gone(WrapperStore):
        async def get(self, key, *args, **options):
            if key.startswith("c/") and left.exists():
                raise RuntimeError("gone")
            return await super().get(key, *args, **options)

    source, target, left = (tmp_path / it for it in ("a", "b.zip", "b.zip.shardwise-unfinished"))
    zarr.create_array(source, data=VALUES)
    with pytest.raises(Exception, match="gone"):
        shardwise.convert(Gone(LocalStore(source)), target)
    with pytest.raises(ValueError, match=f"{left.name}: is not overwritten, since the source "):
        shardwise.convert(wrapped(source), target, overwrite=True)
    shutil.rmtree(left)
    shardwise.convert(wrapped(source), target, overwrite=True)
    with ZipStore(target, mode="r") as store:
        assert zarr.open_array(store, mode="r")[...].tolist() == VALUES.tolist()


def test_a_store_that_raises_for_keys_that_it_cannot_hold(src, dst):
    class Tiles(WrapperStore):
        async def get(self, key, prototype, byte_range=None):
            if "shardwise" in key:
                raise KeyError(key)
            return await super().get(key, prototype, byte_range)

    zarr.create_array(src, data=VALUES, chunks=(4,))
    shardwise.convert(Tiles(LocalStore(src, read_only=True)), dst, verify=True)
    assert zarr.open_array(dst)[...].tolist() == VALUES.tolist()
