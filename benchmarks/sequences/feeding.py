"""The connector feeds a training loop: what share of the time does the device wait for it?"""

import argparse
import tempfile
import time
from itertools import islice
from pathlib import Path

import torch

from benchmarks.report import running_stack
from benchmarks.sequences import data
from mutoscope.join import JoinedDataset
from mutoscope.sequences import Store, load_events

ITEMS, WARM_UP = 2**16, 5


def train(dataset: JoinedDataset, options: argparse.Namespace) -> None:
    device, width = torch.device(options.device), options.width
    layer = torch.nn.TransformerEncoderLayer(width, 4, 4 * width, 0, batch_first=True)
    model = torch.nn.Sequential(
        torch.nn.Embedding(ITEMS, width), torch.nn.TransformerEncoder(layer, 2)
    ).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    waits_s, steps_s, free_s = [], [], time.perf_counter()
    for batch in islice(dataset, WARM_UP + options.batches):
        items = batch.to(device).history.padded("item", options.last) % ITEMS
        fed_s = time.perf_counter()
        with torch.autocast(device.type, torch.bfloat16):
            scores = model(items[:, :-1])[:, -1] @ model[0](items[:, -1]).T
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(
            scores, torch.arange(len(items), device=device)
        ).backward()
        optimizer.step()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        waits_s.append(fed_s - free_s)
        steps_s.append((free_s := time.perf_counter()) - fed_s)
    wait_s, step_s = sum(waits_s[WARM_UP:]), sum(steps_s[WARM_UP:])
    print(
        f"{device}, the last {options.last} events: a step takes "
        f"{1000 * step_s / options.batches:.1f} ms, and the device waits "
        f"{wait_s / (wait_s + step_s):.1%} of the time, copying and padding included."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    for name, default in {"events": 3_000_000, "last": 2000, "width": 128, "batches": 100}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        data.prepare(folder := Path(name), options.events)
        load_events(
            [str(folder / "events.parquet")], folder / "store", "t", user="user", time="time"
        )
        with (
            running_stack(folder, "--workers", "0", "--no-ledger") as stack,
            Store.connect(stack.reader_nats_url) as store,
        ):
            wanted = {"columns": ["item"], "last": options.last, "connector": True}
            train(JoinedDataset(store.table("t"), folder / "rows.parquet", **wanted), options)


if __name__ == "__main__":
    main()
