import bz2
import gzip
import json
import lzma
from datetime import UTC, datetime

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mutoscope import MutoscopeError
from mutoscope.sequences import Store, load_events

HEADER = ["user", "item", "price", "time"]
ROWS = [
    ("bo", "kite", 4.5, datetime(2024, 11, 28, 15, 4, 5, tzinfo=UTC)),
    ("bo", "drum", 1250.0, datetime(2024, 11, 28, 15, 4, 5, tzinfo=UTC)),
    ("042", "kite", None, datetime(2024, 12, 1, 0, 0, 0, tzinfo=UTC)),
    ("42", "étui", 3.0, datetime(2025, 1, 2, 9, 30, 0, tzinfo=UTC)),
]
USERS = ["bo", "042", "42"]
EXPECTED = [
    [{"time": t, "item": i, "price": p} for u, i, p, t in ROWS if u == user] for user in USERS
]
RECORDS = [dict(zip(HEADER, row, strict=True)) for row in ROWS]


def csv(
    between=",", time=datetime.isoformat, price=str, header=HEADER, end="\n", gap="", field=str
):
    rows = [(u, i, gap if p is None else price(p), time(t)) for u, i, p, t in ROWS]
    return "".join(between.join(map(field, row)) + end for row in [header, *rows] if row)


def lines(records=RECORDS):
    return "".join(json.dumps(record, default=datetime.isoformat) + "\n" for record in records)


def load(folder, content, name="events.csv", **options):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    options = {"user": "user", "time": "time"} | options
    return load_events(folder / name, folder / "store", "t", **options)


def stored(folder, users=USERS, last=None):
    events = Store.open(folder / "store").table("t").scan(users, last=last).events()
    return [[{k.lower(): v for k, v in event.items()} for event in each] for each in events]


SHAPES = {
    "commas": csv(),
    "tabs": csv("\t"),
    "pipes": csv("|"),
    "double colons": csv("::"),
    "no last newline": csv()[:-1],
    "old Mac": csv(end="\r"),
    "spaces": csv(" , ", end=" \n"),
    "all quoted": csv(field='"{}"'.format),
    "quoted and spaced": csv(", ", field='"{}"'.format),
    "a separator ends each row": csv(end=",\n"),
    "spreadsheet": "\ufeffSales by user and time\r\n\r\n"
    + csv(
        ";",
        price=lambda p: f"{p:_.2f}".replace(".", ",").replace("_", "."),
        end="\r\n;;;\r\n",
        header=[name.upper() for name in HEADER],
    ),
    "thousands": csv(price='"{:,.2f}"'.format),
    "empty rows": csv(end="\n\n  \n,\n"),
    "null words": csv(gap="NULL"),
    "typed header": csv("\t", header=["user:token", "item:token", "price:float", "time:float"]),
    "gzip": gzip.compress(csv().encode()),
    "json lines": "\ufeff" + lines().replace("\n", "\r\n\r\n"),
    "json with keys in any case": lines(
        [RECORDS[0], *({k.title(): v for k, v in r.items()} for r in RECORDS[1:])]
    ),
    "json array": json.dumps(RECORDS, default=datetime.isoformat, indent=2),
    "gzipped json": gzip.compress(lines().encode()),
    "json under comments": "# user, item, price, time\n\n" + lines().replace("\n", "\n// and\n"),
    "json under a title": "Sales [March]\n" + lines(),
    "json array under a title": "Sales\n" + json.dumps(RECORDS, default=str, indent=2),
    "quoted json numbers": lines(r | {"price": str(r["price"])} for r in RECORDS),
    "dollars": csv(price='"${:,.2f}"'.format),
}
CODECS = {
    "gzip": gzip.compress,
    "bzip2": bz2.compress,
    "xz": lzma.compress,
    "zstd": lambda data: pa.compress(data, "zstd", asbytes=True),
    "lz4": lambda data: pa.compress(data, "lz4", asbytes=True),
}
SHAPES |= {
    f"{name} in two frames": compress(csv()[:50].encode()) + compress(csv()[50:].encode())
    for name, compress in CODECS.items()
}
SPELLINGS = [
    "%Y-%m-%d %H:%M:%S",
    "%Y-%m-%d %H:%M:%S.000000+00",
    "%Y-%m-%d %H:%M:%S UTC",
    "%Y/%m/%d %H:%M:%S",
    "%Y-%m-%d %H:%M:%S +0000",
    "%Y-%m-%dT%H:%M:%S.0000000Z",
    "%d/%m/%Y %H:%M:%S",
    "%d.%m.%y %H:%M:%S",
    "%m/%d/%Y %I:%M:%S %p",
    "%d-%b-%y %I.%M.%S %p",
    "%B %d, %Y at %I:%M:%S %p",
    "%Y%m%d%H%M%S",
    "%a, %d %b %Y %H:%M:%S GMT",
    "%d/%b/%Y:%H:%M:%S +0000",
    "%Y%m%dT%H%M%SZ",
]
SHAPES |= {form: csv(";", time=lambda t, form=form: t.strftime(form)) for form in SPELLINGS}
SHAPES |= {
    f"epoch{zeros}": csv(time=lambda t, zeros=zeros: f"{t.timestamp():.0f}{zeros}")
    for zeros in ("", ".0", "000", "000000", "000000999")
}
SHAPES["a named zone"] = csv(time=lambda t: f"{t.replace(hour=t.hour + 1):%F %T} Europe/Paris")


@pytest.mark.parametrize("shape", SHAPES)
def test_every_shape_gives_the_same_table(tmp_path, shape):
    load(tmp_path, SHAPES[shape])
    assert stored(tmp_path) == EXPECTED


@pytest.mark.parametrize(
    ("content", "options"),
    [
        (csv(header=None), {"names": HEADER}),
        (csv(), {"names": HEADER}),
        (csv("~~"), {"delimiter": "~~"}),
        (csv("\t"), {"delimiter": "\\t"}),
        (csv().encode("utf-16"), {"encoding": "utf-16"}),
        (csv(time=lambda t: f"{t:%j %Y %X}"), {"time_format": "%j %Y %X"}),
        (csv(time=lambda t: t.timestamp() / 86400 + 25569), {"time_format": "excel"}),
    ],
)
def test_flags_settle_what_a_file_cannot_say(tmp_path, content, options):
    load(tmp_path, content, **options)
    assert stored(tmp_path) == EXPECTED


@pytest.mark.parametrize("named", ["it's [1]", "it's*/**/part-*", "both"])
def test_a_folder_a_glob_or_several_files_of_any_kinds_load_in_order(tmp_path, named):
    (folder := tmp_path / "it's [1]" / "day 1").mkdir(parents=True)
    pq.write_table(pa.Table.from_pylist(RECORDS[:1]), folder / "part-2")
    (folder / "part-10").write_text(lines(RECORDS[1:]))
    (folder / "_SUCCESS").touch()
    paths = [folder / "part-2", folder] if named == "both" else tmp_path / named
    load_events(paths, folder.parent / "_store", "t", user="USER", time="Time")
    (folder.parent / "_store").rename(tmp_path / "store")
    assert stored(tmp_path) == EXPECTED


GOOD = 'title\nuser,n,time\n\nbo,1,1732806245\n"b\no",2,1732806246\n,,\n'


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (GOOD + "bo,3,17", "line 8: .17. has too few digits"),
        (GOOD + "bo,3,173280624", "line 8: .* too few digits"),
        (GOOD + "bo,3,1732806245000\n", "line 8: .* too many digits"),
        (GOOD + "bo,3,soon\n", 'line 8: "soon" is not a time'),
        (GOOD + "bo,3,2025-02-30\n", "line 8: .* not a time"),
        (GOOD + "bo,3,\n", "line 8: its time is missing"),
        (GOOD + " ,3,1732806245\n", "line 8: its user is missing"),
        (GOOD + "bo,x,1732806245\n", 'line 8: "x" is not an integer, as the column n needs'),
        (GOOD + "\n\nbo,3\n", "line 10: it has too few fields"),
        (GOOD + "bo,3,1732806245,4\n", "line 8: it has too many fields"),
        (GOOD + 'bo,"3,1732806245\n', "line 8: a quote"),
        (GOOD.encode() + b"b\xe9,3,1732806245\n", "line 8: .*--encoding"),
        (GOOD + "bo,3,03/04/2025 09:00\n", 'line 8: .* 3 April or 4 March.*"%d/%m/%Y %H:%M"'),
        (
            "user,time\n" + "a,2025-03-14 09:30:00\n" * 2 + "a,2025-03-14 09:30",
            "line 4: .* cut short",
        ),
        ('{"user": "a", "time": 1732806245}\n\n{"user": "a", "ti', "line 3: .* JSON"),
        ('# a\n{"user": "a", "time": 1732806245}\n[1]\n', "line 3: .* JSON"),
        ('r": "a", "time": 1732806245}\n{"user": "a", "time": 1732806245}\n', "line 1: .* JSON"),
        ("user,time\n" + "a,20250314093000\n" * 2 + "a,20250314", "line 4: .* cut short"),
        ('{"user": "a", "time": 1732806245}\n\n{"user": "a"}\n', "line 3: its time is missing"),
    ],
)
def test_a_bad_row_is_named_and_changes_nothing_unless_it_is_skipped(tmp_path, content, message):
    load(tmp_path, GOOD)
    before = {path: path.stat().st_size for path in (tmp_path / "store").rglob("*")}
    with pytest.raises(MutoscopeError, match=f"bad.csv, {message}"):
        load(tmp_path, content, "bad.csv")
    assert before == {path: path.stat().st_size for path in (tmp_path / "store").rglob("*")}
    loaded = load(tmp_path, content, "bad.csv", skip_bad_rows=True)
    assert (
        loaded.skipped == 1 and loaded.events in (1, 2) and "bad.csv, line" in loaded.first_skipped
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "is empty"),
        (csv(header=None), "pass --names"),
        (csv(header=["uid", "item", "price", "time"]), "Line 1 has: uid, item"),
        (csv(header=["user", "item", "ITEM", "time"]), "two columns"),
        (csv().encode("utf-16"), "--encoding"),
        *((pack(csv().encode())[:-12], f"truncated .* {name}") for name, pack in CODECS.items()),
        (b"Obj\1 and its schema", "Avro"),
        (b"PAR1 and then nothing", "truncated"),
        (b"PK\3\4 a workbook", "Save it as CSV"),
        ('user,n,time\na,"1,234",1732806245\n', "--decimal"),
        ("user;n;time\na;1.234;1732806245\n", "--decimal"),
        ("user,time\na,45624.5\n", "--time-format excel"),
    ],
)
def test_a_file_that_cannot_be_read_says_why_and_leaves_no_table(tmp_path, content, message):
    with pytest.raises(MutoscopeError, match=message):
        load(tmp_path, content)
    assert list((tmp_path / "store").iterdir()) == []


def test_types_come_from_the_whole_file_and_lose_nothing(tmp_path):
    header = "user,time,count,late,zip,long,flag,seen,country,pair,forced\n"
    usual = '1,5,2,2,10001,1,TRUE,2025-01-02,NA,"[1, 2]",7\n'
    odd = "2,5,,x,02134,12345678901234567890,false,,FR,,8\n"
    types = {"FORCED": "text", "pair": "list of integer"}
    loaded = load(tmp_path, header + usual * 130_000 + odd, types=types)
    assert list(loaded.columns.values()) == [
        "time", "integer", "text", "text", "text", "boolean", "time", "text", "list of integer",
        "text",
    ]  # fmt: skip
    (first,), (last,) = stored(tmp_path, [1, 2], last=1)
    assert (first["country"], first["pair"], first["forced"]) == ("NA", [1, 2], "7")
    assert (last["count"], last["zip"], last["long"]) == (None, "02134", "12345678901234567890")


@pytest.mark.parametrize(
    ("between", "count", "price"),
    [
        (";", "1.200", "4,25"),
        (";", "1 200", "4,25"),
        (",", '"1,200"', "4.25"),
        ("\t", "1.200", "4,25"),
    ],
)
def test_one_column_shows_the_decimal_mark_of_the_others(tmp_path, between, count, price):
    rows = [
        ["user", "time", "count", "price"],
        ["a", "5", count, price],
        ["a", "6", "3", "#DIV/0!"],
    ]
    loaded = load(tmp_path, "".join(between.join(row) + "\n" for row in rows))
    assert [(e["count"], e["price"]) for e in stored(tmp_path, ["a"])[0]] == [
        (1200, 4.25),
        (3, None),
    ]
    assert loaded.columns["count"] == "integer"


def test_a_stray_word_among_numbers_brings_a_warning(tmp_path):
    loaded = load(tmp_path, csv(gap="about 4"))
    assert loaded.columns["price"] == "text" and "'about 4'" in loaded.warnings[0]


def test_json_keeps_its_own_types(tmp_path):
    event = {
        "user": 1,
        "time": 5,
        "sku": "12",
        "n": -1,
        "tags": ["1"],
        "v": [1, 2.5],
        "o": {"a": 1},
    }
    load(tmp_path, lines([event]))
    del event["user"], event["time"]
    assert stored(tmp_path, [1])[0][0].items() >= (event | {"o": '{"a":1}'}).items()


def test_a_codec_that_cannot_be_read_is_refused_by_name(tmp_path):
    with pytest.raises(MutoscopeError, match="Snappy"):
        load(tmp_path, pa.compress(csv().encode(), "snappy", asbytes=True), "part.csv.snappy")


def test_a_first_column_of_json_does_not_make_a_file_json(tmp_path):
    load(tmp_path, 'o\tuser\ttime\n{"a": 1}\tbo\t5\n')
    assert stored(tmp_path, ["bo"])[0][0]["o"] == '{"a": 1}'


@given(st.lists(st.text('\\",\n a', max_size=6), max_size=4), st.booleans())
@settings(max_examples=40)
def test_sparks_quotes_and_the_standards_both_keep_every_character(tmp_path_factory, notes, spark):
    def quoted(note):
        return note.replace("\\", "\\\\").replace('"', '\\"') if spark else note.replace('"', '""')

    notes = [*(f"x{note}" for note in notes), "C:\\logs\\", '27" , wide']
    folder = tmp_path_factory.mktemp("escaped")
    load(folder, "user,note,time\n" + "".join(f'a,"{quoted(note)}",5\n' for note in notes))
    assert [event["note"] for event in stored(folder, ["a"])[0]] == notes


def test_a_quote_late_in_a_long_file_settles_the_backslashes_before_it(tmp_path):
    rows = 'a,5,"C:\\\\x,\ny"\n' * 150_000
    load(tmp_path, f'user,time,note\n{rows}a,6,"27\\""\n')
    notes = Store.open(tmp_path / "store").table("t").scan(["a"]).text("note")
    assert set(notes[:-1]) == {"C:\\x,\ny"} and notes[-1] == '27"' and len(notes) == 150_001


texts = st.text(" ,;\"\n\tab'é", min_size=1, max_size=6)


@given(st.lists(texts, min_size=1, max_size=4), st.sampled_from(",;\t"), st.sampled_from(["", " "]))
@settings(max_examples=25)
def test_a_quoted_field_keeps_every_character(tmp_path_factory, notes, between, pad):
    quoted = ('"x' + note.replace('"', '""') + '"' for note in notes)
    rows = [["user", "note", "time"], *(["a", note, "5"] for note in quoted), ["a", '" x "', "5"]]
    folder = tmp_path_factory.mktemp("quoted")
    load(folder, "".join(f"{pad}{between}{pad}".join(row) + "\n" for row in rows))
    assert [event["note"] for event in stored(folder, ["a"])[0]] == [
        *(f"x{n}" for n in notes),
        " x ",
    ]
