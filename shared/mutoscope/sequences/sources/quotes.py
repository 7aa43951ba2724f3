"""Quotes in delimited text. The standard doubles a quote in a field, and Spark writes \\"."""

import re
from collections.abc import Iterator
from typing import TextIO

MAX_LINE = 2_000_000
BLOCK = 1 << 20
DOUBLED = r'[^"]*+(?:""[^"]*+)*+'
BACKSLASHED = r'[^"\\]*+(?:\\.[^"\\]*+)*+'


def blocks_of(text: TextIO, start: str = "", backslashed: bool = False) -> Iterator[str]:
    """Whole lines, and whole quoted fields unless a quote is a stray one."""

    def quotes(lines: str) -> int:
        return (re.sub(r"\\.", "", lines) if backslashed else lines).count('"')

    while block := start + text.read(BLOCK) + text.readline(MAX_LINE):
        lines, count, start = [block], quotes(block), ""
        while count % 2 and len(lines) < 1000:
            lines.append(text.readline(MAX_LINE))
            count += quotes(lines[-1])
        yield "".join(lines)


class Quoting:
    """A path such as "C:\\logs\\" has a backslash before a quote too. So a file is read in
    whichever way leaves fewer of its quotes out of place, and in a tie by the standard."""

    def __init__(self, delimiter: str) -> None:
        edge = re.escape(delimiter)
        self._doubled, self._backslashed = (
            re.compile(rf'(?:^|(?<={edge})) *+"{inside}" *+(?={edge}|$)', re.M | re.S)
            for inside in (DOUBLED, BACKSLASHED)
        )
        self._lead = 0

    @property
    def is_backslashed(self) -> bool:
        return self._lead > 0

    def survey(self, block: str) -> None:
        if "\\" in block and '\\"' in block:
            standard, spark = (
                field.sub("", block).count('"') for field in (self._doubled, self._backslashed)
            )
            self._lead += standard - spark

    def standard(self, block: str) -> str:
        """From backslashed text."""
        return self._backslashed.sub(lambda field: _unescaped(field[0]), block)


def _unescaped(field: str) -> str:
    return "\\".join(part.replace('\\"', '""') for part in field.split("\\\\"))
