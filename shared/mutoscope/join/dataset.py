"""Light rows in, batches with point-in-time histories out."""

import contextvars
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from itertools import chain
from time import monotonic
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch.utils.data import IterableDataset

from mutoscope.bus.tracing import tracer
from mutoscope.errors import MutoscopeError
from mutoscope.join.batch import Batch
from mutoscope.join.joiner import FEATURES, HISTORY, OTHER, Joiner, Plan
from mutoscope.join.ranks import agreed_token, place_in_world
from mutoscope.join.read_ahead import ReadAhead
from mutoscope.join.row_file import RowFile
from mutoscope.join.rows import Wanted, is_query, read_rows
from mutoscope.join.sampler import START, Progress, Sampler, Shuffle
from mutoscope.join.splits import ByTime, LeaveOneOut, Split, Window
from mutoscope.join.state import EpochPosition, Order
from mutoscope.join.tables import Selection, Span, micros
from mutoscope.sequences import Table, arguments
from mutoscope.sequences.operations.erasure import NOTICE_S
from mutoscope.sequences.remote.client import Remote
from mutoscope.sequences.sources.paths import Paths
from mutoscope.sequences.values import LATEST, Ints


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
        rows: Paths | pa.Table | Split,
        *,
        user: str | None = None,
        time: str | None = None,
        position: str | None = None,
        token: str | None = None,
        group_by: str | None = None,
        query: str | None = None,
        columns: Sequence[str] | None = None,
        last: int | None = None,
        where: Mapping[str, Any] | None = None,
        lookback: Span | None = None,
        horizon: Span | None = None,
        target_columns: Sequence[str] | None = None,
        target_where: Mapping[str, Any] | None = None,
        histories: Mapping[str, Table | Mapping[str, Any]] | None = None,
        features: Mapping[str, Table | Mapping[str, Any]] | None = None,
        static: bool = False,
        batch_size: int = 256,
        drop_last: bool = False,
        shuffle: Shuffle = False,
        seed: int = 0,
        rank: int | None = None,
        world_size: int | None = None,
        prefetch: int = 2,
        connector: bool | None = None,
        read_options: Mapping[str, Any] | None = None,
    ) -> None:
        self._rank, world_size = place_in_world(rank, world_size)
        for name, value, least in (
            ("batch_size", batch_size, 1),
            ("seed", seed, 0),
            ("prefetch", prefetch, 0),
        ):
            if not isinstance(value, int | np.integer) or value < least:
                raise MutoscopeError(f"`{name}` is a whole number from {least}, and got {value!r}.")
        if (in_blocks := isinstance(shuffle, str)) and shuffle != "blocks":
            raise MutoscopeError(f'`shuffle` is True, False or "blocks", and got {shuffle!r}.')
        selections = {HISTORY: Selection(table, columns, last, where, lookback)}
        for name, each in (histories or {}).items():
            selections[OTHER + name] = Selection.given(
                each, "histories", "columns", "last", "where", "lookback"
            )
        for key, each in (features or {}).items():
            selections[FEATURES + key] = Selection.given(each, "features", "columns", "where")
        for untimed in (each.table for each in selections.values() if each.table.is_static):
            if not static:
                raise MutoscopeError(
                    f"The table {untimed.name} has no time column, so it may tell a row of its "
                    "future. If its values never change, pass static=True."
                )
        if connector and not isinstance(table._source, Remote):
            raise MutoscopeError("A connector needs a table from Store.connect.")
        held_out, targets = rows if isinstance(rows, LeaveOneOut) else None, None
        if held_out or horizon is not None:
            names = columns if target_columns is None else target_columns
            targets = Selection(table, names, None, target_where)
        # A table that is joined twice is pinned once.
        tables = dict.fromkeys(each.table for each in selections.values())
        tokens = {each: agreed_token(each, world_size) for each in tables}
        self._tokens = {name: tokens[each.table] for name, each in selections.items()}
        plan = Plan(selections, targets, micros(horizon, "horizon"), held_out, connector).pinned(
            self._tokens
        )

        self._wanted = Wanted(
            user, time, position, token, group_by, query, read_options or {}, in_blocks
        )
        self._split = rows if isinstance(rows, Split) else None
        recipe = (
            self._split.recipe if self._split else (query or "ledger") if is_query(rows) else None
        )
        self._order_of = partial(
            Order, group_by=group_by, recipe=recipe, batch_size=int(batch_size),
            world_size=int(world_size), shuffle=shuffle if in_blocks else bool(shuffle),
            seed=int(seed), drop_last=drop_last,
        )  # fmt: skip
        self._joiner = Joiner(plan, self._read(rows, plan))
        self._order = self._order_of(self._joiner.rows)
        self._prefetch, self._position = prefetch, EpochPosition()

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
        if table.is_static:
            raise MutoscopeError(f"{table.name} has no time column, so no time splits it.")
        (at_us,) = arguments.as_times(at, 1, LATEST, "at")
        start = np.datetime64(int(at_us), "us")
        end = start + np.timedelta64(micros(horizon, "horizon") or 0, "us")
        lookback_us = micros(options.get("lookback"), "lookback")
        since = None if lookback_us is None else start - np.timedelta64(lookback_us, "us")
        windows = [
            Window(min_history, since, start, options.get("where")),
            Window(min_targets, start, end, options.get("target_where")),
        ]
        return cls(table, ByTime(start, windows), horizon=horizon, **options)

    @classmethod
    def leave_one_out(cls, table: Table, *, split: str, **options: Any) -> "JoinedDataset":
        """A row for each user. The target of "test" is the last event, and of "valid" the one
        before. "train" has the events before those, and for each the next one as its target."""
        for name in ("user", "time", "position", "token", "horizon", "target_where", "group_by"):
            if options.get(name) is not None:
                raise MutoscopeError(
                    f"leave_one_out chooses rows and targets, so takes no `{name}`."
                )
        return cls(table, LeaveOneOut(split, options.get("where")), **options)

    @property
    def table(self) -> Table:
        """As it was pinned."""
        return self._joiner.table

    def __len__(self) -> int:
        """This rank's batches in a whole epoch."""
        return self._order.sampler().steps

    def __iter__(self) -> Iterator[Batch]:
        first, stride = self._position.begin()
        epoch, start = self._position.epoch, self._position.start
        sampler = self._order.sampler(self._position.is_by_index(epoch))
        return self._batches(sampler, epoch, start, range(first, sampler.end(start), stride))

    def set_epoch(self, epoch: int) -> None:
        """Gives the next pass another shuffle. A state loaded for this very epoch is kept."""
        if epoch != self._position.epoch:
            self._position.move_to(epoch, START)

    def state_dict(self, after: Batch | None = None) -> dict[str, Any]:
        """Plain values, from which any rank can resume after the last batch, or after `after`."""
        if after is None:
            epoch, progress = self._position.epoch, self._position.progress(self._order.sampler())
        else:
            epoch, progress = after.epoch, Progress(after.step + 1, after._taken)
        others = {name: token for name, token in self._tokens.items() if name != HISTORY}
        tables = {"version": self.table.version, "token": self._tokens[HISTORY], "tokens": others}
        return self._order.state(epoch, progress, self._position.is_by_index(epoch)) | tables

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Also goes back to the tables as they were when the state was saved."""
        self._order.check_options(state)
        tokens = {HISTORY: state["token"], **state.get("tokens", {})}
        for name in sorted(tokens.keys() ^ self._tokens.keys()):
            raise MutoscopeError(f"Only one of the state and this dataset joins {name}.")
        plan, rows, order = self._joiner.plan.pinned(tokens), self._joiner.rows, self._order
        if self._split and not (tokens == self._tokens and order.has_rows_of(state)):
            order = self._order_of(rows := self._read(self._split, plan))
        start, by_index = order.find(state)
        self._joiner, self._order, self._tokens = Joiner(plan, rows), order, tokens
        self._position.move_to(state["epoch"], start, by_index)

    def _read(self, rows: Paths | pa.Table | Split, plan: Plan) -> RowFile:
        table = plan.selections[HISTORY].table
        others = (each.table for each in plan.named(OTHER).values())
        return read_rows(
            rows.rows(table) if isinstance(rows, Split) else rows, self._wanted, table, *others
        )

    def _batches(
        self, sampler: Sampler, epoch: int, start: Progress, steps: range
    ) -> Iterator[Batch]:
        size, ahead = self._joiner.bundle_size(sampler.batch_size), deque[Future[_Bundle]]()
        bundles = (steps[first : first + size] for first in range(0, len(steps), size))
        joiner, adviser = self._joiner, ThreadPoolExecutor(1, "read-ahead")
        # Waiting for the network needs more threads than joining does.
        threads = self._prefetch if isinstance(self.table._source, Remote) else 1
        pool = ThreadPoolExecutor(max(threads, 1), "prefetch")

        def advise(some: range) -> int:
            return joiner.read_ahead(sampler.batches(epoch, some, self._rank, start)[0])

        read_ahead = ReadAhead(steps, partial(sampler.window, start=start), advise, adviser)

        def join(bundle: range) -> _Bundle:
            if self._prefetch and threads == 1:
                read_ahead.reach(bundle)
            return self._join(sampler, epoch, start, bundle)

        def prefetched() -> Iterator[_Bundle]:
            for bundle in bundles:
                ahead.append(pool.submit(contextvars.copy_context().run, join, bundle))
                if len(ahead) > self._prefetch:
                    yield ahead.popleft().result()
            while ahead:
                yield ahead.popleft().result()

        joined = prefetched() if self._prefetch else map(join, bundles)
        try:
            for batch in chain.from_iterable(map(self._without_forgotten, joined)):
                self._position.done += steps.step
                yield batch
        finally:
            for each in (pool, adviser):
                each.shutdown(wait=False, cancel_futures=True)

    def _join(self, sampler: Sampler, epoch: int, start: Progress, steps: range) -> _Bundle:
        with tracer.start_as_current_span("batch", attributes={"epoch": epoch, "step": steps[0]}):
            chosen = sampler.batches(epoch, steps, self._rank, start)
            asked_s, joined = monotonic(), self._joiner.join(*chosen)
            batches = [
                Batch(**fields, epoch=epoch, step=step, _taken=sampler.taken(step + 1, start))
                for step, fields in zip(steps, joined.batches, strict=True)
            ]
            return _Bundle(batches, joined.users, joined.forgotten, asked_s)

    def _without_forgotten(self, bundle: _Bundle) -> Iterator[Batch]:
        """Every step keeps its batch, so ranks stay level and a saved state stays good."""
        forgotten, asked_s = bundle.forgotten, bundle.asked_s
        for batch in bundle.batches:
            if monotonic() - asked_s > NOTICE_S:  # a forget may have returned since the join
                asked_s, forgotten = monotonic(), self._joiner.forgotten_among(bundle.users)
            if len(forgotten):
                is_gone = np.isin(batch.rows[self._joiner.rows.user].numpy(), forgotten)
                yield batch._only(torch.from_numpy(~is_gone)) if is_gone.any() else batch
            else:
                yield batch
