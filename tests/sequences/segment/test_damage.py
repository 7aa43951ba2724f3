"""A short, seeded round of what `make fuzz` does at length."""

from collections import Counter
from random import Random

import pytest
from chaos.parsers import PARSERS

from histories import Twin, make_events
from mutoscope import MutoscopeError
from mutoscope.errors import Damaged
from mutoscope.sequences import Store
from mutoscope.sequences.manifest import read_manifest, write_manifest


@pytest.mark.parametrize("name", PARSERS)
def test_a_parser_takes_its_input_or_refuses_it_and_stays_within_its_bytes(name):
    (parse, first), rng, outcomes = PARSERS[name], Random(0), Counter()
    for _ in range(200):
        data = bytearray(first or rng.randbytes(rng.choice([4, 8])))
        data[rng.randrange(len(data))] = rng.randrange(128)
        try:
            parse(bytes(data))
            outcomes["taken"] += 1
        except MutoscopeError:
            outcomes["refused"] += 1
    assert outcomes["refused"] and (outcomes["taken"] or name == "tokens")


def test_a_manifest_with_revived_events_and_no_rollback_is_damage(tmp_path):
    Twin(tmp_path).load(make_events(0, 40))
    (manifest := read_manifest(tmp_path / "t")).segments[0].revived = 7
    write_manifest(tmp_path / "t", manifest)
    with pytest.raises(Damaged, match="contradicts itself"):
        Store.open(tmp_path).table("t")


def test_a_flipped_bit_in_a_segment_is_called_damage_or_changes_nothing(tmp_path):
    """Any other error would keep a replica from copying the table."""
    (twin := Twin(tmp_path)).load(make_events(0, 40))
    (path,), rng, found = tmp_path.rglob("*.sst"), Random(0), 0
    whole = path.read_bytes()
    for at in range(0, len(whole), 11):
        path.write_bytes(whole[:at] + bytes([whole[at] ^ 1 << rng.randrange(8)]) + whole[at + 1 :])
        try:
            assert twin.agrees(Store.open(tmp_path).table("t"))
        except Damaged:
            found += 1
    assert found > len(whole) // 11 // 3
