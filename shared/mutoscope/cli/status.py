"""`mutoscope status`."""

from mutoscope.cli import options
from mutoscope.cli.output import print_json, print_table
from mutoscope.client import connect_blocking


def status(data: options.Data = None, json: options.Json = False) -> None:
    """Show every process on the bus, and the load on each model."""
    with connect_blocking(options.nats_url(data)) as client:
        processes = client.status()
    if json:
        print_json({"processes": processes})
        return
    if processes:
        print_table(
            ["region", "process", "pid", "state", "jobs", "models"],
            [[p.region, p.id, p.pid, p.state, p.jobs, ", ".join(p.models)] for p in processes],
        )
    loads: list[list[object]] = [
        [p.region, m.model, m.idle, m.busy, m.waiting, f"{m.job_s:.2f} s", f"{m.max_wait_s:.2f} s"]
        for p in processes
        for m in p.load
    ]
    if loads:
        print()
        print_table(["region", "model", "idle", "busy", "waiting", "job time", "max wait"], loads)
    for service in sorted({"gateway", "router", "worker"} - {p.service for p in processes}):
        print(f"No {service} is running. Start one with `mutoscope run {service}`.")
