"""What other processes run. It imports little, so that they start quickly."""

import itertools
import os
import random
import signal
import time

import numpy as np

import shardwise
from tests.writing.helpers import reopen
from tests.writing.stores import Wrapped

_barrier = None


def join(barrier):
    global _barrier
    _barrier = barrier


def write_row(place, row, faults):
    """Cell by cell, once all eight are ready. Returns how often it had to try again."""
    array = reopen(Wrapped(*place, faults=faults, seed=row) if faults else place)
    _barrier.wait(60)
    for column in range(array.shape[1]):
        array[row, column] = row * array.shape[1] + column + 1
    return array.stats.retries


def set_attribute(place, number):
    array = reopen(place)
    _barrier.wait(60)
    array.attrs[f"by {number}"] = number


def try_to_create(place, number):
    url, options = place
    _barrier.wait(60)
    try:
        shardwise.create_array(url, data=[number + 1], storage_options=options)
    except FileExistsError:
        return False
    return True


def write_chunk(place, index, values):
    reopen(place)[index] = values


def generation(number, shape):
    """Values that all tell their generation, and that compress to a length of its own."""
    noise = np.random.default_rng(number).integers(0, 1 << number % 8, shape)
    return (noise + (number << 8)).astype("int32")


def write_generations(place, numbers):
    """In turn whole shards, and all but their last column."""
    array = reopen(place)
    for number in numbers:
        columns = array.shape[1] - number % 2
        array[:, :columns] = generation(number, array.shape)[:, :columns]


def kill_a_writer(folder, seed):
    """Once it is under way, at a random moment. Returns the last generation it acknowledged."""
    reading, writing = os.pipe()
    if not (child := os.fork()):
        try:
            for number in itertools.count(1):
                write_generations(folder, [number])
                os.write(writing, b".")
        finally:
            os._exit(1)
    os.close(writing)
    with open(reading, "rb") as acknowledged:
        acknowledged.read(1)
        time.sleep(random.Random(seed).uniform(0, 0.05))
        os.kill(child, signal.SIGKILL)
        assert os.waitpid(child, 0)[1] == signal.SIGKILL
        return 1 + len(acknowledged.read())


def write_in_a_forked_child_during_a_batch(folder):
    array = reopen(folder)
    with array.batch():
        array[0, 0] = 1
        if not (child := os.fork()):
            try:
                array[0, 1] = 2
                with array.batch():
                    array[0, 2] = 3
            finally:
                os._exit(0)
        os.waitpid(child, 0)
        return reopen(folder)[0, :3].tolist()
