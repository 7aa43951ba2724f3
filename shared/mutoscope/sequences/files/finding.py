"""From what the user names to open sources. A file's kind is known by its content."""

import codecs
import glob
import gzip
import io
import os
import re
import shutil
import zlib
from collections.abc import Iterable
from itertools import chain, islice
from pathlib import Path
from typing import BinaryIO, cast

import pyarrow as pa

from mutoscope.errors import MutoscopeError
from mutoscope.sequences.files.delimited import DelimitedSource
from mutoscope.sequences.files.json_lines import JsonSource
from mutoscope.sequences.files.source import ArrowSource, ParquetSource, ReadOptions, Source

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]

HEAD_LINES, MAX_LINE = 200, 2_000_000
OTHER_KINDS = (b"PK\3\4", b"\xd0\xcf\x11\xe0", b"\x28\xb5\x2f\xfd", b"\xfd7zX", b"BZh9", b"ARRO")


def open_sources(named: Paths | pa.Table, options: ReadOptions, scratch: Path) -> list[Source]:
    if isinstance(named, pa.Table | pa.RecordBatch):
        return [ArrowSource(pa.table(named))]
    files = find_files(named)
    if not files:
        raise MutoscopeError("Name at least one file.")
    return [open_source(path, options, scratch / str(n)) for n, path in enumerate(files)]


def find_files(named: Paths) -> list[Path]:
    """Each file once, in the order named. Folders and patterns go by name, 2 before 10."""
    found: dict[Path, Path] = {}
    for name in map(Path, [named] if isinstance(named, str | os.PathLike) else named):
        matches = [name] if name.exists() else map(Path, glob.glob(str(name), recursive=True))  # noqa: PTH207
        files = [file for match in matches for file in _files_in(match)]
        if not files:
            raise MutoscopeError(f"There is no file at {name}.")
        for file in sorted(files, key=_natural):
            found.setdefault(file.resolve(), file)
    return list(found.values())


def _files_in(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    # Exports leave such things as _SUCCESS and .crc files beside their data.
    kept = (child for child in path.iterdir() if not child.name.startswith((".", "_")))
    return [file for child in kept for file in _files_in(child)]


def _natural(path: Path) -> str:
    return re.sub(r"\d+", lambda digits: digits[0].zfill(20), str(path))


def open_source(path: Path, options: ReadOptions, copy: Path) -> Source:
    """`copy` is a scratch file, for text made plain: unzipped, UTF-8, with one kind of newline."""
    label = os.fsencode(path).decode(errors="replace")
    try:
        with path.open("rb") as raw:
            zipped = raw.peek(2).startswith(b"\x1f\x8b")
            stream = cast(io.BufferedReader, gzip.GzipFile(fileobj=raw)) if zipped else raw
            start = stream.peek(4)
            if start.startswith(OTHER_KINDS):
                raise MutoscopeError(
                    f"{label} is a workbook or an archive. Save it as CSV, JSON Lines or Parquet."
                )
            if not start.startswith(b"PAR1"):
                return _open_text(stream, label, options, copy)
            if zipped or not raw.seekable():
                with copy.open("wb") as plain:
                    shutil.copyfileobj(stream, plain)
                return ParquetSource(copy, label)
            return ParquetSource(path, label)
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise MutoscopeError(f"{label} is a truncated or damaged gzip file.") from error
    except UnicodeError as error:
        raise MutoscopeError(f"{label} is not {options.encoding} text. Pass --encoding.") from error


def _open_text(stream: BinaryIO, label: str, options: ReadOptions, copy: Path) -> Source:
    try:
        codecs.lookup(options.encoding)
        text = io.TextIOWrapper(stream, options.encoding, "surrogateescape")
    except LookupError as error:
        raise MutoscopeError(f"There is no encoding {options.encoding!r}.") from error
    head = list(islice(iter(lambda: text.readline(MAX_LINE), ""), HEAD_LINES))
    start = "".join(head).removeprefix("\ufeff")

    def rest() -> str:
        """Whole lines, and whole quoted fields unless a quote is a stray one."""
        lines = [text.read(1 << 20), text.readline(MAX_LINE)]
        quotes = "".join(lines).count('"')
        while quotes % 2 and len(lines) < 1000:
            lines.append(text.readline(MAX_LINE))
            quotes += lines[-1].count('"')
        return "".join(lines)

    if not start.strip():
        raise MutoscopeError(f"{label} is empty.")
    if "\0" in start[:100]:
        raise MutoscopeError(f"{label} is not {options.encoding} text. Pass --encoding.")
    blocks = chain([start + rest()], iter(rest, ""))
    if not options.names and re.match(r'\s*(\[\s*)?\{\s*["}]', start):
        return JsonSource(blocks, label, copy, is_array=start.lstrip().startswith("["))
    return DelimitedSource(start.split("\n"), blocks, label, options, copy)
