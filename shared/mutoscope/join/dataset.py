"""Light rows in, batches with point-in-time histories out."""

import contextvars
import dataclasses
import os
import warnings
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from datetime import timedelta
from itertools import accumulate, chain, repeat
from time import monotonic
from typing import Any, NamedTuple

import msgspec
import numpy as np
import pyarrow as pa
import torch
import torch.distributed
from torch.utils.data import IterableDataset, get_worker_info

from mutoscope.bus.tracing import tracer
from mutoscope.errors import MutoscopeError
from mutoscope.join.batch import Batch, Tensors
from mutoscope.join.rows import RowFile, Sampler, Wanted, is_query, read_rows
from mutoscope.join.splits import LeaveOneOut, Window, rows_at
from mutoscope.protocol.sequences import Column, Join, Scan
from mutoscope.sequences import Table, arguments
from mutoscope.sequences.history import FORGOTTEN, answer_join, part_of, unpacked
from mutoscope.sequences.names import find_name
from mutoscope.sequences.operations.erasure import NOTICE_S
from mutoscope.sequences.remote.client import Remote
from mutoscope.sequences.sources.paths import Paths
from mutoscope.sequences.values import EARLIEST, LATEST, NOTHING, Ints, Values, distinct, take

Span = timedelta | np.timedelta64
STATE_FORMAT = 1
BUNDLE_VALUES, BUNDLE_BATCHES = 2**20, 8
EPOCH, RESUME_AT, IN_WORKERS = range(3)
MAX_WORKERS = 256


class EpochPosition:
    """Where an epoch stands. It lies in shared memory, so DataLoader's workers see it change."""

    def __init__(self) -> None:
        self._shared = torch.zeros(3, dtype=torch.int64).share_memory_()
        self._has_resumed = torch.zeros(MAX_WORKERS, dtype=torch.bool).share_memory_()
        self._own_resume: int | None = None
        self.done = 0

    @property
    def epoch(self) -> int:
        return int(self._shared[EPOCH])

    def move_to(self, epoch: int, step: int) -> None:
        self._shared[EPOCH], self.done = epoch, step
        if get_worker_info():  # torchdata's StatefulDataLoader restores each worker by itself
            self._own_resume = step
        else:
            self._shared[RESUME_AT], self._shared[IN_WORKERS] = step, 0
            self._has_resumed.zero_()

    def begin(self) -> tuple[int, int]:
        """This process's first step and its stride. Only the first pass resumes."""
        worker = get_worker_info()
        number, stride = (worker.id, worker.num_workers) if worker else (0, 1)
        start = 0 if self._has_resumed[number] else int(self._shared[RESUME_AT])
        self.done = start if self._own_resume is None else self._own_resume
        self._has_resumed[number], self._own_resume = True, None
        self._shared[IN_WORKERS] = worker is not None
        return self.done + number, stride

    def position(self) -> tuple[int, int]:
        if self._shared[IN_WORKERS] and not get_worker_info():
            raise MutoscopeError(
                "DataLoader's workers run ahead of training, so only you know the last batch that "
                "was used. Call state_dict(after=batch)."
            )
        return self.epoch, self.done


class _Bundle(NamedTuple):
    """The batches of one join, and which of their users were forgotten when it began."""

    batches: list[Batch]
    users: Ints
    forgotten: Ints
    asked_s: float


class JoinedDataset(IterableDataset[Batch]):
    """Yields whole batches, so give a DataLoader `batch_size=None`. docs/training.md has the rest.

    A row sees its user's events strictly before its `time`, before its `position` in the user's
    sequence, or both, and of those only what its `token` saw. With a `horizon`, the events from its
    time until then are its targets. A forgotten user's rows are left out of their batches.
    """

    def __init__(
        self,
        table: Table,
        rows: Paths | pa.Table,
        *,
        user: str | None = None,
        time: str | None = None,
        position: str | None = None,
        token: str | None = None,
        query: str | None = None,
        columns: Sequence[str] | None = None,
        last: int | None = None,
        where: Mapping[str, Any] | None = None,
        lookback: Span | None = None,
        horizon: Span | None = None,
        target_columns: Sequence[str] | None = None,
        target_where: Mapping[str, Any] | None = None,
        batch_size: int = 256,
        shuffle: bool = False,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        prefetch: int = 2,
        connector: bool | None = None,
        read_options: Mapping[str, Any] | None = None,
    ) -> None:
        self._rank, world_size = _place_in_world(rank, world_size)
        for name, value, least in (
            ("batch_size", batch_size, 1),
            ("seed", seed, 0),
            ("prefetch", prefetch, 0),
        ):
            if not isinstance(value, int | np.integer) or value < least:
                raise MutoscopeError(f"`{name}` is a whole number from {least}, and got {value!r}.")
        self._lookback_us, self._horizon_us = (
            _micros(lookback, "lookback"),
            _micros(horizon, "horizon"),
        )
        self._cutter: LeaveOneOut | None = None
        self._asked = {"history": (last, columns, where)}
        if horizon is not None:
            self._asked["targets"] = (
                None,
                columns if target_columns is None else target_columns,
                target_where,
            )
        self._pin(Table(table._source, table.name, token=table.token))
        self._prefetch, self._epoch_position = prefetch, EpochPosition()
        source = table._source
        if connector and not isinstance(source, Remote):
            raise MutoscopeError("A connector needs a table from Store.connect.")
        is_offered = connector is None and isinstance(source, Remote) and source.has_connector()
        self._uses_connector = bool(connector or is_offered)

        wanted = Wanted(user, time, position is not None, token, query, read_options or {})
        self._rows = read_rows(rows, wanted, table)
        self._loses_rows = is_query(rows)  # whether a forget takes rows from their very source
        if not self._rows.has_time and (lookback is not None or horizon is not None):
            raise MutoscopeError("`lookback` and `horizon` need the rows' `time`.")
        self._position = None if position is None else _find_position(self._rows, position)
        self._sampler = Sampler(
            self._rows.count, int(batch_size), world_size, bool(shuffle), int(seed)
        )

    @classmethod
    def by_user(
        cls,
        table: Table,
        *,
        at: arguments.Times,
        horizon: Span,
        min_history: int = 0,
        min_targets: int = 0,
        **options: Any,
    ) -> "JoinedDataset":
        """A row for each user: the history before `at`, and as targets the `horizon` after it."""
        (at_us,) = arguments.as_times(at, 1, LATEST, "at")
        start = np.datetime64(int(at_us), "us")
        end = start + np.timedelta64(_micros(horizon, "horizon") or 0, "us")
        lookback_us = _micros(options.get("lookback"), "lookback")
        since = None if lookback_us is None else start - np.timedelta64(lookback_us, "us")
        table = Table(table._source, table.name, token=table.token)
        windows = [
            Window(min_history, since, start, options.get("where")),
            Window(min_targets, start, end, options.get("target_where")),
        ]
        dataset = cls(table, rows_at(start, windows, table), horizon=horizon, **options)
        dataset._loses_rows = True
        return dataset

    @classmethod
    def leave_one_out(cls, table: Table, *, split: str, **options: Any) -> "JoinedDataset":
        """A row for each user. The target of "test" is the last event, and of "valid" the one
        before. "train" has the events before those, and for each the next one as its target."""
        cutter = LeaveOneOut(split)
        for name in ("user", "time", "position", "token", "horizon", "target_where", "group_by"):
            if options.get(name) is not None:
                raise MutoscopeError(
                    f"leave_one_out chooses rows and targets, so takes no `{name}`."
                )
        table = Table(table._source, table.name, token=table.token)
        dataset = cls(table, cutter.rows(options.get("where"), table), **options)
        wanted = options.get("target_columns")
        dataset._asked["targets"] = None, options.get("columns") if wanted is None else wanted, None
        dataset._loses_rows, dataset._cutter = True, cutter
        dataset._pin(table)
        return dataset

    def __len__(self) -> int:
        """This rank's batches in an epoch."""
        return self._sampler.steps

    def __iter__(self) -> Iterator[Batch]:
        first, stride = self._epoch_position.begin()
        return self._batches(self._epoch_position.epoch, range(first, len(self), stride))

    def set_epoch(self, epoch: int) -> None:
        """Gives the next pass another shuffle. A state loaded for this very epoch is kept."""
        if epoch != self._epoch_position.epoch:
            self._epoch_position.move_to(epoch, 0)

    def state_dict(self, after: Batch | None = None) -> dict[str, Any]:
        """Plain values, from which any rank can resume after the last batch, or after `after`."""
        epoch, step = (
            self._epoch_position.position() if after is None else (after.epoch, after.step + 1)
        )
        where = {"epoch": epoch, "step": step, "version": self.table.version, "token": self._token}
        return {"format": STATE_FORMAT, **where, **dataclasses.asdict(self._sampler)}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Also goes back to the table as it was when the state was saved."""
        expected = {"format": STATE_FORMAT, **dataclasses.asdict(self._sampler)}
        if self._loses_rows and (lost := state.get("rows", 0) - expected["rows"]) > 0:
            del expected["rows"]
            warnings.warn(
                f"{lost:,} rows have gone since the state was saved, as a forgotten user's do. The "
                "others have moved up, so the rest of this epoch may repeat or miss some.",
                stacklevel=2,
            )
        for name, ours in expected.items():
            if state.get(name) != ours:
                raise MutoscopeError(
                    f"The state has {name} = {state.get(name)}, and this dataset has {ours}."
                )
        self._pin(Table(self.table._source, self.table.name, token=state["token"]))
        self._epoch_position.move_to(state["epoch"], state["step"])

    def _pin(self, table: Table) -> None:
        self.table, self._token = table, table.token
        self._scans = {part: table._request(*asked) for part, asked in self._asked.items()}
        self._columns = {part: table._columns_of(scan) for part, scan in self._scans.items()}
        if self._cutter:
            scan = self._scans["history"]
            names = [table.time_column, *scan.columns, *self._scans["targets"].columns]
            scan.columns = list(dict.fromkeys(names))
            scan.last = None if scan.last is None else scan.last + self._cutter.after_history

    def _batches(self, epoch: int, steps: range) -> Iterator[Batch]:
        size, ahead = self._bundle_size, deque[Future[_Bundle]]()
        bundles = (steps[start : start + size] for start in range(0, len(steps), size))
        # Waiting for the network needs more threads than joining does.
        threads = self._prefetch if isinstance(self.table._source, Remote) else 1
        pool = ThreadPoolExecutor(max(threads, 1), "prefetch")

        def prefetched() -> Iterator[_Bundle]:
            for bundle in bundles:
                ahead.append(pool.submit(contextvars.copy_context().run, self._join, epoch, bundle))
                if len(ahead) > self._prefetch:
                    yield ahead.popleft().result()
            while ahead:
                yield ahead.popleft().result()

        joined = prefetched() if self._prefetch else (self._join(epoch, each) for each in bundles)
        try:
            for batch in chain.from_iterable(map(self._without_forgotten, joined)):
                self._epoch_position.done += steps.step
                yield batch
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def _without_forgotten(self, bundle: _Bundle) -> Iterator[Batch]:
        """Every step keeps its batch, so ranks stay level and a saved state stays good."""
        forgotten, asked_s = bundle.forgotten, bundle.asked_s
        for batch in bundle.batches:
            if monotonic() - asked_s > NOTICE_S:  # a forget may have returned since the join
                asked_s, forgotten = monotonic(), self._forgotten_among(bundle.users)
            if len(forgotten):
                is_gone = np.isin(batch.rows[self._rows.user].numpy(), forgotten)
                yield batch._only(torch.from_numpy(~is_gone)) if is_gone.any() else batch
            else:
                yield batch

    def _forgotten_among(self, users: Ints) -> Ints:
        users = distinct(users)
        never = np.full(len(users), EARLIEST)
        scan = _for(self.table._request(0, [], None), users, never, never)
        return self.table._source.answer(scan).get(FORGOTTEN, NOTHING)

    @property
    def _bundle_size(self) -> int:
        """A join's fixed cost outweighs short histories, so several batches of those share one."""
        scan, columns = self._scans["history"], self._columns["history"]
        if scan.last is None or self._horizon_us or any(column.is_list for column in columns):
            return 1
        a_row = max(scan.last, 1) * max(len(columns) + len(scan.where), 1)
        return max(min(BUNDLE_VALUES // (a_row * self._sampler.batch_size), BUNDLE_BATCHES), 1)

    def _join(self, epoch: int, steps: range) -> _Bundle:
        with tracer.start_as_current_span("batch", attributes={"epoch": epoch, "step": steps[0]}):
            chosen = [self._sampler.batch(epoch, step, self._rank) for step in steps]
            users, values, limits = self._rows.take(np.concatenate(chosen))
            source, join = self.table._source, self._request(users, values, limits)
            is_away = self._uses_connector and isinstance(source, Remote)
            asked_s = monotonic()
            arrays = source.answer(join) if is_away else answer_join(source, join)  # type: ignore[arg-type]
            edges = [0, *accumulate(map(len, chosen))]
            parts = {
                part: Tensors._split(columns, found, offsets, edges)
                for part, (columns, found, offsets) in self._events(arrays, values).items()
            }
            columns = [Column(self._rows.user, "integer"), *self._rows.columns]
            rows = Tensors._split(columns, [users, *values], np.arange(len(users) + 1), edges)
            targets = parts.get("targets", [None] * len(steps))
            batches = list(map(Batch, rows, parts["history"], targets, repeat(epoch), steps))
            forgotten = part_of(arrays, "history").get(FORGOTTEN, NOTHING)
            return _Bundle(batches, users, forgotten, asked_s)

    def _events(self, arrays: Any, rows: list[Values]) -> dict[str, Any]:
        if not self._cutter:
            return {k: unpacked(part_of(arrays, k), v) for k, v in self._columns.items()}
        scanned = self.table._columns_of(self._scans["history"])
        columns, values, offsets = unpacked(part_of(arrays, "history"), scanned)
        since = np.asarray(rows[0]) - (self._lookback_us or 2**62)
        found = {c.name: (c, v) for c, v in zip(columns, values, strict=True)}
        parts = {}
        for part, (events, own) in self._cutter.cut(offsets, np.asarray(values[0]), since).items():
            pairs = [found[column.name] for column in self._columns[part]]
            parts[part] = [c for c, _ in pairs], [take(v, events) for _, v in pairs], own
        return parts

    def _request(self, users: Ints, values: list[Values], limits: Ints | None) -> Join:
        times = np.asarray(values[0]) if self._rows.has_time else np.full(len(users), LATEST)
        since = times - self._lookback_us if self._lookback_us else np.full(len(users), EARLIEST)
        if self._cutter:
            since, times = np.full(len(users), EARLIEST), np.full(len(users), LATEST)
        parts = {"history": (history := _for(self._scans["history"], users, since, times))}
        if self._position is not None:
            history.position = np.asarray(values[self._position]).tobytes()
        if limits is not None:
            limits[limits[:, 0] < 0] = history.version, history.serial or 0
            history.tokens = limits.tobytes()
        if self._horizon_us:
            parts["targets"] = _for(self._scans["targets"], users, times, times + self._horizon_us)
        return Join(parts)


def _for(scan: Scan, users: Ints, after: Ints, before: Ints) -> Scan:
    return msgspec.structs.replace(
        scan, users=users.tobytes(), after=after.tobytes(), before=before.tobytes()
    )


def _find_position(rows: RowFile, name: str) -> int:
    index = find_name([column.name for column in rows.columns], name, "The rows' file")
    column = rows.columns[index]
    if rows.count and (column.type != "integer" or column.has_missing or rows.least(index) < 0):
        raise MutoscopeError(
            f"The rows' column {column.name} needs a whole number in every row, from 0."
        )
    return index


def _micros(span: Span | None, name: str) -> int | None:
    if span is None:
        return None
    if isinstance(span, timedelta | np.timedelta64):
        micros = int(np.timedelta64(span).astype("timedelta64[us]").view(np.int64))
        if 0 < micros < 2**61:
            return micros
    raise MutoscopeError(f"`{name}` is a positive timedelta, and got {span!r}.")


def _place_in_world(rank: int | None, world_size: int | None) -> tuple[int, int]:
    """As given, or as torch.distributed has it, or as torchrun's variables do."""
    if torch.distributed.is_available() and torch.distributed.is_initialized():
        found = torch.distributed.get_rank(), torch.distributed.get_world_size()
    else:
        found = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    rank, world_size = (
        found[0] if rank is None else rank,
        found[1] if world_size is None else world_size,
    )
    if not 0 <= rank < world_size:
        raise MutoscopeError(f"There is no rank {rank} in a world of {world_size}.")
    return rank, world_size
