"""A stack without its PostgreSQL."""

import asyncio
import signal
import time
from contextlib import closing
from urllib.parse import urlsplit

from chaos.promise import Promise, Promises
from chaos.stack import Stack, frozen, running, time_until
from chaos.traffic import PICTURE, steadily, tally
from mutoscope.ledger.database import Database, LedgerDown
from mutoscope.protocol.http import ANIMATIONS

JOB_S, WORKERS, PER_S, BACKGROUND_JOBS = 0.2, 4, 6.0, 100
DOWN_S, CAUGHT_UP_S = 60.0, 45.0
LATER = {"Prefer": "respond-async"}


async def trial() -> Promises:
    """PostgreSQL crashes under load. For a minute its port first hangs up, and then hangs."""
    async with running("--workers", str(WORKERS), "--model", f"sleep:{JOB_S}") as stack:
        secret = await stack.command("keys", "create", "team", "--rate", "1000")
        key, stored = {"Authorization": f"Bearer {secret}"}, set[str]()

        async def send(number: int) -> tuple[int, float]:
            sent_s = time.monotonic()
            status, _ = await stack.post(PICTURE, key, job_id=f"now {number}")
            return status, time.monotonic() - sent_s

        async def store(number: int) -> int:
            status, _ = await stack.post(PICTURE, key | LATER, job_id=f"later-{number}")
            stored.update([f"later-{number}"] * (status == 202))
            return status

        await asyncio.gather(*map(store, range(-BACKGROUND_JOBS, 0)))
        answers, offered, _ = await asyncio.gather(
            steadily(send, PER_S, DOWN_S + 6), steadily(store, 0.5, DOWN_S + 6), harm(stack)
        )
        statuses, slowest_s = [status for status, _ in answers], max(s for _, s in answers)
        yield Promise(
            "Serving goes on",
            statuses.count(200) >= 0.99 * len(answers) and slowest_s < 2,
            f"{statuses.count(200)} of {len(answers)} served, the slowest in {slowest_s:.2f} s",
        )
        yield Promise(
            "A new background job is stored, or told to come again",
            set(offered) <= {202, 503} and 503 in offered,
            tally(f"with status {status}" for status in offered),
        )

        expected = {
            f"now {n}": "succeeded" if s == 200 else "failed" for n, s in enumerate(statuses)
        }
        rows: list[tuple[str, str]] = []
        with closing(Database(stack.facts.postgres_url or "")) as database:

            async def has_caught_up() -> bool:
                try:
                    rows[:] = map(tuple, await database.fetch("SELECT job_id, status FROM jobs"))
                except LedgerDown:
                    return False
                return len(rows) >= len(expected) + len(stored) and all(
                    status not in ("waiting", "running") for _, status in rows
                )

            await time_until(has_caught_up, CAUGHT_UP_S)
        interactive = sorted(row for row in rows if row[0].startswith("now"))
        yield Promise(
            "The ledger is complete afterwards",
            interactive == sorted(expected.items()),
            f"{len(interactive)} records of {len(expected)} jobs",
        )
        videos = 0
        for job_id in stored:
            async with stack.http.get(f"{ANIMATIONS}/{job_id}/video", headers=key) as response:
                videos += response.ok and b"ftyp" in await response.read()
        yield Promise(
            "No background job is lost",
            videos == len(stored) >= BACKGROUND_JOBS,
            f"{videos} videos of {len(stored)} stored jobs",
        )


async def harm(stack: Stack) -> None:
    """The launcher's restarts fail for as long as the port is taken."""
    address, callers = urlsplit(stack.facts.postgres_url or ""), list[asyncio.StreamWriter]()

    def on_call(_: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        callers.append(writer)
        if time.monotonic() - down_s < DOWN_S / 2:
            writer.close()

    await asyncio.sleep(1)
    with frozen(stack.launcher_pid):
        stack.kill("postgres", how=signal.SIGQUIT)
        down_s, server = time.monotonic(), None
        while server is None:
            try:
                server = await asyncio.start_server(on_call, address.hostname, address.port)
            except OSError:
                if time.monotonic() - down_s > 10:
                    raise
                await asyncio.sleep(0.05)
    await asyncio.sleep(DOWN_S)
    for each in (server, *callers):
        each.close()
