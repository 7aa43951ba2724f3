"""The flags that `run` gives one service, and `up` gives all."""

from typing import Annotated

import typer

from mutoscope.cli.options import number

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
