"""What was acknowledged outlives a bus that loses its unsynced writes, or everything."""

import os
import shutil
import time
from collections import Counter
from contextlib import contextmanager, nullcontext, suppress
from datetime import timedelta

import pytest

from fleet import wait_for
from histories import CROWD, Twin, at, make_events
from hosted import OnBus, as_sent, of_shard
from mutoscope import JobError, MutoscopeError
from mutoscope.live.jetstream import Streams
from mutoscope.live.validation import check_events
from mutoscope.sequences import forget, retain, salvage
from mutoscope.sequences.scan.reader import FolderReader
from mutoscope.sequences.table import Table


@contextmanager
def unsynced(fleet):
    """The bus loses what it is given in here, and stays down."""
    files, synced = fleet.folder / "jetstream", fleet.folder / "synced"
    shutil.copytree(files, synced)
    yield
    fleet.nats.kill()
    fleet.nats.wait()
    shutil.rmtree(files)
    synced.rename(files)


def loaded(world):
    (twin := Twin(world.writable)).load(make_events(0, 300, CROWD))
    deliver(world, twin.sent(make_events(1, 5, CROWD, first_id=500)))
    return twin


def with_ids(events):
    return [event | {"event_id": str(event["id"])} for event in events]


def deliver(world, events):
    """As a client does."""

    def is_taken():
        with suppress(JobError):
            return world.send("t", with_ids(events)) is None

    wait_for(is_taken, 30)


def own_table(world, shard, replica):
    return Table(FolderReader(world.path(shard, replica), shard=(shard, world.shards)), "t")


def has_the_same_events(world, twin, shard, replica):
    """Events that were salvaged have a new order of arrival, so ties may differ."""
    users = of_shard(shard, world.shards)
    with suppress(MutoscopeError):
        found = own_table(world, shard, replica).scan(users).events()
        return all(
            Counter(map(str, own)) == Counter(map(str, twin.history(user)))
            for user, own in zip(users, found, strict=True)
        )


def test_a_batch_is_synced_before_it_is_acknowledged(fleet, monkeypatch):
    synced, real = {}, os.fsync

    def slowly(descriptor):
        found = os.fstat(descriptor)
        time.sleep(0.02)
        real(descriptor)
        synced[found.st_ino] = found.st_size

    with OnBus(fleet, shards=2, flush_events=10**6) as world:
        loaded(world)
        monkeypatch.setattr(os, "fsync", slowly)
        for number in range(5):
            deliver(world, make_events(number, 200, CROWD, first_id=1000 * (number + 1)))
            logs = [path.stat() for path in fleet.folder.glob("*/t/live-*/[0-9]*")]
            assert [synced.get(log.st_ino) for log in logs] == [log.st_size for log in logs]
        assert len(logs) == 2


@pytest.mark.parametrize("early", [0, 8, 30])
def test_events_and_tokens_outlive_a_power_cut_though_senders_beat_the_stores(fleet, early):
    with OnBus(fleet, shards=2) as world:
        twin, schema = loaded(world), world.store.table("t")._schema
        with unsynced(fleet):
            for number in range(8):
                deliver(world, twin.sent(make_events(number, 3, CROWD, first_id=1000 + 3 * number)))
            seen = world.store.table("t", version=1).scan(CROWD)
            token, events = seen.token, seen.events()
            world.stop(*world.services)
        fleet.start_nats()
        wait_for(lambda: world.link.nats.is_connected)
        waiting = [make_events(n, 2, CROWD, first_id=2000 + 2 * n) for n in range(early)]
        for each in waiting:  # they take the lost records' numbers
            batch = check_events(as_sent(with_ids(each)), schema)
            world.run(Streams(world.link).publish("t", schema.identity, batch))
        world.start((0, 0), (1, 0))
        for each in [*waiting, make_events(9, 20, CROWD, first_id=3000)]:
            deliver(world, twin.sent(each))
        wait_for(lambda: twin.agrees(world.store.table("t"), CROWD), 10)
        assert world.store.table("t", token=token).scan(CROWD).events() == events


def test_a_table_whose_listing_was_lost_is_not_called_absent_while_no_store_can_say(fleet):
    with OnBus(fleet) as world:
        with unsynced(fleet):
            loaded(world)
            world.stop((0, 0))
        fleet.start_nats()
        wait_for(lambda: world.link.nats.is_connected)
        world.publisher._tables.clear()
        with pytest.raises(JobError, match="No store answers") as caught:
            world.send("t", make_events(1, 1))
        assert caught.value.code == "overloaded"


def test_a_running_store_notices_that_its_stream_went_back(fleet):
    with OnBus(fleet) as world:
        twin = loaded(world)
        with unsynced(fleet):
            for number in range(3):
                deliver(world, twin.sent(make_events(number, 3, CROWD, first_id=1000 + 3 * number)))
        fleet.start_nats()
        for number in range(5):
            deliver(world, twin.sent(make_events(number, 3, CROWD, first_id=2000 + 3 * number)))
        wait_for(lambda: twin.agrees(world.store.table("t"), CROWD), 10)


@pytest.mark.parametrize("flush_events", [30, 10**6])
def test_replicas_that_each_acknowledged_alone_end_with_all_events_once(
    fleet, monkeypatch, flush_events
):
    monkeypatch.setattr(salvage, "BATCH_BYTES", 600)
    with OnBus(fleet, replicas=2, flush_events=flush_events) as world:
        twin = loaded(world)
        wait_for(lambda: has_the_same_events(world, twin, 0, 1))
        world.stop((0, 1))
        with unsynced(fleet):
            deliver(world, both := twin.sent(make_events(2, 40, CROWD, first_id=1000)))
            deliver(world, twin.sent(make_events(3, 40, CROWD, first_id=2000)))
            world.stop((0, 0))
        fleet.start_nats()
        world.start((0, 1))
        deliver(world, both)  # its sender never heard that it was taken
        deliver(world, alone := twin.sent(make_events(4, 40, CROWD, first_id=3000)))
        world.send("t", twin.sent(alone[:1] * 2))  # with no id, so each is an event of its own
        forget(world.writable, "t", ["007"])
        twin.versions[-1] = [pair for pair in twin.versions[-1] if pair[1]["user"] != "007"]
        world.start((0, 0))
        wait_for(lambda: all(has_the_same_events(world, twin, 0, n) for n in (0, 1)), 30)
        deliver(world, alone)
        deliver(world, twin.sent(make_events(5, 5, CROWD[2:], first_id=4000)))
        wait_for(lambda: all(has_the_same_events(world, twin, 0, n) for n in (0, 1)), 10)
        first, second = (own_table(world, 0, n).scan(CROWD) for n in (0, 1))
        assert (first.events(), first.token) == (second.events(), second.token)


@pytest.mark.parametrize("dropped_by", ["a span", "age", "length"])
@pytest.mark.parametrize("is_cut", [False, True])
def test_dropped_events_do_not_come_back_with_a_replica_that_was_away(fleet, dropped_by, is_cut):
    with OnBus(fleet, replicas=2) as world:
        twin = loaded(world)
        wait_for(lambda: has_the_same_events(world, twin, 0, 1))
        world.stop((0, 1))
        later, twin = make_events(2, 23, CROWD, first_id=1000), Twin(world.writable)
        later = [e | {"user": u, "time": at(10**9)} for e, u in zip(later, CROWD, strict=True)]
        limit = {"age": {"age": timedelta(days=1)}, "length": {"length": 1}}.get(dropped_by, {})
        with unsynced(fleet) if is_cut else nullcontext():
            twin.load(later, replace_from=None if limit else at(0))
            retain(world.writable, "t", versions=1, **limit)
        if is_cut:
            fleet.start_nats()
        deliver(world, twin.sent(make_events(3, 5, CROWD, first_id=2000)))
        world.start((0, 1))
        wait_for(lambda: all(has_the_same_events(world, twin, 0, n) for n in (0, 1)), 10)
        assert world.store.table("t").stats().oldest_version == 3


def test_a_load_that_one_shard_read_before_the_bus_lost_it_reaches_the_others(fleet, monkeypatch):
    real = Streams.read

    async def read(self, *arguments):
        entries = await real(self, *arguments)
        if self._link.address.startswith("store-1"):
            raise MutoscopeError("This shard is slow.")
        return entries

    with OnBus(fleet, shards=2) as world:
        twin, events = loaded(world), make_events(2, 100, CROWD, first_id=1000)
        with unsynced(fleet), monkeypatch.context() as slow:
            slow.setattr(Streams, "read", read)
            with pytest.raises(MutoscopeError, match="not every shard has taken it"):
                twin.load(events)
            assert [own_table(world, n, 0).version for n in (0, 1)] == [2, 1]
            world.stop(*world.services)
        fleet.start_nats()
        world.start((0, 0), (1, 0))
        twin.sent(events)
        wait_for(lambda: twin.agrees(world.store.table("t"), CROWD), 15)


def test_a_replica_keeps_a_load_that_the_others_lost_and_says_so(fleet):
    with OnBus(fleet, replicas=2) as world:
        twin = loaded(world)
        world.stop((0, 1))
        with unsynced(fleet):
            Twin(world.writable).load(make_events(2, 50, CROWD, first_id=1000))
            world.stop((0, 0))
        fleet.start_nats()
        world.start((0, 1))
        for number in (3, 4):
            twin.load(make_events(number, 50, CROWD, first_id=1000 * number))
        world.start((0, 0))
        assert "that the others lack" in world.services[0, 0]._replicator.status().troubles["t"]
        assert own_table(world, 0, 0).stats().events == 355
        wait_for(lambda: not (world.path(0) / "t" / "copy").exists())
        assert twin.agrees(world.store.table("t"), CROWD)
