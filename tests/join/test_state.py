import json
from datetime import timedelta
from itertools import islice

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from histories import CROWD, Twin, at, make_events
from mutoscope import MutoscopeError
from mutoscope.join import JoinedDataset, shuffles
from mutoscope.join.sampler import START, Progress, Sampler
from mutoscope.sequences import Store, compact, forget

ROWS = pd.DataFrame({"user": "ann", "time": at(9), "label": range(61)})
MANY = [str(user) for user in range(120)]
SPLITS = {
    "by_user": {"at": at(9), "horizon": timedelta(hours=1), "min_targets": 1},
    "leave_one_out": {"split": "test"},
}


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    Twin(folder := tmp_path_factory.mktemp("store")).load(make_events(0, 200, CROWD))
    return Store.open(folder).table("t")


def column(batches, name="label"):
    return [value for batch in batches for value in batch.rows[name].tolist()]


def saved(dataset, after=None):
    return json.loads(json.dumps(dataset.state_dict(after)))


@given(
    st.integers(0, 300),
    st.lists(st.tuples(st.integers(1, 9), st.integers(1, 7), st.integers(0, 9)), max_size=3),
    st.booleans(),
)
@settings(max_examples=300)
def test_each_row_comes_once_however_often_the_ranks_change(rows, runs, drop_last):
    seen, start = [], START
    for batch_size, ranks, steps in [*runs, (4, 3, 999)]:
        sampler = Sampler(rows, batch_size, ranks, True, 0, drop_last)
        end = min(start.step + steps, sampler.end(start))
        for step in range(start.step, end):
            batches = [sampler.batches(0, [step], rank, start)[0] for rank in range(ranks)]
            assert all(len(b) == batch_size if drop_last else len(b) <= batch_size for b in batches)
            seen += np.concatenate(batches).tolist()
        start = Progress(end, sampler.taken(end, start))
    assert len(seen) == len(set(seen)) and rows - len(seen) in range(12 if drop_last else 1)


def test_a_run_resumes_on_other_ranks_and_workers_twice(table):
    seen, state = [], None
    for ranks, batch_size, workers, steps in [(3, 4, 0, 2), (2, 3, 2, 3), (4, 3, 0, None)]:
        for rank in range(ranks):
            options = {"rank": rank, "world_size": ranks, "batch_size": batch_size}
            dataset = JoinedDataset(table, ROWS, shuffle=True, last=1, **options)
            dataset.load_state_dict(state) if state else dataset.set_epoch(2)
            seen += column(
                batches := list(islice(DataLoader(dataset, None, num_workers=workers), steps))
            )
        state = saved(dataset, batches[-1] if workers else None)
    assert sorted(seen) == list(range(61)) and state["step"] == 7


def test_drop_last_leaves_every_rank_only_full_batches(table):
    dataset = JoinedDataset(table, ROWS, batch_size=7, drop_last=True, rank=1, world_size=2)
    assert [len(batch.history.lengths) for batch in dataset] == [7] * len(dataset) == [7] * 4


@pytest.mark.parametrize(
    "other",
    [
        ROWS.head(60),
        ROWS[::-1],
        ROWS.assign(user="7"),
        ROWS.assign(time=at(8)),
        ROWS.replace({60: 0}),
    ],
)
def test_a_state_is_refused_for_other_rows(table, other):
    with pytest.raises(MutoscopeError, match="other rows"):
        JoinedDataset(table, other).load_state_dict(saved(JoinedDataset(table, ROWS)))


def test_a_state_is_refused_for_another_table_split_or_grouping(table, tmp_path):
    Twin(tmp_path).load(make_events(0, 200, CROWD))
    for dataset, cause in [
        (JoinedDataset(Store.open(tmp_path).table("t"), ROWS), "not of the table"),
        (JoinedDataset(table, ROWS, group_by="label"), "group_by"),
        (JoinedDataset(table, ROWS, histories={"again": table}), "histories/again"),
    ]:
        with pytest.raises(MutoscopeError, match=cause):
            dataset.load_state_dict(saved(JoinedDataset(table, ROWS)))
    train, valid = (JoinedDataset.leave_one_out(table, split=each) for each in ("train", "valid"))
    with pytest.raises(MutoscopeError, match="other rows"):
        train.load_state_dict(saved(valid))


def test_the_same_rows_may_be_cut_into_other_files(table, tmp_path):
    rows = pa.table(ROWS.assign(a=[[1, 2]] * 61, b=[[3]] * 61))
    pq.write_table(rows[:20], tmp_path / "1.parquet")
    pq.write_table(rows[20:], tmp_path / "2.parquet")
    next(iter(dataset := JoinedDataset(table, rows, batch_size=50)))
    (resumed := JoinedDataset(table, tmp_path, batch_size=50)).load_state_dict(saved(dataset))
    assert column(resumed) == list(range(50, 61))


def test_a_state_of_format_1_finishes_its_epoch_in_the_order_that_it_began(table):
    users = table.users()
    state = {"format": 1, "epoch": 3, "step": 1, "version": 1, "token": table.token}
    state |= {"rows": len(users), "batch_size": 4, "world_size": 2, "shuffle": True, "seed": 0}
    seen = []
    for steps in (1, None):
        dataset = JoinedDataset.by_user(
            table, at=at(9), horizon=timedelta(1), batch_size=4, shuffle=True
        )
        dataset.load_state_dict(state)
        seen += column(islice(dataset, steps), "user")
        state = saved(dataset)
    assert seen == users[Sampler(len(users), 999, 1, True, 0).batches(3, [0], 0)[0][8:]].tolist()


@pytest.mark.parametrize("shuffle", [False, True, "blocks"])
@pytest.mark.parametrize("split", SPLITS)
@pytest.mark.filterwarnings("error:.*rows have gone")
def test_a_split_resumes_exactly_after_a_forget_and_a_load(tmp_path, split, shuffle, monkeypatch):
    monkeypatch.setattr(shuffles, "BLOCK_ROWS", 4)
    monkeypatch.setattr(shuffles, "WINDOW_ROWS", 16)
    (twin := Twin(tmp_path)).load(make_events(0, 1500, MANY))

    def make():
        table = Store.open(tmp_path).table("t")
        return getattr(JoinedDataset, split)(table, batch_size=10, shuffle=shuffle, **SPLITS[split])

    whole = column(dataset := make(), "user")
    assert column(islice(dataset, 5), "user") == whole[:50]
    gone = [whole[0], *whole[45:53], whole[70]]
    forget(tmp_path, None, gone)
    twin.load(make_events(1, 500, ["new", *map(str, whole[60:65])]))
    compact(tmp_path, "t")
    (resumed := make()).load_state_dict(saved(dataset))
    assert column(resumed, "user") == [user for user in whole[50:] if user not in gone]
