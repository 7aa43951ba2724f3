"""What the benchmarks share: a spread, a chart, and a stack to measure."""

import os
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from statistics import quantiles

from mutoscope.stack.postgres import remove_cluster
from mutoscope.stack.stack_file import StackFile


def spread(values: list[float], form: str) -> str:
    low, middle, high = quantiles(values, n=4, method="inclusive")
    return f"{middle:{form}} ({low:{form}}-{high:{form}})"


def draw_bars(bars: dict[str, list[float]], parts: Sequence[str], unit: str, path: str) -> None:
    """Each bar is stacked from its values, which `parts` names if there are several."""
    from matplotlib import pyplot

    pyplot.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": path})
    figure, axes = pyplot.subplots(figsize=(8, 0.9 + 0.32 * len(bars)), layout="constrained")
    for i, part in enumerate(parts or [None]):
        starts = [sum(bar[:i]) for bar in bars.values()]
        drawn = axes.barh(list(bars), [bar[i] for bar in bars.values()], left=starts, label=part)
    axes.bar_label(drawn, [f"{sum(bar):,.0f}" for bar in bars.values()], padding=4)
    axes.set(xlabel=unit, xlim=(0, 1.1 * max(map(sum, bars.values()))))
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    if parts:
        figure.legend(loc="outside upper center", ncols=len(parts), frameon=False)
    figure.savefig(path, metadata={"Date": None})


@contextmanager
def running_stack(folder: Path, *flags: str, **variables: str) -> Iterator[StackFile]:
    command = [
        sys.executable,
        "-m",
        "mutoscope",
        "up",
        "--data",
        str(folder),
        "--port",
        "0",
        *flags,
    ]
    with (
        (folder / "log").open("w") as log,
        subprocess.Popen(command, stderr=log, env=os.environ | variables) as stack,
    ):
        try:
            while not (folder / "stack.json").exists():
                if stack.poll() is not None:
                    sys.exit((folder / "log").read_text())
                time.sleep(0.1)
            yield StackFile.read(folder)
        finally:
            stack.terminate()
            stack.wait()
            remove_cluster(folder)
