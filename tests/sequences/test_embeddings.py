"""float32 and lists of a fixed size keep their types, from a file to a tensor."""

import json

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch

from histories import at
from hosted import OnBus
from mutoscope.errors import JobError, MutoscopeError
from mutoscope.join import JoinedDataset
from mutoscope.sequences import compact, create_table, export, load_events, rollback

SIZE = 8
USERS = list(range(5))


def fixed(matrix, absent=None):
    mask = None if absent is None else pa.array(absent)
    return pa.FixedSizeListArray.from_arrays(pa.array(matrix.ravel()), matrix.shape[1], mask=mask)


def events(first=0, **columns):
    numbers = first + np.arange(len(next(iter(columns.values()))))
    return pa.table({"user": numbers % 5, "time": list(map(at, numbers)), **columns})


def load(world, rows, table="t", **options):
    return load_events(rows, world.writable, table, user="user", time="time", **options)


@pytest.fixture
def either(request):
    if request.param == "folder":
        yield request.getfixturevalue("world")
    else:
        with OnBus(request.getfixturevalue("fleet"), shards=2) as sharded:
            yield sharded


@pytest.mark.parametrize("either", ["folder", "shards"], indirect=True)
def test_types_and_values_last_from_a_file_to_a_tensor_and_an_export(either, tmp_path):
    rng, count = np.random.default_rng(0), 600
    vectors = rng.standard_normal((count, SIZE), np.float32)
    vectors[rng.random(vectors.shape) < 0.01] = np.nan
    scores, absent = rng.standard_normal(count, np.float32), rng.random(count) < 0.1
    pairs = rng.integers(9, size=(count, 2))
    rows = events(vector=fixed(vectors, absent), score=scores, pair=fixed(pairs))
    vectors = np.where(absent[:, None], np.nan, vectors)
    pq.write_table(rows[:300], tmp_path / "first.parquet")
    load(either, tmp_path / "first.parquet")
    load(either, rows[300:580])
    live = json.loads(json.dumps(rows[580:].to_pylist(), default=str).replace("NaN", "null"))
    either.send("t", [event | {"time": at(580 + n)} for n, event in enumerate(live)])
    types = {"vector": "list of 8 float32", "score": "float32", "pair": "list of 2 integer"}
    order = np.argsort(np.arange(count) % 5, kind="stable")

    def check(table):
        assert table.columns == {"time": "time", **types}
        history = table.scan(USERS)
        (batch,) = JoinedDataset(table, events(10_000, vector=rows["vector"][:5], label=scores[:5]))
        for name, expected in {"vector": vectors, "score": scores, "pair": pairs}.items():
            np.testing.assert_array_equal(history[name], expected[order], strict=True)
            np.testing.assert_array_equal(batch.history[name].numpy(), expected[order], strict=True)
        assert history.missing("vector").tolist() == absent[order].tolist()
        assert batch.history.missing["vector"].tolist() == absent[order].tolist()
        padded = batch.history.padded("vector", 3).numpy()
        np.testing.assert_array_equal(padded, vectors[order].reshape(5, -1, SIZE)[:, -3:])
        np.testing.assert_array_equal(batch.rows["vector"].numpy(), vectors[:5], strict=True)
        assert batch.rows["label"].dtype == torch.float32

    check(either.store.table("t"))
    compact(either.writable, "t")
    check(either.store.table("t"))
    export(either.store.table("t"), tmp_path / "out.parquet")
    load(either, tmp_path / "out.parquet", "copy")
    check(either.store.table("copy"))


def test_frames_and_item_features_keep_their_types(world):
    vectors = np.random.default_rng(0).standard_normal((3, SIZE), np.float32)
    items = pl.DataFrame({"item": [0, 1, 2], "vector": vectors})
    load_events(items, world.writable, "items", user="item", static=True, keyed_by="item")
    load(world, events(item=[2, 7], price=vectors[0, :2]).to_pandas())
    rows, features = events(5, item=[0, 1], label=vectors[1, :2]), world.store.table("items")
    (batch,) = JoinedDataset(
        world.store.table("t"), rows.to_pandas(), features={"item": features}, static=True
    )
    found, gap = batch.history["item.vector"].numpy(), np.full(SIZE, np.nan, np.float32)
    np.testing.assert_array_equal(found, np.stack([vectors[2], gap]), strict=True)
    np.testing.assert_array_equal(batch.rows["item.vector"].numpy(), vectors[:2], strict=True)
    assert batch.rows["label"].dtype == batch.history["price"].dtype == torch.float32


def test_an_embedding_takes_four_bytes_a_value_on_disk(world):
    vectors = np.random.default_rng(0).standard_normal((4096, 64), np.float32)
    load(world, events(vector=fixed(vectors)))
    assert 4 < world.store.table("t").stats().stored_bytes / vectors.size < 4.3


def test_float16_becomes_float32_exactly(world):
    halves = np.random.default_rng(0).standard_normal((1, SIZE)).astype(np.float16)
    load(world, events(vector=fixed(halves), score=halves[:, 0]))
    history = world.store.table("t").scan([0])
    np.testing.assert_array_equal(history["vector"], halves.astype(np.float32), strict=True)
    np.testing.assert_array_equal(history["score"], halves[:, 0].astype(np.float32), strict=True)


@pytest.mark.parametrize(
    ("later", "widened"),
    [
        (pa.array([[0.5, 0.25]], pa.list_(pa.float32())), "list of 2 float32"),
        (pa.array([None], pa.list_(pa.float64())), "list of 2 float32"),
        (fixed(np.array([[0.1, 0.2]])), "list of 2 float"),
        (fixed(np.array([[0.5, 1, 2]], np.float32)), "list of float32"),
        (pa.array([[]], pa.list_(pa.float32())), "list of float32"),
        (pa.array(["[0.1, 0.2, 0.3]"]), "list of float"),
    ],
)
def test_a_later_load_widens_a_column_and_changes_no_value(world, later, widened):
    first = np.array([[0.1, 0.7]], np.float32)
    load(world, events(vector=fixed(first)))
    old = world.store.table("t")
    token, loaded = old.token, load(world, events(1, vector=later))
    assert loaded.columns["vector"] == widened
    assert bool(loaded.warnings) == (widened != "list of 2 float32")
    table, (added,) = world.store.table("t"), later.to_pylist()
    found = [own[0]["vector"] for own in table.scan([0, 1]).events()]
    assert found == [first[0].tolist(), json.loads(added) if isinstance(added, str) else added]
    assert table.scan([0], token=token)["vector"].ravel().tolist() == first[0].tolist()
    np.testing.assert_array_equal(old.scan([0])["vector"], first, strict=True)


def test_a_declared_type_rounds_and_refuses_what_it_cannot_hold(world, tmp_path):
    types = {"vector": "list of 2 float32", "price": "float32"}
    (file := tmp_path / "events.csv").write_text(
        'user,time,vector,price\n0,2025-03-14,"[0.1, 2]",19.990000001\n'
        '1,2025-03-14,"[1]",1\n2,2025-03-14,"[1, 1e39]",1\n3,2025-03-14,,1e39\n'
    )
    with pytest.raises(MutoscopeError, match=r"line 3.*not a list of 2 float32"):
        load(world, file, types=types)
    assert load(world, file, types=types, skip_bad_rows=True).skipped == 3
    world.send("t", [{"user": 0, "time": at(1), "vector": [0.1, 2], "price": 19.990000001}])
    for fault in ({"vector": [1]}, {"vector": [1, 1e39]}, {"price": 1e39}):
        with pytest.raises(JobError, match=r"lists have 2|too large"):
            world.send("t", [{"user": 0, "time": at(2), **fault}])
    history = world.store.table("t").scan([0], where={"price": {">=": 19.99, "<=": 19.99}})
    exact = {"vector": [float(np.float32(0.1)), 2], "price": 19.99}
    assert history.events() == [[{"time": at(n), **exact} for n in range(2)]]


def test_a_column_never_narrows(world):
    load(world, events(vector=[[0.1, 0.2]]))
    assert load(world, events(1, vector=fixed(np.ones((1, 2), np.float32)))).warnings == []
    for narrower in ("list of float32", "list of 2 float"):
        with pytest.raises(MutoscopeError, match="is list of float already"):
            create_table(world.writable, "t", types={"vector": narrower})


def test_after_a_rollback_a_live_list_of_another_length_is_missing(world):
    load(world, events(vector=fixed(np.full((1, 2), 0.5, np.float32))))
    create_table(world.writable, "t", types={"vector": "list of float32"})
    world.send("t", [{"user": 0, "time": at(n), "vector": [n] * n} for n in (1, 2, 3)])
    rollback(world.writable, "t", 1)
    history = world.store.table("t").scan([0])
    gap = [np.nan, np.nan]
    np.testing.assert_array_equal(history["vector"], [[0.5, 0.5], gap, [2, 2], gap])
    assert history.missing("vector").tolist() == [False, True, False, True]
