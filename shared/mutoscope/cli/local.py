"""`mutoscope animate --local`: a worker's job, in this process."""

import secrets
import threading

from mutoscope.bus.tracing import start_logging, tracer
from mutoscope.cli.output import Show
from mutoscope.client import Animation
from mutoscope.errors import JobError
from mutoscope.media.picture import check_header, check_pixels
from mutoscope.models.diffusers.model import DiffusersModel
from mutoscope.models.job import model_failure, run_job
from mutoscope.models.params import read_params
from mutoscope.models.reporter import Reporter
from mutoscope.models.spec import find_model
from mutoscope.models.version import versioning
from mutoscope.protocol.internal import JobInput
from mutoscope.protocol.public import AnimateRequest
from mutoscope.protocol.setup import Setup


def animate_locally(
    request: AnimateRequest, spec: str, device: str | None, setup: Setup, show: Show
) -> Animation:
    start_logging("local")
    seed = secrets.randbits(31) if request.seed is None else request.seed
    job = JobInput.of(request, request.job_id or "", request.image or b"", seed)
    model = find_model(spec, setup)
    # Bad input should not have to wait for the model to load.
    read_params(model, job.params, (2, 2))
    check_pixels(job.image)
    if isinstance(model, DiffusersModel):
        model.only_job = (check_header(job.image), job.asked)
    with versioning(model):
        show("load", None)
        model.load(device)
        show("warm up", None)
        model.warm_up()

    reporter = Reporter(show)
    deadline = threading.Timer(request.timeout_s, reporter.cancelled.set)
    deadline.start()
    try:
        with tracer.start_as_current_span("animate"):
            output = run_job(model, job, reporter)
    except (Exception, SystemExit) as error:
        if reporter.cancelled.is_set():
            raise JobError.timed_out(request.timeout_s) from error
        raise model_failure(error) from error
    finally:
        deadline.cancel()
    timings = {"wait_s": 0.0, **output.timings, "total_s": output.timings["work_s"]}
    return Animation(
        video=output.video,
        job_id=job.job_id,
        region="local",
        worker="local",
        format=job.format,
        seed=seed,
        warnings=output.warnings,
        timings={name: round(seconds, 6) for name, seconds in timings.items()},
        model=request.model or spec,
        model_version=model.version,
        quality="best",
        width=output.width,
        height=output.height,
        frames=output.frames,
        fps=output.fps,
    )
