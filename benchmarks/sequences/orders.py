"""Trains the example's SASRec on a MovieLens file in each order of rows, and scores it.

    python -m benchmarks.sequences.orders ml-latest-small/ratings.csv

There is a row for each rating, so a user has many rows with overlapping histories, which is the
case that blocks could harm. So small a file would fit in a few windows, so they are cut to a
sixteenth of their size, and hold about 130 users each.
"""

import argparse
import tempfile
from pathlib import Path
from statistics import mean, stdev

import numpy as np
import pyarrow as pa
import torch
from examples.next_item import RATE, TOP, SASRec, open_store
from torch import Tensor

from mutoscope.join import JoinedDataset, Tensors, shuffles
from mutoscope.sequences import Table

BATCH, LENGTH, HELD_OUT, SMALLER = 256, 10, 5, 16
ORDERS = {"at random": True, "in blocks": "blocks", "not shuffled": False}


def rows_of(table: Table) -> tuple[pa.Table, pa.Table]:
    """For training and for the test, which has each user's last ratings."""
    users = table.users()
    events = table.scan(users, columns=["movieId"])
    lengths = np.diff(events.offsets)
    seen = np.arange(events.offsets[-1]) - events.offsets[:-1].repeat(lengths)
    rows = pa.table({"userId": np.repeat(users, lengths), "seen": seen, "next": events["movieId"]})
    is_late = seen >= (lengths - HELD_OUT).repeat(lengths)
    return rows.filter(~is_late & (seen > 0)), rows.filter(is_late)


def score(table: Table, shuffle: bool | str, seed: int, epochs: int) -> tuple[float, float]:
    """HR and NDCG, among all items."""
    torch.manual_seed(seed)
    movies, (training, test) = table.vocabulary("movieId"), rows_of(table)
    options = {"position": "seen", "columns": ["movieId"], "last": LENGTH, "batch_size": BATCH}
    dataset = JoinedDataset(table, training, shuffle=shuffle, seed=seed, **options)
    model = SASRec(len(movies), LENGTH)
    optimizer = torch.optim.AdamW(model.parameters(), RATE, (0.9, 0.98), weight_decay=0.1)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, RATE, epochs * len(dataset), cycle_momentum=False, pct_start=0.05
    )

    def indices(history: Tensors, rows: Tensors) -> tuple[Tensor, Tensor]:
        seen = history.padded(movies.indices(history["movieId"]) + 1, LENGTH, "right")
        return seen, movies.indices(rows["next"])[:, None] + 1

    for epoch in range(epochs):
        dataset.set_epoch(epoch)
        for batch in dataset:
            seen, wanted = indices(batch.history, batch.rows)
            targets = torch.zeros_like(seen).scatter(1, batch.history.lengths[:, None] - 1, wanted)
            optimizer.zero_grad()
            model.loss(seen, targets).backward()
            optimizer.step()
            schedule.step()
    ranks = []
    with torch.no_grad():
        for batch in JoinedDataset(table, test, **options):
            seen, wanted = indices(batch.history, batch.rows)
            scores = model.eval().scores(seen)
            ranks.append((scores >= scores.gather(1, wanted))[:, 1:].sum(1))
    hits = ((rank := torch.cat(ranks)) <= TOP).float()
    return hits.mean().item(), (hits / (rank + 1).log2()).mean().item()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("ratings", type=Path)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--epochs", type=int, default=2)
    given = parser.parse_args()
    shuffles.WINDOW_ROWS //= SMALLER
    shuffles.BLOCK_ROWS //= SMALLER
    with tempfile.TemporaryDirectory() as folder, open_store(given.ratings, folder) as store:
        print(f"HR@{TOP} and NDCG@{TOP}: the mean of {given.seeds} seeds, and their deviation")
        for name, shuffle in ORDERS.items():
            table, seeds = store.table("ratings"), range(given.seeds)
            runs = zip(*(score(table, shuffle, seed, given.epochs) for seed in seeds), strict=True)
            print(
                f"{name:<14}",
                *(f"{mean(each):.4f} ± {stdev(each):.4f}" for each in runs),
                flush=True,
            )
