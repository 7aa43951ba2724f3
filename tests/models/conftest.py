from functools import partial

import pytest
import torch._inductor.config

import bfloat16
import pipelines


@pytest.fixture(scope="session")
def folders(tmp_path_factory):
    """Each of the small pipelines, by name, saved when it is first asked for."""

    class Folders(dict):
        def __missing__(self, name):
            self[name] = pipelines.saved(getattr(pipelines, name), tmp_path_factory.mktemp(name))
            return self[name]

    return Folders()


@pytest.fixture(autouse=True)
def quick_bfloat16():
    with bfloat16.emulated():
        yield


@pytest.fixture(autouse=True)
def quick_compiling(monkeypatch):
    """Scalar code compiles much sooner. The benchmarks check the vectorised kind.

    A test compiles once, so precompiled headers and an optimised wrapper would never pay.
    """
    monkeypatch.setenv("TORCHINDUCTOR_VEC_ISA_OK", "0")  # for workers
    with torch._inductor.config.patch(
        {
            "cpp.simdlen": 1,
            "cpp.vec_isa_ok": False,
            "cpp_cache_precompile_headers": False,
            "aot_inductor.precompile_headers": False,
            "aot_inductor.compile_wrapper_opt_level": "O0",
        }
    ):
        yield


@pytest.fixture
def compiler(device, monkeypatch):
    """On a CPU, torch.compile traces and guards as ever, but runs its graph with no C++.

    The export's test has the same compiler make the built-in U-Net's C++.
    """
    torch.compiler.reset()
    if device == "cpu":
        monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))
