from mutoscope.sequences import Store
from promises import surface


def recorded():
    return set(surface.SNAPSHOT.read_text().splitlines())


def test_nothing_public_is_removed_or_changed():
    assert sorted(recorded() - surface.surface()) == []


def test_whatever_is_newly_public_is_recorded():
    assert sorted(surface.surface() - recorded()) == [], "Run: python tests/promises/surface.py"


def test_a_new_required_argument_counts_as_a_change(monkeypatch):
    monkeypatch.setattr(Store, "tables", lambda self, pattern: [])
    assert recorded() - surface.surface() == {"mutoscope.sequences.Store.tables() needs ['self']"}
