"""Reads of a table that is not in memory, judged by the kernel's count of what the disk read."""

import ctypes
import mmap
import os
import resource
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pytest

from mutoscope.join import JoinedDataset, read_ahead
from mutoscope.sequences import Store, load_events
from mutoscope.sequences.segment.reader import Segment

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it empties Linux's page cache")
USERS, EVENTS = 200, 4000
RNG = np.random.default_rng(0)
ROWS = pa.table(
    {
        "user": RNG.integers(USERS, size=3000),
        "time": RNG.integers(EVENTS, size=3000).astype("datetime64[s]"),
    }
)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    events = {
        "user": np.arange(USERS).repeat(EVENTS),
        "time": np.tile(np.arange(EVENTS), USERS).astype("datetime64[s]"),
        **{name: RNG.integers(2**30, size=USERS * EVENTS) for name in ("item", "other")},
    }
    load_events(
        pa.table(events), path := tmp_path_factory.mktemp("s"), "t", user="user", time="time"
    )
    evict(path)
    if not read_bytes(next(path.rglob("*.sst")).read_bytes):
        pytest.skip("The temporary folder is in memory.")
    return path


def evict(folder):
    for line in Path("/proc/self/maps").read_text().splitlines():
        if str(folder) in line and line.endswith(".sst"):
            start, end = (int(each, 16) for each in line.split()[0].split("-"))
            address, size = ctypes.c_void_p(start), ctypes.c_size_t(end - start)
            assert not ctypes.CDLL(None).madvise(address, size, mmap.MADV_DONTNEED)
    for path in folder.rglob("*.sst"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def read_bytes(work):
    before = resource.getrusage(resource.RUSAGE_SELF).ru_inblock
    work()
    return 512 * (resource.getrusage(resource.RUSAGE_SELF).ru_inblock - before)


@pytest.fixture
def fetched(monkeypatch):
    real, chunks = Segment.fetch, []
    monkeypatch.setattr(Segment, "fetch", lambda *given: chunks.extend(given[3]) or real(*given))
    return chunks


def test_a_scan_of_a_table_that_was_just_opened_reads_little_else(folder):
    def scan():
        assert len(Store.open(folder).table("t").scan([7], last=100)["item"]) == 100

    scan()
    evict(folder)
    assert 0 < read_bytes(scan) < sum(path.stat().st_size for path in folder.rglob("*.sst")) / 4


@pytest.mark.parametrize("users", [1, USERS])
def test_a_chunk_is_checked_once_and_again_after_it_has_left_memory(folder, fetched, users):
    table = Store.open(folder).table("t")
    first = table.scan(range(users), columns=["item"])["item"]
    once = len(fetched)
    table.scan(range(users), columns=["item"])
    assert len(fetched) == once > 0
    evict(folder)
    for _ in range(3):
        assert (table.scan(range(users), columns=["item"])["item"] == first).all()
    assert len(fetched) == 2 * once


def test_a_chunk_that_has_left_memory_is_read_again_without_its_neighbours(folder):
    table = Store.open(folder).table("t")
    table.scan([7], columns=["item"], last=100)
    evict(folder)
    assert 0 < read_bytes(lambda: table.scan([7], columns=["item"], last=100)) < 64 * 1024


def test_a_scan_that_was_read_ahead_finds_all_in_memory(folder):
    table = Store.open(folder).table("t")
    joiner = JoinedDataset(table, ROWS, last=1500)._joiner
    joiner.join(np.arange(10), [0, 10])
    evict(folder)
    ahead = read_bytes(lambda: joiner.read_ahead(np.arange(10, 110)))
    index = read_bytes(lambda: joiner.join(np.arange(10, 110), [0, 100]))  # the SST file's
    assert ahead > 100 * 8000 and index < ahead / 20


@pytest.mark.parametrize("shuffle", [False, True, "blocks"])
def test_a_cold_epoch_is_read_ahead_and_a_warm_one_is_not(folder, shuffle, monkeypatch):
    table = Store.open(folder).table("t")
    dataset = JoinedDataset(table, ROWS, last=2000, batch_size=20, shuffle=shuffle)
    real, advised = dataset._joiner.read_ahead, []
    monkeypatch.setattr(dataset._joiner, "read_ahead", lambda r: advised.extend(r) or real(r))
    list(dataset)
    advised.clear()
    warm = [batch.history["item"] for batch in dataset]
    assert not advised
    evict(folder)
    assert all(a.equal(b.history["item"]) for a, b in zip(warm, dataset, strict=True))
    assert len(advised) == len(set(advised)) >= 800


def test_spans_fit_their_bytes_and_their_windows(monkeypatch):
    reads, spans, steps = iter(range(10**6)), [], range(1, 400, 2)
    monkeypatch.setattr(read_ahead, "disk_reads", lambda: next(reads))

    def advise(span):
        spans.append(span)
        return len(span) * read_ahead.SPAN_BYTES // 30

    with ThreadPoolExecutor(1) as thread:
        ahead = read_ahead.ReadAhead(steps, lambda step: step // 100, advise, thread)
        for first in range(0, len(steps), 4):
            ahead.reach(joined := steps[first : first + 4])
            assert not first or any(joined[-1] in span for span in spans)
    assert [step for span in spans for step in span] == list(steps[4:])
    assert all(span[0] // 100 == span[-1] // 100 for span in spans)
    assert max(map(len, spans)) == 30
