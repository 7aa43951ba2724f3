"""Turns a `--model SPEC` into a model that is not loaded yet. This is quick, and needs no torch."""

import pkgutil
import re
from pathlib import Path

from mutoscope.errors import JobError
from mutoscope.models.builtin.model import SHIPPED, BuiltinModel
from mutoscope.models.interface import Model
from mutoscope.models.sleep import SleepModel
from mutoscope.protocol.limits import MAX_TIMEOUT_S


def find_model(spec: str, compile: bool = True) -> Model:
    if spec == "builtin":
        return BuiltinModel(SHIPPED, compile)
    if spec.startswith("sleep:"):
        seconds = spec.removeprefix("sleep:")
        if not re.fullmatch(r"\d+\.?\d*|\.\d+", seconds) or float(seconds) > MAX_TIMEOUT_S:
            raise JobError("invalid", f"The model {spec!r} needs seconds, as in sleep:0.5.")
        return SleepModel(float(seconds))
    if (Path(spec) / "reader.safetensors").exists():
        return BuiltinModel(Path(spec), compile)
    if re.fullmatch(r"[\w.]+:\w+", spec) and not spec.startswith("diffusers:"):
        return _own_class(spec)
    raise JobError(
        "invalid",
        f"Unknown model {spec!r}. Use builtin, a folder that `mutoscope model train` filled, "
        "package.module:Class or sleep:SECONDS.",
    )


def _own_class(spec: str) -> Model:
    try:
        found = pkgutil.resolve_name(spec)
    except (ImportError, AttributeError, ValueError) as error:
        raise JobError("invalid", f"Cannot import the model {spec!r}: {error}.") from error
    if not (isinstance(found, type) and issubclass(found, Model)):
        raise JobError("invalid", f"{spec} is not a subclass of mutoscope.models.Model.")
    return found()
