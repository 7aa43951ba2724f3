"""Tables with no time column, which hold one row for each key."""

from datetime import timedelta

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from hosted import OnBus
from mutoscope.errors import JobError, MutoscopeError
from mutoscope.live.validation import read_events
from mutoscope.sequences import Store, compact, create_table, export, load_events, retain, rollback

KEYS = list(range(40))


def catalogue(seed):
    rng = np.random.default_rng(seed)
    return [
        {"item": int(item), "price": int(rng.integers(99)), "genre": f"g{rng.integers(5)}"}
        for item in rng.choice(KEYS, 30)
    ]


def expected(rows):
    newest = {row["item"]: {"price": row["price"], "genre": row["genre"]} for row in rows}
    return [[newest[key]] if key in newest else [] for key in KEYS]


def test_each_key_has_its_newest_row_in_every_version(store, served, tmp_path):
    name, loads = f"items{id(store)}", []
    for seed in range(3):
        first = {"user": "item", "static": True, "keyed_by": "item"} if not seed else {}
        loaded = load_events(pa.Table.from_pylist(catalogue(seed)), served.store, name, **first)
        keys = {row["item"] for row in catalogue(seed)}
        earlier = {row["item"] for load in loads for row in load}
        assert (loaded.events, loaded.replaced) == (len(keys), len(keys & earlier))
        assert f"{30 - len(keys)} rows were left out" in loaded.warnings[0]
        loads.append(catalogue(seed))
    rollback(served.store, name, 2)
    compact(served.store, name)
    for version, count in enumerate([1, 2, 3, 2], 1):
        rows = [row for load in loads[:count] for row in load]
        assert store.table(name, version).scan(KEYS).events() == expected(rows)

    table = store.table(name)
    assert table.is_static
    stats = table.stats()
    assert table.columns == stats.columns == loaded.columns == {"price": "integer", "genre": "text"}
    assert stats.events == stats.users == export(table, tmp_path / "out.parquet")
    assert expected(pq.read_table(tmp_path / "out.parquet").to_pylist()) == expected(rows)


def test_shards_keep_each_key_s_newest_row_and_take_no_live_events(fleet):
    with OnBus(fleet, shards=2) as world:
        for rows in map(pa.Table.from_pylist, map(catalogue, range(2))):
            load_events(rows, world.writable, "t", user="item", static=True)
        with pytest.raises(JobError, match="static"):
            world.send("t", [{"item": 1, "price": 2}])
        table = world.store.table("t")
        assert table.is_static
        assert table.scan(KEYS).events() == expected(catalogue(0) + catalogue(1))
        cheap = table.scan(KEYS, where={"price": {"<": 50}}).events()
        assert cheap == [[r for r in own if r["price"] < 50] for own in table.scan(KEYS).events()]


@pytest.mark.parametrize("text", ["item,title\n1,Up\n", '{"item": 1, "title": "Up"}\n'])
def test_a_file_is_static_only_if_the_user_says_so(tmp_path, text):
    (file := tmp_path / "items").write_text(text)
    for time in (None, "time"):
        with pytest.raises(MutoscopeError, match="pass --static"):
            load_events(file, tmp_path / "store", "t", user="item", time=time)
    load_events(file, tmp_path / "store", "t", user="item", static=True)
    assert Store.open(tmp_path / "store").table("t").scan([1]).events() == [[{"title": "Up"}]]


def test_what_needs_a_time_is_refused(tmp_path):
    rows = pa.table({"item": [1], "time": ["2025-03-14"]})
    create_table(tmp_path, "t", user="item", static=True)
    assert create_table(tmp_path, "t", types={"price": "float"}).columns == {"price": "float"}
    load_events(rows, tmp_path, "timed", user="item", time="time")
    table = Store.open(tmp_path).table("t")
    assert not Store.open(tmp_path).table("timed").is_static
    for refused in (
        lambda: load_events(rows, tmp_path, "t", time="time"),
        lambda: load_events(rows, tmp_path, "t", replace_from="2025-03-14"),
        lambda: load_events(rows, tmp_path, "timed", static=True),
        lambda: load_events(rows, tmp_path, "new", user="item", time="time", static=True),
        lambda: retain(tmp_path, "t", age=timedelta(days=1)),
        lambda: table.scan([1], before="2025-03-14"),
    ):
        with pytest.raises(MutoscopeError, match="static"):
            refused()
    with pytest.raises(JobError, match="static"):
        read_events(b'{"events": [{"item": 1, " no-time": 1741942800}]}', table._schema)
