from mutoscope.sequences import Store, Table
from promises import surface


def broken():
    return sorted(surface.recorded() - surface.facts().keys())


def test_nothing_that_a_manual_has_shown_is_removed_or_changed():
    assert broken() == []


def test_whatever_the_manual_newly_shows_is_recorded():
    new = surface.documented(surface.manual()) - surface.recorded()
    assert sorted(new) == [], "Run: python tests/promises/surface.py"


def test_a_new_required_argument_counts_as_a_change(monkeypatch):
    monkeypatch.setattr(Store, "table", lambda self, name, pattern: None)
    assert "mutoscope.sequences.Store.table(name)" in broken()


def test_a_documented_name_cannot_go_unnoticed(monkeypatch):
    monkeypatch.delattr(Table, "vocabulary")
    assert "mutoscope.sequences.Table.vocabulary(column)" in broken()


def test_a_name_is_recorded_only_if_the_manual_shows_it_as_code():
    shown = surface.documented(["Run `mutoscope status`, perhaps with --json."])
    assert {fact for fact in shown if fact.startswith("mutoscope status")} == {"mutoscope status"}
