"""A kept version loads as it was, whatever has happened to its files."""

import shutil
import sys

import pytest

import pipelines
from mutoscope.models.own_class import code_of
from mutoscope.models.version import versioning
from mutoscope.protocol.setup import Setup
from mutoscope_worker.kept import KeptVersions, Recipe, model_of
from mutoscope_worker.source import Source


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)


def loaded(recipe):
    with versioning(model := model_of(recipe)):
        model.load("cpu")
    return model


def kept_from(spec, needed=()):
    versions = KeptVersions("m", source := Source(str(spec), Setup(compile=False)))
    stamp, recipe = source.stamp(), Recipe(*source.read())
    recipe.modules = code_of(model := loaded(recipe))
    versions.keep(recipe, model, stamp, needed)
    return versions, model


def test_a_pipeline_outlives_its_link_its_weights_and_its_model_file(tmp_path):
    folder = tmp_path / "wan-720p"  # whose name alone decides its shape
    pipelines.wan().save_pretrained(folder, max_shard_size="20KB")
    assert list(folder.glob("*/*.index.json"))
    (link := tmp_path / "current").symlink_to(folder)
    (file := tmp_path / "m.toml").write_text('model = "current"\n[defaults]\nsteps = 3')
    versions, model = kept_from(file)
    assert versions.differs(model.version) is False
    link.unlink()
    link.symlink_to(shutil.copytree(folder, tmp_path / "next"))
    assert versions.differs(model.version)
    file.write_text("no model file")
    for weights in folder.glob("*/*.safetensors"):
        weights.write_bytes(b"overwritten")
    again = loaded(versions.find(model.version))
    assert (again.version, again.geometry) == (model.version, model.geometry)


def test_a_class_comes_back_with_its_own_code(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    code = "from mutoscope.models import Model\nclass Ours(Model):\n    word = 'old'"
    (module := tmp_path / "kept_class.py").write_text(code)
    versions, model = kept_from("kept_class:Ours")
    assert versions.differs(model.version) is None  # it may read files that it does not name
    module.write_text("this is no Python")
    del sys.modules["kept_class"]
    again = loaded(versions.find(model.version))
    assert (again.word, again.version) == ("old", model.version) and versions.differs(model.version)


@pytest.fixture
def keep_word(tmp_path, monkeypatch):
    monkeypatch.setenv("WEIGHTS", str(tmp_path / "weights"))

    def keep(word, needed=()):
        (tmp_path / "weights").write_text(word)
        versions, model = kept_from("weighted:Weighted", needed)
        return versions, model.version

    return keep


def test_a_variable_that_names_other_weights_is_another_source(keep_word, tmp_path, monkeypatch):
    versions, version = keep_word("old")
    (tmp_path / "other").write_text("new")
    monkeypatch.setenv("WEIGHTS", str(tmp_path / "other"))
    canary = KeptVersions("m", Source("weighted:Weighted", Setup(compile=False)))
    assert canary.differs(version) and not versions.differs(version)
    assert loaded(canary.find(version)).version == version


def test_only_the_latest_versions_and_those_of_the_rollout_take_room(keep_word, tmp_path):
    _, first = keep_word("0")
    for word in "12345":
        keep_word(word, [first])
    assert sorted(blob.read_text() for blob in tmp_path.glob("cache/*/*/blobs/*")) == list("0345")


def test_with_no_room_for_a_copy_overwritten_weights_never_pass_for_the_old(
    keep_word, tmp_path, monkeypatch
):
    full = shutil.disk_usage(tmp_path)._replace(free=0)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: full)
    versions, version = keep_word("old")
    assert versions.find(version)
    (tmp_path / "weights").write_text("newer")
    assert versions.find(version) is None
