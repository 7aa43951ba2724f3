"""Which files a folder or a pattern stands for, on a disk and in S3 alike."""

import uuid

import pytest
from pyarrow import fs

from mutoscope import MutoscopeError
from mutoscope.sequences.sources.paths import find_files
from sequences.ingest.test_dask_and_s3 import port, s3  # noqa: F401

BYPRODUCTS = ["_SUCCESS", "_temporary/0/a.parquet", ".a.parquet.crc", "day=1/_temporary/a.parquet"]
LOGS = {
    "Delta": "_delta_log/00000000000000000000.json",
    "Iceberg": "metadata/00000-5a1e.metadata.json",
    "Hudi": ".hoodie/hoodie.properties",
}


@pytest.fixture(params=["disk", "s3"])
def make(request, tmp_path):
    """Makes these files, and gives a function from a path to its address."""
    folder = uuid.uuid4().hex
    if request.param == "s3":
        (address, system), root = request.getfixturevalue("s3"), "lake"
    else:
        address, system, root = (lambda path: f"{tmp_path}/{path}"), fs.LocalFileSystem(), tmp_path

    def made(*paths):
        for path in (f"{root}/{folder}/{path}" for path in paths):
            if request.param == "disk":
                system.create_dir(path.rpartition("/")[0])
            system.open_output_stream(path).close()
        return lambda path: address(f"{folder}/{path}")

    return made


def names(named):
    return [file.path.partition("/log/")[2] for file in find_files(named)]


@pytest.mark.parametrize("pattern", ["log", "log/*", "log/**", "log/**/*.parquet", "*/**/a.*"])
def test_a_pattern_passes_over_byproducts_as_a_folder_does(make, pattern):
    data = ["a.parquet", "day=1/a.parquet"]
    address = make(*(f"log/{path}" for path in data + BYPRODUCTS))
    assert names(address(pattern)) == data


def test_byproducts_are_passed_over_after_a_shell_has_expanded_the_pattern(make):
    address = make(*(f"log/{path}" for path in ["a.parquet", "_b.csv", *BYPRODUCTS]))
    expanded = [address(f"log/{name}") for name in ("_SUCCESS", "_temporary", "a.parquet")]
    assert names(expanded) == ["a.parquet"]
    assert names([address("log/_b.csv"), *expanded]) == ["_b.csv", "a.parquet"]
    assert names(address("log/_*.csv")) == ["_b.csv"]


@pytest.mark.parametrize(
    ("pattern", "whole_from"),
    [
        ("log", 1),
        ("log/day=1/hour=2", 2),
        ("log/*/hour=2/*", 2),
        ("log/**/*.parquet", 1),
        ("log/*/*/a*", None),
        ("log/day=1/hour=2/a.parquet", None),
    ],
)
def test_a_file_has_its_whole_partition_wherever_the_user_began(make, pattern, whole_from):
    files = ["hour=2/a.parquet", "hour=2/b.parquet", "hour=2/_SUCCESS", "hour=3/a.parquet"]
    first = find_files(make(*(f"log/day=1/{path}" for path in files))(pattern))[0]
    assert (first.partition, first.within) == (("day=1", "hour=2"), "a.parquet")
    assert first.whole_from == whole_from


@pytest.mark.parametrize("kind", LOGS)
def test_a_table_with_a_log_is_refused_by_name_however_it_is_reached(make, kind):
    address = make(f"log/t/{LOGS[kind]}", "log/t/data/day=1/a.parquet", "log/plain/a.parquet")
    for named in ("", "/t", "/t/*", "/**/*.parquet", "/t/data/day=1", "/t/data/day=1/a.parquet"):
        with pytest.raises(MutoscopeError, match=f"/log/t is an? {kind}"):
            find_files(address(f"log{named}"))
    assert names(address("log/plain")) == names(address("log/p*")) == ["plain/a.parquet"]
