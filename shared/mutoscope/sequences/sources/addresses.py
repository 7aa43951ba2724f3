"""Paths and `s3://` addresses alike, as one of Arrow's file systems and a path in it.

    address = "s3://" [access key ":" secret "@"] bucket ["/" key] ["?" options]

A key is taken as it is written, as `aws s3` takes it: nothing in it is an escape, and a `?` ends it
only if Arrow's options follow.
"""

import os
import re
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, unquote

import pyarrow as pa
from pyarrow import fs

from mutoscope.errors import MutoscopeError
from mutoscope.protocol.urls import is_url, without_credentials

Address = str | os.PathLike[str]

OPTION = re.compile(r"(?:^|&)(?:region|scheme|endpoint_override|smart_defaults|(allow|tls)_\w+)=")
S3 = re.compile(r"s3://(?:([^/@:]*):([^@]*)@)?([\w.-]+)(?:/(.*))?", re.DOTALL)


class S3Address(NamedTuple):
    bucket: str
    key: str
    options: str
    credentials: tuple[str, str] | None = None

    def __str__(self) -> str:
        """Without the credentials."""
        return f"s3://{self.path}{self.options and '?'}{self.options}"

    @property
    def path(self) -> str:
        return f"{self.bucket}/{self.key}".removesuffix("/")


def parse(address: Address) -> S3Address:
    rest, mark, options = os.fspath(address).rpartition("?")
    if not (mark and OPTION.search(options)):
        rest, options = os.fspath(address), ""
    if not (found := S3.fullmatch(rest)):
        advice = "" if isinstance(address, str) else ", as a string and not a Path"
        raise MutoscopeError(
            f"Cannot use {without_credentials(address)}. Give a path on this machine, or an "
            f"address of the form s3://bucket/key{advice}."
        )
    access_key, secret, bucket, key = found.groups("")
    if (key := key.rstrip("/")) and {"", ".", ".."} & set(key.split("/")):
        raise MutoscopeError(f"Cannot use s3://{bucket}/{key}: a part of it is empty, . or ..")
    credentials = (unquote(access_key), unquote(secret)) if access_key else None
    return S3Address(bucket, key, options, credentials)


def resolve(address: Address) -> tuple[fs.FileSystem, str]:
    if not is_url(address):
        return fs.LocalFileSystem(), str(Path(address).absolute())
    parts = parse(address)
    login = ":".join(quote(each, safe="") for each in parts.credentials or ())
    uri = f"s3://{login}{login and '@'}{parts.bucket}?{parts.options}"
    try:
        system, _ = fs.FileSystem.from_uri(uri)
    except (pa.ArrowException, OSError) as error:
        raise MutoscopeError(f"Cannot use {parts}: {str(error).replace(uri, 'it')}") from None
    return system, parts.path


def shown(address: Address) -> str:
    """Absolute, and without credentials, so that it can be printed."""
    return str(parse(address) if is_url(address) else Path(address).absolute())


def escaped(address: Address) -> str:
    """As a table's notes keep the address of a backup: absolute, or a proper URI."""
    if not is_url(address):
        return shown(address)
    parts = parse(address)
    return str(parts._replace(key=quote(parts.key)))


def unescaped(kept: str) -> str:
    if not is_url(kept):
        return kept
    parts = parse(kept)
    return str(parts._replace(key=unquote(parts.key)))
