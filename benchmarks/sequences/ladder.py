"""From the plain design to ours, all on RocksDB."""

import gc
import threading
from collections.abc import Iterable, Iterator
from functools import cached_property, partial
from itertools import chain, islice, pairwise, repeat
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from rocksdict import AccessType, Rdict, SstFileWriter

from benchmarks.sequences import data
from benchmarks.sequences.systems import Batch, Chunked, System
from mutoscope import join
from mutoscope.join import JoinedDataset, joiner
from mutoscope.sequences import Store
from mutoscope.sequences.segment.format import rocks_options
from mutoscope.sequences.segment.sst import SstFiles


def key(column: int, number: int) -> bytes:
    return (column << 48 | number).to_bytes(8)


class OnRocks(System):
    def write(self, pairs: Iterable[tuple[bytes, np.ndarray]]) -> None:
        writer = SstFileWriter(rocks_options())
        writer.open(file := f"{self.path}.sst")
        for name, value in pairs:
            writer[name] = value.tobytes()
        writer.finish()
        with Rdict(str(self.path), rocks_options()) as database:
            database.ingest_external_file([file])
        Path(file).unlink()

    @cached_property
    def database(self) -> Rdict:
        options = rocks_options()
        options.set_allow_mmap_reads(True)  # the fastest settings, while files are in memory
        options.set_max_open_files(-1)
        return Rdict(str(self.path), options, access_type=AccessType.read_only(False))

    def get(self, keys: list[bytes]) -> list[bytes]:
        values = self.database.get(keys) if len(keys) > 1 else [self.database.get(keys[0])]
        self.reads += len(values)
        self.fetched_bytes += sum(map(len, values))
        return values


class Plain(OnRocks):
    """A value for each user, which the reader cuts down. `setting` is serial, multi or columns."""

    def file_name(self) -> str:
        return "Plain-columns" if self.setting == "columns" else "Plain"

    def build(self) -> None:
        columns = [data.load(self.folder, name) for name in data.COLUMNS]
        groups = [[each] for each in columns] if self.setting == "columns" else [columns]
        self.write(
            (key(number, int(user)), np.stack([column[start:end] for column in group]))
            for number, group in enumerate(groups)
            for user, (start, end) in zip(self.users, pairwise(self.starts), strict=True)
        )

    def batches(self, first: int) -> Iterator[Batch]:
        for users, befores in self.rows_from(first):
            offsets = [0]
            for (times, items), before in zip(
                self._sequences(users.tolist()), befores, strict=True
            ):
                end = times.searchsorted(before)
                start, at = max(end - self.last, 0), offsets[-1]
                offsets.append(at + end - start)
                self.out[0, at : offsets[-1]] = times[start:end]
                self.out[1, at : offsets[-1]] = items[start:end]
            yield np.array(offsets), *self.out[:, : offsets[-1]]

    def _sequences(self, users: list[int]) -> Iterable[Iterable[np.ndarray]]:
        def whole(value: bytes) -> np.ndarray:
            return np.frombuffer(value, np.int64).reshape(len(data.COLUMNS), -1)[:2]

        if self.setting == "serial":
            return (whole(self.get([key(0, user)])[0]) for user in users)
        distinct = sorted(set(users))
        found = self.get([key(0, user) for user in distinct])
        if self.setting == "multi":
            sequences = map(whole, found)
        else:
            pairs = zip(found, self.get([key(1, user) for user in distinct]), strict=True)
            sequences = ([np.frombuffer(value, np.int64) for value in pair] for pair in pairs)
        return map(dict(zip(distinct, sequences, strict=True)).get, users)


class Chunks(OnRocks, Chunked):
    def build(self) -> None:
        columns = enumerate(map(self.padded, data.READ))
        self.write((key(c, n), chunk) for c, chunks in columns for n, chunk in enumerate(chunks))

    def fetch(self, chunks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        keys = ((column << 48 | chunks).astype(">u8").view("V8").tolist() for column in (0, 1))
        times, items = (np.frombuffer(b"".join(self.get(each)), np.int64) for each in keys)
        return times, items


class Ours(System):
    """All of JoinedDataset, to tensors. `setting` is a table's name."""

    order: ClassVar[dict[str, object]] = {"prefetch": 0}

    def file_name(self) -> str:
        return f"store/{self.setting}"

    def __init__(self, folder: Path, last: int, setting: str) -> None:
        super().__init__(folder, last, setting)
        torch.set_num_threads(1)
        self.store = Store.open(folder / "store")
        table = self.store.table(setting)
        options = {"columns": data.READ, "last": last, "batch_size": data.BATCH}
        self.joined = partial(JoinedDataset, table, folder / "rows.parquet", **options)
        self.dataset = self.joined(**self.order)

    def sample(self) -> Iterator[Batch]:
        return map(arrays_of, islice(self.joined(prefetch=0), 3))

    def unmap(self) -> None:
        for thread in threading.enumerate():
            if thread.name.startswith(("prefetch", "read-ahead")):
                thread.join()
        self.store.close()
        gc.collect()

    def evict(self) -> None:
        self.unmap()
        super().evict()
        self.dataset.table.scan([])  # opening is no part of any system's time

    def batches(self, first: int) -> Iterator[Batch]:
        epoch, step = divmod(first, len(self.dataset))
        place = {"epoch": epoch, "step": step, "taken": step * data.BATCH}
        self.dataset.load_state_dict(self.dataset.state_dict() | place)
        return map(arrays_of, chain.from_iterable(repeat(self.dataset)))


class Shuffled(Ours):
    order: ClassVar = {"shuffle": True}


class InBlocks(Ours):
    order: ClassVar = {"shuffle": "blocks"}


def arrays_of(batch: join.Batch) -> Batch:
    return batch.offsets, batch.history["time"], batch.history["item"]


class FirstReads(Ours):
    """Ours, if every batch were the first to read its chunks."""

    def __init__(self, folder: Path, last: int, setting: str) -> None:
        super().__init__(folder, last, setting)
        real = SstFiles.sizes_of

        def counted(*given: Any) -> np.ndarray:
            sizes = real(*given)
            self.reads += len(sizes)
            self.fetched_bytes += int(sizes.sum())
            return sizes

        SstFiles.sizes_of, joiner.BUNDLE_BATCHES = counted, 1

    def batches(self, first: int) -> Iterator[Batch]:
        for batch in super().batches(first):
            yield batch
            for snapshot, _ in self.dataset.table._source._caches[self.setting]._pinned.values():
                for _, is_checked in snapshot.segment_set.chunks._known.values():
                    is_checked[:] = False
                for segment in snapshot.segment_set.segments:
                    segment._known.clear()
