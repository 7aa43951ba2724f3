"""A model's version: a digest of its weights, and of the settings that decide its videos."""

import hashlib
import json
import os
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from mutoscope.errors import MutoscopeError
from mutoscope.models.file_hash import file_hash, stamp
from mutoscope.models.interface import Model
from mutoscope.models.job import geometry_of
from mutoscope.models.reporter import sendable

DIGITS, MAX_CHARACTERS = 12, 64
THREADS = 4


@contextmanager
def versioning(model: Model) -> Iterator[None]:
    """Load the model and warm it up within this. Its files are hashed meanwhile."""
    threads = ThreadPoolExecutor(THREADS, "hash")
    hashes: dict[tuple[Path, str], Future[str]] = {}

    def hashing(path: Path) -> Future[str]:
        if (key := (path, stamp(path))) not in hashes:
            hashes[key] = threads.submit(file_hash, path)
        return hashes[key]

    try:
        with suppress(OSError):  # `load` may be what fetches them
            for path in _files(model) if model.version is None else ():
                hashing(path)
        yield
        if model.version is not None:
            model.version = sendable(model.version)[:MAX_CHARACTERS]
            return
        try:
            started = list(map(hashing, _files(model)))
            model.version = _digest(model, [each.result() for each in started])
        except OSError as error:
            raise MutoscopeError(
                f"Cannot read {error.filename}, one of the model's `weight_files`: "
                f"{error.strerror}."
            ) from error
    finally:
        threads.shutdown(wait=False, cancel_futures=True)


def weight_paths(model: Model) -> list[Path]:
    named = model.weight_files
    listed = [named] if isinstance(named, str | os.PathLike) else named
    return [Path(each).expanduser().absolute() for each in listed]


def _files(model: Model) -> Iterator[Path]:
    return (file for path in weight_paths(model) for file in files_at(path))


def files_at(path: Path) -> Iterator[Path]:
    """A folder's hidden files, such as those of git, differ between copies."""
    if not path.is_dir():
        yield path
        return
    for inner in sorted(path.iterdir()):
        if not inner.name.startswith((".", "__pycache__")):
            yield from files_at(inner)


def _digest(model: Model, hashes: list[str]) -> str:
    setup = model.setup
    loras = [(lora.scale, lora.into or "transformer") for lora in setup.loras]
    settings = [geometry_of(model), setup.defaults, setup.quick, setup.precision, loras]
    if setup.fp8 or setup.reuse_blocks:
        settings.append([setup.fp8, setup.reuse_blocks])
    facts = [model.version_facts, hashes, settings]
    plain = json.loads(msgspec.json.encode(facts), parse_float=_whole_if_possible)
    return hashlib.sha256(json.dumps(plain, sort_keys=True).encode()).hexdigest()[:DIGITS]


def _whole_if_possible(spelt: str) -> float:
    """A `guidance` of 5.0 is one of 5."""
    return int(number) if (number := float(spelt)).is_integer() else number
