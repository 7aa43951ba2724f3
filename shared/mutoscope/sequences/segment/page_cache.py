"""Has the kernel read mapped bytes before they are used, and tells whether that took the disk.

A page fault reads one place, and waits. Advice returns at once, so the disk has many reads to do
together, and neighbours come in one read.
"""

import mmap
import resource
from pathlib import Path

import pyarrow as pa
from numba import types

from mutoscope.sequences.jit import kernel
from mutoscope.sequences.values import Ints

ADVICE_BYTES = 128 * 1024  # of longer advice, Linux may drop the rest
PAGE_BYTES, WILL_NEED, RANDOM = mmap.PAGESIZE, mmap.MADV_WILLNEED, mmap.MADV_RANDOM
THIS_THREAD = getattr(resource, "RUSAGE_THREAD", resource.RUSAGE_SELF)  # macOS has only the latter

_madvise = types.ExternalFunction("madvise", types.intc(types.intp, types.intp, types.intc))


def map_file(path: Path) -> pa.Buffer:
    """It keeps no descriptor, and reads nothing. Arrow reads ahead all that it is asked for."""
    with pa.memory_map(str(path)) as file:
        first = file.read_buffer(1)
        return pa.foreign_buffer(first.address, file.size(), first)


@kernel
def read_only_as_advised(address: int, size_bytes: int) -> None:
    """A fault would also read the megabyte or so around it. When memory is short, that evicts pages
    that were read ahead, each of which then costs a fault of its own.
    """
    _madvise(address, size_bytes, RANDOM)


def disk_reads() -> int:
    """A count that rises when this thread reads a file that is not in memory."""
    usage = resource.getrusage(THIS_THREAD)
    return usage.ru_inblock + usage.ru_majflt


@kernel
def advise(starts: Ints, ends: Ints, gap_bytes: int) -> None:
    """The ranges are addresses. One that begins within `gap_bytes` of the last is read with it."""
    first = 0
    for i in range(len(starts)):
        if i + 1 == len(starts) or not starts[i] <= starts[i + 1] <= ends[i] + gap_bytes:
            for at in range(starts[first] // PAGE_BYTES * PAGE_BYTES, ends[i], ADVICE_BYTES):
                _madvise(at, min(ends[i] - at, ADVICE_BYTES), WILL_NEED)
            first = i + 1
