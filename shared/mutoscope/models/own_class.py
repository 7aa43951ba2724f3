"""A user's own class, named as `package.module:Class`: importing it, and finding its code."""

import ast
import inspect
import pkgutil
import sys
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import find_spec, resolve_name
from itertools import accumulate
from pathlib import Path
from typing import Any, TypeVar

from mutoscope.errors import JobError
from mutoscope.models.interface import Model

Code = dict[str, tuple[str, bytes]]
"""Each module's path and source, by its name."""

T = TypeVar("T")


def own_instance(spec: str, base: type[T]) -> T:
    """`base` is the class of `mutoscope.models` that it must extend."""
    sys.path.append(str(Path.cwd()))  # as `python -m mutoscope` has it, and a script does not
    try:
        found = pkgutil.resolve_name(spec)
    except (ImportError, AttributeError, ValueError, SyntaxError) as error:
        role = base.__name__.lower()
        raise JobError("invalid", f"Cannot import the {role} {spec!r}: {error}.") from error
    if not (isinstance(found, type) and issubclass(found, base)):
        raise JobError("invalid", f"{spec} is not a subclass of mutoscope.models.{base.__name__}.")
    try:
        inspect.signature(found).bind()
    except TypeError as error:
        raise JobError("invalid", f"{spec} must be made with no arguments: {error}.") from error
    return found()


def code_of(model: Model) -> Code:
    """The modules of its class and its bases, and those of the user's that they import.

    Call it just after the import, before a file can have changed. Imports are read from the source,
    so one inside `load` counts too, and every process finds the same.
    """
    code: Code = {}
    for base in type(model).__mro__:
        module = sys.modules.get(name := base.__module__)
        path = getattr(module, "__file__", None)
        if issubclass(base, Model) and not name.startswith("mutoscope.") and module and path:
            root = Path(path).parents[name.count(".") + (Path(path).stem == "__init__")]
            _gather(code, name, Path(path), root, module.__loader__)
    return code


def _gather(code: Code, name: str, path: Path, root: Path, loader: Any) -> None:
    if name in code:
        return
    with suppress(OSError, SyntaxError, ValueError):
        code[name] = str(path), (source := loader.get_data(str(path)))  # it may be in a zip
        package = name if path.stem == "__init__" else name.rpartition(".")[0]
        for imported in (package, *_imports(ast.parse(source), package)):
            top = imported.partition(".")[0]
            if top == name.partition(".")[0] or _lies_in(root, top):
                for each in accumulate(imported.split("."), "{}.{}".format):
                    place = root.joinpath(*each.split("."))
                    for file in (place / "__init__.py", place.with_suffix(".py")):
                        _gather(code, each, file, root, loader)


def _imports(tree: ast.AST, package: str) -> Iterator[str]:
    """Some of these name no module, but a thing in one."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            with suppress(ImportError):
                parent = resolve_name("." * node.level + (node.module or ""), package)
                yield from (f"{parent}.{alias.name}" for alias in node.names)


def _lies_in(root: Path, top: str) -> bool:
    """What is installed beside a user's package is a library, and none of the user's code."""
    if root.name in ("site-packages", "dist-packages") or top in ("", "mutoscope"):
        return False
    spec = None
    with suppress(ValueError):  # `__main__` may have none
        spec = find_spec(top)
    places = spec and (spec.submodule_search_locations or [spec.origin or ""])
    return any(Path(place).parent == root for place in places or ())
