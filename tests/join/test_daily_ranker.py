"""The example that trains a day at a time."""

import re
import runpy
from pathlib import Path

import torch

EXAMPLE = Path(__file__).parents[2] / "examples" / "daily_ranker.py"


def test_the_ranker_goes_on_from_the_day_before_with_more_items(tmp_path, capsys):
    example = runpy.run_path(str(EXAMPLE))
    torch.manual_seed(0)
    for day in (1, 2):
        example["invent"](log := tmp_path / f"day-{day}.parquet", day)
        example["main"](tmp_path / "work", log)
    first, second = re.findall(r"(\d+) items.*: ([\d.]+)", capsys.readouterr().out)
    assert (first[0], second[0]) == ("200", "220")
    assert float(first[1]) < 0.6 and float(second[1]) > 0.8
