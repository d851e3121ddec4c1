import numpy as np
import pytest
import xarray
import zarr
from click.testing import CliRunner

import shardwise
from shardwise.cli import commands
from tests.conversion.helpers import counting, image


def data_set():
    grid = {"grid_mapping": "crs: y x", "cell_measures": "area: cells"}
    return xarray.Dataset(
        {
            "tas": (("time", "y", "x"), counting((4, 3, 2)), grid),
            "pr": (("time", "station"), counting((4, 5))),
            "area": ("station", counting((5,))),
            "cells": (("y", "x"), counting((3, 2))),
            "time_bounds": (("time", "side"), counting((4, 2))),
            "crs": 0,
        },
        {
            "time": ("time", np.arange(4), {"bounds": "time_bounds"}),
            "side": [0, 1],
            "x": [1.0, 2.0],
            "lat": (("y", "x"), counting((3, 2), "f4")),
            "station": np.arange(5),
        },
        {"title": "A run"},
    )


def arrays_in(path):
    members = zarr.open_group(path, mode="r", use_consolidated=False).members(max_depth=None)
    return {name for name, node in members if isinstance(node, zarr.Array)}


@pytest.mark.parametrize("zarr_format", [2, 3])
@pytest.mark.parametrize("write_v2", [False, True])
def test_a_variable_keeps_its_coordinates_and_no_more(src, dst, zarr_format, write_v2):
    data_set().to_zarr(src, zarr_format=zarr_format)
    (src / "notes.txt").write_text("about all of it")
    shardwise.convert(src, dst, variables="tas", write_v2=write_v2, verify=True)
    kept = ["tas", "cells", "time_bounds", "crs"]
    assert arrays_in(dst) == {*kept, "time", "side", "x", "lat"}
    xarray.testing.assert_identical(
        xarray.open_zarr(dst, consolidated=True).load(), xarray.open_zarr(src)[kept].load()
    )
    assert shardwise.verify(dst).ok and not (dst / "notes.txt").exists()


def test_groups_are_taken_whole_and_inherit_coordinates(src, dst):
    inner = xarray.Dataset({"a": ("time", counting((4,))), "b": 1})
    tree = {"/": xarray.Dataset({"top": 1}, {"time": np.arange(4)}), "in": inner, "out": inner}
    xarray.DataTree.from_dict(tree).to_zarr(src)
    shardwise.convert(src, dst, variables=["/in/", "out/b"])
    assert arrays_in(dst) == {"in/a", "in/b", "out/b", "time"}


def test_the_command_takes_names_repeated_or_with_commas(src, dst):
    data_set().to_zarr(src)
    flags = ["--variable", "area, crs", "--variable", "x"]
    assert CliRunner().invoke(commands, ["convert", str(src), str(dst), *flags]).exit_code == 0
    assert arrays_in(dst) == {"area", "station", "crs", "x"}


def test_a_broken_array_counts_only_if_it_is_needed(src, tmp_path):
    data_set().to_zarr(src)
    (src / "station/zarr.json").write_text("{")
    shardwise.convert(src, tmp_path / "tas", variables=["tas"])
    with pytest.raises(shardwise.MetadataError, match=r"station/zarr\.json"):
        shardwise.convert(src, tmp_path / "pr", variables=["pr"])


def test_what_cannot_be_chosen_is_refused_and_nothing_is_written(src, dst, tmp_path):
    data_set().to_zarr(src)
    image(slide := tmp_path / "slide", "yx", [(8, 8), (4, 4)], (4, 4))
    for source, names, words in [
        (src, ["tas", "Pr"], "no variable 'Pr'; there are .*pr"),
        (src, [], "one or more names"),
        (src, [1], "one or more names"),
        (src / "tas", ["tas"], "is one array"),
        (slide, ["0"], "metadata names '1'"),
    ]:
        with pytest.raises(ValueError, match=words):
            shardwise.convert(source, dst, variables=names)
    assert not dst.exists()
