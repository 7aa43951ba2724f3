"""Stores and connectors that die under a trainer."""

import asyncio
import os
import signal
import time

import numpy as np

from chaos import events
from chaos.promise import Promise, Promises
from chaos.stack import START_S, Stack, running, time_until
from mutoscope.join import JoinedDataset
from mutoscope.sequences import Store, load_events

EVENTS, ROWS, BATCH = 400_000, 40_000, 200
STALL_S = 1.0


async def trial() -> Promises:
    """In one epoch on two shards, the connector and each store are killed, or a replica frozen."""
    from torch.utils.data import DataLoader

    log = events.loadable(0, EVENTS)
    rows = log.take(np.random.default_rng(0).permutation(EVENTS)[:ROWS]).select(
        ["user", "time", "n"]
    )
    keys = np.sort(log["user"].to_numpy() * 10**12 + log["time"].to_numpy().view(np.int64))
    users, times = rows["user"].to_numpy() * 10**12, rows["time"].to_numpy().view(np.int64)
    lengths = keys.searchsorted(users + times) - keys.searchsorted(users)
    expected = sorted(zip(rows["n"].to_pylist(), lengths.tolist(), strict=True))

    def train(stack: Stack, harms: list[tuple[int, int]]) -> tuple[bool, float]:
        """Also gives the longest wait for a batch, counted from the freeze if there is one."""
        seen, longest_s = [], 0.0
        with Store.connect(stack.facts.reader_nats_url, patience_s=60) as store:
            options = {"batch_size": BATCH, "shuffle": True, "connector": True}
            dataset = JoinedDataset(store.table("t"), rows, **options)
            loader, last_s = (
                DataLoader(dataset, None, num_workers=2, multiprocessing_context="spawn"),
                None,
            )
            for batch in loader:
                longest_s = max(longest_s, time.monotonic() - (last_s or time.monotonic()))
                seen += zip(batch.rows["n"].tolist(), batch.history.lengths.tolist(), strict=True)
                if batch.step % 30 == 29 and harms:
                    pid, how = harms.pop()
                    if how == signal.SIGSTOP:  # no read can be hedged until its twin is back
                        asyncio.run(time_until(stack.is_whole, START_S))
                        longest_s = 0.0
                    os.kill(pid, how)
                last_s = time.monotonic()
        return sorted(seen) == expected and not harms, longest_s

    for replicas in (1, 2):
        flags = ("--workers", "0", "--no-ledger", "--shards", "2", "--replicas", str(replicas))
        async with running(*flags) as stack:
            url = stack.facts.admin_nats_url
            await asyncio.to_thread(load_events, log, url, "t", user="user", time="time")
            stores = stack.pids("store")
            if replicas == 1:
                harms = [(pid, signal.SIGKILL) for pid in stores + stack.pids("connector")]
            else:
                # The freeze comes last. Its twin has died by then, so it is the replica in use.
                harms = [(stores[0], signal.SIGSTOP)]
                harms += [(pid, signal.SIGKILL) for pid in stores[1:]]
            try:
                is_exact, longest_s = await asyncio.to_thread(train, stack, harms)
            finally:
                if replicas > 1:
                    os.kill(stores[0], signal.SIGKILL)
            yield Promise(
                f"With {replicas} of each shard, each row comes once, with its whole history",
                is_exact,
                f"{ROWS:,} rows, and the longest wait for a batch was {longest_s:.1f} s",
            )
            if replicas > 1:
                yield Promise(
                    f"A frozen replica holds a batch up for at most {STALL_S:.0f} s",
                    longest_s <= STALL_S,
                    f"{longest_s:.2f} s",
                )
