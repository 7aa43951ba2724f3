"""Every value is stored as 64 bits. These rules are part of the stored format.

integer, boolean   itself
float              the bits of a float64, for a float32 too
time               microseconds since 1970, UTC
text               XXH3-64 of its UTF-8, signed
user               itself if it is an integer or the plain spelling of one, else as text
missing            the least int64
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from mutoscope.protocol.ids import PLAIN_INTEGER, SCRAMBLE, SHUFFLE

Ints = NDArray[np.int64]

MISSING = -(2**63)
EARLIEST, LATEST = MISSING + 1, 2**63 - 1
LEAST_HASH = 2**32  # one text in two billion has a smaller id
NOTHING = np.empty(0, np.int64)
SIGNED_SCRAMBLE = np.array(SCRAMBLE, np.uint64).view(np.int64)  # a product wraps to the same bits


class Lists(NamedTuple):
    """A list for each event. A missing list has the length MISSING."""

    lengths: Ints
    values: Ints

    @property
    def offsets(self) -> Ints:
        return offsets_of(self.lengths.clip(min=0))


Values = Ints | Lists


def reusable(count: int) -> Ints:
    """Arrow's allocator keeps freed pages, where numpy's would fault them in again each batch."""
    return np.frombuffer(pa.allocate_buffer(8 * count), np.int64)


def offsets_of(lengths: NDArray[np.integer | np.bool_]) -> Ints:
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def ranges(starts: Ints, lengths: Ints) -> Ints:
    """Each range(start, start + length), one after another."""
    offsets = offsets_of(lengths)
    return np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1])


def ints_of(data: bytes | memoryview) -> Ints:
    return np.frombuffer(data, np.int64, len(data) // 8).copy()


def distinct(values: Ints) -> Ints:
    """As np.unique, which hashes and is several times slower for integers."""
    ascending = np.sort(values)
    return np.append(ascending[:1], ascending[1:][ascending[1:] != ascending[:-1]])


def among(values: Ints, ascending: Ints) -> NDArray[np.bool_]:
    if not len(ascending):
        return np.zeros(len(values), bool)
    return ascending.take(ascending.searchsorted(values), mode="clip") == values


def counts_among(values: Ints, ascending: Ints) -> Ints:
    return ascending.searchsorted(values, "right") - ascending.searchsorted(values)


def mixed(first: Ints, second: Ints) -> Ints:
    """A hash of each pair, for comparing events in memory. It is never stored."""
    bits: NDArray[np.uint64] = first.view(np.uint64) * np.uint64(SCRAMBLE)
    bits += second.view(np.uint64)
    bits ^= bits >> np.uint64(31)
    bits *= np.uint64(SHUFFLE)
    return bits.view(np.int64)


def one_for_each_event(values: Values, in_order: bool) -> Ints:
    """A list becomes its hash. Unless `in_order`, that is the same for any order of its items."""
    if not isinstance(values, Lists):
        return values
    items, lengths = values.values, values.lengths.clip(min=0)
    salts = mixed(ranges(np.zeros_like(lengths), lengths) + 1, items) if in_order else items
    sums = offsets_of(mixed(salts, items))
    return np.where(values.lengths == MISSING, MISSING, np.diff(sums[values.offsets]))


def streams(values: Values) -> tuple[Ints, ...]:
    return values if isinstance(values, Lists) else (values,)


def take(values: Values, order: Ints) -> Values:
    if not isinstance(values, Lists):
        return values.take(order, out=reusable(len(order)), mode="clip")
    lengths = values.lengths[order]
    return Lists(lengths, values.values[ranges(values.offsets[order], lengths.clip(min=0))])


def of_streams(parts: list[Ints]) -> Values:
    return Lists(*parts) if len(parts) == 2 else parts[0]


def of_size(lists: Lists, size: int) -> Lists:
    """Each list of another length becomes a missing one."""
    if not (strays := (lists.lengths != size) & (lists.lengths != MISSING)).any():
        return lists
    items = lists.values[~strays.repeat(lists.lengths.clip(min=0))]
    return Lists(np.where(strays, MISSING, lists.lengths), items)


def as_matrix(lists: Lists, size: int) -> Ints:
    """[events, size], of lists that have this size or are missing."""
    if len(lists.values) == len(lists.lengths) * size:
        return lists.values.reshape(-1, size)
    matrix = np.full((len(lists.lengths), size), MISSING)
    matrix[lists.lengths != MISSING] = lists.values.reshape(-1, size)
    return matrix


def float_bits(floats: NDArray[np.float64]) -> Ints:
    # Adding zero turns -0.0, whose bits are those of MISSING, into 0.0.
    return np.where(np.isnan(floats), MISSING, (floats + 0.0).view(np.int64))


def text_ids(texts: Iterable[str]) -> Ints:
    return np.fromiter((xxh3_64_intdigest(text.encode()) for text in texts), np.uint64).view(
        np.int64
    )


def digits_ids(integers: Ints) -> Ints:
    """The ids that these have in a text column, where 7 is "7"."""
    return text_ids(map(str, integers.tolist()))


def is_integer(texts: pa.Array) -> pa.Array:
    """Which texts are the one plain spelling of a storable integer. `007` is not."""
    plain = pc.match_substring_regex(texts, PLAIN_INTEGER)
    digits = pc.utf8_ltrim(texts, "-")
    fits = pc.or_(pc.less(pc.binary_length(digits), 19), pc.less_equal(digits, str(LATEST)))
    return pc.fill_null(pc.and_(plain, fits), False)


def user_ids(names: pa.Array) -> Ints:
    integer = is_integer(names)
    ids, chosen = np.empty(len(names), np.int64), integer.to_numpy(zero_copy_only=False)
    ids[chosen] = names.filter(integer).cast(pa.int64()).to_numpy()
    ids[~chosen] = text_ids(names.filter(pc.invert(integer)).to_pylist())
    return ids


def user_keys(ids: Ints) -> Ints:
    """Spreads ids evenly, so that equal ranges of keys hold about equally many users."""
    return ids * SIGNED_SCRAMBLE


def shards_of(keys: Ints, shards: int) -> Ints:
    """By a second hash, so that each shard's keys still spread over the whole range."""
    bits = keys.view(np.uint64)
    mixed = (bits ^ bits >> np.uint64(31)) * np.uint64(SHUFFLE) >> np.uint64(32)
    return (mixed * np.uint64(shards) >> np.uint64(32)).view(np.int64)


def users_of_keys(keys: Ints) -> Ints:
    return (keys.view(np.uint64) * np.uint64(pow(SCRAMBLE, -1, 2**64))).view(np.int64)
