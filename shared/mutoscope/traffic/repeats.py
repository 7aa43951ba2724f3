"""The promise about `job_id`: one outcome for each id, however often it is sent and to whom."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Protocol

from msgspec import Struct
from msgspec.structs import replace

from mutoscope.errors import JobError
from mutoscope.protocol.public import ID_IS_TAKEN, AnimateResult, Problem

NO_REPEATS = "JetStream is unavailable, so a repeat of this job_id would run as a new job."

Ending = AnimateResult | Problem


class Record(Struct):
    format: int
    fingerprint: str
    seed: int
    gateway: str
    job: str
    result: AnimateResult | None = None
    problem: Problem | None = None


class BucketAway(Exception):
    """A write that raised this may still have happened."""


class Slot(Protocol):
    """One id's place in a bucket that all of a region's gateways share."""

    async def read(self) -> tuple[int, Record | None]:
        """The revision, which is 0 if there is none, and the record."""

    async def write(self, record: Record | None, revision: int) -> int | None:
        """The new revision, or None if the slot was no longer at `revision`."""


async def run_once(
    slot: Slot,
    mine: Record,
    run: Callable[[int], Awaitable[Ending]],
    join: Callable[[Record], Awaitable[None]],
) -> Ending:
    """Calls `run(seed)`, unless the id has an ending already or another gateway is at it.

    `join` waits until a record's owner has finished or been lost.
    """
    ending, revision, lost = None, 0, None
    with suppress(BucketAway):
        while True:
            if ending is None and (written := await slot.write(mine, revision)):
                ending, revision = await run(mine.seed), written
            if ending and await slot.write(_closed(mine, ending), revision):
                return ending
            # Another gateway got there first, or the record expired.
            while True:
                revision, theirs = await slot.read()
                if theirs is None:
                    break
                if theirs.fingerprint != mine.fingerprint:
                    raise JobError("invalid", ID_IS_TAKEN)
                if recorded := theirs.result or theirs.problem:
                    return recorded
                mine.seed = theirs.seed
                # A write that arrived twice clashes with itself.
                if lost == revision or (theirs.gateway, theirs.job) == (mine.gateway, mine.job):
                    break
                await join(theirs)
                lost = revision
    ending = ending or await run(mine.seed)
    if isinstance(ending, AnimateResult):
        return replace(ending, warnings=[*ending.warnings, NO_REPEATS])
    return ending


def _closed(record: Record, ending: Ending) -> Record | None:
    if isinstance(ending, AnimateResult):
        return replace(record, result=ending)
    if ending.retry_after_s is not None:
        return None  # it invites another try, so it must not stand as the outcome
    return replace(record, problem=ending)
