"""Products in bfloat16 at the speed of float32, on a CPU that has no instructions for them.

There torch falls back on loops that are many times slower. These kernels compute what the
instructions do: bfloat16 goes in, is summed in float32, and is rounded once.
"""

import warnings
from contextlib import contextmanager

import torch

from mutoscope.diffusion.acceleration import has_bfloat16

PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "convolution", "convolution_backward")


@contextmanager
def emulated():
    with torch.library._scoped_library("aten", "IMPL") as library:
        if not has_bfloat16(torch.device("cpu")):
            with warnings.catch_warnings(action="ignore"):  # of overriding a kernel
                for name in PRODUCTS:
                    own = torch.library.get_kernel(f"aten::{name}", "CPU")
                    library.impl(name, _widened(own), "CPU", with_keyset=True)
        yield


def _widened(kernel):
    def run(keys, *given, **named):
        # A mix of types is left to torch, which refuses it.
        if any(each.dtype != torch.bfloat16 for each in given if torch.is_tensor(each)):
            return kernel.call_boxed(keys, *given, **named)
        wide = [each.float() if torch.is_tensor(each) else each for each in given]
        made = kernel.call_boxed(keys, *wide, **named)
        if torch.is_tensor(made):
            return made.bfloat16()
        return tuple(each if each is None else each.bfloat16() for each in made)

    return run
