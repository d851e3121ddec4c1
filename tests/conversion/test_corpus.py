"""What other tools wrote converts, there and back, to the hashes that other readers agree on."""

import json

import pytest
import zarr
from ome_zarr_models import v04, v05

import shardwise
from tests.arrays.test_corpus import digest
from tests.conversion.helpers import by_tensorstore, by_zarr, files


@pytest.mark.parametrize(
    ("options", "step"), [({}, 1), ({"compression": "gzip", "shard": "superchunk"}, 5)]
)
def test_every_array(corpus, tmp_path, options, step):
    wrong, rows = [], json.loads((corpus / "manifest.json").read_text())["arrays"]
    for number, row in enumerate(rows[::step]):
        there, back = tmp_path / f"{number}.v3", tmp_path / f"{number}.v2"
        (made,) = shardwise.convert(corpus / row["path"], there, verify=True, **options)
        assert made.shards is not None
        shardwise.convert(there, back, write_v2=True)
        readings = [(by_zarr, there), (by_zarr, back)]
        if row["dtype"].startswith(("int", "uint", "float", "bool")):  # all that tensorstore has
            readings[1:] = [(by_tensorstore, there), (by_tensorstore, back)]
        wrong += [
            (row["path"], path) for read, path in readings if digest(read(path)) != row["sha256"]
        ]
    assert wrong == []


def validate(version, root):
    """Every group that says it is a plate, a well, an image or labels. Returns how many."""
    count = 0
    for group in [root, *(node for _, node in root.members(max_depth=None))]:
        fields = group.attrs.get("ome", {}) if version is v05 else group.attrs
        models = {
            "image-label": version.ImageLabel,
            "multiscales": version.Image,
            "plate": version.HCS,
            "well": version.Well,
            "labels": version.Labels,
        }
        for model in [model for field, model in models.items() if field in fields][:1]:
            model.from_zarr(group)
            count += 1
    return count


@pytest.mark.filterwarnings("ignore:Object at")
def test_every_ome_root(corpus, tmp_path):
    manifest = json.loads((corpus / "manifest.json").read_text())
    for number, root in enumerate(manifest["ome"]):
        there, back = tmp_path / f"{number}.v3", tmp_path / f"{number}.v2"
        shardwise.convert(corpus / root, there)
        shardwise.convert(there, back, write_v2=True)
        rows = [row for row in manifest["arrays"] if row["path"].startswith(f"{root}/")]
        assert rows
        for row in rows:
            assert digest(by_zarr(there / row["path"][len(root) + 1 :])) == row["sha256"]
        groups = [zarr.open_group(path, mode="r") for path in (there, back)]
        assert validate(v05, groups[0]) == validate(v04, groups[1]) > 0
        old, new, returned = files(corpus / root), files(there), files(back)
        for key, data in old.items():
            name = key.rpartition("/")[2]
            if name in (".zgroup", ".zarray", ".zmetadata"):
                assert key in returned
            elif name.endswith((".xml", ".csv", ".parquet")):
                assert new[key] == returned[key] == data
            elif name == ".zattrs" and b"_ARRAY_DIMENSIONS" not in data:
                assert unversioned(returned.get(key, "{}")) == unversioned(data)


def unversioned(text):
    return json.loads(
        text, object_hook=lambda o: {k: o[k] for k in o if (k, o[k]) != ("version", "0.4")}
    )


@pytest.mark.parametrize("name", ["hcs.zarr", "bf2raw.zarr", "2d.zarr"])
def test_a_web_host_gives_what_a_folder_does(corpus, server, tmp_path, name):
    server.load(root := corpus / "ome2024-ngff-challenge" / name, "data")
    shardwise.convert(root, tmp_path / "listed")
    shardwise.convert(server.http()[0], tmp_path / "walked")
    assert files(tmp_path / "walked") == files(tmp_path / "listed")
