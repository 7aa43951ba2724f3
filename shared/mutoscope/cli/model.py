"""`mutoscope model train`, `distill` and `evaluate`."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from mutoscope.bus.tracing import start_logging
from mutoscope.cli import options
from mutoscope.cli.output import print_json, print_table, progress_bar
from mutoscope.errors import MutoscopeError

if TYPE_CHECKING:
    from mutoscope.models.builtin.training.loop import Report, Run

app = typer.Typer(help="Make and score the built-in model's weights.", no_args_is_help=True)

LOG_EVERY_S = 30.0


class Precision(StrEnum):
    auto = "auto"
    float32 = "float32"
    bfloat16 = "bfloat16"


class PromptSet(StrEnum):
    held_out = "held_out"
    validation = "validation"


Out = Annotated[
    Path, typer.Option("-o", "--out", metavar="DIR", help="For the weights and the checkpoints.")
]
Steps = Annotated[int, typer.Option(metavar="N", min=1, help="Optimiser steps.")]
Seed = Annotated[int, typer.Option(metavar="N", min=0, max=2**31, help="Fixes every batch.")]
Dtype = Annotated[Precision, typer.Option(help="auto: whichever measures faster.")]
Every = Annotated[int, typer.Option(metavar="N", min=1, help="Steps between checkpoints.")]


@app.command()
def train(
    out: Out = Path("weights"),
    steps: Steps = 9000,
    reader_steps: Steps = 4000,
    seed: Seed = 0,
    precision: Dtype = Precision.auto,
    checkpoint_every: Every = 200,
    device: options.Device = None,
    compile: options.Compile = True,
) -> None:
    """Train the prompt reader, then the teacher. The same command resumes a stopped run."""
    from mutoscope.models.builtin.training.stages import train_reader, train_teacher

    with _training(out, seed, precision, checkpoint_every, device, compile) as run:
        train_reader(run, reader_steps)
        train_teacher(run, steps)
    print(f"The reader and the teacher are in {out}. Next: mutoscope model distill --out {out}")


@app.command()
def distill(
    out: Out = Path("weights"),
    steps: Steps = 3000,
    seed: Seed = 0,
    precision: Dtype = Precision.auto,
    checkpoint_every: Every = 200,
    device: options.Device = None,
    compile: options.Compile = True,
) -> None:
    """Distil the teacher in --out into a student. The same command resumes a stopped run."""
    from mutoscope.models.builtin.training.stages import distill_student

    with _training(out, seed, precision, checkpoint_every, device, compile) as run:
        distill_student(run, steps)
    print(f"The student is in {out}. Next: mutoscope model evaluate --model {out}")


@app.command()
def evaluate(
    model: Annotated[
        str, typer.Option(metavar="SPEC", help="builtin, or a folder of built-in weights.")
    ] = "builtin",
    prompts: Annotated[
        PromptSet, typer.Option(help="Tune on validation, and report held_out.")
    ] = PromptSet.held_out,
    limit: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Use only N prompts of each motion.")
    ] = None,
    device: options.Device = None,
    json: options.Json = False,
) -> None:
    """Score weights, judging the motion from rendered frames."""
    from mutoscope.models.builtin.model import BuiltinModel
    from mutoscope.models.spec import find_model

    found = find_model(model, compile=False)
    if not isinstance(found, BuiltinModel):
        raise MutoscopeError("Only builtin, or a folder of built-in weights, can be evaluated.")
    from mutoscope.models.builtin.evaluation.scores import score

    found.load(device)
    with _reporting() as report:
        scores = score(found, prompts.value, limit, report)
    if json:
        print_json(scores)
    else:
        print_table(["motion", "right"], [[k, f"{v:.0%}"] for k, v in scores.by_motion.items()])
        print()
        print_table(["measure", "result"], [list(line) for line in scores.summary()])


@contextmanager
def _training(
    out: Path, seed: int, precision: Precision, every: int, device: str | None, compile: bool
) -> Iterator["Run"]:
    import torch

    from mutoscope.diffusion.acceleration import choose_device
    from mutoscope.models.builtin.training.loop import Run

    out.mkdir(parents=True, exist_ok=True)
    dtype = None if precision is Precision.auto else getattr(torch, precision)
    with _reporting() as report:
        start_logging("model")
        yield Run(out, choose_device(device), report, seed, dtype, compile, every)


@contextmanager
def _reporting() -> Iterator["Report"]:
    """A bar on a terminal, and now and then a line in a log."""
    logged_s = 0.0

    def report(stage: str, done: int, total: int, note: str) -> None:
        nonlocal logged_s
        line = f"{stage} {done}/{total} {note}".strip()
        show(line, done / total)
        if not sys.stderr.isatty() and (done == total or time.monotonic() - logged_s > LOG_EVERY_S):
            logged_s = time.monotonic()
            print(line, file=sys.stderr)

    with progress_bar() as show:
        yield report
