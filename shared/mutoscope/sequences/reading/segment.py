"""One open segment.

RocksDB keeps a file descriptor for each SST file, and a memory map needs none. So a segment that
would take too many is read through its maps alone, and each file is checked whole on its first use.
"""

import errno
import os
import resource
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Protocol

import numpy as np
import pyarrow as pa
from rocksdict import AccessType, Rdict
from xxhash import xxh3_64_hexdigest

from mutoscope.errors import MutoscopeError, shortage_in
from mutoscope.sequences.layout.manifest import SegmentFacts
from mutoscope.sequences.layout.sealed import damaged, stamp_of
from mutoscope.sequences.layout.segment import DATABASE, DIRECTORY, rocks_options
from mutoscope.sequences.reading.soundness import are_sound, chunk_counts
from mutoscope.sequences.values import Ints, distinct, offsets_of

COLD_READ_S = 40e-6  # a read from the page cache takes a tenth of this, and one from disk far more
COLD_THREADS = 8
DESCRIPTOR_SHARE = 0.5  # of the process's limit. The rest is for sockets, and for writing.


@cache
def _pool(pid: int) -> ThreadPoolExecutor:
    """Threads do not survive a fork, so each process has its own."""
    return ThreadPoolExecutor(COLD_THREADS, "cold-read")


class Readable(Protocol):
    """A segment on disk, or some of a tail in memory."""

    facts: SegmentFacts
    keys: Ints
    spans: Ints
    marks: Ints

    def addresses(self, group: int, shape: int, chunks: Ints, afresh: bool) -> Ints: ...

    def words(self, name: str) -> list[pa.RecordBatch]: ...


class Segment:
    def __init__(self, table: Path, facts: SegmentFacts) -> None:
        self.facts = facts
        self.folder = table / facts.name
        self.part_starts = offsets_of(np.array(facts.parts))
        mapped = [n for n in facts.checksums if not n.startswith(DATABASE) or n in facts.files]
        self._stamps = {path: stamp_of(path) for path in (f"{self.folder}/{n}" for n in mapped)}
        self._files = {n: pa.memory_map(str(self.folder / n)).read_buffer() for n in mapped}
        self._words: dict[str, list[pa.RecordBatch]] = {}
        try:
            self.keys, spans, self.marks, starts = (
                np.frombuffer(self._checked(n), np.int64) for n in DIRECTORY
            )
            self.spans = spans.reshape(-1, 4)
            self._starts = starts.reshape(self.part_starts[-1], len(facts.groups))
        except ValueError as error:
            raise damaged(self.folder, error) from error
        if (counts := chunk_counts(self.spans, self.marks, len(self.keys), facts.parts)) is None:
            raise damaged(self.folder, "its directory points outside it")
        self._counts = counts
        for name in facts.checksums.keys() - mapped:  # RocksDB reads on past a damaged manifest
            if xxh3_64_hexdigest((self.folder / name).read_bytes()) != facts.checksums[name]:
                raise damaged(self.folder / name)
        self._parts = [self._files[name] if name else pa.py_buffer(b"") for name in facts.files]
        self._bases = np.array([part.address for part in self._parts])
        self._database = self._open_database()
        self._is_checked = np.zeros(len(self._parts), bool)
        self._is_cold = True
        self._known: dict[int, Ints] = {}

    def addresses(self, group: int, shape: int, chunks: Ints, afresh: bool) -> Ints:
        """Of ascending chunks. Every view of the segment shares what one has fetched."""
        if afresh or (known := self._known.get(group)) is None:
            known = self._known[group] = np.zeros(self.part_starts[-1], np.int64)
        if len(lacking := chunks[known[chunks] == 0]):
            known[lacking] = self.fetch(group, shape, lacking)
        return known[chunks]

    def fetch(self, group: int, shape: int, chunks: Ints) -> Ints:
        """Checks ascending chunks, and gives the addresses of their mapped bytes."""
        parts = self.part_starts.searchsorted(chunks, "right") - 1
        starts = self._starts[chunks, self.facts.groups.index(group)]
        if self._database is None:
            sizes = self._check_files(parts, starts)
        else:
            numbers = parts << 48 | group << 32 | chunks - self.part_starts[parts]
            sizes = self._check_values(numbers, parts, starts)
        addresses = self._bases[parts] + starts
        if not are_sound(addresses, sizes, self._counts[chunks], shape):
            raise damaged(self.folder, "a chunk breaks the format")
        return addresses

    def was_touched(self) -> bool:
        """Whether a file has been written to, which would show through its map unchecked."""
        return any(stamp_of(path) not in (None, known) for path, known in self._stamps.items())

    def words(self, name: str) -> list[pa.RecordBatch]:
        if name in self._files and name not in self._words:
            self._words[name] = pa.ipc.open_file(self._checked(name)).read_all().to_batches()
        return self._words.get(name, [])

    def _check_values(self, numbers: Ints, parts: Ints, starts: Ints) -> Ints:
        """Gets the chunks of these keys from RocksDB, and returns their sizes."""
        values = self._multi_get(numbers.astype(">u8").view("V8").tolist())
        for value, part, start in zip(values, parts.tolist(), starts.tolist(), strict=True):
            file = self._parts[part]
            if not (
                0 <= start <= len(file) - len(value)
                and value.startswith(file[start : start + len(value)])
            ):
                raise damaged(self.folder, "a chunk is not where the directory says")
        return np.array(list(map(len, values)))

    def _check_files(self, parts: Ints, starts: Ints) -> Ints:
        """Returns the room that each chunk has before its file ends."""
        for part in distinct(parts[~self._is_checked[parts]]).tolist():
            self._checked(self.facts.files[part] or "")
            self._is_checked[part] = True
        room = np.array([len(self._parts[part]) for part in parts.tolist()]) - starts
        if (starts < 0).any() or (room <= 0).any():
            raise damaged(self.folder, "a chunk is not where the directory says")
        return room

    def _multi_get(self, keys: list[bytes]) -> list[bytes]:
        """One call or, while reads are slow, several at once."""
        if self._is_cold and len(keys) > 1:
            share = -(-len(keys) // COLD_THREADS)
            shares = [keys[at : at + share] for at in range(0, len(keys), share)]
            results = list(_pool(os.getpid()).map(self._get, shares))
        else:
            results = [self._get(keys)]
        self._is_cold = sum(waited_s for _, waited_s in results) > COLD_READ_S * len(keys)
        return list(chain.from_iterable(values for values, _ in results))

    def _get(self, keys: list[bytes]) -> tuple[list[bytes], float]:
        start_s = time.perf_counter()
        try:
            values = self._database.get(keys)  # type: ignore[arg-type, union-attr]
        except Exception as error:  # rocksdict raises nothing more specific
            raise _unreadable(self.folder, error) from error
        if values is None or not all(values):
            raise damaged(self.folder, "a chunk is missing")
        return values, time.perf_counter() - start_s

    def _checked(self, name: str) -> pa.Buffer:
        if xxh3_64_hexdigest(self._files[name]) != self.facts.checksums[name]:
            raise damaged(self.folder / name)
        return self._files[name]

    def _open_database(self) -> Rdict | None:
        try:
            return self._open_links() if _can_spare(len(self._parts)) else None
        except Exception:  # the checksums tell whether the cause was in a file, or in the machine
            return None

    def _open_links(self) -> Rdict:
        # Even a read-only handle writes a file beside the database, and readers would race on it.
        # So each opens links in a folder of its own, and the store can be mounted read-only.
        with tempfile.TemporaryDirectory(prefix="mutoscope-") as links:
            for name in self.facts.checksums:
                if name.startswith(DATABASE):
                    Path(links, Path(name).name).symlink_to((self.folder / name).absolute())
            return Rdict(links, rocks_options(), access_type=AccessType.read_only(False))


def open_segment(table: Path, facts: SegmentFacts) -> Segment:
    try:
        return Segment(table, facts)
    except OSError as error:
        raise _unreadable(table / facts.name, error) from error


def _can_spare(descriptors: int) -> bool:
    limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    in_use = len(os.listdir("/dev/fd"))  # noqa: PTH208
    return limit == resource.RLIM_INFINITY or in_use + descriptors <= limit * DESCRIPTOR_SHARE


def _unreadable(folder: Path, error: Exception) -> MutoscopeError:
    """Only a file that is gone, wrong or on a failing disk is damage, which a copy would mend."""
    is_gone = isinstance(error, FileNotFoundError | NotADirectoryError | IsADirectoryError)
    if is_gone or str(error).startswith("Corruption") or os.strerror(errno.EIO) in str(error):
        return damaged(folder, error)
    return shortage_in(error) or MutoscopeError(f"Cannot read {folder}: {error}.")
