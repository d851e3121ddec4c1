"""File systems that lack locks, links or nameless files, and folders that go away."""

import errno
import fcntl
import os
import shutil
from pathlib import Path

import pytest
import zarr
from numpy.testing import assert_array_equal

import shardwise
from shardwise.errors import ConflictError, StoreError
from shardwise.store.local import LocalStore, staging
from shardwise.store.local import store as local_store
from tests.writing.helpers import counting, create, files, reopen, with_tensorstore
from tests.writing.stores import Wrapped


def failing(number):
    def call(*_, **__):
        raise OSError(number, os.strerror(number))

    return call


def for_folders(call, real=os.rename):
    return lambda source, target: (call if os.path.isdir(source) else real)(source, target)


def stop_after_one_chunk(folder, **_):
    for chunk in [*Path(folder).rglob("0")][:1]:
        chunk.unlink()
    raise OSError(errno.EIO, "stopped")


@pytest.fixture
def named(monkeypatch):
    """As on macOS and NFS, which have no O_TMPFILE."""
    monkeypatch.setattr(staging, "NAMELESS", 0)
    monkeypatch.setattr(local_store, "NAMELESS", 0)


@pytest.mark.parametrize("with_name", [False, True])
def test_creating_never_replaces_a_file_that_was_just_linked(
    tmp_path, monkeypatch, request, with_name
):
    """The file is there, goes, and comes again, at each of the creator's system calls in turn."""
    if with_name:
        request.getfixturevalue("named")
    store, file, events = LocalStore(str(tmp_path)), tmp_path / "k", []

    def after(call):
        def wrapped(*arguments, **options):
            try:
                return call(*arguments, **options)
            finally:
                if events and (event := events.pop(0)):
                    event()

        return wrapped

    def link_theirs():
        os.close(os.open(file, os.O_CREAT | os.O_EXCL))
        theirs.append(True)

    for name in ("link", "stat", "lstat"):
        monkeypatch.setattr(os, name, after(getattr(os, name)))
    for wait in range(5):
        file.write_bytes(b"old")
        theirs = []
        events[:] = [file.unlink, *[None] * wait, link_theirs]
        try:
            store.put("k", [b"ours"], if_absent=True)
        except (ConflictError, StoreError):
            theirs.clear()
        events.clear()
        assert not theirs


@pytest.mark.parametrize("links", [True, False])
@pytest.mark.parametrize("cause", [errno.ENOSYS, errno.EBADF], ids=["Lustre", "NFS"])
def test_without_locks_only_a_single_writer_may_swap(tmp_path, monkeypatch, named, cause, links):
    monkeypatch.setattr(fcntl, "flock", failing(cause))
    if not links:
        monkeypatch.setattr(os, "link", failing(errno.EPERM))
    create(tmp_path, data=5)
    array = create(tmp_path, shape=(7, 7), data=1, overwrite=True)
    array[...] = 0
    array[...] = model = counting((7, 7))
    changes = [
        lambda array: array.write((0, 0), 9),
        lambda array: array.write(slice(5), model[:5] + 1),  # which covers some shards
        lambda array: array.append([[9] * 7]),
        lambda array: array.attrs.update(a=1),
        lambda array: array.resize((7, 2)),
    ]
    before = files(tmp_path)
    for change in changes:
        with pytest.raises(StoreError, match=r"cannot lock.*single_writer=True"):
            change(array)
        assert files(tmp_path) == before
    for change in changes:
        change(reopen(tmp_path, single_writer=True))
    model[:5] += 1
    assert_array_equal(with_tensorstore(tmp_path), model[:, :2])


def test_without_links_creators_still_exclude_each_other(tmp_path, monkeypatch, named):
    monkeypatch.setattr(os, "link", failing(errno.EPERM))
    (store := LocalStore(str(tmp_path))).put("k", [b"first"], if_absent=True)
    with pytest.raises(ConflictError):
        store.put("k", [b"second"], if_absent=True)
    assert files(tmp_path) == {"k": b"first"}


def test_a_single_writer_needs_no_versions(tmp_path):
    store = Wrapped(tmp_path, versions=False)
    with pytest.raises(StoreError, match=r"no versions.*single_writer=True"):
        create(store, data=1).attrs["a"] = 1
    group = shardwise.create_group(store, overwrite=True, single_writer=True)
    array = group.create_array("a", data=[1, 1, 1])
    array[0] = 2
    array.append([3])
    assert with_tensorstore(tmp_path / "a").tolist() == [2, 1, 1, 3]


@pytest.mark.parametrize("mount_point", [False, True])
def test_a_folder_that_has_gone_is_neither_read_as_fill_nor_made_anew(tmp_path, mount_point):
    group = shardwise.create_group(tmp_path / "g")
    array = create(tmp_path / "a", data=1)
    for name in "ag":
        shutil.rmtree(tmp_path / name)
        if mount_point:
            (tmp_path / name).mkdir()
    for use in (
        lambda: array[...],
        lambda: array[0, 0],
        lambda: array.write(..., 2),
        lambda: array.write((0, 0), 2),
        lambda: array.append([[1] * 8]),
        array.stored_chunks,
        group.keys,
        lambda: group.create_group("b"),
    ):
        with pytest.raises(StoreError, match=r"gone|no longer exists|No such"):
            use()
    assert not files(tmp_path)


@pytest.mark.parametrize("name", ["a", "a/zarr.json"])
def test_a_broken_link_is_not_an_absent_member(tmp_path, name):
    group = shardwise.create_group(tmp_path / "g")
    group.create_array("a", data=[1])
    (tmp_path / "g" / name).rename(tmp_path / "away")
    (tmp_path / "g" / name).symlink_to(tmp_path / "unmounted")
    for use in (
        group.keys,
        lambda: "a" in group,
        lambda: shardwise.consolidate_metadata(group.url),
    ):
        with pytest.raises(StoreError, match="link to something that is not there"):
            use()


def test_a_file_that_vanishes_does_not_end_an_overwrite_early(tmp_path, monkeypatch):
    """Another process may delete any file between the listing and our own deletion."""
    unlink = os.unlink

    def too_late(*arguments, **options):
        unlink(*arguments, **options)
        raise FileNotFoundError(errno.ENOENT, "No such file or directory")

    zarr.create_array(tmp_path, data=counting((8,)), chunks=(1,), zarr_format=2)
    zarr.create_array(tmp_path / "c", data=counting((8,)), chunks=(1,))
    monkeypatch.setattr(os, "unlink", too_late)
    create(tmp_path, overwrite=True)
    assert [*files(tmp_path)] == ["zarr.json"]


def test_stray_chunks_are_overwritten_where_unlinking_a_folder_is_denied(tmp_path, monkeypatch):
    """macOS answers EPERM, where Linux answers EISDIR."""
    unlink = os.unlink

    def as_on_macos(path, **options):
        try:
            unlink(path, **options)
        except IsADirectoryError:
            failing(errno.EPERM)()

    create(tmp_path, data=1)
    (tmp_path / "zarr.json").unlink()
    monkeypatch.setattr(os, "unlink", as_on_macos)
    assert not create(tmp_path, overwrite=True)[...].any()


def test_overwriting_works_where_a_folder_cannot_be_renamed(tmp_path, monkeypatch):
    create(tmp_path, data=1)
    monkeypatch.setattr(os, "rename", for_folders(failing(errno.EXDEV)))
    assert (create(tmp_path, data=2, overwrite=True)[...] == 2).all()
    assert sorted(os.listdir(tmp_path)) == ["c", "zarr.json"]


@pytest.mark.parametrize("cause", [errno.EXDEV, errno.ENOTSUP, errno.ENOSYS])
def test_deleting_a_member_works_where_a_folder_cannot_be_renamed(tmp_path, monkeypatch, cause):
    group = shardwise.create_group(tmp_path / "group")
    group.create_array("array", data=[1, 2])
    group.create_group("inner")
    outside = create(tmp_path / "outside", data=1)
    (tmp_path / "group/inner/link").symlink_to(tmp_path / "outside")
    monkeypatch.setattr(os, "rename", for_folders(failing(cause)))
    del group["array"], group["inner"]
    assert os.listdir(tmp_path / "group") == ["zarr.json"]
    assert outside[...].all()


@pytest.mark.parametrize("renames", [True, False])
@pytest.mark.parametrize("deletes", [True, False])
def test_an_erasure_that_stops_halfway_leaves_no_member_with_chunks_missing(
    tmp_path, monkeypatch, renames, deletes
):
    root = shardwise.create_group(tmp_path)
    root.create_group("inner").create_array("member", data=[1, 2], chunks=1, shards=None)
    monkeypatch.setattr(shutil, "rmtree", stop_after_one_chunk)
    if not renames:
        monkeypatch.setattr(os, "rename", for_folders(failing(errno.EXDEV)))
    with pytest.raises(shardwise.StoreError):
        if deletes:
            del root["inner"]
        else:
            shardwise.create_group(tmp_path, overwrite=True)
    with pytest.raises(shardwise.NotFoundError):
        shardwise.open_array(tmp_path / "inner/member")
    monkeypatch.undo()
    shardwise.create_group(tmp_path, overwrite=True)
    assert os.listdir(tmp_path) == ["zarr.json"]


@pytest.mark.filterwarnings("ignore:Consolidated metadata")
@pytest.mark.parametrize("renames", [True, False])
@pytest.mark.parametrize("zarr_format", [3, 2])
def test_an_overwrite_that_stops_halfway_leaves_no_consolidated_copy_of_what_has_gone(
    tmp_path, monkeypatch, renames, zarr_format
):
    root = zarr.create_group(tmp_path, zarr_format=zarr_format)
    root.create_array("member", data=counting((2,)), chunks=(1,))
    zarr.consolidate_metadata(tmp_path)
    monkeypatch.setattr(shutil, "rmtree", stop_after_one_chunk)
    if not renames:
        monkeypatch.setattr(os, "rename", for_folders(failing(errno.EXDEV)))
    with pytest.raises(shardwise.StoreError):
        shardwise.create_group(tmp_path, overwrite=True)
    with pytest.raises(shardwise.NotFoundError, match=r"interrupted.*mode='r\+'"):
        shardwise.open_group(tmp_path)
    with pytest.raises(FileNotFoundError):
        zarr.open_group(tmp_path, mode="r")
    monkeypatch.undo()
    assert shardwise.open_group(tmp_path, "r+").keys() == []
    assert os.listdir(tmp_path) == ["zarr.json"]
