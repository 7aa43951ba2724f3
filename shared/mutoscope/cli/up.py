"""`mutoscope up`."""

import os
from pathlib import Path
from typing import Annotated

import msgspec
import typer

from mutoscope.bus.tracing import start_logging
from mutoscope.cli import options
from mutoscope.cli.options import flags_of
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
from mutoscope.cli.setup import ParallelForm, Ranks, as_flags, read_setup, setup_per_model
from mutoscope.errors import MutoscopeError
from mutoscope.protocol.ids import check_table
from mutoscope.protocol.model_file import name_and_spec
from mutoscope.protocol.setup import Setup
from mutoscope.protocol.subjects import DEFAULT_REGION, check_region
from mutoscope.stack.config import StackConfig
from mutoscope.stack.gpus import visible_gpus
from mutoscope.stack.stack_file import VIDEOS
from mutoscope.stack.stores import choose_layout

MAX_PROCESSES = 256


@flags_of(gateway=GatewayFlags, setup=read_setup)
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
    declare: Declare = None,
    max_wait: options.MaxWait = None,
    port: Annotated[
        int | None,
        typer.Option(
            metavar="P", min=0, max=65535, help="For NATS. Default: 4222 if free. 0: any, HTTP too."
        ),
    ] = None,
    http_port: HttpPort = None,
    ledger: Annotated[bool, typer.Option(help="Record jobs in PostgreSQL.")] = True,
    device: options.Device = None,
    ranks: Ranks = 1,
    parallel: ParallelForm = "context",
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
    gateway: GatewayFlags,
    setup: Setup,
) -> None:
    """Run a whole stack in the foreground, on its own nats-server and PostgreSQL."""
    from mutoscope.models.spec import find_model
    from mutoscope.stack.launcher import launch

    setup = msgspec.structs.replace(setup, ranks=ranks, parallel=parallel)
    given: dict[str, str] = {}
    for each in model or [os.environ.get("MUTOSCOPE_MODEL") or "builtin"]:
        if given.setdefault(name := name_and_spec(each)[0], each) != each:
            raise MutoscopeError(f"Two models are named {name}. Give one another: NAME={each}.")
    specs, models = {name: name_and_spec(each)[1] for name, each in given.items()}, {}
    for name, own in setup_per_model(setup, specs).items():
        find_model(specs[name], own)
        models[name] = [f"--model={given[name]}", *as_flags(own)]
    options.read_config(config)
    read_declared(declare)
    tls_cert, tls_key = gateway.tls_cert, gateway.tls_key
    if tls_cert or tls_key:
        from mutoscope.bus.certificate import CertificateFiles

        CertificateFiles(tls_cert, tls_key)
    # --declare would split a name at a comma. Such a model is known once its worker loads.
    declared = [*(name for name in given.values() if "," not in name), *(declare or ())]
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
        "KEEP": gateway.keep,
        "VIDEOS": gateway.videos or data.absolute() / VIDEOS,
        "PUBLIC_URL": gateway.public_url,
        "CORS_ORIGIN": " ".join(gateway.cors_origins or ()),
        "ALLOW_HOST": " ".join(gateway.allowed_hosts or ()),
        "GUARD": gateway.guard,
        "TLS_CERT": tls_cert and tls_cert.absolute(),
        "TLS_KEY": tls_key and tls_key.absolute(),
        "RECORD": record and check_table(record),
        "BACKLOG": backlog,
        "CONFIG": config and config.absolute(),
    }
    settings = {f"MUTOSCOPE_{k}": str(v) for k, v in flags.items() if v is not None}
    # Each process has its share of these as flags, and must not read them all again.
    settings |= {f"MUTOSCOPE_{name}": "" for name in ("SHAPE", "LORA", "DEFAULT", "DECLARE")}
    start_logging("up")
    http_port = 0 if port == 0 and http_port is None else http_port
    stack_config = StackConfig(
        folder=data.absolute(), regions=names, workers=workers, models=models, gpus=gpus,
        ranks=ranks, shards=shards, replicas=replicas, port=port, http_port=http_port,
        ledger=ledger, declared=declared, settings=settings,
    )  # fmt: skip
    launch(stack_config)
