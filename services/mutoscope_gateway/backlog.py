"""Keeps reading the ledger's background jobs and job times, for the gateway's load reports."""

import asyncio
import time
from contextlib import suppress

from mutoscope.ledger import backlog
from mutoscope.ledger.database import Database, LedgerDown
from mutoscope.protocol.internal import Backlog, JobGroup
from mutoscope.traffic.cold_starts import ColdStarts

JOB_TIMES_EVERY_S = 30.0
REST = 10  # times as long as a count took, so that a vast backlog does not keep the ledger busy


class BacklogReader:
    """While the ledger is down, its last count stands."""

    def __init__(self, database: Database, cold_starts: ColdStarts, interval_s: float) -> None:
        self._database, self._cold_starts, self._interval_s = database, cold_starts, interval_s
        self._ledger = ""
        self._groups: list[JobGroup] = []
        self._read_s = 0.0

    def report(self, default: str | None) -> Backlog | None:
        if not self._read_s:
            return None
        return Backlog(self._ledger, self._groups, default, time.monotonic() - self._read_s)

    async def keep_reading(self) -> None:
        database, measure_at_s = self._database, 0.0
        while True:
            rest_s = self._interval_s
            with suppress(LedgerDown):
                if time.monotonic() >= measure_at_s:
                    self._ledger = await backlog.identity(database)
                    self._cold_starts.measure(await backlog.job_times(database))
                    measure_at_s = time.monotonic() + JOB_TIMES_EVERY_S
                began_s = time.monotonic()
                self._groups, self._read_s = await backlog.unfinished(database), began_s
                rest_s = max(rest_s, min(REST * (time.monotonic() - began_s), JOB_TIMES_EVERY_S))
            await asyncio.sleep(rest_s)
