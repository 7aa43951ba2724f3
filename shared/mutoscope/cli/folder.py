"""`mutoscope animate FOLDER`."""

import asyncio
import os
import time
from collections import Counter
from pathlib import Path

import aiohttp

from mutoscope.cli.output import harmless, print_json, printable, progress_bar, warn, with_time_left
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
    if region and not data:
        warn(f"The jobs go to the region of MUTOSCOPE_HTTP_URL, whether or not that is {region}.")
    if others:
        warn(f"Passed over {others:,} files that are not named as pictures.")

    async def run() -> None:
        async with aiohttp.ClientSession() as session:
            jobs = BackgroundJobs(session, lambda: _locate(data, moved))
            await FolderRun(jobs, out, prompt, fields, on_change).run(items, wait)

    def on_change(item: Item) -> None:
        if not item.is_open:
            ended.add(item.picture)
            if item.picture in sent and item.status == "succeeded":
                made_s.append(time.monotonic() - started_s)
        sent.add(item.picture)
        counts = f"{len(sent):,} sent, {len(ended):,} done, of {len(items):,}"
        remaining_s = _remaining_s(made_s, len(items) - len(ended), time.monotonic() - started_s)
        show(with_time_left(counts, remaining_s), len(ended) / len(items))

    sent: set[Path] = set()
    ended: set[Path] = set()
    made_s: list[float] = []  # when each video came, but for those that were ready at the start
    started_s = time.monotonic()
    try:
        with progress_bar() as show:
            asyncio.run(run())
    except KeyboardInterrupt:
        raise MutoscopeError("Stopped. The jobs go on: run this again to resume.") from None
    _report(items, out, json)


def _remaining_s(made_s: list[float], left: int, now_s: float) -> float | None:
    """At the pace so far. It is unknown before the first video, and once the last is overdue."""
    if not made_s:
        return None
    remaining_s = made_s[-1] * (1 + left / len(made_s)) - now_s
    return remaining_s if remaining_s > 0 else None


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
        return stack.verifiable(other_url or stack.http_url), key or stack.api_key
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
            | {"quality": i.quality, "model_version": i.model_version}
            for i in items
        ]
        print_json({"succeeded": saved, "failed": len(failed), "unfinished": left, "jobs": jobs})
    else:
        rest = f" {left:,} jobs go on: run this again to fetch them." if left else ""
        quick = sum(item.quality == "quick" for item in items)
        tiers = f" ({quick:,} quick)" if quick else ""
        print(f"{printable(out)} has {saved:,} of {len(items):,} videos{tiers}.{rest}")
    if failed:
        raise MutoscopeError(
            f"{len(failed):,} of the jobs failed. Running this again retries them."
        )
