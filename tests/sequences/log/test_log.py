"""Live events in a folder's log: repeats, torn writes and damage."""

import pyarrow as pa
import pytest

from histories import at, make_events
from mutoscope import MutoscopeError
from mutoscope.sequences import (
    Store,
    compact,
    create_table,
    load_events,
)
from mutoscope.sequences.log.writer import WINDOW_S, LogWriter


def test_a_repeat_is_dropped_within_the_window_through_flushes_and_restarts(world):
    create_table(world.writable, "t", user="u", time="t", types={"n": "integer"})

    def send(n, at_s, user="ann"):
        world.send("t", [{"u": user, "t": at(n), "n": n, "event_id": "same"}] * 2, at_s)

    send(1, 10 * WINDOW_S - 1)
    send(2, 10 * WINDOW_S, "bo")
    world.flush("t")
    world.restart()
    send(3, 11 * WINDOW_S - 1)
    send(4, 11 * WINDOW_S)
    assert world.store.table("t").scan(["ann", "bo"])["n"].tolist() == [1, 4, 2]


def test_a_log_that_is_cut_short_reads_and_one_that_is_damaged_is_an_error(world, twin):
    (log,) = world.writable.glob("t/live-*/1")
    whole = log.read_bytes()
    log.write_bytes(whole + whole[:100])
    world.restart()
    assert twin.agrees(world.store.table("t"))
    world.send("t", twin.sent(make_events(7, 9)))
    assert twin.agrees(world.store.table("t"))
    for place in (0, 5, 10, 100):
        log.write_bytes(whole[:place] + bytes([whole[place] ^ 64]) + whole[place + 1 :])
        store = Store.open(world.writable)
        with pytest.raises(MutoscopeError, match="damaged"):
            store.table("t")
        assert store.table("t", 1).scan(["7"]).events() == [twin.history("7", 1)]
    writer = LogWriter(world.writable / "t")
    assert (writer.cursor.serial, writer.damaged_to) == (1, 3)


@pytest.mark.parametrize("left", [bytes(300), b"\xff" * 300], ids=["zeros", "noise"])
@pytest.mark.parametrize("kept", [0, 10, 40])
def test_what_a_power_cut_leaves_of_a_write_is_no_damage(world, twin, kept, left):
    (log,) = world.writable.glob("t/live-*/1")
    whole = log.read_bytes()
    log.write_bytes(whole + whole[:kept] + left + bytes(len(whole)))
    world.restart()
    assert twin.agrees(world.store.table("t"))
    world.send("t", twin.sent(make_events(7, 9)))
    assert twin.agrees(world.store.table("t"))
    compact(world.writable, "t")
    assert twin.agrees(world.store.table("t"))


def test_a_load_may_widen_a_column_that_live_events_have_filled(world):
    create_table(world.writable, "t", user="u", time="t", types={"n": "integer"})
    world.send("t", [{"u": 1, "t": at(0), "n": 4}])
    old = world.store.table("t")
    load_events(pa.table({"u": [1], "t": [at(1)], "n": [0.5], "new": ["x"]}), world.writable, "t")
    world.send("t", [{"u": 1, "t": at(2), "n": 7, "new": "y"}])
    assert old.scan([1])["n"].tolist() == [4, 7] and old.scan([1])["n"].dtype == int
    assert world.store.table("t").scan([1])["n"].tolist() == [4, 0.5, 7]
