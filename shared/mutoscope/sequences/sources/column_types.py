"""Decides a column's type, from what a load's files hold and from what the table has."""

import re
from typing import cast, get_args

from msgspec.structs import replace

from mutoscope.errors import MutoscopeError
from mutoscope.protocol.ids import folded
from mutoscope.protocol.sequences import Column, Kind
from mutoscope.sequences.sources.column_parser import ColumnParser

# Values alone cannot tell the item 12 from a count of 12, so a name's last word is evidence too.
ID_WORD = re.compile(
    r"(item|user|product|movie|session|order|visitor|category|[gu]u)?ids?"
    r"|item|product|sku|asin|isbn|ean|upc|gtin|key|code|hash|zip|zipcode|postcode|phone"
)
MEASURE_WORD = re.compile(
    r"price|cost|amount|total|revenue|count|quantity|qty|rating|score|weight|duration|age"
    r"|seconds|ms|bytes"
)


def _last_word(name: str) -> str:
    words = re.findall(r"[A-Z]+s?(?![a-z])|[A-Z]?[a-z]+", name)
    return words[-1].lower() if words else ""


def names_ids(name: str) -> bool:
    return bool(ID_WORD.fullmatch(_last_word(name)))


def names_versions(name: str) -> bool:
    """1.10 is not 1.1 there."""
    return _last_word(name) == "version"


def declared(name: str, spelt: str) -> Column:
    kinds = [*(kind for kind in get_args(Kind) if kind != "empty"), "float32"]
    parts = re.fullmatch(rf"(list of ([1-9][0-9]{{0,5}} )?)?({'|'.join(kinds)})", folded(spelt))
    if not parts:
        raise MutoscopeError(
            f"--type takes {', '.join(kinds)} or 'list of' one, perhaps with a size as in "
            f"'list of 64 float32', and got {spelt!r}."
        )
    kind, size = cast(Kind, parts[3].removesuffix("32")), int(parts[2] or 0)
    return Column(name, kind, bool(parts[1]), is_float32=parts[3] == "float32", size=size)


def resolve_column(
    name: str, found: list[tuple[str, ColumnParser]], known: Column | None, given: Column | None
) -> tuple[Column, str | None]:
    """The column, and perhaps a warning. `found` has each file's label, and its parser.

    It also tells the parsers what they need to know to convert their values.
    """
    filled = [(label, parser) for label, parser in found if parser.has_values]
    parsers, warning = [parser for _, parser in filled], None
    had_missing = bool(known and known.has_missing)
    known = None if known and known.kind == "empty" else known
    if known and given:
        column = given
        may_widen = known.kind == "integer" and given.kind in ("float", "text")
        narrows = given.is_float32 > known.is_float32 or given.size not in (0, known.size)
        if given.is_list != known.is_list or narrows or not (may_widen or given.kind == known.kind):
            raise MutoscopeError(f"The table's column {name} is {known.type} already.")
    elif known:
        alike = [parser for parser in parsers if parser.is_list == known.is_list]
        column = replace(known, kind=_widened(name, alike)) if known.kind == "integer" else known
        column = _loosened(column, [parser for _, parser in found])
        if (column.is_float32, column.size) != (known.is_float32, known.size):
            warning = (
                f"The column {name} was {known.type}, and is now {column.type}. To keep it as it "
                f"was, roll back and load with --type '{name}={known.type}'."
            )
    elif given:
        column = given
    else:
        is_list = any(parser.is_list for parser in parsers or (parser for _, parser in found))
        column = _tightened(Column(name, _first_kind(name, parsers), is_list), parsers)
        warning = _stray_word(name, filled) if column.kind == "text" else None
    becomes_text = bool(known and (known.kind, column.kind) == ("integer", "text"))
    if becomes_text and not given:
        warning = f"The column {name} was {known and known.type}, and is now {column.type}."
    for _, parser in found:
        is_numeric = parser.kind in ("integer", "float")
        parser.may_round = given is not None
        parser.drops_gap_words = becomes_text or is_numeric
        parser.drops_point_zero = becomes_text or (
            is_numeric and names_ids(name) and not parser.has_fractions
        )
    if column.kind in ("integer", "float"):
        _check_numbers(name, filled, is_given=given is not None)
    return replace(column, name=name, has_missing=had_missing), warning


def _first_kind(name: str, parsers: list[ColumnParser]) -> Kind:
    kinds = {parser.kind for parser in parsers}
    if not kinds <= {"integer", "float"}:
        return kinds.pop() if len(kinds) == 1 else "text"
    if not kinds or _have_fractions(parsers):
        return "float" if kinds else "empty"
    # pandas writes integers as floats once one is missing, and as floats large ids are rounded.
    has_large = any(parser.has_large for parser in parsers)
    return "integer" if "integer" in kinds or has_large or names_ids(name) else "float"


def _tightened(column: Column, parsers: list[ColumnParser]) -> Column:
    """A new column is float32, or has a size, if the type of every file says so."""
    sizes = {parser.size for parser in parsers}
    is_float32 = column.kind == "float" and all(parser.is_float32 for parser in parsers)
    return replace(column, is_float32=is_float32, size=sizes.pop() if len(sizes) == 1 else 0)


def _loosened(column: Column, parsers: list[ColumnParser]) -> Column:
    """It stays float32 and keeps its size, unless that could change a value."""
    is_float32 = column.is_float32 and all(p.is_float32 for p in parsers if p.has_values)
    has_size = all(parser.lengths <= {column.size} for parser in parsers)
    return replace(column, is_float32=is_float32, size=column.size if has_size else 0)


def _widened(name: str, parsers: list[ColumnParser]) -> Kind:
    """What a column of integers must become. A value that does not fit even that is a bad row."""
    texts = [parser for parser in parsers if parser.kind == "text"]
    codes, words = sum(parser.codes for parser in texts), sum(parser.words for parser in texts)
    if names_ids(name):
        if codes or words > sum(parser.numbers for parser in texts):
            return "text"
    elif codes > words and not MEASURE_WORD.fullmatch(_last_word(name)):
        return "text"
    return "float" if _have_fractions(parsers) else "integer"


def _have_fractions(parsers: list[ColumnParser]) -> bool:
    return any(parser.has_fractions and parser.number_kind == "float" for parser in parsers)


def _stray_word(name: str, found: list[tuple[str, ColumnParser]]) -> str | None:
    odd = next(((label, parser.odd_one) for label, parser in found if parser.odd_one), None)
    parsers = [parser for _, parser in found]
    has_typed = any(parser.native in ("integer", "float") for parser in parsers)
    others = sum(parser.codes + parser.words for parser in parsers)
    if not odd or not (has_typed or sum(parser.numbers for parser in parsers) >= others):
        return None
    return (
        f"The column {name} has mostly numbers, but is text because of {odd[1][:80]!r} in "
        f"{odd[0]}. If that is a mistake, load a new table with --type {name}=float."
    )


def _check_numbers(name: str, found: list[tuple[str, ColumnParser]], is_given: bool) -> None:
    prices: dict[str, str] = {}
    for label, parser in found:
        if parser.doubt:
            raise MutoscopeError(
                f'{label}: in the column {name}, "{parser.doubt}" could have decimals or '
                "thousands. Pass --decimal , or --decimal . or, if it is no number, --type "
                f"{name}=text."
            )
        if len(prices := prices | parser.currencies) > 1 and not is_given:
            first, second, *_ = prices.values()
            raise MutoscopeError(
                f'{label}: in the column {name}, "{first}" and "{second}" differ in currency. Pass '
                f"--type {name}=float to drop the signs or, for a new column, --type {name}=text."
            )
