"""Forgetting, retention, backups and exports, in a folder."""

import json
import shutil
import time
from contextlib import nullcontext
from datetime import UTC, datetime, timedelta

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fleet import command
from histories import CROWD, USERS, Twin, at, files_with, make_events
from mutoscope import MutoscopeError
from mutoscope.join import JoinedDataset
from mutoscope.sequences import (
    Store,
    backup,
    compact,
    create_table,
    export,
    forget,
    load_events,
    restore,
    retain,
)
from mutoscope.sequences.operations.reshard import reshard


def secret(what):
    return [{"user": "zelda", "time": at(5), "action": f"secret {what}", "id": 1}]


def test_a_forgotten_user_is_gone_at_once_and_after_a_compaction_from_every_file(world, twin):
    twin.load(make_events(3, 5) + secret("old"), "private")
    twin.load(make_events(4, 5) + secret("loaded"), "private")
    world.send("t", secret("flushed"))
    world.flush("t")
    world.send("t", secret("in the log"))
    pinned, live = world.store.table("t", 3), world.store.table("t")
    token = live.scan(["zelda"]).token
    assert pinned.scan(["zelda"]).offsets[-1] == 1 and live.scan(["zelda"]).offsets[-1] == 3

    forget(world.writable, None, ["zelda"])
    assert pinned.scan(["zelda"]).events() == live.scan(["zelda"], token=token).events() == [[]]
    assert set(live.vocabulary("action").values) == {"buy", "view", None}
    assert "zelda" not in live.vocabulary("user").values
    assert len(files_with(world.writable, "secret", "zelda")) > 3

    compact(world.writable, "t")
    world.send("t", secret("late"))
    again = load_events(pa.Table.from_pylist(secret("again")), world.writable, "t")
    assert again.events == 0 and "forgotten" in again.warnings[0]
    assert files_with(world.writable, "secret", "zelda") == []
    assert twin.agrees(world.store.table("t"), CROWD)


def test_retention_drops_events_at_once_and_their_bytes_with_their_tokens(world):
    now = datetime.now(UTC)
    events = [{"u": 1, "t": now - timedelta(days=9 - n), "note": f"note {n}"} for n in range(9)]
    load_events(pa.Table.from_pylist(events), world.writable, "t", user="u", time="t")
    server = world.store.table("t")
    token = server.token

    def notes(**options):
        return [n[-1] for n in world.store.table("t").scan([1], **options).text("note")]

    assert retain(world.writable, "t", age=timedelta(days=4.5)).tokens_s == 7 * 86_400
    assert notes() == list("5678") and len(notes(token=token)) == 9
    retain(world.writable, "t", length=2, tokens=timedelta(seconds=0.5))
    time.sleep(0.5)
    compact(world.writable, "t")
    assert notes() == list("78") and files_with(world.writable, "note 0", "note 6") == []
    with pytest.raises(MutoscopeError, match=f"{token} has expired"):
        JoinedDataset(world.store.table("t"), pa.table({"u": [1], "token": [token]}))
    with pytest.raises(MutoscopeError, match="retention has dropped"):
        world.store.table("t", 1)
    assert server.scan([1]).offsets[-1] == 2


def test_a_token_that_is_not_the_tables_is_refused(world, twin):
    Twin(world.writable, "other").load(make_events(0, 5))
    table = world.store.table("t")
    token = table.token
    assert table.scan(USERS, token=f" {token.upper()}").offsets[-1]
    for wrong, cause in {
        token[:-1]: "no token",
        token[:20] + "f" + token[21:]: "no token",
        world.store.table("other").token: "not of the table t",
    }.items():
        with pytest.raises(MutoscopeError, match=cause):
            table.scan(USERS, token=wrong)


def test_rows_in_a_file_carry_tokens_and_a_dataset_keeps_to_its_moment(world, twin, tmp_path):
    table, before = world.store.table("t"), len(twin.history("ann"))
    token = table.token
    world.send("t", twin.sent([{"user": "ann", "time": at(0), "id": None}]))
    (rows := tmp_path / "rows.csv").write_text(f"User;Token\nann;{token}\n\nann;\n")
    dataset = JoinedDataset(table, rows, columns=["id"])
    state = dataset.state_dict()
    world.send("t", make_events(9, 50))
    (resumed := JoinedDataset(table, rows, columns=["id"])).load_state_dict(state)
    for each in (dataset, resumed):
        (batch,) = each
        assert batch.history.lengths.tolist() == [before, before + 1]
        assert batch.history.missing["id"].sum() == 1


def test_a_restore_checks_every_file_and_forgets_again_though_the_store_is_lost(
    world, twin, tmp_path
):
    token = world.store.table("t").token
    backup(world.writable, "t", saved := tmp_path / "saved")
    world.send("t", make_events(8, 5))
    later = world.store.table("t").token
    forget(world.writable, "t", ["ann"])
    with pytest.raises(MutoscopeError, match="not empty"):
        backup(world.writable, "t", saved)
    with pytest.raises(MutoscopeError, match="--replace"):
        restore(world.writable, "t", saved)
    shutil.rmtree(world.writable)

    for path in (path for path in saved.rglob("*") if path.is_file() and path.stat().st_size):
        whole = path.read_bytes()
        path.write_bytes(whole[:-9] + bytes([whole[-9] ^ 1]) + whole[-8:])
        with pytest.raises(MutoscopeError, match="damaged"):
            restore(world.writable, "t", saved)
        path.write_bytes(whole)
    assert not (world.writable / "t").exists()

    restore(world.writable, "copy", saved)
    table = Store.open(world.writable).table("copy")
    assert table.scan(["ann"]).events() == [[]] and twin.agrees(table, CROWD[1:])
    assert table.scan(["7"], token=token).events() == [twin.history("7")]
    with pytest.raises(MutoscopeError, match="newer than the backup"):
        table.scan(["7"], token=later)


def test_a_backup_that_its_table_cannot_record_is_whole_and_says_so(world, twin, tmp_path):
    (lock := world.writable / "t" / "notes.lock").unlink(missing_ok=True)
    lock.mkdir()  # which not even root can write to
    (warning,) = backup(world.writable, "t", tmp_path / "saved").warnings
    restore(tmp_path / "other", "t", tmp_path / "saved")
    assert "will not reach it" in warning and twin.agrees(Store.open(tmp_path / "other").table("t"))


def test_an_age_that_may_be_in_months_trims_nothing(world, twin):
    done = command("events", "retain", "--age", "6m", "--store", world.writable, "--table", "t")
    assert "minutes or months" in done.stderr and twin.agrees(world.store.table("t"))


def test_an_export_loads_as_the_same_table(world, twin, tmp_path):
    file = tmp_path / "out" / "t.parquet"
    assert export(world.store.table("t"), file) == 400
    assert pq.read_schema(file).field("time").type == pa.timestamp("us", "UTC")
    load_events(file, world.writable, "again", user="user", time="time")
    assert twin.agrees(world.store.table("again"), CROWD)


def test_resharding_there_and_back_keeps_every_version_and_token(world, twin, tmp_path):
    token, three = world.store.table("t", 1).token, [tmp_path / str(n) for n in range(3)]
    reshard([[world.writable]], three)
    with pytest.raises(MutoscopeError, match="shard 1 of 3"):
        Store.open(three[1]).table("t")
    with pytest.raises(MutoscopeError, match="each shard of t once"):
        reshard([[folder] for folder in three[:2]], [tmp_path / "one"])
    reshard([[folder] for folder in three], [tmp_path / "one"])
    table = Store.open(tmp_path / "one").table("t")
    assert twin.agrees(table, CROWD)
    assert table.scan(CROWD, token=token).events() == [twin.history(user, 1) for user in CROWD]


def test_the_commands_look_after_a_folder(world, twin, tmp_path):
    def run(*arguments):
        done = command("events", *arguments, "--store", world.writable, "--table", "t", "--json")
        assert done.returncode == 0, done.stderr
        return json.loads(done.stdout)

    assert run("backup", tmp_path / "saved")["version"] == 2
    assert run("retain", "--length", 1, "--age", "9000 Days")["retention"]["age_s"] == 9000 * 86_400
    assert run("export", tmp_path / "t.parquet")["events"] == len(world.store.table("t").users())
    assert run("restore", tmp_path / "saved", "--replace")["version"] == 2
    assert twin.agrees(world.store.table("t"), CROWD)


ODD = [
    "a.b",
    "*",
    ">",
    'it\'s "so"',
    "../up",
    "a/b\\c",
    "two\nlines",
    "$1; DROP TABLE rows",
    "=1+1",
]


def test_odd_users_columns_and_partitions_stay_text_and_odd_tables_are_refused(world, tmp_path):
    events = [{"u": name, "t": at(0), **dict.fromkeys(ODD, name)} for name in ODD]
    for name in ODD:
        with pytest.raises(MutoscopeError, match="no table name"):
            create_table(world.writable, name, user="u", time="t", types={})
        with (
            nullcontext()
            if name.isprintable()
            else pytest.raises(MutoscopeError, match="no partition")
        ):
            load_events(
                pa.Table.from_pylist(events),
                world.writable,
                "t",
                user="u",
                time="t",
                partition=name,
            )
    world.send("t", events)
    forget(world.writable, "t", ["*"])
    compact(world.writable, "t")
    export(world.store.table("t"), tmp_path / "t.parquet")
    found = pq.read_table(tmp_path / "t.parquet").to_pylist()
    assert sorted(found, key=lambda e: ODD.index(e["u"])) == [
        e for e in events for _ in ODD if e["u"] != "*"
    ]
    assert world.store.table("t").stats().partitions == [name for name in ODD if name.isprintable()]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["store", "t.parquet"]
