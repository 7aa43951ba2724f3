import json
import subprocess
import sys
from datetime import timedelta
from itertools import islice, pairwise
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.csv
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from histories import Twin, at, make_events
from mutoscope import MutoscopeError
from mutoscope.join import JoinedDataset
from mutoscope.join.sampler import Sampler
from mutoscope.sequences import Store
from mutoscope.sequences.remote.client import Remote


@pytest.fixture(scope="module")
def twin(served):
    made = Twin(served.store, "joined")
    made.load(make_events(0, 2500, times=(0, 300)))
    made.load(make_events(1, 300, times=(200, 400), first_id=5000))
    return made


def make_rows(count, seed=0):
    rng = np.random.default_rng(seed)
    return pa.table({
        "label": np.arange(count),
        "User": rng.choice(["ann", "007", "7", "nobody"], count),
        "time": [at(n) for n in rng.integers(410, size=count)],
        "at": rng.integers(1500, size=count),
    })  # fmt: skip


def lists(tensors, name="id"):
    return [tensors[name][start:end].tolist() for start, end in pairwise(tensors.offsets)]


def ids(events):
    return [event["id"] for event in events]


def labels(batches):
    return [batch.rows["label"].tolist() for batch in batches]


@given(
    st.integers(0, 999),
    st.sampled_from([None, 1, 200]),
    st.sampled_from(["time", "at", "both"]),
    st.booleans(),
)
@settings(max_examples=10)
def test_a_row_never_sees_an_event_at_or_after_its_own_time(store, twin, seed, last, by, connector):
    rows, where = make_rows(21, seed), {"action": ["buy"]} if seed % 2 else None
    dataset = JoinedDataset(
        store.table("joined"), rows, last=last, where=where, batch_size=8, shuffle=True, seed=seed,
        time=None if by == "at" else "time", position=None if by == "time" else "at",
        connector=connector and isinstance(store._source, Remote), prefetch=seed % 3,
    )  # fmt: skip
    seen = {}
    for batch in dataset:
        seen |= zip(batch.rows["label"].tolist(), lists(batch.history), strict=True)
    assert seen == {
        row["label"]: ids(
            twin.history(
                row["User"],
                last=last,
                where=where,
                before=None if by == "at" else row["time"],
                position=None if by == "time" else row["at"],
            )
        )
        for row in rows.to_pylist()
    }


@given(st.integers(0, 700), st.integers(1, 40), st.integers(1, 9), st.booleans())
@settings(max_examples=300)
def test_ranks_get_equally_many_batches_and_each_row_once(rows, batch_size, world_size, shuffle):
    order = Sampler(rows, batch_size, world_size, shuffle, seed=1)
    batches = [
        order.batches(0, [step], rank)[0]
        for step in range(order.steps)
        for rank in range(world_size)
    ]
    assert sorted(row for batch in batches for row in batch) == list(range(rows))
    assert all(len(batch) <= batch_size for batch in batches)
    assert all(map(len, batches)) or rows < len(batches)


def test_the_shuffle_mixes_the_whole_file_and_follows_seed_and_epoch():
    def shuffled(seed, epoch):
        return Sampler(10_000, 10_000, 1, True, seed).batches(epoch, [0], 0)[0]

    orders = np.corrcoef(
        [
            np.arange(10_000),
            shuffled(0, 0),
            shuffled(0, 1),
            shuffled(1, 0),
            np.roll(shuffled(0, 0), 1),
        ]
    )
    assert np.abs(orders - np.eye(5)).max() < 0.04
    assert shuffled(0, 0).tolist() == shuffled(0, 0).tolist()


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_workers_and_ranks_together_yield_each_row_once_in_one_order(store, twin, start):
    table, seen = store.table("joined"), []
    table.scan(["ann"])  # the parent's handles and connections must not trouble its children
    for rank in range(2 if start == "fork" else 1):
        world = {"rank": rank, "world_size": 2 if start == "fork" else 1}
        dataset = JoinedDataset(table, make_rows(101), last=3, batch_size=10, shuffle=True, **world)
        loader = DataLoader(
            dataset, None, num_workers=2, multiprocessing_context=start, persistent_workers=True
        )
        for epoch in range(2):
            dataset.set_epoch(epoch)
            batches = list(loader)
            assert labels(batches) == labels(dataset) and len(batches) == len(loader)
            assert [lists(b.history) for b in batches] == [lists(b.history) for b in dataset]
        seen += [label for batch in labels(batches) for label in batch]
    assert sorted(seen) == list(range(101))


@pytest.mark.parametrize("workers", [0, 2])
def test_a_saved_state_resumes_in_mid_epoch_on_the_version_that_it_saw(tmp_path, workers):
    (twin := Twin(tmp_path)).load(make_events(0, 300, times=(0, 400)))

    def make(**changes):
        options = {"batch_size": 7, "shuffle": True, "columns": ["id"]} | changes
        dataset = JoinedDataset(Store.open(tmp_path).table("t"), make_rows(50), **options)
        return dataset, DataLoader(dataset, batch_size=None, num_workers=workers)

    dataset, loader = make()
    dataset.set_epoch(4)
    whole = [(*labels([batch]), lists(batch.history)) for batch in loader]
    *_, third = islice(loader, 3)
    if workers:
        with pytest.raises(MutoscopeError, match="after=batch"):
            dataset.state_dict()
    state = json.loads(json.dumps(dataset.state_dict(third if workers else None)))

    twin.load(make_events(1, 300, times=(0, 400)))
    dataset, loader = make()
    dataset.load_state_dict(state)
    dataset.set_epoch(4)
    for expected in (whole[3:], whole):
        assert [(*labels([batch]), lists(batch.history)) for batch in loader] == expected
    with pytest.raises(MutoscopeError, match="batch_size = 7"):
        make(batch_size=8)[0].load_state_dict(state)


def test_by_user_gives_the_history_before_a_time_and_the_window_after_it(store, twin):
    table = store.table("joined")
    options = {"at": at(250), "horizon": timedelta(seconds=20), "last": 5, "columns": ["id"]}
    (batch,) = JoinedDataset.by_user(table, lookback=timedelta(seconds=3), **options)
    users = table.text("user", batch.rows["user"])
    assert sorted(users) == ["007", "7", "ann"]
    assert lists(batch.history) == [
        ids(twin.history(u, after=at(247), before=at(250), last=5)) for u in users
    ]
    assert lists(batch.targets) == [
        ids(twin.history(u, after=at(250), before=at(270))) for u in users
    ]
    most = int(batch.targets.lengths.max())
    (busiest,) = JoinedDataset.by_user(table, min_targets=most, **options)
    assert busiest.targets.lengths.tolist() == [most]
    assert list(JoinedDataset.by_user(table, min_history=10**6, **options)) == []


@pytest.mark.parametrize("write", [pq.write_table, pa.csv.write_csv])
def test_rows_come_from_files_and_their_text_has_the_historys_ids(tmp_path, write):
    (twin := Twin(tmp_path / "store")).load(
        [{"user": "7", "time": at(n), "item": item} for n, item in enumerate(["x", "12", "x"])]
    )
    rows = {
        "user": [7, 8, 7],
        "time": [at(9), at(9), at(1)],
        "item": [12] * 3,
        "y": [0.5, None, 1.5],
    }
    write(pa.table(rows), tmp_path / "rows")
    (batch,) = JoinedDataset(Store.open(twin.store).table("t"), tmp_path / "rows")
    x, twelve, *_ = batch.history["item"].tolist()
    assert batch.rows["ITEM"].tolist() == [twelve] * 3 and batch.offsets.tolist() == [0, 3, 3, 4]
    assert batch.rows.missing["y"].tolist() == [False, True, False]
    assert batch.rows["time"][2] == at(1).timestamp() * 10**6
    history = batch.to("cpu").history
    assert history.padded("item").tolist() == [[x, twelve, x], [0, 0, 0], [0, 0, x]]
    assert history.padded("item", 2, "right", -1).tolist() == [[twelve, x], [-1, -1], [x, -1]]
    assert history.mask(2, "right").tolist() == [[True, True], [False, False], [True, False]]
    assert history.padded(torch.ones(4, 5)).shape == (3, 3, 5)


@pytest.mark.parametrize(
    "make",
    [
        lambda rows: pd.DataFrame(rows, index=[9, 2, 4]),
        lambda rows: pd.DataFrame(rows).set_index(["user", "time"]),
        lambda rows: pd.DataFrame(rows).astype({"action": "category"}),
        pl.DataFrame,
        lambda rows: pl.DataFrame(rows).cast({"action": pl.Categorical, "user": pl.Categorical}),
    ],
)
def test_a_frame_gives_the_rows_of_an_arrow_table(served, twin, make):
    rows = {"user": ["ann", "007", "7"], "time": [at(50), at(60), at(70)]}
    rows |= {"action": ["buy", None, "view"], "words": [["a"], [], ["b", "c"]]}
    table = Store.open(served.store).table("joined")
    (ours,), (arrows,) = (JoinedDataset(table, each(rows)) for each in (make, pa.table))
    assert lists(ours.history) == lists(arrows.history)
    assert {k: v.tolist() for k, v in ours.rows.items()} == {
        k: v.tolist() for k, v in arrows.rows.items()
    }


def test_rows_may_hold_lists(tmp_path):
    (twin := Twin(tmp_path)).load(make_events(0, 9))
    rows = make_rows(3).append_column("shown", [[[1, 2], None, [3]]])
    (batch,) = JoinedDataset(Store.open(twin.store).table("t"), rows)
    assert batch.rows["shown"].tolist() == [1, 2, 3]
    assert batch.rows.item_offsets["shown"].tolist() == [0, 2, 2, 3]


def test_batches_that_are_kept_are_never_overwritten(store, twin):
    dataset = JoinedDataset(store.table("joined"), make_rows(400), batch_size=50, columns=["id"])
    assert [lists(b.history) for b in list(dataset)] == [lists(b.history) for b in dataset]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"user": "uid"}, "It has: label, User"),
        ({"columns": ["colour"]}, "no column 'colour'"),
        ({"position": "time"}, "whole number"),
        ({"batch_size": 0}, "batch_size"),
        ({"horizon": 7}, "timedelta"),
        ({"rank": 2, "world_size": 2}, "no rank 2"),
        ({"connector": True}, "Store.connect"),
    ],
)
def test_a_mistake_is_named_before_any_batch(served, twin, options, cause):
    with pytest.raises(MutoscopeError, match=cause):
        JoinedDataset(Store.open(served.store).table("joined"), make_rows(3), **options)


def test_the_next_item_example_learns_what_popularity_cannot(tmp_path):
    rng = np.random.default_rng(0)
    walks = [
        (u, (start + n) % 150, 4, 10**9 + n)
        for u, start in enumerate(rng.integers(150, size=150))
        for n in range(12)
    ]
    (tmp_path / "u.data").write_text("".join("\t".join(map(str, row)) + "\n" for row in walks))
    example = Path(__file__).parents[2] / "examples" / "next_item.py"
    command = [sys.executable, example, tmp_path / "u.data", "--steps", "60", "--length", "8"]
    *_, popularity, model = subprocess.check_output(command, text=True).splitlines()
    assert float(popularity.split()[-2]) < 0.3 and float(model.split()[-2]) > 0.8
