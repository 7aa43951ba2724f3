import json
from itertools import islice

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.data import DataLoader

from histories import CROWD, Twin, at, make_events
from mutoscope import MutoscopeError
from mutoscope.join import JoinedDataset, row_file, shuffles
from mutoscope.join.sampler import Sampler
from mutoscope.join.shuffles import Blocks
from mutoscope.sequences import Store
from mutoscope.sequences.values import user_keys

RNG = np.random.default_rng(0)
REQUESTS = RNG.integers(150, size=900).tolist()
ROWS = pa.table(
    {
        "user": [CROWD[request % len(CROWD)] for request in REQUESTS],
        "time": [at(request * 37 % 3000) for request in REQUESTS],
        "request": REQUESTS,
        "label": range(len(REQUESTS)),
        "tags": [list(range(request % 4)) for request in REQUESTS],
    }
)


@pytest.fixture(autouse=True)
def small_windows(monkeypatch):
    monkeypatch.setattr(shuffles, "BLOCK_ROWS", 8)
    monkeypatch.setattr(shuffles, "WINDOW_ROWS", 64)
    monkeypatch.setattr(row_file, "SORTED_ROWS", 100)


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    Twin(folder := tmp_path_factory.mktemp("store")).load(make_events(0, 600, CROWD))
    return Store.open(folder).table("t")


def order(rows, blocks, seed=0, epoch=0):
    return Sampler(rows, 1, 1, "blocks", seed, blocks=blocks).at(epoch, np.arange(rows))


def labels(batches):
    return [label for batch in batches for label in batch.rows["label"].tolist()]


@given(st.integers(0, 5000), st.integers(0, 400), st.integers(0, 9))
@settings(max_examples=200)
def test_every_row_has_one_place(rows, users, seed):
    assert sorted(order(rows, Blocks.of(rows, users), seed)) == list(range(rows))


def test_a_window_has_a_few_rows_each_of_users_who_lie_together():
    blocks, a_user = Blocks(sweeps=10, a_sweep=200, block_rows=32, window_rows=640), 160
    users = order(64_000, blocks) // a_user
    for window in users.reshape(-1, 640):
        assert set(np.unique(window, return_counts=True)[1]) == {16}
        assert len(np.unique(window // 2)) == 20  # a block is two users
        assert np.mean(window[1:] == window[:-1]) < 0.08
    assert all(len(np.unique(sweep)) == 400 for sweep in users.reshape(10, -1))


def test_seeds_and_epochs_change_a_rows_sweep_and_its_company():
    blocks = Blocks(sweeps=10, a_sweep=200, block_rows=32, window_rows=640)
    places = [order(64_000, blocks, *key).argsort() for key in ((0, 0), (0, 1), (1, 0))]
    assert np.abs(np.corrcoef([np.arange(64_000), *places]) - np.eye(4)).max() < 0.03


def test_rows_with_ids_come_in_windows_of_neighbours_too():
    users = np.arange(4000).repeat(16)
    blocks = Blocks(sweeps=1, a_sweep=200, block_rows=320, window_rows=6400)
    sampler = Sampler(64_000, 1, 1, "blocks", 0, False, blocks, np.arange(64_000), users)
    places = np.argsort(np.argsort(user_keys(np.arange(4000))))
    first = np.unique(places[users[sampler.at(0, np.arange(3000))]])
    assert len(first) < 700 and np.mean(np.diff(first) == 1) > 0.85


@pytest.mark.parametrize("options", [{}, {"group_by": "request"}, {"position": "request"}])
def test_each_row_keeps_its_values_and_its_history(table, options):
    def joined(shuffle):
        found = {}
        for batch in JoinedDataset(table, ROWS, batch_size=50, shuffle=shuffle, **options):
            histories = batch.history["id"].split(batch.history.lengths.tolist())
            tags = batch.rows["tags"].split(batch.rows.item_offsets["tags"].diff().tolist())
            for row, label in enumerate(batch.rows["label"].tolist()):
                own = batch.history_index[row] if "group_by" in options else row
                found[label] = histories[own].tolist(), tags[row].tolist()
        return found

    in_blocks = joined("blocks")
    assert in_blocks == joined(False) and list(in_blocks) != sorted(in_blocks)


def test_the_rows_are_sorted_as_the_events_are(table):
    rows = JoinedDataset(table, ROWS, shuffle="blocks")._joiner.rows
    pairs = list(zip(user_keys(rows.users).tolist(), rows.column(0).tolist(), strict=True))
    assert pairs == sorted(pairs) and rows.user_count == len(CROWD)


def test_a_run_resumes_on_other_ranks_and_workers(table):
    def make(**options):
        return JoinedDataset(table, ROWS, shuffle="blocks", **options)

    seen = labels(islice(first := make(batch_size=20), 7))
    state = json.loads(json.dumps(first.state_dict()))
    for rank in range(2):
        (resumed := make(batch_size=16, rank=rank, world_size=2)).load_state_dict(state)
        seen += labels(DataLoader(resumed, batch_size=None, num_workers=2))
    assert sorted(seen) == list(range(len(ROWS)))
    with pytest.raises(MutoscopeError, match="shuffle = blocks"):
        JoinedDataset(table, ROWS, batch_size=20, shuffle=True).load_state_dict(state)


def test_no_rows_make_no_batch_and_another_word_is_refused(table):
    assert not list(JoinedDataset(table, ROWS[:0], shuffle="blocks"))
    with pytest.raises(MutoscopeError, match="True, False or"):
        JoinedDataset(table, ROWS, shuffle="block")
