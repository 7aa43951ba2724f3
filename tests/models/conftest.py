import pytest
import torch._inductor.config


@pytest.fixture(autouse=True)
def quick_compiling():
    """Scalar code compiles much sooner. The benchmarks check the vectorised kind."""
    with torch._inductor.config.patch({"cpp.simdlen": 1, "cpp.vec_isa_ok": False}):
        yield
