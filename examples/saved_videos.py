"""Learns which videos get saved, from the rows that a stack's own jobs leave in its ledger.

    mutoscope up --data data --record jobs --model sleep:0 &
    python examples/saved_videos.py data --invent 600    # without --invent, your real jobs

Each row's token gives it the history that was there when its job arrived.
"""

import argparse
import io
import json
import random
from pathlib import Path

import torch
from PIL import Image

import mutoscope
from mutoscope.join import Batch, JoinedDataset
from mutoscope.sequences import Store

PROMPTS = ["zoom in", "pan left", "sway", "ripple", "swirl", "bounce"]


def invent(url: str, jobs: int) -> None:
    """Users who mostly ask for their own favourite motion, and mostly save that one."""
    rng, photo = random.Random(0), io.BytesIO()
    Image.new("RGB", (32, 32)).save(photo, "PNG")
    with mutoscope.connect_blocking(url) as client:
        saved = []
        for _ in range(jobs):
            favourite = PROMPTS[(user := rng.randrange(12)) % len(PROMPTS)]
            prompt = favourite if rng.random() < 0.5 else rng.choice(PROMPTS)
            video = client.animate(photo.getvalue(), prompt, user=user, size=32, frames=2)
            if rng.random() < (0.9 if prompt == favourite else 0.1):
                saved.append(video.job_id)
        for job_id in saved:
            client.label(job_id, saved=True)


def features(batch: Batch) -> torch.Tensor:
    """How often the user has asked for this very prompt, and how much history there is."""
    same = batch.history.padded("prompt") == batch.rows["prompt"][:, None]
    lengths = batch.history.lengths
    return torch.stack([same.sum(1) / lengths.clamp(min=1), lengths.log1p()], dim=1).float()


def main(stack: dict[str, str], table: str) -> None:
    with Store.connect(stack["reader_nats_url"]) as store:
        rows = JoinedDataset(store.table(table), stack["postgres_url"], last=50, batch_size=32)
        batches = [(features(batch), batch.rows["saved"].float()) for batch in rows]
    if len(batches) < 2:
        raise SystemExit("There are too few jobs to learn from. --invent 600 makes some up.")
    split = len(batches) * 3 // 4  # the rows are in order of time, so the test is the future
    model = torch.nn.Linear(2, 1)
    optimizer = torch.optim.Adam(model.parameters(), 0.05)
    for inputs, saved in batches[:split] * 50:
        optimizer.zero_grad()
        torch.nn.functional.binary_cross_entropy_with_logits(model(inputs)[:, 0], saved).backward()
        optimizer.step()
    inputs, saved = map(torch.cat, zip(*batches[split:], strict=True))
    right = ((model(inputs)[:, 0] > 0) == saved).float().mean()
    print(f"Right on {right:.0%} of the {len(saved)} latest jobs.")
    print(
        f"Always giving the commoner answer is right on {max(saved.mean(), 1 - saved.mean()):.0%}."
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("data", type=Path, help="the folder of a stack that runs with --record")
    parser.add_argument("--table", default="jobs")
    parser.add_argument("--invent", type=int, default=0, metavar="N", help="first make up N jobs")
    given = parser.parse_args()
    torch.manual_seed(0)
    try:
        facts = json.loads((given.data / "stack.json").read_text())
        invent(facts["nats_url"], given.invent)
        main(facts, given.table)
    except (mutoscope.MutoscopeError, OSError) as error:
        raise SystemExit(f"Error: {error}") from None
