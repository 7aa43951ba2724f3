"""The worker: holds one model and one job, and claims the next only when it is idle."""

from mutoscope_worker.worker import Worker

serve = Worker.run
