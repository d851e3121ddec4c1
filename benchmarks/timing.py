"""One timing of one client, in a new process, with its result checked."""

import dataclasses
import gc
import os
import resource
import shutil
import statistics
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from benchmarks.cases import PRODUCT, Case
from benchmarks.clients import CLIENTS, Remote, Tensorstore
from benchmarks.data import HOME
from benchmarks.link import Link
from benchmarks.servers import set_link, trust
from shardwise.concurrency import runtime
from shardwise.concurrency.tuning import Rule, Tuning

LOCAL_SECONDS, LOCAL_REPEATS = 0.5, 20


def measure(case: Case, name: str, port: int, seed: int, trace: bool = False) -> dict:
    """Opening is timed too. A quick local case is repeated, on a newly opened array each time."""
    if case.tls:
        trust(HOME)
    name, _, rule = name.partition(" without ")
    if rule:
        runtime.current().tuning = Tuning(without=frozenset([Rule[rule]]))
    if case.through_zarr and name == PRODUCT:
        name = "zarr-on-shardwise"
    client, writing, truth = CLIENTS[name](), case.action == "write", case.data.truth()
    client.options = {"max_age": case.max_age}
    values = case.data.values() if writing else None
    if not case.weighed:  # or this would be the peak
        # A virtual machine gets each page from its host at first use, which is no library's cost.
        np.ones(2 * truth.nbytes, "uint8")
    gc.freeze()  # or each library would pay for collecting the others' modules
    if simulated := isinstance(case.place, Link):
        set_link(port, dataclasses.asdict(case.place) | {"seed": seed}, case.tls)
    run, times, course = {}, [], []
    with tempfile.TemporaryDirectory(dir=HOME) as scratch:
        while not times or (not port and sum(times) < LOCAL_SECONDS and len(times) < LOCAL_REPEATS):
            where, results = _place(case, port, scratch), None
            before, cpu, start = _peak_memory(), time.process_time(), time.perf_counter()
            array = client.open(where, "r+" if writing else "r")
            if trace:
                threading.Thread(target=_watch, args=(array, start, course), daemon=True).start()
            if case.beside:
                threading.Thread(
                    target=_keep_reading, args=(case, client, where), daemon=True
                ).start()
            results, reads = _work(case, client, array, values)
            times.append(time.perf_counter() - start)
            run["cpu"] = time.process_time() - cpu
            if case.weighed:
                run.setdefault("memory", _peak_memory() - before)
        # The thread starts within the first timing, so all of its time belongs to the work.
        if (loop_cpu := client.loop_cpu()) is not None:
            run["loop_cpu"] = loop_cpu / len(times)
        run |= {"seconds": statistics.median(times), "reads": reads, "course": course[:]}
        if simulated:
            run |= set_link(port, {}, case.tls)
        if writing:
            reader = Tensorstore()
            results = [reader.read(reader.open(where, "r"), ...)]
        for result, selection in zip(results, case.selections, strict=True):
            if result.dtype != truth.dtype or not np.array_equal(result, truth[selection]):
                raise AssertionError("wrong result")
    return run


def _place(case: Case, port: int, scratch: str):
    """Where the array is: the data set itself, or an empty copy of it to write."""
    source = case.data.folder / "array"
    if port:
        return Remote(port, case.tls)
    if case.action != "write":
        return str(source)
    where = os.path.join(scratch, "array")
    shutil.rmtree(where, ignore_errors=True)
    os.mkdir(where)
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


def _keep_reading(case: Case, client, where) -> None:
    array = client.open(where, "r")
    while True:
        for selection in case.beside:
            client.read(array, selection)


def _watch(array, start: float, course: list) -> None:
    while True:
        course.append((time.perf_counter() - start, array.stats.limit))
        time.sleep(0.005)


def _peak_memory() -> int:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
