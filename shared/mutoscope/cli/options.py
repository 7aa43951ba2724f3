"""Flags that several commands share."""

import inspect
import math
import os
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

import typer

from mutoscope.errors import JobError, MutoscopeError
from mutoscope.stack.stack_file import StackFile
from mutoscope.traffic.config import Config, parse_config

Command = Callable[..., None]

MODEL_HELP = (
    "builtin, FILE.toml, diffusers:ID_OR_FOLDER, a folder of built-in weights, "
    "package.module:Class or sleep:SECONDS."
)


def text(metavar: str, help: str) -> Any:
    return typer.Option(metavar=metavar, help=help)


def number(
    metavar: str, help: str, least: float = 1e-6, most: float = 1e9, envvar: str | None = None
) -> Any:
    return typer.Option(
        metavar=metavar, help=help, min=least, max=most, callback=_finite, envvar=envvar
    )


def _finite(value: float | None) -> float | None:
    if value is not None and not math.isfinite(value):
        raise typer.BadParameter("give a finite number.")
    return value


def flags_of(**groups: Callable[..., object]) -> Callable[[Command], Command]:
    """Each of these parameters becomes its group's flags, and gets what the group makes of them."""
    flags = {name: inspect.signature(group).parameters for name, group in groups.items()}

    def decorate(command: Command) -> Command:
        @wraps(command)
        def wrapped(**given: Any) -> None:
            made = {
                name: group(**{flag: given.pop(flag) for flag in flags[name]})
                for name, group in groups.items()
            }
            command(**given, **made)

        parameters = [
            each.replace(kind=each.KEYWORD_ONLY)
            for name, own in inspect.signature(command).parameters.items()
            for each in (flags[name].values() if name in flags else [own])
        ]
        wrapped.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        wrapped.__annotations__ = {each.name: each.annotation for each in parameters}
        return wrapped

    return decorate


Data = Annotated[
    Path | None,
    typer.Option(metavar="DIR", help="A running stack's folder. Default: use MUTOSCOPE_NATS_URL."),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON alone on standard output.")]
Size = Annotated[
    int | None, typer.Option(metavar="PX", help="The longer side. Default: the model's own.")
]
AspectRatio = Annotated[
    str | None,
    typer.Option(metavar="W:H", help="Such as 16:9, to which the photo is cropped."),
]
Frames = Annotated[int | None, typer.Option(metavar="N", help="Default: the model's own.")]
Seconds = Annotated[
    float | None, typer.Option(metavar="S", help="The video's length, in place of --frames.")
]
MaxWait = Annotated[
    float | None,
    typer.Option(
        metavar="SECONDS",
        min=0,
        callback=_finite,
        envvar="MUTOSCOPE_MAX_WAIT",
        help="How long a job may wait for a worker. Default: two job times. 0: nothing waits.",
    ),
]
Device = Annotated[
    str | None,
    typer.Option(
        metavar="NAME", envvar="MUTOSCOPE_DEVICE", help="A torch device. Default: cuda, else cpu."
    ),
]
Compile = Annotated[
    bool,
    typer.Option(
        envvar="MUTOSCOPE_COMPILE", help="Compile the model: a slower start, faster work."
    ),
]
ConfigFile = Annotated[
    Path | None,
    typer.Option(
        "--config",
        metavar="FILE",
        envvar="MUTOSCOPE_CONFIG",
        help="A TOML file of thresholds, rings and round trips between regions.",
    ),
]


def read_config(path: Path | None) -> Config:
    try:
        return parse_config(path.read_text("utf-8-sig"), str(path)) if path else Config()
    except UnicodeError as error:
        raise MutoscopeError(f"{path} is not UTF-8 text.") from error


def nats_url(data: Path | None, admin: bool = False) -> str:
    from mutoscope.bus.connection import default_url  # nats-py takes long to import

    if not data:
        return default_url()
    stack = StackFile.read(data)
    return stack.admin_nats_url if admin else stack.nats_url


def check_writable(path: Path) -> None:
    """Before the work, which may be long."""
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    writable = os.access(path if path.exists() else folder, os.W_OK)
    if path.is_dir() or not folder.is_dir() or not writable:
        raise JobError("invalid", f"Cannot write a file at {path}.")
