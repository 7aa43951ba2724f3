"""Live events, jobs' rows and forgetting, through `mutoscope up`."""

import asyncio
import json
import os
import re
import signal
import subprocess
import sys
import time
from itertools import islice
from pathlib import Path

import nats
import numpy as np
import pyarrow as pa
import pytest

import mutoscope
from collector import Collector
from fleet import environment, wait_for
from histories import CROWD, Twin, at, files_with, make_events
from mutoscope.join import JoinedDataset
from mutoscope.live.publisher import LOOK_EVERY_S
from mutoscope.sequences import Store, create_table
from samples import TINY
from stacks import Stack


@pytest.fixture(scope="module")
def spans():
    with Collector() as collector:
        yield collector


@pytest.fixture(scope="module")
def stack(tmp_path_factory, spans):
    flags = ("--replicas", "2", "--record", "jobs", "--max-wait", "3600")
    with Stack(tmp_path_factory.mktemp("live"), *flags, **spans.settings) as started:
        started.admin = started.facts["admin_nats_url"]
        with Store.connect(started.facts["reader_nats_url"]) as started.store:
            yield started


@pytest.fixture
def client(stack):
    with mutoscope.connect_blocking(stack.facts["nats_url"]) as connected:
        yield connected


def stores(stack):
    processes = json.loads((stack.folder / "stack.json").read_text())["processes"]
    return [each["pid"] for each in processes if each["service"] == "store"]


def bare(stack, table, body):
    async def send():
        async with await nats.connect(stack.facts["nats_url"]) as bus:
            return await bus.request(f"mutoscope.v1.events.{table}", json.dumps(body).encode(), 10)

    return json.loads(asyncio.run(send()).data)


def test_events_come_three_ways_and_are_refused_while_no_store_can_sync(stack, client, spans):
    create_table(stack.admin, "clicks", user="user", time="time", types={"item": "text"})
    table, trace = stack.store.table("clicks"), "ab" * 16

    def event(second, **more):
        return {"user": "ann", "time": at(second).isoformat(), "item": str(second)} | more

    for pid in (frozen := stores(stack)):
        os.kill(pid, signal.SIGSTOP)
    try:
        refusal = stack.call("POST", "/v1/tables/clicks/events", json={"events": [event(0)]})
    finally:
        for pid in frozen:
            os.kill(pid, signal.SIGCONT)
    assert refusal.status_code == 503 and "no event was taken" in refusal.json()["error"]["message"]
    second = event(2, time=np.datetime64("2025-03-14T00:00:02"), item=np.int8(2))
    assert client.send_events("clicks", [second]) == 1
    assert bare(stack, "clicks", {"events": [event(3, event_id="a")] * 2}) == {"accepted": 2}
    headers = {"traceparent": f"00-{trace}-{'cd' * 8}-01"}
    posted = stack.call("POST", "/v1/tables/clicks/events", headers, json={"events": [event(1)]})
    assert posted.json() == {"accepted": 1}
    refused = bare(stack, "clicks", {"events": [event(9), event(9, item=[])]})["error"]
    assert refused["code"] == "invalid" and "events[1], column 'item'" in refused["message"]
    for name in ("absent", "a.b"):
        assert repr(name) in bare(stack, name, {"events": []})["error"]["message"]
    wait_for(lambda: table.scan(["ann"]).text("item").tolist() == ["1", "2", "3"], 5)
    embedded = Store.open(stack.folder / "store").table("clicks")
    wait_for(lambda: embedded.scan(["ann"]).events() == table.scan(["ann"]).events(), 5)

    def traced():
        own = ((service, s.name) for service, s in spans.spans if s.trace_id.hex() == trace)
        return sorted(own) == [("gateway", "events"), *[("store", "apply events")] * 2]

    wait_for(traced, 10)


def test_only_the_admin_changes_a_table(stack):
    with pytest.raises(mutoscope.MutoscopeError, match="admin_nats_url"):
        create_table(stack.facts["reader_nats_url"], "t", user="u", time="t", types={})


def test_a_job_becomes_an_event_and_a_row_that_sees_what_was_there_when_it_came(stack, client):
    def events():
        return stack.store.table("jobs").scan(["bo"]).text("prompt").tolist()

    wait_for(lambda: "jobs" in stack.store.tables(), 10)
    first = client.animate(TINY, "one", user="bo", job_id="first")
    client.animate(TINY, "one", user="bo", job_id="first")
    client.animate(TINY, "nobody's")
    client.animate(TINY, "anonymous", user="null")  # which must not hold up the others
    wait_for(lambda: events() == ["one"], 5)
    second = stack.post(prompt="two", user="bo").json()["job_id"]
    assert stack.job(second, "POST", "/labels", json={"shared": True}).json()["shared"]
    assert stack.job(first.job_id, "POST", "/labels", json={"saved": True}).status_code == 404
    assert client.label(first.job_id, saved=True).saved
    client.send_events("jobs", [{"user": "bo", "time": at(0), "prompt": "late"}])
    wait_for(lambda: events() == ["late", "one", "two"], 5)

    table, url = stack.store.table("jobs"), stack.facts["postgres_url"]
    (batch,) = JoinedDataset(table, url)
    assert batch.history.lengths.tolist() == [0, 1] and table.text(
        "prompt", batch.history["prompt"]
    ) == ["one"]
    assert [batch.rows[name].tolist() for name in ("saved", "shared")] == [
        [True, False],
        [False, True],
    ]
    query = (
        'SELECT "user", time, 0.5 AS weight, ARRAY[1, 2] AS pair FROM mutoscope.rows ORDER BY time'
    )
    (without,) = JoinedDataset(table, url, query=query)
    assert (
        without.history.lengths.tolist() == [1, 2] and without.rows["pair"].tolist() == [1, 2] * 2
    )
    with pytest.raises(mutoscope.MutoscopeError, match="absent"):
        JoinedDataset(table, url, query="SELECT absent")


def test_the_example_learns_from_the_ledgers_rows(stack):
    example = [sys.executable, Path(__file__).parents[2] / "examples" / "saved_videos.py"]
    said = subprocess.check_output(
        [*example, stack.folder, "--invent", "300"], env=environment(), text=True
    )
    learnt, guessed = map(int, re.findall(r"(\d+)%", said))
    assert learnt > guessed + 10


def test_after_forget_and_compact_no_file_under_the_data_folder_holds_the_user(stack, client):
    client.animate(TINY, "a secret wish", user="zelda")
    client.animate(TINY, "an open wish", user="yann")
    wait_for(lambda: stack.sql("SELECT count(*) FROM rows WHERE prompt LIKE '%wish'") == [(2,)], 5)
    wait_for(lambda: stack.sql("SELECT count(*) FROM jobs WHERE prompt LIKE '%wish'") == [(2,)], 5)
    stack.sql("ANALYZE")
    stack.sql("CHECKPOINT")
    table = stack.store.table("jobs")
    wait_for(lambda: all(table.scan(["zelda", "yann"]).events()))
    # It comes last, as every other record may soon be purged from the stream.
    client.send_events("jobs", [{"user": "zelda", "time": at(0), "prompt": "a secret event"}])

    def holders():
        folders = (stack.folder, (stack.folder / "postgres").resolve())
        return {path for each in folders for path in files_with(each, "a secret ", "zelda")}

    places = {"jetstream", "store", "shards-1", "pg_wal", "base"}
    wait_for(lambda: places <= {part for path in holders() for part in path.parts})
    assert stack.command("events", "forget", "zelda").returncode == 0
    assert table.scan(["zelda"]).events() == [[]]
    done = stack.command("events", "compact", "--table", "jobs")
    assert (done.returncode, done.stderr, holders()) == (0, "", set())
    assert table.scan(["yann"]).text("prompt").tolist() == ["an open wish"]
    assert stack.sql("SELECT \"user\" FROM rows WHERE prompt LIKE '%wish'") == [("yann",)]


def test_the_table_of_jobs_is_made_again_once_it_is_dropped(stack, client):
    assert stack.command("events", "drop", "--table", "jobs").returncode == 0
    time.sleep(LOOK_EVERY_S)
    client.animate(TINY, "afresh", user="yann")
    wait_for(lambda: "jobs" in stack.store.tables(), 20)
    wait_for(lambda: stack.store.table("jobs").scan(["yann"]).text("prompt").tolist() == ["afresh"])


def test_an_epoch_gives_every_row_once_though_each_replica_is_killed_in_turn(stack):
    (twin := Twin(stack.admin)).load(make_events(0, 2000, CROWD))
    users, times = [CROWD[n % 23] for n in range(120)], [at(25 * n) for n in range(120)]
    rows = pa.table({"user": users, "time": times, "n": range(120)})
    batches, seen = (
        iter(JoinedDataset(stack.store.table("t"), rows, batch_size=4, shuffle=True)),
        [],
    )
    for pid in stores(stack):
        seen += islice(batches, 5)
        os.kill(pid, signal.SIGKILL)
    seen += batches
    found = [
        pair
        for b in seen
        for pair in zip(b.rows["n"].tolist(), b.history.lengths.tolist(), strict=True)
    ]
    assert sorted(found) == [(n, len(twin.history(users[n], before=times[n]))) for n in range(120)]


def test_a_stack_keeps_its_table_and_tokens_when_it_is_resharded(stack):
    seen = stack.store.table("t").scan(CROWD)
    events = seen.events()
    stack.stop(signal.SIGTERM)
    assert "events reshard" in stack.command("up", "--shards", 2).stderr
    assert stack.command("events", "reshard", "--shards", 2).returncode == 0
    stack.start("--replicas", "1", "--workers", "0", "--no-ledger")
    assert len(stores(stack)) == 2 and not (stack.folder / "store").exists()
    with Store.connect(stack.facts["reader_nats_url"]) as store:
        assert store.table("t", token=seen.token).scan(CROWD).events() == events
    assert bare(stack, "t", {"events": [{"user": 1, "time": 0}]}) == {"accepted": 1}
