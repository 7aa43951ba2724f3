"""Animates every picture in a folder, as background jobs, and can be run again to resume.

A job's id comes from its picture and its request, so sending one again finds the first. The
output folder has a journal of the videos that were saved, with a line of JSON for each:

    {"format": 1, "video": its path in that folder, as hex, "job": the id of its first try,
     "quality": its tier, "model_version": what made it}
"""

import asyncio
import hashlib
import os
from collections import Counter, deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path

import msgspec

from mutoscope.client.asynchronous import Options, make_request
from mutoscope.client.background import BackgroundJobs
from mutoscope.errors import JobError, MutoscopeError
from mutoscope.protocol.jobs import JobRecord
from mutoscope.protocol.public import AnimateRequest, Problem, Quality

JOURNAL = ".mutoscope.jsonl"
POLL_S = 0.5
SUFFIXES = frozenset(
    f".{name}"
    for name in [
        "jpg",
        "jpeg",
        "jpe",
        "jfif",
        "mpo",
        "png",
        "webp",
        "heic",
        "heif",
        "avif",
        "gif",
        "bmp",
        "tif",
        "tiff",
    ]
)


class _Saved(msgspec.Struct):
    format: int
    video: str
    job: str
    quality: Quality | None = None
    model_version: str | None = None


@dataclass
class Item:
    picture: Path
    video: Path
    first_id: str = ""
    job_id: str | None = None
    status: str = "waiting"
    error: Problem | None = None
    warnings: list[str] = field(default_factory=list)
    quality: Quality | None = None
    model_version: str | None = None

    @property
    def is_open(self) -> bool:
        return self.status in ("waiting", "running")


def list_items(folder: Path, out: Path, format: str) -> tuple[list[Item], int]:
    """Subfolders too, but nothing hidden. Also counts the files that are not named as pictures."""
    if out.resolve() == folder.resolve() or (out.exists() and not out.is_dir()):
        raise MutoscopeError(f"For a folder of photos, -o is another folder, and {out} is not.")
    found = [path.relative_to(folder) for path in folder.rglob("*") if path.is_file()]
    found = [path for path in found if not any(part.startswith(".") for part in path.parts)]
    if (inside := out.resolve()).is_relative_to(folder.resolve()):
        found = [p for p in found if not p.is_relative_to(inside.relative_to(folder.resolve()))]
    pictures = sorted(path for path in found if path.suffix.lower() in SUFFIXES)
    if not pictures:
        raise MutoscopeError(f"There is no picture in {folder}.")
    # cat.jpg and cat.png keep their extensions, and so does a cat.jpg.png beside them.
    names = Counter(str(n).casefold() for path in pictures for n in (path, path.with_suffix("")))
    items = []
    for path in pictures:
        name = path if names[str(path.with_suffix("")).casefold()] > 1 else path.with_suffix("")
        items.append(Item(folder / path, out / f"{name}.{format}"))
    return items, len(found) - len(pictures)


class FolderRun:
    """A job that failed in an earlier run gets another try."""

    def __init__(
        self,
        jobs: BackgroundJobs,
        out: Path,
        prompt: str,
        options: Options,
        show: Callable[[Item], None],
    ) -> None:
        self._jobs, self._out, self._show = jobs, out, show
        self._prompt, self._options = prompt, options
        self._saved: dict[str, _Saved] = {}
        out.mkdir(parents=True, exist_ok=True)
        with (out / JOURNAL).open("a+b") as journal:
            journal.seek(0)
            for line in journal:
                with suppress(msgspec.DecodeError):  # a line that was cut short
                    saved = msgspec.json.decode(line, type=_Saved)
                    self._saved[saved.video] = saved

    async def run(self, items: list[Item], wait: bool) -> None:
        for item in items:
            try:
                await self._send(item)
            except JobError as error:
                item.status, item.error = "failed", Problem.of(error)
            self._show(item)
        left = deque(item for item in items if item.is_open)
        while wait and left:
            await asyncio.sleep(POLL_S)
            # Jobs start in the order of their sending, so those behind a waiting one wait too.
            running: list[Item] = []
            while left and (not running or running[-1].status == "running"):
                item = left.popleft()
                if not await self._take(item, await self._jobs.find(item.job_id or "")):
                    raise MutoscopeError(f"The job for {item.picture} is gone. Run this again.")
                running += [item] if item.is_open else []
                self._show(item)
            left.extendleft(reversed(running))

    async def _send(self, item: Item) -> None:
        request = make_request(item.picture, self._prompt, self._options)
        item.first_id = _id_of(request, item.picture.name)
        saved = self._saved.get(self._name(item))
        if saved and saved.job == item.first_id and item.video.exists():
            item.status = "succeeded"
            item.quality, item.model_version = saved.quality, saved.model_version
            return
        for number in count():
            item.job_id = request.job_id = item.first_id + (f"-{number}" if number else "")
            record = await self._jobs.find(item.job_id)
            if record is None:
                await self._take(item, await self._jobs.add(request))
                return
            if not record.error and await self._take(item, record):
                return

    async def _take(self, item: Item, record: JobRecord | None) -> bool:
        """False if the job, or its video, is no longer kept."""
        if record and record.status == "succeeded":
            if (video := await self._jobs.video(record.job_id)) is None:
                return False
            item.quality, item.model_version = record.quality, record.model_version
            self._save(item, video)
        if record:
            item.status, item.error, item.warnings = record.status, record.error, record.warnings
        return record is not None

    def _save(self, item: Item, video: bytes) -> None:
        item.video.parent.mkdir(parents=True, exist_ok=True)
        (draft := item.video.with_name(f".{item.first_id}.part")).write_bytes(video)
        draft.replace(item.video)
        saved = _Saved(1, self._name(item), item.first_id, item.quality, item.model_version)
        with (self._out / JOURNAL).open("ab") as journal:
            journal.write(b"\n" + msgspec.json.encode(saved))

    def _name(self, item: Item) -> str:
        return os.fsencode(item.video.relative_to(self._out)).hex()


def _id_of(request: AnimateRequest, name: str) -> str:
    facts = msgspec.json.encode(request.identity, order="sorted")
    return hashlib.sha256(facts + os.fsencode(name) + (request.image or b"")).hexdigest()[:24]
