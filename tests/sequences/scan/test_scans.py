"""One set of tests for the embedded store and for the service, over NATS and over Flight."""

from datetime import datetime, timedelta, timezone

import numpy as np
import pyarrow as pa
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from histories import at, make_events
from mutoscope import MutoscopeError
from mutoscope.sequences import compact, load_events
from mutoscope.sequences.scan.kernels import SCANS_A_STEP

USERS = ["ann", "007", "7", "nobody"]
loads = st.tuples(
    st.sampled_from([40, 3, 400, 2500]),
    st.sampled_from([(0, 3000), (0, 4), (0, 1000), (999, 2000), (2000, 3000)]),
    st.sampled_from([None, "a", "b"]),
    st.sampled_from([False, False, False, True]),
)


def add(served, name, **columns):
    load_events(pa.table(columns), served.store, name, user="user", time="time")


@given(st.lists(loads, min_size=1, max_size=6), st.integers(0, 2**32), st.booleans())
@settings(max_examples=8)
def test_every_scan_of_every_version_agrees_with_a_sorted_list(
    store, new_twin, steps, seed, shrinking
):
    twin, rng = new_twin(), np.random.default_rng(seed)
    # Shrinking loads stay in segments of their own, which a scan must then merge.
    for number, (count, times, partition, compacts) in enumerate(
        sorted(steps, key=lambda s: -s[0]) if shrinking else steps
    ):
        twin.load(
            make_events(seed + number, count, times=times, first_id=10_000 * number), partition
        )
        if compacts and not shrinking:
            compact(twin.store, twin.table)

    def maybe(values):
        return values if rng.random() < 0.5 else None

    for version in range(1, len(steps) + 1):
        table = store.table(twin.table, version)
        assert table.stats().events == len(twin.versions[version])
        for _ in range(8):
            users = rng.choice(USERS, 5).tolist()
            each = {
                "before": maybe(
                    [at(n) for n in rng.choice([1, 2, 999, *rng.integers(3100, size=5)], 5)]
                ),
                "after": maybe(
                    maybe([at(n) for n in rng.choice([1, 999, *rng.integers(2000, size=3)], 5)])
                ),
                "position": maybe(maybe(rng.choice([0, 1, 30, 300, 1024, 2000], 5).tolist())),
            }
            same = {
                "last": maybe(int(rng.choice([0, 1, 7, 64, 1100]))),
                "where": maybe(
                    [{"action": ["buy"]}, {"price": [None, 0.25], "action": ["view"]}][seed % 2]
                ),
            }
            assert table.scan(users, **each, **same).events() == [
                twin.history(user, version, **same, **{k: v and v[i] for k, v in each.items()})
                for i, user in enumerate(users)
            ]


@pytest.mark.parametrize("second", [(3000, 3100), (0, 3000)])
def test_a_scan_of_many_steps_agrees_with_a_sorted_list(store, new_twin, second):
    twin, rng = new_twin(), np.random.default_rng(0)
    twin.load(make_events(0, 5000, times=(0, 3000)))
    twin.load(make_events(1, 300, times=second, first_id=10_000))
    users = rng.choice(USERS, 2 * SCANS_A_STEP + 1).tolist()
    before = [at(n) for n in rng.integers(3200, size=len(users))]
    found = store.table(twin.table).scan(users, before=before, last=70, columns=["time", "price"])
    assert found.events() == [
        [{name: e[name] for name in found} for e in twin.history(user, before=time, last=70)]
        for user, time in zip(users, before, strict=True)
    ]


def test_every_type_and_its_missing_values_come_back(store, served, new_twin):
    name = new_twin().table
    columns = {
        "time": [at(0), at(1) + timedelta(microseconds=1), at(2)],
        "count": [-(2**63) + 1, None, 2**63 - 1],
        "score": [0.1, None, float("-inf")],
        "liked": [True, None, False],
        "seen": [datetime(1901, 1, 1, tzinfo=at(0).tzinfo), None, at(5)],
        "note": ["Zoë\n🎞", None, ""],
        "words": [["a", None], None, []],
        "vector": [[0.5, 2.0], [], None],
    }
    add(served, name, user=[7] * 3, **columns)
    history = store.table(name).scan([7])
    assert history.events() == [pa.table(columns).to_pylist()]
    dtypes = [history[column].dtype.str[1:] for column in columns]
    assert dtypes == ["M8[us]", "i8", "f8", "b1", "M8[us]", "i8", "i8", "f8"]
    assert history.missing("COUNT").tolist() == [False, True, False] and history["count"][1] == 0
    assert np.isnan(history["score"][1]) and history.item_offsets("vector").tolist() == [0, 2, 2, 2]


def test_a_later_load_may_add_a_column_or_bring_fractions_and_old_versions_stay(
    store, served, new_twin
):
    name = new_twin().table
    add(served, name, user=["a"] * 9, time=[at(0)] * 9, Rating=[4] * 9, later=[None] * 9)
    add(served, name, user=["a"], time=[at(1)], RATING=[4.5], later=[[1]], device=["tv"])
    add(served, name, user=["a"], time=[at(2)])
    for _ in range(2):
        assert store.table(name).scan(["a"], last=3).events() == [[
            {"time": at(0), "Rating": 4.0, "later": None, "device": None},
            {"time": at(1), "Rating": 4.5, "later": [1], "device": "tv"},
            {"time": at(2), "Rating": None, "later": None, "device": None},
        ]]  # fmt: skip
        assert store.table(name).scan(["a"])["device"][[0, -1]].tolist() == [0, 0]
        first = store.table(name, version=1).scan(["a"], where={"rating": 4})
        assert list(first) == ["time", "Rating", "later"] and first["rating"].dtype == np.int64
        assert first["rating"].tolist() == [4] * 9 and first.missing("later").all()
        compact(served.store, name)


def test_a_sequence_of_a_million_events(store, served, new_twin):
    name, count = new_twin().table, 1_000_000
    times = np.datetime64("2025-01-01", "us") + np.arange(count) * 1_500_001
    add(served, name, user=np.ones(count, int), time=times[::-1], item=np.arange(count)[::-1] ** 2)
    table = store.table(name)
    assert np.array_equal(table.scan([1])["item"], np.arange(count) ** 2)
    some = table.scan(np.array([1, 2]), before=times[[500_000, 9]], last=2, columns=["item"])
    assert some.offsets.tolist() == [0, 2, 2] and some["item"].tolist() == [499_998**2, 499_999**2]
    some["item"][0] = 0  # the caller owns it


def test_times_and_users_are_taken_in_every_usual_form(store, new_twin):
    (twin := new_twin()).load(make_events(0, 200))
    table, expected = store.table(twin.table), [twin.history("7", before=at(1500))]
    moment = at(1500).replace(tzinfo=None)
    tokyo = at(1500).astimezone(timezone(timedelta(hours=9)))
    for before in (
        moment,
        tokyo,
        [tokyo],
        np.datetime64(moment, "ns"),
        np.array([moment], "M8[s]"),
        tokyo.isoformat(),
    ):
        assert table.scan(["7"], before=before).events() == expected
    for users in ([7], np.array([7], np.uint8), np.array(["7"]), torch.tensor([7]), pa.array([7])):
        assert table.scan(users, before=moment).events() == expected
    assert table.scan([]).offsets.tolist() == [0]
    assert sorted(table.text("user", table.users())) == ["007", "7", "ann"]


def test_a_vocabulary_belongs_to_its_version(store, served, new_twin):
    name = new_twin().table
    add(served, name, user=["u", "7"], time=[at(0)] * 2, item=["shoe", "hat"], shop=[90, None])
    add(served, name, user=["u", "u"], time=[at(1)] * 2, item=["bag", "hat"], shop=[5, 90])
    old, new = store.table(name, 1), store.table(name)
    items, ids = new.vocabulary("item"), new.scan(["u"])["item"]
    shoe, hat = items.indices(["shoe", "hat"]).tolist()
    assert {shoe, hat} == {0, 1} and items.values[2] == "bag" and len(items) == 3
    assert items.indices(ids).tolist() == [shoe, 2, hat] and items[items.indices("hat")] == "hat"
    assert old.vocabulary("item").indices(torch.from_numpy(ids)[None]).tolist() == [[shoe, -1, hat]]
    assert new.vocabulary("shop").indices([90, 5, 6], unknown=2).tolist() == [0, 1, 2]
    users = new.vocabulary("user")
    assert users[users.indices(["u", "7"])].tolist() == ["u", "7"]


def test_stats_count_what_inline_histories_would_take(store, served, new_twin):
    name = new_twin().table
    add(served, name, user=[1] * 2500 + [2] * 3 + [3], time=[at(0)] * 2504)
    stats = store.table(name).stats()
    assert (stats.users, stats.events) == (3, 2504) and name in store.tables()
    assert [stats.lengths[key] for key in ("min", "median", "max")] == [1, 3, 2500]
    copies = sum(1 + min(n, 2000) for length in (2500, 3, 1) for n in range(length))
    assert stats.inline_bytes == round(copies * stats.stored_bytes / 2504)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda store, t: store.table("absent"), "no table 'absent'"),
        (lambda store, t: store.table("../t"), "no table name"),
        (lambda store, t: store.table(t.name, version=9), "versions 1 to 1"),
        (lambda store, t: t.scan("ann"), r"\['ann'\]"),
        (lambda store, t: t.scan([1.5]), "1.5"),
        (lambda store, t: t.scan([1], columns=["colour"]), "It has: time, id"),
        (lambda store, t: t.scan([1], before=[at(0), at(1)]), "2 entries, for 1"),
        (lambda store, t: t.scan(["ann"], before=1741942800), "datetime"),
        (lambda store, t: t.scan([1], after=np.datetime64("NaT")), "missing time"),
        (lambda store, t: t.scan([1], after="03/04/2025"), "3 April or 4 March"),
        (lambda store, t: t.scan([1], last=-1), "last"),
        (lambda store, t: t.scan([1], position=[-1]), "position"),
        (lambda store, t: t.scan([1], where={"id": "x"}), "not an integer"),
        (lambda store, t: t.scan([1], where={"tags": 1}), "lists"),
    ],
)
def test_a_mistake_is_named(store, new_twin, call, cause):
    (twin := new_twin()).load(make_events(0, 20))
    with pytest.raises(MutoscopeError, match=cause):
        call(store, store.table(twin.table))
