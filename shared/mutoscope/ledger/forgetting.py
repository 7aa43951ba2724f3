"""Takes forgotten users out of the ledger, and then out of PostgreSQL's files."""

import asyncio
import math
import time
from collections.abc import Collection
from typing import Literal

from mutoscope.ledger.database import Database
from mutoscope.ledger.videos import count_doomed
from mutoscope.protocol.ids import ids_of

PATIENCE_S = 10.0


async def names_of(database: Database, ids: Collection[int]) -> list[str]:
    """A store keeps only a forgotten user's id, so every name here is checked against those."""
    names = await database.run_long(
        'SELECT "user" FROM jobs WHERE "user" IS NOT NULL UNION SELECT "user" FROM rows'
    )
    return [name for (name,) in names if any(each in ids for each in ids_of(name))]


async def delete_users(database: Database, ids: Collection[int]) -> set[int]:
    """Their jobs, videos, checkpoints and rows. Returns the ids of those who had any."""
    if doomed := await names_of(database, ids):
        await database.run_long(
            """WITH of_jobs AS (DELETE FROM jobs WHERE "user" = ANY($1)),
                of_rows AS (DELETE FROM rows WHERE "user" = ANY($1))
            INSERT INTO deletions DEFAULT VALUES""",
            doomed,
        )
    return {each for name in doomed for each in ids_of(name)}


async def videos_left(database: Database) -> int:
    """Waits while the gateways erase the videos that have lost their jobs. 0 once they have."""
    fewest, until_s = math.inf, 0.0
    while left := await count_doomed(database):
        if left < fewest:
            fewest, until_s = left, time.monotonic() + PATIENCE_S
        elif time.monotonic() > until_s:
            break
        await asyncio.sleep(0.1)
    return left


async def erase_deleted(database: Database) -> Literal["nothing", "all but the log", "all"]:
    """Rewrites the tables, which blocks them meanwhile. Returns what that erased."""
    if (last := await database.value("SELECT max(number) FROM deletions")) is None:
        return "nothing"
    await database.rewrite("jobs", "background", "checkpoints", "rows", "webhooks")
    if is_superuser := await database.value("SELECT current_setting('is_superuser')::boolean"):
        await database.run_long("SELECT pg_switch_wal()")
        await database.run_long("CHECKPOINT")
    await database.fetch("DELETE FROM deletions WHERE number <= $1", last)
    return "all" if is_superuser else "all but the log"
