"""Named arrays as one Arrow row for Flight, which copies none, and as a Reply for NATS."""

import numpy as np
import pyarrow as pa

from mutoscope.errors import Behind, Expired, MutoscopeError
from mutoscope.protocol.sequences import Fault, Reply
from mutoscope.sequences.history import Arrays

KINDS: dict[Fault, type[MutoscopeError]] = {"behind": Behind, "expired": Expired}


def to_batch(arrays: Arrays) -> pa.RecordBatch:
    return pa.record_batch(
        {k: pa.LargeListArray.from_arrays(np.array([0, len(v)]), v) for k, v in arrays.items()}
    )


def from_batch(batch: pa.RecordBatch) -> Arrays:
    return {name: batch[name].values.to_numpy() for name in batch.schema.names}


def to_reply(arrays: Arrays) -> Reply:
    reply = Reply()
    for name, array in arrays.items():
        (reply.ints if array.dtype == np.int64 else reply.packed)[name] = array.data
    return reply


def of_error(error: Exception) -> Reply:
    return Reply(
        error=str(error), kind=next((k for k, v in KINDS.items() if type(error) is v), None)
    )


def from_reply(reply: Reply) -> Arrays:
    if reply.error is not None:
        raise (KINDS[reply.kind] if reply.kind else MutoscopeError)(reply.error)
    # A message's bytes lie anywhere and are read-only, so they are copied.
    arrays: Arrays = {}
    for kind, named in ((np.int64, reply.ints), (np.uint8, reply.packed)):
        for name, data in named.items():
            arrays[name] = np.frombuffer(bytearray(data), kind)
    return arrays
