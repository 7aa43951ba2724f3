"""Generated events, and the training rows drawn from them. Needs only numpy and pyarrow."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

DAYS, DAY_S, START_S = 365, 86_400, 1_735_689_600
MEAN_LENGTH, LONGEST, ITEMS = 3000, 80_000, 1_000_000
BATCH, ROWS = 256, 256 * 400
COLUMNS = ("time", "item", "action", "watched_ms", "price")
READ = ("time", "item")


def days(events: int) -> Iterator[pa.Table]:
    """A year's log, in order of time. Lengths are log-normal, and items follow a power law."""
    rng = np.random.default_rng(0)
    activity = rng.lognormal(0, 1.5, max(events // MEAN_LENGTH, 1))
    activity = np.minimum(activity / activity.mean(), LONGEST / MEAN_LENGTH)
    ids = rng.permutation(len(activity)) + 1_000_000
    for day in range(DAYS):
        count = events * (day + 1) // DAYS - events * day // DAYS
        seconds = START_S + day * DAY_S + np.sort(rng.integers(DAY_S, size=count))
        yield pa.table(
            {
                "user": rng.permutation(
                    ids.repeat(rng.multinomial(count, activity / activity.sum()))
                ),
                "time": (seconds * 10**6).view("datetime64[us]"),
                "item": (ITEMS ** rng.random(count)).astype(np.int64) * 48_271 % 1_000_003,
                "action": rng.choice(4, count, p=[0.8, 0.1, 0.07, 0.03]),
                "watched_ms": rng.integers(600_000, size=count),
                "price": rng.integers(100, 10_000, size=count) / 100,
            }
        )


def write_log(path: Path, events: int) -> None:
    tables = days(events)
    first = next(tables)
    with pq.ParquetWriter(path, first.schema) as file:
        file.write_table(first)
        for table in tables:
            file.write_table(table)


def prepare(folder: Path, events: int) -> None:
    """The log, each of its columns sorted by user and time, and rows for a sample of events."""
    write_log(folder / "events.parquet", events)

    def column(name: str) -> np.ndarray:
        return pq.read_table(folder / "events.parquet", columns=[name])[0].to_numpy().view(np.int64)

    users = column("user")
    order = users.argsort(kind="stable")
    for name in COLUMNS:
        np.save(folder / f"{name}.npy", column(name)[order])
    counts = np.bincount(users - users.min())
    np.save(folder / "users.npy", np.flatnonzero(counts) + users.min())
    np.save(folder / "starts.npy", np.append(0, counts[counts > 0].cumsum()))
    pq.write_table(sample_rows(folder, ROWS), folder / "rows.parquet")


def sample_rows(folder: Path, count: int) -> pa.Table:
    """In random order, so taking them as they come is a shuffled epoch."""
    users, starts, times = (load(folder, name) for name in ("users", "starts", "time"))
    chosen = np.random.default_rng(1).integers(len(times), size=count)
    owners = users[starts.searchsorted(chosen, "right") - 1]
    return pa.table(
        {"user": owners, "time": times[chosen].view("datetime64[us]"), "label": chosen % 2}
    )


def load(folder: Path, name: str) -> np.ndarray:
    return np.asarray(np.load(folder / f"{name}.npy", mmap_mode="r"))


def row_batches(rows: pa.Table) -> list[tuple[np.ndarray, np.ndarray]]:
    users, times = rows["user"].to_numpy(), rows["time"].to_numpy().view(np.int64)
    return [(users[at : at + BATCH], times[at : at + BATCH]) for at in range(0, len(rows), BATCH)]
