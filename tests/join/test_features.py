"""Several tables in one dataset, and items as they stood at the time."""

from datetime import timedelta
from itertools import pairwise

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from histories import at
from hosted import OnBus
from mutoscope import MutoscopeError
from mutoscope.join import JoinedDataset
from mutoscope.sequences import Store, Table, forget, load_events

ITEMS, USERS = ["hat", "12", "007", "1234567890123", "unknown"], ["ann", "7", "bo"]
HORIZON = timedelta(seconds=5)


def make_frame(seed, count, **choices):
    rng = np.random.default_rng(seed)
    columns = {name: rng.choice(values, count) for name, values in choices.items()}
    times = [at(n) for n in rng.integers(30, size=count)]
    return pd.DataFrame(columns | {"time": times, "id": 1000 * seed + np.arange(count)})


CLICKS, SEARCHES = (make_frame(seed, 60, user=USERS, item=ITEMS) for seed in (1, 2))
PRICES = make_frame(3, 20, item=ITEMS[:-1]).assign(tags=[[n] * (n % 3) for n in range(20)])
BRANDS = pd.DataFrame({"item": ITEMS[:3], "brand": [5, 6, 7]})


def load(store):
    for name, frame in {"views": CLICKS, "searches": SEARCHES, "prices": PRICES}.items():
        key = "user" if "user" in frame else "item"
        load_events(pa.table(frame), store, name, user=key, time="time")
    load_events(pa.table(BRANDS), store, "brands", user="item", static=True)


@pytest.fixture(scope="module")
def loaded(served):
    load(served.store)


def price(item, time):
    """The id and tags of the last change before that time."""
    found = PRICES[(PRICES["item"] == item) & (PRICES.time < time)].sort_values(
        "time", kind="stable"
    )
    return (found.id.iloc[-1], found.tags.iloc[-1]) if len(found) else None


def priced(events, row_time):
    pairs = events.sort_values("time", kind="stable").itertuples()
    return [(each.id, price(each.item, min(each.time, row_time))) for each in pairs]


def found_in(part):
    tags = [part["item.tags"][a:b].tolist() for a, b in pairwise(part.item_offsets["item.tags"])]
    cells = zip(
        part["id"].tolist(), part["item.id"].tolist(), tags, part.missing["item.id"], strict=True
    )
    events = [(own, None if is_missing else (id, tags)) for own, id, tags, is_missing in cells]
    return [events[start:end] for start, end in pairwise(part.offsets)]


def check(store, seed, **options):
    rows = make_frame(seed, 9, user=[*USERS, "nobody"], item=ITEMS).assign(request=range(9))
    rows = pd.concat([rows, rows.assign(item="hat", id=rows.id + 9)])
    searches = {"table": store.table("searches"), "last": 3, "lookback": timedelta(seconds=9)}
    dataset = JoinedDataset(
        store.table("views"), rows, columns=["item", "id"], last=8, horizon=HORIZON,
        histories={"searches": searches}, features={"item": store.table("prices")},
        batch_size=4, shuffle=True, **options,
    )  # fmt: skip
    found, expected = {}, {}
    for batch in dataset:
        assert list(batch.history) == ["item", "id", "item.id", "item.tags"]
        parts = list(map(found_in, (batch.history, batch.targets, batch.histories["searches"])))
        for row, (own,) in enumerate(found_in(batch.rows)):
            index = row if batch.history_index is None else batch.history_index[row]
            found[own[0]] = [own[1], *(part[index] for part in parts)]
    for row in rows.itertuples():
        clicks, searches = (each[each.user == row.user] for each in (CLICKS, SEARCHES))
        now = row.time
        expected[row.id] = [
            price(row.item, now),
            priced(clicks[clicks.time < now], now)[-8:],
            priced(clicks[clicks.time.between(now, now + HORIZON, "left")], now),
            priced(searches[searches.time.between(now - timedelta(seconds=9), now, "left")], now)[
                -3:
            ],
        ]
    assert found == expected


@given(st.integers(4, 999), st.sampled_from([None, "request"]), st.sampled_from([None, False]))
@settings(max_examples=5)
def test_no_table_tells_of_a_later_time(store, loaded, seed, group_by, connector):
    check(store, seed, group_by=group_by, connector=connector)


def test_shards_give_the_same(fleet):
    with OnBus(fleet, shards=2) as world:
        load(world.writable)
        check(world.store, 5, group_by="request")


def test_each_target_of_leave_one_out_has_the_features_of_its_own_time(store, loaded):
    table, features = store.table("views"), {"item": store.table("prices")}
    (batch,) = JoinedDataset.leave_one_out(table, split="train", features=features)
    own = [
        priced(CLICKS[CLICKS.user == user], at(99))
        for user in table.text("user", batch.rows["user"])
    ]
    assert found_in(batch.history) == [events[:-3] for events in own]
    assert found_in(batch.targets) == [events[1:-2] for events in own]


def test_a_table_without_times_is_joined_only_if_it_is_called_static(store, loaded):
    clicks, brands, rows = store.table("views"), store.table("brands"), CLICKS.head(20)
    for table, options in [
        (clicks, {"features": {"item": brands}}),
        (clicks, {"histories": {"brands": brands}}),
        (brands, {}),
    ]:
        with pytest.raises(MutoscopeError, match=r"brands has no time column.*static=True"):
            JoinedDataset(table, rows, **options)
    (batch,) = JoinedDataset(clicks, rows, features={"item": brands}, static=True)
    brand_of = CLICKS.merge(BRANDS, how="left").fillna(0).set_index("id").brand
    for part in (batch.rows, batch.history):
        assert part["item.brand"].tolist() == list(brand_of[part["id"].tolist()])
    (batch,) = JoinedDataset(brands, rows[["item"]], static=True)
    assert batch.history["brand"].tolist() == list(rows.merge(BRANDS).brand)
    options = {"user": "item", "time": "time", "features": {"item": store.table("prices")}}
    (batch,) = JoinedDataset(brands, rows[["item", "time"]], static=True, **options)
    assert list(batch.history) == ["brand"] and "item.id" in batch.rows


def test_an_embedding_reaches_the_events_of_ranks_with_rows_and_without(tmp_path):
    load(tmp_path)
    vectors = pa.array([[1, 2], [3, 4]], pa.list_(pa.float32(), 2))
    load_events(
        pa.table({"item": ITEMS[:2], "v": vectors}), tmp_path, "v", user="item", static=True
    )
    forget(tmp_path, "views", ["bo"])
    store, rows = Store.open(tmp_path), pd.DataFrame({"user": ["ann", "bo"], "time": at(99)})
    options = {"features": {"item": store.table("v")}, "static": True, "group_by": "user"}
    empty, (batch,), forgotten = (
        list(JoinedDataset(store.table("views"), rows, rank=rank, world_size=3, **options))
        for rank in range(3)
    )
    items = CLICKS[CLICKS.user == "ann"].sort_values("time", kind="stable")["item"]
    known = [{"hat": [1, 2], "12": [3, 4]}.get(item) for item in items]
    is_missing = batch.history.missing["item.v"]
    assert batch.history["item.v"][~is_missing].tolist() == list(filter(None, known))
    assert is_missing.tolist() == [each is None for each in known]
    assert [each.history["item.v"].shape for each in empty + forgotten] == [(0, 2)] * 2


def test_each_item_and_time_is_looked_up_once(served, loaded, monkeypatch):
    store, asked, scan = Store.open(served.store), [], Table.scan
    dataset = JoinedDataset(store.table("views"), CLICKS, features={"item": store.table("prices")})
    monkeypatch.setattr(Table, "scan", lambda *a, **k: asked.append(len(a[1])) or scan(*a, **k))
    (batch,) = dataset
    assert asked == [len(CLICKS.drop_duplicates(["item", "time"]))] < [len(batch.history["id"])]


def test_every_table_is_pinned_and_a_state_goes_back_to_it(tmp_path):
    load(tmp_path)

    def make():
        store = Store.open(tmp_path)
        others = {
            "histories": {"s": store.table("searches")},
            "features": {"item": store.table("prices")},
        }
        return JoinedDataset(store.table("views"), CLICKS, **others)

    def seen(dataset):
        (batch,) = dataset
        return found_in(batch.history), found_in(batch.histories["s"])

    state = (dataset := make()).state_dict()
    before = seen(dataset)
    load_events(
        pa.table(make_frame(4, 30, user=USERS, item=ITEMS)),
        tmp_path,
        "searches",
        user="user",
        time="time",
    )
    load_events(
        pa.table(make_frame(5, 30, item=ITEMS)), tmp_path, "prices", user="item", time="time"
    )
    later = seen(resumed := make())
    assert later[0] != before[0] and later[1] != before[1]
    resumed.load_state_dict(state)
    assert seen(resumed) == seen(dataset) == before
    forget(tmp_path, "searches", ["ann"])
    assert len(seen(dataset)[0]) == (CLICKS.user != "ann").sum()


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (lambda t: {"features": {"sku": t}}, "'sku', which is no column"),
        (lambda t: {"features": {"time": t}}, "integers or text"),
        (lambda t: {"features": {"item": {"table": t, "last": 2}}}, "any of: columns, where"),
        (lambda t: {"features": {"item": {"table": t, "columns": ["x"]}}}, "no column 'x'"),
        (lambda t: {"histories": {"other": "prices"}}, "is a table"),
        (lambda t: {"histories": {"other": t}, "position": "id"}, "needs the rows' `time`"),
        (lambda t: {"features": {"item": t}, "position": "id"}, "needs the rows' `time`"),
    ],
)
def test_a_mistake_is_named_before_any_batch(served, loaded, options, cause):
    store = Store.open(served.store)
    with pytest.raises(MutoscopeError, match=cause):
        JoinedDataset(store.table("views"), CLICKS, **options(store.table("prices")))
