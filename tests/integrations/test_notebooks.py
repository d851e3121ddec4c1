"""What interactive use leans on: NumPy's protocols, reprs, the cache and progress."""

from xml.etree import ElementTree

import numpy as np
import pytest
import zarr

import shardwise

VALUES = np.arange(1, 97, dtype="u2").reshape(8, 12)


def create(place, **arguments):
    url, options = place
    return shardwise.create_array(
        url, data=VALUES, chunks=2, shards=4, storage_options=options, **arguments
    )


def test_numpy_takes_an_array(tmp_path):
    array = create((tmp_path, None))
    assert (len(array), array.ndim, array.size, array.nbytes) == (8, 2, 96, 192)
    np.testing.assert_array_equal(np.asarray(array), VALUES, strict=True)
    np.testing.assert_array_equal(np.asarray(array, "f4"), VALUES.astype("f4"), strict=True)
    np.testing.assert_array_equal([*array], VALUES)
    assert np.mean(array) == VALUES.mean()
    with pytest.raises(ValueError, match="copy"):
        np.asarray(array, copy=False)
    with pytest.raises(TypeError, match="unsized"):
        len(shardwise.create_array(tmp_path / "scalar", data=np.float32(1)))


def test_reprs_show_the_layout_without_a_request_or_a_secret(server):
    array = create(server.s3())
    server.take_log()
    assert repr(array) == (
        "<shardwise.Array s3://s3-bucket/data shape=(8, 12) dtype=uint16 "
        "chunks=(2, 2) shards=(4, 4)>"
    )
    page = ElementTree.fromstring(html := array._repr_html_())
    rows = {row[0].text: row[1].text for row in page.iter("tr")}
    assert (rows["Shards"], rows["Chunks"]) == ("6 of 4 x 4 (32 B)", "24 of 2 x 2 (8 B)")
    assert [path.get("d").count("M") for path in page.iter("path")] == [3 + 5, 1 + 2]
    assert not server.log and "testsecret" not in html


def test_users_text_stays_text_in_html(tmp_path):
    text = '<b onclick="x()">&'
    array = shardwise.create_array(
        tmp_path / "a&b", shape=2, dtype=str, fill_value=text, dimension_names=[text]
    )
    shown = "".join(ElementTree.fromstring(array._repr_html_()).itertext())
    assert shown.count(text) == 2 and "a&b" in shown


@pytest.mark.parametrize("shape", [(), (0, 4), (7,), (10**12, 3), (5, 10**9, 10**9)])
@pytest.mark.parametrize("version", [2, 3])
def test_html_is_small_for_any_shape(tmp_path, shape, version):
    zarr.create_array(
        tmp_path, shape=shape, dtype="f4", chunks=(1,) * len(shape), zarr_format=version
    )
    html = shardwise.open_array(tmp_path)._repr_html_()
    assert len(html) < 3000 and f"Zarr v{version}" in ElementTree.fromstring(html).itertext()


@pytest.mark.parametrize("shards", [None, (4, 4)])
def test_stored_chunks(tmp_path, shards):
    theirs = zarr.create_array(tmp_path, shape=(7, 9), dtype="u1", chunks=(2, 2), shards=shards)
    theirs[6, 8] = theirs[1:3, 5] = 1
    assert shardwise.open_array(tmp_path).stored_chunks() == [(0, 2), (1, 2), (3, 4)]


@pytest.mark.parametrize("shards", [None, (4, 4)])
@pytest.mark.parametrize("cache_bytes", [1000, "1MiB"])
def test_the_cache_is_never_stale(writable, shards, cache_bytes):
    url, options = writable
    writer = shardwise.create_array(
        url, data=VALUES, chunks=2, shards=shards, storage_options=options
    )
    reader = shardwise.open_array(url, "r+", storage_options=options, cache_bytes=cache_bytes)
    expected = VALUES.copy()
    # Changed, deleted, made anew, and changed through the caching array itself.
    changes = [
        (writer, (1, 1), 500),
        (writer, np.s_[:4, :4], 0),
        (writer, (0, 0), 9),
        (reader, 3, 8),
    ]
    for array, selection, value in changes:
        reader[:4, :6][...] = 77  # a result is the caller's own
        array[selection] = expected[selection] = value
        np.testing.assert_array_equal(reader[:2, :2], expected[:2, :2])
        np.testing.assert_array_equal(reader[:4, :6], expected[:4, :6])


@pytest.mark.parametrize("cache_bytes", [0, "1MiB"])
@pytest.mark.usefixtures("steady")
def test_the_cache_saves_the_bytes_of_a_second_look(server, cache_bytes):
    url, options = server.s3()
    values = np.random.default_rng(0).integers(0, 256, (256, 256), "u1")
    shardwise.create_array(url, data=values, chunks=64, storage_options=options)
    array = shardwise.open_array(url, storage_options=options, cache_bytes=cache_bytes)
    array[0]
    server.take_log()
    np.testing.assert_array_equal(array[1], values[1])
    log = [request for request in server.log if request.is_for_chunks]
    sent = sum(request.sent for request in log)
    assert (len(log) == 1 and sent < 1000) if cache_bytes else sent >= 4 * 64 * 64


def test_progress_rises_to_one(writable):
    array = create(writable)
    for call in (
        lambda progress: array.read(progress=progress),
        lambda progress: array.read_many([0, 7], progress=progress),
        lambda progress: array.write(..., VALUES + 1, progress=progress),
    ):
        call((shares := []).append)
        assert shares == sorted(shares) and shares[0] > 0 and shares[-1] == 1
        assert len(shares) >= 6 or not array.url.startswith(("s3", "gs"))


def test_a_bar_is_shown_only_on_request(tmp_path, capsys):
    array = create((tmp_path, None))
    array.read()
    assert capsys.readouterr() == ("", "")
    array.read(progress=True)
    out, err = capsys.readouterr()
    assert not out and "100%" in err
