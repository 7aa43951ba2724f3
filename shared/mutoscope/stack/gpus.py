"""The machine's GPUs, found without loading torch."""

import os
import shutil
import subprocess


def visible_gpus() -> list[str]:
    """As CUDA_VISIBLE_DEVICES would name them."""
    if (named := os.environ.get("CUDA_VISIBLE_DEVICES")) is not None:
        return [name for name in named.replace(" ", "").split(",") if name and name != "-1"]
    if not (program := shutil.which("nvidia-smi")):
        return []
    listed = subprocess.run(
        [program, "--query-gpu=uuid", "--format=csv,noheader"], capture_output=True, text=True
    )
    return [] if listed.returncode else listed.stdout.split()
