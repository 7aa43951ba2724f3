"""Training rows from a PostgreSQL query, streamed into a file that the usual reader then reads."""

from collections.abc import Callable
from contextlib import closing
from pathlib import Path
from typing import Any

import asyncpg
import pyarrow as pa
import pyarrow.parquet as pq

from mutoscope.bus.loop_thread import LoopThread
from mutoscope.errors import MutoscopeError
from mutoscope.ledger.database import CONNECT_TIMEOUT_S, FAULTS
from mutoscope.sequences.columns import TYPES
from mutoscope.sequences.sources.source import ParquetSource, Source

SCHEMES = ("postgresql://", "postgres://")
FETCH_ROWS = 20_000
KINDS: dict[str, tuple[pa.DataType, Callable[[Any], Any] | None]] = {
    **dict.fromkeys(("int2", "int4", "int8"), (TYPES["integer"], None)),
    **dict.fromkeys(("float4", "float8"), (TYPES["float"], None)),
    **dict.fromkeys(("timestamptz", "timestamp"), (TYPES["time"], None)),
    **dict.fromkeys(("text", "varchar"), (TYPES["text"], None)),
    "numeric": (TYPES["float"], float),
    "bool": (TYPES["boolean"], None),
    "date": (pa.date32(), None),
}


def query_source(url: str, query: str, arguments: tuple[object, ...], scratch: Path) -> Source:
    with closing(LoopThread()) as loop:
        try:
            loop.run(_copy(url, query, arguments, path := scratch / "query.parquet"))
        except FAULTS as error:
            raise MutoscopeError(
                f"PostgreSQL gave no rows: {error or 'it does not answer'}"
            ) from error
        except ValueError:  # asyncpg's own message would quote the URL, password and all
            raise MutoscopeError("The rows' PostgreSQL URL is not valid.") from None
    return ParquetSource(path, "The query's result")


async def _copy(url: str, query: str, arguments: tuple[object, ...], path: Path) -> None:
    connection = await asyncpg.connect(url, timeout=CONNECT_TIMEOUT_S)
    try:
        async with connection.transaction(readonly=True):
            statement = await connection.prepare(query)
            kinds = {each.name: each.type.name for each in statement.get_attributes()}
            if len(kinds) < len(statement.get_attributes()):
                raise MutoscopeError("The query gives two columns of one name.")
            schema = pa.schema({name: _array((), kind).type for name, kind in kinds.items()})
            cursor = await statement.cursor(*arguments)
            with pq.ParquetWriter(path, schema) as file:
                while rows := await cursor.fetch(FETCH_ROWS):
                    columns = list(map(_array, zip(*rows, strict=True), kinds.values()))
                    file.write_batch(pa.record_batch(columns, schema))
    finally:
        connection.terminate()


def _array(values: tuple[Any, ...], kind: str) -> pa.Array:
    """A type that Arrow lacks, such as uuid, becomes text."""
    item, convert = KINDS.get(kind.removesuffix("[]"), (TYPES["text"], str))

    def converted(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(converted, value))
        return value if value is None or convert is None else convert(value)

    return pa.array(
        map(converted, values) if convert else values,
        pa.large_list(item) if kind.endswith("[]") else item,
    )
