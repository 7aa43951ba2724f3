"""A gateway's job, as far as its first offer."""

from datetime import UTC, datetime
from random import Random

from mutoscope.protocol.internal import USUAL, Attempt
from mutoscope.protocol.jobs import JobRecord
from mutoscope.protocol.public import AnimateRequest
from mutoscope.traffic.config import Config
from mutoscope.traffic.job import Job, Wait
from mutoscope.traffic.steering import Steering

ATTEMPT = Attempt("g", "job", 1)


def inspected(steering=None, now_s=0, **fields):
    request = AnimateRequest(prompt="", **fields)
    record = JobRecord.of(request, "entry", "bus", "eu", "g", "", datetime.now(UTC))
    job = Job(request, record, steering or Steering("eu", Config(), Random(0), 0), "job", 7, now_s)
    give(job, (USUAL[:2], ""), now_s)
    return job


def offered(steering=None, now_s=0):
    job = inspected(steering, now_s)
    assert give(job, ("m", USUAL, None), now_s).offer.attempt == ATTEMPT
    return job


def give(job, result, now_s=0):
    """Gives the job's action its result, and returns the next."""
    job.advance(job.action, result, now_s)
    return job.action


def outwait(job, now_s):
    """Sleeps through a delay, if there is one. Returns the time afterwards."""
    if isinstance(job.action, Wait):
        give(job, None, now_s := now_s + job.action.step.delay_s)
    return now_s
