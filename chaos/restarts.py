"""Our client, when its gateway or the bus goes away."""

import asyncio
from contextlib import suppress
from urllib.parse import urlsplit

import mutoscope
from chaos.promise import Promise, Promises
from chaos.stack import Stack, frozen, running, time_until
from chaos.traffic import PICTURE, steadily, tally

JOB_S, WORKERS, PER_S = 1.0, 8, 4.0
OUTAGE_S = 6.0  # long enough for the router to forget every worker
WHOLE_S = 5.0

Outcome = mutoscope.Animation | mutoscope.JobError


async def trial() -> Promises:
    """Under load from our client, the gateway is killed, and later NATS is away for six seconds."""
    flags = ["--workers", str(WORKERS), "--model", f"sleep:{JOB_S}", "--max-wait", "20"]
    async with running(*flags) as stack, mutoscope.connect(stack.facts.nats_url) as client:
        taken: set[int] = set()

        async def send(number: int) -> Outcome:
            try:
                return await client.animate(
                    PICTURE, "", job_id=f"job {number}", on_progress=lambda _: taken.add(number)
                )
            except mutoscope.JobError as error:
                return error

        outcomes, whole_s = await asyncio.gather(steadily(send, PER_S, 26), harm(stack))
        names = [
            "served" if isinstance(each, mutoscope.Animation) else each.code for each in outcomes
        ]
        yield Promise(
            "Every job that a gateway took on is served",
            all(names[number] == "served" for number in taken),
            tally(getattr(outcomes[number], "message", "served") for number in taken),
        )
        others = [name for number, name in enumerate(names) if number not in taken]
        yield Promise(
            "A job that is sent while no gateway listens is told to come again",
            set(others) <= {"overloaded"},
            tally(others) or "none was",
        )
        served = {n: each for n, each in enumerate(outcomes) if not isinstance(each, Exception)}
        recorded = {number: each for number, each in served.items() if not each.warnings}
        same = sum([await send(number) == each for number, each in recorded.items()])
        yield Promise(
            "Sent again, each gives the one outcome, unless its reply warned that it could not",
            same == len(recorded) > len(served) / 2,
            f"{same} of {len(recorded)} the same, {len(served) - len(recorded)} warned",
        )
        yield Promise(
            f"The fleet is whole within {WHOLE_S:g} s of the bus's return",
            whole_s <= WHOLE_S,
            f"{whole_s:.1f} s",
        )


async def harm(stack: Stack) -> float:
    async def bus_listens() -> bool:
        with suppress(OSError):
            _, writer = await asyncio.open_connection(address.hostname, address.port)
            writer.close()
            return True
        return False

    address = urlsplit(stack.facts.nats_url)
    await asyncio.sleep(3)
    stack.kill("gateway")
    await asyncio.sleep(10)
    with frozen(stack.launcher_pid):
        stack.kill("nats")
        await asyncio.sleep(OUTAGE_S)
    await time_until(bus_listens, 30)
    return await time_until(stack.is_whole, 30)
