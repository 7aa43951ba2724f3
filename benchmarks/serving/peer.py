"""LitServe around the very function that our worker runs. It is started by the peers' Python."""

import base64
import os
import site
import sys
from pathlib import Path

import litserve
from fastapi import Response

site.addsitedir(os.environ["OUR_PACKAGES"])  # after LitServe's own, which take precedence

import msgspec

from mutoscope.bus.tracing import start_tracing
from mutoscope.models.job import run_job
from mutoscope.models.reporter import Reporter
from mutoscope.models.sleep import SleepModel
from mutoscope.protocol.internal import JobInput, JobOutput
from mutoscope.protocol.public import AnimateRequest


class Animate(litserve.LitAPI):
    def __init__(self, seconds: float, pids: Path) -> None:
        super().__init__(api_path="/v1/animations")
        self.seconds, self.pids = seconds, pids

    def setup(self, device: str) -> None:
        start_tracing("peer")  # so that the job's spans cost what they do in our worker
        self.model = SleepModel(self.seconds)
        (self.pids / str(os.getpid())).touch()

    def decode_request(self, request) -> JobInput:  # with a type, FastAPI would validate it
        asked = msgspec.convert(request, AnimateRequest)
        return JobInput.of(asked, "job", asked.image or b"", 0)

    def predict(self, job: JobInput) -> JobOutput:
        return run_job(self.model, job, Reporter())

    def encode_response(self, output: JobOutput) -> Response:
        reply = {"video": base64.b64encode(output.video).decode(), "timings": output.timings}
        return Response(msgspec.json.encode(reply), media_type="application/json")


def main(port: str, pids: str, workers: str, seconds: str, wait_s: str, api_servers: str) -> None:
    server = litserve.LitServer(
        Animate(float(seconds), Path(pids)),
        accelerator="cpu",
        workers_per_device=int(workers),
        timeout=float(wait_s),
        restart_workers=True,
    )
    server.app.user_middleware.clear()  # gzip
    server.run("127.0.0.1", port, int(api_servers), "critical", generate_client_file=False)


if __name__ == "__main__":
    main(*sys.argv[1:])
