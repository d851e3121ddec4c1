"""Running a case: its contenders take turns, round after round, each in a new process."""

import contextlib
import multiprocessing
import os
import random

from benchmarks import servers
from benchmarks.cases import PRODUCT, Case
from benchmarks.data import HOME
from benchmarks.link import Link

PATIENCE = 120  # seconds for one timing

# Imports are paid once, by a process that then only forks; so no timing inherits another's
# connections, caches or knowledge of the link.
_processes = multiprocessing.get_context("forkserver")
_processes.set_forkserver_preload(
    ["benchmarks.timing", "shardwise.api.opening", "zarrs", "isal.isal_zlib", "numcodecs.blosc"]
)


def isolate() -> None:
    """No client may find the user's credentials or proxy."""
    for name in [*os.environ]:
        if name.startswith("AWS_") or name.upper().endswith("_PROXY"):
            del os.environ[name]
    os.environ.update(RUST_BACKTRACE="0", AWS_EC2_METADATA_DISABLED="true")


def compare(case: Case, rounds: int, only: list[str] | None) -> dict:
    """The runs of each contender. Those of one round meet the same seed of the link."""
    arms = {name: (case, name) for name in only or (PRODUCT, *case.rivals)}
    if case.tenfold:
        arms["tenfold"] = case.tenfold, PRODUCT
    runs, failed, ports = {name: [] for name in arms}, {}, {}
    with contextlib.ExitStack() as stack:
        for variant, _ in arms.values():
            variant.data.prepare()
            if case.action != "write" and variant.data not in ports:
                ports[variant.data] = stack.enter_context(_serve(variant))
        for seed in range(rounds):
            names = [name for name in arms if name not in failed]
            random.Random(f"{case.name} {seed}").shuffle(names)
            for name in names:
                variant, client = arms[name]
                # A write gets a server of its own, so that no earlier write can pass its check.
                port = ports.get(variant.data)
                with _serve(variant) if port is None else contextlib.nullcontext(port) as port:
                    run = _in_new_process(variant, client, port, seed)
                if "failed" in run:
                    failed[name] = run["failed"]
                    del runs[name]
                else:
                    runs[name].append(run)
        result = {"about": str(case), "rounds": rounds, "runs": runs, "failed": failed}
        if case.traced:
            run = _in_new_process(case, PRODUCT, ports[case.data], 0, True)
            result["course"] = run.get("course")
    return result


def floor(case: Case) -> dict:
    """The bytes that a read needs, and the least time in which the link can bring them."""
    found = {"needed": case.data.needed_bytes(case.selections)}
    if isinstance(link := case.place, Link):
        found["delay"] = link.first_byte
        # One round trip for the metadata, and one for each read that must wait for another.
        trips = 1 + (1 if case.action == "batch" else len(case.selections) / case.callers)
        found["floor"] = link.connect + trips * link.first_byte + found["needed"] / link.link_rate
    return found


def _serve(case: Case) -> contextlib.AbstractContextManager[int]:
    if isinstance(case.place, Link):
        pem = servers.issue_certificate(HOME) if case.tls else None
        return servers.simulated(case.data.folder, case.action == "write", pem)
    return servers.minio(case.data.folder) if case.place == "minio" else contextlib.nullcontext(0)


def _in_new_process(*arguments) -> dict:
    ours, theirs = _processes.Pipe(duplex=False)
    process = _processes.Process(target=_child, args=(theirs, *arguments))
    process.start()
    theirs.close()
    try:
        return ours.recv() if ours.poll(PATIENCE) else {"failed": f"no answer in {PATIENCE} s"}
    except EOFError:
        return {"failed": "crashed"}
    finally:
        process.kill()
        process.join()


def _child(pipe, *arguments) -> None:
    try:
        from benchmarks.timing import measure

        pipe.send(measure(*arguments))
    except BaseException as error:  # a Rust panic is no Exception
        pipe.send({"failed": " ".join(f"{type(error).__name__}: {error}".split())[:200]})
