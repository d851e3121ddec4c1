"""Zips, references and icechunk by their URL, as kerchunk, fsspec and icechunk make them."""

import asyncio
import base64
import json
import pickle
import shutil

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
from tests.service.running import Running, s3_environment
from tests.support.hdf5 import references_of
from tests.support.objects import S3
from tests.support.server import Server

VALUES = np.arange(1, 601, dtype="i4").reshape(30, 20)
RAW = {"shape": [4], "chunks": [2], "dtype": "|u1", "fill_value": 0, "order": "C", "zarr_format": 2}
RAW |= {"compressor": None, "filters": None}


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


@pytest.fixture
def other():
    yield (server := Server())
    server.close()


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


@pytest.mark.parametrize("face", ["disk", "minio", "azure", "http"])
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


def virtual(path, prefix, server, location):
    config = icechunk.RepositoryConfig.default()
    config.set_virtual_chunk_container(icechunk.VirtualChunkContainer(prefix, server))
    repository = icechunk.Repository.create(icechunk.local_filesystem_storage(str(path)), config)
    repository.save_config()
    session = repository.writable_session("main")
    zarr.create_group(session.store).create_array("v", shape=(2,), dtype="u1", compressors=None)
    session.store.set_virtual_ref("v/c/0", location, offset=0, length=2)
    session.commit("virtual")
    return path


def test_a_server_that_a_repository_names_gets_no_credentials(tmp_path, server, other):
    for it in server, other:
        it.put("x", b"ab")

    def read(at):
        named = {"endpoint_url": at.address, "allow_http": True, "force_path_style": True}
        theirs = icechunk.s3_store(region="us-east-1", **named)
        path = virtual(tmp_path / at.address[-5:], f"s3://{S3}/", theirs, f"s3://{S3}/x")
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
