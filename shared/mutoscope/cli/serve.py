"""`mutoscope up` and `mutoscope run`."""

from importlib.metadata import entry_points
from pathlib import Path
from typing import Annotated

import typer

from mutoscope.bus.connection import DEFAULT_URL
from mutoscope.bus.service import Settings
from mutoscope.bus.tracing import start_logging
from mutoscope.cli import options
from mutoscope.errors import MutoscopeError
from mutoscope.protocol.subjects import DEFAULT_REGION, check_region
from mutoscope.stack.stack_file import STORE

MAX_PROCESSES = 256
GRACE_S = 25.0  # Kubernetes kills a process 30 s after its SIGTERM

Flight = Annotated[
    bool, typer.Option(envvar="MUTOSCOPE_FLIGHT", help="Offer bulk reads over Arrow Flight too.")
]


def up(
    data: Annotated[Path, typer.Option(metavar="DIR", help="Where the stack keeps its files.")],
    regions: Annotated[str, typer.Option(metavar="A,B", help="The regions.")] = DEFAULT_REGION,
    workers: Annotated[int, typer.Option(metavar="N", min=0, help="In each region.")] = 1,
    model: options.Model = "builtin",
    max_wait: options.MaxWait = None,
    port: Annotated[
        int | None,
        typer.Option(
            metavar="P", min=0, max=65535, help="For NATS. Default: 4222 if free. 0: any."
        ),
    ] = None,
    device: options.Device = None,
    compile: options.Compile = True,
    flight: Flight = True,
    config: options.ConfigFile = None,
) -> None:
    """Run a whole stack in the foreground, on its own nats-server."""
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
        "CONFIG": config and config.absolute(),
    }
    settings = {f"MUTOSCOPE_{k}": str(v) for k, v in flags.items() if v is not None}
    start_logging("up")
    launch(Plan(data.absolute(), names, workers, port, settings))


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
        float,
        typer.Option(
            metavar="SECONDS",
            min=0,
            callback=options.finite,
            envvar="MUTOSCOPE_GRACE",
            help="After SIGTERM, how long a worker has before it hands its job back.",
        ),
    ] = GRACE_S,
) -> None:
    """Run one service.

    A router takes --max-wait. A worker takes --model, --device, --compile and --grace. A gateway's
    --model is the one for requests that name none. A store takes --store. It and a connector take
    --flight and --flight-host. Give gateways, routers and aggregators the same --config.
    """
    services = entry_points(group="mutoscope.services")
    if service not in services.names:
        known = ", ".join(sorted(services.names))
        raise MutoscopeError(f"There is no service {service!r}. Choose from: {known}.")
    url = options.nats_url(data) if data else nats_url
    store = store or (data / STORE if data else None)
    host = flight_host if flight else None
    settings = Settings(
        url,
        check_region(region),
        model,
        max_wait,
        device,
        compile,
        store,
        host,
        options.read_config(config),
        grace,
    )
    services[service].load()(settings)
