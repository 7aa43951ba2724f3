"""Subjects and buckets. Only a checked name or a generated id ever goes into one."""

import re
from dataclasses import dataclass
from typing import Any, Generic, Literal, TypeVar

from mutoscope.errors import JobError
from mutoscope.protocol import fleet, internal, public, rollouts, sequences, stream

DEFAULT_REGION = "local"
REGION_NAME = r"^[A-Za-z0-9_-]{1,64}\Z"
CLIENT_INBOX = "_INBOX."
READER_INBOX = "_INBOX.sequences"  # the one part of it where a client cannot listen
SERVICE_INBOX = "_MUTOSCOPE"
BULK_INBOX = "_MUTOSCOPE.bulk"  # the one part of it where a reader may answer
EVERYWHERE = "all"
STATUS = "mutoscope.v1.status"
TABLES_BUCKET, LOCKS_BUCKET = "mutoscope-tables", "mutoscope-turns"
ROLLOUTS_BUCKET = "mutoscope-rollouts"


def check_region(name: str) -> str:
    if not re.match(REGION_NAME, name):
        raise JobError(
            "invalid", f"{name!r} is no region name: use up to 64 letters, digits, - and _."
        )
    return name


def is_client_inbox(subject: str) -> bool:
    """Services send to a client only there, so that a forged subject cannot aim them elsewhere."""
    return (
        subject.startswith(CLIENT_INBOX)
        and len(subject) <= 256
        and subject.isprintable()
        and all(token and not set(token) & set(" *>") for token in subject.split("."))
    )


def animate(region: str) -> str:
    return f"mutoscope.v1.animate.{region}"


def cancel(region: str) -> str:
    return f"mutoscope.v1.cancel.{region}"


def label(region: str) -> str:
    return f"mutoscope.v1.label.{region}"


def events(table: str) -> str:
    return f"mutoscope.v1.events.{table}"


def table_stream(identity: str) -> str:
    return f"mutoscope.v1.internal.stream.{identity}"


def reader(name: str) -> str:
    """A reader's address has two tokens, so that a permission can tell it from a service's."""
    return f"reader.{name}"


def jobs_bucket(region: str) -> str:
    return f"mutoscope-jobs-{region}"


def files_bucket(region: str) -> str:
    return f"mutoscope-files-{region}"


Sent = TypeVar("Sent")
Answer = TypeVar("Answer")


@dataclass(frozen=True)
class Channel(Generic[Sent, Answer]):
    """A subject between services. `to` says what its last token names."""

    name: str
    to: str
    sent: Any
    answer: Any
    purpose: str
    area: Literal["internal", "bulk"] = "internal"  # readers may use the second too
    is_traced: bool = True  # False spares a header, if the receiver begins no span

    def subject(self, address: str) -> str:
        return f"mutoscope.v1.{self.area}.{self.name}.{address}"


HELLO = Channel[internal.Hello, None](
    "hello", "region", internal.Hello, None, "Asks workers to report and to name their models."
)
MODELS = Channel[internal.ModelInfo, None](
    "models", "region", internal.ModelInfo, None, "Tells gateways of a warm model."
)
REPORT = Channel[internal.Report, None](
    "report",
    "region",
    internal.Report,
    None,
    "Claims and heartbeats, to every router.",
    is_traced=False,
)
OFFER = Channel[internal.Offer, internal.Receipt](
    "offer", "region", internal.Offer, internal.Receipt, "Offers a job to one router."
)
ASSIGN = Channel[internal.Assignment, bool](
    "assign", "process", internal.Assignment, bool, "Hands a worker an attempt. True if taken."
)
START = Channel[internal.Start, internal.JobInput | None](
    "start",
    "process",
    internal.Start,
    internal.JobInput | None,
    "The input, or null if denied.",
    is_traced=False,
)
ADVANCE = Channel[internal.Advance, None](
    "advance", "process", internal.Advance, None, "Progress, to the gateway.", is_traced=False
)
OUTCOME = Channel[internal.Outcome, bool](
    "outcome",
    "process",
    internal.Outcome,
    bool,
    "Ends an attempt. True if it counted.",
    is_traced=False,
)
SAVE = Channel[internal.Save, bool](
    "save", "process", internal.Save, bool, "A checkpoint, to the gateway. True if it is kept."
)
ADOPT = Channel[internal.Attempt, internal.Adopted](
    "adopt", "job", internal.Attempt, internal.Adopted, "Takes over a job that a worker still has."
)
PROBE = Channel[internal.Attempt, bool](
    "probe",
    "process",
    internal.Attempt,
    bool,
    "True while the process holds the attempt.",
    is_traced=False,
)
OWNS = Channel[str, bool](
    "owns", "process", str, bool, "True while a gateway works on the job of this name."
)
DROP = Channel[internal.Attempt, bool](
    "drop", "process", internal.Attempt, bool, "Lets an attempt go. Answered once it has."
)
LOAD = Channel[internal.Load, None](
    "load", "region", internal.Load, None, "To aggregators, and to the region's own processes."
)
TABLE = Channel[internal.Routes, None](
    "table", "region", internal.Routes, None, "A region's routes, to its gateways."
)
DRAIN = Channel[bool, bool](
    "drain", "process", bool, bool, "Drains a worker or a router's region, or undoes that."
)
RELOAD = Channel[None, bool](
    "reload", "process", None, bool, "Has a worker finish its job, and start afresh."
)
DIFFERS = Channel[str, bool | None](
    "differs", "process", str, bool | None, "Whether a worker's SPEC has left this version behind."
)
ROLLOUT = Channel[rollouts.Rollout, None](
    "rollout", "everywhere", rollouts.Rollout, None, "The latest word on a model's versions."
)
ROLLOUTS = Channel[None, list[rollouts.Rollout]](
    "rollouts", "everywhere", None, list[rollouts.Rollout], "Asks for that, for every model."
)
CENSUS = Channel[rollouts.Census, None](
    "census", "everywhere", rollouts.Census, None, "A region's versions, to every router."
)
VERDICT = Channel[rollouts.Verdict, None](
    "verdict", "everywhere", rollouts.Verdict, None, "How a version did with a job, in a rollout."
)
SCHEMA = Channel[str, internal.ModelInfo | None](
    "schema", "region", str, internal.ModelInfo | None, "Asks a gateway what a model takes."
)
VACANCY = Channel[internal.Vacancy, int](
    "vacancy", "region", internal.Vacancy, int, "Asks one gateway for background jobs. How many."
)
RECALL = Channel[None, None](
    "recall", "process", None, None, "Has a worker hand its background job back."
)
STOP = Channel[internal.Stop, bool](
    "stop", "everywhere", internal.Stop, bool, "Cancels a key's job. True if a gateway had it."
)
PEEK = Channel[str, public.Progress | None](
    "peek", "process", str, public.Progress | None, "The progress of the job of this name."
)
PRESENCE = Channel[fleet.Presence, None](
    "presence", "everywhere", fleet.Presence, None, "Tells gateways whom to expect at a roll call."
)
CHUNK = Channel[internal.ChunkRequest, bytes](
    "chunk", "process", internal.ChunkRequest, bytes, "The rest of a large body.", "bulk"
)
FIND = Channel[None, sequences.Endpoint](
    "find", "service", None, sequences.Endpoint, "Finds one store, or one connector.", "bulk"
)
TICKET = Channel[None, sequences.Ticket](
    "ticket", "process", None, sequences.Ticket, "Leave to use Flight for a short while.", "bulk"
)
CALL = Channel[sequences.Call, sequences.Reply](
    "call", "process", sequences.Call, sequences.Reply, "One read or join.", "bulk"
)
ALIVE = Channel[None, bool](
    "alive", "process", None, bool, "Shows that a long call is still under way.", "bulk"
)
GROWN = Channel[stream.Growth, None](
    "grown", "everywhere", stream.Growth, None, "Tells stores that a table's stream has grown."
)
READY = Channel[stream.Probe, None](
    "ready", "everywhere", stream.Probe, None, "Asks stores whether they can take a record now."
)
SYNCED = Channel[stream.Synced, None](
    "synced", "process", stream.Synced, None, "Tells a sender that its records are on disk."
)
LOOK = Channel[None, bool](
    "look", "everywhere", None, bool, "Has stores list what is new in their folders, and report."
)
STORE_REPORT = Channel[stream.StoreReport, None](
    "standing", "everywhere", stream.StoreReport, None, "How far a store has come."
)
CHECKPOINT = Channel[stream.CheckpointRequest, stream.Done](
    "borrow",
    "process",
    stream.CheckpointRequest,
    stream.Done,
    "Asks a store to share a checkpoint of a table.",
)
PIECE = Channel[stream.Piece, bytes](
    "piece", "process", stream.Piece, bytes, "Some of a shared file."
)
STAGE = Channel[stream.Stage, stream.Done](
    "stage", "process", stream.Stage, stream.Done, "Has a store copy a change's files."
)
CHANNELS: tuple[Channel[Any, Any], ...] = (
    HELLO, MODELS, REPORT, OFFER, ASSIGN, START, ADVANCE, OUTCOME, SAVE, ADOPT, PROBE, OWNS, DROP,
    LOAD, TABLE, DRAIN, RELOAD, SCHEMA, VACANCY, RECALL, STOP, PEEK, CHUNK, FIND, TICKET, CALL,
    ALIVE, GROWN, READY, SYNCED, LOOK, STORE_REPORT, CHECKPOINT, PIECE, STAGE, PRESENCE,
    DIFFERS, ROLLOUT, ROLLOUTS, CENSUS, VERDICT,
)  # fmt: skip
