import msgspec
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from hosted import InFolder
from mutoscope import JobError
from mutoscope.live.validation import check_events, parse_events, read_events, read_plain_events
from mutoscope.protocol.ids import user_id
from mutoscope.protocol.sequences import Column, Schema
from mutoscope.sequences import create_table

TYPES = {"n": "integer", "x": "float", "b": "boolean", "s": "text", "l": "list of integer"}
COLUMNS = [Column(k, v.split()[-1], " " in v) for k, v in ({"time": "time"} | TYPES).items()]
SCHEMA = Schema("t", "", 1, "user", [*COLUMNS, Column("later", "empty")])
GOOD = {"user": "ann", "time": "2025-03-14T09:00:00Z"}
GOOD_US = 1_741_942_800_000_000


def check(*events):
    return check_events(parse_events(msgspec.json.encode({"events": events})), SCHEMA)


@pytest.mark.parametrize(
    "time",
    [
        "2025-03-14T10:00:00+01:00", "2025-03-14 09:00", "14 March 2025 9:00 AM",
        "14/03/2025 09:00",
        GOOD_US // 10**6, GOOD_US / 10**6, GOOD_US // 1000, GOOD_US, GOOD_US * 1000, "1741942800",
    ],
)  # fmt: skip
def test_a_time_may_be_spelt_in_any_usual_way(time):
    assert check({" User": 7, "TIME": time}, GOOD).values[0] == [GOOD_US] * 2


@pytest.mark.parametrize(
    ("column", "value", "cause"),
    [
        ("user", None, "missing"), ("user", "", "no user"), ("user", 1.5, "no user"),
        ("time", None, "missing"), ("time", "soon", "not a time"), ("time", True, "not a time"),
        ("time", "03/04/2025", "3 April or 4 March"), ("time", -9e10, "outside the years"),
        ("n", 1.5, "not an integer"), ("n", 2**63, "64 bits"), ("n", -(2**63), "64 bits"),
        ("n", True, "not an integer"), ("x", "free", "not a number"), ("b", "yes", "true or false"),
        ("s", {"a": 1}, "not text"), ("l", 1, "not a list"), ("l", [1, "a"], "has an item"),
        ("later", 1, "no type"), ("colour", 1, "It has: user, time"), ("event_id", [], "not text"),
    ],
)  # fmt: skip
def test_a_bad_event_is_named_with_its_column(column, value, cause):
    with pytest.raises(JobError, match=rf"events\[2\], column '{column}': .*{cause}") as caught:
        check(GOOD, GOOD, GOOD | {column: value})
    assert caught.value.code == "invalid"


@pytest.mark.parametrize(
    ("body", "code"),
    [
        (b'{"events": [' + b"{}," * 10_000 + b"{}]}", "too_large"),
        (b'{"events": [{"l": [' + b"1," * 1_000_001 + b"1]}]}", "too_large"),
        (b'{"events": [{"l": ' + b"[" * 100_000, "too_large"),
        (b'{"events": [{"user": "\\ud800"}]}', "invalid"),
        (b'{"events": [1]}', "invalid"),
        (b"\xff", "invalid"),
    ],
    ids=range(6),
)
def test_a_body_past_a_limit_or_of_another_shape_is_refused(body, code):
    with pytest.raises(JobError) as caught:
        parse_events(body)
    assert caught.value.code == code


scalars = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=9)
values = (
    scalars | st.lists(scalars, max_size=2) | st.sampled_from([2**63 - 1, 10**30, "1e999", "12"])
)


def test_whatever_is_accepted_can_be_stored_and_read(tmp_path):
    create_table(tmp_path, "t", user="user", time="time", types=TYPES)
    world, accepted = InFolder(tmp_path), []

    @given(
        st.dictionaries(st.sampled_from(["user", "time", "event_id", *TYPES]), values, max_size=2)
    )
    def send(fields):
        try:
            batch = check(event := GOOD | fields)
        except JobError:
            return
        world.send("t", [event | {"event_id": None}])
        accepted.append(user_id(batch.users[0]))

    send()
    world.flush("t")
    assert sum(map(len, world.store.table("t").scan(set(accepted)).events())) == len(accepted) > 10


ODD = [None, 0, 7, -(2**63), 2**63, 2**53 + 1, 1.5, 7.0, 1e308, True, "", "7", "7.0", "NULL", "\\N"]
ODD += ["2025-03-14T09:00:00", "2025-03-14 09:00:00.1234567+01:00", "2025-13-14T09:00:00Z", [1], {}]
ODD += ["0001-01-01T00:00:00+05:00", 1_741_942_800, 20250314]
PLAIN = {
    "u": 5,
    "t": "2025-03-14T09:00:00Z",
    "n": 1,
    "x": 0.5,
    "b": True,
    'w"': "a",
    "event_id": "e",
}


@given(
    st.lists(
        st.dictionaries(st.sampled_from([*PLAIN, "U"]), st.sampled_from(ODD), max_size=1),
        max_size=3,
    ),
    st.booleans(),
)
@settings(max_examples=500)
def test_the_quick_way_for_plain_batches_gives_what_the_thorough_one_does(changes, has_quote):
    def outcome(read):
        try:
            return msgspec.msgpack.encode(read())
        except JobError as error:
            return error.message

    word = 'w"' if has_quote else "w"
    kinds = {"t": "time", "n": "integer", "x": "float", "b": "boolean", word: "text", "e": "empty"}
    schema = Schema("t", "", 1, "u", [Column(*pair) for pair in kinds.items()])
    events = [{k.replace('w"', word): v for k, v in (PLAIN | each).items()} for each in changes]
    body = msgspec.json.encode({"events": events})
    assert outcome(lambda: read_events(body, schema)) == outcome(
        lambda: check_events(parse_events(body), schema)
    )
    if changes and not any(changes) and not has_quote:
        assert read_plain_events(body, schema).users == [5] * len(changes)
