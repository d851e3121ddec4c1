"""URL pipelines, such as `s3://bucket/repo|icechunk://tag.v1/path` and `data.bin|zip:path`.

The syntax is that of https://github.com/jbms/url-pipeline.
"""

import re
from urllib.parse import unquote

from shardwise.errors import InvalidArgumentError
from shardwise.store.contract import Store
from shardwise.store.references.grants import Grants
from shardwise.store.references.icechunk import IcechunkStore
from shardwise.store.registry import key_prefix

# Any other bar is part of a name.
_BEGINNING = re.compile(r"\s*\|\s*(?=(?:icechunk|zip|zarr[23]?)(?::|\s*\||\s*$))", re.IGNORECASE)
_REVISION = re.compile(r"(?:branch|tag)\..+|[0-9A-Z]{20}")


def split(url: str) -> tuple[str, list[str]]:
    """Returns the URL that a pipeline starts from, and its other steps."""
    root, *rest = _BEGINNING.split(url, maxsplit=1)
    return root, [step.strip() for steps in rest for step in steps.split("|")]


def follow(store: Store, prefix: str, steps: list[str], grants: Grants) -> tuple[Store, str]:
    """Returns the backend and the prefix that the steps lead to. It makes no request."""
    for step in steps:
        name, _, path = step.partition(":")
        if (name := name.lower()) == "icechunk":
            revision = "branch.main"
            if path.startswith("//"):
                revision, _, path = path[2:].partition("/")
                if not _REVISION.fullmatch(revision := unquote(revision)):
                    raise InvalidArgumentError(
                        f"icechunk:// must be followed by branch.NAME, tag.NAME or the id of a "
                        f"snapshot, not {revision!r:.80}"
                    )
            store, prefix = IcechunkStore(store, prefix, grants, revision), ""
        elif name == "zip":
            from shardwise.store.zip.store import ZipStore

            outside = store.outside(prefix) if isinstance(store, ZipStore) else store
            store = ZipStore(outside, prefix, is_zip=True)
        elif name not in ("zarr", "zarr2", "zarr3"):
            raise InvalidArgumentError(
                f"{name!r:.40} is not supported in a URL pipeline; icechunk, zip and zarr are"
            )
        prefix = key_prefix(f"{prefix}/{unquote(path)}")
    return store, prefix
