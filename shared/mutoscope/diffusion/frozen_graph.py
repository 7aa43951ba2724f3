"""A network as a frozen graph, for inputs of one shape, in float32."""

import warnings
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn

from mutoscope.diffusion.acceleration import prepare_compiler
from mutoscope.errors import MutoscopeError

Inputs = tuple[Tensor, ...]


def scripted(network: nn.Module, example: Inputs) -> Callable[..., Tensor]:
    """TorchScript, with the weights frozen into the graph as constants."""
    if not hasattr(torch.jit, "freeze"):
        raise MutoscopeError("This torch no longer has TorchScript. Choose another --backend.")
    with warnings.catch_warnings(action="ignore"), torch.no_grad():  # of shapes that get fixed
        return torch.jit.freeze(torch.jit.trace(network.eval(), example, check_trace=False))


def export(network: nn.Module, example: Inputs, path: Path) -> None:
    """torch.export's graph, compiled ahead of time. Unlike a saved graph, it holds no pickle."""
    if not prepare_compiler():
        raise MutoscopeError("Exporting needs a C++ compiler, though serving the result does not.")
    draft = path.with_suffix(".partial.pt2")
    with warnings.catch_warnings(action="ignore"), torch.no_grad():
        graph = torch.export.export(network.eval(), example)
        torch._inductor.aoti_compile_and_package(
            graph, package_path=str(draft), inductor_configs={"freezing": True}
        )
    draft.replace(path)


def load_exported(path: Path) -> Callable[..., Tensor]:
    # Torch's Python wrapper around this loader imports the compiler, and probes the CPU with it.
    package = torch._C._aoti.AOTIModelPackageLoader(str(path), "model", False, 1, -1)
    # On CUDA it wants inputs aligned to 16 bytes, and warns of each slice that is not.
    return lambda *inputs: package.boxed_run(
        [each.clone(memory_format=torch.contiguous_format) for each in inputs]
    )[0]
