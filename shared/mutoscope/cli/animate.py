"""`mutoscope animate`."""

import asyncio
import dataclasses
import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Literal

import typer

from mutoscope.bus.tracing import start_tracing
from mutoscope.cli import options
from mutoscope.cli.output import Show, print_json, printable, progress_bar, warn, with_time_left
from mutoscope.cli.setup import parse_param, read_setup
from mutoscope.client import Animation, connect
from mutoscope.client.animation import FORMATS, Picture, is_web_address, picture_bytes
from mutoscope.client.asynchronous import Options, make_request
from mutoscope.errors import JobError, MutoscopeError
from mutoscope.protocol import limits
from mutoscope.protocol.model_file import is_model_file, name_and_spec
from mutoscope.protocol.public import Priority, Problem, Progress, VideoFormat
from mutoscope.protocol.setup import Setup


@options.flags_of(setup=read_setup)
def animate(
    image: Annotated[
        str, typer.Argument(metavar="IMAGE", help="A photo, its web address, or a folder.")
    ],
    prompt: Annotated[str, typer.Argument(metavar="PROMPT", help='Such as "slow zoom in".')],
    out: Annotated[
        Path,
        typer.Option(
            "-o", "--output", metavar="OUT", help="A .mp4, .webm, .webp or .gif, or a folder."
        ),
    ],
    seed: Annotated[int | None, typer.Option(metavar="N", help="Default: a random one.")] = None,
    size: options.Size = None,
    aspect_ratio: options.AspectRatio = None,
    frames: options.Frames = None,
    seconds: options.Seconds = None,
    model: Annotated[
        str | None,
        typer.Option(
            metavar="SPEC",
            help=f"A model that workers serve or, with --local: {options.MODEL_HELP}",
        ),
    ] = None,
    param: Annotated[
        list[str] | None,
        typer.Option(
            metavar="K=V", help="A model's parameter, or K=@FILE for a picture. Repeatable."
        ),
    ] = None,
    region: Annotated[
        str | None, typer.Option(metavar="R", envvar="MUTOSCOPE_REGION", help="Where to send it.")
    ] = None,
    pin: Annotated[bool, typer.Option("--pin", help="Never run it in another region.")] = False,
    priority: Annotated[
        Priority, typer.Option(case_sensitive=False, help="The lowest are refused first.")
    ] = "normal",
    quality: Annotated[
        Literal["best", "any"],
        typer.Option(case_sensitive=False, help="any: take a quick video if the fleet is busy."),
    ] = "best",
    timeout: Annotated[
        float, typer.Option(metavar="SECONDS", help="Default: a week.", show_default=False)
    ] = limits.MAX_TIMEOUT_S,  # a large model may take half an hour, and Ctrl-C is at hand
    format: Annotated[
        VideoFormat | None, typer.Option(case_sensitive=False, help="For a folder. Default: mp4.")
    ] = None,
    wait: Annotated[bool, typer.Option(help="For a folder: wait for the videos.")] = True,
    data: options.Data = None,
    local: Annotated[bool, typer.Option("--local", help="Run here, with no server.")] = False,
    device: options.Device = None,
    json: options.Json = False,
    *,
    setup: Setup,
) -> None:
    """Turn a photo and a prompt into a video. --device and the flags after it are for --local.

    A folder's photos go as background jobs, and running the same command again resumes them.
    """

    name, path = model, Path(image)
    if model and (local or is_model_file(model)):
        name, model = name_and_spec(model)

    def fields_for(format: VideoFormat) -> Options:
        return Options(
            size=size, aspect_ratio=aspect_ratio, frames=frames, seconds=seconds, seed=seed,
            format=format, model=name, priority=priority, quality=quality,
            params=dict(map(parse_param, param or [])), pin=pin, timeout_s=timeout,
        )  # fmt: skip

    if not local and (setup.loras or setup.shapes or setup.defaults):
        warn("--lora, --shape and --default had no effect: they are a worker's, or for --local.")
    if path.is_dir():
        from mutoscope.cli.folder import animate_folder

        if local:
            raise MutoscopeError(
                "A folder goes as background jobs, which need a stack: not --local."
            )
        fields = fields_for(format or "mp4")
        return animate_folder(path, prompt, out, fields, data, region, wait, json)
    start_tracing("cli")
    try:
        fields = fields_for(_format_of(out, path, format))
        if local and is_web_address(image):
            raise JobError("invalid", "Only a gateway fetches a web address. --local takes a file.")
        picture = image if is_web_address(image) else picture_bytes(image)
        request = make_request(picture, prompt, fields)
        with progress_bar() as show, redirect_stdout(sys.stderr):
            if local:
                from mutoscope.cli.local import animate_locally

                animation = animate_locally(request, model or "builtin", device, setup, show)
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
        print_json(facts | {"path": printable(out)})
    else:
        made = f"{animation.width} x {animation.height}, {animation.frames} frames"
        work = f"{animation.timings['work_s']:.2f} s of work"
        version = f", model version {animation.model_version}" if animation.model_version else ""
        quick = " It is a quick video, as the fleet was busy." * (animation.quality == "quick")
        print(f"Wrote {printable(out)} ({made}, seed {animation.seed}{version}, {work}).{quick}")


async def _over_the_bus(
    url: str, picture: Picture, prompt: str, region: str | None, fields: Options, show: Show
) -> Animation:
    def on_progress(now: Progress) -> None:
        show(with_time_left(now.stage, now.remaining_s), now.fraction or None)

    async with connect(url, region=region) as client:
        return await client.animate(picture, prompt, on_progress=on_progress, **fields)


def _format_of(out: Path, image: Path, asked: VideoFormat | None) -> VideoFormat:
    """Checks now, before any work is done, that the video can be saved."""
    if out.suffix.lower() not in FORMATS:
        raise JobError("invalid", f"The output {out} must end in one of: {', '.join(FORMATS)}.")
    if asked not in (None, FORMATS[out.suffix.lower()]):
        raise JobError("invalid", f"With --format {asked}, the output must end in .{asked}.")
    options.check_writable(out)
    if out.exists() and image.exists() and out.samefile(image):
        raise JobError("invalid", f"The output {out} would overwrite the photo.")
    return FORMATS[out.suffix.lower()]
