"""The files that a table's partitions were loaded from.

A table numbers them as they come. Each event has its file's number in the hidden column ORIGIN, and
that column's dictionary has the file's Origin, as JSON. So a segment knows its own partitions
through any rewrite, and the manifest does not grow with them.
"""

from typing import NamedTuple

import msgspec

from mutoscope.sequences.files import damaged


class Spread(NamedTuple):
    """The 5th, 50th and 95th percentile of some events' times, which a few strays do not move."""

    early: int
    middle: int
    late: int


class Origin(msgspec.Struct, array_like=True):
    """`file` is its path within the partition's folder, and `folder_times` are of all the files
    that were loaded from that folder with it. It `is_added` if it came without the others.

    `source` is the name of the folder that its partitions lay in, as `web` of `web/day=X`.
    """

    partition: str
    file: str
    times: Spread
    folder_times: Spread
    is_added: bool
    source: str = ""


def write_origin(origin: Origin) -> str:
    return msgspec.json.encode(origin).decode()


def read_origin(word: str) -> Origin:
    try:
        return msgspec.json.decode(word, type=Origin)
    except msgspec.DecodeError as error:
        raise damaged("The list of partitions", error) from error
