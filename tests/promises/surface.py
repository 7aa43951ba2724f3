"""The public surface as lines of facts. `python tests/promises/surface.py` records new ones."""

import importlib
import inspect
import json
from pathlib import Path

import typer

from mutoscope.cli import app, load_command
from mutoscope.protocol.schemas import documents

SNAPSHOT = Path(__file__).with_name("surface.txt")
PACKAGES = ("mutoscope", "mutoscope.sequences", "mutoscope.join", "mutoscope.models")
MADE_FOR_YOU = {"Client", "BlockingClient", "Store", "Table", "History", "Vocabulary", "Reporter"}
PROSE = {"description", "title", "summary"}


def signature(name, function):
    parameters = inspect.signature(function).parameters.values()
    needed = [p.name for p in parameters if p.default is p.empty and "VAR" not in p.kind.name]
    yield f"{name}() {'is async and ' * inspect.iscoroutinefunction(function)}needs {needed}"
    for place, each in enumerate(parameters):
        default = (
            ""
            if each.default is each.empty
            else f"={getattr(each.default, '__name__', each.default)!r}"
        )
        yield f"{name}({each.name}{default}){f' at {place}' * (each.kind < each.VAR_POSITIONAL)}"
        for key in getattr(
            getattr(each.annotation, "__args__", [None])[0], "__optional_keys__", ()
        ):
            yield f"{name}({key}=)"


def python():
    for package in map(importlib.import_module, PACKAGES):
        for name in package.__all__:
            value, path = getattr(package, name), f"{package.__name__}.{name}"
            if not inspect.isclass(value):
                yield from signature(path, value)
                continue
            yield from (f"{path} is a {base.__name__}" for base in value.__mro__)
            yield from (
                f"{path}.{field}" for field in inspect.get_annotations(value) if field[0] != "_"
            )
            for key, member in vars(value).items():
                if not key.startswith("_") or (key == "__init__" and name not in MADE_FOR_YOU):
                    function = getattr(member, "__func__", member)
                    is_call = inspect.isfunction(function)
                    yield from (
                        signature(f"{path}.{key}", function) if is_call else [f"{path}.{key}"]
                    )


def commands(command, name="mutoscope"):
    yield f"{name} needs {[each.opts[0] for each in command.params if each.required]}"
    for each in command.params:
        for flag in each.opts + each.secondary_opts:
            yield f"{name} {flag}, default {each.default!r}"
        if each.envvar:
            yield f"{name} {each.opts[0]} reads {each.envvar}"
    for word, child in getattr(command, "commands", {}).items():
        loaded = load_command(word) if name == "mutoscope" else child
        yield from commands(loaded, f"{name} {word}")


def leaves(value, path):
    """A list may grow, unless it says what is required."""
    if isinstance(value, dict):
        for key, child in value.items():
            if key not in PROSE or path.endswith("properties"):
                yield from leaves(child, f"{path} {key}")
        yield from [path] if not value else []
    elif isinstance(value, list) and not path.endswith(" required"):
        for item in value:
            name = item.get("name", "") if isinstance(item, dict) else ""
            yield from leaves(item, f"{path} {name}".strip())
    else:
        yield f"{path} = {json.dumps(value)}"


def messages():
    found = {name: json.loads(text) for name, text in documents().items()}
    bus, web = found["asyncapi.json"], found["openapi.json"]
    for name, channel in bus["channels"].items():
        yield f"subject {name}: {channel['address']} carries {list(channel['messages'])}"
    for path, methods in web["paths"].items():
        for method, operation in methods.items():
            yield from leaves(operation.get("parameters", []), f"{method} {path} takes")
            yield from leaves(
                operation.get("requestBody", {}).get("content", {}).get("application/json", {}),
                f"{method} {path} body",
            )
            for status, response in operation["responses"].items():
                yield f"{method} {path} gives {status}"
                yield from (
                    leaves(response["content"], f"{method} {path} gives {status}")
                    if status < "300"
                    else ()
                )
    for document in (bus, web):
        yield from leaves(document["components"]["schemas"], "bus" if document is bus else "http")


def surface():
    return {*python(), *commands(typer.main.get_command(app)), *messages()}


if __name__ == "__main__":
    known = SNAPSHOT.read_text().splitlines() if SNAPSHOT.exists() else []
    SNAPSHOT.write_text("\n".join(sorted({*known, *surface()})) + "\n")
