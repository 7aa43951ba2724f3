"""JSON Lines, or one JSON array of objects. DuckDB parses them, and hands each value on as text."""

import json
from collections.abc import Iterable, Iterator
from itertools import islice
from pathlib import Path

import numpy as np
import pyarrow as pa

from mutoscope.errors import MutoscopeError
from mutoscope.protocol.ids import folded
from mutoscope.sequences.files.source import BATCH_ROWS, LIST_BATCH_ROWS, Source
from mutoscope.sequences.files.sql import literal, querying, quoted


class JsonSource(Source):
    def __init__(self, blocks: Iterable[str], label: str, copy: Path, is_array: bool) -> None:
        self.label, self._copy, self._is_array = label, copy, is_array
        self._rejected: list[int] = []
        with copy.open("w", encoding="utf-8", errors="surrogateescape", newline="") as plain:
            plain.writelines(blocks)
        form = "'array'" if is_array else "'newline_delimited', ignore_errors = true"
        self._objects = f"read_json_objects({literal(copy)}, compression = 'none', format = {form})"
        query = (
            f"SELECT json_group_structure(json) FROM {self._objects} WHERE starts_with(json, '{{')"
        )
        (batch,) = self._run(query, 1)
        self._shapes = json.loads(batch[0][0].as_py() or "{}") or {}
        self._spellings: dict[str, list[str]] = {}
        for key in self._shapes:
            self._spellings.setdefault(folded(key), []).append(key)
        if not self._shapes:
            raise MutoscopeError(f"{label}, line 1: each line must be one whole JSON object.")
        self.names = [keys[0] for keys in self._spellings.values()]
        self.typed = frozenset(
            k for k, shape in self._shapes.items() if shape in ("VARCHAR", ["VARCHAR"])
        )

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
        return len(
            self._rejected
        ), f"{self.place(self._rejected[0])}: it is not a whole JSON object."

    def place(self, row: int) -> str:
        if self._is_array:
            return super().place(row)
        with self._copy.open("rb") as file:
            lines = (number for number, line in enumerate(file, 1) if line.strip())
            return f"{self.label}, line {next(islice(lines, row, None))}"

    def _run(self, query: str, rows: int) -> Iterator[pa.RecordBatch]:
        with querying(self._copy, self.label) as duck:
            yield from duck.sql(query).to_arrow_reader(rows)
