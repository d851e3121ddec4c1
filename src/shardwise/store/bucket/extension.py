"""The obstore that works in this process: call `prepare`, then use `extension.obstore`.

obstore starts its threads once, so in a forked child it waits for ever on those of the parent.
There we load a byte copy of its extension module, which has yet to start any. The copy has classes
and exceptions of its own, so none of them may be imported by name. The same goes for icechunk.
"""

import contextlib
import ctypes
import functools
import importlib.util
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator, Mapping
from importlib.machinery import ExtensionFileLoader
from types import ModuleType
from typing import IO

import obstore as obstore

from shardwise.errors import StoreError
from shardwise.store import environment
from shardwise.store.bucket import forks

_NAME = "obstore._obstore"
_FILE = str(sys.modules[_NAME].__file__)
_ICECHUNK = "icechunk._icechunk_python"
_MFD_CLOEXEC = 1


def prepare(url: str) -> None:
    forks.has_threads = True
    if forks.needs_copy:
        with forks.no_fork:
            globals()["obstore"] = _load_copy(url)
            forks.needs_copy = False


def icechunk(url: str) -> ModuleType:
    """The icechunk that works in this process. It blocks, and raises `ImportError` without one."""
    with forks.no_fork:
        if forks.icechunk is None:
            package = importlib.import_module("icechunk")
            if forks.inherits_icechunk:
                file = str(sys.modules[_ICECHUNK].__file__)
                package = _from_copy(url, "icechunk", file, _import_icechunk)
            forks.icechunk = package
        return forks.icechunk


def _load_copy(url: str) -> ModuleType:
    copy = _from_copy(url, "obstore", _FILE, functools.partial(_load, _NAME))
    vars(copy)["store"] = vars(copy)["_store"]  # the package's own only adds methods to these
    return copy


def _from_copy(
    url: str, package: str, source: str, load: Callable[[str], ModuleType]
) -> ModuleType:
    """Calls `load` with the path of a copy of a package's extension module."""
    causes = []
    # The copy registers its modules under the names of the user's.
    theirs = _modules_of(package)
    for place, new_file in [("memory", _in_memory), ("the temporary directory", _on_disk)]:
        try:
            with new_file() as (file, path), open(source, "rb") as original:
                shutil.copyfileobj(original, file)
                file.flush()
                return load(path)
        except (OSError, ImportError) as error:
            causes.append(f"from {place}: {error}")
        finally:
            sys.modules.update(theirs)
    raise StoreError(
        f"{url}: a forked process needs a copy of {package} of its own, and none could be loaded "
        f"({'; '.join(causes)}). Start processes with the spawn or forkserver method, or set "
        "TMPDIR to a directory that has room and is not mounted noexec"
    )


def _modules_of(package: str) -> dict[str, ModuleType]:
    return {name: it for name, it in sys.modules.copy().items() if name.split(".")[0] == package}


@contextlib.contextmanager
def _in_memory() -> Iterator[tuple[IO[bytes], str]]:
    libc = ctypes.CDLL(None, use_errno=True)  # some builds of Python lack os.memfd_create
    if not hasattr(libc, "memfd_create"):
        raise OSError("this system has no memfd")
    if (descriptor := libc.memfd_create(b"obstore", _MFD_CLOEXEC)) < 0:
        raise OSError(os.strerror(ctypes.get_errno()))
    with open(descriptor, "wb") as file:
        # Given a path that it knows, dlopen returns what it loaded then, such as the parent's copy.
        # Descriptors' numbers recur, so a random run of "./" and "/" makes the path unique.
        steps = "".join("./" if byte & 1 else "/" for byte in os.urandom(64))
        yield file, f"/proc/self/fd/{steps}{descriptor}"


@contextlib.contextmanager
def _on_disk() -> Iterator[tuple[IO[bytes], str]]:
    with tempfile.NamedTemporaryFile(prefix="obstore-", suffix=".so") as file:
        yield file, file.name


def _load(name: str, path: str) -> ModuleType:
    loader = ExtensionFileLoader(name, path)
    spec = importlib.util.spec_from_loader(name, loader)
    assert spec
    copy = importlib.util.module_from_spec(spec)
    loader.exec_module(copy)
    return copy


def _import_icechunk(path: str) -> ModuleType:
    """Imports its Python modules anew as well, since they hold the extension's classes."""
    for name in _modules_of("icechunk"):
        del sys.modules[name]
    sys.modules[_ICECHUNK] = _load(_ICECHUNK, path)
    return importlib.import_module("icechunk")


@contextlib.contextmanager
def with_environment(variables: Mapping[str, str]) -> Iterator[None]:
    """Puts a snapshot into the process's environment for a moment, leaving `os.environ` as it is.

    obstore reads the environment whenever a client is made, and no argument unsets a variable.
    Usually nothing differs from the snapshot, and then nothing is set.
    """
    now = environment.snapshot()
    differing = [name for name in {*now, *variables} if now.get(name) != variables.get(name)]

    def show(values: Mapping[str, str]) -> None:
        for name in differing:
            if name in values:
                os.putenv(name, values[name])
            else:
                os.unsetenv(name)

    try:
        show(variables)
        yield
    finally:
        show(os.environ)
