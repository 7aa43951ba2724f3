"""`mutoscope animate FOLDER`."""

import asyncio
import os
from collections import Counter
from pathlib import Path

import aiohttp

from mutoscope.cli.output import harmless, print_json, printable, progress_bar, warn
from mutoscope.client import connect_blocking
from mutoscope.client.asynchronous import Options, make_request
from mutoscope.client.background import BackgroundJobs
from mutoscope.client.folder import FolderRun, Item, list_items
from mutoscope.errors import MutoscopeError
from mutoscope.stack.stack_file import StackFile


def animate_folder(
    folder: Path,
    prompt: str,
    out: Path,
    fields: Options,
    data: Path | None,
    region: str | None,
    wait: bool,
    json: bool,
) -> None:
    make_request(b"", prompt, fields)  # so that a wrong flag is named once
    items, others = list_items(folder, out, fields["format"])
    _locate(data)
    moved = _gateway_of(region, data) if region and data else None
    if others:
        warn(f"Passed over {others:,} files that are not named as pictures.")

    async def run() -> None:
        async with aiohttp.ClientSession() as session:
            jobs = BackgroundJobs(session, lambda: _locate(data, moved))
            await FolderRun(jobs, out, prompt, fields, on_change).run(items, wait)

    def on_change(item: Item) -> None:
        sent.add(item.picture)
        if not item.is_open:
            ended.add(item.picture)
        show(f"{len(sent):,} sent, {len(ended):,} done, of {len(items):,}", len(ended) / len(items))

    sent: set[Path] = set()
    ended: set[Path] = set()
    try:
        with progress_bar() as show:
            asyncio.run(run())
    except KeyboardInterrupt:
        raise MutoscopeError("Stopped. The jobs go on: run this again to resume.") from None
    _report(items, out, json)


def _gateway_of(region: str, data: Path) -> str:
    with connect_blocking(StackFile.read(data).nats_url) as client:
        for process in client.status():
            if (process.service, process.region) == ("gateway", region) and process.http_url:
                return process.http_url
    raise MutoscopeError(f"No gateway answers in the region {region}.")


def _locate(data: Path | None, other_url: str | None = None) -> tuple[str, str]:
    url, key = os.environ.get("MUTOSCOPE_HTTP_URL"), os.environ.get("MUTOSCOPE_API_KEY")
    if data:
        stack = StackFile.read(data)
        return other_url or stack.http_url, key or stack.api_key
    if not (url and key):
        raise MutoscopeError("Pass --data DIR, or set MUTOSCOPE_HTTP_URL and MUTOSCOPE_API_KEY.")
    return url, key


def _report(items: list[Item], out: Path, json: bool) -> None:
    for text, times in Counter(each for item in items for each in item.warnings).items():
        warn(f"{harmless(text)} ({times:,} of the jobs)")
    failed = [item for item in items if item.error]
    for item in failed:
        warn(harmless(f"{printable(item.picture)}: {item.error and item.error.message}"))
    saved, left = sum(i.status == "succeeded" for i in items), sum(i.is_open for i in items)
    if json:
        jobs = [
            {"image": printable(i.picture), "path": printable(i.video), "job_id": i.job_id}
            | {"status": i.status, "error": i.error, "warnings": i.warnings}
            for i in items
        ]
        print_json({"succeeded": saved, "failed": len(failed), "unfinished": left, "jobs": jobs})
    else:
        rest = f" {left:,} jobs go on: run this again to fetch them." if left else ""
        print(f"{printable(out)} has {saved:,} of {len(items):,} videos.{rest}")
    if failed:
        raise MutoscopeError(
            f"{len(failed):,} of the jobs failed. Running this again retries them."
        )
