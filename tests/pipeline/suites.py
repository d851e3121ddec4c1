"""Run another project's tests with the pipeline set. Fails if one fails that passes without it.

    python -m tests.pipeline.suites xarray
    python -m tests.pipeline.suites xarray-once       # its shared tests on one store only
    python -m tests.pipeline.suites dask
    python -m tests.pipeline.suites zarr FOLDER       # an unpacked source release of that version
    python -m tests.pipeline.suites stateful FOLDER

PYTEST_ADDOPTS replaces the default of `-n 2`. This file is also the plugin that those runs load.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

PIPELINE = "shardwise.zarr.CodecPipeline"
ZARRS = """array indexing codec_pipeline codec_pipeline_suite pipeline_parity resize v2 group api
properties"""
REPEATS = "TestZarrDictStore or TestZarrNoConsolidatedMetadataSupport or TestZarrWriteEmpty"
SUITES = {
    "xarray": ["--pyargs", "xarray.tests.backends", "-k", "zarr"],
    "xarray-once": ["--pyargs", "xarray.tests.backends", "-k", f"zarr and not ({REPEATS})"],
    "dask": ["--pyargs", "dask.array.tests.test_array_core", "-k", "zarr"],
    "zarr": [f"tests/test_{name}.py" for name in ZARRS.split()],
    "stateful": ["tests/test_store/test_stateful.py", "--run-slow-hypothesis", "-k", "hierarchy"],
}
_outcomes = {}


def pytest_configure():
    import zarr

    def reset_and_choose(reset=zarr.config.reset):  # zarr's own tests reset the config
        reset()
        zarr.config.set({"codec_pipeline.path": PIPELINE})

    if os.environ["SUITE_PIPELINE"]:
        zarr.config.reset = reset_and_choose
        reset_and_choose()


def pytest_collection_modifyitems(items):
    if only := json.loads(Path(os.environ["SUITE_REPORTS"], "only").read_text()):
        items[:] = [item for item in items if item.nodeid in only]


def pytest_runtest_logreport(report):
    if report.failed or (report.when == "call" and report.passed):
        _outcomes[report.nodeid] = _outcomes.get(report.nodeid, True) and report.passed


def pytest_sessionfinish():
    import shardwise.zarr

    calls = shardwise.zarr.stats()
    found = {"outcomes": _outcomes, "native": calls.native, "fallback": calls.fallback}
    Path(os.environ["SUITE_REPORTS"], f"{os.getpid()}.json").write_text(json.dumps(found))


def run(suite, folder, ours, only=()):
    """Whether each test passed, and the native and the fallback calls."""
    with tempfile.TemporaryDirectory() as scratch:
        path = os.pathsep.join(
            [str(Path(__file__).parent), *filter(None, [os.getenv("PYTHONPATH")])]
        )
        variables = {"PYTHONPATH": path, "SUITE_REPORTS": scratch, "PYTHONHASHSEED": "0"}
        variables |= {"SUITE_PIPELINE": "ours" * ours, "AWS_EC2_METADATA_DISABLED": "true"}
        Path(scratch, "only").write_text(json.dumps([*only]))
        options = "-q --tb=line --timeout=300 -p no:cacheprovider -p suites -o addopts="
        subprocess.run(
            [sys.executable, "-P", "-m", "pytest", *options.split(), *SUITES[suite]],
            cwd=folder or scratch,
            env={"PYTEST_ADDOPTS": "-n 2"} | os.environ | variables,
            stdout=None if ours else subprocess.DEVNULL,
            check=False,
        )
        reports = [json.loads(file.read_text()) for file in Path(scratch).glob("*.json")]
    outcomes = {name: passed for it in reports for name, passed in it["outcomes"].items()}
    return outcomes, *(sum(report[how] for report in reports) for how in ("native", "fallback"))


def main(suite, folder=None):
    outcomes, native, fallback = run(suite, folder, True)
    failed = [name for name, passed in outcomes.items() if not passed]
    broken = []
    if not (any(outcomes.values()) and native):
        return f"{suite}: no test passed through the pipeline; has that release moved its tests?"
    if failed:
        # Both sides run the same few tests, so that one which depends on others is not blamed.
        without, again = (run(suite, folder, ours, failed)[0] for ours in (False, True))
        broken = [name for name in failed if without.get(name) and not again.get(name)]
        for name in filter(again.get, failed):  # perhaps a race, so worth a look
            print(f"failed with the pipeline, and passed when repeated: {name}")
    print(*(f"fails only with the pipeline: {name}" for name in broken), sep="\n")
    print(
        f"{suite}: {len(outcomes) - len(failed)} passed, {len(failed)} failed, {len(broken)} only "
        f"with the pipeline; {native} native calls, {fallback} fell back"
    )
    return bool(broken)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
