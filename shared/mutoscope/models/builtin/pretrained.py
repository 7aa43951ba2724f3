"""Loads the two frozen encoders by name, from the local cache or else from Hugging Face."""

import logging
from typing import Any

from transformers import AutoModel, AutoTokenizer
from transformers.utils import logging as transformers_logging

from mutoscope.errors import MutoscopeError

log = logging.getLogger(__name__)

TEXT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
PICTURE_ENCODER = "facebook/dinov2-small"


def load_encoder(name: str) -> Any:
    return _load(AutoModel, name, use_safetensors=True).eval().requires_grad_(False)


def load_tokenizer() -> Any:
    return _load(AutoTokenizer, TEXT_ENCODER)


def _load(kind: Any, name: str, **options: bool) -> Any:
    transformers_logging.disable_progress_bar()
    try:
        return kind.from_pretrained(name, local_files_only=True, **options)
    except (OSError, ValueError):
        log.warning("Downloading %s from huggingface.co (about 90 MB, once).", name)
    try:
        return kind.from_pretrained(name, **options)
    except (OSError, ValueError) as error:
        raise MutoscopeError(
            f"The built-in model needs {name}, which is not in the local cache and could not be "
            f"downloaded from huggingface.co. Connect once, or run `hf download {name}` elsewhere "
            "and point HF_HOME at a copy of that machine's Hugging Face cache."
        ) from error
