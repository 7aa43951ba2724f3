"""`mutoscope keys create`, `list` and `revoke`."""

import sys
from typing import Annotated

import typer

from mutoscope.cli import options
from mutoscope.cli.ledger import Data, in_ledger, utc
from mutoscope.cli.options import number
from mutoscope.cli.output import print_json, print_table
from mutoscope.ledger import keys
from mutoscope.protocol.public import Priority

app = typer.Typer()

Name = Annotated[str, typer.Argument(metavar="NAME", help="The caller that the key stands for.")]


@app.command()
def create(
    name: Name,
    rate: Annotated[float, number("R", "The most jobs a second, at each gateway.")] = 10,
    priority: Annotated[
        Priority, typer.Option(case_sensitive=False, help="The highest that it may ask for.")
    ] = "normal",
    data: Data = None,
    json: options.Json = False,
) -> None:
    """Make a key, and print it. Only its hash is stored."""
    secret = in_ledger(data, lambda ledger: keys.create(ledger, keys.Key(name, rate, priority)))
    if json:
        print_json({"name": name, "api_key": secret, "rate_per_s": rate, "priority": priority})
    else:
        print(f"Keep {name}'s key now. It cannot be shown again.", file=sys.stderr)
        print(secret)


@app.command("list")
def list_keys(data: Data = None, json: options.Json = False) -> None:
    """Show every key's name and limits."""
    found = in_ledger(data, keys.listed)
    if json:
        print_json({"keys": found})
    else:
        print_table(
            ["name", "jobs/s", "highest priority", "created", "revoked"],
            [
                [
                    key.name,
                    f"{key.rate_per_s:g}",
                    key.priority,
                    utc(key.created_at),
                    utc(key.revoked_at),
                ]
                for key in found
            ],
        )


@app.command()
def revoke(name: Name, data: Data = None, json: options.Json = False) -> None:
    """End a key, within two seconds. Its jobs run on, and a new key of that name sees them."""
    in_ledger(data, lambda ledger: keys.revoke(ledger, name))
    if json:
        print_json({"name": name, "revoked": True})
    else:
        print(f"Revoked {name}'s key.")
