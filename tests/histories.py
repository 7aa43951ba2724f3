"""A table kept twice: in the store, and in a plain Python list that shares no code with it."""

import os
import signal
from contextlib import suppress
from datetime import UTC, datetime, timedelta

import numpy as np
import pyarrow as pa

from mutoscope.sequences import load_events

START = datetime(2025, 3, 14, tzinfo=UTC)
USERS = ["ann", "007", "7"]
CROWD = [*USERS, *map(str, range(100, 120))]


def at(seconds):
    return None if seconds is None else START + timedelta(seconds=int(seconds))


def make_events(seed, count, users=USERS, times=(0, 3000), first_id=0):
    rng = np.random.default_rng(seed)
    return [
        {
            "user": users[min(int(rng.exponential(len(users) / 3)), len(users) - 1)],
            "time": at(rng.integers(*times)),
            "id": first_id + number,
            "action": str(rng.choice(["view", "buy"], p=[0.95, 0.05])),
            "price": None if rng.random() < 0.2 else float(rng.integers(9)) / 2 + 0.25,
            "tags": None if rng.random() < 0.1 else rng.integers(9, size=rng.integers(3)).tolist(),
        }
        for number in range(count)
    ]


class Twin:
    def __init__(self, store, table="t"):
        self.store, self.table = store, table
        self.versions = [[]]  # for each, a list of (partition, event)

    def load(self, events, partition=None, **options):
        load_events(
            pa.Table.from_pylist(events), self.store, self.table,
            user="user", time="time", partition=partition, **options,
        )  # fmt: skip
        kept = [pair for pair in self.versions[-1] if partition is None or pair[0] != partition]
        self.versions.append(kept + [(partition, event) for event in events])

    def sent(self, events):
        self.versions[-1] = self.versions[-1] + [(None, event) for event in events]
        return events

    def agrees(self, table, users=USERS):
        return table.scan(users).events() == [self.history(user) for user in users]

    def history(
        self, user, version=-1, before=None, after=None, last=None, where=None, position=None
    ):
        own = (event for _, event in self.versions[version] if event["user"] == user)
        found = [
            {name: value for name, value in event.items() if name != "user"}
            for event in sorted(own, key=lambda event: event["time"])[:position]
            if (before is None or event["time"] < before)
            and (after is None or event["time"] >= after)
            and all(event[name] in allowed for name, allowed in (where or {}).items())
        ]
        return found if last is None else found[max(len(found) - last, 0) :]


def files_with(folder, *texts):
    files = (path for path in folder.rglob("*") if path.is_file())
    found = []
    for path in files:
        with suppress(FileNotFoundError):
            found += [path] if any(text.encode() in path.read_bytes() for text in texts) else []
    return found


def load_and_die(store, events, syncs):
    """Run in a child, which is killed as it is about to make one more file durable."""
    real = os.fsync

    def fsync(descriptor):
        nonlocal syncs
        if (syncs := syncs - 1) < 0:
            os.kill(os.getpid(), signal.SIGKILL)
        real(descriptor)

    os.fsync = fsync
    load_events(pa.Table.from_pylist(events), store, "t", partition="p")
