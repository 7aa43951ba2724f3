"""Background jobs, which wait here until a gateway leases one for an idle worker."""

from datetime import timedelta
from typing import NamedTuple

import msgspec

from mutoscope.errors import JobError
from mutoscope.ledger.database import Database, as_json
from mutoscope.ledger.jobs import COLUMNS, decode
from mutoscope.protocol.internal import Checkpoint
from mutoscope.protocol.jobs import OPERATOR, JobRecord
from mutoscope.protocol.limits import MAX_BACKGROUND_JOBS
from mutoscope.protocol.public import ID_IS_TAKEN, PRIORITIES, AnimateRequest

LEASE_S = 8.0
ADOPTION_S = 3.0  # for a gateway that knows the model to take a lapsed lease over
FULL_RETRY_S = 10.0
CONTENDED = 2  # more of a caller's jobs are looked at, as other gateways may be taking the first

_RECORD = f"SELECT {COLUMNS} FROM json_populate_record(NULL::jobs, $1)"
_LEASE_END = f"now() + interval '{LEASE_S} seconds'"
_LAPSED = "leased_by IS NOT NULL AND leased_until < now()"
_FITS = """expires_at IS NULL AND entry <> ALL($6)
    AND (model = $2 OR model IS NULL AND $3) AND coalesce(pinned_to, $4) = $4"""
_ABANDONED = f"SELECT entry, 0 AS place FROM background WHERE {_FITS} AND {_LAPSED}"
# Within a priority, the next worker goes to the caller who holds the fewest, so callers get equal
# time however long their jobs are. Of equals, it goes to the one whose last turn is longest ago.
# A job waits if those of its key that run, or go before it, are likely to use up the key's quota.
# The callers are found by skipping through an index, so a long queue costs no more.
_WAITING = "expires_at IS NULL AND leased_by IS NULL"
_NEXT = f"""
    WITH RECURSIVE callers (caller) AS (
        SELECT min(caller) FROM background WHERE {_WAITING}
        UNION ALL
        SELECT (SELECT min(caller) FROM background WHERE {_WAITING} AND caller > callers.caller)
        FROM callers WHERE caller IS NOT NULL
    ), running AS MATERIALIZED (
        SELECT caller, count(*) AS workers FROM background
        WHERE leased_by IS NOT NULL AND (model = $2 OR model IS NULL AND $3) GROUP BY caller
    ), heads AS (
        SELECT caller, head.*, row_number() OVER (PARTITION BY caller ORDER BY lane, number) AS nth
        FROM callers, LATERAL (
            SELECT entry, lane, number FROM background
            WHERE caller = callers.caller AND leased_by IS NULL AND {_FITS}
            ORDER BY lane, number LIMIT $5 + {CONTENDED}
        ) head
        WHERE caller NOT IN (SELECT caller FROM over_quota)
    )
    SELECT entry, row_number() OVER (
        ORDER BY lane, coalesce(workers, 0) + nth, taken_at NULLS FIRST, number
    ) AS place
    FROM heads LEFT JOIN running USING (caller)
        LEFT JOIN turns ON turns.caller = heads.caller AND turns.model = $2
    WHERE NOT EXISTS (
        SELECT FROM keys WHERE name = heads.caller AND revoked_at IS NULL
            AND quota_s <= (coalesce(workers, 0) + nth - 1) * $7::float + (
                SELECT coalesce(sum(gpu_s), 0) FROM usage WHERE caller = name AND day = today()
            )
    )
    ORDER BY place LIMIT 4 * $5 + {CONTENDED}
"""


class ShareIsFull(JobError):
    def __init__(self) -> None:
        message = f"This key has {MAX_BACKGROUND_JOBS:,} unfinished background jobs, its limit."
        super().__init__("overloaded", message, FULL_RETRY_S)


class Leased(NamedTuple):
    record: JobRecord
    request: AnimateRequest
    trace: dict[str, str]
    age_s: float
    has_checkpoint: bool


class Background:
    """One gateway's side of the table. A result, and with it the id, is kept for `keep_s`."""

    def __init__(self, database: Database, gateway: str, region: str, keep_s: float) -> None:
        self._database = database
        self._gateway, self._region = gateway, region
        self._keep_s = keep_s

    async def add(
        self,
        record: JobRecord,
        request: AnimateRequest,
        fingerprint: str,
        trace: dict[str, str],
        webhook: tuple[str, str] | None,
    ) -> JobRecord:
        """Returns once the job is committed. For a repeat, it gives the first one's record.

        `webhook` is its URL, and the origin of the `video_url` that it will be sent.
        """
        is_added = await self._database.value(
            f"""WITH added AS (
                INSERT INTO background
                    (entry, caller, job_id, fingerprint, lane, model, pinned_to, trace, request)
                SELECT $2, $3, $4, $5, $6, $7, $8, $9, $10
                WHERE $11 OR {MAX_BACKGROUND_JOBS} >
                    (SELECT count(*) FROM background WHERE caller = $3 AND expires_at IS NULL)
                ON CONFLICT (caller, job_id) DO NOTHING RETURNING entry
            ), hooked AS (
                INSERT INTO webhooks (entry, caller, url, origin)
                SELECT entry, $3, $12, $13 FROM added WHERE $12::text IS NOT NULL
            )
            INSERT INTO jobs ({COLUMNS}) {_RECORD}
            WHERE EXISTS (SELECT FROM added) RETURNING true""",
            as_json(record), record.entry, record.caller, record.job_id, fingerprint,
            PRIORITIES.index(request.priority), request.model,
            self._region if request.pin else None, as_json(trace), msgspec.msgpack.encode(request),
            record.caller == OPERATOR, *webhook or (None, None),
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

    async def lease(
        self,
        model: str,
        is_default: bool,
        most: int,
        held: list[str],
        job_s: float = 0,
        *,
        lapsed: bool = False,
    ) -> list[Leased]:
        """Waiting jobs, or else those whose leases have `lapsed`, which may still be running.

        `held` are the jobs that this gateway still runs, though their leases may have lapsed.
        `job_s` is how long one of the model's usually takes.
        """
        candidates, state = (_ABANDONED, _LAPSED) if lapsed else (_NEXT, "leased_by IS NULL")
        rows = await self._database.fetch(
            f"""WITH chosen AS MATERIALIZED (
                SELECT entry, caller FROM ({candidates}) candidates JOIN background USING (entry)
                WHERE expires_at IS NULL AND {state}
                ORDER BY place LIMIT $5 FOR UPDATE OF background SKIP LOCKED
            ), taken AS (
                INSERT INTO turns SELECT DISTINCT caller, $2, now() FROM chosen ORDER BY caller
                ON CONFLICT (caller, model) DO UPDATE SET taken_at = excluded.taken_at
            ), leased AS (
                UPDATE background SET leased_by = $1, leased_until = {_LEASE_END}, leased_at = now()
                WHERE entry IN (SELECT entry FROM chosen) RETURNING entry, request, trace
            )
            UPDATE jobs SET status = 'running', gateway = $1 FROM leased
            WHERE jobs.entry = leased.entry
            RETURNING row_to_json(jobs), request, trace, date_part('epoch', now() - created_at),
                EXISTS (SELECT FROM checkpoints WHERE checkpoints.entry = jobs.entry)""",
            self._gateway, model, is_default, self._region, most, held, *() if lapsed else (job_s,),
        )  # fmt: skip
        leases = []
        for row, stored, trace, age_s, has_checkpoint in rows:
            record, request = decode(row), msgspec.msgpack.decode(stored, type=AnimateRequest)
            # A stored request omits what was the default on its day. Its record never does.
            request.size, request.frames = record.size, record.frames
            headers = msgspec.json.decode(trace)
            leases.append(Leased(record, request, headers, max(age_s, 0.0), has_checkpoint))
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

    async def hand_on(self, record: JobRecord) -> None:
        """The job runs on, and its lease lapses at once."""
        await self._database.fetch(
            """WITH lapsed AS (
                UPDATE background SET leased_until = now() WHERE entry = $1 AND leased_by = $2
                RETURNING entry
            )
            UPDATE jobs SET attempts = $3, gpu_s = $4 WHERE entry IN (SELECT entry FROM lapsed)""",
            record.entry, self._gateway, as_json(record.attempts), record.gpu_s,
        )  # fmt: skip

    async def save(self, entry: str, checkpoint: Checkpoint) -> None:
        await self._database.fetch(
            """INSERT INTO checkpoints SELECT entry, $3 FROM background
            WHERE entry = $1 AND leased_by = $2
            ON CONFLICT (entry) DO UPDATE SET checkpoint = excluded.checkpoint""",
            entry, self._gateway, msgspec.msgpack.encode(checkpoint),
        )  # fmt: skip

    async def checkpoint(self, entry: str) -> Checkpoint | None:
        query = "SELECT checkpoint FROM checkpoints WHERE entry = $1"
        stored = await self._database.value(query, entry)
        return msgspec.msgpack.decode(stored, type=Checkpoint) if stored else None

    async def finish(self, record: JobRecord, video: str | bytes | None) -> bool:
        """True if this is the job's first ending, which alone counts.

        `video` is its name in `videos` or, from a gateway with no video store, its bytes.
        """
        name, content = (video, None) if isinstance(video, str) else (None, video)
        if video and record.finished_at:
            record.video_expires_at = record.finished_at + timedelta(seconds=self._keep_s)
        is_first = await self._database.value(
            f"""WITH ended AS (
                UPDATE background SET request = NULL, leased_by = NULL, video = $3,
                    expires_at = now() + make_interval(secs => $4)
                WHERE entry = $2 AND expires_at IS NULL RETURNING entry
            ), kept AS (
                UPDATE videos SET entry = (SELECT entry FROM ended), spared_until = NULL
                WHERE name = $5 AND entry IS NULL
            ), told AS (
                UPDATE webhooks SET due_at = now() WHERE entry IN (SELECT entry FROM ended)
            ), spent AS (DELETE FROM checkpoints WHERE entry = $2)
            UPDATE jobs SET ({COLUMNS}) = ({_RECORD}) WHERE entry IN (SELECT entry FROM ended)
            RETURNING true""",
            as_json(record), record.entry, content, self._keep_s, name,
        )  # fmt: skip
        if not is_first:  # a job that was cancelled as it ran has still used its worker
            await self._database.fetch(
                "UPDATE jobs SET attempts = $2, gpu_s = $3 WHERE entry = $1 AND gpu_s < $3",
                record.entry, as_json(record.attempts), record.gpu_s,
            )  # fmt: skip
        return bool(is_first)

    async def find(self, caller: str, job_id: str) -> tuple[JobRecord, float] | None:
        """A job whose id is still kept, and how long ago it last got a worker."""
        rows = await self._database.fetch(
            """SELECT row_to_json(jobs), coalesce(date_part('epoch', now() - leased_at), 0)
            FROM background JOIN jobs USING (entry)
            WHERE background.caller = $1 AND background.job_id = $2""",
            caller,
            job_id,
        )
        return (decode(rows[0][0]), rows[0][1]) if rows else None

    async def page(
        self, caller: str, after: JobRecord | None, most: int, *, ascending: bool
    ) -> list[JobRecord]:
        """Of the jobs whose ids are still kept, in the order of their sending or against it."""
        beyond, order = (">", "ASC") if ascending else ("<", "DESC")
        start = f"AND (created_at, entry) {beyond} ($3, $4)" if after else ""
        rows = await self._database.fetch(
            f"""SELECT row_to_json(jobs) FROM background JOIN jobs USING (entry)
            WHERE jobs.caller = $1 AND background.caller = $1 {start}
            ORDER BY created_at {order}, entry {order} LIMIT $2""",
            caller, most, *((after.created_at, after.entry) if after else ()),
        )  # fmt: skip
        return [decode(row[0]) for row in rows]

    async def remove(self, entry: str) -> None:
        """Frees a finished job's id before its time. Its record stays."""
        query = "DELETE FROM background WHERE entry = $1 AND expires_at IS NOT NULL"
        await self._database.fetch(query, entry)

    async def tidy(self, may_free: bool) -> tuple[int, bool]:
        """Frees the jobs that no gateway took over, and drops old results and spent checkpoints.

        Gives the number of unfinished jobs, and whether any lease has lapsed.
        """
        (row,) = await self._database.fetch(
            f"""WITH lapsed AS (
                UPDATE background SET leased_by = NULL
                WHERE $1 AND {_LAPSED} - interval '{ADOPTION_S} seconds' RETURNING entry
            ), waiting AS (
                UPDATE jobs SET status = 'waiting' WHERE entry IN (SELECT entry FROM lapsed)
            ), expired AS (
                DELETE FROM background WHERE entry IN
                    (SELECT entry FROM background WHERE expires_at < now() LIMIT 1000)
            ), spent AS (
                DELETE FROM checkpoints USING background
                WHERE checkpoints.entry = background.entry AND expires_at IS NOT NULL
            )
            SELECT count(*), coalesce(bool_or({_LAPSED}), false)
            FROM background WHERE expires_at IS NULL""",
            may_free,
        )
        return row[0], row[1]
