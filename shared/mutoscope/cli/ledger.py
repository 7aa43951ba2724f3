"""How `jobs` and `keys` reach the ledger."""

import asyncio
import os
from collections.abc import Awaitable, Callable
from contextlib import closing
from datetime import datetime
from pathlib import Path
from typing import Annotated, TypeVar

import typer

from mutoscope.errors import MutoscopeError
from mutoscope.ledger.database import Database, LedgerDown
from mutoscope.stack.stack_file import POSTGRES_URL, StackFile

T = TypeVar("T")

Data = Annotated[
    Path | None,
    typer.Option(metavar="DIR", help=f"A running stack's folder. Default: use {POSTGRES_URL}."),
]


def in_ledger(data: Path | None, work: Callable[[Database], Awaitable[T]]) -> T:
    url = StackFile.read(data).postgres_url if data else os.environ.get(POSTGRES_URL)
    if not url and data:
        raise MutoscopeError(f"The stack in {data} runs without PostgreSQL, and has no ledger.")
    if not url:
        raise MutoscopeError(f"Pass --data DIR, or set {POSTGRES_URL}.")

    async def run() -> T:
        with closing(Database(url)) as database:
            return await work(database)

    try:
        return asyncio.run(run())
    except LedgerDown as error:
        raise MutoscopeError(error.message) from error


def utc(moment: datetime | None) -> str:
    return f"{moment:%Y-%m-%d %H:%M:%S}Z" if moment else ""
