"""Reads a pipeline's model_index.json, before any heavy library, and refuses code of its own."""

from importlib.util import find_spec
from pathlib import Path
from typing import Any

import msgspec

from mutoscope.errors import JobError

NAME = "model_index.json"


def pipeline_class(source: str) -> str:
    """`source` is a folder, or an id on Hugging Face."""
    if (library := find_spec("diffusers")) is None:
        raise JobError("invalid", "This model needs diffusers: pip install '.[diffusers]'.")
    try:
        index = msgspec.json.decode(_locate(source).read_bytes(), type=dict[str, Any])
    except (OSError, msgspec.DecodeError) as error:
        raise JobError("invalid", f"{source} has no readable {NAME}: {error}") from error
    pipelines = Path(library.origin or "").with_name("pipelines")
    allowed = [None, "diffusers", "transformers", *(path.name for path in pipelines.iterdir())]
    parts = [part for name, part in index.items() if isinstance(part, list) and part]
    if not isinstance(index.get("_class_name"), str) or any(p[0] not in allowed for p in parts):
        raise JobError(
            "invalid", f"{source} brings code of its own, and only diffusers' classes are served."
        )
    return index["_class_name"]


def pipeline_files(folder: Path) -> list[Path]:
    """Those that loading reads. A copy may have more: other variants, pickles, a README."""
    index = msgspec.json.decode((folder / NAME).read_bytes(), type=dict[str, Any])
    files = [folder / NAME]
    for name in sorted(
        name for name, part in index.items() if isinstance(part, list) and any(part)
    ):
        found = sorted((folder / name).glob("[!.]*"))
        if weights := [path for path in found if path.suffix == ".safetensors"]:
            usual = [path for path in weights if "." not in path.stem]  # not `model.fp16`
            files += [path for path in found if path.name == "config.json"] + (usual or weights)
        else:
            files += [path for path in found if path.suffix in (".json", ".model", ".txt")]
    return files


def is_on_hub(source: str) -> bool:
    is_path = Path(source).exists() or source.startswith((".", "/", "~"))
    return not is_path and source.count("/") == 1


def snapshot_folder(repository: str) -> Path:
    """Where its latest download lies."""
    from huggingface_hub import try_to_load_from_cache

    return Path(str(try_to_load_from_cache(repository, NAME))).parent


def _locate(source: str) -> Path:
    return download(source, NAME) if is_on_hub(source) else Path(source, NAME)


def download(repository: str, file: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(repository, file))
    except Exception as error:  # the hub's client lets its HTTP library's own errors through
        raise JobError(
            "invalid",
            f"{repository} is no folder, and its {file} could not be fetched from Hugging Face "
            f"({type(error).__name__}). A gated model needs HF_TOKEN.",
        ) from error
