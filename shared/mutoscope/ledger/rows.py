"""The training rows of finished jobs, and their labels."""

from datetime import datetime

from msgspec import Struct

from mutoscope.ledger.database import SCHEMA, Database, as_json
from mutoscope.protocol.events import Labelled, Labels

FOR_TRAINING = f"""
    SELECT "user", time, token, job_id, prompt, model, saved, shared FROM {SCHEMA}.rows
    WHERE sequences = $1 ORDER BY time, entry
"""


class Row(Struct, kw_only=True):
    entry: str
    job_id: str
    caller: str
    sequences: str
    user: str
    time: datetime
    token: str
    prompt: str
    model: str | None


_COLUMNS = ", ".join(f'"{name}"' for name in Row.__struct_fields__)


async def add(database: Database, rows: list[Row]) -> None:
    await database.fetch(
        f"""INSERT INTO rows ({_COLUMNS})
        SELECT {_COLUMNS} FROM json_populate_recordset(NULL::rows, $1) ON CONFLICT DO NOTHING""",
        as_json(rows),
    )


async def label(database: Database, caller: str, job_id: str, labels: Labels) -> Labelled | None:
    """An id may have been used again, and then means its latest job."""
    found = await database.fetch(
        """UPDATE rows SET saved = coalesce($3, saved), shared = coalesce($4, shared)
        WHERE entry = (
            SELECT entry FROM rows WHERE caller = $1 AND job_id = $2 ORDER BY time DESC LIMIT 1
        ) RETURNING saved, shared""",
        caller, job_id, labels.saved, labels.shared,
    )  # fmt: skip
    return Labelled(job_id, *found[0]) if found else None
