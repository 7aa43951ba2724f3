import json
import shutil
import signal
import subprocess
import sys
import threading
import time
from contextlib import ExitStack
from functools import partial
from itertools import islice

import msgspec
import numpy as np
import psutil
import pyarrow as pa
import pytest
from pyarrow import flight

from fleet import command, environment, wait_for
from histories import Twin, at, make_events
from hosted import OnBus
from mutoscope import MutoscopeError
from mutoscope.join import JoinedDataset
from mutoscope.protocol.sequences import Call, Scan, Tables
from mutoscope.sequences import Store, load_events
from mutoscope.sequences.remote import connection as remote_connection
from mutoscope.sequences.scan.reader import FolderReader
from mutoscope.sequences.table import Table
from mutoscope.traffic import liveness
from mutoscope_store.store import StoreService

ROWS = pa.table({"user": ["ann"] * 60, "time": [at(50 * n) for n in range(60)]})
OVER_FLIGHT = {"flight_host": "127.0.0.1", "tls_cert": None, "tls_key": None}
TRAINER = """
import sys, pyarrow as pa
from mutoscope.bus.tracing import start_tracing
from mutoscope.bus.connection import open_connection
from mutoscope.bus.link import Link
from mutoscope.bus.loop_thread import LoopThread
from mutoscope.bus.settings import Settings
from mutoscope.join import JoinedDataset
from mutoscope.sequences import Store, load_events
start_tracing("trainer")
with Store.connect(sys.argv[1]) as store:
    rows = pa.table({"user": ["ann"], "time": [2 * 10**9]})
    list(JoinedDataset(store.table("t"), rows, connector=True))
"""


@pytest.fixture
def twin(fleet):
    (made := Twin(fleet.folder / "store")).load(make_events(0, 500))
    return made


def lengths(batches):
    return [length for batch in batches for length in batch.history.lengths.tolist()]


def whole_lengths(twin):
    return [len(twin.history("ann", before=time)) for time in ROWS["time"].to_pylist()]


def listening(process):
    sockets = (c for c in psutil.Process(process.pid).net_connections() if c.status == "LISTEN")
    return [(c.laddr.ip.removeprefix("::ffff:"), c.laddr.port) for c in sockets]


@pytest.mark.parametrize("uses_flight", ["1", "0"])
def test_one_trace_covers_trainer_connector_and_store(fleet, twin, collector, uses_flight):
    settings, spans = collector
    services = fleet.start(
        "store",
        "connector",
        MUTOSCOPE_STORE=str(twin.store),
        MUTOSCOPE_FLIGHT=uses_flight,
        **settings,
    )
    assert [[ip for ip, _ in listening(each)] for each in services] == [
        ["127.0.0.1"] * (1 + int(uses_flight))  # HTTP is the other
    ] * 2
    subprocess.check_call([sys.executable, "-c", TRAINER, fleet.url], env=environment(**settings))

    def chain():
        known = {span.span_id: (service, span) for service, span in spans}
        # The dataset also asks who has been forgotten since, in a scan that is of no join.
        joins = {span.trace_id for _, span in spans if span.name == "join"}
        found = [pair for pair in spans if pair[1].name == "scan" and pair[1].trace_id in joins][
            -1:
        ]
        while found and found[-1][1].parent_span_id in known:
            found.append(known[found[-1][1].parent_span_id])
        return [f"{service}/{span.name}" for service, span in reversed(found)]

    wait_for(lambda: len(chain()) == 5)
    assert chain() == [
        "trainer/batch",
        "trainer/call connector",
        "connector/join",
        "connector/call store",
        "store/scan",
    ]


def test_bulk_data_takes_flight_which_admits_only_a_fresh_ticket_from_the_bus(fleet, twin):
    fleet.start(f"store --store {twin.store} --ticket-life 2")

    def call(token):
        ticket = flight.Ticket(msgspec.msgpack.encode(Call(Tables(), {}, token)))
        with flight.connect(peer.endpoint.flight_url) as client:
            return client.do_get(ticket).read_all()

    def scan_over_flight():
        before = connection.link.nats.stats["in_bytes"]
        events = table.scan(["ann"] * 100).offsets[-1]
        assert events > 10_000 > connection.link.nats.stats["in_bytes"] - before

    with Store.connect(fleet.url) as store:
        table, connection = store.table("t"), store._source._connection()
        scan_over_flight()  # a store's first scan may outlast its ticket
        scan_over_flight()
        old = (peer := connection.chosen["store-0-of-1"]).ticket
        assert call(old).num_rows == 1
        time.sleep(2)
        for token in ("", "a guess", old, "9" + old):
            with pytest.raises(flight.FlightUnauthenticatedError):
                call(token)
        scan_over_flight()


@pytest.mark.parametrize("uses_flight", [True, False])
def test_an_epoch_outlives_its_connector_and_its_store(fleet, twin, uses_flight):
    names = ["connector", f"store --store {twin.store}"]
    processes = fleet.start(*names)
    with Store.connect(fleet.url, flight=uses_flight) as store:
        batches = iter(JoinedDataset(store.table("t"), ROWS, batch_size=4, connector=True))
        seen = []
        for name, process in zip(names, processes, strict=True):
            seen += lengths(islice(batches, 3))
            process.kill()
            process.wait()
            fleet.start(name)
        seen += lengths(batches)
    assert seen == whole_lengths(twin)


def test_a_read_that_a_frozen_replica_holds_is_answered_by_another(fleet, twin, monkeypatch):
    monkeypatch.setattr(liveness, "SILENCE_S", 3600)  # so that only a hedge can answer
    for name in ("DOUBT_S", "TICKET_S", "GREETING_S"):
        monkeypatch.setattr(remote_connection, name, 3600)
    (first,) = fleet.start(f"store --store {twin.store}")
    with ExitStack() as stack:
        reads = []
        for uses_flight, users, is_new in [(1, 1, 0), (1, 100, 0), (0, 100, 0), (1, 100, 1)]:
            table = stack.enter_context(Store.connect(fleet.url, flight=uses_flight)).table("t")
            reads.append(read := partial(table.scan, ["ann"] * users, last=50))
            if not is_new:
                read()
        expected = reads[0]().events()
        joined = JoinedDataset(stack.enter_context(Store.connect(fleet.url)).table("t"), ROWS)
        fleet.start(f"store --store {fleet.folder / 'replica'}")
        first.send_signal(signal.SIGSTOP)
        for read in reads * 2:
            assert read().events() == expected * len(read.args[0])
        assert lengths(joined) == whole_lengths(twin)


def test_a_slow_read_is_not_sent_twice(fleet, twin, monkeypatch):
    def slowly(self, request):
        if isinstance(request, Scan):
            scans.append(request.last)
            time.sleep(4 * remote_connection.HEDGE_S)
        return respond(self, request)

    scans, respond = [], StoreService.respond
    for replica in range(2):
        shutil.copytree(twin.store, fleet.folder / f"0-of-1.{replica}")
    with OnBus(fleet, replicas=2, **OVER_FLIGHT) as bus:
        table = bus.store.table("t")
        table.scan(["ann"] * 100)  # as the compiler would keep this process's stores from answering
        monkeypatch.setattr(StoreService, "respond", slowly)
        assert table.scan(["ann"], last=1).offsets[-1] == 1
        monkeypatch.setattr(remote_connection, "DOUBT_S", 0)  # as if it took minutes
        assert table.scan(["ann"] * 100, last=2).offsets[-1] == 200
    assert scans == [1, 2]


def test_a_read_takes_nats_once_flight_no_longer_gets_through(fleet, twin, monkeypatch):
    shutil.copytree(twin.store, fleet.folder / "0-of-1.0")
    with OnBus(fleet, **OVER_FLIGHT) as bus:
        table, mended = bus.store.table("t"), threading.Event()
        expected = table.scan(["ann"] * 100, last=5).events()
        bus.services[0, 0]._flight._handle = lambda _: mended.wait()
        for name in ("DOUBT_S", "TICKET_S", "GREETING_S"):
            monkeypatch.setattr(remote_connection, name, 0.5)
        try:
            assert table.scan(["ann"] * 100, last=5).events() == expected
        finally:
            mended.set()


def test_a_dataset_takes_a_connector_only_if_flight_leads_nowhere_else(served, new_twin, fleet):
    def takes_connector(url, **options):
        with Store.connect(url, **options) as store:
            assert lengths(JoinedDataset(store.table(twin.table), ROWS)) == whole_lengths(twin)
            return "connector" in store._source._connection().chosen

    (twin := new_twin()).load(make_events(0, 500))
    assert not takes_connector(served.url)
    shutil.copytree(served.store / twin.table, fleet.folder / "store" / twin.table)
    fleet.start(f"store --store {fleet.folder / 'store'} --no-flight", "connector")
    assert takes_connector(fleet.url)
    assert not takes_connector(fleet.url, flight=False)


def test_a_small_read_may_have_an_answer_of_several_messages(served):
    events = pa.table({"user": [1] * 40, "time": [at(n) for n in range(40)]})
    items = np.random.default_rng(0).integers(2**62, size=(40, 5000))
    events = events.append_column("items", pa.array(items.tolist()))
    load_events(events, served.store, "long_lists", user="user", time="time")
    with Store.connect(served.url) as store:
        assert (
            store.table("long_lists").scan([1], last=40)["items"].ravel() == items.ravel()
        ).all()


def test_a_trainer_that_stops_pulling_holds_no_other_up(store, new_twin):
    (twin := new_twin()).load(make_events(0, 500))
    table = store.table(twin.table)
    stalled = [iter(JoinedDataset(table, ROWS, batch_size=1, columns=["tags"])) for _ in range(10)]
    assert [len(next(each).history) for each in stalled] == [1] * 10
    assert len(lengths(JoinedDataset(table, ROWS, batch_size=2, columns=["id", "price"]))) == 60


def test_a_missing_store_is_named(fleet):
    with Store.connect(fleet.url) as store, pytest.raises(MutoscopeError, match="No store answers"):
        store.tables()


def test_the_service_refuses_an_answer_beyond_its_limit(twin):
    table = Table(FolderReader(twin.store, max_values=2000), "t", None)
    assert table.scan(["ann"], last=100).offsets[-1] == 100
    with pytest.raises(MutoscopeError, match="too large"):
        table.scan(["ann"] * 100, last=100)


def test_the_commands_load_scan_measure_and_compact(served, tmp_path):
    days = {
        "monday": "Who,When,Item\n"
        + "".join(f"ann,2025-03-14T09:00:0{n}Z,i{n}\n" for n in range(5)),
        "tuesday": "who;when;item\n007;15.03.2025 18:45:10;bag\n007;;broken\n",
    }
    where = ["--store", served.store, "--table", "clicks"]
    for day, content in days.items():
        (tmp_path / day).write_text(content)
        keys = ["--user", "who", "--time", "when"] if day == "monday" else ["--skip-bad-rows"]
        loaded = command(
            "events", "load", tmp_path / day, *where, *keys, "--partition", day, "--json"
        )
    assert json.loads(loaded.stdout).items() >= {"version": 2, "events": 1, "skipped": 1}.items()

    refused = command("events", "load", tmp_path / "tuesday", *where)
    assert refused.returncode == 1 and refused.stderr.endswith("line 3: its when is missing.\n")
    assert json.loads(command("events", "compact", *where, "--json").stdout)["segments_before"] == 2
    assert json.loads(command("events", "stats", *where, "--json").stdout)["partitions"] == list(
        days
    )

    scan = ["events", "scan", "ann", "7", "--before", "2025-03-14 09:00:04", "--last", 1, "--json"]
    embedded, over_bus = (
        command(*scan, *where),
        command(*scan, *where[2:], MUTOSCOPE_NATS_URL=served.url),
    )
    assert embedded.stdout == over_bus.stdout and list(
        map(json.loads, embedded.stdout.splitlines())
    ) == [
        {"user": "ann", "events": [{"When": "2025-03-14T09:00:03Z", "Item": "i3"}]},
        {"user": "7", "events": []},
    ]
