"""`mutoscope load`."""

import sys
from pathlib import Path
from typing import Annotated, Literal

import typer

from mutoscope.cli import options
from mutoscope.cli.options import flags_of, text
from mutoscope.cli.output import progress_bar, warn
from mutoscope.cli.setup import parse_param
from mutoscope.cli.summary import check_chart, show_summary
from mutoscope.cli.traffic_options import Chart, Recipe, Sources
from mutoscope.client import connect_blocking
from mutoscope.client.animation import picture_bytes
from mutoscope.errors import MutoscopeError
from mutoscope.protocol.limits import MAX_TIMEOUT_S
from mutoscope.protocol.public import parse_request
from mutoscope.tools.load.sender import send_all
from mutoscope.tools.load.target import Target
from mutoscope.tools.simulation.summary import summarise

USUAL_S, LONGEST_S = 30.0, 86_400.0
LAG_S = 0.25


@flags_of(recipe=Recipe, sources=Sources)
def load(
    data: options.Data = None,
    *,
    recipe: Recipe,
    sources: Sources,
    model: Annotated[str | None, text("SPEC", "Needed if workers serve several.")] = None,
    image: Annotated[Path | None, text("FILE", "Default: an example photo.")] = None,
    prompt: Annotated[str, text("TEXT", "Of every job.")] = "slow zoom in",
    size: options.Size = None,
    aspect_ratio: options.AspectRatio = None,
    frames: options.Frames = None,
    seconds: options.Seconds = None,
    param: Annotated[list[str] | None, text("K=V", "A model's parameter.")] = None,
    pin: Annotated[bool, typer.Option("--pin", help="Keep every job in its region.")] = False,
    quality: Annotated[
        Literal["best", "any"],
        typer.Option(case_sensitive=False, help="any allows the model's quick tier."),
    ] = "best",
    chart: Chart = None,
    json: options.Json = False,
) -> None:
    """Load-test a running fleet, for 30 s unless --jobs or --duration says otherwise.

    Jobs arrive at random, whatever became of earlier ones, and none is sent twice. Ctrl-C stops
    the test, and reports the jobs that have ended.
    """
    if chart:
        check_chart(chart)
    past, took_s = sources.read(recipe.speed)
    url = options.nats_url(data)
    with connect_blocking(url) as client:
        target = Target.of(client.status(), model)
    if took_s and not target.sleeps:
        warn(f"Only a sleep: model takes a given time, so jobs take what {target.model} needs.")
    is_timed = bool(took_s and target.sleeps)
    took_s = took_s if took_s and is_timed else [target.job_s]
    arrivals = recipe.arrivals(target.workers, target.homes, past, took_s, USUAL_S)
    if (span_s := arrivals[-1].at_s) > LONGEST_S:
        raise MutoscopeError(f"That would take {span_s / 86_400:.1f} days. The limit is one.")
    request = parse_request({
        "image": picture_bytes(image) if image else target.picture(), "prompt": prompt,
        "size": size, "aspect_ratio": aspect_ratio, "frames": frames, "seconds": seconds,
        "model": target.model, "pin": pin, "quality": quality,
        "params": dict(map(parse_param, param or [])),
        "timeout_s": min(60 + 10 * max(took_s), MAX_TIMEOUT_S),
    })  # fmt: skip
    part = f" of the trace's {len(past.at_s):,}" if past else ""
    print(f"Sending {len(arrivals):,}{part} jobs over {span_s:,.1f} s.", file=sys.stderr)
    with progress_bar() as show:
        sender = send_all(url, request, is_timed, arrivals, show)
    if sender.lag_s > LAG_S:
        warn(f"This process fell up to {sender.lag_s:.2f} s behind, which the latencies include.")
    if not sender.fates:
        raise MutoscopeError("Stopped before any job had ended.")
    show_summary(summarise(sender.fates, target.workers), json, chart)
