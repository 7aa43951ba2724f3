"""The connector feeds a training loop: what share of the time does the device wait for it?

The same batches are trained on twice, in turn: as they come, and lying padded on the device. All
of the difference counts as waiting, so copying, padding and the contest for the GIL do too.
"""

import argparse
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import Path
from statistics import median

import torch
from torch import Tensor

from benchmarks.report import running_stack, spread
from benchmarks.sequences import data
from mutoscope.cli.output import print_table
from mutoscope.diffusion.acceleration import wait_for
from mutoscope.join import JoinedDataset
from mutoscope.sequences import Store, load_events

ITEMS, WARM_UP = 2**16, 5

Step = Callable[[Tensor], Tensor]


def new_model(device: torch.device, width: int) -> Step:
    layer = torch.nn.TransformerEncoderLayer(width, 4, 4 * width, 0, batch_first=True)
    model = torch.nn.Sequential(
        torch.nn.Embedding(ITEMS, width), torch.nn.TransformerEncoder(layer, 2)
    ).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)

    def step(items: Tensor) -> Tensor:
        with torch.autocast(device.type, torch.bfloat16):
            scores = model(items[:, :-1])[:, -1] @ model[0](items[:, -1]).T
        loss = torch.nn.functional.cross_entropy(scores, torch.arange(len(items), device=device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss

    return step


def fed(dataset: JoinedDataset, device: torch.device, last: int) -> Iterator[Tensor]:
    for batch in dataset:
        pinned = batch.pin_memory() if device.type == "cuda" else batch
        yield pinned.to(device, non_blocking=True).history.padded("item", last) % ITEMS


def step_ms(step: Step, batches: Iterable[Tensor], device: torch.device, reads: bool) -> float:
    for done, items in enumerate(batches, 1):
        loss = step(items)
        if reads:
            loss.item()
        if done == WARM_UP:
            wait_for(device)
            start_s = time.perf_counter()
    wait_for(device)
    return 1000 * (time.perf_counter() - start_s) / (done - WARM_UP)


def compare(dataset: JoinedDataset, last: int, options: argparse.Namespace) -> Iterator[list]:
    device = torch.device(options.device)
    step, count = new_model(device, options.width), WARM_UP + options.batches

    def batches() -> Iterator[Tensor]:
        return islice(fed(dataset, device, last), count)

    resident = list(batches())
    for loop, reads in (("runs ahead", False), ("reads each loss", True)):
        rounds = [
            (step_ms(step, resident, device, reads), step_ms(step, batches(), device, reads))
            for _ in range(options.rounds)
        ]
        waits = [100 * (1 - alone_ms / fed_ms) for alone_ms, fed_ms in rounds]
        times_ms = (f"{median(each):.1f}" for each in zip(*rounds, strict=True))
        yield [last, loop, *times_ms, spread(waits, ".1f")]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--last", type=int, nargs="+", default=[2000, 200])
    for name, default in {"events": 3_000_000, "width": 128, "batches": 40, "rounds": 5}.items():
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
            for last in options.last:
                wanted = {"columns": ["item"], "last": last, "connector": True}
                dataset = JoinedDataset(store.table("t"), folder / "rows.parquet", **wanted)
                rows += compare(dataset, last, options)
    print(f"{options.device}. {options.rounds} rounds of {options.batches} batches.")
    print_table(["last", "the loop", "ms a step, resident", "fed", "% waiting"], rows)


if __name__ == "__main__":
    main()
