"""Reads sources in two passes: one to infer each column's type, and one to convert and check."""

from collections import Counter
from collections.abc import Iterator
from contextlib import closing
from functools import reduce
from typing import NamedTuple

import msgspec
import numpy as np
import pyarrow as pa

from mutoscope.errors import MutoscopeError
from mutoscope.protocol import dates
from mutoscope.protocol.ids import folded
from mutoscope.protocol.sequences import Column
from mutoscope.sequences.names import find_name
from mutoscope.sequences.progress import Progress, quietly
from mutoscope.sequences.sources.cells import Flags, all_missing, are_present, flags, plain
from mutoscope.sequences.sources.column_parser import PATTERNS, ColumnParser
from mutoscope.sequences.sources.column_types import declared, resolve_column
from mutoscope.sequences.sources.source import ReadOptions, Source
from mutoscope.sequences.sources.times import TimeParser
from mutoscope.sequences.sources.users import Held, convert_users, user_cause
from mutoscope.sequences.values import MISSING, Ints, Values, streams, take

MAX_COLUMNS = 1000
CUT_SHORT = (
    "is shorter than every other time, so the file may be cut short. If it is whole, end it with "
    "a newline"
)


class Rows(NamedTuple):
    """`words` has the text behind each column's ids, and the users' under None."""

    users: Ints
    columns: dict[str, Values]
    words: dict[str | None, pa.RecordBatch]
    source: Source


class _File:
    """A source, with a ColumnParser for each of its columns but the user's."""

    def __init__(self, source: Source, options: ReadOptions, known: dict[str, Column]) -> None:
        self.source = source
        names = [name.strip() or f"column{i + 1}" for i, name in enumerate(source.names)]
        if len(names) > MAX_COLUMNS:
            raise MutoscopeError(f"{source.label} has over {MAX_COLUMNS} columns.")
        for name, count in Counter(map(folded, names)).items():
            if count > 1:
                raise MutoscopeError(f"{source.label} has two columns {name!r}.")
        self.names = names
        times = (options.time or "", *options.other_times)
        time = next((each for each in times if folded(each) in map(folded, names)), options.time)
        self.user = None if options.user is None else find_name(names, options.user, source.label)
        try:
            self.time = None if time is None else find_name(names, time, source.label)
        except MutoscopeError as error:
            raise MutoscopeError(f"{error}{options.if_no_time}") from None
        if self.user == self.time:
            raise MutoscopeError("--user and --time name the same column.")
        self.parsers: dict[int, ColumnParser] = {}
        self._times = {self.time}
        for i, name in enumerate(names):
            column = known.get(folded(name), Column(name, "empty"))
            expects_numbers = column.kind in ("integer", "float")
            is_text = source.names[i] in source.typed and not expects_numbers
            fits = {"time"} if is_text else set(PATTERNS)
            time_parser = TimeParser(options.time_format if i == self.time else None)
            is_sized = bool(column.size)
            parses_lists = is_sized or column.type == "list of integer"
            self.parsers[i] = ColumnParser(
                time_parser, fits, expects_numbers, parses_lists, is_sized
            )
            if options.decimal:
                self.parsers[i].set_decimal_mark(options.decimal)
            if column.kind == "time":
                self._times.add(i)
        if self.user is not None:
            del self.parsers[self.user]

    def survey(self) -> None:
        source, rows = self.source, 0
        with closing(source.batches()) as batches:  # type: ignore[type-var]
            for batch in batches:
                for i, parser in self.parsers.items():
                    (parser.survey_times if i in self._times else parser.survey)(batch[i])
                rows += len(batch)
                if source.rows and all(parser.is_decided for parser in self.parsers.values()):
                    return  # the file's own types say all
        source.rows = rows

    def infer_decimal_mark(self) -> None:
        """A file has one decimal mark, so a column that shows it speaks for those in doubt."""
        numeric = [f for f in self.parsers.values() if f.expects_numbers or f.kind != "text"]
        shown = {parser.decimal_mark for parser in numeric if not parser.doubt} - {None}
        for parser in (parser for parser in numeric if parser.doubt):
            if len(shown) == 1:
                parser.set_decimal_mark(min(filter(None, shown)))
            elif "point" in parser.fits and not self.source.may_have_decimal_commas:
                parser.set_decimal_mark(".")


class Reader:
    """`known` are a table's columns. `columns` begins with the time, and keeps their names and
    types, but that integers may become floats or text."""

    def __init__(
        self,
        sources: list[Source],
        options: ReadOptions,
        known: list[Column],
        progress: Progress = quietly,
        held: Held | None = None,
    ) -> None:
        if options.decimal not in (None, ".", ","):
            raise MutoscopeError(f"--decimal takes . or , and got {options.decimal!r}.")
        self.skipped, self.first_skipped = 0, ""
        self.warnings: list[str] = []
        self._options, self._progress, self._held = options, progress, held
        self._given = {folded(k): declared(k, v) for k, v in options.types.items()}
        user = self._given.get(folded(options.user or ""))
        self._users_are_text = bool(user and user.type == "text")
        if user and self._users_are_text:
            del self._given[folded(user.name)]
        self._known = {folded(column.name): column for column in known}
        self._files = [_File(source, options, self._given | self._known) for source in sources]
        first = self._files[0]
        self.user = "" if first.user is None else first.names[first.user]
        self._columns = dict(self._known)
        if first.time is not None and not known:
            self._columns[folded(first.names[first.time])] = Column(first.names[first.time], "time")
        for done, file in enumerate(self._files):
            progress("survey", done / len(self._files) or None)
            file.survey()
            file.infer_decimal_mark()
            self._reject(*file.source.rejects())
        self._resolve_columns()

    @property
    def columns(self) -> list[Column]:
        """Whether each has missing values is known only after the second pass."""
        return list(self._columns.values())

    def rows(self) -> Iterator[Rows]:
        total, done = sum(file.source.rows or 0 for file in self._files), 0
        for file in self._files:
            start = 0
            for batch in file.source.batches():
                yield self._convert(file, batch, start)
                start += len(batch)
                self._progress("read", (done + start) / max(total, 1))
            done += start

    def _key(self, file: _File, index: int) -> str:
        """The time column keeps its first name, whatever a later file calls it."""
        return next(iter(self._columns)) if index == file.time else folded(file.names[index])

    def _resolve_columns(self) -> None:
        found: dict[str, list[tuple[_File, int]]] = {}
        for file in self._files:
            for index, parser in file.parsers.items():
                is_stray = not file.source.names[index].strip() and parser.kind == "empty"
                if index != file.time and not is_stray:
                    found.setdefault(self._key(file, index), []).append((file, index))
        for name in self._given.keys() - found.keys():
            raise MutoscopeError(f"--type names {name!r}, which is no value column of these files.")
        if self._options.time and (time := next(iter(self._columns))) in found:
            raise MutoscopeError(f"The table's time is its column {time!r}, so no other can be.")
        for key, places in found.items():
            known = self._known.get(key)
            name = known.name if known else places[0][0].names[places[0][1]]
            parsers = [(file.source.label, file.parsers[index]) for file, index in places]
            self._columns[key], warning = resolve_column(name, parsers, known, self._given.get(key))
            self.warnings += [warning] if warning else []

    def _convert(self, file: _File, batch: pa.RecordBatch, start: int) -> Rows:
        count = len(batch)
        users: Values = np.zeros(count, np.int64)
        words: dict[str | None, pa.RecordBatch | None] = {}
        faults: dict[int, Flags] = {}
        if file.user is not None:
            users, faults[file.user], words[None] = convert_users(
                batch[file.user], self._users_are_text, self._held
            )
        columns: dict[str, Values] = {}
        indices = {self._key(file, index): index for index in file.parsers}
        for key, column in self._columns.items():
            if column.kind != "empty" and (index := indices.get(key)) is not None:
                converted = file.parsers[index].convert(batch[index], column)
                columns[column.name], faults[index], words[column.name] = converted
                if index == file.time:
                    faults[index] = np.asarray(converted.values) == MISSING
                    if start + count == file.source.rows and _is_cut(file, batch):
                        faults[index][-1] = True
            elif column.kind != "empty":
                columns[column.name] = all_missing(count, column.is_list)
        faulty = reduce(np.logical_or, faults.values())
        if faulty.any():
            is_empty = reduce(np.logical_and, (flags(c.is_null()) for c in batch.columns))
            if len(bad := np.flatnonzero(faulty & ~is_empty)):
                index = next(index for index, rows in faults.items() if rows[bad[0]])
                message = "" if self.skipped else self._explain(file, batch, start, bad[0], index)
                self._reject(len(bad), message)
            good = np.flatnonzero(~faulty)
            users, columns = take(users, good), {k: take(v, good) for k, v in columns.items()}
        for key, column in self._columns.items():
            stored = streams(columns[column.name]) if column.name in columns else ()
            if not column.has_missing and (not stored or any(MISSING in each for each in stored)):
                self._columns[key] = msgspec.structs.replace(column, has_missing=True)
        known = {k: v for k, v in words.items() if v is not None}
        return Rows(np.asarray(users), columns, known, file.source)

    def _explain(self, file: _File, batch: pa.RecordBatch, start: int, row: int, index: int) -> str:
        place = file.source.place(start + int(row))
        cell = plain(batch[index][row : row + 1])
        if not (text := cell.cast(pa.large_string())[0].as_py()) or not are_present(cell)[0]:
            return f"{place}: its {file.names[index]} is missing."
        if index == file.user:
            cause = user_cause(text, file.names[index], pa.types.is_floating(cell.type))
        elif index == file.time and file.parsers[index].time_parser.read(cell)[0] != MISSING:
            cause = CUT_SHORT
        else:
            cause = file.parsers[index].cause(text, self._columns[self._key(file, index)])
        return f"{place}: {msgspec.json.encode(text[:80]).decode()} {cause}."

    def _reject(self, count: int, message: str) -> None:
        if count and not self._options.skip_bad_rows:
            raise MutoscopeError(message)
        self.skipped, self.first_skipped = self.skipped + count, self.first_skipped or message


def _is_cut(file: _File, batch: pa.RecordBatch) -> bool:
    """An ISO or compact time that lost its end can still be a time."""
    if not file.source.ends_mid_line or file.time != len(file.names) - 1 or len(batch) < 3:
        return False
    *others, last = (text or "" for text in batch[file.time][-1000:].to_pylist())
    is_date = last[4:5] == "-" or bool(dates.COMPACT.fullmatch(last))
    return is_date and len(last) < min((len(text) for text in others if text), default=0)
