"""Trains SASRec (Kang and McAuley, 2018) on a MovieLens file, fed by the store.

    python examples/next_item.py ml-latest-small/ratings.csv    # or ratings.dat, or u.data
    python examples/next_item.py data    # a running stack's table `ratings`, live events and all

Each user's last rating is the test, and the one before it chooses the best weights. It is ranked
among all the items that the user has not yet seen. Give MovieLens-1M ten times the --steps.
"""

import argparse
import json
import sys
import tempfile
from collections.abc import Callable
from copy import deepcopy
from itertools import count, islice
from pathlib import Path

import torch
from rich.progress import track
from torch import Tensor, nn

from mutoscope import MutoscopeError
from mutoscope.join import JoinedDataset, Tensors
from mutoscope.sequences import Store, Table, load_events

WIDTH, BATCH, LENGTH, DROPOUT = 64, 32, 200, 0.3
RATE = 6e-3
NEGATIVES, TEMPERATURE, TOP, VALIDATIONS = 512, 0.08, 10, 10


class SASRec(nn.Module):
    """Causal self-attention over a history. Index 0 is padding, which goes on the right."""

    def __init__(self, items: int, length: int) -> None:
        super().__init__()
        self.items, self.places = nn.Embedding(items + 1, WIDTH), nn.Embedding(length, WIDTH)
        for embedding in (self.items, self.places):
            nn.init.normal_(embedding.weight, std=0.02)
        self.enter = nn.Sequential(nn.LayerNorm(WIDTH), nn.Dropout(DROPOUT))
        layer = nn.TransformerEncoderLayer(WIDTH, 1, WIDTH, DROPOUT, batch_first=True)
        layer.self_attn.dropout = 0.0  # which lets a CPU use its fused attention too
        self.layers = nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)

    def forward(self, history: Tensor) -> Tensor:
        length = history.shape[1]
        x = self.enter(self.items(history) + self.places.weight[:length])
        mask = nn.Transformer.generate_square_subsequent_mask(length, x.device)
        return nn.functional.normalize(self.layers(x, mask, is_causal=True), dim=-1) / TEMPERATURE

    def vectors(self, items: Tensor) -> Tensor:
        return nn.functional.normalize(self.items(items), dim=-1)

    def loss(self, history: Tensor, targets: Tensor) -> Tensor:
        """Sampled softmax: each position's next item, against others that the batch shares."""
        states, wanted = self(history)[targets > 0], targets[targets > 0]
        others = torch.randint(1, len(self.items.weight), (NEGATIVES,), device=wanted.device)
        right = (states * self.vectors(wanted)).sum(1, keepdim=True)
        wrong = (states @ self.vectors(others).T).masked_fill(others == wanted[:, None], -1e4)
        return (torch.cat([right, wrong], 1).logsumexp(1) - right[:, 0]).mean()

    def scores(self, history: Tensor) -> Tensor:
        states = self(history)[torch.arange(len(history)), (history > 0).sum(1) - 1]
        return states @ self.vectors(torch.arange(len(self.items.weight), device=states.device)).T


def main(table: Table, steps: int, length: int, device: str) -> None:
    torch.manual_seed(0)
    movies = table.vocabulary("movieId")

    def split(name: str, **options: int) -> JoinedDataset:
        return JoinedDataset.leave_one_out(table, split=name, columns=["movieId"], **options)

    def indices(events: Tensors, most: int | None = None) -> Tensor:
        return events.padded(movies.indices(events["movieId"]) + 1, most, "right").to(device)

    @torch.no_grad()
    def evaluate(name: str, score: Callable[[Tensor], Tensor]) -> list[float]:
        """HR and NDCG. A tie counts against the wanted item."""
        ranks = []
        for batch in split(name):  # with whole histories, to leave out all that a user has seen
            scores = score(indices(batch.history, length))
            better = scores >= scores.gather(1, indices(batch.targets))
            ranks.append(better.scatter(1, indices(batch.history), False)[:, 1:].sum(1))
        rank = torch.cat(ranks).clamp(min=1)
        hits = (rank <= TOP).float()
        return [hits.mean().item(), (hits / (rank + 1).log2()).mean().item()]

    model = SASRec(len(movies), length).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), RATE, (0.9, 0.98), weight_decay=0.1)
    schedule = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, RATE, steps, cycle_momentum=False, pct_start=0.05
    )
    training = split("train", last=length, batch_size=BATCH, shuffle=True)
    batches = (batch for epoch in count() for batch in training.set_epoch(epoch) or training)
    best_ndcg, best = -1.0, {}
    for step, batch in enumerate(track(islice(batches, steps), "training", steps), 1):
        optimizer.zero_grad()
        model.train().loss(indices(batch.history), indices(batch.targets)).backward()
        optimizer.step()
        schedule.step()
        if (steps - step) % max(steps // VALIDATIONS, 1) == 0:
            _, ndcg = evaluate("valid", model.eval().scores)
            if ndcg > best_ndcg:
                best_ndcg, best = ndcg, deepcopy(model.state_dict())
    model.load_state_dict(best)

    seen = torch.cat([indices(batch.history).flatten() for batch in split("test")])
    counts = seen.bincount(minlength=len(movies) + 1)
    scorers = {"popularity": lambda rows: counts.expand(len(rows), -1), "SASRec": model.scores}
    print(f"{len(movies):,} items\n{'':<10} HR@{TOP}  NDCG@{TOP}")
    for name, score in scorers.items():
        print("{:<10} {:.4f} {:.4f}".format(name, *evaluate("test", score)))


def open_store(source: Path, spare: str) -> Store:
    """A stack's own store, or a file loaded into the folder `spare`."""
    if source.is_dir():
        return Store.connect(json.loads((source / "stack.json").read_text())["reader_nats_url"])
    # Only the newer MovieLens files have a header, and `names` allows for either.
    names = ["userId", "movieId", "rating", "timestamp"]
    load_events(source, spare, "ratings", user="userId", time="timestamp", names=names)
    return Store.open(spare)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("source", type=Path, help="a MovieLens file, or a stack's folder")
    parser.add_argument("--steps", type=int, default=1000)
    parser.add_argument("--length", type=int, default=LENGTH, help="events that the model sees")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    given = parser.parse_args()
    try:
        with tempfile.TemporaryDirectory() as folder, open_store(given.source, folder) as store:
            main(store.table("ratings"), given.steps, given.length, given.device)
    except (MutoscopeError, OSError) as error:
        sys.exit(f"Error: {error}")
