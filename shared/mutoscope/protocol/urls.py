"""Tells a URL from a path, so that no URL is ever taken for a folder of that name."""

import os
import re
from pathlib import Path

from mutoscope.errors import MutoscopeError

# One slash will do, or none at the end, as a Path makes `s3:/lake` of `s3://lake`.
_SCHEME = re.compile(r"\s*([a-z][a-z0-9+.-]+(?::[a-z]+)?):(?:/+|$)", re.IGNORECASE)
_CREDENTIALS = re.compile(r"^(?:[^/@]*|[^/@:]*:[^@]*)@")


def is_url(address: str | os.PathLike[str]) -> bool:
    return bool(_SCHEME.match(os.fspath(address)))


def without_credentials(url: str | os.PathLike[str]) -> str:
    scheme = _SCHEME.match(text := os.fspath(url))
    assert scheme
    return f"{scheme[1]}://{_CREDENTIALS.sub('', text[scheme.end() :])}"


def local_folder(address: str | os.PathLike[str], owner: str) -> Path:
    if is_url(address):
        raise MutoscopeError(
            f"{without_credentials(address)} is a URL, and {owner} needs a folder on this machine. "
            "Only event files, rows, backups and exports may lie in S3."
        )
    return Path(address)
