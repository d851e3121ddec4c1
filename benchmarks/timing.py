"""One timing of one client, in a new process, with its result checked."""

import dataclasses
import gc
import resource
import shutil
import statistics
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from benchmarks import ablations
from benchmarks.cases import PRODUCT, Case
from benchmarks.clients import CLIENTS, Remote, Tensorstore
from benchmarks.data import HOME
from benchmarks.link import Link
from benchmarks.servers import set_link

LOCAL_SECONDS, LOCAL_REPEATS = 0.12, 15


def measure(case: Case, name: str, port: int, seed: int, trace: bool = False) -> dict:
    """Opening is timed too. A quick local case is repeated, on a newly opened array each time."""
    if name in ablations.PATCHES:
        ablations.switch_off(name)
        name = PRODUCT
    client, writing, values = CLIENTS[name](), case.action == "write", None
    if writing or case.place == "memory":
        values = 1 if case.data.content == "ones" else case.data.values()
    gc.freeze()  # or each library would pay for collecting the others' modules
    if simulated := isinstance(case.place, Link):
        set_link(port, dataclasses.asdict(case.place) | {"seed": seed})
    run, times, course = {}, [], []
    with tempfile.TemporaryDirectory(dir=HOME) as scratch:
        while not times or (not port and sum(times) < LOCAL_SECONDS and len(times) < LOCAL_REPEATS):
            where, results = _place(case, client, port, scratch, values), None
            before, start = _peak_memory(), time.perf_counter()
            array = client.open(where, "r+" if writing else "r")
            if trace:
                threading.Thread(target=_watch, args=(array, start, course), daemon=True).start()
            results, reads = _work(case, client, array, values)
            times.append(time.perf_counter() - start)
            run.setdefault("memory", _peak_memory() - before)
        run |= {"seconds": statistics.median(times), "reads": reads, "course": course[:]}
        if simulated:
            run |= set_link(port, {})
        if writing:
            reader = client if case.place == "memory" else Tensorstore()
            _check_written(reader, reader.open(where, "r"), values)
        else:
            truth = case.data.truth()
            for result, selection in zip(results, case.selections, strict=True):
                _check(result, truth[selection])
    return run


def _place(case: Case, client, port: int, scratch: str, values):
    """Where the array is: the data set itself, or an empty copy of it to write."""
    source = case.data.folder / "array"
    if port:
        return Remote(port, signed=case.place == "minio")
    if case.place == "memory":
        where = client.in_memory((source / "zarr.json").read_bytes())
        if case.action != "write":
            client.write(client.open(where, "r+"), values)
        return where
    if case.action != "write":
        return str(source)
    where = tempfile.mkdtemp(dir=scratch)
    shutil.copy(source / "zarr.json", where)
    return where


def _work(case: Case, client, array, values) -> tuple[list, list[float]]:
    """The results, and the seconds of each read where there are several callers."""

    def timed(selection):
        start = time.perf_counter()
        return client.read(array, selection), time.perf_counter() - start

    if case.action == "write":
        client.write(array, values)
        return [], []
    if case.action == "batch":
        return client.read_many(array, list(case.selections)), []
    if case.callers > 1:
        with ThreadPoolExecutor(case.callers) as pool:
            return tuple(zip(*pool.map(timed, case.selections)))
    read = client.read_points if case.action == "points" else client.read
    return [read(array, selection) for selection in case.selections], []


def _watch(array, start: float, course: list) -> None:
    while True:
        course.append((time.perf_counter() - start, array.stats.limit))
        time.sleep(0.005)


def _peak_memory() -> int:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit


def _check_written(reader, array, values) -> None:
    """Piece by piece, so that a gigabyte is not held twice."""
    values = np.broadcast_to(np.asarray(values, getattr(values, "dtype", "uint8")), array.shape)
    step = 10**8 // values[0].size
    for start in range(0, len(values), step):
        piece = slice(start, min(start + step, len(values)))
        _check(reader.read(array, piece), values[piece])


def _check(found, expected: np.ndarray) -> None:
    if found.dtype != expected.dtype or not np.array_equal(found, expected):
        raise AssertionError("wrong result")
