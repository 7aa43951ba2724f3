"""Takes forgotten users out of the ledger, and then out of PostgreSQL's files."""

from collections.abc import Collection

from mutoscope.ledger.database import Database
from mutoscope.protocol.ids import user_id


async def delete_users(database: Database, ids: Collection[int]) -> None:
    """A store keeps only a forgotten user's id, so every name here is checked against those."""
    names = await database.run_long(
        'SELECT "user" FROM jobs WHERE "user" IS NOT NULL UNION SELECT "user" FROM rows'
    )
    if doomed := [name for (name,) in names if user_id(name) in ids]:
        await database.run_long(
            """WITH of_jobs AS (DELETE FROM jobs WHERE "user" = ANY($1)),
                of_rows AS (DELETE FROM rows WHERE "user" = ANY($1))
            INSERT INTO deletions DEFAULT VALUES""",
            doomed,
        )


async def erase_deleted(database: Database) -> bool:
    """Rewrites the tables, which blocks them meanwhile. False if the old log could not be ended."""
    if (last := await database.value("SELECT max(number) FROM deletions")) is None:
        return True
    await database.run_long("VACUUM FULL jobs, background, rows")
    if is_superuser := await database.value("SELECT current_setting('is_superuser')::boolean"):
        await database.run_long("SELECT pg_switch_wal()")
        await database.run_long("CHECKPOINT")
    await database.fetch("DELETE FROM deletions WHERE number <= $1", last)
    return is_superuser
