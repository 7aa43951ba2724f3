"""`python -m promises.record NAME`, from `tests/`, adds today's formats to `stored/`.

Run it when a format changes. An archive that a release has written is never replaced.
"""

import asyncio
import json
import os
import signal
import subprocess
import sys
import tarfile
import tempfile
from datetime import timedelta
from pathlib import Path

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq
import torch

import mutoscope
from fleet import wait_for
from histories import CROWD, Twin, at, make_events
from mutoscope.bus.connection import open_connection
from mutoscope.bus.link import Link
from mutoscope.live.jetstream import Streams
from mutoscope.live.validation import check_events
from mutoscope.models.builtin.reader import Reader
from mutoscope.models.builtin.unet import MotionUNet
from mutoscope.models.builtin.weights import save_weights
from mutoscope.sequences import Store, backup, drop, forget, load_events, retain, rollback
from mutoscope.stack import postgres
from samples import TINY
from stacks import Stack

STORED = Path(__file__).with_name("stored")
PARTS = {"reader": Reader, "teacher": MotionUNet, "student": MotionUNet}


def filling(name):
    """One number for each tensor, so that the weights take no room in an archive."""
    return sum(name.encode()) % 1000 / 8


def as_json(value):
    return msgspec.json.decode(msgspec.json.encode(value))


def record_undoing(url, client, facts):
    """Table `u` has partitions, a replaced span, later columns and a rollback. `gone` went."""
    with tempfile.TemporaryDirectory() as log, Store.connect(url) as store:
        for day in range(2):
            events = make_events(day, 30, CROWD, (86_400 * day, 86_400 * day + 9), 100 * day)
            (path := Path(log, f"day=2025-03-{14 + day}")).mkdir()
            pq.write_table(pa.Table.from_pylist(events), path / "0.parquet")
        load_events(log, url, "u", user="user", time="time")
        client.send_events("u", make_events(2, 9, CROWD, (0, 9), 200))
        twin = Twin(url, "u")
        twin.load(make_events(3, 9, CROWD, (0, 5), 300), replace_from=at(0), replace_until=at(5))
        drop(url, "u", partition="2025-03-15")
        drop(url, "u", column="action")
        twin.load([{"user": "7", "time": at(1), "id": "x", "action": 5}], types={"id": "text"})
        rollback(url, "u", 1)
        facts["versions"] = [version_of(store, number) for number in range(1, 7)]
    Twin(url, "gone").load(make_events(0, 9))
    forget(url, "gone", ["ann"])
    drop(url, "gone")


def version_of(store, number):
    table = store.table("u", number)
    return as_json([table.columns, table.stats().partitions, table.scan(CROWD).events()])


async def leave_unread(url, schema):
    """A record that only the stream has."""
    batch = check_events([{"user": "unread", "time": 0, "action": "in the stream"}], schema)
    link = Link(await open_connection(url, "recorder"), "recorder")
    await Streams(link).publish("t", schema.identity, batch)
    await link.close()


def record(folder):
    facts = {"histories": {}}
    with Stack(folder / "data", "--record", "jobs") as stack:
        url = stack.facts["admin_nats_url"]
        with mutoscope.connect_blocking(url) as client, Store.connect(url) as store:

            def look():
                history = store.table("t").scan(CROWD)
                facts["histories"][history.token] = as_json(history.events())

            def send(number):
                before, events = store.table("t").token, make_events(number, 9, CROWD)
                client.send_events("t", [e | {"event_id": f"{number}.{e['id']}"} for e in events])
                wait_for(lambda: store.table("t").token != before)

            twin = Twin(url)
            twin.load(make_events(0, 60, CROWD), "day")
            forget(url, "t", ["ann"])
            send(1), look()
            twin.load(make_events(2, 50, CROWD), "day")
            retain(url, "t", length=6, tokens=timedelta(days=36_500))
            retain(url, "t")
            send(3), look()
            record_undoing(url, client, facts)
            backup(url, "t", folder / "backup")
            client.label(client.animate(TINY, "sway", user="bo", job_id="job").job_id, saved=True)
            facts["caller"] = vars(stack.new_caller())
            stack.until(stack.background(job_id="later"), "succeeded")
            facts["jobs"] = json.loads(stack.command("jobs", "--json").stdout)
            dump = [max(postgres.installations().items())[1] / "pg_dump", "--inserts", "--no-owner"]
            lines = subprocess.check_output([*dump, stack.facts["postgres_url"]], text=True).split(
                "\n"
            )
            (folder / "ledger.sql").write_text(
                "\n".join(n for n in lines if not n.startswith("\\"))
            )
            schema = store.table("t")._schema
            pid = next(p["pid"] for p in stack.facts["processes"] if p["service"] == "store")
            os.kill(pid, signal.SIGSTOP)
            asyncio.run(leave_unread(url, schema))
            facts["api_key"] = stack.key
    for part, kind in PARTS.items():
        for name, tensor in (network := kind()).state_dict().items():
            torch.nn.init.constant_(tensor, filling(name))
        save_weights(network, folder / "weights", part)
    (folder / "facts.json").write_text(json.dumps(facts))


def anonymous(member):
    if member.name.endswith((".log", "data/postgres")):
        return None
    return member.replace(uid=0, gid=0, uname="", gname="", deep=False)


if __name__ == "__main__":
    with (
        tempfile.TemporaryDirectory() as name,
        tarfile.open(STORED / f"{sys.argv[1]}.tar.xz", "x:xz") as archive,
    ):
        record(Path(name))
        archive.add(name, ".", filter=anonymous)
