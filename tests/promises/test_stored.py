"""Every archive in `stored/` opens whole, and a later format than we know is left alone."""

import asyncio
import json
import re
import tarfile

import asyncpg
import pyarrow as pa
import pytest

import mutoscope
from fleet import command
from histories import CROWD, Twin, make_events
from mutoscope.join import JoinedDataset
from mutoscope.models.builtin.weights import load_weights
from mutoscope.sequences import Store, compact, drop, load_events, restore, rollback
from promises.record import PARTS, STORED, as_json, filling, version_of
from stacks import Http, Stack

ARCHIVES = sorted(STORED.glob("*.tar.xz"))


@pytest.fixture(params=ARCHIVES, ids=lambda path: path.name)
def stored(request, tmp_path):
    with tarfile.open(request.param) as archive:
        archive.extractall(tmp_path / "stored", filter="data")
    return tmp_path / "stored"


def facts_of(stored):
    return json.loads((stored / "facts.json").read_text())


def is_whole(store, stored):
    table, histories = store.table("t"), facts_of(stored)["histories"]
    return {t: as_json(table.scan(CROWD, token=t).events()) for t in histories} == histories


def test_the_store_and_its_backup_give_every_history_again(stored, tmp_path):
    assert is_whole(Store.open(stored / "data" / "store"), stored)
    compact(stored / "data" / "store", "t")
    assert is_whole(Store.open(stored / "data" / "store"), stored)
    restore(tmp_path / "restored", "t", stored / "backup")
    assert is_whole(Store.open(tmp_path / "restored"), stored)


def test_a_reader_writes_nothing_so_the_folder_may_be_read_only(stored):
    def stamps():
        return {path: path.stat().st_mtime_ns for path in stored.rglob("*")}

    before = stamps()
    assert is_whole(Store.open(stored / "data" / "store"), stored) and stamps() == before


def test_a_stored_table_takes_a_reload_a_drop_and_a_rollback(stored):
    store = Store.open(folder := stored / "data" / "store")
    latest = store.table("t")
    history = latest.scan(CROWD).events()
    assert latest.stats().partitions == ["day"]
    assert load_events(
        pa.Table.from_pylist(make_events(9, 5)), folder, "t", partition="day"
    ).replaced
    drop(folder, "t", column="price")
    rollback(folder, "t", 1)
    rollback(folder, "t", latest.version)
    assert store.table("t").scan(CROWD).events() == history and is_whole(store, stored)


def test_what_was_dropped_or_rolled_back_reads_as_it_did(stored):
    if not (versions := facts_of(stored).get("versions")):
        pytest.skip("Format 2 had no drops or rollbacks.")
    store = Store.open(folder := stored / "data" / "store")
    assert [version_of(store, n + 1) for n in range(len(versions))] == versions
    assert "gone" not in store.tables()
    Twin(folder, "gone").load(make_events(0, 9))
    assert store.table("gone").scan(["ann"]).events() == [[]]


def test_the_weights_load(stored):
    for part, kind in PARTS.items():
        for name, tensor in load_weights(kind(), stored / "weights", part).state_dict().items():
            assert (tensor == filling(name)).all()


def includes(now, then):
    """Whether it has all that it had, whatever keys it has gained."""
    if isinstance(then, dict):
        return all(key in now and includes(now[key], value) for key, value in then.items())
    if isinstance(then, list):
        return len(now) == len(then) and all(map(includes, now, then))
    return now == then


def test_a_stack_goes_on_from_the_data_folder_and_the_ledger(stored, postgres):
    async def load_ledger():
        connection = await asyncpg.connect(postgres.url)
        await connection.execute((stored / "ledger.sql").read_text())
        await connection.close()

    asyncio.run(load_ledger())
    facts = facts_of(stored)
    with (
        Stack(stored / "data", "--workers", "0", MUTOSCOPE_POSTGRES_URL=postgres.url) as stack,
        Store.connect(stack.facts["reader_nats_url"]) as store,
    ):
        assert stack.key == facts["api_key"] and is_whole(store, stored)
        assert store.table("t").scan(["unread"]).text("action").tolist() == ["in the stream"]
        known = Http(stack.url, facts["caller"]["key"]).call("GET", "/v1/caller").json()
        assert known["name"] == facts["caller"]["name"]
        now = stack.call("GET", "/v1/animations").json()["jobs"]
        assert len(now) == 2 and includes(now, facts["jobs"]["jobs"])
        (batch,) = JoinedDataset(store.table("jobs"), postgres.url)
        assert batch.rows["saved"].tolist() == [True]


@pytest.mark.parametrize(
    "name",
    [
        "data/store/t/manifest.json",
        "data/store/t/notes.json",
        "backup/backup.json",
        "data/secrets.json",
        "weights/student.safetensors",
    ],
)
@pytest.mark.parametrize("stored", ARCHIVES[:1], indirect=True, ids=lambda path: path.name)
def test_a_later_format_is_refused_untouched(stored, tmp_path, name):
    def files():
        return {
            p: p.read_bytes() for p in stored.rglob("*") if p.is_file() and "lock" not in p.name
        }

    (path := stored / name).write_bytes(
        re.sub(rb'(format": ?"?)\d', rb"\g<1>9", path.read_bytes(), count=1)
    )
    before = files()
    with pytest.raises(mutoscope.MutoscopeError, match=r"format 9|later Mutoscope"):
        if name.startswith("data/store"):
            compact(stored / "data" / "store", "t")
        elif name.startswith("backup"):
            restore(tmp_path / "restored", "t", stored / "backup")
        elif name.startswith("weights"):
            load_weights(PARTS["student"](), stored / "weights", "student")
        else:
            raise mutoscope.MutoscopeError(
                command("up", "--data", stored / "data", "--model", "sleep:0", "--port", 0).stderr
            )
    assert files() == before
