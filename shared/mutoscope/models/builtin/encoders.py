"""Loads the two frozen encoders by name, from the local cache or else from Hugging Face."""

import logging
from pathlib import Path
from typing import Any

from huggingface_hub import hf_hub_download, try_to_load_from_cache
from transformers import AutoModel, AutoTokenizer
from transformers.utils import logging as transformers_logging

from mutoscope.errors import MutoscopeError

log = logging.getLogger(__name__)

TEXT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
PICTURE_ENCODER = "facebook/dinov2-small"

# Every file is asked for by name: from a cache that lacks the vocabulary, transformers would
# build a tokenizer that reads each word as unknown, and say nothing.
FILES = {
    TEXT_ENCODER: ("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors"),
    PICTURE_ENCODER: ("config.json", "model.safetensors"),
}


def load_encoder(name: str) -> Any:
    transformers_logging.disable_progress_bar()
    return AutoModel.from_pretrained(fetch(name)).eval().requires_grad_(False)


def load_tokenizer() -> Any:
    return AutoTokenizer.from_pretrained(fetch(TEXT_ENCODER))


def fetch(name: str) -> Path:
    paths = [try_to_load_from_cache(name, file) for file in FILES[name]]
    if not all(isinstance(path, str) for path in paths):
        log.warning("Downloading %s from huggingface.co (about 90 MB, once).", name)
        try:
            paths = [hf_hub_download(name, file) for file in FILES[name]]
        except Exception as error:  # the hub's client lets its HTTP library's own errors through
            raise MutoscopeError(
                f"The built-in model needs {name}, which is not in the local cache and could not "
                f"be downloaded from huggingface.co. Connect once, or run `hf download {name}` "
                "elsewhere and point HF_HOME at a copy of that machine's Hugging Face cache."
            ) from error
    return Path(str(paths[0])).parent
