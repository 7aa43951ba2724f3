"""A short, seeded round of what `make fuzz` does at length."""

from collections import Counter
from random import Random

import pytest
from chaos.parsers import PARSERS

from mutoscope import MutoscopeError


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
