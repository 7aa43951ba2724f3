"""CSV and its kin. DuckDB splits the rows; the header is the line that names the key columns."""

import csv
import re
from bisect import bisect
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Literal, TextIO

import pyarrow as pa

from mutoscope.errors import MutoscopeError
from mutoscope.protocol.ids import folded
from mutoscope.sequences.sources.quotes import DOUBLED, Quoting, blocks_of
from mutoscope.sequences.sources.source import BATCH_ROWS, ReadOptions, Source
from mutoscope.sequences.sources.sql import Copy, literal, quoted

DELIMITERS = (",", "\t", ";", "|", "::", " ")
SPELT_DELIMITERS = {"\\t": "\t", "tab": "\t", "space": " "}
TYPE_SUFFIX = re.compile(r":(token|float)(_seq)?$")  # as RecBole's headers have
IF_NO_HEADER = "or, if the file has no header, pass --names."
CAUSES = {
    "MISSING COLUMNS": "it has too few fields, so it may be cut short",
    "TOO MANY COLUMNS": "it has too many fields. A value that holds the separator needs quotes",
    "UNQUOTED VALUE": "a quote is not closed where its field ends",
    "INVALID ENCODING": "it is not UTF-8. Pass --encoding, such as cp1252",
    "LINE SIZE OVER MAXIMUM": "it is longer than 2 MB",
}


def _fields(line: str, delimiter: str) -> list[str]:
    one_character = line.strip(" ")[:100_000].replace(delimiter, "\x1f")
    fields = next(csv.reader([one_character], delimiter="\x1f", skipinitialspace=True))
    return [field.replace("\x1f", delimiter).strip() for field in fields]


class DelimitedSource(Source):
    def __init__(
        self, head: list[str], blocks: Iterable[str], options: ReadOptions, copy: Copy
    ) -> None:
        self.label, self._copy = copy.label, copy
        self._delimiter, self.names, self._skipped_lines = _find_layout(head, self.label, options)
        self.may_have_decimal_commas = self._delimiter == ";"
        self._rejected: list[tuple[int, str, str]] = []
        quoting, is_padded = Quoting(self._delimiter), False
        with _opened(copy.path, "w") as plain:
            for number, block in enumerate(blocks):
                self.ends_mid_line = not block.endswith("\n")
                if number == 0:
                    block = "".join(block.split("\n", self._skipped_lines)[self._skipped_lines :])
                quoting.survey(block)
                is_padded = is_padded or bool(self._padding(block))
                plain.write(block)
        if is_padded or quoting.is_backslashed:
            self._tidy(quoting)

    def batches(self) -> Iterator[pa.RecordBatch]:
        columns = {f"c{i}": "VARCHAR" for i in range(len(self.names))}
        query = (
            f"FROM read_csv({literal(self._copy.path)}, delim = {quoted(self._delimiter)}, "
            f"columns = {columns}, auto_detect = false, header = false, quote = '\"', "
            "escape = '\"', new_line = '\\n', compression = 'none', hive_partitioning = false, "
            "store_rejects = true)"
        )
        with self._copy.querying() as duck:
            yield from duck.sql(query).to_arrow_reader(BATCH_ROWS)
            self._rejected = duck.execute(
                "SELECT line_byte_position, min(error_type::VARCHAR), min(csv_line[:4000]) "
                "FROM reject_errors GROUP BY ALL ORDER BY ALL"
            ).fetchall()

    def rejects(self) -> tuple[int, str]:
        # A row of nothing but separators is empty, however many it has.
        real = [each for each in self._rejected if each[2].strip(f'{self._delimiter} \t\n"\x1a')]
        if not real:
            return 0, ""
        position, kind, _ = real[0]
        line = next(number for number, _, end in self._records() if end >= position)
        lost = sum(
            len(text.strip().split("\n")) if k == "UNQUOTED VALUE" else 1 for _, k, text in real
        )
        return lost, f"{self.label}, line {line}: {CAUSES.get(kind, kind.lower())}."

    def place(self, row: int) -> str:
        rejected = [position for position, _, _ in self._rejected]
        lines = (
            number
            for number, start, end in self._records()
            if bisect(rejected, start) == bisect(rejected, end)
        )
        return f"{self.label}, line {next(islice(lines, row, None), '?')}"

    def _records(self) -> Iterator[tuple[int, int, int]]:
        """Each record's line, and the bytes that it spans. DuckDB's own count skips some lines."""
        between = re.escape(self._delimiter).encode()
        closed = re.compile(
            rb'(?:(?:^|%b)(?:"(?:[^"]|"")*+"|(?!"))(?:(?!%b).)*+)++\Z' % (between, between), re.S
        )
        record, end, first = b"", 0, 0
        with self._copy.path.open("rb") as file:
            for number, line in enumerate(file, self._skipped_lines + 1):
                first, record, end = first if record else number, record + line, end + len(line)
                if b'"' not in record or (b'"' in line and closed.match(record)):
                    if record != b"\n":
                        yield first, end - len(record), end
                    record = b""
                elif len(record) > 2_000_000:
                    break
        yield first, end - len(record), 2**63

    def _tidy(self, quoting: Quoting) -> None:
        """Only the whole file shows how it is quoted, and so which spaces lie outside quotes."""
        untidy = (path := self._copy.path).rename(f"{path}.untidy")
        with _opened(untidy, "r") as text, _opened(path, "w") as plain:
            for block in blocks_of(text, backslashed=quoting.is_backslashed):
                plain.write(
                    self._trimmed(quoting.standard(block) if quoting.is_backslashed else block)
                )
        untidy.unlink()

    def _padding(self, block: str) -> str:
        """Its kinds of space, if some lie next to a field's edge."""
        between = self._delimiter
        spaces = [space for space in (" ", "\t", "\xa0") if space != between and space in block]
        padded = f"\n{block}\n"
        has_any = any(s + e in padded or e + s in padded for s in spaces for e in (between, "\n"))
        return "".join(spaces) if has_any else ""

    def _trimmed(self, block: str) -> str:
        """Drops the spaces around unquoted fields. Once a row is split, the quotes are gone."""
        if not (spaces := self._padding(block)):
            return block
        pad, edge = f"[{spaces}]", re.escape(self._delimiter)
        pattern = rf'(?:^|(?<={edge})){pad}*+("{DOUBLED}")?|(?<!{pad}){pad}++(?={edge}|$)'
        return re.sub(pattern, r"\1", block, flags=re.M)


def _opened(copy: Path, mode: Literal["r", "w"]) -> TextIO:
    return copy.open(mode, encoding="utf-8", errors="surrogateescape", newline="\n")


def _find_layout(head: list[str], label: str, options: ReadOptions) -> tuple[str, list[str], int]:
    """The delimiter, the columns' names, and how many lines come before the first row."""
    given = SPELT_DELIMITERS.get(options.delimiter or "", options.delimiter)
    if given is not None and (not 0 < len(given.encode()) <= 4 or set(given) & set('"\r\n')):
        raise MutoscopeError(f"--delimiter takes one to four characters, and got {given!r}.")

    def has_keys(names: list[str]) -> bool:
        found = {None, *map(folded, names)}
        user, *times = (n and folded(n) for n in (options.user, options.time, *options.other_times))
        return user in found and not found.isdisjoint(times)

    splits = [
        (number, delimiter, _fields(line, delimiter))
        for number, line in enumerate(head)
        for delimiter in ([given] if given else DELIMITERS)
        if line.strip()
    ]
    splits.sort(key=lambda split: split[1] == " ")  # a title may mention the columns too
    for number, delimiter, fields in splits:
        bare = [TYPE_SUFFIX.sub("", name) for name in [fields[0].lstrip("# "), *fields[1:]]]
        if options.names:
            if len(fields) == len(options.names):
                return delimiter, options.names, number + 1 if has_keys(bare) else 0
        elif names := next(filter(has_keys, (bare, fields)), None):
            return delimiter, names, number + 1
    number, _, fields = max(splits[:60], key=lambda split: (split[1] != " ", len(split[2])))
    found = f"Line {number + 1} has: {', '.join(fields)[:200]}."
    if options.names:
        raise MutoscopeError(
            f"{label}: no line has the {len(options.names)} fields that --names gives. {found} "
            "Check --names and --delimiter."
        )
    wanted = " and ".join(repr(name) for name in (options.user, options.time) if name)
    if options.user is None:
        what, advice = "a column", "Check --time-column."
    elif options.time is None:
        what, advice = "a column", f"Check --user {IF_NO_HEADER}"
    else:
        what, advice = "the columns", f"Check --user and --time {IF_NO_HEADER}{options.if_no_time}"
    raise MutoscopeError(f"{label}: no header names {what} {wanted}. {found} {advice}")
