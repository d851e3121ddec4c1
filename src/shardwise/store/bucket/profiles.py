"""Reading a profile of the AWS CLI. Its endpoint applies even if the keys come from elsewhere."""

import configparser
import contextlib
import os
import re

from shardwise.store.remote import is_on

_FILES = {"AWS_CONFIG_FILE": "~/.aws/config", "AWS_SHARED_CREDENTIALS_FILE": "~/.aws/credentials"}


def files() -> list[str]:
    paths = (os.path.expanduser(os.environ.get(*pair)) for pair in _FILES.items())
    return [path for path in paths if os.path.isfile(path)]


def chosen(profile: str | None) -> str | None:
    return profile or os.environ.get("AWS_PROFILE") or os.environ.get("AWS_DEFAULT_PROFILE")


def settings(profile: str | None) -> dict[str, str]:
    """A profile's settings. An S3 endpoint in its `services` section becomes `endpoint_url`."""
    if not (paths := files()):
        return {}
    parser = configparser.RawConfigParser(strict=False)
    with contextlib.suppress(configparser.Error, UnicodeError):  # keeps what it could read
        parser.read(paths)
    sections = {" ".join(name.replace('"', "").split()): parser[name] for name in parser}
    name = chosen(profile) or "default"
    found = {**sections.get(f"profile {name}", {}), **sections.get(name, {})}
    services = {**sections.get(f"services {found.get('services')}", {})}
    if nested := re.search(r"^endpoint_url\s*=\s*(\S+)", services.get("s3", ""), re.MULTILINE):
        found["endpoint_url"] = nested[1]
    return found


def ignores_endpoints(profile: dict[str, str]) -> bool:
    name = "ignore_configured_endpoint_urls"
    return is_on(os.environ.get(f"AWS_{name.upper()}", profile.get(name)))
