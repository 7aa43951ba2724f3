"""Flags that several commands share."""

import math
import os
from pathlib import Path
from typing import Annotated, Any

import typer

from mutoscope.bus.connection import default_url
from mutoscope.errors import JobError, MutoscopeError
from mutoscope.stack.stack_file import StackFile
from mutoscope.traffic.config import Config, parse_config

MODEL_HELP = (
    "builtin, a folder of built-in weights, diffusers:ID_OR_FOLDER, package.module:Class or "
    "sleep:SECONDS."
)


def text(metavar: str, help: str) -> Any:
    return typer.Option(metavar=metavar, help=help)


def finite(value: float | None) -> float | None:
    if value is not None and not math.isfinite(value):
        raise typer.BadParameter("give a finite number.")
    return value


Data = Annotated[
    Path | None,
    typer.Option(metavar="DIR", help="A running stack's folder. Default: use MUTOSCOPE_NATS_URL."),
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON alone on standard output.")]
Model = Annotated[
    str, typer.Option(metavar="[NAME=]SPEC", envvar="MUTOSCOPE_MODEL", help=MODEL_HELP)
]
MaxWait = Annotated[
    float | None,
    typer.Option(
        metavar="SECONDS",
        min=0,
        callback=finite,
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


def nats_url(data: Path | None) -> str:
    return StackFile.read(data).nats_url if data else default_url()


def admin_nats_url(data: Path | None) -> str:
    return StackFile.read(data).admin_nats_url if data else default_url()


def check_writable(path: Path) -> None:
    """Before the work, which may be long."""
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    writable = os.access(path if path.exists() else folder, os.W_OK)
    if path.is_dir() or not folder.is_dir() or not writable:
        raise JobError("invalid", f"Cannot write a file at {path}.")
