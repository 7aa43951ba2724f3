"""The flags that `run` gives one service, and `up` gives all."""

import math
from pathlib import Path
from typing import Annotated, NamedTuple

import typer

from mutoscope.cli.options import number
from mutoscope.errors import MutoscopeError
from mutoscope.protocol.internal import ModelTimes
from mutoscope.protocol.limits import MAX_TIMEOUT_S
from mutoscope.protocol.model_file import name_and_spec

KEEP_S, BACKLOG_MB = 7 * 86_400.0, 500

Flight = Annotated[
    bool, typer.Option(envvar="MUTOSCOPE_FLIGHT", help="Offer bulk reads over Arrow Flight too.")
]
HttpPort = Annotated[
    int | None,
    typer.Option(
        metavar="P",
        min=0,
        max=65535,
        envvar="MUTOSCOPE_HTTP_PORT",
        help="Default: 8080 for a gateway, if it is free, and else any.",
    ),
]
Keep = Annotated[
    float,
    number("SECONDS", "How long a background job's video is kept.", 0, envvar="MUTOSCOPE_KEEP"),
]
Record = Annotated[
    str | None,
    typer.Option(
        metavar="TABLE",
        envvar="MUTOSCOPE_RECORD",
        help="Make each job that names a user an event in this table, and a training row.",
    ),
]
Backlog = Annotated[
    int,
    typer.Option(
        metavar="MB",
        min=1,
        envvar="MUTOSCOPE_BACKLOG",
        help="Live events are refused while so much of a table waits for its stores.",
    ),
]
Videos = Annotated[
    str | None,
    typer.Option(
        metavar="DIR|s3://BUCKET/PREFIX",
        envvar="MUTOSCOPE_VIDEOS",
        help="Where background jobs' videos are kept. Default: `videos` in the stack's folder.",
    ),
]
PublicUrl = Annotated[
    str | None,
    typer.Option(
        metavar="URL",
        envvar="MUTOSCOPE_PUBLIC_URL",
        help="What a `video_url` begins with. Default: the address that the caller used.",
    ),
]
CorsOrigins = Annotated[
    list[str] | None,
    typer.Option(
        "--cors-origin",
        metavar="URL",
        envvar="MUTOSCOPE_CORS_ORIGIN",
        help="A web app that may call the gateway from a browser. Repeatable.",
    ),
]
AllowedHosts = Annotated[
    list[str] | None,
    typer.Option(
        "--allow-host",
        metavar="HOST[:PORT]",
        envvar="MUTOSCOPE_ALLOW_HOST",
        help="A name, address or network that is not public, but that `image_url` and "
        "`webhook_url` may name. Repeatable.",
    ),
]
Guard = Annotated[
    str | None,
    typer.Option(
        metavar="package.module:Class",
        envvar="MUTOSCOPE_GUARD",
        help="Checks each prompt and picture, and each video before it is released.",
    ),
]
TlsCert = Annotated[
    Path | None,
    typer.Option(
        metavar="FILE",
        envvar="MUTOSCOPE_TLS_CERT",
        help="A PEM certificate chain, for a gateway's HTTP and for Arrow Flight.",
    ),
]
TlsKey = Annotated[
    Path | None,
    typer.Option(metavar="FILE", envvar="MUTOSCOPE_TLS_KEY", help="That certificate's key."),
]
Declare = Annotated[
    list[str] | None,
    typer.Option(
        metavar="NAME[,job=S][,start=S]",
        envvar="MUTOSCOPE_DECLARE",
        help="A model that may have no worker, and the seconds that a job and a worker's start "
        "should take. Repeatable.",
    ),
]


class GatewayFlags(NamedTuple):
    """What `up` passes on as it is. The certificate is for Arrow Flight too."""

    keep: Keep = KEEP_S
    videos: Videos = None
    public_url: PublicUrl = None
    cors_origins: CorsOrigins = None
    allowed_hosts: AllowedHosts = None
    guard: Guard = None
    tls_cert: TlsCert = None
    tls_key: TlsKey = None


def read_declared(given: list[str] | None) -> dict[str, ModelTimes]:
    """NAME may also be whatever a worker's --model is."""
    stated: dict[str, dict[str, float]] = {}
    for each in given or ():
        model, *parts = (part.strip() for part in each.split(","))
        times = {key: _seconds(value) for key, _, value in (p.partition("=") for p in parts)}
        are_times = all(0 < seconds <= MAX_TIMEOUT_S for seconds in times.values())
        if not (model and model.isprintable() and times.keys() <= {"job", "start"} and are_times):
            raise MutoscopeError(
                "--declare takes one name, and perhaps times in seconds, as in "
                f"wan,job=60,start=300. It got {each!r}."
            )
        stated.setdefault(name_and_spec(model)[0], {}).update(times)
    return {
        name: ModelTimes(stated_job_s=times.get("job", 0), stated_start_s=times.get("start", 0))
        for name, times in stated.items()
    }


def _seconds(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return math.nan
