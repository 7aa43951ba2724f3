"""One value means one thing in every kind of file, in a live event and in a scan's arguments."""

import json
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from itertools import count

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from hosted import InFolder
from mutoscope import JobError, MutoscopeError
from mutoscope.protocol.sequences import Column
from mutoscope.sequences import Store, create_table, forget, load_events
from mutoscope.sequences.sources.cells import as_printed
from mutoscope.sequences.sources.paths import open_sources
from mutoscope.sequences.sources.reader import Reader
from mutoscope.sequences.sources.source import ReadOptions

NINE = datetime(2025, 3, 14, 9, tzinfo=UTC)
WAYS = ["csv", "jsonl", "parquet", "live"]
BIG = 1234567890123456789
numbers = count()


def write(folder, way, **columns):
    """A row for each value. The user is 1 and the time is NINE, unless they are given."""
    length = len(next(iter(columns.values())))
    columns = {"user": [1] * length, "time": [NINE.isoformat()] * length} | columns
    path = folder / f"{next(numbers)}.{way}"
    if way == "parquet":
        pq.write_table(pa.table(columns), path)
        return path
    rows = [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)]
    if way == "live":
        return rows
    if way == "jsonl":
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    else:
        lines = [columns, *(["" if v is None else str(v) for v in row.values()] for row in rows)]
        path.write_text("".join("\t".join(line) + "\n" for line in lines))
    return path


def load(folder, paths, **options):
    return load_events(paths, folder / "store", "t", user="user", time="time", **options)


def add(folder, way, **columns):
    if way == "live":
        return InFolder(folder / "store").send("t", write(folder, way, **columns))
    return load(folder, write(folder, way, **columns))


def table(folder):
    return Store.open(folder / "store").table("t")


def values(folder, column, user=1, **asked):
    return [event[column] for event in table(folder).scan([user], **asked).events()[0]]


@pytest.fixture
def made(tmp_path):
    types = {"n": "integer", "x": "float", "b": "boolean", "seen": "time", "s": "text"}
    create_table(tmp_path / "store", "t", user="user", time="time", types=types)
    return tmp_path


@pytest.mark.parametrize(
    ("spelt", "meant"),
    [
        ("20250314090000", NINE), (20250314090000, NINE), (20250314090000.0, NINE),
        ("202503140900", NINE), (202503140900, NINE), ("20250314100000+0100", NINE),
        ("20250314", NINE.replace(hour=0)), (20250314, NINE.replace(hour=0)),
        ("20250314.0", NINE.replace(hour=0)), ("03.04.2025", datetime(2025, 4, 3, tzinfo=UTC)),
        ("03. 04. 2025", datetime(2025, 4, 3, tzinfo=UTC)),
        ("14 Sept 69 9:00 PM +1", datetime(1969, 9, 14, 20, tzinfo=UTC)),
        (20250314090000250, NINE.replace(microsecond=250_000)),
        ("20250314090000.25", NINE.replace(microsecond=250_000)),
        ("2025-03-14T09:00:00.9999999Z", NINE.replace(microsecond=999_999)),
        (1741942800.5, NINE.replace(microsecond=500_000)), ("1741942800000", NINE),
        (-315619200, datetime(1960, 1, 1, tzinfo=UTC)),
    ],
)  # fmt: skip
def test_a_time_is_the_same_in_a_file_in_a_live_event_and_in_a_scan(made, spelt, meant):
    for way in WAYS:
        add(made, way, time=[spelt], seen=[spelt])
    assert values(made, "time") == values(made, "seen") == [meant] * 4
    assert values(made, "time", after=str(spelt), where={"seen": str(spelt)}) == [meant] * 4
    assert values(made, "time", before=str(spelt)) == []


@pytest.mark.parametrize(
    "spelt",
    ["20251314", 20250314250000, "2025031409", 14032025, "03/04/2025", "03 04 2025", 45730, True],
)
def test_a_time_in_doubt_is_refused_everywhere(made, spelt):
    for way in WAYS:
        with pytest.raises(MutoscopeError, match=r"could be|looks like a date|not a time"):
            add(made, way, time=[spelt])
    with pytest.raises(MutoscopeError, match="Write it as"):
        values(made, "time", before=str(spelt))


@pytest.mark.parametrize(
    "form", ["%d/%m/%y", "%d %m %Y %H:%M", "%a %d-%m-%Y %I:%M:%S.%f %p", "%d/%m/%Y %H:%M +0000"]
)
def test_the_pattern_that_a_refusal_suggests_reads_the_file(tmp_path, form):
    meant = datetime(2025, 4, 3, tzinfo=UTC)
    path = write(tmp_path, "csv", time=[meant.strftime(form)])
    with pytest.raises(MutoscopeError, match="could be 3 April or 4 March") as refusal:
        load(tmp_path, path)
    load(tmp_path, path, time_format=str(refusal.value).split('--time-format "')[1].split('"')[0])
    assert values(tmp_path, "time") == [meant]


def test_a_date_of_digits_far_down_a_column_of_text_is_no_epoch(tmp_path):
    add(tmp_path, "csv", time=[NINE.isoformat()] * 10_000 + ["20250315"])
    assert values(tmp_path, "time", last=1) == [datetime(2025, 3, 15, tzinfo=UTC)]


FORMS = ["%Y%m%d%H%M%S", "%Y%m%d%H%M", "%Y-%m-%d %H:%M", "%d %b %Y %H:%M", "%d.%m.%Y %H:%M", None]


@given(
    st.lists(st.tuples(st.integers(0, 10**7), st.sampled_from(FORMS)), min_size=1, max_size=6),
    st.sampled_from([1, 10**3, 10**6, 10**9]),
)
@settings(max_examples=20)
def test_spellings_of_times_may_be_mixed(tmp_path_factory, minutes, per_second):
    folder = tmp_path_factory.mktemp("mixed")
    meant = [NINE - timedelta(minutes=ago) for ago, _ in minutes]
    spelt = [
        moment.strftime(form) if form else int(moment.timestamp()) * per_second
        for moment, (_, form) in zip(meant, minutes, strict=True)
    ]
    for way in ("csv", "live"):
        add(folder, way, time=spelt)
    assert values(folder, "time") == sorted(meant * 2)


@pytest.mark.parametrize("stray", ["20251314090000", "202503140", "2025031409", "0"])
def test_one_bad_compact_time_does_not_change_how_the_others_are_read(tmp_path, stray):
    path = write(tmp_path, "csv", time=["20250314090000", stray, "20250314090000"])
    assert load(tmp_path, path, skip_bad_rows=True).skipped == 1
    assert values(tmp_path, "time") == [NINE] * 2


def test_seconds_that_only_pass_through_a_dates_digits_stay_seconds(tmp_path):
    seconds = [5, 20250314, 31_000_000]
    add(tmp_path, "csv", time=seconds)
    assert [moment.timestamp() for moment in values(tmp_path, "time")] == seconds


def test_every_spelling_of_an_id_is_one_user(made):
    spellings = [17, "17", 17.0, "17.0", "17.00", "1.7e+01"]
    for way in WAYS:
        for user in spellings:
            add(made, way, user=[user])
    kinds = [pa.uint64(), pa.float32(), pa.decimal128(9, 0), pa.decimal128(9, 2)]
    for kind in kinds:
        add(made, "parquet", user=pa.array([17], pa.int8()).cast(kind))
    arrays = [np.array([17], kind) for kind in ("u8", "f8", "f4", "O")]
    for users in (
        *([user] for user in spellings),
        [Decimal("17.0")],
        *arrays,
        torch.tensor([17.0]),
    ):
        assert table(made).scan(users).offsets.tolist() == [0, 4 * len(spellings) + len(kinds)]


def test_long_ids_stay_exact(made):
    for user in (BIG, 2**64 - 1):
        for way in ("csv", "jsonl", "live"):
            add(made, way, user=[user])
        for kind in (pa.uint64(), pa.decimal128(38, 9), pa.decimal128(38, 0)):
            add(made, "parquet", user=pa.array([user], kind))
        asked = np.array([user, user - 1], np.uint64)
        assert table(made).scan(asked).offsets.tolist() == [0, 6, 6]


@pytest.mark.parametrize(
    "user",
    ["NULL", "NaN", "nan", "None", "NA", "\\N", "undefined", " ", 1.5, "1.5", "1.23E+18",
     "1.23457E+11", "1.000", 2.0**53 + 2, "9007199254740994.0", True],
)  # fmt: skip
def test_what_is_plainly_no_id_is_a_bad_row(made, user):
    for way in WAYS:
        with pytest.raises(MutoscopeError, match=r"no user|rounded|user is missing|thousands"):
            add(made, way, user=[user])
    path = write(made, "csv", user=[user, 1])
    assert load(made, path, skip_bad_rows=True).events == 1


def test_a_float_too_coarse_for_an_id_is_never_taken_for_one(made):
    coarse = np.array([2**24 + 1], np.float32)
    for column in ("user", "n", "s"):
        with pytest.raises(MutoscopeError, match="rounded"):
            add(made, "parquet", **{column: coarse})
    for asked in ({"users": coarse}, {"users": [2.0**53]}, {"users": [1], "where": {"n": coarse}}):
        with pytest.raises(MutoscopeError, match="rounded"):
            table(made).scan(**asked)


def test_real_names_stay_users(made):
    names = ["007", "Na", "Nan", "Nat", "Null", "12e3", "10.0.0.1", "1184390321.1741942800"]
    for way in WAYS:
        add(made, way, user=names)
    assert np.diff(table(made).scan([*names, 7, 12000]).offsets).tolist() == [4] * 8 + [0, 0]


def test_a_user_who_is_held_under_an_odd_name_can_be_scanned_and_forgotten(tmp_path):
    names = ["17.0", "NULL", "1.5", "17"]
    load(tmp_path, write(tmp_path, "csv", user=names, n=range(4)), types={"user": "text"})
    assert [values(tmp_path, "n", name) for name in names] == [[0], [1], [2], [3]]
    forget(tmp_path / "store", "t", names[:3])
    assert [values(tmp_path, "n", name) for name in names[1:3]] == [[], []]
    assert set(table(tmp_path).users().tolist()) <= {17}


def test_a_price_is_one_number_however_it_is_saved(made):
    for way in WAYS:
        for price in (19.99, "19.99", "$19.99", "19.99 €"):
            add(made, way, x=[price])
    for kind in (pa.decimal128(10, 2), pa.decimal128(38, 18), pa.float32()):
        add(made, "parquet", x=pa.array(["19.99"]).cast(kind))
    for asked in (19.99, "19.99", Decimal("19.99"), np.float32(19.99), torch.tensor([19.99])):
        assert values(made, "x", where={"x": asked}) == [19.99] * 19
    assert table(made).vocabulary("x").indices(torch.tensor([19.99])).tolist() == [0]


@given(st.lists(st.floats(width=32, allow_nan=False), max_size=50))
def test_a_float32_is_the_number_that_it_prints_as(floats):
    narrow = np.array(floats, np.float32)
    assert as_printed(narrow).tolist() == [float(str(each)) for each in narrow]


@given(st.lists(st.integers(1 - 10**15, 10**15 - 1), min_size=1), st.sampled_from([15, 30]))
@settings(max_examples=10)
def test_a_decimal_is_the_float_that_its_text_is(tmp_path_factory, units, precision):
    decimals, folder = [Decimal(n).scaleb(-4) for n in [*units, 1]], tmp_path_factory.mktemp("d")
    add(folder, "parquet", x=pa.array(decimals, pa.decimal128(precision, 4)))
    assert values(folder, "x") == list(map(float, decimals))


@pytest.mark.parametrize(
    ("way", "spelt", "meant"),
    [
        ("csv", ["$4.5", "3", "-$2", "$1,250.00"], [4.5, 3.0, -2.0, 1250.0]),
        ("csv", ["4,50 €", "1.250,00 €"], [4.5, 1250.0]),
        ("csv", ["\u22123", "($4.50)", "2.25-"], [-3.0, -4.5, -2.25]),
        ("csv", ["(1,2)", "(3,4)"], ["(1,2)", "(3,4)"]),
        ("csv", ["$", "$$"], ["$", "$$"]),
        ("csv", [BIG, "17.0"], [BIG, 17]),
        ("jsonl", ["4.5", "3", "NULL"], [4.5, 3.0, None]),
        ("jsonl", ["4", 5], [4, 5]),
        ("jsonl", ["04", "5"], ["04", "5"]),
    ],
)
def test_a_sign_or_quotes_do_not_make_text_of_numbers(tmp_path, way, spelt, meant):
    add(tmp_path, way, x=spelt)
    assert list(map(repr, values(tmp_path, "x"))) == list(map(repr, meant))


def test_a_file_that_quotes_every_number_has_the_types_of_a_csv(tmp_path):
    loaded = add(tmp_path, "jsonl", user=["1"], item=["12"], app_version=["1.10"])
    assert loaded.columns == {"time": "time", "item": "integer", "app_version": "text"}


def test_prices_in_two_currencies_are_not_added_up(tmp_path):
    with pytest.raises(MutoscopeError, match=r"differ in currency.*--type x=text"):
        add(tmp_path, "csv", x=["$4.5", "€4.5"])


@pytest.mark.parametrize("order", [1, -1])
def test_long_integers_beside_floats_are_kept_exact_or_refused(tmp_path, order):
    def paths(other):
        return [write(tmp_path, "parquet", x=[each]) for each in (BIG, other)][::order]

    for refused in (paths(0.5), write(tmp_path, "csv", x=[BIG, 0.5][::order])):
        with pytest.raises(MutoscopeError, match=r"would round.*--type x=float"):
            load(tmp_path, refused)
    load(tmp_path, paths(7.0))
    assert values(tmp_path, "x") == [BIG, 7][::order]


@pytest.mark.parametrize("way", WAYS)
def test_a_long_integer_is_not_rounded_into_a_column_of_floats(made, way):
    with pytest.raises(MutoscopeError, match="would round"):
        add(made, way, x=[BIG])


@pytest.mark.parametrize("way", WAYS)
def test_the_same_words_are_missing_in_files_and_in_live_events(made, way):
    gaps = ["NULL", "NaN", "na", "\\N", "#DIV/0!", "None"]
    add(made, way, **dict.fromkeys(["n", "x", "b", "seen", "s"], gaps))
    for column in ("n", "x", "b", "seen"):
        assert values(made, column, where={column: "NULL"}) == [None] * 6
    assert values(made, "s") == ["NULL", "NaN", "na", None, "#DIV/0!", "None"]


@pytest.mark.parametrize("later", ["SPRING", 7, True, ["a"]])
@pytest.mark.parametrize(
    "nothing",
    [pa.array([np.nan]), *(pa.nulls(1, kind) for kind in (pa.int32(), pa.list_(pa.int8())))],
)
def test_a_column_with_no_values_settles_no_type(tmp_path, nothing, later):
    paths = [write(tmp_path, "parquet", c=each) for each in (nothing, [later])]
    (together := tmp_path / "together").mkdir()
    load(together, paths)
    for path in paths:
        load(tmp_path, path)
    assert repr(values(tmp_path, "c")) == repr(values(together, "c")) == repr([None, later])


def read_later(folder, way, name, later, **options):
    """The type that a later day gives a column of integers, and that day's values."""
    path, options = (
        write(folder, way, **{name: later}),
        ReadOptions(user="user", time="time", **options),
    )
    known = [Column("time", "time"), Column(name, "integer", isinstance(later[0], list))]
    reader = Reader(open_sources(path, options, folder), options, known)
    (rows,) = reader.rows()
    words = rows.words[name].to_pydict() if name in rows.words else {"id": [], "text": []}
    texts, stored = dict(zip(*words.values(), strict=True)), rows.columns[name]
    items = stored.values if isinstance(later[0], list) else stored
    return reader.columns[1].type, [texts.get(each) for each in items.tolist()]


@pytest.mark.parametrize(
    ("way", "name", "later", "kind", "texts"),
    [
        ("parquet", "c", np.array([7, 2**64 - 1], "u8"), "text", ["7", str(2**64 - 1)]),
        ("csv", "c", ["7.0", "B0001", "NULL", "007"], "text", ["7", "B0001", None, "007"]),
        ("jsonl", "itemId", [7, "A7", "POST", "D"], "text", ["7", "A7", "POST", "D"]),
        ("parquet", "item", ["kite"], "text", ["kite"]),
        ("jsonl", "c", [[7, "A7"]], "list of text", ["7", "A7"]),
        ("csv", "item_ids", [[7]], "list of integer", [None]),
        ("csv", "c", [[7, 2**64]], "list of text", ["7", str(2**64)]),
        ("parquet", "item", ["7"], "integer", [None]),
        ("parquet", "c", ["4.5"], "float", [None]),
    ],
)
def test_integers_widen_when_a_later_day_needs_it(tmp_path, way, name, later, kind, texts):
    assert read_later(tmp_path, way, name, later) == (kind, texts)


@pytest.mark.parametrize(
    ("name", "stray"),
    [("price", "free"), ("c", "free"), ("c", "12kg"), ("price", "1O"), ("item", "oops"),
     ("item", "1.23457E+11"), ("c", 1e18)],
)  # fmt: skip
def test_a_stray_value_is_a_bad_row_and_widens_nothing(tmp_path, name, stray):
    with pytest.raises(MutoscopeError, match=r"line 3: .*(not an integer|rounded)"):
        read_later(tmp_path, "csv", name, [4, stray])
    assert read_later(tmp_path, "csv", name, [4, stray], skip_bad_rows=True) == ("integer", [None])
    assert read_later(tmp_path, "csv", name, [4, "free"], types={name: "text"})[1] == ["4", "free"]


def test_a_skipped_word_does_not_take_the_fractions_with_it(tmp_path):
    add(tmp_path, "csv", price=[4])
    load(tmp_path, write(tmp_path, "csv", price=["4,5", "free"]), skip_bad_rows=True)
    assert values(tmp_path, "price") == [4.0, 4.5]


def test_an_id_that_pandas_saved_as_a_float_is_the_same_text(tmp_path):
    add(tmp_path, "csv", item=["A", "7"], version=["1.0.1", "1.0"])
    add(tmp_path, "csv", item=["7.0", "NaN"], version=["1.0", "2.0"])
    for way in ("jsonl", "parquet", "live"):
        add(tmp_path, way, item=[7.0])
    assert values(tmp_path, "item") == ["A", "7", "7", None, "7", "7", "7"]
    assert values(tmp_path, "version")[1:4] == ["1.0", "1.0", "2.0"]


def test_a_filter_and_a_vocabulary_take_a_text_its_digits_or_its_id(tmp_path):
    add(tmp_path, "csv", item=["A", "7"], n=[1, 2])
    ids = table(tmp_path).scan([1])["item"]
    for asked in ("7", 7, 7.0, ids[1], torch.from_numpy(ids[1:])):
        assert values(tmp_path, "item", where={"item": asked}) == ["7"]
    items, numbers = map(table(tmp_path).vocabulary, ["item", "n"])
    seven, a = map(items.values.tolist().index, ["7", "A"])
    assert items.indices([7, 8, *ids]).tolist() == [seven, -1, a, seven]
    assert numbers.indices([1.5, 2.0]).tolist() == [-1, numbers.values.tolist().index(2)]


def test_a_position_past_64_bits_keeps_every_event_and_a_negative_one_is_refused(tmp_path):
    add(tmp_path, "csv", n=[1, 2])
    for position in (10**30, [2**63], np.array([2**64 - 1], np.uint64)):
        assert values(tmp_path, "n", position=position) == [1, 2]
    for position in (-1, [-(10**30)], torch.tensor([-1]), 1.5):
        with pytest.raises(MutoscopeError, match="from 0"):
            values(tmp_path, "n", position=position)


def test_a_live_code_is_not_taken_for_a_number(made):
    with pytest.raises(JobError, match="not an integer"):
        add(made, "live", n=["007"])
