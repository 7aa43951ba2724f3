"""User histories, stored once and scanned as of any time. See docs/sequences.md."""

from mutoscope.sequences.history import History
from mutoscope.sequences.operations.backups import backup, restore
from mutoscope.sequences.operations.changes import compact, create_table, load_events, retain
from mutoscope.sequences.operations.erasure import forget
from mutoscope.sequences.operations.exports import export
from mutoscope.sequences.operations.rollback import drop, rollback
from mutoscope.sequences.store import Store
from mutoscope.sequences.table import Table, shared_vocabulary
from mutoscope.sequences.vocabulary import Vocabulary

__all__ = [
    "History",
    "Store",
    "Table",
    "Vocabulary",
    "backup",
    "compact",
    "create_table",
    "drop",
    "export",
    "forget",
    "load_events",
    "restore",
    "retain",
    "rollback",
    "shared_vocabulary",
]
