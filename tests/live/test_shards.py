"""Shards and replicas, hosted in the test's process, on a real nats-server."""

import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta

import pyarrow as pa
import pytest

from fleet import wait_for
from histories import CROWD, Twin, at, files_with, make_events
from hosted import OnBus, of_shard
from mutoscope import JobError, MutoscopeError
from mutoscope.live import publisher
from mutoscope.replication import replica
from mutoscope.sequences import Store, backup, compact, drop, forget, load_events, manifest, retain
from mutoscope.sequences.log import writer
from mutoscope.sequences.log.memtable import HELD_FILES
from mutoscope.sequences.remote.transfer import RemoteFiles
from mutoscope.sequences.scan.reader import FolderReader
from mutoscope.sequences.table import Table
from mutoscope.sequences.write_lock import write_lock
from mutoscope_store import flusher


def holds(world, twin, shard, replica):
    """Whether that replica's own folder has its share of the table."""
    try:
        folder = FolderReader(world.path(shard, replica), shard=(shard, world.shards))
        return twin.agrees(Table(folder, "t"), of_shard(shard, world.shards))
    except MutoscopeError:
        return False


def loaded(world):
    (twin := Twin(world.writable)).load(make_events(0, 3000, CROWD))
    return twin


def test_a_scan_fans_out_and_comes_back_in_the_order_asked(fleet):
    with OnBus(fleet, shards=3) as world:
        twin = loaded(world)
        table, users = world.store.table("t"), [*CROWD[::-1], "nobody", "ann", *CROWD[::2]]
        befores = [at(100 * n) for n in range(len(users))]
        assert twin.agrees(table, users)
        assert table.scan(users, before=befores, last=70, where={"action": "view"}).events() == [
            twin.history(user, before=before, last=70, where={"action": ["view"]})
            for user, before in zip(users, befores, strict=True)
        ]
        assert (
            table.scan([]).offsets.tolist() == [0]
            and table.scan(["x", "y", "z"]).events() == [[]] * 3
        )
        assert (table.stats().events, table.stats().segments) == (3000, 3)
        assert sorted(table.vocabulary("user").values) == sorted(CROWD)
        assert len(table.vocabulary("id")) == 3000 and world.store.tables() == ["t"]


def test_a_load_shows_on_all_shards_or_on_none(fleet, monkeypatch):
    with OnBus(fleet, shards=2) as world, ThreadPoolExecutor() as pool:
        twin, done = loaded(world), threading.Event()

        def read():
            while not done.is_set():
                table = world.store.table("t")
                assert table.scan(CROWD, columns=[]).offsets[-1] == 2900 + 100 * table.version

        reading = pool.submit(read)
        try:
            loads = [
                pool.submit(Twin(world.writable).load, make_events(n, 100, CROWD)) for n in (1, 2)
            ]
            assert [each.result() for each in loads] == [None] * 2
            real = RemoteFiles.copy_to

            def copy_to(self, folder):
                if world.path(1) in folder.parents:
                    raise OSError("No space left on device")
                real(self, folder)

            with (
                monkeypatch.context() as full,
                pytest.raises(MutoscopeError, match=r"Shard 1.*space"),
            ):
                full.setattr(RemoteFiles, "copy_to", copy_to)
                twin.load(make_events(3, 100, CROWD))
            assert world.store.table("t").version == 3
            twin.load(make_events(4, 100, CROWD))
        finally:
            done.set()
        reading.result()
        assert world.store.table("t").version == 4 and not list(fleet.folder.glob("*/t/staged-*"))


def test_with_a_shard_down_a_scan_names_it_and_only_its_users_events_are_refused(fleet):
    with OnBus(fleet, shards=2) as world, Store.connect(fleet.url, patience_s=0.2) as store:
        twin = loaded(world)
        world.stop((1, 0))
        with pytest.raises(JobError, match="No store of shard 1 of 2") as caught:
            world.send("t", make_events(1, 200, CROWD, first_id=4000))
        assert caught.value.code == "overloaded" and caught.value.retry_after_s
        world.send("t", twin.sent(make_events(1, 200, of_shard(0), first_id=5000)))
        wait_for(lambda: twin.agrees(store.table("t"), of_shard(0)), 5)
        for read in (lambda t: t.scan(CROWD), lambda t: t.scan(of_shard(1)[:1]), Table.stats):
            with pytest.raises(MutoscopeError, match="Shard 1 of 2: No store answers"):
                read(store.table("t"))
        world.start((1, 0))
        assert twin.agrees(store.table("t"), CROWD)


def test_a_replica_that_is_new_or_was_away_or_is_damaged_catches_up_by_itself(fleet):
    with OnBus(fleet, replicas=2) as world:
        twin = loaded(world)
        world.stop((0, 1))
        twin.load(make_events(1, 100, CROWD, first_id=5000), "missed")
        world.send("t", twin.sent(make_events(2, 20, CROWD, first_id=6000)))
        world.start((0, 1), (0, 2))
        assert holds(world, twin, 0, 1) and holds(world, twin, 0, 2)

        forget(world.path(0), "t", ["ann"])
        twin.versions[-1] = [pair for pair in twin.versions[-1] if pair[1]["user"] != "ann"]
        wait_for(lambda: holds(world, twin, 0, 1), 5)
        twin.store = world.path(0)
        twin.load(make_events(3, 10, CROWD[1:], first_id=7000))
        wait_for(lambda: holds(world, twin, 0, 1) and holds(world, twin, 0, 2), 10)

        world.stop((0, 0))
        (world.path(0) / "t" / "manifest.json").write_text("{")
        world.start((0, 0))
        assert holds(world, twin, 0, 0)


def test_a_replica_that_missed_a_load_is_not_ready_before_it_has_it(fleet, monkeypatch):
    real = flusher.flush_folder

    def slowly(folder):  # it is the flush that finds the load's files missing
        time.sleep(0.3)
        real(folder)

    with OnBus(fleet, replicas=2) as world:
        twin = loaded(world)
        world.stop((0, 1))
        twin.load(make_events(1, 100, CROWD, first_id=5000))
        world.send("t", twin.sent(make_events(2, 20, CROWD, first_id=6000)))
        monkeypatch.setattr(flusher, "flush_folder", slowly)
        world.start((0, 1))
        assert holds(world, twin, 0, 1)


def test_a_replica_that_could_not_take_a_first_load_copies_it(fleet, monkeypatch):
    real = RemoteFiles.copy_to

    def copy_to(self, folder):
        if folder.name.startswith("staged") and world.path(0, 1) in folder.parents:
            raise OSError("No space left on device")
        real(self, folder)

    monkeypatch.setattr(RemoteFiles, "copy_to", copy_to)
    with OnBus(fleet, shards=2, replicas=2) as world:
        twin = loaded(world)
        wait_for(lambda: holds(world, twin, 0, 1), 10)


def test_a_store_that_has_missed_events_for_good_says_so_and_gives_no_short_history(fleet):
    with OnBus(fleet) as world, Store.connect(fleet.url, patience_s=0.2) as store:
        loaded(world)
        shutil.copytree(world.path(0), old := fleet.folder / "old")
        world.send("t", make_events(1, 5))
        forget(world.writable, "t", ["zelda"])
        compact(world.writable, "t")
        world.stop((0, 0))
        shutil.rmtree(world.path(0))
        old.rename(world.path(0))
        world.start((0, 0))
        with pytest.raises(MutoscopeError, match="stream now begins at"):
            store.table("t")


def test_senders_are_refused_when_the_stream_is_full_and_nothing_acknowledged_is_lost(fleet):
    with OnBus(fleet, shards=2, backlog_bytes=200_000, flush_events=500) as world:
        twin, users = loaded(world), of_shard(0)
        world.stop((1, 0))
        with pytest.raises(JobError) as caught:
            for number in range(1000):
                world.send(
                    "t", events := make_events(number, 100, users, first_id=10_000 + 100 * number)
                )
                twin.sent(events)
        assert caught.value.code == "overloaded" and caught.value.retry_after_s and number > 20
        assert "MB behind" in caught.value.message
        world.start((1, 0))
        wait_for(lambda: twin.agrees(world.store.table("t"), CROWD), 10)

        def is_taken():
            try:
                return world.send("t", events) is None
            except JobError:
                return False

        wait_for(is_taken, 5)


def test_events_are_taken_and_seen_however_long_a_compaction_holds_the_table(fleet, monkeypatch):
    monkeypatch.setattr(writer, "FILE_BYTES", 5000)
    with OnBus(fleet, flush_events=30) as world:
        twin = loaded(world)
        with write_lock(world.path(0) / "t"):
            for number in range(30):
                events = make_events(number, 100, CROWD, first_id=10_000 + 100 * number)
                world.send("t", twin.sent(events))
            wait_for(lambda: twin.agrees(world.store.table("t"), CROWD), 5)
            segments = FolderReader(world.path(0)).state("t").memtable
            assert len(segments) > 20
            assert sum(bool(each.batches) for each in segments) <= HELD_FILES + 1
        wait_for(lambda: not FolderReader(world.path(0)).state("t").memtable, 20)
        assert twin.agrees(world.store.table("t"), CROWD)


def test_a_dropped_table_stays_so_for_a_replica_that_was_away_and_its_name_is_free(fleet):
    with OnBus(fleet, shards=2, replicas=2) as world:
        loaded(world)
        forget(world.writable, "t", ["ann"])
        world.stop((0, 1))
        drop(world.writable, "t")
        world.start((0, 1))
        assert world.store.tables() == [] and not list(fleet.folder.glob("*/t/segment-*"))
        for call in (
            lambda: world.send("t", make_events(1, 1)),
            lambda: drop(world.writable, "t"),
            lambda: backup(world.writable, "t", fleet.folder / "backup"),
        ):
            with pytest.raises(MutoscopeError, match="no table 't'"):
                call()
        twin = loaded(world)
        world.send("t", twin.sent(make_events(1, 20, CROWD, first_id=5000)))
        table = world.store.table("t")
        wait_for(lambda: twin.agrees(table, CROWD[1:]), 5)
        assert (table.version, table.scan(["ann"]).events()) == (1, [[]])


def test_an_unrelated_table_of_the_same_name_replaces_no_other(fleet):
    twins = [Twin(fleet.folder / f"0-of-1.{replica}") for replica in range(2)]
    for seed, twin in enumerate(twins):
        twin.load(make_events(seed, 100, CROWD))
    with OnBus(fleet, replicas=2) as world:
        wait_for(lambda: "made apart" in world.services[0, 0].status().store.troubles.get("t", ""))
        assert holds(world, twins[0], 0, 0) and holds(world, twins[1], 0, 1)
        wait_for(lambda: twins[1].agrees(world.store.table("t"), CROWD))
        world.stop((0, 0))
        shutil.rmtree(world.path(0, 0) / "t")
        world.start((0, 0))
        wait_for(lambda: holds(world, twins[1], 0, 0))


def test_a_batch_that_follows_the_stores_death_is_not_taken(fleet, monkeypatch):
    monkeypatch.setattr(publisher, "TRUST_S", 60)
    with OnBus(fleet) as world:
        twin = loaded(world)
        world.send("t", twin.sent(make_events(1, 5, first_id=5000)))
        world.stop((0, 0))
        with pytest.raises(JobError, match="no event was taken"):
            world.send("t", events := make_events(2, 5, first_id=6000))
        world.start((0, 0))
        world.send("t", twin.sent(events))
        wait_for(lambda: twin.agrees(world.store.table("t")), 5)


def test_a_bus_that_has_lost_its_streams_takes_events_again(fleet):
    with OnBus(fleet) as world:
        twin = loaded(world)
        world.send("t", twin.sent(make_events(1, 9, first_id=5000)))
        wait_for(lambda: twin.agrees(world.store.table("t")), 5)
        seen = world.store.table("t").scan(CROWD)
        fleet.nats.kill()
        fleet.nats.wait()
        shutil.rmtree(fleet.folder / "jetstream")
        fleet.start_nats()
        wait_for(lambda: files_with(fleet.folder / "jetstream", "KV.mutoscope-tables.t"), 10)
        world.send("t", twin.sent(make_events(2, 9, first_id=6000)))
        wait_for(lambda: twin.agrees(world.store.table("t")), 5)
        assert world.store.table("t", token=seen.token).scan(CROWD).events() == seen.events()


def test_a_store_flushes_its_log_and_applies_its_retention_by_itself(fleet, monkeypatch):
    monkeypatch.setattr(replica, "SOONEST_TRIM_S", 0.5)
    monkeypatch.setattr(manifest, "TRIM_EVERY_S", 0.5)
    with OnBus(fleet, shards=2) as world:
        load_events(pa.table({"u": [1], "t": [at(0)]}), world.writable, "t", user="u", time="t")
        retain(world.writable, "t", length=3, tokens=timedelta(0))
        world.send("t", [{"u": n % 10, "t": at(n)} for n in range(200)])
        wait_for(lambda: world.store.table("t").scan(range(10)).offsets[-1] == 30, 10)
