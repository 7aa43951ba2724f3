"""One version of a table. It reads the same way from a folder and from the service."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mutoscope.errors import MutoscopeError
from mutoscope.protocol import sequences as asks
from mutoscope.sequences import asking
from mutoscope.sequences.arrays import Source, unwrap
from mutoscope.sequences.asking import Times
from mutoscope.sequences.history import History, typed
from mutoscope.sequences.layout.ids import EARLIEST, LATEST, Ints
from mutoscope.sequences.names import find_column, folded
from mutoscope.sequences.vocabulary import Vocabulary

USERS_A_PAGE = 2_000_000


class Table:
    """Made by `Store.table`. It never changes: ask the store again for a later version."""

    def __init__(self, source: Source, name: str, version: int | None) -> None:
        if version is not None and not isinstance(version, int | np.integer):
            raise MutoscopeError(f"`version` is a whole number, and got {version!r}.")
        describe = asks.Describe(name, None if version is None else int(version))
        self._source = source
        self._schema = schema = unwrap(source.answer(describe), asks.Schema)
        self._pin = (name, schema.identity, schema.version)
        self.name, self.version = name, schema.version
        self.user_column, self.time_column = schema.user, schema.columns[0].name

    def __repr__(self) -> str:
        return f"<Table {self.name}, version {self.version}: {', '.join(self.columns)}>"

    @property
    def columns(self) -> dict[str, str]:
        """Each column's type, the time's first."""
        return {column.name: column.type for column in self._schema.columns}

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
    ) -> History:
        """A history for each of `users`, who may repeat. An unknown user's is empty.

        `before` is exclusive and `after` inclusive. `position` keeps the events that come before
        that index in the user's whole sequence. Each is one value, or one for each user. `where`
        gives a column's value, or several. Of the events that pass all these, the `last` are kept.
        """
        ids = asking.as_users(users)
        positions = None if position is None else np.asarray(position)
        if (
            positions is not None
            and positions.size
            and (positions.dtype.kind not in "iu" or positions.min() < 0)
        ):
            raise MutoscopeError("`position` takes whole numbers from 0.")
        scan = self._request(last, columns, where)
        scan.users = ids.tobytes()
        scan.after = asking.as_times(after, len(ids), EARLIEST, "after").tobytes()
        scan.before = asking.as_times(before, len(ids), LATEST, "before").tobytes()
        if positions is not None:
            scan.position = asking.one_for_each(
                positions.astype(np.int64), len(ids), "position"
            ).tobytes()
        return History(self._source.answer(scan), self._columns_of(scan), self.text)

    def users(self) -> Ints:
        """The id of every user with an event. `scan` takes these, and `text` names them."""
        pages = self.stats().users // USERS_A_PAGE + 1
        found = (self._source.answer(asks.Users(*self._pin, page, pages)) for page in range(pages))
        return np.concatenate([page["users"] for page in found])

    def text(self, column: str, ids: Any) -> NDArray[np.object_]:
        """The strings behind the ids of a text column, or of the user column."""
        is_user = folded(column) == folded(self.user_column)
        found = None if is_user else find_column(self._schema, column)
        if found and found.kind not in ("text", "empty"):
            raise MutoscopeError(f"The column {found.name} is {found.type}, and not text.")
        wanted, slots = np.unique(np.asarray(ids, np.int64), return_inverse=True)
        request = asks.Words(*self._pin, found.name if found else None, wanted.tobytes())
        words = unwrap(self._source.answer(request), list[str | None])
        if is_user:
            words = [word or str(id) for word, id in zip(words, wanted, strict=True)]
        return np.array(words, object)[slots]

    def vocabulary(self, column: str) -> Vocabulary:
        """This version's values of a column, and a dense index for each."""
        if folded(column) == folded(self.user_column):
            ids = np.sort(self.users())
            names = self.text(column, ids)
            if (names == ids.astype(str)).all():
                return Vocabulary(asks.Column(column, "integer"), ids, ids)
            return Vocabulary(asks.Column(column, "text"), ids, names, is_users=True)
        found = find_column(self._schema, column)
        ids = np.array(self._source.answer(asks.Distinct(*self._pin, found.name))["values"])
        values = self.text(column, ids) if found.kind == "text" else typed(ids, found)
        return Vocabulary(found, ids, values)

    def stats(self) -> asks.Stats:
        return unwrap(self._source.answer(asks.Measure(*self._pin)), asks.Stats)

    def _request(
        self, last: int | None, columns: Sequence[str] | None, where: Mapping[str, Any] | None
    ) -> asks.Scan:
        """A scan that is checked, and lacks only its users and their bounds."""
        if last is not None and (not isinstance(last, int | np.integer) or last < 0):
            raise MutoscopeError(f"`last` is a whole number from 0, and got {last!r}.")
        names = (
            [columns] if isinstance(columns, str) else self.columns if columns is None else columns
        )
        chosen = dict.fromkeys(find_column(self._schema, name).name for name in names)
        filters = {find_column(self._schema, name): value for name, value in (where or {}).items()}
        stored = {column.name: asking.as_stored(value, column) for column, value in filters.items()}
        most = None if last is None else min(int(last), LATEST)
        return asks.Scan(*self._pin, b"", b"", b"", None, most, list(chosen), stored)

    def _columns_of(self, scan: asks.Scan) -> list[asks.Column]:
        return [find_column(self._schema, name) for name in scan.columns]
