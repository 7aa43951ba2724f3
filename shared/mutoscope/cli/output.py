"""Results go to standard output, and everything else to standard error."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import msgspec
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn
from rich.table import Table

Show = Callable[[str, float | None], None]


def print_json(value: object) -> None:
    print(msgspec.json.encode(value).decode())


def make_table(headings: list[str], rows: list[list[object]]) -> Table:
    table = Table(*headings, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*map(str, row))
    return table


def plain_console() -> Console:
    console = Console(markup=False, emoji=False, highlight=False)
    console.width = console.width if console.is_terminal else 1000
    return console


def print_table(headings: list[str], rows: list[list[object]]) -> None:
    plain_console().print(make_table(headings, rows))


def harmless(text: str) -> str:
    """What a user wrote must not steer the terminal."""
    return text if text.isprintable() else repr(text)


def printable(name: str | Path) -> str:
    return os.fsencode(name).decode(errors="replace")


def warn(message: str) -> None:
    print(f"Warning: {message}", file=sys.stderr)


def with_time_left(label: str, remaining_s: float | None) -> str:
    """It is an estimate, so it is rounded as a person would round it."""
    if remaining_s is None:
        return label
    if remaining_s < 57.5:
        amount = (
            f"{max(round(remaining_s), 1) if remaining_s < 10 else 5 * round(remaining_s / 5)} s"
        )
    elif remaining_s < 5400:
        amount = f"{remaining_s / 60:.0f} min"
    else:
        amount = f"{remaining_s / 3600:.1f} h"
    return f"{label}, about {amount} left"


@contextmanager
def progress_bar() -> Iterator[Show]:
    """Yields `show(label, fraction)`, which draws only on a terminal. None means no known end."""
    console = Console(stderr=True)
    label = TextColumn("{task.description}", markup=False)
    with Progress(
        label, BarColumn(), TaskProgressColumn(), TimeElapsedColumn(),
        console=console, transient=True, redirect_stdout=False, disable=not console.is_terminal,
    ) as bar:  # fmt: skip
        task = bar.add_task("", total=None)

        def show(text: str, fraction: float | None) -> None:
            bar.tasks[task].total = None if fraction is None else 1
            bar.update(task, description=text, completed=min(fraction or 0, 0.999))

        yield show
