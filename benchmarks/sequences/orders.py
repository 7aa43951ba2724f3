"""Trains the example's SASRec on a MovieLens file in each order of rows, and scores it.

    python -m benchmarks.sequences.orders ml-latest-small/ratings.csv

The example has one row for each user. Here there is one for every eighth rating, so a user has many
rows with overlapping histories, which is the case that blocks could harm. So small a file would fit
in one window, so blocks and windows are cut to a sixteenth, and a window has about 100 users.
"""

import argparse
import tempfile
from pathlib import Path
from statistics import mean, stdev

import numpy as np
import pyarrow as pa
import torch
from examples.next_item import BATCH, RATE, TOP, SASRec, open_store
from torch import Tensor

from mutoscope.join import JoinedDataset, Tensors, shuffles
from mutoscope.sequences import Table

LENGTH, STRIDE, SMALLER = 50, 8, 16
ORDERS = {"at random": True, "in blocks": "blocks", "user by user": False}


def rows_of(table: Table) -> pa.Table:
    """None of them sees its user's last rating, which is the test."""
    users = table.users()
    lengths = np.diff(table.scan(users, columns=[]).offsets)
    seen = [np.arange(length - 1, 1, -STRIDE)[::-1] for length in lengths]
    return pa.table(
        {"userId": np.repeat(users, list(map(len, seen))), "seen": np.concatenate(seen)}
    )


def score(table: Table, shuffle: bool | str, seed: int, epochs: int) -> tuple[float, float]:
    """HR and NDCG, among all the items that the user has not seen."""
    torch.manual_seed(seed)
    movies = table.vocabulary("movieId")
    dataset = JoinedDataset(
        table, rows_of(table), position="seen", columns=["movieId"], last=LENGTH + 1,
        batch_size=BATCH, shuffle=shuffle, seed=seed,
    )  # fmt: skip
    model = SASRec(len(movies), LENGTH)
    optimizer = torch.optim.AdamW(model.parameters(), RATE, (0.9, 0.98), weight_decay=0.1)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, RATE, epochs * len(dataset), cycle_momentum=False, pct_start=0.05
    )

    def indices(events: Tensors, most: int | None = None) -> Tensor:
        return events.padded(movies.indices(events["movieId"]) + 1, most, "right")

    for epoch in range(epochs):
        dataset.set_epoch(epoch)
        for batch in dataset:
            window = indices(batch.history, LENGTH + 1)
            optimizer.zero_grad()
            model.loss(window[:, :-1], window[:, 1:]).backward()
            optimizer.step()
            schedule.step()
    ranks = []
    for batch in JoinedDataset.leave_one_out(table, split="test", columns=["movieId"]):
        scores = model.eval().scores(indices(batch.history, LENGTH)).detach()
        better = scores >= scores.gather(1, indices(batch.targets))
        ranks.append(better.scatter(1, indices(batch.history), False)[:, 1:].sum(1))
    hits = ((rank := torch.cat(ranks).clamp(min=1)) <= TOP).float()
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
