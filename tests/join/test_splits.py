from datetime import timedelta
from itertools import pairwise

import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from histories import CROWD, Twin, make_events
from mutoscope import MutoscopeError
from mutoscope.join import JoinedDataset
from mutoscope.sequences import Store

# Most events share their time with others, and the loads overlap.
LOADS = [make_events(0, 120, CROWD, (0, 6)), make_events(1, 40, CROWD, (3, 8), first_id=500)]


@pytest.fixture(scope="module")
def log(served):
    twin = Twin(served.store, "tied")
    for events in LOADS:
        twin.load(events)
    return pd.DataFrame(LOADS[0] + LOADS[1]).sort_values("time", kind="stable")


def lists(tensors, name="id"):
    return [tensors[name][start:end].tolist() for start, end in pairwise(tensors.offsets)]


@pytest.mark.parametrize("split", ["train", "valid", "test"])
@given(st.sampled_from([None, 0, 1, 4]), st.booleans(), st.sampled_from([None, 2]), st.booleans())
@settings(max_examples=8)
def test_leave_one_out_goes_by_position(store, log, split, last, is_filtered, lookback_s, shuffle):
    lookback, prices = lookback_s and timedelta(seconds=lookback_s), [0.25, 0.75, 1.25, 1.75, 2.25]
    expected = {}
    for user, events in (log[log.price.isin(prices)] if is_filtered else log).groupby("user"):
        if len(events) >= (4 if split == "train" else 3):
            seen = events.iloc[: {"train": -2, "valid": -1, "test": None}[split]]
            pairs = (
                seen.assign(next=seen.id.shift(-1)).iloc[:-1].tail(999 if last is None else last)
            )
            if lookback:
                pairs = pairs[pairs.time >= seen.time.iloc[-1] - lookback]
            targets = pairs.next if split == "train" else seen.id.tail(1)
            expected[user] = list(pairs.id), list(targets), seen.time.iloc[-1].value // 1000
    dataset = JoinedDataset.leave_one_out(
        table := store.table("tied"), split=split, last=last, lookback=lookback, shuffle=shuffle,
        where={"price": prices} if is_filtered else None, batch_size=5,
        columns=["tags", "id"], target_columns=["id", "price"],
    )  # fmt: skip
    found = {}
    for batch in dataset:
        assert (list(batch.history), list(batch.targets)) == (["tags", "id"], ["id", "price"])
        rows = zip(lists(batch.history), lists(batch.targets), batch.rows["time"], strict=True)
        found |= zip(table.text("user", batch.rows["user"]), rows, strict=True)
    assert found == expected and 0 < len(found) < log.user.nunique()


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"split": "dev"}, "'valid'"), ({"split": "test", "horizon": timedelta(1)}, "no `horizon`")],
)
def test_leave_one_out_names_a_mistake(served, log, options, cause):
    with pytest.raises(MutoscopeError, match=cause):
        JoinedDataset.leave_one_out(Store.open(served.store).table("tied"), **options)
