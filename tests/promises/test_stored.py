"""Every archive in `stored/` opens whole, and a later format than we know is left alone."""

import asyncio
import json
import re
import tarfile

import asyncpg
import pytest

import mutoscope
from fleet import command
from histories import CROWD
from mutoscope.join import JoinedDataset
from mutoscope.models.builtin.weights import load_weights
from mutoscope.sequences import Store, compact, restore
from promises.record import PARTS, STORED, as_json, filling
from stacks import Http, Stack


@pytest.fixture(params=sorted(STORED.glob("*.tar.xz")), ids=lambda path: path.name)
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


def test_the_weights_load(stored):
    for part, kind in PARTS.items():
        for name, tensor in load_weights(kind(), stored / "weights", part).state_dict().items():
            assert (tensor == filling(name)).all()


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
        assert len(now) == 2 and all(
            a.items() >= b.items() for a, b in zip(now, facts["jobs"]["jobs"], strict=True)
        )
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
