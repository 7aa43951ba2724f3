"""A user's class is versioned by all of its code, and comes back with that and its weights."""

import sys
from pathlib import Path

import pytest

from mutoscope.models.own_class import code_of
from mutoscope.models.version import versioning
from mutoscope.protocol.setup import Setup
from mutoscope_worker.kept import KeptVersions, Recipe, model_of
from mutoscope_worker.source import Source

SPEC = "ours.model:Ours"
MODEL = """
import json
from pathlib import Path

from mutoscope.models import Model

from .parts import network

class Ours(Model):
    weight_files = [Path("weights")]
    version = {version!r}

    def load(self, device):
        import ours_beside

        self.words = network.WORD, ours_beside.WORD, {weights}.read_text()
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    Path("ours/parts").mkdir(parents=True)  # which has no __init__.py
    for name in ("ours/__init__.py", "ours/unused.py", "ours/parts/network.py", "ours_beside.py"):
        Path(name).write_text("WORD = 'old'")
    Path("weights").write_text("old")


def loaded(recipe):
    try:
        with versioning(model := model_of(recipe)):
            recipe.modules = recipe.modules or code_of(model)
            model.load("cpu")
        return model
    finally:
        for name in [name for name in sys.modules if name.startswith("ours")]:
            del sys.modules[name]


def keep(weights="self.weight_files[0]", version=None):
    Path("ours/model.py").write_text(MODEL.format(weights=weights, version=version))
    versions = KeptVersions("m", source := Source(SPEC, Setup()))
    model = loaded(recipe := Recipe(SPEC, Setup()))
    versions.keep(recipe, model, source.stamp(), ())
    return versions, model.version


@pytest.mark.parametrize("name", ["__init__", "parts/network", "../ours_beside", "unused"])
def test_the_modules_that_a_class_imports_count_in_its_version(name):
    versions, version = keep()
    Path(f"ours/{name}.py").write_text("WORD = 'newer'")
    is_imported = name != "unused"
    assert (loaded(Recipe(SPEC, Setup())).version != version) == is_imported
    assert bool(versions.differs(version)) == is_imported


def test_overwritten_modules_and_weights_come_back_from_a_private_folder():
    versions, version = keep()
    for name in ("ours/model.py", "ours/parts/network.py", "ours_beside.py", "weights"):
        Path(name).write_text("WORD = 'newer'")
    again = loaded(versions.find(version))
    assert (again.words, again.version) == (("old",) * 3, version)
    assert Path("cache/mutoscope/versions").stat().st_mode & 0o077 == 0


@pytest.mark.parametrize("stated", [None, "v1"])
def test_weights_that_a_class_finds_by_itself_never_pass_for_the_old(stated, caplog):
    versions, version = keep("Path('weights')", stated)
    assert loaded(versions.find(version)).version == version
    Path("weights").write_text("newer")
    assert loaded(kept := versions.find(version)).version != version
    assert kept.copies[0] in caplog.text and Path(kept.copies[0]).read_text() == "old"
