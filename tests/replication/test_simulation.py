"""A few of the seeds that `make chaos` runs, and for each mechanism one that fails without it."""

import numpy as np
import pytest
from chaos.replicas.run import play
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from mutoscope.protocol.ids import user_id
from mutoscope.replication import actions, cursor, replica
from mutoscope.replication.membership import Membership, Quorum, shard_of
from mutoscope.replication.replica import Replica
from mutoscope.sequences.values import shards_of, user_keys

LOST = "An acknowledged event is always on some disk"
RARE = (3851, 4227, 7685, 8610, 14583, 15030)  # several faults meet in each


def test_no_seed_breaks_a_promise():
    seeds = [*range(200), *RARE]
    assert [(seed, broken) for seed in seeds if (broken := play(seed)[0])] == []


def test_a_seed_gives_the_same_run_again():
    assert play(7) == play(7)


def acknowledges_early(self, fetch, entries, now_s, real=Replica.fetched):
    receipts = [entry.record.receipt for entry in entries if entry.record.receipt]
    return [actions.Acknowledge(receipts), *real(self, fetch, entries, now_s)]


def ignores_times(self, entry, real=cursor.Cursor.past):
    return replace(real(self, entry), at_ns=0)


@pytest.mark.parametrize(
    ("owner", "name", "fault", "promise", "seeds"),
    [
        (Replica, "fetched", acknowledges_early, LOST, range(20)),
        (Quorum, "_needed", lambda self, shards: {0}, LOST, range(50)),
        (Replica, "copied", lambda *_: [actions.Adopt()], LOST, range(200)),
        (cursor.Cursor, "shared_with", lambda self, _: self.serial, LOST, range(200)),
        (replica, "outranks", lambda *_: False, "Every replica ends with every", range(200)),
        (cursor.Cursor, "past", ignores_times, "Every replica ends with every", range(1000)),
        (replica, "RepeatCommand", lambda: actions.Acknowledge([]), "All shards end", range(1000)),
        (Membership, "safe_to_purge", lambda *_: 2**60, "The stores mend themselves", range(200)),
        (Membership, "safe_to_purge", lambda *_: 0, "Logs are flushed, and the stream", range(20)),
    ],
)
def test_a_checker_fails_without_its_mechanism(monkeypatch, owner, name, fault, promise, seeds):
    monkeypatch.setattr(owner, name, fault)
    assert any((play(seed)[0] or "").startswith(promise) for seed in seeds)


@given(st.integers(-(2**63) + 1, 2**63 - 1) | st.text(), st.integers(1, 1000))
def test_a_gateway_and_a_store_agree_on_a_users_shard(user, shards):
    assert shard_of(user, shards) == shards_of(user_keys(np.array([user_id(user)])), shards)[0]
