"""Joins some steps' rows to every table, and makes their batches."""

import dataclasses
from dataclasses import dataclass
from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np
import torch
from msgspec.structs import replace

from mutoscope.errors import MutoscopeError
from mutoscope.join.batch import Tensors
from mutoscope.join.features import Features
from mutoscope.join.row_file import RowFile
from mutoscope.join.splits import LeaveOneOut
from mutoscope.join.tables import Events, Scanned, Selection, answer, forgotten_among, pinned
from mutoscope.protocol.sequences import Column, Scan
from mutoscope.sequences.history import FORGOTTEN, Arrays
from mutoscope.sequences.scan.reader import FolderReader
from mutoscope.sequences.values import NOTHING, Ints, Values, distinct, offsets_of

BUNDLE_VALUES, BUNDLE_BATCHES = 2**22, 16
HISTORY, OTHER, FEATURES = "history", "histories/", "features/"  # how a Plan names its tables


@dataclass(frozen=True)
class Plan:
    """What each row is joined to, and whether by a `connector`. None leaves that to the reader."""

    selections: dict[str, Selection]
    targets: Selection | None
    horizon_us: int | None
    held_out: LeaveOneOut | None
    connector: bool | None

    def pinned(self, tokens: dict[str, str]) -> "Plan":
        selections = {
            name: dataclasses.replace(each, table=pinned(each.table, tokens[name]))
            for name, each in self.selections.items()
        }
        table = selections[HISTORY].table
        targets = self.targets and dataclasses.replace(self.targets, table=table)
        return dataclasses.replace(self, selections=selections, targets=targets)

    def named(self, prefix: str) -> dict[str, Selection]:
        return {name: each for name, each in self.selections.items() if name.startswith(prefix)}


class Joined(NamedTuple):
    """The fields of each step's Batch, and which of their users were forgotten at the join."""

    batches: list[dict[str, Any]]
    users: Ints
    forgotten: Ints


class Joiner:
    def __init__(self, plan: Plan, rows: RowFile) -> None:
        self.plan, self.rows, self.table = plan, rows, plan.selections[HISTORY].table
        self._features = [
            Features(name.removeprefix(FEATURES), each)
            for name, each in plan.named(FEATURES).items()
        ]
        self._needs_times = any(not each.table.is_static for each in self._features)
        selections = {HISTORY: plan.selections[HISTORY], **plan.named(OTHER)}
        self._user_tables = [each.table for each in selections.values()]
        if plan.targets:
            selections["targets"] = plan.targets
        self._parts = {k: Scanned(v, self._needs_times) for k, v in selections.items()}
        self._row_columns = [Column(rows.user, "integer"), *rows.columns]
        if plan.held_out:
            # One scan has the history and the events after it.
            names = [
                each.name for part in (HISTORY, "targets") for each in self._parts[part].columns
            ]
            last = self._parts[HISTORY].scan.last
            last = None if last is None else last + plan.held_out.after_history
            window = dataclasses.replace(selections[HISTORY], columns=names, last=last)
            self._window = Scanned(window, self._needs_times or window.lookback is not None)
        self._check()

    def _check(self) -> None:
        has_time, spans = self.rows.has_time, {k: v.lookback_us for k, v in self._parts.items()}
        spans["targets"] = self.plan.horizon_us
        for name, part in self._parts.items():
            if spans[name] and part.table.is_static:
                raise MutoscopeError(
                    f"{part.table.name} is static: it has no `lookback` or `horizon`."
                )
            if spans[name] and not has_time:
                raise MutoscopeError("`lookback` and `horizon` need the rows' `time`.")
            if name.startswith(OTHER) and not (has_time or part.table.is_static):
                raise MutoscopeError(f"Joining {part.table.name} needs the rows' `time`.")
        for features in self._features:
            parts = [(self._row_columns, False)]
            parts += [(each.columns, not each.table.is_static) for each in self._parts.values()]
            timed = [own for columns, own in parts if features.find_key(columns) is not None]
            if not timed:
                raise MutoscopeError(
                    f"`features` names {features.key!r}, which is no column of the rows, and none "
                    "of the chosen `columns`."
                )
            if not (has_time or all(timed) or features.table.is_static):
                raise MutoscopeError(f"Looking up {features.key} needs the rows' `time`.")

    def bundle_size(self, batch_size: int) -> int:
        """A join's fixed cost outweighs short histories, so several batches of those share one."""
        a_row = 0
        for part in (each for name, each in self._parts.items() if name != "targets"):
            if part.scan.last is None or any(column.is_list for column in part.columns):
                return 1
            a_row += max(part.scan.last, 1) * max(len(part.columns) + len(part.scan.where), 1)
        if self.plan.horizon_us or self._features:
            return 1
        return max(min(BUNDLE_VALUES // (a_row * batch_size), BUNDLE_BATCHES), 1)

    def forgotten_among(self, users: Ints) -> Ints:
        users = distinct(users)
        return np.concatenate([forgotten_among(table, users) for table in self._user_tables])

    def read_ahead(self, chosen: Ints) -> int:
        """Has the disk begin on these rows' scans of tables in folders, and returns their size."""
        groups = self.rows.groups
        users, values, limits = self.rows.take(
            chosen if groups is None else groups.first_of(chosen)
        )
        return sum(
            source.read_ahead(scan)
            for name, scans in self._scans(users, values, limits, slice(None)).items()
            if isinstance(source := self._parts[name].table._source, FolderReader)
            for scan in scans.values()
        )

    def join(self, indices: Ints, edges: list[int]) -> Joined:
        """A step's rows, or its groups, lie between two `edges`. A group is scanned once."""
        firsts: Ints | slice = slice(None)
        row_edges = edges
        if self.rows.groups is not None:
            indices, offsets = self.rows.groups.rows_of(indices)
            firsts, row_edges = offsets[:-1], offsets[edges].tolist()
        users, values, limits = self.rows.take(indices)
        row_times = np.asarray(values[0]) if self.rows.has_time else None
        times = None if row_times is None else row_times[firsts]
        answers: dict[str, Arrays] = {}
        for name, scans in self._scans(users, values, limits, firsts).items():
            answers |= answer(self._parts[name].table, scans, self.plan.connector)
        parts = self._events(answers, times)
        if self._needs_times and times is not None:
            parts = {name: _no_later_than(times, part) for name, part in parts.items()}
        parts["rows"] = Events(
            self._row_columns, [users, *values], np.arange(len(users) + 1), row_times
        )
        for features in self._features:
            parts |= features.added_to(parts)

        batches: list[dict[str, Any]] = [{"targets": None, "histories": {}} for _ in edges[1:]]
        for name, part in parts.items():
            split = Tensors._split(*part[:3], row_edges if name == "rows" else edges)
            for batch, tensors in zip(batches, split, strict=True):
                home = batch["histories"] if name.startswith(OTHER) else batch
                home[name.removeprefix(OTHER)] = tensors
        if self.rows.groups is not None:
            for batch, (start, end) in zip(batches, pairwise(edges), strict=True):
                sizes = np.diff(offsets[start : end + 1])
                batch["history_index"] = torch.from_numpy(np.arange(end - start).repeat(sizes))
        forgotten = np.concatenate([each.get(FORGOTTEN, NOTHING) for each in answers.values()])
        return Joined(batches, users[firsts], forgotten)

    def _limited(
        self, values: list[Values], limits: Ints | None, firsts: Ints | slice
    ) -> dict[str, bytes]:
        """The rows' positions and tokens, as fields of the history's scan."""
        fields, scan = {}, self._parts[HISTORY].scan
        if self.rows.position is not None:
            fields["position"] = np.asarray(values[self.rows.position])[firsts].tobytes()
        if limits is not None:
            limits[limits[:, 0] < 0] = scan.version, scan.serial or 0
            fields["tokens"] = limits[firsts].tobytes()
        return fields

    def _scans(
        self, users: Ints, values: list[Values], limits: Ints | None, firsts: Ints | slice
    ) -> dict[str, dict[str, Scan]]:
        """For each table, the scans of each part that comes from it."""
        users, limited = users[firsts], self._limited(values, limits, firsts)
        times = np.asarray(values[0])[firsts] if self.rows.has_time else None
        if self.plan.held_out:
            own = {HISTORY: self._window.between(users, None, None)}
        else:
            own = {HISTORY: replace(self._parts[HISTORY].before(users, times), **limited)}
        if self.plan.horizon_us and times is not None:
            own["targets"] = self._parts["targets"].between(
                users, times, times + self.plan.horizon_us
            )
        others = {name: self._parts[name].before(users, times) for name in self.plan.named(OTHER)}
        return {HISTORY: own} | {name: {name: scan} for name, scan in others.items()}

    def _events(self, answers: dict[str, Arrays], times: Ints | None) -> dict[str, Events]:
        if not self.plan.held_out:
            return {name: self._parts[name].events(arrays) for name, arrays in answers.items()}
        parts = {name: self._parts[name].events(answers[name]) for name in self.plan.named(OTHER)}
        window = self._window.events(answers[HISTORY])
        too_old: Ints | int = 0
        if self._window.lookback_us and times is not None:
            since = (times - self._window.lookback_us).repeat(np.diff(window.offsets))
            too_old = np.diff(offsets_of(np.asarray(window.times) < since)[window.offsets])
        for name, cut in self.plan.held_out.cut(window.offsets, too_old).items():
            parts[name] = window.take(self._parts[name].columns, *cut)
        return parts


def _no_later_than(row_times: Ints, part: Events) -> Events:
    """Targets come after their row, whose features must not tell of that time."""
    limits = row_times.repeat(np.diff(part.offsets))
    return part._replace(times=limits if part.times is None else np.minimum(part.times, limits))
