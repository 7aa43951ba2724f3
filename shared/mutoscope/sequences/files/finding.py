"""From what the user names to open sources."""

import glob
import os
import re
import shutil
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
from pyarrow import fs

from mutoscope.errors import MutoscopeError
from mutoscope.sequences.files.addresses import is_remote, resolve, shown
from mutoscope.sequences.files.opening import open_source
from mutoscope.sequences.files.partitions import with_partitions
from mutoscope.sequences.files.source import ArrowSource, ReadOptions, Source

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

BYPRODUCTS = (".", "_")  # exports leave such things as _SUCCESS and .crc files beside their data
DOWNLOAD_BYTES = 16_000_000


def open_sources(named: Paths | pa.Table, options: ReadOptions, scratch: Path) -> list[Source]:
    if isinstance(named, pa.Table | pa.RecordBatch):
        return [ArrowSource(pa.table(named))]
    found: dict[object, File] = {}
    for name in [named] if isinstance(named, str | os.PathLike) else named:
        files = _remote_files(str(name)) if is_remote(name) else _local_files(Path(name))
        if not files:
            raise MutoscopeError(f"There is no file at {shown(name) if is_remote(name) else name}.")
        for file in sorted(files, key=_natural):
            found.setdefault(file.label if file.system else Path(file.path).resolve(), file)
    if not found:
        raise MutoscopeError("Name at least one file.")
    sources = []
    for number, file in enumerate(found.values()):
        path = _downloaded(file, scratch / f"{number}.object") if file.system else Path(file.path)
        source = open_source(path, file.label, options, scratch / str(number))
        sources.append(with_partitions(source, file.folders))
    return sources


class File(NamedTuple):
    """`folders` lie between what the user named and the file."""

    path: str
    label: str
    folders: tuple[str, ...]
    system: fs.FileSystem | None = None


def _local_files(name: Path) -> list[File]:
    is_plain = name.exists()
    matches = [name] if is_plain else map(Path, glob.glob(str(name), recursive=True))  # noqa: PTH207
    depth = len(name.parts) if is_plain else _plain_depth(name.parts)
    return [
        File(str(file), os.fsencode(file).decode(errors="replace"), file.parts[depth:-1])
        for match in matches
        for file in _files_in(match)
    ]


def _files_in(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    kept = (child for child in path.iterdir() if not child.name.startswith(BYPRODUCTS))
    return [file for child in kept for file in _files_in(child)]


def _remote_files(address: str) -> list[File]:
    """An object, those under a prefix, or those that a pattern with * matches."""
    system, path = resolve(address)
    wanted = path.split("/")
    root = "/".join(wanted[: (depth := _plain_depth(wanted))])
    listed = [system.get_file_info(root)]
    if listed[0].type == fs.FileType.Directory:
        listed = system.get_file_info(fs.FileSelector(root, recursive=True))
    return [
        File(each.path, f"s3://{each.path}", tuple(parts[depth:-1]), system)
        for each in listed
        if each.is_file
        and len(parts := each.path.split("/")) >= len(wanted)
        and all(map(fnmatchcase, parts[depth:], wanted[depth:]))
        and not any(part.startswith(BYPRODUCTS) for part in parts[depth:])
    ]


def _plain_depth(parts: Sequence[str]) -> int:
    return next((depth for depth, part in enumerate(parts) if "*" in part), len(parts))


def _natural(file: File) -> str:
    """Folders and patterns go by name, 2 before 10."""
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), file.path)


def _downloaded(file: File, copy: Path) -> Path:
    """Each file is read twice, and fetched once."""
    assert file.system
    with file.system.open_input_stream(file.path, None) as stream, copy.open("wb") as plain:
        shutil.copyfileobj(stream, plain, DOWNLOAD_BYTES)
    return copy
