"""What the manual shows of the product, as lines of facts. Run this file to record new ones.

Each fact comes with the names that it is about. It is recorded once the manual has all of those
names as code, and stays recorded even if a later manual leaves them out.
"""

import importlib
import inspect
import json
import re
from pathlib import Path

import typer

from mutoscope.cli import app, load_command
from mutoscope.protocol.schemas import documents

ROOT = Path(__file__).parents[2]
SNAPSHOT = Path(__file__).with_name("surface.txt")
MANUAL = [ROOT / "README.md", *(p for p in ROOT.glob("docs/*.md") if p.stem != "architecture")]
PACKAGES = ("mutoscope", "mutoscope.sequences", "mutoscope.join", "mutoscope.models")
BUILT_BY_USERS = {"Clip", "JoinedDataset"}
CONSTRAINTS = ("type", "minimum", "maximum", "minLength", "maxLength", "maxItems")


def signature(path, function, *names):
    parameters = [p for p in inspect.signature(function).parameters.values() if p.name != "self"]
    needed = [p.name for p in parameters if p.default is p.empty and "VAR" not in p.kind.name]
    yield f"{'async ' * inspect.iscoroutinefunction(function)}{path}({', '.join(needed)})", names
    for place, each in enumerate(parameters):
        if each.default is not each.empty:
            default = "" if callable(each.default) else f"={each.default!r}"
            position = f" at {place}" * (each.kind < each.VAR_POSITIONAL)
            yield f"{path} takes {each.name}{default}{position}", (*names, each.name)
        unpacked = getattr(each.annotation, "__args__", [None])[0]
        for key in getattr(unpacked, "__optional_keys__", ()):
            yield f"{path} takes {key}", (*names, key)


def python():
    for package in map(importlib.import_module, PACKAGES):
        for name in package.__all__:
            value, path = getattr(package, name), f"{package.__name__}.{name}"
            if not inspect.isclass(value):
                yield from signature(path, value, name)
                continue
            yield path, [name]
            for base in value.__bases__:
                yield f"{path} is a {base.__name__}", [name, base.__name__]
            if name in BUILT_BY_USERS:
                yield from signature(path, value.__init__, name)
            for key in {*inspect.get_annotations(value), *vars(value)}:
                member = getattr(value, key, None)
                if key.startswith("_"):
                    continue
                if inspect.isroutine(member):
                    yield from signature(f"{path}.{key}", member, key)
                else:
                    yield f"{path}.{key}", [key]


def commands(command, *words):
    name = " ".join(["mutoscope", *words])
    yield " ".join([name, *(each.opts[0] for each in command.params if each.required)]), words
    for each in command.params:
        default = "" if each.default is None else f", default {each.default!r}"
        for flag in each.opts + each.secondary_opts:
            if flag.startswith("-"):
                yield f"{name} takes {flag}{default}", (*words, flag)
        if each.envvar:
            yield f"{name} reads {each.envvar}", (*words, each.opts[0])
    for word, child in getattr(command, "commands", {}).items():
        yield from commands(child if words else load_command(word), *words, word)


def values(path, schema, name):
    """Of one JSON key or HTTP parameter."""
    options = schema.get("anyOf", [schema])
    facts = [f"{key} {each[key]}" for each in options for key in CONSTRAINTS if key in each]
    facts += [f"default {json.dumps(schema['default'])}"] if schema.get("default") else []
    yield ", ".join([path, *facts]), [name]
    for choice in (choice for each in options for choice in each.get("enum", ())):
        yield f"{path} may be {choice}", [name, str(choice)]


def messages():
    found = {name: json.loads(text) for name, text in documents().items()}
    bus, web = found.pop("asyncapi.json"), found.pop("openapi.json")
    for address in filter(None, (channel["address"] for channel in bus["channels"].values())):
        yield f"subject {address}", [address.partition(".{")[0]]
    for path, methods in web["paths"].items():
        for method, operation in methods.items():
            route = f"{method.upper()} {path}"
            yield route, [path]
            for each in operation.get("parameters", []):
                if each["in"] != "path":
                    yield from values(f"{route} takes {each['name']}", each["schema"], each["name"])
            for status, response in operation["responses"].items():
                for kind in response.get("content", ()) if status < "300" else ():
                    yield f"{route} gives {status} {kind}", [path, kind]
    public = {name: each for file in found.values() for name, each in file["$defs"].items()}
    for name, message in (web["components"]["schemas"] | public).items():
        for key, schema in message.get("properties", {}).items():
            needed = " (required)" * (key in message.get("required", ()))
            yield from values(f"JSON {name}.{key}{needed}", schema, key)


def facts():
    return dict([*python(), *commands(typer.main.get_command(app)), *messages()])


def documented(pages):
    code = "\n".join(span for page in pages for span in re.findall(r"(?s)```.*?```|`.+?`", page))

    def is_shown(name):
        flag = "--" + name.replace("_", "-")  # a command's flags are its function's keywords
        return re.search(rf"(?<![\w-])({re.escape(name)}|{re.escape(flag)})(?![\w-])", code)

    return {fact for fact, names in facts().items() if all(map(is_shown, names))}


def manual():
    return [page.read_text() for page in MANUAL]


def recorded():
    return set(SNAPSHOT.read_text().splitlines())


if __name__ == "__main__":
    SNAPSHOT.write_text("\n".join(sorted(recorded() | documented(manual()))) + "\n")
