"""A sampler's state as a safetensors file in memory. Two more tensors name the job and the step."""

import hashlib
import io
import json
import logging
import sys
from typing import NamedTuple

import msgspec
import torch
from safetensors import SafetensorError
from safetensors.torch import load
from torch import Tensor

from mutoscope.diffusion.acceleration import wait_for
from mutoscope.models.interface import Task

log = logging.getLogger(__name__)

DTYPES = {
    torch.float64: "F64",
    torch.float32: "F32",
    torch.bfloat16: "BF16",
    torch.float16: "F16",
    torch.int64: "I64",
    torch.uint8: "U8",
}


class Saved(NamedTuple):
    step: int
    tensors: dict[str, Tensor]


class Checkpoints:
    """One job's. `layout` names what its tensors mean, so that no other sampler takes them."""

    def __init__(self, task: Task, layout: str) -> None:
        job = [layout, task.prompt, task.seed, task.width, task.height, task.frames, task.params]
        digest = hashlib.sha256(msgspec.json.encode(job, enc_hook=lambda picture: None)).digest()
        self._job, self._state = torch.tensor(list(digest), dtype=torch.uint8), task.checkpoint
        self._buffers: list[io.BytesIO] = []

    def read(self) -> Saved | None:
        """None if the job must start afresh."""
        if self._state is None:
            return None
        try:
            tensors = load(self._state)
            job, step = tensors.pop("job"), int(tensors.pop("step"))
            if job.tolist() != self._job.tolist() or step < 1:
                raise ValueError("it is another job's or another sampler's")
            if not all(tensor.isfinite().all() for tensor in tensors.values()):
                raise ValueError("its numbers are not finite")
        except (SafetensorError, KeyError, ValueError, RuntimeError) as error:
            log.warning("The job starts afresh, as its checkpoint cannot be used: %.200r", error)
            return None
        return Saved(step, tensors)

    def write(self, step: int, tensors: dict[str, Tensor]) -> bytes:
        """Safetensors' own `save` takes 110 ms for the 5B's 63 MB, and this 13: it reuses pages."""
        on_host = {name: each.to("cpu", non_blocking=True) for name, each in tensors.items()}
        for device in {each.device for each in tensors.values()}:
            wait_for(device)
        named = {"step": torch.tensor([step]), "job": self._job} | on_host
        buffer = self._free_buffer()
        buffer.seek(0)
        buffer.write(_header(named))
        for tensor in named.values():
            buffer.write(tensor.contiguous().view(-1).view(torch.uint8).numpy().data)
        buffer.truncate()
        return buffer.getvalue()

    def _free_buffer(self) -> io.BytesIO:
        """A BytesIO gives out its own bytes, and copies them if they are held when it next writes.

        So any would be safe, but the quick one is one whose state the worker has let go.
        """
        for buffer in self._buffers:
            if sys.getrefcount(buffer.getvalue()) == 2:  # the buffer's own, and this call's
                return buffer
        self._buffers.append(io.BytesIO())
        return self._buffers[-1]


def _header(tensors: dict[str, Tensor]) -> bytes:
    entries, end = {}, 0
    for name, tensor in tensors.items():
        offsets = [end, end := end + tensor.nbytes]
        entries[name] = {
            "dtype": DTYPES[tensor.dtype],
            "shape": list(tensor.shape),
            "data_offsets": offsets,
        }
    text = json.dumps(entries).encode()
    text += b" " * (-len(text) % 8)
    return len(text).to_bytes(8, "little") + text
