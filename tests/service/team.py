"""A configuration for two groups, and a service that reads it."""

import hashlib
import signal

import numpy as np
import zarr

from tests.service.running import Running, until

VALUES = np.arange(12, dtype="u1").reshape(3, 4)
MOUNTS = "brain", "ocean", "atlas"
TOKENS = {"imaging": ["brain"], "climate": ["ocean"], "admin": ["*"]}
LINK_KEY = {"SHARDWISE_LINK_KEY": "a key that replicas share"}


def bearer(name):
    return {"Authorization": f"Bearer secret of {name}"}


def digest(text):
    return hashlib.sha256(text.encode()).hexdigest()


def write_config(folder, mounts=MOUNTS, tokens=TOKENS, more=""):
    """Each mount is a group beside the file, with an array `a`. The atlas is public."""
    text = ""
    for name in mounts:
        if not (folder / name).exists():
            zarr.create_group(folder / name).create_array("a", data=VALUES)
        text += f'[mounts.{name}]\nurl = "{name}"\npublic = {str(name == "atlas").lower()}\n'
    for name, own in tokens.items():
        text += f'[tokens.{name}]\nsha256 = "{digest(f"secret of {name}")}"\nmounts = {own}\n'
    (folder / "next.toml").write_text(text + more)
    return (folder / "next.toml").replace(folder / "service.toml")


def serve(folder, *flags, env=LINK_KEY):
    return Running(f"--config={folder}/service.toml", *flags, env=env)


def reload(service):
    """Returns the line that the log has about it."""
    before = len(events(service))
    service.process.send_signal(signal.SIGHUP)
    return until(lambda: events(service)[before:])[0]


def events(service):
    return [line for line in service.log() if "event" in line]


def share(service, path, token):
    return service.get(f"/share/{path}", **bearer(token)).json()["prefix"]
