"""How a worker runs its model. Every speed-up here can be switched off."""

from typing import Any, Literal, NamedTuple

from msgspec import Struct

Precision = Literal["auto", "float32", "bfloat16"]
Backend = Literal["auto", "inductor", "torchscript", "export"]
Parallel = Literal["context", "sequence"]


class Size(NamedTuple):
    width: int
    height: int
    frames: int


class Lora(NamedTuple):
    path: str
    scale: float


class Setup(Struct, frozen=True, kw_only=True):
    """`shapes` are declared for warming up, and `defaults` fill in what `params` leave out."""

    compile: bool = True
    precision: Precision = "auto"
    project_once: bool = True
    backend: Backend = "auto"
    shapes: tuple[Size, ...] = ()
    loras: tuple[Lora, ...] = ()
    defaults: dict[str, Any] = {}
    ranks: int = 1
    parallel: Parallel = "context"
