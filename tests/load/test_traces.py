import pytest

from mutoscope.errors import MutoscopeError
from mutoscope.tools.load.traces import Columns, read_trace
from mutoscope.tools.simulation.trace import Trace

FILES = {
    "clean": "time,seconds,region\n2025-03-14T09:00:00Z,1.5,eu\n2025-03-14T09:00:07Z,2,us\n",
    "out of order": "ts,region,duration\n1741942807,us,2\n1741942800,eu,1.5\n",
    "spreadsheet": (
        "\ufeffJobs, March\r\n\r\n Region ;GMT Create;Exec Time Seconds;price\r\n"
        "eu;14.03.2025 09:00:00;1,5;1,234\r\n;;;\r\nus;14.03.2025 09:00:07;2;7\r\n"
    ),
    "json lines": (
        '{"time": 1741942800000, "work_s": 1.5, "region": "eu", "tags": ["a"]}\n'
        '{"time": 1741942807000, "work_s": 2, "region": "us", "tags": []}\n'
    ),
}


def read(tmp_path, text, **columns):
    (path := tmp_path / "jobs.csv").write_text(text, newline="")
    return read_trace(path, Columns(**columns))


@pytest.mark.parametrize("name", FILES)
def test_a_trace_reads_the_same_however_it_was_saved(tmp_path, name):
    assert read(tmp_path, FILES[name]) == Trace([0, 7], [1.5, 2], ["eu", "us"])


def test_only_times_are_needed_and_columns_can_be_named(tmp_path):
    assert read(tmp_path, "time\n0.5\n2\n") == Trace([0, 1.5])
    named = read(tmp_path, "at,took\n0,1\n1,\n2,3\n", time="AT", seconds="took")
    assert named == Trace([0, 1, 2], [1, 2, 3])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("when,seconds\n1,2\n", "--time-column"),
        ("time,seconds\n", "no jobs"),
        ("time,seconds\n1,2\n2,slow\n", "line 3"),
        ("time,seconds\n1,2\n2,-3\n", "-3 for job 2"),
        ("time,seconds\n1,\n2,\n", "no duration"),
        ("time,region\n1,eu\n2,\n", "job 2 has no region"),
        ("time,seconds\n03/04/2025 10:00,1\n", "--time-format"),
    ],
)
def test_a_bad_trace_names_its_fault(tmp_path, text, cause):
    with pytest.raises(MutoscopeError, match=cause):
        read(tmp_path, text)
