"""Trains a ranker a day at a time. Each run loads one day's log, and goes on from the checkpoint.

    python examples/daily_ranker.py work day-1.parquet --invent 1    # without --invent, your log
    python examples/daily_ranker.py work day-2.parquet --invent 2

A log has a row for each candidate that a request showed: request, user, time, item and clicked.
"""

import argparse
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from safetensors.torch import load_file, save_file
from torch import Tensor, nn

from mutoscope import MutoscopeError
from mutoscope.join import Batch, JoinedDataset
from mutoscope.sequences import Store, Vocabulary, load_events

WIDTH, MIN_COUNT, EPOCHS = 16, 2, 4


class Ranker(nn.Module):
    """Scores a candidate by how like it is to what the user has clicked on."""

    def __init__(self, items: Vocabulary) -> None:
        super().__init__()
        self.items = items
        self.embedding = nn.Embedding(len(items) + 1, WIDTH)  # row 0 is for rare and new items
        self.bias = nn.Parameter(torch.zeros(()))
        nn.init.normal_(self.embedding.weight, std=0.1)

    def forward(self, batch: Batch) -> Tensor:
        clicks = self.items.indices(batch.history["item"]) + 1
        tastes = nn.functional.embedding_bag(clicks, self.embedding.weight, batch.offsets[:-1])
        candidates = self.embedding(self.items.indices(batch.rows["item"]) + 1)
        return (tastes[batch.history_index] * candidates).sum(1) + self.bias

    def resume(self, saved: dict[str, Tensor]) -> None:
        """Indices stay put, so the saved rows are the first rows of today's longer table."""
        new_rows = self.embedding.weight.detach()[len(saved["embedding.weight"]) :]
        grown = torch.cat([saved["embedding.weight"], new_rows])
        self.load_state_dict(saved | {"embedding.weight": grown})


def train(ranker: Ranker, rows: JoinedDataset) -> None:
    optimizer = torch.optim.Adam(ranker.parameters(), 0.02)
    for epoch in range(EPOCHS):
        rows.set_epoch(epoch)
        for batch in rows:
            clicked = batch.rows["clicked"].float()
            optimizer.zero_grad()
            nn.functional.binary_cross_entropy_with_logits(ranker(batch), clicked).backward()
            optimizer.step()


@torch.no_grad()
def auc(ranker: Ranker, rows: JoinedDataset) -> float:
    """The chance that a clicked row scores above one that was not."""
    pairs = [(ranker(batch), batch.rows["clicked"].bool()) for batch in rows]
    scores, clicked = map(torch.cat, zip(*pairs, strict=True))
    others, own = scores[~clicked].sort().values, scores[clicked]
    below = torch.searchsorted(others, own) + torch.searchsorted(others, own, right=True)
    return float(below.double().mean()) / 2 / len(others)


def main(work: Path, log: Path) -> None:
    load_events(log, work / "store", "shown", user="user", time="time", partition=log.stem)
    with Store.open(work / "store") as store:
        table, checkpoint = store.table("shown"), work / "ranker.safetensors"
        ranker = Ranker(table.vocabulary("item", min_count=MIN_COUNT))
        rows = JoinedDataset(
            table, log, group_by="request", columns=["item"], where={"clicked": True}, last=50,
            shuffle=True,
        )  # fmt: skip
        if checkpoint.exists():
            ranker.resume(load_file(checkpoint))
        print(f"{len(ranker.items):,} items. AUC before training on them: {auc(ranker, rows):.3f}")
        train(ranker, rows)
    save_file(ranker.state_dict(), draft := checkpoint.with_suffix(".draft"))
    draft.replace(checkpoint)


def invent(log: Path, day: int, requests: int = 1000, shown: int = 10) -> None:
    """Users who mostly click on one of four genres, in a catalogue that grows each day."""
    rng, request = np.random.default_rng(day), np.arange(requests).repeat(shown) + day * requests
    user = rng.integers(100, size=requests).repeat(shown)
    item = rng.integers(180 + 20 * day, size=len(request))
    columns = {
        "request": request,
        "user": user,
        "time": np.datetime64("2025-03-01", "s") + request * 86_400 // requests,
        "item": [f"item-{number}" for number in item],
        "clicked": rng.random(len(item)) < np.where(item % 4 == user % 4, 0.8, 0.03),
    }
    with log.open("xb") as file:
        pq.write_table(pa.table(columns), file)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("work", type=Path, help="the folder of the store and the checkpoint")
    parser.add_argument("log", type=Path, help="one day's log")
    parser.add_argument("--invent", type=int, metavar="DAY", help="first make up that day's log")
    given = parser.parse_args()
    torch.manual_seed(0)
    try:
        if given.invent is not None:
            invent(given.log, given.invent)
        main(given.work, given.log)
    except (MutoscopeError, OSError) as error:
        raise SystemExit(f"Error: {error}") from None
