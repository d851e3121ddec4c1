"""Our options, as they stand under `codec_pipeline` in zarr's config."""

import contextlib
import dataclasses
from typing import Any, NamedTuple

import zarr

from shardwise.engine.options import Options
from shardwise.errors import InvalidArgumentError
from shardwise.store.remote import is_on

_FLAGS = ("strict", "fsync", "single_writer")
_OPTIONS = ("cache_bytes", "cache_dir", "cache_dir_bytes", "max_age", "max_memory", "max_overfetch")
NAMES = (*_FLAGS, *_OPTIONS)


class Settings(NamedTuple):
    options: Options
    strict: bool
    fsync: bool
    single_writer: bool

    @property
    def has_one_writer(self) -> bool:
        """Saying so also counts for arrays that are already open."""
        return self.single_writer or is_on(zarr.config.get("codec_pipeline.single_writer", False))

    @classmethod
    def now(cls) -> "Settings":
        config = zarr.config.get("codec_pipeline")
        given: dict[str, Any] = {
            name: config[name] for name in _OPTIONS if config.get(name) is not None
        }
        if isinstance(given.get("max_age"), str):  # zarr leaves a variable's "inf" as text
            with contextlib.suppress(ValueError):
                given["max_age"] = float(given["max_age"])
        try:
            options = Options.checked(True, **given)
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"codec_pipeline in zarr's config: {error}") from None
        # Fetch any gap that saves time: zarr's users are used to gaps of up to 1 MiB being fetched.
        options = dataclasses.replace(options, byte_price=1)
        flags = {name: is_on(config.get(name)) for name in _FLAGS}
        return cls(options, **flags)
