"""Zips, references and icechunk by their URL, as kerchunk, fsspec and icechunk make them."""

import asyncio
import base64
import contextlib
import http.client
import json
import multiprocessing
import os
import pickle
import shutil
import sys
import tracemalloc
from datetime import UTC, datetime

import fsspec
import h5py
import icechunk
import numpy as np
import pytest
import xarray
import zarr
from click.testing import CliRunner
from kerchunk.df import refs_to_dataframe

import shardwise
from shardwise import errors
from shardwise.cli import commands
from shardwise.concurrency import runtime
from shardwise.service.datasets.mounts import open_mount
from shardwise.service.protocol.exchange import HTTPError
from shardwise.storage.opening import frozen
from shardwise.storage.request_cap import RequestCap
from shardwise.store.references import icechunk as repositories
from shardwise.store.references.grants import Grants, NotGrantedError, Targets
from shardwise.store.references.icechunk_access import Access
from shardwise.store.references.relay import Relay
from shardwise.store.registry import open_backend
from tests.service.running import Running, s3_environment
from tests.support.hdf5 import references_of
from tests.support.objects import S3, error

VALUES = np.arange(1, 601, dtype="i4").reshape(30, 20)
RAW = {"shape": [4], "chunks": [2], "dtype": "|u1", "fill_value": 0, "order": "C", "zarr_format": 2}
RAW |= {"compressor": None, "filters": None}
IS_ICECHUNK_1 = icechunk.__version__.startswith("1.")  # which Python 3.11 gets
needs_icechunk_2 = pytest.mark.skipif(
    IS_ICECHUNK_1, reason="icechunk 1 reads no web host, and lists no virtual chunks"
)


def hdf5(path, values=VALUES, url=None):
    with h5py.File(path, "w") as file:
        file.create_dataset("v", data=values, chunks=(7, 10), compression="gzip")
        file.create_dataset("gaps", (8,), "i4", chunks=(2,), fillvalue=-1)[2:4] = 5
    with path.open("rb") as file:
        return references_of(file, url or str(path), inline_threshold=0)


def saved(references, path, kind):
    if kind == "json":
        path.write_text(json.dumps(references))
    else:
        shutil.rmtree(path, ignore_errors=True)
        refs_to_dataframe(references, str(path), record_size=3)
    return path


def pointing(path, *urls, **more):
    """References to an array of four bytes, of which each URL gives two."""
    refs = {".zarray": RAW} | {str(at): [str(url), 0, 2] for at, url in enumerate(urls)}
    path.write_text(json.dumps({"version": 1, "refs": refs} | more))
    return path


@pytest.mark.parametrize("face", ["disk", "s3", "gcs", "http"])
def test_a_zip_is_known_by_its_contents(tmp_path, server, face):
    zarr.create_group(tmp_path / "g").create_array("a/b", data=VALUES, chunks=(7, 10))
    shutil.move(shutil.make_archive(tmp_path / "x", "zip", tmp_path / "g"), tmp_path / "download")
    server.put("download", (tmp_path / "download").read_bytes())
    url, options = (
        (f"{tmp_path}/download", None) if face == "disk" else getattr(server, face)("download")
    )
    assert shardwise.open_group(url, storage_options=options).keys() == ["a"]
    for rest in "/a/b", "|zip:a/b", "|zip:|zarr3:a/b", " | ZIP | zarr:a/b/":
        np.testing.assert_array_equal(
            shardwise.open(url + rest, storage_options=options)[...], VALUES
        )
    shardwise.convert(url, tmp_path / "copy", storage_options=options)
    assert shardwise.verify(url, storage_options=options).chunks == 10
    np.testing.assert_array_equal(zarr.open_array(tmp_path / "copy/a/b")[...], VALUES)
    with pytest.raises(errors.ReadOnlyError):
        shardwise.open(url, "r+", storage_options=options)
    with pytest.raises(shardwise.NotFoundError):
        shardwise.open(f"{url}/nothing", storage_options=options)


def test_a_bar_in_a_name_is_no_pipeline_and_a_wrong_step_is_named(tmp_path):
    shardwise.create_array(tmp_path / "a|zipped", data=[1])
    assert zarr.open_array(tmp_path / "a|zipped")[0] == shardwise.open(tmp_path / "a|zipped")[0]
    for rest, cause in ("|zip:|n5:", "'n5' is not supported"), ("|icechunk://main", "branch.NAME"):
        with pytest.raises(errors.InvalidArgumentError, match=cause):
            shardwise.open(f"{tmp_path}{rest}")


@pytest.mark.parametrize("kind", ["json", "parquet"])
@pytest.mark.parametrize("face", ["disk", "s3", "http"])
def test_references_open_convert_and_verify(tmp_path, server, kind, face):
    def place(name):
        return (
            (f"{tmp_path}/{name}", None) if face == "disk" else getattr(server, face)(f"d/{name}")
        )

    references = hdf5(tmp_path / "old.h5", url=place("old.h5")[0])
    saved(references, tmp_path / "refs", kind)
    server.load(tmp_path, "d")
    url, options = place("refs")
    for group in (
        shardwise.open(url, storage_options=options),
        pickle.loads(pickle.dumps(shardwise.open_group(url, storage_options=options))),
    ):
        assert group.keys() == ["gaps", "v"]
        np.testing.assert_array_equal(group["v"][3:, ::-1], VALUES[3:, ::-1])
        assert group["gaps"][...].tolist() == [-1, -1, 5, 5, -1, -1, -1, -1]
        assert group["gaps"].stored_chunks() == [(1,)]
    assert shardwise.open_array(f"{url}/v", storage_options=options)[29, 19] == 600
    found = xarray.open_dataset(
        url, engine="shardwise", drop_variables="gaps", storage_options=options
    )
    np.testing.assert_array_equal(found["v"], VALUES)
    for flags in {}, {"overwrite": True}, {"update": True}:
        shardwise.convert(url, tmp_path / "copy", storage_options=options, **flags)
    np.testing.assert_array_equal(zarr.open_array(tmp_path / "copy/v")[...], VALUES)
    assert shardwise.verify(tmp_path / "copy", url, storage_options=options).ok


@pytest.mark.parametrize("kind", ["json", "parquet"])
def test_an_open_array_follows_new_references_and_files(tmp_path, kind):
    path = saved(hdf5(tmp_path / "a.h5"), tmp_path / "refs", kind)
    array = shardwise.open_array(path / "v")
    assert array[0, 1] == 2
    saved(hdf5(tmp_path / "b.h5", VALUES * 3), path, kind)
    assert array[0, 1] == 6
    (tmp_path / "b.h5").write_bytes((tmp_path / "b.h5").read_bytes()[:200])
    with pytest.raises(shardwise.CorruptDataError, match="past the end of its file"):
        array[...]
    (tmp_path / "b.h5").unlink()
    with pytest.raises(shardwise.StoreError, match=r"refers to a file that is not there.*b\.h5"):
        array[...]
    shutil.rmtree(path) if path.is_dir() else path.unlink()
    with pytest.raises(shardwise.StoreError, match="has gone"):
        array[...]


def test_a_copy_does_not_erase_what_its_references_point_to(tmp_path):
    zarr.create_array(tmp_path / "old", data=np.arange(1, 3, dtype="u1"), compressors=None)
    pointing(tmp_path / "refs", tmp_path / "old/c/0")
    for flag in "overwrite", "update":
        with pytest.raises(errors.InvalidArgumentError, match="overlaps the source"):
            shardwise.convert(tmp_path / "refs", tmp_path / "old", **{flag: True})
    assert zarr.open_array(tmp_path / "old")[...].tolist() == [1, 2]


def test_templates_generators_and_inline_chunks_read_as_in_fsspec(tmp_path):
    for number in range(3):
        (tmp_path / f"part{number}").write_bytes(bytes(range(10 * number, 10 * number + 10)))
    (tmp_path / "whole").write_bytes(b"xy")
    references = {
        "version": 1,
        "templates": {"root": str(tmp_path), "name": "part{{n}}"},
        "gen": [
            {
                "key": "a/{{i * 2 + j}}",
                "url": "{{root}}/{{name(n=i)}}",
                "offset": "{{(j + 1) * 3}}",
                "length": "2",
                "dimensions": {"i": {"stop": 3}, "j": [0, 1]},
            }
        ],
        "refs": {
            ".zgroup": '{"zarr_format": 2}',
            "a/.zarray": RAW | {"shape": [20]},
            "a/6": "ab",
            "a/7": f"base64:{base64.b64encode(bytes([0, 255])).decode()}",
            "a/8": ["{{root}}/whole"],
        },
    }
    (tmp_path / "refs").write_text(json.dumps(references), encoding="utf-8-sig")
    theirs = fsspec.filesystem("reference", fo=references, simple_templates=False)
    expected = np.frombuffer(b"".join(theirs.cat_file(f"a/{n}") for n in range(9)) + bytes(2), "u1")
    assert expected[:4].tolist() == [3, 4, 6, 7]
    np.testing.assert_array_equal(shardwise.open(tmp_path / "refs/a")[...], expected)
    assert shardwise.verify(tmp_path / "refs").chunks == 9


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('{"version": 1, "refs": {".zarray"', "no sound file of references"),
        ('{"version": 2, "refs": {}}', "version 2"),
        ('{"name": "package"}', "no Zarr array or group"),
        *(
            (
                json.dumps({"version": 1, "gen": [{"key": key, "url": "u", "dimensions": sides}]}),
                why,
            )
            for key, sides, why in (
                ("{{ ''.__class__ }}", {}, "cannot be filled in"),
                ("{{ 9 ** 9 ** 9 }}", {}, "cannot be filled in"),
                ("{{ 'a' * 9999999999 }}", {}, "no whole number"),
                ("{{ i }}", {"i": {"stop": 10**30}}, "past the limit"),
            )
        ),
        (json.dumps({".zarray": RAW, "0": ["u", -1, 2]}), "0: a damaged reference"),
        (json.dumps({".zarray": RAW, "0": None}), "0: a damaged reference"),
        (
            json.dumps({".zarray": RAW, "0": ["ftp://host/x", 0, 2]}),
            "'ftp', which is not supported",
        ),
    ],
)
def test_bad_references_get_their_cause(tmp_path, text, cause):
    (tmp_path / "refs").write_text(text)
    with pytest.raises(shardwise.ShardwiseError, match=cause):
        shardwise.open(tmp_path / "refs")[...]


def test_a_damaged_parquet_file_is_not_absent_chunks(tmp_path):
    path = saved(hdf5(tmp_path / "a.h5"), tmp_path / "refs", "parquet")
    (path / "v/refs.1.parq").write_bytes(b"PAR1")
    for call in lambda it: it[...], lambda it: it.stored_chunks():
        with pytest.raises(shardwise.CorruptDataError, match=r"refs\.1\.parq: is damaged"):
            call(shardwise.open(path / "v"))


def test_a_relative_path_is_beside_the_references_or_in_the_current_folder(tmp_path, monkeypatch):
    for name in "ab":
        (tmp_path / name).mkdir()
        (tmp_path / name / name).write_bytes(name.encode() * 2)
    monkeypatch.chdir(tmp_path / "b")
    assert bytes(shardwise.open(pointing(tmp_path / "a/refs", "a", "b"))[...]) == b"aabb"
    (tmp_path / "b/a").write_bytes(b"??")
    with pytest.raises(shardwise.StoreError, match="another in the current folder"):
        shardwise.open(tmp_path / "a/refs")[...]


def test_only_the_references_own_host_gets_its_credentials(tmp_path, server, other):
    server.put("x", b"ab")
    other.put("y", b"cd")
    server.put(
        "refs", pointing(tmp_path / "refs", server.http("x")[0], other.http("y")[0]).read_bytes()
    )
    url, options = server.http("refs")[0] + "?key=secret", {"headers": {"Authorization": "secret"}}
    assert bytes(shardwise.open(url, storage_options=options)[...]) == b"abcd"
    assert all("secret" in it.signature and it.query for it in server.take_log())
    assert [(it.signature, it.query) for it in other.take_log()] == [("", {})]
    options |= {"references": {other.http("")[0]: {"headers": {"Authorization": "theirs"}}}}
    shardwise.open(url, storage_options=options)[...]
    assert [it.signature for it in other.take_log()] == ["theirs"]


def test_another_bucket_is_read_unsigned_unless_it_is_granted(tmp_path, server):
    server.put("x", b"ab")
    server.put("refs", pointing(tmp_path / "refs", f"s3://{S3}/x", "s3://web/x").read_bytes())
    url, options = server.s3("refs")

    def signed(url, options):
        server.take_log()
        assert bytes(shardwise.open(url, storage_options=options)[...]) == b"abab"
        return {it.bucket for it in server.take_log() if it.key == "x" and it.signature}

    assert signed(url, options) == {S3}
    assert signed(url, options | {"references": {"s3://web/": options}}) == {S3, "web"}
    assert signed(tmp_path / "refs", options) == {S3, "web"}  # it has no host of its own
    server.inject(403, key="x", times=None)
    with pytest.raises(errors.AccessDeniedError, match="--references PREFIX"):
        shardwise.open(url, storage_options=options | {"forbidden_as_missing": True})[2:]


@pytest.mark.parametrize("spelling", ["{}", "file://{}", "memory://x{}"])
def test_references_from_a_host_open_nothing_on_this_machine(tmp_path, server, spelling):
    (tmp_path / "secret").write_bytes(b"ab")
    server.put(
        "refs", pointing(tmp_path / "refs", spelling.format(tmp_path / "secret")).read_bytes()
    )
    with pytest.raises(errors.AccessDeniedError, match="may not open"):
        shardwise.open(server.http("refs")[0])[...]


def repository_with(storage, config=None):
    repository = icechunk.Repository.create(storage, config)
    session = repository.writable_session("main")
    array = zarr.create_group(session.store).create_array(
        "g/v", shape=(30, 20), dtype="i4", chunks=(5, 5), shards=(10, 20)
    )
    array[:20] = VALUES[:20]
    first = session.commit("first")
    repository.create_tag("v1", first)
    repository.create_branch("dev", first)
    commit(repository, "dev", 7)
    return repository, first


def commit(repository, branch, value):
    session = repository.writable_session(branch)
    zarr.open_array(session.store, path="g/v")[0, 0] = value
    session.commit("next")


@pytest.mark.parametrize(
    "face", ["disk", "minio", "azure", pytest.param("http", marks=needs_icechunk_2)]
)
def test_a_repository_opens_at_a_branch_a_tag_or_a_snapshot(tmp_path, request, server, face):
    url, options = str(tmp_path / "repo"), None
    _, first = repository_with(icechunk.local_filesystem_storage(url))
    if face == "http":
        server.load(tmp_path / "repo", "data")
        url, options = server.http()
    elif face != "disk":
        url, options = request.getfixturevalue(face)
        store = shardwise.open_store(url, storage_options=options)
        for file in filter(lambda it: it.is_file(), (tmp_path / "repo").rglob("*")):
            asyncio.run(store.write(str(file.relative_to(tmp_path / "repo")), file.read_bytes()))
    expected = np.where(VALUES <= 400, VALUES, 0)
    for rest in (
        "/g/v",
        "|icechunk:g/v",
        "|icechunk://tag.v1/g/v",
        f"/|icechunk://{first}|zarr3:g/v",
    ):
        np.testing.assert_array_equal(
            shardwise.open(url + rest, storage_options=options)[...], expected
        )
    group = shardwise.open_group(f"{url}|icechunk://branch.dev", storage_options=options)
    assert pickle.loads(pickle.dumps(group))["g/v"][0, 0] == 7
    assert shardwise.open(group["g/v"].url, storage_options=options)[0, 0] == 7
    for flags in {}, {"overwrite": True}:
        shardwise.convert(url, tmp_path / "copy", storage_options=options, **flags)
    np.testing.assert_array_equal(zarr.open_array(tmp_path / "copy/g/v")[...], expected)
    assert shardwise.verify(url, storage_options=options).chunks == 16
    with pytest.raises(shardwise.MetadataError, match="no branch 'nope'; there are dev, main"):
        shardwise.open(f"{url}|icechunk://branch.nope", storage_options=options)
    with pytest.raises(errors.ReadOnlyError):
        shardwise.open(url, "r+", storage_options=options)


def test_a_branch_is_followed_and_a_tag_is_not(tmp_path):
    repository, _ = repository_with(icechunk.local_filesystem_storage(str(tmp_path / "repo")))
    main, tag = (shardwise.open(f"{tmp_path}/repo{it}/g/v") for it in ("", "|icechunk://tag.v1"))
    assert main[0, 0] == tag[0, 0] == 1
    shardwise.convert(tmp_path / "repo", tmp_path / "copy")
    commit(repository, "main", 8)
    assert (main[0, 0], tag[0, 0]) == (8, 1)
    shardwise.convert(tmp_path / "repo", tmp_path / "copy", update=True)
    assert zarr.open_array(tmp_path / "copy/g/v")[0, 0] == 8
    with pytest.raises(shardwise.MetadataError, match="no icechunk repository is there"):
        shardwise.open(f"{tmp_path}/copy|icechunk:")


def virtual(path, prefix, server, location, checksum=None):
    config = icechunk.RepositoryConfig.default()
    config.set_virtual_chunk_container(icechunk.VirtualChunkContainer(prefix, server))
    repository = icechunk.Repository.create(icechunk.local_filesystem_storage(str(path)), config)
    repository.save_config()
    session = repository.writable_session("main")
    zarr.create_group(session.store).create_array("v", shape=(2,), dtype="u1", compressors=None)
    session.store.set_virtual_ref("v/c/0", location, offset=0, length=2, checksum=checksum)
    session.commit("virtual")
    return path


def test_a_server_that_a_repository_names_gets_no_credentials(tmp_path, server, other):
    for it in server, other:
        it.put("x", b"ab")

    def read(at):
        path = virtual(tmp_path / at.address[-5:], f"s3://{S3}/", s3_at(at), f"s3://{S3}/x")
        assert bytes(shardwise.open(path / "v", storage_options=server.s3()[1])[...]) == b"ab"
        return {bool(it.signature) for it in at.take_log()}

    assert (read(server), read(other)) == ({True}, {False})


def test_every_command_takes_them(tmp_path, server):
    repository_with(icechunk.local_filesystem_storage(str(tmp_path / "repo")))
    saved(hdf5(tmp_path / "a.h5", url=server.s3("a.h5")[0]), tmp_path / "refs", "json")
    server.load(tmp_path, "d")
    server.put("a.h5", (tmp_path / "a.h5").read_bytes())

    def run(*words):
        result = CliRunner().invoke(
            commands, [*map(str, words)], env=s3_environment(server.address)
        )
        assert result.exit_code == 0, (result.output, result.exception)
        return result.stdout

    for number, url in enumerate([f"{tmp_path}/repo/g", tmp_path / "refs", server.s3("d/refs")[0]]):
        assert "30 x 20" in run("info", url)
        assert run("read", f"{url}/v", "--select", "1,1") == "22\n"
        run("convert", url, tmp_path / f"copy{number}")
        assert run("verify", tmp_path / f"copy{number}", "--against", url).startswith("Equal")
    assert json.loads(run("bench", server.s3("d/refs")[0], "--json", "--seconds", "2"))


@needs_icechunk_2
def test_a_mount_opens_only_what_the_operator_allows(tmp_path, server, other):
    (tmp_path / "open").mkdir()
    for name in "open/data", "opened", "secret":
        (tmp_path / name).write_bytes(b"ab")
    (tmp_path / "open/link").symlink_to(tmp_path / "secret")
    other.put("x", b"ab")
    server.put("allowed/x", b"ab")
    server.put("private/x", b"ab")
    allowed = [tmp_path / "open/data", server.s3("allowed/x")[0]]
    denied = [tmp_path / it for it in ("opened", "secret", "open/link", "open/../secret", "absent")]
    denied += ["secret", other.http("x")[0], server.s3("private/x")[0]]
    mounts = [
        f"{n}={pointing(tmp_path / f'{n}.json', it)}" for n, it in enumerate(allowed + denied)
    ]
    for name in "open", "":
        files = icechunk.local_filesystem_store(f"{tmp_path}/{name}")
        prefix = f"file://{tmp_path / name}/"
        location = prefix + ("data" if name else "secret")
        mounts.append(f"ice{name}={virtual(tmp_path / f'repo{name}', prefix, files, location)}")
    server.put("refs", pointing(tmp_path / "refs", server.s3("allowed/x")[0]).read_bytes())
    flags = "--references", tmp_path / "open", "--references", server.s3("allowed")[0]
    mounts.append(f"far={server.s3('refs')[0]}")
    with Running(*mounts, *flags, env=s3_environment(server.address)) as service:
        for path in "0/0", "1/0", "far/0", "iceopen/v/c/0":
            assert service.get(f"/raw/{path}").body == b"ab", path
        assert service.get("/slice/far?format=json").json() == [97, 98, 0, 0]
        for path in *(f"{n}/0" for n in range(2, 2 + len(denied))), "ice/v/c/0":
            for route in "raw", "flat":
                reply = service.get(f"/{route}/{path}")
                assert reply.status == 403 and str(tmp_path).encode() not in reply.body, path
    assert not other.take_log()
    assert not [it for it in server.take_log() if it.key.startswith("private")]


def served(url, **options):
    """The store that the service reads a mount through."""
    return open_mount(url, options, 0).store


def fetch(store, key):
    async def read():
        return bytes(await (await store.read(key)).read())

    return asyncio.run(read())


def replace_by_link(path, outside):
    shutil.move(path, outside)
    path.symlink_to(outside)


@pytest.mark.parametrize("linked", ["chunks", "chunks/*", "manifests/*"])
def test_a_link_that_appears_in_a_served_repository_is_not_followed(tmp_path, linked):
    config = icechunk.RepositoryConfig(inline_chunk_threshold_bytes=0)
    storage = icechunk.local_filesystem_storage(str(tmp_path / "repo"))
    session = icechunk.Repository.create(storage, config).writable_session("main")
    for name in "uv":
        zarr.create_array(session.store, name=name, data=np.ones(2, "u1"), compressors=None)
    session.commit("first")
    store = served(tmp_path / "repo")
    assert fetch(store, "u/c/0") == b"\1\1"
    for number, path in enumerate([*(tmp_path / "repo").glob(linked)]):
        replace_by_link(path, tmp_path / f"outside{number}")
    with pytest.raises(NotGrantedError, match="symbolic link"):
        fetch(store, "v/c/0")


@needs_icechunk_2
def test_a_link_that_replaces_the_file_of_a_served_virtual_chunk_is_not_followed(tmp_path):
    (folder := tmp_path / "open").mkdir()
    (file := folder / "a b").write_bytes(b"ab")
    files = icechunk.local_filesystem_store(str(folder))
    path = virtual(tmp_path / "repo", f"{folder.as_uri()}/", files, file.as_uri())
    store = served(path, references=folder)
    assert fetch(store, "v/c/0") == b"ab"
    replace_by_link(file, tmp_path / "outside")
    with pytest.raises(HTTPError, match="leads outside"):
        fetch(store, "v/c/0")


@pytest.mark.parametrize("linked", [pytest.param("open", marks=needs_icechunk_2), "repo"])
def test_a_served_or_granted_folder_that_becomes_a_link_is_not_followed(tmp_path, linked):
    (folder := tmp_path / "open").mkdir()
    (folder / "x").write_bytes(b"ab")
    files = icechunk.local_filesystem_store(str(folder))
    path = virtual(tmp_path / "repo", f"{folder.as_uri()}/", files, (folder / "x").as_uri())
    store = served(path, references=folder)
    replace_by_link(tmp_path / linked, tmp_path / "outside")
    with pytest.raises(HTTPError, match="leads outside"):
        fetch(store, "v/c/0")


def test_served_parquet_references_follow_no_link(tmp_path):
    path = saved(hdf5(tmp_path / "a.h5"), tmp_path / "refs", "parquet")
    store = served(path, references=tmp_path / "a.h5")
    assert fetch(store, "gaps/1") == np.full(2, 5, "i4").tobytes()
    replace_by_link(path / "v", tmp_path / "outside")
    with pytest.raises(HTTPError, match="leads outside"):
        fetch(store, "v/0.0")


@pytest.mark.parametrize("array", ["../private", "/private"])
def test_parquet_references_name_no_array_outside_their_folder(tmp_path, array):
    metadata = {".zgroup": {"zarr_format": 2}, f"{array}/.zarray": RAW}
    (tmp_path / ".zmetadata").write_text(json.dumps({"metadata": metadata, "record_size": 2}))
    with pytest.raises(shardwise.MetadataError, match="no valid key"):
        shardwise.open(tmp_path)


def test_references_that_are_served_as_a_store_object_are_confined_too(tmp_path):
    (tmp_path / "secret").write_bytes(b"ab")
    store = shardwise.open_store(pointing(tmp_path / "refs", tmp_path / "secret"))
    assert fetch(store, "0") == b"ab"
    with pytest.raises(NotGrantedError):
        fetch(served(store), "0")


def s3_at(server):
    named = {"endpoint_url": server.address, "allow_http": True, "force_path_style": True}
    return icechunk.s3_store(region="us-east-1", **named)


@needs_icechunk_2
def test_a_served_virtual_chunk_does_not_leave_its_prefix_by_dots(tmp_path, server):
    url, options = server.s3("open/")
    server.put("open/a b", b"ab")

    def read(name):
        path = virtual(tmp_path / name, url, s3_at(server), url + name)
        return fetch(served(path, references={url: options}), "v/c/0")

    assert read("a%20b") == b"ab"
    with pytest.raises(shardwise.StoreError, match="no valid key"):
        read("..%2Fsecret")
    assert {it.key for it in server.log} == {"open/a b"}


@needs_icechunk_2
def test_a_served_virtual_chunk_whose_file_has_changed_is_an_error(tmp_path):
    (file := tmp_path / "x").write_bytes(b"ab")
    os.utime(file, (0, 1e9))
    files, then = icechunk.local_filesystem_store(str(tmp_path)), datetime(2020, 1, 1, tzinfo=UTC)
    path = virtual(tmp_path / "repo", f"{tmp_path.as_uri()}/", files, file.as_uri(), then)
    store = served(path, references=tmp_path)
    assert fetch(store, "v/c/0") == b"ab"
    file.write_bytes(b"cd")
    with pytest.raises(shardwise.StoreError, match="has changed"):
        fetch(store, "v/c/0")


@needs_icechunk_2
def test_served_virtual_chunks_are_listed_once_and_kept_compactly(tmp_path, monkeypatch):
    (file := tmp_path / "x").write_bytes(data := np.random.default_rng(0).bytes(3 * 2000))
    files = icechunk.local_filesystem_store(str(tmp_path))
    path = virtual(tmp_path / "repo", f"{tmp_path.as_uri()}/", files, file.as_uri())
    repository = icechunk.Repository.open(icechunk.local_filesystem_storage(str(path)))
    store = (session := repository.writable_session("main")).store
    for name, shape in ("c/c", (3, 2000)), ("scalar", ()):
        zarr.create_array(store, name=name, shape=shape, chunks=(1,) * len(shape), dtype="u1")
    cells = enumerate(np.ndindex(3, 2000))
    refs = [icechunk.VirtualChunkSpec([*cell], file.as_uri(), at, 1) for at, cell in cells]
    store.set_virtual_refs("c/c", refs)
    store.set_virtual_ref("scalar/c", file.as_uri(), offset=5, length=1)
    session.commit("many")

    listed, list_chunks = [], icechunk.IcechunkStore.array_chunk_iterator
    monkeypatch.setattr(
        icechunk.IcechunkStore,
        "array_chunk_iterator",
        lambda store, array: listed.append(array) or list_chunks(store, array),
    )
    monkeypatch.setattr(Access, "may_expire", True)
    monkeypatch.setattr(repositories, "LOGIN_SECONDS", 0)
    mount = served(path, references=tmp_path)
    assert fetch(mount, "scalar/c") == data[5:6]
    tracemalloc.start()
    try:
        for row, column in (0, 0), (0, 1), (0, 256), (1, 0), (2, 1999):
            assert [*fetch(mount, f"c/c/c/{row}/{column}")] == [data[row * 2000 + column]]
        held = tracemalloc.take_snapshot().filter_traces(
            [tracemalloc.Filter(True, "*/virtual_chunks.py")]
        )
    finally:
        tracemalloc.stop()
    assert sum(trace.size for trace in held.traces) < 50 * len(refs)
    assert listed == ["/scalar", "/c/c"]


def test_a_served_repository_of_format_1_names_a_branch_that_it_lacks(tmp_path):
    storage = icechunk.local_filesystem_storage(str(tmp_path))
    icechunk.Repository.create(storage, **({} if IS_ICECHUNK_1 else {"spec_version": 1}))
    with pytest.raises(shardwise.StoreError, match=r"not found.*nope"):
        fetch(served(f"{tmp_path}|icechunk://branch.nope"), "zarr.json")


def test_the_relay_of_a_served_repository_answers_icechunk_alone(tmp_path, server, monkeypatch):
    repository_with(icechunk.local_filesystem_storage(str(tmp_path)))
    with monkeypatch.context() as patch:
        patch.setenv("HTTP_PROXY", server.address)
        assert b"group" in fetch(served(tmp_path), "zarr.json")
    assert not server.log
    address = runtime.current().shared(Relay, Relay)._socket.getsockname()
    with contextlib.closing(http.client.HTTPConnection(*address)) as client:
        client.request("GET", "/repository/repo", headers={"Authorization": "Bearer guess"})
        assert client.getresponse().status == 403


@pytest.mark.parametrize("is_served", [False, True])
@needs_icechunk_2
def test_a_grant_for_part_of_a_container_opens_that_part_alone(tmp_path, server, is_served):
    prefix, files = f"{tmp_path.as_uri()}/", icechunk.local_filesystem_store(str(tmp_path))
    for name in "open", "opened":
        (tmp_path / name).mkdir()
        (tmp_path / name / "x").write_bytes(b"ab")
        server.load(virtual(tmp_path / f"{name}.repo", prefix, files, f"{prefix}{name}/x"), name)

    def read(name):
        grant = {"references": [tmp_path / "open"]}
        if is_served:
            return fetch(served(tmp_path / f"{name}.repo", **grant), "v/c/0")
        return bytes(shardwise.open(server.http(f"{name}/v")[0], storage_options=grant)[...])

    assert read("open") == b"ab"
    with pytest.raises(NotGrantedError, match="--references PREFIX"):
        read("opened")


def test_a_container_without_an_endpoint_is_not_taken_for_the_repositorys_server(server):
    config = icechunk.RepositoryConfig.default()
    amazon = icechunk.s3_store(region="us-east-1")
    config.set_virtual_chunk_container(icechunk.VirtualChunkContainer(f"s3://{S3}/", amazon))
    access = Access(icechunk, Targets(*open_backend(*server.s3("repo")), Grants()))
    config, credentials = runtime.current().block(access.virtual_chunks(config))  # reads nothing
    assert config.virtual_chunk_containers[f"s3://{S3}/"].store._0.endpoint_url is None
    assert isinstance(credentials[f"s3://{S3}/"]._0, icechunk.S3Credentials.Anonymous)


@needs_icechunk_2
def test_a_header_that_icechunk_would_pass_to_other_hosts_is_refused(tmp_path, server):
    repository_with(icechunk.local_filesystem_storage(str(tmp_path)))
    server.load(tmp_path, "data")
    url = server.http("data/g/v")[0]
    assert shardwise.open(url, storage_options={"headers": {"Authorization": "a"}})[0, 1] == 2
    assert {it.signature for it in server.take_log()} == {"a"}
    with pytest.raises(errors.InvalidArgumentError, match="would pass the header X-Key on"):
        shardwise.open(url, storage_options={"headers": {"X-Key": "secret"}})


def test_a_container_of_another_azure_account_or_server_is_not_read_from_ours(
    tmp_path, azure, other
):
    url, options = azure
    asyncio.run(shardwise.open_store(url, storage_options=options).write("x", b"ab"))

    def read(name, account, endpoint, given=options):
        theirs = icechunk.storage.azure_store(account=account, config={"endpoint": endpoint})
        path = virtual(tmp_path / name, f"{url}/", theirs, f"{url}/x")
        return bytes(shardwise.open(path / "v", storage_options=given)[...])

    account, endpoint, grant = options["account_name"], options["endpoint"], {url: options}
    assert read("ours", account, endpoint) == b"ab"
    assert read("granted", account, other.address, {"references": grant}) == b"ab"
    for case in (
        ("server", account, other.address),
        ("account", "theirs", endpoint),
        ("granted account", "theirs", endpoint, {"references": grant}),
    ):
        with pytest.raises(NotGrantedError):
            read(*case)
    assert not other.log


def test_a_grant_for_all_of_azure_covers_no_host_that_a_reference_names(tmp_path):
    grants = Grants.of({"az://": {"token": "secret"}})
    targets = Targets(*open_backend(tmp_path / "refs"), grants)
    assert targets.open("abfs://data@account.blob.invalid/x").is_anonymous  # it sends nothing


def test_an_error_that_merely_speaks_of_authorizing_is_no_missing_grant(tmp_path, server):
    url, options = server.s3("x")
    path = virtual(tmp_path, f"s3://{S3}/", s3_at(server), url)
    server.inject(error(403, message="User is not authorized"), times=None)
    with pytest.raises(shardwise.StoreError, match="not authorized") as raised:
        shardwise.open(path / "v", storage_options=options)[...]
    assert not isinstance(raised.value, NotGrantedError)


def test_an_error_of_icechunk_1_keeps_its_cause_and_no_part_of_a_wrapped_secret():
    error = Exception(
        "  x error fetching\n  | \n  | context:\n  |    0: icechunk::store::get\n  | \n"
        "  |-> GET https://host.invalid/x?\n  |   sig=secret\n  |   secret in 1ms\n  `-> refused\n"
    )
    cause = repositories._cause_of(error)
    assert "host.invalid/x" in cause and "refused" in cause
    assert "secret" not in cause and "store::get" not in cause


def test_a_frozen_repository_keeps_its_cap_on_requests(tmp_path):
    repository_with(icechunk.local_filesystem_storage(str(tmp_path)))
    store = shardwise.open_store(tmp_path).capped(cap := RequestCap(2))
    assert runtime.current().block(frozen(store)).cap is cap


@pytest.mark.filterwarnings("ignore:This process:DeprecationWarning")
def test_a_forked_child_reads_a_repository_that_its_parent_has_used(tmp_path):
    repository_with(icechunk.local_filesystem_storage(str(tmp_path)))
    inherited = shardwise.open(tmp_path / "g/v")

    def read():
        assert inherited[0, 1] == shardwise.open(tmp_path / "g/v")[0, 1] == 2
        assert sys.modules["icechunk"] is icechunk

    (child := multiprocessing.get_context("fork").Process(target=read, daemon=True)).start()
    child.join(120)
    assert child.exitcode == 0
    read()


@pytest.mark.filterwarnings("ignore:This process:DeprecationWarning")
def test_a_session_that_a_child_inherits_raises_where_it_would_hang(tmp_path):
    repository_with(storage := icechunk.local_filesystem_storage(str(tmp_path)))
    session = icechunk.Repository.open(storage).readonly_session("main")
    inherited = shardwise.open(session.store)["g/v"]

    def read():
        with pytest.raises(shardwise.StoreError, match="by its URL"):
            inherited[0, 1]

    (child := multiprocessing.get_context("fork").Process(target=read, daemon=True)).start()
    child.join(120)
    assert child.exitcode == 0
    assert inherited[0, 1] == pickle.loads(pickle.dumps(inherited))[0, 1] == 2
