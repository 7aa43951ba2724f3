"""A machine that runs out of something is never taken for a damaged store."""

import os
import resource
import shutil
import subprocess
import sys
import tempfile
from contextlib import contextmanager

import pytest

from fleet import environment
from histories import CROWD, Twin, make_events
from mutoscope import MutoscopeError
from mutoscope.errors import Damaged, Exhausted
from mutoscope.sequences import Store, backup, compact, forget
from mutoscope.sequences.ingest import spill
from mutoscope.sequences.scan import snapshot


@contextmanager
def only_free(descriptors, limit=400):
    before, taken = resource.getrlimit(resource.RLIMIT_NOFILE), []
    resource.setrlimit(resource.RLIMIT_NOFILE, (limit + len(os.listdir("/dev/fd")), before[1]))  # noqa: PTH208
    try:
        with pytest.raises(OSError, match="Too many open files"):
            while True:
                taken.append(os.open(os.devnull, os.O_RDONLY))
        for _ in range(descriptors):
            os.close(taken.pop())
        yield
    finally:
        for descriptor in taken:
            os.close(descriptor)
        resource.setrlimit(resource.RLIMIT_NOFILE, before)


@pytest.fixture
def twin(tmp_path, monkeypatch):
    """With a file for each few users, as a large table has one for each few thousand."""
    monkeypatch.setattr(spill, "PART_VALUES", 100)
    monkeypatch.setattr(snapshot, "PAGE_VALUES", 100)
    twin = Twin(tmp_path / "store")
    twin.users = [*CROWD, *map(str, range(200, 400))]
    twin.load(make_events(0, 1500, twin.users))
    assert len(list(twin.store.rglob("*.sst"))) > 80
    assert twin.agrees(Store.open(twin.store).table("t"), twin.users)
    return twin


def test_a_read_with_no_descriptor_names_the_limit_and_works_afterwards(twin):
    store = Store.open(twin.store)
    table = store.table("t")
    for read in (
        lambda: table.scan(CROWD),
        lambda: Store.open(twin.store).table("t"),
        store.tables,
    ):
        with pytest.raises(Exhausted, match=r"file descriptors.*`ulimit -n`"), only_free(0):
            read()
    assert twin.agrees(table, twin.users)


def test_a_table_of_more_files_than_the_limit_is_loaded_read_compacted_and_backed_up(
    twin, tmp_path
):
    forget(twin.store, "t", ["399"])
    with only_free(50):
        twin.load(make_events(1, 1500, twin.users[:-1], first_id=5000))
        compact(twin.store, "t")
        backup(twin.store, "t", tmp_path / "saved")
        assert twin.agrees(Store.open(twin.store).table("t"), twin.users[:-1])


@pytest.mark.parametrize("deed", ["load", "compact"])
def test_a_change_with_too_few_descriptors_says_so_and_loses_nothing(tmp_path, deed):
    (twin := Twin(tmp_path)).load(make_events(0, 300))
    twin.load(make_events(1, 20, first_id=500))
    for free in range(40):
        try:
            with only_free(free):
                twin.load(make_events(2, 300, first_id=900)) if deed == "load" else compact(
                    tmp_path, "t"
                )
            break
        except Exhausted as error:
            assert "ulimit -n" in str(error) and "damaged" not in str(error)
        assert twin.agrees(Store.open(tmp_path).table("t"))
    assert 0 < free < 39 and twin.agrees(Store.open(tmp_path).table("t"))


def test_a_table_that_is_read_without_descriptors_outlives_a_compaction_and_finds_damage(twin):
    shutil.copytree(twin.store, copy := twin.store.with_name("copy"))
    for path in copy.rglob("*.sst"):
        (data := bytearray(path.read_bytes()))[40] ^= 1
        path.write_bytes(data)
    table = Store.open(twin.store).table("t", 1)
    with only_free(3):
        table.scan(["ann"])
        with pytest.raises(Damaged, match=r"\.sst is damaged"):
            Store.open(copy).table("t").scan(["ann"])
    old = set(twin.store.rglob("*.sst"))
    twin.load(make_events(1, 1500, twin.users, first_id=5000))
    assert not any(path.exists() for path in old)
    assert table.scan(twin.users).events() == [twin.history(user, 1) for user in twin.users]


def test_a_read_needs_no_temporary_folder(twin, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", "/dev/null/absent")
    assert twin.agrees(Store.open(twin.store).table("t"), twin.users)


def test_a_missing_file_is_still_damage(twin):
    next(twin.store.rglob("*.sst")).unlink()
    with pytest.raises(MutoscopeError, match="damaged"):
        Store.open(twin.store).table("t").scan(["ann"])


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces this limit")
def test_a_file_that_cannot_be_mapped_is_no_damage(tmp_path):
    Twin(tmp_path).load(make_events(0, 5))
    os.truncate(next(tmp_path.rglob("*.sst")), 2**40)  # sparse, and more than the limit below
    program = (
        "import resource, sys; from mutoscope.sequences import Store;"
        "resource.setrlimit(resource.RLIMIT_AS, (2**39, 2**39));"
        "Store.open(sys.argv[1]).table('t').scan(['ann'])"
    )
    done = subprocess.run(
        [sys.executable, "-c", program, tmp_path], capture_output=True, text=True, env=environment()
    )
    said = done.stderr.splitlines()[-1]
    assert "Exhausted" in said and "vm.max_map_count" in said and "damaged" not in done.stderr
