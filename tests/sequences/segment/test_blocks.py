import numpy as np
import pyarrow as pa
from hypothesis import given, settings
from hypothesis import strategies as st

from mutoscope.sequences.segment import blocks
from mutoscope.sequences.values import (
    EARLIEST,
    LATEST,
    MISSING,
    text_ids,
    user_ids,
    user_keys,
    users_of_keys,
)

int64 = st.integers(EARLIEST, LATEST)
EDGES = [0, 1, 254, 255, 256, 65534, 65535, 65536, 2**32 - 2, 2**32 - 1, 2**32]


@st.composite
def columns(draw):
    base, scale = draw(st.integers(-(2**62), 2**62)), draw(st.sampled_from([1, 1000, 10**6]))
    near = st.sampled_from(EDGES[: draw(st.integers(1, len(EDGES)))]).map(
        lambda n: base + n * scale
    )
    kinds = draw(st.sets(st.sampled_from([0, 1, 2, 3]), min_size=1))
    floats = st.floats(width=32).map(lambda x: int(np.float64(x).view(np.int64)))
    values = st.one_of(*([near, int64, st.just(MISSING), floats][kind] for kind in kinds))
    return np.array(
        draw(st.lists(values, min_size=1, max_size=40)) * draw(st.sampled_from([1, 20]))
    )


@given(columns(), st.data())
@settings(max_examples=600)
def test_any_values_and_any_excerpt_of_them_come_back_exactly(values, data):
    packed, ends = blocks.encode(values, np.array([0, len(values)]))
    out = np.empty_like(values)
    assert blocks.decode_all(packed[: ends[-1]], out) and out.tolist() == values.tolist()
    assert not blocks.decode_all(packed[: ends[-1] - 8], out)

    start = data.draw(st.integers(0, len(values) - 1))
    part = np.empty_like(packed)
    size = blocks.excerpt(packed.ctypes.data, start, len(values) - start, part.ctypes.data)
    assert blocks.decode_all(part[:size], out := out[start:] * 0)
    assert out.tolist() == values[start:].tolist()


def test_values_take_the_width_that_they_need():
    rng = np.random.default_rng(0)
    for values, width in (
        (np.full(1024, 10**15), 0),
        (rng.choice(rng.integers(2**62, size=5), 1024), 1),
        (10**12 + rng.integers(60_000, size=1024), 2),
        (1_741_942_800_000_000 + 10**6 * rng.integers(10**8, size=1024), 4),
        (rng.standard_normal(1024, np.float32).astype(np.float64).view(np.int64), 4),
    ):
        assert blocks.encode(values, np.array([0, 1024]))[1][-1] // 1024 == width


def test_ids_are_fixed_for_ever():
    assert text_ids([""]).view(np.uint64)[0] == 0x2D06800538D394C2  # XXH3's published value
    names = ["7", "-7", str(2**63 - 1), "007", "+7", str(2**63), str(-(2**63))]
    found = user_ids(pa.array(names))
    assert found.tolist() == [7, -7, 2**63 - 1, *text_ids(names[3:])]
    assert users_of_keys(user_keys(found)).tolist() == found.tolist()
