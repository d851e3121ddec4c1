"""How format-2/ was made. Never make it anew.

PYTHONPATH=CHECKOUT_OF_dc10fb6/src python -m tests.released.make_format_2 FOLDER
"""

import itertools
import multiprocessing
import os
import shutil
import sys
import tempfile
from pathlib import Path

import zarr

import shardwise
from tests.released.contents import GROWN, IMAGE, INTERRUPTED, LAYOUT, NUMBERS


def grow(array, how):
    if how == "append":
        array.append(NUMBERS[2:3])
        array.append(NUMBERS[3:])
    else:
        with array.appender() as frames:
            frames.append(NUMBERS[2:3])
            frames.flush()
            frames.append(NUMBERS[3:])


def make_grown(folder):
    for name in GROWN:
        how, version = name.split("-v")
        if version == "2":
            zarr.create_array(folder / name, data=NUMBERS[:2], chunks=(2, 3), zarr_format=2)
        else:
            shardwise.create_array(folder / name, data=NUMBERS[:2], **LAYOUT)
        grow(shardwise.open_array(folder / name, "r+"), how)


def die_at(event, is_the_moment):
    sys.addaudithook(lambda name, args: name == event and is_the_moment(*args) and os._exit(1))


def append_until_killed(path):
    """Frames are stored in the last shard and in a new one, and the shape covers none of them."""
    array = shardwise.create_array(path, data=NUMBERS, **LAYOUT)
    last = path / "c" / "2" / "0"
    with array.appender() as frames:
        old = (path / "c" / "1" / "0").read_bytes()

        def is_the_moment(_, name, *__):
            return name.endswith("zarr.json") and (path / "c" / "1" / "0").read_bytes() != old

        def wait_and_die(*args):
            while is_the_moment(*args):
                if last.exists():
                    return True

        die_at("os.rename", wait_and_die)
        frames.append(NUMBERS[[0] * 7])


def convert_until_killed(source, destination, links, arguments):
    """The process dies as a file is about to appear, after so many have."""
    count = itertools.count(1)
    die_at("os.link", lambda *_: next(count) > links)
    shardwise.convert(source, destination, **arguments)


def erase_until_killed(source, destination):
    shardwise.convert(source, destination, shard="2,2")
    die_at("os.rename", lambda name, *_: name.endswith("/c"))
    shardwise.convert(source, destination, shard="4,4", overwrite=True)


def in_child(function, *args):
    child = multiprocessing.get_context("spawn").Process(target=function, args=args)
    child.start()
    child.join()
    assert child.exitcode == 1


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        top = Path(scratch)
        make_grown(top)
        in_child(append_until_killed, top / "killed-appender")
        names = {"dimension_names": ["y", "x"]}
        zarr.create_array(source := top / "source", data=IMAGE, chunks=(2, 2), **names)
        shardwise.convert(source, top / "image.zip", shard="4,4")
        shardwise.convert(source, top / "pyramid", shard="4,4", levels=3)
        for name, (links, arguments) in INTERRUPTED.items():
            in_child(convert_until_killed, source, top / name, links, arguments)
        in_child(erase_until_killed, source, top / "half-erased")
        shutil.copytree(scratch, sys.argv[1])
