"""RocksDB itself is the oracle, on files that it wrote."""

import shutil

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from rocksdict import Rdict, SstFileWriter

from mutoscope.sequences import load_events
from mutoscope.sequences.manifest import read_manifest
from mutoscope.sequences.segment.format import rocks_options
from mutoscope.sequences.segment.reader import Segment
from mutoscope.sequences.segment.sst import SstFiles

# Many values to a block, a few, and one. The size's varint takes one, two and three bytes.
SIZES = st.sampled_from([8, 24, 120, 128, 400, 520, 8240, 20_000])
KEYS = st.tuples(st.integers(0, 300), st.integers(0, 3), st.integers(0, 70_000)).map(
    lambda each: each[0] << 48 | each[1] << 32 | each[2]
)


def written(folder, sizes):
    rng, keys = np.random.default_rng(0), sorted(sizes)
    values = [rng.bytes(sizes[key]) for key in keys]
    writer = SstFileWriter(rocks_options())
    writer.open(str(path := folder / "file.sst"))
    for key, value in zip(keys, values, strict=True):
        writer[key.to_bytes(8)] = value
    writer.finish()
    data = path.read_bytes()
    return data, np.array(keys), np.array([data.index(value) for value in values])


def sizes_in(data, keys, starts):
    return SstFiles([pa.py_buffer(data)]).sizes_of(np.zeros_like(keys), keys, starts)


@given(st.dictionaries(KEYS, SIZES, min_size=1, max_size=80))
def test_a_value_is_found_under_its_own_key_and_place_alone(tmp_path_factory, sizes):
    data, keys, starts = written(tmp_path_factory.mktemp("sst"), sizes)
    assert sizes_in(data, keys, starts).tolist() == [sizes[key] for key in keys.tolist()]
    for shift in (-(2**40), -1, 1, len(data)):
        assert not sizes_in(data, keys, starts + shift).any()
    for bit in (0, 31, 32, 62):
        assert not sizes_in(data, keys ^ 1 << bit, starts).any()


def test_no_flipped_bit_and_no_cut_gives_a_wrong_value(tmp_path):
    sizes = dict(enumerate([24, 24, 600, 24, 400, 200, 900, 8]))
    data, keys, starts = written(tmp_path, sizes)
    right = np.array(list(sizes.values()))
    for at in range(len(data)):
        (flipped := bytearray(data))[at] ^= 1 << at % 8
        found = sizes_in(bytes(flipped), keys, starts)
        assert ((found == 0) | (found == right)).all()
        assert not found[(starts <= at) & (at < starts + right)].any()
        assert not sizes_in(data[:at], keys, starts).any()


@pytest.mark.parametrize("values", [np.zeros(9000, int), np.arange(9000) ** 3])
def test_a_segment_is_a_database_in_which_rocksdb_finds_the_same_chunks(tmp_path, values):
    events = pa.table({"u": np.arange(9000) % 7, "t": np.arange(9000), "a": values, "b": values})
    load_events(events, tmp_path, "t", user="u", time="t")
    segment = Segment(tmp_path / "t", read_manifest(tmp_path / "t").segments[0])
    copy = shutil.copytree(segment.folder / "db", tmp_path / "copy")
    with Rdict(str(copy), rocks_options()) as database:
        stored = dict(database.items())
    assert len(stored) == 9 * len(segment.meta.groups)
    for key, value in stored.items():
        group, chunk = divmod(int.from_bytes(key), 2**32)
        (address,) = segment.fetch(group, 1, np.array([chunk]))
        assert pa.foreign_buffer(int(address), len(value), segment).to_pybytes() == value
