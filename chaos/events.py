"""Numbered events, so that a table can be asked whether it holds each one once."""

import time

import numpy as np
import pyarrow as pa

from mutoscope.sequences import Table

USERS = 2000


def loadable(first: int, count: int) -> pa.Table:
    numbers = np.arange(first, first + count)
    times = (numbers * 7919 % 100_000 * 10**6).view("datetime64[us]")
    words = np.char.add("item ", (numbers % 500).astype(str))
    return pa.table({"user": numbers % USERS, "time": times, "n": numbers, "item": words})


def sendable(first: int, count: int) -> list[dict[str, object]]:
    now_s = time.time()
    return [
        {"user": n % USERS, "time": now_s - n % 5, "n": n, "item": f"item {n % 500}"}
        for n in range(first, first + count)
    ]


def numbers_in(table: Table) -> np.ndarray:
    """Ascending. Raises if a scan's events are not its user's, or not in order."""
    history = table.scan(np.arange(USERS))
    owners = np.arange(USERS).repeat(np.diff(history.offsets))
    is_ordered = (np.diff(history["time"].view(np.int64)) >= 0) | (np.diff(owners) > 0)
    words = np.char.add("item ", (history["n"][::101] % 500).astype(str))
    is_spelt = table.text("item", history["item"][::101]) == words
    if not (is_ordered.all() and is_spelt.all() and (history["n"] % USERS == owners).all()):
        raise AssertionError("A history is wrong.")
    return np.sort(history["n"])
