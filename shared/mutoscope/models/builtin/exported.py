"""`student.pt2`, the student as a frozen graph, and `student.json`, which says what it fits."""

import fcntl
import hashlib
import logging
import shutil
from pathlib import Path

import msgspec
import torch

from mutoscope.diffusion import frozen
from mutoscope.diffusion.acceleration import cache_folder, hardware
from mutoscope.errors import MutoscopeError
from mutoscope.models.builtin.sampling import example_inputs
from mutoscope.models.builtin.unet import MotionUNet
from mutoscope.models.builtin.weights import load_weights, weights_path
from mutoscope.protocol.setup import Backend

log = logging.getLogger(__name__)

GRAPH, FACTS = "student.pt2", "student.json"


def export_student(folder: Path, out: Path, device: torch.device) -> None:
    """`out` becomes a whole folder of weights."""
    student = load_weights(MotionUNet(), folder, "student").to(device)
    out.mkdir(parents=True, exist_ok=True)
    if not out.samefile(folder):
        for path in folder.glob("*.safetensors"):
            if (copy := out / path.name).exists() and copy.read_bytes() != path.read_bytes():
                raise MutoscopeError(f"{copy} would be overwritten. Choose another folder.")
            shutil.copyfile(path, copy)
    (out / FACTS).unlink(missing_ok=True)
    frozen.export(student, example_inputs(device), out / GRAPH)
    (out / FACTS).write_bytes(_facts(out, device))


def find_graph(folder: Path, device: torch.device, backend: Backend) -> Path | None:
    """The folder's own graph or else, for the backend `export`, one that is kept in the cache."""
    if backend == "inductor":
        return None
    if _fits(folder, device):
        return folder / GRAPH
    if (folder / FACTS).exists():
        log.warning("%s is for other weights, hardware or torch. Export it again.", folder / GRAPH)
    if backend != "export":
        return None
    identity = weights_path(folder, "student").read_bytes() + hardware(device).encode()
    cached = cache_folder() / "exported" / hashlib.sha256(identity).hexdigest()[:16]
    cached.mkdir(parents=True, exist_ok=True)
    with (cached / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # the other workers wait for the first
        if not _fits(cached, device):
            log.info("Exporting the model: about a minute, once. --no-compile skips it.")
            export_student(folder, cached, device)
    return cached / GRAPH


def _fits(folder: Path, device: torch.device) -> bool:
    """The graph is machine code, which could crash another processor or another torch."""
    return (folder / FACTS).exists() and (folder / FACTS).read_bytes() == _facts(folder, device)


def _facts(folder: Path, device: torch.device) -> bytes:
    files = {path.name: path for path in (weights_path(folder, "student"), folder / GRAPH)}
    hashes = {name: hashlib.sha256(path.read_bytes()).hexdigest() for name, path in files.items()}
    return msgspec.json.encode({"format": 1, "hardware": hardware(device), "sha256": hashes})
