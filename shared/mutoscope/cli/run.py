"""`mutoscope run`."""

import os
import re
from importlib.metadata import entry_points
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from mutoscope.bus.connection import DEFAULT_URL
from mutoscope.bus.settings import Settings
from mutoscope.cli import options
from mutoscope.cli.options import flags_of, number
from mutoscope.cli.service_options import (
    BACKLOG_MB,
    Backlog,
    Declare,
    Flight,
    GatewayFlags,
    HttpPort,
    Record,
    read_declared,
)
from mutoscope.cli.setup import ParallelForm, Ranks, read_setup
from mutoscope.errors import MutoscopeError
from mutoscope.protocol.ids import check_table
from mutoscope.protocol.limits import MAX_SHARDS
from mutoscope.protocol.model_file import name_and_spec
from mutoscope.protocol.setup import Setup
from mutoscope.protocol.subjects import DEFAULT_REGION, check_region
from mutoscope.protocol.urls import local_folder
from mutoscope.stack.stack_file import OPERATOR_KEY, POSTGRES_URL, STORE, VIDEOS, StackFile
from mutoscope.traffic.liveness import OUTAGE_S

STALL_S, TICKET_S = 600.0, 30.0
FLUSH_EVENTS = 500_000
SHORTEST_KEY = 24


@flags_of(gateway=GatewayFlags, setup=read_setup)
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
    model: Annotated[
        list[str] | None,
        options.text("[NAME=]SPEC", f"{options.MODEL_HELP} Default: MUTOSCOPE_MODEL, or builtin."),
    ] = None,
    declare: Declare = None,
    max_wait: options.MaxWait = None,
    device: options.Device = None,
    ranks: Ranks = 1,
    parallel: ParallelForm = "context",
    overlap: Annotated[
        bool | None,
        typer.Option(
            envvar="MUTOSCOPE_OVERLAP",
            help="Start a job while the last is encoded. Default: on a GPU.",
        ),
    ] = None,
    stall: Annotated[
        float,
        number(
            "SECONDS", "A model that is silent for so long has hung.", 1, envvar="MUTOSCOPE_STALL"
        ),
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
            metavar="N", min=1, envvar="MUTOSCOPE_FOLD", help="Flush the log at so many events."
        ),
    ] = FLUSH_EVENTS,
    record: Record = None,
    backlog: Backlog = BACKLOG_MB,
    flight: Flight = True,
    flight_host: Annotated[
        str,
        typer.Option(metavar="HOST", envvar="MUTOSCOPE_FLIGHT_HOST", help="Where Flight listens."),
    ] = "127.0.0.1",
    config: options.ConfigFile = None,
    grace: Annotated[
        float | None,
        number(
            "SECONDS",
            "Time to finish jobs after SIGTERM. Default: 25 for a worker, and for a gateway as "
            "long as they take.",
            0,
            envvar="MUTOSCOPE_GRACE",
        ),
    ] = None,
    outage: Annotated[
        float,
        number(
            "SECONDS",
            "How long a job goes on without its gateway or the bus.",
            0,
            envvar="MUTOSCOPE_OUTAGE",
        ),
    ] = OUTAGE_S,
    ticket_life: Annotated[
        float,
        number(
            "SECONDS", "How long a ticket for Flight holds.", 0.1, envvar="MUTOSCOPE_TICKET_LIFE"
        ),
    ] = TICKET_S,
    http_host: Annotated[
        str, typer.Option(metavar="HOST", envvar="MUTOSCOPE_HTTP_HOST", help="Where HTTP listens.")
    ] = "127.0.0.1",
    http_port: HttpPort = None,
    *,
    gateway: GatewayFlags,
    setup: Setup,
) -> None:
    """Run one service. Each has /healthz, /readyz and /metrics on its HTTP port.

    A router takes --max-wait. A worker takes the flags for a model. It and a gateway take --grace
    and --outage. A gateway also takes --declare, --record, the flags from --keep to --guard,
    MUTOSCOPE_POSTGRES_URL and MUTOSCOPE_OPERATOR_KEY, and its --model is the one for requests that
    name none. A store takes --store, --shard and --fold. It and a connector take --flight,
    --flight-host and --ticket-life. These three services take --tls-cert and --tls-key. Give
    gateways, routers and aggregators the same --config, and gateways and stores the same --backlog.
    """
    services = entry_points(group="mutoscope.services")
    if service not in services.names:
        known = ", ".join(sorted(services.names))
        raise MutoscopeError(f"There is no service {service!r}. Choose from: {known}.")
    stack = StackFile.read(data) if data else None
    api_key = stack.api_key if stack else os.environ.get(OPERATOR_KEY)
    if api_key and len(api_key) < SHORTEST_KEY:
        raise MutoscopeError(f"{OPERATOR_KEY} needs at least {SHORTEST_KEY} random characters.")
    if model and len(set(model)) > 1:
        raise MutoscopeError(
            f"A {service} takes one --model. Run a worker for each, or give them all to `up`."
        )
    tls_cert, tls_key = gateway.tls_cert, gateway.tls_key
    if stack and stack.tls_cert and stack.tls_key and not (tls_cert or tls_key):
        tls_cert, tls_key = Path(stack.tls_cert), Path(stack.tls_key)
    stated = model[0] if model else os.environ.get("MUTOSCOPE_MODEL")
    name, spec = name_and_spec(stated or "builtin")
    settings = Settings(
        nats_url=stack.admin_nats_url if stack else nats_url,
        postgres_url=stack.postgres_url if stack else os.environ.get(POSTGRES_URL),
        api_key=api_key,
        region=check_region(region),
        model=spec,
        name=name,
        default_model=name if stated else None,
        declared=read_declared(declare),
        max_wait_s=max_wait,
        device=device,
        setup=msgspec.structs.replace(setup, ranks=ranks, parallel=parallel),
        overlap=overlap,
        stall_s=stall,
        store=local_folder(store, "a store") if store else data / STORE if data else None,
        shard=_shard(shard),
        backlog_bytes=backlog * 10**6,
        flush_events=fold,
        record=check_table(record) if record else None,
        flight_host=flight_host if flight else None,
        ticket_s=ticket_life,
        config=options.read_config(config),
        grace_s=grace,
        outage_s=outage,
        keep_s=gateway.keep,
        videos=gateway.videos or (str(data / VIDEOS) if data else None),
        public_url=gateway.public_url,
        cors_origins=gateway.cors_origins or [],
        allowed_hosts=gateway.allowed_hosts or [],
        guard=gateway.guard,
        tls_cert=tls_cert,
        tls_key=tls_key,
        http_host=http_host,
        http_port=http_port,
    )
    services[service].load()(settings)


def _shard(given: str) -> tuple[int, int]:
    found = re.fullmatch(r"([0-9]{1,4})/([0-9]{1,4})", given.strip())
    if not found or not int(found[1]) < int(found[2]) <= MAX_SHARDS:
        raise MutoscopeError(f"--shard takes I/N, such as 0/2 and 1/2, and got {given!r}.")
    return int(found[1]), int(found[2])
