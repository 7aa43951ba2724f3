"""One version of a table. It reads the same way from a folder and from the service."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mutoscope.errors import Expired, MutoscopeError
from mutoscope.protocol import sequences as asks
from mutoscope.protocol.ids import check_table, folded, user_id
from mutoscope.protocol.limits import MAX_MIN_COUNT
from mutoscope.protocol.tokens import Token, read_token, write_token
from mutoscope.sequences import arguments
from mutoscope.sequences.arguments import Times
from mutoscope.sequences.history import SEEN, Arrays, History, Source, typed, unwrap, widen
from mutoscope.sequences.names import find_column
from mutoscope.sequences.scan.summaries import stats_of
from mutoscope.sequences.values import EARLIEST, LATEST, LEAST_HASH, Ints, distinct
from mutoscope.sequences.vocabulary import Lexicon, Vocabulary, extended, numbered

USERS_A_PAGE = 2_000_000


class Table:
    """Made by `Store.table`. It keeps its version: ask the store again for a later load.

    It sees live events as they come, unless it was opened by a version or a token.
    """

    def __init__(
        self, source: Source, name: str, version: int | None = None, token: str | None = None
    ) -> None:
        if version is not None and not isinstance(version, int | np.integer):
            raise MutoscopeError(f"`version` is a whole number, and got {version!r}.")
        if version is not None and token is not None:
            raise MutoscopeError("Give `version` or `token`, and not both.")
        self._source, self.name = source, check_table(name)
        self._open(None if version is None else int(version))
        self._serial = None if version is None else self._schema.serial
        if token is not None:
            version, self._serial = read_token(token, self._schema)
            if version != self.version:
                self._open(version)

    def _open(self, version: int | None) -> None:
        describe = asks.Describe(self.name, version)
        self._schema = schema = unwrap(self._source.answer(describe), asks.Schema)
        self._by_name = {column.name: column for column in schema.columns}
        self.version = schema.version
        self.user_column, self.time_column = schema.user, schema.columns[0].name
        self.is_static = schema.is_static

    @property
    def _pin(self) -> tuple[str, str, int, int | None]:
        return self.name, self._schema.identity, self.version, self._serial

    @property
    def token(self) -> str:
        """For the table as a scan would see it now."""
        return self.scan([], columns=[]).token or ""

    def __repr__(self) -> str:
        return f"<Table {self.name}, version {self.version}: {', '.join(self.columns)}>"

    @property
    def columns(self) -> dict[str, str]:
        """Each column's type, the time's first. A static table has no time."""
        return asks.shown(self._schema.columns)

    def scan(
        self,
        users: Iterable[int | str],
        *,
        before: Times = None,
        after: Times = None,
        last: int | None = None,
        columns: Sequence[str] | None = None,
        where: Mapping[str, Any] | None = None,
        position: int | Iterable[int] | None = None,
        token: str | Iterable[str] | None = None,
    ) -> History:
        """A history for each of `users`, who may repeat. An unknown user's is empty.

        `before` is exclusive and `after` inclusive. `position` keeps the events that come before
        that index in the user's whole sequence, and `token` those that an earlier scan could see.
        Each is one value, or one for each user. `where` gives a column's value, or several, or a
        range such as {">=": 4}. Of the events that pass all these, the `last` are kept.

        The ids of another table's text column serve as `users` too.
        """
        if self.is_static and (before is not None or after is not None):
            raise MutoscopeError(f"{self.name} is static, so it has no `before` or `after`.")
        asked = arguments.read_users(users)
        ids = self._respelt(asked) if asked.respelt else asked.ids
        scan = self._request(last, columns, where)
        scan.users = ids.tobytes()
        scan.after = self._times(after, ids, EARLIEST, "after")
        scan.before = self._times(before, ids, LATEST, "before")
        if position is not None:
            scan.position = arguments.as_positions(position, len(ids)).tobytes()
        if token is not None:
            scan.tokens = arguments.as_tokens(token, len(ids), self._schema).tobytes()
        try:
            arrays = self._source.answer(scan)
            if asked.may_be_hashes and (missed := self._missed(ids, arrays)) is not None:
                scan.users = missed.tobytes()
                arrays = self._source.answer(scan)
        except Expired:
            if self._serial is not None:
                raise
            self._open(None)  # so that a server's table outlives the version that it began with
            return self.scan(
                ids, before=before, after=after, last=last, columns=columns, where=where,
                position=position, token=token,
            )  # fmt: skip
        to_text = partial(self._text, of_any_version=token is not None)
        if token is None:
            token = write_token(scan.identity, Token(scan.version, int(arrays[SEEN][0])))
        one = token if isinstance(token, str) else None
        return History(arrays, self._columns_of(scan), to_text, one)

    def _times(self, times: Times, ids: Ints, default: int, name: str) -> bytes:
        """Integers are microseconds. If none looks it, the users' own times must be as unusual."""
        if times is None:
            return default.to_bytes(8, "little", signed=True) * len(ids)
        if (micros := arguments.as_integers(times)) is None:
            return arguments.as_times(times, len(ids), default, name).tobytes()
        if micros.any() and not arguments.are_usual(micros).any():
            after, before = arguments.USUAL_US
            usual = self.scan(ids, after=after, before=before - 1, last=1, columns=[])
            if usual.offsets[-1]:
                raise arguments.other_unit(int(micros[micros != 0][0]), name)
        return arguments.as_times(micros.view("datetime64[us]"), len(ids), default, name).tobytes()

    def users(self) -> Ints:
        """The id of every user with an event. `scan` takes these, and `text` names them."""
        pages = self.stats().users // USERS_A_PAGE + 1
        found = (self._source.answer(asks.Users(*self._pin, page, pages)) for page in range(pages))
        return np.concatenate([page["users"] for page in found])

    def text(self, column: str, ids: Any) -> NDArray[np.object_]:
        """The strings behind the ids of a text column, or of the user column."""
        return self._text(column, ids, of_any_version=True)

    def _text(self, column: str, ids: Any, of_any_version: bool) -> NDArray[np.object_]:
        is_user = folded(column) == folded(self.user_column)
        found = None if is_user else find_column(self._schema, column)
        if found and found.kind not in ("text", "empty"):
            raise MutoscopeError(f"The column {found.name} is {found.type}, and not text.")
        wanted, slots = np.unique(np.asarray(ids, np.int64), return_inverse=True)
        words = self._words(found.name if found else None, wanted, of_any_version)
        if is_user:
            words = [word or str(id) for word, id in zip(words, wanted, strict=True)]
        return np.array(words, object)[slots]

    def _words(self, column: str | None, ids: Ints, of_any_version: bool) -> list[str | None]:
        request = asks.Words(*self._pin, column, ids.tobytes(), of_any_version)
        return unwrap(self._source.answer(request), list[str | None])

    def _has_names(self, ids: Ints) -> NDArray[np.bool_]:
        """Which are the ids of users that it holds by a name."""
        return np.array([name is not None for name in self._words(None, ids, True)], bool)

    def _respelt(self, asked: arguments.Users) -> Ints:
        """17.0 is the user 17, unless the table holds one of that very name."""
        indices, meant = np.array(list(asked.respelt.items()), np.int64).T
        ids = asked.ids.copy()
        ids[indices] = np.where(self._has_names(ids[indices]), ids[indices], meant)
        return ids

    def _missed(self, ids: Ints, arrays: Arrays) -> Ints | None:
        """The ids to scan instead, if some had no events only as they are hashes of digits."""
        offsets = widen(arrays, "offsets")
        if not len(empty := (offsets[1:] == offsets[:-1]).nonzero()[0]):
            return None
        own = ids.copy()
        own[empty] = self._own_ids(ids[empty])
        return None if np.array_equal(own, ids) else own

    def _own_ids(self, ids: Ints) -> Ints:
        """A text's id is its user's too, unless that is an integer. See `with_digits`."""
        if not len(large := np.flatnonzero(np.abs(ids) >= LEAST_HASH)):
            return ids
        wanted, slots = np.unique(ids[large], return_inverse=True)
        pairs = zip(self._words(None, wanted, True), wanted.tolist(), strict=True)
        own = ids.copy()
        own[large] = np.array([user_id(name) if name else id for name, id in pairs])[slots]
        return own

    def vocabulary(
        self, column: str | Sequence[str], *, min_count: int = 1, extends: Any = None
    ) -> Vocabulary:
        """An index that never changes, for each value that `min_count` events have had.

        Several columns share one. With `extends`, an earlier vocabulary or its `hashes`, it keeps
        that one's indices, whatever has become of the table.
        """
        return shared_vocabulary({self: column}, min_count=min_count, extends=extends)

    def _tally(self, column: str, most: int) -> tuple[Arrays, Lexicon]:
        if folded(column) != folded(self.user_column):
            found = find_column(self._schema, column)
            answer = self._source.answer(asks.Tally(*self._pin, found.name, most))
            ids = distinct(answer["values"])
            values = self.text(column, ids) if found.kind == "text" else typed(ids, found)
            return answer, Lexicon(found, ids, values)
        if most > 1:
            raise MutoscopeError(f"`min_count` does not apply to {column}, the user column.")
        answer = self._source.answer(asks.Tally(*self._pin, None, most))
        names = self.text(column, ids := distinct(answer["values"]))
        if (names == ids.astype(str)).all():
            return answer, Lexicon(asks.Column(column, "integer"), ids, ids, is_users=True)
        return answer, Lexicon(asks.Column(column, "text"), ids, names, is_users=True)

    def stats(self) -> asks.Stats:
        shards = unwrap(self._source.answer(asks.Measure(*self._pin)), list[asks.Census])
        return stats_of(shards, self._schema)

    def _request(
        self, last: int | None, columns: Sequence[str] | None, where: Mapping[str, Any] | None
    ) -> asks.Scan:
        """A scan that is checked, and lacks only its users and their bounds."""
        if last is not None and (not isinstance(last, int | np.integer) or last < 0):
            raise MutoscopeError(f"`last` is a whole number from 0, and got {last!r}.")
        names = (
            [columns] if isinstance(columns, str) else self.columns if columns is None else columns
        )
        chosen = {self._column(name).name: None for name in names}
        stored = {}
        for name, value in (where or {}).items():
            column = find_column(self._schema, name)
            stored[column.name] = arguments.as_filter(value, column)
        most = None if last is None else min(int(last), LATEST)
        return asks.Scan(*self._pin, b"", b"", b"", None, most, list(chosen), stored)

    def _columns_of(self, scan: asks.Scan) -> list[asks.Column]:
        return [self._column(name) for name in scan.columns]

    def _column(self, name: str) -> asks.Column:
        return self._by_name.get(name) or find_column(self._schema, name)


def shared_vocabulary(
    columns: Mapping[Table, str | Sequence[str]], *, extends: Any, min_count: int = 1
) -> Vocabulary:
    """One vocabulary for columns of several tables.

    Tables have no clock in common, which could say in which a value came first. So the caller must
    give the last one, or its `hashes`, as `extends`. The first time, that is None.
    """
    if not isinstance(min_count, int | np.integer) or not 1 <= min_count <= MAX_MIN_COUNT:
        raise MutoscopeError(
            f"`min_count` is a whole number from 1 to {MAX_MIN_COUNT}, and got {min_count!r}."
        )
    if not all(isinstance(table, Table) for table in columns):
        raise MutoscopeError('Give each table with its columns, as in {store.table("t"): "item"}.')
    found = {
        (table, folded(name)): table._tally(name, int(min_count))
        for table, names in columns.items()
        for name in ([names] if isinstance(names, str) else names)
    }
    if not found:
        raise MutoscopeError("A vocabulary needs a column.")
    answers, lexicons = map(list, zip(*found.values(), strict=True))
    hashes = numbered(answers, lexicons, int(min_count), len(columns) == 1)
    return Vocabulary(hashes if extends is None else extended(extends, hashes), lexicons)
