"""Whom a forget reaches, in a folder: people and no items, now and in later tables."""

import json
import shlex
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fleet import command
from histories import at, files_with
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
)
from mutoscope.sequences.manifest import read_manifest, write_manifest
from mutoscope.sequences.operations.people import plain_meaning
from mutoscope.sequences.operations.reshard import reshard


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "store").mkdir()
    return folder


def load(folder, table, keys=(1, 2), column="key", **options):
    events = {column: keys, "time": [at(0)] * len(keys), "note": [f"{table} of {k}" for k in keys]}
    return load_events(pa.table(events), folder, table, user=column, time="time", **options)


def load_as_format_2_did(folder, table, column):
    """It recorded no key."""
    load(folder, table, column=column, keyed_by="item")
    (manifest := read_manifest(folder / table)).versions[0].keyed_by = None
    write_manifest(folder / table, manifest)


def held(folder):
    store = Store.open(folder)
    return {name: sorted(store.table(name).users().tolist()) for name in store.tables()}


def test_forgetting_user_1_leaves_item_1_unless_its_table_is_named(folder):
    load(folder, "clicks")
    load(folder, "items", keyed_by="item")
    assert forget(folder, None, [1]) == []
    load(folder, "items", [1, 3])
    load(folder, "more", keyed_by="item")
    assert held(folder) == {"clicks": [2], "items": [1, 2, 3], "more": [1, 2]}
    forget(folder, "items", [2])
    load(folder, "later")
    assert held(folder) == {"clicks": [2], "items": [1, 3], "later": [2], "more": [1, 2]}


@pytest.mark.parametrize(
    ("meaning", "columns"),
    [
        ("person", "user,userId,USER_ID,userid,User ID,uid,reviewerID,customer_no,anon_user_ids"),
        ("item", "item,item_id,movieId,asin,parent_asin,SKU,productid"),
        (None, "id,key,u,account,user_item_id,item_owner,user_group_id,useragent,kunde,名"),
    ],
)
def test_only_a_plain_name_says_what_a_key_is(meaning, columns):
    assert {c: plain_meaning(c) for c in columns.split(",")} == dict.fromkeys(
        columns.split(","), meaning
    )


def test_a_table_that_might_be_either_is_left_and_named_and_the_others_are_done(folder):
    for table, column in {"a": "id", "clicks": "userId", "items": "asin"}.items():
        load_as_format_2_did(folder, table, column)
    done = command("events", "forget", 1, "--store", folder, "--json")
    assert done.returncode == 1 and json.loads(done.stdout)["tables"] == ["clicks"]
    assert f"events create --store {folder} --table a --keyed-by person" in done.stderr
    assert held(folder) == {"a": [1, 2], "clicks": [2], "items": [1, 2]}
    assert "may still be in a" in command("events", "compact", "--store", folder).stderr
    with pytest.raises(MutoscopeError, match="--keyed-by"):
        forget(folder, None, [1])

    create_table(folder, "a", user="id", time="time", types={}, keyed_by="person")
    assert held(folder)["a"] == [2] and forget(folder, None, [2]) == []


def test_an_unknown_user_is_not_found_and_is_kept_out_of_tables_that_come_later(folder, tmp_path):
    done = command("events", "forget", "zelda", 1, "--store", folder)
    assert done.returncode == 0 and done.stdout.startswith("None was found: zelda, 1.")
    assert Store.open(folder).tables() == []
    reshard([[folder]], shards := [tmp_path / "0", tmp_path / "1"])
    reshard([[each] for each in shards], [folder := tmp_path / "whole"])

    assert load(folder, "clicks", ["zelda", "1", "2"]).events == 1
    create_table(folder, "live", user="u", time="t", types={})
    InFolder(folder).send("live", [{"u": user, "t": at(0)} for user in ("zelda", 1, 3)])
    assert held(folder) == {"clicks": [2], "live": [3]} and files_with(folder, "zelda") == []
    done = command("events", "forget", 2, 3, 4, "--store", folder, "--json")
    assert json.loads(done.stdout) == {
        "table": None, "forgotten": 2, "not_found": ["4"], "tables": ["clicks", "live"],
    }  # fmt: skip


def test_a_user_whom_only_an_old_version_has_is_found_and_erased(folder):
    load(folder, "clicks", [1], partition="day")
    load(folder, "clicks", [2], partition="day")
    load(folder, "views")
    assert forget(folder, "clicks", iter([1, 5])) == ["No events were found for 5."]
    said = command("events", "forget", 1, "--store", folder).stdout
    assert len(files_with(folder, "of 1")) == 2
    assert command(*shlex.split(said.split("`")[1])[1:]).returncode == 0
    assert files_with(folder, "of 1") == []


@pytest.mark.parametrize("deed", ["first load", "load", "compaction"])
def test_a_forget_waits_for_no_writer_and_holds_for_what_that_writes(folder, deed):
    is_at_it, may_end = threading.Event(), threading.Event()

    def pause(stage, _):
        if stage in ("build", "compact"):
            is_at_it.set()
            assert may_end.wait(60)

    if deed != "first load":
        load(folder, "t", [1, 2, 2, 2, 2])
        load(folder, "t", [1])
    with ThreadPoolExecutor() as pool:
        writing = pool.submit(
            compact if deed == "compaction" else load, folder, "t", progress=pause
        )
        assert is_at_it.wait(60)
        forget(folder, None, [1])
        assert not writing.done()
        may_end.set()
        writing.result()
    assert held(folder) == {"t": [2]}
    compact(folder, "t")
    assert files_with(folder, "of 1") == []


def test_a_restore_heeds_the_store_that_it_comes_to(folder, tmp_path):
    load(other := tmp_path / "other", "clicks")
    load(other, "items", keyed_by="item")
    load_as_format_2_did(other, "either", "id")
    forget(folder, None, [1])
    for name in ("clicks", "items", "either"):
        backup(other, name, tmp_path / name)
    for name in ("clicks", "items"):
        restore(folder, name, tmp_path / name)
    with pytest.raises(MutoscopeError, match="--keyed-by"):
        restore(folder, "either", tmp_path / "either")
    restore(folder, "either", tmp_path / "either", keyed_by="item")
    restore(folder, "either", tmp_path / "either", replace=True)
    assert held(folder) == {"clicks": [2], "either": [1, 2], "items": [1, 2]}


@pytest.mark.parametrize("is_served", [False, True])
def test_a_forget_reaches_the_backups_of_dropped_tables_of_people(request, tmp_path, is_served):
    with ExitStack() as stack:
        store = tmp_path / "store"
        if is_served:
            store = stack.enter_context(OnBus(request.getfixturevalue("fleet"))).writable
        for name, key in {"clicks": "person", "items": "item"}.items():
            load(store, name, keyed_by=key)
            backup(store, name, tmp_path / name)
            drop(store, name)
        forget(store, None, [1])
    for name in ("clicks", "items"):
        restore(tmp_path / "new", name, tmp_path / name)
    assert held(tmp_path / "new") == {"clicks": [2], "items": [1, 2]}


def test_a_damaged_table_keeps_no_other_from_forgetting(folder):
    for name in "abc":
        load(folder, name)
    whole = (manifest := folder / "a" / "manifest.json").read_bytes()
    manifest.write_text("{")
    (keys := next(folder.glob("b/segment-*/keys"))).rename(aside := folder / "aside")
    with pytest.raises(MutoscopeError, match=r"Nobody was forgotten in a\. .* damaged"):
        forget(folder, None, [1])
    manifest.write_bytes(whole)
    aside.rename(keys)
    assert held(folder) == {"a": [1, 2], "b": [2], "c": [2]}


def test_a_mistyped_folder_and_one_shards_folder_are_refused(folder, tmp_path):
    with pytest.raises(MutoscopeError, match="no store"):
        forget(tmp_path / "stroe", None, [1])
    load(folder, "t")
    reshard([[folder]], shards := [tmp_path / "0", tmp_path / "1"])
    with pytest.raises(MutoscopeError, match="shard 0 of 2"):
        forget(shards[0], None, [1])
    assert [path.name for path in shards[0].iterdir()] == ["t"]


@given(
    st.lists(
        st.tuples(
            st.sampled_from(["load", "load", "forget", "forget everywhere"]),
            st.sampled_from(["clicks", "views", "items"]),
            st.sets(st.integers(1, 4), min_size=1, max_size=3),
        ),
        max_size=6,
    )
)
@settings(max_examples=25)
def test_loads_and_forgets_in_any_order_leave_what_sets_would(tmp_path_factory, steps):
    folder, tables = tmp_path_factory.mktemp("store"), {}
    gone = {"clicks": set(), "views": set(), "items": set()}
    for deed, table, keys in steps:
        if deed == "load":
            key = "item" if table == "items" else None
            load(folder, table, sorted(keys), keyed_by=key, allow_repeats=True)
            tables[table] = tables.get(table, set()) | keys
        elif deed == "forget everywhere" or table in tables:
            names = [table] if deed == "forget" else ["clicks", "views"]
            unknown = keys.difference(*(tables.get(name, set()) - gone[name] for name in names))
            assert len(forget(folder, table if deed == "forget" else None, keys)) == len(unknown)
            for name in names:
                gone[name] |= keys
    assert held(folder) == {name: sorted(keys - gone[name]) for name, keys in tables.items()}


def test_an_unknown_kind_of_key_is_refused_before_anything_is_written(folder):
    events = pa.table({"user": [1], "time": [at(1)]})
    with pytest.raises(MutoscopeError, match="'person' or 'item'"):
        load_events(events, folder, "t", user="user", time="time", keyed_by="user")
    assert not list(folder.iterdir())
