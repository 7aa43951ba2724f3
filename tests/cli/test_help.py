import subprocess
import sys

from typer.testing import CliRunner

import mutoscope
from fleet import environment
from mutoscope.cli import COMMANDS, app


def test_the_list_of_commands_imports_none_of_them():
    script = (
        "import sys, atexit, mutoscope.cli;"
        "atexit.register(lambda: print(*sys.modules, file=sys.stderr)); mutoscope.cli.main()"
    )
    done = subprocess.run(
        [sys.executable, "-c", script, "--help"], capture_output=True, text=True, env=environment()
    )
    assert all(summary in done.stdout for summary in COMMANDS.values())
    ours = {name for name in done.stderr.split() if name.startswith("mutoscope")}
    assert ours == {"mutoscope", "mutoscope.cli", "mutoscope.errors"}


def test_every_command_has_help_and_a_mistyped_one_gets_a_hint():
    for name in COMMANDS:
        shown = CliRunner().invoke(app, [name, "--help"], prog_name="mutoscope")
        assert shown.exit_code == 0 and shown.output.startswith(f"Usage: mutoscope {name} ")
    mistyped = CliRunner().invoke(app, ["simulat"])
    assert mistyped.exit_code == 2 and "'simulate'" in mistyped.output


def test_the_package_lists_the_names_that_it_imports_late():
    assert set(mutoscope.__all__) <= set(dir(mutoscope)) and not hasattr(mutoscope, "conect")
