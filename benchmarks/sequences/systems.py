"""The limit and the peers. Each yields the same batches: offsets, times and items, as int64."""

import mmap
import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import cycle, islice
from pathlib import Path

import numba
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.sequences import data

Batch = tuple[np.ndarray, np.ndarray, np.ndarray]
AHEAD_BYTES, ADVICE_BYTES = 32 * 2**20, 2**17


class System:
    """Made once to build its files, which lie under `path`. `batches` never ends."""

    reads = fetched_bytes = 0

    def __init__(self, folder: Path, last: int, setting: str) -> None:
        self.folder, self.last, self.setting = folder, last, setting
        self.users, self.starts = (
            np.array(data.load(folder, name)) for name in ("users", "starts")
        )
        self.rows = data.row_batches(pq.read_table(folder / "rows.parquet"))
        self.out = np.zeros((2, data.BATCH * last), np.int64)  # reused, which favours the peers
        self.path = folder / self.file_name()
        if not self.path.exists():
            self.build()

    def file_name(self) -> str:
        return f"{type(self).__name__}-{self.setting}"

    def build(self) -> None:
        raise NotImplementedError

    def batches(self, first: int) -> Iterator[Batch]:
        raise NotImplementedError

    def sample(self) -> Iterator[Batch]:
        """The batches by which systems are checked against each other."""
        return islice(self.batches(0), 3)

    def rows_from(self, first: int) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        first %= len(self.rows)
        return cycle(self.rows[first:] + self.rows[:first])

    def unmap(self) -> None:
        """The kernel keeps pages that any process has mapped, and systems may share files."""

    def evict(self) -> None:
        """Drops its files from the page cache."""
        for path in [self.path] if self.path.is_file() else self.path.rglob("*"):
            descriptor = os.open(path, os.O_RDONLY)
            os.fsync(descriptor)
            os.posix_fadvise(descriptor, 0, 0, os.POSIX_FADV_DONTNEED)
            os.close(descriptor)


@numba.njit
def gather(times, items, starts, ends, befores, last, out):
    """Each row's events lie from its start to its end, in order."""
    offsets = np.zeros(len(starts) + 1, np.int64)
    for row in range(len(starts)):
        end = starts[row] + np.searchsorted(times[starts[row] : ends[row]], befores[row])
        start = max(starts[row], end - last)
        at = offsets[row]
        offsets[row + 1] = at + end - start
        for source, target in ((times[start:end], out[0, at:]), (items[start:end], out[1, at:])):
            for i in range(len(source)):
                target[i] = source[i]
    return offsets, out[0, : offsets[-1]], out[1, : offsets[-1]]


class Limit(System):
    """A memory map of the two columns, and a compiled gather."""

    def build(self) -> None:
        np.stack([data.load(self.folder, name) for name in data.READ]).tofile(self.path)

    def batches(self, first: int) -> Iterator[Batch]:
        if not hasattr(self, "map"):
            with self.path.open("rb") as file:
                self.map = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)
        times, items = np.frombuffer(self.map, np.int64).reshape(2, -1)
        for users, befores in self.rows_from(first):
            at = self.users.searchsorted(users)
            yield gather(
                times, items, self.starts[at], self.starts[at + 1], befores, self.last, self.out
            )


def write_inline(folder: Path, rows: pa.Table, last: int, path: Path, setting: str) -> None:
    """Rows with their histories inline. `setting` is a compression, and an encoding."""
    users, starts, *columns = (data.load(folder, n) for n in ("users", "starts", *data.READ))
    compression, encoding = setting.split("+")
    schema = pa.schema(
        {name: pa.list_(pa.field("element", pa.int64(), False)) for name in data.READ}
    )
    schema = pa.schema([field.with_nullable(False) for field in schema])
    options = {"use_dictionary": False, "write_statistics": False, "column_encoding": encoding}
    out = np.empty((2, data.BATCH * last), np.int64)
    with pq.ParquetWriter(path, schema, compression=compression, **options) as file:
        for owners, befores in data.row_batches(rows):
            at = users.searchsorted(owners)
            offsets, *values = gather(*columns, starts[at], starts[at + 1], befores, last, out)
            lists = [pa.ListArray.from_arrays(offsets, each) for each in values]
            file.write_table(pa.table(lists, schema=schema))


class Parquet(System):
    """Histories inline, shuffled beforehand, with a row group for each batch.

    `setting` is a compression, an encoding, a reader and the number of batches in the file. The
    reader `ahead` has a thread keep the disk busy, as ours does.
    """

    def __init__(self, folder: Path, last: int, setting: str) -> None:
        form, self.reader, count = setting.rsplit("+", 2)
        self.count = int(count)
        super().__init__(folder, last, form)

    def file_name(self) -> str:
        return f"{super().file_name()}-{self.last}-{self.count}"

    def build(self) -> None:
        rows = pq.read_table(self.folder / "rows.parquet")[: self.count * data.BATCH]
        write_inline(self.folder, rows, self.last, self.path, self.setting)

    def batches(self, first: int) -> Iterator[Batch]:
        file = pq.ParquetFile(self.path, memory_map=self.reader != "read", pre_buffer=False)
        advised, size = 0, self.path.stat().st_size
        with self.path.open("rb") as raw, ThreadPoolExecutor(1) as thread:

            def advise(start: int) -> None:
                for at in range(start, start + AHEAD_BYTES // 4, ADVICE_BYTES):
                    os.posix_fadvise(raw.fileno(), at, ADVICE_BYTES, os.POSIX_FADV_WILLNEED)

            for group in range(first, 2**62):
                at = size * (group % self.count) // self.count
                while self.reader == "ahead" and advised < at + AHEAD_BYTES:
                    thread.submit(advise, start := max(advised, at))
                    advised = start + AHEAD_BYTES // 4
                table = file.read_row_group(group % self.count, use_threads=False)
                times, items = (column.chunk(0) for column in table.columns)
                yield times.offsets.to_numpy(), times.values.to_numpy(), items.values.to_numpy()


class Chunked(System):
    """Chunks of a fixed size, with the same kind of directory as ours to say which to read."""

    chunk = 1024

    def padded(self, name: str) -> np.ndarray:
        values = data.load(self.folder, name)
        return np.append(values, np.zeros(-len(values) % self.chunk, np.int64)).reshape(
            -1, self.chunk
        )

    def fetch(self, chunks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        raise NotImplementedError

    def batches(self, first: int) -> Iterator[Batch]:
        if not hasattr(self, "marks"):
            self.marks = np.array(data.load(self.folder, "time")[::64])
        for users, befores in self.rows_from(first):
            at = self.users.searchsorted(users)
            plan = _plan(
                self.marks, self.starts[at], self.starts[at + 1], befores, self.last, self.chunk
            )
            chunks, starts, ends = plan
            yield gather(*self.fetch(chunks), starts, ends, befores, self.last, self.out)


@numba.njit
def _plan(marks, starts, ends, befores, last, size):
    """The distinct chunks to read, and where each row's events lie once those are joined."""
    wanted = []
    for row in range(len(starts)):
        low, high = -(-starts[row] // 64), -(-ends[row] // 64)
        mark = low + np.searchsorted(marks[low:high], befores[row])
        starts[row] = max(starts[row], (mark - 1) * 64 - last)
        ends[row] = max(min(ends[row], mark * 64), starts[row] + 1)
        wanted.extend(range(starts[row] // size, (ends[row] - 1) // size + 1))
    chunks = np.unique(np.array(wanted))
    moved = np.searchsorted(chunks, starts // size) * size + starts % size
    return chunks, moved, moved + ends - starts


class Lance(Chunked):
    """A row for each chunk. `setting` is the chunk's size, the file version and the reader."""

    def __init__(self, folder: Path, last: int, setting: str) -> None:
        size, self.version, self.reader = setting.split("+")
        self.chunk = int(size)
        super().__init__(folder, last, f"{size}+{self.version}")

    def build(self) -> None:
        import lance

        lists = {
            n: pa.FixedSizeListArray.from_arrays(self.padded(n).ravel(), self.chunk)
            for n in data.READ
        }
        lance.write_dataset(pa.table(lists), self.path, data_storage_version=self.version)

    def fetch(self, chunks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if not hasattr(self, "take"):
            import lance.file

            if self.reader == "dataset":
                self.take = lance.dataset(self.path).take
            else:
                file = lance.file.LanceFileReader(str(next(self.path.rglob("data/*.lance"))))
                self.take = lambda rows: file.take_rows(rows.tolist(), batch_size=10**6).to_table()
        columns = self.take(chunks).columns
        times, items = (c.chunk(0) if c.num_chunks == 1 else c.combine_chunks() for c in columns)
        return times.values.to_numpy(), items.values.to_numpy()
