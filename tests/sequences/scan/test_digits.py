"""A user that is an integer is found by every other name and id that it has."""

import numpy as np
import pyarrow as pa
import pytest
import torch

from histories import at
from hosted import InFolder, OnBus
from mutoscope import MutoscopeError
from mutoscope.join import JoinedDataset
from mutoscope.sequences import Store, forget, load_events

ASINS = ["B00004", "1234567890", "0439023483", "7", "1234567890123456789", "404"]


def add(store, name, key, users, **options):
    events = pa.table({key: users, "time": [at(0)] * len(users), "n": range(len(users))})
    load_events(events, store, name, user=key, time="time", **options)


def history_of_asins(folder, store, name):
    clicks = pa.table({"user": [1] * len(ASINS), "time": [at(0)] * len(ASINS), "asin": ASINS})
    load_events(clicks, folder, name, user="user", time="time")
    return store.table(name).scan([1])


def test_a_historys_text_ids_find_their_items(store, served, new_twin):
    history = history_of_asins(served.store, store, new_twin().table)
    add(served.store, name := new_twin().table, "asin", ASINS[:-1])
    items, ids = store.table(name), history["asin"]
    for asked in (ids, torch.from_numpy(ids), ids.tolist(), history.text("asin")):
        found = items.scan(asked)
        assert found["n"].tolist() == [0, 1, 2, 3, 4] and found.offsets[-2:].tolist() == [5, 5]
    assert items.text("asin", ids[:-1]).tolist() == ASINS[:-1]
    vocabulary = items.vocabulary("asin")
    assert vocabulary[vocabulary.indices(ids[:-1])].tolist() == ASINS[:-1]
    (batch,) = JoinedDataset(items, pa.table({"asin": ids, "time": [at(1)] * len(ids)}))
    assert batch.history["n"].tolist() == [0, 1, 2, 3, 4]


def test_they_find_an_item_that_came_live_and_none_that_is_forgotten(tmp_path):
    add(tmp_path, "items", "asin", ["7"])
    ids = history_of_asins(tmp_path, store := Store.open(tmp_path), "clicks")["asin"]
    items = store.table("items")
    assert np.diff(items.scan(ids).offsets).tolist() == [0, 0, 0, 1, 0, 0]
    InFolder(tmp_path).send("items", [{"asin": "404", "time": at(0)}])
    forget(tmp_path, "items", ids[3:4])
    assert np.diff(items.scan(ids).offsets).tolist() == [0, 0, 0, 0, 0, 1]
    assert items.text("asin", ids[3:4]) != ["7"]


def test_a_table_that_holds_or_forgot_17_point_0_keeps_to_that_name(tmp_path):
    add(tmp_path, "t", "user", ["17.0", "18.0"], types={"user": "text"})
    forget(tmp_path, "t", ["18.0"])
    add(tmp_path, "t", "user", ["17.0", "18.0", "19.0"])
    table = Store.open(tmp_path).table("t")
    assert np.diff(table.scan(["17.0", "18.0", 18, "19.0", 19]).offsets).tolist() == [2, 0, 0, 1, 1]
    (batch,) = JoinedDataset(table, pa.table({"user": ["17.0", "19.0"], "time": [at(1)] * 2}))
    assert batch.history.lengths.tolist() == [2, 1]
    forget(tmp_path, "t", ["19.0"])
    assert table.scan([19]).offsets.tolist() == [0, 0]


def test_a_row_with_a_negative_position_is_refused(tmp_path):
    add(tmp_path, "t", "user", [1])
    rows = pa.table({"user": [1] * 5000, "at": [0] * 4999 + [-1]})
    with pytest.raises(MutoscopeError, match="from 0"):
        JoinedDataset(Store.open(tmp_path).table("t"), rows, position="at")


def test_text_ids_and_held_names_are_found_on_any_shard(fleet):
    with OnBus(fleet, shards=3) as world:
        history = history_of_asins(world.writable, world.store, "clicks")
        add(world.writable, "items", "asin", [*ASINS[:-1], "17.0"], types={"asin": "text"})
        add(world.writable, "items", "asin", ["17.0", "18.0"])
        items = world.store.table("items")
        assert items.scan(history["asin"])["n"].tolist() == [0, 1, 2, 3, 4]
        assert np.diff(items.scan(["17.0", 17, "18.0", 18]).offsets).tolist() == [2, 0, 1, 1]
