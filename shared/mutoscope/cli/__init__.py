"""The `mutoscope` command. Each command imports its heavy libraries only when it runs."""

import gc
import sys

import typer

from mutoscope.cli import (
    animate,
    drain,
    events,
    jobs,
    keys,
    load,
    model,
    plan,
    rollout,
    serve,
    simulate,
    status,
)
from mutoscope.errors import JobError, MutoscopeError

app = typer.Typer(
    help="Animates photos on a fleet of GPUs, and feeds training with user histories.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.command()(serve.up)
app.command()(serve.run)
app.command()(animate.animate)
app.command()(status.status)
app.command()(jobs.jobs)
app.command()(drain.drain)
app.command()(rollout.rollout)
app.command()(load.load)
app.command()(simulate.simulate)
app.command()(plan.plan)
app.add_typer(events.app, name="events")
app.add_typer(keys.app, name="keys")
app.add_typer(model.app, name="model")


def main() -> None:
    gc.set_threshold(50_000)  # at the usual 700, a fifth of importing torch goes on collections
    try:
        app(prog_name="mutoscope")
    except JobError as error:
        retry = f" Try again in {error.retry_after_s:g} s." if error.retry_after_s else ""
        sys.exit(f"Error ({error.code}): {error}{retry}")
    except MutoscopeError as error:
        sys.exit(f"Error: {error}")
    except OSError as error:
        sys.exit(
            f"Error: {error.filename}: {error.strerror}." if error.filename else f"Error: {error}"
        )
