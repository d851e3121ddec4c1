"""Choosing the pipeline: in this process, in those that it starts, and on dask's workers."""

import datetime
import importlib.util
import multiprocessing
import os
import sys
from typing import Any

import zarr

from shardwise.zarr.settings import NAMES, Settings

_PRELOAD = "shardwise.zarr.workers"


def enable(**settings: Any) -> None:
    """Make zarr-python read and write through shardwise, for arrays that are opened from now on.

    It also reaches child processes, and the workers of dask clients, whether those exist already
    or come later. `settings` are those under `codec_pipeline` in zarr's config, such as `max_age`.
    """
    if unknown := settings.keys() - {*NAMES}:
        raise TypeError(f"enable() got an unexpected keyword argument {min(unknown)!r}")
    with zarr.config.set({f"codec_pipeline.{name}": value for name, value in settings.items()}):
        Settings.now()  # raises for a bad value, before anything has changed
    apply(current_settings() | {name: _plain(value) for name, value in settings.items()})
    _reach_forkserver()
    if importlib.util.find_spec("distributed"):
        _reach_dask_workers()


def current_settings() -> dict[str, Any]:
    config = zarr.config.get("codec_pipeline")
    return {name: _plain(config[name]) for name in NAMES if name in config}


def _plain(value: Any) -> Any:
    if isinstance(value, datetime.timedelta):
        return value.total_seconds()
    return os.path.abspath(os.path.expanduser(value)) if isinstance(value, os.PathLike) else value


def apply(settings: dict[str, Any]) -> None:
    """Sets zarr's config, and the variables from which child processes take theirs."""
    for name, value in (settings | {"path": "shardwise.zarr.CodecPipeline"}).items():
        zarr.config.set({f"codec_pipeline.{name}": value})
        os.environ[f"ZARR_CODEC_PIPELINE__{name.upper()}"] = str(value)


class _AppliedWhenUnpickled:
    def __reduce__(self) -> tuple[Any, ...]:
        return apply, (current_settings(),)


def _reach_forkserver() -> None:
    """Has a running fork server, whose environment is old, hand each child this config."""
    server = getattr(sys.modules.get("multiprocessing.forkserver"), "_forkserver", None)
    if getattr(server, "_forkserver_pid", None):
        config = multiprocessing.current_process()._config  # type: ignore[attr-defined]  # noqa: SLF001
        config["shardwise.zarr"] = _AppliedWhenUnpickled()


def _reach_dask_workers() -> None:
    import dask.config

    preloads = dask.config.get("distributed.client.preload", [])
    if _PRELOAD not in preloads:
        arguments = dask.config.get("distributed.client.preload-argv", [])
        # A flat list of arguments is for all modules, and ours takes none.
        if arguments and not isinstance(arguments[0], list):
            arguments = [arguments] * len(preloads)
        dask.config.set(
            {
                "distributed.client.preload": [*preloads, _PRELOAD],
                "distributed.client.preload-argv": arguments and [*arguments, []],
            }
        )
    if "distributed" in sys.modules:
        importlib.import_module(_PRELOAD).reach_open_clients()
