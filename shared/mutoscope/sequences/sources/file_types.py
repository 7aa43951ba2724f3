"""Opens one file as a source. Its kind is known by its content."""

import bz2
import codecs
import gzip
import io
import lzma
import re
import shutil
import zlib
from collections.abc import Callable
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO, cast

import pyarrow as pa

from mutoscope.errors import MutoscopeError
from mutoscope.sequences.sources.delimited import DelimitedSource
from mutoscope.sequences.sources.json_lines import JsonSource, json_start
from mutoscope.sequences.sources.quotes import MAX_LINE, blocks_of
from mutoscope.sequences.sources.source import ParquetSource, ReadOptions, Source
from mutoscope.sequences.sources.sql import Copy

HEAD_LINES = 200
CODECS: dict[str, tuple[bytes, Callable[[BinaryIO], Any]]] = {
    "gzip": (rb"\x1f\x8b", gzip.open),
    "bzip2": (rb"BZh[1-9](1AY&SY|\x17rE8P)", bz2.open),
    "xz": (rb"\xfd7zXZ", lzma.open),
    "zstd": (rb"\x28\xb5\x2f\xfd|[P-_]\*M\x18", lambda raw: pa.CompressedInputStream(raw, "zstd")),
    "lz4": (rb"\x04\x22\x4d\x18", lambda raw: pa.CompressedInputStream(raw, "lz4")),
}
OTHER_KINDS = {
    "a workbook or a zip archive": rb"PK\x03\x04|\xd0\xcf\x11\xe0",
    "a tar archive": rb"(?s).{257}ustar(\x0000|  \x00)",
    "a 7z archive": rb"7z\xbc\xaf",
    "an Arrow file": rb"ARROW1\x00",
    "an Avro file": rb"Obj\x01",
    "an ORC file": rb"ORC[\x00-\x08\x0a-\x1f]",
    "an SQLite database": rb"SQLite format 3\x00",
}
UNMARKED_CODECS = {".snappy": "Snappy", ".sz": "Snappy", ".br": "Brotli", ".deflate": "deflate",
                   ".lzo": "LZO", ".lz4": "Hadoop's LZ4", ".Z": "LZW"}  # fmt: skip


def open_source(path: Path, options: ReadOptions, copy: Copy) -> Source:
    label = copy.label
    with path.open("rb") as raw:
        codec = next((name for name, (mark, _) in CODECS.items() if re.match(mark, raw.peek())), "")
        try:
            stream = io.BufferedReader(CODECS[codec][1](raw)) if codec else raw
            if not (start := stream.peek(512)).startswith(b"PAR1"):
                _check_kind(start, label, bool(codec))
                return _open_text(cast(BinaryIO, stream), options, copy)
            if codec or not raw.seekable():
                with copy.path.open("wb") as plain:
                    shutil.copyfileobj(stream, plain)
                return ParquetSource(copy.path, label)
            return ParquetSource(path, label)
        except (EOFError, OSError, zlib.error, lzma.LZMAError) as error:
            if not codec or getattr(error, "errno", None):  # such as a full disk
                raise
            raise MutoscopeError(f"{label} is a truncated or damaged {codec} file.") from error
        except UnicodeError as error:
            raise _not_text(label, options) from error


def _check_kind(start: bytes, label: str, is_unpacked: bool) -> None:
    for kind, mark in OTHER_KINDS.items():
        if re.match(mark, start):
            raise MutoscopeError(f"{label} is {kind}. Save it as CSV, JSON Lines or Parquet.")
    if not is_unpacked and (codec := UNMARKED_CODECS.get(Path(label).suffix)):
        raise MutoscopeError(
            f"{label} is compressed with {codec}. Unpack it, or use one of: {', '.join(CODECS)}."
        )


def _open_text(stream: BinaryIO, options: ReadOptions, copy: Copy) -> Source:
    try:
        codecs.lookup(options.encoding)
        text = io.TextIOWrapper(stream, options.encoding, "surrogateescape")
    except LookupError as error:
        raise MutoscopeError(f"There is no encoding {options.encoding!r}.") from error
    lines = islice(iter(lambda: text.readline(MAX_LINE), ""), HEAD_LINES)
    start = "".join(lines).removeprefix("\ufeff")
    if not start.strip():
        raise MutoscopeError(f"{copy.label} is empty.")
    if "\0" in start[:100]:
        raise _not_text(copy.label, options)
    head, blocks = start.split("\n"), blocks_of(text, start)
    if not options.names and (first := json_start(head)) is not None:
        return JsonSource(head, first, blocks, copy)
    return DelimitedSource(head, blocks, options, copy)


def _not_text(label: str, options: ReadOptions) -> MutoscopeError:
    return MutoscopeError(f"{label} is not {options.encoding} text. Pass --encoding.")
