import re
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
SOURCES = (ROOT / "shared" / "mutoscope", ROOT / "services")
PAGE = (ROOT / "docs" / "architecture.md").read_text()


def test_every_package_has_a_row_on_the_page():
    packages = {
        f"{file.parent.relative_to(source)}/"
        for source in SOURCES
        for file in source.glob("*/**/__init__.py")
    }
    assert set(re.findall(r"^(?:\| \d+ )?\| `([\w/]+/)` \| [A-Z]", PAGE, re.M)) == packages


def test_every_path_in_a_table_or_a_step_exists():
    paths = set(re.findall(r"`(\w[\w/]*(?:/|\.py))`", PAGE)) - {"services/", "shared/mutoscope/"}
    assert len(paths) > 50
    assert {path for path in paths if not any((s / path).exists() for s in SOURCES)} == set()


@pytest.mark.parametrize(
    ("heading", "package"),
    [("The library", "mutoscope"), ("The sequence store", "mutoscope.sequences")],
)
def test_the_layers_on_the_page_are_those_that_the_linter_holds(heading, package):
    section = PAGE.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
    shown = {
        Path(path).stem: int(layer)
        for layer, cell in re.findall(r"^\| (\d+) \|(.*?)\|", section, re.M)
        for path in re.findall("`(.*?)`", cell)
    }
    linter = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["importlinter"]
    (layers,) = (c["layers"] for c in linter["contracts"] if c.get("containers") == [package])
    assert shown == {name: n for n, layer in enumerate(layers, 1) for name in layer.split(" | ")}
