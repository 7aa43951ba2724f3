"""A name that means something in a subject, a path or SQL stays text, or is refused by name."""

import pytest
from typer.testing import CliRunner

import mutoscope
from mutoscope.cli import app
from samples import TINY

AWKWARD = [
    "a.b",
    "*",
    ">",
    "a b",
    "it's",
    '"a"',
    "a/../b",
    "a/video",
    "a\\b",
    "a\r\nPUB x 0",
    "%2F",
]


@pytest.mark.parametrize("job_id", [*AWKWARD, "'; DROP TABLE jobs; --", "?a=1#b"])
def test_a_job_id_stays_text_in_urls_and_in_the_ledger(stack, job_id):
    assert stack.background(job_id=job_id) == job_id
    assert stack.until(job_id, "succeeded")["job_id"] == job_id
    assert b"ftyp" in stack.job(job_id, then="/video").content
    found = stack.call("GET", "/v1/animations", params={"job_id": job_id}).json()["jobs"]
    assert [record["job_id"] for record in found] == [job_id]


@pytest.mark.parametrize("job_id", [".", "..", "a\0"])
def test_a_job_id_that_could_not_be_looked_up_is_refused(stack, job_id):
    error = stack.post({"Prefer": "respond-async"}, job_id=job_id).json()["error"]
    assert error["code"] == "invalid" and "job_id" in error["message"]


@pytest.mark.parametrize("region", AWKWARD)
async def test_a_region_is_refused_wherever_it_could_reach_a_subject(client, region, tmp_path):
    for call in (client.animate(TINY, "", region=region), client.cancel("a", region=region)):
        with pytest.raises(mutoscope.JobError, match="no region name") as caught:
            await call
        assert repr(region) in caught.value.message
    for line in (
        ["run", "router", "--region", region],
        ["up", "--data", str(tmp_path), "--port", "0", "--regions", region],
        ["simulate", "--regions", region],
        ["plan", "--job-time", "1", "--rate", f"{region}=1"],
    ):
        assert f"{region!r} is no region name" in str(CliRunner().invoke(app, line).exception)
