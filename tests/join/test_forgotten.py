"""A forgotten user's rows never reach the trainer, and everyone else's do."""

from datetime import timedelta
from itertools import islice, pairwise

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from torch.utils.data import DataLoader

from histories import CROWD, Twin, at, make_events
from hosted import OnBus
from mutoscope.join import JoinedDataset
from mutoscope.sequences import Store, compact, forget
from mutoscope.sequences.remote.client import Remote

USERS = np.random.default_rng(0).choice([*CROWD[:8], "nobody"], 90).tolist()
ROWS = pa.table({
    "user": USERS,
    "time": [at(30 * n) for n in range(90)],
    "label": range(90),
    "shown": [None if n % 7 == 0 else [n] * (n % 3) for n in range(90)],
})  # fmt: skip
SAME = {"batch_size": 4, "shuffle": True, "last": 5}


def cells(tensors, name):
    """For each row, each event's value or list of values, and whether it is missing."""
    values = tensors[name].tolist()
    if name in tensors.item_offsets:
        values = [values[start:end] for start, end in pairwise(tensors.item_offsets[name])]
    gaps = tensors.missing[name].tolist() if name in tensors.missing else [False] * len(values)
    return [list(zip(values[a:b], gaps[a:b], strict=True)) for a, b in pairwise(tensors.offsets)]


def plainly(batches):
    """For each batch, its rows, each with all that it carries."""

    def rows(batch):
        parts = [cells(batch.rows, "shown"), cells(batch.history, "tags")]
        parts += [cells(each, "id") for each in (batch.history, batch.targets) if each]
        return list(zip(batch.rows["label"].tolist(), *parts, strict=True))

    return [rows(batch) for batch in batches]


def without(batches, *users):
    return [[row for row in batch if USERS[row[0]] not in users] for batch in batches]


@pytest.mark.parametrize("connector", [True, False])
def test_each_rank_keeps_its_batches_less_the_forgotten_rows(store, new_twin, tmp_path, connector):
    (twin := new_twin()).load(make_events(0, 400, CROWD))
    pq.write_table(ROWS, file := tmp_path / "rows.parquet")

    connector = connector and isinstance(store._source, Remote)

    def make(rows, rank):
        options = {"horizon": timedelta(minutes=5), "connector": connector, "world_size": 3}
        return JoinedDataset(store.table(twin.table), rows, rank=rank, **options, **SAME)

    earlier = [make(ROWS, rank) for rank in range(3)]
    whole = list(map(plainly, earlier))
    forget(twin.store, twin.table, ["ann", 100, "nobody"])
    for rank, dataset in enumerate(earlier):
        expected = without(whole[rank], "ann", "100", "nobody")
        assert plainly(dataset) == plainly(make(file, rank)) == expected != whole[rank]
        assert len(expected) == len(dataset) == 8


def test_a_forget_in_mid_epoch_reaches_the_batches_that_were_joined_ahead(store, new_twin):
    (twin := new_twin()).load(make_events(0, 400, CROWD))
    dataset = JoinedDataset(store.table(twin.table), ROWS, **SAME)
    whole, batches = plainly(dataset), iter(dataset)
    for step, user in enumerate(CROWD[:4]):
        assert plainly([next(batches)]) == without([whole[step]], *CROWD[:step])
        forget(twin.store, twin.table, [user])
    assert plainly(batches) == without(whole[4:], *CROWD[:4])


@pytest.mark.parametrize("workers", [0, 2])
def test_a_state_from_before_a_forget_resumes_at_the_same_step(tmp_path, workers):
    Twin(tmp_path).load(make_events(0, 400, CROWD))
    dataset = JoinedDataset(Store.open(tmp_path).table("t"), ROWS, **SAME)
    whole, (*_, third) = plainly(dataset), islice(dataset, 3)
    state = dataset.state_dict(after=third)
    forget(tmp_path, None, ["ann"])
    compact(tmp_path, "t")
    resumed = JoinedDataset(Store.open(tmp_path).table("t"), ROWS, **SAME)
    resumed.load_state_dict(state)
    assert plainly(DataLoader(resumed, None, num_workers=workers)) == without(whole[3:], "ann")


def test_a_state_of_format_1_goes_on_though_by_user_has_lost_a_row(tmp_path):
    Twin(tmp_path).load(make_events(0, 400, CROWD))

    def make():
        table = Store.open(tmp_path).table("t")
        return JoinedDataset.by_user(table, at=at(9), horizon=timedelta(hours=1), batch_size=1)

    dataset = make()
    state = {"format": 1, "epoch": 0, "step": 0, "version": 1, "token": dataset.table.token}
    state |= {"rows": len(CROWD), "batch_size": 1, "world_size": 1, "shuffle": False, "seed": 0}
    forget(tmp_path, None, ["ann"])
    with pytest.warns(UserWarning, match="1 rows have gone"):
        (resumed := make()).load_state_dict(state)
    for each in (dataset, resumed):
        users = [user for batch in each for user in each.table.text("user", batch.rows["user"])]
        assert sorted(users) == sorted(CROWD[1:])


def test_every_shard_says_who_is_forgotten(fleet):
    with OnBus(fleet, shards=3) as world:
        Twin(world.writable).load(make_events(0, 400, CROWD))
        whole = plainly(dataset := JoinedDataset(world.store.table("t"), ROWS, **SAME))
        assert forget(world.writable, None, CROWD[:5]) == []
        assert plainly(dataset) == without(whole, *CROWD[:5]) and world.store.tables() == ["t"]
