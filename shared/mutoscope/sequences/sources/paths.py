"""From what the user names to open sources."""

import glob
import os
import re
import shutil
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import pyarrow as pa
from pyarrow import fs

from mutoscope.errors import MutoscopeError
from mutoscope.protocol.ids import folded
from mutoscope.protocol.urls import is_url
from mutoscope.sequences.sources.addresses import resolve, shown
from mutoscope.sequences.sources.file_types import open_source
from mutoscope.sequences.sources.partitions import is_pair, natural, pair_of, with_partitions
from mutoscope.sequences.sources.source import ArrowSource, ReadOptions, Source
from mutoscope.sequences.sources.sql import Copy, Database
from mutoscope.sequences.sources.table_formats import refuse_table_formats

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

BYPRODUCTS = (".", "_")  # exports leave such things as _SUCCESS and .crc files beside their data
# A shell expands a pattern before we see it, so among several names these count as byproducts too.
SURE_BYPRODUCT = re.compile(
    r"((^|/)_(SUCCESS|temporary|(common_|spark_)?metadata|(started|committed)_\w+)|\.crc)([/?]|$)"
)
DOWNLOAD_BYTES = 16_000_000


class File(NamedTuple):
    """A file, or an Arrow table. `folders` lie between what the user named and the file.

    `partition` has the key=value folders of its whole path, the last of which is at `home`, and
    `within` is the rest. With a `whole_from`, all the files under that many were found together.
    """

    path: str
    label: str
    folders: tuple[str, ...] = ()
    system: fs.FileSystem | None = None
    partition: tuple[str, ...] = ()
    home: str = ""
    within: str = ""
    whole_from: int | None = None
    table: pa.Table | None = None
    source: str = ""  # the name of the folder that the outermost of `partition` is in


def open_sources(named: Paths | pa.Table, options: ReadOptions, scratch: Path) -> list[Source]:
    return open_files(find_files(named), options, scratch)


def find_files(named: Paths | pa.Table) -> list[File]:
    if hasattr(named, "__arrow_c_stream__"):  # Arrow's tables, and pandas' and Polars' frames
        return [File("", "", table=pa.table(named))]
    names = [named] if isinstance(named, str | os.PathLike) else list(named)
    found: dict[object, File] = {}
    for name in [name for name in names if not SURE_BYPRODUCT.search(os.fspath(name))] or names:
        files = _remote_files(str(name)) if is_url(name) else _local_files(Path(name))
        if not files:
            raise MutoscopeError(f"There is no file at {shown(name) if is_url(name) else name}.")
        for file in sorted(files, key=lambda file: natural(file.path)):
            first = found.setdefault(key := file.label if file.system else _real(file.path), file)
            found[key] = first._replace(whole_from=first.whole_from or file.whole_from)
    if not found:
        raise MutoscopeError("Name at least one file.")
    return list(found.values())


def open_files(
    files: list[File], options: ReadOptions, scratch: Path, columns: Collection[str] = ()
) -> list[Source]:
    """Any folder of a file's partition gives it one of `columns`, wherever the user began."""
    wanted, database, sources = set(map(folded, columns)), Database(scratch), []
    for number, file in enumerate(files):
        source: Source
        if file.table is not None:
            source = ArrowSource(file.table)
        else:
            fetched = scratch / f"{number}.object"
            path = _downloaded(file, fetched) if file.system else Path(file.path)
            source = open_source(path, options, Copy(scratch / str(number), file.label, database))
        outer = [folder for folder in file.partition if folded(pair_of(folder)[0]) in wanted]
        sources.append(with_partitions(source, [*outer, *file.folders]))
    return sources


def _local_files(name: Path) -> list[File]:
    is_plain = name.exists()
    depth = len(name.parts) if is_plain else _plain_depth(name.parts, "*?[")
    matches = [name] if is_plain else map(Path, glob.glob(str(name), recursive=True))  # noqa: PTH207
    files = {
        _absolute(file): File(str(file), _printable(file), file.parts[depth:-1])
        for match in matches
        if _fits(match.parts[depth:], name.parts[depth:])
        for file in _files_in(match)
    }
    root = _absolute(start := Path(*name.parts[:depth]))
    refuse_table_formats((_real(file.path) for file in files.values()), _real(start), _names_in)
    outermost = {home for path in files for home in _homes(path, root)[:1] if not is_plain}
    present = (str(file) for home in outermost for file in _files_in(Path(home)))
    return _in_partitions(files, root, present)


def _files_in(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    kept = (child for child in path.iterdir() if not child.name.startswith(BYPRODUCTS))
    return [file for child in kept for file in _files_in(child)]


def _names_in(folder: str) -> list[str]:
    with suppress(FileNotFoundError, NotADirectoryError, PermissionError):
        return [path.name for path in Path(folder).iterdir()]
    return []


def _remote_files(address: str) -> list[File]:
    """An object, those under a prefix, or those that a pattern with * matches."""
    system, path = resolve(address)
    wanted = path.split("/")
    root = "/".join(wanted[: (depth := _plain_depth(wanted, "*"))])
    listed = [system.get_file_info(root)]
    if listed[0].type == fs.FileType.Directory:
        listed = system.get_file_info(fs.FileSelector(root, recursive=True))
    below = {each.path: each.path.split("/")[depth:] for each in listed if each.is_file}
    files = {
        path: File(path, f"s3://{path}", tuple(parts[:-1]), system)
        for path, parts in below.items()
        if _fits(parts, wanted[depth:])
    }
    inside: dict[str, list[str]] = {}
    for each in listed:
        inside.setdefault(each.path.rpartition("/")[0], []).append(each.base_name)
    names_in = partial(_remote_names_in, system, root, inside)
    refuse_table_formats(files, root, names_in, "s3://")
    return _in_partitions(files, root, (path for path, parts in below.items() if _fits(parts, [])))


def _remote_names_in(
    system: fs.FileSystem, root: str, inside: dict[str, list[str]], folder: str
) -> list[str]:
    if folder.startswith(f"{root}/"):
        return inside.get(folder, [])
    with suppress(OSError):  # the caller may have no right to look above what they named
        listed = system.get_file_info(fs.FileSelector(folder, allow_not_found=True))
        return [each.base_name for each in listed]
    return []


def _plain_depth(parts: Sequence[str], wildcards: str) -> int:
    wild = (depth for depth, part in enumerate(parts) if set(part) & set(wildcards))
    return next(wild, len(parts))


def _fits(parts: Sequence[str], pattern: Sequence[str]) -> bool:
    """Whether a path is, or lies under, what a pattern names. No wildcard takes a byproduct."""
    if not pattern:
        return not any(part.startswith(BYPRODUCTS) for part in parts)
    is_data = bool(parts) and not parts[0].startswith(BYPRODUCTS)
    if pattern[0] == "**":
        return _fits(parts, pattern[1:]) or (is_data and _fits(parts[1:], pattern))
    is_meant = is_data or (bool(parts) and pattern[0].startswith(BYPRODUCTS))
    return is_meant and fnmatchcase(parts[0], pattern[0]) and _fits(parts[1:], pattern[1:])


def _in_partitions(files: dict[str, File], root: str, present: Iterable[str]) -> list[File]:
    """`files` are by their whole paths. `present` has any others that their folders hold."""
    incomplete = {home for path in present if path not in files for home in _homes(path, root)}

    def placed(path: str, file: File) -> File:
        if not (homes := _homes(path)):
            return file
        wholes = (home for home in _homes(path, root) if home not in incomplete)
        return file._replace(
            partition=tuple(_printable(home.rpartition("/")[2]) for home in homes),
            home=homes[-1],
            source=_printable(PurePosixPath(homes[0]).parent.name),
            within=_printable(path.removeprefix(f"{homes[-1]}/")),
            whole_from=next((homes.index(home) + 1 for home in wholes), None),
        )

    return [placed(path, file) for path, file in files.items()]


def _homes(path: str, root: str = "") -> list[str]:
    """The key=value folders that a file is in, from `root` inwards."""
    folders = path.split("/")[:-1]
    homes = ("/".join(folders[: at + 1]) for at, folder in enumerate(folders) if is_pair(folder))
    return [home for home in homes if len(home) >= len(root)]


def _absolute(path: Path) -> str:
    """A link keeps its own name, which may be what names the partition."""
    return os.path.abspath(path)  # noqa: PTH100


def _real(path: str | Path) -> str:
    return os.path.realpath(path)


def _printable(path: str | Path) -> str:
    return os.fsencode(path).decode(errors="replace")


def _downloaded(file: File, copy: Path) -> Path:
    """Each file is read twice, and fetched once."""
    assert file.system
    with file.system.open_input_stream(file.path, None) as stream, copy.open("wb") as plain:
        shutil.copyfileobj(stream, plain, DOWNLOAD_BYTES)
    return copy
