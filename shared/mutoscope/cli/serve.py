"""`mutoscope up` and `mutoscope run`."""

import os
import re
from importlib.metadata import entry_points
from pathlib import Path
from typing import Annotated, Any

import msgspec
import typer

from mutoscope.bus.connection import DEFAULT_URL
from mutoscope.bus.settings import Settings
from mutoscope.bus.tracing import start_logging
from mutoscope.cli import options
from mutoscope.cli.setup import Form, Ranks, as_flags, takes_setup
from mutoscope.errors import MutoscopeError
from mutoscope.protocol.ids import check_table
from mutoscope.protocol.setup import Setup
from mutoscope.protocol.subjects import DEFAULT_REGION, check_region
from mutoscope.stack.stack_file import OPERATOR_KEY, POSTGRES_URL, STORE, StackFile

MAX_PROCESSES = 256
GRACE_S = 25.0  # Kubernetes kills a process 30 s after its SIGTERM
KEEP_S, TICKET_S = 7 * 86_400.0, 30.0
STALL_S = 600.0
BACKLOG_MB, FOLD_EVENTS, MAX_SHARDS = 500, 500_000, 1024
SHORTEST_KEY = 24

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


def seconds(variable: str, help: str, least: float = 0) -> Any:
    return typer.Option(
        metavar="SECONDS", min=least, max=1e9, callback=options.finite, envvar=variable, help=help
    )


Keep = Annotated[float, seconds("MUTOSCOPE_KEEP", "How long a background job's video is kept.")]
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


@takes_setup
def up(
    data: Annotated[Path, typer.Option(metavar="DIR", help="Where the stack keeps its files.")],
    regions: Annotated[str, typer.Option(metavar="A,B", help="The regions.")] = DEFAULT_REGION,
    workers: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            min=0,
            help="Of each model, in each region. Default: one for each GPU, or 1.",
        ),
    ] = None,
    model: Annotated[
        list[str] | None,
        typer.Option(
            metavar="[NAME=]SPEC",
            help=f"{options.MODEL_HELP} Repeatable. The first is the default.",
        ),
    ] = None,
    max_wait: options.MaxWait = None,
    port: Annotated[
        int | None,
        typer.Option(
            metavar="P", min=0, max=65535, help="For NATS. Default: 4222 if free. 0: any, HTTP too."
        ),
    ] = None,
    http_port: HttpPort = None,
    ledger: Annotated[bool, typer.Option(help="Record jobs in PostgreSQL.")] = True,
    keep: Keep = KEEP_S,
    device: options.Device = None,
    ranks: Ranks = 1,
    parallel: Form = "context",
    shards: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Of the store. Default: as before, or 1.")
    ] = None,
    replicas: Annotated[
        int | None,
        typer.Option(metavar="N", min=1, help="Of each shard. Default: as before, or 1."),
    ] = None,
    record: Record = None,
    backlog: Backlog = BACKLOG_MB,
    flight: Flight = True,
    config: options.ConfigFile = None,
    *,
    setup: Setup,
) -> None:
    """Run a whole stack in the foreground, on its own nats-server and PostgreSQL."""
    from mutoscope.models.spec import find_model
    from mutoscope.stack.gpus import visible_gpus
    from mutoscope.stack.launcher import Plan, launch
    from mutoscope.stack.stores import choose_layout

    setup = msgspec.structs.replace(setup, ranks=ranks, parallel=parallel)
    models = {}
    for given in model or [os.environ.get("MUTOSCOPE_MODEL") or "builtin"]:
        name, spec = _named(given)
        find_model(spec, setup)
        models[name] = [f"--model={given}", *as_flags(setup)]
    options.read_config(config)
    names = list(dict.fromkeys(check_region(name.strip()) for name in regions.split(",")))
    found = visible_gpus() if device in (None, "cuda") else []
    gpus = [found[start : start + ranks] for start in range(0, len(found) - ranks + 1, ranks)]
    if workers is None:
        workers = max(len(gpus) // (len(names) * len(models)), 1)
    shards, replicas = choose_layout(data, shards, replicas)
    if len(names) * (workers * len(models) * ranks + 2) + shards * replicas > MAX_PROCESSES:
        raise MutoscopeError(f"One stack runs at most {MAX_PROCESSES} processes. Ask for fewer.")
    flags = {
        "MAX_WAIT": max_wait,
        "DEVICE": device,
        "FLIGHT": flight,
        "KEEP": keep,
        "RECORD": record and check_table(record),
        "BACKLOG": backlog,
        "CONFIG": config and config.absolute(),
    }
    settings = {f"MUTOSCOPE_{k}": str(v) for k, v in flags.items() if v is not None}
    start_logging("up")
    http_port = 0 if port == 0 and http_port is None else http_port
    launch(
        Plan(
            data.absolute(), names, workers, models, gpus, ranks, shards, replicas, port, http_port,
            ledger, settings,
        )
    )  # fmt: skip


def _shard(given: str) -> tuple[int, int]:
    found = re.fullmatch(r"([0-9]{1,4})/([0-9]{1,4})", given.strip())
    if not found or not int(found[1]) < int(found[2]) <= MAX_SHARDS:
        raise MutoscopeError(f"--shard takes I/N, such as 0/2 and 1/2, and got {given!r}.")
    return int(found[1]), int(found[2])


def _named(given: str) -> tuple[str, str]:
    """The name that requests use, and the SPEC. Without a NAME= they are the same."""
    found = re.fullmatch(r"([\w.-]+)=(.+)", given)
    return (found[1], found[2]) if found else (given, given)


@takes_setup
def run(
    service: Annotated[
        str,
        typer.Argument(
            metavar="SERVICE", help="gateway, router, worker, aggregator, store or connector."
        ),
    ],
    nats_url: Annotated[
        str, typer.Option(metavar="URL", envvar="MUTOSCOPE_NATS_URL", help="The bus.")
    ] = DEFAULT_URL,
    data: Annotated[
        Path | None, typer.Option(metavar="DIR", help="Join the stack in this folder instead.")
    ] = None,
    region: Annotated[
        str, typer.Option(metavar="R", envvar="MUTOSCOPE_REGION", help="The region to serve.")
    ] = DEFAULT_REGION,
    model: options.Model = "builtin",
    max_wait: options.MaxWait = None,
    device: options.Device = None,
    ranks: Ranks = 1,
    parallel: Form = "context",
    overlap: Annotated[
        bool | None,
        typer.Option(
            envvar="MUTOSCOPE_OVERLAP",
            help="Start a job while the last is encoded. Default: on a GPU.",
        ),
    ] = None,
    stall: Annotated[
        float, seconds("MUTOSCOPE_STALL", "A model that is silent for so long has hung.", 1)
    ] = STALL_S,
    store: Annotated[
        Path | None,
        typer.Option(metavar="DIR", envvar="MUTOSCOPE_STORE", help="The store's folder."),
    ] = None,
    shard: Annotated[
        str, typer.Option(metavar="I/N", envvar="MUTOSCOPE_SHARD", help="Shard I, from 0, of N.")
    ] = "0/1",
    fold: Annotated[
        int,
        typer.Option(
            metavar="N", min=1, envvar="MUTOSCOPE_FOLD", help="Fold a tail of so many events."
        ),
    ] = FOLD_EVENTS,
    record: Record = None,
    backlog: Backlog = BACKLOG_MB,
    flight: Flight = True,
    flight_host: Annotated[
        str,
        typer.Option(metavar="HOST", envvar="MUTOSCOPE_FLIGHT_HOST", help="Where Flight listens."),
    ] = "127.0.0.1",
    config: options.ConfigFile = None,
    grace: Annotated[
        float, seconds("MUTOSCOPE_GRACE", "A worker's time to finish its job after SIGTERM.")
    ] = GRACE_S,
    ticket_life: Annotated[
        float, seconds("MUTOSCOPE_TICKET_LIFE", "How long a ticket for Flight holds.", 0.1)
    ] = TICKET_S,
    keep: Keep = KEEP_S,
    http_host: Annotated[
        str, typer.Option(metavar="HOST", envvar="MUTOSCOPE_HTTP_HOST", help="Where HTTP listens.")
    ] = "127.0.0.1",
    http_port: HttpPort = None,
    *,
    setup: Setup,
) -> None:
    """Run one service. Each has /healthz, /readyz and /metrics on its HTTP port.

    A router takes --max-wait. A worker takes --grace and the flags for a model. A gateway
    takes --keep, --record, MUTOSCOPE_POSTGRES_URL and MUTOSCOPE_OPERATOR_KEY, and its --model is
    the one for requests that name none. A store takes --store, --shard and --fold. It and a
    connector take --flight, --flight-host and --ticket-life. Give gateways, routers and aggregators
    the same --config, and gateways and stores the same --backlog.
    """
    services = entry_points(group="mutoscope.services")
    if service not in services.names:
        known = ", ".join(sorted(services.names))
        raise MutoscopeError(f"There is no service {service!r}. Choose from: {known}.")
    stack = StackFile.read(data) if data else None
    api_key = stack.api_key if stack else os.environ.get(OPERATOR_KEY)
    if api_key and len(api_key) < SHORTEST_KEY:
        raise MutoscopeError(f"{OPERATOR_KEY} needs at least {SHORTEST_KEY} random characters.")
    settings = Settings(
        nats_url=stack.admin_nats_url if stack else nats_url,
        postgres_url=stack.postgres_url if stack else os.environ.get(POSTGRES_URL),
        api_key=api_key,
        region=check_region(region),
        model=_named(model)[1],
        name=_named(model)[0],
        max_wait_s=max_wait,
        device=device,
        setup=msgspec.structs.replace(setup, ranks=ranks, parallel=parallel),
        overlap=overlap,
        stall_s=stall,
        store=store or (data / STORE if data else None),
        shard=_shard(shard),
        backlog_bytes=backlog * 10**6,
        fold_events=fold,
        record=check_table(record) if record else None,
        flight_host=flight_host if flight else None,
        ticket_s=ticket_life,
        config=options.read_config(config),
        grace_s=grace,
        keep_s=keep,
        http_host=http_host,
        http_port=http_port,
    )
    services[service].load()(settings)
