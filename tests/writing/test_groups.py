"""Groups, attributes and consolidated metadata."""

import errno
import json
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import zarr

import shardwise
from shardwise.errors import ConflictError, StoreError
from shardwise.store.local.store import LocalStore
from tests.writing.helpers import create, files, reopen

pytestmark = pytest.mark.filterwarnings("ignore:Consolidated metadata")


def test_members_are_made_with_their_parents(writable):
    url, options = writable
    root = shardwise.create_group(url, attributes={"a": 1}, storage_options=options)
    root.create_array("labels/cells/0", data=[1, 2])
    root.create_array("/image/", data=[3])
    root.create_group("labels/empty", attributes={"b": 2})
    root = shardwise.open_group(url, storage_options=options)
    assert root.keys() == [*root] == ["image", "labels"]
    assert ([*dict(root.arrays())], [*dict(root.groups())]) == (["image"], ["labels"])
    assert root["labels"].keys() == ["cells", "empty"]
    assert root["labels/cells/0"][...].tolist() == root["labels"]["cells"]["0"][...].tolist()
    assert (root.attrs, root["labels/empty"].attrs) == ({"a": 1}, {"b": 2})
    assert "labels/cells" in root
    assert "labels/none" not in root
    with pytest.raises(KeyError, match="none"):
        root["none"]


@pytest.mark.parametrize("name", ["", "/", ".", "..", "a/../b", "a//b", "__a", "zarr.json", 0])
def test_a_bad_name_is_refused(tmp_path, name):
    root = shardwise.create_group(tmp_path / "root")
    for make in root.create_group, lambda name: root.create_array(name, data=[1], overwrite=True):
        with pytest.raises(shardwise.ShardwiseError, match="name"):
            make(name)
    assert [*files(tmp_path)] == ["root/zarr.json"]


def test_nothing_is_made_inside_an_array(tmp_path):
    root = shardwise.create_group(tmp_path)
    root.create_array("a", data=[1])
    before = files(tmp_path)
    for attempt in (
        lambda: root.require_group("a"),
        lambda: root.create_group("a/b/c"),
        lambda: root.create_array("a/c", data=[1], overwrite=True),
    ):
        with pytest.raises(FileExistsError, match="is an array"):
            attempt()
    assert files(tmp_path) == before


def test_the_modes_of_open_group(tmp_path):
    for mode in "r", "r+":
        with pytest.raises(FileNotFoundError):
            shardwise.open_group(tmp_path, mode)
    shardwise.open_group(tmp_path, "a").require_group("kept").attrs["a"] = 1
    assert shardwise.open_group(tmp_path, "a").require_group("kept").attrs == {"a": 1}
    with pytest.raises(FileExistsError):
        shardwise.open_group(tmp_path, "w-")
    assert shardwise.open_group(tmp_path, "w").keys() == []


def test_what_was_opened_for_reading_changes_nothing(tmp_path):
    shardwise.create_group(tmp_path).create_array("a", data=[1, 2], attributes={"x": 1})
    root, before = shardwise.open_group(tmp_path), files(tmp_path)
    array = root["a"]
    for change in (
        lambda: root.create_group("b"),
        lambda: root.create_array("b", data=[1]),
        lambda: root.attrs.update(x=2),
        lambda: array.attrs.pop("x"),
        lambda: array.write(0, 5),
        lambda: array.oindex.__setitem__([0], 5),
        lambda: array.resize(1),
        lambda: array.append([3]),
        lambda: array.batch().__enter__(),
    ):
        with pytest.raises(PermissionError, match=r"mode='r\+'"):
            change()
    assert files(tmp_path) == before


def test_attributes_are_stored_at_once_and_merge_with_those_of_others(writable):
    one = create(writable, attributes={"old": 0, "gone": 0})
    two = reopen(writable)
    one.attrs["one"] = {"ü": [1, None]}
    two.update_attributes({"two": 2})
    del one.attrs["gone"]
    assert one.attrs == reopen(writable).attrs == {"old": 0, "one": {"ü": [1, None]}, "two": 2}
    two.attrs.put({"only": 1})
    assert reopen(writable).attrs == {"only": 1}


def test_an_attribute_can_change_to_what_python_finds_equal(tmp_path):
    array = create(tmp_path)
    for value in 1, True, 1.0, 0.0, -0.0, [0], [False]:
        array.attrs["x"] = value
        assert repr(reopen(tmp_path).attrs["x"]) == repr(value)


def test_a_bad_attribute_changes_nothing(tmp_path):
    array = create(tmp_path, attributes={"list": [1]})
    with pytest.raises(ValueError, match="set"):
        array.attrs.update(good=1, bad={1})
    array.attrs["list"].append(2)
    assert array.attrs == reopen(tmp_path).attrs == {"list": [1]}


def test_changing_a_node_that_is_gone_does_not_bring_it_back(tmp_path):
    array = create(tmp_path)
    (tmp_path / "zarr.json").unlink()
    for change in lambda: array.attrs.update(a=1), lambda: array.resize((9, 9)):
        with pytest.raises(FileNotFoundError, match="no longer exists"):
            change()
    assert files(tmp_path) == {}


def edit(path, change):
    document = json.loads(path.read_text())
    change(document)
    path.write_text(json.dumps(document))
    return document


def test_fields_that_we_do_not_know_are_kept(tmp_path):
    root = shardwise.create_group(tmp_path)
    array = root.create_array("a", data=[1, 2])
    extra = {"provenance": {"must_understand": False, "by": "another tool"}}
    edit(tmp_path / "zarr.json", lambda document: document.update(extra))
    edit(tmp_path / "a/zarr.json", lambda document: document["chunk_grid"].update(note=1))
    before = edit(tmp_path / "a/zarr.json", lambda document: document.update(extra))
    array.attrs["x"] = root.attrs["x"] = 1
    array.append([3])
    shardwise.consolidate_metadata(tmp_path)
    after = json.loads((tmp_path / "a/zarr.json").read_text())
    assert after == before | {"shape": [3], "attributes": {"x": 1}}
    stored = json.loads((tmp_path / "zarr.json").read_text())
    assert stored["provenance"] == extra["provenance"]
    assert stored["consolidated_metadata"]["metadata"]["a"] == after


def test_a_v2_array_is_changed_in_its_own_format(tmp_path):
    zarr.create_array(tmp_path, shape=4, dtype=">i2", chunks=3, zarr_format=2, fill_value=None)
    before = edit(tmp_path / ".zarray", lambda document: document.update(note=1))
    array = reopen(tmp_path)
    array[...] = [0, 0, 0, 4]
    array.append([5])
    array.attrs["x"] = 1
    assert [*files(tmp_path)] == [".zarray", ".zattrs", "0", "1"]
    assert json.loads((tmp_path / ".zarray").read_text()) == before | {"shape": [5]}
    edit(tmp_path / ".zarray", lambda document: document.pop("note"))
    theirs = zarr.open_array(tmp_path)
    assert (theirs[...].tolist(), dict(theirs.attrs)) == ([0, 0, 0, 4, 5], {"x": 1})


PATHS = ["a", "a-b", "a-b/x", "a/deep", "a/deep/y", "a/x", "a/z", "empty", "top"]


@pytest.fixture(params=[2, 3], ids=["v2", "v3"])
def tree(request, tmp_path):
    root = zarr.create_group(tmp_path, zarr_format=request.param, attributes={"path": ""})
    for path in PATHS:
        if path.endswith(("x", "y", "z", "top")):
            root.create_array(path, shape=len(path), dtype="u1", attributes={"path": path})[:] = 1
        else:
            root.create_group(path, attributes={"path": path})
    return tmp_path


def describe(group, folder=""):
    """Works on our groups and on zarr-python's."""
    found = {}
    for name, node in group.members():
        found[folder + name] = dict(node.attrs), getattr(node, "shape", None)
        found |= {} if hasattr(node, "shape") else describe(node, f"{folder}{name}/")
    return found


def check_consolidated(folder):
    """Both libraries find in the consolidated metadata just what is really there."""
    real = describe(shardwise.open_group(folder, use_consolidated=False))
    assert describe(zarr.open_group(folder, mode="r", use_consolidated=True)) == real
    assert describe(shardwise.open_group(folder)) == real
    return real


@pytest.mark.parametrize("library", [shardwise, zarr])
def test_consolidated_metadata_serves_both_libraries(tree, server, library):
    library.consolidate_metadata(tree)
    real = check_consolidated(tree)
    assert sorted(real) == PATHS
    server.load(tree, "data")
    root = shardwise.open_group(server.http()[0])
    assert describe(root) == real
    assert root.attrs == {"path": ""}
    assert {request.key for request in server.log} == {"data/zarr.json", "data/.zmetadata"}
    assert root["a/deep/y"][...].all()


@pytest.mark.parametrize("library", [shardwise, zarr])
def test_our_changes_reach_every_consolidated_group_above(tree, library):
    library.consolidate_metadata(tree / "a")
    library.consolidate_metadata(tree)
    reopen(tree / "a/deep/y").resize(99)
    root = shardwise.open_group(tree, "r+")
    root["a/x"].attrs["new"] = root["a"].attrs["new"] = root.attrs["new"] = 1
    assert check_consolidated(tree)["a/deep/y"][1] == (99,)
    assert check_consolidated(tree / "a")["x"][0]["new"] == 1
    assert zarr.open_group(tree, mode="r", use_consolidated=True).attrs["new"] == 1


@pytest.mark.parametrize("tree", [3], indirect=True)
def test_new_and_replaced_nodes_reach_consolidated_metadata(tree):
    root = shardwise.consolidate_metadata(tree)
    root.create_array("new/er/array", data=[1])
    root.create_array("a", data=[1, 2], overwrite=True)
    expected = ["a", "a-b", "a-b/x", "empty", "new", "new/er", "new/er/array", "top"]
    assert sorted(check_consolidated(tree)) == expected


def test_a_writer_goes_by_the_real_nodes(tree):
    shardwise.consolidate_metadata(tree)
    zarr.open_array(tree / "top").resize(50)
    assert shardwise.open_group(tree)["top"].shape == (3,)
    assert shardwise.open_group(tree, "r+")["top"].shape == (50,)


def test_consolidating_on_every_store(writable):
    url, options = writable
    shardwise.create_group(url, storage_options=options).create_array("a/b", data=[1])
    shardwise.consolidate_metadata(url, storage_options=options)
    root = shardwise.open_group(url, storage_options=options)
    assert root._handle.nodes.keys() == {"a", "a/b"}


@pytest.mark.parametrize(("use", "length"), [(True, 3), (None, 3), (False, 50)])
def test_use_consolidated(tree, use, length):
    shardwise.consolidate_metadata(tree)
    zarr.open_array(tree / "top").resize(50)
    assert shardwise.open_group(tree, use_consolidated=use)["top"].shape == (length,)


def test_options_in_the_place_of_the_mode_are_not_shown(tmp_path):
    with pytest.raises(ValueError, match="not a dict") as refusal:
        shardwise.open_array(tmp_path, {"secret_access_key": "hunter2"})
    assert "hunter2" not in str(refusal.value)


def test_threads_may_all_need_the_same_parents(writable):
    root = shardwise.create_group(writable[0], storage_options=writable[1])
    with ThreadPoolExecutor(8) as pool:
        [*pool.map(lambda n: root.create_array(f"a/b/{n}", data=[n]), range(8))]
    assert root["a"]["b"].keys() == [*"01234567"]


def test_requiring_a_group_that_exists_needs_no_write(tree):
    assert shardwise.open_group(tree).require_group("a/deep").keys() == ["y"]


@pytest.mark.parametrize(
    "error", [StoreError(errno.ENOSPC, "full"), ConflictError("409"), StoreError("400")]
)
def test_a_creation_that_fails_does_not_go_on_to_replace_a_rival(tmp_path, monkeypatch, error):
    real, calls = LocalStore.write, []

    async def write(store, key, body, **conditions):
        calls.append(conditions)
        if len(calls) == 1:
            raise error
        (tmp_path / "zarr.json").write_text(rival)
        return await real(store, key, body, **conditions)

    rival = json.dumps({"zarr_format": 3, "node_type": "group", "attributes": {"by": "rival"}})
    monkeypatch.setattr(LocalStore, "write", write)
    with pytest.raises(OSError, match=r"full|there is data already"):
        shardwise.create_group(tmp_path)
    assert all(conditions["if_absent"] for conditions in calls)


def test_a_folder_in_place_of_the_metadata_is_named(tmp_path):
    (tmp_path / "zarr.json").mkdir()
    with pytest.raises(OSError, match=r"zarr\.json"):
        shardwise.create_group(tmp_path)


@pytest.mark.parametrize("after", [0, 2])
@pytest.mark.usefixtures("steady")
def test_a_denial_inside_the_opened_group_is_not_the_end_of_the_hierarchy(server, after):
    url, options = server.s3()
    root = shardwise.create_group(url, storage_options=options)
    member = pickle.loads(pickle.dumps(root.create_group("member")))
    shardwise.consolidate_metadata(url, storage_options=options)
    server.inject(403, method="GET", key="data/zarr.json", after=after, times=None)
    with pytest.raises(PermissionError):
        member.attrs["a"] = 1
    # Whoever opens the member itself may have no rights above it.
    shardwise.open_group(f"{url}/member", "r+", storage_options=options).attrs["b"] = 2


def test_deleting_a_member(writable):
    url, options = writable
    root = shardwise.create_group(url, storage_options=options, max_age=60)
    for name in "a/x", "a/y", "ab", "b":
        root.create_array(name, data=[1, 2], chunks=1, shards=None)[0]
    shardwise.consolidate_metadata(url, storage_options=options)
    del root["a/x"], root["b"]
    assert (root.keys(), root["a"].keys()) == (["a", "ab"], ["y"])
    del root["a"]
    assert shardwise.open_group(url, storage_options=options).keys() == root.keys() == ["ab"]
    assert root.create_array("b", shape=2, dtype="i8", chunks=1, shards=None)[0] == 0
    with pytest.raises(KeyError, match="'a'"):
        del root["a"]


@pytest.mark.parametrize("version", [2, 3])
async def test_deleting_leaves_nothing_and_takes_nothing_else(tmp_path, version):
    theirs = zarr.create_group(tmp_path / "root", zarr_format=version)
    theirs.create_array("a/b", data=np.arange(3))
    zarr.consolidate_metadata(tmp_path / "root")
    create(tmp_path / "elsewhere", data=1)
    (tmp_path / "root/link").symlink_to(tmp_path / "elsewhere")
    (tmp_path / "root/notes").mkdir()
    before, root = files(tmp_path / "elsewhere"), await shardwise.aio.open(tmp_path / "root", "r+")
    for name in "", "..", "../elsewhere", "notes", "a/b/c":
        with pytest.raises(shardwise.ShardwiseError):
            await root.delitem(name)
    with pytest.raises(shardwise.errors.ReadOnlyError):
        del shardwise.open_group(tmp_path / "root")["a"]
    await root.delitem("a")
    await root.delitem("link")
    assert [path.name for path in (tmp_path / "root").iterdir() if path.is_dir()] == ["notes"]
    assert files(tmp_path / "elsewhere") == before
    assert not [*zarr.open_consolidated(tmp_path / "root")]


def test_no_array_opens_half_deleted(server):
    url, options = server.s3()
    root = shardwise.create_group(url, storage_options=options)
    root.create_array("a/b", data=[1, 2], chunks=1, shards=None)
    server.take_log()
    del root["a"]
    deleted = [
        request.key.endswith(".json") for request in server.log if request.method == "DELETE"
    ]
    assert deleted == [True, True, *[False] * 4, True]  # chunks, folders, and last the marker
