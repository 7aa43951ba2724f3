"""`mutoscope animate`."""

import asyncio
import dataclasses
import os
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any

import msgspec
import typer

from mutoscope.bus.tracing import start_tracing
from mutoscope.cli import options
from mutoscope.cli.output import Show, print_json, progress_bar, warn
from mutoscope.client import Animation, connect
from mutoscope.client.animation import FORMATS, picture_bytes
from mutoscope.client.asynchronous import Options, make_request
from mutoscope.errors import JobError, MutoscopeError
from mutoscope.protocol import limits
from mutoscope.protocol.public import Priority, Problem, VideoFormat


def animate(
    image: Annotated[Path, typer.Argument(metavar="IMAGE", help="The photo.")],
    prompt: Annotated[str, typer.Argument(metavar="PROMPT", help='Such as "slow zoom in".')],
    out: Annotated[
        Path, typer.Option("-o", "--output", metavar="OUT", help="A .mp4, .webm, .webp or .gif.")
    ],
    seed: Annotated[int | None, typer.Option(metavar="N", help="Default: a random one.")] = None,
    size: Annotated[int, typer.Option(metavar="PX", help="The longer side.")] = 512,
    frames: Annotated[int, typer.Option(metavar="N", help="At 24 a second.")] = 48,
    model: Annotated[
        str | None,
        typer.Option(
            metavar="SPEC",
            help=f"A model that workers serve or, with --local: {options.MODEL_HELP}",
        ),
    ] = None,
    param: Annotated[
        list[str] | None, typer.Option(metavar="K=V", help="A model's parameter. Repeatable.")
    ] = None,
    region: Annotated[
        str | None, typer.Option(metavar="R", envvar="MUTOSCOPE_REGION", help="Where to send it.")
    ] = None,
    pin: Annotated[bool, typer.Option("--pin", help="Never run it in another region.")] = False,
    priority: Annotated[
        Priority, typer.Option(case_sensitive=False, help="The lowest are refused first.")
    ] = "normal",
    timeout: Annotated[
        float, typer.Option(metavar="SECONDS", help="Give the job up after this long.")
    ] = limits.DEFAULT_TIMEOUT_S,
    data: options.Data = None,
    local: Annotated[bool, typer.Option("--local", help="Run here, with no server.")] = False,
    device: options.Device = None,
    compile: options.Compile = True,
    json: options.Json = False,
) -> None:
    """Turn a photo and a prompt into a video. --device and --compile go with --local."""
    start_tracing("cli")
    try:
        fields = Options(
            seed=seed, size=size, frames=frames, format=_format_of(out, image), model=model,
            params=dict(map(parse_param, param or [])), timeout_s=timeout,
            priority=priority, pin=pin,
        )  # fmt: skip
        picture = picture_bytes(image)
        request = make_request(picture, prompt, fields)
        with progress_bar() as show, redirect_stdout(sys.stderr):
            if local:
                from mutoscope.cli.local import animate_locally

                animation = animate_locally(request, device, compile, show)
            else:
                url = options.nats_url(data)
                animation = asyncio.run(_over_the_bus(url, picture, prompt, region, fields, show))
    except MutoscopeError as error:
        if json:
            known = error if isinstance(error, JobError) else JobError("failed", str(error))
            print_json({"job_id": known.job_id, "error": Problem.of(known)})
        raise
    animation.save(out)
    for warning in animation.warnings:
        warn(warning)
    if json:
        facts = {k: v for k, v in dataclasses.asdict(animation).items() if k != "video"}
        print_json(facts | {"path": _printable(out)})
    else:
        work_s = animation.timings["work_s"]
        print(f"Wrote {_printable(out)} (seed {animation.seed}, {work_s:.2f} s of work).")


async def _over_the_bus(
    url: str, picture: bytes, prompt: str, region: str | None, fields: Options, show: Show
) -> Animation:
    async with connect(url, region=region) as client:
        return await client.animate(
            picture, prompt, on_progress=lambda now: show(now.stage, now.fraction or None), **fields
        )


def _format_of(out: Path, image: Path) -> VideoFormat:
    """Checks now, before any work is done, that the video can be saved."""
    folder = next(parent for parent in out.absolute().parents if parent.exists())
    writable = os.access(out if out.exists() else folder, os.W_OK)
    if out.suffix.lower() not in FORMATS:
        raise JobError("invalid", f"The output {out} must end in one of: {', '.join(FORMATS)}.")
    if out.is_dir() or not folder.is_dir() or not writable:
        raise JobError("invalid", f"Cannot write a file at {out}.")
    if out.exists() and image.exists() and out.samefile(image):
        raise JobError("invalid", f"The output {out} would overwrite the photo.")
    return FORMATS[out.suffix.lower()]


def parse_param(pair: str) -> tuple[str, Any]:
    """A value is JSON if it reads as JSON, and else text."""
    name, equals, value = pair.partition("=")
    if not equals:
        raise JobError("invalid", f"--param takes K=V, such as steps=15, and got {pair!r}.")
    try:
        return name.strip(), msgspec.json.decode(value)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return name.strip(), value


def _printable(path: Path) -> str:
    return os.fsencode(path).decode(errors="replace")
