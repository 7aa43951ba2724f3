"""Precision and compilation, chosen for each component of a model by itself."""

import hashlib
import logging
import os
import platform
import shutil
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from functools import wraps
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from mutoscope.diffusion.cache import cache_folder
from mutoscope.errors import MutoscopeError

log = logging.getLogger(__name__)

MUST_GAIN = 1.15  # bfloat16 costs accuracy, so a near tie goes to float32
MAX_GRAPHS = 256  # of one function: a block is compiled for each of its widths and shapes

T = TypeVar("T")


def choose_device(name: str | None) -> torch.device:
    """The named device, or else CUDA where there is one."""
    try:
        device = torch.device(name or ("cuda" if torch.cuda.is_available() else "cpu"))
        torch.empty(1, device=device)
    except (RuntimeError, AssertionError) as error:
        raise MutoscopeError(
            f"Cannot use the device {name!r}: {str(error).splitlines()[0]}"
        ) from error
    if device.type == "cuda" and device.index is not None:
        torch.cuda.set_device(device)  # or streams and new tensors would be the first GPU's
    return device


def hardware(device: torch.device) -> str:
    """What a verdict on precision, or compiled code, holds for."""
    if device.type == "cuda":
        return f"{torch.cuda.get_device_name(device)} {torch.__version__}"
    return f"{platform.machine()} {torch.backends.cpu.get_cpu_capability()} {torch.__version__}"


def autocast(device: torch.device, dtype: torch.dtype) -> torch.autocast:
    return torch.autocast(device.type, torch.bfloat16, enabled=dtype == torch.bfloat16)


def has_bfloat16(device: torch.device) -> bool:
    """A CPU without its instructions multiplies in plain loops, which take minutes to time."""
    if device.type != "cpu":
        return True
    return torch.backends.mkldnn.is_available() and torch.ops.mkldnn._is_mkldnn_bf16_supported()


def faster_dtype(
    stage: str, device: torch.device, prepare: Callable[[torch.dtype], Callable[[], object]]
) -> torch.dtype:
    """Times the call that `prepare` returns for float32 and for bfloat16."""
    if not has_bfloat16(device):
        return torch.float32
    chosen = faster(
        stage, device, "float32", "bfloat16", lambda name: prepare(getattr(torch, name))
    )
    return getattr(torch, chosen)


def faster(
    stage: str,
    device: torch.device,
    usual: str,
    other: str,
    prepare: Callable[[str], Callable[[], object]],
) -> str:
    """Times the call that `prepare` returns for each of two ways. A near tie goes to the usual.

    The first verdict on a machine is kept. Timing is noisy, and two workers that disagreed would
    make different videos from one seed.
    """
    machine = hashlib.sha256(hardware(device).encode()).hexdigest()[:12]
    verdict = cache_folder() / "precision" / f"{machine}-{stage}"
    if not verdict.exists():
        calls = [prepare(usual), prepare(other)]
        rounds = [[_seconds(call, device) for call in calls] for _ in range(5)]
        usual_s, other_s = map(min, zip(*rounds, strict=True))
        verdict.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile("w", dir=verdict.parent) as draft:
            draft.write(other if other_s * MUST_GAIN < usual_s else usual)
            draft.flush()
            with suppress(FileExistsError):
                os.link(draft.name, verdict)
    return other if verdict.read_text() == other else usual


def _seconds(call: Callable[[], object], device: torch.device) -> float:
    start = time.perf_counter()
    call()
    wait_for(device)
    return time.perf_counter() - start


def wait_for(device: torch.device) -> None:
    """A call on CUDA only queues its work."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def prepare_compiler() -> bool:
    """Points torch.compile at a cache that outlives a reboot. False if it cannot compile here."""
    import torch._inductor.config

    compiler = os.environ.get("CXX", "clang++" if sys.platform == "darwin" else "g++")
    if shutil.which(compiler) is None:
        log.warning("No C++ compiler (%s) was found, so the model runs eagerly.", compiler)
        return False
    # Importing parts of torch fills this variable with a temporary folder, which is no choice.
    if os.environ.get("TORCHINDUCTOR_CACHE_DIR", "").startswith(
        str(Path(tempfile.gettempdir()) / "torchinductor_")
    ):
        del os.environ["TORCHINDUCTOR_CACHE_DIR"]
    os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(cache_folder() / "inductor"))
    # A pool of compiler processes would sit in memory, idle, for as long as the worker lives.
    # But a GPU's hundreds of kernels need one.
    if not torch.cuda.is_initialized():
        torch._inductor.config.compile_threads = 1
    return True


class Compiler:
    """Compiles whatever is called until `finish`. After that, what fits no graph runs eagerly.

    If `dynamic`, a graph takes inputs of any size, and only the weights' shapes are fixed.
    """

    def __init__(self, *, dynamic: bool, mode: str | None = None) -> None:
        self._dynamic, self._mode = dynamic, mode
        self._stance = "default"
        self._is_able = prepare_compiler()
        if self._is_able:
            log.info("Compiling: slow at first, and quick once cached. --no-compile skips it.")

    def finish(self) -> None:
        self._stance = "eager_on_recompile"

    def __call__(self, function: Callable[..., T]) -> Callable[..., T]:
        if not self._is_able:
            return function
        config = torch._dynamo.config
        config.recompile_limit = max(config.recompile_limit, MAX_GRAPHS)
        # Or two sizes that happen to be equal in the warm-up would have to be equal in every job.
        torch.fx.experimental._config.use_duck_shape = False
        current = torch.compile(function, dynamic=self._dynamic, mode=self._mode)

        @wraps(function)
        def call(*inputs: Any, **named: Any) -> T:
            nonlocal current
            try:
                with torch.compiler.set_stance(self._stance):
                    output = current(*inputs, **named)
            except torch._dynamo.exc.TorchDynamoException as error:  # such as no Python headers
                log.warning("torch.compile failed, so the model runs eagerly: %.300s", error)
                current = function
                return function(*inputs, **named)
            # A CUDA graph's next replay overwrites its output.
            return tree_map_only(Tensor, Tensor.clone, output) if self._mode else output

        return call


def compiled(component: Callable[..., T], device: torch.device) -> Callable[..., T]:
    """For a small network at fixed shapes. On CUDA the calls are replayed as CUDA graphs."""
    mode = "reduce-overhead" if device.type == "cuda" else None
    return Compiler(dynamic=False, mode=mode)(component)
