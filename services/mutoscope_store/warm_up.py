"""Scans a table once in each way, as the first scan opens its files and loads or compiles code."""

from mutoscope.protocol.sequences import SMALL_EVENTS
from mutoscope.sequences.scan.reader import FolderReader
from mutoscope.sequences.table import Table
from mutoscope.sequences.values import users_of_keys


def warm_up(folder: FolderReader, name: str) -> bool:
    """False if the table has no user yet."""
    segments = folder.state(name).everything().segment_set.segments
    if (keys := next((each.keys[:1] for each in segments if len(each.keys)), None)) is None:
        return False
    table, users = Table(folder, name), users_of_keys(keys)
    table.scan(users, last=1, columns=[])
    table.scan(users, last=SMALL_EVENTS, token=table.token)
    where = None if table.is_static else {table.time_column: {"<": "2200-01-01"}}
    table.scan(users, last=1, columns=[], position=1, token=table.token, where=where)
    return True
