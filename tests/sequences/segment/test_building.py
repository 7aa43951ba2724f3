import json
import multiprocessing
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pyarrow as pa
import pytest

from histories import Twin, at, load_and_die, make_events
from mutoscope import MutoscopeError
from mutoscope.sequences import Store, compact, load_events
from mutoscope.sequences.ingest import spill
from mutoscope.sequences.manifest import MANIFEST, read_manifest
from mutoscope.sequences.scan import snapshot
from mutoscope.sequences.segment import builder
from mutoscope.sequences.segment.builder import Dictionaries, ingest
from mutoscope.sequences.segment.reader import Segment

USERS = ["ann", "007", "7"]


def agrees(twin, version=None):
    found = Store.open(twin.store).table(twin.table, version).scan(USERS).events()
    return found == [twin.history(user, version or -1) for user in USERS]


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_load_in_many_flushes_and_parts_is_the_same_table(tmp_path, monkeypatch):
    monkeypatch.setattr(spill, "BUFFER_VALUES", 1)
    monkeypatch.setattr(spill, "PART_VALUES", 3000)
    monkeypatch.setattr(snapshot, "PAGE_VALUES", 3000)
    monkeypatch.setattr(builder, "HELD_BYTES", 100)
    twin, users = Twin(tmp_path), [*USERS, *map(str, range(100, 130))]
    for number in range(2):
        twin.load(make_events(number, 5000, users, first_id=5000 * number))
        (meta,) = read_manifest(tmp_path / "t").segments
        assert len(meta.parts) > 5
        table = Store.open(tmp_path).table("t")
        assert table.scan(users).events() == [twin.history(user) for user in users]
    assert agrees(twin, 1) and len(table.vocabulary("id")) == 10_000


def test_daily_loads_stay_in_few_segments_and_a_rerun_replaces_its_day(tmp_path):
    twin = Twin(tmp_path)
    for day in range(30):
        twin.load(
            make_events(day, 30, times=(100 * day, 100 * day + 100), first_id=30 * day),
            f"day {day}",
        )
        assert Store.open(tmp_path).table("t").stats().segments <= 4
    twin.load(make_events(99, 20, times=(300, 400), first_id=9000), "day 3")
    assert agrees(twin) and agrees(twin, 30) and agrees(twin, 3)
    assert len(twin.versions[-1]) == 890


def test_compaction_leaves_the_old_segments_alone(tmp_path):
    twin = Twin(tmp_path)
    twin.load(make_events(0, 1000))
    (base,) = (tmp_path / "t").glob("segment-*")
    before = files(base)
    for number in range(1, 6):
        twin.load(make_events(number, 10, first_id=1000 * number))
    assert files(base) == before and agrees(twin)


def test_readers_carry_on_through_loads_and_compactions_and_write_nothing(tmp_path):
    twin, done = Twin(tmp_path), threading.Event()
    twin.load(make_events(0, 50))
    pinned = Store.open(tmp_path).table("t")
    first = pinned.scan(USERS).events()

    def read():
        seen = set()
        while not done.is_set():
            table = Store.open(tmp_path).table("t")
            assert table.scan(USERS).offsets[-1] == 50 * table.version
            seen.add(table.version)
        return seen

    with ThreadPoolExecutor() as pool:
        reading = pool.submit(read)
        try:
            loads = [pool.submit(Twin(tmp_path).load, make_events(n, 50)) for n in range(1, 9)]
            assert [load.result() for load in loads] == [None] * 8
            compact(tmp_path, "t")
        finally:
            done.set()
        assert len(reading.result()) > 1
    before = files(tmp_path)
    assert (
        pinned.scan(USERS).events() == first
        and Store.open(tmp_path).table("t").stats().events == 450
    )
    assert files(tmp_path) == before


def test_opening_a_table_touches_none_of_its_files(tmp_path):
    """Rewriting one with the same bytes would still look like damage to another reader."""

    def stamps():
        return {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*") if path.is_file()}

    (twin := Twin(tmp_path)).load(make_events(0, 50))
    for path in stamps():
        os.utime(path, ns=(0, 0))
    assert agrees(twin) and set(stamps().values()) == {0}


def test_a_load_killed_at_any_stage_is_all_or_nothing(tmp_path):
    twin, outcomes = Twin(tmp_path), set()
    twin.load(make_events(0, 40))
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["mutoscope.sequences", "numba.np.arraymath", "pytest"])
    for syncs in range(0, 200, 4):
        events = make_events(1, 40, first_id=1000)
        process = context.Process(target=load_and_die, args=(tmp_path, events, syncs))
        process.start()
        process.join()
        committed = Store.open(tmp_path).table("t").version > 1
        outcomes.add((process.exitcode, committed))
        if committed:
            twin.versions.append(twin.versions[-1] + [("p", event) for event in events])
        assert agrees(twin)
        if committed:
            break
    assert (-9, False) in outcomes and committed
    twin.load(make_events(2, 5), "p")
    named = {meta.name for meta in read_manifest(tmp_path / "t").segments}
    assert agrees(twin) and {path.name for path in (tmp_path / "t").iterdir()} == {
        *named,
        MANIFEST,
    }


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 1
    path.write_bytes(data)


def test_a_file_damaged_before_it_is_ingested_is_refused(tmp_path, monkeypatch):
    (twin := Twin(tmp_path)).load(make_events(0, 50))
    real = ingest
    monkeypatch.setattr(
        builder, "ingest", lambda built, to: (flip(min(built), 30), real(built, to))
    )
    with pytest.raises(MutoscopeError, match="damaged"):
        twin.load(make_events(1, 50))
    assert agrees(twin)


@pytest.mark.parametrize(
    "name", ["manifest.json", "keys", "spans", "marks", "starts", "words-2-0", "*.sst"]
)
def test_a_flipped_bit_is_an_error_and_never_a_wrong_history(tmp_path, name):
    (twin := Twin(tmp_path)).load(make_events(0, 2000))
    (path,) = tmp_path.rglob(name)
    flip(path, min(100, path.stat().st_size - 1))
    with pytest.raises(MutoscopeError, match="damaged"):
        agrees(twin)


def test_a_newer_format_is_refused_untouched(tmp_path):
    (twin := Twin(tmp_path)).load(make_events(0, 5))
    (tmp_path / "t" / MANIFEST).write_text(json.dumps({"format": 4, "else": []}))
    before = files(tmp_path)
    for use in (lambda: agrees(twin), lambda: twin.load(make_events(0, 5))):
        with pytest.raises(MutoscopeError, match="format 4"):
            use()
    assert files(tmp_path) == before


def test_two_texts_with_one_hash_are_never_merged(tmp_path):
    dictionaries = Dictionaries(tmp_path, strict=True)
    dictionaries.add("draft", pa.record_batch({"id": [1, 2, 1], "text": ["a", "b", "c"]}))
    dictionaries.use({"draft": np.array([1, 2])})
    (tmp_path / "out").mkdir()
    with pytest.raises(MutoscopeError, match="same 64-bit hash"):
        dictionaries.write(tmp_path / "out")


def test_a_scan_fetches_only_what_it_needs_and_each_chunk_once(tmp_path, monkeypatch):
    count = 80_000
    times = np.datetime64(at(0).replace(tzinfo=None)) + np.arange(count) * 10**6
    columns = {
        "item": np.arange(count),
        "kind": np.arange(count) % 2,
        "wide": np.arange(count) ** 3,
    }
    load_events(
        pa.table({"u": [1] * count, "t": times, **columns}), tmp_path, "t", user="u", time="t"
    )
    table, fetched, real = Store.open(tmp_path).table("t"), [], Segment.fetch

    def fetch(self, group, shape, chunks):
        fetched.append((group, chunks.tolist()))
        return real(self, group, shape, chunks)

    monkeypatch.setattr(Segment, "fetch", fetch)
    table.scan([1] * 50, before=times[40_100:40_150], last=200, columns=["t", "item"])
    assert fetched == [(0, [38, 39])]
    fetched.clear()
    again = table.scan([1], before=times[40_100], last=200, columns=["item"])
    assert fetched == [] and again["item"].tolist() == list(range(39_900, 40_100))
    table.scan([1], last=600, columns=["item"], where={"kind": 1})
    assert {group for group, _ in fetched} == {0, 2} and min(min(c) for _, c in fetched) >= 75
