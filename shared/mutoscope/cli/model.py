"""`mutoscope model train`, `distill`, `evaluate`, `export` and `bench`."""

import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import dataclass
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from mutoscope.bus.tracing import start_logging
from mutoscope.cli import options
from mutoscope.cli.output import print_json, print_table, progress_bar
from mutoscope.cli.setup import parse_param, read_setup
from mutoscope.errors import MutoscopeError
from mutoscope.protocol.setup import Precision, Setup

if TYPE_CHECKING:
    from mutoscope.models.builtin.model import BuiltinModel
    from mutoscope.tools.training.loop import Report, Run

app = typer.Typer()

LOG_EVERY_S = 30.0


class PromptSet(StrEnum):
    held_out = "held_out"
    validation = "validation"


Steps = Annotated[int, typer.Option(metavar="N", min=1, help="Optimiser steps.")]


@dataclass(frozen=True)
class Training:
    """The flags that `train` and `distill` share."""

    out: Annotated[
        Path,
        typer.Option("-o", "--out", metavar="DIR", help="For the weights and the checkpoints."),
    ] = Path("weights")
    seed: Annotated[int, typer.Option(metavar="N", min=0, max=2**31, help="Fixes every batch.")] = 0
    precision: Annotated[Precision, typer.Option(help="auto: whichever measures faster.")] = "auto"
    checkpoint_every: Annotated[
        int, typer.Option(metavar="N", min=1, help="Steps between checkpoints.")
    ] = 200
    device: options.Device = None
    compile: options.Compile = True

    @contextmanager
    def run(self) -> Iterator["Run"]:
        import torch

        from mutoscope.diffusion.acceleration import choose_device
        from mutoscope.tools.training.loop import Run

        self.out.mkdir(parents=True, exist_ok=True)
        dtype = None if self.precision == "auto" else getattr(torch, self.precision)
        with _reporting() as report:
            start_logging("model")
            device = choose_device(self.device)
            yield Run(
                self.out, device, report, self.seed, dtype, self.compile, self.checkpoint_every
            )


@app.command()
@options.flags_of(training=Training)
def train(
    training: Training,
    steps: Annotated[
        int | None, typer.Option(metavar="N", min=1, help="Default: 9000, or 500 with --clips.")
    ] = None,
    reader_steps: Steps = 4000,
    clips: Annotated[
        Path | None,
        options.text(
            "FOLDER", "Videos to learn from, each with its caption in a .txt of its name."
        ),
    ] = None,
    base: Annotated[
        str, options.text("SPEC", "With --clips: the weights to start from.")
    ] = "builtin",
) -> None:
    """Train the prompt reader, then the teacher. The same command resumes a stopped run."""
    from mutoscope.tools.training.fine_tune import learn_clips
    from mutoscope.tools.training.stages import train_reader, train_teacher

    with training.run() as run:
        if clips:
            losses = learn_clips(run, clips, _builtin(base).folder, steps or 500)
        else:
            train_reader(run, reader_steps)
            train_teacher(run, steps or 9000)
    if clips:
        print(
            f"The loss on {losses.windows} held-out stretches: {losses.before:.4f} before, "
            f"{losses.after:.4f} after, and {losses.still:.4f} for no motion at all."
        )
    out = training.out
    print(f"The reader and the teacher are in {out}. Next: mutoscope model distill --out {out}")


@app.command()
@options.flags_of(training=Training)
def distill(training: Training, steps: Steps = 3000) -> None:
    """Distil the teacher in --out into a student. The same command resumes a stopped run."""
    from mutoscope.tools.training.stages import distill_student

    with training.run() as run:
        distill_student(run, steps)
    out = training.out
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
    found = _builtin(model)
    from mutoscope.tools.evaluation.scores import score

    found.load(device)
    with _reporting() as report:
        scores = score(found, prompts.value, limit, report)
    if json:
        print_json(scores)
    else:
        print_table(["motion", "right"], [[k, f"{v:.0%}"] for k, v in scores.by_motion.items()])
        print()
        print_table(["measure", "result"], [list(line) for line in scores.summary()])


@app.command()
def export(
    out: Annotated[Path, typer.Option("-o", "--out", metavar="DIR", help="A folder to serve.")],
    model: Annotated[
        str, options.text("SPEC", "builtin, or a folder of built-in weights.")
    ] = "builtin",
    device: options.Device = None,
) -> None:
    """Freeze the student through torch.export, so that a worker starts with no compiling."""
    from mutoscope.diffusion.acceleration import choose_device
    from mutoscope.models.builtin.export import export_student

    with progress_bar() as show:
        show("export", None)
        export_student(_builtin(model).folder, out, choose_device(device))
    print(f"Serve it on this kind of machine with: mutoscope up --data DIR --model {out}")


@app.command()
@options.flags_of(setup=read_setup)
def bench(
    model: Annotated[str, options.text("SPEC", options.MODEL_HELP)] = "builtin",
    image: Annotated[Path | None, options.text("FILE", "Default: an example photo.")] = None,
    prompt: Annotated[str, options.text("TEXT", "The job's prompt.")] = "slow zoom in",
    size: options.Size = None,
    aspect_ratio: options.AspectRatio = None,
    frames: options.Frames = None,
    seconds: options.Seconds = None,
    param: Annotated[list[str] | None, options.text("K=V", "A parameter. Repeatable.")] = None,
    rounds: Annotated[int, typer.Option(metavar="N", min=2, help="Jobs for each rung.")] = 5,
    device: options.Device = None,
    json: options.Json = False,
    *,
    setup: Setup,
) -> None:
    """Time a model on this machine, switching its speed-ups on one after another."""
    from mutoscope.client.asynchronous import Options, make_request
    from mutoscope.models.builtin.model import EXAMPLE_PHOTOS
    from mutoscope.protocol.internal import JobInput
    from mutoscope.tools.ladder import time_rungs

    fields = Options(size=size, aspect_ratio=aspect_ratio, frames=frames, seconds=seconds)
    fields["params"] = dict(map(parse_param, param or []))
    request = make_request(image or EXAMPLE_PHOTOS / "astronaut.jpg", prompt, fields)
    job = JobInput.of(request, "", request.image or b"", seed=0)
    with progress_bar() as show, redirect_stdout(sys.stderr):
        rungs = list(time_rungs(model, setup, device, job, rounds, lambda name: show(name, None)))
    if json:
        print_json({"rungs": rungs})
        return
    headings = ["rung", "start", "job", "quartiles", "sampling", "speed-up", "difference, of 255"]
    print_table(headings, [rung.cells() for rung in rungs])


def _builtin(spec: str) -> "BuiltinModel":
    from mutoscope.models.builtin.model import BuiltinModel
    from mutoscope.models.spec import find_model

    if not isinstance(found := find_model(spec, Setup(compile=False)), BuiltinModel):
        raise MutoscopeError("This takes only builtin, or a folder of built-in weights.")
    return found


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
