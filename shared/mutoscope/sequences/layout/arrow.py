"""A table's columns, and histories, in Arrow's terms."""

import pyarrow as pa

from mutoscope.protocol.sequences import Column

TYPES = {
    "integer": pa.int64(),
    "float": pa.float64(),
    "boolean": pa.bool_(),
    "time": pa.timestamp("us", "UTC"),
    "text": pa.large_string(),
    "empty": pa.null(),
}


def arrow_type(column: Column) -> pa.DataType:
    return pa.large_list(TYPES[column.kind]) if column.is_list else TYPES[column.kind]
