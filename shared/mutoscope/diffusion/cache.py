"""Where a machine keeps what is slow to work out: compiled code, timings and weights' hashes."""

import os
from pathlib import Path


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "mutoscope"
