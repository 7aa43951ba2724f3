"""Turns a `--model SPEC` into a model that is not loaded yet. This is quick, and needs no torch."""

import hashlib
import re
from pathlib import Path

from mutoscope.errors import JobError
from mutoscope.models.builtin.model import SHIPPED, BuiltinModel
from mutoscope.models.diffusers.model import DiffusersModel
from mutoscope.models.interface import Model
from mutoscope.models.own_class import Code, code_of, own_instance
from mutoscope.models.params import check_defaults
from mutoscope.models.quick import check_quick
from mutoscope.models.sleep import SleepModel
from mutoscope.protocol.limits import MAX_TIMEOUT_S
from mutoscope.protocol.model_file import is_model_file, read_model_file
from mutoscope.protocol.setup import Setup


def find_model(spec: str, setup: Setup | None = None, code: Code | None = None) -> Model:
    """`code` is that of a user's class, if it is not imported from its files as they are now."""
    setup, source = setup or Setup(), spec
    if is_model_file(spec):
        source, setup = read_model_file(Path(spec).expanduser(), setup)
    model = _new_model(source, code)
    model.setup = setup
    if setup.loras and not isinstance(model, DiffusersModel):
        raise JobError("invalid", f"A LoRA is for diffusers' models, and {spec} is none.")
    if (setup.fp8 or setup.reuse_blocks) and not isinstance(model, DiffusersModel):
        key = "fp8" if setup.fp8 else "reuse_blocks"
        raise JobError("invalid", f"`{key}` is for diffusers' models, and {spec} is none.")
    if setup.reuse_blocks and isinstance(model, DiffusersModel) and (why := model.why_no_reuse()):
        raise JobError("invalid", f"The model {spec} cannot have `reuse_blocks`, as {why}.")
    if setup.ranks > 1 and not model.splits:
        raise JobError("invalid", f"The model {spec} cannot split a job over several ranks.")
    if setup.defaults:
        check_defaults(model, spec)
    if setup.quick:
        check_quick(model, spec)
    return model


def _new_model(spec: str, code: Code | None) -> Model:
    if spec == "builtin":
        return BuiltinModel(SHIPPED)
    if spec.startswith("sleep:"):
        seconds = spec.removeprefix("sleep:")
        if not re.fullmatch(r"\d+\.?\d*|\.\d+", seconds) or float(seconds) > MAX_TIMEOUT_S:
            raise JobError("invalid", f"The model {spec!r} needs seconds, as in sleep:0.5.")
        return SleepModel(float(seconds))
    if spec.startswith("diffusers:"):
        return DiffusersModel(spec.removeprefix("diffusers:"))
    if (Path(spec) / "reader.safetensors").exists():
        return BuiltinModel(Path(spec))
    if re.fullmatch(r"[\w.]+:\w+", spec):
        kind = type(model := own_instance(spec, Model))
        sources = (source for _, source in (code or code_of(model)).values())
        hashes = [hashlib.sha256(source).hexdigest() for source in sources]
        name = f"{kind.__module__}:{kind.__qualname__}"
        model.version_facts = [model.version_facts, [name, *hashes]]
        return model
    raise JobError(
        "invalid",
        f"Unknown model {spec!r}. Use builtin, FILE.toml, a folder that `mutoscope model train` "
        "filled, diffusers:ID_OR_FOLDER, package.module:Class or sleep:SECONDS.",
    )
