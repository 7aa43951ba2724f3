"""Background jobs, which wait here until a gateway leases one for an idle worker."""

from typing import NamedTuple

import msgspec

from mutoscope.errors import JobError
from mutoscope.ledger.database import Database, as_json
from mutoscope.ledger.jobs import COLUMNS, decode
from mutoscope.protocol.jobs import OPERATOR, JobRecord
from mutoscope.protocol.limits import MAX_BACKGROUND_JOBS
from mutoscope.protocol.public import ID_IS_TAKEN, PRIORITIES, AnimateRequest

LEASE_S = 8.0
FULL_RETRY_S = 10.0

_RECORD = f"SELECT {COLUMNS} FROM json_populate_record(NULL::jobs, $1)"
_LEASE_END = f"now() + interval '{LEASE_S} seconds'"


class ShareIsFull(JobError):
    def __init__(self) -> None:
        message = f"This key has {MAX_BACKGROUND_JOBS:,} unfinished background jobs, its limit."
        super().__init__("overloaded", message, FULL_RETRY_S)


class Leased(NamedTuple):
    record: JobRecord
    request: AnimateRequest
    trace: dict[str, str]
    age_s: float


class Background:
    """One gateway's side of the table. A result, and with it the id, is kept for `keep_s`."""

    def __init__(self, database: Database, gateway: str, region: str, keep_s: float) -> None:
        self._database = database
        self._gateway, self._region = gateway, region
        self._keep_s = keep_s

    async def add(
        self, record: JobRecord, request: AnimateRequest, fingerprint: str, trace: dict[str, str]
    ) -> JobRecord:
        """Returns once the job is committed. For a repeat, it gives the first one's record."""
        is_added = await self._database.value(
            f"""WITH added AS (
                INSERT INTO background
                    (entry, caller, job_id, fingerprint, lane, model, pinned_to, trace, request)
                SELECT $2, $3, $4, $5, $6, $7, $8, $9, $10
                WHERE $11 OR {MAX_BACKGROUND_JOBS} >
                    (SELECT count(*) FROM background WHERE caller = $3 AND expires_at IS NULL)
                ON CONFLICT (caller, job_id) DO NOTHING RETURNING entry
            )
            INSERT INTO jobs ({COLUMNS}) {_RECORD}
            WHERE EXISTS (SELECT FROM added) RETURNING true""",
            as_json(record), record.entry, record.caller, record.job_id, fingerprint,
            PRIORITIES.index(request.priority), request.model,
            self._region if request.pin else None, as_json(trace), msgspec.msgpack.encode(request),
            record.caller == OPERATOR,
        )  # fmt: skip
        if is_added:
            return record
        earlier = await self._database.fetch(
            """SELECT fingerprint, row_to_json(jobs) FROM background JOIN jobs USING (entry)
            WHERE background.caller = $1 AND background.job_id = $2""",
            record.caller,
            record.job_id,
        )
        if not earlier:
            raise ShareIsFull
        if earlier[0][0] != fingerprint:
            raise JobError("invalid", ID_IS_TAKEN)
        return decode(earlier[0][1])

    async def lease(self, model: str, is_default: bool, most: int, held: list[str]) -> list[Leased]:
        """`held` are the jobs that this gateway still runs, though their leases may have lapsed."""
        rows = await self._database.fetch(
            f"""WITH chosen AS MATERIALIZED (
                SELECT entry FROM background
                WHERE expires_at IS NULL AND leased_by IS NULL AND entry <> ALL($6)
                    AND (model = $2 OR model IS NULL AND $3) AND coalesce(pinned_to, $4) = $4
                ORDER BY lane, number LIMIT $5 FOR UPDATE SKIP LOCKED
            ), leased AS (
                UPDATE background SET leased_by = $1, leased_until = {_LEASE_END}
                WHERE entry IN (SELECT entry FROM chosen) RETURNING entry, request, trace
            )
            UPDATE jobs SET status = 'running', gateway = $1 FROM leased
            WHERE jobs.entry = leased.entry
            RETURNING row_to_json(jobs), request, trace, date_part('epoch', now() - created_at)""",
            self._gateway, model, is_default, self._region, most, held,
        )  # fmt: skip
        leases = []
        for row, stored, trace, age_s in rows:
            record, request = decode(row), msgspec.msgpack.decode(stored, type=AnimateRequest)
            # A stored request omits what was the default on its day. Its record never does.
            request.size, request.frames = record.size, record.frames
            leases.append(Leased(record, request, msgspec.json.decode(trace), max(age_s, 0.0)))
        return leases

    async def renew(self, held: list[str]) -> set[str]:
        """Those that are still this gateway's to run. It takes back any that nobody else took."""
        rows = await self._database.fetch(
            f"""UPDATE background SET leased_by = $1, leased_until = {_LEASE_END}
            WHERE entry = ANY($2) AND expires_at IS NULL AND coalesce(leased_by, $1) = $1
            RETURNING entry""",
            self._gateway,
            held,
        )
        return {row[0] for row in rows}

    async def release(self, record: JobRecord) -> None:
        """The job waits again, in its old place."""
        await self._database.fetch(
            f"""WITH released AS (
                UPDATE background SET leased_by = NULL WHERE entry = $2 AND leased_by = $3
                RETURNING entry
            )
            UPDATE jobs SET ({COLUMNS}) = ({_RECORD})
            WHERE entry IN (SELECT entry FROM released)""",
            as_json(record), record.entry, self._gateway,
        )  # fmt: skip

    async def finish(self, record: JobRecord, video: bytes | None) -> bool:
        """True if this is the job's first ending, which alone counts."""
        is_first = await self._database.value(
            f"""WITH ended AS (
                UPDATE background SET request = NULL, leased_by = NULL, video = $3,
                    expires_at = now() + make_interval(secs => $4)
                WHERE entry = $2 AND expires_at IS NULL RETURNING entry
            )
            UPDATE jobs SET ({COLUMNS}) = ({_RECORD}) WHERE entry IN (SELECT entry FROM ended)
            RETURNING true""",
            as_json(record), record.entry, video, self._keep_s,
        )  # fmt: skip
        if not is_first:  # a job that was cancelled as it ran has still used its worker
            await self._database.fetch(
                "UPDATE jobs SET attempts = $2, gpu_s = $3 WHERE entry = $1 AND gpu_s < $3",
                record.entry, as_json(record.attempts), record.gpu_s,
            )  # fmt: skip
        return bool(is_first)

    async def video(self, entry: str) -> bytes | None:
        return await self._database.value("SELECT video FROM background WHERE entry = $1", entry)

    async def tidy(self) -> int:
        """Frees the jobs of lost gateways, and drops old results. Counts the unfinished jobs."""
        return await self._database.value(
            """WITH lapsed AS (
                UPDATE background SET leased_by = NULL
                WHERE leased_by IS NOT NULL AND leased_until < now() RETURNING entry
            ), waiting AS (
                UPDATE jobs SET status = 'waiting' WHERE entry IN (SELECT entry FROM lapsed)
            ), expired AS (
                DELETE FROM background WHERE entry IN
                    (SELECT entry FROM background WHERE expires_at < now() LIMIT 1000)
            )
            SELECT count(*) FROM background WHERE expires_at IS NULL"""
        )
