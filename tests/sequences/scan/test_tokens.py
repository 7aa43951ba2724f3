"""Whatever happens to a table, a token gives the history that it gave, or is refused by name."""

import tempfile
import time
from collections import Counter
from datetime import UTC, datetime, timedelta
from itertools import count

import pyarrow as pa
import pytest
from hypothesis import Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import (
    RuleBasedStateMachine,
    initialize,
    invariant,
    precondition,
    rule,
    run_state_machine_as_test,
)

from histories import at
from hosted import InFolder, OnBus
from mutoscope import MutoscopeError
from mutoscope.join import JoinedDataset
from mutoscope.sequences import backup, compact, forget, load_events, restore, retain

USERS = ["ann", "bo", "7", "007", "8", "9"]
NUMBERS = count()
seen_in_all = Counter()

drafts = st.lists(st.tuples(st.sampled_from(USERS), st.integers(0, 5)), min_size=1, max_size=12)


def events_of(draft):
    """Few times, so that many tie. `id` tells every event from every other."""
    return [
        {"user": user, "time": at(second), "id": (n := next(NUMBERS)), "item": f"item {n}"}
        for user, second in draft
    ]


class Machine(RuleBasedStateMachine):
    """`rows` is the table as a plain list of (partition, event), in order of arrival."""

    def __init__(self, world):
        super().__init__()
        self.world, self.table = world, f"t{next(NUMBERS)}"
        self.rows, self.ids, self.forgotten = [], set(), set()
        self.version, self.oldest, self.retention = 0, 1, {}
        self.sights = []  # a token, its version and its histories

    def histories(self):
        ordered = sorted((event for _, event in self.rows), key=lambda event: event["time"])
        own = ([e for e in ordered if e["user"] == user] for user in USERS)
        return [[{k: e.get(k) for k in ("time", "id", "item")} for e in each] for each in own]

    def hidden(self, histories):
        return [[] if u in self.forgotten else h for u, h in zip(USERS, histories, strict=True)]

    def new_version(self):
        self.version += 1
        self.oldest = max(self.oldest, self.version + 1 - self.retention.get("versions", 10**6))

    def trim(self):
        later = Counter()
        kept = set()
        for _, event in sorted(self.rows, key=lambda row: row[1]["time"])[::-1]:
            later[event["user"]] += 1
            is_old = "age" in self.retention and event["time"] < at(2)
            if not is_old and later[event["user"]] <= self.retention.get("length", 10**6):
                kept.add(event["id"])
        self.rows = [row for row in self.rows if row[1]["id"] in kept]
        self.new_version()

    @initialize(draft=drafts)
    def begin(self, draft):
        self.load(draft * 4, "a")

    @rule(draft=drafts, partition=st.sampled_from([None, "a", "b"]))
    def load(self, draft, partition):
        events = events_of(draft)
        keys = {"user": "user", "time": "time", "partition": partition, "allow_repeats": True}
        load_events(pa.Table.from_pylist(events), self.world.writable, self.table, **keys)
        self.rows = [row for row in self.rows if not partition or row[0] != partition]
        self.rows += [(partition, event) for event in events]
        self.new_version()

    @rule(draft=drafts, ids=st.lists(st.sampled_from([None, "x", "y", "z"]), min_size=12))
    def send(self, draft, ids):
        events = [e | {"event_id": i} for e, i in zip(events_of(draft), ids, strict=False)]
        del events[0]["item"]
        self.world.send(self.table, events)
        for event in events:
            if event["event_id"] is None or (event["user"], event["event_id"]) not in self.ids:
                self.rows.append((None, event))
            self.ids.add((event["user"], event["event_id"]))

    @rule(draft=drafts)
    def send_plainly(self, draft):
        self.send(draft, [None] * 12)

    @rule()
    def flush(self):
        self.world.flush(self.table)

    @rule()
    def compact(self):
        compact(self.world.writable, self.table)
        if self.retention.keys() & {"age", "length"}:
            self.trim()

    @rule(limits=st.sets(st.sampled_from(["age", "length", "versions"])))
    def retain(self, limits):
        # The cutoff moves with the clock, so the age is the table's for this trim alone.
        if "age" in limits:
            retain(
                self.world.writable, self.table, age=datetime.now(UTC) - at(1) - timedelta(0, 0.01)
            )
            self.retention = {"age": True}
            self.trim()
        self.retention = dict.fromkeys(limits - {"age"}, 4)
        retain(self.world.writable, self.table, **self.retention)
        self.trim()

    @precondition(lambda self: len(self.forgotten) < 2)
    @rule(user=st.sampled_from(USERS))
    def forget(self, user):
        forget(self.world.writable, self.table, [user])
        self.forgotten.add(user)

    @rule()
    def restart(self):
        self.world.restart()

    @rule()
    def back_up_and_restore(self):
        with tempfile.TemporaryDirectory() as folder:
            backup(self.world.writable, self.table, folder)
            restore(self.world.writable, self.table, folder, replace=True)

    @invariant()
    def a_scan_sees_all_that_was_acknowledged(self):
        until_s, expected = time.monotonic() + 5, self.hidden(self.histories())
        while (history := self.world.store.table(self.table).scan(USERS)).events() != expected:
            assert time.monotonic() < until_s, (history.events(), expected)
        if not self.sights or self.sights[-1][0] != history.token:
            self.sights.append((history.token, self.version, expected))

    @invariant()
    def every_token_gives_what_it_gave(self):
        table = self.world.store.table(self.table)
        kept = [(token, each) for token, version, each in self.sights if version >= self.oldest]
        for token, _, _ in self.sights[: len(self.sights) - len(kept)][-2:]:
            with pytest.raises(MutoscopeError, match=f"{token} has expired"):
                table.scan(USERS, token=token)
            seen_in_all["expired"] += 1
        tokens = [token for token, _ in kept for _ in USERS]
        expected = [history for _, each in kept for history in self.hidden(each)]
        assert table.scan(USERS * len(kept), token=tokens).events() == expected
        rows = pa.table({"user": USERS * len(kept), "token": pa.array(tokens, pa.string())})
        dataset = JoinedDataset(table, rows, columns=["id"], last=3, batch_size=10_000)
        assert [n for batch in dataset for n in batch.history["id"].tolist()] == [
            event["id"] for history in expected for event in history[-3:]
        ]
        for token, each in kept[:: max(len(kept) // 2, 1)]:
            old = self.world.store.table(self.table, token=token).scan(USERS, position=5)
            assert old.events() == [history[:5] for history in self.hidden(each)]
        seen_in_all["changed since"] += any(each != kept[-1][1] for _, each in kept)


def run(world, examples, steps):
    seen_in_all.clear()
    how = settings(max_examples=examples, stateful_step_count=steps, phases=[Phase.generate])
    run_state_machine_as_test(lambda: Machine(world), settings=how)
    assert seen_in_all["changed since"] > steps / 2


def test_in_a_folder(tmp_path):
    run(InFolder(tmp_path), examples=12, steps=20)
    assert seen_in_all["expired"]


def test_on_two_shards_behind_the_bus(fleet):
    with OnBus(fleet, shards=2) as world:
        run(world, examples=3, steps=15)
