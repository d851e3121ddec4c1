"""The public surface as lines of text. surface.txt is what this prints for the released commit."""

import inspect
import re
from importlib.metadata import entry_points
from pathlib import Path

import click

import shardwise
from shardwise import aio, errors
from shardwise.cli import commands

try:
    from shardwise.service.routes import openapi
except ImportError:  # when a release before the move is described
    from shardwise.service import openapi
from tests.support.faces import as_aio

PROTOCOLS = """__array__ __bool__ __contains__ __delitem__ __getitem__ __iter__ __len__
    __setitem__"""


def signature(name, function):
    """Annotations, and the names of `*` and `**` parameters, are nothing that a caller uses."""
    parameters = [
        p.replace(annotation=p.empty) for p in inspect.signature(function).parameters.values()
    ]
    text = re.sub(r"(\*+)\w+", r"\1_", str(inspect.Signature(parameters)))
    plain = inspect.unwrap(function)
    waits = inspect.iscoroutinefunction(plain) or inspect.isasyncgenfunction(plain)
    return f"{name}{text}{' async' * waits}"


def python():
    array = shardwise.create_array("memory://surface", shape=1, dtype="u1", overwrite=True)
    for module in shardwise, aio:
        for name in module.__all__:
            if inspect.isfunction(function := getattr(module, name)):
                yield signature(f"{module.__name__}.{name}", function)
    (backend,) = entry_points(group="xarray.backends", name="shardwise")
    classes = {
        "Array": shardwise.Array,
        "Array.attrs": type(array.attrs),
        "Array.oindex": type(array.oindex),
        "Array.vindex": type(array.vindex),
        "Group": shardwise.Group,
        "aio.Array": aio.Array,
        "aio.Array.oindex": type(as_aio(array).oindex),
        "aio.Array.vindex": type(as_aio(array).vindex),
        "aio.Group": aio.Group,
        "Store": shardwise.Store,
        "Reply": shardwise.Reply,
        "xarray": backend.load(),
    }
    for owner, kind in classes.items():
        for name, method in inspect.getmembers(kind, inspect.isfunction):
            if name in PROTOCOLS.split():
                yield f"{owner}.{name}"
            elif not name.startswith("_") and method.__module__.startswith("shardwise"):
                yield signature(f"{owner}.{name}", method)
    for kind in shardwise.Entry, shardwise.ObjectInfo:
        yield signature(kind.__name__, kind)
    for name, kind in inspect.getmembers(errors, inspect.isclass):
        yield f"errors.{name} is {', '.join(base.__name__ for base in kind.__bases__)}"


def command_line():
    for name, command in {"": commands, **commands.commands}.items():
        usage = ["shardwise", *name.split()]
        for parameter in command.params:
            facts = parameter.to_info_dict()
            said = [f"default={facts['default']!r}"] * (not parameter.required)
            said += ["repeated"] * (parameter.multiple or parameter.nargs < 0)
            said += [f"${parameter.envvar}"] * bool(parameter.envvar)
            said += ["|".join(facts["type"].get("choices", ()))]
            if isinstance(parameter, click.Argument):
                usage.append(f"<{' '.join([parameter.name, *said]).strip()}>")
            else:
                names = "/".join(parameter.opts + parameter.secondary_opts)
                words = [*usage[:1], name, names, "" if parameter.is_flag else "VALUE", *said]
                yield " ".join(filter(None, words))
        yield " ".join(usage)


def variables():
    """Those that the source spells out. The flags' own are on the flags' lines."""
    source = "".join(map(Path.read_text, Path(shardwise.__file__).parent.rglob("*.py")))
    flags = {p.envvar for command in commands.commands.values() for p in command.params}
    return {f"${name}" for name in {*re.findall(r'"(SHARDWISE_\w+)"', source)} - flags}


def routes():
    for path, route in openapi.describe()["paths"].items():
        methods = "/".join(sorted(route.keys() - {"parameters"})).upper()
        yield f"{methods} {path}{' without a token' * (route['get'].get('security') == [])}"
        for parameter in route["parameters"]:
            if parameter["in"] == "query":
                schema = parameter["schema"]
                said = [f"default={schema.get('default')!r}", "|".join(schema.get("enum", ()))]
                yield f"{methods} {path}?{parameter['name']} {' '.join(said)}".strip()


def surface():
    return {*python(), *command_line(), *variables(), *routes()}


if __name__ == "__main__":
    print(*sorted(surface()), sep="\n")
