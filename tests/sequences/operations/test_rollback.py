"""Drops and rollbacks. test_versions.py tries them in every order."""

import json
from datetime import timedelta

import pyarrow as pa
import pytest

from fleet import command, wait_for
from histories import USERS, Twin, at, files_with, make_events
from hosted import InFolder, OnBus
from mutoscope import MutoscopeError
from mutoscope.sequences import (
    Store,
    backup,
    compact,
    create_table,
    drop,
    forget,
    load_events,
    restore,
    retain,
    rollback,
)
from mutoscope.sequences.manifest import names_with_dropped, read_manifest
from mutoscope.sequences.operations.reshard import reshard


@pytest.fixture
def world(tmp_path):
    (tmp_path / "store").mkdir()
    return InFolder(tmp_path / "store")


def put(world, second, types=None, /, **values):
    events = pa.Table.from_pylist([{"user": "ann", "time": at(second), **values}])
    return load_events(events, world.writable, "t", user="user", time="time", types=types or {})


def column(table, name, **options):
    return [event[name] for event in table.scan(["ann"], **options).events()[0]]


def test_a_dropped_table_leaves_only_who_was_forgotten(world, tmp_path):
    (twin := Twin(world.writable)).load(events := make_events(0, 100))
    world.send("t", make_events(1, 10))
    backup(world.writable, "t", tmp_path / "saved")
    forget(world.writable, "t", ["ann"])
    old = world.store.table("t")
    assert drop(world.writable, "t").version is None
    assert "t" not in world.store.tables() and "t" in names_with_dropped(world.writable)
    assert files_with(world.writable, "view", "action") == []
    for use in (
        lambda: old.scan(USERS),
        lambda: world.store.table("t"),
        lambda: drop(world.writable, "t"),
        lambda: rollback(world.writable, "t", 1),
        lambda: compact(world.writable, "t"),
        lambda: backup(world.writable, "t", tmp_path / "other"),
    ):
        with pytest.raises(MutoscopeError, match="no table 't'"):
            use()

    moved = tmp_path / "moved"
    assert "t" not in reshard([[world.writable]], [moved])
    restore(moved, "t", tmp_path / "saved")
    assert Store.open(moved).table("t").scan(["ann"]).events() == [[]]
    (twin := Twin(world.writable)).load(events)
    table = world.store.table("t")
    assert table.version == 1 and table.scan(["ann"]).events() == [[]]
    assert twin.agrees(table, USERS[1:])


def test_a_replica_that_was_down_does_not_bring_a_dropped_table_back(fleet):
    with OnBus(fleet, replicas=2) as world:
        Twin(world.writable).load(make_events(0, 100))
        world.stop((0, 1))
        drop(world.writable, "t")
        world.start((0, 1))
        wait_for(lambda: not files_with(world.path(0, 1), "view"))
        world.stop((0, 0))
        assert world.store.tables() == []
        with pytest.raises(MutoscopeError, match="no table 't'"):
            world.store.table("t")


def test_a_damaged_table_can_be_dropped(world):
    put(world, 0)
    (world.writable / "t" / "manifest.json").write_text("{")
    drop(world.writable, "t")
    assert world.store.tables() == []


@pytest.mark.parametrize("name", ["first", "second"])
def test_a_dropped_column_is_erased_once_no_version_has_it(world, name):
    put(world, 0, first="first secret", second="second secret")
    drop(world.writable, "t", column=name)
    compact(world.writable, "t")
    assert column(world.store.table("t", 1), name) == [f"{name} secret"]
    retain(world.writable, "t", versions=1)
    compact(world.writable, "t")
    assert files_with(world.writable, f"{name} secret") == []
    put(world, 1, first="a", second="b")
    table = world.store.table("t")
    assert column(table, name)[0] is None and table.vocabulary(name).holes.tolist() == [True, False]
    assert len(files_with(world.writable, "secret")) == 1


def test_a_token_reads_the_column_that_it_saw(world):
    put(world, 0, item="old")
    tokens = [world.store.table("t").token]
    drop(world.writable, "t", column="item")
    put(world, 1, item="new")
    tokens.append((table := world.store.table("t")).token)
    history = table.scan(["ann"] * 2, token=tokens, where={"item": ["old", "new"]}, position=[1, 2])
    assert history.text("item").tolist() == ["old", "new"] and list(history.offsets) == [0, 1, 2]


def test_integers_widen_to_their_spellings_and_back(world):
    put(world, 0, item=-7, tags=[2**62, 5])
    before = world.store.table("t")
    put(world, 1, {"item": "text", "tags": "list of text"}, item="B07", tags=["x"])
    world.send("t", [{"user": "ann", "time": at(n), "item": v} for n, v in ((2, "12"), (3, "C"))])
    table = world.store.table("t")
    assert column(table, "item") == ["-7", "B07", "12", "C"]
    assert column(table, "tags", where={"item": "-7"}) == [[str(2**62), "5"]]
    assert column(table, "item", token=world.store.table("t", 1).token) == ["-7"]
    assert column(before, "item") == [-7, 12, None]
    rollback(world.writable, "t", 1)
    assert column(world.store.table("t"), "item") == [-7, 12, None]
    with pytest.raises(MutoscopeError, match="the column item was text"):
        world.store.table("t").scan(["ann"], token=table.token)
    rollback(world.writable, "t", 2)
    assert column(world.store.table("t"), "item") == ["-7", "B07", "12", "C"]


def test_a_widening_to_floats_that_is_undone_rounds_no_later_integer(world):
    put(world, 0, n=1), put(world, 1, n=0.5)
    rollback(world.writable, "t", 1)
    put(world, 2, n=2**60 + 1)
    assert column(world.store.table("t"), "n") == [1, 2**60 + 1]


def test_an_empty_column_that_a_bad_load_settled_can_be_settled_again(world):
    put(world, 0, n=None), put(world, 1, n=["oops"])
    rollback(world.writable, "t", 1)
    put(world, 2, n=5)
    assert column(world.store.table("t"), "n") == [None, 5]
    assert column(world.store.table("t", 2), "n") == [None, ["oops"]]


def test_what_cannot_be_undone_is_refused_and_makes_no_version(world):
    put(world, 0, n=1), put(world, 1, n=2)
    retain(world.writable, "t", versions=2)
    for options, cause in [
        ({"column": "TIME"}, "must stay"),
        ({"column": "user"}, "must stay"),
        ({"column": ""}, "no column"),
        ({"partition": ""}, "no partition"),
        ({"partition": "p", "column": "n"}, "not both"),
    ]:
        with pytest.raises(MutoscopeError, match=cause):
            drop(world.writable, "t", **options)
    for to, cause in {1: "retention has dropped", 4: "2 to 3", 0: "no 0", "2": "number"}.items():
        with pytest.raises(MutoscopeError, match=cause):
            rollback(world.writable, "t", to)
    assert world.store.table("t").version == 3


def test_a_rollback_past_a_trim_brings_its_events_back_and_says_that_it_will_come_again(world):
    put(world, 0, n=1), put(world, 1, n=2)
    retain(world.writable, "t", length=1, tokens=timedelta(days=1))
    (warning,) = rollback(world.writable, "t", 2).warnings
    assert column(world.store.table("t"), "n") == [1, 2] and "events retain" in warning


def test_a_table_that_exists_needs_no_user_or_time_to_say_what_it_is_keyed_by(world):
    put(world, 0, n=1)
    where = ["--store", world.writable, "--table", "t"]
    assert command("events", "create", *where, "--keyed-by", "item").returncode == 0
    rollback(world.writable, "t", 1)
    assert read_manifest(world.writable / "t").keyed_by == "item"
    with pytest.raises(MutoscopeError, match="needs --user and --time"):
        create_table(world.writable, "other", keyed_by="item")


def test_the_commands_drop_and_roll_back(world):
    def run(*arguments):
        done = command("events", *arguments, "--store", world.writable, "--table", "t")
        assert done.returncode == 0, done.stderr
        return done.stdout

    (twin := Twin(world.writable)).load(make_events(0, 50), "monday")
    assert run("drop", "--partition", "monday") == "Dropped 50 events, as version 2 of t.\n"
    assert json.loads(run("drop", "--column", "price", "--json"))["version"] == 3
    assert run("rollback", "--to", 1) == "Rolled t back to version 1, as version 4.\n"
    assert twin.agrees(table := world.store.table("t")) and table.stats().partitions == ["monday"]
    assert run("drop") == "Dropped the table t.\n"
