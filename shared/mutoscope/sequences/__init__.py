"""User histories, stored once and scanned as of any time. See docs/sequences.md."""

from mutoscope.sequences.history import History
from mutoscope.sequences.store import Store
from mutoscope.sequences.table import Table
from mutoscope.sequences.vocabulary import Vocabulary
from mutoscope.sequences.writing.compaction import compact
from mutoscope.sequences.writing.loading import load_events

__all__ = ["History", "Store", "Table", "Vocabulary", "compact", "load_events"]
