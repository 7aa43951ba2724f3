"""Named arrays as one Arrow row, with a list for each. Neither direction copies them."""

import numpy as np
import pyarrow as pa

from mutoscope.sequences.arrays import Arrays

MAX_VALUES = 2**27  # a gigabyte, decoded, in one answer


def to_batch(arrays: Arrays) -> pa.RecordBatch:
    return pa.record_batch(
        {k: pa.LargeListArray.from_arrays(np.array([0, len(v)]), v) for k, v in arrays.items()}
    )


def from_batch(batch: pa.RecordBatch) -> Arrays:
    return {name: batch[name].values.to_numpy() for name in batch.schema.names}


def to_bytes(arrays: Arrays) -> bytes:
    batch, sink = to_batch(arrays), pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema) as stream:
        stream.write_batch(batch)
    return sink.getvalue().to_pybytes()


def from_bytes(data: bytes) -> Arrays:
    return from_batch(pa.ipc.open_stream(data).read_next_batch())
