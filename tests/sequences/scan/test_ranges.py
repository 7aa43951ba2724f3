"""Ranges in `where`, and times given as the integers that batches hold."""

import json
import operator

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from typer.testing import CliRunner

from histories import START, USERS, at, make_events
from mutoscope.cli.events import app
from mutoscope.errors import MutoscopeError
from mutoscope.join import JoinedDataset
from mutoscope.sequences import Store, load_events

COMPARE = {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge}
START_US = int(START.timestamp()) * 10**6


def signed_events(seed):
    events = make_events(seed, 1500, first_id=1500 * seed - 2000)
    return [event | {"price": event["price"] and event["price"] - 2.25} for event in events]


def random_ranges(rng):
    bounds = {
        "id": lambda: rng.choice([int, float])(rng.integers(-4400, 2400) / 2),
        "price": lambda: rng.choice([*np.arange(-2.5, 2.5, 0.25), np.inf, -np.inf]),
        "time": lambda: at(rng.integers(3000)),
    }
    return {
        str(name): {str(key): bounds[name]() for key in rng.choice(list(COMPARE), 2)}
        for name in rng.choice(list(bounds), 2)
    }


def test_ranges_keep_what_pandas_does(store, new_twin):
    twin, rng = new_twin(), np.random.default_rng(0)
    twin.load(signed_events(0))
    twin.load(signed_events(1))
    frame = pd.DataFrame(signed_events(0) + signed_events(1)).sort_values("time", kind="stable")
    table, rows = store.table(twin.table), pa.table({"user": USERS, "time": [at(9999)] * 3})
    for trial in range(60):
        where, last, kept = random_ranges(rng), int(rng.choice([3, 5000])), frame
        for name, bounds in where.items():
            for key, bound in bounds.items():
                kept = kept[COMPARE[key](kept[name], bound)]
        expected = [id for user in USERS for id in kept[kept.user == user].id.tail(last)]
        assert table.scan(USERS, where=where, last=last)["id"].tolist() == expected, where
        if trial % 10 == 0:
            (batch,) = JoinedDataset(table, rows, where=where, last=last)
            assert batch.history["id"].tolist() == expected, where


@pytest.fixture
def table(tmp_path):
    events = {
        "user": [1, 1, 1],
        "time": [at(0), at(1), at(2)],
        "n": [2**60, 2**60 + 1, None],
        "tag": ["<b>", "a=b", "c"],
    }
    load_events(pa.table(events), tmp_path, "t", user="user", time="time")
    return Store.open(tmp_path).table("t")


def test_a_bound_is_exact_whatever_its_size(table):
    for bounds, count in [
        ({">": 2**60}, 1), ({">": str(2**60)}, 1), ({"<": 2**70}, 2), ({">": 2**70}, 0),
        ({">=": -np.inf}, 2), ({"<=": torch.tensor(2**60)}, 1),
    ]:  # fmt: skip
        assert len(table.scan([1], where={"n": bounds})["n"]) == count, bounds


@pytest.mark.parametrize(
    "where",
    [
        {"n": {}}, {"n": {"min": 1}}, {"n": {">": None}}, {"n": {">": float("nan")}},
        {"n": {">": [1, 2]}}, {"n": {">": "many"}}, {"tag": {">": "a"}}, {"time": {">": 5}},
    ],
)  # fmt: skip
def test_a_range_that_means_nothing_is_refused(table, where):
    with pytest.raises(MutoscopeError):
        table.scan([1], where=where)


def test_the_command_takes_ranges_and_values_that_look_like_them(table, tmp_path):
    def tags(*filters):
        flags = [f"--where={each}" for each in filters]
        command = ["scan", "1", "--store", str(tmp_path), "--table", "t", "--json", *flags]
        printed = CliRunner().invoke(app, command, catch_exceptions=False).stdout
        return [event["tag"] for event in json.loads(printed)["events"]]

    assert tags("time>2025-03-14", "time <= 2025-03-14T00:00:01Z") == ["a=b"]
    assert tags("tag=<b>", "tag=a=b") == ["<b>", "a=b"]
    with pytest.raises(MutoscopeError, match="values or one range"):
        tags("n>1", "n=5")


def test_a_batch_s_times_bound_a_scan(table):
    micros = START_US + np.array([0, 1, 1_000_001])
    for times in (micros, torch.from_numpy(micros), micros.tolist(), pd.Series(micros)):
        assert np.diff(table.scan([1, 1, 1], before=times).offsets).tolist() == [0, 1, 2]
        assert np.diff(table.scan([1, 1, 1], after=times).offsets).tolist() == [3, 2, 1]
    assert table.scan([1, 1], before=torch.tensor(START_US + 1)).offsets.tolist() == [0, 1, 2]
    assert table.scan([1], where={"time": {">": START_US}}).offsets[-1] == 2


def test_integers_of_another_unit_are_not_misread(table, tmp_path):
    for number in (START_US // 10**6, START_US // 1000, START_US * 1000, 20250314):
        for times in (number, np.array([number]), torch.tensor([number])):
            with pytest.raises(MutoscopeError, match="another unit"):
                table.scan([1], before=times)
    assert table.scan([1], before=str(START_US // 10**6 + 1)).offsets[-1] == 1

    steps = pa.table({"user": [1, 1, 1], "time": [1, 2, 3]})
    load_events(steps, tmp_path, "steps", user="user", time="time")
    early = Store.open(tmp_path).table("steps")
    assert early.scan([1], before=torch.tensor([3_000_000])).offsets[-1] == 2
