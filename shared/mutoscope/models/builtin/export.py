"""`student.pt2`, the student as a frozen graph, and `student.json`, which says what it fits."""

import fcntl
import hashlib
import inspect
import logging
import shutil
from pathlib import Path

import msgspec
import torch

from mutoscope.diffusion import attention, frozen_graph
from mutoscope.diffusion.acceleration import hardware
from mutoscope.diffusion.cache import cache_folder
from mutoscope.errors import MutoscopeError
from mutoscope.models.builtin import unet
from mutoscope.models.builtin.sampling import example_inputs
from mutoscope.models.builtin.unet import MotionUNet
from mutoscope.models.builtin.weights import load_weights, weights_path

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
    frozen_graph.export(student, example_inputs(device), out / GRAPH)
    (out / FACTS).write_bytes(_facts(out, device))


def own_graph(folder: Path, device: torch.device) -> Path | None:
    if _fits(folder, device):
        return folder / GRAPH
    if (folder / FACTS).exists():
        log.warning("%s is for other weights, hardware or torch. Export it again.", folder / GRAPH)
    return None


def cached_graph(folder: Path, device: torch.device) -> Path | None:
    """Exports the folder's student, once for each machine. None if that cannot be done here."""
    code = "".join(map(inspect.getsource, (unet, attention))) + hardware(device)
    identity = hashlib.sha256(weights_path(folder, "student").read_bytes() + code.encode())
    (cached := cache_folder() / "exported" / identity.hexdigest()[:16]).mkdir(0o700, True, True)
    with (cached / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # the other workers wait for the first
        try:
            if not _fits(cached, device):
                log.info("Compiling the model: about a minute, once. --no-compile skips it.")
                export_student(folder, cached, device)
        except (MutoscopeError, RuntimeError) as error:  # such as no Python headers
            log.warning("The model could not be exported: %.300s", error)
            return None
    return cached / GRAPH


def _fits(folder: Path, device: torch.device) -> bool:
    """The graph is machine code, which could crash another processor or another torch."""
    return (folder / FACTS).exists() and (folder / FACTS).read_bytes() == _facts(folder, device)


def _facts(folder: Path, device: torch.device) -> bytes:
    files = {path.name: path for path in (weights_path(folder, "student"), folder / GRAPH)}
    hashes = {name: hashlib.sha256(path.read_bytes()).hexdigest() for name, path in files.items()}
    return msgspec.json.encode({"format": 1, "hardware": hardware(device), "sha256": hashes})
