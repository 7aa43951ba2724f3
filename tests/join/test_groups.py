from datetime import timedelta
from itertools import islice, pairwise

import numpy as np
import pandas as pd
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from histories import CROWD, Twin, at, make_events
from mutoscope import MutoscopeError
from mutoscope.join import JoinedDataset
from mutoscope.join.groups import ROWS_A_STEP, Groups
from mutoscope.sequences import Store, forget

EVENTS = make_events(0, 400, CROWD, (0, 60))
LOG = pd.DataFrame(EVENTS).sort_values("time", kind="stable")
HORIZON = timedelta(seconds=4)
SAME = {"group_by": "request", "last": 6, "horizon": HORIZON, "batch_size": 4, "shuffle": True}


@pytest.fixture(scope="module")
def twin(served):
    (made := Twin(served.store, "ranked")).load(EVENTS)
    return made


def make_rows(seed, requests=25):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame({
        "request": [f"r{n}" for n in range(requests)],
        "user": rng.choice([*CROWD[:6], "nobody"], requests),
        "time": [at(n) for n in rng.integers(60, size=requests)],
        "seen": rng.integers(40, size=requests),
    })  # fmt: skip
    rows = frame.loc[frame.index.repeat(rng.integers(1, 6, requests))]
    rows = rows.assign(label=range(len(rows)))
    return rows.sample(frac=1, random_state=seed) if seed % 2 else rows


def expected(rows, by_position=False):
    found = {}
    for row in rows.itertuples():
        own = LOG[LOG.user == row.user]
        seen = own.head(row.seen) if by_position else own
        later = own[(own.time >= row.time) & (own.time < row.time + HORIZON)]
        found[row.label] = list(seen[seen.time < row.time].id.tail(6)), list(later.id)
    return sorted(found.items())


def joined(batches):
    found = []
    for batch in batches:
        parts = [
            [part["id"][start:end].tolist() for start, end in pairwise(part.offsets)]
            for part in (batch.history, batch.targets)
        ]
        assert len(parts[0]) == len(parts[1]) == len(batch.rows["request"].unique())
        for label, index in zip(batch.rows["label"].tolist(), batch.history_index, strict=True):
            found.append((label, (parts[0][index], parts[1][index])))
    return sorted(found)


@given(st.integers(0, 999), st.integers(1, 3), st.booleans(), st.sampled_from([None, False]))
@settings(max_examples=8)
def test_a_group_comes_whole_with_one_history(store, twin, seed, ranks, by_position, connector):
    rows, options = make_rows(seed), {"position": "seen", "time": "time"} if by_position else {}
    options |= {"world_size": ranks, "connector": connector, **SAME}
    table = store.table("ranked")
    batches = [b for rank in range(ranks) for b in JoinedDataset(table, rows, rank=rank, **options)]
    assert joined(batches) == expected(rows, by_position)
    sizes = [len(batch.history.lengths) for batch in batches]
    assert sum(sizes) == rows.request.nunique() and max(sizes) == 4


def test_groups_resume_in_workers_and_lose_only_a_forgotten_user(tmp_path):
    Twin(tmp_path).load(EVENTS)
    rows = make_rows(1)
    dataset = JoinedDataset(Store.open(tmp_path).table("t"), rows, **SAME)
    before = list(islice(dataset, 2))
    forget(tmp_path, None, ["ann"])
    resumed = JoinedDataset(Store.open(tmp_path).table("t"), rows, **SAME)
    resumed.load_state_dict(dataset.state_dict())
    left = rows[~rows.label.isin([label for label, _ in joined(before)])]
    after = list(DataLoader(resumed, None, num_workers=2))
    assert joined(after) == expected(left[left.user != "ann"]) != expected(left)
    assert after[0].to("meta").history_index.device == torch.device("meta")


def test_rows_may_be_grouped_by_user_and_may_be_none(served, twin):
    table, rows = Store.open(served.store).table("ranked"), make_rows(1).assign(time=at(30))
    (batch,) = JoinedDataset(table, rows, group_by="USER")
    assert len(batch.history.lengths) == rows.user.nunique()
    assert list(JoinedDataset(table, rows.head(0), group_by="request")) == []


@pytest.mark.parametrize("column", ["user", "time", "seen", "token"])
@pytest.mark.parametrize("name", ["r-b", 12])
def test_a_group_whose_rows_differ_is_refused_by_name(served, twin, column, name):
    table, other = Store.open(served.store).table("ranked"), type(name)(3)
    rows = {"request": [name, other, name], "user": ["ann"] * 3, "time": [at(1)] * 3}
    rows |= {"seen": [1] * 3, "token": [table.token] * 3}
    rows[column][2] = {"user": "7", "time": at(2), "seen": 2, "token": None}[column]
    with pytest.raises(MutoscopeError, match=f"request = {name!r} differ in {column}"):
        JoinedDataset(table, pd.DataFrame(rows), group_by="request", position="seen", time="time")


def test_a_row_without_a_group_is_refused(served, twin):
    rows = make_rows(0).replace({"r3": None})
    with pytest.raises(MutoscopeError, match="one value of request in every row"):
        JoinedDataset(Store.open(served.store).table("ranked"), rows, group_by="request")


def test_a_group_may_begin_where_a_step_of_the_search_ends():
    keys = np.repeat([5, 3, 5, 4], [ROWS_A_STEP, 1, ROWS_A_STEP, 1])
    rows, offsets = Groups(keys, {}, str).rows_of(np.arange(3))
    assert keys[rows].tolist() == [5] * 2 * ROWS_A_STEP + [3, 4]
    assert np.diff(offsets).tolist() == [2 * ROWS_A_STEP, 1, 1]
