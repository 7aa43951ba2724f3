"""A folder of built-in weights: `reader`, `teacher` and `student`, each a safetensors file."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor, nn

from mutoscope.durability import make_durable
from mutoscope.errors import MutoscopeError

FORMAT = "1"

M = TypeVar("M", bound=nn.Module)


def write_tensors(path: Path, tensors: dict[str, Tensor], **facts: str) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_suffix(".partial")
    on_cpu = {name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}
    draft.write_bytes(save(on_cpu, {"mutoscope_format": FORMAT, **facts}))
    make_durable(draft)  # or a machine that is taken away could leave it empty
    draft.replace(path)


def read_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    with _opened(path) as file:
        return {name: file.get_tensor(name) for name in file.keys()}, file.metadata()  # noqa: SIM118


def read_facts(path: Path) -> dict[str, str]:
    with _opened(path) as file:
        return file.metadata()


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with safe_open(path, "pt") as file:
            facts = file.metadata() or {}
            if (found := facts.get("mutoscope_format")) != FORMAT:
                raise MutoscopeError(
                    f"{path} has weights format {found}, and this release reads format {FORMAT}."
                )
            yield file
    except (OSError, SafetensorError) as error:
        remedy = "Delete it, and it will be made again."
        if path.name in (f"{part}.safetensors" for part in ("reader", "teacher", "student")):
            remedy = (
                "`mutoscope model train` makes the reader and the teacher, and "
                "`mutoscope model distill` the student."
            )
        raise MutoscopeError(f"Cannot read {path}: {error}. {remedy}") from error


def weights_path(folder: Path, part: str) -> Path:
    return folder / f"{part}.safetensors"


def save_weights(module: nn.Module, folder: Path, part: str, **facts: str) -> None:
    halved = {name: tensor.half() for name, tensor in module.state_dict().items()}
    write_tensors(weights_path(folder, part), halved, **facts)


def load_weights(module: M, folder: Path, part: str) -> M:
    path = weights_path(folder, part)
    try:
        module.load_state_dict(read_tensors(path)[0])
    except RuntimeError as error:
        raise MutoscopeError(f"{path} does not hold the built-in model's {part}.") from error
    return module.eval().requires_grad_(False)
