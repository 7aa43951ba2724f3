"""Loading something again never doubles it, and never takes the place of something else."""

import json
import re
from datetime import timedelta

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from fleet import command
from histories import CROWD, START, at, make_events
from hosted import InFolder, OnBus
from mutoscope import MutoscopeError
from mutoscope.sequences import Store, drop, load_events

DAY = 86_400


def day(number, count=300, first_id=0, hours=(0, 24)):
    times = [number * DAY + 3600 * hour for hour in hours]
    return make_events(number + first_id, count, CROWD, times, 10_000 * number + first_id)


def write(path, events):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.Table.from_pylist(events), path)
    return events


class Loads:
    def __init__(self, store):
        self.store = store

    def __call__(self, events, **options):
        is_rows = isinstance(events, list) and isinstance(events[0], dict)
        events = pa.Table.from_pylist(events) if is_rows else events
        return load_events(events, self.store, "t", user="user", time="time", **options)

    @property
    def table(self):
        return Store.open(self.store).table("t")

    def has(self, *batches):
        wanted = sorted(event["id"] for events in batches for event in events)
        return sorted(self.table.scan(CROWD)["id"].tolist()) == wanted


@pytest.fixture
def load(tmp_path):
    return Loads(tmp_path / "store")


@pytest.fixture
def log(tmp_path):
    return tmp_path / "log"


@pytest.fixture
def days(log, load):
    """Three partitions of two files each, loaded as one folder."""
    files = (log / f"day=2025-03-{14 + n}" / f"{half}.parquet" for n in range(3) for half in (0, 1))
    halves = [write(path, day(n // 2, first_id=1000 * (n % 2))) for n, path in enumerate(files)]
    load(log)
    return [halves[n] + halves[n + 1] for n in (0, 2, 4)]


def rewrite_the_15th(log):
    for path in (folder := log / "day=2025-03-15").iterdir():
        path.unlink()
    return write(folder / "new.parquet", day(1, 200, first_id=5000))


@pytest.mark.parametrize(
    ("named", "partition"),
    [
        ("", None),
        ("day=2025-03-15", None),
        ("*/*.parquet", None),
        ("**/new*", None),
        ("day=2025-03-1[5]", None),
        ("day=2025-03-15", "day=2025-03-15"),
        ("day=2025-03-15", "2025-03-15"),
        ("day=2025-03-15/new.parquet", "DAY=2025-03-15/"),
        ("../fixed.parquet", "2025-03-15"),
    ],
)
def test_a_partition_is_replaced_however_it_is_named(log, load, days, named, partition):
    write(log.parent / "fixed.parquet", new := rewrite_the_15th(log))
    for version in (2, 3):
        assert load(f"{log}/{named}", partition=partition).version == version
        assert load.has(days[0], new, days[2])
    assert load.table.stats().partitions == [f"day=2025-03-{n}" for n in (14, 15, 16)]
    assert not load.table.scan(CROWD).missing("day").any()
    assert load(log).replaced == 1400 and load.has(days[0], new, days[2])


def test_a_partition_is_known_from_within_its_folder(log, load, days, monkeypatch):
    new = rewrite_the_15th(log)
    monkeypatch.chdir(log / "day=2025-03-15")
    assert load(".").replaced == 600 and load.has(days[0], new, days[2])


@pytest.mark.parametrize("folder", ["log", "elsewhere"])
def test_a_new_file_adds_to_its_partition_once(log, load, days, folder):
    path = log.parent / folder / "day=2025-03-15" / "late.parquet"
    late = write(path, day(1, 50, first_id=5000))
    assert [load(path).replaced for _ in range(2)] == [0, 50]
    assert load(log / "*/0.parquet").replaced == 900 and load.has(*days, late)
    assert drop(load.store, "t", partition="2025-03-15").events == 650
    assert load.has(days[0], days[2])


def test_a_late_file_of_other_times_goes_with_its_partition(log, load, days):
    late = write(path := log / "day=2025-03-15/late.parquet", day(-9, 5, first_id=500_000))
    load(path)
    write(log / "day=2025-03-15/new.parquet", new := rewrite_the_15th(log) + late)
    assert load(log / "day=2025-03-15").replaced == 605 and load.has(days[0], new, days[2])


def test_a_dated_partition_with_wrong_times_is_replaced_only_by_name(log, load):
    write(path := log / "day=2025-03-14/0.parquet", wrong := day(100))
    load(log)
    right = write(path, day(0))
    assert "covers other times" in load(log).warnings[0] and load.has(wrong, right)
    assert load(log, partition="2025-03-14").replaced == 600 and load.has(right)


def test_a_file_that_is_renamed_is_no_new_file(log, load, days):
    (folder := log / "day=2025-03-15").joinpath("0.parquet").rename(folder / "2.parquet")
    with pytest.raises(MutoscopeError, match=r"2\.parquet repeats .* load its folder"):
        load(folder / "2.parquet")


@pytest.mark.parametrize("layout", ["{day}/hour=09", "hour=09", "day={day}/hour=09", "{day}/eu=1"])
def test_a_partition_of_another_day_is_never_taken_for_this_one(log, load, layout):
    def put(number, events, **options):
        folder = log / layout.format(day=f"2025-03-{14 + number}")
        write(folder / "0.parquet", events)
        return load(folder, **options).replaced

    first, second = (day(n, hours=(9, 10)) for n in range(2))
    second += day(0, 10, first_id=5000, hours=(9, 10))  # which came a day late
    assert [put(0, first), put(1, second)] == [0, 0] and load.has(first, second)
    assert put(0, first[:100]) == 300 and load.has(first[:100], second)
    assert put(1, second[:50], partition=layout.rpartition("/")[2]) == 310
    assert load.has(first[:100], second[:50])


def test_a_name_that_several_partitions_have_must_be_given_in_full(log, load):
    hours = [day(n, hours=(9, 10)) for n in range(4)]
    for n, folder in enumerate(["a/hour=09", "b/hour=09", "d=16/h=9", "d=17/h=9"]):
        write(log / folder / "0.parquet", hours[n])
    load(log)
    with pytest.raises(MutoscopeError, match="d=16/h=9, d=17/h=9"):
        load(hours[2], partition="h=9")
    with pytest.raises(MutoscopeError, match=r"hour=09@2025-03-14T09:\d\d, hour=09@2025-03-15"):
        drop(load.store, "t", partition="hour=09")
    drop(load.store, "t", partition="hour=09@2025-03-15")
    drop(load.store, "t", partition="17/9")
    assert load.has(hours[0], hours[2])


def test_a_day_and_its_hours_replace_one_another(log, load):
    hours = [day(0, first_id=1000 * n, hours=(n, n + 1)) for n in range(3)]
    for n, events in enumerate(hours):
        write(log / f"year=2025/month=03/day=14/hour={n}/0.parquet", events)
    load(log)
    assert load(hours[0], partition="2025-03-14").replaced == 900
    assert load.table.stats().partitions == ["year=2025/month=03/day=14"]
    assert load(log).replaced == 300 and load.has(*hours)


def test_a_folder_replaces_the_load_that_had_its_name(log, load):
    load(day(0), partition="2025-03-14")
    new = write(log / "day=2025-03-14/0.parquet", day(0, first_id=5000))
    assert load(log).replaced == 300 and load.has(new)
    assert load.table.stats().partitions == ["day=2025-03-14"]


def test_folders_loaded_under_names_of_their_own_stay_apart(log, load):
    web, app = (
        write(log / name / "day=2025-03-14/0.parquet", day(0, first_id=n))
        for name, n in (("web", 1000), ("app", 2000))
    )
    for name in ("web", "app", "web"):
        load(log / name, partition=name)
    assert load.has(web, app) and load.table.stats().partitions == ["app", "web"]


def test_the_manifest_does_not_grow_with_the_files(log, load):
    for n in range(80):
        write(log / f"shard={n}" / "0.parquet", day(0, 2, first_id=2 * n))
    assert [load(log).replaced for _ in range(3)] == [0, 160, 160]
    assert len(load.table.stats().partitions) == 80
    assert (load.store / "t" / "manifest.json").stat().st_size < 5000


def cleaned(events):
    kept = (event for event in events if event["id"] % 7)
    return [e | {"action": e["action"].upper(), "price": None, "score": 0.5} for e in kept]


def advice(load, events):
    with pytest.raises(MutoscopeError, match="repeats events") as refusal:
        load(events)
    start, end = re.search(r"from (\S+) --replace-until (\S+)", str(refusal.value)).groups()
    return {"replace_from": start, "replace_until": end}


def test_a_cleaned_day_is_refused_with_the_span_that_replaces_the_live_one(fleet):
    with OnBus(fleet, shards=2) as world:
        load, before, live = Loads(world.writable), day(0), day(1, 3000) + day(2)
        load(before)
        world.send("t", live)
        span = advice(load, new := cleaned(live[:3000]))
        assert list(span.values()) == ["2025-03-15T00:00:00Z", "2025-03-16T00:00:00Z"]
        assert [load(new, **span).replaced for _ in range(2)] == [3000, len(new)]
        found = world.store.table("t").scan(CROWD)["id"].tolist()
        assert sorted(found) == [event["id"] for event in before + new + live[3000:]]


@pytest.mark.parametrize(
    "change",
    [
        lambda events: events,
        cleaned,
        lambda events: events[:4],
        lambda events: events + day(2, 20_000),
        lambda events: [e | {"time": e["time"].replace(microsecond=0)} for e in events],
        lambda events: [{"user": e["user"], "time": e["time"], "ID2": e["id"]} for e in events],
        lambda events: [e | {"id": e["id"] + (0.5 if e["id"] == 3 else 0)} for e in events],
    ],
)
def test_a_load_that_repeats_stored_events_is_refused_unless_it_is_meant(load, change):
    load(stored := [e | {"time": e["time"] + timedelta(0, 0.123)} for e in day(0, 2000)])
    advice(load, again := change(stored))
    assert load.table.version == 1
    load(again, allow_repeats=True)
    assert load.table.stats().events == 2000 + len(again)


def test_one_old_file_among_many_new_ones_is_noticed(log, load):
    for n in range(20):
        write(log / f"{n}.parquet", day(0, 10 if n == 7 else 2000, first_id=2000 * n))
    load(log / "7.parquet")
    with pytest.raises(MutoscopeError, match=r"/7\.parquet repeats"):
        load(log)


@pytest.mark.parametrize("seconds", [1, 60, DAY])
@pytest.mark.parametrize("items", [2, 1000])
@pytest.mark.parametrize("count", [30, 5000])
def test_coincidences_are_no_repeat(load, seconds, items, count):
    def events(seed, count):
        rng = np.random.default_rng(seed)
        times = [at(n // seconds * seconds) for n in rng.integers(3000, size=count)]
        users, values = rng.integers(50, size=count), rng.integers(items, size=count)
        return pa.table({"user": users, "time": times, "item": values})

    load(first := events(0, 20_000))
    assert load(pa.concat_tables([events(1, count), first[:2]])).events == count + 2


@pytest.mark.parametrize(
    ("span", "left"),
    [
        ({"replace_from": at(2), "replace_until": at(4)}, [0, 1, 4, 5]),
        ({"replace_from": "2025-03-14T01:00:02+01:00"}, [0, 1]),
        ({"replace_until": np.datetime64("2025-03-14T00:00:02")}, [2, 3, 4, 5]),
        ({"replace_from": START.date()}, []),
    ],
)
def test_a_span_has_its_start_and_not_its_end(load, span, left):
    events = [{"user": "ann", "time": at(n), "id": n} for n in range(6)]
    load(events[::2])
    InFolder(load.store).send("t", events[1::2])
    new = [events[2] | {"id": 9}]
    assert load(new, **span).replaced == 6 - len(left)
    assert load.has([events[n] for n in left], new)
    with pytest.raises(MutoscopeError, match="must be after"):
        load(new, replace_from=at(3), replace_until=at(3))


def test_a_span_leaves_the_events_that_arrive_during_its_load(load):
    def send_once(stage, _):
        if stage == "build" and not sent:
            InFolder(load.store).send("t", meanwhile)
            sent.append(True)

    load(day(0))
    meanwhile, sent = day(0, 20, first_id=5000), []
    load(new := day(0, first_id=1000), replace_from=at(0), progress=send_once)
    assert load.has(new, meanwhile)


def test_the_command_names_flags_that_it_takes(load, tmp_path):
    load(write(path := tmp_path / "day.parquet", day(0)))
    arguments = ["events", "load", path, "--store", load.store, "--table", "t", "--json"]
    refused = command(*arguments)
    assert refused.returncode == 1
    flags = re.search(r"--replace-from \S+ --replace-until \S+", refused.stderr)[0].split()
    assert json.loads(command(*arguments, *flags).stdout)["replaced"] == 300
    assert command(*arguments, "--allow-repeats").returncode == 0 and load.has(day(0), day(0))


def test_sources_that_were_loaded_together_each_replace_only_their_own(tmp_path):
    def write(source, day, count):
        (folder := tmp_path / source / f"day=2025-03-{day}").mkdir(parents=True, exist_ok=True)
        rows = (f"{n % 7},2025-03-{day}T{n % 24:02}:00,{source}{n}\n" for n in range(count))
        (folder / "part.csv").write_text("user,time,item\n" + "".join(rows))
        return folder

    def loaded(path):
        done = load_events(path, tmp_path / "store", "t", user="user", time="time")
        return Store.open(tmp_path / "store").table("t").stats().events, done.warnings

    for source in ("log/web", "log/app"):
        write(source, 14, 100), write(source, 15, 100)
    assert loaded(tmp_path / "log") == (400, [])
    assert loaded(write("log/web", 14, 90))[0] == 390
    assert loaded(tmp_path / "log") == (390, [])
    assert loaded(write("log/web", 16, 100)) == (490, [])
    assert loaded(write("log/app", 16, 100))[0] == 590


def from_folder(log, source, events):
    write(log / source / "day=2025-03-14" / "0.parquet", events)
    return log / source


@pytest.mark.parametrize("count", [1, 3000])
@pytest.mark.parametrize("change", [list, cleaned])
def test_a_partition_from_another_folder_replaces_the_one_whose_events_it_has(
    log, load, count, change
):
    load(from_folder(log, "raw", raw := day(0, 3 * count, first_id=1)))
    later = write(log / "moved/day=2025-03-15/0.parquet", day(1, 9 * count))
    assert load(from_folder(log, "moved", new := change(raw))).replaced == len(raw)
    assert load.has(new, later)


@pytest.mark.parametrize("seconds", [1, DAY])
def test_another_source_never_takes_the_place_of_a_partition_unasked(log, load, seconds):
    web, app = (make_events(n, 300, CROWD, (0, DAY // seconds), 1000 * n) for n in range(2))
    load(from_folder(log, "web", web))
    with pytest.raises(MutoscopeError, match=r"folder called web.*--allow-repeats"):
        load(from_folder(log, "app", app))
    assert load(log / "app", allow_repeats=True).replaced == 0 and load.has(web, app)
    assert load(from_folder(log, "app", app[:99])).replaced == 300 and load.has(web, app[:99])
    load(log / "app", partition="day=2025-03-14")
    assert load.has(app[:99])
