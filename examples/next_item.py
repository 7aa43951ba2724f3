"""Trains a small SASRec-style model on a MovieLens file, fed by the store.

    python examples/next_item.py ml-latest-small/ratings.csv    # or ratings.dat, or u.data
    python examples/next_item.py data    # a running stack's table `ratings`, live events and all

Each user's last rating is held out. It is ranked among all items that the user has not yet seen.
"""

import argparse
import json
import sys
import tempfile
from itertools import count, islice
from pathlib import Path

import numpy as np
import pyarrow as pa
import torch
from rich.progress import track
from torch import Tensor, nn

from mutoscope import MutoscopeError
from mutoscope.join import Batch, JoinedDataset
from mutoscope.sequences import Store, Table, load_events

WIDTH, TOP, BATCH, LENGTH = 64, 10, 32, 30


class NextItem(nn.Module):
    """Causal self-attention over a history. Index 0 is padding, which goes on the right."""

    def __init__(self, items: int, length: int) -> None:
        super().__init__()
        self.items, self.places = nn.Embedding(items + 1, WIDTH), nn.Embedding(length, WIDTH)
        for embedding in (self.items, self.places):
            nn.init.normal_(embedding.weight, std=0.02)
        self.bias = nn.Parameter(torch.zeros(items + 1))
        self.enter = nn.Sequential(nn.LayerNorm(WIDTH), nn.Dropout(0.3))
        layer = nn.TransformerEncoderLayer(WIDTH, 2, 2 * WIDTH, 0.2, batch_first=True)
        self.layers = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)

    def forward(self, history: Tensor) -> Tensor:
        length = history.shape[1]
        x = self.enter(self.items(history) + self.places.weight[:length])
        mask = nn.Transformer.generate_square_subsequent_mask(length, x.device)
        return self.layers(x, mask, is_causal=True)

    def scores(self, states: Tensor) -> Tensor:
        return states @ self.items.weight.T + self.bias

    def loss(self, window: Tensor) -> Tensor:
        """Each event of a window is predicted from those before it."""
        wanted = window[:, 1:]
        states = self(window[:, :-1])[wanted > 0]
        return nn.functional.cross_entropy(self.scores(states), wanted[wanted > 0])


def open_store(source: Path, spare: str) -> Store:
    """A stack's own store, or a file loaded into the folder `spare`."""
    if source.is_dir():
        return Store.connect(json.loads((source / "stack.json").read_text())["reader_nats_url"])
    # Only the newer MovieLens files have a header, and `names` allows for either.
    names = ["userId", "movieId", "rating", "timestamp"]
    load_events(source, spare, "ratings", user="userId", time="timestamp", names=names)
    return Store.open(spare)


def quality(scores: Tensor, seen: Tensor, wanted: Tensor) -> Tensor:
    """Each row's hit and its discounted gain. A tie counts against the wanted item."""
    its_score = scores.gather(1, wanted[:, None])
    rank = (scores >= its_score).scatter(1, seen, False)[:, 1:].sum(1).clamp(min=1)
    return torch.stack([rank <= TOP, (rank <= TOP) / (rank + 1).log2()], dim=1)


def main(table: Table, steps: int, length: int) -> None:
    torch.manual_seed(0)
    movies, users = table.vocabulary("movieId"), table.users()
    lengths = np.diff(table.scan(users, columns=[]).offsets)
    users, lengths = users[lengths > 2], lengths[lengths > 2]

    def items(batch: Batch, most: int | None = None) -> Tensor:
        return batch.history.padded(movies.indices(batch.history["movieId"]) + 1, most, "right")

    def dataset(who: np.ndarray, positions: np.ndarray, **options: int) -> JoinedDataset:
        rows = pa.table({"userId": who, "position": positions})  # no history is copied into a row
        return JoinedDataset(table, rows, position="position", columns=["movieId"], **options)

    # Windows end at every tenth event back from the held-out one, which none of them reaches.
    ends = [np.arange(total - 1, 1, -10) for total in lengths]
    training = dataset(
        np.repeat(users, list(map(len, ends))), np.concatenate(ends),
        last=length + 1, batch_size=BATCH, shuffle=True,
    )  # fmt: skip
    model = NextItem(len(movies), length)
    optimizer = torch.optim.AdamW(model.parameters(), 5e-3, weight_decay=0.1)
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, steps, pct_start=0.1)
    batches = (batch for epoch in count() for batch in training.set_epoch(epoch) or training)
    for batch in track(islice(batches, steps), "training", steps, transient=True):
        optimizer.zero_grad()
        model.loss(items(batch)).backward()
        optimizer.step()
        schedule.step()

    model.eval().requires_grad_(False)
    popularity = torch.zeros(len(movies) + 1)
    for batch in dataset(users, lengths - 1):
        popularity += items(batch).flatten().bincount(minlength=len(popularity))
    results: dict[str, list[Tensor]] = {"popularity": [], "SASRec": []}
    for before, whole in zip(dataset(users, lengths - 1), dataset(users, lengths), strict=True):
        seen, wanted, recent = items(before), items(whole, 1)[:, 0], items(before, length)
        states = model(recent)[torch.arange(len(recent)), (recent > 0).sum(1) - 1]
        results["popularity"].append(quality(popularity.expand(len(seen), -1), seen, wanted))
        results["SASRec"].append(quality(model.scores(states), seen, wanted))
    print(f"{len(users):,} users, {len(movies):,} items\n{'':<10} HR@{TOP}  NDCG@{TOP}")
    for name, rows in results.items():
        print("{:<10} {:.4f} {:.4f}".format(name, *torch.cat(rows).mean(0)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source", type=Path, help="a MovieLens file, or a stack's folder")
    parser.add_argument("--steps", type=int, default=600)
    parser.add_argument("--length", type=int, default=LENGTH, help="events that the model sees")
    given = parser.parse_args()
    try:
        with tempfile.TemporaryDirectory() as folder, open_store(given.source, folder) as store:
            main(store.table("ratings"), given.steps, given.length)
    except (MutoscopeError, OSError) as error:
        sys.exit(f"Error: {error}")
