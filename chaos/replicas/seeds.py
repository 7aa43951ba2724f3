"""Many seeds, on every core."""

import asyncio
import multiprocessing
from collections import Counter
from concurrent.futures import ProcessPoolExecutor

from chaos.promise import Promise, Promises
from chaos.replicas.run import play

SEEDS = 20_000


def play_all() -> list[tuple[str | None, Counter[str]]]:
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        return list(pool.map(play, range(SEEDS), chunksize=100))


async def trial() -> Promises:
    """20,000 simulated runs of the stores, with crashes, power cuts, partitions and forgets."""
    runs = await asyncio.to_thread(play_all)
    broken = [f"seed {seed}: {promise}" for seed, (promise, _) in enumerate(runs) if promise]
    happened = sum((tally for _, tally in runs), Counter[str]())
    figures = ", ".join(f"{name} {count:,}" for name, count in sorted(happened.items()))
    yield Promise(
        "Nothing acknowledged is lost or doubled, and the replicas end alike",
        not broken,
        f"{'; '.join([f'{len(broken)} seeds break a promise', *broken[:5]])}. In all: {figures}",
    )
