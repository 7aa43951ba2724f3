"""An answer is a few named arrays, whether it comes from a folder or over the network."""

from typing import Any, Protocol, TypeVar

import msgspec
import numpy as np
from numpy.typing import NDArray

from mutoscope.protocol.sequences import Join, Read

Arrays = dict[str, NDArray[Any]]
SEEN = "seen"  # in a scan's answer: its serial, and then whether each column can lack values
FORGOTTEN = "forgotten"  # in a scan's answer, if any of its users are: their ids
T = TypeVar("T")


class Source(Protocol):
    def answer(self, request: Read) -> Arrays: ...

    def close(self) -> None: ...


def wrap(value: object) -> Arrays:
    return {"msgpack": np.frombuffer(msgspec.msgpack.encode(value), np.uint8)}


def unwrap(arrays: Arrays, kind: type[T]) -> T:
    return msgspec.msgpack.decode(arrays["msgpack"].data, type=kind)


def answer_join(source: Source, join: Join) -> Arrays:
    """Each part's arrays, under `PART/NAME`."""
    answers = {part: source.answer(scan) for part, scan in join.parts.items()}
    return {f"{part}/{k}": v for part, arrays in answers.items() for k, v in arrays.items()}


def part_of(arrays: Arrays, part: str) -> Arrays:
    return {k.removeprefix(f"{part}/"): v for k, v in arrays.items() if k.startswith(f"{part}/")}
