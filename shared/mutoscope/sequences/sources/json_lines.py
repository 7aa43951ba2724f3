"""JSON Lines, or one JSON array of objects. DuckDB parses them, and hands each value on as text."""

import json
import re
from collections.abc import Iterable, Iterator
from itertools import islice

import numpy as np
import pyarrow as pa

from mutoscope.errors import MutoscopeError
from mutoscope.protocol.ids import folded
from mutoscope.sequences.sources.column_types import names_ids, names_versions
from mutoscope.sequences.sources.source import BATCH_ROWS, LIST_BATCH_ROWS, Source
from mutoscope.sequences.sources.sql import Copy, literal, quoted

NUMBER_SHAPES = ("UBIGINT", "BIGINT", "HUGEINT", "DOUBLE")
COMMENT = re.compile(r"\n[ \t]*(#|//)[^\n]*")


def json_start(head: list[str]) -> int | None:
    """The line where JSON begins, perhaps under a title or comments. None for another kind."""
    for number, line in enumerate(head):
        if not line.lstrip().startswith(("{", "[")):
            continue
        if not re.match(r'\s*(\[\s*)?\{\s*["}]', "\n".join(head[number:])):
            continue
        above = [each for each in head[:number] if each.strip()]
        if not above:
            return number
        if _stands_alone(line.strip()):
            # The end of a line that was cut in two is a bad row, and no title.
            return next((n for n in range(number) if re.search(r'":.*\}\s*$', head[n])), number)
    return None


def _stands_alone(line: str) -> bool:
    """Whether it is more than the first field of a row under a header."""
    try:
        return bool(json.loads(line))
    except (ValueError, RecursionError):
        return line.startswith("[") and line.endswith(("[", "{", "},", "}"))


class JsonSource(Source):
    def __init__(self, head: list[str], start: int, blocks: Iterable[str], copy: Copy) -> None:
        is_array, path = head[start].lstrip().startswith("["), copy.path
        self.label, self._copy, self._is_array = copy.label, copy, is_array
        self._rejected: list[int] = []
        with path.open("w", encoding="utf-8", errors="surrogateescape", newline="") as plain:
            for number, block in enumerate(blocks):  # emptied lines keep the others' numbers
                rest = "\n" * start + block.split("\n", start)[-1] if number == 0 else block
                plain.write(COMMENT.sub("\n", f"\n{rest}")[1:])
        form = "'array'" if is_array else "'newline_delimited', ignore_errors = true"
        self._objects = f"read_json_objects({literal(path)}, compression = 'none', format = {form})"
        query = (
            f"SELECT json_group_structure(json) FROM {self._objects} WHERE starts_with(json, '{{')"
        )
        (batch,) = self._run(query, 1)
        self._shapes = json.loads(batch[0][0].as_py() or "{}") or {}
        self._spellings: dict[str, list[str]] = {}
        for key in self._shapes:
            self._spellings.setdefault(folded(key), []).append(key)
        if not self._shapes:
            raise MutoscopeError(f"{self.label}, line 1: each line must be one whole JSON object.")
        self.names = [keys[0] for keys in self._spellings.values()]
        self.typed = frozenset(filter(self._is_text, self._shapes))

    def _is_text(self, key: str) -> bool:
        """Many programs quote numbers. One that leaves others bare means a quoted id as text."""
        if (shape := self._shapes[key]) != "VARCHAR":
            return bool(shape == ["VARCHAR"])
        has_bare = any(each in NUMBER_SHAPES for each in self._shapes.values())
        return names_versions(key) or (has_bare and names_ids(key))

    def batches(self) -> Iterator[pa.RecordBatch]:
        keys, columns = list(self._shapes), []
        paths = ", ".join(quoted("/" + key.replace("~", "~0").replace("/", "~1")) for key in keys)
        for spellings in self._spellings.values():
            value = f"coalesce({', '.join(f'v[{keys.index(key) + 1}]' for key in spellings)})"
            is_list = all(isinstance(self._shapes[key], list) for key in spellings)
            columns.append(f"from_json({value}, '[\"VARCHAR\"]')" if is_list else value)
        query = (
            f"SELECT coalesce(starts_with(json, '{{'), false), {', '.join(columns)} "
            f"FROM (SELECT json, json_extract_string(json, [{paths}]) AS v FROM {self._objects})"
        )
        has_lists = any(isinstance(shape, list) for shape in self._shapes.values())
        self._rejected, done = [], 0
        for batch in self._run(query, LIST_BATCH_ROWS if has_lists else BATCH_ROWS):
            self._rejected += (np.flatnonzero(~batch[0].to_numpy(False)) + done).tolist()
            done += len(batch)
            yield batch.remove_column(0)  # a rejected line stays, as an empty row

    def rejects(self) -> tuple[int, str]:
        if not self._rejected:
            return 0, ""
        first = self.place(self._rejected[0])
        return len(self._rejected), f"{first}: it is not a whole JSON object."

    def place(self, row: int) -> str:
        if self._is_array:
            return super().place(row)
        with self._copy.path.open("rb") as file:
            lines = (number for number, line in enumerate(file, 1) if line.strip())
            return f"{self.label}, line {next(islice(lines, row, None))}"

    def _run(self, query: str, rows: int) -> Iterator[pa.RecordBatch]:
        with self._copy.querying() as duck:
            yield from duck.sql(query).to_arrow_reader(rows)
