"""A job that kills its workers."""

import asyncio

from chaos import model
from chaos.promise import Promise, Promises
from chaos.stack import running, time_until
from chaos.traffic import PICTURE, steadily, tally
from mutoscope.protocol.http import ANIMATIONS

WORKERS, PER_S, TRIES = 6, 6.0, 3
POISON = {"crash": True}


async def trial() -> Promises:
    """Under load, one job and then one background job crash every worker that they touch."""
    async with running("--workers", str(WORKERS), "--model", model.SPEC) as stack:

        def deaths() -> int:
            return stack.log.count("Restarting it.")

        async def send(_: int) -> str:
            _, answer = await stack.post(PICTURE)
            return answer["error"]["code"] if "error" in answer else "served"

        async def has_failed() -> bool:
            async with stack.http.get(f"{ANIMATIONS}/later") as response:
                return (await response.json())["status"] == "failed"

        others = asyncio.create_task(steadily(send, PER_S, 15))
        await asyncio.sleep(1)
        first, again = [await stack.post(PICTURE, job_id="now", params=POISON) for _ in range(2)]
        await time_until(stack.is_whole, 30)
        yield Promise(
            f"It fails after {TRIES} tries, and a repeat of it harms nobody",
            first[0] == 500 and again == first and deaths() == TRIES,
            f"{deaths()} workers died; {first[1].get('error', {}).get('message')}",
        )
        await stack.post(PICTURE, {"Prefer": "respond-async"}, job_id="later", params=POISON)
        failed_s = await time_until(has_failed, 30)
        await time_until(stack.is_whole, 30)
        yield Promise(
            "So does a background job",
            failed_s <= 30 and deaths() == 2 * TRIES,
            f"{deaths() - TRIES} workers died, and it failed after {failed_s:.1f} s",
        )
        outcomes = await others
        yield Promise("It fails alone", set(outcomes) == {"served"}, f"others: {tally(outcomes)}")
