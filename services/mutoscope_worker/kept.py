"""The versions that a machine has served, kept so that a worker can go back to one.

    versions/blobs/HASH                     a copy of a file of weights
    versions/MODEL/VERSION/kept             its Recipe, as MessagePack
    versions/MODEL/VERSION/N/NAME           links to copies, laid out as the originals were
    versions/MODEL/tried/STAMP              the withdrawal in force when a source was last loaded

MODEL and VERSION are hashes of those names. Hugging Face's files never change, so they are linked
to where they lie. So is a file for which there is no room, and it is then good until it is written.
"""

import fcntl
import hashlib
import logging
import os
import shutil
import sys
from collections.abc import Collection, Iterator
from contextlib import suppress
from importlib.abc import MetaPathFinder
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import spec_from_file_location
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from mutoscope.diffusion.cache import cache_folder
from mutoscope.durability import make_durable
from mutoscope.models.file_hash import file_hash, is_hub_blob, stamp
from mutoscope.models.interface import Model
from mutoscope.models.own_class import Code
from mutoscope.models.spec import find_model
from mutoscope.models.version import files_at, weight_paths
from mutoscope.protocol.setup import Setup
from mutoscope_worker.source import DIFFUSERS, Source

log = logging.getLogger(__name__)

KEPT_VERSIONS, KEPT_STAMPS = 3, 16
RECORD = "kept"
UNUSABLE = (OSError, RuntimeError, msgspec.DecodeError)  # a user with no home has no cache


class Recipe(Struct):
    """How to load a version. A class of the user's has its `modules`.

    Such a class is led to the `copies` of its weights by its `weight_files`, or by the `variables`
    that named them, and `roots` are its original files. `stamps` are of the sources that gave this
    version. If it `is_whole`, an unchanged source is sure to give it again.
    """

    spec: str
    setup: Setup
    modules: Code = {}
    variables: dict[str, str] = {}
    copies: list[str] = []
    roots: list[str] = []
    stamps: list[str] = []
    is_whole: bool = True
    targets: dict[str, tuple[int, int]] = {}  # the size and the time of what each link leads to


class _KeptCode(MetaPathFinder):
    """Modules stay at their own paths, so that they still find what lies beside them."""

    def __init__(self, modules: Code) -> None:
        self._modules = modules

    def find_spec(self, name: str, *_: Any, **__: Any) -> ModuleSpec | None:
        if name not in self._modules:
            return None
        own_path, source = self._modules[name]

        class Loader(SourceFileLoader):
            def get_data(self, path: str) -> bytes:
                return source if path == own_path else super().get_data(path)

            def path_stats(self, path: str) -> dict[str, Any]:
                raise OSError  # which has Python leave the file's bytecode alone

        return spec_from_file_location(name, own_path, loader=Loader(name, own_path))


class _Copies(list[str | Path]):
    """Stands in for a class's `weight_files`, and notes whether the class looks at it."""

    is_read = False

    def __getitem__(self, index: Any) -> Any:
        self.is_read = True
        return super().__getitem__(index)

    def __iter__(self) -> Iterator[str | Path]:
        self.is_read = True
        return super().__iter__()


def model_of(kept: Recipe) -> Model:
    if kept.modules:
        sys.meta_path.insert(0, _KeptCode(kept.modules))
    os.environ.update(kept.variables)
    model = find_model(kept.spec, kept.setup, kept.modules)
    if kept.copies:
        _lead_to(model, list(map(Path, kept.copies)))
    return model


def _lead_to(model: Model, places: list[Path]) -> None:
    """A class that finds its weights in its own way must not pass for the version that was kept."""
    load, own = model.load, model.weight_files

    def load_copies(device: str | None) -> None:
        copies = _Copies()
        if isinstance(own, list | tuple) and len(own) == len(places):
            copies += (to if isinstance(own[n], Path) else str(to) for n, to in enumerate(places))
            model.weight_files = copies
        load(device)
        if model.weight_files is copies and not copies.is_read:
            model.weight_files = own
        if (paths := weight_paths(model)) != places and _hashes(paths) != _hashes(places):
            model.version = None
            log.warning(
                "The class did not load its old weights. Put them back from %s.",
                ", ".join(map(str, places)),
            )

    model.load = load_copies  # type: ignore[method-assign]


def _hashes(roots: list[Path]) -> list[str]:
    return [file_hash(file) for root in roots for file in files_at(root) if file.exists()]


class KeptVersions:
    """One model's. Where the cache cannot be used, nothing is kept and nothing is found."""

    def __init__(self, name: str, source: Source) -> None:
        self._name, self._source = name, source
        self._environment = dict(os.environ)  # before any variable is pointed at a copy

    @property
    def _folder(self) -> Path:
        """It is private, as the user's weights and code may be."""
        (versions := cache_folder() / "versions").mkdir(0o700, parents=True, exist_ok=True)
        return versions / _hashed(self._name)

    def find(self, version: str | None) -> Recipe | None:
        if kept := self._read(version):
            flags = self._source.flags
            kept.setup = replace(kept.setup, ranks=flags.ranks, parallel=flags.parallel)
            with suppress(OSError):
                if all(_size_and_time(Path(link)) == was for link, was in kept.targets.items()):
                    return kept
        return None

    def stamp(self, version: str | None) -> str:
        """The source's. This version shows which files a class of the user's reads."""
        return self._stamp(kept) if (kept := self._read(version)) else self._source.stamp()

    def differs(self, version: str | None) -> bool | None:
        """Whether the source has changed since it gave this version. None: only a load can tell."""
        if not (kept := self._read(version)):
            return None
        if self._stamp(kept) not in kept.stamps:
            return True
        # A pod's code and variables never change, and its files are changed by replacing it.
        return False if kept.is_whole or "KUBERNETES_SERVICE_HOST" in os.environ else None

    def tried_under(self, source_stamp: str) -> str | None:
        with suppress(*UNUSABLE):
            return (self._folder / "tried" / source_stamp).read_text()
        return None

    def note_try(self, source_stamp: str, withdrawal: str) -> None:
        with suppress(*UNUSABLE):
            _write(self._folder / "tried" / source_stamp, withdrawal.encode())

    def keep(self, kept: Recipe, model: Model, source_stamp: str, needed: Collection[str]) -> None:
        """For a model that is warm, from the source of that stamp. Prunes all but the `needed`."""
        try:
            self._folder.mkdir(exist_ok=True)
            with (self._folder.parent / "lock").open("a") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)  # the machine's other workers wait for the first
                self._keep(kept, model, source_stamp)
                self._prune(needed)
        except UNUSABLE as error:
            log.warning("Cannot keep this version, so an undo cannot bring it back: %s", error)

    def _keep(self, kept: Recipe, model: Model, source_stamp: str) -> None:
        folder = self._folder / _hashed(model.version or "")
        links = dict(_lay_out(kept, model, folder))
        blobs = self._folder.parent / "blobs"
        local = (file for file in links.values() if not is_hub_blob(file.resolve()))
        copies = {file: blobs / file_hash(file) for file in local}
        needed_bytes = sum(file.stat().st_size for file, to in copies.items() if not to.exists())
        if needed_bytes > shutil.disk_usage(self._folder).free / 2:
            log.warning("%s has no room for a copy of the weights. Do not overwrite them.", blobs)
            copies = {file: to for file, to in copies.items() if to.exists()}
        # Links come first, as they already outlast a moved link while the copies are being made.
        before = self._read(model.version)
        own_stamp = self._stamp(kept) if kept.roots else source_stamp
        kept.stamps = list(dict.fromkeys([own_stamp, *(before.stamps if before else ())]))
        del kept.stamps[KEPT_STAMPS:]
        _record(kept, folder, links, copies)
        stamps = {file: stamp(file) for file in copies}
        for file, to in copies.items():
            if not to.exists():
                blobs.mkdir(exist_ok=True)
                shutil.copyfile(file, partial := to.with_suffix(".partial"))
                if stamp(file) != stamps[file]:
                    raise OSError(f"{file} has changed since it was loaded")
                make_durable(partial)
                partial.replace(to)
        _record(kept, folder, links, copies)

    def _prune(self, needed: Collection[str]) -> None:
        records = sorted(self._folder.glob(f"*/{RECORD}"), key=lambda path: -path.stat().st_mtime)
        for record in records[KEPT_VERSIONS:]:
            if record.parent.name not in map(_hashed, needed):
                shutil.rmtree(record.parent)
        versions = self._folder.parent
        linked = {path.readlink().name for path in versions.rglob("*") if path.is_symlink()}
        for blob in versions.glob("blobs/*"):
            if blob.name not in linked:
                blob.unlink()

    def _stamp(self, kept: Recipe) -> str:
        named = filter(None, map(self._environment.get, kept.variables))
        return self._source.stamp([*kept.roots, *named])

    def _read(self, version: str | None) -> Recipe | None:
        with suppress(*UNUSABLE):
            record = self._folder / _hashed(version or "") / RECORD
            return msgspec.msgpack.decode(record.read_bytes(), type=Recipe)
        return None


def _lay_out(kept: Recipe, model: Model, folder: Path) -> Iterator[tuple[Path, Path]]:
    """Each link and its file. Points `kept` at the links."""
    files = weight_paths(model)
    if kept.modules:
        kept.is_whole = False
        kept.roots = [*(path for path, _ in kept.modules.values()), *map(str, files)]
        kept.copies = [str(folder / str(n) / root.name) for n, root in enumerate(files)]
        for root, copy in zip(files, kept.copies, strict=True):
            kept.variables |= {n: copy for n, value in os.environ.items() if _names(value, root)}
            found = filter(Path.exists, files_at(root))
            yield from ((copy / file.relative_to(root), file) for file in found)
    elif files and kept.spec != "builtin":
        loras = kept.setup.loras
        files, lora_files = files[: len(files) - len(loras)], files[len(files) - len(loras) :]
        places = [folder / str(n) / file.name for n, file in enumerate(lora_files, 1)]
        yield from zip(places, lora_files, strict=True)
        moved = (lora._replace(path=str(to)) for lora, to in zip(loras, places, strict=True))
        kept.setup = replace(kept.setup, loras=tuple(moved))
        # Some checkpoints are told apart by their names alone, so the folder keeps those.
        root, given = files[0].parent, Path(kept.spec.removeprefix(DIFFUSERS))
        real = root.parents[1] if root.parent.name == "snapshots" else root
        place = folder / "0" / f"{given.name[:100]} {real.name[:100]}"
        for file in {*files, *root.glob("*.json"), *root.glob("[!.]*/*.json")}:
            yield place / file.relative_to(root), file
        kept.spec = f"{DIFFUSERS}{place}" if kept.spec.startswith(DIFFUSERS) else str(place)
        kept.is_whole = given.exists()


def _record(kept: Recipe, folder: Path, links: dict[Path, Path], copies: dict[Path, Path]) -> None:
    for link, file in links.items():
        link.parent.mkdir(parents=True, exist_ok=True)
        (fresh := link.with_name(f".{link.name}")).unlink(missing_ok=True)
        fresh.symlink_to(to if (to := copies.get(file)) and to.exists() else file.resolve())
        fresh.replace(link)
    kept.targets = {str(link): _size_and_time(link) for link in links}
    _write(folder / RECORD, msgspec.msgpack.encode(kept))


def _write(path: Path, data: bytes) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    (fresh := path.with_name(f".{os.urandom(8).hex()}")).write_bytes(data)
    fresh.replace(path)


def _names(value: str, path: Path) -> bool:
    return bool(value) and os.path.realpath(os.path.expanduser(value)) == os.path.realpath(path)  # noqa: PTH111


def _size_and_time(path: Path) -> tuple[int, int]:
    return (found := path.stat()).st_size, found.st_mtime_ns


def _hashed(name: str) -> str:
    return hashlib.sha256(name.encode(errors="replace")).hexdigest()[:16]
