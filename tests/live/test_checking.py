import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from hosted import InFolder
from mutoscope import JobError
from mutoscope.live.checking import check_events, parse_events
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
    world.fold("t")
    assert sum(map(len, world.store.table("t").scan(set(accepted)).events())) == len(accepted) > 10
