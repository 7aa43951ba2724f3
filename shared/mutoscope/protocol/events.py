"""Live events and jobs' labels, as callers send them in JSON."""

from typing import Annotated, Any

from msgspec import Meta, Struct

from mutoscope.protocol import limits
from mutoscope.protocol.public import JobId, Problem

EVENT_ID = "event_id"


class EventBatch(Struct, forbid_unknown_fields=True):
    """Each event has its user, its time, any of the table's columns, and perhaps an `event_id`."""

    events: Annotated[
        list[dict[str, Any]], Meta(extra_json_schema={"maxItems": limits.MAX_BATCH_EVENTS})
    ]


class Accepted(Struct):
    """The whole batch is durable. Repeats are counted here, and dropped later."""

    accepted: int


class Refused(Struct):
    """Nothing was changed, unless the message says that it is not known."""

    error: Problem


class Labels(Struct, forbid_unknown_fields=True, omit_defaults=True):
    """What a user did with a job's video. One that is left out stays as it is."""

    saved: bool | None = None
    shared: bool | None = None


class LabelRequest(Labels, kw_only=True):
    """Labels a finished job's training row."""

    job_id: JobId


class Labelled(Struct):
    """A training row's labels, as they now stand."""

    job_id: str
    saved: bool
    shared: bool
