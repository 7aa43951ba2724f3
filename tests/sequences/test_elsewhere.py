"""Builds on a Dask cluster, and files in an S3 server, both started here on loopback."""

import gzip
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlencode

import pyarrow as pa
import pyarrow.dataset as ds
import pyarrow.parquet as pq
import pytest
from pyarrow import fs

from fleet import wait_for
from histories import CROWD, Twin, at, files_with, make_events
from mutoscope import MutoscopeError
from mutoscope.join import JoinedDataset
from mutoscope.sequences import Store, backup, export, forget, load_events, restore
from mutoscope.sequences.layout.manifest import read_manifest
from mutoscope.sequences.writing import spill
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
def s3(tmp_path_factory):
    """A function from a path to its address, and the file system."""
    port, log = choose_port(0), tmp_path_factory.mktemp("s3") / "log"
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
