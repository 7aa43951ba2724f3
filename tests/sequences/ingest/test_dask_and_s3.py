"""Builds on a Dask cluster, and files in an S3 server, both started here on loopback."""

import gzip
import os
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from urllib.parse import urlencode

import boto3
import numpy as np
import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest
from pyarrow import fs

from fleet import command, wait_for
from histories import CROWD, Twin, at, files_with, make_events
from mutoscope import MutoscopeError
from mutoscope.join import JoinedDataset
from mutoscope.sequences import Store, backup, compact, export, forget, load_events, restore
from mutoscope.sequences.ingest import spill
from mutoscope.sequences.manifest import read_manifest
from mutoscope.sequences.operations import exports
from mutoscope.sequences.sources import s3_upload
from mutoscope.sequences.tombstones import read_tombstones
from mutoscope.stack.nats_server import choose_port


def test_a_dask_cluster_builds_the_same_table_though_a_worker_is_killed(tmp_path, monkeypatch):
    import dask
    import distributed

    monkeypatch.setattr(spill, "PART_VALUES", 3000)
    events, here, there = (
        make_events(0, 6000, CROWD),
        Twin(tmp_path, "here"),
        Twin(tmp_path, "there"),
    )
    here.load(events)
    options = {
        "host": "127.0.0.1",
        "dashboard_address": None,
        "worker_dashboard_address": "127.0.0.1:0",
    }
    with (
        dask.config.set({"temporary-directory": str(tmp_path / "dask")}),
        distributed.LocalCluster(
            n_workers=2,
            threads_per_worker=1,
            scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
            **options,
        ) as cluster,
        cluster.get_client() as client,
        ThreadPoolExecutor() as pool,
    ):
        pids = client.run(os.getpid)
        loading = pool.submit(there.load, events, scheduler=cluster.scheduler_address)
        busy = wait_for(lambda: [worker for worker, tasks in client.processing().items() if tasks])
        os.kill(pids[busy[0]], 9)
        loading.result()
    assert there.agrees(Store.open(tmp_path).table("there"), CROWD)
    ours, theirs = (read_manifest(tmp_path / name).segments[0] for name in ("here", "there"))
    assert len(ours.parts) > 5 and ours.parts == theirs.parts
    assert all(
        ours.checksums[name] == theirs.checksums[name]
        for name in ("keys", "spans", "marks", "starts")
    )


@pytest.fixture(scope="module")
def port():
    return choose_port(0)


@pytest.fixture
def client(s3, port):
    """A second opinion on what the server holds."""
    return boto3.client("s3", endpoint_url=f"http://127.0.0.1:{port}", region_name="us-east-1")


def keys(client, prefix):
    listed = client.list_objects_v2(Bucket="lake", Prefix=prefix).get("Contents", [])
    return [each["Key"] for each in listed]


@pytest.fixture(scope="module")
def s3(tmp_path_factory, port):
    """A function from a path to its address, and the file system."""
    log = tmp_path_factory.mktemp("s3") / "log"
    query = urlencode(
        {"endpoint_override": f"127.0.0.1:{port}", "scheme": "http", "region": "us-east-1"}
    )
    arguments = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    with pytest.MonkeyPatch.context() as patch, log.open("w") as file:
        for name in [
            name
            for name in os.environ
            if name.startswith("AWS_") or name.lower().endswith("_proxy")
        ]:
            patch.delenv(name)
        patch.setenv("AWS_ACCESS_KEY_ID", "key")
        patch.setenv("AWS_SECRET_ACCESS_KEY", "hidden")
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        with subprocess.Popen(arguments, stderr=file, stdout=file) as server:
            try:
                wait_for(lambda: "Running on" in log.read_text())
                system, _ = fs.FileSystem.from_uri(
                    f"s3://key:hidden@lake?{query}&allow_bucket_creation=true"
                )
                system.create_dir("lake")
                yield (lambda path: f"s3://key:hidden@lake/{path}?{query}"), system
            finally:
                server.kill()


@pytest.mark.parametrize("is_remote", [True, False])
def test_partitioned_folders_give_their_columns(s3, tmp_path, is_remote):
    address, system = s3 if is_remote else (lambda path: tmp_path / path, fs.LocalFileSystem())
    root, events = "lake/log" if is_remote else str(tmp_path / "log"), make_events(0, 300)
    events.sort(key=lambda event: event["action"])
    ds.write_dataset(
        pa.Table.from_pylist(events), root, filesystem=system, format="parquet",
        partitioning=["action"], partitioning_flavor="hive",
    )  # fmt: skip
    system.open_output_stream(f"{root}/_SUCCESS").close()
    (twin := Twin(tmp_path / "store")).sent(events)
    for name, path in {"t": "log", "matched": "log/*/*.parquet"}.items():
        load_events(address(path), twin.store, name, user="user", time="time")
        assert twin.agrees(Store.open(twin.store).table(name))


def test_rows_backups_and_exports_may_lie_in_s3(s3, tmp_path):
    address, system = s3
    (twin := Twin(tmp_path / "store")).load(make_events(0, 300))
    table = Store.open(twin.store).table("t")
    with system.open_output_stream("lake/rows.csv.gz", None) as file:
        file.write(gzip.compress(b"user;time\nann;2025-03-14 00:10\n"))
    (batch,) = JoinedDataset(table, address("rows.csv.gz"))
    assert batch.offsets[-1] == len(twin.history("ann", before=at(600))) > 0
    assert export(table, address("out/t.parquet")) == len(
        pq.read_table("lake/out/t.parquet", filesystem=system)
    )

    backup(twin.store, "t", address("backups/monday"))
    assert forget(twin.store, "t", ["ann"]) == [] and files_with(twin.store, "hidden") == []
    restore(tmp_path / "other", "t", address("backups/monday"))
    restored = Store.open(tmp_path / "other").table("t")
    assert restored.scan(["ann"]).events() == [[]] and twin.agrees(restored, ["7", "007"])
    with pytest.raises(MutoscopeError, match="no file at s3://lake/absent") as caught:
        load_events(address("absent"), twin.store, "t")
    assert "hidden" not in str(caught.value)


@pytest.mark.parametrize("name", ["two words+été #1 a%20b", "100% a?b=c why?"])
def test_a_key_is_taken_as_it_is_written(s3, client, tmp_path, name):
    address, _ = s3
    (twin := Twin(tmp_path / "store")).load(make_events(0, 50))
    table, file = Store.open(twin.store).table("t"), f"odd/{name}/log/{name}.parquet"
    export(table, address(file))
    assert keys(client, f"odd/{name}/") == [file]
    for n, path in enumerate((file, f"odd/{name}/log/", f"odd/{name}/*/{name}.parquet")):
        load_events(address(path), twin.store, f"t{n}", user="user", time="time")
        assert twin.agrees(Store.open(twin.store).table(f"t{n}"))
    (batch,) = JoinedDataset(table, address(file))
    assert len(batch.rows["id"]) == 50

    backup(twin.store, "t", address(f"odd/{name}/{name}"))
    assert forget(twin.store, "t", ["ann"]) == []
    assert f"odd/{name}/{name}/backup.json" in keys(client, "odd/")
    restore(tmp_path / "other", "t", address(f"odd/{name}/{name}"))
    restored = Store.open(tmp_path / "other").table("t")
    assert restored.scan(["ann"]).events() == [[]] and twin.agrees(restored, ["7", "007"])


def test_a_key_needs_no_options_where_the_environment_names_the_server(
    client, port, tmp_path, monkeypatch
):
    monkeypatch.setenv("AWS_ENDPOINT_URL", f"http://127.0.0.1:{port}")
    monkeypatch.setenv("AWS_DEFAULT_REGION", "us-east-1")
    Twin(tmp_path).load(make_events(0, 50))
    export(Store.open(tmp_path).table("t"), "s3://lake/plain/what? #1.parquet")
    assert keys(client, "plain/") == ["plain/what? #1.parquet"]


def test_a_table_keeps_a_backups_address_as_a_uri_as_format_2_did(s3, tmp_path):
    Twin(tmp_path).load(make_events(0, 50))
    backup(tmp_path, "t", s3[0]("kept/day one"))
    assert read_tombstones(tmp_path / "t").backups[0].startswith("s3://lake/kept/day%20one?")


@pytest.fixture
def large(tmp_path, monkeypatch):
    """A table whose export takes three parts, of the least size that S3 allows."""
    monkeypatch.setattr(s3_upload, "PART_BYTES", 5 * 2**20)
    monkeypatch.setattr(exports, "VALUES_A_GROUP", 300_000)
    count = 1_400_000
    events = {
        "u": np.arange(count) % 100,
        "t": np.arange(count).view("datetime64[us]"),
        "n": np.random.default_rng(0).integers(2**62, size=count),
    }
    load_events(pa.table(events), tmp_path, "t", user="u", time="t")
    return Store.open(tmp_path).table("t"), events["n"]


def test_an_export_goes_up_in_parts_and_appears_once_with_no_copy(s3, client, large):
    (address, system), (table, numbers), seen = s3, large, []
    export(table, address("big/t.parquet"), progress=lambda *_: seen.extend(keys(client, "big/")))
    assert seen == [] and keys(client, "big/") == ["big/t.parquet"]
    # Only an object that was put together from its parts, and never copied, has such a tag.
    assert re.search(r'-[3-9]"$', client.head_object(Bucket="lake", Key="big/t.parquet")["ETag"])
    found = pq.read_table("lake/big/t.parquet", filesystem=system)["n"]
    assert np.array_equal(np.sort(found), np.sort(numbers))


def test_the_parts_that_s3_allows_have_room_for_its_largest_object():
    sizes = [s3_upload.part_bytes(number) for number in range(10_000)]
    assert sum(sizes) >= 5 * 2**40 and 5 * 2**20 <= min(sizes) <= max(sizes) <= 5 * 2**30


@pytest.mark.parametrize("share", [0.01, 0.9])
def test_an_interrupted_export_leaves_no_part_of_itself_and_the_earlier_one_whole(
    s3, client, large, tmp_path, share
):
    def interrupt(_, done):
        if done > share:
            raise KeyboardInterrupt

    client.put_object(Bucket="lake", Key="cut/old", Body=b"earlier")
    (folder := tmp_path / "cut").mkdir()
    (folder / "old").write_bytes(b"earlier")
    for place in (s3[0]("cut/old"), s3[0]("cut/new"), folder / "old", folder / "new"):
        with pytest.raises(KeyboardInterrupt):
            export(large[0], place, progress=interrupt)
    assert keys(client, "cut/") == ["cut/old"]
    assert client.get_object(Bucket="lake", Key="cut/old")["Body"].read() == b"earlier"
    assert "Uploads" not in client.list_multipart_uploads(Bucket="lake")
    assert [path.read_bytes() for path in folder.iterdir()] == [b"earlier"]


def test_an_export_that_the_server_refuses_says_so_without_the_secret(s3, large):
    with pytest.raises(MutoscopeError, match=r"s3://absent/t.*NoSuchBucket") as caught:
        export(large[0], s3[0]("t").replace("@lake", "@absent"))
    assert "hidden" not in str(caught.value)


@pytest.fixture
def empty_folder(tmp_path, monkeypatch):
    """Where a URL that was taken for a path would become a folder."""
    (folder := tmp_path / "here").mkdir()
    monkeypatch.chdir(folder)
    yield
    assert list(folder.iterdir()) == []


@pytest.mark.parametrize("scheme", ["s3", "gs", "https", "S3", "s3a", "file"])
def test_a_url_that_cannot_be_used_is_refused_by_name(tmp_path, empty_folder, scheme):
    (twin := Twin(tmp_path / "store")).load(events := make_events(0, 5))
    backup(twin.store, "t", saved := tmp_path / "saved")
    table, url = Store.open(twin.store).table("t"), f"{scheme}://me:hid/den@lake.invalid/x"
    as_store = [
        Store.open,
        lambda url: load_events(pa.Table.from_pylist(events), url, "t", user="user", time="time"),
        lambda url: forget(url, None, ["ann"]),
        lambda url: compact(url, "t"),
        lambda url: backup(url, "t", tmp_path / "other"),
        lambda url: restore(url, "t", saved),
    ]
    as_place = [
        lambda url: backup(twin.store, "t", url),
        lambda url: restore(twin.store, "u", url),
        lambda url: export(table, url),
        lambda url: load_events(url, twin.store, "t"),
    ]
    for call in as_store + (as_place if scheme != "s3" else []):
        for address in (url, Path(url)):
            with pytest.raises(MutoscopeError, match=f"{scheme}://lake.invalid/x") as caught:
                call(address)
            assert "hid/den" not in str(caught.value)


@pytest.mark.parametrize(
    "line",
    [
        "events create --store s3://lake/x --table t --user u --time t",
        "events stats --store s3://lake/x --table t",
        "events forget ann --data s3://lake/x",
        "events reshard --store ../store --to s3://lake/x",
        "events reshard --data s3://lake/x --shards 2",
        "events export gs://lake/x --store ../store --table t",
        "up --data s3://lake/x --model sleep:0 --port 0",
    ],
)
def test_a_command_makes_no_folder_of_a_url(tmp_path, empty_folder, line):
    Twin(tmp_path / "store").load(make_events(0, 5))
    done = command(*line.split())
    assert done.returncode == 1 and re.match(r"Error: .*(s3|gs)://lake/x", done.stderr)
