"""The SHA-256 of a file of weights, which is read at most once on each machine.

A sample of its bytes would be quicker, but would miss a fine-tune of a few rows.
"""

import fcntl
import hashlib
import re
from contextlib import suppress
from pathlib import Path

from mutoscope.diffusion.cache import cache_folder

SHA256 = re.compile(r"[0-9a-f]{64}")
SMALL_BYTES = 1_000_000  # quicker to read than to remember
DOWNLOAD_NOTED_WITHIN_S = 60


def file_hash(path: Path) -> str:
    if path.stat().st_size < SMALL_BYTES:
        return _computed(path)
    return _from_hub_cache(path) or _from_download_metadata(path) or _remembered(path)


def stamp(path: Path) -> str:
    """Changes with any write, even one that puts the time of modification back."""
    found = path.stat()
    return f"{found.st_size} {found.st_mtime_ns} {found.st_ctime_ns} {found.st_ino}"


def is_hub_blob(path: Path) -> bool:
    blobs = path.parent.resolve()
    return blobs.name == "blobs" and blobs.parent.name.startswith("models--")


def _from_hub_cache(path: Path) -> str | None:
    """A snapshot's file links to a blob that is named by its hash, and was written before that."""
    while path.is_symlink():
        link, path = path, path.parent.resolve() / path.readlink()
        if is_hub_blob(path) and SHA256.fullmatch(path.name):
            return path.name if path.stat().st_mtime_ns <= link.lstat().st_mtime_ns else None
    return None


def _from_download_metadata(path: Path) -> str | None:
    """`hf download --local-dir` notes a commit, the hash and the time, just after each file."""
    for folder in path.parents:
        note = folder / ".cache/huggingface/download" / f"{path.relative_to(folder)}.metadata"
        with suppress(OSError, ValueError):
            _, etag, noted_s = note.read_text().split()
            age_s = float(noted_s) - path.stat().st_mtime
            if SHA256.fullmatch(etag) and 0 <= age_s < DOWNLOAD_NOTED_WITHIN_S:
                return etag
    return None


def _remembered(path: Path) -> str:
    found = None
    with suppress(OSError, RuntimeError):  # the cache may be read-only, or the user have no home
        entry = cache_folder() / "hashes" / hashlib.sha256(bytes(path.resolve())).hexdigest()
        before = stamp(path)
        if found := _recalled(entry, before):
            return found
        entry.parent.mkdir(parents=True, exist_ok=True)
        with entry.open("a") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)  # the machine's other workers wait for the first
            found = _recalled(entry, before) or _computed(path)
            entry.write_text(f"{before} {found}")
    return found or _computed(path)


def _recalled(entry: Path, stamp: str) -> str | None:
    text = entry.read_text(errors="replace") if entry.exists() else ""
    known, _, found = text.rpartition(" ")
    return found if known == stamp and SHA256.fullmatch(found) else None


def _computed(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
