"""Takes forgotten users out of the ledger, and then out of PostgreSQL's files."""

from collections.abc import Collection
from typing import Literal

from mutoscope.ledger.database import Database
from mutoscope.protocol.ids import ids_of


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


async def erase_deleted(database: Database) -> Literal["nothing", "all but the log", "all"]:
    """Rewrites the tables, which blocks them meanwhile. Returns what that erased."""
    if (last := await database.value("SELECT max(number) FROM deletions")) is None:
        return "nothing"
    await database.run_long("VACUUM FULL jobs, background, checkpoints, rows")
    if is_superuser := await database.value("SELECT current_setting('is_superuser')::boolean"):
        await database.run_long("SELECT pg_switch_wal()")
        await database.run_long("CHECKPOINT")
    await database.fetch("DELETE FROM deletions WHERE number <= $1", last)
    return "all" if is_superuser else "all but the log"
