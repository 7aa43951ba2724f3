"""The connector feeds a training loop: what share of the time does the device wait for it?

The same batches are trained on twice, in turn: as they come, and lying padded on the device. All
of the difference counts as waiting, so copying, padding and the contest for the GIL do too.
"""

import argparse
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from statistics import median
from typing import Any, NamedTuple

import torch
from examples.next_item import BATCH, LENGTH, SASRec
from torch import Tensor

from benchmarks.report import running_stack, spread
from benchmarks.sequences import data
from mutoscope.cli.output import print_table
from mutoscope.diffusion.acceleration import wait_for
from mutoscope.join import JoinedDataset
from mutoscope.sequences import Store, Table, load_events

ITEMS, WIDTH, WARM_UP = 10_000, 128, 8  # MovieLens' small set has about as many items


class Retrieval(torch.nn.Module):
    """For long histories: it picks each row's last item from among the batch's."""

    def __init__(self) -> None:
        super().__init__()
        layer = torch.nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, 0, batch_first=True)
        self.items = torch.nn.Embedding(ITEMS + 1, WIDTH)
        self.layers = torch.nn.TransformerEncoder(layer, 2)

    def loss(self, window: Tensor) -> Tensor:
        with torch.autocast(window.device.type, torch.bfloat16):
            scores = self.layers(self.items(window[:, :-1]))[:, -1] @ self.items(window[:, -1]).T
        return torch.nn.functional.cross_entropy(
            scores, torch.arange(len(window), device=window.device)
        )


class Example(SASRec):
    def loss(self, window: Tensor) -> Tensor:
        return super().loss(window[:, :-1], window[:, 1:])


class Case(NamedTuple):
    model: Callable[[], Any]
    last: int
    batch_size: int


CASES = {
    "example": Case(lambda: Example(ITEMS, LENGTH), LENGTH + 1, BATCH),
    "200": Case(Retrieval, 200, data.BATCH),
    "2000": Case(Retrieval, 2000, data.BATCH),
}


def fed(dataset: JoinedDataset, device: torch.device, last: int) -> Iterator[Tensor]:
    for batch in dataset:
        pinned = batch.pin_memory() if device.type == "cuda" else batch
        history = pinned.to(device, non_blocking=True).history
        yield history.padded(history["item"] % ITEMS + 1, last, "right")


def train(
    model: Any, optimizer: torch.optim.Optimizer, windows: Iterable[Tensor]
) -> tuple[float, float]:
    """A step's milliseconds, and the share of them that the loop spent in getting its batch."""
    steps_s = 0.0
    for done, window in enumerate(windows, 1):
        began_s = time.perf_counter()
        optimizer.zero_grad()
        model.loss(window).backward()
        optimizer.step()
        steps_s += time.perf_counter() - began_s
        if done == WARM_UP:
            wait_for(window.device)
            start_s, steps_s = time.perf_counter(), 0.0
    getting_s = time.perf_counter() - start_s - steps_s
    wait_for(window.device)
    took_s = time.perf_counter() - start_s
    return 1000 * took_s / (done - WARM_UP), getting_s / took_s


def compare(table: Table, rows: Path, case: Case, options: argparse.Namespace) -> list:
    device, wanted = torch.device(options.device), {"columns": ["item"], "last": case.last}
    dataset = JoinedDataset(table, rows, batch_size=case.batch_size, connector=True, **wanted)
    model = case.model().to(device)
    run = partial(train, model, torch.optim.AdamW(model.parameters(), fused=True))

    def windows() -> Iterator[Tensor]:
        return islice(fed(dataset, device, case.last), WARM_UP + options.batches)

    resident = list(windows())
    rounds = [(run(resident)[0], *run(windows())) for _ in range(options.rounds)]
    alone_ms, fed_ms, getting = zip(*rounds, strict=True)
    return [
        f"{median(alone_ms):.1f}",
        f"{median(fed_ms):.1f}",
        spread([100 * (1 - a / b) for a, b in zip(alone_ms, fed_ms, strict=True)], ".1f"),
        spread([100 * share for share in getting], ".2f"),
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=["example"])
    for name, default in {"events": 3_000_000, "batches": 40, "rounds": 15}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--wait", action="store_true", help="for a line of input, before timing")
    options, rows = parser.parse_args(), []
    with tempfile.TemporaryDirectory() as name:
        data.prepare(folder := Path(name), options.events)
        load_events(
            [str(folder / "events.parquet")], folder / "store", "t", user="user", time="time"
        )
        with (
            running_stack(folder, "--workers", "0", "--no-ledger") as stack,
            Store.connect(stack.reader_nats_url) as store,
        ):
            if options.wait:
                input()
            for name in options.cases:
                case = CASES[name]
                rows.append(
                    [name, *compare(store.table("t"), folder / "rows.parquet", case, options)]
                )
    print(f"{options.device}. {options.rounds} rounds of {options.batches} batches.")
    print_table(["", "ms a step, resident", "fed", "% waiting", "% getting batches"], rows)


if __name__ == "__main__":
    main()
