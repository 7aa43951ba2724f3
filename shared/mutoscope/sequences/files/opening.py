"""Opens one file as a source. Its kind is known by its content."""

import codecs
import gzip
import io
import re
import shutil
import zlib
from itertools import chain, islice
from pathlib import Path
from typing import BinaryIO, cast

from mutoscope.errors import MutoscopeError
from mutoscope.sequences.files.delimited import DelimitedSource
from mutoscope.sequences.files.json_lines import JsonSource
from mutoscope.sequences.files.source import ParquetSource, ReadOptions, Source

HEAD_LINES, MAX_LINE = 200, 2_000_000
OTHER_KINDS = (b"PK\3\4", b"\xd0\xcf\x11\xe0", b"\x28\xb5\x2f\xfd", b"\xfd7zX", b"BZh9", b"ARRO")


def open_source(path: Path, label: str, options: ReadOptions, copy: Path) -> Source:
    """`copy` is a scratch file, for text made plain: unzipped, UTF-8, with one kind of newline."""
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
