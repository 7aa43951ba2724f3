"""Compiles numeric code with numba, and gives it the few LLVM operations that numba lacks."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import numba
from llvmlite import ir
from numba import types
from numba.extending import intrinsic
from xxhash import xxh32_hexdigest

F = TypeVar("F", bound=Callable[..., Any])

# A cached kernel holds a copy of those that it calls, yet numba renews it only when its own file
# changes. So each one's name has a hash of the files whose kernels others call.
CALLED = ("jit.py", "segment/blocks.py", "segment/reader.py")
STAMP = xxh32_hexdigest(b"".join((Path(__file__).parent / name).read_bytes() for name in CALLED))


def kernel(function: F) -> F:
    function.__qualname__ += f"_{STAMP}"
    return numba.njit(cache=True, nogil=True, error_model="numpy")(function)


@intrinsic  # type: ignore[untyped-decorator]
def pointer(_: Any, address: Any) -> Any:
    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        return builder.inttoptr(arguments[0], context.get_value_type(types.voidptr))

    return types.voidptr(types.int64), generate


@intrinsic  # type: ignore[untyped-decorator]
def prefetch(_: Any, address: Any) -> Any:
    """Asks the processor for a cache line, without waiting. A bad address does no harm."""

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> None:
        byte_pointer, word = context.get_value_type(types.voidptr), ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [byte_pointer, word, word, word])
        call = builder.module.declare_intrinsic("llvm.prefetch", fnty=kind)
        builder.call(
            call, [builder.inttoptr(arguments[0], byte_pointer), word(0), word(2), word(1)]
        )

    return types.void(types.int64), generate


@intrinsic  # type: ignore[untyped-decorator]
def either(_: Any, condition: Any, yes: Any, no: Any) -> Any:
    """`yes if condition else no`, with no branch for a search to miss half of the time."""

    def generate(context: Any, builder: Any, _: Any, arguments: Any) -> Any:
        chosen = builder.select(*arguments)
        chosen.set_metadata("unpredictable", builder.module.add_metadata([]))
        return chosen

    return types.int64(types.boolean, types.int64, types.int64), generate
