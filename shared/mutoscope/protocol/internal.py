"""What services say to one another, as MessagePack.

Unknown fields are ignored, so a fleet can be upgraded a process at a time. Times are always
spans, never instants, as two machines' clocks need not agree.
"""

from typing import Any

from msgspec import Struct

from mutoscope.protocol.public import AnimateRequest, Problem, VideoFormat


class Attempt(Struct, frozen=True):
    """One try at placing a job. `job` is the gateway's own name for it, never the caller's."""

    gateway: str
    job: str
    number: int


class Hello(Struct):
    """A router or a gateway has arrived, and workers should speak up again."""


class ModelInfo(Struct):
    """A model that a worker has warm, and the JSON Schema of its parameters."""

    name: str
    params_schema: dict[str, Any]


class Report(Struct):
    """A worker's heartbeat. With a `token` it is a claim, good for one job."""

    worker: str
    model: str
    token: str | None
    expected_s: float
    busy_s: float = 0.0
    last_job_s: float | None = None


class Offer(Struct):
    """A job in search of a worker. `rerun` says that a worker was lost while running it."""

    attempt: Attempt
    model: str
    waited_s: float = 0.0
    rerun: bool = False


class Receipt(Struct):
    """Which router took an offer, or why it refused at once."""

    router: str
    refusal: Problem | None = None


class Assignment(Struct):
    """A router spends a worker's claim on an attempt."""

    attempt: Attempt
    token: str


class Start(Struct):
    """A worker asks the gateway for leave to run an attempt."""

    attempt: Attempt
    worker: str


class JobInput(Struct):
    """All that a worker needs. Getting it is the grant."""

    job_id: str
    image: bytes
    prompt: str
    seed: int
    size: int
    frames: int
    format: VideoFormat
    params: dict[str, Any]

    @classmethod
    def of(cls, request: AnimateRequest, job_id: str, image: bytes, seed: int) -> "JobInput":
        shape = (request.size, request.frames, request.format)
        return cls(job_id, image, request.prompt, seed, *shape, request.params)


class Advance(Struct):
    """Progress on an attempt."""

    attempt: Attempt
    stage: str
    fraction: float


class JobOutput(Struct):
    """What a model made of a job."""

    video: bytes
    warnings: list[str]
    timings: dict[str, float]


class Outcome(Struct):
    """The end of an attempt: its output or problem from a worker, or a router's late refusal."""

    attempt: Attempt
    sender: str
    output: JobOutput | None = None
    problem: Problem | None = None


class ChunkRequest(Struct):
    """Asks for the next part of a body that was too big for one message."""

    key: str
    offset: int
