"""The gateway's routes."""

from pathlib import Path

from aiohttp import web

from mutoscope.bus.service import Service
from mutoscope.protocol.http import ANIMATIONS
from mutoscope.protocol.openapi import openapi
from mutoscope_gateway.events_api import EventsApi
from mutoscope_gateway.jobs import Jobs
from mutoscope_gateway.ledger import Ledger
from mutoscope_gateway.web.animate_api import AnimateApi
from mutoscope_gateway.web.callers import Callers
from mutoscope_gateway.web.fleet_api import FleetApi
from mutoscope_gateway.web.jobs_api import JobsApi
from mutoscope_gateway.web.responses import as_json, errors_as_json

CONSOLE = Path(__file__).with_name("console")
CONSOLE_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' blob:; media-src blob:; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
    "Cache-Control": "no-cache",
    "X-Content-Type-Options": "nosniff",
}


def add_routes(
    service: Service, jobs: Jobs, ledger: Ledger | None, callers: Callers, events_api: EventsApi
) -> None:
    jobs_api, fleet_api = JobsApi(jobs, ledger, callers), FleetApi(service, callers)
    animate_api = AnimateApi(service, jobs, ledger, callers)
    job = ANIMATIONS + "/{job_id:[^/]+}"
    service.app.middlewares.append(errors_as_json)
    service.app.add_routes(
        [
            web.post(ANIMATIONS, animate_api.post),
            web.get("/v1/models", animate_api.models),
            web.get(ANIMATIONS, jobs_api.search),
            web.get(job, jobs_api.get),
            web.delete(job, jobs_api.cancel),
            web.get(f"{job}/video", jobs_api.video),
            web.post(f"{job}/labels", events_api.post_labels),
            web.post("/v1/tables/{table}/events", events_api.post_events),
            web.get("/v1/caller", callers.describe),
            web.get("/v1/fleet", fleet_api.fleet),
            web.get("/v1/tables", fleet_api.tables),
            web.get("/v1/tables/{table}/events", fleet_api.timeline),
            web.get("/openapi.json", _openapi),
            _file("/", CONSOLE / "index.html"),
            *(_file(f"/console/{path.name}", path) for path in CONSOLE.iterdir()),
        ]
    )


async def _openapi(_: web.Request) -> web.Response:
    return as_json(openapi())


def _file(route: str, path: Path) -> web.RouteDef:
    async def send(_: web.Request) -> web.FileResponse:
        return web.FileResponse(path, headers=CONSOLE_HEADERS)

    return web.get(route, send)
