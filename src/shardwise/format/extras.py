"""Types and codecs whose library is optional."""

import importlib
from typing import Any

from shardwise.errors import MetadataError, MissingExtraError


class NeedsExtraError(MetadataError, MissingExtraError):
    """Metadata that cannot be read until a package is installed."""


def library(module: str, extra: str, what: str) -> Any:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise NeedsExtraError(
            f'{what} is not supported without {module}: pip install "shardwise[{extra}]"'
        ) from error
