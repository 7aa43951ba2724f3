"""`mutoscope up` and `mutoscope run`."""

import os
from importlib.metadata import entry_points
from pathlib import Path
from typing import Annotated, Any

import typer

from mutoscope.bus.connection import DEFAULT_URL
from mutoscope.bus.settings import Settings
from mutoscope.bus.tracing import start_logging
from mutoscope.cli import options
from mutoscope.errors import MutoscopeError
from mutoscope.protocol.subjects import DEFAULT_REGION, check_region
from mutoscope.stack.stack_file import OPERATOR_KEY, POSTGRES_URL, STORE, StackFile

MAX_PROCESSES = 256
GRACE_S = 25.0  # Kubernetes kills a process 30 s after its SIGTERM
KEEP_S, TICKET_S = 7 * 86_400.0, 30.0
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


def up(
    data: Annotated[Path, typer.Option(metavar="DIR", help="Where the stack keeps its files.")],
    regions: Annotated[str, typer.Option(metavar="A,B", help="The regions.")] = DEFAULT_REGION,
    workers: Annotated[int, typer.Option(metavar="N", min=0, help="In each region.")] = 1,
    model: options.Model = "builtin",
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
    compile: options.Compile = True,
    flight: Flight = True,
    config: options.ConfigFile = None,
) -> None:
    """Run a whole stack in the foreground, on its own nats-server and PostgreSQL."""
    from mutoscope.models.spec import find_model
    from mutoscope.stack.launcher import Plan, launch

    find_model(model)
    options.read_config(config)
    names = list(dict.fromkeys(check_region(name.strip()) for name in regions.split(",")))
    if len(names) * (workers + 2) > MAX_PROCESSES:
        raise MutoscopeError(f"One stack runs at most {MAX_PROCESSES} processes. Ask for fewer.")
    flags = {
        "MODEL": model,
        "MAX_WAIT": max_wait,
        "DEVICE": device,
        "COMPILE": compile,
        "FLIGHT": flight,
        "KEEP": keep,
        "CONFIG": config and config.absolute(),
    }
    settings = {f"MUTOSCOPE_{k}": str(v) for k, v in flags.items() if v is not None}
    start_logging("up")
    http_port = 0 if port == 0 and http_port is None else http_port
    launch(Plan(data.absolute(), names, workers, port, http_port, ledger, settings))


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
    compile: options.Compile = True,
    store: Annotated[
        Path | None,
        typer.Option(metavar="DIR", envvar="MUTOSCOPE_STORE", help="The store's folder."),
    ] = None,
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
) -> None:
    """Run one service. Each has /healthz, /readyz and /metrics on its HTTP port.

    A router takes --max-wait. A worker takes --model, --device, --compile and --grace. A gateway
    takes --keep, MUTOSCOPE_POSTGRES_URL and MUTOSCOPE_OPERATOR_KEY, and its --model is the one for
    requests that name none. A store takes --store. It and a connector take --flight, --flight-host
    and --ticket-life. Give gateways, routers and aggregators the same --config.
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
        model=model,
        max_wait_s=max_wait,
        device=device,
        compile=compile,
        store=store or (data / STORE if data else None),
        flight_host=flight_host if flight else None,
        ticket_s=ticket_life,
        config=options.read_config(config),
        grace_s=grace,
        keep_s=keep,
        http_host=http_host,
        http_port=http_port,
    )
    services[service].load()(settings)
