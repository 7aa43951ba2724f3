"""An index never changes or passes to another value, whatever becomes of its table."""

import random
import shutil
import tarfile
from collections import Counter
from datetime import timedelta

import numpy as np
import pyarrow as pa
import pytest
import torch
from xxhash import xxh3_64_intdigest

from histories import CROWD, at, files_with
from hosted import InFolder, OnBus
from mutoscope import MutoscopeError
from mutoscope.sequences import (
    Store,
    backup,
    compact,
    drop,
    forget,
    load_events,
    restore,
    retain,
    rollback,
    shared_vocabulary,
)
from mutoscope.sequences.manifest import read_manifest, write_manifest
from mutoscope.sequences.operations.reshard import reshard
from promises.record import STORED

ASKED = [("user", 1), ("item", 1), ("item", 3), ("shop", 1), ("tags", 2), (("shop", "tags"), 2)]


def spelling(value):
    return None if value is None else str(value).removesuffix(".0")


def hash_of(text):
    return (xxh3_64_intdigest(text.encode()) + 2**63) % 2**64 - 2**63


def values_in(events, columns):
    for event in events:
        for column in [columns] if isinstance(columns, str) else columns:
            cell = event.get(column)
            yield from filter(None, map(spelling, cell if isinstance(cell, list) else [cell]))


def put(store, table="t", **columns):
    count = len(next(iter(columns.values())))
    events = pa.table({"user": ["u"] * count, "time": [at(0)] * count} | columns)
    load_events(events, store, table, user="user", time="time", allow_repeats=True)


class Life:
    """A table that suffers random operations, and the lists that a vocabulary should be."""

    def __init__(self, world, seed, scratch):
        self.world, self.rng, self.scratch = world, random.Random(seed), scratch
        self.lists = {asked: [] for asked in ASKED}
        self.counts = {asked: Counter() for asked in ASKED}
        self.forgotten, self.tokens, self.arrived, self.steps = set(), [], [], 0

    @property
    def table(self):
        return self.world.store.table("t")

    def events(self):
        rng, most = self.rng, 12 + 3 * self.steps
        return [
            {
                "user": rng.choice([*CROWD, f"user {rng.randrange(most)}"]),
                "time": at(rng.randrange(100)),
                "item": f"item {rng.randrange(most)}",
                "shop": rng.randrange(1, most),
                "tags": [rng.randrange(1, most) for _ in range(rng.randrange(1, 3))],
            }
            for _ in range(rng.randrange(1, 12))
        ]

    def arrive(self, events):
        self.arrived += (events := [e for e in events if e["user"] not in self.forgotten])
        for (columns, least), listed in self.lists.items():
            (counts := self.counts[columns, least]).update(values_in(events, columns))
            new = [value for value in counts if counts[value] >= least and value not in listed]
            listed += sorted(new, key=hash_of)

    def load(self, change=lambda shop: shop, **options):
        events = [event | {"shop": change(event["shop"])} for event in self.events()]
        load_events(
            pa.Table.from_pylist(events), self.world.writable, "t", user="user", time="time",
            allow_repeats=True, **options,
        )  # fmt: skip
        self.arrive(events)

    def reload(self):
        self.load(partition=self.rng.choice("ab"))

    def replace(self):
        self.load(replace_from=at(0), replace_until=at(60))

    def widen(self):
        kind = self.table.columns["shop"]
        if kind == "text" or (self.rng.random() < 0.5 and kind == "integer"):
            self.load(types={"shop": "text"})
        else:
            self.load(lambda shop: shop + 0.5)

    def send(self):
        kept = {"user", *self.table.columns}
        events = [{k: v for k, v in e.items() if k in kept} for e in self.events()]
        self.world.send("t", events)
        self.arrive(events)
        if isinstance(self.world, OnBus):
            self.world.flush("t")  # which waits for every replica

    def flush(self):
        self.world.flush("t")

    def drop(self):
        if partitions := self.table.stats().partitions:
            drop(self.world.writable, "t", partition=partitions[0])
        elif "item" in self.table.columns:
            drop(self.world.writable, "t", column="item")

    def roll_back(self):
        table = self.table
        to = self.rng.randint(table.stats().oldest_version, table.version)
        rollback(self.world.writable, "t", to)

    def forget(self):
        self.forgotten.update(users := [self.rng.choice(self.arrived)["user"] for _ in range(2)])
        forget(self.world.writable, "t", users)
        if isinstance(self.world, InFolder):
            self.world.restart()  # as no stream tells its log's writer

    def compact(self):
        compact(self.world.writable, "t")

    def retain(self):
        policy = self.rng.choice([{"length": 1, "tokens": timedelta(0)}, {"versions": 2}])
        retain(self.world.writable, "t", **policy)
        retain(self.world.writable, "t")

    def restore(self):
        backup(self.world.writable, "t", place := self.scratch / f"backup-{self.steps}")
        restore(self.world.writable, "t", place, replace=True)

    def reshard(self):
        if isinstance(self.world, InFolder):
            shards = [self.scratch / f"{self.steps}-{n}" for n in range(3)]
            reshard([[self.world.writable]], shards)
            shutil.rmtree(self.world.writable)
            reshard([[each] for each in shards], [self.world.writable])
            self.world.restart()

    def live(self, steps):
        self.load()
        usual = [self.load, self.reload, self.send, self.send, self.forget, self.compact]
        others = [self.replace, self.widen, self.flush, self.drop, self.roll_back, self.retain]
        for self.steps in range(steps):
            self.rng.choice([*usual, *others, self.restore, self.reshard])()
            self.check(table := self.table, {k: len(v) for k, v in self.lists.items()})
            self.tokens.append(
                (table.token, table.version, {k: len(v) for k, v in self.lists.items()})
            )
            token, version, lengths = self.rng.choice(self.tokens)
            if version >= table.stats().oldest_version:
                self.check(self.world.store.table("t", token=token), lengths)

    def check(self, table, lengths):
        users = table.text("user", table.users())
        histories = zip(users, table.scan(users).events(), strict=True)
        visible = [event | {"user": user} for user, events in histories for event in events]
        allowed = [event for event in self.arrived if event["user"] not in self.forgotten]
        for (columns, least), listed in self.lists.items():
            if columns == "item" and "item" not in table.columns:
                continue
            vocabulary = table.vocabulary(columns, min_count=least)
            expected = listed[: lengths[columns, least]]
            assert vocabulary.hashes.tolist() == list(map(hash_of, expected))
            found = list(map(spelling, vocabulary.values.tolist()))
            assert all(a in (None, b) for a, b in zip(found, expected, strict=True))
            shown, kept = set(values_in(visible, columns)), set(values_in(allowed, columns))
            assert shown & set(expected) <= set(found) <= kept | {None}
            assert least > 1 or shown <= set(expected)
            places = np.flatnonzero(~vocabulary.holes)
            assert vocabulary.indices(vocabulary[places]).tolist() == places.tolist()


@pytest.mark.parametrize("seed", range(1, 4))
def test_indices_stay_put_through_any_operations(world, tmp_path, seed):
    Life(world, seed, tmp_path).live(20)


def test_indices_stay_put_on_shards_and_replicas(fleet, tmp_path):
    with OnBus(fleet, shards=2, replicas=2) as world:
        Life(world, 11, tmp_path).live(14)


def test_a_load_comes_after_the_live_events_that_overtook_it(fleet):
    with OnBus(fleet, shards=2) as world:
        put(world.writable, item=["first"])
        seen = []

        def overtake(stage, _):
            if stage == "send to the stores":
                world.send("t", [{"user": "v", "time": at(1), "item": "live"}])
                seen.append(world.store.table("t").vocabulary("item").values.tolist())

        events = pa.table({"user": ["u"], "time": [at(2)], "item": ["loaded"]})
        load_events(events, world.writable, "t", progress=overtake)
        values = world.store.table("t").vocabulary("item").values.tolist()
        assert values == ["first", "live", "loaded"] and seen[0] == values[: len(seen[0])]


def test_a_forgotten_value_leaves_a_hole_and_none_of_its_bytes(world):
    store, number = world.writable, 0x1122334455667788
    put(store, user=["zelda", "zelda"], item=["secret", "hat"], phone=[number, number])
    put(store, user=["ann", "ann"], item=["bag", "hat"], phone=[1, 2])
    before = {name: world.store.table("t").vocabulary(name) for name in ("user", "item", "phone")}
    forget(store, "t", ["zelda"])
    compact(store, "t")
    for name, gone in {"user": "zelda", "item": "secret", "phone": number}.items():
        vocabulary, values = world.store.table("t").vocabulary(name), before[name].values.tolist()
        assert vocabulary.values.tolist() == [None if each == gone else each for each in values]
        assert vocabulary.holes.sum() == 1 and vocabulary.indices(gone) == -1
    assert files_with(store, "zelda", "secret", str(number)) == []
    assert not any(number.to_bytes(8, "little") in p.read_bytes() for p in files_with(store, ""))
    put(store, item=["secret"])
    assert (
        world.store.table("t").vocabulary("item").values.tolist() == before["item"].values.tolist()
    )


def test_tables_share_a_vocabulary_that_extends_the_last(world):
    def both(extends, **options):
        tables = {world.store.table("a"): "item", world.store.table("b"): ["sku"]}
        return shared_vocabulary(tables, extends=extends, **options)

    put(world.writable, "a", item=[1, 2])
    put(world.writable, "b", sku=["2", "x"])
    first = both(None)
    assert len(first) == 3 and first.indices(2) == first.indices("2")
    assert both(None, min_count=2).values.tolist() == [2]
    put(world.writable, "b", sku=list("abcdef"))
    put(world.writable, "a", item=[3])
    second = both(torch.from_numpy(first.hashes))
    assert len(second) == 10 and second.values[:3].tolist() == first.values.tolist()
    ids = world.store.table("b").scan(["u"])["sku"]
    assert list(map(str, second[second.indices(ids)])) == list("2xabcdef")


@pytest.mark.parametrize(
    ("column", "options"),
    [
        ("item", {"min_count": 0}),
        ("item", {"min_count": 101}),
        ("user", {"min_count": 2}),
        ("item", {"extends": ["hat"]}),
        ("item", {"extends": [5, 5]}),
        ([], {}),
    ],
)
def test_bad_options_are_refused(world, column, options):
    put(world.writable, item=["hat"])
    with pytest.raises(MutoscopeError):
        world.store.table("t").vocabulary(column, **options)


def test_damaged_tallies_are_reported(world):
    put(world.writable, user=["u", "v"], item=["hat", "bag"])
    forget(world.writable, "t", ["u"])
    compact(world.writable, "t")
    for path in world.writable.glob("t/tallies-*/*"):
        path.write_bytes(path.read_bytes()[::-1])
    with pytest.raises(MutoscopeError, match="damaged"):
        world.store.table("t").vocabulary("item")


@pytest.mark.parametrize("first", ["send", "forget", "reshard", "restore"])
def test_a_store_of_format_2_starts_from_its_ascending_values(tmp_path, first):
    with tarfile.open(STORED / "format-2.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    world = InFolder(store := tmp_path / "data" / "store")
    table, names = world.store.table("t"), ("user", "id", "action", "price", "tags")
    users = table.text("user", table.users())
    events = [event for history in table.scan(users).events() for event in history]
    start = {"user": sorted(users)} | {
        name: sorted(set(values_in(events, name)), key=str if name == "action" else float)
        for name in names[1:]
    }
    for name in names:
        assert list(map(spelling, table.vocabulary(name).values.tolist())) == start[name]
    life = Life(world, 0, tmp_path)
    late = {"user": "0", "time": at(0), "id": -1, "action": "add", "price": 0.125, "tags": [-1]}
    operations = {
        "send": lambda: world.send("t", [late]),
        "forget": lambda: forget(store, "t", users[:3]),
        "reshard": life.reshard,
        "restore": life.restore,
        "compact": life.compact,
        "roll back": lambda: rollback(store, "t", 1),
        "retain": lambda: retain(store, "t", versions=1, length=1),
    }
    known = {name: list(map(hash_of, start[name])) for name in names}
    # The first records the order, so the others need not all follow each of them.
    later = operations if first == "send" else ["forget", "compact"]
    for deed in dict.fromkeys([first, *later]):
        operations[deed]()
        for name, hashes in known.items():
            known[name] = world.store.table("t").vocabulary(name).hashes.tolist()
            assert known[name][: len(hashes)] == hashes
        with Store.open(store) as opened:
            ids = opened.table("t").scan(CROWD)["id"]
            assert (opened.table("t").vocabulary("id").indices(ids) >= 0).all()


def as_format_2_left_it(store):
    manifest = read_manifest(store / "t")
    manifest.baseline = None
    write_manifest(store / "t", manifest)


def test_old_integer_users_keep_their_order_when_a_name_joins_them(world):
    put(world.writable, user=[100, 9, 20])
    as_format_2_left_it(world.writable)
    world.flush("t")
    put(world.writable, user=["ann"] * 3)
    assert world.store.table("t").vocabulary("user").values.tolist() == ["9", "20", "100", "ann"]


def test_old_shards_warn_until_a_reshard_has_recorded_their_order(fleet, tmp_path):
    put(tmp_path / "one", user=CROWD, item=[f"item {user}" for user in CROWD])
    items, old, new = sorted(f"item {user}" for user in CROWD), OnBus(fleet, 2), OnBus(fleet, 3)
    reshard([[tmp_path / "one"]], folders := [old.path(n) for n in range(2)])
    for folder in folders:
        as_format_2_left_it(folder)
    with old, pytest.warns(UserWarning, match="reshard"):
        assert old.store.table("t").vocabulary("item").values.tolist() == items
    reshard([[folder] for folder in folders], [new.path(n) for n in range(3)])
    with new:
        forget(new.writable, "t", ["105"])
        compact(new.writable, "t")
        items[items.index("item 105")] = None
        assert new.store.table("t").vocabulary("item").values.tolist() == items
